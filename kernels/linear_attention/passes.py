"""The host side of the sweep: which launches make up the forward and the backward.

A causal call is one *pass*, to the end. Without causality, a decay adds a second pass, to the start. With neither,
every query reads its sequence's whole state.

Few long sequences cannot fill a GPU, so they are cut into segments. One launch sums what each segment adds to the
state, a scan turns those sums into the state at each boundary, and then all the segments are swept side by side.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.configs import block_dim
from fusedformer.kernels.attention.mma import split_operand
from fusedformer.kernels.attention.params import aligned, empty_rows, view
from fusedformer.kernels.runtime.arguments import ceil_div, contiguous
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import constants, launch

from .configs import chunk_size, count_segments, sweep_tile
from .decay import DecayTerms, Tokens, linear_decay_gradient, linear_decay_table
from .normalizer import Normalizer, linear_normalizer_table
from .problem import Problem, divisors
from .schedule import count_slots, sizes_of
from .states import SCAN_BLOCK, States, linear_scan
from .sweep import Operands, SweepConfig, linear_sweep


class Results(NamedTuple):
    """Those that a call does not have are empty."""

    out: Tensor
    final: Tensor
    totals: Tensor  # [batch, heads, length]: what normalisation divided by
    boundaries: Tensor  # [passes, batch, heads, segments - 1, *state]


class Gradients(NamedTuple):
    """None where no gradient is needed. The decay's is [batch, heads, length] even if the decay broadcasts."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    log_decay: Tensor | None
    state: Tensor | None


def is_global(problem: Problem) -> bool:
    return not problem.causal and problem.log_decay is None


def _count_passes(problem: Problem) -> int:
    return 1 if problem.causal or problem.log_decay is None else 2


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _tokens(x: Tensor, problem: Problem) -> Tokens:
    return Tokens(x, *x.expand(problem.q.shape[:3]).stride())


def _operand(x: Tensor) -> Tensor:
    """An input as the sweep reads it. float32 becomes each row's high part, low part and scale, as in attention."""
    return split_operand(aligned(x)) if x.dtype == torch.float32 else aligned(x)


class _Launcher:
    """Holds what all the launches of one forward or backward share."""

    def __init__(self, problem: Problem, segments: int) -> None:
        self.problem, self.cu, self.chunk = problem, contiguous(problem.cu_seqlens), chunk_size(problem)
        self.sizes, self.segment = sizes_of(problem, self.chunk, segments)
        self.pairs, self.device = problem.q.shape[0] * problem.q.shape[1], problem.q.device
        self.chunk_slots, self.table = self.pairs * count_slots(problem, self.chunk), None
        if problem.log_decay is not None:
            self.table = _floats(problem.q, self.chunk_slots, 4, self.chunk)
            arguments = _tokens(problem.log_decay, problem), self.table, self.cu, self.sizes, self.chunk
            launch(linear_decay_table, self.chunk_slots, self.device, *arguments, warps=1)

    def sweep(
        self,
        tensors: tuple[Tensor | None, ...],
        states: States,
        normalizer: Normalizer,
        *,
        second: bool,
        by_key: bool,
        transposed: bool = False,
        decay_terms: DecayTerms | None = None,
    ) -> None:
        """`tensors` are the `Operands`. `second` says which pass; the gradients `by_key` run against its direction."""
        problem, (q, k, v, out, primal) = self.problem, tensors
        dims, dtype = (problem.q.shape[3], problem.v.shape[3]), problem.q.dtype
        k_dim, v_dim = dims[::-1] if transposed else dims
        tile = sweep_tile(problem, transposed, with_decay_terms=primal is not None)
        if q is not None and is_global(problem):
            k = v = None
        config = SweepConfig(
            k_dim=k_dim,
            v_dim=v_dim,
            blocks=ceil_div(v_dim, tile.v_block),
            group=problem.q.shape[1] // problem.k.shape[1],
            reverse=second != by_key,
            strict=second and q is not None,
            by_key=by_key,
            transposed=transposed,
            normalize=int(problem.normalize),
            divide=problem.normalize and _count_passes(problem) == 1,
            history_has_initial=primal is not None and problem.state is not None and not second,
            bfloat16=dtype == torch.bfloat16,
            split=dtype == torch.float32,
            k_part=block_dim(k_dim),
            v_part=block_dim(v_dim),
        )
        operands, programs = Operands(*map(view, (q, k, v, out, primal))), count_slots(problem, self.segment)
        arguments = operands, states, self.table, normalizer, decay_terms or DecayTerms(), self.cu, self.sizes
        options = {"warps": tile.warps, "stages": tile.stages}
        programs *= self.pairs * config.blocks
        launch(linear_sweep, programs, self.device, *arguments, problem.scale, constants(tile, config), **options)

    def carry(self, k: Tensor, v: Tensor, states: States, normalizer: Normalizer, second: bool, by_key: bool) -> None:
        """Fill the states at the boundaries, and for `is_global` the final ones."""
        problem, boundaries = self.problem, states.boundaries
        kept = None if boundaries is None or self.table is None else _floats(k, *boundaries.shape[:3])
        states = states._replace(final=states.final if is_global(problem) else None, kept=kept)
        if boundaries is not None or states.final is not None:
            self.sweep((None, k, v, None, None), states, normalizer, second=second, by_key=by_key)
        if boundaries is not None:
            sequences, heads, dim, width = problem.state_shape
            programs = sequences * heads * ceil_div(dim * width, SCAN_BLOCK.value)
            arguments = states._replace(initial=None), self.cu, self.sizes, dim * width, second != by_key
            launch(linear_scan, programs, self.device, *arguments)

    def to_read(self, states: States) -> States:
        """What a sweep with queries takes, once `carry` has filled `states`."""
        return States(states.final) if is_global(self.problem) else states


def _or_none(x: Tensor) -> Tensor | None:
    return x if x.numel() else None


def _allocate(problem: Problem, return_state: bool) -> list[Tensor]:
    q, state_shape = problem.q, problem.state_shape
    return [
        empty_rows(q, problem.v.shape[3]),
        _floats(q, *state_shape) if return_state or is_global(problem) else _floats(q, 0),
        _floats(q, *q.shape[:3]) if problem.normalize else _floats(q, 0),
        _floats(q, _count_passes(problem), *q.shape[:2], count_segments(problem) - 1, *state_shape[2:]),
    ]


@custom_op(allocate=_allocate)
def linear_attention_forward(problem: Problem, return_state: bool) -> list[Tensor]:
    """Run the forward pass, and return the fields of `Results` as a list."""
    out, final, totals, boundaries = results = _allocate(problem, return_state)
    launcher, passes = _Launcher(problem, boundaries.shape[3] + 1), _count_passes(problem)
    q, k, v = map(_operand, problem[:3])
    outs = out[None] if passes == 1 else _floats(q, passes, *out.shape)
    sums = totals[None] if passes == 1 else _floats(q, passes, *totals.shape)
    for index, second in enumerate((False, True)[:passes]):
        between = _or_none(boundaries[index])
        states = States(None, between) if second else States(contiguous(problem.state), between, _or_none(final))
        launcher.carry(k, v, states, Normalizer(), second, by_key=False)
        states, normalizer = launcher.to_read(states), Normalizer(_or_none(sums[index]))
        launcher.sweep((q, k, v, outs[index], None), states, normalizer, second=second, by_key=False)
    if passes == 2 and problem.normalize:
        torch.div(outs[0].add_(outs[1]), divisors(torch.add(sums[0], sums[1], out=totals))[..., None], out=out)
    elif passes == 2:
        torch.add(outs[0], outs[1], out=out)
    return results


def _normalizer(launcher: _Launcher, out: Tensor | None, totals: Tensor | None, d_out: Tensor) -> Normalizer:
    if out is None or totals is None:
        return Normalizer()
    normalizer = Normalizer(totals.contiguous(), _floats(out, launcher.chunk_slots, 2, launcher.chunk))
    arguments = view(aligned(out)), view(d_out), normalizer, launcher.cu, launcher.sizes, launcher.problem.scale
    sizes = launcher.chunk, out.shape[3], block_dim(out.shape[3])
    launch(linear_normalizer_table, launcher.chunk_slots, out.device, *arguments, *sizes, warps=8)
    return normalizer


def _decay_terms(launcher: _Launcher) -> list[DecayTerms]:
    """One for each pass. They take turns with the history."""
    problem, chunk = launcher.problem, launcher.chunk
    q, (_, _, dim, width) = problem.q, problem.state_shape
    slots = launcher.pairs * ceil_div(q.shape[2], chunk) if problem.state is None else launcher.chunk_slots
    history = q.new_empty((slots, width, dim), dtype=q.dtype if q.dtype == torch.bfloat16 else torch.float32)
    shape = launcher.chunk_slots, ceil_div(dim, sweep_tile(problem, True).v_block), 2, chunk
    return [DecayTerms(_floats(q, *shape), history) for _ in range(_count_passes(problem))]


def _parts(problem: Problem, gradient: Tensor | None, like: Tensor) -> Tensor:
    """Where the sweeps write, [passes, batch, heads, length, dim]: the gradient itself if it has only one part."""
    passes, (batch, heads, length, _) = _count_passes(problem), problem.q.shape
    if gradient is not None and passes == 1 and like.shape[1] == heads:
        return gradient[None]
    return _floats(like, passes, batch, heads, length, like.shape[3])


class Saved(NamedTuple):
    boundaries: Tensor
    final: Tensor | None  # for `is_global`
    out: Tensor | None  # for normalisation, as is `totals`
    totals: Tensor | None


@custom_op("gradients")
def linear_attention_backward(
    problem: Problem, saved: Saved, d_out: Tensor, d_final: Tensor | None, gradients: Gradients
) -> None:
    boundaries, passes = saved.boundaries.contiguous(), _count_passes(problem)
    launcher = _Launcher(problem, boundaries.shape[3] + 1)
    d_out = aligned(d_out)
    normalizer = _normalizer(launcher, saved.out, saved.totals, d_out)
    q, k, v, d_out = map(_operand, (*problem[:3], d_out))
    # The decay's gradient comes out of the sweeps for dQ and dK, and the state's out of the one for dK.
    of_decay, d_state = gradients.log_decay is not None, gradients.state
    decay_terms: Any = _decay_terms(launcher) if of_decay else [None] * passes
    dq, dk, dv = parts = (
        _parts(problem, gradients.q, problem.q) if gradients.q is not None or of_decay else None,
        _parts(problem, gradients.k, problem.k) if gradients.k is not None or of_decay or d_state is not None else None,
        _parts(problem, gradients.v, problem.v) if gradients.v is not None else None,
    )
    if is_global(problem) and d_state is None:
        d_state = _floats(q, *problem.state_shape)

    for index, second in enumerate((False, True)[:passes]):
        forward = States(None if second else contiguous(problem.state), _or_none(boundaries[index]))
        forward = launcher.to_read(forward._replace(final=contiguous(saved.final)))
        between = _or_none(torch.empty_like(boundaries[index]))
        backward = States(None, between) if second else States(contiguous(d_final), between, d_state)
        if dk is not None or dv is not None:
            launcher.carry(q, d_out, backward, normalizer, second, by_key=True)
        backward = launcher.to_read(backward)
        sweeps = [(dq, (d_out, v, k), q, forward, False), (dk, (v, d_out, q), k, backward, True)]
        for result, roles, primal, states, by_key in sweeps[::-1] if second else sweeps:  # The history goes to the end.
            if result is not None:
                options = {"second": second, "by_key": by_key, "transposed": True, "decay_terms": decay_terms[index]}
                launcher.sweep((*roles, result[index], primal if of_decay else None), states, normalizer, **options)
        if dv is not None:
            states = backward._replace(final=None)
            launcher.sweep((k, q, d_out, dv[index], None), states, normalizer, second=second, by_key=True)

    for gradient, part in zip(gradients[:3], parts, strict=True):
        if gradient is not None and part is not None and part.numel() > gradient.numel():
            gradient.copy_(part.unflatten(2, (gradient.shape[1], -1)).sum((0, 3)))
    if gradients.log_decay is not None and problem.log_decay is not None:
        terms = tuple(each.terms for each in decay_terms)
        tensors = _tokens(problem.log_decay, problem), terms, _tokens(gradients.log_decay, problem), launcher.cu
        sizes = launcher.sizes, launcher.chunk, terms[0].shape[1]
        launch(linear_decay_gradient, launcher.chunk_slots, q.device, *tensors, *sizes, warps=1)
