"""Turns a `Problem` into the arguments that every attention kernel takes: `inputs`, `sizes` and `cfg`."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedformer.kernels.arguments import ceil_div, contiguous, pin
from fusedformer.kernels.device import INTERPRETED, kernel_target
from fusedformer.kernels.launch import constants, launch
from fusedformer.kernels.seed import Dropout

from .configs import Tile, block_dim
from .problem import PLAN_TILE, Problem

_L2_SHARE = 24 * 2**20  # bytes of visited tensors that running programs may hold in the cache together
_MAX_ROW_STRIDE = 2**22  # offsets inside one tile are 32-bit
_MAX_FIXED_STRIDES = 6
_fixed_strides: dict[tuple[int, torch.dtype], set[int]] = {}


class View(NamedTuple):
    """A tensor of four axes whose last is contiguous and whose other strides are multiples of 8."""

    data: Tensor
    batch: int
    head: int
    row: int


class Inputs(NamedTuple):
    """None switches a feature off at compile time."""

    owned: tuple[View | None, ...]  # q and d_out, or by key k and v
    visited: tuple[View | None, ...]  # the other two
    bias: View | None
    sinks: Tensor | None
    slopes: Tensor | None
    offsets: Tensor | None
    key_lengths: Tensor | None
    cu_queries: Tensor | None
    cu_keys: Tensor | None
    strips: Tensor | None  # the plan's lists, along the axis that this kernel visits
    hidden_bits: Tensor | None
    dropout: Dropout
    scale: float
    to_log2: float  # takes a difference of scores to base 2
    softcap: float | None


class Sizes(NamedTuple):
    """Pinned ints, so that no length compiles a new variant. Kernels start with `unpin(sizes)`."""

    batch: int
    heads: int
    queries: int
    keys: int
    left: int
    right: int
    offset: int
    documents: int
    slots: int  # programs for each (batch, head)
    cluster: int  # how many (batch, head) pairs run side by side
    slope_stride: int
    plan_batch: int  # the plan's shape, 1 where it broadcasts
    plan_heads: int
    plan_q_tiles: int
    plan_k_tiles: int


class Settings(NamedTuple):
    m: int
    n: int
    stages: int
    by_key: bool  # the program owns keys and visits queries
    one_loop: bool
    hoist: bool
    lag: bool
    dim: int
    dim_block: int
    v_dim: int
    v_block: int
    group: int  # query heads for each KV head
    fold: int  # query heads that share a program's rows
    has_low: bool  # of `ranges.Band`
    has_high: bool
    has_offset: bool
    natural: bool  # scores are scaled before the softmax, not inside its exponent
    split: bool  # the visited tensors come from `presplit`
    precision: str
    bias_by_query: bool
    bias_by_key: bool
    bias_planned: bool  # full tiles have a bias of zero
    turn_bias: bool
    batch_first: bool  # neighbouring programs share a head, and so a bias
    span: int  # visited tiles for each tile of the plan
    first_stride: int  # row strides of the two visited tensors, or 0 to read them at run time
    second_stride: int


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy where its rows cannot be read 16 bytes at a time."""
    batch, head, row, last = x.stride()
    if last == 1 and (batch | head | row) % 8 == 0 and row < _MAX_ROW_STRIDE and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def empty_rows(x: Tensor, dim: int) -> Tensor:
    """[batch, heads, length, dim], stored in `x`'s order so that merging the heads of a projection is free."""
    batch, heads, length, _ = x.shape
    batch_stride, head_stride, row_stride, _ = x.stride()
    if head_stride >= row_stride:
        return x.new_empty((batch, heads, length, dim))
    width = heads * dim
    strides = (width, dim, batch * width, 1) if 0 < batch_stride < row_stride else (length * width, dim, width, 1)
    return x.new_empty_strided((batch, heads, length, dim), strides)


def view(x: Tensor | None) -> View | None:
    return None if x is None else View(x, *x.stride()[:3])


def readable(problem: Problem) -> Problem:
    """Copy whichever inputs the kernels could not read at full width."""
    bias = problem.bias
    if bias is not None and bias.shape[3] > 1:
        bias = aligned(F.pad(bias, (0, padding)) if (padding := -bias.shape[3] % 8) else bias)
    elif bias is not None:
        bias = aligned(bias.expand(-1, -1, -1, 8))[..., :1]
    return Problem(aligned(problem.q), aligned(problem.k), aligned(problem.v), bias, *problem[4:])


def is_natural(problem: Problem) -> bool:
    """Whether the scores need more than a positive scale, or all the accuracy of float32."""
    plain = problem.bias is None and problem.softcap is None and problem.slopes is None and problem.sinks is None
    return not (plain and problem.scale > 1e-9) or problem.q.dtype == torch.float32


def count_slots(problem: Problem, length: int, rows: int) -> int:
    """Tiles of `rows` along an axis: with documents, an upper bound that needs no look at them."""
    cu = problem.intervals.cu_queries
    return ceil_div(length, rows) if cu is None else length // rows + cu.shape[0]


def descriptor(x: Tensor, rows: int, dim: int) -> TensorDescriptor:
    return TensorDescriptor(x, x.shape, x.stride(), [1, 1, rows, block_dim(dim)])


def descriptors(tile: Tile, rows: int, tensors: tuple[Tensor, ...], *dims: int) -> list[Any]:
    """One for each tensor, or None to read it through pointers."""
    if not tile.tma or not kernel_target(tensors[0]).has_tma or any(0 in x.stride() for x in tensors):
        return [None] * len(tensors)
    return [descriptor(x, rows, dim) for x, dim in zip(tensors, dims, strict=True)]


def _fixed_stride(x: Tensor) -> int:
    """A row stride known at compile time saves a pair of registers a load. 0 leaves it to run time.

    A model has few, but in some layouts the stride varies with the input, so only the first few get variants.
    """
    batch, _, row, _ = x.stride()
    if x.shape[2] == 1 or (batch < row and x.shape[0] > 1):
        return 0
    known = _fixed_strides.setdefault((x.shape[3], x.dtype), set())
    if len(known) < _MAX_FIXED_STRIDES:
        known.add(row)
    return row if row in known else 0


def launch_sweep(
    kernel: Any,
    problem: Problem,
    tile: Tile,
    slots: int,
    programs: int,
    owned: tuple[Tensor, ...],
    visited: tuple[Tensor, ...],
    *own: Any,
    by_key: bool = False,
    fold: int = 1,
) -> None:
    """Launch `kernel(inputs, sizes, *own, cfg)`, with a descriptor for each `visited` tensor ahead of `own`."""
    q, _, v, bias, sinks, slopes, intervals, tiles, dropout, scale, softcap, tf32 = problem
    (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    left, right, offset, offsets, key_lengths, cu_queries, cu_keys = intervals
    natural, group = is_natural(problem), heads // kv_heads

    bias_view = None
    if bias is not None:
        bias_view = View(bias, *(bias.stride(axis) if bias.shape[axis] > 1 else 0 for axis in range(3)))
    inputs = Inputs(
        tuple(map(view, owned)),
        tuple(map(view, visited)),
        bias_view,
        contiguous(sinks),
        contiguous(slopes),
        contiguous(offsets),
        contiguous(key_lengths),
        contiguous(cu_queries),
        contiguous(cu_keys),
        tiles.by_key if by_key else tiles.by_query,
        tiles.hidden_bits,
        dropout,
        scale,
        math.log2(math.e) * (1.0 if natural else scale),
        softcap,
    )

    plan_shape, span = (1, 1, 1, 1), 1
    if tiles.by_query is not None and tiles.by_key is not None:
        plan_shape = (*tiles.by_query.shape[:3], tiles.by_key.shape[2])  # type: ignore[assignment]
        # A plan of one tile along the visited axis stands for that whole axis.
        span = PLAN_TILE // tile.n if plan_shape[2 if by_key else 3] > 1 else 2**24
    visited_bytes = (queries * group if by_key else keys // group + 1) * (dim + v_dim) * q.element_size()
    cluster = max(_L2_SHARE // visited_bytes, 1) if cu_queries is None else heads
    slope_stride = heads if slopes is not None and slopes.shape[0] > 1 else 0
    documents = 0 if cu_queries is None else cu_queries.shape[0] - 1
    sizes = (batch, heads, queries, keys, left or 0, right or 0, offset or 0, documents, slots, cluster, slope_stride)

    split = visited[0].dtype != q.dtype
    precision = "ieee" if INTERPRETED or split or q.dtype != torch.float32 else "tf32" if tf32 else "bf16x6"
    settings = Settings(
        tile.m,
        tile.n,
        tile.stages,
        by_key,
        tile.one_loop,
        tile.hoist,
        tile.lag,
        dim,
        block_dim(dim),
        v_dim,
        block_dim(v_dim),
        group,
        fold,
        (right if by_key else left) is not None,
        (left if by_key else right) is not None,
        offset is not None,
        natural,
        split,
        precision,
        bias is not None and bias.shape[2] > 1,
        bias is not None and bias.shape[3] > 1,
        tiles.by_query is not None and tiles.hidden_bits is None,
        tile.turn_bias and by_key,
        bias is not None and bias.shape[0] == 1 and bias.shape[1] > 1,
        span,
        *map(_fixed_stride, visited),
    )
    arguments = (
        inputs,
        Sizes(*map(pin, sizes + plan_shape)),
        *descriptors(tile, tile.n, visited, dim, v_dim),
        *own,
        constants(settings),
    )
    launch(
        kernel, programs, q.device, *arguments, warps=tile.warps, stages=tile.stages, registers=tile.registers or None
    )
