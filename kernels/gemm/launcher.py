"""The host's side of every GEMM kernel: its operands, its compile-time configuration and its grid."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedformer.kernels.common.fp8 import TRITON_DTYPES
from fusedformer.kernels.common.quantized import FP8, FP8_BLOCK
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2, tf32_allowed
from fusedformer.kernels.runtime.device import INTERPRETED, kernel_target
from fusedformer.kernels.runtime.launch import constants, launch

from .grouped import UNGROUPED, Groups
from .operands import NO_TERM, LowRank
from .split import split
from .tiles import Tile, Work, size_class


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


class LowRankParams(NamedTuple):
    left: Tensor  # contiguous [m, rank]
    right: Tensor  # [n, rank]
    row_stride: int  # of `right`
    rank_stride: int
    rank: int


class MainloopParams(NamedTuple):
    """What the main loop needs beside its operands."""

    amax: tuple[Tensor, ...]  # Each split operand's row scales, as float32 [m], [n] and for a gate [n].
    unsplit: tuple[Strided | None, ...]  # Those operands as they were given, to recompute a tile from.
    row_experts: Tensor | None  # In a grouped GEMM, the matrix of `b` that each row of `a` meets.
    tokens: Tensor | None  # which row of `a` to read for each row of the result; -1 for zeros
    rows_in_use: Tensor | None
    bounds: Tensor | None  # For split-K, int32 [matrices + 1]: the range of k that each output matrix sums.
    a_scale: Tensor | None  # Of an `a` in FP8, float32 [blocks of columns, m]. Most have one block.
    b_scale: Strided | None  # Of a weight in eight bits, float32 [matrices, n, 1].
    gate_scale: Strided | None
    low_rank: LowRankParams | None
    low_rank_keep: Strided | None
    gate_low_rank: LowRankParams | None
    matrices: int  # This is last: Triton 3.6 loses an inner tuple's constants, unless another constant follows it.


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
    swapped: bool  # The tensor cores compute the transposed tile, and its subtiles are ranges of rows.
    int8_wgmma: bool  # Hopper's asynchronous tensor cores take an int8 weight from registers, two values in each.
    scale_block: int  # The columns of `a` that share a scale, or 0 if a whole row does.
    rank_step: int  # of a low-rank term's own loop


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


def _low_rank(term: LowRank) -> LowRankParams | None:
    if term.left is None or term.right is None:
        return None
    return LowRankParams(
        term.left.contiguous(), term.right, term.right.stride(0), term.right.stride(1), term.left.shape[1]
    )


def classify(
    step: str,
    tokens: int,
    operands: tuple[Tensor | None, ...],
    groups: Groups,
    gated: bool = False,
    dropout: bool = False,
) -> Work:
    """Classify one product for the choice of its tile. The operands start with `a` and `b`."""
    present = [tensor for tensor in operands if tensor is not None]
    experts, size = groups.starts is not None, groups.size or size_class(tokens)
    if present[1].element_size() == 1:
        kind = "fp8" if present[1].dtype == FP8 else "int8" if present[0].element_size() == 2 else "int8-float32"
        unaligned = not all(is_aligned(x) and not _is_transposed(x) for x in present)
        return Work(step, kind, size, gated, dropout, experts, unaligned=unaligned)
    if present[0].element_size() == 4:
        kind = "float32" if experts or step == "projections" or tf32_allowed() else "split"
    else:
        kind = "half" if all(map(is_aligned, present)) else "unaligned"
    return Work(step, kind, size, gated, dropout, experts)


def launch_gemm(
    kernel: Any,
    work: Work,
    tile: Tile,
    operands: tuple[Any, ...],
    outputs: tuple[Tensor | None, ...],
    extras: tuple[Any, ...],
    activation: Activation = NO_ACTIVATION,
    groups: Groups = UNGROUPED,
    bounds: Tensor | None = None,
    tokens: Tensor | None = None,
    scales: tuple[Tensor | None, ...] = (None, None, None),
    low_rank: tuple[LowRank, ...] = (NO_TERM, NO_TERM),
    swapped: bool = False,
) -> None:
    """Launch `kernel` over the tiles of `a [m, k] @ b [n, k].T`, and of `a @ gate.T` if there is a gate.

    `operands` is (a, b, gate), and `scales` has those of eight-bit ones. `low_rank` is added to the products.
    With `groups`, `b` and `gate` are stacks of matrices; with `bounds`, the outputs are. With `tokens`, those rows of
    `a` stand in its place. If the tile is not fused, `a` and `gate` are the finished products and `b` is None.

    For the step "projections", each operand after `a` makes a product of its own, and has its own `loop` and `n`.
    """
    a, b, *_ = operands
    m, k = len(a if tokens is None else tokens), a.shape[1]
    dtype = next(out.dtype for out in outputs if out is not None) if a.dtype == FP8 else a.dtype
    n: Any = k if b is None else b.shape[-2]
    splits = work.operands == "split" and tile.fused
    unsplit = [operand for operand in operands if splits and operand is not None]
    parts, amax = zip(*map(split, unsplit), strict=True) if splits else ((), ())
    operands = (*parts, None)[:3] if splits else operands
    a, b, gate, *others = operands
    gpu = kernel_target(a)
    stores_rows = all(out is None or (out.stride(-1) == 1 and is_aligned(out)) for out in outputs)
    tma_load, tma_store = gpu.has_tma and tile.tma_load and tile.fused, gpu.has_tma and tile.tma_store and stores_rows
    tile = tile._replace(tma_load=tma_load, tma_store=tma_store, prefetch=tile.prefetch and not INTERPRETED)
    # Int8 weights are converted in registers. Hopper's instructions for 64 rows take only a left operand from there.
    if work.operands.startswith("int8") and tile.m >= 64:
        swapped, tile = True, tile._replace(parts=1)
    subtile = (tile.m // tile.parts, tile.n) if swapped else (tile.m, tile.n // tile.parts)
    terms = [_low_rank(term) for term in low_rank]
    rank = max((term.rank for term in terms if term), default=0)
    config = GemmConfig(
        a_transposed=tma_load and _is_transposed(a),
        b_transposed=tma_load and _is_transposed(b),
        gate_transposed=tma_load and _is_transposed(gate),
        split=splits,
        precision="tf32x3" if work.operands.endswith("float32") and not tf32_allowed() else "tf32",
        activation=activation.name,
        keeps_hidden=activation.keeps_hidden,
        dtype=TRITON_DTYPES[dtype],
        swapped=swapped,
        int8_wgmma=swapped and gpu.arch == 90 and work.operands.startswith("int8"),
        scale_block=FP8_BLOCK if work.operands == "fp8-blocks" else 0,
        rank_step=min(max(next_power_of_2(rank), 16), 64),
    )
    rows_in_use = None if groups.starts is None else groups.starts[-1:]
    matrices = 1 if bounds is None else len(bounds) - 1
    loop: Any = MainloopParams(
        amax=amax,
        unsplit=tuple(map(strided, unsplit)),
        row_experts=groups.row_experts,
        tokens=tokens,
        rows_in_use=rows_in_use,
        bounds=bounds,
        a_scale=scales[0],
        b_scale=strided(scales[1]),
        gate_scale=strided(scales[2]),
        low_rank=terms[0],
        low_rank_keep=strided(low_rank[0].keep),
        gate_low_rank=terms[1],
        matrices=matrices,
    )
    columns = ceil_div(n, tile.n)
    if work.step == "projections":
        n = tuple(0 if weight is None else len(weight) for weight in operands[1:])
        columns = sum(ceil_div(width, tile.n) for width in n)
        loop = loop._replace(gate_scale=None, gate_low_rank=None)
        loop = tuple(
            loop._replace(b_scale=strided(x), low_rank=term) for x, term in zip(scales[1:], terms, strict=True)
        )
    tiles = ceil_div(m, tile.m) * columns * matrices
    launch(
        kernel,
        min(tiles, tile.persistent * gpu.sm_count) if tile.persistent else tiles,
        a.device,
        _operand(a, tma_load and tokens is None, tile.m, tile.k),
        *[_operand(weight, tma_load, tile.n, tile.k) for weight in (b, gate, *others)],
        *[_operand(out, tma_store, *subtile) for out in outputs],
        *extras,
        *(loop, m, n, k, constants(tile, config)),
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
    )
