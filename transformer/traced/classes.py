"""The classes that `fuse` gives to a model's modules: the stock class, under its own name, behind a faster forward.

Each forward runs the stock one whenever its own way could give another answer.
"""

import functools
from abc import ABCMeta
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from fusedformer.kernels.runtime.compat import bind_checkpointed_functions
from fusedformer.kernels.runtime.scoped import Scoped
from fusedformer.kernels.runtime.tracing import is_exporting_to_onnx
from fusedformer.layer.patches import GENERATED, is_generated, is_hub_kernel
from fusedformer.layer.quantized import Castable

SHARDING = "torch.distributed.fsdp."
_HUB_KERNEL = "hub_kernel_before_fuse"  # An attribute of a module, which holds the `forward` that it had.


def is_leaving_pytorch() -> bool:
    """Whether ONNX export or `torch.jit.trace` is recording. Neither can hold a kernel, so the stock code runs."""
    return torch.jit.is_tracing() or is_exporting_to_onnx()


class SmallCall(NamedTuple):
    """A model's call that is too small to gain by our code, for as long as it lasts."""

    served: tuple[type, ...]  # Modules of any other fused class run their stock forward, unasked.
    attention: dict[int, Any]  # The stock attention function, by the id of a config.


_small_call = Scoped[SmallCall | None]()


def small_call() -> SmallCall | None:
    return None if torch.compiler.is_dynamo_compiling() else _small_call.get_for_this_thread()


def call_within(small: SmallCall | None, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    with _small_call.set_for_this_thread(small):
        return function(*args, **keywords)


def _keep_small(function: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint is repeated after the model's call has ended, and must take the same path again."""
    return function if (small := small_call()) is None else functools.partial(call_within, small, function)


bind_checkpointed_functions(_keep_small)


class Fused(Castable):
    """The first base of a generated class. Subclasses say which modules they take, and how they run them."""

    layout: ClassVar[Any]
    stock: ClassVar[Any]
    SETTINGS: ClassVar[tuple[str, ...]] = ()  # The attributes that `fuse` may set on an instance.
    OVERRIDES: ClassVar[tuple[str, ...]] = ()  # The stock class's methods that this one replaces, besides `forward`.
    RETURNED_NONE: ClassVar[Any] = object()  # From `_fused`, for a forward that has run and whose result is None.

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A user's base class may register its subclasses. Those of transformers add their checkpointing here."""
        if "stock" not in vars(cls) or cls.stock.__module__.startswith("transformers."):
            super().__init_subclass__(**keywords)

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        """What this class needs to know about a stock module, as a hashable value. None if it cannot take it."""
        return None

    def why_stock(self) -> str:
        """Why the stock forward runs at present, or ""."""
        return ""

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        """The result, or None to run the stock forward."""
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds no layout: the library's code may have changed by the time it is opened."""
        return blank, (type(self).__bases__[0], self.stock), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        base = type(self).__bases__[0]
        self.__class__ = self.stock
        self.__setstate__(state)
        adopt(self, [base])


def blank(base: Any, stock: Any) -> Any:
    """An empty module, which is recognised again once it has its state. Pickles name this function and `base`."""
    return object.__new__(generate(base, stock, None))


@functools.cache
def generate(base: type[Fused], stock: Any, layout: Any) -> Any:
    """Names and the signature stay, because device maps, FSDP's wrapping and trainers go by them."""

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if not isinstance(self, base):  # A wrapper, such as offloading's, has kept this method past `unfuse`.
            return type(self).forward(self, *args, **keywords)
        is_asked = not is_leaving_pytorch() if (small := small_call()) is None else issubclass(base, small.served)
        if not is_asked or (result := self._fused(*args, **keywords)) is None:
            return stock.forward(self, *args, **keywords)
        return None if result is base.RETURNED_NONE else result

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    kind = type(stock.__name__, (base, stock), {"layout": layout, "stock": stock, "forward": forward, **names})
    setattr(kind, GENERATED, dict(vars(kind)))
    return kind


def adopt(module: nn.Module, bases: Iterable[Any]) -> None:
    """Give a stock module the class of the first base that takes it."""
    kind: Any = type(module)
    if isinstance(module, Fused) or kind.__module__.startswith(SHARDING) or not _can_be_subclassed(kind):
        return
    for base in bases:
        if (layout := base.layout_of(module)) is not None and not _would_shadow(base, module):
            if is_hub_kernel(vars(module).get("forward"), module):  # It would hide our class's forward.
                vars(module)[_HUB_KERNEL] = vars(module).pop("forward")
            return _change_class(module, generate(base, kind, layout))


def release(module: nn.Module) -> None:
    """Undo `adopt`, and forget the options of `fuse`."""
    for setting in module.SETTINGS if isinstance(module, Fused) else ():
        vars(module).pop(setting, None)
    if is_generated(type(module)):
        _change_class(module, module.stock)
    if _HUB_KERNEL in vars(module):
        vars(module).setdefault("forward", vars(module).pop(_HUB_KERNEL))


def stock_class(module: Any) -> type:
    """The module's class before `fuse` and FSDP each made a subclass of it."""
    kind = type(module)
    if kind.__module__.startswith(SHARDING):
        kind = kind.__bases__[-1]
    return kind.stock if is_generated(kind) else kind


def _would_shadow(base: Any, module: nn.Module) -> bool:
    """Whether the module uses a name that the generated class would add."""
    names = {name for kind in base.__mro__ if issubclass(kind, Fused) for name in vars(kind) if name[:2] != "__"}
    names -= vars(nn.Module).keys()  # Such a method calls the one that it overrides.
    return any(hasattr(module, name) for name in names.union(["layout", "stock"]) - {*base.OVERRIDES, *base.SETTINGS})


def _can_be_subclassed(kind: type) -> bool:
    """Not one with a metaclass or its own way to pickle, nor one that PyTorch generated, as for parametrizations."""
    if type(kind) not in (type, ABCMeta):
        return False
    pickles_as_usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return pickles_as_usual and (kind is nn.Sequential or not kind.__module__.startswith(("torch.", "fusedformer.")))


def _change_class(module: nn.Module, kind: Any) -> None:
    """Offloading keeps the forward as a bound method, and leaves it on the module when it is removed."""
    for name, found in list(vars(module).items()):
        if type(found) is MethodType and found.__func__ is type(module).forward and found.__self__ is module:
            vars(module)[name] = MethodType(kind.forward, module)
    module.__class__ = kind
