"""`add_norm`: checks the arguments and chooses the path."""

from typing import Any, Literal

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.common.quantized import why_no_fp8
from fusedformer.kernels.runtime.arguments import autocast_dtype, check_operand, check_rows, needs_grad, number
from fusedformer.kernels.runtime.backend import KERNEL_DTYPES, obstacle, use_kernels
from fusedformer.kernels.runtime.compat import HAS_TRITON, has_cuda_autocast_rule
from fusedformer.kernels.runtime.replay.api import replayable

from . import pytorch

if HAS_TRITON:
    from . import ops

MAX_WIDTH = 8192  # the backward holds a row and three parameter gradients in registers
# The norms that CUDA's autocast runs in float32.
_AUTOCAST_WIDENS = {norm: has_cuda_autocast_rule(f"aten::{norm}_norm") for norm in ("layer", "rms")}


@replayable
def add_norm(
    x: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    x_bias: Tensor | None = None,
    weight_offset: float = 0.0,
    eps: float = 1e-5,
    dropout_p: float | Dropout = 0.0,
    norm: Literal["layer", "rms"] = "layer",
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
    also_as: torch.dtype | None = None,
    for_fp8: bool = False,
) -> Any:
    """`s = residual + dropout(x + x_bias)` and `y = norm(s) * weight + bias`, over the last axis, in one pass.

    Returns `y`, or the tuple `(y[, s][, y in the dtype also_as])`.

    Args:
        x, residual: [..., width], any strides. Their dtypes may differ; `s` has the promoted one.
        weight, bias, x_bias: [width], any floating dtype. `x_bias` is the bias of the Linear that made `x`.
        weight_offset: is added to `weight` in float32. It is 1 for Gemma, whose weights are centred on zero.
        dropout_p: applies whenever it is above 0, as in `F.scaled_dot_product_attention`.
        return_sum: also return `s`, the next residual of a pre-norm block.
        out_dtype: of `y`. By default that of `s`, or float32 where autocast would widen PyTorch's norm.
        also_as: also return `y` in this dtype, which spares autocast's cast before the next matrix product.
        for_fp8: the last form of `y` goes to weights in FP8 alone. At inference on a GPU that has FP8, the kernel then
            rounds it for them, and it comes back as a `Quantized`.
    """
    check_rows("x", x)
    for name, tensor in ("residual", residual), ("weight", weight), ("bias", bias), ("x_bias", x_bias):
        if tensor is not None:
            check_operand(name, tensor, x.shape if name == "residual" else x.shape[-1:], x.device)
    eps, offset, dropout = number("eps", eps), number("weight_offset", weight_offset), Dropout.of(dropout_p)
    if offset and weight is None:
        raise ValueError("weight_offset needs a weight")
    if norm not in _AUTOCAST_WIDENS:
        raise ValueError(f'norm must be "layer" or "rms", got {norm!r}')
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    for name, dtype in (("out_dtype", out_dtype), ("also_as", also_as)):
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"{name} must be a floating-point dtype, got {dtype}")

    sum_dtype = (
        x.dtype if residual is None or residual.dtype == x.dtype else torch.promote_types(x.dtype, residual.dtype)
    )
    if out_dtype is None:
        widened = x.is_cuda and _AUTOCAST_WIDENS[norm] and autocast_dtype(x) is not None
        out_dtype = torch.promote_types(sum_dtype, torch.float32) if widened else sum_dtype
    second_dtype = None if also_as == out_dtype else also_as

    inputs = pytorch.Inputs(x, residual, weight, bias, x_bias)
    options = pytorch.Options(eps, norm == "layer", return_sum, sum_dtype, out_dtype, second_dtype, offset)
    if not use_kernels("add_norm", obstacle(*inputs) or _beyond_limits(inputs, out_dtype, second_dtype)):
        y, s, second = pytorch.add_norm(inputs, dropout.p, options)
    elif for_fp8 and not (needs_grad(*inputs) or why_no_fp8(x.device)):
        y, s, second = ops.add_norm_to_fp8(inputs, dropout.seeded(x.device), options._replace(second_dtype=also_as))
    else:
        y, s, second = ops.add_norm(inputs, dropout.seeded(x.device), options)
    if also_as is None:
        return (y, s) if return_sum else y
    second = y if second is None else second
    return (y, s, second) if return_sum else (y, second)


def _beyond_limits(inputs: pytorch.Inputs, *out_dtypes: torch.dtype | None) -> str:
    width = inputs.x.shape[-1]
    if not 0 < width <= MAX_WIDTH:
        return f"the kernels take widths 1 to {MAX_WIDTH}"
    for dtype in (*[tensor.dtype for tensor in inputs if tensor is not None], *out_dtypes):
        if dtype is not None and dtype not in KERNEL_DTYPES:
            return f"the kernels do not take {dtype}"
    return ""
