"""The hi/lo split: a product of float32 accuracy from three float16 ones, hi x hi + hi x lo + lo x hi.

Each row is scaled by the power of two that puts its largest magnitude, `amax`, at the top of float16's range. It is
then the sum of a high and a low float16 part, to 22 bits. Attention splits so. The GEMM also scales the low part up by
2**11, which gives 22 bits to every value within 2**28 of `amax`, and takes a second accumulator. What smaller values
lose matters only to a sum in which the large ones meet zeros or tiny factors, and `needs_recompute` finds those.
"""

import triton
import triton.language as tl

LOW_WEIGHT = tl.constexpr(2.0**-11)  # In the GEMM, x = scale * (high + LOW_WEIGHT * low).


@triton.jit
def row_scale(amax: tl.tensor) -> tuple:
    """The scale that a row's parts carry, and its inverse."""
    # This is float32's biased exponent, less 14. The floor keeps both results normal numbers.
    exponent = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def low_part(scaled: tl.tensor, high: tl.tensor, WEIGHT: tl.constexpr) -> tl.tensor:
    rest = scaled - high.to(tl.float32)
    return (rest if WEIGHT == 1 else rest * (1 / WEIGHT)).to(tl.float16)


@triton.jit
def split_rows(x: tl.tensor) -> tuple:
    """(high, low, scale [rows]) with x = scale * (high + low)."""
    scale, inverse = row_scale(tl.max(tl.abs(x), axis=1))
    x *= inverse[:, None]
    high = x.to(tl.float16)
    return high, low_part(x, high, 1), scale


@triton.jit
def join(high: tl.tensor, low: tl.tensor, a_amax: tl.tensor, b_amax: tl.tensor) -> tl.tensor:
    """A product [m, n], from its sums of high x high and of high x low, and its operands' amax [m] and [n]."""
    total = tl.where(tl.abs(high) < float("inf"), high + low * LOW_WEIGHT, high)  # infinities leave NaN in `low`
    return total * (row_scale(a_amax)[0][:, None] * row_scale(b_amax)[0][None, :])


@triton.jit
def needs_recompute(high: tl.tensor, low: tl.tensor, a_amax: tl.tensor, b_amax: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Whether what the split lost could show: in any one sum if values underflowed, or else beside the largest."""
    # Each of the k terms is off by at most 2**-35 * 2**15, with a random sign. In all, that is 2**-23 of this bound.
    bound = 8.0 * tl.sqrt(tl.cast(k, tl.float32))
    sizes = tl.abs(high) + tl.abs(low)  # One of the two sums may cancel by chance, but hardly both.
    inexact = tl.min(tl.min(_bits(sizes), 1)) < _bits(bound)
    if inexact:
        # A sum of 0 had no terms, unless both operands underflowed. Subtracting 1 from its bits makes it the largest.
        a_least, b_least = tl.min(a_amax), tl.min(b_amax)
        exempt = tl.maximum(a_least, b_least) >= 0.0
        inexact = tl.min(tl.min(_bits(sizes) - exempt.to(tl.uint32), 1)) < _bits(bound)
        # Small sums without underflow are common, as for a unit that few tokens excite. They matter if all are small.
        if inexact & (tl.minimum(a_least, b_least) >= 0.0):
            largest = tl.max(sizes * _relative_scales(b_amax)[None, :], 1) * _relative_scales(a_amax)
            inexact = tl.max(largest) < bound
    return inexact


@triton.jit
def _relative_scales(amax: tl.tensor) -> tl.tensor:
    return row_scale(amax)[0] * row_scale(tl.max(amax))[1]


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)
