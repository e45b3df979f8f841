"""Splits the float32 tensors that a kernel visits once beforehand, rather than in every program that reads them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, pin
from fusedformer.kernels.float_split import split_rows
from fusedformer.kernels.launch import launch

from .configs import block_dim, is_split
from .memory import load_rows, row_pointers, store_rows
from .problem import Problem
from .signature import view

_ROWS = tl.constexpr(32)


def for_visits(problem: Problem, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return (_split(first), _split(second)) if is_split(problem) else (first, second)


def _split(x: Tensor) -> Tensor:
    """float16 [batch, heads, length, 2 * block + 16]: a row's high part, its low part, and its float32 scale."""
    batch, heads, length, dim = x.shape
    block = block_dim(dim)
    parts = x.new_empty((batch, heads, length, 2 * block + 16), dtype=torch.float16)
    programs = batch * heads * ceil_div(length, _ROWS.value)
    launch(split_visited, programs, x.device, view(x), view(parts), pin(heads), pin(length), dim, block)
    return parts


@triton.jit
def split_visited(
    x: tl.tuple, parts: tl.tuple, heads: tl.tensor, length: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    heads, length = heads >> 2, length >> 2
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, rows = tile // tl.cdiv(length, _ROWS), tile % tl.cdiv(length, _ROWS) * _ROWS + tl.arange(0, _ROWS)[:, None]
    high, low, scale = split_rows(load_rows(row_pointers(x, batch, head, rows), rows < length, DIM, BLOCK))
    pointers = row_pointers(parts, batch, head, rows)
    store_rows(pointers, rows < length, high, BLOCK)
    store_rows(pointers + BLOCK, rows < length, low, BLOCK)
    tl.store((pointers + 2 * BLOCK).to(tl.pointer_type(tl.float32)), scale[:, None], mask=rows < length)
