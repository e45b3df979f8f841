"""Casts a layer's float32 weights in one launch, and their gradients back in another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def cut(tensor: Tensor, rows: int) -> Sequence[Tensor]:
    """The first `rows` and the rest or, for 0, the whole."""
    return tensor.split_with_sizes((rows, tensor.shape[0] - rows)) if rows else (tensor,)


def _parts(tensors: list[Tensor], cuts: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(part for tensor, rows in zip(tensors, cuts, strict=True) for part in cut(tensor, rows))


class CastTogether(torch.autograd.Function):
    """Returns the parts that each weight is `cut` into. Cut afterwards, its gradient would need a `cat`."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, cuts: Sequence[int], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.cuts, ctx.shapes = cuts, [weight.shape for weight in weights]
        copies = [torch.empty_like(weight, dtype=dtype) for weight in weights]
        torch._foreach_copy_(copies, weights)
        return _parts(copies, cuts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        totals, remaining = [], iter(gradients)
        for rows, shape in zip(ctx.cuts, ctx.shapes, strict=True):
            if rows:
                next(remaining)
                totals.append(next(remaining).new_empty(shape, dtype=torch.float32))
            else:
                totals.append(torch.empty_like(next(remaining), dtype=torch.float32))
        torch._foreach_copy_(_parts(totals, ctx.cuts), gradients)
        return None, None, *totals
