"""The backward pass: one sweep by query for dQ and one by key for dK and dV, so that it is deterministic.

With `Tile.one_pass` the first sweep visits nothing, and the second also adds each tile's share to float32 sums of dQ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import contiguous
from fusedformer.kernels.device import kernel_target
from fusedformer.kernels.opaque import opaque

from .configs import Tile, choose_tile
from .memory import (
    load_owned,
    load_row_terms,
    load_rows,
    load_softmax,
    load_visited,
    present,
    row_numbers,
    row_pointers,
    store_row_terms,
    store_rows,
)
from .pairs import launch_pairs
from .presplit import for_visits
from .problem import Gradients, Problem, Softmax
from .products import add_weighted, operand, row_products
from .ranges import Band, assign, band_of, column_at, locate, tile_bounds, unpin, walks
from .scores import dropout_stream, dropped, probabilities, score_gradient, score_tile
from .signature import aligned, count_slots, descriptor, launch_sweep, readable, view

_NO_VISITS = Tile(32, 16, 4, 1)  # for kernels that only read and write their own rows


@opaque("row_terms", "gradients")
def attention_backward(
    problem: Problem,
    out: Tensor,
    softmax: Softmax,
    d_out: Tensor,
    d_lse: Tensor | None,
    row_terms: Tensor,
    gradients: Gradients,
) -> None:
    """Fill the gradients that are not None, and `row_terms` as `memory.store_row_terms` describes."""
    problem, out, d_out = readable(problem), aligned(out), aligned(d_out)
    softmax = Softmax(*map(contiguous, softmax))
    d_lse = contiguous(d_lse)
    gpu, (batch, heads, queries, _), (_, kv_heads, keys, _) = kernel_target(out), out.shape, problem.k.shape
    by_query, by_key = (problem.q, d_out), (problem.k, problem.v)
    visited = by_key if gradients.q is None and gradients.bias is None else for_visits(problem, *by_key)

    tile, key_tile, q_sums = choose_tile("dq", problem, gpu), choose_tile("dkv", problem, gpu), None
    if key_tile.one_pass and gpu.has_tma and gradients.q is not None and gradients.k is not None:
        if out.element_size() == 2 and not torch.are_deterministic_algorithms_enabled():
            tile, q_sums = _NO_VISITS, torch.empty(problem.q.shape, dtype=torch.float32, device=out.device)
    slots = count_slots(problem, queries, tile.m)
    over_queries = (problem, tile, slots, batch * heads * slots, by_query, visited)
    results = (view(gradients.q), None) if q_sums is None else (None, view(q_sums))
    launch_sweep(query_gradients, *over_queries, row_terms, softmax, view(out), d_lse, *results)

    if gradients.bias is not None:
        launch_pairs(problem, by_query, visited, None, row_terms, gradients.bias, 1.0)

    if gradients.k is not None or gradients.v is not None:
        slots, d_k, d_v = count_slots(problem, keys, key_tile.m), view(gradients.k), view(gradients.v)
        over_keys = (problem, key_tile, slots, batch * kv_heads * slots, by_key, for_visits(problem, *by_query))
        shares = None if q_sums is None else descriptor(q_sums, key_tile.n, q_sums.shape[3])
        for targets in [(d_k, None), (None, d_v)] if key_tile.separate and d_k and d_v else [(d_k, d_v)]:
            launch_sweep(key_gradients, *over_keys, row_terms, *targets, shares, by_key=True)

    if q_sums is not None:
        launch_sweep(round_query_sums, *over_queries, view(q_sums), view(gradients.q))


@triton.jit
def query_gradients(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    row_terms: tl.tensor,
    softmax: tl.tuple,
    out: tl.tuple,
    d_lse: tl.tensor,
    d_q: tl.tuple,
    q_sums: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    sizes = unpin(sizes)
    batch, head, slot = assign(tl.program_id(0), sizes, sizes.heads, cfg)
    sequence, row = locate(inputs, sizes, batch, slot, cfg)
    if row >= sequence.queries:
        return
    queries = row + tl.arange(0, cfg.m)
    rows, numbers = queries[:, None], row_numbers(sizes, sequence, head, queries)
    live, stored = rows < sequence.queries, sequence.q_start + rows
    upstream = load_owned(inputs, batch, head, stored, live, cfg, 1)
    result = load_rows(row_pointers(out, batch, head, stored), live, cfg.v_dim, cfg.v_block)
    delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), axis=1)
    if d_lse is not None:
        delta -= tl.load(d_lse + numbers, mask=queries < sequence.queries, other=0.0)
    top, log_total = load_softmax(softmax, numbers, queries < sequence.queries)
    store_row_terms(row_terms, numbers, queries < sequence.queries, top, log_total, delta)
    if q_sums is not None:
        store_rows(
            row_pointers(q_sums, batch, head, stored), live, tl.zeros((cfg.m, cfg.dim_block), tl.float32), cfg.dim
        )

    if d_q is not None:
        q, d_out = operand(load_owned(inputs, batch, head, stored, live, cfg, 0), cfg), operand(upstream, cfg)
        band = band_of(sequence, sizes, cfg)
        bounds = tile_bounds(band, row, tl.minimum(row + cfg.m, sequence.queries), cfg)
        both = walks(inputs, sizes, batch, head, row, bounds, cfg)
        stream = dropout_stream(inputs, sizes, sequence, head)
        sums = tl.zeros((cfg.m, cfg.dim_block), tl.float32)
        for EDGE in tl.static_range(1 if cfg.one_loop else 0, 2):
            if both[EDGE].steps > 0:
                following = column_at(inputs, both[EDGE], 0, cfg)
                for step in tl.range(both[EDGE].steps, disable_licm=not cfg.hoist):
                    column, following = following, column_at(inputs, both[EDGE], step + 1, cfg)
                    k = load_visited(inputs, k_descriptor, sequence, head // cfg.group, column, cfg, EDGE, 0)
                    v = load_visited(inputs, v_descriptor, sequence, head // cfg.group, column, cfg, EDGE, 1)
                    products, dp = row_products(q, k, cfg), row_products(d_out, v, cfg)
                    scores, cap_slope = score_tile(
                        products, inputs, sizes, sequence, band, both[EDGE], step, head, rows, column, cfg, EDGE
                    )
                    p = probabilities(scores, top[:, None], log_total[:, None], inputs, cfg)
                    ds = score_gradient(p, dropped(dp, inputs, stream, row, column, cfg), delta[:, None], inputs)
                    sums = add_weighted(sums, ds * cap_slope, k, cfg)
        store_rows(row_pointers(d_q, batch, head, stored), live, sums * inputs.scale, cfg.dim)


@triton.jit
def round_query_sums(
    inputs: tl.tuple,
    sizes: tl.tuple,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    q_sums: tl.tuple,
    d_q: tl.tuple,
    cfg: tl.constexpr,
) -> None:
    sizes = unpin(sizes)
    batch, head, slot = assign(tl.program_id(0), sizes, sizes.heads, cfg)
    sequence, row = locate(inputs, sizes, batch, slot, cfg)
    rows = row + tl.arange(0, cfg.m)[:, None]
    live, stored = rows < sequence.queries, sequence.q_start + rows
    sums = load_rows(row_pointers(q_sums, batch, head, stored), live, cfg.dim, cfg.dim_block)
    store_rows(row_pointers(d_q, batch, head, stored), live, sums * inputs.scale, cfg.dim)


@triton.jit
def _query_share(ds: tl.tensor, k: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """ds.T @ k, [n, dim]. Warps divide a product's rows, so the longer side goes first."""
    ds = ds.to(k.dtype)
    return tl.trans(tl.dot(tl.trans(k), ds)) if cfg.dim_block > cfg.n else tl.dot(tl.trans(ds), k)


@triton.jit
def key_gradients(
    inputs: tl.tuple,
    sizes: tl.tuple,
    q_descriptor: tl.tensor,
    d_out_descriptor: tl.tensor,
    row_terms: tl.tensor,
    d_k: tl.tuple,
    d_v: tl.tuple,
    q_sums: tl.tensor,  # a descriptor
    cfg: tl.constexpr,
) -> None:
    """Tiles are transposed here: [m keys, n queries]."""
    sizes = unpin(sizes)
    batch, kv_head, slot = assign(tl.program_id(0), sizes, sizes.heads // cfg.group, cfg)
    sequence, row = locate(inputs, sizes, batch, slot, cfg)
    if row >= sequence.key_room:
        return
    rows = tl.multiple_of(row, cfg.m) + tl.arange(0, cfg.m)[:, None]
    live, stored = rows < sequence.keys, sequence.k_start + rows
    k = operand(load_owned(inputs, batch, kv_head, stored, live, cfg, 0), cfg)
    v = operand(load_owned(inputs, batch, kv_head, stored, live, cfg, 1), cfg)
    band = band_of(sequence, sizes, cfg)
    bounds = tile_bounds(band, row, tl.minimum(row + cfg.m, sequence.keys), cfg)
    if q_sums is not None:  # a key past the end would spoil more than its own row, so its program masks every tile
        bounds = (bounds[0], bounds[1], tl.where(row + cfg.m > sequence.keys, 0, bounds[2]), bounds[3])
        band = Band(band.low, band.high, tl.where(live, band.columns, 0))

    k_sums, v_sums = tl.zeros((cfg.m, cfg.dim_block), tl.float32), tl.zeros((cfg.m, cfg.v_block), tl.float32)
    for member in range(cfg.group):
        head = kv_head * cfg.group + member
        both = walks(inputs, sizes, batch, head, row, bounds, cfg)
        stream = dropout_stream(inputs, sizes, sequence, head)
        for EDGE in tl.static_range(1 if cfg.one_loop else 0, 2):
            if both[EDGE].steps > 0:
                following = column_at(inputs, both[EDGE], 0, cfg)
                for step in tl.range(both[EDGE].steps, disable_licm=not cfg.hoist):
                    column, following = following, column_at(inputs, both[EDGE], step + 1, cfg)
                    q = load_visited(inputs, q_descriptor, sequence, head, column, cfg, EDGE, 0)
                    d_out = load_visited(inputs, d_out_descriptor, sequence, head, column, cfg, EDGE, 1)
                    numbers = row_numbers(sizes, sequence, head, column) + tl.arange(0, cfg.n)
                    top, log_total, delta = load_row_terms(row_terms, numbers, present(sequence, column, cfg, EDGE))
                    products = row_products(k, q, cfg)
                    if d_k is not None:
                        dp = row_products(v, d_out, cfg)
                    scores, cap_slope = score_tile(
                        products, inputs, sizes, sequence, band, both[EDGE], step, head, rows, column, cfg, EDGE
                    )
                    p = probabilities(scores, top[None, :], log_total[None, :], inputs, cfg)
                    if d_v is not None:
                        v_sums = add_weighted(v_sums, dropped(p, inputs, stream, row, column, cfg), d_out, cfg)
                    if d_k is not None:
                        ds = score_gradient(p, dropped(dp, inputs, stream, row, column, cfg), delta[None, :], inputs)
                        ds *= cap_slope
                        if q_sums is not None:
                            share = _query_share(ds, k[0], cfg)
                        k_sums = add_weighted(k_sums, ds, q, cfg)
                        if q_sums is not None:
                            if inputs.cu_queries is not None:  # the rows past the end are another document's
                                share = tl.where(present(sequence, column, cfg, EDGE)[:, None], share, 0.0)
                            q_sums.atomic_add([batch, head, sequence.q_start + column, 0], share[None, None])

    if inputs.key_lengths is not None:  # keys past the length were never masked above; each spoils only its own row
        k_sums, v_sums = tl.where(live, k_sums, 0.0), tl.where(live, v_sums, 0.0)
    room = rows < sequence.key_room
    if d_k is not None:
        store_rows(row_pointers(d_k, batch, kv_head, stored), room, k_sums * inputs.scale, cfg.dim)
    if d_v is not None:
        store_rows(row_pointers(d_v, batch, kv_head, stored), room, v_sums * inputs.dropout.gain, cfg.v_dim)
