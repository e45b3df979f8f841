"""The forward pass. Decoding is the same kernel, with a KV head's query heads folded into rows and the keys split."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.exp import LOG2_E
from fusedformer.kernels.common.no_specialize import decode, no_specialize
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import Target, kernel_target

from .configs import Tile, choose_tile, is_split
from .memory import load_resident, load_rows, load_streamed, row_numbers, row_pointers, store_rows
from .mma import add_weighted, for_streaming, operand, row_products
from .paging import lacks_pages, pages_at
from .params import Sweep, count_slots, empty_rows, readable, scales_first, view
from .problem import EVERYTHING, MAX_SPLITS, Problem, Softmax
from .schedule import decode_sizes, locate, work_tile
from .scores import dropped, head_rng, score_tile
from .softmax import finite, online_softmax_step
from .tile_ranges import ScoreTile, band_of, column_at, tile_bounds, tile_ranges

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_DECODE_QUERIES = 32
_MIN_SPLIT_KEYS = 128


def _empty_results(problem: Problem, want_lse: bool, save: bool) -> list[Tensor]:
    q, row_values = problem.q, want_lse + save + (save and scales_first(problem))
    rows = [q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(row_values)]
    return [empty_rows(q, problem.v.shape[3]), *rows]


def unpack_results(results: list[Tensor], want_lse: bool) -> tuple[Tensor, Tensor | None, Softmax]:
    rows: list[Tensor | None] = [*results[1:], None, None] if want_lse else [None, *results[1:], None, None]
    return results[0], rows[0], Softmax(rows[1], rows[2])


@custom_op(allocate=_empty_results)
def attention_forward(problem: Problem, want_lse: bool, save: bool) -> list[Tensor]:
    """The output, then the log-sum-exp if it is wanted, then with `save` the tensors of a `Softmax`."""
    filled = _empty_results(problem, want_lse, save)
    out, lse, softmax = unpack_results(filled, want_lse)
    problem = readable(problem)
    gpu, (batch, heads, queries, _) = kernel_target(out), out.shape
    fold, splits, chunk, partials, streamed = 1, 1, 0, None, (problem.k, problem.v)
    decodes = queries <= _DECODE_QUERIES and problem.dropout.seed is None and problem.intervals.cu_queries is None
    # Decoding reads each key once, so it splits float32 inside the dots. Other kernels would not repeat its scores.
    if problem.block_table is not None or (decodes and not (is_split(problem) and softmax.row_max is not None)):
        tile, fold, splits, chunk = _decode_schedule(problem, gpu)
    else:
        tile, streamed = choose_tile("forward", problem, gpu), for_streaming(problem, *streamed)
    if splits > 1:  # For each row, each split writes its accumulator, then its row_max and row_sum.
        shape = (batch * heads * queries, splits, out.shape[3] + 8)
        partials = torch.empty(shape, dtype=torch.float32, device=out.device)
    sweep = Sweep(problem, tile, count_slots(problem, queries * fold, tile.m), (problem.q,), streamed, fold=fold)
    results = (view(out), softmax, lse, partials, no_specialize(splits))
    sweep.launch(attention_fwd, batch * heads // fold * splits, *results, no_specialize(chunk))
    if splits > 1:
        if problem.block_table is not None:  # Every token has partial results, so none has to find its document.
            sweep = sweep._replace(problem=problem._replace(intervals=EVERYTHING, block_table=None))
        sweep._replace(tile=Tile(1, 16, 4, 1), slots=queries, fold=1).launch(combine_splits, batch * heads, *results)
    return filled


def _decode_schedule(problem: Problem, gpu: Target) -> tuple[Tile, int, int, int]:
    """The tile, the heads to fold, the number of splits and the tiles in each. Paged calls all take it."""
    tile = choose_tile("decode", problem, gpu)
    (batch, heads, queries, _), kv_heads, keys = problem.q.shape, problem.k.shape[1], problem.key_count()
    longest = queries
    if problem.intervals.cu_queries is not None:
        # The host does not know the documents' lengths. Rows that decoding leaves idle cost little, since it waits for
        # memory, so the tile is chosen for the longest that a document can be beside others of one query.
        batch = max(min(problem.intervals.cu_queries.shape[0] - 1, queries), 1)
        queries, longest = ceil_div(queries, batch), queries - batch + 1
    plan, left, right = problem.tiles.by_query, problem.intervals.left, problem.intervals.right
    fold = heads // kv_heads if plan is None or plan.shape[1] == 1 else 1
    rows = min(max(next_power_of_2(longest * fold), 16), tile.m)
    programs = batch * heads // fold * ceil_div(queries * fold, rows)
    reach = keys if left is None or right is None else min(keys, left + right + queries + tile.n)
    splits = max(min(ceil_div(tile.occupancy * gpu.sm_count, programs), reach // _MIN_SPLIT_KEYS, MAX_SPLITS), 1)
    if problem.block_table is not None:
        # A table may be far wider than its sequences, so the kernel divides each one's own keys among the splits.
        tile = tile._replace(m=rows, tma=False, lag=False)
        return tile, fold, problem.splits or splits, ceil_div(_MIN_SPLIT_KEYS, tile.n)
    chunk = ceil_div(reach, splits * tile.n)
    return tile._replace(m=rows), fold, ceil_div(reach, chunk * tile.n), chunk


@triton.jit
def _finish(state: tl.tuple, inputs: tl.tuple, where: tl.tuple, results: tl.tuple, cfg: tl.constexpr) -> None:
    """Normalise and store the online softmax's `state`. `where` is (sequence, heads [rows], queries [rows])."""
    acc, row_max, row_sum = state
    sequence, head, queries = where
    out, softmax, lse = results
    gain = inputs.dropout.gain
    if inputs.sinks is not None:
        sink = tl.load(inputs.sinks + head).to(tl.float32)
        shift = finite(tl.maximum(row_max, sink))
        rescale = tl.exp2((row_max - shift) * LOG2_E)
        row_max, row_sum, gain = shift, row_sum * rescale + tl.exp2((sink - shift) * LOG2_E), gain * rescale
    empty, live = row_sum == 0, queries < sequence.queries
    row_sum = tl.where(empty, 1.0, row_sum)
    pointers = row_pointers(out, sequence.batch, head[:, None], sequence.q_start + queries[:, None])
    store_rows(pointers, live[:, None], acc * (gain / row_sum)[:, None], cfg.v_dim)

    numbers = row_numbers(sequence, head, queries)
    row_max, log_sum = finite(row_max), tl.log2(row_sum)
    if lse is not None:
        largest = row_max if cfg.scale_first else row_max * inputs.scale
        tl.store(lse + numbers, tl.where(empty, float("-inf"), largest + log_sum / LOG2_E), mask=live)
    if softmax.log_sum is not None:
        tl.store(softmax.log_sum + numbers, log_sum, mask=live)
        tl.store(softmax.row_max + numbers, row_max, mask=live)
    elif softmax.row_max is not None:
        tl.store(softmax.row_max + numbers, row_max + log_sum / inputs.to_log2, mask=live)


@triton.jit
def attention_fwd(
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
    """FlashAttention-2's forward: q [batch, heads, L, dim] and k, v [batch, kv heads, S, dim] -> `out`, shaped like q.

    A program holds `cfg.m` queries, and streams their visible keys through an online softmax. With `partials` it is
    split-KV (Flash-Decoding): it takes `chunk` tiles of keys, and `combine_splits` finishes the rows.

    With a block table, k and v are [pages, kv heads, page size, dim], and `chunk` is only the least that a split takes.
    """
    sizes, program = decode_sizes(sizes), tl.program_id(0)
    if partials is not None:
        pieces = tl.num_programs(0) // decode(splits)
        split, program = program // pieces, program % pieces
    batch, head, slot = work_tile(program, sizes, sizes.heads // cfg.fold, cfg)
    sequence, start = locate(inputs, sizes, batch, slot, cfg)
    if start >= sequence.queries * cfg.fold:
        return
    head *= cfg.fold
    folded = start + tl.arange(0, cfg.m)
    heads, queries = head + folded % cfg.fold, folded // cfg.fold
    row_heads, rows = heads[:, None] if cfg.fold > 1 else head, queries[:, None]
    row, row_end = start // cfg.fold, tl.minimum(tl.cdiv(start + cfg.m, cfg.fold), sequence.queries)

    band = band_of(sequence, cfg)
    first, inner, inner_end, end = tile_bounds(band, row, row_end, cfg)
    if partials is not None:
        chunk = decode(chunk)
        if inputs.pages is not None:
            chunk = tl.maximum(tl.cdiv(end - first, decode(splits)), chunk)
        first = tl.minimum(first + split * chunk, end)
        end = tl.minimum(first + chunk, end)
    ranges = tile_ranges(inputs, sequence, head, row, (first, inner, inner_end, end), cfg)
    rng, kv_head = head_rng(inputs, sequence, head), head // cfg.group
    tile = load_resident(inputs, (batch, row_heads, sequence.q_start + rows), rows < sequence.queries, cfg, 0)
    q = operand(tile, cfg)

    acc = tl.zeros((cfg.m, cfg.v_block), tl.float32)
    row_max = tl.full((cfg.m,), float("-inf"), tl.float32)
    row_sum = tl.zeros((cfg.m,), tl.float32)
    for MASKED in tl.static_range(1 if cfg.one_loop else 0, 2):
        if ranges[MASKED].steps > 0:  # If the loop could be empty, ptxas would serialize its tensor-core products.
            following = column_at(inputs, ranges[MASKED], 0, cfg)
            next_pages = pages_at(inputs, sequence, following, cfg)
            last, p, rescale = following, tl.zeros((cfg.m, cfg.n), tl.float32), tl.full((cfg.m,), 1.0, tl.float32)
            for step in tl.range(ranges[MASKED].steps, disable_licm=not cfg.hoist):
                column, following = following, column_at(inputs, ranges[MASKED], step + 1, cfg)
                pages, next_pages = next_pages, pages_at(inputs, sequence, following, cfg)
                k = load_streamed(inputs, k_descriptor, (sequence, kv_head, column, pages), cfg, MASKED, 0)
                v_column = last if cfg.lag else column
                v = load_streamed(inputs, v_descriptor, (sequence, kv_head, v_column, pages), cfg, MASKED, 1)
                products = row_products(q, k, cfg)
                if cfg.lag:  # The previous tile's product runs on the tensor cores during this tile's softmax.
                    acc = add_weighted(acc * rescale[:, None], p, v, cfg)
                    # This equals `column`. Triton would neither carry a copy round the loop nor pipeline its load.
                    last = column_at(inputs, ranges[MASKED], step, cfg)
                at = ScoreTile(band, ranges[MASKED], step, rows, column, row)
                scores = score_tile(products, inputs, (sequence, row_heads), at, cfg, MASKED)[0]
                p, row_max, rescale = online_softmax_step(scores, row_max, inputs.to_log2)
                row_sum = row_sum * rescale + tl.sum(p, axis=1)
                p = dropped(p, inputs, rng, start, column, cfg)
                if not cfg.lag:
                    acc = add_weighted(acc * rescale[:, None], p, v, cfg)
            if cfg.lag:
                v = load_streamed(inputs, v_descriptor, (sequence, kv_head, last), cfg, MASKED, 1)
                acc = add_weighted(acc * rescale[:, None], p, v, cfg)

    if inputs.pages is not None:  # The host cannot check the table without waiting, so a bad one gives NaN.
        row_sum = tl.where(lacks_pages(inputs, sequence, first, end, cfg), float("nan"), row_sum)
    if partials is None:
        _finish((acc, row_max, row_sum), inputs, (sequence, heads, queries), (out, softmax, lse), cfg)
    else:
        live = queries < sequence.queries
        partials += (row_numbers(sequence, heads, queries) * decode(splits) + split) * (cfg.v_dim + 8)
        store_rows(partials[:, None], (live & (row_sum != 0))[:, None], acc, cfg.v_dim)
        tl.store(partials + cfg.v_dim, row_max, mask=live)
        tl.store(partials + cfg.v_dim + 1, row_sum, mask=live)


@triton.jit
def combine_splits(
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
    """The reduction of split-KV: `partials` [rows, splits, v dim + 8] -> `out`. A program takes one row."""
    WIDTH: tl.constexpr = cfg.v_dim + 8
    sizes, splits = decode_sizes(sizes), decode(splits)
    batch, head, slot = work_tile(tl.program_id(0), sizes, sizes.heads, cfg)
    sequence, query = locate(inputs, sizes, batch, slot, cfg)
    partials += row_numbers(sequence, head, query) * splits * WIDTH
    every = tl.arange(0, _MAX_SPLITS)
    row_max = tl.max(tl.load(partials + every * WIDTH + cfg.v_dim, mask=every < splits, other=float("-inf")))
    acc, row_sums = tl.zeros((cfg.n, cfg.v_block), tl.float32), tl.zeros((cfg.n, 1), tl.float32)
    for start in range(0, splits, cfg.n):
        split = start + tl.arange(0, cfg.n)[:, None]
        pointers = partials + split * WIDTH
        split_max = tl.load(pointers + cfg.v_dim, split < splits, float("-inf"))
        weight = tl.exp2((split_max - finite(row_max)) * inputs.to_log2)
        row_sum = tl.load(pointers + cfg.v_dim + 1, split < splits, 0.0)
        acc += weight * load_rows(pointers, row_sum != 0, cfg.v_dim, cfg.v_block)
        row_sums += weight * row_sum
    row = tl.zeros((1,), tl.int32)
    acc, row_sum = tl.sum(acc, axis=0, keep_dims=True), tl.sum(row_sums, axis=0)
    _finish((acc, row_max + row, row_sum), inputs, (sequence, head + row, query + row), (out, softmax, lse), cfg)
