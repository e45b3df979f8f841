"""Allocation and autograd for `linear` and `linear_each`. Inputs are checked, not empty, and [tokens, width]."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.quantized import Quantized
from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import Gradients, are_batched
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .eight_bit import as_input, is_widened, widened
from .low_rank import adapted_matmul, term_of
from .operands import unadapted
from .product import matmul, weight_gradient
from .projections import Three, ThreeTerms, gemm_each


@exported_as("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if needs_grad(x, weight, bias):
        return _Linear.apply(x, distinct(weight), contiguous(bias))
    return matmul(x, weight, contiguous(bias))


def linear_each(x: Any, weights: Sequence[Any], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Up to three products in one launch, with no autograd. The weights are of one kind, adapters aside."""
    biases = [contiguous(bias) for bias in biases]
    if is_widened(weights[0], x):
        return tuple(_widened_linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))
    data, scale = as_input(x, weights[0])
    outs = [data.new_empty((x.shape[0], weight.shape[0]), dtype=x.dtype) for weight in weights]
    bases, terms = [unadapted(weight) for weight in weights], ThreeTerms(*[term_of(x, weight) for weight in weights])
    if type(bases[0]) is Quantized:
        matrices, scales = Three(*[w.data for w in bases]), Three(*[w.scale for w in bases])
    else:
        matrices, scales = Three(*bases), Three()
    gemm_each(data, scale, matrices, scales, Three(*biases), terms, Three(*outs))
    return tuple(outs)


def _widened_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    matrix = widened(unadapted(weight), x.dtype)
    return adapted_matmul(x, matrix, None if bias is None else bias.to(x.dtype), term_of(x, weight))


@backward_nests_too
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (x, weight), (want_x, want_weight, want_bias) = ctx.saved_tensors, ctx.needs_input_grad
        product = F.linear if are_batched(d_out) else linear
        if want_weight and (torch.is_grad_enabled() or product is F.linear):
            d_weight: Tensor | None = product(d_out.T, x.T, None)
        else:
            d_weight = weight_gradient(d_out, x, weight, want_weight)
        return product(d_out, weight.T, None) if want_x else None, d_weight, d_out.sum(0) if want_bias else None
