"""Allocates attention's results and ties its launchers into autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.runtime.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.runtime.double_backward import differentiate, takes_batched_gradients
from fusedformer.kernels.runtime.replay.api import backward_nests_too

from . import pytorch
from .backward import attention_backward
from .dbias import attention_weights
from .forward import attention_forward, unpack_results
from .params import empty_rows
from .problem import Gradients, Intervals, Problem, Program, Softmax, Tiles


def attend(problem: Problem, qkv: Tensor | None, want_lse: bool, weights: bool | str) -> tuple[Tensor, ...]:
    """The output, then whichever of the log-sum-exp and the weights were asked for.

    `qkv` is the projection that the problem's q, k and v are views of, if there is one.
    """
    q, k, v = problem.q, problem.k, problem.v
    if needs_grad(q, k, v, problem.bias, problem.sinks, problem.relative_bias):
        inputs = (q, distinct(k), distinct(v)) if qkv is None else (qkv, None, None)
        learned = problem.bias, problem.sinks, problem.relative_bias
        results = _Attention.apply(*inputs, *learned, _Constant(problem), want_lse)
        return results if want_lse else (results,)
    out, lse, softmax = unpack_results(attention_forward(problem, want_lse, bool(weights)), want_lse)
    results = (out,) if lse is None else (out, lse)
    if not weights:
        return results
    batch, heads, queries, _ = q.shape
    matrices = q.new_empty((batch, 1 if weights == "mean" else heads, queries, k.shape[2]))
    attention_weights(problem, softmax, matrices)
    return (*results, matrices[:, 0] if weights == "mean" else matrices)


def _empty_projection(qkv: Tensor) -> Tensor:
    if 0 < qkv.stride(0) < qkv.stride(1):
        return qkv.new_empty(qkv.transpose(0, 1).shape).transpose(0, 1)
    return qkv.new_empty(qkv.shape)


class _Constant:
    """Hides a problem from torch.compile, which would take the tensors in a tuple for inputs that need gradients."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def _split(q: Tensor, k: Tensor | None, v: Tensor | None) -> Any:
    return q.permute(2, 0, 3, 1, 4).unbind() if k is None or v is None else (q, k, v)


def _with_inputs(problem: Problem, q: Tensor, k: Any, v: Any, bias: Any, sinks: Any, table: Any) -> Problem:
    q, k, v = _split(q, k, v)
    return problem._replace(q=q, k=k, v=v, bias=bias, sinks=sinks, relative_bias=table)


@backward_nests_too
class _Attention(torch.autograd.Function):
    """Takes q, k and v, or one packed projection and two Nones."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Any, v: Any, bias: Any, sinks: Any, table: Any, rest: _Constant, want_lse: bool
    ) -> Any:
        problem = _with_inputs(rest.problem, q, k, v, bias, sinks, table)
        out, lse, softmax = unpack_results(attention_forward(problem, want_lse, True), want_lse)
        intervals, (dropout_p, seed) = problem.intervals, problem.dropout
        # The mask's tensors are saved too, so that autograd notices if one changes before the backward.
        mask = (*problem.tiles, *intervals.vectors(), *problem.function.tables)
        ctx.save_for_backward(q, k, v, bias, sinks, table, problem.slopes, seed, out, lse, *softmax, *mask)
        ctx.bounds = intervals.left, intervals.right, intervals.offset
        ctx.dropout_p, ctx.numbers = dropout_p, (problem.scale, problem.softcap, problem.tf32)
        ctx.deterministic, ctx.function = problem.deterministic, (problem.function.text, *problem.function.numbers)
        return out if lse is None else (out, lse)

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None = None) -> Any:
        q, k, v, bias, sinks, table, slopes, seed, out, lse, row_max, log_sum, *mask = ctx.saved_tensors
        (by_query, by_key, hidden_bits, *vectors), (*needed, _, _) = mask, ctx.needs_input_grad
        intervals, tiles = Intervals._make([*ctx.bounds, *vectors[:4]]), Tiles(by_query, by_key, hidden_bits)
        function = Program.of(ctx.function[0], vectors[4:], list(ctx.function[1:]))
        dropout, softmax = Dropout(ctx.dropout_p, seed), Softmax(row_max, log_sum)
        rest = bias, None, sinks, slopes, intervals, tiles, dropout, *ctx.numbers, table, ctx.deterministic, function
        problem = Problem(*_split(q, k, v), *rest)
        if d_lse is not None:  # Merging log-sum-exps sends NaN to the rows that see nothing.
            d_lse = d_lse.masked_fill(lse == -torch.inf, 0)
        if torch.is_grad_enabled():
            again = functools.partial(_on_pytorch, problem, softmax)
            return *differentiate(again, (q, k, v, bias, sinks, table), needed, (d_out, d_lse)), None, None
        want_q, want_k, want_v, want_bias, want_sinks, want_table = needed
        if k is None:
            d_inputs = [_empty_projection(q) if want_q else None, None, None]
            d_qkv = (None,) * 3 if d_inputs[0] is None else _split(d_inputs[0], None, None)
        else:
            wanted = (q, want_q), (k, want_k), (v, want_v)
            d_qkv = d_inputs = [empty_rows(x, x.shape[3]) if want else None for x, want in wanted]
        d_bias, d_sinks = bias.new_empty(bias.shape) if want_bias else None, None
        d_table = table.new_empty(table.shape) if want_table else None
        row_stats = row_max.new_empty((*row_max.shape, 4))
        gradients = Gradients._make((*d_qkv, d_bias, d_table))
        attention_backward(problem, out, softmax, d_out, d_lse, row_stats, gradients)
        if want_sinks:
            sink_weight, delta = torch.exp(sinks.float()[:, None] - row_max) * torch.exp2(-log_sum), row_stats[..., 1]
            d_sinks = -(sink_weight * delta).sum((0, 2)).to(sinks.dtype)
        return *d_inputs, d_bias, d_sinks, d_table, None, None


def _on_pytorch(problem: Problem, softmax: Softmax, *inputs: Any) -> tuple[Tensor, Tensor | None]:
    """The output and the log-sum-exp of a forward that ran on the kernels, from differentiable operators."""

    def nonzero_weights(problem: Problem) -> Tensor:
        weights = problem.q.new_empty((*problem.q.shape[:3], problem.k.shape[2]), dtype=torch.float32)
        with torch.no_grad():
            attention_weights(problem, Softmax(*map(contiguous, softmax)), weights)
        return weights != 0

    # A bool mask was kept only as a plan, and dropout's as a seed. The weights show both.
    keep = None if problem.tiles.hidden_bits is None else nonzero_weights(problem._replace(dropout=Dropout(0.0)))
    survivors = None if problem.dropout.seed is None else nonzero_weights(problem)
    result = pytorch.attend(_with_inputs(problem._replace(keep=keep), *inputs), True, survivors is not None, survivors)
    return result.out, result.lse
