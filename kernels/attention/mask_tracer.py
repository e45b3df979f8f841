"""Runs a mask function once on placeholders, and writes down what it does as a `mask_program.py` program.

A table that is indexed by the query alone, or by the key alone, is read here and now. So is any unknown operator on
such values. That takes linear time, and leaves the program only the steps that combine a query with a key.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .compat import origin_in_graph
from .mask_program import PAIR
from .mask_writer import BINARY, Rows, Symbol, Untranslatable, Writer
from .problem import MAX_LENGTH, Program

_QUESTIONS = ("__get__", "__len__", "dim", "ndimension", "size", "numel", "is_floating_point")


class _Tracer(TorchFunctionMode):
    """A placeholder is an unwritten tensor with the shape and the dtype of what it stands for.

    torch.compile can follow a function on tensors, but not on objects that only act like them.
    """

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer = writer
        self.placeholders: list[Tensor] = []
        self.meanings: list[Symbol | Rows] = []
        self.changed: list[int] = []  # the placeholders that an operator has changed in place
        self.inputs: list[Any] = []  # each operator's name and its arguments, which together decide the mask

    def placeholder(self, meaning: Symbol | Rows) -> Tensor:
        if isinstance(meaning, Symbol):
            x = torch.empty((), dtype=meaning.dtype, device=self.writer.device)
        else:
            x = meaning.table.new_empty(()).expand(meaning.table.shape[len(meaning.indices) :])
        self.placeholders.append(x)
        self.meanings.append(meaning)
        return x

    def number_of(self, x: Any) -> int | None:
        """Which placeholder `x` is, if it is one."""
        if not isinstance(x, Tensor):
            return None
        if not torch.compiler.is_dynamo_compiling():
            return next((number for number, placeholder in enumerate(self.placeholders) if x is placeholder), None)
        origin, number = origin_in_graph(x, self.placeholders)
        if origin in ("same", "none"):
            return number if origin == "same" else None
        # torch.compile applies some operators without showing them to a mode. Python's `abs` is the usual one.
        meaning = self.meanings[number]
        if origin != "abs" or not isinstance(meaning, Symbol) or number in self.changed:
            raise Untranslatable("torch.compile hides one of its operators")
        self.placeholders.append(x)
        self.meanings.append(self.writer.absolute(meaning))
        return len(self.meanings) - 1

    def note(self, items: Sequence[Any]) -> bool:
        """Add `items` to the inputs, and say whether any is a placeholder."""
        numbers = [self.number_of(x) for x in items]
        self.inputs += [x if n is None else f"placeholder {n}" for x, n in zip(items, numbers, strict=True)]
        return any(n is not None for n in numbers)

    def meaning(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x.item() if isinstance(x, np.generic) else x
        if (number := self.number_of(x)) is not None:
            return self.meanings[number]
        if x.dim():
            return Rows(x, ())
        # The backward needs a copy. Unlike `to`, `fill_` takes a CPU's scalar to a GPU without waiting for it.
        return self.writer.load(torch.empty((), dtype=x.dtype, device=self.writer.device).fill_(x.detach()), [])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = f"{function.__name__}", kwargs or {}  # Formatting makes it a constant to torch.compile.
        flat = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, tuple | list) else [arg])]
        if not self.note([name, *kwargs, *flat]):
            return function(*args, **kwargs)
        if name in _QUESTIONS:
            answer = function(*args, **kwargs)
            if isinstance(answer, Tensor):
                raise Untranslatable("it takes a tensor from an attribute of an index")
            return answer
        if name in ("__bool__", "__index__", "__int__", "__float__", "item", "tolist"):
            raise TypeError(
                "it asks for the Python value of an index, as `if`, `and`, `or`, `not` and indexing a list do. "
                "Use &, |, ~, torch.where and tensors"
            )
        if name == "__getitem__":
            rows, items = self.meaning(args[0]), args[1] if isinstance(args[1], tuple) else (args[1],)
            if not isinstance(rows, Rows):
                raise Untranslatable("it indexes a scalar")
            return self.placeholder(self.writer.index(rows, [self.meaning(item) for item in items]))
        bare, is_method = name.strip("_"), name.endswith("_") and not name.endswith("__")
        is_operator = name.startswith("__i") and bare[1:] in BINARY
        result = self._call(function, bare[1:] if is_operator else bare, args, kwargs, is_method or is_operator)
        if not (is_method or is_operator):
            return self.placeholder(result)
        result = self.writer.cast(result, args[0].dtype)  # The operator works in place.
        if (number := self.number_of(args[0])) is not None:
            self.meanings[number] = result
            self.changed.append(number)
            return args[0]
        if is_method:  # `+=` may give its name to a new value, but a method has to change its tensor.
            raise Untranslatable(f"it applies `{name}` to a captured tensor")
        return self.placeholder(result)

    def _call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], is_in_place: bool) -> Symbol:
        values, keywords = [self.meaning(x) for x in args], {key: self.meaning(x) for key, x in kwargs.items()}
        values += [keywords.pop(key) for key in ("condition", "input", "other") if key in keywords]
        every = [*values, *keywords.values()]
        symbols, result = [x for x in every if isinstance(x, Symbol)], None
        if values and not any(isinstance(x, Rows) for x in every):
            is_swapped = function is Tensor.where and len(values) == 3  # The method takes its condition second.
            result = self.writer.apply(name, [values[1], values[0], values[2]] if is_swapped else values, keywords)
        if result is not None:
            return result
        is_nested = any(
            isinstance(x, list) or (type(x) is tuple and x) or (isinstance(x, Rows) and x.indices) for x in every
        )
        if is_nested or is_in_place or not symbols or self.writer.axes(symbols) & PAIR == PAIR:
            raise Untranslatable(
                f"the kernels cannot apply `{name}` to values of both a query and a key, or to vectors"
            )

        def on_scalars(*scalars: Tensor) -> Tensor:
            rest = list(scalars)
            given = [
                rest.pop(0).to(x.dtype) if isinstance(x, Symbol) else x.table if isinstance(x, Rows) else x
                for x in every
            ]
            return function(*given[: len(values)], **dict(zip(keywords, given[len(values) :], strict=True)))

        def everywhere(*tensors: Tensor) -> Tensor:
            tensors = torch.broadcast_tensors(*tensors)
            table = torch.vmap(on_scalars)(*[x.flatten() for x in tensors])
            if table.dim() != 1:
                raise Untranslatable(f"`{name}` makes a vector of an index")
            return table.detach().view(tensors[0].shape)

        return self.writer.compute_now(everywhere, symbols)


def trace(function: Callable[..., Any], sizes: Sequence[int], device: torch.device) -> tuple[Program, list[Any]]:
    """The program of `function` for sizes (batch, heads, L, S), and all the tensors and numbers that it read."""
    tracer = _Tracer(Writer(sizes, device))
    indices = [tracer.placeholder(Symbol(axis, torch.int64, MAX_LENGTH)) for axis in range(4)]
    with tracer:
        result = function(*indices)
    tracer.note([result])
    result = tracer.meaning(result)
    if not isinstance(result, Symbol | bool):
        raise TypeError(f"it must return one bool, got {'a vector' if isinstance(result, Rows) else repr(result)}")
    return tracer.writer.program(tracer.writer.symbol(result, torch.bool)), tracer.inputs
