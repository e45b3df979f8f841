"""Which tiles of columns a program streams: an interval from the causal and window masks, cut down by a plan's lists.

Rows are queries and columns are keys, or with `cfg.by_key` the other way round.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_mask import TILE, WORDS
from .schedule import clamp


class Band(NamedTuple):
    """Row r sees column c when low <= c - r <= high and c < columns. `cfg.has_low` and `has_high` say which hold."""

    low: tl.tensor
    high: tl.tensor
    columns: tl.tensor


class TileRange(NamedTuple):
    """The tiles of one loop, as up to three runs. Step s is at `start + s`, plus each jump from its step on.

    That gives a tile's number or, with a plan, its index in the row's block indices. For example, the masked tiles
    2, 3, 7 and 8 on both sides of the unmasked 4, 5 and 6 have start=2, jump_step=2 and jump=3.
    """

    steps: tl.tensor
    start: tl.tensor
    jump_step: tl.tensor
    jump: tl.tensor
    partial_step: tl.tensor  # where the plan's partial tiles begin
    partial_jump: tl.tensor
    lists: tl.tensor  # offset into `inputs.block_indices`
    bits: tl.tensor  # offset of the row's first tile in `inputs.hidden_bits`
    bits_stride: tl.tensor
    inner: tl.tensor  # the band shows every row all the columns from here to `inner_end`
    inner_end: tl.tensor


class ScoreTile(NamedTuple):
    """Where one tile of scores lies."""

    band: tl.tuple
    tiles: tl.tuple  # the range that it is in, at `step`
    step: tl.tensor
    rows: tl.tensor  # [m, 1]
    column: tl.tensor  # its first
    row: tl.tensor  # the first of `rows`


@triton.jit
def band_of(sequence: tl.tuple, cfg: tl.constexpr) -> Band:
    low, high = sequence.offset - sequence.sizes.left, sequence.offset + sequence.sizes.right
    return Band(-high, -low, sequence.queries) if cfg.by_key else Band(low, high, sequence.keys)


@triton.jit
def tile_bounds(band: tl.tuple, row: tl.tensor, row_end: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Tile numbers: some of the rows see [first, end), and all of them see the whole of [inner, inner_end)."""
    outer, inner, inner_end, outer_end = row * 0, row * 0, band.columns, band.columns
    if cfg.has_low:
        outer, inner = tl.maximum(row + band.low, 0), tl.maximum(row_end - 1 + band.low, 0)
    if cfg.has_high:
        inner_end = clamp(row + band.high + 1, 0, band.columns)
        outer_end = clamp(row_end + band.high, 0, band.columns)
    live = (outer < outer_end) & (row < row_end)
    first, end = tl.where(live, outer // cfg.n, 0), tl.where(live, tl.cdiv(outer_end, cfg.n), 0)
    return first, tl.cdiv(inner, cfg.n), inner_end // cfg.n, end


@triton.jit
def _rank(before: tl.tensor, tile: tl.tensor, count: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """How many streamed tiles of one list lie before `tile`."""
    whole = tl.load(before + tile // cfg.span)
    return whole * cfg.span + (tl.load(before + tl.minimum(tile // cfg.span + 1, count)) - whole) * (tile % cfg.span)


@triton.jit
def tile_ranges(
    inputs: tl.tuple, sequence: tl.tuple, head: tl.tensor, row: tl.tensor, bounds: tl.tuple, cfg: tl.constexpr
) -> tuple:
    """The tiles that need no mask, and the others. With `cfg.one_loop`, the second range has them all."""
    first, inner, inner_end, end = bounds
    inner = clamp(inner, first, end)
    inner_end = clamp(inner_end, inner, end)
    if inputs.function is not None and inputs.block_indices is None:  # Without a plan, any tile may be partial.
        inner_end = inner
    clear = (inner * cfg.n, inner_end * cfg.n)
    if cfg.one_loop:
        inner_end = inner
    if inputs.block_indices is None:
        unmasked = TileRange(inner_end - inner, inner, 0, 0, 0, 0, 0, 0, 0, *clear)
        masked = TileRange(end - first - unmasked.steps, first, inner - first, unmasked.steps, end, 0, 0, 0, 0, *clear)
    else:
        sizes, batch = sequence.sizes, sequence.batch
        matrix = tl.minimum(batch, sizes.plan_batch - 1) * sizes.plan_heads + tl.minimum(head, sizes.plan_heads - 1)
        tile_rows = sizes.plan_k_tiles if cfg.by_key else sizes.plan_q_tiles
        count = sizes.plan_q_tiles if cfg.by_key else sizes.plan_k_tiles
        number = tl.minimum(row // TILE, tile_rows - 1)
        lists = (matrix * tile_rows + number).to(tl.int64) * (4 * count + 2)
        tile = matrix * tile_rows * count + (number if cfg.by_key else number * count)
        bits = (tile.to(tl.int64) * 2 + (1 if cfg.by_key else 0)) * (TILE * WORDS)
        bits_stride = tl.cast(tile_rows if cfg.by_key else 1, tl.int64) * (2 * TILE * WORDS)
        before = inputs.block_indices + lists + 2 * count
        # a, b, c and d count the full tiles before each of the four bounds; e and f the partial ones at the ends.
        a, b = _rank(before, first, count, cfg), _rank(before, inner, count, cfg)
        c, d = _rank(before, inner_end, count, cfg), _rank(before, end, count, cfg)
        e, f = _rank(before + count + 1, first, count, cfg), _rank(before + count + 1, end, count, cfg)
        cut = b - a + d - c  # These are full in the plan, but the band's edge crosses them.
        unmasked = TileRange(c - b, b, 0, 0, 0, 0, lists, 0, 0, *clear)
        runs = cut + f - e, a, b - a, c - b, cut, count * cfg.span + e - d
        masked = TileRange(*runs, lists, bits, bits_stride, *clear)
    return unmasked, masked


@triton.jit
def column_at(inputs: tl.tuple, tiles: tl.tuple, step: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The first column of the tile at `step`. Loops ask one step ahead, which keeps their loads pipelined."""
    index = tiles.start + step + tl.where(step >= tiles.jump_step, tiles.jump, 0)
    if inputs.block_indices is not None:
        index += tl.where(step >= tiles.partial_step, tiles.partial_jump, 0)
        listed = tl.load(inputs.block_indices + tiles.lists + index // cfg.span, mask=step < tiles.steps, other=0)
        index = listed * cfg.span + index % cfg.span
    return index * cfg.n
