"""Moves values between the tokens' order and the experts' sorted rows, which `routing.py` describes."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div
from fusedformer.kernels.feedforward.activations import away_from_zero
from fusedformer.kernels.feedforward.gemm import Groups
from fusedformer.kernels.feedforward.tiles import EXPERT_ROWS
from fusedformer.kernels.launch import launch
from fusedformer.kernels.opaque import opaque


def sorted_rows(x: Tensor, groups: Groups, weighted: bool = False) -> Tensor:
    """Each token's row of `x` in each of its sorted rows, times the router's weight if `weighted`. Padding is 0."""
    assert groups.tokens is not None
    out = x.new_empty((groups.tokens.shape[0], x.shape[1]))
    experts_spread(x, groups, weighted, out)
    return out


@opaque("out")
def experts_spread(x: Tensor, groups: Groups, weighted: bool, out: Tensor) -> None:
    assert groups.starts is not None and groups.rows is not None
    (tokens, width), experts = x.shape, len(groups.starts) - 1
    weights = groups.weights if weighted else None
    arguments = (x, x.stride(), groups.starts, groups.tokens, groups.rows, weights, out, experts, width)
    programs = (experts + tokens) * ceil_div(width, 1024)
    launch(spread_rows, programs, x.device, *arguments, groups.rows.shape[1], EXPERT_ROWS[groups.size], 1024)


@triton.jit
def spread_rows(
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
    """A program takes C columns of an expert's padding, or of a token, which is read once."""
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


@opaque("out")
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


def add_row_shares(shares: Tensor, groups: Groups, weighted: bool, out: Tensor) -> None:
    """Set each slot of `out` to the sum of its sorted row's `shares` [count, sorted rows], or to 0.

    If the shares came from `weighted` rows, the weight is divided out.
    """
    slots, weights = out.numel(), groups.weights if weighted else None
    launch(
        sum_row_shares, ceil_div(slots, 128), out.device, shares, groups.rows, weights, out, slots, *shares.shape, 128
    )


@triton.jit(do_not_specialize=["slots"])
def sum_row_shares(
    shares: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + slot, slot < slots, -1)
    total = tl.zeros((BLOCK,), tl.float32)
    for share in range(count):
        total += tl.load(shares + tl.cast(share, tl.int64) * capacity + row, row >= 0, 0.0)
    if row_weights is not None:
        total /= _load_weights(row_weights, row)
    tl.store(out + slot, total.to(out.dtype.element_ty), slot < slots)
