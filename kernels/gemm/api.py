"""`linear`, and the checks and the choice of path that the other calls built on the GEMM share with it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.backend import obstacle, use_kernels
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.replay.api import replayable
from fusedformer.kernels.runtime.tracing import surely

if HAS_TRITON:
    from . import ops

# Splitting float32 operands costs two more launches and a pass over the weight. These are estimates.
_SPLIT_MIN_SIDE = 256
_SPLIT_MIN_MULTIPLIES = 2**31


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with float32 products on tensor cores at float32 accuracy. Half precision goes to cuBLAS."""
    if x.dtype != torch.float32 or arguments.autocast_dtype(x) is not None or arguments.tf32_allowed():
        return F.linear(x, weight, bias)
    return _float32_linear(x, weight, bias)


@replayable
def _float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    checked_input(x)
    width = shape_of("weight", weight, 2)[0]
    checked_weight("weight", weight, (width, x.shape[-1]), x, None)
    checked_weight("bias", bias, (width,), x, None)
    if not runs_on_kernels("linear", x, (weight, bias), why_cublas_is_faster(x, weight)):
        return F.linear(x, weight, bias)
    return like_rows_of(x, ops.linear(as_rows(x), weight, bias))


def runs_on_kernels(op: str, x: Tensor, others: tuple[Tensor | None, ...], pytorch_is_faster: str) -> bool:
    if any(tensor is not None and tensor.numel() == 0 for tensor in (x, *others)):
        return False  # Neither path has anything to launch.
    return use_kernels(op, obstacle(x, *others), pytorch_is_faster)


def why_cublas_is_faster(x: Tensor, weight: Tensor) -> str:
    if x.dtype != torch.float32 or arguments.tf32_allowed():
        return ""
    thin = surely(x.numel() < _SPLIT_MIN_SIDE * x.shape[-1]) or any(side < _SPLIT_MIN_SIDE for side in weight.shape)
    small = thin or surely(x.numel() * weight.shape[0] < _SPLIT_MIN_MULTIPLIES)
    return "cuBLAS is faster on a float32 product this small" if small else ""


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def like_rows_of(x: Tensor, out: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def checked_input(x: Tensor) -> tuple[Tensor, torch.dtype | None]:
    """`x` as autocast would pass it on, and autocast's dtype."""
    arguments.check_rows("x", x)
    cast = arguments.autocast_dtype(x)
    return arguments.autocast(x, cast), cast


def shape_of(name: str, weight: Tensor, rank: int) -> torch.Size:
    arguments.check_floating(name, weight)
    if weight.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, got shape {list(weight.shape)}")
    return weight.shape


def checked_weight(name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor, cast: Any) -> Any:
    """The tensor as autocast would pass it on, or None for None."""
    if tensor is not None:
        arguments.check_operand(name, tensor, shape, x.device)
        arguments.check_dtype(name, tensor := arguments.autocast(tensor, cast), x.dtype)
    return tensor
