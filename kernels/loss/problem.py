"""A checked call, and the part of it that one chunk of tokens sees."""

from typing import NamedTuple

import torch
from torch import Tensor

ROW_TILE = 128  # The kernels take a chunk's rows in multiples of this, which every tile's height divides.


class Head(NamedTuple):
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None  # [vocabulary]
    class_weight: Tensor | None = None  # [vocabulary]


class Options(NamedTuple):
    """The logits are `softcap * tanh((x @ weight.T + bias) * scale / softcap)`."""

    dtype: torch.dtype  # of the products' operands
    ignore_index: int = -100
    smoothing: float = 0.0
    scale: float = 1.0
    softcap: float | None = None


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool = False
    weight: bool = False
    bias: bool = False


class Chunk(NamedTuple):
    """Labelled tokens. Rows after the last of them have zeros in `x` and in `factors`."""

    x: Tensor  # [rows, width]
    labels: Tensor  # [rows], all within the vocabulary
    factors: Tensor  # [rows]: what each token's gradient is multiplied by
    live: Tensor  # 0-D: how many rows hold a token
    is_first: bool


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
