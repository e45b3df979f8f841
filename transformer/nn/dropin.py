"""What all drop-ins share: how a module becomes one, and when one leaves a call to the stock forward."""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from fusedformer.kernels.runtime.compat import LAYER_BLOCKS
from fusedformer.layer.patches import patched_method
from fusedformer.layer.quantized import Castable


class DropIn(Castable):
    """The second base of each drop-in class. The first is the stock class."""

    def __init__(self) -> None:
        super().__init__()
        _mark_as_leaf(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _mark_as_leaf(self)


def become(module: nn.Module, kind: type) -> None:
    """Turn a stock module into its drop-in, or back. They hold the same state, so only the class changes."""
    module.__class__ = kind
    vars(module).pop("__module__", None)
    _mark_as_leaf(module)


def _mark_as_leaf(module: nn.Module) -> None:
    """`torch.fx` records a call of a module, and does not trace into it, if the instance claims to be torch.nn's."""
    if DropIn in type(module).__bases__:
        vars(module)["__module__"] = "torch.nn"


def why_stock_runs(stock: type) -> str:
    """Why the forward of this stock class has to run in place of its drop-in's, or ""."""
    patched = patched_method(stock)
    return "" if not patched or patched.endswith(LAYER_BLOCKS) else f"{patched} is patched"  # Layers call such blocks.


def runs_stock(module: nn.Module, stock: type, x: Any) -> bool:
    """Whether a drop-in's forward, called on `x`, must hand over to the stock one.

    Offloading and other wrappers keep the bound forward that they found, so ours can be called after `unfuse`.
    """
    if not isinstance(module, DropIn) or (type(x) is not Tensor and isinstance(x, Proxy)):
        return True
    return bool(why_stock_runs(stock))
