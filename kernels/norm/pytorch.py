"""The same call on PyTorch's operators, for where the kernels do not run and for second derivatives."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    eps: float,
    dropout_p: float,
    centered: bool,
    return_sum: bool,
    sum_dtype: torch.dtype,
    out_dtype: torch.dtype,
    second_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    s = x if x_bias is None else (x + x_bias).to(x.dtype)
    s = F.dropout(s, dropout_p) if dropout_p else s
    s = s if residual is None else residual + s
    # PyTorch's norms want one dtype throughout.
    same = out_dtype == sum_dtype and all(p is None or p.dtype == sum_dtype for p in (weight, bias))
    y = _normalize(s, weight, bias, eps, centered, sum_dtype if same else torch.promote_types(sum_dtype, torch.float32))
    return y.to(out_dtype), s, None if second_dtype is None else y.to(second_dtype)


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
