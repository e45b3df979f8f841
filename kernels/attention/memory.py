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
def load_owned(
    inputs: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    cfg: tl.constexpr,
    SECOND: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(inputs.owned[SECOND], batch, head, rows)
    return load_rows(pointers, live, cfg.v_dim if SECOND else cfg.dim, cfg.v_block if SECOND else cfg.dim_block)


@triton.jit
def load_visited(
    inputs: tl.tuple,
    descriptor: tl.tensor,
    sequence: tl.tuple,
    head: tl.tensor,
    column: tl.tensor,
    cfg: tl.constexpr,
    EDGE: tl.constexpr,
    SECOND: tl.constexpr,
) -> tuple:
    """The operand of `cfg.n` rows from a sequence's `column`, zero past its end."""
    BLOCK: tl.constexpr = cfg.v_block if SECOND else cfg.dim_block
    DIM: tl.constexpr = BLOCK if cfg.split else cfg.v_dim if SECOND else cfg.dim
    STRIDE: tl.constexpr = cfg.second_stride if SECOND else cfg.first_stride
    # A descriptor fills with zeros only past the tensor's end. Past a sequence's, NaN would spoil the sums.
    RAGGED: tl.constexpr = inputs.cu_keys is not None or (inputs.key_lengths is not None and not cfg.by_key)
    view, lanes = inputs.visited[SECOND], tl.arange(0, cfg.n)
    start = column + (sequence.q_start if cfg.by_key else sequence.k_start)
    live = present(sequence, column, cfg, EDGE)
    rows = row_pointers(view, sequence.batch, head, start) + lanes * (STRIDE if STRIDE else (view.row >> 3) * 8)
    parts: tl.tuple = ()
    for PART in tl.static_range(2 if cfg.split else 1):
        if descriptor is None or (EDGE and RAGGED):
            parts += (load_rows(rows[:, None] + PART * BLOCK, live[:, None], DIM, BLOCK),)
        else:
            parts += (tl.reshape(descriptor.load([sequence.batch, head, start, PART * BLOCK]), (cfg.n, BLOCK)),)
    if cfg.split:
        parts += (tl.load((rows + 2 * BLOCK).to(tl.pointer_type(tl.float32)), mask=live, other=0.0),)
    return parts


@triton.jit
def present(sequence: tl.tuple, column: tl.tensor, cfg: tl.constexpr, EDGE: tl.constexpr) -> tl.tensor:
    """Bool [n]: which columns of a tile exist."""
    remaining = (sequence.queries if cfg.by_key else sequence.keys) - column
    return tl.arange(0, cfg.n) < remaining if EDGE else tl.full((cfg.n,), 1, tl.int1)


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
    row_terms: tl.tensor, numbers: tl.tensor, live: tl.tensor, top: tl.tensor, log_total: tl.tensor, delta: tl.tensor
) -> None:
    """[batch, heads, L, 4]: each query's top, delta and log_total.

    Triton repeats a load in every thread unless it has an element for each, which four values a query provide.
    """
    terms = tl.reshape(tl.join(tl.join(top, log_total), tl.join(delta, delta)), (numbers.shape[0], 4))
    store_rows(row_terms + numbers[:, None] * 4, live[:, None], terms, 4)


@triton.jit
def load_row_terms(row_terms: tl.tensor, numbers: tl.tensor, live: tl.tensor) -> tuple:
    terms = load_rows(row_terms + numbers[:, None] * 4, live[:, None], 4, 4)
    softmax, deltas = tl.split(tl.reshape(terms, (numbers.shape[0], 2, 2)))
    top, log_total = tl.split(softmax)
    return top, log_total, tl.split(deltas)[0]
