"""The activations and their slopes, on float32 tiles. `DTYPE` is what the result will be rounded to.

Tensor cores wait while an epilogue runs, so each dtype gets the fewest instructions that its rounding hides.
"""

import triton
import triton.language as tl

from fusedformer.kernels.common.exp import LOG2_E
from fusedformer.kernels.common.interpreter import IS_COMPILED

DEAD = tl.constexpr(-1e4)  # here every activation and its slope are exactly 0, and float16 holds it
_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # tanh-GELU is x * sigmoid(linear * x + cubic * x**3)
_TANH_CUBIC = tl.constexpr(0.07135481627260025)


@triton.jit
def _normal_tail(t: tl.tensor, DTYPE: tl.constexpr, log2_gain: tl.tensor = 0.0) -> tl.tensor:
    """P(Z > t) for t >= 0, times a gain, from minimax fits of its logarithm that keep falling as t grows."""
    if tl.bfloat16 == DTYPE:  # GELU to 9e-5
        slope = (-0.027645644 * t - 0.48822162) * t - 1.1409367
    elif tl.float16 == DTYPE:  # to 7e-7
        slope = (((-0.00050288512 * t + 0.0073007541) * t - 0.052388192) * t - 0.4593681) * t - 1.1510702
    else:  # to 2e-8
        slope = ((-2.33494373e-6 * t + 3.37377507e-5) * t - 1.61293513e-4) * t - 1.91704342e-4
        slope = (((slope * t + 0.00712686621) * t - 0.0525336139) * t - 0.459198281) * t - 1.15110604
    return tl.exp2(slope * t + (log2_gain - 1.0))


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """To one unit in the last place, in one instruction. A division takes six."""
    if IS_COMPILED:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = 1.0 / x
    return result


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if NAME == "gelu" and tl.float32 != DTYPE:
        y = tl.maximum(x, 0.0) - tl.abs(x) * _normal_tail(tl.abs(x), DTYPE)
    else:
        y, _ = activate_with_slope(x, NAME, DTYPE)
    return y


@triton.jit
def _gelu_with_slope(x: tl.tensor, gain: tl.tensor, log2_gain: tl.tensor, DTYPE: tl.constexpr) -> tuple:
    """Both times `gain`, which costs nothing inside the two exponentials."""
    density = tl.exp2(x * x * (-0.5 * LOG2_E) + (log2_gain - 1.3257480647361592))
    tail = _normal_tail(tl.abs(x), DTYPE, log2_gain)
    cdf = tl.where(x > 0.0, -tail + gain, tail)
    return x * cdf, cdf + x * density


@triton.jit
def activate_with_slope(x: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> tuple:
    if NAME == "relu":
        y, slope = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL), tl.where(x <= 0.0, 0.0, 1.0)
    elif NAME == "gelu":
        y, slope = _gelu_with_slope(x, 1.0, 0.0, DTYPE)
    elif NAME == "gelu_tanh":
        inner = x * (_TANH_LINEAR + _TANH_CUBIC * (x * x))
        cdf = _sigmoid(inner)
        rest = _sigmoid(-inner) if tl.float32 == DTYPE else 1.0 - cdf  # the difference cancels
        y = x * cdf
        slope = cdf + y * rest * (_TANH_LINEAR + 3 * _TANH_CUBIC * (x * x))
    elif NAME == "relu2":
        positive = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        y, slope = positive * positive, positive + positive
    elif NAME == "quick_gelu":
        cdf = _reciprocal(1.0 + tl.exp2(x * (-1.702 * LOG2_E)))
        y = x * cdf
        slope = cdf + y * (1.0 - cdf) * 1.702
    else:
        tl.static_assert(NAME == "silu")
        cdf = _sigmoid(x)
        y = x * cdf
        slope = cdf + y * (1.0 - cdf)
    return y, slope


@triton.jit
def activate_with_gain(x: tl.tensor, gain: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> tuple:
    """The activation and its slope, times dropout's `gain` unless that is None."""
    if gain is None:
        y, slope = activate_with_slope(x, NAME, DTYPE)
    elif NAME == "gelu" and tl.float32 != DTYPE:
        y, slope = _gelu_with_slope(x, gain, tl.log2(tl.cast(gain, tl.float32)), DTYPE)
    else:
        y, slope = activate_with_slope(x, NAME, DTYPE)
        y, slope = y * gain, slope * gain
    return y, slope


@triton.jit
def silu_with_relative_slope(gate: tl.tensor) -> tuple:
    """SiLU, and its slope divided by it. The gate must be `away_from_zero`."""
    cdf = _sigmoid(gate)
    return gate * cdf, _reciprocal(gate) + (1.0 - cdf)
