"""One step of the online softmax, and the softmax and its gradient from a row's saved statistics."""

import triton
import triton.language as tl

from .memory import load_rows, store_rows


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen nothing yet is shifted by 0, since -inf - -inf is NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def online_softmax_step(scores: tl.tensor, row_max: tl.tensor, to_log2: tl.tensor) -> tuple:
    """Unnormalised p, the rows' new row_max, and the factor that brings earlier sums in line with it."""
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    shift = finite(new_max)
    # Subtracting first is exact for huge scores, and measures no slower than one multiply-add.
    return tl.exp2((scores - shift[:, None]) * to_log2), new_max, tl.exp2((row_max - shift) * to_log2)


@triton.jit
def probabilities(
    scores: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor, inputs: tl.tuple, cfg: tl.constexpr
) -> tl.tensor:
    exponent = (scores - row_max) * inputs.to_log2  # subtracting first is exact for huge scores and for finfo.min
    if cfg.scale_first:
        exponent -= log_sum
    # A huge score may round far above the forward's row_max.
    return tl.exp2(tl.minimum(exponent, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def score_gradient(p: tl.tensor, dp_dropped: tl.tensor, delta: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    """The gradient of the final score, which is also the bias's. `delta` is sum(out * d_out) - d_lse."""
    if inputs.dropout.seed is not None:
        dp_dropped *= inputs.dropout.gain
    return p * (dp_dropped - delta)


@triton.jit
def load_softmax(softmax: tl.tuple, numbers: tl.tensor, live: tl.tensor) -> tuple:
    row_max = tl.load(softmax.row_max + numbers, mask=live, other=0.0)
    return row_max, row_max if softmax.log_sum is None else tl.load(softmax.log_sum + numbers, mask=live, other=0.0)


@triton.jit
def store_row_stats(
    row_stats: tl.tensor, numbers: tl.tensor, live: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor, delta: tl.tensor
) -> None:
    """[batch, heads, L, 4]: each query's row_max, delta and log_sum.

    Triton repeats a load in every thread unless it has an element for each, which four values a query provide.
    """
    terms = tl.reshape(tl.join(tl.join(row_max, log_sum), tl.join(delta, delta)), (numbers.shape[0], 4))
    store_rows(row_stats + numbers[:, None] * 4, live[:, None], terms, 4)


@triton.jit
def load_row_stats(row_stats: tl.tensor, numbers: tl.tensor, live: tl.tensor) -> tuple:
    terms = load_rows(row_stats + numbers[:, None] * 4, live[:, None], 4, 4)
    softmax, deltas = tl.split(tl.reshape(terms, (numbers.shape[0], 2, 2)))
    row_max, log_sum = tl.split(softmax)
    return row_max, log_sum, tl.split(deltas)[0]
