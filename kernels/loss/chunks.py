"""The loop over chunks of labelled tokens, which the kernels and PyTorch's operators share.

A chunk's logits are made, turned into their own gradient in place, and multiplied by the weight and by the input. That
is three products in all, as with stored logits, and the price is that the weight's gradient is a sum over chunks.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.compat import HAS_TRITON, without_autocast
from fusedformer.kernels.runtime.custom_op import custom_op

from .problem import ROW_TILE, Chunk, Head, Options, Wanted, sum_dtype
from .pytorch import TorchSteps

if HAS_TRITON:
    from .launcher import KernelSteps

_CHUNKS = 12  # As a rule a chunk has this share of the tokens.
_MOST_ROWS = 4096  # Beyond this, reading the weight and its gradient again costs little beside a chunk's products.
_LEAST_GPU_LOGITS = 2**25  # With fewer in a chunk, a GPU would wait for its launches. This is an estimate.
_MOST_HALF_SUMS = 16  # Rounding to float16 after each of this many chunks errs less than once to bfloat16.
_HALF_TOP = 2.0**15  # half of float16's largest number, which leaves room for roundings


class Path(NamedTuple):
    on_kernels: bool
    labelled: int | None  # No more tokens than this have a label. None if the host has not read and checked them.


class Sums(NamedTuple):
    """The losses, and gradients in scales that suit their dtypes. A gradient that is not wanted is empty."""

    losses: Tensor  # [tokens]
    d_x: Tensor
    d_weight: Tensor
    d_bias: Tensor
    unit: Tensor  # 0-D: what all three gradients have yet to be multiplied by
    column_scales: Tensor  # [width]: the powers of two that `d_weight` has yet to be divided by


def _chunk_rows(x: Tensor, vocabulary: int) -> int:
    """Each chunk reads the whole weight, so it pays to let its logits be at least half the weight's size."""
    tokens, width = x.shape
    rows = min(max(ceil_div(tokens, _CHUNKS), width // 2), _MOST_ROWS)
    if x.is_cuda:
        rows = max(rows, _LEAST_GPU_LOGITS // max(vocabulary, width))
    return ceil_div(rows, ROW_TILE) * ROW_TILE


def _allocate(x: Tensor, head: Head, labels: Any, upstream: Any, options: Options, wanted: Wanted, *_: Any) -> Any:
    """The fields of `Sums`. The losses and `d_x` have a spare row, which takes the results of a chunk's padding.

    Gradients are kept in float32, except for bfloat16 inputs, where that would double their memory. There the weight's
    is summed over the chunks in float16, which has three more bits than bfloat16. `_column_scales` keeps it in range.
    """
    (tokens, width), wide = x.shape, sum_dtype(options.dtype)
    in_half = head.weight.dtype == options.dtype == torch.bfloat16 and tokens <= _MOST_HALF_SUMS * _MOST_ROWS
    d_x_dtype = x.dtype if x.dtype == torch.bfloat16 else wide
    sums = Sums(
        losses=x.new_zeros(tokens + 1, dtype=wide),
        d_x=x.new_zeros((tokens + 1, width) if wanted.x else 0, dtype=d_x_dtype),
        d_weight=x.new_empty(head.weight.shape if wanted.weight else 0, dtype=torch.float16 if in_half else wide),
        d_bias=x.new_zeros(head.weight.shape[0] if wanted.bias else 0, dtype=wide),
        unit=x.new_ones((), dtype=wide),
        column_scales=x.new_ones(width, dtype=wide),
    )
    return list(sums)


def sum_over_chunks(
    x: Tensor, head: Head, labels: Tensor, upstream: Tensor | None, options: Options, wanted: Wanted, path: Path
) -> Sums:
    """`upstream` [tokens] is the gradient of each token's loss. None stands for ones."""
    sums = Sums(*loss_chunks(x, head, labels, upstream, options, wanted, path))
    return sums._replace(losses=sums.losses[:-1], d_x=sums.d_x[:-1])


@custom_op(allocate=_allocate)
def loss_chunks(
    x: Tensor, head: Head, labels: Tensor, upstream: Tensor | None, options: Options, wanted: Wanted, path: Path
) -> list[Tensor]:
    """The fields of `Sums`. Without a count every chunk is launched, and the kernels find out which rows to skip."""
    with without_autocast():
        sums = Sums(*_allocate(x, head, labels, upstream, options, wanted))
        tokens, vocabulary, count = len(x), len(head.weight), path.labelled
        ignored = labels == options.ignore_index
        labels = labels.masked_fill(ignored, 0)
        if count is None:
            _check_on_device(labels, vocabulary)
            labels.clamp_(0, vocabulary - 1)  # No kernel strays while that error is on its way.
            count = int((~ignored).sum()) if x.is_cpu and not path.on_kernels else tokens
        if not count:
            sums.d_weight.zero_()
            return list(sums)

        head, in_half = _cast(head, options), wanted.weight and sums.d_weight.dtype == torch.float16
        factors = (~ignored).to(sums.unit.dtype) if upstream is None else upstream.masked_fill(ignored, 0)
        if any(wanted):
            bounds = _gradient_bounds(factors, labels, head.class_weight, options.smoothing)
            unit = _unit(bounds, options.dtype)
            factors = factors / unit
            sums.unit.copy_(unit * options.scale)
            if in_half:
                sums.column_scales.copy_(_column_scales(x.masked_fill(ignored[:, None], 0), bounds / unit))

        # The labelled tokens come first, in chunks of equal size.
        step = ROW_TILE if path.on_kernels else 1
        chunks = ceil_div(count, _chunk_rows(x, vocabulary))
        rows, end = ceil_div(count, chunks * step) * step, ceil_div(count, step) * step
        sources = F.pad(ignored.argsort(stable=True)[:count], (0, end - count))
        is_live = torch.arange(end, device=x.device) < (~ignored).sum()
        is_spare = ~is_live
        destinations = sources.masked_fill(is_spare, tokens)
        labels, factors = labels[sources], factors[sources].masked_fill(is_spare, 0)

        steps = (KernelSteps if path.on_kernels else TorchSteps)(head, options, rows)
        for start in range(0, end, rows):
            part = slice(start, start + rows)
            rows_of_x = x.index_select(0, sources[part]).to(options.dtype).masked_fill_(is_spare[part, None], 0)
            chunk = Chunk(rows_of_x, labels[part], factors[part], is_live[part].sum(), start == 0)
            losses = steps.losses(chunk, any(wanted), sums.d_bias if wanted.bias else None)
            sums.losses.index_copy_(0, destinations[part], losses)
            if wanted.x:
                sums.d_x.index_copy_(0, destinations[part], steps.input_gradient().to(sums.d_x.dtype))
            if in_half:
                chunk.x.mul_(sums.column_scales)
            if wanted.weight:
                steps.add_weight_gradient(chunk, sums.d_weight)
    return list(sums)


def _cast(head: Head, options: Options) -> Head:
    """Smoothing reads a weight for every class, so it is given ones if there are none."""
    weight, bias, class_weight = head
    if class_weight is None and options.smoothing:
        class_weight = weight.new_ones(len(weight))
    return Head(
        weight.to(options.dtype),
        None if bias is None else bias.to(options.dtype).contiguous(),
        None if class_weight is None else class_weight.to(sum_dtype(options.dtype)).contiguous(),
    )


def _check_on_device(labels: Tensor, vocabulary: int) -> None:
    """`gather` checks its indices with no sync. On a GPU it fails as `cross_entropy` does, by a device-side assert."""
    labels.new_zeros(1).expand(vocabulary).gather(0, labels)


def _gradient_bounds(factors: Tensor, labels: Tensor, class_weight: Tensor | None, smoothing: float) -> Tensor:
    """[tokens]: no logit of a token has a larger gradient than this."""
    if class_weight is None:
        return factors.abs()
    sizes = class_weight.abs()
    return factors.abs() * (sizes[labels] * (1 - smoothing) + sizes.mean() * smoothing)


def _unit(bounds: Tensor, dtype: torch.dtype) -> Tensor:
    """What the logits' gradient is divided by, to put its largest element at 1, or in float16 at `_HALF_TOP`.

    Most probabilities would underflow in float16 otherwise, as a `GradScaler`'s factor comes only with the backward.
    """
    largest = bounds.max()
    return largest.masked_fill(largest == 0, 1) / (_HALF_TOP if dtype == torch.float16 else 1)


def _column_scales(x: Tensor, bounds: Tensor) -> Tensor:
    """Powers of two for the columns of `x`, with which no sum in the weight's gradient can pass `_HALF_TOP`.

    It overwrites `x`. The two floors keep the scales, and the scaled `x` of a token with no gradient, finite.
    """
    terms = x.bfloat16().mul_(bounds.clamp(min=2.0**-40)[:, None])
    largest = torch.linalg.vector_norm(terms, 1, dim=0, dtype=torch.float32)
    return torch.exp2(-largest.clamp(min=2.0**-100).log2().ceil()) * _HALF_TOP
