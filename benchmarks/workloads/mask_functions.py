"""Attention under a mask that arrives as a function, and is new on each call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.attention import Attention
from fusedformer.benchmarks.workloads.work import Inputs


@dataclass(frozen=True, kw_only=True)
class MaskFunction(Attention):
    """Every provider starts each call from the function: SDPA makes its tensor, and FlexAttention its block mask."""

    mask: str = "window"
    fresh: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask in ("none", "causal") or not self.fresh:
            raise ValueError(f"a mask function is fresh, and one of {', '.join(masks.SCOREBOARD_MASKS)}")

    def inputs(self, device: torch.device, weights: Tensor | None) -> Inputs:
        fields: Any = vars(self) | {"mask": "none"}  # The base class would make the tensor of any other mask.
        x = Attention(**fields).inputs(device, weights)
        x.pattern = masks.draw(self.mask, self.sizes[0], self.length, self.length, self.window, device)
        return x

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        def forward(x: Inputs) -> Tensor:
            return ff.attention(x.q, x.k, x.v, ff.Mask(function=x.pattern.rule), bias=x.bias, dropout_p=self.dropout)

        return forward

    def dense(self) -> Callable[[Inputs], Tensor]:
        return lambda x: x.pattern.dense()
