"""Autograd for the loss. Inputs are checked and not empty, `x` is [tokens, width] and `labels` are int64 [tokens]."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import ceil_div, distinct, needs_grad
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import Gradients, differentiate, takes_batched_gradients

from .chunks import Path, Sums, sum_over_chunks
from .problem import ROW_TILE, Head, Options, Wanted, sum_dtype
from .pytorch import slabs, textbook


def _allocate(x: Tensor, head: Head, labels: Tensor, options: Options, per_token: bool, on_kernels: bool) -> Tensor:
    return x.new_empty(labels.shape if per_token else (), dtype=sum_dtype(options.dtype))


@exported_as("linear_cross_entropy", _allocate)
def loss(x: Tensor, head: Head, labels: Tensor, options: Options, per_token: bool, on_kernels: bool) -> Tensor:
    """Each token's loss or their sum, in float32 at least."""
    count = count_labelled(labels, len(head.weight), options.ignore_index) if can_sync(labels) else None
    if count and on_kernels:  # The kernels run whole tiles anyway, and a rounded count recurs, so it is replayed.
        count = min(ceil_div(count, ROW_TILE) * ROW_TILE, len(labels))
    path = Path(on_kernels, count)
    if needs_grad(x, head.weight, head.bias):
        tensors = x, distinct(head.weight), head.bias, head.class_weight, labels
        return _Loss.apply(*tensors, options, per_token, path)
    losses = sum_over_chunks(x, head, labels, None, options, Wanted(), path).losses
    return losses.clone() if per_token else losses.sum()


def count_labelled(labels: Tensor, vocabulary: int, ignore_index: int) -> int:
    """It checks the labels in the same sync. On a GPU, the check in `F.cross_entropy` would end the process."""
    labelled = labels != ignore_index
    lowest, highest = torch.aminmax(labels * labelled)
    count, *extremes = torch.stack([labelled.sum(), lowest, highest]).tolist()
    for label in extremes:
        if not 0 <= label < vocabulary:
            raise IndexError(f"target {label} is neither in [0, {vocabulary}) nor the ignore_index {ignore_index}")
    return count


def _may_keep_gradients() -> bool:
    """Checkpointing and offloading are there to hold nothing between the forward and the backward."""
    return torch.compiler.is_compiling() or not (compat.saved_tensor_hooks and compat.saved_tensor_hooks(True))


class _Loss(torch.autograd.Function):
    """As a rule the forward computes the gradients, and the backward only scales them.

    The backward computes the logits again in three cases: each token has its own upstream gradient, which cannot be
    applied to a sum over tokens; the forward was checkpointed; or an earlier backward has scaled the sums in place.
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
        sums_tokens = wanted.weight or wanted.bias
        is_early = not (per_token and sums_tokens) and _may_keep_gradients()
        head = Head(weight, bias, class_weight)
        sums = sum_over_chunks(x, head, labels, None, options, wanted if is_early else Wanted(), path)
        # The backward pops the sums, and so frees them. Compiled code can only pass them on as saved tensors.
        is_compiling = torch.compiler.is_compiling()
        ctx.early = [sums] if is_early and not is_compiling else []
        ctx.save_for_backward(x, *head, labels, *(sums if is_early and is_compiling else ()))
        ctx.call = options, wanted, per_token, path
        return sums.losses.clone() if per_token else sums.losses.sum()

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        x, weight, bias, class_weight, labels, *saved = ctx.saved_tensors
        options, wanted, per_token, path = ctx.call
        sums = Sums(*saved) if saved else ctx.early.pop() if ctx.early else None
        unused = (None,) * 5
        if torch.is_grad_enabled():

            def again(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
                x = x.masked_fill((labels == options.ignore_index)[:, None], 0)
                return [textbook(x, Head(weight, bias, class_weight), labels, options, "none" if per_token else "sum")]

            return *differentiate(again, (x, weight, bias), wanted, [upstream]), *unused
        if sums is None:
            head = Head(weight, bias, class_weight)
            sums = sum_over_chunks(x, head, labels, upstream.expand(labels.shape), options, wanted, path)
            factor = sums.unit
        else:
            factor = sums.unit * (upstream.masked_fill(labels == options.ignore_index, 0) if per_token else upstream)
        d_x = _scaled(sums.d_x, factor.reshape(-1, 1), x.dtype) if wanted.x else None
        d_weight = _scaled(sums.d_weight, factor / sums.column_scales[None], weight.dtype) if wanted.weight else None
        return d_x, d_weight, (sums.d_bias * factor).to(bias.dtype) if wanted.bias else None, *unused


def _scaled(total: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """`total * factors`, rounded once. It overwrites `total` where it can, to spare a second weight-sized tensor."""
    if torch.compiler.is_compiling():
        return (total * factors).to(dtype)
    if total.dtype == factors.dtype == dtype:
        return total.mul_(factors)
    out = total.view(dtype) if total.dtype.itemsize == dtype.itemsize else torch.empty_like(total, dtype=dtype)
    for rows in slabs(total):  # A CPU converts through temporary copies.
        torch.mul(total[rows], factors.expand_as(total)[rows], out=out[rows])
    return out
