"""Splits a float32 matrix into two float16 planes, so that three half-precision products give a float32 one.

Each row is first scaled by a power of two that puts its largest value, its peak, at the top of float16's range:
`x = scale * (high + LOW_WEIGHT * low)`, to 22 bits for every value within 2**28 of the peak. What smaller values lose
matters only to a sum in which the large ones meet zeros or tiny factors, and `is_spoilt` finds those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.float_split import row_scale
from fusedformer.kernels.launch import launch

LOW_WEIGHT = tl.constexpr(2.0**-11)
_LEAST = tl.constexpr(2.0**-24)  # float16's smallest number
_HELD_COLUMNS = 16384  # the longest row that one program holds


def split(x: Tensor) -> tuple[Tensor, Tensor]:
    """The planes [2, rows, columns], aligned and in the order that `x` is stored in, and the peaks [rows].

    A peak is negated if its row, or one nearby, has a value too small for the high plane.
    """
    rows, columns = x.shape
    if flipped := x.stride(0) == 1 and x.stride(1) != 1:
        planes = x.new_empty((2, columns, ceil_div(rows, 16) * 16), dtype=torch.float16).mT[:, :rows]
    else:
        planes = x.new_empty((2, rows, ceil_div(columns, 16) * 16), dtype=torch.float16)[..., :columns]
    shared = flipped or columns > _HELD_COLUMNS  # many programs share a row, so its peak is found beforehand
    span = 32 if flipped else 4096 if shared else max(next_power_of_2(columns), 256)
    height, warps = max(4096 // span, 1), 8 if span <= 4096 else 16
    peaks = torch.linalg.vector_norm(x, torch.inf, dim=1) if shared else x.new_empty(rows)
    arguments = (x, x.stride(), peaks, planes, planes.stride(), rows, columns, height, span, shared)
    launch(split_planes, ceil_div(rows, height) * ceil_div(columns, span), x.device, *arguments, warps=warps)
    return planes, peaks


@triton.jit
def split_planes(
    x: tl.tensor,
    x_strides: tl.tuple,
    peaks: tl.tensor,
    planes: tl.tensor,
    plane_strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    blocks = tl.cdiv(height, R)
    rows = (tl.program_id(0) % blocks * R + tl.arange(0, R)[:, None]).to(tl.int64)
    columns = (tl.program_id(0) // blocks * C + tl.arange(0, C)[None, :]).to(tl.int64)
    inside = (rows < height) & (columns < width)
    values = tl.load(x + rows * x_strides[0] + columns * x_strides[1], inside, 0.0)
    if SHARED:  # another program may be negating the peak: either sign will do
        peak = tl.abs(tl.load(peaks + rows, rows < height, 0.0))
    else:
        peak = tl.max(tl.abs(values), 1, keep_dims=True)
    scaled = values * row_scale(peak)[1]
    sizes = tl.where(values == 0.0, 1.0, tl.abs(scaled))
    faint = tl.min(sizes) < _LEAST
    if faint:  # no value may vanish: those that would become the least that the low plane holds
        scaled = tl.where(sizes < _LEAST * LOW_WEIGHT, tl.where(values < 0.0, -_LEAST, _LEAST) * LOW_WEIGHT, scaled)
    high = scaled.to(tl.float16)
    target = planes + rows * plane_strides[1] + columns * plane_strides[2]
    tl.store(target, high, inside)
    tl.store(target + plane_strides[0], ((scaled - high.to(tl.float32)) * (1 / LOW_WEIGHT)).to(tl.float16), inside)
    if faint or not SHARED:
        tl.store(peaks + rows, tl.where(faint, -peak, peak), rows < height)


@triton.jit
def join(high: tl.tensor, low: tl.tensor, a_peaks: tl.tensor, b_peaks: tl.tensor) -> tl.tensor:
    """A product [m, n], from its sums of high x high and of high x low, and its operands' peaks [m] and [n]."""
    total = tl.where(tl.abs(high) < float("inf"), high + low * LOW_WEIGHT, high)  # infinities leave NaN in `low`
    return total * (row_scale(a_peaks)[0][:, None] * row_scale(b_peaks)[0][None, :])


@triton.jit
def is_spoilt(high: tl.tensor, low: tl.tensor, a_peaks: tl.tensor, b_peaks: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether what the planes lost could show: in any one sum if values were faint, or else beside the largest."""
    # Each of k terms is off by at most 2**-35 * 2**15, either way: in all, 2**-23 of this bound.
    bound = 8.0 * tl.sqrt(tl.cast(k, tl.float32))
    sizes = tl.abs(high) + tl.abs(low)  # one sum may cancel by chance, but hardly both
    spoilt = tl.min(tl.min(_bits(sizes), 1)) < _bits(bound)
    if spoilt:
        # Zero means that there are no terms, unless both factors of each were faint. Less one, it wraps around.
        a_least, b_least = tl.min(a_peaks), tl.min(b_peaks)
        exempt = tl.maximum(a_least, b_least) >= 0.0
        spoilt = tl.min(tl.min(_bits(sizes) - exempt.to(tl.uint32), 1)) < _bits(bound)
        if spoilt & (tl.minimum(a_least, b_least) >= 0.0):  # common: a unit that few tokens excite has small sums
            largest = tl.max(sizes * _relative_scales(b_peaks)[None, :], 1) * _relative_scales(a_peaks)
            spoilt = tl.max(largest) < bound
    return spoilt


@triton.jit
def _relative_scales(peaks: tl.tensor) -> tl.tensor:
    return row_scale(peaks)[0] * row_scale(tl.max(peaks))[1]


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)
