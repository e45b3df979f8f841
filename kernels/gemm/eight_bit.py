"""Launchers for products with eight-bit weights, and the kernels that convert their operands. Inference only."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.fp8 import scale_for, to_fp8
from fusedformer.kernels.common.quantized import FP8, Quantized, format_of, is_fp8
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target
from fusedformer.kernels.runtime.launch import launch
from fusedformer.kernels.runtime.tracing import surely

from .grouped import UNGROUPED, Groups
from .launcher import classify, launch_gemm
from .operands import Adapted, unadapted
from .product import product
from .tiles import choose, narrowed

# Widening a weight moves 3 bytes for each element, while its product takes 2 operations for each element and row.
# From this many rows on, that is under a tenth of the product at an H100's rates.
WIDEN_FROM = 4096


def as_input(x: Tensor | Quantized, weight: Any, groups: Groups = UNGROUPED) -> tuple[Tensor, Tensor | None]:
    """`x` [tokens, width] as this weight's product takes it, and its scales. In FP8, its rows are sorted by group."""
    if isinstance(x, Quantized):
        return x.data, x.scale
    if not is_fp8(unadapted(weight)):
        return x, None
    rows = (x if groups.tokens is None else groups.tokens).shape[0]
    data, scale = x.new_empty((rows, x.shape[1]), dtype=FP8), x.new_empty((rows, 1), dtype=torch.float32)
    fp8_quantize(x, groups, data, scale)
    return data, scale


@custom_op("data", "scale")
def fp8_quantize(x: Tensor, groups: Groups, data: Tensor, scale: Tensor) -> None:
    count, width = data.shape
    columns = min(max(next_power_of_2(width), 16), 4096)
    rows, in_use = max(2048 // columns, 1), None if groups.starts is None else groups.starts[-1:]
    arguments = (x, x.stride(), groups.tokens, in_use, data, scale, count, width, rows, columns)
    launch(quantize_rows, ceil_div(count, rows), x.device, *arguments)


@triton.jit(do_not_specialize=["count"])
def quantize_rows(
    x: tl.tensor,
    strides: tl.tuple,
    tokens: tl.tensor,
    rows_in_use: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`x` [count, WIDTH], or its rows `tokens` [count] -> FP8 `data` [count, WIDTH] and `scales` [count]."""
    rows = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)
    written = rows < (count if tokens is None else tl.load(rows_in_use))
    sources = tl.where(written, rows, -1) if tokens is None else tl.load(tokens + rows, written, -1).to(tl.int64)
    blocks: tl.tuple = ()
    amax = tl.zeros((R,), tl.float32)
    for start in tl.static_range(0, WIDTH, C):
        columns = start + tl.arange(0, C)[None, :]
        offsets = sources[:, None] * strides[0] + columns.to(tl.int64) * strides[1]
        block = tl.load(x + offsets, (sources >= 0)[:, None] & (columns < WIDTH), 0.0)
        blocks, amax = blocks + (block,), tl.maximum(amax, tl.max(tl.abs(block.to(tl.float32)), 1))
    scale = scale_for(amax)
    for start in tl.static_range(0, WIDTH, C):
        columns = start + tl.arange(0, C)[None, :]
        values = to_fp8(blocks[start // C].to(tl.float32), scale)
        tl.store(data + rows[:, None] * WIDTH + columns, values, written[:, None] & (columns < WIDTH))
    tl.store(scales + rows, scale, written)


def is_widened(weight: Any, x: Any) -> bool:
    """Whether a product this large takes a temporary copy of its int8 weight, and then runs as if unquantised."""
    return format_of(unadapted(weight)) == torch.int8 and surely(x.shape[0] >= WIDEN_FROM)


def widened(weight: Any, dtype: torch.dtype) -> Any:
    if type(weight) is Adapted:
        return Adapted(widened(weight.base, dtype), weight.adapter)
    out = weight.data.new_empty(weight.shape, dtype=dtype)
    int8_widen(weight.data, weight.scale, out)
    return out


@custom_op("out")
def int8_widen(data: Tensor, scale: Tensor, out: Tensor) -> None:
    rows, width = data.shape
    arguments = (data, data.stride(), scale, scale.stride(0), out, rows, width, 16, 256)
    launch(widen_rows, ceil_div(rows, 16) * ceil_div(width, 256), data.device, *arguments)


@triton.jit
def widen_rows(
    data: tl.tensor,
    strides: tl.tuple,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`data` [count, width] times `scales` [count] -> `out` [count, width]. A program takes an [R, C] tile."""
    blocks = tl.cdiv(width, C)
    rows = (tl.program_id(0) // blocks * R + tl.arange(0, R)[:, None]).to(tl.int64)
    columns = (tl.program_id(0) % blocks * C + tl.arange(0, C)[None, :]).to(tl.int64)
    inside = (rows < count) & (columns < width)
    values = tl.load(data + rows * strides[0] + columns * strides[1], inside, 0).to(tl.float32)
    values *= tl.load(scales + rows * scale_stride, rows < count, 0.0)
    tl.store(out + rows * width + columns, values.to(out.dtype.element_ty), inside)


def scaled_matmul(
    hidden: tuple[Tensor, Any], weight: Quantized, bias: Tensor | None, dtype: torch.dtype, groups: Groups = UNGROUPED
) -> Tensor:
    """The product after a hidden layer, which in FP8 comes with scales [blocks, rows]."""
    out = hidden[0].new_empty((hidden[0].shape[0], weight.shape[-2]), dtype=dtype)
    gemm_scaled(*hidden, weight.data, weight.scale, bias, groups, out)
    return out


@custom_op("out")
def gemm_scaled(
    a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor, bias: Tensor | None, groups: Groups, out: Tensor
) -> None:
    gpu, work = kernel_target(a), classify("product", len(a), (a, b), groups)
    work = work if a_scale is None else work._replace(operands="fp8-blocks")
    tile, scales = narrowed(choose(gpu, work), gpu, work, b.shape[-2]), (a_scale, b_scale, None)
    launch_gemm(product, work, tile, (a, b, None), (out,), (bias, None), groups=groups, scales=scales)
