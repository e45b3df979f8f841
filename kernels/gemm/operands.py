"""What may stand in a weight's place: one that is `Quantized`, `Adapted` by a low-rank term, or both.

Both have a tensor's `shape`, `dtype` and `device`. Neither is a tensor, so code that does not know them fails, and
cannot lose a scale or an adapter.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.quantized import Quantized


class Adapter(NamedTuple):
    """LoRA: a projection gains `scaling * dropout(x) @ down.T @ up.T`."""

    down: Tensor  # [rank, in], which PEFT calls A
    up: Tensor  # [out, rank], which PEFT calls B
    scaling: float
    dropout_p: float = 0.0


class Adapted(NamedTuple):
    base: Any  # a tensor, or a `Quantized`
    adapter: Adapter

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def device(self) -> torch.device:
        return self.base.device


class LowRank(NamedTuple):
    """The term `left @ right.T` that a product [m, n] starts from. None stands for no term."""

    left: Tensor | None = None  # [m, rank]
    right: Tensor | None = None  # [n, rank]
    keep: Tensor | None = None  # bool [m, n]: where the term counts, if not everywhere. A gate's has none.


NO_TERM = LowRank()


def unadapted(weight: Any) -> Any:
    return weight.base if type(weight) is Adapted else weight


def split_rows(weight: Any, sizes: list[int]) -> tuple[Any, ...]:
    """Views of a weight's ranges of rows, or of each matrix's in a stack."""
    if type(weight) is Quantized:
        parts = zip(split_rows(weight.data, sizes), split_rows(weight.scale, sizes), strict=True)
        return tuple(Quantized(data, scale, weight.dtype) for data, scale in parts)
    if type(weight) is Adapted:
        down, up, scaling, dropout_p = weight.adapter
        parts = zip(split_rows(weight.base, sizes), split_rows(up, sizes), strict=True)
        return tuple(Adapted(base, Adapter(down, rows, scaling, dropout_p)) for base, rows in parts)
    return tuple(weight.split_with_sizes(sizes, -2))


def cut_in_half(weight: Any) -> tuple[Any, ...]:
    rows = weight.shape[-2]
    return split_rows(weight, [rows - rows // 2, rows // 2])
