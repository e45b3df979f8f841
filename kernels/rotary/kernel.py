"""One kernel rotates queries and keys, either way, and fills the KV cache. A program takes some heads of one token."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div, contiguous, next_power_of_2
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import constants, launch

from .pytorch import Angles

PI = tl.constexpr(math.pi)
PROGRAM_ELEMENTS = 4096  # of the tensor with the most heads: 32 a thread, enough to hide the sines


class RotaryConfig(NamedTuple):
    groups: int  # programs for each token
    q_heads: int
    k_heads: int
    q_tile: int  # heads in a program
    k_tile: int
    dim: int
    v_dim: int
    pairs: int
    pair_tile: int
    rest_tile: int  # covers the elements that are not rotated
    v_tile: int
    inverse: bool
    ring: bool  # A position's slot in the cache is its remainder by the capacity.
    interleaved: bool
    by_position: bool  # The tables have a row for each position, not for each token.


@triton.jit
def _heads(tensor: tl.tuple, batch: tl.tensor, index: tl.tensor, heads: tl.tensor) -> tuple:
    """Pointers [heads, 1] to one token's vectors, and the stride along them."""
    pointer, batch_stride, head_stride, token_stride, stride = tensor
    return pointer + batch * batch_stride + index * token_stride + heads * head_stride, tl.cast(stride, tl.int64)


@triton.jit
def _put(targets: tl.tuple, columns: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    """Each target is (pointers, stride, whether to write)."""
    for i in tl.static_range(len(targets)):
        pointers, stride, wanted = targets[i]
        tl.store(pointers + columns * stride, values.to(pointers.dtype.element_ty), inside & wanted)


@triton.jit
def _copy(source: tl.tuple, targets: tl.tuple, START: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr) -> None:
    if START < END:
        pointers, stride, live = source
        columns = START + tl.arange(0, TILE)[None, :]
        inside = live & (columns < END)
        _put(targets, columns, tl.load(pointers + columns * stride, inside, other=0.0), inside)


@triton.jit
def _halves(vectors: tl.tuple, columns: tl.tensor, inside: tl.tensor, cfg: tl.constexpr) -> tuple:
    pointers, stride = vectors
    first = tl.load(pointers + columns * stride, inside, other=0.0).to(tl.float32)
    return first, tl.load(pointers + (columns + cfg.pairs) * stride, inside, other=0.0).to(tl.float32)


@triton.jit
def _rotate(source: tl.tuple, targets: tl.tuple, cos: tl.tuple, sin: tl.tuple, cfg: tl.constexpr) -> None:
    """`cos` and `sin` each hold the factors for the first half of the result, then those for the second."""
    if cfg.pairs > 0:
        pointers, stride, live = source
        if cfg.interleaved:  # Whole rows are read and written, and their pairs are taken apart in registers.
            columns = tl.arange(0, 2 * cfg.pair_tile)[None, :]
            inside = live & (columns < 2 * cfg.pairs)
            rows = tl.load(pointers + columns * stride, inside, other=0.0).to(tl.float32)
            first, second = tl.split(tl.reshape(rows, (rows.shape[0], cfg.pair_tile, 2)))
            turned = tl.join(first * cos[0] - second * sin[0], second * cos[1] + first * sin[1])
            _put(targets, columns, tl.reshape(turned, rows.shape), inside)
        else:
            columns = tl.arange(0, cfg.pair_tile)[None, :]
            inside = live & (columns < cfg.pairs)
            first, second = _halves((pointers, stride), columns, inside, cfg)
            _put(targets, columns, first * cos[0] - second * sin[0], inside)
            _put(targets, columns + cfg.pairs, second * cos[1] + first * sin[1], inside)
    _copy(source, targets, 2 * cfg.pairs, cfg.dim, cfg.rest_tile)


@triton.jit
def _cos_sin(position: tl.tensor, inv_freq: tl.tensor, cfg: tl.constexpr) -> tuple:
    # A float32 product is off by up to 0.004 radians at position 128k, so half turns are removed in float64.
    pairs = tl.arange(0, cfg.pair_tile)[None, :]
    frequency = tl.load(inv_freq + pairs, pairs < cfg.pairs, other=0.0).to(tl.float64)
    half_turns = position.to(tl.float64) * frequency * (1 / PI)
    whole = tl.floor(half_turns + 0.5)
    sign = 1.0 - 2.0 * (whole.to(tl.int64) & 1).to(tl.float32)
    angle = (half_turns - whole).to(tl.float32) * (-PI if cfg.inverse else PI)
    # Within a quarter turn of zero, seven terms of Taylor's series reach float32. `tl.sin` is far longer, and spills.
    cos, sin, square = 1.0, 1.0, angle * angle
    for n in tl.static_range(12, 0, -2):
        cos = 1.0 - cos * square * (1 / (n * (n - 1)))
        sin = 1.0 - sin * square * (1 / (n * (n + 1)))
    cos, sin = sign * cos, sign * angle * sin
    return (cos, cos), (sin, sin)


@triton.jit
def _read_cos_sin(tables: tl.tuple, batch: tl.tensor, index: tl.tensor, cfg: tl.constexpr) -> tuple:
    columns = tl.arange(0, cfg.pair_tile)[None, :]
    cos = _halves(_heads(tables[0], batch, index, 0), columns, columns < cfg.pairs, cfg)
    sin = _halves(_heads(tables[1], batch, index, 0), columns, columns < cfg.pairs, cfg)
    if cfg.inverse:  # This is the transpose, which a gradient needs even where the tables are no rotation.
        sin = (-sin[1], -sin[0])
    return cos, sin


@triton.jit
def _look_up(table: tl.tuple, position: tl.tensor, cfg: tl.constexpr) -> tuple:
    """A position's row, for both halves of the result. A position that the table lacks gives NaN."""
    pointer, rows, row_stride, stride = table
    columns = tl.arange(0, cfg.pair_tile)[None, :]
    exists = (position >= 0) & (position < decode(rows))
    row = tl.load(
        pointer + position * row_stride + columns * tl.cast(stride, tl.int64), exists & (columns < cfg.pairs), 0.0
    )
    row = tl.where(exists, row.to(tl.float32), float("nan"))
    return row, row


@triton.jit
def _page_of(block_table: tl.tuple, row: tl.tensor, position: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    """The page that holds a position of a sequence, or -1 if the table has no entry for it."""
    pointer, rows, width, row_stride, stride = block_table
    entry = position // page_size
    exists = (row >= 0) & (row < decode(rows)) & (position >= 0) & (entry < decode(width))
    return tl.load(pointer + row * decode(row_stride) + entry * decode(stride), exists, -1).to(tl.int64)


@triton.jit(do_not_specialize=["length", "position_stride", "sequence_stride", "cache_rows", "capacity"])
def rotary_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    q_out: tl.tuple,
    k_out: tl.tuple,
    k_cache: tl.tuple,
    v_cache: tl.tuple,
    block_table: tl.tuple,
    tables: tl.tuple,
    inv_freq: tl.tensor,
    positions: tl.tensor,
    position_stride: tl.tensor,
    sequences: tl.tensor,
    sequence_stride: tl.tensor,
    length: tl.tensor,
    cache_rows: tl.tensor,
    capacity: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """RoPE on q and k [batch, heads, length, dim], and the append of k and v to caches [rows, heads, capacity, dim].

    The angles come from `positions` [batch, length] and `inv_freq` [pairs], or from `tables` of their cosines and
    sines, each [batch, 1, length, 2 * pairs] or [positions, pairs]. With a `block_table` the caches' rows are pages.
    """
    token, group = tl.program_id(0) // cfg.groups, (tl.program_id(0) % cfg.groups).to(tl.int64)
    batch, index = (token // length).to(tl.int64), (token % length).to(tl.int64)
    cos, sin = (1.0, 1.0), (0.0, 0.0)
    if tables is not None and not cfg.by_position:
        cos, sin = _read_cos_sin(tables, batch, index, cfg)
    if positions is not None:
        position = tl.load(positions + batch * position_stride + index).to(tl.int64)
        if inv_freq is not None:
            cos, sin = _cos_sin(position, inv_freq, cfg)
        if cfg.by_position:
            cos, sin = _look_up(tables[0], position, cfg), _look_up(tables[1], position, cfg)

    if q is not None:
        heads = group * cfg.q_tile + tl.arange(0, cfg.q_tile)[:, None]
        live = (heads < cfg.q_heads,)
        _rotate(_heads(q, batch, index, heads) + live, (_heads(q_out, batch, index, heads) + live,), cos, sin, cfg)

    if k is not None:
        heads = group * cfg.k_tile + tl.arange(0, cfg.k_tile)[:, None]
        live = (heads < cfg.k_heads,)
        targets: tl.tuple = ()
        if k_out is not None:
            targets = (_heads(k_out, batch, index, heads) + live,)
        if k_cache is not None:
            row = batch
            if sequences is not None:
                row = tl.load(sequences + batch * sequence_stride + index).to(tl.int64)
            if block_table is not None:
                page_size = tl.maximum(capacity, 1)
                row, position = _page_of(block_table, row, position, page_size), position % page_size
            row, slot = row + tl.zeros_like(heads), position + tl.zeros_like(heads)
            if cfg.ring:
                slot = tl.where(slot < 0, slot, slot % tl.maximum(capacity, 1))
            fits = ((row >= 0) & (row < cache_rows) & (slot >= 0) & (slot < capacity),)
            targets = targets + (_heads(k_cache, row, slot, heads) + fits,)
            v_targets = (_heads(v_cache, row, slot, heads) + fits,)
            _copy(_heads(v, batch, index, heads) + live, v_targets, 0, cfg.v_dim, cfg.v_tile)
        _rotate(_heads(k, batch, index, heads) + live, targets, cos, sin, cfg)


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def _table(table: Tensor) -> tuple[Any, ...]:
    """As `_strided`, for [batch or 1, length, width] that all heads share. A table by position gives its length too."""
    if table.dim() == 2:
        return table, no_specialize(table.shape[0]), *table.stride()
    return table, table.stride(0) if table.shape[0] > 1 else 0, 0, *table.stride()[1:]


def _per_token(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """[length], [1, length] or [batch, length] as a pointer and a batch stride."""
    if tensor is None:
        return None, 0
    return tensor.contiguous(), tensor.shape[1] if tensor.dim() == 2 and tensor.shape[0] > 1 else 0


@custom_op("q_out", "k_out", "k_cache", "v_cache")
def rotate(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    angles: Angles,
    sequences: Tensor | None,
    q_out: Tensor | None,
    k_out: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    block_table: Tensor | None,
    inverse: bool,
    ring: bool,
) -> None:
    either = k if q is None else q
    assert either is not None
    batch, _, length, dim = either.shape
    q_heads, k_heads = (0 if x is None else x.shape[1] for x in (q, k))
    v_dim = 0 if v is None else v.shape[3]
    positions, inv_freq, cos, sin, interleaved = angles
    tables = None if cos is None or sin is None else (_table(cos), _table(sin))
    by_position = cos is not None and cos.dim() == 2
    if cos is not None:
        pairs = cos.shape[1] if by_position else cos.shape[2] // 2
    else:
        pairs = 0 if inv_freq is None else inv_freq.shape[0]
    groups = ceil_div(max(q_heads, k_heads, 1), PROGRAM_ELEMENTS // next_power_of_2(max(dim, v_dim)))
    config = RotaryConfig(
        groups=groups,
        q_heads=q_heads,
        k_heads=k_heads,
        q_tile=next_power_of_2(ceil_div(q_heads, groups)),
        k_tile=next_power_of_2(ceil_div(k_heads, groups)),
        dim=dim,
        v_dim=v_dim,
        pairs=pairs,
        pair_tile=next_power_of_2(pairs),
        rest_tile=next_power_of_2(dim - 2 * pairs),
        v_tile=next_power_of_2(v_dim),
        inverse=inverse,
        ring=ring,
        interleaved=interleaved,
        by_position=by_position,
    )
    tensors = [_strided(x) for x in (q, k, v, q_out, k_out, k_cache, v_cache)]
    pages = (
        None if block_table is None else (block_table, *map(no_specialize, block_table.shape + block_table.stride()))
    )
    indices = (pages, tables, contiguous(inv_freq), *_per_token(positions), *_per_token(sequences))
    bounds = (length, 0, 0) if k_cache is None else (length, k_cache.shape[0], k_cache.shape[2])
    launch(rotary_kernel, batch * length * groups, either.device, *tensors, *indices, *bounds, constants(config))
