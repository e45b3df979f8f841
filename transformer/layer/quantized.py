"""Modules whose weights are in eight bits, for where a model's own code calls them.

Such code passes ordinary tensors about. So a norm's FP8 copy is kept under its result, for the projections to find.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusedformer.kernels.common.quantized import Quantized, is_fp8, why_no_fp8
from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.gemm.formats import read_weight, scheme_of
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import device_obstacle, is_strided
from fusedformer.kernels.runtime.compat import children_of, parameters_of, version_of

_HOLDS = "holds_eight_bits"  # Set on a module with a quantised weight anywhere inside it.
_FEEDS_FP8 = "feeds_fp8"  # Set on a norm whose result probably goes to a weight in FP8. It changes no answer.
# For each such result, the copy and the `_stamp` that it was made at. An attribute would be saved with the tensor.
_copies = WeakIdKeyDictionary()


class QuantizedLinear(nn.Linear):
    """A Linear whose weight is one of torchao's tensors, multiplied by our GEMM."""

    def forward(self, input: Tensor) -> Tensor:
        weight = read_weight(self.weight)
        if type(weight) is not Quantized or not is_strided(input):
            return F.linear(input, self.weight, self.bias)
        return linear(input_for(weight, input), weight, self.bias)


def adopt_quantized(model: nn.Module) -> None:
    """Give each Linear with a weight in one of the two schemes our forward, and mark the modules round it."""
    release_quantized(model)
    if not any(map(scheme_of, model.parameters())):
        return
    for module in model.modules():
        if not (weights := [weight for weight in module.parameters() if scheme_of(weight)]):
            continue
        vars(module)[_HOLDS] = True
        if type(module) is nn.Linear:
            module.__class__ = QuantizedLinear
        for weight in filter(scheme_of, module.parameters(recurse=False)):
            weight.requires_grad = False  # `from_pretrained` marks them as trainable.
        if not any(isinstance(child, nn.ModuleList) for child in module.children()):  # A stack's norm feeds its head.
            widths = {weight.shape[-1] for weight in weights if scheme_of(weight) == "fp8"}
            for child in module.children():
                if not children_of(child) and _width_of(child) in widths:
                    vars(child)[_FEEDS_FP8] = True


def holds_quantized(module: nn.Module) -> bool:
    """Whether it did when it was fused. Its own code would then launch our kernels too, and more of them."""
    return _HOLDS in vars(module)


def release_quantized(model: nn.Module) -> None:
    """Undo `adopt_quantized`. The weights stay as they are, and torchao multiplies them."""
    for module in model.modules():
        vars(module).pop(_HOLDS, None)
        vars(module).pop(_FEEDS_FP8, None)
        if type(module) is QuantizedLinear:
            module.__class__ = nn.Linear  # type: ignore[assignment]


def explain_quantized(model: nn.Module) -> Iterator[tuple[str, str, bool, str]]:
    """The fields of a `Note` for each kind of quantised weight in the model, with what multiplies it."""
    states = set()
    for module in model.modules():
        for weight in parameters_of(module).values():
            if scheme := scheme_of(weight):
                reason = device_obstacle(weight.device) or (why_no_fp8(weight.device) if scheme == "fp8" else "")
                reason = reason and f"{reason}, so PyTorch's operators multiply them, with the same rounding"
                if type(module) is nn.Linear:
                    reason = "they were quantised after fuse, so torchao multiplies those of a Linear that is called"
                states.add((scheme, reason))
    return (("", f"weights in {scheme}", True, reason) for scheme, reason in sorted(states))


def _width_of(norm: nn.Module) -> int:
    """0 for a module that is surely no norm."""
    weight = parameters_of(norm).get("weight")
    return weight.shape[0] if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 1 else 0


def add_norm_for(module: nn.Module, x: Tensor, *args: Any, **options: Any) -> Any:
    """`add_norm` in place of this norm. If that feeds FP8 weights, the kernel writes their input too."""
    if _FEEDS_FP8 not in vars(module) or torch.compiler.is_compiling() or device_obstacle(x.device):
        return add_norm(x, *args, **options)
    trains = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(trains):  # Only ordinary tensors have a version.
        *results, copy = add_norm(x, *args, **options, also_as=autocast_dtype(x) or x.dtype, for_fp8=True)
    if type(copy) is Quantized:
        _copies[results[0]] = copy, _stamp(results[0])
    return results[0] if len(results) == 1 else tuple(results)


def input_for(weight: Any, x: Any) -> Any:
    """`x`, or for a weight in FP8 the copy that a norm made of it, unless `x` has been changed in place since."""
    if not is_fp8(weight) or type(x) is not Tensor or torch.compiler.is_compiling():
        return x
    copy, stamp = _copies.get(x, (None, None))
    if copy is None or stamp != _stamp(x) or x.requires_grad:
        return x
    return copy if copy.dtype == (autocast_dtype(x) or x.dtype) else x


def _stamp(x: Tensor) -> tuple[int, int]:
    """Assigning to `x.data` changes the address, but not the version."""
    return version_of(x), x.data_ptr()
