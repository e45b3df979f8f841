"""Loads and stores of tiles from tensors of [batch, heads, length, dim]."""

import triton
import triton.language as tl


@triton.jit
def row_pointers(view: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    offset = tl.cast(batch, tl.int64) * view.batch + tl.cast(head, tl.int64) * view.head
    # Rounding changes nothing, but tells the compiler that 16-byte accesses are safe.
    return view.data + ((offset + tl.cast(rows, tl.int64) * view.row) >> 3) * 8


@triton.jit
def _within(live: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    if DIM < BLOCK:
        live &= tl.arange(0, BLOCK)[None, :] < DIM
    return live


@triton.jit
def load_rows(pointers: tl.tensor, live: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK] from `pointers` [rows, 1], zero where not `live`."""
    return tl.load(pointers + tl.arange(0, BLOCK)[None, :], mask=_within(live, DIM, BLOCK), other=0.0)


@triton.jit
def store_rows(pointers: tl.tensor, live: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    BLOCK: tl.constexpr = tile.shape[1]
    pointers += tl.arange(0, BLOCK)[None, :]
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask=_within(live, DIM, BLOCK))


@triton.jit
def load_visited(
    view: tl.tuple,
    descriptor: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    remaining: tl.tensor,
    cfg: tl.constexpr,
    WHICH: tl.constexpr,
) -> tl.tensor:
    """`cfg.n` rows from `start` of the first or second visited tensor, zero after `remaining` (None: all exist)."""
    N: tl.constexpr = cfg.n
    DIM: tl.constexpr = cfg.v_dim if WHICH else cfg.dim
    BLOCK: tl.constexpr = cfg.v_block if WHICH else cfg.dim_block
    STRIDE: tl.constexpr = cfg.second_stride if WHICH else cfg.first_stride
    if descriptor is not None:
        tile = tl.reshape(descriptor.load([batch, head, start, 0]), (N, BLOCK))
    else:
        lanes = tl.arange(0, N)[:, None]
        pointers = row_pointers(view, batch, head, start) + lanes * (STRIDE if STRIDE else (view.row >> 3) * 8)
        tile = load_rows(pointers, tl.full((N, 1), 1, tl.int1) if remaining is None else lanes < remaining, DIM, BLOCK)
    return tile


@triton.jit
def load_keys(
    inputs: tl.tuple,
    descriptors: tl.tuple,
    sequence: tl.tuple,
    kv_head: tl.tensor,
    column: tl.tensor,
    cfg: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """The K and V tiles from key `column` of a sequence."""
    # A descriptor fills with zeros only past the tensor's end. Past a sequence's, NaN would spoil the sums.
    RAGGED: tl.constexpr = inputs.key_lengths is not None or inputs.cu_keys is not None
    k_from, v_from = (None, None) if EDGE and RAGGED else descriptors
    start, remaining = sequence.k_start + column, sequence.keys - column if EDGE else None
    k = load_visited(inputs.k, k_from, sequence.batch, kv_head, start, remaining, cfg, 0)
    v = load_visited(inputs.v, v_from, sequence.batch, kv_head, start, remaining, cfg, 1)
    return k, v


@triton.jit
def row_numbers(sizes: tl.tuple, sequence: tl.tuple, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Indices into a contiguous [batch, heads, L]."""
    return (sequence.batch.to(tl.int64) * sizes.heads + head) * sizes.queries + sequence.q_start + queries


@triton.jit
def load_softmax(softmax: tl.tuple, numbers: tl.tensor, live: tl.tensor) -> tuple:
    top = tl.load(softmax.top + numbers, mask=live, other=0.0)
    return top, top if softmax.log_total is None else tl.load(softmax.log_total + numbers, mask=live, other=0.0)


@triton.jit
def store_row_terms(
    row_terms: tl.tensor,
    numbers: tl.tensor,
    live: tl.tensor,
    top: tl.tensor,
    log_total: tl.tensor,
    delta: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """What the backward needs of each query, side by side so that one wide load fetches it all.

    [batch, heads, L, 2] of top and delta; with `cfg.natural`, [batch, heads, L, 4] with log_total third.
    """
    row_terms += numbers * (4 if cfg.natural else 2)
    tl.store(row_terms, top, mask=live)
    tl.store(row_terms + 1, delta, mask=live)
    if cfg.natural:
        tl.store(row_terms + 2, log_total, mask=live)


@triton.jit
def load_row_terms(row_terms: tl.tensor, numbers: tl.tensor, live: tl.tensor, cfg: tl.constexpr) -> tuple:
    """(top, log_total, delta); log_total means nothing without `cfg.natural`."""
    WIDTH: tl.constexpr = 4 if cfg.natural else 2
    terms = load_rows(row_terms + numbers[:, None] * WIDTH, live[:, None], WIDTH, WIDTH)
    if cfg.natural:
        even, odd = tl.split(tl.reshape(terms, (numbers.shape[0], 2, 2)))
        top, log_total = tl.split(even)
        delta, _ = tl.split(odd)
    else:
        top, delta = tl.split(terms)
        log_total = top
    return top, log_total, delta
