"""The one kernel behind the output and every gradient. A program carries some columns of a state along a segment.

For each chunk of tokens it computes, with decays left out,

    out = q @ state + tril(q @ k.T) @ v
    state += k.T @ v

A gradient is the same sweep with other tensors in the places of q, k and v:

    result   q       k       v       direction    state
    out      q       k       v       to the end   S
    dq       d_out   v       k       to the end   S, transposed
    dk       v       d_out   q       to the start the gradient of S, transposed
    dv       k       q       d_out   to the start the gradient of S

Without q it only sums what a segment adds to the state. Without k and v it only reads one state, which is attention
with neither causality nor decay.

Normalisation adds a column to the true v and d_out, and so to the state. That one is carried apart, as `key_sum`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedformer.kernels.attention.memory import store_rows
from fusedformer.kernels.attention.params import View

from .decay import chunk_decays, decayed, exchange_history, store_terms, sum_inner_pairs
from .mma import add_weighted, load_operand, read_state, row_products, weighted, write_state
from .normalizer import query_weights, reciprocals
from .schedule import chunk_slot, decode_sizes, locate, token_pointers
from .states import SUM_COPIES, add_stored, first_boundary, store_state


class Operands(NamedTuple):
    q: View | None
    k: View | None
    v: View | None
    out: View | None
    primal: View | None  # the input that `out` is the gradient of, if the decay needs a gradient too


class SweepConfig(NamedTuple):
    """The compile-time constants that the kernel reads, besides the fields of its `Tile`."""

    k_dim: int
    v_dim: int
    blocks: int  # The state's columns are divided among this many programs.
    group: int  # query heads for each KV head
    reverse: bool  # runs to the start
    strict: bool  # A token does not see itself, because the pass in the other direction has counted that.
    by_key: bool  # The rows of `out` are the true keys, and the state sums over the true queries.
    transposed: bool  # The state's columns run along the true keys' dim.
    normalize: int  # 1 or 0
    divide: bool  # The sweep itself divides `out` by the sum of its weights.
    history_has_initial: bool  # The decay's gradient needs the state before each first chunk too, as it is not zeros.
    bfloat16: bool
    split: bool  # The inputs are hi/lo splits of float32.
    k_part: int  # the width of each part of a split q or k
    v_part: int  # and of a split v


@triton.jit
def _written(carried: tl.tuple, k: tl.tuple, v: tl.tuple, weights: tl.tuple, cfg: tl.constexpr) -> tuple:
    """The state and the sum of keys, after a chunk."""
    state, key_sum = carried
    writes, deltas, kept = weights
    state = write_state(state * kept, k, weighted(v, writes), cfg)
    extras = writes * deltas if cfg.by_key else writes
    if cfg.normalize and cfg.transposed:
        key_sum = key_sum * kept + tl.sum(weighted(v, extras), 0)
    elif cfg.normalize:
        key_sum = write_state(key_sum * kept, k, tl.broadcast_to(extras[:, None], (cfg.chunk, SUM_COPIES)), cfg)
    return state, key_sum


@triton.jit
def _chunk_step(arguments: tl.tuple, carried: tl.tuple, at: tl.tuple, block: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Write one chunk's rows of `out`. Returns the state and the sum of keys that leave it, and its whole decay."""
    x, table, normalizer, decay_terms, scale = arguments
    state, key_sum = carried
    sequence, sizes, chunk = at
    tokens, first_column = chunk * cfg.chunk + tl.arange(0, cfg.chunk), block * cfg.v_block
    columns, inside = first_column + tl.arange(0, cfg.v_block), tokens < sequence.length
    live, slot = inside & sequence.is_real, chunk_slot(sequence, sizes, chunk, cfg.chunk)
    row_head = sequence.head // cfg.group if cfg.by_key else sequence.head
    column_head = sequence.head if cfg.by_key else sequence.head // cfg.group
    # `reads` weigh each token's read of the state, and `writes` what it adds. `kept` is the whole chunk's decay.
    gains, deltas = query_weights(normalizer.table, slot, scale, cfg)
    reads, writes, kept = chunk_decays(table, slot, cfg)
    reads, writes = (reads, writes * gains) if cfg.by_key else (reads * gains, writes)
    HAS_EXTRA: tl.constexpr = cfg.normalize and cfg.transposed  # The extra column is one of q and k here.
    SUMS_WEIGHTS: tl.constexpr = cfg.normalize and normalizer.table is None

    # Read the state, update it, and only then form the scores: that order needs the fewest registers.
    if x.primal is not None:
        other_pairs = exchange_history(decay_terms.history, carried, at, columns, cfg) * kept
        primal = load_operand(token_pointers(x.primal, sequence, row_head, tokens), live, first_column, cfg, True)
    if x.q is not None:
        q = load_operand(token_pointers(x.q, sequence, row_head, tokens), live, 0, cfg, False)
        out = read_state(q, state, cfg)
        if HAS_EXTRA:
            out += key_sum[None, :] if cfg.by_key else deltas[:, None] * key_sum[None, :]
        out *= reads[:, None]
        if SUMS_WEIGHTS:
            totals = tl.sum(read_state(q, key_sum, cfg), 1) * (reads / SUM_COPIES)
        if x.primal is not None:
            outer_pairs = tl.sum(weighted(primal, 1.0) * out, 1)
    if x.k is not None:
        k = load_operand(token_pointers(x.k, sequence, column_head, tokens), live, 0, cfg, False)
        v = load_operand(token_pointers(x.v, sequence, column_head, tokens), live, first_column, cfg, True)
        state, key_sum = _written(carried, k, v, (writes, deltas, kept), cfg)
    if x.q is not None and x.k is not None:
        scores = row_products(q, k)
        if HAS_EXTRA:
            scores += deltas[None, :] if cfg.by_key else deltas[:, None]
        scores = decayed(scores * (gains[None, :] if cfg.by_key else gains[:, None]), table, slot, cfg)
        if SUMS_WEIGHTS:
            totals += tl.sum(scores, 1)
        out = add_weighted(out, scores, v, cfg)
    if x.q is not None:
        if SUMS_WEIGHTS:
            numbers = sequence.pair * sizes.length + sequence.start + tokens
            tl.store(normalizer.totals + numbers, totals, mask=inside & (block == 0))
            if cfg.divide:
                out *= reciprocals(totals)[:, None]
        written = inside[:, None] & (columns < cfg.v_dim)[None, :] if cfg.v_dim % cfg.v_block else inside[:, None]
        rows = token_pointers(x.out, sequence, sequence.head, tokens)[:, None]
        store_rows(rows + first_column, written, out, cfg.v_block)
    if x.primal is not None:
        if not cfg.reverse:
            other_pairs = sum_inner_pairs(scores * row_products(primal, v))
        store_terms(decay_terms.terms + (slot * cfg.blocks + block) * (2 * cfg.chunk), outer_pairs, other_pairs, cfg)
    return state, key_sum, kept


@triton.jit
def linear_sweep(
    x: tl.tuple,
    states: tl.tuple,
    table: tl.tensor,
    normalizer: tl.tuple,
    decay_terms: tl.tuple,
    cu: tl.tensor,
    sizes: tl.tuple,
    scale: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """q, k [batch, heads, length, k_dim] and v [.., v_dim] -> out like v. A program has one segment of one head."""
    sizes, block = decode_sizes(sizes), tl.program_id(0) % cfg.blocks
    sequence, segment = locate(cu, sizes, tl.program_id(0) // cfg.blocks, sizes.segment)
    last = tl.maximum(tl.cdiv(sequence.length, sizes.segment), 1) - 1  # An empty document still hands its state on.
    if segment > last:
        return
    opens, closes = segment == (last if cfg.reverse else 0), segment == (0 if cfg.reverse else last)
    boundary, columns = first_boundary(sequence, sizes) + segment, block * cfg.v_block + tl.arange(0, cfg.v_block)
    entry, exit = (boundary, boundary - 1) if cfg.reverse else (boundary - 1, boundary)
    first_chunk = segment * (sizes.segment // cfg.chunk)
    chunks = tl.cdiv(tl.minimum(sequence.length - segment * sizes.segment, sizes.segment), cfg.chunk)

    key_sum = tl.zeros([cfg.v_block] if cfg.transposed else [cfg.k_block, SUM_COPIES], tl.float32)
    carried = tl.zeros([cfg.k_block, cfg.v_block], tl.float32), key_sum
    has_initial = sequence.is_real if x.k is None else opens & sequence.is_real
    carried = add_stored(carried, states.initial, sequence.number, has_initial, columns, cfg)
    if x.q is not None:
        carried = add_stored(carried, states.boundaries, entry, ~opens & sequence.is_real, columns, cfg)
    elif states.final is None:
        chunks = tl.where(closes, 0, chunks)  # No later segment waits for this one's sum.

    state, key_sum = carried
    segment_kept = tl.full([], 1.0, tl.float32)
    # Naming the stages prefetches the vectors too. Addresses that were hoisted out of the loop would spill.
    for step in tl.range(chunks, num_stages=cfg.stages, disable_licm=True):
        at = sequence, sizes, first_chunk + (chunks - 1 - step if cfg.reverse else step)
        new_state, new_sum, kept = _chunk_step(
            (x, table, normalizer, decay_terms, scale), (state, key_sum), at, block, cfg
        )
        if x.k is not None:
            state = new_state
            segment_kept *= kept
            if cfg.normalize:
                key_sum = new_sum

    store_state((state, key_sum), states.final, sequence.number, closes & sequence.is_real, columns, cfg)
    if x.q is None:
        store_state((state, key_sum), states.boundaries, exit, ~closes, columns, cfg)
        if states.kept is not None:
            tl.store(states.kept + exit, segment_kept, mask=~closes & (block == 0))
