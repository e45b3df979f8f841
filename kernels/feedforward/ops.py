"""Allocation and autograd for the feed-forward block. Inputs are checked, not empty, and [tokens, width]."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.gemm.grouped import UNGROUPED
from fusedformer.kernels.gemm.launcher import Activation
from fusedformer.kernels.gemm.ops import linear
from fusedformer.kernels.gemm.product import empty_like_if, gemm, matmul, weight_gradient
from fusedformer.kernels.gemm.tiles import keeps_hidden
from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import Gradients, WithValue, add_gradients, differentiate, placeholder
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .activations import DEAD
from .hidden import Pair, feed_forward_hidden_backward, hidden_layer
from .pytorch import ACTIVATIONS, Weights


@exported_as("feed_forward")
def feed_forward(x: Tensor, weights: Weights, activation: str, dropout: Dropout) -> Tensor:
    w_in, w_out, w_gate, b_in, b_gate, b_out = weights
    b_in, b_gate, b_out = contiguous(b_in), contiguous(b_gate), contiguous(b_out)
    if needs_grad(x, w_in, b_in, w_gate, b_gate):
        parameters = [distinct(tensor) for tensor in (w_in, w_out, w_gate, b_in, b_gate, b_out)]
        return _FeedForward.apply(activation, *dropout, x, *parameters)[0]
    hidden, _ = hidden_layer(x, Pair(w_in, w_gate), Pair(b_in, b_gate), Activation(activation), dropout, save=False)
    return linear(hidden, w_out, b_out)


@backward_nests_too
class _FeedForward(torch.autograd.Function):
    """Returns the result and, where `x` is not saved, a placeholder for it."""

    @staticmethod
    def forward(ctx: Any, activation: str, p: float, seed: Any, x: Tensor, *weights: Any) -> tuple[Tensor, Any]:
        (w_in, w_out, w_gate, b_in, b_gate, b_out), dropout = weights, Dropout(p, seed)
        _, _, _, _, want_w_in, want_w_out, want_w_gate, *_ = ctx.needs_input_grad
        kind = Activation(activation, keeps_hidden(x.device, x.dtype, activation, w_gate is not None))
        hidden, saved = hidden_layer(x, Pair(w_in, w_gate), Pair(b_in, b_gate), kind, dropout, save=True)
        saves_x = want_w_in or want_w_gate or _saves_slope(kind, w_gate)
        kept = hidden if kind.keeps_hidden and want_w_out and hidden is not saved.main else None
        stand_in = None if saves_x or torch.compiler.is_dynamo_compiling() else placeholder(x, x.shape, x.dtype)
        ctx.save_for_backward(x if saves_x else stand_in, w_in, w_out, w_gate, b_in, b_gate, *saved, kept)
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.gain = kind, None if seed is None else dropout.gain
        return matmul(hidden, w_out, b_out), stand_in

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_stand_in: Tensor | None) -> Gradients:
        if d_out is None:
            return None, None, None, d_stand_in, *(None,) * 6
        x, w_in, w_out, w_gate, b_in, b_gate, main, gate, kept = ctx.saved_tensors
        _, _, _, *wanted, want_b_out = ctx.needs_input_grad
        want_x, want_w_in, want_w_out, want_w_gate, want_b_in, want_b_gate = wanted
        d_out, saved, kind = d_out.contiguous(), Pair(main, gate), ctx.activation
        d_b_out = d_out.sum(0) if want_b_out else None
        if torch.is_grad_enabled():
            block = functools.partial(_from_saved, saved, kind, 1.0 if ctx.gain is None else ctx.gain)
            d_x, *others = differentiate(block, (x, w_in, w_out, w_gate, b_in, b_gate), wanted, [d_out])
            return None, None, None, add_gradients(d_x, d_stand_in), *others, d_b_out
        hidden = empty_like_if(want_w_out and not kind.keeps_hidden, main)
        d_pre = Pair(empty_like_if(want_x or want_w_in, main), empty_like_if(want_x or want_w_gate, gate))
        d_biases = Pair(*[main.new_empty(main.shape[1]) if want else None for want in (want_b_in, want_b_gate)])
        feed_forward_hidden_backward(d_out, w_out, saved, kind, ctx.gain, UNGROUPED, hidden, d_pre, d_biases, None)
        if kind.keeps_hidden:
            hidden = main if kept is None else kept
        d_w_out = weight_gradient(d_out, hidden, w_out, want_w_out)
        del hidden
        d_x = None
        if want_x and d_pre.main is not None:
            d_x = matmul(d_pre.main, w_in.T)
            if d_pre.gate is not None:
                gemm(d_pre.gate, w_gate.T, None, UNGROUPED, True, d_x)
        d_w_in = weight_gradient(d_pre.main, x, w_in, want_w_in)
        d_w_gate = weight_gradient(d_pre.gate, x, w_gate, want_w_gate)
        return None, None, None, add_gradients(d_x, d_stand_in), d_w_in, d_w_out, d_w_gate, *d_biases, d_b_out


def _saves_slope(kind: Activation, w_gate: Tensor | None) -> bool:
    return kind.keeps_hidden and w_gate is None and kind.name != "relu"


def _from_saved(saved: Any, kind: Activation, gain: float, x: Tensor, *weights: Any) -> list[Tensor]:
    """The block on PyTorch's operators, without its last bias.

    The pre-activations take their values from what the forward saved, as `hidden.py` lists it. That holds dropout's
    mask too, and is there when `x` is only a placeholder.
    """
    w_in, w_out, w_gate, b_in, b_gate = weights
    activate, main, value = ACTIVATIONS[kind.name], F.linear(x, w_in, b_in).float(), saved.main.float()
    factor: Tensor | float = gain
    if w_gate is not None:
        factor = activate(WithValue.apply(F.linear(x, w_gate, b_gate).float(), saved.gate.float())) * gain
    with torch.no_grad():
        if _saves_slope(kind, w_gate):
            value = main.masked_fill(value == 0, DEAD.value)
        elif kind.keeps_hidden:
            value = torch.where(value == 0, 0, value / factor)
    main = WithValue.apply(main, value)
    hidden = (activate(main) if w_gate is None else main) * factor
    return [F.linear(hidden.to(x.dtype), w_out)]
