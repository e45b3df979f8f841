"""A mask function as a short program of scalar steps: its values on PyTorch, and its bounds over whole tiles.

`mask_tracer.py` makes programs, and `mask_kernels.py` runs them inside the kernels. The first four steps are the
indices (batch, head, query, key), and the last is the result. `q - kv < 256` continues

    4: sub int32 (2, 3)      5: number int32, slot 0      6: lt bool (4, 5)

Numbers and tables are arguments at run time, so only a function of another form compiles anew.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .problem import PLAN_TILE, Program

BATCH, HEAD, QUERY, KEY = 1, 2, 4, 8  # the bits of `Step.axes`
PAIR = QUERY | KEY
HIDDEN, FULL, PARTIAL = 0, 1, 2  # the kinds of tile
_EXACT = 2.0**53  # Bounds are float64, which holds integers up to here.


class Step(NamedTuple):
    op: str
    dtype: str  # of the result. The arguments of arithmetic have it too
    value: int  # a "literal" itself, or the slot of a "number" or of the table of a "load"
    axes: int  # the indices that it depends on
    args: tuple[int, ...]  # earlier steps


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "log2": torch.log2,
    "floor": torch.floor,
    "min": torch.minimum,
    "max": torch.maximum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "where": torch.where,
}


def to_text(steps: Sequence[Step]) -> str:
    """A string can be an argument of a PyTorch operator."""
    return ";".join([" ".join([str(x) for x in (*step[:4], *step.args)]) for step in steps])


def steps_of(text: str) -> tuple[Step, ...]:
    lines = [line.split(" ") for line in text.split(";")]
    return tuple([Step(x[0], x[1], int(x[2]), int(x[3]), tuple([int(arg) for arg in x[4:]])) for x in lines])


def axes_of(program: Program) -> int:
    return steps_of(program.text.split(";")[-1])[0].axes


class Evaluation:
    """The values of a program's steps, each computed when it is first asked for, at int32 `indices` that broadcast."""

    def __init__(
        self, steps: Sequence[Step], tables: Sequence[Any], numbers: Sequence[int], indices: Sequence[Tensor]
    ) -> None:
        self.steps, self.tables, self.numbers = steps, tables, numbers
        self._values = dict(enumerate(indices))

    def value(self, number: int) -> Tensor:
        if number not in self._values:
            self._values[number] = self._compute(self.steps[number])
        return self._values[number]

    def _compute(self, step: Step) -> Tensor:
        args, dtype = [self.value(arg) for arg in step.args], getattr(torch, step.dtype)
        if step.op in ("literal", "number"):
            return self._values[0].new_full(
                (), step.value if step.op == "literal" else self.numbers[step.value], dtype=dtype
            )
        if step.op == "load":
            return look_up(self.tables[step.value], args)
        return args[0].to(dtype) if step.op == "cast" else OPERATORS[step.op](*args)


def look_up(table: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """`table[indices]`, which would read an index of no axes on the host."""
    return torch.ops.aten.index.Tensor(table, list(indices)) if indices else table


def bound_tiles(program: Program, indices: Sequence[Tensor]) -> Tensor:
    """The kinds of all tiles, int8 [batch, heads, query tiles, key tiles], without a look at each pair in them.

    This is interval arithmetic. HIDDEN and FULL are certain, and all else is PARTIAL. `indices` are four vectors.
    """
    batch, heads, queries, keys = indices
    grid = batch.view(-1, 1, 1, 1, 1), heads.view(-1, 1, 1, 1), _tiled(queries)[:, None], _tiled(keys)
    steps = steps_of(program.text)
    surely, possibly = _Bounds(Evaluation(steps, program.tables, program.numbers, grid)).of(len(steps) - 1)
    kinds = torch.where(surely, FULL, possibly.to(torch.int8) * PARTIAL)
    return kinds.expand(len(batch), len(heads), len(grid[2]), len(grid[3]))


def _tiled(indices: Tensor) -> Tensor:
    """[tiles, 64]. The last tile is filled with copies of the last index, which change no bound."""
    if padding := -len(indices) % PLAN_TILE:
        indices = torch.cat([indices, indices[-1:].expand(padding)])
    return indices.view(-1, PLAN_TILE)


class _Bounds:
    """Each step's least and greatest value in each tile. For a bool, that is whether it surely and possibly holds.

    A step that depends on only the query or only the key is computed exactly, since that takes linear time.
    """

    def __init__(self, exact: Evaluation) -> None:
        self._exact = exact
        self._known: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, number: int) -> tuple[Tensor, Tensor]:
        if number not in self._known:
            step = self._exact.steps[number]
            if step.dtype.startswith(("float", "bfloat")):  # It may be NaN, which lies in no interval.
                bounds = None
            elif step.axes & PAIR != PAIR:
                low, high = self._exact.value(number).aminmax(dim=-1)
                bounds = (low, high) if step.dtype == "bool" else (low.double(), high.double())
            else:
                bounds = self._combine(step)
            self._known[number] = self._checked(step, bounds)
        return self._known[number]

    def _checked(self, step: Step, bounds: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        """`bounds`, or the widest where there are none, or where the value may have wrapped round or been rounded."""
        dtype, like = getattr(torch, step.dtype), self._exact.value(0)
        if bounds is None:
            ends, kind = ((False, True), dtype) if dtype == torch.bool else ((-torch.inf, torch.inf), torch.float64)
            return like.new_full((), ends[0], dtype=kind), like.new_full((), ends[1], dtype=kind)
        if dtype == torch.bool or (dtype != torch.int64 and step.axes & PAIR != PAIR):
            return bounds
        (low, high), limits = bounds, torch.iinfo(dtype)
        fits = (low >= max(limits.min, 1 - _EXACT)) & (high <= min(limits.max, _EXACT - 1))
        return low.where(fits, -torch.inf), high.where(fits, torch.inf)

    def _combine(self, step: Step) -> tuple[Tensor, Tensor] | None:
        op, args = step.op, [self.of(arg) for arg in step.args]
        if op == "load":
            return self._load(step, args)
        if op == "where":
            (surely, possibly), a, b = args
            low, high = torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])
            return a[0].where(surely, low.where(possibly, b[0])), a[1].where(surely, high.where(possibly, b[1]))
        (a_low, a_high), (b_low, b_high) = args[0], args[-1]
        if op == "cast" and step.dtype != "bool":
            return a_low.double(), a_high.double()
        if op == "cast":
            return (a_low > 0) | (a_high < 0), (a_low != 0) | (a_high != 0)
        if op in ("add", "min", "max") or (op in ("and", "or") and step.dtype == "bool"):  # These rise with both.
            return OPERATORS[op](a_low, b_low), OPERATORS[op](a_high, b_high)
        if op == "sub":
            return a_low - b_high, a_high - b_low
        if op in ("lt", "le"):
            return OPERATORS[op](a_high, b_low), OPERATORS[op](a_low, b_high)
        if op == "eq":
            return (a_high <= b_low) & (b_high <= a_low), (a_low <= b_high) & (b_low <= a_high)
        if op == "not" and step.dtype == "bool":
            return ~a_high, ~a_low
        if op == "mul":
            return torch.stack(torch.broadcast_tensors(*(a * b for a in args[0] for b in args[1]))).aminmax(dim=0)
        return None

    def _load(self, step: Step, args: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Known where a whole tile reads one element, as it does in a table of blocks."""
        table, is_one = self._exact.tables[step.value], args[0][0] == args[0][1]
        for low, high in args[1:]:
            is_one = is_one & (low == high)
        value = look_up(
            table, [low.clamp(-size, size - 1).long() for (low, _), size in zip(args, table.shape, strict=True)]
        )
        if step.dtype == "bool":
            return value & is_one, value | ~is_one
        return value.double().where(is_one, -torch.inf), value.double().where(is_one, torch.inf)
