"""Allocation and autograd for the experts: route, two grouped GEMMs with the activation between them, and combine."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.feedforward.backward import feed_forward_hidden_backward
from fusedformer.kernels.feedforward.hidden import NEITHER, Pair, hidden_layer, scaled_hidden_layer
from fusedformer.kernels.gemm.eight_bit import scaled_matmul
from fusedformer.kernels.gemm.grouped import Groups, combined_rows, sorted_rows
from fusedformer.kernels.gemm.launcher import Activation
from fusedformer.kernels.gemm.operands import NO_TERM, cut_in_half
from fusedformer.kernels.gemm.product import empty_like_if, matmul, weight_gradient
from fusedformer.kernels.gemm.tiles import keeps_hidden
from fusedformer.kernels.runtime.arguments import distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import Gradients, differentiate, takes_batched_gradients
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from . import pytorch
from .pytorch import Mixture
from .routing import plan_routes


@exported_as("experts", allocate=lambda mixture, *_: mixture.x.new_empty(mixture.x.shape))
def experts(mixture: Mixture, activation: str, packed: bool) -> Tensor:
    if needs_grad(*mixture):
        return _Experts.apply(activation, packed, *[distinct(tensor) for tensor in mixture])
    return _forward(mixture, Activation(activation), packed, save=False)[0]


def in_eight_bits(mixture: Any, activation: str, packed: bool) -> Tensor:
    groups = plan_routes(mixture.indices, mixture.weights, mixture.w_in.shape[0])
    weights = cut_in_half(mixture.w_in)[::-1] if packed else (mixture.w_in, mixture.w_gate)
    hidden = scaled_hidden_layer(mixture.x, weights, NEITHER, activation, Dropout(0.0), groups)
    rows = scaled_matmul(hidden, mixture.w_out, None, mixture.x.dtype, groups)
    return combined_rows(rows, None, groups.rows, groups.weights)


def _halves(packed: Tensor | None) -> Pair:
    """Cuts the second axis, on which the gate comes first."""
    return NEITHER if packed is None else Pair(*packed.chunk(2, 1)[::-1])


def _forward(mixture: Mixture, kind: Activation, packed: bool, save: bool) -> tuple[Tensor, Pair, Groups]:
    groups = plan_routes(mixture.indices, mixture.weights, mixture.w_in.shape[0])
    weights = _halves(mixture.w_in) if packed else Pair(mixture.w_in, mixture.w_gate)
    hidden, saved = hidden_layer(mixture.x, weights, NEITHER, kind, Dropout(0.0), save, groups=groups)
    return combined_rows(matmul(hidden, mixture.w_out, None, groups), None, groups.rows, groups.weights), saved, groups


@backward_nests_too
class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, packed: bool, *tensors: Any) -> Tensor:
        mixture = Mixture(*tensors)
        gated = packed or mixture.w_gate is not None
        kind = Activation(activation, gated and keeps_hidden(mixture.x.device, mixture.x.dtype, activation, gated))
        out, saved, groups = _forward(mixture, kind, packed, save=True)
        ctx.save_for_backward(*mixture, *saved, *groups.tensors())
        ctx.activation, ctx.packed, ctx.size = kind, packed, groups.size
        return out

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, indices, weights, w_in, w_gate, w_out, main, gate, *routing = ctx.saved_tensors
        (_, _, *wanted), kind = ctx.needs_input_grad, ctx.activation
        if torch.is_grad_enabled():

            def mix(*tensors: Any) -> list[Tensor]:
                return [pytorch.experts(Mixture(*tensors), kind.name, ctx.packed)]

            return None, None, *differentiate(mix, (x, indices, weights, w_in, w_gate, w_out), wanted, [d_out])
        want_x, _, want_weights, want_w_in, want_w_gate, want_w_out = wanted
        groups = Groups._make([*(each.contiguous() for each in routing), ctx.size])  # A hook may have strided them.
        d_y = sorted_rows(d_out, groups, kind.keeps_hidden)
        hidden = empty_like_if(want_w_out and not kind.keeps_hidden, main)
        d_weights = weights.new_empty(weights.shape) if want_weights else None
        # Each weight has one gradient, so a packed one takes a single product for `x` and a single one for itself.
        d_main = main.new_empty((main.shape[0], w_in.shape[1])) if want_x or want_w_in else None
        d_gate = None if w_gate is None else empty_like_if(want_x or want_w_gate, gate)
        d_pre = _halves(d_main) if ctx.packed else Pair(d_main, d_gate)
        feed_forward_hidden_backward(
            d_y, w_out, NO_TERM, Pair(main, gate), kind, None, groups, hidden, d_pre, NEITHER, d_weights
        )
        d_w_out = weight_gradient(d_y, main if kind.keeps_hidden else hidden, w_out, want_w_out, groups)
        del d_y, hidden
        d_x = None
        if want_x and d_main is not None:
            through_gate = None if d_gate is None else matmul(d_gate, w_gate.mT, None, groups)
            d_x = combined_rows(matmul(d_main, w_in.mT, None, groups), through_gate, groups.rows, None)
            del through_gate
        x = sorted_rows(x, groups) if want_w_in or want_w_gate else None
        d_w_in = weight_gradient(d_main, x, w_in, want_w_in, groups)
        d_w_gate = weight_gradient(d_gate, x, w_gate, want_w_gate, groups)
        return None, None, d_x, None, d_weights, d_w_in, d_w_gate, d_w_out
