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
_MOST_HALF_SUMS = 16  # This many roundings to float16 stay below one to bfloat16.


class Path(NamedTuple):
    on_kernels: bool
    labelled: int | None  # No more tokens than this have a label. None if the host has not read and checked them.


class Sums(NamedTuple):
    """The losses, and gradients that still lack a common factor. One that is not wanted is empty."""

    losses: Tensor  # [tokens]
    d_x: Tensor
    d_weight: Tensor
    d_bias: Tensor
    column_scales: Tensor  # [width]: the powers of two that `d_weight` has been multiplied by


def _chunk_rows(x: Tensor, vocabulary: int) -> int:
    """Each chunk reads the whole weight, so its logits may always be half as large as that."""
    least = max(x.shape[1] // 2, _LEAST_GPU_LOGITS // vocabulary if x.is_cuda else 1)
    rows = min(max(ceil_div(len(x), _CHUNKS), least), _MOST_ROWS)
    return ceil_div(rows, ROW_TILE) * ROW_TILE


def _allocate(x: Tensor, head: Head, labels: Any, factors: Any, options: Options, wanted: Wanted, *_: Any) -> Any:
    """Gradients are kept in float32, unless they end as bfloat16, which float32 would hold in twice the memory.

    The weight's is then summed in float16, whose three more bits cover the roundings. `_column_scales` keeps it in
    range. A spare row of the losses and of `d_x` takes what is computed for rows with no token.
    """
    (tokens, width), wide = x.shape, sum_dtype(options.dtype)
    in_half = head.weight.dtype == options.dtype == torch.bfloat16 and tokens <= _MOST_HALF_SUMS * _MOST_ROWS
    d_x_dtype = x.dtype if x.dtype == torch.bfloat16 else wide
    sums = Sums(
        x.new_zeros(tokens + 1, dtype=wide),
        x.new_zeros((tokens + 1, width) if wanted.x else 0, dtype=d_x_dtype),
        x.new_empty(head.weight.shape if wanted.weight else 0, dtype=torch.float16 if in_half else wide),
        x.new_zeros(head.weight.shape[0] if wanted.bias else 0, dtype=wide),
        x.new_ones(width, dtype=wide),
    )
    return list(sums)


def sum_over_chunks(
    x: Tensor, head: Head, labels: Tensor, factors: Tensor, options: Options, wanted: Wanted, path: Path
) -> Sums:
    """`factors` [tokens] are those of the gradients. With the class weights they must keep within [-1, 1]."""
    sums = Sums(*loss_chunks(x, head, labels, factors, options, wanted, path))
    return sums._replace(losses=sums.losses[:-1], d_x=sums.d_x[:-1])


@custom_op(allocate=_allocate)
def loss_chunks(
    x: Tensor, head: Head, labels: Tensor, factors: Tensor, options: Options, wanted: Wanted, path: Path
) -> list[Tensor]:
    """The fields of `Sums`. Without a count every chunk is launched, and the kernels find out which rows to skip."""
    with without_autocast():
        sums = Sums(*_allocate(x, head, labels, factors, options, wanted))
        tokens, ignored, count = len(x), labels == options.ignore_index, path.labelled
        labels = labels.masked_fill(ignored, 0)
        if count is None:
            _check_on_device(labels, len(head.weight))
            count = int((~ignored).sum()) if x.is_cpu and not path.on_kernels else tokens
        if not count:
            sums.d_weight.zero_()
            return list(sums)
        if wanted.weight and options.dtype.itemsize == 2:
            sums.column_scales.copy_(_column_scales(x.masked_fill(ignored[:, None], 0)))

        # The labelled tokens come first, in chunks of equal size.
        step = ROW_TILE if path.on_kernels else 1
        chunks = ceil_div(count, _chunk_rows(x, len(head.weight)))
        rows, end = ceil_div(count, chunks * step) * step, ceil_div(count, step) * step
        sources = F.pad(ignored.argsort(stable=True)[:count], (0, end - count))
        is_spare = torch.arange(end, device=x.device) >= (~ignored).sum()
        destinations = sources.masked_fill(is_spare, tokens)
        labels, factors = labels[sources].clamp(0, len(head.weight) - 1), factors[sources].masked_fill(is_spare, 0)

        steps = (KernelSteps if path.on_kernels else TorchSteps)(_cast(head, options), options, rows)
        for start in range(0, end, rows):
            part = slice(start, start + rows)
            rows_of_x = x.index_select(0, sources[part]).to(options.dtype).masked_fill_(is_spare[part, None], 0)
            chunk = Chunk(rows_of_x, labels[part], factors[part], (~is_spare[part]).sum(), start == 0)
            losses = steps.losses(chunk, any(wanted), sums.d_bias if wanted.bias else None)
            sums.losses.index_copy_(0, destinations[part], losses)
            if wanted.x:
                sums.d_x.index_copy_(0, destinations[part], steps.input_gradient().to(sums.d_x.dtype))
            if wanted.weight:
                steps.add_weight_gradient(chunk._replace(x=rows_of_x.mul_(sums.column_scales)), sums.d_weight)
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


def _column_scales(x: Tensor) -> Tensor:
    """No gradient of a logit exceeds 1, so a column's sum of sizes bounds the weight's. These bring it to 2^14."""
    bounds = torch.linalg.vector_norm(x, 1, dim=0, dtype=torch.float32)
    return torch.exp2(14 - bounds.clamp(min=2.0**-100).log2().ceil())
