"""A mask function's program inside the kernels: its value on a tile, and the planner that classifies tiles by it.

The attention kernels run the program on partial tiles, as FlexAttention does, so that no pair's value is stored.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusedformer.kernels.common.interpreter import IS_COMPILED
from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import constants, launch

from .block_mask import FULL, HIDDEN, PARTIAL, TILE, empty_tiles, fill_lists
from .mask_function import bound_strips, indices_of, shape_of
from .mask_program import steps_of
from .memory import load_in_place
from .problem import PLAN_TILE, Program, Tiles

# From this many tiles on, interval arithmetic settles most of them first. It takes dozens of launches, so below that
# one launch that looks at every pair should be faster. The number is an estimate.
BOUND_FROM = 2**16


class ProgramConfig(NamedTuple):
    """A program's steps as compile-time constants, with an entry for each step."""

    step_count: int
    step_ops: tuple[str, ...]
    step_dtypes: tuple[Any, ...]
    step_values: tuple[int, ...]
    step_args: tuple[tuple[int, ...], ...]


@functools.cache
def program_config(text: str) -> ProgramConfig:
    steps = steps_of(text) if text else ()
    ops, dtypes, values, _, args = zip(*steps, strict=True) if steps else ((),) * 5
    return ProgramConfig(
        len(steps), ops, tuple(tl.int1 if x == "bool" else getattr(tl, x) for x in dtypes), values, args
    )


def operands_of(program: Program) -> tuple[Any, ...] | None:
    """The numbers, then each table as (tensor, then a size and a stride for each axis)."""
    if not program.text:
        return None
    tables = []
    for table in program.used_tables():
        # The last stride is left for Triton to specialize, since it is 1 as a rule.
        strides = (*map(no_specialize, table.stride()[:-1]), *table.stride()[-1:])
        axes = zip(map(no_specialize, table.shape), strides, strict=True)
        tables.append((table.view(torch.uint8) if table.dtype == torch.bool else table, *axes))
    count = max(program_config(program.text).step_ops.count("number"), 1)
    return tuple(map(no_specialize, program.numbers[:count])), *tables


@triton.jit
def _load(table: tl.tuple, values: tl.tuple, cfg: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Negative indices count from the end. All are kept within the table, as are those of a tile's spare lanes."""
    pointers = table[0]
    for AXIS in tl.static_range(len(table) - 1):
        size, stride = decode(table[1 + AXIS][0]), table[1 + AXIS][1]
        index = values[cfg.step_args[STEP][AXIS]]
        if cfg.step_args[STEP][AXIS] >= 4:
            index = tl.maximum(tl.where(index < 0, index + size, index), 0)
        pointers += tl.minimum(index, size - 1).to(tl.int64) * (stride if len(table) == AXIS + 2 else decode(stride))
    return load_in_place(pointers).to(cfg.step_dtypes[STEP])


@triton.jit
def _binary(a: tl.tensor, b: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "add":
        result = a + b
    elif OP == "sub":
        result = a - b
    elif OP == "mul":
        # This rounds the product. Otherwise one kernel may fuse it into a later sum and another not, and the forward
        # and the backward would disagree about the pairs on a mask's edge.
        result = tl.fma(a, b, tl.zeros_like(a)) if a.dtype.is_floating() else a * b
    elif OP == "div":
        result = tl.div_rn(a, b) if a.dtype == tl.float32 else a / b
    elif OP == "floordiv":  # Triton rounds a quotient towards zero, and PyTorch rounds it down.
        result = a // b - ((a % b != 0) & ((a < 0) != (b < 0))).to(a.dtype)
    elif OP == "mod":
        result = a % b + tl.where((a % b != 0) & ((a < 0) != (b < 0)), b, 0)
    elif OP == "min":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "max":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "lt":
        result = a < b
    elif OP == "le":
        result = a <= b
    elif OP == "eq":
        result = a == b
    elif OP == "and":
        result = a & b
    elif OP == "or":
        result = a | b
    elif OP == "xor":
        result = a ^ b
    else:  # In PyTorch, a shift that is negative or too long shifts every bit out. Triton leaves it undefined.
        LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
        fits = (b >= 0) & (b <= LAST)
        result = tl.where(fits, a, 0) << (b & LAST) if OP == "shl" else a >> tl.where(fits, b, LAST)
    return result


@triton.jit
def _step(operands: tl.tuple, values: tl.tuple, cfg: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    OP: tl.constexpr = cfg.step_ops[STEP]
    if OP == "literal":
        result = tl.full((), cfg.step_values[STEP], tl.int32)
    elif OP == "number":
        result = tl.cast(decode(operands[0][cfg.step_values[STEP]]), tl.int32)
    elif OP == "load":
        result = _load(operands[1 + cfg.step_values[STEP]], values, cfg, STEP)
    else:
        a = values[cfg.step_args[STEP][0]]
        if OP == "cast":
            result = a != 0 if cfg.step_dtypes[STEP] == tl.int1 else a.to(cfg.step_dtypes[STEP])
        elif OP == "not":
            result = a == 0
        elif OP == "sqrt":
            result = tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)
        elif OP == "exp":  # The planner's bounds use PyTorch's, which is libdevice's. Triton's last bits differ.
            result = libdevice.exp(a) if IS_COMPILED else tl.exp(a)
        elif OP == "log":
            result = tl.log(a)
        elif OP == "log2":
            result = tl.log2(a)
        elif OP == "floor":
            result = tl.floor(a)
        elif OP == "where":
            result = tl.where(a, values[cfg.step_args[STEP][1]], values[cfg.step_args[STEP][2]])
        else:
            result = _binary(a, values[cfg.step_args[STEP][1]], OP)
    return result


@triton.jit
def run_program(operands: tl.tuple, indices: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Whether a query sees a key, at int32 `indices` (batch, head, query, key) that broadcast. The loop is unrolled."""
    values = indices
    for STEP in tl.static_range(4, cfg.step_count):
        values += (_step(operands, values, cfg, STEP),)
    return values[cfg.step_count - 1]


def plan_program(program: Program, sizes: Sequence[int], device: torch.device) -> Tiles:
    """The live tiles for sizes (batch, heads, L, S)."""
    batch, heads, rows, columns = shape = shape_of(program, sizes)
    tiles = empty_tiles(shape, device, has_bits=False)
    plan_function(program, tiles, batch, heads, rows, columns)
    return tiles


@custom_op("tiles")
def plan_function(program: Program, tiles: Tiles, batch: int, heads: int, rows: int, columns: int) -> None:
    assert tiles.by_query is not None
    q_tiles, k_tiles, device = ceil_div(rows, PLAN_TILE), ceil_div(columns, PLAN_TILE), tiles.by_query.device
    is_bounded = (count := batch * heads * q_tiles * k_tiles) >= BOUND_FROM
    if is_bounded:
        indices = indices_of(program, (batch, heads, rows, columns), device)
        kinds = torch.cat(bound_strips(program, indices), 2).contiguous()
    else:
        kinds = torch.empty(count, dtype=torch.int8, device=device)
    run = 32 if is_bounded else 4  # tiles for each program, which skips most of them if they are bounded
    sizes = tuple(map(no_specialize, (heads, rows, columns, run)))
    programs, config = batch * heads * q_tiles * ceil_div(k_tiles, run), constants(program_config(program.text))
    arguments = operands_of(program), sizes, kinds, is_bounded, config
    # Left to itself, ptxas stops at 128 registers, and a long program spills.
    launch(classify_function_tiles, programs, device, *arguments, registers=255)
    fill_lists(kinds, tiles)


@triton.jit
def classify_function_tiles(
    operands: tl.tuple, sizes: tl.tuple, kinds: tl.tensor, BOUNDED: tl.constexpr, cfg: tl.constexpr
) -> None:
    """Fills a run of one row of `kinds` [batch, heads, query tiles, key tiles], by running the program on each pair.

    With BOUNDED, `kinds` is filled already, and only the tiles that the bounds left PARTIAL are looked at.
    """
    heads, rows, columns, run = decode(sizes[0]), decode(sizes[1]), decode(sizes[2]), decode(sizes[3])
    q_tiles, k_tiles, lanes = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE), tl.arange(0, TILE)
    line, first = tl.program_id(0) // tl.cdiv(k_tiles, run), tl.program_id(0) % tl.cdiv(k_tiles, run) * run
    matrix = line // q_tiles
    kinds += line.to(tl.int64) * k_tiles
    # Indices past the end repeat the last one, which changes no tile's kind.
    queries = tl.minimum(line % q_tiles * TILE + lanes, rows - 1)[:, None]
    for tile in range(first, tl.minimum(first + run, k_tiles)):
        if not BOUNDED or tl.load(kinds + tile) == PARTIAL:
            keys = tl.minimum(lanes + tile * TILE, columns - 1)[None, :]
            visible = run_program(operands, (matrix // heads, matrix % heads, queries, keys), cfg)
            seen = tl.sum(tl.where(visible, tl.full((TILE, TILE), 1, tl.int32), 0))
            tl.store(
                kinds + tile, tl.where(seen == 0, HIDDEN, tl.where(seen == TILE * TILE, FULL, PARTIAL)).to(tl.int8)
            )
