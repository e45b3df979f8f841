"""The activations and their slopes, on float32 tiles. `DTYPE` is what the result will be rounded to.

Tensor cores wait while an epilogue runs, so half precision uses the fewest instructions that its rounding hides.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # tanh-GELU is x * sigmoid(linear * x + cubic * x**3)
_TANH_CUBIC = tl.constexpr(0.07135481627260025)


@triton.jit
def _normal_tail(t: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """P(Z > t) for t >= 0, from minimax fits of its logarithm that keep falling as t grows."""
    if COARSE:  # GELU to 9e-5
        slope = (-0.027645644 * t - 0.48822162) * t - 1.1409367
    else:  # GELU to 7e-7
        slope = (((-0.00050288512 * t + 0.0073007541) * t - 0.052388192) * t - 0.4593681) * t - 1.1510702
    return tl.exp2(slope * t - 1.0)


@triton.jit
def _sigmoid(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    odds = tl.exp2(x * -_LOG2_E)
    if tl.float32 == DTYPE:
        result = 1.0 / (1.0 + odds)
    else:
        root = tl.rsqrt(1.0 + odds)  # two instructions; a division takes six
        result = root * root
    return result


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if NAME == "gelu" and tl.float32 != DTYPE:
        y = tl.maximum(x, 0.0) - tl.abs(x) * _normal_tail(tl.abs(x), tl.bfloat16 == DTYPE)
    else:
        y, _ = activate_with_slope(x, NAME, DTYPE)
    return y


@triton.jit
def activate_with_slope(x: tl.tensor, NAME: tl.constexpr, DTYPE: tl.constexpr) -> tuple:
    if NAME == "relu":
        y, slope = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL), tl.where(x <= 0.0, 0.0, 1.0)
    elif NAME == "gelu":
        if tl.float32 == DTYPE:
            share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        else:
            tail = _normal_tail(tl.abs(x), False)
            share = tl.where(x > 0.0, 1.0 - tail, tail)
        density = tl.exp2(x * x * (-0.5 * _LOG2_E) - 1.3257480647361592)
        y, slope = x * share, share + x * density
    elif NAME == "gelu_tanh":
        inner = x * (_TANH_LINEAR + _TANH_CUBIC * (x * x))
        share = _sigmoid(inner, DTYPE)
        rest = _sigmoid(-inner, DTYPE) if tl.float32 == DTYPE else 1.0 - share  # the difference cancels
        y = x * share
        slope = share + y * rest * (_TANH_LINEAR + 3 * _TANH_CUBIC * (x * x))
    else:
        tl.static_assert(NAME == "silu")
        share = _sigmoid(x, DTYPE)
        y = x * share
        slope = share + y * (1.0 - share)
    return y, slope
