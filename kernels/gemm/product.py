"""Products with no activation: cuBLAS where it is the fastest, and our kernel for float32 and for experts."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import ceil_div, tf32_allowed
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.device import kernel_target
from fusedformer.kernels.runtime.tracing import is_selective

from .grouped import UNGROUPED, Groups
from .launcher import classify, launch_gemm
from .mainloop import for_each_tile, load_strided, load_vector, mainloop, part_of, store
from .tiles import choose


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, groups: Groups = UNGROUPED) -> Tensor:
    """`a @ b.T + bias`, with no autograd."""
    if is_selective() and goes_to_cublas(a, groups):  # A checkpoint's policy looks for PyTorch's own operator.
        with compat.without_autocast():
            return torch.nn.functional.linear(a, b, bias)
    out = a.new_empty((a.shape[0], b.shape[-2]))
    gemm(a, b, bias, groups, False, out)
    return out


def weight_gradient(d_y: Any, x: Any, weight: Any, wanted: bool, groups: Groups = UNGROUPED) -> Tensor | None:
    """It is laid out like the weight, or autograd would copy it."""
    out = empty_like_if(wanted, weight)
    if out is not None:
        gemm_weight_gradient(d_y, x, groups, out)
    return out


def empty_like_if(wanted: bool, tensor: Tensor | None) -> Tensor | None:
    return torch.empty_like(tensor) if wanted and tensor is not None else None


def cublas(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias`. Given an `out`, PyTorch leaves autocast aside."""
    out = a.new_empty((len(a), len(b))) if out is None else out
    return torch.mm(a, b.T, out=out) if bias is None else torch.addmm(bias, a, b.T, out=out)


def goes_to_cublas(operand: Tensor, groups: Groups) -> bool:
    return groups.starts is None and (operand.element_size() == 2 or tf32_allowed())


@custom_op("out")
def gemm(a: Tensor, b: Tensor, bias: Tensor | None, groups: Groups, add: bool, out: Tensor) -> None:
    """Set `out` to `a @ b.T + bias`, or `add` the product to it. With groups, `b` is a stack."""
    if goes_to_cublas(a, groups):
        torch.addmm(out, a, b.T, out=out) if add else cublas(a, b, bias, out)
        return
    work = classify("product", len(a), (a, b), groups)
    result = torch.empty_like(out) if add else out
    launch_gemm(product, work, choose(kernel_target(a), work), (a, b, None), (result,), (bias, None), groups=groups)
    if add:
        out += result


@custom_op("out")
def gemm_weight_gradient(d_y: Tensor, x: Tensor, groups: Groups, out: Tensor) -> None:
    """Set `out` to `d_y.T @ x`. With groups, it is a stack with each expert's own sum."""
    if goes_to_cublas(x, groups):
        cublas(d_y.T, x.T, None, out)
        return
    if out.stride(-1) != 1:
        d_y, x, out = x, d_y, out.mT
    operands, gpu = (d_y.T, x.T, None), kernel_target(x)
    work = classify("gradient", len(x), operands, groups)
    tile = choose(gpu, work)
    if groups.starts is not None:
        launch_gemm(product, work, tile, operands, (out,), (None, None), bounds=groups.starts)
        return
    # Split-K: a weight has few tiles and a long sum, which is cut into as many splits as best fill the SMs.
    tiles, steps = ceil_div(len(out), tile.m) * ceil_div(out.shape[1], tile.n), ceil_div(len(x), tile.k)
    splits = min(range(1, 9), key=lambda p: ceil_div(tiles * p, gpu.sm_count) * (ceil_div(steps, p) + 8))
    length = ceil_div(steps, splits) * tile.k
    bounds = torch.arange(0, (splits + 1) * length, length, dtype=torch.int32, device=x.device)
    partial = out.new_empty((splits, *out.shape)) if splits > 1 else out[None]
    launch_gemm(product, work, tile, operands, (partial,), (None, None), bounds=bounds)
    if splits > 1:
        torch.sum(partial, 0, out=out)


@triton.jit(do_not_specialize=["m"])
def product(
    a: tl.tuple,
    b: tl.tuple,
    no_gate: tl.constexpr,
    out: tl.tuple,
    bias: tl.tensor,
    addend: tl.tuple,
    loop: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    """A tiled GEMM with a bias: `out` [m, n] = `a` [m, k] @ `b` [n, k].T + `addend`. It may be grouped or split-K."""
    for_each_tile(product_tile, ((a, b, no_gate), out, bias, addend), loop, (m, n, k), cfg)


@triton.jit
def product_tile(args: tl.tuple, loop: tl.tuple, coord: tl.tuple, sizes: tl.tuple, cfg: tl.constexpr) -> None:
    operands, out, bias, addend = args
    matrix, row, column = coord
    result, _ = mainloop(operands, loop, coord, sizes, cfg)
    if bias is not None:
        result += load_vector(bias, column, sizes[1], cfg.n)[None, :].to(tl.float32)
    for part in tl.static_range(cfg.parts):
        at, tile = (matrix, row, column + part * (cfg.n // cfg.parts)), part_of(result, part, cfg.parts)
        if addend is not None:  # It may be `out` itself, because each store depends on the load of its element.
            tile += load_strided(addend, at, sizes, cfg.m, cfg.n // cfg.parts).to(tl.float32)
        store(out, at, sizes, tile, cfg)
