"""Allocation and autograd around the rotary kernel."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import are_batched
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from . import pytorch
from .kernel import rotate
from .pytorch import Angles


def _rotated(q: Tensor | None, k: Tensor | None, angles: Angles, inverse: bool) -> tuple[Any, Any]:
    q_out, k_out = (x if x is None else torch.empty_like(x) for x in (q, k))
    if q is not None or k is not None:
        rotate(q, k, None, angles, None, q_out, k_out, None, None, None, inverse, False)
    return q_out, k_out


@exported_as("rotary")
def rotary(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return _turn(q, k, Angles(positions, inv_freq, interleaved=interleaved), False)


@exported_as("rotary_from_tables")
def rotary_from_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _turn(q, k, Angles(None, None, cos, sin), False)


def _turn(q: Tensor | None, k: Tensor | None, angles: Angles, inverse: bool) -> tuple[Any, Any]:
    if needs_grad(q, k):
        return _Rotary.apply(q, distinct(k), inverse, *angles)
    return _rotated(q, k, angles, inverse)


@backward_nests_too
class _Rotary(torch.autograd.Function):
    """A rotation's gradient is its transpose, the opposite rotation, so no activation is saved."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor | None,
        k: Tensor | None,
        inverse: bool,
        positions: Any,
        inv_freq: Any,
        cos: Any,
        sin: Any,
        interleaved: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.inverse, ctx.interleaved = inverse, interleaved
        ctx.save_for_backward(positions, inv_freq, cos, sin)
        ctx.set_materialize_grads(False)
        return _rotated(q, k, Angles(positions, inv_freq, cos, sin, interleaved), inverse)

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None) -> tuple[Any, ...]:
        dq, dk = dq if ctx.needs_input_grad[0] else None, dk if ctx.needs_input_grad[1] else None
        angles = Angles._make([*ctx.saved_tensors, ctx.interleaved])
        turn = pytorch.rotate if are_batched(dq, dk) else _turn
        return *turn(dq, dk, angles, not ctx.inverse), None, None, None, None, None, None
