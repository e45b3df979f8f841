"""Rounds a tile's rows to FP8 in a kernel. `quantized.py` does the same on PyTorch's operators, to the bit."""

import torch
import triton
import triton.language as tl

from .quantized import FP8, FP8_MAX, LEAST_AMAX

# The precision that a result of each dtype is computed to. One in FP8 needs no more than bfloat16's.
TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, FP8: tl.bfloat16}
_STEP, _LEAST_AMAX = tl.constexpr(1 / FP8_MAX), tl.constexpr(LEAST_AMAX)


@triton.jit
def scale_for(amax: tl.tensor) -> tl.tensor:
    """The scale that puts `amax` at the top of the range, so nothing saturates. An infinity turns its row into NaN."""
    return tl.maximum(amax, _LEAST_AMAX) * _STEP


@triton.jit
def to_fp8(rows: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Divide the float32 `rows` [R, C] by `scale` [R], and round them to FP8."""
    return (rows * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)[:, None]).to(tl.float8e4nv)


@triton.jit
def quantize(rows: tl.tensor) -> tuple:
    """Float32 [R, C] as FP8, and each row's scale."""
    scale = scale_for(tl.max(tl.abs(rows), 1))
    return to_fp8(rows, scale), scale
