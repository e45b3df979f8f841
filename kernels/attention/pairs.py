"""Results with a value for each (query, key) pair: the bias's gradient and the attention weights.

A program owns one tile of the result, and sums in it over whichever axes the result broadcasts along.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, pin
from fusedformer.kernels.device import kernel_target
from fusedformer.kernels.opaque import opaque

from .configs import choose_tile
from .memory import load_owned, load_row_terms, load_softmax, load_visited, row_numbers
from .presplit import for_visits
from .problem import Problem, Softmax
from .products import operand, row_products
from .ranges import Walk, band_of, locate, owned_sequence, tile_bounds, unpin, walks
from .scores import dropout_stream, dropped, probabilities, score_gradient, score_tile
from .signature import count_slots, descriptors, launch_sweep, readable


@opaque("weights")
def attention_weights(problem: Problem, softmax: Softmax, weights: Tensor) -> None:
    """Fill `weights`: [batch, heads, L, S], or with one head for their mean."""
    share = weights.shape[1] / problem.q.shape[1]
    problem = readable(problem)
    visited = for_visits(problem, problem.k, problem.v)
    launch_pairs(problem, (problem.q,), visited, softmax, None, weights, share * problem.dropout.gain)


def launch_pairs(
    problem: Problem,
    owned: tuple[Tensor, ...],
    visited: tuple[Tensor, Tensor],
    softmax: Softmax | None,
    row_terms: Tensor | None,
    result: Tensor,
    factor: float,
) -> None:
    """Fill the contiguous `result` with `factor` times the scores' gradient or, without `row_terms`, the weights."""
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    batch, heads, rows, columns = result.shape
    if rows < queries and columns == 1:  # a row each first, so that more than one program has work
        by_row = result.new_empty((batch, heads, queries, 1), dtype=torch.float32)
        launch_pairs(problem, owned, visited, softmax, row_terms, by_row, factor)
        result.copy_(by_row.sum(2, keepdim=True))
        return
    if problem.intervals.cu_queries is not None:
        result.zero_()  # no program owns a pair from two documents
    tile = choose_tile("pairs", problem, kernel_target(result))._replace(one_loop=True)
    sum_queries, sum_keys = rows < queries, columns < keys
    slots = count_slots(problem, keys, tile.n) if sum_queries else count_slots(problem, queries, tile.m)
    key_tiles = 1 if sum_queries or sum_keys else ceil_div(keys, tile.n)
    shape = (pin(batch), pin(heads), pin(rows), columns, pin(key_tiles))
    q, *d_out = descriptors(tile, tile.m, owned, *(x.shape[3] for x in owned))
    own = (
        q,
        *(d_out or [None]),
        softmax,
        row_terms,
        result,
        shape,
        factor,
        heads < problem.q.shape[1],
        sum_queries,
        sum_keys,
    )
    launch_sweep(sum_pairs, problem, tile, slots, batch * heads * slots * key_tiles, owned, visited, *own)


@triton.jit
def _visit(
    inputs: tl.tuple,
    sizes: tl.tuple,
    home: tl.tuple,
    group: tl.tuple,
    member: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    cfg: tl.constexpr,
) -> tuple:
    """A member's sequence, head, and walk over the one tile at (`row`, `column`). `member` may be a vector."""
    batch, head = group[0] + member // group[2], group[1] + member % group[2]
    sequence = home if inputs.cu_queries is not None else locate(inputs, sizes, batch, 0, cfg)[0]
    first, inner, inner_end, end = tile_bounds(
        band_of(sequence, sizes, cfg), row, tl.minimum(row + cfg.m, sequence.queries), cfg
    )
    end = tl.minimum(end, column // cfg.n + 1)
    first = tl.minimum(tl.maximum(first, column // cfg.n), end)
    return sequence, head, walks(inputs, sizes, batch, head, row, (first, inner, inner_end, end), cfg)[1]


@triton.jit
def _load_queries(
    inputs: tl.tuple,
    descriptor: tl.tensor,
    sequence: tl.tuple,
    head: tl.tensor,
    row: tl.tensor,
    cfg: tl.constexpr,
    SECOND: tl.constexpr,
) -> tuple:
    """The operand of q or d_out. Each step loads its own, and pointers for that would take many registers."""
    if descriptor is None or inputs.cu_queries is not None:
        rows = row + tl.arange(0, cfg.m)[:, None]
        tile = load_owned(inputs, sequence.batch, head, sequence.q_start + rows, rows < sequence.queries, cfg, SECOND)
    else:
        tile = tl.reshape(descriptor.load([sequence.batch, head, row, 0]), descriptor.block_shape[2:])
    return operand(tile, cfg)


@triton.jit
def _pair_values(
    inputs: tl.tuple,
    sizes: tl.tuple,
    descriptors: tl.tuple,
    softmax: tl.tuple,
    row_terms: tl.tensor,
    sequence: tl.tuple,
    head: tl.tensor,
    scored: tl.tuple,  # the sequence and head whose bias and slope apply
    walk: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:
    queries = row + tl.arange(0, cfg.m)
    rows, numbers = queries[:, None], row_numbers(sizes, sequence, head, queries)
    q = _load_queries(inputs, descriptors[2], sequence, head, row, cfg, 0)
    k = load_visited(inputs, descriptors[0], sequence, head // cfg.group, column, cfg, True, 0)
    if row_terms is not None:
        d_out = _load_queries(inputs, descriptors[3], sequence, head, row, cfg, 1)
        v = load_visited(inputs, descriptors[1], sequence, head // cfg.group, column, cfg, True, 1)
        top, log_total, delta = load_row_terms(row_terms, numbers, queries < sequence.queries)
    else:
        top, log_total = load_softmax(softmax, numbers, queries < sequence.queries)
    stream, band = dropout_stream(inputs, sizes, sequence, head), band_of(sequence, sizes, cfg)
    products = row_products(q, k, cfg)
    scores = score_tile(products, inputs, sizes, scored[0], band, walk, 0, scored[1], rows, column, cfg, True)
    p = probabilities(scores[0], top[:, None], log_total[:, None], inputs, cfg)
    if row_terms is None:
        values = dropped(p, inputs, stream, row, column, cfg)
    else:
        dp = dropped(row_products(d_out, v, cfg), inputs, stream, row, column, cfg)
        values = score_gradient(p, dp, delta[:, None], inputs)
    return values  # rows past the end have no gradient, and their weights are not stored


@triton.jit
def sum_pairs(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    q_descriptor: tl.tensor,
    d_out_descriptor: tl.tensor,
    softmax: tl.tuple,
    row_terms: tl.tensor,
    result: tl.tensor,
    shape: tl.tuple,
    factor: tl.tensor,
    SUM_HEADS: tl.constexpr,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
    cfg: tl.constexpr,
) -> None:
    sizes, program = unpin(sizes), tl.program_id(0)
    batches, heads, key_tiles = shape[0] >> 2, shape[1] >> 2, shape[4] >> 2
    slot, matrix = program // key_tiles % sizes.slots, program // key_tiles // sizes.slots
    home, start = owned_sequence(
        inputs, sizes, matrix // heads, slot, cfg, SUM_QUERIES, cfg.n if SUM_QUERIES else cfg.m
    )
    key_tile = start // cfg.n if SUM_QUERIES else program % key_tiles
    first_row = start * 0 if SUM_QUERIES else start
    if not SUM_KEYS and key_tile * cfg.n >= home.key_room:
        return
    row_steps = tl.cdiv(home.queries, cfg.m) if SUM_QUERIES else (start < home.queries).to(tl.int32)

    key_steps = tl.cdiv(home.key_room, cfg.n) if SUM_KEYS else 1
    # The result's matrix sums `members` pairs of (batch, head), of which `span` in a row share a batch.
    span = sizes.heads if SUM_HEADS else 1
    members, group = sizes.batch // batches * span, (matrix // heads, matrix % heads, span)

    sums = tl.zeros((cfg.m, cfg.n), tl.float32)
    for tile in tl.range(row_steps * key_steps, disable_licm=True):
        row = first_row + tile // key_steps * cfg.m
        column = (tile % key_steps if SUM_KEYS else key_tile) * cfg.n
        for first in tl.range(0, members, 32, disable_licm=True):
            # Asking 32 members at once leaves a loop with no hidden tile in it, whose loads can be pipelined.
            lanes = tl.arange(0, 32)
            walk = _visit(inputs, sizes, home, group, tl.minimum(first + lanes, members - 1), row, column, cfg)[2]
            sees, flags = (
                (walk.steps > 0) & (first + lanes < members),
                tl.full((32,), 1, tl.int64) << lanes.to(tl.int64),
            )
            pending, partial = tl.sum(tl.where(sees, flags, 0)), tl.sum(tl.where(walk.partial_step == 0, flags, 0))
            for _ in tl.range(tl.sum(sees.to(tl.int32)), num_stages=cfg.stages):
                flag = pending & -pending
                pending ^= flag
                member = first + (flag.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # the flag's exponent
                sequence, head, own = _visit(inputs, sizes, home, group, member, row, column, cfg)
                # The kind of tile is known already, so that the plan's lists need not be read again.
                known = Walk(
                    1,
                    0,
                    0,
                    0,
                    ((partial & flag) == 0).to(tl.int32),
                    0,
                    0,
                    own.bits,
                    own.bits_stride,
                    own.inner,
                    own.inner_end,
                )
                descriptors, scored = (k_descriptor, v_descriptor, q_descriptor, d_out_descriptor), (sequence, head)
                if d_out_descriptor is not None and inputs.slopes is None and inputs.cu_queries is None:
                    scored = (home, group[1])  # all members share the bias, so its load leaves the loop
                sums += _pair_values(
                    inputs, sizes, descriptors, softmax, row_terms, sequence, head, scored, known, row, column, cfg
                )

    result += matrix.to(tl.int64) * (shape[2] >> 2) * shape[3]
    i, j = first_row + tl.arange(0, cfg.m)[:, None], key_tile * cfg.n + tl.arange(0, cfg.n)[None, :]
    sums *= factor
    if SUM_QUERIES:
        tl.store(result + home.k_start + j, tl.sum(sums, axis=0, keep_dims=True), mask=j < home.key_room)
    elif SUM_KEYS:
        tl.store(result + home.q_start + i, tl.sum(sums, axis=1, keep_dims=True), mask=i < home.queries)
    else:
        pointers = result + (home.q_start + i).to(tl.int64) * shape[3] + home.k_start + j
        end = shape[3] if inputs.cu_keys is None else home.key_room
        tl.store(pointers, sums, mask=(i < home.queries) & (j < end))
