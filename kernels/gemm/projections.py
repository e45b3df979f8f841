"""Up to three products of one input in one launch, such as Q, K and V, with each weight read where it lies."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target

from .grouped import UNGROUPED
from .launcher import classify, launch_gemm
from .mainloop import for_each_tile
from .operands import NO_TERM, LowRank
from .product import product_tile
from .tiles import choose, narrowed


class Three(NamedTuple):
    """Something for each product. None is absent."""

    first: Tensor | None = None
    second: Tensor | None = None
    third: Tensor | None = None


class ThreeTerms(NamedTuple):
    """The low-rank term of each product whose weight is in eight bits."""

    first: LowRank = NO_TERM
    second: LowRank = NO_TERM
    third: LowRank = NO_TERM


@custom_op("outs")
def gemm_each(
    x: Tensor, x_scale: Tensor | None, weights: Three, scales: Three, biases: Three, terms: ThreeTerms, outs: Three
) -> None:
    """Set each of `outs` to `x @ weight.T + bias`. The weights are laid out alike. Eight-bit operands have scales."""
    gpu, work = kernel_target(x), classify("projections", len(x), (x, *weights), UNGROUPED)
    work = work._replace(adapted=any(term.left is not None for term in terms))
    tile = narrowed(choose(gpu, work), gpu, work, sum(len(weight) for weight in weights if weight is not None))
    launch_gemm(projections, work, tile, (x, *weights), outs, (biases,), scales=(x_scale, *scales), low_rank=terms)


@triton.jit(do_not_specialize=["m"])
def projections(
    x: tl.tuple,
    first: tl.tuple,
    second: tl.tuple,
    third: tl.tuple,
    first_out: tl.tuple,
    second_out: tl.tuple,
    third_out: tl.tuple,
    biases: tl.tuple,
    loops: tl.tuple,
    m: tl.tensor,
    widths: tl.tuple,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """Tiled GEMMs whose tiles are numbered one after another: `x` [m, k], weights [n, k] -> results [m, n]."""
    args = (x, first, None), first_out, biases.first, None
    tiles = for_each_tile(product_tile, args, loops[0], (m, widths[0], k), cfg)
    if second is not None:
        second_args = (x, second, None), second_out, biases.second, None
        tiles += for_each_tile(product_tile, second_args, loops[1], (m, widths[1], k), cfg, tiles)
    if third is not None:
        third_args = (x, third, None), third_out, biases.third, None
        for_each_tile(product_tile, third_args, loops[2], (m, widths[2], k), cfg, tiles)
