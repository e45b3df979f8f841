"""Tile sizes for the attention kernels: safe rules here, measured ones in `kernels/tables`."""

import functools
from typing import Literal, NamedTuple

import torch

from fusedformer.kernels.runtime.arguments import next_power_of_2
from fusedformer.kernels.runtime.device import Target
from fusedformer.kernels.runtime.tuned import tuned

from .mask_program import PAIR, steps_of
from .problem import PLAN_TILE, Problem

Kernel = Literal["forward", "decode", "dq", "dkv", "dbias"]
SHORT = 1024  # up to this many keys, a program's start-up counts as much as its loop


class Tile(NamedTuple):
    m: int  # The rows that stay resident in a program: queries, or keys in "dkv".
    n: int  # The columns that it streams at each step.
    warps: int
    stages: int
    tma: bool = False  # The streamed tiles are read through tensor descriptors.
    one_loop: bool = False  # One loop branches round the mask, instead of a second pipelined loop for masked tiles.
    registers: int = 0  # A cap that lets one more program share an SM; 0 for none.
    separate: bool = False  # "dkv" takes one launch for dK and one for dV, each with half the accumulators.
    turn_bias: bool = False  # "dkv" transposes the scores and not the bias, whose load Triton then pipelines.
    hoist: bool = True  # False recomputes addresses at each step, which frees some 20 registers.
    lag: bool = False  # "forward" multiplies by V one step late, so that the tensor cores work during the softmax.
    one_pass: bool = False  # "dkv" also accumulates dQ with atomics, so the backward needs five GEMMs instead of seven.
    occupancy: int = 8  # "decode" splits the keys until there are this many programs for each SM.


def block_dim(dim: int) -> int:
    return max(next_power_of_2(dim), 16)


def is_split(problem: Problem) -> bool:
    """Whether float32 operands are split beforehand."""
    return problem.q.dtype == torch.float32 and not problem.tf32


def table_key(kernel: Kernel, problem: Problem) -> str:
    """Everything that changes the best tile, or the shared memory that it needs."""
    q, intervals, bias = problem.q, problem.intervals, problem.bias
    if intervals.cu_queries is not None:
        shape = "packed"
    elif problem.tiles.by_query is not None or intervals.left is not None:
        shape = "sparse"
    else:
        shape = "dense" if intervals.right is None or q.dtype == torch.float32 else "causal"
    precision = "half" if q.dtype != torch.float32 else "tf32" if problem.tf32 else "float"
    key = f"attention/{kernel}/{precision}/d{_widest(problem)}/{shape}"
    if bias is not None:
        key += f"+bias{8 * bias.element_size()}"
    if problem.relative_bias is not None:
        key += "+relative"
    if problem.dropout.seed is not None:
        key += "+dropout"
    if problem.softcap is not None or problem.slopes is not None:
        key += "+curved"
    short = precision == "half" and shape in ("dense", "causal") and problem.k.shape[2] <= SHORT
    return key + "/short" if short and kernel != "decode" else key


def _widest(problem: Problem) -> int:
    return max(block_dim(max(problem.q.shape[3], problem.v.shape[3])), 64)


def choose_tile(kernel: Kernel, problem: Problem, gpu: Target) -> Tile:
    key, row_bytes = table_key(kernel, problem), _widest(problem) * problem.q.element_size()
    tile = _default(kernel, row_bytes, problem, gpu)
    if problem.relative_bias is not None:  # Its indices would fill the registers, if they were kept between steps.
        tile = tile._replace(hoist=False)
    if problem.block_table is not None and row_bytes > 128:
        # In a paged cache each key has an address of its own, which leaves wide rows no registers for a second loop.
        # If the page size is not a multiple of 16, fewer keys share a lookup in the table, which takes more registers.
        columns = 16 if row_bytes > 256 else min(tile.n, 32) if problem.page_size() % 16 else tile.n
        tile = tile._replace(n=columns, one_loop=True, hoist=False)
    tile = tuned(gpu, key, tile)
    if problem.function.text:
        tile = _with_room_for(problem.function.text, kernel, tile)
    plan, planned = problem.tiles.by_query, max(tile.m, tile.n)
    if plan is not None and plan.shape[2] == 1 and problem.q.shape[2] > PLAN_TILE:
        # Every query sees the same keys. Its loop is then long, and a program may own any number of queries.
        tile = tuned(gpu, key + "/padding", tile)
        planned = max(tile.m, tile.n) if kernel == "dkv" else tile.n
    assert plan is None or planned <= PLAN_TILE, f"{tile} spans tiles of the plan"
    return tile


@functools.cache
def _with_room_for(program: str, kernel: Kernel, tile: Tile) -> Tile:
    """Tiles were measured without a mask function. One that does more than compare indices needs more registers."""
    steps = steps_of(program)
    loads = [step.axes & PAIR for step in steps if step.op == "load"]
    if kernel == "dkv" and PAIR in loads:
        tile = tile._replace(n=min(tile.n, 32))
    if kernel == "dq" and any(loads):  # Descriptors spare the registers that hold the keys' and values' addresses.
        tile = tile._replace(tma=True)
    return tile._replace(registers=0, hoist=False) if len(steps) > 12 or any(loads) else tile


def _default(kernel: Kernel, row_bytes: int, problem: Problem, gpu: Target) -> Tile:
    """One warp for each 16 rows, and columns few enough to leave registers for any mix of features."""
    roomy = gpu.shared_bytes > 160 * 1024
    if problem.q.dtype == torch.float32:
        if row_bytes > (512 if roomy else 256):
            return Tile(16, 16, 4, 1)
        is_tight = row_bytes > 256 or (problem.relative_bias is not None and kernel in ("dq", "dkv"))
        rows, columns = 16 if kernel == "decode" else 64, 16 if is_tight and kernel != "forward" else 32
        return Tile(rows, columns, 4, 1 if kernel == "dbias" else 2, tma=kernel == "dbias", separate=row_bytes > 256)
    if kernel == "decode":
        return Tile(64, 64 if row_bytes <= 256 else 32, 4, 3 if roomy else 2)
    if kernel == "dbias":
        if row_bytes > 256:
            return Tile(64, 32, 4, 1) if roomy else Tile(32, 16, 4, 1)
        return Tile(64, 64 if row_bytes <= 128 else 32, 4, 2 if roomy else 1, tma=True)
    lean = Tile(64, 32, 4, 2, tma=True, one_loop=True)  # descriptors and a single loop need the fewest registers
    if row_bytes > 256:
        if kernel != "forward" and not roomy:
            return Tile(32, 16, 4, 2, separate=True)
        return lean._replace(n=16, stages=3, separate=True) if kernel == "dkv" else lean
    busy = any(x is not None for x in (problem.bias, problem.relative_bias, problem.softcap, problem.slopes))
    if busy and row_bytes > 128:
        return lean._replace(n=16, stages=4) if kernel == "dkv" else lean._replace(stages=3 if roomy else 2)
    if (kernel == "dkv" and (busy or row_bytes > 128)) or (kernel == "dq" and problem.relative_bias is not None):
        return lean._replace(stages=3)
    return Tile(64, 64, 4, 3 if row_bytes <= 128 and not busy else 2, one_loop=True)
