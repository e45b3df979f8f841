"""Products with no activation: cuBLAS where it is the fastest, and our kernel for float32 and for experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, tf32_allowed
from fusedformer.kernels.device import kernel_target
from fusedformer.kernels.feedforward.gemm import (
    Groups,
    describe,
    launch_gemm,
    load_vector,
    multiply,
    part_of,
    store,
    sweep,
)
from fusedformer.kernels.feedforward.tiles import choose
from fusedformer.kernels.opaque import opaque


def cublas(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias`. Given an `out`, PyTorch leaves autocast aside."""
    out = a.new_empty((len(a), len(b))) if out is None else out
    return torch.mm(a, b.T, out=out) if bias is None else torch.addmm(bias, a, b.T, out=out)


def goes_to_cublas(operand: Tensor, groups: Groups) -> bool:
    return groups.starts is None and (operand.element_size() == 2 or tf32_allowed())


@opaque("out")
def feed_forward_product(a: Tensor, b: Tensor, bias: Tensor | None, groups: Groups, add: bool, out: Tensor) -> None:
    """Set `out` to `a @ b.T + bias`, or `add` the product to it. With groups, `b` is a stack."""
    if goes_to_cublas(a, groups):
        torch.addmm(out, a, b.T, out=out) if add else cublas(a, b, bias, out)
        return
    work = describe("product", len(a), (a, b), groups)
    result = torch.empty_like(out) if add else out
    launch_gemm(product, work, choose(kernel_target(a), work), (a, b, None), (result,), (bias,), groups=groups)
    if add:
        out += result


@opaque("out")
def feed_forward_weight_gradient(d_y: Tensor, x: Tensor, groups: Groups, out: Tensor) -> None:
    """Set `out` to `d_y.T @ x`. With groups, it is a stack with each expert's own sum."""
    if goes_to_cublas(x, groups):
        cublas(d_y.T, x.T, None, out)
        return
    if out.stride(-1) != 1:
        d_y, x, out = x, d_y, out.mT
    operands, gpu = (d_y.T, x.T, None), kernel_target(x)
    work = describe("gradient", len(x), operands, groups)
    tile = choose(gpu, work)
    if groups.starts is not None:
        launch_gemm(product, work, tile, operands, (out,), (None,), bounds=groups.starts)
        return
    # A weight has few tiles and the sum is long: cut it into the number of pieces that best fills the processors.
    tiles, steps = ceil_div(len(out), tile.m) * ceil_div(out.shape[1], tile.n), ceil_div(len(x), tile.k)
    pieces = min(range(1, 9), key=lambda p: ceil_div(tiles * p, gpu.processors) * (ceil_div(steps, p) + 8))
    length = ceil_div(steps, pieces) * tile.k
    bounds = torch.arange(0, (pieces + 1) * length, length, dtype=torch.int32, device=x.device)
    partial = out.new_empty((pieces, *out.shape)) if pieces > 1 else out[None]
    launch_gemm(product, work, tile, operands, (partial,), (None,), bounds=bounds)
    if pieces > 1:
        torch.sum(partial, 0, out=out)


@triton.jit(do_not_specialize=["m"])
def product(
    a: tl.tuple,
    b: tl.tuple,
    no_gate: tl.constexpr,
    out: tl.tuple,
    bias: tl.tensor,
    context: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    sweep(_product_tile, ((a, b, no_gate), out, bias), context, (m, n, k), cfg)


@triton.jit
def _product_tile(args: tl.tuple, context: tl.tuple, place: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, out, bias = args
    matrix, row, column = place
    result, _ = multiply(operands, context, place, sizes, cfg)
    if bias is not None:
        result += load_vector(bias, column, sizes[1], cfg.n)[None, :].to(tl.float32)
    for part in tl.static_range(cfg.parts):
        store(out, (matrix, row, column + part * (cfg.n // cfg.parts)), sizes, part_of(result, part, cfg.parts), cfg)
