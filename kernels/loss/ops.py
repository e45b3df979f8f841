"""Autograd for the loss. Inputs are checked and not empty, `x` is [tokens, width] and `labels` are int64 [tokens]."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div, distinct, needs_grad
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import Gradients, differentiate

from .chunks import Path, Sums, sum_over_chunks
from .problem import ROW_TILE, Head, Options, Wanted, sum_dtype
from .pytorch import slabs, textbook


def _allocate(x: Tensor, head: Head, labels: Tensor, options: Options, per_token: bool, on_kernels: bool) -> Tensor:
    return x.new_empty(labels.shape if per_token else (), dtype=sum_dtype(options.dtype))


@exported_as("linear_cross_entropy", _allocate)
def loss(x: Tensor, head: Head, labels: Tensor, options: Options, per_token: bool, on_kernels: bool) -> Tensor:
    """Each token's loss or their sum, in float32 at least."""
    count = _count_labelled(labels, len(head.weight), options.ignore_index) if can_sync(labels) else None
    if count and on_kernels:  # The kernels run whole tiles anyway, and a count that comes back can be replayed.
        count = min(ceil_div(count, ROW_TILE) * ROW_TILE, len(labels))
    path = Path(on_kernels, count)
    if needs_grad(x, head.weight, head.bias):
        tensors = x, distinct(head.weight), head.bias, head.class_weight, labels
        return _Loss.apply(*tensors, options, per_token, path)
    losses = _sweep(x, head, labels, None, options, Wanted(), path)[0].losses
    return losses.clone() if per_token else losses.sum()


def _count_labelled(labels: Tensor, vocabulary: int, ignore_index: int) -> int:
    """Checks the labels too. This is the call's only sync."""
    labelled = labels != ignore_index
    lowest, highest = torch.aminmax(labels * labelled)
    count, *extremes = torch.stack([labelled.sum(), lowest, highest]).tolist()
    for label in extremes:
        if not 0 <= label < vocabulary:
            raise IndexError(f"target {label} is neither in [0, {vocabulary}) nor the ignore_index {ignore_index}")
    return count


def _sweep(
    x: Tensor, head: Head, labels: Tensor, upstream: Tensor | None, options: Options, wanted: Wanted, path: Path
) -> tuple[Sums, Tensor]:
    """The sums, and the factor that their gradients lack. Taking it out keeps the logits' gradient within [-1, 1]."""
    dtype = sum_dtype(options.dtype)
    factors, unit = x.new_ones(labels.shape, dtype=dtype), x.new_ones((), dtype=dtype)
    if upstream is not None:
        factors = upstream.masked_fill(labels == options.ignore_index, 0)
        unit = _largest(factors)
    if head.class_weight is not None:
        unit = unit * _largest(head.class_weight.to(dtype))
    return sum_over_chunks(x, head, labels, factors / unit, options, wanted, path), unit * options.scale


def _largest(values: Tensor) -> Tensor:
    largest = values.abs().max()
    return largest.masked_fill(largest == 0, 1)


class _Loss(torch.autograd.Function):
    """The forward computes the gradients too, wherever the backward would only have to scale them.

    Each token's own upstream gradient cannot be applied to a sum over tokens, so that case makes the logits again. So
    does a second backward, because the first scales in place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        class_weight: Tensor | None,
        labels: Tensor,
        options: Options,
        per_token: bool,
        path: Path,
    ) -> Tensor:
        wanted = Wanted(*ctx.needs_input_grad[:3])
        is_early = not (per_token and (wanted.weight or wanted.bias))
        head = Head(weight, bias, class_weight)
        sums, unit = _sweep(x, head, labels, None, options, wanted if is_early else Wanted(), path)
        early = (*sums, unit) if is_early else ()
        is_compiling = torch.compiler.is_compiling()
        ctx.save_for_backward(x, *head, labels, *(early if is_compiling else ()))
        ctx.early = [early] if early and not is_compiling else []  # The backward takes it out, and so frees it.
        ctx.call = options, wanted, per_token, path
        return sums.losses.clone() if per_token else sums.losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        (x, weight, bias, class_weight, labels, *early), (options, wanted, per_token, path) = (
            ctx.saved_tensors,
            ctx.call,
        )
        early, unused = ctx.early.pop() if ctx.early else early, (None,) * 5
        if torch.is_grad_enabled():

            def again(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
                x = x.masked_fill((labels == options.ignore_index)[:, None], 0)
                return [textbook(x, Head(weight, bias, class_weight), labels, options, "none" if per_token else "sum")]

            return *differentiate(again, (x, weight, bias), wanted, [upstream]), *unused
        if early:
            sums = Sums(*early[:-1])
            factor = early[-1] * (upstream.masked_fill(labels == options.ignore_index, 0) if per_token else upstream)
        else:
            head = Head(weight, bias, class_weight)
            sums, factor = _sweep(x, head, labels, upstream if per_token else None, options, wanted, path)
            factor = factor if per_token else factor * upstream
        d_x = _scaled(sums.d_x, factor.reshape(-1, 1), x.dtype) if wanted.x else None
        d_weight = _scaled(sums.d_weight, factor / sums.column_scales[None], weight.dtype) if wanted.weight else None
        return d_x, d_weight, (sums.d_bias * factor).to(bias.dtype) if wanted.bias else None, *unused


def _scaled(total: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """`total * factors`, rounded once. It takes the memory of `total` if that fits, as a second gradient would not."""
    if torch.compiler.is_compiling():
        return (total * factors).to(dtype)
    if total.dtype == factors.dtype == dtype:
        return total.mul_(factors)
    out = total.view(dtype) if total.dtype.itemsize == dtype.itemsize else torch.empty_like(total, dtype=dtype)
    for rows in slabs(total):  # A CPU converts through temporary copies.
        torch.mul(total[rows], factors.expand_as(total)[rows], out=out[rows])
    return out
