"""Casts a layer's float32 weights in one launch, and their gradients back in another."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor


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
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        totals, remaining = [], iter(gradients)
        if torch.is_grad_enabled():  # this backward is to be differentiated, which `_foreach_copy_` cannot be
            return None, None, *(torch.cat(list(islice(remaining, 2 if rows else 1))).float() for rows in ctx.cuts)
        for rows, shape in zip(ctx.cuts, ctx.shapes, strict=True):
            if rows:
                next(remaining)
                totals.append(next(remaining).new_empty(shape, dtype=torch.float32))
            else:
                totals.append(torch.empty_like(next(remaining), dtype=torch.float32))
        torch._foreach_copy_(_parts(totals, ctx.cuts), gradients)
        return None, None, *totals
