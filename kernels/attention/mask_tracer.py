"""Runs a mask function once on placeholders, and writes down what it does as a `mask_program.py` program.

A table that is indexed by the query alone, or by the key alone, is read here and now. So is any unknown operator on
such values. That takes linear time, and leaves the program only the steps that combine a query with a key.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .mask_program import PAIR
from .mask_writer import BINARY, Rows, Symbol, Untranslatable, Writer
from .problem import MAX_LENGTH, Program

_QUESTIONS = ("__get__", "__len__", "dim", "ndimension", "size", "numel", "is_floating_point")


class _Tracer(TorchFunctionMode):
    """Placeholders are real tensors, so that torch.compile can follow the function. Number n has shape [n, 0, 0]."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer = writer
        self.placeholders: list[Tensor] = []
        self.meanings: list[Symbol | Rows] = []
        self.inputs: list[Any] = []  # each operator's name and its arguments, which together decide the mask
        self.sees_operators = False

    def placeholder(self, meaning: Symbol | Rows) -> Tensor:
        dtype = meaning.dtype if isinstance(meaning, Symbol) else meaning.table.dtype
        self.placeholders.append(torch.empty((len(self.meanings), 0, 0), dtype=dtype, device=self.writer.device))
        self.meanings.append(meaning)
        return self.placeholders[-1]

    def meaning(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x.item() if isinstance(x, np.generic) else x
        if not _is_placeholder(x):
            return self.writer.load(x.detach().to(self.writer.device, copy=True), []) if x.dim() == 0 else Rows(x, ())
        meaning = self.meanings[x.shape[0]]
        if x is self.placeholders[x.shape[0]]:
            return meaning
        # The compiler of PyTorch 2.14 applies Python's `abs` without showing it to a mode.
        if not (self.sees_operators and isinstance(meaning, Symbol)):
            raise Untranslatable("torch.compile hides one of its operators")
        return self.writer.unary("abs", meaning)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = f"{function.__name__}", kwargs or {}  # Formatting makes it a constant to torch.compile.
        flat = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, tuple | list) else [arg])]
        self.inputs += [name, *kwargs, *[x.shape if _is_placeholder(x) else x for x in flat]]
        if name in _QUESTIONS and _is_placeholder(args[0]):
            return self._answer(function, args, kwargs)
        if not any(_is_placeholder(x) for x in flat):
            result = function(*args, **kwargs)
            if _is_placeholder(result):
                raise Untranslatable("it uses the shape of an index")
            return result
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
        if (is_method or is_operator) and _is_placeholder(args[0]):  # It works in place.
            self.meanings[args[0].shape[0]] = self.writer.cast(result, args[0].dtype)
            return args[0]
        if is_method:
            raise Untranslatable(f"it applies `{name}` to a captured tensor")
        return self.placeholder(result)

    def _answer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An attribute or a size of the value that a placeholder stands for."""
        meaning = self.meaning(args[0])
        shape = meaning.table.shape[len(meaning.indices) :] if isinstance(meaning, Rows) else ()
        answer = function(args[0].new_empty(()).expand(shape), *args[1:], **kwargs)
        if isinstance(answer, Tensor):
            raise Untranslatable("it takes a tensor from an attribute of an index")
        return answer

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


def _is_placeholder(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 3 and x.shape[1] == 0 and x.shape[2] == 0


def trace(function: Callable[..., Any], sizes: Sequence[int], device: torch.device) -> tuple[Program, list[Any]]:
    """The program of `function` for sizes (batch, heads, L, S), and all the tensors and numbers that it read."""
    tracer = _Tracer(Writer(sizes, device))
    indices = [tracer.placeholder(Symbol(axis, torch.int64, MAX_LENGTH)) for axis in range(4)]
    with tracer:
        if torch.compiler.is_compiling():
            probes = [unary(indices[0]) for unary in (operator.neg, operator.invert)]
            tracer.sees_operators = len(tracer.meanings) == len(indices) + len(probes)
        result = function(*indices)
    inputs, result = [*tracer.inputs, *([] if _is_placeholder(result) else [result])], tracer.meaning(result)
    if not isinstance(result, Symbol | bool):
        raise TypeError(f"it must return one bool, got {'a vector' if isinstance(result, Rows) else repr(result)}")
    return tracer.writer.program(tracer.writer.symbol(result, torch.bool)), inputs
