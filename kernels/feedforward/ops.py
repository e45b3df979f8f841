"""Allocation and autograd for the feed-forward kernels. Inputs are checked, not empty, and [tokens, width]."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.checkpointing import is_selective
from fusedformer.kernels.double_backward import Gradients, WithValue, add_gradients, differentiate, placeholder
from fusedformer.kernels.export import exported_as
from fusedformer.kernels.feedforward import pytorch
from fusedformer.kernels.feedforward.activations import DEAD
from fusedformer.kernels.feedforward.dispatch import experts_combine, sorted_rows
from fusedformer.kernels.feedforward.gemm import UNGROUPED, Activation, Groups
from fusedformer.kernels.feedforward.hidden import NEITHER, Pair, feed_forward_hidden, feed_forward_hidden_backward
from fusedformer.kernels.feedforward.product import feed_forward_product, feed_forward_weight_gradient, goes_to_cublas
from fusedformer.kernels.feedforward.routing import plan_routes
from fusedformer.kernels.feedforward.tiles import keeps_hidden
from fusedformer.kernels.seed import Dropout, new_dropout


def _like(tensor: Tensor | None, wanted: bool) -> Tensor | None:
    return torch.empty_like(tensor) if wanted and tensor is not None else None


def _distinct(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else distinct(tensor) for tensor in tensors]


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None, groups: Groups = UNGROUPED) -> Tensor:
    if is_selective() and goes_to_cublas(a, groups):  # as the operator that a policy looks for
        with torch._C._DisableAutocast():
            return F.linear(a, b, bias)
    out = a.new_empty((a.shape[0], b.shape[-2]))
    feed_forward_product(a, b, bias, groups, False, out)
    return out


def _weight_gradient(d_y: Any, x: Any, weight: Any, wanted: bool, groups: Groups = UNGROUPED) -> Tensor | None:
    out = _like(weight, wanted)  # laid out like the weight, or autograd would copy it
    if out is not None:
        feed_forward_weight_gradient(d_y, x, groups, out)
    return out


def _hidden(
    x: Tensor, weights: Pair, biases: Pair, activation: Activation, dropout: Dropout, groups: Groups, save: bool
) -> tuple[Tensor, Pair]:
    """The hidden layer, and what the backward's kernel reads."""
    assert weights.main is not None
    rows = (x if groups.tokens is None else groups.tokens).shape[0]
    hidden, gated = x.new_empty((rows, weights.main.shape[-2])), weights.gate is not None
    reads_hidden = activation.keeps_hidden and (gated or activation.name == "relu")
    saved = Pair(_like(hidden, save and not reads_hidden), _like(hidden, save and gated))
    feed_forward_hidden(x, weights, biases, activation, dropout, groups, hidden, saved)
    return hidden, Pair(hidden, saved.gate) if reads_hidden else saved


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        want_x, want_weight, want_bias = ctx.needs_input_grad
        if torch.is_grad_enabled() and want_weight:
            d_weight: Tensor | None = linear(d_out.T, x.T, None)
        else:
            d_weight = _weight_gradient(d_out, x, weight, want_weight)
        return linear(d_out, weight.T, None) if want_x else None, d_weight, d_out.sum(0) if want_bias else None


@exported_as("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if needs_grad(x, weight, bias):
        return Linear.apply(x, distinct(weight), contiguous(bias))
    return _product(x, weight, contiguous(bias))


class FeedForward(torch.autograd.Function):
    """Returns the result and, where `x` is not saved, a placeholder for it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_in: Tensor,
        b_in: Tensor | None,
        w_gate: Tensor | None,
        b_gate: Tensor | None,
        w_out: Tensor,
        b_out: Tensor | None,
        activation: str,
        dropout_p: float,
    ) -> tuple[Tensor, Tensor | None]:
        dropout = new_dropout(dropout_p, x.device)
        kind = Activation(activation, keeps_hidden(x.device, x.dtype, activation, w_gate is not None))
        hidden, saved = _hidden(x, Pair(w_in, w_gate), Pair(b_in, b_gate), kind, dropout, UNGROUPED, save=True)
        saves_x = ctx.needs_input_grad[1] or ctx.needs_input_grad[3] or _saves_slope(kind, w_gate)
        kept = hidden if kind.keeps_hidden and ctx.needs_input_grad[5] and hidden is not saved.main else None
        stand_in = None if saves_x or torch.compiler.is_dynamo_compiling() else placeholder(x, x.shape, x.dtype)
        ctx.save_for_backward(x if saves_x else stand_in, w_in, b_in, w_gate, b_gate, w_out, *saved, kept)
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.gain = kind, None if dropout.seed is None else dropout.gain
        return _product(hidden, w_out, b_out), stand_in

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_stand_in: Tensor | None) -> Gradients:
        if d_out is None:
            return d_stand_in, *(None,) * 8
        x, w_in, b_in, w_gate, b_gate, w_out, main, gate, kept = ctx.saved_tensors
        want_x, want_w_in, want_b_in, want_w_gate, want_b_gate, want_w_out, want_b_out, _, _ = ctx.needs_input_grad
        d_out, saved, kind = d_out.contiguous(), Pair(main, gate), ctx.activation
        d_b_out = d_out.sum(0) if want_b_out else None
        if torch.is_grad_enabled():
            block = functools.partial(_from_saved, saved, kind, 1.0 if ctx.gain is None else ctx.gain)
            inputs = (x, w_in, b_in, w_gate, b_gate, w_out)
            d_x, *others = differentiate(block, inputs, ctx.needs_input_grad[:6], [d_out])
            return add_gradients(d_x, d_stand_in), *others, d_b_out, None, None
        hidden = _like(main, want_w_out and not kind.keeps_hidden)
        d_pre = Pair(_like(main, want_x or want_w_in), _like(gate, want_x or want_w_gate))
        d_biases = Pair(*[main.new_empty(main.shape[1]) if want else None for want in (want_b_in, want_b_gate)])
        feed_forward_hidden_backward(d_out, w_out, saved, kind, ctx.gain, UNGROUPED, hidden, d_pre, d_biases, None)
        if kind.keeps_hidden:
            hidden = main if kept is None else kept
        d_w_out = _weight_gradient(d_out, hidden, w_out, want_w_out)
        del hidden
        d_x = None
        if want_x and d_pre.main is not None:
            d_x = _product(d_pre.main, w_in.T)
            if d_pre.gate is not None:
                feed_forward_product(d_pre.gate, w_gate.T, None, UNGROUPED, True, d_x)
        d_w_in = _weight_gradient(d_pre.main, x, w_in, want_w_in)
        d_w_gate = _weight_gradient(d_pre.gate, x, w_gate, want_w_gate)
        d_x = add_gradients(d_x, d_stand_in)
        return d_x, d_w_in, d_biases.main, d_w_gate, d_biases.gate, d_w_out, d_b_out, None, None


def _saves_slope(kind: Activation, w_gate: Tensor | None) -> bool:
    return kind.keeps_hidden and w_gate is None and kind.name != "relu"


def _from_saved(
    saved: Pair,
    kind: Activation,
    gain: float,
    x: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    w_out: Tensor,
) -> list[Tensor]:
    """The block on PyTorch's operators, without its last bias.

    The pre-activations take their values from what the forward saved, as `hidden.py` lists it. That holds dropout's
    mask too, and is there when `x` is only a placeholder.
    """
    assert saved.main is not None
    activate, main, value = pytorch.ACTIVATIONS[kind.name], F.linear(x, w_in, b_in).float(), saved.main.float()
    factor: Tensor | float = gain
    if w_gate is not None and saved.gate is not None:
        factor = activate(WithValue.apply(F.linear(x, w_gate, b_gate).float(), saved.gate.float())) * gain
    with torch.no_grad():
        if _saves_slope(kind, w_gate):
            value = main.masked_fill(value == 0, DEAD.value)
        elif kind.keeps_hidden:
            value = torch.where(value == 0, 0, value / factor)
    main = WithValue.apply(main, value)
    hidden = (activate(main) if w_gate is None else main) * factor
    return [F.linear(hidden.to(x.dtype), w_out)]


@exported_as("feed_forward")
def feed_forward(
    x: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    activation: str,
    dropout_p: float,
) -> Tensor:
    b_in, b_gate = contiguous(b_in), contiguous(b_gate)
    if needs_grad(x, w_in, b_in, w_gate, b_gate):
        parameters = _distinct(w_in, b_in, w_gate, b_gate, w_out, contiguous(b_out))
        return FeedForward.apply(x, *parameters, activation, dropout_p)[0]
    dropout, kind = new_dropout(dropout_p, x.device), Activation(activation)
    hidden, _ = _hidden(x, Pair(w_in, w_gate), Pair(b_in, b_gate), kind, dropout, UNGROUPED, save=False)
    return linear(hidden, w_out, b_out)


def _combined(y: Tensor, second: Tensor | None, rows: Any, row_weights: Tensor | None) -> Tensor:
    out = y.new_empty((rows.shape[0], y.shape[1]))
    experts_combine(y, second, rows, row_weights, out)
    return out


def _halves(packed: Tensor | None, axis: int) -> Pair:
    """The gate's comes first."""
    return NEITHER if packed is None else Pair(*packed.chunk(2, axis)[::-1])


def _mixture(
    x: Tensor, groups: Groups, weights: Pair, w_out: Tensor, kind: Activation, save: bool
) -> tuple[Tensor, Pair]:
    hidden, saved = _hidden(x, weights, NEITHER, kind, new_dropout(0.0, x.device), groups, save)
    return _combined(_product(hidden, w_out, None, groups), None, groups.rows, groups.weights), saved


class Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        w_in: Tensor,
        w_gate: Tensor | None,
        w_out: Tensor,
        activation: str,
        packed: bool,
    ) -> Tensor:
        groups = plan_routes(indices, weights, w_in.shape[0])
        gated = packed or w_gate is not None
        kind = Activation(activation, gated and keeps_hidden(x.device, x.dtype, activation, gated))
        out, saved = _mixture(x, groups, _halves(w_in, 1) if packed else Pair(w_in, w_gate), w_out, kind, save=True)
        ctx.save_for_backward(x, indices, weights, w_in, w_gate, w_out, *saved, *groups[:-1])
        ctx.activation, ctx.packed, ctx.size = kind, packed, groups.size
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, indices, weights, w_in, w_gate, w_out, main, gate, *routing = ctx.saved_tensors
        if torch.is_grad_enabled():
            mixture = functools.partial(pytorch.experts, activation=ctx.activation.name, packed=ctx.packed)
            inputs = (x, indices, weights, w_in, w_gate, w_out)
            found = differentiate(lambda *given: [mixture(*given)], inputs, ctx.needs_input_grad[:6], [d_out])
            return *found, None, None
        starts, owners, tokens, row_weights, rows = (each.contiguous() for each in routing)  # a hook may stride them
        want_x, _, want_weights, want_w_in, want_w_gate, want_w_out, _, _ = ctx.needs_input_grad
        groups = Groups(starts, owners, tokens, row_weights, rows, ctx.size)
        saved, kind = Pair(main, gate), ctx.activation
        d_y, hidden = sorted_rows(d_out, groups, kind.keeps_hidden), _like(main, want_w_out and not kind.keeps_hidden)
        d_weights = torch.empty_like(rows, dtype=weights.dtype) if want_weights else None
        # One gradient for each weight, so a packed one takes a single product for `x` and a single one for itself.
        d_main = main.new_empty((main.shape[0], w_in.shape[1])) if want_x or want_w_in else None
        d_gate = None if w_gate is None else _like(gate, want_x or want_w_gate)
        d_pre = _halves(d_main, 1) if ctx.packed else Pair(d_main, d_gate)
        feed_forward_hidden_backward(d_y, w_out, saved, kind, None, groups, hidden, d_pre, NEITHER, d_weights)
        d_w_out = _weight_gradient(d_y, main if kind.keeps_hidden else hidden, w_out, want_w_out, groups)
        del d_y, hidden
        d_x = None
        if want_x and d_main is not None:
            through_gate = None if d_gate is None else _product(d_gate, w_gate.mT, None, groups)
            d_x = _combined(_product(d_main, w_in.mT, None, groups), through_gate, rows, None)
            del through_gate
        x = sorted_rows(x, groups) if want_w_in or want_w_gate else None
        d_w_in = _weight_gradient(d_main, x, w_in, want_w_in, groups)
        d_w_gate = _weight_gradient(d_gate, x, w_gate, want_w_gate, groups)
        return d_x, None, d_weights, d_w_in, d_w_gate, d_w_out, None, None


@exported_as("experts", allocate=lambda x, *_: x.new_empty(x.shape))
def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_gate: Tensor | None,
    w_out: Tensor,
    activation: str,
    packed: bool,
) -> Tensor:
    if needs_grad(x, weights, w_in, w_gate, w_out):
        return Experts.apply(x, indices, *_distinct(weights, w_in, w_gate, w_out), activation, packed)
    groups = plan_routes(indices, weights, w_in.shape[0])
    first = _halves(w_in, 1) if packed else Pair(w_in, w_gate)
    return _mixture(x, groups, first, w_out, Activation(activation), save=False)[0]
