"""Carries the FP8 copy that a norm made of its result to the projections, past a model's own code.

That code passes only the result about, and the copy is right only while nobody writes to the result. PyTorch does not
count a write through `.data` or NumPy, so copies are made only in a stack in which none of the user's code runs.
Anywhere else a product rounds its own input, which takes one more launch and gives the same bits.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.kernels.common.quantized import Quantized, is_fp8
from fusedformer.kernels.gemm.formats import scheme_of
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import device_obstacle
from fusedformer.kernels.runtime.compat import children_of, parameters_of, version_of
from fusedformer.kernels.runtime.scoped import Scoped

FEEDS_FP8 = "feeds_fp8"  # Set on a norm whose result probably goes to a weight in FP8. It changes no answer.


@dataclass
class _Latest:
    """The last result that a norm made a copy of."""

    result: Any = None
    version: int = 0  # A library's own code may write to the result in place, which PyTorch does count.
    copy: Any = None


_latest = Scoped[_Latest]()


def passing_fp8_copies() -> AbstractContextManager[None]:
    """A block in which only libraries' code runs. No copy outlives it."""
    return _latest.set_for_this_thread(_Latest())


def mark_norms(module: nn.Module) -> None:
    """Mark each child that may be the norm before one of this module's weights in FP8."""
    if any(isinstance(child, nn.ModuleList) for child in module.children()):  # A stack's norm feeds its head.
        return
    inputs = [weight.shape[-1:] for weight in module.parameters() if scheme_of(weight) == "fp8"]
    for child in module.children():
        weight = parameters_of(child).get("weight")
        if weight is not None and not (children_of(child) or nn.parameter.is_lazy(weight)) and weight.shape in inputs:
            vars(child)[FEEDS_FP8] = True


def _current() -> _Latest | None:
    return None if torch.compiler.is_compiling() else _latest.get_for_this_thread()


def add_norm_for(module: nn.Module, x: Tensor, *args: Any, **options: Any) -> Any:
    """`add_norm` in place of this norm. If that feeds FP8 weights, the kernel writes their input too."""
    if FEEDS_FP8 not in vars(module) or (latest := _current()) is None or device_obstacle(x.device):
        return add_norm(x, *args, **options)
    trains = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(trains):  # Only ordinary tensors have a version.
        *results, copy = add_norm(x, *args, **options, also_as=autocast_dtype(x) or x.dtype, for_fp8=True)
    if type(copy) is Quantized:
        latest.result, latest.version, latest.copy = results[0], version_of(results[0]), copy
    return results[0] if len(results) == 1 else tuple(results)


def input_for(weight: Any, x: Any) -> Any:
    """`x`, or for a weight in FP8 the copy that a norm made of it, unless `x` has been changed in place since."""
    if not is_fp8(weight) or (latest := _current()) is None or latest.result is not x:
        return x
    is_current = latest.version == version_of(x) and latest.copy.dtype == (autocast_dtype(x) or x.dtype)
    return latest.copy if is_current else x
