"""Functions on `exp2`, the exponential that a GPU has."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where the series is exact to float32.
    x2 = x * x
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835))))
    return tl.where(x2 < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
