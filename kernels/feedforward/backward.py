"""The backward of the hidden layer: the product with `w_out`, then the activation's derivative.

`hidden.py` lists what the forward saved for it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.partials import add_partials
from fusedformer.kernels.gemm.grouped import Groups, add_row_partials
from fusedformer.kernels.gemm.launcher import Activation, classify, launch_gemm, strided
from fusedformer.kernels.gemm.low_rank import adapted_matmul
from fusedformer.kernels.gemm.mainloop import for_each_tile, load_strided, load_vector, mainloop, part_of, store
from fusedformer.kernels.gemm.operands import NO_TERM, LowRank
from fusedformer.kernels.gemm.tiles import choose
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target

from .activations import activate_with_gain, silu_with_relative_slope
from .hidden import Pair


class _Partials(NamedTuple):
    main: Tensor | None  # float32 [row tiles, hidden], for the bias of `w_in`
    gate: Tensor | None
    rows: Tensor | None  # float32 [column subtiles, tokens], for the routing weights


@custom_op("hidden", "d_pre", "d_biases", "d_weights")
def feed_forward_hidden_backward(
    d_out: Tensor,
    w_out: Tensor,
    term: LowRank,
    saved: Pair,
    activation: Activation,
    gain: float | None,
    groups: Groups,
    hidden: Tensor | None,
    d_pre: Pair,
    d_biases: Pair,
    d_weights: Tensor | None,
) -> None:
    """From the output's gradient, fill what is wanted: the hidden layer again, and the gradients at its input.

    Where the forward saved no `main`, the hidden layer stands in its place. `gain` is dropout's. The router's
    weights scale the hidden layer's rows or, if that is kept, have scaled `d_out`'s. `d_weights` is their gradient.
    `term` is what an adapter on `w_out` adds to the hidden layer's gradient.
    """
    assert saved.main is not None
    tokens, width = saved.main.shape
    operands = (d_out, w_out.mT, None)
    work = classify("backward", tokens, (*operands, saved.main), groups, saved.gate is not None)
    work = work._replace(adapted=term.left is not None)
    tile = choose(kernel_target(d_out), work)
    # Each tile writes its own sums, and they are added in a fixed order.
    bias_partials = row_partials = None
    if d_biases.main is not None or d_biases.gate is not None:
        bias_partials = d_out.new_empty((2, ceil_div(tokens, tile.m), width), dtype=torch.float32)
    if d_weights is not None:
        row_partials = d_out.new_empty((ceil_div(width, tile.n) * tile.parts, tokens), dtype=torch.float32)
    sums = [None if bias_partials is None or d is None else bias_partials[i] for i, d in enumerate(d_biases)]
    # A thread of the tensor cores holds many columns of few rows. In the transposed tile, a bias's sum over tokens
    # therefore stays in its thread, where it would otherwise cross all of a program's warps.
    swapped = bias_partials is not None and work.operands == "half" and tile.fused and not work.adapted
    # Other shapes gain nothing, and a flattened loop has no shared memory for it.
    is_square = tile.m == tile.n == 16 * tile.warps >= 16 * tile.parts
    swapped = swapped and is_square and not (tile.flatten or tile.sum_by_dot)
    row_weights = None if activation.keeps_hidden else groups.weights
    launch_gemm(
        hidden_backward,
        work,
        tile,
        operands if tile.fused else (adapted_matmul(d_out, w_out.mT, None, term), None, None),
        (hidden, *d_pre),
        (Pair._make(map(strided, saved)), row_weights, _Partials._make([*sums, row_partials]), gain),
        activation,
        groups,
        low_rank=(term if tile.fused else NO_TERM, NO_TERM),
        swapped=swapped,
    )
    if bias_partials is not None:
        add_partials(bias_partials, tuple(d_biases))
    if row_partials is not None and d_weights is not None:
        add_row_partials(row_partials, groups, activation.keeps_hidden, d_weights)


@triton.jit(do_not_specialize=["m"])
def hidden_backward(
    d_out: tl.tuple,
    w_out: tl.tuple,
    no_gate: tl.constexpr,
    hidden: tl.tuple,
    d_main: tl.tuple,
    d_gate: tl.tuple,
    saved: tl.tuple,
    row_weights: tl.tensor,
    sums: tl.tuple,
    gain: tl.tensor,
    loop: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """A GEMM with the activation's derivative as its epilogue: `d_out` [m, k], `w_out` [n, k] -> gradients [m, n].

    `sums` takes each tile's partial sums: of columns for the two biases, and of rows for the routing weights.
    """
    args = (d_out, w_out, no_gate), hidden, d_main, d_gate, saved, row_weights, sums, gain
    for_each_tile(_backward_tile, args, loop, (m, n, k), cfg)


@triton.jit
def _part_coord(coord: tl.tuple, PART: tl.constexpr, cfg: tl.constexpr) -> tuple:
    DOWN: tl.constexpr = PART * (cfg.m // cfg.parts) if cfg.swapped else 0
    ACROSS: tl.constexpr = 0 if cfg.swapped else PART * (cfg.n // cfg.parts)
    return 0, coord[1] + DOWN, coord[2] + ACROSS


@triton.jit
def _load_part(saved: tl.tuple, coord: tl.tuple, sizes: tl.tuple, PART: tl.constexpr, cfg: tl.constexpr) -> tuple:
    HEIGHT: tl.constexpr = cfg.m // cfg.parts if cfg.swapped else cfg.m
    WIDTH: tl.constexpr = cfg.n if cfg.swapped else cfg.n // cfg.parts
    at = _part_coord(coord, PART, cfg)
    tiles: tl.tuple = (load_strided(saved.main, at, sizes, HEIGHT, WIDTH),)
    if saved.gate is not None:  # past the edges, a gate that is divided by must not put NaN into the biases' sums
        tiles = tiles + (load_strided(saved.gate, at, sizes, HEIGHT, WIDTH, 1.0 if cfg.keeps_hidden else 0.0),)
    return tiles


@triton.jit
def prefetch(source: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    """Start moving a tile of a row-major matrix into L2, if there is a matrix. One request covers 128 bytes."""
    if source is not None:
        LINE: tl.constexpr = 1024 // cfg.dtype.primitive_bitwidth
        lines = tl.arange(0, cfg.m * cfg.n // LINE)
        rows = tl.minimum(coord[1] + lines // (cfg.n // LINE), sizes[0] - 1)
        columns = tl.minimum(coord[2] + lines % (cfg.n // LINE) * LINE, sizes[1] - 1)
        addresses = source.data + rows.to(tl.int64) * source.row_stride + columns
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def _laid_out_like(tile: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`tile` in float32. The choice costs nothing, and stops Triton from computing the activation in two layouts."""
    return tl.where(tl.program_id(0) < 0, other, tile.to(tl.float32))


@triton.jit
def _sum_columns(
    sums: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    tile: tl.tensor,
    total: tl.tensor,
    PART: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Store a subtile's column sums, if they are wanted. Subtiles of rows add theirs to `total`, until the last."""
    if sums is not None:
        columns = at[2] + tl.arange(0, tile.shape[1])
        first = sums + tl.cast(at[1] // cfg.m, tl.int64) * n
        if cfg.swapped:
            total = tl.sum(tile, 0) if PART == 0 else total + tl.sum(tile, 0)
            if cfg.parts - 1 == PART:
                tl.store(first + columns, total, columns < n)
        elif cfg.sum_by_dot:  # each of the 16 rows holds the sums
            found, rows = tl.dot(tl.full((16, cfg.m), 1.0, cfg.dtype), tile.to(cfg.dtype)), tl.arange(0, 16)[:, None]
            tl.store(first + rows * n + columns[None, :], found, (rows == 0) & (columns < n)[None, :])
        else:
            tl.store(first + columns, tl.sum(tile, 0), columns < n)
    return total


@triton.jit
def _slopes(saved: tl.tuple, like: tl.tensor, gain: tl.tensor, cfg: tl.constexpr) -> tuple:
    """The hidden layer, and its slopes along `main` and along the gate, with dropout's gain.

    Without a gate the last means nothing.
    """
    main = _laid_out_like(saved[0], like)
    hidden, main_slope, gate_slope = main, main, main
    if len(saved) == 1:
        if cfg.activation == "relu" or not cfg.keeps_hidden:  # ReLU's result has the same slope as its argument
            hidden, main_slope = activate_with_gain(main, gain, cfg.activation, cfg.dtype)
        elif gain is not None:
            main_slope *= gain
    else:
        gate = _laid_out_like(saved[1], like)
        if cfg.keeps_hidden:
            main_slope, gate_slope = silu_with_relative_slope(gate)
            if gain is not None:  # The kept hidden layer gives the gate's slope its gain.
                main_slope *= gain
        else:
            main_slope, gate_slope = activate_with_gain(gate, gain, cfg.activation, cfg.dtype)
            hidden = main_slope * main
        gate_slope *= main
    return hidden, main_slope, gate_slope


@triton.jit
def _backward_tile(args: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, hidden_out, d_main_out, d_gate_out, saved, row_weights, sums, gain = args
    row, m, n = coord[1], sizes[0], sizes[1]
    WIDTH: tl.constexpr = cfg.n // cfg.parts
    loaded: tl.tuple = ()
    for part in tl.static_range(cfg.ahead):  # These loads overlap the product.
        loaded = loaded + (_load_part(saved, coord, sizes, part, cfg),)
    weight = load_vector(row_weights, row, m, cfg.m)[:, None]
    if cfg.prefetch:
        prefetch(saved.main, coord, sizes, cfg)
        prefetch(saved.gate, coord, sizes, cfg)
    d_hiddens = mainloop(operands, loop, coord, sizes, cfg)[0]
    main_sums, gate_sums = 0.0, 0.0
    for part in tl.static_range(cfg.parts):
        at = _part_coord(coord, part, cfg)
        if part + cfg.ahead < cfg.parts:
            loaded = loaded + (_load_part(saved, coord, sizes, part + cfg.ahead, cfg),)
        d_hidden = part_of(d_hiddens.T, part, cfg.parts).T if cfg.swapped else part_of(d_hiddens, part, cfg.parts)
        hidden, main_slope, gate_slope = _slopes(loaded[part], d_hidden, gain, cfg)
        if sums.rows is not None:  # Each subtile stores its own sum, since carrying one across them spills registers.
            rows = row + tl.arange(0, cfg.m)
            tl.store(sums.rows + tl.cast(at[2] // WIDTH, tl.int64) * m + rows, tl.sum(d_hidden * hidden, 1), rows < m)
        if row_weights is not None:
            hidden, d_hidden = hidden * weight, d_hidden * weight
        store(hidden_out, at, sizes, hidden, cfg)
        d_main = d_hidden * main_slope
        store(d_main_out, at, sizes, d_main, cfg)
        main_sums = _sum_columns(sums.main, at, n, d_main, main_sums, part, cfg)
        if saved.gate is not None:
            d_gate = d_hidden * gate_slope
            store(d_gate_out, at, sizes, d_gate, cfg)
            gate_sums = _sum_columns(sums.gate, at, n, d_gate, gate_sums, part, cfg)
