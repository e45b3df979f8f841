"""Makes launchers visible to `torch.compile` without slowing eager calls."""

import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedformer.kernels.tape.api import taped

Launcher = TypeVar("Launcher", bound=Callable[..., None])
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}


def _leaves(name: str, hint: Any) -> Iterator[tuple[str, Any]]:
    """The names and types of an argument once NamedTuples are spread into their fields."""
    if hasattr(hint, "_fields"):
        for field, field_hint in typing.get_type_hints(hint).items():
            yield from _leaves(f"{name}_{field}", field_hint)
    else:
        yield name, hint


def _spread(args: tuple[Any, ...]) -> list[Any]:
    return [leaf for arg in args for leaf in (_spread(arg) if isinstance(arg, tuple) else [arg])]


def _gather(hint: Any, leaves: Iterator[Any]) -> Any:
    if hasattr(hint, "_fields"):
        return hint(*(_gather(field_hint, leaves) for field_hint in hint.__annotations__.values()))
    return next(leaves)


def opaque(*writes: str) -> Callable[[Launcher], Launcher]:
    """Register a launcher as the operator `fusedformer::<its name>`, which only compiled code calls.

    The launcher takes positional tensors, numbers, strings (each may be optional) and NamedTuples of those. It
    returns nothing and fills the arguments named in `writes`, so tracing needs no separate shape function.
    """

    def register(launcher: Any) -> Any:
        hints = {name: hint for name, hint in typing.get_type_hints(launcher).items() if name != "return"}
        parameters: list[str] = []
        written: list[str] = []
        for argument, argument_hint in hints.items():
            for name, hint in _leaves(argument, argument_hint):
                base, *none = typing.get_args(hint) or (hint,)
                alias = ""
                if argument in writes and base is Tensor:
                    alias = f"(a{len(written)}!)"
                    written.append(name)
                parameters.append(f"{_SCHEMA_TYPES[base]}{alias}{'?' if none else ''} {name}")

        def from_leaves(*leaves: Any) -> None:
            remaining = iter(leaves)
            launcher(*(_gather(hint, remaining) for hint in hints.values()))

        schema = f"({', '.join(parameters)}) -> ()"
        op = torch.library.custom_op(
            f"fusedformer::{launcher.__name__}", from_leaves, mutates_args=written, schema=schema
        )

        eager = taped(launcher, draws_seeds=False)

        @functools.wraps(launcher)
        def call(*args: Any) -> None:
            if torch.compiler.is_compiling():
                op(*_spread(args))
            else:
                eager(*args)

        return call

    return register
