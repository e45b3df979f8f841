"""Translates between a function that takes NamedTuples and a PyTorch operator, whose arguments are flat."""

import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}


class Schema:
    """Read from the annotations of a function of tensors, numbers, strings, dtypes and NamedTuples of those.

    Each may be optional. The function returns nothing, a tensor or a sequence of tensors, and fills the arguments
    named in `writes`.
    """

    def __init__(self, function: Callable[..., Any], writes: Sequence[str] = ()) -> None:
        self._hints = typing.get_type_hints(function)
        returns = {type(None): "()", Tensor: "Tensor"}.get(self._hints.pop("return"), "Tensor[]")
        parameters = []
        self.written: list[str] = []
        for argument, argument_hint in self._hints.items():
            for name, hint in _leaves(argument, argument_hint):
                base, *none = typing.get_args(hint) or (hint,)
                alias = ""
                if argument in writes and base is Tensor:
                    alias = f"(a{len(self.written)}!)"
                    self.written.append(name)
                parameters.append(f"{_SCHEMA_TYPES[base]}{alias}{'?' if none else ''} {name}")
        self.text = f"({', '.join(parameters)}) -> {returns}"

    def unflattening(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, called as the operator is."""

        def call(*leaves: Any) -> Any:
            remaining = iter(leaves)
            return function(*(_unflatten(hint, remaining) for hint in self._hints.values()))

        return call


def _leaves(name: str, hint: Any) -> Iterator[tuple[str, Any]]:
    """The names and types of an argument once NamedTuples are flattened into their fields."""
    if hasattr(hint, "_fields"):
        for field, field_hint in typing.get_type_hints(hint).items():
            yield from _leaves(f"{name}_{field}", field_hint)
    else:
        yield name, hint


def flatten(args: tuple[Any, ...]) -> list[Any]:
    return [leaf for arg in args for leaf in (flatten(arg) if isinstance(arg, tuple) else [arg])]


def _unflatten(hint: Any, leaves: Iterator[Any]) -> Any:
    if hasattr(hint, "_fields"):
        return hint(*(_unflatten(field_hint, leaves) for field_hint in hint.__annotations__.values()))
    return next(leaves)
