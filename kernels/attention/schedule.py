"""Which sequence, head and rows a program works on.

Each (batch, head) has `sizes.slots` programs. A slot is one tile of rows: of queries, or with `cfg.by_key` of keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.common.no_specialize import decode

from .paging import claimed_keys
from .params import Sizes


class SeqlenInfo(NamedTuple):
    """One batch entry or one packed document. Positions elsewhere count from its starts."""

    sizes: tl.tuple  # of the whole call
    batch: tl.tensor
    number: tl.tensor  # among sequences, for dropout
    q_start: tl.tensor
    queries: tl.tensor
    k_start: tl.tensor
    keys: tl.tensor  # that may be seen
    key_room: tl.tensor  # that are stored
    offset: tl.tensor  # query i sits at key i + offset


@triton.jit
def decode_sizes(sizes: tl.tuple) -> Sizes:
    return Sizes(*[decode(size) for size in sizes])


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(x, high), low).to(tl.int32)


@triton.jit
def work_tile(program: tl.tensor, sizes: tl.tuple, heads: tl.tensor, cfg: tl.constexpr) -> tuple:
    """A program's (batch, head, slot). A group of heads shares the L2 cache, and its longest slots run first."""
    head_group = tl.minimum(sizes.head_group, sizes.batch * heads)
    first = program // (head_group * sizes.slots) * head_group
    members = tl.minimum(head_group, sizes.batch * heads - first)
    within = program - first * sizes.slots
    pair, slot = first + within % members, within // members
    if cfg.has_high and not cfg.by_key:
        slot = sizes.slots - 1 - slot
    if cfg.batch_first:
        batch, head = pair % sizes.batch, pair // sizes.batch
    else:
        batch, head = pair // heads, pair % heads
    return batch, head, slot


@triton.jit
def _boundary(cu: tl.tensor, index: tl.tensor, documents: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Where document `index` starts. The tokens past the last document are one more."""
    start = clamp(tl.load(cu + index, mask=index <= documents, other=0), 0, length)
    return tl.where(index > documents, length, tl.where(index == 0, 0, start))


@triton.jit
def locate(
    inputs: tl.tuple, sizes: tl.tuple, batch: tl.tensor, slot: tl.tensor, cfg: tl.constexpr, BY_COLUMN: tl.constexpr = 0
) -> tuple:
    """A slot's sequence, and its first row there; a spare slot starts past the sequence's end.

    A query is `cfg.fold` rows. With BY_COLUMN, slots are tiles of the columns instead.
    """
    BY_KEY: tl.constexpr = cfg.by_key or BY_COLUMN
    ROWS: tl.constexpr = cfg.n if BY_COLUMN else cfg.m
    number, q_start, queries, k_start, key_room = batch, batch * 0, sizes.queries, batch * 0, sizes.keys
    if inputs.cu_queries is not None:
        # Document d owns the slots from first row(d) // ROWS + d on. That rises with d, so a wide search finds it.
        WIDTH: tl.constexpr = 128
        # With 32 lanes each warp finds the document for itself. The kernel for dK and dV spills on Triton 3.8 if the
        # warps share the search, and the forward needs more registers on 3.6 if they do not.
        LANES: tl.constexpr = 32 if BY_KEY else WIDTH
        cu, length = (inputs.cu_keys, sizes.keys) if BY_KEY else (inputs.cu_queries, sizes.queries)
        step = 1
        while step * WIDTH <= sizes.documents:
            step *= WIDTH
        while step > 0:
            found = number + tl.zeros((LANES,), tl.int32)
            for first in tl.static_range(0, WIDTH, LANES):
                candidates = number + (first + tl.arange(0, LANES)) * step
                precedes = _boundary(cu, candidates, sizes.documents, length) * cfg.fold // ROWS + candidates <= slot
                found = tl.where(precedes & (candidates <= sizes.documents), candidates, found)
            number = tl.max(found)
            step //= WIDTH
        q_start = _boundary(inputs.cu_queries, number, sizes.documents, sizes.queries)
        k_start = _boundary(inputs.cu_keys, number, sizes.documents, sizes.keys)
        queries = tl.maximum(_boundary(inputs.cu_queries, number + 1, sizes.documents, sizes.queries) - q_start, 0)
        key_room = tl.maximum(_boundary(inputs.cu_keys, number + 1, sizes.documents, sizes.keys) - k_start, 0)
        slot = tl.maximum(slot - (k_start if BY_KEY else q_start) * cfg.fold // ROWS - number, 0)
        if inputs.pages is not None:  # Each document's keys count from the start of its own row of the table.
            k_start, key_room = k_start * 0, clamp(claimed_keys(inputs, sizes, number), 0, sizes.keys)
    keys = key_room
    if inputs.cu_queries is not None:
        keys = tl.where(number < sizes.documents, keys, 0)
    if inputs.key_lengths is not None:
        keys = clamp(tl.load(inputs.key_lengths + batch) - k_start, 0, keys)
    if inputs.offsets is not None:
        offset = clamp(tl.load(inputs.offsets + batch), -(2**29), 2**29)
    else:
        offset = sizes.offset if cfg.has_offset else key_room - queries
    if inputs.pages is not None:
        if inputs.first_slots is not None:
            k_start = clamp(tl.load(inputs.first_slots + batch), 0, sizes.keys)
            keys = tl.minimum(keys, sizes.keys - k_start)
        if cfg.has_high:  # The pages past the last query's reach need not exist.
            keys = clamp(offset + queries + sizes.right, 0, keys)
    return SeqlenInfo(sizes, batch, number, q_start, queries, k_start, keys, key_room, offset), slot * ROWS
