"""The forward pass. Decoding is the same kernel, with a KV head's query heads folded into rows and the keys split."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, next_power_of_2, pin
from fusedformer.kernels.device import Target, kernel_target
from fusedformer.kernels.opaque import opaque_functional

from .configs import Tile, choose_tile, is_split
from .memory import load_owned, load_rows, load_visited, row_numbers, row_pointers, store_rows
from .presplit import for_visits
from .problem import Problem, Softmax
from .products import add_weighted, operand, row_products
from .ranges import assign, band_of, column_at, locate, tile_bounds, unpin, walks
from .scores import LOG2_E, dropout_stream, dropped, score_tile
from .signature import count_slots, empty_rows, is_natural, launch_sweep, readable, view

MAX_SPLITS = tl.constexpr(128)
_DECODE_QUERIES = 32
_MIN_SPLIT_KEYS = 128


def _empty_results(problem: Problem, want_lse: bool, save: bool) -> list[Tensor]:
    q, row_values = problem.q, want_lse + save + (save and is_natural(problem))
    rows = [q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(row_values)]
    return [empty_rows(q, problem.v.shape[3]), *rows]


def unpack_results(results: list[Tensor], want_lse: bool) -> tuple[Tensor, Tensor | None, Softmax]:
    rows: list[Tensor | None] = [*results[1:], None, None] if want_lse else [None, *results[1:], None, None]
    return results[0], rows[0], Softmax(rows[1], rows[2])


@opaque_functional(_empty_results)
def attention_forward(problem: Problem, want_lse: bool, save: bool) -> list[Tensor]:
    """The output, then the log-sum-exp if it is wanted, then with `save` the tensors of a `Softmax`."""
    filled = _empty_results(problem, want_lse, save)
    out, lse, softmax = unpack_results(filled, want_lse)
    problem = readable(problem)
    gpu, (batch, heads, queries, _) = kernel_target(out), out.shape
    fold, splits, chunk, partials, visited = 1, 1, 0, None, (problem.k, problem.v)
    decodes = queries <= _DECODE_QUERIES and problem.dropout.seed is None and problem.intervals.cu_queries is None
    # Decoding reads each key once, so it splits float32 inside the dots. Other kernels would not repeat its scores.
    if decodes and not (is_split(problem) and softmax.top is not None):
        tile, fold, splits, chunk = _decode_schedule(problem, gpu)
    else:
        tile, visited = choose_tile("forward", problem, gpu), for_visits(problem, *visited)
    if splits > 1:  # each row of each split: its sum, then its top and total
        shape = (batch * heads * queries, splits, out.shape[3] + 8)
        partials = torch.empty(shape, dtype=torch.float32, device=out.device)
    slots = count_slots(problem, queries * fold, tile.m)
    results = (view(out), softmax, lse, partials, pin(splits))
    programs, tensors = batch * heads // fold * slots * splits, ((problem.q,), visited)
    launch_sweep(attend_rows, problem, tile, slots, programs, *tensors, *results, pin(chunk), fold=fold)
    if splits > 1:
        launch_sweep(merge_splits, problem, Tile(1, 16, 4, 1), queries, batch * heads * queries, *tensors, *results)
    return filled


def _decode_schedule(problem: Problem, gpu: Target) -> tuple[Tile, int, int, int]:
    """The tile, the heads to fold, the number of splits and the tiles in each."""
    tile = choose_tile("decode", problem, gpu)
    (batch, heads, queries, _), (_, kv_heads, keys, _) = problem.q.shape, problem.k.shape
    plan, left, right = problem.tiles.by_query, problem.intervals.left, problem.intervals.right
    fold = heads // kv_heads if plan is None or plan.shape[1] == 1 else 1
    rows = min(max(next_power_of_2(queries * fold), 16), tile.m)
    programs = batch * heads // fold * ceil_div(queries * fold, rows)
    reach = keys if left is None or right is None else min(keys, left + right + queries + tile.n)
    splits = max(
        min(ceil_div(tile.occupancy * gpu.processors, programs), reach // _MIN_SPLIT_KEYS, MAX_SPLITS.value), 1
    )
    chunk = ceil_div(reach, splits * tile.n)
    return tile._replace(m=rows), fold, ceil_div(reach, chunk * tile.n), chunk


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A row that has seen nothing yet is shifted by 0, since -inf - -inf is NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _softmax_step(scores: tl.tensor, top: tl.tensor, to_log2: tl.tensor) -> tuple:
    """Unnormalised p, the rows' new top, and the factor that brings earlier sums in line with it."""
    new_top = tl.maximum(top, tl.max(scores, axis=1))
    shift = _finite(new_top)
    # Subtracting first is exact for huge scores, and measures no slower than one multiply-add.
    return tl.exp2((scores - shift[:, None]) * to_log2), new_top, tl.exp2((top - shift) * to_log2)


@triton.jit
def _finish(
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    inputs: tl.tuple,
    sizes: tl.tuple,
    sequence: tl.tuple,
    head: tl.tensor,
    queries: tl.tensor,
    results: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    """Normalise and store rows. `head` and `queries` are [rows]."""
    out, softmax, lse = results
    gain = inputs.dropout.gain
    if inputs.sinks is not None:
        sink = tl.load(inputs.sinks + head).to(tl.float32)
        shift = _finite(tl.maximum(top, sink))
        decay = tl.exp2((top - shift) * LOG2_E)
        top, total, gain = shift, total * decay + tl.exp2((sink - shift) * LOG2_E), gain * decay
    blind, live = total == 0, queries < sequence.queries
    total = tl.where(blind, 1.0, total)
    pointers = row_pointers(out, sequence.batch, head[:, None], sequence.q_start + queries[:, None])
    store_rows(pointers, live[:, None], sums * (gain / total)[:, None], cfg.v_dim)

    numbers = row_numbers(sizes, sequence, head, queries)
    top, log_total = _finite(top), tl.log2(total)
    if lse is not None:
        natural = top if cfg.natural else top * inputs.scale
        tl.store(lse + numbers, tl.where(blind, float("-inf"), natural + log_total / LOG2_E), mask=live)
    if softmax.log_total is not None:
        tl.store(softmax.log_total + numbers, log_total, mask=live)
        tl.store(softmax.top + numbers, top, mask=live)
    elif softmax.top is not None:
        tl.store(softmax.top + numbers, top + log_total / inputs.to_log2, mask=live)


@triton.jit
def attend_rows(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    out: tl.tuple,
    softmax: tl.tuple,
    lse: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    chunk: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    sizes, program = unpin(sizes), tl.program_id(0)
    if partials is not None:
        pieces = tl.num_programs(0) // (splits >> 2)
        split, program = program // pieces, program % pieces
    batch, head, slot = assign(program, sizes, sizes.heads // cfg.fold, cfg)
    sequence, start = locate(inputs, sizes, batch, slot, cfg)
    if start >= sequence.queries * cfg.fold:
        return
    head *= cfg.fold
    folded = start + tl.arange(0, cfg.m)
    heads, queries = head + folded % cfg.fold, folded // cfg.fold
    row_heads, rows = heads[:, None] if cfg.fold > 1 else head, queries[:, None]
    row, row_end = start // cfg.fold, tl.minimum(tl.cdiv(start + cfg.m, cfg.fold), sequence.queries)

    band = band_of(sequence, sizes, cfg)
    first, inner, inner_end, end = tile_bounds(band, row, row_end, cfg)
    if partials is not None:
        first = tl.minimum(first + split * (chunk >> 2), end)
        end = tl.minimum(first + (chunk >> 2), end)
    both = walks(inputs, sizes, batch, head, row, (first, inner, inner_end, end), cfg)
    stream, kv_head = dropout_stream(inputs, sizes, sequence, head), head // cfg.group
    q = operand(load_owned(inputs, batch, row_heads, sequence.q_start + rows, rows < sequence.queries, cfg, 0), cfg)

    sums = tl.zeros((cfg.m, cfg.v_block), tl.float32)
    top = tl.full((cfg.m,), float("-inf"), tl.float32)
    total = tl.zeros((cfg.m,), tl.float32)
    for EDGE in tl.static_range(1 if cfg.one_loop else 0, 2):
        if both[EDGE].steps > 0:  # or the path round an empty loop makes the assembler serialize the dots
            following = column_at(inputs, both[EDGE], 0, cfg)
            last, p, decay = following, tl.zeros((cfg.m, cfg.n), tl.float32), tl.full((cfg.m,), 1.0, tl.float32)
            for step in tl.range(both[EDGE].steps, disable_licm=not cfg.hoist):
                column, following = following, column_at(inputs, both[EDGE], step + 1, cfg)
                k = load_visited(inputs, k_descriptor, sequence, kv_head, column, cfg, EDGE, 0)
                v = load_visited(inputs, v_descriptor, sequence, kv_head, last if cfg.lag else column, cfg, EDGE, 1)
                products = row_products(q, k, cfg)
                if cfg.lag:  # the last tile's product runs on the tensor cores during this tile's softmax
                    sums = add_weighted(sums * decay[:, None], p, v, cfg)
                    # Not `column`: Triton would not carry that copy, nor pipeline a load two steps behind.
                    last = column_at(inputs, both[EDGE], step, cfg)
                scores = score_tile(
                    products, inputs, sizes, sequence, band, both[EDGE], step, row_heads, rows, column, cfg, EDGE
                )[0]
                p, top, decay = _softmax_step(scores, top, inputs.to_log2)
                total = total * decay + tl.sum(p, axis=1)
                p = dropped(p, inputs, stream, start, column, cfg)
                if not cfg.lag:
                    sums = add_weighted(sums * decay[:, None], p, v, cfg)
            if cfg.lag:
                v = load_visited(inputs, v_descriptor, sequence, kv_head, last, cfg, EDGE, 1)
                sums = add_weighted(sums * decay[:, None], p, v, cfg)

    if partials is None:
        _finish(sums, top, total, inputs, sizes, sequence, heads, queries, (out, softmax, lse), cfg)
    else:
        live = queries < sequence.queries
        partials += (row_numbers(sizes, sequence, heads, queries) * (splits >> 2) + split) * (cfg.v_dim + 8)
        store_rows(partials[:, None], (live & (total != 0))[:, None], sums, cfg.v_dim)
        tl.store(partials + cfg.v_dim, top, mask=live)
        tl.store(partials + cfg.v_dim + 1, total, mask=live)


@triton.jit
def merge_splits(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    out: tl.tuple,
    softmax: tl.tuple,
    lse: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """One program a row."""
    WIDTH: tl.constexpr = cfg.v_dim + 8
    sizes, splits = unpin(sizes), splits >> 2
    batch, head, slot = assign(tl.program_id(0), sizes, sizes.heads, cfg)
    sequence, query = locate(inputs, sizes, batch, slot, cfg)
    partials += row_numbers(sizes, sequence, head, query) * splits * WIDTH
    every = tl.arange(0, MAX_SPLITS)
    top = tl.max(tl.load(partials + every * WIDTH + cfg.v_dim, mask=every < splits, other=float("-inf")))
    sums, totals = tl.zeros((cfg.n, cfg.v_block), tl.float32), tl.zeros((cfg.n, 1), tl.float32)
    for start in range(0, splits, cfg.n):
        split = start + tl.arange(0, cfg.n)[:, None]
        pointers = partials + split * WIDTH
        weight = tl.exp2((tl.load(pointers + cfg.v_dim, split < splits, float("-inf")) - _finite(top)) * inputs.to_log2)
        total = tl.load(pointers + cfg.v_dim + 1, split < splits, 0.0)
        sums += weight * load_rows(pointers, total != 0, cfg.v_dim, cfg.v_block)
        totals += weight * total
    row = tl.zeros((1,), tl.int32)
    sums, total = tl.sum(sums, axis=0, keep_dims=True), tl.sum(totals, axis=0)
    _finish(sums, top + row, total, inputs, sizes, sequence, head + row, query + row, (out, softmax, lse), cfg)
