"""Builds a block mask: reads a mask tensor once, in its broadcast shape, and lists the tiles that have to be computed.

As in FlexAttention, a tile is hidden, full (nothing to apply) or partial. Each row of tiles (`by_query`) and each
column (`by_key`) has its block indices. For n tiles, those are 4n + 2 ints:

    [0, n)            the full tiles, ascending
    [n, 2n)           the partial tiles, ascending
    [2n, 3n + 1)      for each t up to n, how many full tiles lie before t
    [3n + 1, 4n + 2)  the same for partial tiles

The counts let a kernel cut both lists to an interval of keys without a search. A bool mask's partial tiles are
also packed to `hidden_bits`: [batch, heads, query tiles, key tiles, 2 (by query, by key), 64, 2 words].
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import launch

from . import mask_program
from .problem import PLAN_TILE, Tiles

TILE = tl.constexpr(PLAN_TILE)
WORDS = tl.constexpr(PLAN_TILE // 32)
HIDDEN, FULL, PARTIAL = map(tl.constexpr, (mask_program.HIDDEN, mask_program.FULL, mask_program.PARTIAL))
# Every value is hugely negative. That hides the tile only from rows with an ordinary key elsewhere.
FINITELY_MASKED = tl.constexpr(3)


def plan_tiles(mask: Tensor, alone: bool) -> Tiles:
    """Plan a bool or additive `mask` of four axes. `alone` says that nothing else will hide keys."""
    tiles = empty_tiles(mask.shape, mask.device, mask.dtype == torch.bool)
    plan_mask(mask.detach(), tiles, alone)
    return tiles


def empty_tiles(shape: Sequence[int], device: torch.device, has_bits: bool) -> Tiles:
    batch, heads, rows, columns = shape
    q_tiles, k_tiles = ceil_div(rows, PLAN_TILE), ceil_div(columns, PLAN_TILE)
    by_query = torch.empty((batch, heads, q_tiles, 4 * k_tiles + 2), dtype=torch.int32, device=device)
    bits = (batch, heads, q_tiles, k_tiles, 2, PLAN_TILE, PLAN_TILE // 32)
    by_key = by_query.new_empty((batch, heads, k_tiles, 4 * q_tiles + 2))
    return Tiles(by_query, by_key, by_query.new_empty(bits) if has_bits else None)


def fill_lists(kinds: Tensor, tiles: Tiles) -> None:
    """From the contiguous `kinds` of all tiles."""
    assert tiles.by_query is not None and tiles.by_key is not None
    (batch, heads, q_tiles, _), k_tiles = tiles.by_query.shape, tiles.by_key.shape[2]
    shape = (no_specialize(heads), no_specialize(q_tiles), no_specialize(k_tiles))
    launch(list_tiles, batch * heads * (q_tiles + k_tiles), kinds.device, kinds, *tiles[:2], shape, warps=1)


@custom_op("tiles")
def plan_mask(mask: Tensor, tiles: Tiles, alone: bool) -> None:
    batch, heads, rows, columns = mask.shape
    q_tiles, k_tiles = ceil_div(rows, PLAN_TILE), ceil_div(columns, PLAN_TILE)
    matrices, device = batch * heads, mask.device
    kinds = torch.empty(matrices * q_tiles * k_tiles, dtype=torch.int8, device=device)
    row_maxes, masked_below = None, -torch.inf
    if alone and mask.is_floating_point():
        row_maxes = torch.empty((kinds.shape[0], PLAN_TILE), dtype=torch.float32, device=device)
        masked_below = 0.9 * max(-1e9, torch.finfo(mask.dtype).min)  # -1e9 after any rounding; float16's minimum
    # An axis of size 1 is read as one whole tile of copies.
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride(), strict=True))
    shape = (no_specialize(heads), no_specialize(q_tiles), no_specialize(k_tiles))
    extents = (no_specialize(rows if rows > 1 else PLAN_TILE), columns if columns > 1 else PLAN_TILE)
    if tiles.hidden_bits is not None:
        whole = strides[3] == 1 and (strides[0] | strides[1] | strides[2] | columns | mask.data_ptr()) % 4 == 0
        arguments = (mask.view(torch.uint8), strides, shape, *extents, kinds, tiles.hidden_bits, whole)
        launch(classify_bool_tiles, kinds.shape[0], device, *arguments, warps=1 if whole else 4)
    else:
        launch(
            classify_additive_tiles,
            kinds.shape[0],
            device,
            mask,
            strides,
            shape,
            *extents,
            kinds,
            row_maxes,
            masked_below,
        )
    if row_maxes is not None:
        ordinary = masked_below / 9  # A key above this outweighs any that is finitely masked.
        launch(resolve_finite_tiles, matrices * q_tiles, device, kinds, row_maxes, no_specialize(k_tiles), ordinary)
    fill_lists(kinds, tiles)


@triton.jit
def _own_rows(mask: tl.tensor, strides: tl.tuple, shape: tl.tuple, rows: tl.tensor, places: tl.tensor) -> tuple:
    """Pointers to the rows at `places` in this program's tile, and its first column."""
    heads, q_tiles, k_tiles = decode(shape[0]), decode(shape[1]), decode(shape[2])
    line = tl.program_id(0) // k_tiles
    matrix = line // q_tiles
    mask += (matrix // heads).to(tl.int64) * strides[0] + (matrix % heads).to(tl.int64) * strides[1]
    # Rows past the end repeat the last one, which changes no tile's kind.
    i = tl.minimum(line % q_tiles * TILE + places, decode(rows) - 1)
    return mask + i.to(tl.int64) * strides[2], tl.program_id(0) % k_tiles * TILE


@triton.jit
def classify_bool_tiles(
    mask: tl.tensor,
    strides: tl.tuple,
    shape: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    kinds: tl.tensor,
    hidden_bits: tl.tensor,
    WHOLE: tl.constexpr,  # a quad can be loaded as one word
) -> None:
    """One tile of a bool `mask` [batch, heads, rows, columns] -> its entry in `kinds` and, if partial, `hidden_bits`.

    It works on quads, four flags in a word, since a flag at a time the arithmetic would outlast the loads. Row 8g + r
    stands at [r, g], which leaves each thread of a lone warp 8 neighbouring rows.
    """
    eight, four, words = tl.arange(0, 8), tl.arange(0, 4), tl.arange(0, WORDS)
    lanes = tl.arange(0, TILE * 16)  # flat: given two axes and no neighbouring bytes, Triton 3.6 runs a warp down rows
    pointers, column = _own_rows(mask, strides, shape, rows, lanes // 16 % 8 * 8 + lanes // 128)
    quad = column // 4 + lanes % 16
    if WHOLE:
        quads = tl.load(pointers.to(tl.pointer_type(tl.uint32)) + quad, mask=quad < columns // 4, other=0)
    else:
        quads = tl.zeros(lanes.shape, tl.uint32)
        for byte in tl.static_range(4):
            j = 4 * quad + byte
            quads |= tl.load(pointers + j.to(tl.int64) * strides[3], j < columns, 0).to(tl.uint32) << 8 * byte
    quads = ((quads & 0x7F7F7F7F) + 0x7F7F7F7F | quads) >> 7 & 0x01010101  # a byte that is not 0 becomes 1
    quads = tl.reshape(quads, (8, 8, 16))
    seen = tl.sum(tl.sum(quads, axis=0) * 0x01010101 >> 24)
    kind = tl.where(seen == 0, HIDDEN, tl.where(seen == tl.minimum(columns - column, TILE) * TILE, FULL, PARTIAL))
    tl.store(kinds + tl.program_id(0), kind.to(tl.int8))
    if kind == PARTIAL:
        hidden = quads ^ 0x01010101
        hidden_bits += tl.program_id(0).to(tl.int64) * (2 * TILE * WORDS)
        nibbles = tl.reshape(hidden * 0x01020408 >> 24, (8, 8, WORDS, 8))  # the product brings a quad's bits together
        by_query = tl.sum(nibbles << 4 * eight, axis=3)
        tl.store(hidden_bits + (eight[:, None, None] + 8 * eight[:, None]) * WORDS + words, by_query)
        octets = tl.sum(hidden << eight[:, None, None], axis=0)[:, :, None] >> 8 * four & 0xFF  # [g, quad, column]
        by_key = tl.sum(tl.reshape(octets, (WORDS, 4, TILE)) << 8 * four[:, None], axis=1)
        tl.store(hidden_bits + (TILE + tl.arange(0, TILE)) * WORDS + words[:, None], by_key)


@triton.jit
def classify_additive_tiles(
    mask: tl.tensor,
    strides: tl.tuple,
    shape: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    kinds: tl.tensor,
    row_maxes: tl.tensor,
    masked_below: tl.tensor,
) -> None:
    """One tile of an additive `mask` [batch, heads, rows, columns] -> its entry in `kinds`, and its rows' maxima."""
    pointers, column = _own_rows(mask, strides, shape, rows, tl.arange(0, TILE)[:, None])
    j = column + tl.arange(0, TILE)[None, :]
    values = tl.load(pointers + j.to(tl.int64) * strides[3], mask=j < columns, other=0).to(tl.float32)
    # NaN counts as ordinary, so that it reaches the result as it does in PyTorch.
    row_max = tl.max(tl.where(j < columns, tl.where(values == values, values, 0.0), float("-inf")), axis=1)
    tile_max = tl.max(row_max)
    kind = tl.where(tl.max((values != 0).to(tl.int32)) == 0, FULL, PARTIAL)
    kind = tl.where(tile_max == float("-inf"), HIDDEN, tl.where(tile_max <= masked_below, FINITELY_MASKED, kind))
    tl.store(kinds + tl.program_id(0), kind.to(tl.int8))
    if row_maxes is not None:
        tl.store(row_maxes + tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), row_max)


@triton.jit
def resolve_finite_tiles(kinds: tl.tensor, row_maxes: tl.tensor, k_tiles: tl.tensor, ordinary: tl.tensor) -> None:
    """A reduction over one row of `kinds` [k tiles]: hides finitely masked tiles if every query sees another key."""
    STEP: tl.constexpr = 16
    count = decode(k_tiles)
    first = tl.program_id(0).to(tl.int64) * count
    row_max = tl.full((TILE,), float("-inf"), tl.float32)
    for start in range(0, count, STEP):
        t = start + tl.arange(0, STEP)
        pointers = row_maxes + (first + t)[:, None] * TILE + tl.arange(0, TILE)[None, :]
        row_max = tl.maximum(row_max, tl.max(tl.load(pointers, (t < count)[:, None], float("-inf")), axis=0))
    resolved = tl.where(tl.min(row_max) > ordinary, HIDDEN, PARTIAL).to(tl.int8)
    for start in range(0, count, STEP):
        t = start + tl.arange(0, STEP)
        tl.store(kinds + first + t, resolved, mask=tl.load(kinds + first + t, t < count, HIDDEN) == FINITELY_MASKED)


@triton.jit
def _list_line(kinds: tl.tensor, stride: tl.tensor, count: tl.tensor, line: tl.tensor) -> None:
    STEP: tl.constexpr = 128
    for partial in tl.static_range(2):
        listed = 0
        for start in range(0, count + 1, STEP):
            t = start + tl.arange(0, STEP)
            chosen = (tl.load(kinds + t * stride, t < count, HIDDEN) == FULL + partial).to(tl.int32)
            before = listed + tl.cumsum(chosen, 0) - chosen
            tl.store(line + partial * count + before, t, mask=chosen != 0)
            tl.store(line + 2 * count + partial * (count + 1) + t, before, mask=t <= count)
            listed += tl.sum(chosen)


@triton.jit
def list_tiles(kinds: tl.tensor, by_query: tl.tensor, by_key: tl.tensor, shape: tl.tuple) -> None:
    """Stream compaction by a prefix sum: one row or column of `kinds` [matrices, q tiles, k tiles] -> its indices."""
    q_tiles, k_tiles = decode(shape[1]), decode(shape[2])
    matrix = (tl.program_id(0) // (q_tiles + k_tiles)).to(tl.int64)
    line = tl.program_id(0) % (q_tiles + k_tiles)
    kinds += matrix * q_tiles * k_tiles
    if line < q_tiles:
        _list_line(kinds + line * k_tiles, 1, k_tiles, by_query + (matrix * q_tiles + line) * (4 * k_tiles + 2))
    else:
        line -= q_tiles
        _list_line(kinds + line, k_tiles, q_tiles, by_key + (matrix * k_tiles + line) * (4 * q_tiles + 2))
