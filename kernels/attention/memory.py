"""Loads and stores of tiles from tensors of [batch, heads, length, dim]."""

import triton
import triton.language as tl

from fusedformer.kernels.common.interpreter import IS_COMPILED

from .paging import slots_at


@triton.jit
def load_in_place(pointers: tl.tensor) -> tl.tensor:
    """`tl.load`, by the threads that hold the scores.

    Triton would choose a layout for the load, pass the values through shared memory, and repeat the softmax in that
    layout. The interpreter has no assembly.
    """
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if not IS_COMPILED:
        bits = tl.load(pointers)
    elif DTYPE.primitive_bitwidth == 64:
        bits = tl.inline_asm_elementwise("ld.global.nc.b64 $0, [$1];", "=l,l", [pointers], tl.int64, True, 1)
    elif DTYPE.primitive_bitwidth == 32:
        bits = tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [pointers], tl.float32, True, 1)
    elif DTYPE.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [pointers], tl.int16, True, 1)
    else:
        bits = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=h,l", [pointers], tl.int16, True, 1).to(tl.int8)
    return bits.to(DTYPE, bitcast=True)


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
def load_resident(
    inputs: tl.tuple, where: tl.tuple, live: tl.tensor, cfg: tl.constexpr, SECOND: tl.constexpr
) -> tl.tensor:
    """The rows at `where`, which is (batch, head, rows [m, 1]), of the first or the SECOND resident tensor."""
    pointers = row_pointers(inputs.resident[SECOND], *where)
    return load_rows(pointers, live, cfg.v_dim if SECOND else cfg.dim, cfg.v_block if SECOND else cfg.dim_block)


@triton.jit
def load_streamed(
    inputs: tl.tuple, descriptor: tl.tensor, at: tl.tuple, cfg: tl.constexpr, MASKED: tl.constexpr, SECOND: tl.constexpr
) -> tuple:
    """The operand of `cfg.n` rows from `at`, which is (sequence, head, column). It is zero past the sequence's end.

    For a paged cache, `at` ends with the tile's entries in the block table.
    """
    sequence, head, column = at[0], at[1], at[2]
    BLOCK: tl.constexpr = cfg.v_block if SECOND else cfg.dim_block
    DIM: tl.constexpr = BLOCK if cfg.split else cfg.v_dim if SECOND else cfg.dim
    STRIDE: tl.constexpr = cfg.second_stride if SECOND else cfg.first_stride
    # A descriptor fills with zeros only past the tensor's end. Past a sequence's, NaN would reach the accumulator.
    RAGGED: tl.constexpr = inputs.cu_keys is not None or (inputs.key_lengths is not None and not cfg.by_key)
    view, lanes = inputs.streamed[SECOND], tl.arange(0, cfg.n)
    start = column + (sequence.q_start if cfg.by_key else sequence.k_start)
    live = live_columns(sequence, column, cfg, MASKED)
    rows = row_pointers(view, sequence.batch, head, start) + lanes * (STRIDE if STRIDE else (view.row >> 3) * 8)
    parts: tl.tuple = ()
    for PART in tl.static_range(2 if cfg.split else 1):
        if inputs.pages is not None:
            slots, is_read = slots_at(inputs, sequence, column, at[3], cfg, MASKED)
            within = lanes[:, None] % cfg.page_run * (STRIDE if STRIDE else (view.row >> 3) * 8)
            parts += (load_rows(row_pointers(view, at[3], head, slots) + within, is_read, DIM, BLOCK),)
        elif descriptor is None or (MASKED and RAGGED):
            parts += (load_rows(rows[:, None] + PART * BLOCK, live[:, None], DIM, BLOCK),)
        else:
            parts += (tl.reshape(descriptor.load([sequence.batch, head, start, PART * BLOCK]), (cfg.n, BLOCK)),)
    if cfg.split:
        parts += (tl.load((rows + 2 * BLOCK).to(tl.pointer_type(tl.float32)), mask=live, other=0.0),)
    return parts


@triton.jit
def live_columns(sequence: tl.tuple, column: tl.tensor, cfg: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """Bool [n]: which columns of a tile exist."""
    remaining = (sequence.queries if cfg.by_key else sequence.keys) - column
    return tl.arange(0, cfg.n) < remaining if MASKED else tl.full((cfg.n,), 1, tl.int1)


@triton.jit
def row_numbers(sequence: tl.tuple, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Indices into a contiguous [batch, heads, L]."""
    sizes = sequence.sizes
    return (sequence.batch.to(tl.int64) * sizes.heads + head) * sizes.queries + sequence.q_start + queries
