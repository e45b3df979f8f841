"""The same call on PyTorch's operators, for where the kernels do not run and for second derivatives."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    x_bias: Tensor | None = None


class Options(NamedTuple):
    eps: float
    centered: bool  # LayerNorm, and not RMSNorm
    return_sum: bool
    sum_dtype: torch.dtype
    out_dtype: torch.dtype
    second_dtype: torch.dtype | None
    weight_offset: float = 0.0


def with_offset(weight: Tensor | None, offset: float) -> Tensor | None:
    """In float32 or wider, since half precision would round a small weight away beside an offset of 1."""
    return (
        weight.to(torch.promote_types(weight.dtype, torch.float32)) + offset
        if weight is not None and offset
        else weight
    )


def add_norm(inputs: Inputs, dropout_p: float, options: Options) -> tuple[Tensor, Tensor, Tensor | None]:
    """`y`, the sum, and `y` in the second dtype."""
    (x, residual, weight, bias, x_bias), dtype = inputs, options.sum_dtype
    weight = with_offset(weight, options.weight_offset)
    s = x if x_bias is None else (x + x_bias).to(x.dtype)
    s = F.dropout(s, dropout_p) if dropout_p else s
    s = s if residual is None else residual + s
    if options.out_dtype != dtype or any(p is not None and p.dtype != dtype for p in (weight, bias)):
        dtype = torch.promote_types(dtype, torch.float32)  # PyTorch's norms want one dtype throughout.
    y = _normalize(s, weight, bias, options.eps, options.centered, dtype)
    return y.to(options.out_dtype), s, None if options.second_dtype is None else y.to(options.second_dtype)


def _normalize(
    s: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool, dtype: torch.dtype
) -> Tensor:
    weight, bias = (p if p is None else p.to(dtype) for p in (weight, bias))
    s, tracing = s.to(dtype), torch.jit.is_tracing()  # ONNX export from a trace needs a constant width, and no RMSNorm
    shape = (int(s.shape[-1]),) if tracing else s.shape[-1:]
    if centered:
        return F.layer_norm(s, shape, weight, bias, eps)
    y = normalize_in_steps(s, weight, eps, centered).to(dtype) if tracing else F.rms_norm(s, shape, weight, eps)
    return y if bias is None else y + bias


def normalize_in_steps(s: Tensor, weight: Tensor | None, eps: float, centered: bool) -> Tensor:
    """From elementary operators, in float32 or wider. Unlike `F.layer_norm`, it has the right third derivative."""
    s = s.to(torch.promote_types(s.dtype, torch.float32))
    s = s - s.mean(-1, keepdim=True) if centered else s
    y = s * ((s * s).mean(-1, keepdim=True) + eps).rsqrt()
    return y if weight is None else y * weight
