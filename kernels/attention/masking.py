"""Applies the mask to a tile of scores that is only partly visible."""

import triton
import triton.language as tl

from .block_mask import TILE, WORDS
from .mask_kernels import run_program
from .schedule import clamp


@triton.jit
def _bits_from(first: tl.tensor) -> tl.tensor:
    """A word whose bits from `first` on are set."""
    return tl.where(first < 32, -1 << clamp(first, 0, 31), 0)


@triton.jit
def _hidden_words(inputs: tl.tuple, at: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """The plan's bits for a tile, [m, words]; zero if it is not a partial one."""
    _, tiles, step, rows, column, _ = at
    COUNT: tl.constexpr = max(cfg.n // 32, 1)
    words = tl.multiple_of(column % TILE // 32, COUNT) + tl.arange(0, COUNT)[None, :]
    tile = inputs.hidden_bits + tiles.bits + column // cfg.n // cfg.span * tiles.bits_stride
    hidden = tl.load(tile + rows % TILE * WORDS + words, mask=step + 0 * words >= tiles.partial_step, other=0)
    return hidden >> column % 32 if cfg.n < 32 else hidden


@triton.jit
def _visible(band: tl.tuple, hidden: tl.tensor, rows: tl.tensor, column: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    first = rows + band.low - column
    end = (tl.minimum(rows + band.high + 1, band.columns) if cfg.has_high else band.columns) - column
    if hidden is None:
        lanes = tl.arange(0, cfg.n)[None, :]
        seen = (lanes >= first) & (lanes < end) if cfg.has_low else lanes < end
    else:  # the band joins the words, which leaves one test for each score
        starts = 32 * tl.arange(0, hidden.shape[1])[None, :]
        hidden |= _bits_from(end - starts)
        if cfg.has_low:
            hidden |= ~_bits_from(first - starts)
        # Bits 1 and 2 of a lane choose the thread. Shifting by those first leaves each thread constant masks.
        lanes = tl.arange(0, min(cfg.n, 32))[None, None, :]
        seen = tl.reshape((hidden[:, :, None] >> (lanes & 6)) & (1 << (lanes & 25)), (cfg.m, cfg.n)) == 0
    return seen


@triton.jit
def _function_shows(
    inputs: tl.tuple, owner: tl.tuple, rows: tl.tensor, column: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """A mask function's indices count along the whole tensors, as those of `keep` do, and not within a document."""
    sequence, head = owner
    columns = column + tl.arange(0, cfg.n)[None, :]
    queries, keys = (columns, rows) if cfg.by_key else (rows, columns)
    if inputs.cu_queries is not None:
        queries, keys = sequence.q_start + queries, sequence.k_start + keys
    return run_program(inputs.function, (sequence.batch, tl.cast(head, tl.int32), queries, keys), cfg)


@triton.jit
def apply_mask(scores: tl.tensor, inputs: tl.tuple, owner: tl.tuple, at: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """`scores` with -inf where the rows do not see the columns. `owner` is (sequence, head)."""
    band, tiles, step, rows, column, _ = at
    hidden = None if inputs.hidden_bits is None else _hidden_words(inputs, at, cfg)
    if not cfg.one_loop or (column < tiles.inner) | (column >= tiles.inner_end) | (step >= tiles.partial_step):
        visible = _visible(band, hidden, rows, column, cfg)
        if inputs.function is not None:
            visible &= _function_shows(inputs, owner, rows, column, cfg)
        scores = tl.where(visible, scores, float("-inf"))
    return scores
