"""Keeps a whole differentiable call as one operator in a program from `torch.export`.

Export would otherwise copy the forward of an `autograd.Function` into the program and forget its backward. It would
also fix every choice that depends on a size. Inside an operator, both are left until the program runs.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedformer.kernels.arguments import needs_grad
from fusedformer.kernels.schema import Schema, spread
from fusedformer.kernels.tracing import is_exporting

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fusedformer", "FRAGMENT")


def exported_as(name: str, allocate: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Register a function that takes the positional arguments that `Schema` allows, and returns new tensors.

    The function gives its own shapes, unless that would depend on their sizes and `allocate` has to.
    """

    def register(function: Any) -> Any:
        schema = Schema(function)
        _library.define(name + schema.text, tags=torch.Tag.nondeterministic_seeded)
        op, run = getattr(torch.ops.fusedformer, name).default, schema.taking_leaves(function)

        def with_autograd(*leaves: Any) -> Any:
            if needs_grad(*(x for x in leaves if isinstance(x, Tensor))) and not is_exporting():
                return run(*leaves)
            with torch._C._AutoDispatchBelowAutograd():
                return op(*leaves)

        _library.impl(name, with_autograd, "Autograd")
        _library.impl(name, torch.no_grad()(run), "CompositeExplicitAutograd")
        shapes = torch.no_grad()(schema.taking_leaves(allocate or function))
        torch.library.register_fake(op, shapes, lib=_library)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return op(*spread(args)) if is_exporting() else function(*args)

        return call

    return register
