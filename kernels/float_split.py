"""float32 products at float32 accuracy from three float16 ones.

A row is scaled by the power of two that takes its largest value to the top of float16's range. It is then the sum
of a high and a low float16 part, to 22 bits, and a product needs only high x high, high x low and low x high.
"""

import triton
import triton.language as tl


@triton.jit
def row_scale(peak: tl.tensor) -> tuple:
    """For a row whose largest magnitude is `peak`: the scale that its parts carry, and the inverse."""
    # float32's biased exponent, less 14. The floor keeps both results normal numbers.
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_rows(x: tl.tensor) -> tuple:
    """(high, low, scale [rows]) with x = scale * (high + low)."""
    scale, inverse = row_scale(tl.max(tl.abs(x), axis=1))
    x *= inverse[:, None]
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16), scale
