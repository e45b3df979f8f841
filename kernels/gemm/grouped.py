"""The rows of a grouped GEMM: tokens sorted by expert, and the kernels that permute them there and back."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import launch

from .tiles import EXPERT_ROWS

_LEAST_FACTOR = tl.constexpr(2.0**-64)


class Groups(NamedTuple):
    """Zero rows pad each expert's rows to whole tiles. `moe/routing.py` fills these, and has an example."""

    starts: Tensor | None = None  # int32 [experts + 1]: each expert's first row, then the number of rows in use
    row_experts: Tensor | None = None  # int32 [rows]
    tokens: Tensor | None = None  # int32 [rows]: each row's token; -1 for padding
    weights: Tensor | None = None  # float32 [rows]: the routing weights; 0 for padding
    rows: Tensor | None = None  # int32 [tokens, choices]: each choice's row; -1 where the index names no expert
    size: str = ""  # the size class that set the padding

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.starts, self.row_experts, self.tokens, self.weights, self.rows


UNGROUPED = Groups()


@triton.jit
def away_from_zero(factor: tl.tensor) -> tl.tensor:
    """For a factor that the backward divides out again: exactly 0 would erase the other one."""
    return tl.where(tl.abs(factor) < _LEAST_FACTOR, _LEAST_FACTOR, factor)


def sorted_rows(x: Tensor, groups: Groups, weighted: bool = False) -> Tensor:
    """Each token's row of `x` in each of its sorted rows, times the router's weight if `weighted`. Padding is 0."""
    assert groups.tokens is not None
    out = x.new_empty((groups.tokens.shape[0], x.shape[1]))
    experts_permute(x, groups, weighted, out)
    return out


@custom_op("out")
def experts_permute(x: Tensor, groups: Groups, weighted: bool, out: Tensor) -> None:
    assert groups.starts is not None and groups.rows is not None
    (tokens, width), experts = x.shape, len(groups.starts) - 1
    weights = groups.weights if weighted else None
    arguments = (x, x.stride(), groups.starts, groups.tokens, groups.rows, weights, out, experts, width)
    programs = (experts + tokens) * ceil_div(width, 1024)
    launch(permute_rows, programs, x.device, *arguments, groups.rows.shape[1], EXPERT_ROWS[groups.size], 1024)


@triton.jit
def permute_rows(
    x: tl.tensor,
    strides: tl.tuple,
    starts: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    CHOICES: tl.constexpr,
    PADDING: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A scatter: `x` [tokens, width] -> `out` [rows, width]. A program takes C columns of a token or of padding."""
    blocks = tl.cdiv(width, C)
    index = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * C + tl.arange(0, C)
    if index < experts:
        end = tl.load(starts + index + 1)
        last_rows = end - PADDING + tl.arange(0, PADDING)
        spare = tl.load(tokens + last_rows, last_rows >= tl.load(starts + index), 0) < 0
        for padding in range(end - tl.sum(spare.to(tl.int32)), end):
            tl.store(out + tl.cast(padding, tl.int64) * width + columns, 0.0, columns < width)
    else:
        token = index - experts
        values = tl.load(x + token * strides[0] + columns.to(tl.int64) * strides[1], columns < width, 0.0)
        # All the loads come first: the compiler would not move one past a store.
        targets: tl.tuple = ()
        for choice in tl.static_range(CHOICES):
            row = tl.load(rows + token * CHOICES + choice)
            targets = targets + ((row, 1.0 if row_weights is None else _load_weights(row_weights, row)),)
        for choice in tl.static_range(CHOICES):
            row, weight = targets[choice]
            copy = values if row_weights is None else (values.to(tl.float32) * weight).to(values.dtype)
            tl.store(out + row.to(tl.int64) * width + columns, copy, columns < tl.where(row >= 0, width, 0))


@triton.jit
def _load_weights(row_weights: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The router's weights, fit to be divided out again."""
    return away_from_zero(tl.load(row_weights + rows, rows >= 0, 0.0))


def combined_rows(y: Tensor, second: Tensor | None, rows: Any, row_weights: Tensor | None) -> Tensor:
    out = y.new_empty((rows.shape[0], y.shape[1]))
    experts_combine(y, second, rows, row_weights, out)
    return out


@custom_op("out")
def experts_combine(y: Tensor, second: Tensor | None, rows: Tensor, row_weights: Tensor | None, out: Tensor) -> None:
    """Sum each token's sorted rows of `y + second` in the order of its choices, weighted if there are weights."""
    (tokens, choices), width = rows.shape, out.shape[1]
    programs = tokens * ceil_div(width, 1024)
    launch(combine_rows, programs, y.device, y, second, rows, row_weights, out, width, choices, 1024)


@triton.jit
def combine_rows(
    y: tl.tensor,
    second: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHOICES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A gather and a weighted sum: `y` [rows, width] -> `out` [tokens, width]. A program takes C columns of a token."""
    blocks = tl.cdiv(width, C)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * C + tl.arange(0, C)
    total = tl.zeros((C,), tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=min(CHOICES, 8)):
        row = tl.load(rows + token * CHOICES + choice).to(tl.int64)
        present = columns < tl.where(row >= 0, width, 0)
        values = tl.load(y + row * width + columns, present, 0.0).to(tl.float32)
        if second is not None:
            values += tl.load(second + row * width + columns, present, 0.0).to(tl.float32)
        if row_weights is not None:
            values *= tl.load(row_weights + row, row >= 0, 0.0)
        total += values
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)


def add_row_partials(partials: Tensor, groups: Groups, weighted: bool, out: Tensor) -> None:
    """Set each slot of `out` to the sum of its sorted row's `partials` [count, sorted rows], or to 0.

    If the partials came from `weighted` rows, the weight is divided out.
    """
    slots, weights = out.numel(), groups.weights if weighted else None
    launch(
        sum_row_partials,
        ceil_div(slots, 128),
        out.device,
        partials,
        groups.rows,
        weights,
        out,
        slots,
        *partials.shape,
        128,
    )


@triton.jit(do_not_specialize=["slots"])
def sum_row_partials(
    partials: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A gather and a sum in fixed order: `partials` [count, capacity] -> `out` [slots], one for each choice."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + slot, slot < slots, -1)
    total = tl.zeros((BLOCK,), tl.float32)
    for partial in range(count):
        total += tl.load(partials + tl.cast(partial, tl.int64) * capacity + row, row >= 0, 0.0)
    if row_weights is not None:
        total /= _load_weights(row_weights, row)
    tl.store(out + slot, total.to(out.dtype.element_ty), slot < slots)
