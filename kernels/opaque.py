"""Makes launchers visible to PyTorch's tracers, as custom operators, without slowing eager calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fusedformer.kernels.arguments import is_lazy
from fusedformer.kernels.checkpointing import is_selective
from fusedformer.kernels.schema import Schema, spread
from fusedformer.kernels.tape.api import taped
from fusedformer.kernels.tracing import is_traced

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


def _register(launcher: Any, writes: Sequence[str], allocate: Callable[..., list[Tensor]] | None) -> Any:
    def run(*args: Any) -> Any:
        return launcher(*_materialized(args))

    name, schema = f"fusedformer::{launcher.__name__}", Schema(launcher, writes)
    op = torch.library.custom_op(name, schema.taking_leaves(run), mutates_args=schema.written, schema=schema.text)
    if allocate:
        op.register_fake(schema.taking_leaves(allocate))
    eager = taped(run, draws_seeds=False)

    @functools.wraps(launcher)
    def call(*args: Any) -> Any:
        if is_traced():
            return op(*spread(args))
        if not is_selective():
            return eager(*args)
        if allocate:
            return op(*spread(args))
        # A policy that kept the result of an operator which writes in place would skip that write the second time.
        with _disable_current_modes(), torch._C._AutoDispatchBelowADInplaceOrView():
            return eager(*args)

    return call


def _materialized(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """`items`, with a copy of each tensor whose memory does not hold its value."""
    for index, item in enumerate(items):
        if isinstance(item, tuple):
            plain: Any = _materialized(item)
        elif isinstance(item, Tensor) and is_lazy(item):
            plain = item.clone()
        else:
            continue
        if plain is not item:
            items = tuple.__new__(type(items), (*items[:index], plain, *items[index + 1 :]))
    return items


def opaque(*writes: str) -> Callable[[Launcher], Launcher]:
    """Register a launcher as the operator `fusedformer::<its name>`, which only traced code calls.

    The launcher takes the positional arguments that `Schema` allows. It returns nothing and fills those named in
    `writes`, so tracing needs no separate shape function.
    """
    return lambda launcher: _register(launcher, writes, None)


def opaque_functional(allocate: Callable[..., list[Tensor]]) -> Callable[[Launcher], Launcher]:
    """As `opaque`, for a launcher that returns new tensors, which a policy of selective checkpointing can then keep.

    `allocate` takes the launcher's arguments and returns its results unwritten.
    """
    return lambda launcher: _register(launcher, (), allocate)
