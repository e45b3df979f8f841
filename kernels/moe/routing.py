"""Sorts the router's choices by expert, on the device.

A slot is one choice of one token. With rows padded to 4, the choices [[1, 0], [1, 2]] give

    tokens  0 - - - 0 1 - - 1 - - -     the token in each sorted row, or -1
    experts 0 0 0 0 1 1 1 1 2 2 2 2
    starts  0 4 8 12
    rows    4 0 5 8                     the sorted row of each slot

Buffers have room for the worst case, and kernels stop at the last start. The sort is a counting one: programs count
their own chunks of slots, and then each places its chunk after the earlier ones. Nothing is written twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.gemm.grouped import Groups
from fusedformer.kernels.gemm.tiles import EXPERT_ROWS
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import launch

_BLOCK = tl.constexpr(128)  # slots that are placed together
_MAX_CHUNKS = 128  # every program reads every chunk's counts
_FEW = 512  # up to this many slots, each program counts all of them, which saves a launch


def plan_routes(indices: Tensor, weights: Tensor, experts: int) -> Groups:
    count = indices.numel()
    size = "tiny" if count <= 16 * experts else "small" if count <= 128 * experts else "large"
    padding = EXPERT_ROWS[size]
    capacity = (count + min(count, experts) * (padding - 1)) // padding * padding
    starts, row_experts, tokens, rows = (
        indices.new_empty(shape, dtype=torch.int32) for shape in (experts + 1, capacity, capacity, indices.shape)
    )
    groups = Groups(starts, row_experts, tokens, weights.new_empty(capacity, dtype=torch.float32), rows, size)
    experts_route(indices.contiguous(), weights.contiguous(), groups)
    return groups


@custom_op("groups")
def experts_route(indices: Tensor, weights: Tensor, groups: Groups) -> None:
    assert groups.starts is not None
    experts, count, device = len(groups.starts) - 1, indices.numel(), indices.device
    chunk = ceil_div(count, _MAX_CHUNKS * _BLOCK.value) * _BLOCK.value
    chunks, bins = ceil_div(count, chunk), max(next_power_of_2(experts), 32)
    histograms = None
    if count > _FEW:
        histograms = indices.new_empty((chunks, bins), dtype=torch.int32)
        launch(count_chunks, chunks, device, indices, histograms, count, chunk, experts, bins)
    sizes = (count, chunk, experts, indices.shape[1], bins, EXPERT_ROWS[groups.size])
    launch(route, max(chunks, experts), device, indices, weights, histograms, groups.tensors(), *sizes)


@triton.jit
def _load_experts(indices: tl.tensor, slots: tl.tensor, end: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """The expert of each slot before `end`, or -1."""
    index = tl.load(indices + slots, slots < end, -1)
    return tl.where((index >= 0) & (index < experts), index, -1).to(tl.int32)


@triton.jit
def _count(indices: tl.tensor, start: tl.tensor, end: tl.tensor, experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """[BINS]: how many slots of a range each expert has."""
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(start, end, _BLOCK):
        expert = _load_experts(indices, first + tl.arange(0, _BLOCK), end, experts)
        counts += tl.histogram(expert, BINS, expert >= 0)
    return counts


@triton.jit(do_not_specialize=["count"])
def count_chunks(
    indices: tl.tensor,
    histograms: tl.tensor,
    count: tl.tensor,
    chunk: tl.tensor,
    experts: tl.tensor,
    BINS: tl.constexpr,
) -> None:
    """The histogram pass of the counting sort: `indices` [count] -> `histograms` [chunks, BINS]."""
    start = tl.program_id(0) * chunk
    counts = _count(indices, start, tl.minimum(start + chunk, count), experts, BINS)
    tl.store(histograms + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _add_counts(histograms: tl.tensor, chunks: tl.tensor, BINS: tl.constexpr) -> tuple:
    """[BINS] twice: the sum over the chunks before this program's, and over all."""
    HEIGHT: tl.constexpr = max(4096 // BINS, 1)
    before, total = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, chunks, HEIGHT):
        chunk = first + tl.arange(0, HEIGHT)[:, None]
        counts = tl.load(histograms + chunk * BINS + tl.arange(0, BINS)[None, :], chunk < chunks, 0)
        before += tl.sum(tl.where(chunk < tl.program_id(0), counts, 0), 0)
        total += tl.sum(counts, 0)
    return before, total


@triton.jit(do_not_specialize=["count"])
def route(
    indices: tl.tensor,
    weights: tl.tensor,
    histograms: tl.tensor,
    groups: tl.tuple,
    count: tl.tensor,
    chunk: tl.tensor,
    experts: tl.tensor,
    choices: tl.tensor,
    BINS: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:
    """The counting sort's scatter: `indices` [count] -> `groups`. Program i pads expert i and places chunk i."""
    starts, row_experts, tokens, row_weights, rows = groups
    program = tl.program_id(0)
    start = tl.minimum(program, tl.cdiv(count, chunk)) * chunk
    if histograms is None:
        before = _count(indices, 0, tl.minimum(start, count), experts, BINS)
        total = before + _count(indices, start, count, experts, BINS)
    else:
        before, total = _add_counts(histograms, tl.cdiv(count, chunk), BINS)
    padded = (total + (PADDING - 1)) // PADDING * PADDING
    firsts = tl.cumsum(padded, 0) - padded

    if program < experts:
        filled = tl.sum(tl.where(tl.arange(0, BINS) == program, firsts + total, 0))
        end, spare = tl.cdiv(filled, PADDING) * PADDING, filled + tl.arange(0, PADDING)
        tl.store(row_experts + spare, program, spare < end)
        tl.store(tokens + spare, -1, spare < end)
        tl.store(row_weights + spare, 0.0, spare < end)
        tl.store(starts + program + 1, end)
        tl.store(starts, 0, program == 0)

    free, lanes = firsts + before, tl.arange(0, _BLOCK)  # each expert's next row
    for first in range(start, tl.minimum(start + chunk, count), _BLOCK):
        slot = first + lanes
        expert = _load_experts(indices, slot, count, experts)
        weight, named = tl.load(weights + slot, slot < count, 0.0).to(tl.float32), expert >= 0
        ahead = (expert[:, None] == expert[None, :]) & (lanes[:, None] < lanes[None, :])
        row = tl.gather(free, tl.maximum(expert, 0), 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(rows + slot, tl.where(named, row, -1), slot < count)
        tl.store(row_experts + row, expert, named)
        tl.store(tokens + row, slot // choices, named)
        tl.store(row_weights + row, weight, named)
        free += tl.histogram(expert, BINS, named)
