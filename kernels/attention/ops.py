"""Allocates attention's results and ties its launchers into autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.arguments import contiguous, distinct, needs_grad
from fusedformer.kernels.double_backward import differentiate
from fusedformer.kernels.seed import new_dropout

from . import fallback
from .backward import attention_backward
from .forward import attention_forward, unpack_results
from .pairs import attention_weights
from .problem import Gradients, Intervals, Problem, Softmax, Tiles
from .signature import empty_rows


def attend(problem: Problem, qkv: Tensor | None, want_lse: bool, weights: bool | str) -> tuple[Tensor, ...]:
    """The output, then whichever of the log-sum-exp and the weights were asked for.

    `qkv` is the projection that the problem's q, k and v were cut from, if there is one.
    """
    q, k, v, bias, sinks = problem[:5]
    if needs_grad(q, k, v, bias, sinks):
        inputs = (q, distinct(k), distinct(v)) if qkv is None else (qkv, None, None)
        results = _Attention.apply(*inputs, bias, sinks, _Rest(problem, want_lse))
        return results if want_lse else (results,)
    out, lse, softmax = _forward(problem, want_lse, bool(weights))
    results = (out,) if lse is None else (out, lse)
    if not weights:
        return results
    batch, heads, queries, _ = q.shape
    pairs = q.new_empty((batch, 1 if weights == "mean" else heads, queries, k.shape[2]))
    attention_weights(problem, softmax, pairs)
    return (*results, pairs[:, 0] if weights == "mean" else pairs)


def _empty_projection(qkv: Tensor) -> Tensor:
    if 0 < qkv.stride(0) < qkv.stride(1):
        return qkv.new_empty(qkv.transpose(0, 1).shape).transpose(0, 1)
    return qkv.new_empty(qkv.shape)


def _forward(problem: Problem, want_lse: bool, save: bool) -> tuple[Tensor, Tensor | None, Softmax]:
    return unpack_results(attention_forward(problem, want_lse, save), want_lse)


class _Rest:
    """The part of a problem that has no gradient."""

    def __init__(self, problem: Problem, want_lse: bool) -> None:
        self.slopes, self.intervals, self.tiles, *self.numbers = problem[5:]
        self.want_lse = want_lse


def _split(q: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, ...]:
    return q.permute(2, 0, 3, 1, 4).unbind() if k is None or v is None else (q, k, v)


class _Attention(torch.autograd.Function):
    """Takes q, k and v, or one packed projection and two Nones."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor | None, v: Tensor | None, bias: Tensor | None, sinks: Tensor | None, rest: _Rest
    ) -> Any:
        problem = Problem(*_split(q, k, v), bias, sinks, rest.slopes, rest.intervals, rest.tiles, *rest.numbers)  # type: ignore[call-arg,arg-type]
        out, lse, softmax = _forward(problem, rest.want_lse, True)
        # The mask's tensors are saved too, so that autograd notices if one changes before the backward.
        mask = (*rest.intervals[3:], *rest.tiles)
        ctx.save_for_backward(q, k, v, bias, sinks, rest.slopes, problem.dropout.seed, out, lse, *softmax, *mask)
        ctx.bounds, ctx.numbers = rest.intervals[:3], rest.numbers
        return out if lse is None else (out, lse)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None = None) -> Any:
        q, k, v, bias, sinks, slopes, seed, out, lse, top, log_total, *mask = ctx.saved_tensors
        intervals, tiles = Intervals(*ctx.bounds, *mask[:4]), Tiles(*mask[4:])
        problem = Problem(*_split(q, k, v), bias, sinks, slopes, intervals, tiles, *ctx.numbers)  # type: ignore[call-arg,arg-type]
        problem = problem._replace(dropout=problem.dropout._replace(seed=seed))
        if d_lse is not None:  # merging log-sum-exps sends NaN to the rows that see nothing
            d_lse = d_lse.masked_fill(lse == -torch.inf, 0)
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():
            again = functools.partial(_on_pytorch, problem, Softmax(top, log_total))
            return *differentiate(again, (q, k, v, bias, sinks), needed[:5], (d_out, d_lse)), None
        if k is None:
            d_inputs = [_empty_projection(q) if needed[0] else None, None, None]
            d_qkv: Any = (None,) * 3 if d_inputs[0] is None else _split(d_inputs[0], None, None)
        else:
            d_qkv = d_inputs = [empty_rows(x, x.shape[3]) if needed[i] else None for i, x in enumerate((q, k, v))]
        d_bias = bias.new_empty(bias.shape) if needed[3] else None
        row_terms = top.new_empty((*top.shape, 4))
        attention_backward(
            problem, out, Softmax(top, log_total), d_out, d_lse, row_terms, Gradients._make((*d_qkv, d_bias))
        )
        d_sinks = None
        if needed[4]:
            share = torch.exp(sinks.float()[:, None] - top) * torch.exp2(-log_total)
            d_sinks = -(share * row_terms[..., 1]).sum((0, 2)).to(sinks.dtype)
        return *d_inputs, d_bias, d_sinks, None


def _on_pytorch(
    problem: Problem,
    softmax: Softmax,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The output and the log-sum-exp of a forward that ran on the kernels, from differentiable operators."""

    def nonzero_weights(problem: Problem) -> Tensor:
        weights = q.new_empty((*problem.q.shape[:3], problem.k.shape[2]), dtype=torch.float32)
        with torch.no_grad():
            attention_weights(problem, Softmax(*map(contiguous, softmax)), weights)
        return weights != 0

    # A bool mask was kept only as a plan, and dropout's as a seed. The weights show both.
    dropout, undropped = problem.dropout, problem._replace(dropout=new_dropout(0.0, q.device))
    keep = None if problem.tiles.hidden_bits is None else nonzero_weights(undropped)
    survivors = None if dropout.seed is None else nonzero_weights(problem)
    dropout_p = 1 - 1 / dropout.gain if dropout.gain else 1.0
    q, k, v = _split(q, k, v)
    given = undropped._replace(q=q, k=k, v=v, bias=bias, sinks=sinks)
    return fallback.attend(given, keep, dropout_p, True, survivors is not None, survivors)[:2]
