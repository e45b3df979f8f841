"""Registers our functions as PyTorch operators, which only traced code calls, so that eager calls pay nothing."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import compat
from .arguments import needs_grad
from .replay.api import replayable
from .schema import Schema, flatten
from .tracing import is_exporting, is_selective, is_traced

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fusedformer", "FRAGMENT")


def custom_op(*writes: str, allocate: Callable[..., list[Tensor]] | None = None) -> Callable[[Function], Function]:
    """Register a launcher, which takes the positional arguments that `Schema` allows, as `fusedformer::<its name>`.

    As a rule it returns nothing and fills the arguments named in `writes`, so tracing needs no shape function. With
    `allocate`, which returns its results unwritten, it returns new tensors, which selective checkpointing can keep.
    """

    def register(launcher: Any) -> Any:
        def run(*args: Any) -> Any:
            return launcher(*_materialized(args))

        name, schema = f"fusedformer::{launcher.__name__}", Schema(launcher, writes)
        op = torch.library.custom_op(name, schema.unflattening(run), mutates_args=schema.written, schema=schema.text)
        if allocate:
            op.register_fake(schema.unflattening(allocate))
        eager = replayable(run)

        @functools.wraps(launcher)
        def call(*args: Any) -> Any:
            if is_traced() or (allocate and is_selective()):
                return op(*flatten(args))
            if not is_selective():
                return eager(*args)
            # A policy that kept the result of an operator which writes in place would skip that write the second time.
            with compat.without_dispatch_modes(), compat.below_version_counters():
                return eager(*args)

        return call

    return register


def _materialized(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """`items`, with a copy of each tensor whose memory does not hold its value."""
    for index, item in enumerate(items):
        if type(item) is Tensor or type(item) is torch.nn.Parameter:  # `isinstance` is slow on tensors.
            plain: Any = item.clone() if compat.is_lazy(item) else item
        else:
            plain = _materialized(item) if item is not None and isinstance(item, tuple) else item
        if plain is not item:
            items = tuple.__new__(type(items), (*items[:index], plain, *items[index + 1 :]))
    return items


def exported_as(name: str, allocate: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Keep a whole differentiable call, which returns new tensors, as one operator in a program from `torch.export`.

    Export would otherwise copy the forward of an `autograd.Function` and forget its backward. It would also fix every
    choice that depends on a size. The function gives its own shapes, unless `allocate` does.
    """

    def register(function: Any) -> Any:
        schema = Schema(function)
        _library.define(name + schema.text)
        op, run = getattr(torch.ops.fusedformer, name).default, schema.unflattening(function)

        def with_autograd(*leaves: Any) -> Any:
            if needs_grad(*(x for x in leaves if isinstance(x, Tensor))) and not is_exporting():
                return run(*leaves)
            with compat.below_autograd():
                return op(*leaves)

        _library.impl(name, with_autograd, "Autograd")
        _library.impl(name, torch.no_grad()(run), "CompositeExplicitAutograd")
        torch.library.register_fake(op, torch.no_grad()(schema.unflattening(allocate or function)), lib=_library)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return op(*flatten(args)) if is_exporting() else function(*args)

        return call

    return register
