"""The backward pass: one sweep by query for dQ and one by key for dK and dV, so that it is deterministic.

With `Tile.one_pass` the first sweep only prepares the rows, and the second also accumulates dQ with atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.partials import add_partials
from fusedformer.kernels.runtime.arguments import contiguous
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target

from .configs import Tile, choose_tile
from .dbias import launch_dbias
from .memory import live_columns, load_resident, load_rows, load_streamed, row_numbers, row_pointers, store_rows
from .mma import add_weighted, for_streaming, operand, row_products
from .params import Sweep, aligned, count_slots, descriptor, readable, view
from .problem import Gradients, Problem, Softmax
from .relative import store_ends, sum_diagonals, zero_partials
from .schedule import decode_sizes, locate, work_tile
from .scores import dropped, head_rng, score_tile
from .softmax import load_row_stats, load_softmax, probabilities, score_gradient, store_row_stats
from .tile_ranges import Band, ScoreTile, band_of, column_at, tile_bounds, tile_ranges

_ROWS_ONLY = Tile(32, 16, 4, 1)  # for kernels that only read and write their own rows


@custom_op("row_stats", "gradients")
def attention_backward(
    problem: Problem,
    out: Tensor,
    softmax: Softmax,
    d_out: Tensor,
    d_lse: Tensor | None,
    row_stats: Tensor,
    gradients: Gradients,
) -> None:
    """Fill the gradients that are not None, and `row_stats` as `store_row_stats` describes."""
    problem, out, d_out = readable(problem), aligned(out), aligned(d_out)
    softmax = Softmax(*map(contiguous, softmax))
    d_lse = contiguous(d_lse)
    gpu, (batch, heads, queries, _), (_, kv_heads, keys, _) = kernel_target(out), out.shape, problem.k.shape
    by_query, by_key = (problem.q, d_out), (problem.k, problem.v)
    d_table = gradients.relative_bias
    streams_keys = gradients.q is not None or gradients.bias is not None or d_table is not None
    streamed = for_streaming(problem, *by_key) if streams_keys else by_key

    tile, key_tile, dq_accum = choose_tile("dq", problem, gpu), choose_tile("dkv", problem, gpu), None
    if key_tile.one_pass and gpu.has_tma and gradients.q is not None and gradients.k is not None and d_table is None:
        if out.element_size() == 2 and not (problem.deterministic or torch.are_deterministic_algorithms_enabled()):
            tile, dq_accum = _ROWS_ONLY, torch.empty(problem.q.shape, dtype=torch.float32, device=out.device)
    over_queries = Sweep(problem, tile, count_slots(problem, queries, tile.m), by_query, streamed)
    results = (view(gradients.q), None) if dq_accum is None else (None, view(dq_accum))
    partials = None if d_table is None else zero_partials(over_queries, d_table)
    over_queries.launch(attention_dq, batch * heads, row_stats, softmax, view(out), d_lse, *results, partials)
    if d_table is not None and partials is not None:
        add_partials(partials.view(1, -1, d_table.numel()), (d_table,))

    if gradients.bias is not None:
        launch_dbias(problem, by_query, streamed, None, row_stats, gradients.bias, 1.0)

    if gradients.k is not None or gradients.v is not None:
        slots, d_k, d_v = count_slots(problem, keys, key_tile.m), view(gradients.k), view(gradients.v)
        over_keys = Sweep(problem, key_tile, slots, by_key, for_streaming(problem, *by_query), by_key=True)
        dq_descriptor = None if dq_accum is None else descriptor(dq_accum, key_tile.n, dq_accum.shape[3])
        for targets in [(d_k, None), (None, d_v)] if key_tile.separate and d_k and d_v else [(d_k, d_v)]:
            over_keys.launch(attention_dkv, batch * kv_heads, row_stats, *targets, dq_descriptor)

    if dq_accum is not None:
        over_queries.launch(convert_dq, batch * heads, view(dq_accum), view(gradients.q))


@triton.jit
def attention_dq(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    row_stats: tl.tensor,
    softmax: tl.tuple,
    out: tl.tuple,
    d_lse: tl.tensor,
    d_q: tl.tuple,
    dq_accum: tl.tuple,
    partials: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """FlashAttention-2's backward for `d_q` [batch, heads, L, dim]. A program holds `cfg.m` queries and streams keys.

    It first does the preprocessing for all the backward kernels: it fills `row_stats` and zeroes `dq_accum`. With
    `partials`, from `zero_partials`, it also sums dS by distance for the relative bias's gradient.
    """
    sizes = decode_sizes(sizes)
    batch, head, slot = work_tile(tl.program_id(0), sizes, sizes.heads, cfg)
    sequence, row = locate(inputs, sizes, batch, slot, cfg)
    if row >= sequence.queries:
        return
    queries = row + tl.arange(0, cfg.m)
    rows, numbers = queries[:, None], row_numbers(sequence, head, queries)
    live, stored = rows < sequence.queries, sequence.q_start + rows
    upstream = load_resident(inputs, (batch, head, stored), live, cfg, 1)
    result = load_rows(row_pointers(out, batch, head, stored), live, cfg.v_dim, cfg.v_block)
    delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), axis=1)
    if d_lse is not None:
        delta -= tl.load(d_lse + numbers, mask=queries < sequence.queries, other=0.0)
    row_max, log_sum = load_softmax(softmax, numbers, queries < sequence.queries)
    store_row_stats(row_stats, numbers, queries < sequence.queries, row_max, log_sum, delta)
    if dq_accum is not None:
        store_rows(
            row_pointers(dq_accum, batch, head, stored), live, tl.zeros((cfg.m, cfg.dim_block), tl.float32), cfg.dim
        )

    if d_q is not None or partials is not None:
        q, d_out = operand(load_resident(inputs, (batch, head, stored), live, cfg, 0), cfg), operand(upstream, cfg)
        band = band_of(sequence, cfg)
        bounds = tile_bounds(band, row, tl.minimum(row + cfg.m, sequence.queries), cfg)
        ranges = tile_ranges(inputs, sequence, head, row, bounds, cfg)
        rng = head_rng(inputs, sequence, head)
        acc = tl.zeros((cfg.m, cfg.dim_block), tl.float32)
        ends = tl.zeros((cfg.m,), tl.float32), tl.zeros((cfg.m,), tl.float32)
        for MASKED in tl.static_range(1 if cfg.one_loop else 0, 2):
            if ranges[MASKED].steps > 0:
                following = column_at(inputs, ranges[MASKED], 0, cfg)
                for step in tl.range(ranges[MASKED].steps, disable_licm=not cfg.hoist):
                    column, following = following, column_at(inputs, ranges[MASKED], step + 1, cfg)
                    k = load_streamed(inputs, k_descriptor, (sequence, head // cfg.group, column), cfg, MASKED, 0)
                    v = load_streamed(inputs, v_descriptor, (sequence, head // cfg.group, column), cfg, MASKED, 1)
                    products, dp = row_products(q, k, cfg), row_products(d_out, v, cfg)
                    at = ScoreTile(band, ranges[MASKED], step, rows, column, row)
                    scores, cap_slope = score_tile(products, inputs, (sequence, head), at, cfg, MASKED)
                    p = probabilities(scores, row_max[:, None], log_sum[:, None], inputs, cfg)
                    ds = score_gradient(p, dropped(dp, inputs, rng, row, column, cfg), delta[:, None], inputs)
                    if partials is not None:
                        ends = sum_diagonals(ds, ends, partials, inputs, ((sequence, head, slot), at), cfg)
                    if d_q is not None:
                        acc = add_weighted(acc, ds * cap_slope, k, cfg)
        if partials is not None:
            store_ends(ends, partials, inputs, (sequence, head, slot), cfg)
        if d_q is not None:
            store_rows(row_pointers(d_q, batch, head, stored), live, acc * inputs.scale, cfg.dim)


@triton.jit
def convert_dq(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    dq_accum: tl.tuple,
    d_q: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    """The postprocessing of `one_pass`: scales and rounds the float32 `dq_accum` to `d_q` [batch, heads, L, dim]."""
    sizes = decode_sizes(sizes)
    batch, head, slot = work_tile(tl.program_id(0), sizes, sizes.heads, cfg)
    sequence, row = locate(inputs, sizes, batch, slot, cfg)
    rows = row + tl.arange(0, cfg.m)[:, None]
    live, stored = rows < sequence.queries, sequence.q_start + rows
    acc = load_rows(row_pointers(dq_accum, batch, head, stored), live, cfg.dim, cfg.dim_block)
    store_rows(row_pointers(d_q, batch, head, stored), live, acc * inputs.scale, cfg.dim)


@triton.jit
def _dq_partial(ds: tl.tensor, k: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """ds.T @ k, [n, dim]. Warps divide a product's rows, so the longer side goes first."""
    ds = ds.to(k.dtype)
    return tl.trans(tl.dot(tl.trans(k), ds)) if cfg.dim_block > cfg.n else tl.dot(tl.trans(ds), k)


@triton.jit
def attention_dkv(
    inputs: tl.tuple,
    sizes: tl.tuple,
    q_descriptor: tl.tensor,
    d_out_descriptor: tl.tensor,
    row_stats: tl.tensor,
    d_k: tl.tuple,
    d_v: tl.tuple,
    dq_accum: tl.tensor,  # a descriptor
    cfg: tl.constexpr,
) -> None:
    """FlashAttention-2's backward for `d_k` and `d_v` [batch, kv heads, S, dim].

    A program holds `cfg.m` keys, and streams the queries of each head that shares them. So tiles are [keys, queries].
    """
    sizes = decode_sizes(sizes)
    batch, kv_head, slot = work_tile(tl.program_id(0), sizes, sizes.heads // cfg.group, cfg)
    sequence, row = locate(inputs, sizes, batch, slot, cfg)
    if row >= sequence.key_room:
        return
    rows = tl.multiple_of(row, cfg.m) + tl.arange(0, cfg.m)[:, None]
    live, stored = rows < sequence.keys, sequence.k_start + rows
    k = operand(load_resident(inputs, (batch, kv_head, stored), live, cfg, 0), cfg)
    v = operand(load_resident(inputs, (batch, kv_head, stored), live, cfg, 1), cfg)
    band = band_of(sequence, cfg)
    bounds = tile_bounds(band, row, tl.minimum(row + cfg.m, sequence.keys), cfg)
    if dq_accum is not None:  # A key past the end would reach dQ, so the program that holds one masks every tile.
        bounds = (bounds[0], bounds[1], tl.where(row + cfg.m > sequence.keys, 0, bounds[2]), bounds[3])
        band = Band(band.low, band.high, tl.where(live, band.columns, 0))

    dk_acc, dv_acc = tl.zeros((cfg.m, cfg.dim_block), tl.float32), tl.zeros((cfg.m, cfg.v_block), tl.float32)
    for member in range(cfg.group):
        head = kv_head * cfg.group + member
        ranges = tile_ranges(inputs, sequence, head, row, bounds, cfg)
        rng = head_rng(inputs, sequence, head)
        for MASKED in tl.static_range(1 if cfg.one_loop else 0, 2):
            if ranges[MASKED].steps > 0:
                following = column_at(inputs, ranges[MASKED], 0, cfg)
                for step in tl.range(ranges[MASKED].steps, disable_licm=not cfg.hoist):
                    column, following = following, column_at(inputs, ranges[MASKED], step + 1, cfg)
                    q = load_streamed(inputs, q_descriptor, (sequence, head, column), cfg, MASKED, 0)
                    d_out = load_streamed(inputs, d_out_descriptor, (sequence, head, column), cfg, MASKED, 1)
                    numbers = row_numbers(sequence, head, column) + tl.arange(0, cfg.n)
                    exists = live_columns(sequence, column, cfg, MASKED)
                    row_max, log_sum, delta = load_row_stats(row_stats, numbers, exists)
                    products = row_products(k, q, cfg)
                    if d_k is not None:
                        dp = row_products(v, d_out, cfg)
                    at = ScoreTile(band, ranges[MASKED], step, rows, column, row)
                    scores, cap_slope = score_tile(products, inputs, (sequence, head), at, cfg, MASKED)
                    p = probabilities(scores, row_max[None, :], log_sum[None, :], inputs, cfg)
                    if d_v is not None:
                        dv_acc = add_weighted(dv_acc, dropped(p, inputs, rng, row, column, cfg), d_out, cfg)
                    if d_k is not None:
                        ds = score_gradient(p, dropped(dp, inputs, rng, row, column, cfg), delta[None, :], inputs)
                        ds *= cap_slope
                        if dq_accum is not None:
                            partial = _dq_partial(ds, k[0], cfg)
                        dk_acc = add_weighted(dk_acc, ds, q, cfg)
                        if dq_accum is not None:
                            if inputs.cu_queries is not None:  # the rows past the end are another document's
                                partial = tl.where(live_columns(sequence, column, cfg, MASKED)[:, None], partial, 0.0)
                            dq_accum.atomic_add([batch, head, sequence.q_start + column, 0], partial[None, None])

    if inputs.key_lengths is not None:  # Keys past the length were not masked above. Each affects only its own row.
        dk_acc, dv_acc = tl.where(live, dk_acc, 0.0), tl.where(live, dv_acc, 0.0)
    room = rows < sequence.key_room
    if d_k is not None:
        store_rows(row_pointers(d_k, batch, kv_head, stored), room, dk_acc * inputs.scale, cfg.dim)
    if d_v is not None:
        store_rows(row_pointers(d_v, batch, kv_head, stored), room, dv_acc * inputs.dropout.gain, cfg.v_dim)
