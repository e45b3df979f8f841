"""Allocation and autograd for the feed-forward block. Inputs are checked, not empty, and [tokens, width]."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.gemm import low_rank
from fusedformer.kernels.gemm.eight_bit import is_widened, scaled_matmul, widened
from fusedformer.kernels.gemm.grouped import UNGROUPED
from fusedformer.kernels.gemm.launcher import Activation
from fusedformer.kernels.gemm.low_rank import Pass, accumulate, adapted_matmul, taken_apart
from fusedformer.kernels.gemm.operands import Adapted
from fusedformer.kernels.gemm.ops import linear, linear_each
from fusedformer.kernels.gemm.product import empty_like_if, weight_gradient
from fusedformer.kernels.gemm.tiles import keeps_hidden
from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import (
    Gradients,
    WithValue,
    add_gradients,
    differentiate,
    placeholder,
    takes_batched_gradients,
)
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from .activations import DEAD
from .backward import feed_forward_hidden_backward
from .hidden import Pair, Terms, hidden_layer, scaled_hidden_layer
from .pytorch import ACTIVATIONS, Weights


@exported_as("feed_forward")
def feed_forward(x: Tensor, weights: Weights, activation: str, dropout: Dropout) -> Tensor:
    return with_adapters(x, weights, activation, dropout)


def with_adapters(x: Tensor, weights: Weights, activation: str, dropout: Dropout) -> Tensor:
    """Any of the three matrices may be `Adapted`."""
    w_in, of_in, in_rates = taken_apart(weights.w_in)
    w_out, of_out, out_rates = taken_apart(weights.w_out)
    w_gate, of_gate, gate_rates = taken_apart(weights.w_gate)
    b_in, b_gate, b_out = contiguous(weights.b_in), contiguous(weights.b_gate), contiguous(weights.b_out)
    if needs_grad(x, w_in, b_in, w_gate, b_gate, *of_in, *of_gate):
        parameters = [distinct(tensor) for tensor in (w_in, w_out, w_gate, b_in, b_gate, b_out)]
        rates = in_rates, out_rates, gate_rates
        return _FeedForward.apply(activation, *dropout, rates, x, *parameters, *of_in, *of_out, *of_gate)[0]
    terms = Terms.of(x, weights.w_in, weights.w_gate)
    hidden, _ = hidden_layer(x, Pair(w_in, w_gate), Pair(b_in, b_gate), Activation(activation), dropout, False, terms)
    last: Any = low_rank.linear if type(weights.w_out) is Adapted else linear
    return last(hidden, weights.w_out, b_out)


def in_eight_bits(x: Any, weights: Any, activation: str, dropout: Dropout) -> Tensor:
    w_in, w_out, w_gate, *biases = weights
    if is_widened(w_in, x):
        matrices = [None if w is None else widened(w, x.dtype) for w in (w_in, w_out, w_gate)]
        cast = [None if bias is None else bias.to(x.dtype) for bias in biases]
        return with_adapters(x, Weights._make([*matrices, *cast]), activation, dropout)
    b_in, b_gate, b_out = (contiguous(bias) for bias in biases)
    is_exact = type(w_out) is Adapted  # An adapter reads the hidden layer before it is rounded to FP8.
    hidden = scaled_hidden_layer(x, (w_in, w_gate), Pair(b_in, b_gate), activation, dropout, is_exact=is_exact)
    return linear_each(hidden[0], [w_out], [b_out])[0] if is_exact else scaled_matmul(hidden, w_out, b_out, x.dtype)


@backward_nests_too
class _FeedForward(torch.autograd.Function):
    """Returns the result and, where `x` is not saved, a placeholder for it.

    After the six `Weights` come the two factors of each matrix's adapter, or None. `rates` are those adapters'.
    """

    @staticmethod
    def forward(ctx: Any, activation: str, p: float, seed: Any, rates: Any, x: Tensor, *tensors: Any) -> Any:
        (w_in, w_out, w_gate, b_in, b_gate, b_out, *factors), dropout = tensors, Dropout(p, seed)
        _, _, _, _, _, want_w_in, want_w_out, want_w_gate, _, _, _, *want_factors = ctx.needs_input_grad
        want_of_in, want_of_out, want_of_gate = _by_matrix(want_factors)
        of_in, of_out, of_gate = _by_matrix(factors)
        kind = Activation(activation, keeps_hidden(x.device, x.dtype, activation, w_gate is not None))
        gate, main = Pass.of(x, of_gate, rates[2]), Pass.of(x, of_in, rates[0])
        terms = Terms(main.term(), gate.term())
        hidden, saved = hidden_layer(x, Pair(w_in, w_gate), Pair(b_in, b_gate), kind, dropout, True, terms)
        last = Pass.of(hidden, of_out, rates[1])
        saves_x = want_w_in or want_w_gate or any((*want_of_in, *want_of_gate)) or _saves_slope(kind, w_gate)
        kept = hidden if kind.keeps_hidden and (want_w_out or want_of_out[0]) and hidden is not saved.main else None
        stand_in = None if saves_x or torch.compiler.is_dynamo_compiling() else placeholder(x, x.shape, x.dtype)
        weights = w_in, w_out, w_gate, b_in, b_gate
        ctx.save_for_backward(x if saves_x else stand_in, *weights, *saved, kept, *main, *last, *gate)
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.gain, ctx.rates = kind, None if seed is None else dropout.gain, rates
        return adapted_matmul(hidden, w_out, b_out, last.term()), stand_in

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, d_out: Tensor | None, d_stand_in: Tensor | None) -> Gradients:
        if d_out is None:
            return None, None, None, None, d_stand_in, *(None,) * 12
        x, w_in, w_out, w_gate, b_in, b_gate, main, gate, kept, *adapters = ctx.saved_tensors
        of_in, of_out, of_gate = passes = [Pass(*fields) for fields in _by_matrix(adapters)]
        wanted, (want_b_out, *want_factors) = ctx.needs_input_grad[4:10], ctx.needs_input_grad[10:]
        want_x, want_w_in, want_w_out, want_w_gate, want_b_in, want_b_gate = wanted
        want_of_in, want_of_out, want_of_gate = _by_matrix(want_factors)
        d_out, saved, kind, rates = d_out.contiguous(), Pair(main, gate), ctx.activation, ctx.rates
        d_b_out = d_out.sum(0) if want_b_out else None
        if torch.is_grad_enabled():
            block = functools.partial(_from_saved, saved, passes, rates, kind, 1.0 if ctx.gain is None else ctx.gain)
            inputs = (x, w_in, w_out, w_gate, b_in, b_gate, *(factor for each in passes for factor in each[:2]))
            d_x, *others = differentiate(block, inputs, (*wanted, *want_factors), [d_out])
            return None, None, None, None, add_gradients(d_x, d_stand_in), *others[:5], d_b_out, *others[5:]

        hidden = empty_like_if((want_w_out or want_of_out[0]) and not kind.keeps_hidden, main)
        d_pre = Pair(
            empty_like_if(want_x or want_w_in or any(want_of_in), main),
            empty_like_if(want_x or want_w_gate or any(want_of_gate), gate),
        )
        d_biases = Pair(*[main.new_empty(main.shape[1]) if want else None for want in (want_b_in, want_b_gate)])
        term = of_out.reverse(d_out, rates[1], True)
        feed_forward_hidden_backward(
            d_out, w_out, term, saved, kind, ctx.gain, UNGROUPED, hidden, d_pre, d_biases, None
        )
        if kind.keeps_hidden:
            hidden = main if kept is None else kept
        d_w_out = weight_gradient(d_out, hidden, w_out, want_w_out)
        d_of_out = of_out.gradients(d_out, hidden, term, want_of_out)
        del hidden

        terms = Terms(
            of_in.reverse(d_pre.main, rates[0], want_x or want_of_in[0]),
            of_gate.reverse(d_pre.gate, rates[2], want_x or want_of_gate[0]),
        )
        d_x = None
        if want_x and d_pre.main is not None:
            d_x = adapted_matmul(d_pre.main, w_in.T, None, terms.main)
            if d_pre.gate is not None:
                accumulate(d_pre.gate, w_gate.T, None, terms.gate, True, d_x)
        d_w_in = weight_gradient(d_pre.main, x, w_in, want_w_in)
        d_w_gate = weight_gradient(d_pre.gate, x, w_gate, want_w_gate)
        d_of_in = of_in.gradients(d_pre.main, x, terms.main, want_of_in)
        d_of_gate = of_gate.gradients(d_pre.gate, x, terms.gate, want_of_gate)
        d_weights = d_w_in, d_w_out, d_w_gate, *d_biases, d_b_out
        return None, None, None, None, add_gradients(d_x, d_stand_in), *d_weights, *d_of_in, *d_of_out, *d_of_gate


def _by_matrix(items: Any) -> tuple[Any, Any, Any]:
    """Thirds: those of `w_in`, `w_out` and `w_gate`."""
    count = len(items) // 3
    return items[:count], items[count : 2 * count], items[2 * count :]


def _saves_slope(kind: Activation, w_gate: Tensor | None) -> bool:
    return kind.keeps_hidden and w_gate is None and kind.name != "relu"


def _from_saved(
    saved: Any, passes: list[Pass], rates: Any, kind: Activation, gain: float, x: Tensor, *weights: Any
) -> list[Tensor]:
    """The block on PyTorch's operators, without its last bias.

    The pre-activations take their values from what the forward saved, as `hidden.py` lists it. That holds dropout's
    mask too, and is there when `x` is only a placeholder.
    """
    w_in, w_out, w_gate, b_in, b_gate, *factors = weights

    def project(matrix: int, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        down, up = _by_matrix(factors)[matrix]
        return passes[matrix].repeat(rows, weight, bias, down, up, rates[matrix])

    activate, main, value = ACTIVATIONS[kind.name], project(0, x, w_in, b_in).float(), saved.main.float()
    factor: Tensor | float = gain
    if w_gate is not None:
        factor = activate(WithValue.apply(project(2, x, w_gate, b_gate).float(), saved.gate.float())) * gain
    with torch.no_grad():
        if _saves_slope(kind, w_gate):
            value = main.masked_fill(value == 0, DEAD.value)
        elif kind.keeps_hidden:
            value = torch.where(value == 0, 0, value / factor)
    main = WithValue.apply(main, value)
    hidden = (activate(main) if w_gate is None else main) * factor
    return [project(1, hidden.to(x.dtype), w_out, None)]
