"""Attention on PyTorch's operators, with the kernels' meaning. This file cuts it into blocks for `pytorch_block.py`."""

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import ceil_div, needs_grad
from fusedformer.kernels.runtime.backend import can_sync

from .mask_function import LazyKeep, with_lazy_keep
from .problem import PLAN_TILE, Intervals, Problem
from .pytorch_block import Result, attend_block, fits_sdpa, is_plain_sdpa

_BLOCK_ROWS = (32, 512)  # the fewest and the most queries that are handled at once, to keep memory linear in length
_BLOCK_SCORES = 2**22  # about as many scores as a block holds, and as one head may have before it is cut into blocks
_FEW_PARTS = 4  # Up to this many overlapping parts of the keys are left to autograd's own slicing.
_NARROW = 4096  # Blocks with up to this many keys may save their scores for the backward: that is linear in length.
_WORTH_A_CALL = 2**14  # Masking or gathering this many elements takes as long as one more call.


class _Block(NamedTuple):
    rows: slice
    columns: Any  # a slice, or a vector of indices
    intervals: Intervals  # the mask within them
    document: int = 0


def attend(
    problem: Problem, lse: bool, weights: bool = False, survivors: Tensor | None = None, is_clean: bool = False
) -> Result:
    """Split the scores into the blocks that can hold a visible one, and compute each densely.

    With `weights`, the bool `survivors` [batch, heads, L, S] may stand in for a draw of dropout. `is_clean` says that
    the keys past each length hold no NaN, and are too few to be worth cutting off.
    """
    problem = with_lazy_keep(problem)
    q, k, intervals = problem.q, problem.k, problem.intervals
    keys, table = k.shape[2], problem.relative_bias
    if table is not None and (needs_grad(table) or problem.bias is not None):  # Sums need float32.
        problem = problem._replace(relative_bias=table.to(torch.promote_types(table.dtype, torch.float32)))
    if not (weights or is_clean) and problem.keep is None and (runs := _runs(problem)):
        return _attend_runs(problem, runs, lse)
    blocks: list[_Block] = []
    if not (weights or q.is_meta or torch.compiler.is_compiling() or torch.jit.is_tracing()):
        if intervals.cu_queries is None:
            blocks = _row_blocks(problem, lse)
        elif bounds := _document_bounds(problem):
            if (result := _attend_by_length(problem, *bounds, lse)) is not None:
                return result
            blocks = _documents(intervals, *bounds)
    for lengths in intervals.key_lengths, None if blocks or intervals.cu_keys is None else intervals.cu_keys[-1:]:
        if lengths is not None and not is_clean:  # later keys may hold NaN
            unused = (torch.arange(keys, device=k.device) >= lengths[:, None])[:, None, :, None]
            problem = problem._replace(k=problem.k.masked_fill(unused, 0), v=problem.v.masked_fill(unused, 0))
    if not blocks:
        return attend_block(problem, lse, weights, survivors)
    # One split each, not a slice a block: a slice's gradient is as large as the whole tensor.
    q_parts = q.split_with_sizes([block.rows.stop - block.rows.start for block in blocks], 2)
    k_parts, v_parts = (_key_parts(x, [block.columns for block in blocks]) for x in (problem.k, problem.v))
    parts = []
    for (rows, columns, local, document), q_part, k_part, v_part in zip(blocks, q_parts, k_parts, v_parts, strict=True):
        bias, keep = _cut(problem.bias, rows, columns), _cut(problem.keep, rows, columns)
        part = problem._replace(q=q_part, k=k_part, v=v_part, bias=bias, keep=keep, intervals=local)
        is_narrow = _is_narrow(intervals) or (isinstance(keep, LazyKeep) and k_part.shape[2] <= _NARROW)
        if intervals.cu_queries is not None:
            if (slopes := problem.slopes) is not None:
                part = part._replace(slopes=slopes[None, min(document, slopes.shape[0] - 1)])
            parts.append(attend(part, lse))
        elif is_narrow or not (torch.is_grad_enabled() and compat.may_hook_saved_tensors() and can_sync(q)):
            parts.append(attend_block(part, lse))
        else:  # What the blocks save for the backward would add up to all the scores.
            if isinstance(keep, LazyKeep) and keep.why_it_has_no_program():  # It may answer otherwise by then.
                part = part._replace(keep=keep.compute())
            parts.append(checkpoint(attend_block, part, lse, use_reentrant=False))
    out = torch.cat([part.out.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)
    return Result(out, torch.cat([part.lse for part in parts if part.lse is not None], dim=2) if lse else None, None)


def _runs(problem: Problem) -> list[tuple[int, int, int]]:
    """Each run of like sequences as (size, key length, offset), if a CPU gains by cutting the keys to those seen."""
    q, k, bias, slopes, intervals = problem.q, problem.k, problem.bias, problem.slopes, problem.intervals
    lengths, offsets, keys = intervals.key_lengths, intervals.offsets, k.shape[2]
    given = [x for x in (lengths, offsets) if x is not None]
    if not given or not all(x.is_cpu and can_sync(x) for x in given):
        return []
    if lengths is None and (intervals.right is None or q.shape[2] <= _BLOCK_ROWS[1]):
        return []
    if bias is not None or intervals.cu_queries is not None or (slopes is not None and slopes.shape[0] > 1):
        return []
    offset = keys - q.shape[2] if intervals.offset is None else intervals.offset
    each_length = itertools.repeat(keys) if lengths is None else lengths.tolist()
    pairs = zip(each_length, itertools.repeat(offset) if offsets is None else offsets.tolist(), strict=False)
    runs = [(len(list(run)), min(max(length, 0), keys), offset) for (length, offset), run in itertools.groupby(pairs)]
    return runs if len(runs) <= 1 + k.numel() // _WORTH_A_CALL else []


def _attend_runs(problem: Problem, runs: list[tuple[int, int, int]], lse: bool) -> Result:
    left, right, sizes, parts = problem.intervals.left, problem.intervals.right, [run[0] for run in runs], []
    whole = problem.q, problem.k, problem.v
    pieces = zip(*(x.split_with_sizes(sizes) for x in whole), strict=True) if len(runs) > 1 else [whole]
    for (_, length, offset), (q, k, v) in zip(runs, pieces, strict=True):
        hides_later_keys = right is not None and offset + right < length - 1
        local = Intervals(left, right if hides_later_keys else None, offset, None, None, None, None)
        block = problem._replace(q=q, k=k.narrow(2, 0, length), v=v.narrow(2, 0, length), intervals=local)
        parts.append(attend(block, lse))
    if len(parts) == 1:
        return parts[0]
    out = torch.cat([part.out for part in parts])
    return Result(out, torch.cat([part.lse for part in parts if part.lse is not None]) if lse else None, None)


def _block(intervals: Intervals, rows: slice, columns: slice, offset: int | None, offsets: Tensor | None) -> _Block:
    lengths = None if intervals.key_lengths is None else intervals.key_lengths - columns.start
    return _Block(rows, columns, Intervals(intervals.left, intervals.right, offset, offsets, lengths, None, None))


def _document_bounds(problem: Problem) -> tuple[list[int], list[int]] | None:
    """Those of the queries and of the keys, if the host may read them."""
    intervals = problem.intervals
    assert intervals.cu_queries is not None and intervals.cu_keys is not None
    if not (can_sync(intervals.cu_queries) or compat.in_func_transform()):
        return None
    q_bounds, k_bounds = intervals.cu_queries.tolist(), intervals.cu_keys.tolist()
    # The tokens past the last document are one more, with no keys.
    return [*q_bounds, problem.q.shape[2]], [*k_bounds, k_bounds[-1]]


def _attend_by_length(problem: Problem, q_bounds: list[int], k_bounds: list[int], lse: bool) -> Result | None:
    """One batch for all the documents of each length, if that beats a call for each document, as for short ones."""
    intervals, documents = problem.intervals, len(q_bounds) - 1
    by_position = problem.bias, problem.keep, intervals.key_lengths, intervals.offsets
    if any(x is not None for x in by_position) or (problem.slopes is not None and problem.slopes.shape[0] > 1):
        return None
    lengths = [(q_bounds[n + 1] - q_bounds[n], k_bounds[n + 1] - k_bounds[n]) for n in range(documents)]
    counts = collections.Counter(pair for pair in lengths if any(pair))
    copied = 2 * (problem.q.numel() + problem.k.numel()) if len(counts) > 1 else 0  # Equal lengths are only viewed.
    if (counts.total() - len(counts)) * _WORTH_A_CALL <= copied:
        return None
    order, groups = sorted(range(documents), key=lengths.__getitem__), sorted(counts.items())
    q_rows, k_rows = (_tokens_in_order(bounds, order, problem.q.device) for bounds in (q_bounds, k_bounds))

    def batches(x: Tensor, rows: Tensor | None, side: int) -> list[Tensor]:
        shapes = [(count, pair[side]) for pair, count in groups]
        sizes, tokens = [count * n for count, n in shapes], x.squeeze(0).transpose(0, 1)
        parts = (tokens[: sum(sizes)] if rows is None else tokens.index_select(0, rows)).split_with_sizes(sizes)
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    def packed(parts: list[Any]) -> Tensor:
        tokens = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return (tokens if q_rows is None else tokens.index_select(0, q_rows.argsort())).transpose(0, 1)[None]

    local = problem._replace(intervals=intervals._replace(cu_queries=None, cu_keys=None))
    inputs = batches(problem.q, q_rows, 0), batches(problem.k, k_rows, 1), batches(problem.v, k_rows, 1)
    parts = [attend(local._replace(q=q, k=k, v=v), lse) for q, k, v in zip(*inputs, strict=True)]
    return Result(packed([x.out for x in parts]), packed([x.lse for x in parts]).contiguous() if lse else None, None)


def _tokens_in_order(bounds: list[int], order: list[int], device: torch.device) -> Tensor | None:
    """The indices of the documents' tokens, with the documents in this order. None if that moves no token."""
    starts, lengths = np.array(bounds)[order], np.diff(bounds)[order]
    shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return torch.from_numpy(shifts + np.arange(len(shifts))).to(device) if shifts.any() else None


def _documents(intervals: Intervals, q_bounds: list[int], k_bounds: list[int]) -> list[_Block]:
    """A block for each document."""
    return [
        _block(intervals, slice(*rows), slice(*columns), intervals.offset, intervals.offsets)._replace(document=number)
        for number, (rows, columns) in enumerate(zip(*map(itertools.pairwise, (q_bounds, k_bounds)), strict=True))
        if rows[0] < rows[1] or columns[0] < columns[1]
    ]


def _is_narrow(intervals: Intervals) -> bool:
    """Whether a block of queries sees a range of keys that the host knows, and that does not grow with the length."""
    return intervals.left is not None and intervals.right is not None and intervals.offsets is None


def _row_blocks(problem: Problem, lse: bool) -> list[_Block]:
    """Blocks of queries, each with the keys that it may see. Empty when the whole is best done at once."""
    (batch, heads, queries, _), keys, intervals = problem.q.shape, problem.k.shape[2], problem.intervals
    fewest, most = _BLOCK_ROWS
    if isinstance(problem.keep, LazyKeep) and problem.q.is_cpu and can_sync(problem.q) and queries > most:
        return _live_blocks(problem, problem.keep)
    if _is_narrow(intervals):
        size = most
    elif queries * keys > _BLOCK_SCORES and _holds_every_pair(problem, lse):
        size = min(max(_BLOCK_SCORES // max(batch * heads * keys, 1), fewest), most)
    else:
        return []
    if queries <= size:
        return []
    return [
        _band_block(problem, slice(start, min(start + size, queries)), 0, keys) for start in range(0, queries, size)
    ]


def _band_block(problem: Problem, rows: slice, first: int, end: int) -> _Block:
    """The block of these queries, and of the keys in [first, end) that the causal and window masks show them."""
    intervals = problem.intervals
    if intervals.offsets is not None:
        return _block(intervals, rows, slice(first, end), None, intervals.offsets + (rows.start - first))
    offset = problem.k.shape[2] - problem.q.shape[2] if intervals.offset is None else intervals.offset
    if intervals.left is not None:
        first = min(max(rows.start + offset - intervals.left, first), end)
    if intervals.right is not None:
        end = min(max(rows.stop + offset + intervals.right, first), end)
    return _block(intervals, rows, slice(first, end), rows.start + offset - first, None)


def _live_blocks(problem: Problem, keep: LazyKeep) -> list[_Block]:
    """Blocks of queries, each with the tiles of keys that a mask function may show it."""
    (batch, heads, queries, keys), blocks, start = problem.sizes(), [], 0
    live = keep.live_tiles().expand(ceil_div(queries, PLAN_TILE), ceil_div(keys, PLAN_TILE)).numpy()
    # Keys can be picked out only where nothing depends on their distance from the query.
    has_positions = (
        not problem.intervals.is_everything() or problem.slopes is not None or problem.relative_bias is not None
    )
    while start < len(live):
        for count in 4, 2, 1:  # The most tiles of queries whose scores are not too many.
            tiles = np.flatnonzero(live[start : start + count].any(0)).tolist() or [0]
            span = tiles[-1] + 1 - tiles[0]
            if batch * heads * count * (span if has_positions else len(tiles)) * PLAN_TILE**2 <= 4 * _BLOCK_SCORES:
                break
        rows = slice(start * PLAN_TILE, min((start + count) * PLAN_TILE, queries))
        block = _band_block(problem, rows, tiles[0] * PLAN_TILE, min((tiles[-1] + 1) * PLAN_TILE, keys))
        if not has_positions and len(tiles) < span:
            starts = torch.tensor(tiles, device="cpu") * PLAN_TILE
            columns = (starts[:, None] + torch.arange(PLAN_TILE, device="cpu")).flatten()
            block = block._replace(columns=columns[columns < keys])
        blocks.append(block)
        start += count
    return blocks


def _holds_every_pair(problem: Problem, lse: bool) -> bool:
    """Whether `attend_block` would make scores or a mask with an element for each query and key."""
    is_biased = problem.relative_bias is not None or (problem.dropout.p > 0 and problem.bias is not None)
    if lse or is_biased or isinstance(problem.keep, LazyKeep) or not fits_sdpa(problem):
        return True
    return (problem.intervals.left is not None or problem.intervals.right is not None) and not is_plain_sdpa(problem)


def _key_parts(x: Tensor, columns: list[Any]) -> list[Tensor]:
    are_slices = all(isinstance(c, slice) for c in columns)
    if are_slices and all(before.stop == after.start for before, after in itertools.pairwise(columns)):
        sizes = [columns[0].start, *(c.stop - c.start for c in columns), x.shape[2] - columns[-1].stop]
        return list(x.split_with_sizes(sizes, 2)[1:-1])
    if len(columns) > _FEW_PARTS and needs_grad(x) and can_sync(x) and not compat.in_forward_mode():
        return list(_OverlappingParts.apply(x, columns))
    return [x[:, :, c] for c in columns]


class _OverlappingParts(torch.autograd.Function):
    """`x[:, :, c]` for many c. Autograd would give each part a gradient as large as `x`, which takes quadratic time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, columns: list[Any]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.columns = x.shape, columns
        return tuple(x[:, :, c] for c in columns)

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor, None]:
        d_x = d_parts[0].new_zeros(ctx.shape)
        for c, d_part in zip(ctx.columns, d_parts, strict=True):
            d_x[:, :, c] += d_part
        return d_x, None


def _cut(tensor: Tensor | None, rows: slice, columns: Any) -> Tensor | None:
    if tensor is None:
        return None
    return tensor[:, :, rows if tensor.shape[2] > 1 else slice(None), columns if tensor.shape[3] > 1 else slice(None)]
