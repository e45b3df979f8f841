"""The tiled product `a @ b.T` that every feed-forward kernel is built on. The kernels add their epilogues."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedformer.kernels.arguments import ceil_div, tf32_allowed
from fusedformer.kernels.device import INTERPRETED, kernel_target
from fusedformer.kernels.feedforward.split import is_spoilt, join, split
from fusedformer.kernels.feedforward.tiles import Tile, Work, size_class
from fusedformer.kernels.launch import constants, launch

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Strided(NamedTuple):
    """A stack of matrices that is reached by pointers. With TMA a descriptor stands in its place."""

    data: Tensor
    matrix_stride: int
    row_stride: int
    column_stride: int


class Groups(NamedTuple):
    """Rows sorted by expert. Zero rows pad each expert's share to whole tiles."""

    starts: Tensor | None  # int32 [experts + 1]: each expert's first row, then the number of rows in use
    owners: Tensor | None  # int32 [rows]: each row's expert
    tokens: Tensor | None  # int32 [rows]: each row's token; -1 for padding
    weights: Tensor | None  # float32 [rows]: the router's; 0 for padding
    rows: Tensor | None  # int32 [tokens, choices]: each choice's row; -1 where the index names no expert
    size: str  # the size class that set the padding


UNGROUPED = Groups(None, None, None, None, None, "")


class Activation(NamedTuple):
    name: str
    keeps_hidden: bool = False  # the backward is given the hidden layer, and does not rebuild it


NO_ACTIVATION = Activation("")


class Context(NamedTuple):
    """What the main loop needs beside its operands."""

    peaks: tuple[Tensor, ...]  # float32 [m], [n] and with a gate [n]: of operands that are split
    unsplit: tuple[Strided | None, ...]  # those operands as they were given
    owners: Tensor | None  # each row of `a` meets its own expert's matrix of `b`
    tokens: Tensor | None  # which row of `a` to read for each row of the result; -1 for zeros
    rows_in_use: Tensor | None
    bounds: Tensor | None  # int32 [matrices + 1]: each output matrix sums its own range of k
    matrices: int


class Settings(NamedTuple):
    m: int
    n: int
    k: int
    parts: int
    ahead: int
    prefetch: bool
    sum_by_dot: bool
    band: int
    resident: bool
    flatten: bool
    fused: bool
    tma_load: bool
    tma_store: bool
    a_flipped: bool  # the descriptor is that of the transpose
    b_flipped: bool
    gate_flipped: bool
    split: bool
    precision: str
    activation: str
    keeps_hidden: bool
    dtype: Any  # of the results


def is_aligned(tensor: Tensor) -> bool:
    """Whether whole vectors can be loaded along one of the last two axes. Triton tracks multiples of 16."""
    *outer, row, column = tensor.stride()
    step, length = (row, tensor.shape[-1]) if column == 1 else (column if row == 1 else 0, tensor.shape[-2])
    return step >= length and (step | length | tensor.data_ptr()) % 16 == 0 and all(s and s % 16 == 0 for s in outer)


def strided(tensor: Tensor | None) -> Strided | None:
    if tensor is None:
        return None
    return Strided(tensor, *tensor.stride()) if tensor.dim() == 3 else Strided(tensor, 0, *tensor.stride())


def _is_flipped(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.stride(-1) != 1


def _operand(tensor: Tensor | None, tma: bool, rows: int, columns: int) -> Any:
    if tensor is None or not tma:
        return strided(tensor)
    if _is_flipped(tensor):
        tensor, rows, columns = tensor.mT, columns, rows
    return TensorDescriptor(tensor, tensor.shape, tensor.stride(), [1, rows, columns][-tensor.dim() :])


def describe(
    step: str,
    tokens: int,
    operands: tuple[Tensor | None, ...],
    groups: Groups,
    gated: bool = False,
    dropout: bool = False,
) -> Work:
    """Classify one product for the choice of its tile."""
    present = [tensor for tensor in operands if tensor is not None]
    experts = groups.starts is not None
    if present[0].element_size() == 4:
        kind = "float32" if experts or tf32_allowed() else "split"
    else:
        kind = "half" if all(map(is_aligned, present)) else "unaligned"
    return Work(step, kind, groups.size or size_class(tokens), gated, dropout, experts)


def launch_gemm(
    kernel: Any,
    work: Work,
    tile: Tile,
    operands: tuple[Tensor, Tensor | None, Tensor | None],
    outputs: tuple[Tensor | None, ...],
    extras: tuple[Any, ...],
    activation: Activation = NO_ACTIVATION,
    groups: Groups = UNGROUPED,
    bounds: Tensor | None = None,
    tokens: Tensor | None = None,
) -> None:
    """Launch `kernel` over the tiles of `a [m, k] @ b [n, k].T`, and of `a @ gate.T` if there is a gate.

    With `groups`, `b` and `gate` are stacks of matrices; with `bounds`, the outputs are. With `tokens`, those rows of
    `a` stand in its place. If the tile is not fused, `a` and `gate` are the finished products and `b` is None.
    """
    a, b, gate = operands
    m, k = len(a if tokens is None else tokens), a.shape[1]
    n = k if b is None else b.shape[-2]
    splits = work.operands == "split" and tile.fused
    unsplit = [operand for operand in operands if splits and operand is not None]
    planes, peaks = zip(*map(split, unsplit), strict=True) if splits else ((), ())
    if splits:
        a, b, gate = planes[0], planes[1], None if gate is None else planes[2]
    gpu, resident = kernel_target(a), tile.resident > 0
    stores_rows = all(out is None or (out.stride(-1) == 1 and is_aligned(out)) for out in outputs)
    tma_load, tma_store = gpu.has_tma and tile.tma_load and tile.fused, gpu.has_tma and tile.tma_store and stores_rows
    settings = Settings(
        *(tile.m, tile.n, tile.k, tile.parts, tile.ahead, tile.prefetch and not INTERPRETED, tile.sum_by_dot),
        *(tile.band, resident, tile.flatten, tile.fused),
        *(tma_load, tma_store),
        *(tma_load and _is_flipped(a), tma_load and _is_flipped(b), tma_load and _is_flipped(gate)),
        split=splits,
        precision="tf32x3" if work.operands == "float32" and not tf32_allowed() else "tf32",
        activation=activation.name,
        keeps_hidden=activation.keeps_hidden,
        dtype=_DTYPES[operands[0].dtype],
    )
    rows_in_use = None if groups.starts is None else groups.starts[-1:]
    matrices = 1 if bounds is None else len(bounds) - 1
    tiles = ceil_div(m, tile.m) * ceil_div(n, tile.n) * matrices
    launch(
        kernel,
        min(tiles, tile.resident * gpu.processors) if resident else tiles,
        a.device,
        _operand(a, tma_load and tokens is None, tile.m, tile.k),
        _operand(b, tma_load, tile.n, tile.k),
        _operand(gate, tma_load, tile.n, tile.k),
        *[_operand(out, tma_store, tile.m, tile.n // tile.parts) for out in outputs],
        *extras,
        Context(peaks, tuple(map(strided, unsplit)), groups.owners, tokens, rows_in_use, bounds, matrices),
        *(m, n, k, constants(settings)),
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers or None,
    )


@triton.jit
def sweep(work: tl.constexpr, args: tl.tuple, context: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    """Call `work(args, context, place, sizes, cfg)` on this program's tiles. A place is (matrix, row, column)."""
    rows, columns = tl.cdiv(sizes[0], cfg.m), tl.cdiv(sizes[1], cfg.n)
    if context.rows_in_use is not None:
        rows = tl.load(context.rows_in_use) // cfg.m
    tiles = context.matrices * rows * columns
    if cfg.resident:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=cfg.flatten):
            work(args, context, _locate(tile, rows, columns, context, cfg), sizes, cfg)
    elif tl.program_id(0) < tiles:
        work(args, context, _locate(tl.program_id(0), rows, columns, context, cfg), sizes, cfg)


@triton.jit
def _locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, context: tl.tuple, cfg: tl.constexpr) -> tuple:
    matrix = 0
    if context.bounds is not None:
        matrix, tile = tile // (rows * columns), tile % (rows * columns)
    top = tile // (cfg.band * columns) * cfg.band
    height = tl.minimum(rows - top, cfg.band)
    inside = tile - top * columns
    return matrix, (top + inside % height) * cfg.m, inside // height * cfg.n


@triton.jit
def _addresses(source: tl.tuple, place: tl.tuple, limits: tl.tuple, R: tl.constexpr, C: tl.constexpr) -> tuple:
    matrix, row, column = place
    rows, columns = row + tl.arange(0, R)[:, None], column + tl.arange(0, C)[None, :]
    first = source[0] + tl.cast(matrix, tl.int64) * source[1] + rows.to(tl.int64) * source[2]
    return first + columns.to(tl.int64) * source[3], (rows < limits[0]) & (columns < limits[1])


@triton.jit
def load_strided(
    source: tl.tuple, place: tl.tuple, limits: tl.tuple, R: tl.constexpr, C: tl.constexpr, OUTSIDE: tl.constexpr = 0.0
) -> tl.tensor:
    addresses, inside = _addresses(source, place, limits, R, C)
    return tl.load(addresses, inside, OUTSIDE)


@triton.jit
def prefetch(source: tl.tuple, place: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    """Start moving a tile of a row-major matrix into L2, if there is a matrix. One request covers 128 bytes."""
    if source is not None:
        LINE: tl.constexpr = 1024 // cfg.dtype.primitive_bitwidth
        lines = tl.arange(0, cfg.m * cfg.n // LINE)
        rows = tl.minimum(place[1] + lines // (cfg.n // LINE), sizes[0] - 1)
        columns = tl.minimum(place[2] + lines % (cfg.n // LINE) * LINE, sizes[1] - 1)
        addresses = source.data + rows.to(tl.int64) * source.row_stride + columns
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load(
    source: tl.tuple, place: tl.tuple, limits: tl.tuple, LEFT: tl.constexpr, FLIPPED: tl.constexpr, cfg: tl.constexpr
) -> tl.tensor:
    """A tile of an operand [rows, k] as a dot takes it: [m, k] on the left, [k, n] on the right. Zeros past edges."""
    matrix, row, depth = place
    if cfg.tma_load:
        if FLIPPED:
            row, depth = depth, row
        if len(source.block_shape) == 3:
            tile = source.load([matrix, row, depth])
            tile = tl.reshape(tile, (tile.shape[1], tile.shape[2]))
        else:
            tile = source.load([row, depth])
        if FLIPPED == LEFT:
            tile = tile.T
    elif LEFT:
        tile = load_strided(source, place, limits, cfg.m, cfg.k)
    else:  # a transposed load would not be pipelined on every GPU
        at, edges = (matrix, depth, row), (limits[1], limits[0])
        tile = load_strided((source[0], source[1], source[3], source[2]), at, edges, cfg.k, cfg.n)
    return tile


@triton.jit
def _gather(source: tl.tuple, rows: tl.tensor, depth: tl.tensor, k: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """The tile [m, k] of the `rows` [m, 1] of a row-major operand. Hopper's TMA cannot do this."""
    columns = depth + tl.arange(0, cfg.k)[None, :]
    return tl.load(source.data + rows.to(tl.int64) * source.row_stride + columns, (rows >= 0) & (columns < k), 0.0)


@triton.jit
def store(out: tl.tuple, place: tl.tuple, sizes: tl.tuple, tile: tl.tensor, cfg: tl.constexpr) -> None:
    """Round and store `tile`, unless `out` is None."""
    if out is not None:
        matrix, row, column = place
        if not cfg.tma_store:
            addresses, inside = _addresses(out, place, sizes, tile.shape[0], tile.shape[1])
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
def multiply(operands: tl.tuple, context: tl.tuple, place: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> tuple:
    """The float32 tiles of `a @ b.T` and `a @ gate.T` at `place`. Without a gate the second means nothing."""
    a, b, gate = operands
    matrix, row, column = place
    m, n, k = sizes
    main = tl.zeros((cfg.m, cfg.n), tl.float32)
    gated, main_low, gated_low = main, main, main
    if not cfg.fused:
        main = load_strided(a, place, sizes, cfg.m, cfg.n).to(tl.float32)
        if gate is not None:
            gated = load_strided(gate, place, sizes, cfg.m, cfg.n).to(tl.float32)
    else:
        first, expert = 0, 0
        steps = tl.maximum(tl.cdiv(k, cfg.k), 1)  # a path around the loop makes the assembler serialize a gate's dots
        if context.owners is not None:
            expert = tl.load(context.owners + row)
        if context.tokens is not None:
            tokens = tl.load(context.tokens + row + tl.arange(0, cfg.m))[:, None]
        if context.bounds is not None:
            first = tl.load(context.bounds + matrix) // cfg.k
            steps = tl.minimum(tl.load(context.bounds + matrix + 1) // cfg.k, steps) - first
        else:
            tl.assume(steps > 0)  # or a flattened loop gets a second copy of the epilogue
        for step in range(steps):
            depth = (first + step) * cfg.k
            if context.tokens is None:
                left = _load_planes(a, (0, row, depth), (m, k), True, cfg.a_flipped, cfg)
            else:
                left = (_gather(a, tokens, depth, k, cfg),)
            right = _load_planes(b, (expert, column, depth), (n, k), False, cfg.b_flipped, cfg)
            if gate is not None:
                right_gate = _load_planes(gate, (expert, column, depth), (n, k), False, cfg.gate_flipped, cfg)
                gated, gated_low = _step(gated, gated_low, left, right_gate, cfg)
            main, main_low = _step(main, main_low, left, right, cfg)
        if cfg.split:
            span = first * cfg.k, (first + steps) * cfg.k
            main = _finish_split(main, main_low, 1, context, place, sizes, span, cfg)
            if gate is not None:
                gated = _finish_split(gated, gated_low, 2, context, place, sizes, span, cfg)
    return main, gated


@triton.jit
def _load_planes(
    source: tl.tuple, place: tl.tuple, limits: tl.tuple, LEFT: tl.constexpr, FLIPPED: tl.constexpr, cfg: tl.constexpr
) -> tuple:
    planes: tl.tuple = (_load(source, place, limits, LEFT, FLIPPED, cfg),)
    if cfg.split:
        planes = planes + (_load(source, (1, place[1], place[2]), limits, LEFT, FLIPPED, cfg),)
    return planes


@triton.jit
def _step(total: tl.tensor, low: tl.tensor, a: tl.tuple, b: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Add one block of k to the accumulators."""
    if cfg.split:
        # Tensor cores truncate as they accumulate, so the leading term is summed outside them, while they work on
        # the small ones. Triton would fold a plain `+` back into the dot.
        leading = tl.dot(a[0], b[0])
        low = tl.dot(a[1], b[0], tl.dot(a[0], b[1], low))
        total = tl.fma(leading, 1.0, total)
    else:
        total = tl.dot(a[0], b[0], total, input_precision=cfg.precision)
    return total, low


@triton.jit
def _finish_split(
    high: tl.tensor,
    low: tl.tensor,
    RIGHT: tl.constexpr,
    context: tl.tuple,
    place: tl.tuple,
    sizes: tl.tuple,
    span: tl.tuple,
    cfg: tl.constexpr,
) -> tl.tensor:
    """The product of `a` and operand number RIGHT over a `span` of k, from the two accumulators of its planes."""
    _, row, column = place
    m, n, k = sizes
    a_peaks = load_vector(context.peaks[0], row, m, cfg.m)
    b_peaks = load_vector(context.peaks[RIGHT], column, n, cfg.n)
    if is_spoilt(high, low, a_peaks, b_peaks, k):  # rare: start again in TF32, which has float32's range
        total = tl.zeros_like(high)
        for depth in tl.range(span[0], span[1], 16, num_stages=1):
            left = load_strided(context.unsplit[0], (0, row, depth), (m, k), cfg.m, 16)
            right = load_strided(context.unsplit[RIGHT], (0, column, depth), (n, k), cfg.n, 16)
            total = tl.fma(tl.dot(left, right.T, input_precision="tf32x3"), 1.0, total)
    else:
        total = join(high, low, a_peaks, b_peaks)
    return total
