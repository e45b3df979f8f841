"""A paged KV cache on the host: which keys each sequence needs, the table's check, and the call on PyTorch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.tracing import surely

from . import pytorch
from .mask_function import with_lazy_keep
from .problem import EVERYTHING, Intervals, Problem
from .pytorch import Result

_WORTH_A_CALL = 2**16  # elements of K: gathering and reading this many takes as long as one more call
_MOST_GATHERED = 2**20  # elements of K in one call on a CPU, whose cache then still holds them when they are used


class Sequences(NamedTuple):
    """Each field has an int64 for each sequence: all are tensors, or all NumPy arrays."""

    queries: Any
    claimed: Any  # the keys that the mask says it has
    offset: Any  # its first query's position
    first: Any  # Its queries see keys in [first, end), which is empty if they see none.
    end: Any
    first_slot: Any


def _sequences(problem: Problem, zeros: Any) -> Sequences:
    """As the kind of array that `zeros` [sequences] is."""
    arrays: Any = torch if isinstance(zeros, Tensor) else np
    read: Any = Tensor.detach if isinstance(zeros, Tensor) else Tensor.numpy
    intervals, capacity = problem.intervals, problem.key_count()
    if intervals.cu_queries is not None:
        cu_queries, cu_keys = read(intervals.cu_queries), read(intervals.cu_keys)
        queries, claimed = zeros + (cu_queries[1:] - cu_queries[:-1]), zeros + (cu_keys[1:] - cu_keys[:-1])
        offset = claimed - queries
    else:
        queries, offset = zeros + problem.q.shape[2], zeros + (capacity - problem.q.shape[2])
        lengths = intervals.key_lengths
        claimed = zeros + capacity if lengths is None else arrays.maximum(read(lengths), zeros)
    if intervals.offsets is not None or intervals.offset is not None:
        offset = zeros + (intervals.offset if intervals.offsets is None else read(intervals.offsets))
    first = zeros if intervals.left is None else arrays.maximum(offset - intervals.left, zeros)
    end = claimed if intervals.right is None else arrays.minimum(offset + queries + intervals.right, claimed)
    is_seen = (first < end) & (queries > 0)
    first_slot = zeros if problem.first_slots is None else zeros + read(problem.first_slots)
    return Sequences(queries, claimed, offset, first * is_seen, end * is_seen, first_slot)


def read_and_check(problem: Problem) -> Sequences | None:
    """The sequences as arrays, once the table is known to hold them. None where looking would make the host wait."""
    table, (pages, _, page_size, _), capacity = problem.block_table, problem.k.shape, problem.key_count()
    assert table is not None
    if not (table.is_cpu and can_sync(table)):
        return None
    sequences = _sequences(problem, np.zeros(table.shape[0], np.int64))
    reach = (sequences.first_slot + sequences.claimed) * (sequences.queries > 0)
    if (longest := int(reach.max(initial=0))) > capacity:
        raise ValueError(
            f"block_table has room for {capacity} keys a sequence ({table.shape[1]} pages of {page_size}), "
            f"but sequence {reach.argmax()} has {longest}"
        )
    entries = table.numpy()[:, : ceil_div(longest, max(page_size, 1))]
    if entries.size == 0 or (entries.min() >= 0 and entries.max() < pages):
        return sequences
    starts = np.arange(entries.shape[1]) * page_size
    is_needed = (starts < sequences.end[:, None]) & (starts + page_size > sequences.first[:, None])
    if (is_bad := is_needed & ((entries < 0) | (entries >= pages))).any():
        row, column = np.argwhere(is_bad)[0]
        raise ValueError(
            f"block_table[{row}, {column}] is {entries[row, column]}, but sequence {row} needs that page, "
            f"and k and v have {pages} pages"
        )
    return sequences


def with_listed_pages(problem: Problem) -> Problem:
    """For a caller that has to copy k and v. A pool with more pages than the table has entries is cut down to those."""
    table, pages = problem.block_table, problem.k.shape[0]
    if table is None or surely(pages <= table.numel()):
        return problem
    listed = table.clamp(0, pages - 1)
    k, v = (x.index_select(0, listed.flatten()) for x in (problem.k, problem.v))
    renumbered = torch.arange(table.numel(), dtype=torch.int32, device=table.device).view(table.shape)
    return problem._replace(k=k, v=v, block_table=renumbered.where(listed == table, -1))


def attend(problem: Problem, lse: bool, sequences: Sequences | None) -> Result:
    """Gather the keys that are needed, and attend to them densely. `sequences` is from `read_and_check`."""
    problem = with_lazy_keep(problem)
    q, k, v = problem.q, problem.k, problem.v
    if q.numel() == 0 or v.numel() == 0 or problem.block_table is None or problem.block_table.numel() == 0:
        return _attend_to_nothing(problem, q, lse)
    if sequences is None:
        return _attend_without_reading(problem, lse)
    is_packed, parts, token = problem.intervals.cu_queries is not None, [], 0
    for rows in _groups(sequences, k.shape[1] * k.shape[3], problem.key_count() == k.shape[2]):
        count, queries = rows.stop - rows.start, int(sequences.queries[rows.start])
        if not is_packed:
            parts.append(_attend_group(problem, q[rows], rows, sequences, lse))
        elif queries:
            group = q[0, :, token : token + count * queries].unflatten(1, (count, queries)).transpose(0, 1)
            parts.append(_packed(_attend_group(problem, group, rows, sequences, lse)))
            token += count * queries
    if is_packed and token < q.shape[2]:
        parts.append(_attend_to_nothing(problem, q[:, :, token:], lse))
    if len(parts) == 1:
        return parts[0]
    out = torch.cat([part.out.transpose(1, 2) for part in parts], 1 if is_packed else 0).transpose(1, 2)
    sums = [part.lse for part in parts if part.lse is not None]
    return Result(out, torch.cat(sums, 2 if is_packed else 0) if lse else None, None)


def _groups(sequences: Sequences, width: int, has_one_page: bool) -> Iterator[slice]:
    """Runs of sequences with equally many queries, which are so alike in length that padding them beats more calls."""
    queries, lengths = sequences.queries.tolist(), ((sequences.end - sequences.first) * width).tolist()
    start, longest = 0, 0
    for index, length in enumerate(lengths):
        members, widest = index - start, max(longest, length)
        padding = ((widest - longest) * members + widest - length) * queries[index]
        copying = widest if has_one_page else 0  # Alone, a sequence is read where it lies.
        is_full = padding + copying > _WORTH_A_CALL or widest * (members + 1) > _MOST_GATHERED
        if members and (is_full or queries[index] != queries[start]):
            yield slice(start, index)
            start, widest = index, length
        longest = widest
    yield slice(start, len(lengths))


def _packed(result: Result) -> Result:
    """[sequences, heads, queries, ...] as [1, heads, tokens, ...]."""
    out, *lse = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in result if x is not None)
    return Result(out, lse[0] if lse else None, None)


def _dense(problem: Problem, q: Tensor, k: Tensor, v: Tensor, intervals: Intervals, rows: Any = None) -> Problem:
    """The problem of the sequences `rows` on gathered keys, which are [sequences, keys, kv heads, dim]."""
    slopes = _rows_of(problem.slopes, rows)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    return problem._replace(q=q, k=k, v=v, slopes=slopes, intervals=intervals, block_table=None, first_slots=None)


def _rows_of(tensor: Tensor | None, rows: Any) -> Tensor | None:
    return tensor if tensor is None or rows is None or tensor.shape[0] == 1 else tensor[rows]


def _attend_to_nothing(problem: Problem, q: Tensor, lse: bool) -> Result:
    k, v = (x.new_empty((q.shape[0], 0, x.shape[1], x.shape[3])) for x in (problem.k, problem.v))
    problem = problem._replace(bias=None, keep=None, slopes=None, relative_bias=None)
    return pytorch.attend(_dense(problem, q, k, v, EVERYTHING), lse)


def _attend_group(problem: Problem, q: Tensor, rows: slice, sequences: Sequences, lse: bool) -> Result:
    (left, right, *_), ends = problem.intervals, sequences.end[rows].tolist()
    if not any(ends):
        return _attend_to_nothing(problem, q, lse)
    # Each sequence's keys are moved to the front, unless a tensor's columns have to line up with them.
    has_columns = problem.bias is not None or problem.keep is not None
    origin = sequences.first[rows] * (not has_columns)
    offsets, lengths = (sequences.offset[rows] - origin).tolist(), (sequences.end[rows] - origin).tolist()
    keys = max(lengths)
    if len(ends) == 1 and not has_columns:
        k, v = _pages_of(problem, rows.start, sequences)
    else:
        k, v = _padded_keys(problem, rows, sequences, origin[:, None] + np.arange(keys))
    if has_columns:
        bias, keep = (
            x if x is None else x[:, :, :, :keys] for x in (_rows_of(problem.bias, rows), _rows_of(problem.keep, rows))
        )
        problem = problem._replace(bias=bias, keep=keep)
    elif q.shape[2] == 1:  # A lone query sees every key that its sequence needs.
        left = right = None
    offset = offsets[0] if len(set(offsets)) == 1 else None
    each_offset = torch.tensor(offsets, device=q.device) if offset is None else None
    key_lengths = None if min(lengths) == keys else torch.tensor(lengths, device=q.device)
    dense = _dense(problem, q, k, v, Intervals(left, right, offset, each_offset, key_lengths, None, None), rows)
    result = pytorch.attend(dense, lse, is_clean=True)
    if all(ends):
        return result
    return result._replace(out=result.out.masked_fill(torch.from_numpy(sequences.end[rows, None, None, None] == 0), 0))


def _pages_of(problem: Problem, row: int, sequences: Sequences) -> list[Tensor]:
    """The keys and the values that one sequence needs, [1, keys, kv heads, dim]. A single page is not copied."""
    assert problem.block_table is not None
    first, end = (int(sequences.first_slot[row] + x[row]) for x in (sequences.first, sequences.end))
    page_size, parts = problem.k.shape[2], []
    pages = problem.block_table[row, first // page_size : ceil_div(end, page_size)]
    for pool in problem.k.transpose(1, 2), problem.v.transpose(1, 2):
        own = pool[int(pages)] if len(pages) == 1 else pool.index_select(0, pages).flatten(0, 1)
        parts.append(own.narrow(0, first % page_size, end - first)[None])
    return parts


def _padded_keys(problem: Problem, rows: slice, sequences: Sequences, positions: Any) -> list[Tensor]:
    """The keys and the values at `positions` [sequences, keys], as [sequences, keys, kv heads, dim].

    Padding repeats a key that is needed, since any other may be NaN. A sequence that needs none borrows another's.
    """
    assert problem.block_table is not None
    ends = sequences.end[rows]
    lender = rows.start + np.where(ends > 0, np.arange(len(ends)), ends.argmax())[:, None]
    positions = np.minimum(np.maximum(positions, sequences.first[lender]), sequences.end[lender] - 1)
    entries, slots = np.divmod(positions + sequences.first_slot[lender], problem.k.shape[2])
    pages, parts = problem.block_table.numpy()[lender, entries].astype(np.int64), []
    for pool in problem.k, problem.v:
        # Seen as one row for each element's offset, the pool needs a single index, and each key is one memcpy.
        (count, heads, page_size, dim), (page_stride, head_stride, slot_stride, stride) = pool.shape, pool.stride()
        last = (count - 1) * page_stride + (page_size - 1) * slot_stride
        by_offset = pool.as_strided((last + 1, heads, dim), (1, head_stride, stride))
        offsets = torch.from_numpy((pages * page_stride + slots * slot_stride).ravel())
        parts.append(by_offset.index_select(0, offsets).view(*positions.shape, heads, dim))
    return parts


def _attend_without_reading(problem: Problem, lse: bool) -> Result:
    """Every shape follows from the inputs' shapes. A sequence that its table cannot hold gives NaN."""
    q, table, cu_queries = problem.q, problem.block_table, problem.intervals.cu_queries
    assert table is not None
    count, tokens = table.shape[0], q.shape[2]
    sequences = _sequences(problem, table.new_zeros(count, dtype=torch.int64))
    if cu_queries is None:
        return _attend_to_capacity(problem, q, table, sequences, None, lse)
    # Documents are cut into tiles of the mean length, and each tile gathers its document's keys. That gathers at most
    # twice as much as there is. The tokens past the last document are one more, with no keys.
    size = ceil_div(tokens, count)
    starts = cu_queries.long().clamp(0, tokens)
    tiles = (starts.diff(append=starts.new_full((1,), tokens)).clamp(min=0) + size - 1) // size
    ends, tile = tiles.cumsum(0), torch.arange(torch.sym_min(tokens, tokens // size + count + 1), device=q.device)
    first_tile, document = ends - tiles, torch.searchsorted(ends, tile, right=True).clamp(max=count)
    row, owner = (tile - first_tile[document]) * size, document.clamp(max=count - 1)
    sequences = Sequences._make([F.pad(x, (0, 1))[document] for x in sequences])
    members = ((starts[document] + row)[:, None] + torch.arange(size, device=q.device)).clamp(max=tokens - 1)
    tiled = q[0][:, members].transpose(0, 1)
    sequences = sequences._replace(offset=sequences.offset + row)
    result = _attend_to_capacity(problem, tiled, table[owner], sequences, owner, lse)
    token = torch.arange(tokens, device=q.device)
    home = (torch.searchsorted(starts, token, right=True) - 1).clamp(min=0)
    place = (first_tile[home] * size + token - starts[home]).clamp(0, tile.shape[0] * size - 1)
    out, sums, _ = _packed(result)
    return Result(out.transpose(1, 2)[:, place].transpose(1, 2), sums if sums is None else sums[:, :, place], None)


def _attend_to_capacity(
    problem: Problem, q: Tensor, table: Tensor, sequences: Sequences, owners: Tensor | None, lse: bool
) -> Result:
    """Each row of `table` gathers all the keys that it has room for. `owners` are the rows' documents."""
    (pages, _, page_size, _), capacity, (left, right, *_) = problem.k.shape, problem.key_count(), problem.intervals
    _, claimed, offset, first, end, first_slot = (x[:, None] for x in sequences)
    # As in `_padded_keys`, padding repeats a key that is needed.
    slots = (torch.arange(capacity, device=q.device).clamp(first, end - 1) + first_slot).clamp(0, capacity - 1)
    entries = table.gather(1, slots // page_size)
    is_bad = ((entries < 0) | (entries >= pages)).any(1, keepdim=True) & (end > 0)
    is_bad = (is_bad | (claimed < 0) | (first_slot + claimed > capacity))[:, :, None]
    k, v = (x[entries.clamp(0, pages - 1), :, slots % page_size] for x in (problem.k, problem.v))
    is_empty = (end == 0)[:, :, None, None]  # Such a sequence has no key to repeat.
    k, v = k.masked_fill_(is_empty, 0), v.masked_fill_(is_empty, 0)
    intervals = Intervals(left, right, None, offset[:, 0], end[:, 0], None, None)
    out, sums, _ = pytorch.attend(_dense(problem, q, k, v, intervals, owners), lse, is_clean=True)
    sums = sums if sums is None else sums.masked_fill(is_bad, torch.nan)
    return Result(out.masked_fill(is_bad[..., None], torch.nan), sums, None)
