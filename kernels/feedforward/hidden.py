"""The hidden layer: the first product with its activation.

What the forward saves, beside the hidden layer if that is kept:

                    keeps_hidden    main                gate
    any             no              pre-activation      pre-activation
    ReLU            yes             -                   -
    SwiGLU          yes             -                   pre-activation
    others, ungated yes             slope               -

Dropout sets what goes into the activation to DEAD before it is saved, so the backward draws no random bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.common.fp8 import quantize
from fusedformer.kernels.common.philox import dropout_params, init_rng, keep_tile
from fusedformer.kernels.common.quantized import FP8_BLOCK
from fusedformer.kernels.gemm.eight_bit import as_input
from fusedformer.kernels.gemm.grouped import UNGROUPED, Groups, away_from_zero, sorted_rows
from fusedformer.kernels.gemm.launcher import Activation, classify, is_aligned, launch_gemm
from fusedformer.kernels.gemm.low_rank import accumulate, term_of
from fusedformer.kernels.gemm.mainloop import for_each_tile, load_vector, mainloop, part_of, store
from fusedformer.kernels.gemm.operands import NO_TERM, LowRank, unadapted
from fusedformer.kernels.gemm.product import empty_like_if
from fusedformer.kernels.gemm.tiles import Tile, choose, narrowed
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target

from .activations import DEAD, activate, activate_with_slope


class Pair(NamedTuple):
    """Something that the `w_in` branch has, and the gate's counterpart. None is absent or not wanted."""

    main: Tensor | None
    gate: Tensor | None


class Terms(NamedTuple):
    """The low-rank terms of the two branches' adapters."""

    main: LowRank = NO_TERM
    gate: LowRank = NO_TERM

    @staticmethod
    def of(x: Any, main: Any, gate: Any) -> "Terms":
        through_gate = term_of(x, gate)  # A model's own code draws the gate's dropout first.
        return Terms(term_of(x, main), through_gate)

    def are_present(self) -> bool:
        return self.main.left is not None or self.gate.left is not None


NO_TERMS = Terms()
NEITHER = Pair(None, None)


def hidden_layer(
    x: Tensor,
    weights: Any,
    biases: Pair,
    kind: Activation,
    dropout: Dropout,
    save: bool,
    terms: Terms = NO_TERMS,
    groups: Groups = UNGROUPED,
) -> tuple[Tensor, Pair]:
    """The hidden layer, and with `save` what the backward's kernel reads."""
    rows = (x if groups.tokens is None else groups.tokens).shape[0]
    hidden, gated = x.new_empty((rows, weights.main.shape[-2])), weights.gate is not None
    reads_hidden = kind.keeps_hidden and (gated or kind.name == "relu")
    saved = Pair(empty_like_if(save and not reads_hidden, hidden), empty_like_if(save and gated, hidden))
    feed_forward_hidden(x, weights, biases, terms, kind, dropout, groups, hidden, saved)
    return hidden, Pair(hidden, saved.gate) if reads_hidden else saved


@custom_op("hidden", "saved")
def feed_forward_hidden(
    x: Tensor,
    weights: Pair,
    biases: Pair,
    terms: Terms,
    activation: Activation,
    dropout: Dropout,
    groups: Groups,
    hidden: Tensor,
    saved: Pair,
) -> None:
    """Fill `hidden` [tokens, hidden] and what is `saved` for a backward. With groups, their rows are sorted ones."""
    step, gated = "forward" if saved.main is None and saved.gate is None else "saving", weights.gate is not None
    like_x = x if groups.tokens is None else x.new_empty((0, x.shape[1]))  # a sorted copy is contiguous
    work = classify(step, len(x), (like_x, *weights, hidden), groups, gated, dropout.seed is not None)
    work = work._replace(adapted=terms.are_present())
    tile = choose(kernel_target(x), work)
    x, tokens = _rows_to_read(x, tile, groups)
    if activation.keeps_hidden and saved.main is not None and tile.parts > 1:
        tile = tile._replace(parts=2 * tile.parts)  # the slope doubles the registers that a part needs
    operands = (x, *weights)
    if not tile.fused:  # The epilogue can work in place, because each store depends on the load of its element.
        assert weights.main is not None
        main, gate = hidden if saved.main is None else saved.main, None
        accumulate(x, weights.main, biases.main, terms.main, False, main)
        if weights.gate is not None:
            gate = torch.empty_like(hidden) if saved.gate is None else saved.gate
            accumulate(x, weights.gate, biases.gate, terms.gate, False, gate)
        operands, biases, terms = (main, None, gate), NEITHER, NO_TERMS
        if dropout.seed is None and not activation.keeps_hidden:
            saved = NEITHER  # already as the backward wants it
    outputs, extras = (hidden, *saved), (None, biases, dropout_params(dropout))
    launch_gemm(hidden_forward, work, tile, operands, outputs, extras, activation, groups, None, tokens, low_rank=terms)


def _rows_to_read(x: Tensor, tile: Tile, groups: Groups) -> tuple[Tensor, Tensor | None]:
    """For experts, `x` and the tokens to gather from it, or a sorted copy."""
    if groups.tokens is None or (tile.gather and x.stride(1) == 1 and is_aligned(x)):
        return x, groups.tokens
    return sorted_rows(x, groups), None


def scaled_hidden_layer(
    x: Any,
    weights: Any,
    biases: Pair,
    activation: str,
    dropout: Dropout,
    groups: Groups = UNGROUPED,
    is_exact: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The hidden layer from (main, gate) weights in eight bits.

    From FP8 it is in FP8, with scales [blocks, rows], unless it `is_exact` and keeps the dtype of `x`.
    """
    terms, dtype, (main, gate) = Terms.of(x, *weights), x.dtype, [unadapted(weight) for weight in weights]
    x, x_scale = as_input(x, main, groups)
    rows, width = (x if groups.tokens is None else groups.tokens).shape[0], main.shape[-2]
    hidden = x.new_empty((rows, width), dtype=dtype if is_exact else x.dtype)
    scale = None if x_scale is None or is_exact else x_scale.new_empty((ceil_div(width, FP8_BLOCK), rows))
    data = Pair(main.data, None if gate is None else gate.data)
    scales = Pair(main.scale, None if gate is None else gate.scale)
    feed_forward_hidden_scaled(x, x_scale, data, scales, biases, terms, activation, dropout, groups, hidden, scale)
    return hidden, scale


@custom_op("hidden", "scale")
def feed_forward_hidden_scaled(
    x: Tensor,
    x_scale: Tensor | None,
    weights: Pair,
    scales: Pair,
    biases: Pair,
    terms: Terms,
    activation: str,
    dropout: Dropout,
    groups: Groups,
    hidden: Tensor,
    scale: Tensor | None,
) -> None:
    """An `x` in FP8 has been sorted for the groups already."""
    like_x = x if groups.tokens is None else x.new_empty((0, x.shape[1]))
    gated, drops = weights.gate is not None, dropout.seed is not None
    work = classify("forward", len(x), (like_x, *weights, hidden), groups, gated, drops)
    is_exact = hidden.dtype != x.dtype  # The adapter is then on the next product, but the same tiles suit.
    work = work._replace(adapted=terms.are_present() or is_exact)
    tile, tokens = choose(gpu := kernel_target(x), work), None
    if x_scale is None:
        tile = narrowed(tile, gpu, work, hidden.shape[1])
        x, tokens = _rows_to_read(x, tile, groups)
    assert scale is None or tile.n == FP8_BLOCK * tile.parts, "a subtile has to be one block of scales wide"
    arguments = (x, *weights), (hidden, None, None), (scale, biases, dropout_params(dropout)), Activation(activation)
    launch_gemm(hidden_forward, work, tile, *arguments, groups, None, tokens, (x_scale, *scales), terms)


@triton.jit(do_not_specialize=["m"])
def hidden_forward(
    x: tl.tuple,
    w_in: tl.tuple,
    w_gate: tl.tuple,
    hidden: tl.tuple,
    saved: tl.tuple,
    saved_gate: tl.tuple,
    scales: tl.tensor,
    biases: tl.tuple,
    dropout: tl.tuple,
    loop: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """A GEMM with the activation and dropout as its epilogue: `x` [m, k], weights [n, k] -> `hidden` [m, n].

    With `scales` [subtiles of columns, m], the hidden layer is written in FP8.
    """
    args = x, w_in, w_gate, hidden, saved, saved_gate, scales, biases, dropout
    for_each_tile(_forward_tile, args, loop, (m, n, k), cfg)


@triton.jit
def _load_biases(biases: tl.tuple, column: tl.tensor, n: tl.tensor, cfg: tl.constexpr) -> tuple:
    return load_vector(biases.main, column, n, cfg.n), load_vector(biases.gate, column, n, cfg.n)


@triton.jit
def _forward_tile(args: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    x, w_in, w_gate, hidden_out, saved, saved_gate, scales, biases, dropout = args
    _, row, column = coord
    WIDTH: tl.constexpr = cfg.n // cfg.parts
    # The biases are loaded ahead of the product, which hides their latency. A flattened loop would keep a copy of them
    # for every stage, and the hi/lo split has no registers to spare.
    EARLY: tl.constexpr = not (cfg.flatten or cfg.split)
    # Saving the activation's input first overlaps that store with the activation. For SiLU and quick GELU in a
    # flattened loop, that order spills registers on Triton 3.9, so they save it last.
    IS_SIGMOID: tl.constexpr = cfg.activation == "silu" or cfg.activation == "quick_gelu"
    SAVE_LAST: tl.constexpr = IS_SIGMOID and cfg.flatten and w_gate is None and not cfg.keeps_hidden
    if EARLY:
        bias, gate_bias = _load_biases(biases, column, sizes[1], cfg)
    mains, gates = mainloop((x, w_in, w_gate), loop, coord, sizes, cfg)
    if dropout.seed is not None:
        rng = init_rng(dropout, 0)
    if not EARLY:
        bias, gate_bias = _load_biases(biases, column, sizes[1], cfg)
    if biases.main is not None:
        mains += bias[None, :].to(tl.float32)
    if biases.gate is not None:
        gates += gate_bias[None, :].to(tl.float32)
    for part in tl.static_range(cfg.parts):
        at = (0, row, column + part * WIDTH)
        main = part_of(mains, part, cfg.parts)
        pre = main if w_gate is None else part_of(gates, part, cfg.parts)
        if dropout.seed is not None:
            pre = tl.where(keep_tile(rng, row, at[2], cfg.m, WIDTH, False), pre, DEAD)
        if w_gate is not None:
            if cfg.keeps_hidden:
                pre = away_from_zero(pre)
            store(saved, at, sizes, main, cfg)
            store(saved_gate, at, sizes, pre, cfg)
            hidden = activate(pre, cfg.activation, cfg.dtype) * main
        elif cfg.keeps_hidden:
            hidden, slope = activate_with_slope(pre, cfg.activation, cfg.dtype)
            store(saved, at, sizes, slope, cfg)
        else:
            if not SAVE_LAST:
                store(saved, at, sizes, pre, cfg)
            hidden = activate(pre, cfg.activation, cfg.dtype)
        if dropout.seed is not None:
            hidden *= dropout.gain
        if scales is not None:
            hidden, scale = quantize(hidden)
            rows, first = row + tl.arange(0, cfg.m), scales + tl.cast(at[2] // WIDTH, tl.int64) * sizes[0]
            tl.store(first + rows, scale, (rows < sizes[0]) & (at[2] < sizes[1]))
        store(hidden_out, at, sizes, hidden, cfg)
        if SAVE_LAST:
            store(saved, at, sizes, pre, cfg)
