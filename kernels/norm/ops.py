"""Allocation and autograd around the norm kernels."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.common.quantized import FP8, Quantized
from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import add_gradients, differentiate, takes_batched_gradients
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .backward import Gradients, Upstream, add_norm_backward
from .forward import Outputs, add_norm_forward, add_norm_forward_fp8
from .pytorch import Inputs, Options, normalize_in_steps, with_offset


def _rows_like(x: Tensor, dtype: torch.dtype | None) -> Any:
    return None if dtype is None else torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _x_is_sum(inputs: Inputs, dropout: Dropout) -> bool:
    return inputs.residual is None and inputs.x_bias is None and dropout.seed is None


def add_norm(inputs: Inputs, dropout: Dropout, options: Options) -> tuple[Tensor, Tensor, Tensor | None]:
    """`y`, the sum (meaningful only with `return_sum`), and `y` in the second dtype."""
    y, *others = _new_results(inputs, dropout, options)
    total = others[-1] if options.return_sum and not _x_is_sum(inputs, dropout) else inputs.x
    return y, total, None if options.second_dtype is None else others[0]


@exported_as("add_norm")
def _new_results(inputs: Inputs, dropout: Dropout, options: Options) -> list[Tensor]:
    """`y`, then those of its second dtype and the sum that are wanted."""
    x, residual, *parameters = inputs
    tensors = [residual, *[contiguous(parameter) for parameter in parameters]]
    if needs_grad(*inputs):
        y, second, total = _AddNorm.apply(options, *dropout, x, *[distinct(tensor) for tensor in tensors])
    else:
        y, second, total, _ = _forward(Inputs(x, *tensors), dropout, options, save=False)
    return [tensor for tensor in (y, second, total if options.return_sum else None) if tensor is not None]


def add_norm_to_fp8(inputs: Inputs, dropout: Dropout, options: Options) -> tuple[Any, Tensor, Any]:
    """As `add_norm` at inference, with the second form of `y` in FP8, or else the only one."""
    x, residual, *parameters = inputs
    scale = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    rounded = Quantized(_rows_like(x, FP8), scale, options.second_dtype or options.out_dtype)
    y = _rows_like(x, None if options.second_dtype is None else options.out_dtype)
    total = _rows_like(x, options.sum_dtype if options.return_sum and not _x_is_sum(inputs, dropout) else None)
    inputs = Inputs(x, residual, *[contiguous(parameter) for parameter in parameters])
    add_norm_forward_fp8(inputs, Outputs(y, None, total, None), rounded, dropout, options)
    return rounded if y is None else y, x if total is None else total, rounded


def _forward(inputs: Inputs, dropout: Dropout, options: Options, save: bool) -> Outputs:
    x, stores_sum = inputs.x, (save or options.return_sum) and not _x_is_sum(inputs, dropout)
    outputs = Outputs(
        y=_rows_like(x, options.out_dtype),
        second=_rows_like(x, options.second_dtype),
        total=_rows_like(x, options.sum_dtype if stores_sum else None),
        stats=x.new_empty((*x.shape[:-1], 2), dtype=torch.float32) if save else None,
    )
    add_norm_forward(inputs, outputs, dropout, options)
    return outputs


@backward_nests_too
class _AddNorm(torch.autograd.Function):
    """Saves the sum, two numbers a row and the dropout seed."""

    @staticmethod
    def forward(ctx: Any, options: Options, p: float, seed: Tensor | None, *tensors: Any) -> tuple[Any, ...]:
        inputs = Inputs(*tensors)
        y, second, total, stats = _forward(inputs, Dropout(p, seed), options, save=True)
        ctx.save_for_backward(inputs.x if total is None else total, stats, inputs.weight, seed)
        ctx.set_materialize_grads(False)
        ctx.dtypes = [tensor if tensor is None else tensor.dtype for tensor in inputs]
        ctx.p, ctx.options = p, options
        return y, second, total

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, dy: Tensor | None, d_second: Tensor | None, d_sum: Tensor | None) -> tuple[Any, ...]:
        (total, stats, weight, seed), (_, _, _, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        upstream = Upstream(d_second, None, d_sum) if dy is None else Upstream(dy, d_second, d_sum)
        # Each gradient's dtype, or None where it is unwanted or no upstream gradient reaches it.
        to_y, dropout = upstream.y is not None, Dropout(ctx.p, seed)
        to_sum = to_y or d_sum is not None
        reached = zip(ctx.dtypes, wanted, (to_sum, to_sum, to_y, to_y, to_sum), strict=True)
        dtypes = [dtype if want and is_reached else None for dtype, want, is_reached in reached]
        if torch.is_grad_enabled():
            found = _differentiable_backward(upstream, total, weight, dropout, ctx.options)
            return None, None, None, *(None if d is None else x.to(d) for x, d in zip(found, dtypes, strict=True))
        x_dtype, residual_dtype, *parameter_dtypes = dtypes
        shared = seed is None and x_dtype == residual_dtype  # One tensor is then the gradient of both.
        dx, d_residual = _rows_like(total, x_dtype), _rows_like(total, None if shared else residual_dtype)
        d_parameters = [d if d is None else total.new_empty(total.shape[-1], dtype=d) for d in parameter_dtypes]
        if any(dtype is not None for dtype in dtypes):
            saved = total, stats.contiguous(), contiguous(weight)  # A hook may have changed their layout.
            add_norm_backward(upstream, *saved, Gradients(dx, d_residual, *d_parameters), dropout, ctx.options)
        return None, None, None, dx, dx if shared else d_residual, *d_parameters


def _differentiable_backward(
    upstream: Upstream, total: Tensor, weight: Tensor | None, dropout: Dropout, options: Options
) -> tuple[Any, ...]:
    """The float32 gradients of x, the residual, the weight, the bias and x's bias.

    The saved sum is an output of `_AddNorm`, so a second derivative reaches the addends through it.
    """
    dy, d_second, d_sum = (x if x is None else x.float() for x in upstream)
    dy = add_gradients(dy, d_second)
    needed = (total.requires_grad, weight is not None and weight.requires_grad)

    def normalize(s: Tensor, w: Tensor | None) -> list[Tensor]:
        return [normalize_in_steps(s, with_offset(w, options.weight_offset), options.eps, options.centered)]

    d_total, d_weight = differentiate(normalize, (total, weight), needed, [dy])
    dx = d_total = add_gradients(d_total, d_sum)
    if dx is not None and dropout.seed is not None:  # The kernel drops from a tensor of ones, to show its mask.
        options = Options(options.eps, options.centered, True, torch.float32, torch.float32, None)
        dx = dx * _forward(Inputs(torch.ones_like(total, dtype=torch.float32)), dropout, options, save=False).total  # type: ignore[operator]
    d_bias, d_x_bias = (x if x is None else x.reshape(-1, x.shape[-1]).sum(0) for x in (dy, dx))
    return dx, d_total, d_weight, d_bias, d_x_bias
