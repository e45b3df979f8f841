"""Writes PyTorch's operators on scalars as the steps of a `mask_program.py` program, with PyTorch's rules for types."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.runtime.backend import is_strided

from .mask_program import PAIR, Evaluation, Step, look_up, to_text
from .problem import MAX_LENGTH, Numbers, Program, Tables

_INT32 = 2**31 - 1
_POWERS_OF_2 = tuple(2**n for n in range(28))
# PyTorch's names for the steps of two arguments. In `_SWAPPED` the arguments come the other way round.
BINARY = {
    **{name: name for name in ("add", "sub", "mul", "div", "floordiv", "mod", "lt", "le", "eq", "and", "or", "xor")},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "truediv": "div", "true_divide": "div"},
    **{"floor_divide": "floordiv", "remainder": "mod", "minimum": "min", "maximum": "max", "min": "min", "max": "max"},
    **{"clamp_min": "max", "clamp_max": "min", "less": "lt", "less_equal": "le", "lshift": "shl", "rshift": "shr"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"},
    **{"bitwise_left_shift": "shl", "bitwise_right_shift": "shr"},
}
_SWAPPED = {"gt": "lt", "greater": "lt", "ge": "le", "greater_equal": "le"}
_SWAPPED |= {f"r{name}": op for name, op in BINARY.items()}
_ON_INTEGERS = ("floordiv", "mod", "and", "or", "xor", "shl", "shr")
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32, "double": torch.float64}
_FILLS = {"new_ones": 1, "ones_like": 1, "new_zeros": 0, "zeros_like": 0}


class Untranslatable(Exception):
    """The function is valid, as far as is known, but a program has no steps for it."""


class Symbol(NamedTuple):
    """One scalar of the function."""

    step: int
    dtype: torch.dtype  # as the function sees it. An int64 whose magnitude allows it is computed in int32
    magnitude: int  # For an integer, its absolute value is at most this.


class Rows(NamedTuple):
    """A table whose first axes have been indexed, as in `table[b]` on the way to `table[b][q]`."""

    table: Tensor
    indices: tuple[Symbol, ...]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).split(".")[1]


def _magnitude(dtype: torch.dtype) -> int:
    return 1 if dtype == torch.bool else _INT32 if dtype.itemsize <= 4 else 2**63


def _magnitude_of(op: str, a: int, b: int) -> int:
    """A bound on the result of `op`, and on its arguments, from their magnitudes."""
    if op in ("add", "sub"):
        return a + b
    if op in ("and", "or", "xor"):
        return 2 * max(a, b)
    return 2**63 if op == "shl" else max(a, b, a * b if op == "mul" else 0)


class Writer:
    """The steps so far, and the tables and numbers that they read. `sizes` are (batch, heads, L, S)."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.steps = [Step("index", "int32", 0, 2**axis, ()) for axis in range(4)]
        self.tables: list[Tensor] = []
        self.numbers: list[Any] = []  # ints, which are symbolic under a tracer

    def emit(self, op: str, dtype: torch.dtype, args: Sequence[int] = (), value: int = 0) -> int:
        axes = 0
        for arg in args:
            axes |= self.steps[arg].axes
        step = Step(op, _name(dtype), value, axes, tuple(args))
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)

    def step_as(self, x: Symbol, dtype: torch.dtype) -> int:
        return x.step if self.steps[x.step].dtype == _name(dtype) else self.emit("cast", dtype, [x.step])

    def cast(self, x: Any, dtype: torch.dtype) -> Symbol:
        x = self.symbol(x, dtype)
        if x.dtype == dtype or (dtype == torch.int64 and self.steps[x.step].dtype == "int32"):
            return Symbol(x.step, dtype, x.magnitude)
        is_kept = dtype.itemsize >= 4 and not x.dtype.is_floating_point and x.magnitude <= _INT32
        stored = torch.int32 if is_kept and dtype == torch.int64 else dtype
        return Symbol(self.step_as(x, stored), dtype, x.magnitude if is_kept else _magnitude(dtype))

    def literal(self, value: int) -> Symbol:
        return Symbol(self.emit("literal", torch.int32, (), value), torch.int64, abs(value))

    def symbol(self, x: Any, like: torch.dtype) -> Symbol:
        """`x`, or a Python number that meets a value of the dtype `like`."""
        if isinstance(x, Symbol):
            return x
        if isinstance(x, bool):
            return self.cast(self.literal(1 if x else 0), torch.bool)
        is_int, has_slot = isinstance(x, int | torch.SymInt), len(self.numbers) < len(Numbers._fields)
        if is_int and not has_slot and -_INT32 <= x <= _INT32:
            return self.literal(operator.index(x))
        if is_int and -MAX_LENGTH <= x <= MAX_LENGTH:
            self.numbers.append(x)
            return Symbol(self.emit("number", torch.int32, (), len(self.numbers) - 1), torch.int64, MAX_LENGTH)
        dtype = like if like.is_floating_point else torch.float64 if isinstance(x, float) else torch.int64
        return self.load(torch.full((), x, dtype=dtype, device=self.device), [])

    def load(self, table: Tensor, indices: Sequence[Symbol]) -> Symbol:
        if table.is_complex():
            raise Untranslatable("it uses complex numbers")
        self.tables.append(table)
        step = self.emit("load", table.dtype, [index.step for index in indices], len(self.tables) - 1)
        return Symbol(step, table.dtype, _magnitude(table.dtype))

    def binary(self, op: str, a: Any, b: Any) -> Symbol:
        dtype = _common_dtype(a, b)
        dtype = torch.get_default_dtype() if op == "div" and not dtype.is_floating_point else dtype
        if op in ("floordiv", "mod") and type(b) is int:  # A division by a known power of 2 is only a shift.
            powers = [power for power in _POWERS_OF_2 if b == power]
            b = self.literal(powers[0]) if powers else b
        a, b = self.cast(a, dtype), self.cast(b, dtype)
        magnitude = _magnitude_of(op, a.magnitude, b.magnitude)
        if dtype == torch.bool and op in ("and", "or", "xor"):
            exact = dtype
        elif dtype.is_floating_point:
            exact = torch.promote_types(dtype, torch.float32)
        else:
            exact = torch.int64 if dtype == torch.int64 and magnitude > _INT32 else torch.int32
        args = [self.step_as(a, exact), self.step_as(b, exact)]
        if op in ("lt", "le", "eq"):
            return Symbol(self.emit(op, torch.bool, args), torch.bool, 1)
        return self.cast(Symbol(self.emit(op, exact, args), exact, min(magnitude, _magnitude(exact))), dtype)

    def where(self, condition: Any, a: Any, b: Any) -> Symbol:
        dtype = _common_dtype(a, b)
        a, b = self.cast(a, dtype), self.cast(b, dtype)
        magnitude = max(a.magnitude, b.magnitude)
        stored = torch.int32 if dtype == torch.int64 and magnitude <= _INT32 else dtype
        args = [self.cast(condition, torch.bool).step, self.step_as(a, stored), self.step_as(b, stored)]
        return Symbol(self.emit("where", stored, args), dtype, magnitude)

    def absolute(self, x: Symbol) -> Symbol:
        return self.binary("max", x, self.unary("neg", x)) if x.dtype.is_signed else x

    def unary(self, name: str, x: Symbol) -> Symbol | None:
        is_float = x.dtype.is_floating_point
        if name in ("neg", "negative"):
            return self.binary("sub", self.cast(self.literal(0), x.dtype), x)
        if name in ("abs", "absolute"):
            return self.absolute(x)
        if name in ("invert", "bitwise_not") and x.dtype != torch.bool:
            return self.binary("xor", x, -1)
        if name in ("invert", "bitwise_not", "logical_not"):
            return Symbol(self.emit("not", torch.bool, [self.cast(x, torch.bool).step]), torch.bool, 1)
        if name in ("sqrt", "exp", "log", "log2") or (name == "floor" and is_float):
            dtype = x.dtype if is_float else torch.get_default_dtype()
            exact = torch.promote_types(dtype, torch.float32)
            return self.cast(Symbol(self.emit(name, exact, [self.step_as(x, exact)]), exact, 0), dtype)
        if name in _ROUNDINGS:
            return self.rounded(name, x) if is_float else x
        if name == "square":
            return self.binary("mul", x, x)
        if name == "relu":
            return self.binary("max", x, self.cast(self.literal(0), x.dtype))
        if name == "sign":
            zero = self.cast(self.literal(0), x.dtype)
            above, below = (self.cast(self.binary("lt", a, b), torch.int32) for a, b in ((zero, x), (x, zero)))
            return self.cast(self.binary("sub", above, below), x.dtype)
        if name == "isnan":
            return self.unary("logical_not", self.binary("eq", x, x))
        if name in ("pos", "positive", "clone", "detach", "contiguous", "squeeze"):
            return x
        return self.cast(x, _CASTS[name]) if name in _CASTS else None

    def rounded(self, name: str, x: Symbol) -> Symbol:
        """`ceil`, `trunc` or `round` of a float, as a choice between the two whole numbers beside it."""
        zero, one, two = (self.cast(self.literal(n), x.dtype) for n in range(3))
        below: Any = self.unary("floor", x)
        goes_up = self.binary("lt", below, x)
        if name == "trunc":
            goes_up = self.binary("and", goes_up, self.binary("lt", x, zero))
        elif name == "round":  # A tie goes to the even one.
            half: Any = self.binary("div", below, two)
            is_odd = self.binary("lt", self.unary("floor", half), half)
            middle = self.binary("add", below, self.binary("div", one, two))
            is_past = self.where(is_odd, self.binary("le", middle, x), self.binary("lt", middle, x))
            goes_up = self.binary("and", goes_up, is_past)
        return self.where(goes_up, self.binary("add", below, one), below)

    def apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbol | None:
        """PyTorch's operator `name` on symbols and numbers, or None if there are no steps for it."""
        first, dtypes = args[0], [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
        if name in _FILLS and (len(args) == 1 or args[1] == ()) and kwargs.get("size", ()) == ():
            return self.cast(self.literal(_FILLS[name]), dtypes[0] if dtypes else first.dtype)
        if name in ("to", "type", "type_as"):
            dtypes += [x.dtype for x in args[1:] if isinstance(x, Symbol)]
            return self.cast(first, dtypes[0]) if dtypes else first if name == "to" else None
        if name in ("clamp", "clip"):
            limits = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            for limit, op in ("min", "max"), ("max", "min"):
                first = first if limits.get(limit) is None else self.binary(op, first, limits[limit])
            return first
        if name in ("div", "divide") and kwargs.get("rounding_mode") and len(kwargs) == 1:
            name, kwargs = "floordiv" if kwargs["rounding_mode"] == "floor" else "truncdiv", {}
        if kwargs or not all(isinstance(x, Symbol | int | float | torch.SymInt) for x in args):
            return None
        if len(args) == 3:
            if name == "masked_fill":
                return self.where(args[1], self.cast(args[2], first.dtype), first)
            return self.where(*args) if name == "where" else None
        if len(args) == 1:
            return self.unary(name, first)
        if name in ("logical_and", "logical_or", "logical_xor"):
            return self.binary(name.split("_")[1], self.cast(first, torch.bool), self.cast(args[1], torch.bool))
        if name in ("ne", "not_equal"):
            return self.unary("invert", self.binary("eq", *args))
        if name in _SWAPPED or name in BINARY:
            op, (a, b) = (_SWAPPED[name], args[::-1]) if name in _SWAPPED else (BINARY[name], args)
            return None if op in _ON_INTEGERS and _common_dtype(a, b).is_floating_point else self.binary(op, a, b)
        if name in ("truncdiv", "fmod") and not _common_dtype(*args).is_floating_point:
            # Rounding towards zero is rounding down, plus 1 if the quotient is negative and has a remainder.
            down, zero = self.binary("floordiv", *args), self.literal(0)
            is_inexact = self.cast(self.binary("mod", *args), torch.bool)
            quotient = self.binary("add", down, self.binary("and", self.binary("lt", down, zero), is_inexact))
            quotient = self.cast(quotient, down.dtype)
            return quotient if name == "truncdiv" else self.binary("sub", first, self.binary("mul", quotient, args[1]))
        if name == "pow" and not isinstance(args[1], Symbol) and args[1] in (0.5, 2):
            return self.unary("square" if args[1] == 2 else "sqrt", self.cast(first, _common_dtype(*args)))
        return None

    def axes(self, symbols: Sequence[Symbol]) -> int:
        axes = 0
        for x in symbols:
            axes |= self.steps[x.step].axes
        return axes

    def compute_now(self, function: Callable[..., Tensor], symbols: Sequence[Symbol]) -> Symbol:
        """`function` of the symbols' values at every index that they depend on, as a table."""
        own = [axis for axis in range(4) if self.axes(symbols) & 2**axis]
        indices = [torch.empty(0, device=self.device)] * 4
        for place, axis in enumerate(own):
            index = torch.arange(self.sizes[axis], dtype=torch.int32, device=self.device)
            indices[axis] = index.view(-1, *[1] * (len(own) - place - 1))
        values = Evaluation(self.steps, self.tables, self.numbers, indices)
        table = function(*[values.value(x.step) for x in symbols])
        return self.load(table, [Symbol(axis, torch.int64, MAX_LENGTH) for axis in own])

    def index(self, rows: Rows, items: Sequence[Any]) -> Symbol | Rows:
        table, indices = rows.table, list(rows.indices)
        for item in items:
            if type(item) is int or isinstance(item, torch.SymInt):
                table = table.select(len(indices), item)
            elif isinstance(item, Symbol) and item.dtype in (torch.int32, torch.int64) and len(indices) < table.dim():
                if item.step < 4 and table.shape[len(indices)] < self.sizes[item.step]:
                    raise IndexError(
                        f"it indexes an axis of size {table.shape[len(indices)]} up to {self.sizes[item.step] - 1}"
                    )
                indices.append(item)
            else:
                raise Untranslatable("it indexes a tensor by something other than integers")
        if table.device != self.device or not is_strided(table):
            raise Untranslatable(f"it captures a tensor that is not a plain one on {self.device}")
        if len(indices) < table.dim():
            return Rows(table, tuple(indices))
        if table.numel() == 0:  # The kernels would have no element to clamp an index to.
            raise IndexError("it indexes an empty tensor")
        if self.axes(indices) & PAIR == PAIR:
            return self.load(table.detach(), indices)
        return self.compute_now(lambda *values: look_up(table.detach(), values), indices)

    def program(self, result: Symbol) -> Program:
        """The steps that `result` needs."""
        if result.step < 4 or result.dtype != torch.bool:
            raise TypeError(f"it must return a bool, got {result.dtype}")
        needed = [True] * 4 + [False] * (result.step - 4) + [True]
        for number in range(result.step, 3, -1):
            for arg in self.steps[number].args if needed[number] else ():
                needed[arg] = True
        steps: list[Step] = []
        slots: dict[str, list[Any]] = {"load": [], "number": []}
        places = []
        for step, is_needed in zip(self.steps, needed, strict=False):
            places.append(len(steps))
            if is_needed and step.op in slots:
                slots[step.op].append((self.tables if step.op == "load" else self.numbers)[step.value])
            if is_needed:
                value = len(slots[step.op]) - 1 if step.op in slots else step.value
                steps.append(Step(step.op, step.dtype, value, step.axes, tuple([places[arg] for arg in step.args])))
        if len(slots["load"]) > len(Tables._fields):
            raise Untranslatable(f"it reads more than {len(Tables._fields)} tensors")
        return Program.of(to_text(steps), slots["load"], slots["number"])


def _common_dtype(a: Any, b: Any) -> torch.dtype:
    """A Python number changes a tensor's dtype only if it is of a higher kind."""
    if isinstance(a, Symbol) and isinstance(b, Symbol):
        return torch.promote_types(a.dtype, b.dtype)
    dtype = a.dtype if isinstance(a, Symbol) else b.dtype if isinstance(b, Symbol) else torch.bool
    for x in a, b:
        if isinstance(x, float) and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        elif not isinstance(x, Symbol | bool | float) and dtype == torch.bool:
            dtype = torch.int64
    return dtype
