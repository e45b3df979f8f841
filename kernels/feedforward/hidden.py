"""The hidden layer: the first product with its activation, and the matching product of the backward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div
from fusedformer.kernels.device import kernel_target
from fusedformer.kernels.dropout import keep_tile, open_stream
from fusedformer.kernels.feedforward.activations import activate, activate_with_slope
from fusedformer.kernels.feedforward.gemm import (
    Groups,
    describe,
    launch_gemm,
    load_strided,
    load_vector,
    multiply,
    part_of,
    prefetch,
    store,
    strided,
    sweep,
)
from fusedformer.kernels.feedforward.product import cublas
from fusedformer.kernels.feedforward.tiles import choose
from fusedformer.kernels.opaque import opaque
from fusedformer.kernels.seed import Dropout


class Pair(NamedTuple):
    """Something that the `w_in` branch has, and the gate's counterpart. None is absent or not wanted."""

    main: Tensor | None
    gate: Tensor | None


NEITHER = Pair(None, None)


@opaque("hidden", "pre")
def feed_forward_hidden(
    x: Tensor, weights: Pair, biases: Pair, activation: str, dropout: Dropout, groups: Groups, hidden: Tensor, pre: Pair
) -> None:
    """Fill `hidden` [tokens, hidden] and, for a backward, the pre-activations."""
    step, gated = "forward" if pre.main is None else "saving", weights.gate is not None
    work = describe(step, len(x), (x, *weights, hidden), groups, gated, dropout.seed is not None)
    tile = choose(kernel_target(x), work)
    operands = (x, *weights)
    if not tile.fused:
        assert weights.main is not None
        main = cublas(x, weights.main, biases.main, hidden if pre.main is None else pre.main)
        gate = None if weights.gate is None else cublas(x, weights.gate, biases.gate, pre.gate)
        operands, biases, pre = (main, None, gate), NEITHER, NEITHER
    launch_gemm(hidden_forward, work, tile, operands, (hidden, *pre), (biases, dropout), activation, groups)


@triton.jit(do_not_specialize=["m"])
def hidden_forward(
    x: tl.tuple,
    w_in: tl.tuple,
    w_gate: tl.tuple,
    hidden: tl.tuple,
    pre: tl.tuple,
    pre_gate: tl.tuple,
    biases: tl.tuple,
    dropout: tl.tuple,
    context: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    args = (x, w_in, w_gate), (hidden, pre, pre_gate), biases, dropout
    sweep(_forward_tile, args, context, (m, n, k), cfg)


@triton.jit
def _load_biases(biases: tl.tuple, column: tl.tensor, n: tl.tensor, cfg: tl.constexpr) -> tuple:
    return load_vector(biases.main, column, n, cfg.n), load_vector(biases.gate, column, n, cfg.n)


@triton.jit
def _forward_tile(args: tl.tuple, context: tl.tuple, place: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, outputs, biases, dropout = args
    _, row, column = place
    WIDTH: tl.constexpr = cfg.n // cfg.parts
    # The biases arrive during the product, unless a flattened loop would keep a copy for every stage or planes need
    # the registers.
    EARLY: tl.constexpr = not (cfg.flatten or cfg.split)
    if EARLY:
        bias, gate_bias = _load_biases(biases, column, sizes[1], cfg)
    mains, gates = multiply(operands, context, place, sizes, cfg)
    if dropout.seed is not None:
        stream = open_stream(dropout, 0)
    if not EARLY:
        bias, gate_bias = _load_biases(biases, column, sizes[1], cfg)
    if biases.main is not None:
        mains += bias[None, :].to(tl.float32)
    if biases.gate is not None:
        gates += gate_bias[None, :].to(tl.float32)
    for part in tl.static_range(cfg.parts):
        at = (0, row, column + part * WIDTH)
        main = part_of(mains, part, cfg.parts)
        store(outputs[1], at, sizes, main, cfg)
        if operands[2] is None:
            hidden = activate(main, cfg.activation, cfg.dtype)
        else:
            gate = part_of(gates, part, cfg.parts)
            store(outputs[2], at, sizes, gate, cfg)
            hidden = activate(gate, cfg.activation, cfg.dtype) * main
        if dropout.seed is not None:
            hidden = tl.where(keep_tile(stream, row, at[2], cfg.m, WIDTH, False), hidden * dropout.gain, 0.0)
        store(outputs[0], at, sizes, hidden, cfg)


@opaque("hidden", "d_pre", "d_biases", "d_row_weights")
def feed_forward_hidden_backward(
    d_out: Tensor,
    w_out: Tensor,
    pre: Pair,
    row_weights: Tensor | None,
    activation: str,
    dropout: Dropout,
    groups: Groups,
    hidden: Tensor | None,
    d_pre: Pair,
    d_biases: Pair,
    d_row_weights: Tensor | None,
) -> None:
    """From the output's gradient, fill what is wanted: the hidden layer again, and the gradients at its input.

    `row_weights` [tokens] scale the hidden layer's rows, as a router's do.
    """
    assert pre.main is not None
    tokens, width = pre.main.shape
    operands = (d_out, w_out.mT, None)
    work = describe("backward", tokens, (*operands, pre.main), groups, pre.gate is not None, dropout.seed is not None)
    tile = choose(kernel_target(d_out), work)
    # Each tile writes its own sums, and they are added in a fixed order.
    down, across = (ceil_div(tokens, tile.m), width), (ceil_div(width, tile.n), tokens)
    wanted = [(d_biases.main, down), (d_biases.gate, down), (d_row_weights, across)]
    sums = tuple(None if total is None else d_out.new_empty(shape, dtype=torch.float32) for total, shape in wanted)
    launch_gemm(
        hidden_backward,
        work,
        tile,
        operands if tile.fused else (cublas(d_out, w_out.mT), None, None),
        (hidden, *d_pre),
        ((strided(pre.main), strided(pre.gate)), row_weights, sums, dropout),
        activation,
        groups,
    )
    for (total, _), partial in zip(wanted, sums, strict=True):
        if total is not None and partial is not None:
            total.copy_(partial.sum(0))


@triton.jit(do_not_specialize=["m"])
def hidden_backward(
    d_out: tl.tuple,
    w_out: tl.tuple,
    no_gate: tl.constexpr,
    hidden: tl.tuple,
    d_main: tl.tuple,
    d_gate: tl.tuple,
    pre: tl.tuple,
    row_weights: tl.tensor,
    sums: tl.tuple,
    dropout: tl.tuple,
    context: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    args = (d_out, w_out, no_gate), (hidden, d_main, d_gate), pre, row_weights, sums, dropout
    sweep(_backward_tile, args, context, (m, n, k), cfg)


@triton.jit
def _load_part(pre: tl.tuple, place: tl.tuple, sizes: tl.tuple, PART: tl.constexpr, cfg: tl.constexpr) -> tuple:
    WIDTH: tl.constexpr = cfg.n // cfg.parts
    at = (0, place[1], place[2] + PART * WIDTH)
    tiles: tl.tuple = (load_strided(pre[0], at, sizes, cfg.m, WIDTH),)
    if pre[1] is not None:
        tiles = tiles + (load_strided(pre[1], at, sizes, cfg.m, WIDTH),)
    return tiles


@triton.jit
def _laid_out_like(tile: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`tile` in float32. The choice costs nothing, and stops Triton from computing the activation in two layouts."""
    return tl.where(tl.program_id(0) < 0, other, tile.to(tl.float32))


@triton.jit
def _store_column_sums(sums: tl.tensor, place: tl.tuple, n: tl.tensor, tile: tl.tensor) -> None:
    if sums is not None:
        columns = place[2] + tl.arange(0, tile.shape[1])
        tl.store(sums + tl.cast(place[1] // tile.shape[0], tl.int64) * n + columns, tl.sum(tile, 0), columns < n)


@triton.jit
def _backward_tile(args: tl.tuple, context: tl.tuple, place: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, outputs, pre, row_weights, sums, dropout = args
    row, column, m, n = place[1], place[2], sizes[0], sizes[1]
    WIDTH: tl.constexpr = cfg.n // cfg.parts
    saved: tl.tuple = ()
    for part in tl.static_range(cfg.ahead):  # these arrive during the product
        saved = saved + (_load_part(pre, place, sizes, part, cfg),)
    weight = load_vector(row_weights, row, m, cfg.m)[:, None]
    if cfg.prefetch:
        prefetch(pre[0], place, sizes, cfg)
        prefetch(pre[1], place, sizes, cfg)
    d_hiddens = multiply(operands, context, place, sizes, cfg)[0]
    if dropout.seed is not None:
        stream = open_stream(dropout, 0)
    d_weight = tl.zeros((cfg.m,), tl.float32)
    for part in tl.static_range(cfg.parts):
        at = (0, row, column + part * WIDTH)
        if part + cfg.ahead < cfg.parts:
            saved = saved + (_load_part(pre, place, sizes, part + cfg.ahead, cfg),)
        d_hidden = part_of(d_hiddens, part, cfg.parts)
        main = _laid_out_like(saved[part][0], d_hidden)
        if pre[1] is None:
            hidden, main_slope = activate_with_slope(main, cfg.activation, cfg.dtype)
        else:
            main_slope, gate_slope = activate_with_slope(
                _laid_out_like(saved[part][1], d_hidden), cfg.activation, cfg.dtype
            )
            hidden = main_slope * main
        if dropout.seed is not None:
            kept = tl.where(keep_tile(stream, row, at[2], cfg.m, WIDTH, False), dropout.gain, 0.0)
            hidden, d_hidden = hidden * kept, d_hidden * kept
        if row_weights is not None:
            d_weight += tl.sum(d_hidden * hidden, 1)
            hidden, d_hidden = hidden * weight, d_hidden * weight
        store(outputs[0], at, sizes, hidden, cfg)
        d_main = d_hidden * main_slope
        store(outputs[1], at, sizes, d_main, cfg)
        _store_column_sums(sums[0], at, n, d_main)
        if pre[1] is not None:
            d_gate = d_hidden * main * gate_slope
            store(outputs[2], at, sizes, d_gate, cfg)
            _store_column_sums(sums[1], at, n, d_gate)
    if sums[2] is not None:
        rows = row + tl.arange(0, cfg.m)
        tl.store(sums[2] + tl.cast(column // cfg.n, tl.int64) * m + rows, d_weight, rows < m)
