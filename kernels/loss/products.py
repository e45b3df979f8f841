"""The two products with the logits' gradient."""

import triton
import triton.language as tl

from fusedformer.kernels.gemm.mainloop import for_each_tile, load_strided, mainloop, part_of, store


@triton.jit(do_not_specialize=["out_rows"])
def loss_product(
    a: tl.tuple,
    b: tl.tuple,
    no_gate: tl.constexpr,
    out: tl.tuple,
    out_rows: tl.tensor,
    ADD: tl.constexpr,
    loop: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """A GEMM that stores `a` [m, k] @ `b` [n, k].T in `out` [splits, m, n], or adds it to `out` [m, n].

    `a` may end in rows of padding, which `out` lacks. It has `out_rows`.
    """
    for_each_tile(_add_tile if ADD else _store_tile, ((a, b, no_gate), out, (out_rows, n)), loop, (m, n, k), cfg)


@triton.jit
def _store_tile(args: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, out, edges = args
    result, _ = mainloop(operands, loop, coord, sizes, cfg)
    for part in tl.static_range(cfg.parts):
        at = (coord[0], coord[1], coord[2] + part * (cfg.n // cfg.parts))
        store(out, at, edges, part_of(result, part, cfg.parts), cfg)


@triton.jit
def _add_tile(args: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, out, edges = args
    result, _ = mainloop(operands, loop, coord, sizes, cfg)
    for part in tl.static_range(cfg.parts):
        at, tile = (0, coord[1], coord[2] + part * (cfg.n // cfg.parts)), part_of(result, part, cfg.parts)
        if cfg.tma_store:  # TMA adds in L2, so no load is waited for. Each element gets one addition, so it repeats.
            out.atomic_add([at[1], at[2]], tile.to(out.dtype))
        else:
            store(out, at, edges, load_strided(out, at, edges, cfg.m, cfg.n // cfg.parts).to(tl.float32) + tile, cfg)
