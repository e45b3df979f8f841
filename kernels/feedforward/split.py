"""Splits a float32 matrix into two float16 planes, so that three half-precision products give a float32 one.

Each row is first scaled by a power of two that puts its largest value at the top of float16's range:
`x = scale * (high + LOW_WEIGHT * low)`, to 22 bits for every value within 2**28 of that largest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.float_split import row_scale
from fusedformer.kernels.launch import launch

LOW_WEIGHT = tl.constexpr(2.0**-11)


def split(x: Tensor) -> tuple[Tensor, Tensor]:
    """The planes [2, rows, columns], aligned and in the order that `x` is stored in, and the scales [rows]."""
    rows, columns = x.shape
    scales = x.new_empty(rows)
    if x.stride(0) == 1 and x.stride(1) != 1:
        # A row is spread over all of memory, so many programs share it and its largest value is found beforehand.
        planes = x.new_empty((2, columns, ceil_div(rows, 16) * 16), dtype=torch.float16).mT[:, :rows]
        peaks = torch.linalg.vector_norm(x, torch.inf, dim=1)
        programs, block = ceil_div(rows, 128) * ceil_div(columns, 32), (128, 32)
    else:
        planes = x.new_empty((2, rows, ceil_div(columns, 16) * 16), dtype=torch.float16)[..., :columns]
        span = min(max(next_power_of_2(columns), 256), 4096)
        peaks, programs, block = None, ceil_div(rows, 8192 // span), (8192 // span, span)
    arguments = (x, x.stride(), peaks, planes, planes.stride(), scales, rows, columns, *block)
    launch(split_planes, programs, x.device, *arguments, warps=8)
    return planes, scales


@triton.jit
def split_planes(
    x: tl.tensor,
    x_strides: tl.tuple,
    peaks: tl.tensor,
    planes: tl.tensor,
    plane_strides: tl.tuple,
    scales: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    blocks = tl.cdiv(height, R)
    rows = (tl.program_id(0) % blocks * R + tl.arange(0, R)[:, None]).to(tl.int64)
    first = tl.program_id(0) // blocks * C
    if peaks is None:
        largest = tl.zeros((R, C), tl.float32)
        for start in range(0, width, C):
            columns = (start + tl.arange(0, C)[None, :]).to(tl.int64)
            values = tl.load(x + rows * x_strides[0] + columns * x_strides[1], (rows < height) & (columns < width), 0.0)
            largest = tl.maximum(largest, tl.abs(values))
        peak, end = tl.max(largest, 1, keep_dims=True), width
    else:
        peak, end = tl.load(peaks + rows, rows < height, 0.0), first + C
    scale, inverse = row_scale(peak)
    if first == 0:
        tl.store(scales + rows, scale, rows < height)
    for start in range(first, end, C):
        columns = (start + tl.arange(0, C)[None, :]).to(tl.int64)
        inside = (rows < height) & (columns < width)
        scaled = tl.load(x + rows * x_strides[0] + columns * x_strides[1], inside, 0.0) * inverse
        high = scaled.to(tl.float16)
        target = planes + rows * plane_strides[1] + columns * plane_strides[2]
        tl.store(target, high, inside)
        tl.store(target + plane_strides[0], ((scaled - high.to(tl.float32)) * (1 / LOW_WEIGHT)).to(tl.float16), inside)
