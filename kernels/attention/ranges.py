"""Which rows a program owns, and which tiles it visits.

Everything here is written for rows and columns. They are queries and keys, or with `cfg.by_key` keys and queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .planner import TILE, WORDS
from .signature import Sizes


class Sequence(NamedTuple):
    """One batch entry or one packed document. Positions elsewhere count from its starts."""

    batch: tl.tensor
    number: tl.tensor  # among sequences, for dropout
    q_start: tl.tensor
    queries: tl.tensor
    k_start: tl.tensor
    keys: tl.tensor  # that may be seen
    key_room: tl.tensor  # that are stored
    offset: tl.tensor  # query i sits at key i + offset


class Band(NamedTuple):
    """Row r sees column c when low <= c - r <= high and c < columns. `cfg.has_low` and `has_high` say which hold."""

    low: tl.tensor
    high: tl.tensor
    columns: tl.tensor


class Walk(NamedTuple):
    """Up to three runs of places: step s is at start + s, plus each jump from its step on.

    A place is a tile's number or, with a plan, its index in the strip's lists.
    """

    steps: tl.tensor
    start: tl.tensor
    jump_step: tl.tensor
    jump: tl.tensor
    partial_step: tl.tensor  # where the plan's partial tiles begin
    partial_jump: tl.tensor
    strip: tl.tensor  # offset into `inputs.strips`
    bits: tl.tensor  # offset of the strip's first tile in `inputs.hidden_bits`
    bits_stride: tl.tensor
    inner: tl.tensor  # the band shows every row all the columns from here to `inner_end`
    inner_end: tl.tensor


@triton.jit
def unpin(s: tl.tuple) -> Sizes:
    return Sizes(
        s[0] >> 2, s[1] >> 2, s[2] >> 2, s[3] >> 2, s[4] >> 2, s[5] >> 2, s[6] >> 2, s[7] >> 2,
        s[8] >> 2, s[9] >> 2, s[10] >> 2, s[11] >> 2, s[12] >> 2, s[13] >> 2, s[14] >> 2,
    )  # fmt: skip


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(x, high), low).to(tl.int32)


@triton.jit
def assign(program: tl.tensor, sizes: tl.tuple, heads: tl.tensor, cfg: tl.constexpr) -> tuple:
    """A program's (batch, head, slot). A cluster of heads shares the cache and starts with its longest slots."""
    cluster = tl.minimum(sizes.cluster, sizes.batch * heads)
    first = program // (cluster * sizes.slots) * cluster
    members = tl.minimum(cluster, sizes.batch * heads - first)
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
    start = _clamp(tl.load(cu + index, mask=index <= documents, other=0), 0, length)
    return tl.where(index > documents, length, tl.where(index == 0, 0, start))


@triton.jit
def owned_sequence(
    inputs: tl.tuple,
    sizes: tl.tuple,
    batch: tl.tensor,
    slot: tl.tensor,
    cfg: tl.constexpr,
    BY_KEY: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """A slot's sequence, and its first row there; a spare slot starts past the sequence's end."""
    number, q_start, queries, k_start, key_room = batch, batch * 0, sizes.queries, batch * 0, sizes.keys
    if inputs.cu_queries is not None:
        # Document d owns the slots from start(d) // ROWS + d on. That rises with d, so a wide search finds it.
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
                owned = _boundary(cu, candidates, sizes.documents, length) // ROWS + candidates <= slot
                found = tl.where(owned & (candidates <= sizes.documents), candidates, found)
            number = tl.max(found)
            step //= WIDTH
        q_start = _boundary(inputs.cu_queries, number, sizes.documents, sizes.queries)
        k_start = _boundary(inputs.cu_keys, number, sizes.documents, sizes.keys)
        queries = tl.maximum(_boundary(inputs.cu_queries, number + 1, sizes.documents, sizes.queries) - q_start, 0)
        key_room = tl.maximum(_boundary(inputs.cu_keys, number + 1, sizes.documents, sizes.keys) - k_start, 0)
        slot = tl.maximum(slot - (k_start if BY_KEY else q_start) // ROWS - number, 0)
    keys = key_room
    if inputs.cu_queries is not None:
        keys = tl.where(number < sizes.documents, keys, 0)
    if inputs.key_lengths is not None:
        keys = _clamp(tl.load(inputs.key_lengths + batch) - k_start, 0, keys)
    if inputs.offsets is not None:
        offset = _clamp(tl.load(inputs.offsets + batch), -(2**29), 2**29)
    else:
        offset = sizes.offset if cfg.has_offset else key_room - queries
    return Sequence(batch, number, q_start, queries, k_start, keys, key_room, offset), slot * ROWS


@triton.jit
def locate(inputs: tl.tuple, sizes: tl.tuple, batch: tl.tensor, slot: tl.tensor, cfg: tl.constexpr) -> tuple:
    return owned_sequence(inputs, sizes, batch, slot, cfg, cfg.by_key, cfg.m)


@triton.jit
def band_of(sequence: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> Band:
    low, high = sequence.offset - sizes.left, sequence.offset + sizes.right
    return Band(-high, -low, sequence.queries) if cfg.by_key else Band(low, high, sequence.keys)


@triton.jit
def tile_bounds(band: tl.tuple, row: tl.tensor, row_end: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Tile numbers: some of the rows see [first, end), and all of them see the whole of [inner, inner_end)."""
    outer, inner, inner_end, outer_end = row * 0, row * 0, band.columns, band.columns
    if cfg.has_low:
        outer, inner = tl.maximum(row + band.low, 0), tl.maximum(row_end - 1 + band.low, 0)
    if cfg.has_high:
        inner_end = _clamp(row + band.high + 1, 0, band.columns)
        outer_end = _clamp(row_end + band.high, 0, band.columns)
    live = (outer < outer_end) & (row < row_end)
    first, end = tl.where(live, outer // cfg.n, 0), tl.where(live, tl.cdiv(outer_end, cfg.n), 0)
    return first, tl.cdiv(inner, cfg.n), inner_end // cfg.n, end


@triton.jit
def _rank(before: tl.tensor, tile: tl.tensor, count: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """How many visited tiles of one list lie before `tile`."""
    whole = tl.load(before + tile // cfg.span)
    return whole * cfg.span + (tl.load(before + tl.minimum(tile // cfg.span + 1, count)) - whole) * (tile % cfg.span)


@triton.jit
def walks(
    inputs: tl.tuple,
    sizes: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    bounds: tl.tuple,
    cfg: tl.constexpr,
) -> tuple:
    """The walk over tiles that need no mask, and the walk over the others: with `cfg.one_loop`, over all."""
    first, inner, inner_end, end = bounds
    inner = _clamp(inner, first, end)
    inner_end = _clamp(inner_end, inner, end)
    clear = (inner * cfg.n, inner_end * cfg.n)
    if cfg.one_loop:
        inner_end = inner
    if inputs.strips is None:
        full = Walk(inner_end - inner, inner, 0, 0, 0, 0, 0, 0, 0, *clear)
        edge = Walk(end - first - full.steps, first, inner - first, full.steps, end, 0, 0, 0, 0, *clear)
    else:
        matrix = tl.minimum(batch, sizes.plan_batch - 1) * sizes.plan_heads + tl.minimum(head, sizes.plan_heads - 1)
        strips = sizes.plan_k_tiles if cfg.by_key else sizes.plan_q_tiles
        count = sizes.plan_q_tiles if cfg.by_key else sizes.plan_k_tiles
        number = tl.minimum(row // TILE, strips - 1)
        strip = (matrix * strips + number).to(tl.int64) * (4 * count + 2)
        tile = matrix * strips * count + (number if cfg.by_key else number * count)
        bits = (tile.to(tl.int64) * 2 + (1 if cfg.by_key else 0)) * (TILE * WORDS)
        bits_stride = tl.cast(strips if cfg.by_key else 1, tl.int64) * (2 * TILE * WORDS)
        before = inputs.strips + strip + 2 * count
        a, b = _rank(before, first, count, cfg), _rank(before, inner, count, cfg)
        c, d = _rank(before, inner_end, count, cfg), _rank(before, end, count, cfg)
        e, f = _rank(before + count + 1, first, count, cfg), _rank(before + count + 1, end, count, cfg)
        cut = b - a + d - c  # full in the plan, but crossed by the band
        full = Walk(c - b, b, 0, 0, 0, 0, strip, 0, 0, *clear)
        edge = Walk(cut + f - e, a, b - a, c - b, cut, count * cfg.span + e - d, strip, bits, bits_stride, *clear)
    return full, edge


@triton.jit
def column_at(inputs: tl.tuple, walk: tl.tuple, step: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The first column of the tile at `step`. Loops ask one step ahead, which keeps their loads pipelined."""
    place = walk.start + step + tl.where(step >= walk.jump_step, walk.jump, 0)
    if inputs.strips is not None:
        place += tl.where(step >= walk.partial_step, walk.partial_jump, 0)
        listed = tl.load(inputs.strips + walk.strip + place // cfg.span, mask=step < walk.steps, other=0)
        place = listed * cfg.span + place % cfg.span
    return place * cfg.n


@triton.jit
def _bits_from(first: tl.tensor) -> tl.tensor:
    """A word whose bits from `first` on are set."""
    return tl.where(first < 32, -1 << _clamp(first, 0, 31), 0)


@triton.jit
def _hidden_words(
    inputs: tl.tuple, walk: tl.tuple, step: tl.tensor, rows: tl.tensor, column: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """The plan's bits for a tile, [m, words]; zero if it is not a partial one."""
    COUNT: tl.constexpr = max(cfg.n // 32, 1)
    words = tl.multiple_of(column % TILE // 32, COUNT) + tl.arange(0, COUNT)[None, :]
    tile = inputs.hidden_bits + walk.bits + column // cfg.n // cfg.span * walk.bits_stride
    hidden = tl.load(tile + rows % TILE * WORDS + words, mask=step + 0 * words >= walk.partial_step, other=0)
    return hidden >> column % 32 if cfg.n < 32 else hidden


@triton.jit
def _visible(band: tl.tuple, hidden: tl.tensor, rows: tl.tensor, column: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    first = rows + band.low - column
    end = (tl.minimum(rows + band.high + 1, band.columns) if cfg.has_high else band.columns) - column
    if hidden is None:
        lanes = tl.arange(0, cfg.n)[None, :]
        seen = (lanes >= first) & (lanes < end) if cfg.has_low else lanes < end
    else:  # the band joins the words, which leaves one test for each score
        starts = 32 * tl.arange(0, hidden.shape[1])[None, :]
        hidden |= _bits_from(end - starts)
        if cfg.has_low:
            hidden |= ~_bits_from(first - starts)
        # Bits 1 and 2 of a lane choose the thread. Shifting by those first leaves each thread constant masks.
        lanes = tl.arange(0, min(cfg.n, 32))[None, None, :]
        seen = tl.reshape((hidden[:, :, None] >> (lanes & 6)) & (1 << (lanes & 25)), (cfg.m, cfg.n)) == 0
    return seen


@triton.jit
def hide(
    scores: tl.tensor,
    inputs: tl.tuple,
    band: tl.tuple,
    walk: tl.tuple,
    step: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    """`scores` with -inf where `rows` [m, 1] do not see the tile that starts at `column`."""
    hidden = None if inputs.hidden_bits is None else _hidden_words(inputs, walk, step, rows, column, cfg)
    if not cfg.one_loop or (column < walk.inner) | (column >= walk.inner_end) | (step >= walk.partial_step):
        scores = tl.where(_visible(band, hidden, rows, column, cfg), scores, float("-inf"))
    return scores
