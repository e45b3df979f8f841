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
from .ranges import band_of, column_at, locate, owned_sequence, tile_bounds, unpin, walks
from .scores import dropout_stream, dropped, probabilities, score_gradient, score_tile
from .signature import count_slots, launch_sweep, readable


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
    tile = choose_tile("pairs", problem, kernel_target(result))
    sum_queries, sum_keys = rows < queries, columns < keys
    slots = count_slots(problem, keys, tile.n) if sum_queries else count_slots(problem, queries, tile.m)
    key_tiles = 1 if sum_queries or sum_keys else ceil_div(keys, tile.n)
    shape = (pin(batch), pin(heads), pin(rows), columns, pin(key_tiles))
    own = (softmax, row_terms, result, shape, factor, sum_queries, sum_keys)
    launch_sweep(sum_pairs, problem, tile, slots, batch * heads * slots * key_tiles, owned, visited, *own)


@triton.jit
def sum_pairs(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    softmax: tl.tuple,
    row_terms: tl.tensor,
    result: tl.tensor,
    shape: tl.tuple,
    factor: tl.tensor,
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

    sums = tl.zeros((cfg.m, cfg.n), tl.float32)
    for other in range(sizes.batch // batches * (sizes.heads // heads)):
        batch, head = matrix // heads + other // (sizes.heads // heads), matrix % heads + other % (sizes.heads // heads)
        sequence = home if inputs.cu_queries is not None else locate(inputs, sizes, batch, slot, cfg)[0]
        band = band_of(sequence, sizes, cfg)
        for row_step in range(row_steps):
            row = first_row + row_step * cfg.m
            first, _, _, end = tile_bounds(band, row, tl.minimum(row + cfg.m, sequence.queries), cfg)
            if not SUM_KEYS:
                first, end = tl.minimum(tl.maximum(first, key_tile), end), tl.minimum(end, key_tile + 1)
                first = tl.minimum(first, end)
            walk = walks(inputs, sizes, batch, head, row, (first, first, first, end), cfg)[1]
            for step in range(walk.steps):
                column, queries = column_at(inputs, walk, step, cfg), row + tl.arange(0, cfg.m)
                rows = queries[:, None]
                live, stored = rows < sequence.queries, sequence.q_start + rows
                numbers = row_numbers(sizes, sequence, head, queries)
                q = operand(load_owned(inputs, batch, head, stored, live, cfg, 0), cfg)
                k = load_visited(inputs, k_descriptor, sequence, head // cfg.group, column, cfg, True, 0)
                if row_terms is not None:
                    d_out = operand(load_owned(inputs, batch, head, stored, live, cfg, 1), cfg)
                    v = load_visited(inputs, v_descriptor, sequence, head // cfg.group, column, cfg, True, 1)
                    top, log_total, delta = load_row_terms(row_terms, numbers, queries < sequence.queries)
                else:
                    top, log_total = load_softmax(softmax, numbers, queries < sequence.queries)
                stream = dropout_stream(inputs, sizes, sequence, head)
                products = row_products(q, k, cfg)
                scores = score_tile(products, inputs, sizes, sequence, band, walk, step, head, rows, column, cfg, True)
                p = probabilities(scores[0], top[:, None], log_total[:, None], inputs, cfg)
                if row_terms is None:
                    values = dropped(p, inputs, stream, row, column, cfg)
                else:
                    dp = dropped(row_products(d_out, v, cfg), inputs, stream, row, column, cfg)
                    values = score_gradient(p, dp, delta[:, None], inputs)
                sums += tl.where(live, values, 0.0)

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
