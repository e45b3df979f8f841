"""Attention's two matrix products. An operand is `(tile,)` or, by the hi/lo split of float32, `(high, low, scale)`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.hi_lo import split_rows
from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.launch import launch

from .configs import block_dim, is_split
from .memory import load_rows, row_pointers, store_rows
from .params import view
from .problem import Problem

_ROWS = tl.constexpr(32)


@triton.jit
def operand(tile: tl.tensor, cfg: tl.constexpr) -> tuple:
    return split_rows(tile) if cfg.split else (tile,)


@triton.jit
def _three_products(a: tl.tuple, b: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    # Tensor cores truncate as they accumulate: start from zero, with the small terms.
    small = tl.dot(a[1 - FIRST], b[FIRST], tl.dot(a[FIRST], b[1 - FIRST]))
    return tl.dot(a[0], b[0], small) * a[2][:, None]


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """a @ b.T"""
    if cfg.split:
        # A transposed tile adds the same terms in the same order, and so repeats the forward's scores.
        products = _three_products(a, (tl.trans(b[0]), tl.trans(b[1])), 1 if cfg.by_key else 0) * b[2][None, :]
    else:
        products = tl.dot(a[0], tl.trans(b[0]), input_precision=cfg.precision)
    return products


@triton.jit
def add_weighted(acc: tl.tensor, weights: tl.tensor, b: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """acc + weights @ b, for float32 `weights`."""
    if cfg.split:
        acc += _three_products(split_rows(weights * b[2][None, :]), b, 0)
    else:
        acc = tl.dot(weights.to(b[0].dtype), b[0], acc, input_precision=cfg.precision)
    return acc


def for_streaming(problem: Problem, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Streamed float32 tensors are split once beforehand, rather than in every program that reads them."""
    return (split_operand(first), split_operand(second)) if is_split(problem) else (first, second)


def split_operand(x: Tensor) -> Tensor:
    """float16 [batch, heads, length, 2 * block + 16]: a row's high part, its low part, and its float32 scale."""
    batch, heads, length, dim = x.shape
    block = block_dim(dim)
    parts = x.new_empty((batch, heads, length, 2 * block + 16), dtype=torch.float16)
    programs = batch * heads * ceil_div(length, _ROWS.value)
    launch(
        split_streamed,
        programs,
        x.device,
        view(x),
        view(parts),
        no_specialize(heads),
        no_specialize(length),
        dim,
        block,
    )
    return parts


@triton.jit
def split_streamed(
    x: tl.tuple, parts: tl.tuple, heads: tl.tensor, length: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The hi/lo split of 32 rows: `x` [batch, heads, length, DIM] -> `parts` [batch, heads, length, 2 * BLOCK + 16]."""
    heads, length = decode(heads), decode(length)
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, rows = tile // tl.cdiv(length, _ROWS), tile % tl.cdiv(length, _ROWS) * _ROWS + tl.arange(0, _ROWS)[:, None]
    high, low, scale = split_rows(load_rows(row_pointers(x, batch, head, rows), rows < length, DIM, BLOCK))
    pointers = row_pointers(parts, batch, head, rows)
    store_rows(pointers, rows < length, high, BLOCK)
    store_rows(pointers + BLOCK, rows < length, low, BLOCK)
    tl.store((pointers + 2 * BLOCK).to(tl.pointer_type(tl.float32)), scale[:, None], mask=rows < length)
