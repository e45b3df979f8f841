"""Writes a float32 operand of the GEMM as its high and low float16 parts, which `common/hi_lo.py` explains."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.hi_lo import LOW_WEIGHT, low_part, row_scale
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.runtime.launch import launch

_LEAST = tl.constexpr(2.0**-24)  # float16's smallest number
_HELD_COLUMNS = 16384  # the longest row that one program holds


def split(x: Tensor) -> tuple[Tensor, Tensor]:
    """The parts [2, rows, columns], aligned and in the order that `x` is stored in, and each row's `amax`.

    An `amax` is negated if its row, or one nearby, has a value that underflows in the high part.
    """
    rows, columns = x.shape
    if transposed := x.stride(0) == 1 and x.stride(1) != 1:
        parts = x.new_empty((2, columns, ceil_div(rows, 16) * 16), dtype=torch.float16).mT[:, :rows]
    else:
        parts = x.new_empty((2, rows, ceil_div(columns, 16) * 16), dtype=torch.float16)[..., :columns]
    shared = transposed or columns > _HELD_COLUMNS  # many programs share a row, so its amax is found beforehand
    span = 32 if transposed else 4096 if shared else max(next_power_of_2(columns), 256)
    height, warps = max(4096 // span, 1), 8 if span <= 4096 else 16
    amax = torch.linalg.vector_norm(x, torch.inf, dim=1) if shared else x.new_empty(rows)
    arguments = (x, x.stride(), amax, parts, parts.stride(), rows, columns, height, span, shared)
    launch(split_hi_lo, ceil_div(rows, height) * ceil_div(columns, span), x.device, *arguments, warps=warps)
    return parts, amax


@triton.jit
def split_hi_lo(
    x: tl.tensor,
    x_strides: tl.tuple,
    amax: tl.tensor,
    parts: tl.tensor,
    part_strides: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    """The hi/lo split of an [R, C] tile: `x` [height, width] -> `parts` [2, height, width] and `amax` [height]."""
    blocks = tl.cdiv(height, R)
    rows = (tl.program_id(0) % blocks * R + tl.arange(0, R)[:, None]).to(tl.int64)
    columns = (tl.program_id(0) // blocks * C + tl.arange(0, C)[None, :]).to(tl.int64)
    inside = (rows < height) & (columns < width)
    values = tl.load(x + rows * x_strides[0] + columns * x_strides[1], inside, 0.0)
    if SHARED:  # Another program may be negating it at this moment, so the sign is ignored.
        row_amax = tl.abs(tl.load(amax + rows, rows < height, 0.0))
    else:
        row_amax = tl.max(tl.abs(values), 1, keep_dims=True)
    scaled = values * row_scale(row_amax)[1]
    sizes = tl.where(values == 0.0, 1.0, tl.abs(scaled))
    underflows = tl.min(sizes) < _LEAST
    if underflows:  # No value may vanish. One that would is raised to the least that the low part holds.
        scaled = tl.where(sizes < _LEAST * LOW_WEIGHT, tl.where(values < 0.0, -_LEAST, _LEAST) * LOW_WEIGHT, scaled)
    high = scaled.to(tl.float16)
    target = parts + rows * part_strides[1] + columns * part_strides[2]
    tl.store(target, high, inside)
    tl.store(target + part_strides[0], low_part(scaled, high, LOW_WEIGHT), inside)
    if underflows or not SHARED:
        tl.store(amax + rows, tl.where(underflows, -row_amax, row_amax), rows < height)
