"""Casts a layer's float32 weights in one launch, and their gradients back in another."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import obstacle
from fusedformer.kernels.runtime.compat import copy_each
from fusedformer.kernels.runtime.double_backward import are_batched

from .weights import Dense, Stacked, cut


def cast_together(branches: list[Any], x: Tensor) -> list[Any]:
    """Do autocast's work on the projections of a training layer's branches, in one launch each way.

    A `Stacked` becomes its `parts()`. The bias of the field `out` stays: `Residual.add` takes it in any dtype.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or (dtype := autocast_dtype(x)) is None:
        return branches
    weights: list[Tensor] = []
    cuts: list[int] = []

    def collect(part: Dense | Stacked, with_bias: bool) -> None:
        weights.extend([part.weight, part.bias] if with_bias and part.bias is not None else [part.weight])
        cuts.extend([part.rows if type(part) is Stacked else 0] * (len(weights) - len(cuts)))

    def recast(part: Dense | Stacked, with_bias: bool) -> Any:
        matrices = list(islice(cast, 2 if type(part) is Stacked else 1))
        parts = tuple(Dense(x, next(cast) if with_bias and part.bias is not None else part.bias) for x in matrices)
        return parts if type(part) is Stacked else parts[0]

    for branch in branches:
        _map_projections(collect, branch)
    are_trained = all(isinstance(x, Tensor) and x.requires_grad and x.dtype == torch.float32 for x in weights)
    if not are_trained or obstacle(*weights):
        return branches
    cast = iter(_CastTogether.apply(dtype, cuts, *weights))
    return [branch._make(_map_projections(recast, branch)) for branch in branches]


def _map_projections(function: Callable[[Any, bool], Any], branch: Any) -> list[Any]:
    """The branch's fields, with `function(projection, with_bias)` in place of each projection."""

    def visit(name: str, field: Any) -> Any:
        if type(field) is Dense or type(field) is Stacked:
            return function(field, name != "out")
        return tuple(visit(name, each) for each in field) if type(field) is tuple else field

    return list(map(visit, branch._fields, branch))


def _parts(tensors: list[Tensor], cuts: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(part for tensor, rows in zip(tensors, cuts, strict=True) for part in cut(tensor, rows))


class _CastTogether(torch.autograd.Function):
    """Returns the parts that each weight is `cut` into. Cut afterwards, its gradient would need a `cat`."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, cuts: Sequence[int], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.cuts, ctx.shapes = cuts, [weight.shape for weight in weights]
        copies = [torch.empty_like(weight, dtype=dtype) for weight in weights]
        copy_each(copies, weights)
        return _parts(copies, cuts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        totals, remaining = [], iter(gradients)
        if torch.is_grad_enabled() or are_batched(*gradients):  # The joint copy takes neither autograd nor `vmap`.
            return None, None, *(torch.cat(list(islice(remaining, 2 if rows else 1))).float() for rows in ctx.cuts)
        for rows, shape in zip(ctx.cuts, ctx.shapes, strict=True):
            if rows:
                next(remaining)
                totals.append(next(remaining).new_empty(shape, dtype=torch.float32))
            else:
                totals.append(torch.empty_like(next(remaining), dtype=torch.float32))
        copy_each(_parts(totals, ctx.cuts), gradients)
        return None, None, *totals
