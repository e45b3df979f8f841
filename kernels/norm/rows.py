"""How the norm kernels see a tensor: as a matrix of rows, read and written a tile of whole rows at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.runtime.launch import constants

from .configs import Tile, padded
from .pytorch import Options


class NormConfig(NamedTuple):
    width: int
    columns: int  # the width, padded
    rows: int
    stages: int
    vector: int  # neighbouring columns that one thread holds
    centered: bool  # LayerNorm, not RMSNorm
    weight_offset: float


def norm_config(width: int, tile: Tile, options: Options, dropout: Dropout, *tensors: Tensor | None) -> tl.constexpr:
    # Float32 vectors and random bits come in fours. The rest must follow, or values would have to change threads.
    in_fours = dropout.seed is not None or any(t is not None and t.dtype == torch.float32 for t in tensors)
    vector = 4 if in_fours else 8
    return constants(
        NormConfig(width, padded(width), tile.rows, tile.stages, vector, options.centered, options.weight_offset)
    )


def matrix(tensor: Tensor | None, width: int) -> tuple[Tensor | None, int | None, int]:
    """The tensor with its row and column strides; a copy only where the leading axes have no single stride."""
    if tensor is None or tensor.is_contiguous():
        return tensor, None, 1  # the kernel knows this stride, and so its alignment
    tensor = tensor.reshape(-1, width)
    return tensor, tensor.stride(0), tensor.stride(1)


@triton.jit
def column_indices(cfg: tl.constexpr) -> tl.tensor:
    return tl.max_contiguous(tl.arange(0, cfg.columns), cfg.vector)[None, :]


@triton.jit
def load_rows(source: tl.tuple, rows: tl.tensor, inside: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Float32 [rows, columns] of a `matrix`, with zeros outside."""
    pointer, row_stride, column_stride = source
    offsets = rows[:, None] * (cfg.width if row_stride is None else row_stride)
    offsets += column_indices(cfg) * tl.cast(column_stride, tl.int64)
    return tl.load(pointer + offsets, inside, other=0.0).to(tl.float32)


@triton.jit
def store_rows(pointer: tl.tensor, values: tl.tensor, rows: tl.tensor, inside: tl.tensor, cfg: tl.constexpr) -> None:
    """Write to a contiguous tensor, if there is one."""
    if pointer is not None:
        tl.store(pointer + rows[:, None] * cfg.width + column_indices(cfg), values.to(pointer.dtype.element_ty), inside)


@triton.jit
def load_parameter(pointer: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    columns = column_indices(cfg)
    return tl.load(pointer + columns, columns < cfg.width, other=0.0).to(tl.float32)


@triton.jit
def load_weight(pointer: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    weight = load_parameter(pointer, cfg)
    if cfg.weight_offset != 0:
        weight += cfg.weight_offset
    return weight


@triton.jit
def row_mean(values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 1) * (1.0 / cfg.width)


@triton.jit
def row_means(a: tl.tensor, b: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Two means for one exchange between the warps."""
    return tl.split(row_mean(tl.join(a, b), cfg))
