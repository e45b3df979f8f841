"""Turns a `Problem` into the arguments that every attention kernel takes: `inputs`, `sizes` and `cfg`."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedformer.kernels.common.no_specialize import no_specialize
from fusedformer.kernels.common.philox import DropoutParams, dropout_params
from fusedformer.kernels.runtime.arguments import ceil_div, contiguous
from fusedformer.kernels.runtime.device import INTERPRETED, kernel_target
from fusedformer.kernels.runtime.launch import constants, launch

from .configs import Tile, block_dim
from .mask_kernels import operands_of, program_config
from .paged_cache import with_listed_pages
from .problem import PLAN_TILE, Problem

_L2_SHARE = 24 * 2**20  # bytes of streamed tensors that running programs may hold in the cache together
_MAX_ROW_STRIDE = 2**22  # offsets inside one tile are 32-bit
_MAX_FIXED_STRIDE = 2**15  # The fused projection of the widest models stays below this.


class View(NamedTuple):
    """A tensor of four axes whose last is contiguous and whose other strides are multiples of 8."""

    data: Tensor
    batch: int
    head: int
    row: int


class Pages(NamedTuple):
    """A paged cache. The two numbers are `no_specialize`d."""

    table: Tensor
    stride: int  # between the table's rows
    total: int  # pages in k and v


class Inputs(NamedTuple):
    """None switches a feature off at compile time."""

    resident: tuple[View | None, ...]  # q and d_out, or by key k and v
    streamed: tuple[View | None, ...]  # the other two
    bias: View | None
    sinks: Tensor | None
    slopes: Tensor | None
    offsets: Tensor | None
    key_lengths: Tensor | None
    cu_queries: Tensor | None
    cu_keys: Tensor | None
    block_indices: Tensor | None  # the plan's lists, along the axis that this kernel streams
    hidden_bits: Tensor | None
    dropout: DropoutParams
    scale: float
    to_log2: float  # takes a difference of scores to base 2
    softcap: float | None
    relative_bias: Tensor | None
    reach: int | None  # its R, `no_specialize`d
    pages: Pages | None
    first_slots: Tensor | None
    function: tuple[Any, ...] | None  # the operands of the mask function


class Sizes(NamedTuple):
    """Each is `no_specialize`d, so that no length compiles a new variant. Kernels start with `decode_sizes(sizes)`."""

    batch: int
    heads: int
    queries: int
    keys: int
    left: int
    right: int
    offset: int
    documents: int
    slots: int  # programs for each (batch, head)
    head_group: int  # how many (batch, head) pairs run side by side
    slope_stride: int
    plan_batch: int  # the plan's shape, 1 where it broadcasts
    plan_heads: int
    plan_q_tiles: int
    plan_k_tiles: int


class AttentionConfig(NamedTuple):
    """The compile-time constants that a kernel reads, besides the fields of its `Tile`."""

    by_key: bool  # keys are resident, and queries are streamed
    dim: int
    dim_block: int
    v_dim: int
    v_block: int
    group: int  # query heads for each KV head
    fold: int  # query heads that share a program's rows
    has_low: bool  # of `tile_ranges.Band`
    has_high: bool
    has_offset: bool
    scale_first: bool  # scores are scaled before the softmax, not inside its exponent
    split: bool  # the streamed tensors come from `mma.for_streaming`
    precision: str
    bias_by_query: bool
    bias_by_key: bool
    bias_planned: bool  # full tiles have a bias of zero
    batch_first: bool  # neighbouring programs share a head, and so a bias
    span: int  # streamed tiles for each tile of the plan
    first_stride: int  # row strides of the two streamed tensors, or 0 to read them at run time
    second_stride: int
    page_size: int  # 0 where a sequence has only one page, or the cache none, so that the size decides no variant
    page_run: int  # Runs of this many keys of a tile share a page.


def _is_aligned(x: Tensor) -> bool:
    batch, head, row, last = x.stride()
    return last == 1 and (batch | head | row) % 8 == 0 and row < _MAX_ROW_STRIDE and x.data_ptr() % 16 == 0


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy where its rows cannot be read 16 bytes at a time."""
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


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
    if problem.block_table is not None and not (_is_aligned(problem.k) and _is_aligned(problem.v)):
        problem = with_listed_pages(problem)
    bias = problem.bias
    if bias is not None and bias.shape[3] > 1:
        bias = aligned(F.pad(bias, (0, padding)) if (padding := -bias.shape[3] % 8) else bias)
    elif bias is not None:
        bias = aligned(bias.expand(-1, -1, -1, 8))[..., :1]
    return problem._replace(q=aligned(problem.q), k=aligned(problem.k), v=aligned(problem.v), bias=bias)


def scales_first(problem: Problem) -> bool:
    """Whether the scores need more than a positive scale, or all the accuracy of float32."""
    plain = all(
        x is None for x in (problem.bias, problem.relative_bias, problem.softcap, problem.slopes, problem.sinks)
    )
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


def _fixed_stride(x: Tensor, heads: int) -> int:
    """A row stride known at compile time saves a pair of registers a load. 0 leaves it to run time.

    Each value compiles a variant, so it is fixed only for layouts in which the model decides it and not the input:
    rows of whole heads, no wider than a fused projection, that do not span the batch.
    """
    (batch_stride, _, row, _), (_, _, length, dim) = x.stride(), x.shape
    if length == 1 or batch_stride <= row:
        return 0
    return row if row % dim == 0 and row <= min(3 * heads * dim, _MAX_FIXED_STRIDE) else 0


def _pages(problem: Problem) -> Pages | None:
    if (table := problem.block_table) is None:
        return None
    table = table if table.stride(1) == 1 else table.contiguous()
    return Pages(table, no_specialize(table.stride(0)), no_specialize(problem.k.shape[0]))


class Sweep(NamedTuple):
    """One pass of a kernel over the scores. Each program holds a tile of rows, and streams the columns past it."""

    problem: Problem
    tile: Tile
    slots: int  # programs for each (batch, head)
    resident: tuple[Tensor, ...]
    streamed: tuple[Tensor, ...]
    by_key: bool = False
    fold: int = 1

    def launch(self, kernel: Any, matrices: int, *own: Any) -> None:
        """Run `kernel(inputs, sizes, *the streamed tensors' descriptors, *own, cfg)` on `matrices` times the slots."""
        problem, tile = self.problem, self.tile
        streams = descriptors(tile, tile.n, self.streamed, problem.q.shape[3], problem.v.shape[3])
        sizes, config = self._sizes(), self._config()
        tile = tile if self.by_key or not tile.turn_bias else tile._replace(turn_bias=False)
        arguments = (
            self._inputs(config),
            sizes,
            *streams,
            *own,
            constants(tile, config, program_config(problem.function.text)),
        )
        options = {"warps": tile.warps, "stages": tile.stages, "registers": tile.registers}
        launch(kernel, matrices * self.slots, problem.q.device, *arguments, **options)

    def _inputs(self, config: AttentionConfig) -> Inputs:
        problem, bias, intervals = self.problem, self.problem.bias, self.problem.intervals
        return Inputs(
            resident=tuple(map(view, self.resident)),
            streamed=tuple(map(view, self.streamed)),
            bias=None if bias is None else View(bias, *(bias.stride(i) if bias.shape[i] > 1 else 0 for i in range(3))),
            sinks=contiguous(problem.sinks),
            slopes=contiguous(problem.slopes),
            offsets=contiguous(intervals.offsets),
            key_lengths=contiguous(intervals.key_lengths),
            cu_queries=contiguous(intervals.cu_queries),
            cu_keys=contiguous(intervals.cu_keys),
            block_indices=problem.tiles.by_key if self.by_key else problem.tiles.by_query,
            hidden_bits=problem.tiles.hidden_bits,
            dropout=dropout_params(problem.dropout),
            scale=problem.scale,
            to_log2=math.log2(math.e) * (1.0 if config.scale_first else problem.scale),
            softcap=problem.softcap,
            relative_bias=contiguous(problem.relative_bias),
            reach=None if problem.relative_bias is None else no_specialize(problem.relative_bias.shape[1] // 2),
            pages=_pages(problem),
            first_slots=contiguous(problem.first_slots),
            function=operands_of(problem.function),
        )

    def _sizes(self) -> Sizes:
        problem, intervals, (by_query, by_key, _) = self.problem, self.problem.intervals, self.problem.tiles
        (batch, heads, queries, dim), (_, kv_heads, _, v_dim) = problem.q.shape, problem.v.shape
        keys = problem.key_count()
        streamed_rows = queries * (heads // kv_heads) if self.by_key else keys // (heads // kv_heads) + 1
        streamed_bytes = streamed_rows * (dim + v_dim) * problem.q.element_size()
        plan_batch, plan_heads, plan_q_tiles, _ = (1, 1, 1, 1) if by_query is None else by_query.shape
        sizes = Sizes(
            batch=batch,
            heads=heads,
            queries=queries,
            keys=keys,
            left=intervals.left or 0,
            right=intervals.right or 0,
            offset=intervals.offset or 0,
            documents=0 if intervals.cu_queries is None else intervals.cu_queries.shape[0] - 1,
            slots=self.slots,
            head_group=max(_L2_SHARE // streamed_bytes, 1) if intervals.cu_queries is None else heads,
            slope_stride=heads if problem.slopes is not None and problem.slopes.shape[0] > 1 else 0,
            plan_batch=plan_batch,
            plan_heads=plan_heads,
            plan_q_tiles=plan_q_tiles,
            plan_k_tiles=1 if by_key is None else by_key.shape[2],
        )
        return Sizes._make(map(no_specialize, sizes))

    def _config(self) -> AttentionConfig:
        problem, by_key, intervals, tiles = self.problem, self.by_key, self.problem.intervals, self.problem.tiles
        (_, heads, _, dim), (_, kv_heads, _, v_dim), (first, second) = problem.q.shape, problem.v.shape, self.streamed
        bias_batch, bias_heads, bias_queries, bias_keys = (1, 1, 1, 1) if problem.bias is None else problem.bias.shape
        split, lists = first.dtype != problem.q.dtype, tiles.by_query if by_key else tiles.by_key
        is_exact = INTERPRETED or split or problem.q.dtype != torch.float32
        page_size = problem.page_size()
        return AttentionConfig(
            by_key=by_key,
            dim=dim,
            dim_block=block_dim(dim),
            v_dim=v_dim,
            v_block=block_dim(v_dim),
            group=heads // kv_heads,
            fold=self.fold,
            has_low=(intervals.right if by_key else intervals.left) is not None,
            has_high=(intervals.left if by_key else intervals.right) is not None,
            has_offset=intervals.offset is not None,
            scale_first=scales_first(problem),
            split=split,
            precision="ieee" if is_exact else "tf32" if problem.tf32 else "bf16x6",
            bias_by_query=bias_queries > 1,
            bias_by_key=bias_keys > 1,
            bias_planned=tiles.by_query is not None and tiles.hidden_bits is None and not problem.function.text,
            batch_first=bias_batch == 1 and bias_heads > 1,
            # A plan of one tile along the streamed axis stands for that whole axis.
            span=1 if lists is None else PLAN_TILE // self.tile.n if lists.shape[2] > 1 else 2**24,
            first_stride=_fixed_stride(first, heads),
            second_stride=_fixed_stride(second, heads),
            page_size=page_size,
            page_run=math.gcd(page_size, self.tile.n),
        )
