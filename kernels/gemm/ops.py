"""Autograd for `linear`. Inputs are checked, not empty, and [tokens, width]."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import Gradients
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .product import matmul, weight_gradient


@exported_as("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if needs_grad(x, weight, bias):
        return _Linear.apply(x, distinct(weight), contiguous(bias))
    return matmul(x, weight, contiguous(bias))


@backward_nests_too
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (x, weight), (want_x, want_weight, want_bias) = ctx.saved_tensors, ctx.needs_input_grad
        twice = want_weight and torch.is_grad_enabled()
        d_weight = linear(d_out.T, x.T, None) if twice else weight_gradient(d_out, x, weight, want_weight)
        return linear(d_out, weight.T, None) if want_x else None, d_weight, d_out.sum(0) if want_bias else None
