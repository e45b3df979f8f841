"""The tiled product `a @ b.T` that every GEMM kernel runs. A kernel adds its epilogue.

A coordinate is a tile's (matrix, first row, first column). `sizes` is the whole product's (m, n, k).
"""

import triton
import triton.language as tl

from fusedformer.kernels.common.hi_lo import join, needs_recompute
from fusedformer.kernels.common.int8 import wait_for, widen


@triton.jit
def for_each_tile(
    work: tl.constexpr, args: tl.tuple, loop: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr, earlier: tl.tensor = None
) -> tl.tensor:
    """Call `work(args, loop, coord, sizes, cfg)` on this program's tiles, and return the product's number of tiles.

    Where one launch runs several products, `earlier` is the number of tiles before this one's.
    """
    rows, columns = tl.cdiv(sizes[0], cfg.m), tl.cdiv(sizes[1], cfg.n)
    if loop.rows_in_use is not None:
        rows = tl.load(loop.rows_in_use) // cfg.m
    tiles = loop.matrices * rows * columns
    first = tl.program_id(0)
    if earlier is not None:
        first = (first + tl.num_programs(0) - earlier % tl.num_programs(0)) % tl.num_programs(0)
    if cfg.persistent > 0:
        for tile in tl.range(first, tiles, tl.num_programs(0), flatten=cfg.flatten):
            work(args, loop, _tile_coord(tile, rows, columns, loop, cfg), sizes, cfg)
    elif first < tiles:
        work(args, loop, _tile_coord(first, rows, columns, loop, cfg), sizes, cfg)
    return tiles


@triton.jit
def _tile_coord(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, loop: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Tiles are numbered down groups of `cfg.group_m` rows, so that those running together share operands in L2."""
    matrix = 0
    if loop.bounds is not None:
        matrix, tile = tile // (rows * columns), tile % (rows * columns)
    top = tile // (cfg.group_m * columns) * cfg.group_m
    height = tl.minimum(rows - top, cfg.group_m)
    inside = tile - top * columns
    return matrix, (top + inside % height) * cfg.m, inside // height * cfg.n


@triton.jit
def _addresses(source: tl.tuple, coord: tl.tuple, limits: tl.tuple, R: tl.constexpr, C: tl.constexpr) -> tuple:
    matrix, row, column = coord
    rows, columns = row + tl.arange(0, R)[:, None], column + tl.arange(0, C)[None, :]
    first = source[0] + tl.cast(matrix, tl.int64) * source[1] + rows.to(tl.int64) * source[2]
    return first + columns.to(tl.int64) * source[3], (rows < limits[0]) & (columns < limits[1])


@triton.jit
def load_strided(
    source: tl.tuple, coord: tl.tuple, limits: tl.tuple, R: tl.constexpr, C: tl.constexpr, OUTSIDE: tl.constexpr = 0.0
) -> tl.tensor:
    addresses, inside = _addresses(source, coord, limits, R, C)
    return tl.load(addresses, inside, OUTSIDE)


@triton.jit
def _load(
    source: tl.tuple, coord: tl.tuple, limits: tl.tuple, IS_A: tl.constexpr, TRANSPOSED: tl.constexpr, cfg: tl.constexpr
) -> tl.tensor:
    """A tile of an operand as a dot takes it: [rows, k] on the left, [k, rows] on the right. Zeros past edges."""
    matrix, row, depth = coord
    ROWS: tl.constexpr = cfg.m if IS_A else cfg.n
    LEFT: tl.constexpr = cfg.swapped != IS_A
    if cfg.tma_load:
        if TRANSPOSED:
            row, depth = depth, row
        if len(source.block_shape) == 3:
            tile = source.load([matrix, row, depth])
            tile = tl.reshape(tile, (tile.shape[1], tile.shape[2]))
        else:
            tile = source.load([row, depth])
        if TRANSPOSED == LEFT:
            tile = tile.T
    elif LEFT:
        tile = load_strided(source, coord, limits, ROWS, cfg.k)
    else:  # The tile is read as [k, n], since a transposed one would not be pipelined on every GPU.
        at, edges = (matrix, depth, row), (limits[1], limits[0])
        tile = load_strided((source[0], source[1], source[3], source[2]), at, edges, cfg.k, ROWS)
    return tile


@triton.jit
def _gather(source: tl.tuple, rows: tl.tensor, depth: tl.tensor, k: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """As `_load` for `a`, of these `rows` [m] of a row-major operand. Hopper's TMA cannot do this."""
    ALONG_K: tl.constexpr = 0 if cfg.swapped else 1
    rows, columns = tl.expand_dims(rows, ALONG_K), tl.expand_dims(depth + tl.arange(0, cfg.k), 1 - ALONG_K)
    return tl.load(source.data + rows.to(tl.int64) * source.row_stride + columns, (rows >= 0) & (columns < k), 0.0)


@triton.jit
def store(out: tl.tuple, coord: tl.tuple, sizes: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> None:
    """Round and store `tile`, unless `out` is None."""
    if out is not None:
        matrix, row, column = coord
        if not cfg.tma_store:
            addresses, inside = _addresses(out, coord, sizes, tile.shape[0], tile.shape[1])
            tl.store(addresses, tile.to(out.data.dtype.element_ty), inside)
        elif len(out.block_shape) == 3:
            out.store([matrix, row, column], tl.reshape(tile.to(out.dtype), (1, tile.shape[0], tile.shape[1])))
        else:
            out.store([row, column], tile.to(out.dtype))


@triton.jit
def load_vector(vector: tl.tensor, start: tl.tensor, limit: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """[N] values from `start`, or zeros if there is no vector."""
    if vector is None:
        values = tl.zeros((N,), tl.float32)
    else:
        indices = start + tl.arange(0, N)
        values = tl.load(vector + indices, indices < limit, 0.0)
    return values


@triton.jit
def part_of(tile: tl.tensor, INDEX: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """One of PARTS equal ranges of columns. Nothing moves between threads."""
    if PARTS > 1:
        halves = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        part = part_of(halves[2 * INDEX // PARTS], INDEX % (PARTS // 2), PARTS // 2)
    else:
        part = tile
    return part


@triton.jit
def mainloop(operands: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> tuple:
    """The float32 tiles of `a @ b.T` and `a @ gate.T` at `coord`. Without a gate the second means nothing."""
    a, b, gate = operands
    matrix, row, column = coord
    m, n, k = sizes
    main = tl.zeros((cfg.n, cfg.m) if cfg.swapped else (cfg.m, cfg.n), tl.float32)
    gated, main_low, gated_low = main, main, main
    if not cfg.fused:
        main = load_strided(a, coord, sizes, cfg.m, cfg.n).to(tl.float32)
        if gate is not None:
            gated = load_strided(gate, coord, sizes, cfg.m, cfg.n).to(tl.float32)
    else:
        first, expert = 0, 0
        # If the loop could be skipped, ptxas would serialize the two tensor-core products of a gated layer.
        steps = tl.maximum(tl.cdiv(k, cfg.k), 1)
        if loop.row_experts is not None:
            expert = tl.load(loop.row_experts + row)
        if loop.tokens is not None:
            tokens = tl.load(loop.tokens + row + tl.arange(0, cfg.m))
        if loop.bounds is not None:
            first = tl.load(loop.bounds + matrix) // cfg.k
            steps = tl.minimum(tl.load(loop.bounds + matrix + 1) // cfg.k, steps) - first
        else:
            tl.assume(steps > 0)  # Without this, a flattened loop gets a second copy of the epilogue.
        # A sum of eight-bit operands is in units of their scales, so it gets an adapter's term only at the end.
        if loop.low_rank is not None and loop.b_scale is None:
            main = _add_low_rank(main, loop.low_rank, coord, sizes, cfg)
        if loop.low_rank_keep is not None:
            main = tl.where(load_strided(loop.low_rank_keep, (0, row, column), sizes, cfg.m, cfg.n, 0) != 0, main, 0.0)
        if loop.gate_low_rank is not None and loop.b_scale is None:
            gated = _add_low_rank(gated, loop.gate_low_rank, coord, sizes, cfg)
        if cfg.scale_block:
            unit = _block_scales(loop, row, 0, m, cfg)
        # Triton loads ahead only what feeds a dot, unless the loop names its stages.
        for step in tl.range(steps, num_stages=cfg.stages if cfg.scale_block else None):
            depth = (first + step) * cfg.k
            if cfg.scale_block:  # The sum is kept in units of the latest block's scale, so one accumulator is enough.
                next_unit = _block_scales(loop, row, depth // cfg.scale_block, m, cfg)
                main *= (unit / next_unit)[:, None]
                unit = next_unit
            if loop.tokens is None:
                left = _load_parts(a, (0, row, depth), (m, k), True, cfg.a_transposed, cfg)
            else:
                left = (_gather(a, tokens, depth, k, cfg),)
            right = _load_parts(b, (expert, column, depth), (n, k), False, cfg.b_transposed, cfg)
            if gate is not None:
                right_gate = _load_parts(gate, (expert, column, depth), (n, k), False, cfg.gate_transposed, cfg)
                gated, gated_low = _accumulate(gated, gated_low, left, right_gate, cfg)
            main, main_low = _accumulate(main, main_low, left, right, cfg)
            if cfg.int8_wgmma:
                main = wait_for(main)
        if cfg.split:
            extent = coord, sizes, (first * cfg.k, (first + steps) * cfg.k)
            main = _finish_split((main, main_low), 1, loop, extent, cfg)
            if gate is not None:
                gated = _finish_split((gated, gated_low), 2, loop, extent, cfg)
        if cfg.swapped:
            main, gated = main.T, gated.T
        if loop.b_scale is not None:
            main = _scale_columns(main, loop.b_scale, (expert, column), n, cfg)
        if loop.gate_scale is not None:
            gated = _scale_columns(gated, loop.gate_scale, (expert, column), n, cfg)
        if loop.a_scale is not None:
            if not cfg.scale_block:
                unit = _block_scales(loop, row, 0, m, cfg)
            main, gated = main * unit[:, None], gated * unit[:, None]
        if loop.low_rank is not None and loop.b_scale is not None:
            main = _add_low_rank(main, loop.low_rank, coord, sizes, cfg)
        if loop.gate_low_rank is not None and loop.b_scale is not None:
            gated = _add_low_rank(gated, loop.gate_low_rank, coord, sizes, cfg)
    return main, gated


@triton.jit
def _add_low_rank(total: tl.tensor, term: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """`total` [m, n] plus a tile of an adapter's `left @ right.T`, which takes no accumulator of its own."""
    _, row, column = coord
    lefts, rights = (term.left, 0, term.rank, 1), (term.right, 0, term.rank_stride, term.row_stride)
    summed = total.T if cfg.swapped else total
    for depth in tl.range(0, term.rank, cfg.rank_step, num_stages=1):
        left = load_strided(lefts, (0, row, depth), (sizes[0], term.rank), cfg.m, cfg.rank_step)
        right = load_strided(rights, (0, depth, column), (term.rank, sizes[1]), cfg.rank_step, cfg.n)
        if cfg.swapped:
            summed = tl.dot(right.T, left.T, summed, input_precision=cfg.precision)
        else:
            summed = tl.dot(left, right, summed, input_precision=cfg.precision)
    return summed.T if cfg.swapped else summed


@triton.jit
def _block_scales(loop: tl.tuple, row: tl.tensor, block: tl.tensor, m: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The scales [m] of one block of columns of `a`."""
    rows = row + tl.arange(0, cfg.m)
    return tl.load(loop.a_scale + tl.cast(block, tl.int64) * m + rows, rows < m, 1.0)


@triton.jit
def _scale_columns(total: tl.tensor, scale: tl.tuple, at: tl.tuple, n: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """A tile [m, n], times the scales of an eight-bit weight's rows from (matrix, row)."""
    rows = at[1] + tl.arange(0, cfg.n)
    first = scale.data + tl.cast(at[0], tl.int64) * scale.matrix_stride
    return total * tl.load(first + rows * scale.row_stride, rows < n, 0.0)[None, :]


@triton.jit
def _load_parts(
    source: tl.tuple, coord: tl.tuple, limits: tl.tuple, IS_A: tl.constexpr, TRANSPOSED: tl.constexpr, cfg: tl.constexpr
) -> tuple:
    parts: tl.tuple = (_load(source, coord, limits, IS_A, TRANSPOSED, cfg),)
    if cfg.split:
        parts = parts + (_load(source, (1, coord[1], coord[2]), limits, IS_A, TRANSPOSED, cfg),)
    return parts


@triton.jit
def _accumulate(total: tl.tensor, low: tl.tensor, a: tl.tuple, b: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Add one block of k to the accumulators."""
    if cfg.split:
        # Tensor cores truncate as they accumulate, so the leading term is summed outside them, while they work on
        # the small ones. Triton would fold a plain `+` back into the dot.
        leading = tl.dot(a[0], b[0])
        low = tl.dot(a[1], b[0], tl.dot(a[0], b[1], low))
        total = tl.fma(leading, 1.0, total)
    elif cfg.swapped:
        total = tl.dot(widen(b[0], a[0], 2 if cfg.int8_wgmma else 4), a[0], total, input_precision=cfg.precision)
    else:
        total = tl.dot(a[0], widen(b[0], a[0], 4), total, input_precision=cfg.precision)
    return total, low


@triton.jit
def _finish_split(acc: tl.tuple, RIGHT: tl.constexpr, loop: tl.tuple, extent: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """The product of `a` and operand number RIGHT, from the two accumulators of a hi/lo split."""
    high, low = acc
    coord, sizes, span = extent
    _, row, column = coord
    m, n, k = sizes
    a_amax = load_vector(loop.amax[0], row, m, cfg.m)
    b_amax = load_vector(loop.amax[RIGHT], column, n, cfg.n)
    if needs_recompute(high, low, a_amax, b_amax, k):  # This is rare. TF32 has float32's range.
        total = tl.zeros_like(high)
        for depth in tl.range(span[0], span[1], 16, num_stages=1):
            left = load_strided(loop.unsplit[0], (0, row, depth), (m, k), cfg.m, 16)
            right = load_strided(loop.unsplit[RIGHT], (0, column, depth), (n, k), cfg.n, 16)
            total = tl.fma(tl.dot(left, right.T, input_precision="tf32x3"), 1.0, total)
    else:
        total = join(high, low, a_amax, b_amax)
    return total
