"""The decay: a table of its running sums within each chunk, and its gradient.

The decay between two tokens is a difference of running sums. In float32 that would lose the gentle decays that follow
a steep one. So each log decay is cut into a multiple of 2**-8, whose sums are exact, and a small rest.

A token's log decay scales every (query, key) pair that lies across it, so its gradient is the sum of those pairs'
terms. A running sum of q * dq - k * dk gives that only by cancellation, and its error grows with the length. Here
each chunk adds up four kinds of pair, and only those of the first kind cancel, within the chunk:

    both tokens are in the chunk       the sweep towards the end finds these
    the earlier one is before it       likewise, from the state that it carries
    the later one is after it          the sweep towards the start finds these, from its state
    one is before it and one after     the dot product of the two states. The first sweep leaves its own in `history`
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.exp import LOG2_E

from .schedule import chunk_slot, decode_sizes, locate

_FLOOR = tl.constexpr(-160.0)  # 2 to this power is 0 in float32, and a chunk's sums of such stay exact.


class Tokens(NamedTuple):
    """A tensor of [batch, heads, length], with any strides."""

    data: Tensor
    batch: int
    head: int
    token: int


class DecayTerms(NamedTuple):
    """What the sweeps for dQ and dK fill for the decay's gradient."""

    terms: Tensor | None = None  # [batch, heads, chunk slots, blocks of columns, 2, chunk]: one row for each direction
    history: Tensor | None = None  # [batch, heads, slots, v dim + 1 for the sum of keys, dim]


@triton.jit
def _pointers(x: tl.tuple, sequence: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    offset = tl.cast(sequence.batch, tl.int64) * x.batch + tl.cast(sequence.head, tl.int64) * x.head
    return x.data + offset + (sequence.start + tokens).to(tl.int64) * x.token


@triton.jit
def _load_log2(log_decay: tl.tuple, sequence: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    live = (tokens < sequence.length) & sequence.is_real
    x = tl.load(_pointers(log_decay, sequence, tokens), mask=live, other=0.0)
    return tl.where(x < _FLOOR / LOG2_E, _FLOOR / LOG2_E, x) * LOG2_E  # NaN stays NaN.


@triton.jit
def linear_decay_table(
    log_decay: tl.tuple, table: tl.tensor, cu: tl.tensor, sizes: tl.tuple, CHUNK: tl.constexpr
) -> None:
    """`log_decay` [batch, heads, length] -> `table` [batch, heads, chunk slots, 4, CHUNK].

    Its rows are the running sum in base 2, what rounding took from that, the decay from the chunk's start to each
    token, and the decay from each token to the chunk's end.
    """
    sizes, lanes = decode_sizes(sizes), tl.arange(0, CHUNK)
    sequence, chunk = locate(cu, sizes, tl.program_id(0), CHUNK)
    if chunk * CHUNK < sequence.length:
        x = _load_log2(log_decay, sequence, chunk * CHUNK + lanes)
        coarse = tl.floor(x * 256.0 + 0.5) * (1 / 256)
        high, low = tl.cumsum(coarse, 0), tl.cumsum(x - coarse, 0)
        rows = table + chunk_slot(sequence, sizes, chunk, CHUNK) * (4 * CHUNK) + lanes
        tl.store(rows, high + low)
        tl.store(rows + CHUNK, (high - (high + low)) + low)
        tl.store(rows + 2 * CHUNK, tl.exp2(high + low))
        tl.store(rows + 3 * CHUNK, tl.exp2((tl.sum(coarse) - high) + (tl.sum(x - coarse) - low)))


@triton.jit
def chunk_decays(table: tl.tensor, slot: tl.tensor, cfg: tl.constexpr) -> tuple:
    """The decay from the entering state to each token, from each token to the leaving state, and between the two."""
    if table is None:
        from_start, to_end, kept = tl.full([cfg.chunk], 1.0, tl.float32), tl.full([cfg.chunk], 1.0, tl.float32), 1.0
    else:
        table += slot * (4 * cfg.chunk) + 2 * cfg.chunk
        lanes = tl.arange(0, cfg.chunk)
        from_start, to_end = tl.load(table + lanes), tl.load(table + cfg.chunk + lanes)
        kept = tl.load(table + (cfg.chunk - 1))
    return (to_end, from_start, kept) if cfg.reverse else (from_start, to_end, kept)


@triton.jit
def decayed(scores: tl.tensor, table: tl.tensor, slot: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """`scores` [chunk, chunk] times the decay between each two tokens, and 0 for columns that the sweep meets later."""
    lanes = tl.arange(0, cfg.chunk)
    distance = lanes[None, :] - lanes[:, None] if cfg.reverse else lanes[:, None] - lanes[None, :]
    visible = distance > 0 if cfg.strict else distance >= 0
    if table is None:
        scores = tl.where(visible, scores, 0.0)
    else:
        table += slot * (4 * cfg.chunk) + lanes
        sums = tl.load(table)
        between = sums[:, None] - sums[None, :]
        if not cfg.bfloat16:  # The rest is below 2**-10, which bfloat16 would round away.
            rest = tl.load(table + cfg.chunk)
            between += rest[:, None] - rest[None, :]
        scores *= tl.exp2(tl.where(visible, -between if cfg.reverse else between, -float("inf")))
    return scores


@triton.jit
def exchange_history(
    history: tl.tensor, carried: tl.tuple, at: tl.tuple, columns: tl.tensor, cfg: tl.constexpr
) -> tl.tensor:
    """Towards the end, store the state that enters a chunk. Towards the start, return its dot product with our own."""
    sequence, sizes, chunk = at
    if cfg.history_has_initial:
        slot, live = chunk_slot(sequence, sizes, chunk, cfg.chunk), columns < cfg.v_dim
    else:  # A document's first state is zeros and takes no room, so memory follows the tokens.
        slot = sequence.pair * tl.cdiv(sizes.length, cfg.chunk) + (sequence.start // cfg.chunk + chunk)
        live = (columns < cfg.v_dim) & (chunk > 0)
    rows = tl.arange(0, cfg.k_block)[:, None]
    history += slot * ((cfg.k_dim + cfg.normalize) * cfg.v_dim) + columns
    tile, inside = history[None, :] + rows * cfg.v_dim, (rows < cfg.k_dim) & live[None, :]
    product = tl.zeros([], tl.float32)
    if cfg.reverse:
        products = tl.sum(tl.load(tile, mask=inside, other=0.0).to(tl.float32) * carried[0], 0)
        if cfg.normalize:
            products += tl.load(history + cfg.k_dim * cfg.v_dim, mask=live, other=0.0).to(tl.float32) * carried[1]
        product = tl.sum(products)
    else:
        tl.store(tile, carried[0].to(history.dtype.element_ty), mask=inside)
        if cfg.normalize:
            tl.store(history + cfg.k_dim * cfg.v_dim, carried[1].to(history.dtype.element_ty), mask=live)
    return product


@triton.jit
def sum_inner_pairs(pairs: tl.tensor) -> tl.tensor:
    """[chunk, chunk] -> [chunk]. In a sum from the end, a pair joins at its later token and leaves at the other."""
    lanes = tl.arange(0, pairs.shape[0])
    pairs = tl.where(lanes[:, None] > lanes[None, :], pairs, 0.0)
    return tl.sum(pairs, 1) - tl.sum(pairs, 0)


@triton.jit
def store_terms(terms: tl.tensor, outer: tl.tensor, other: tl.tensor, cfg: tl.constexpr) -> None:
    """`outer` [chunk] is each token's pairs with the tokens that the sweep met before this chunk.

    `other` is from `sum_inner_pairs` or, towards the start, the sum of the pairs that span the chunk.
    """
    lanes = tl.arange(0, cfg.chunk)
    if cfg.reverse:  # These pairs lie across the tokens after their own, so each moves one place on.
        tl.store(terms + cfg.chunk + (lanes + 1) % cfg.chunk, tl.where(lanes == cfg.chunk - 1, other, outer))
    else:
        tl.store(terms + lanes, outer + other)


@triton.jit
def linear_decay_gradient(
    log_decay: tl.tuple,
    terms: tl.tuple,
    gradient: tl.tuple,
    cu: tl.tensor,
    sizes: tl.tuple,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Each pass's `terms` [batch, heads, chunk slots, BLOCKS, 2, CHUNK] -> `gradient` [batch, heads, length]."""
    sizes, lanes = decode_sizes(sizes), tl.arange(0, CHUNK)
    sequence, chunk = locate(cu, sizes, tl.program_id(0), CHUNK)
    if chunk * CHUNK < sequence.length:
        offsets, tokens = chunk_slot(sequence, sizes, chunk, CHUNK) * (BLOCKS * 2 * CHUNK), chunk * CHUNK + lanes
        to_earlier, to_later = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
        for PASS in tl.static_range(len(terms)):
            for BLOCK in tl.static_range(BLOCKS):
                to_earlier += tl.load(terms[PASS] + offsets + lanes + 2 * BLOCK * CHUNK)
                to_later += tl.load(terms[PASS] + offsets + lanes + (2 * BLOCK + 1) * CHUNK)
        total = tl.cumsum(to_earlier, 0, reverse=True) + tl.cumsum(to_later, 0)
        # Nothing lies across a decay of 0. Its neighbours' rounding would otherwise meet the infinite slope of a log.
        total = tl.where(tl.exp2(_load_log2(log_decay, sequence, tokens)) == 0.0, 0.0, total)
        tl.store(_pointers(gradient, sequence, tokens), total, mask=tokens < sequence.length)
