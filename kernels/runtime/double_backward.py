"""Backward passes that can themselves be differentiated.

Autograd cannot see into a kernel. It runs a backward with gradients enabled exactly when it is asked to
`create_graph`, and each operator then computes its gradients again from PyTorch's operators, with this file's help.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .compat import has_storage, without_autocast

Gradients = tuple[Tensor | None, ...]


def are_batched(*upstream: Tensor | None) -> bool:
    """Under `is_grads_batched=True` or `vmap`, an upstream gradient has no memory that a kernel could read."""
    return not torch.compiler.is_compiling() and not all(x is None or has_storage(x) for x in upstream)


def takes_batched_gradients(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """On batched gradients the backward runs as for `create_graph`, on PyTorch's operators. Its graph is dropped."""

    @functools.wraps(backward)
    def run(ctx: Any, *upstream: Tensor | None) -> Gradients:
        if not are_batched(*upstream) or torch.is_grad_enabled():
            return backward(ctx, *upstream)
        with torch.enable_grad():
            gradients = backward(ctx, *upstream)
        return tuple(None if x is None else x.clone() for x in gradients)  # Batched tensors cannot be detached.

    return run


def differentiate(
    function: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> Gradients:
    """The gradients of the `needed` inputs of `function`, given those of its outputs, with a graph of their own."""
    # Autograd stops at the aliases. Otherwise an input that was computed from another would count towards both.
    aliases = [torch.ops.aten.alias(x) if need else x for x, need in zip(inputs, needed, strict=True)]
    with without_autocast():
        outputs = function(*aliases)
    return gradients_of(outputs, aliases, needed, upstream)


def gradients_of(
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Any],
    needed: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> Gradients:
    """As `differentiate`, for outputs that have been computed. None stands for an absent tensor or for zeros."""
    wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
    results = zip(outputs, upstream, strict=True)
    pairs = [(y, d_y) for y, d_y in results if y is not None and y.requires_grad and d_y is not None]
    if not (pairs and wanted):
        return (None,) * len(inputs)
    ys, d_ys = zip(*pairs, strict=True)
    with without_autocast():
        found = iter(torch.autograd.grad(ys, wanted, d_ys, create_graph=True, allow_unused=True))
    return tuple(next(found) if need else None for need in needed)


def placeholder(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor that takes one element of memory and holds no value.

    A second derivative has to reach an input even if its value was not worth saving. So a Function returns and saves a
    placeholder, builds its differentiable backward on that, and adds whatever gradient it receives to the input's.
    """
    return like.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)


def add_gradients(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


class WithValue(torch.autograd.Function):
    """Gives `value` the place of `tensor` in the graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Nothing is saved. `vmap` only takes a Function that has this method."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return gradient, None
