"""Allocation and autograd around the rotary kernel."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .kernel import rotate


def _rotated(q: Tensor | None, k: Tensor | None, positions: Tensor, inv_freq: Tensor, inverse: bool) -> tuple[Any, Any]:
    q_out, k_out = (x if x is None else torch.empty_like(x) for x in (q, k))
    if q is not None or k is not None:
        rotate(q, k, None, positions, inv_freq, None, q_out, k_out, None, None, inverse)
    return q_out, k_out


@exported_as("rotary")
def rotary(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor) -> tuple[Tensor, Tensor]:
    return _turn(q, k, positions, inv_freq, False)


def _turn(q: Tensor | None, k: Tensor | None, positions: Tensor, inv_freq: Tensor, inverse: bool) -> tuple[Any, Any]:
    if needs_grad(q, k):
        return _Rotary.apply(q, distinct(k), positions, inv_freq, inverse)
    return _rotated(q, k, positions, inv_freq, inverse)


@backward_nests_too
class _Rotary(torch.autograd.Function):
    """A rotation's gradient is the opposite rotation, so no activation is saved."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor | None, k: Tensor | None, positions: Tensor, inv_freq: Tensor, inverse: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.inverse = inverse
        ctx.save_for_backward(positions, inv_freq)
        ctx.set_materialize_grads(False)
        return _rotated(q, k, positions, inv_freq, inverse)

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None) -> tuple[Any, ...]:
        positions, inv_freq = ctx.saved_tensors
        dq, dk = dq if ctx.needs_input_grad[0] else None, dk if ctx.needs_input_grad[1] else None
        return *_turn(dq, dk, positions, inv_freq, not ctx.inverse), None, None, None
