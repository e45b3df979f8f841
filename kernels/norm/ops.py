"""Allocation and autograd around the norm kernels."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.double_backward import add_gradients, differentiate
from fusedformer.kernels.export import exported_as
from fusedformer.kernels.norm.backward import add_norm_backward
from fusedformer.kernels.norm.forward import add_norm_forward
from fusedformer.kernels.norm.pytorch import normalize_in_steps
from fusedformer.kernels.seed import Dropout, new_dropout


def _rows_like(x: Tensor, dtype: torch.dtype | None) -> Any:
    return None if dtype is None else torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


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
    """`y`, the sum (meaningful only with `return_sum`), and `y` in the second dtype."""
    x_is_sum = residual is None and x_bias is None and not dropout_p
    options = (eps, dropout_p, centered, return_sum, out_dtype, second_dtype, None if x_is_sum else sum_dtype)
    y, *others = _new_results(x, residual, weight, bias, x_bias, *options)
    return y, others[-1] if return_sum and not x_is_sum else x, None if second_dtype is None else others[0]


@exported_as("add_norm")
def _new_results(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    x_bias: Tensor | None,
    eps: float,
    dropout_p: float,
    centered: bool,
    return_sum: bool,
    out_dtype: torch.dtype,
    second_dtype: torch.dtype | None,
    sum_dtype: torch.dtype | None,  # None where `x` is the sum
) -> list[Tensor]:
    """`y`, then those of its second dtype and the sum that are wanted."""
    inputs = (x, residual, contiguous(weight), contiguous(bias), contiguous(x_bias))
    if needs_grad(*inputs):
        others = [t if t is None else distinct(t) for t in inputs[1:]]
        y, second, total = _AddNorm.apply(x, *others, eps, dropout_p, centered, out_dtype, second_dtype, sum_dtype)
    else:
        y, second, total = (_rows_like(x, d) for d in (out_dtype, second_dtype, sum_dtype if return_sum else None))
        add_norm_forward(*inputs, y, second, total, None, new_dropout(dropout_p, x.device), eps, centered)
    return [t for t in (y, second, total if return_sum else None) if t is not None]


class _AddNorm(torch.autograd.Function):
    """Saves the sum, two numbers a row and the dropout seed."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        x_bias: Tensor | None,
        eps: float,
        dropout_p: float,
        centered: bool,
        out_dtype: torch.dtype,
        second_dtype: torch.dtype | None,
        sum_dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        y, second, total = _rows_like(x, out_dtype), _rows_like(x, second_dtype), _rows_like(x, sum_dtype)
        stats = torch.empty((*x.shape[:-1], 2), dtype=torch.float32, device=x.device)
        dropout = new_dropout(dropout_p, x.device)
        add_norm_forward(x, residual, weight, bias, x_bias, y, second, total, stats, dropout, eps, centered)
        ctx.save_for_backward(x if total is None else total, stats, weight, dropout.seed)
        ctx.set_materialize_grads(False)
        ctx.dtypes = [t if t is None else t.dtype for t in (x, residual, weight, bias, x_bias)]
        ctx.threshold, ctx.gain, ctx.eps, ctx.centered = dropout.threshold, dropout.gain, eps, centered
        return y, second, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, d_second: Tensor | None, d_sum: Tensor | None) -> tuple[Any, ...]:
        total, stats, weight, seed = ctx.saved_tensors
        if dy is None:
            dy, d_second = d_second, None
        # The dtype of each gradient, or None where it is unwanted or no upstream gradient reaches it.
        to_sum, to_y = dy is not None or d_sum is not None, dy is not None
        dtypes = [
            ctx.dtypes[i] if reached and ctx.needs_input_grad[i] else None
            for i, reached in enumerate((to_sum, to_sum, to_y, to_y, to_sum))
        ]
        dropout = Dropout(seed, ctx.threshold, ctx.gain)
        if torch.is_grad_enabled():
            found = _differentiable_backward(total, weight, dropout, ctx.eps, ctx.centered, dy, d_second, d_sum)
            return *(None if d is None else x.to(d) for x, d in zip(found, dtypes, strict=True)), *(None,) * 6
        x_dtype, residual_dtype, *parameter_dtypes = dtypes
        shared = seed is None and x_dtype == residual_dtype  # one tensor is the gradient of both
        dx, d_residual = _rows_like(total, x_dtype), _rows_like(total, None if shared else residual_dtype)
        width, device = total.shape[-1], total.device
        d_weight, d_bias, d_x_bias = (
            d if d is None else torch.empty(width, dtype=d, device=device) for d in parameter_dtypes
        )
        grads = (dx, d_residual, d_weight, d_bias, d_x_bias)
        if any(grad is not None for grad in grads):
            # A hook on saved tensors may have changed their layout.
            saved = (total, stats.contiguous(), contiguous(weight))
            add_norm_backward(dy, d_second, d_sum, *saved, *grads, dropout, ctx.centered)
        return dx, dx if shared else d_residual, *grads[2:], None, None, None, None, None, None


def _differentiable_backward(
    total: Tensor, weight: Tensor | None, dropout: Dropout, eps: float, centered: bool, *upstream: Tensor | None
) -> tuple[Any, ...]:
    """The float32 gradients of x, the residual, the weight, the bias and x's bias.

    The saved sum is an output of `_AddNorm`, so a second derivative reaches the addends through it.
    """
    dy, d_second, d_sum = (x if x is None else x.float() for x in upstream)
    dy = add_gradients(dy, d_second)
    needed = (total.requires_grad, weight is not None and weight.requires_grad)
    d_total, d_weight = differentiate(
        lambda s, w: [normalize_in_steps(s, w, eps, centered)], (total, weight), needed, [dy]
    )
    dx = d_total = add_gradients(d_total, d_sum)
    if dx is not None and dropout.seed is not None:  # the kernel drops from a tensor of ones to show its mask
        ones, unused, factors = torch.ones_like(dx), _rows_like(dx, torch.float32), _rows_like(dx, torch.float32)
        add_norm_forward(ones, None, None, None, None, unused, None, factors, None, dropout, eps, centered)
        dx = dx * factors
    d_bias, d_x_bias = (x if x is None else x.reshape(-1, x.shape[-1]).sum(0) for x in (dy, dx))
    return dx, d_total, d_weight, d_bias, d_x_bias
