"""From a chunk's hidden states to its losses and the gradient of its logits.

The logits are rounded to the operands' dtype before anything reads them, as a Linear's are. Otherwise the stored ones
would not add up to the row's sum, and a probability near 1 would be off by their rounding.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.exp import LOG2_E, tanh
from fusedformer.kernels.gemm.mainloop import for_each_tile, load_vector, mainloop, part_of, store

COLUMNS = tl.constexpr(128)  # of one program of `loss_gradient`; a row of logits is padded to a multiple of this
STATISTICS_ROWS = tl.constexpr(16)
_GRADIENT_ROWS, _SUBTILES = tl.constexpr(32), tl.constexpr(128)
_LOWEST = tl.constexpr(-3.0e38)  # the maximum of a subtile that is all -inf, which would otherwise give NaN


class Transform(NamedTuple):
    scale: float | None
    softcap: float | None


class Coefficients(NamedTuple):
    """float32 [rows] each. A logit's gradient is `mass * exp(logit - row_max) - hard * is_label - soft * weight`."""

    row_max: Tensor
    mass: Tensor
    hard: Tensor
    soft: Tensor


@triton.jit
def _transformed(stored: tl.tensor, transform: tl.tuple) -> tuple:
    """float32 logits, and the soft cap's slope. Without a cap the second means nothing."""
    logits = stored.to(tl.float32)
    if transform.scale is not None:
        logits *= transform.scale
    slope = logits
    if transform.softcap is not None:
        squashed = tanh(logits * (1.0 / transform.softcap))
        logits, slope = squashed * transform.softcap, 1.0 - squashed * squashed
    return logits, slope


@triton.jit(do_not_specialize=["m"])
def loss_logits(
    x: tl.tuple,
    weight: tl.tuple,
    no_gate: tl.constexpr,
    out: tl.tuple,
    bias: tl.tensor,
    smoothed: tl.tensor,
    transform: tl.tuple,
    partials: tl.tensor,
    loop: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """A GEMM with the softmax's statistics as its epilogue: `x` [m, k], `weight` [n, k] -> logits `out` [m, n].

    `partials` [2 or 3, subtiles, m] takes each subtile's maximum, its sum of exponentials and, with label smoothing,
    its sum of logits times the class weights `smoothed` [n].
    """
    for_each_tile(_logits_tile, ((x, weight, no_gate), out, bias, smoothed, transform, partials), loop, (m, n, k), cfg)


@triton.jit
def _logits_tile(args: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, out, bias, smoothed, transform, partials = args
    row, m, n = coord[1], sizes[0], sizes[1]
    WIDTH: tl.constexpr = cfg.n // cfg.parts
    products, _ = mainloop(operands, loop, coord, sizes, cfg)
    plane = tl.cast(tl.cdiv(n, cfg.n) * cfg.parts, tl.int64) * m
    for part in tl.static_range(cfg.parts):
        column, product = coord[2] + part * WIDTH, part_of(products, part, cfg.parts)
        if bias is not None:
            product += load_vector(bias, column, n, WIDTH)[None, :].to(tl.float32)
        stored = product.to(cfg.dtype)
        store(out, (0, row, column), (m, tl.cdiv(n, 16) * 16), stored, cfg)  # Whole vectors fit in the padding.
        logits, _ = _transformed(stored, transform)
        target = partials + tl.cast(column // WIDTH, tl.int64) * m + row + tl.arange(0, cfg.m)
        if smoothed is not None:
            tl.store(target + 2 * plane, tl.sum(logits * load_vector(smoothed, column, n, WIDTH)[None, :], 1))
        logits = tl.where(tl.arange(0, WIDTH)[None, :] < n - column, logits, float("-inf"))
        top = tl.maximum(tl.max(logits, 1), _LOWEST)
        tl.store(target, top)
        tl.store(target + plane, tl.sum(tl.exp2((logits - top[:, None]) * LOG2_E), 1))


@triton.jit(do_not_specialize=["m"])
def loss_statistics(
    logits: tl.tensor,
    partials: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    live: tl.tensor,
    class_weight: tl.tensor,
    class_total: tl.tensor,
    smoothing: tl.tensor,
    transform: tl.tuple,
    losses: tl.tensor,
    coefficients: tl.tuple,
    m: tl.tensor,
    subtiles: tl.tensor,
    row_stride: tl.tensor,
    vocabulary: tl.tensor,
) -> None:
    """Joins `partials` [2 or 3, subtiles, m] by the online softmax, into `losses` [m] and `coefficients`."""
    if tl.program_id(0) * STATISTICS_ROWS < tl.load(live):
        rows = tl.program_id(0) * STATISTICS_ROWS + tl.arange(0, STATISTICS_ROWS)
        plane = tl.cast(subtiles, tl.int64) * m
        row_max = tl.full((STATISTICS_ROWS,), _LOWEST, tl.float32)
        row_sum = tl.zeros((STATISTICS_ROWS,), tl.float32)
        weighted = tl.zeros((STATISTICS_ROWS,), tl.float32)
        for start in range(0, subtiles, _SUBTILES):
            index = start + tl.arange(0, _SUBTILES)[:, None]
            source, inside = partials + index.to(tl.int64) * m + rows[None, :], index < subtiles
            tops = tl.load(source, inside, _LOWEST)
            new_max = tl.maximum(row_max, tl.max(tops, 0))
            terms = tl.load(source + plane, inside, 0.0) * tl.exp(tops - new_max[None, :])
            row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(terms, 0)
            row_max = new_max
            if smoothing is not None:
                weighted += tl.sum(tl.load(source + 2 * plane, inside, 0.0), 0)

        label, factor = tl.load(labels + rows), tl.load(factors + rows)
        chosen, _ = _transformed(tl.load(logits + rows.to(tl.int64) * row_stride + label), transform)
        hard = tl.full((STATISTICS_ROWS,), 1.0, tl.float32) if class_weight is None else tl.load(class_weight + label)
        if smoothing is not None:
            hard *= 1.0 - smoothing
        loss, mass = hard * (row_max - chosen + tl.log(row_sum)), hard
        if smoothing is not None:
            share, total = smoothing / vocabulary, tl.load(class_total)
            loss += (total * (row_max + tl.log(row_sum)) - weighted) * share
            mass += total * share
            tl.store(coefficients.soft + rows, factor * share)
        tl.store(losses + rows, loss)
        tl.store(coefficients.row_max + rows, row_max)
        tl.store(coefficients.mass + rows, factor * mass / row_sum)
        tl.store(coefficients.hard + rows, factor * hard)


@triton.jit
def loss_gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    live: tl.tensor,
    smoothed: tl.tensor,
    transform: tl.tuple,
    coefficients: tl.tuple,
    d_bias: tl.tensor,
    row_stride: tl.tensor,
    vocabulary: tl.tensor,
) -> None:
    """Overwrites `logits` [live, vocabulary] with their gradient, and adds its columns' sums to `d_bias`.

    A program takes one band of columns. The programs of a band take turns with its rows, and each has its own row of
    `d_bias` [programs of a band, vocabulary], so the sums need no atomics.
    """
    bands = row_stride // COLUMNS
    turn, turns, first = tl.program_id(0) // bands, tl.num_programs(0) // bands, tl.program_id(0) % bands * COLUMNS
    columns = first + tl.arange(0, COLUMNS)
    class_weight = load_vector(smoothed, first, vocabulary, COLUMNS)[None, :]
    sums = tl.zeros((_GRADIENT_ROWS, COLUMNS), tl.float32)
    for start in tl.range(turn * _GRADIENT_ROWS, tl.load(live), turns * _GRADIENT_ROWS, num_stages=3):
        rows = start + tl.arange(0, _GRADIENT_ROWS)[:, None]
        tile = logits + rows.to(tl.int64) * row_stride + columns[None, :]  # Nothing reads the padding's columns later.
        values, slope = _transformed(tl.load(tile), transform)
        row_max, mass = tl.load(coefficients.row_max + rows), tl.load(coefficients.mass + rows)
        gradient = tl.exp2((values - row_max) * LOG2_E) * mass
        is_label = columns[None, :] == tl.load(labels + rows).to(tl.int32)
        gradient -= tl.where(is_label, tl.load(coefficients.hard + rows), 0.0)
        if smoothed is not None:
            gradient -= tl.load(coefficients.soft + rows) * class_weight
        if transform.softcap is not None:
            gradient *= slope
        tl.store(tile, gradient.to(logits.dtype.element_ty))
        if d_bias is not None:
            sums += gradient
    if d_bias is not None:
        d_bias += turn * vocabulary
        total = load_vector(d_bias, first, vocabulary, COLUMNS) + tl.sum(sums, 0)
        tl.store(d_bias + columns, total, columns < vocabulary)
