"""Sorts tokens by expert and brings the results back, all on the device.

A slot is one choice of one token. With rows padded to 4, the choices [[1, 0], [1, 2]] give

    slots   1 - - - 0 2 - - 3 - - -     the slot in each sorted row, or -1
    owners  0 0 0 0 1 1 1 1 2 2 2 2
    starts  0 4 8 12
    rows    4 0 5 8                     the sorted row of each slot

Buffers have room for the worst case, and kernels stop at the last start.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.feedforward.gemm import Groups
from fusedformer.kernels.feedforward.tiles import EXPERT_ROWS
from fusedformer.kernels.launch import launch
from fusedformer.kernels.opaque import opaque


class Routes(NamedTuple):
    groups: Groups
    slots: Tensor  # int32 [sorted rows]
    row_weights: Tensor  # float32 [sorted rows]; 0 for padding
    rows: Tensor  # int32 [tokens, choices]; -1 where the index names no expert


def plan_routes(indices: Tensor, weights: Tensor, experts: int) -> Routes:
    count = indices.numel()
    size = "tiny" if count <= 16 * experts else "small" if count <= 128 * experts else "large"
    padding = EXPERT_ROWS[size]
    capacity = (count + torch.sym_min(count, experts) * (padding - 1)) // padding * padding
    starts, owners, slots, rows = (
        indices.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, capacity, capacity, indices.shape)
    )
    routes = Routes(Groups(starts, owners, size), slots, weights.new_empty(capacity, dtype=torch.float32), rows)
    experts_route(indices.contiguous(), weights.contiguous(), routes)
    return routes


@opaque("routes")
def experts_route(indices: Tensor, weights: Tensor, routes: Routes) -> None:
    (starts, owners, size), *outputs = routes
    assert starts is not None
    experts, count = len(starts) - 1, indices.numel()
    block, warps = (256, 2) if count <= 1024 else (4096, 16)
    arguments = (indices, weights, starts, owners, *outputs, count, experts, EXPERT_ROWS[size])
    launch(route, experts, indices.device, *arguments, max(next_power_of_2(experts), 32), block, warps=warps)


@triton.jit(do_not_specialize=["count"])
def route(
    indices: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    row_weights: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    PADDING: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program places one expert's slots, in their order."""
    expert = tl.program_id(0)
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, count, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        index = tl.load(indices + slot, slot < count, -1)
        counts += tl.histogram(index.to(tl.int32), BINS, (index >= 0) & (index < expert))
    start = tl.sum((counts + (PADDING - 1)) // PADDING * PADDING)
    end = start
    for first in range(0, count, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        index = tl.load(indices + slot, slot < count, -1)
        mine = index == expert
        row = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(slots + row, slot, mine)
        stray = (slot < tl.where(expert == 0, count, 0)) & ((index < 0) | (index >= experts))
        tl.store(rows + slot, tl.where(mine, row, -1), mine | stray)
        end += tl.sum(mine.to(tl.int32))
    padded_end = tl.cdiv(end, PADDING) * PADDING
    tl.debug_barrier()  # other threads wrote the slots that are read below
    for first in range(start, padded_end, BLOCK):
        row = first + tl.arange(0, BLOCK)
        slot = tl.load(slots + row, row < end, 0)
        tl.store(row_weights + row, tl.load(weights + slot, row < end, 0.0).to(tl.float32), row < padded_end)
        tl.store(owners + row, expert, row < padded_end)
        tl.store(slots + row, -1, (row >= end) & (row < padded_end))
    tl.store(starts + expert + 1, padded_end)
    tl.store(starts, 0, expert == 0)


@opaque("out")
def experts_gather(x: Tensor, routes: Routes, out: Tensor) -> None:
    """Copy each token's row of `x` to its sorted rows, and zero the padding."""
    assert routes.groups.starts is not None
    width, in_use = x.shape[1], routes.groups.starts[-1:]
    programs = len(out) // 8 * ceil_div(width, 512)
    launch(
        gather_rows, programs, x.device, x, x.stride(), routes.slots, in_use, out, routes.rows.shape[1], width, 8, 512
    )


@triton.jit
def gather_rows(
    x: tl.tensor,
    strides: tl.tuple,
    slots: tl.tensor,
    rows_in_use: tl.tensor,
    out: tl.tensor,
    choices: tl.tensor,
    width: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, C)
    first = tl.program_id(0) // blocks * R
    if first < tl.load(rows_in_use):
        rows = (first + tl.arange(0, R)[:, None]).to(tl.int64)
        columns = (tl.program_id(0) % blocks * C + tl.arange(0, C)[None, :]).to(tl.int64)
        slot = tl.load(slots + rows)
        token = (slot // choices).to(tl.int64)
        values = tl.load(x + token * strides[0] + columns * strides[1], (slot >= 0) & (columns < width), 0.0)
        tl.store(out + rows * width + columns, values, columns < width)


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


def add_row_shares(shares: Tensor, rows: Tensor, out: Tensor) -> None:
    """Set each slot of `out` to the sum of its sorted row's column of `shares` [count, sorted rows], or to 0."""
    slots = rows.numel()
    launch(sum_row_shares, ceil_div(slots, 128), out.device, shares, rows, out, slots, *shares.shape, 128)


@triton.jit(do_not_specialize=["slots"])
def sum_row_shares(
    shares: tl.tensor,
    rows: tl.tensor,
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
    tl.store(out + slot, total.to(out.dtype.element_ty), slot < slots)
