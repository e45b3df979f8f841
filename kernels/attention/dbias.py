"""Results with a value for each (query, key) pair: the bias's gradient and, on the same kernel, the attention weights.

A program owns one tile of the result, and sums in it over whichever axes the result broadcasts along.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target

from .configs import choose_tile
from .memory import load_resident, load_streamed, row_numbers
from .mma import for_streaming, operand, row_products
from .params import Sweep, count_slots, descriptors, readable
from .problem import Problem, Softmax
from .schedule import decode_sizes, locate
from .scores import dropped, head_rng, score_tile
from .softmax import load_row_stats, load_softmax, probabilities, score_gradient
from .tile_ranges import ScoreTile, TileRange, band_of, tile_bounds, tile_ranges


class _Shape(NamedTuple):
    """Of the result. All but `columns` are `no_specialize`d."""

    batch: int
    heads: int
    rows: int
    columns: int
    key_tiles: int  # programs along each row


@custom_op("weights")
def attention_weights(problem: Problem, softmax: Softmax, weights: Tensor) -> None:
    """Fill `weights`: [batch, heads, L, S], or with one head for their mean."""
    fraction = weights.shape[1] / problem.q.shape[1]
    problem = readable(problem)
    streamed = for_streaming(problem, problem.k, problem.v)
    launch_dbias(problem, (problem.q,), streamed, softmax, None, weights, fraction * problem.dropout.gain)


def launch_dbias(
    problem: Problem,
    resident: tuple[Tensor, ...],
    streamed: tuple[Tensor, Tensor],
    softmax: Softmax | None,
    row_stats: Tensor | None,
    result: Tensor,
    factor: float,
) -> None:
    """Fill the contiguous `result` with `factor` times the scores' gradient or, without `row_stats`, the weights."""
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    batch, heads, rows, columns = result.shape
    if rows < queries and columns == 1:  # Summing each row first gives more than one program some work.
        by_row = result.new_empty((batch, heads, queries, 1), dtype=torch.float32)
        launch_dbias(problem, resident, streamed, softmax, row_stats, by_row, factor)
        result.copy_(by_row.sum(2, keepdim=True))
        return
    if problem.intervals.cu_queries is not None:
        result.zero_()  # no program owns a pair from two documents
    tile = choose_tile("dbias", problem, kernel_target(result))._replace(one_loop=True)
    sum_queries, sum_keys = rows < queries, columns < keys
    slots = count_slots(problem, keys, tile.n) if sum_queries else count_slots(problem, queries, tile.m)
    key_tiles = 1 if sum_queries or sum_keys else ceil_div(keys, tile.n)
    shape = _Shape(no_specialize(batch), no_specialize(heads), no_specialize(rows), columns, no_specialize(key_tiles))
    q, *d_out = descriptors(tile, tile.m, resident, *(x.shape[3] for x in resident))
    summed_axes = heads < problem.q.shape[1], sum_queries, sum_keys
    own = (q, *(d_out or [None]), softmax, row_stats, result, shape, factor, *summed_axes)
    Sweep(problem, tile, slots, resident, streamed).launch(attention_dbias, batch * heads * key_tiles, *own)


@triton.jit
def _visit(inputs: tl.tuple, group: tl.tuple, member: tl.tensor, corner: tl.tuple, cfg: tl.constexpr) -> tuple:
    """A member's sequence, head, and range that holds at most the one tile at `corner`. `member` may be a vector."""
    row, column = corner
    home, first_batch, first_head, span = group
    batch, head = first_batch + member // span, first_head + member % span
    sequence = home if inputs.cu_queries is not None else locate(inputs, home.sizes, batch, 0, cfg)[0]
    band = band_of(sequence, cfg)
    first, inner, inner_end, end = tile_bounds(band, row, tl.minimum(row + cfg.m, sequence.queries), cfg)
    end = tl.minimum(end, column // cfg.n + 1)
    first = tl.minimum(tl.maximum(first, column // cfg.n), end)
    return sequence, head, tile_ranges(inputs, sequence, head, row, (first, inner, inner_end, end), cfg)[1]


@triton.jit
def _load_queries(
    inputs: tl.tuple, descriptor: tl.tensor, at: tl.tuple, cfg: tl.constexpr, SECOND: tl.constexpr
) -> tuple:
    """The operand of q or d_out. Each step loads its own, and pointers for that would take many registers."""
    sequence, head, row = at
    if descriptor is None or inputs.cu_queries is not None:
        rows = row + tl.arange(0, cfg.m)[:, None]
        where = sequence.batch, head, sequence.q_start + rows
        tile = load_resident(inputs, where, rows < sequence.queries, cfg, SECOND)
    else:
        tile = tl.reshape(descriptor.load([sequence.batch, head, row, 0]), descriptor.block_shape[2:])
    return operand(tile, cfg)


@triton.jit
def _pair_values(
    inputs: tl.tuple, tensors: tl.tuple, member: tl.tuple, scored: tl.tuple, corner: tl.tuple, cfg: tl.constexpr
) -> tl.tensor:
    """One member's dS or P in the tile at `corner`. `scored` is the (sequence, head) whose bias and slope apply."""
    k_descriptor, v_descriptor, q_descriptor, d_out_descriptor, softmax, row_stats = tensors
    sequence, head, tiles = member
    row, column = corner
    queries = row + tl.arange(0, cfg.m)
    rows, numbers = queries[:, None], row_numbers(sequence, head, queries)
    q = _load_queries(inputs, q_descriptor, (sequence, head, row), cfg, 0)
    k = load_streamed(inputs, k_descriptor, (sequence, head // cfg.group, column), cfg, True, 0)
    if row_stats is not None:
        d_out = _load_queries(inputs, d_out_descriptor, (sequence, head, row), cfg, 1)
        v = load_streamed(inputs, v_descriptor, (sequence, head // cfg.group, column), cfg, True, 1)
        row_max, log_sum, delta = load_row_stats(row_stats, numbers, queries < sequence.queries)
    else:
        row_max, log_sum = load_softmax(softmax, numbers, queries < sequence.queries)
    rng, band = head_rng(inputs, sequence, head), band_of(sequence, cfg)
    products = row_products(q, k, cfg)
    scores = score_tile(products, inputs, scored, ScoreTile(band, tiles, 0, rows, column, row), cfg, True)
    p = probabilities(scores[0], row_max[:, None], log_sum[:, None], inputs, cfg)
    if row_stats is None:
        values = dropped(p, inputs, rng, row, column, cfg)
    else:
        dp = dropped(row_products(d_out, v, cfg), inputs, rng, row, column, cfg)
        values = score_gradient(p, dp, delta[:, None], inputs)
    return values  # rows past the end have no gradient, and their weights are not stored


@triton.jit
def attention_dbias(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    q_descriptor: tl.tensor,
    d_out_descriptor: tl.tensor,
    softmax: tl.tuple,
    row_stats: tl.tensor,
    result: tl.tensor,
    shape: tl.tuple,
    factor: tl.tensor,
    SUM_HEADS: tl.constexpr,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
    cfg: tl.constexpr,
) -> None:
    """Recomputes each score tile, and sums dS (or P) into `result` [batch or 1, heads or 1, L or 1, S or 1].

    The (batch, head) pairs that share one matrix of the result are its members. They are summed in a fixed order.
    """
    sizes, program = decode_sizes(sizes), tl.program_id(0)
    batches, heads, key_tiles = decode(shape.batch), decode(shape.heads), decode(shape.key_tiles)
    slot, matrix = program // key_tiles % sizes.slots, program // key_tiles // sizes.slots
    home, start = locate(inputs, sizes, matrix // heads, slot, cfg, SUM_QUERIES)
    key_tile = start // cfg.n if SUM_QUERIES else program % key_tiles
    first_row = start * 0 if SUM_QUERIES else start
    if not SUM_KEYS and key_tile * cfg.n >= home.key_room:
        return
    row_steps = tl.cdiv(home.queries, cfg.m) if SUM_QUERIES else (start < home.queries).to(tl.int32)

    key_steps = tl.cdiv(home.key_room, cfg.n) if SUM_KEYS else 1
    # The result's matrix sums `members` pairs of (batch, head), of which `span` in a row share a batch.
    span = sizes.heads if SUM_HEADS else 1
    members, group = sizes.batch // batches * span, (home, matrix // heads, matrix % heads, span)

    BY_POSITION: tl.constexpr = (
        inputs.slopes is not None or inputs.relative_bias is not None or inputs.function is not None
    )
    acc = tl.zeros((cfg.m, cfg.n), tl.float32)
    for tile in tl.range(row_steps * key_steps, disable_licm=True):
        row = first_row + tile // key_steps * cfg.m
        column = (tile % key_steps if SUM_KEYS else key_tile) * cfg.n
        for first in tl.range(0, members, 32, disable_licm=True):
            # Asking 32 members at once leaves a loop with no hidden tile in it, whose loads can be pipelined.
            lanes = tl.arange(0, 32)
            tiles = _visit(inputs, group, tl.minimum(first + lanes, members - 1), (row, column), cfg)[2]
            sees = (tiles.steps > 0) & (first + lanes < members)
            flags = tl.full((32,), 1, tl.int64) << lanes.to(tl.int64)
            pending, partial = tl.sum(tl.where(sees, flags, 0)), tl.sum(tl.where(tiles.partial_step == 0, flags, 0))
            for _ in tl.range(tl.sum(sees.to(tl.int32)), num_stages=cfg.stages):
                flag = pending & -pending
                pending ^= flag
                member = first + (flag.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the flag's exponent
                sequence, head, own = _visit(inputs, group, member, (row, column), cfg)
                # The kind of tile is known already, so that the plan's lists need not be read again.
                partial_step = ((partial & flag) == 0).to(tl.int32)
                known = TileRange(1, 0, 0, 0, partial_step, 0, 0, own.bits, own.bits_stride, own.inner, own.inner_end)
                tensors = k_descriptor, v_descriptor, q_descriptor, d_out_descriptor, softmax, row_stats
                scored = sequence, head
                if d_out_descriptor is not None and not BY_POSITION and inputs.cu_queries is None:
                    scored = (home, group[2])  # all members share the bias, so its load leaves the loop
                acc += _pair_values(inputs, tensors, (sequence, head, known), scored, (row, column), cfg)

    result += matrix.to(tl.int64) * decode(shape.rows) * shape.columns
    i, j = first_row + tl.arange(0, cfg.m)[:, None], key_tile * cfg.n + tl.arange(0, cfg.n)[None, :]
    acc *= factor
    if SUM_QUERIES:
        tl.store(result + home.k_start + j, tl.sum(acc, axis=0, keep_dims=True), mask=j < home.key_room)
    elif SUM_KEYS:
        tl.store(result + home.q_start + i, tl.sum(acc, axis=1, keep_dims=True), mask=i < home.queries)
    else:
        pointers = result + (home.q_start + i).to(tl.int64) * shape.columns + home.k_start + j
        end = shape.columns if inputs.cu_keys is None else home.key_room
        tl.store(pointers, acc, mask=(i < home.queries) & (j < end))
