"""The host's side of every GEMM kernel: its operands, its compile-time configuration and its grid."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedformer.kernels.runtime.arguments import ceil_div, tf32_allowed
from fusedformer.kernels.runtime.device import INTERPRETED, kernel_target
from fusedformer.kernels.runtime.launch import constants, launch

from .grouped import UNGROUPED, Groups
from .split import split
from .tiles import Tile, Work, size_class

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Strided(NamedTuple):
    """A stack of matrices that is reached by pointers. With TMA a descriptor stands in its place."""

    data: Tensor
    matrix_stride: int
    row_stride: int
    column_stride: int


class Activation(NamedTuple):
    name: str
    keeps_hidden: bool = False  # the backward is given the hidden layer, and does not rebuild it


NO_ACTIVATION = Activation("")


class MainloopParams(NamedTuple):
    """What the main loop needs beside its operands."""

    amax: tuple[Tensor, ...]  # Each split operand's row scales, as float32 [m], [n] and for a gate [n].
    unsplit: tuple[Strided | None, ...]  # Those operands as they were given, to recompute a tile from.
    row_experts: Tensor | None  # In a grouped GEMM, the matrix of `b` that each row of `a` meets.
    tokens: Tensor | None  # which row of `a` to read for each row of the result; -1 for zeros
    rows_in_use: Tensor | None
    bounds: Tensor | None  # For split-K, int32 [matrices + 1]: the range of k that each output matrix sums.
    matrices: int


class GemmConfig(NamedTuple):
    """The compile-time constants that a kernel reads, besides the fields of its `Tile`."""

    a_transposed: bool  # The operand is column-major, so its descriptor is that of the transpose.
    b_transposed: bool
    gate_transposed: bool
    split: bool
    precision: str
    activation: str
    keeps_hidden: bool
    dtype: Any  # of the results


def is_aligned(tensor: Tensor) -> bool:
    """Whether whole vectors can be loaded along one of the last two axes. Triton tracks multiples of 16."""
    *outer, row, column = tensor.stride()
    step, length = (row, tensor.shape[-1]) if column == 1 else (column if row == 1 else 0, tensor.shape[-2])
    return step >= length and (step | length | tensor.data_ptr()) % 16 == 0 and all(s and s % 16 == 0 for s in outer)


def strided(tensor: Tensor | None) -> Strided | None:
    if tensor is None:
        return None
    return Strided(tensor, *tensor.stride()) if tensor.dim() == 3 else Strided(tensor, 0, *tensor.stride())


def _is_transposed(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.stride(-1) != 1


def _operand(tensor: Tensor | None, tma: bool, rows: int, columns: int) -> Any:
    if tensor is None or not tma:
        return strided(tensor)
    if _is_transposed(tensor):
        tensor, rows, columns = tensor.mT, columns, rows
    return TensorDescriptor(tensor, tensor.shape, tensor.stride(), [1, rows, columns][-tensor.dim() :])


def classify(
    step: str,
    tokens: int,
    operands: tuple[Tensor | None, ...],
    groups: Groups,
    gated: bool = False,
    dropout: bool = False,
) -> Work:
    """Classify one product for the choice of its tile."""
    present = [tensor for tensor in operands if tensor is not None]
    experts = groups.starts is not None
    if present[0].element_size() == 4:
        kind = "float32" if experts or tf32_allowed() else "split"
    else:
        kind = "half" if all(map(is_aligned, present)) else "unaligned"
    return Work(step, kind, groups.size or size_class(tokens), gated, dropout, experts)


def launch_gemm(
    kernel: Any,
    work: Work,
    tile: Tile,
    operands: tuple[Tensor, Tensor | None, Tensor | None],
    outputs: tuple[Tensor | None, ...],
    extras: tuple[Any, ...],
    activation: Activation = NO_ACTIVATION,
    groups: Groups = UNGROUPED,
    bounds: Tensor | None = None,
    tokens: Tensor | None = None,
) -> None:
    """Launch `kernel` over the tiles of `a [m, k] @ b [n, k].T`, and of `a @ gate.T` if there is a gate.

    With `groups`, `b` and `gate` are stacks of matrices; with `bounds`, the outputs are. With `tokens`, those rows of
    `a` stand in its place. If the tile is not fused, `a` and `gate` are the finished products and `b` is None.
    """
    a, b, gate = operands
    m, k = len(a if tokens is None else tokens), a.shape[1]
    n = k if b is None else b.shape[-2]
    splits = work.operands == "split" and tile.fused
    unsplit = [operand for operand in operands if splits and operand is not None]
    parts, amax = zip(*map(split, unsplit), strict=True) if splits else ((), ())
    if splits:
        a, b, gate = parts[0], parts[1], None if gate is None else parts[2]
    gpu = kernel_target(a)
    stores_rows = all(out is None or (out.stride(-1) == 1 and is_aligned(out)) for out in outputs)
    tma_load, tma_store = gpu.has_tma and tile.tma_load and tile.fused, gpu.has_tma and tile.tma_store and stores_rows
    tile = tile._replace(tma_load=tma_load, tma_store=tma_store, prefetch=tile.prefetch and not INTERPRETED)
    config = GemmConfig(
        a_transposed=tma_load and _is_transposed(a),
        b_transposed=tma_load and _is_transposed(b),
        gate_transposed=tma_load and _is_transposed(gate),
        split=splits,
        precision="tf32x3" if work.operands == "float32" and not tf32_allowed() else "tf32",
        activation=activation.name,
        keeps_hidden=activation.keeps_hidden,
        dtype=_DTYPES[operands[0].dtype],
    )
    rows_in_use = None if groups.starts is None else groups.starts[-1:]
    matrices = 1 if bounds is None else len(bounds) - 1
    tiles = ceil_div(m, tile.m) * ceil_div(n, tile.n) * matrices
    launch(
        kernel,
        min(tiles, tile.persistent * gpu.sm_count) if tile.persistent else tiles,
        a.device,
        _operand(a, tma_load and tokens is None, tile.m, tile.k),
        _operand(b, tma_load, tile.n, tile.k),
        _operand(gate, tma_load, tile.n, tile.k),
        *[_operand(out, tma_store, tile.m, tile.n // tile.parts) for out in outputs],
        *extras,
        MainloopParams(amax, tuple(map(strided, unsplit)), groups.row_experts, tokens, rows_in_use, bounds, matrices),
        *(m, n, k, constants(tile, config)),
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
    )
