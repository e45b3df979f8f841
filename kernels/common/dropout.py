"""The host's side of dropout: a rate, and the seed from which `philox.py` derives the mask."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import check_probability, number


class Dropout(NamedTuple):
    """A layer passes this as an operator's `dropout_p`, to hand it a seed that was drawn together with the others."""

    p: float
    seed: Tensor | None = None  # int64 [1]. It lives on the device, so that CUDA graphs and checkpointing follow it.

    @staticmethod
    def of(dropout_p: Any) -> "Dropout":
        if type(dropout_p) is Dropout:
            return dropout_p
        check_probability("dropout_p", p := number("dropout_p", dropout_p))
        return Dropout(p)

    @property
    def gain(self) -> float:
        """The factor for the elements that are kept."""
        return 1 / (1 - self.p) if self.p < 1 else 0.0

    def seeded(self, device: torch.device) -> "Dropout":
        """As the kernels need it: with a seed exactly if the rate is above 0. The backward must reuse the result."""
        if self.seed is not None or not self.p:
            return self
        return Dropout(self.p, torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device))


def draw_seeds(count: int, device: torch.device) -> list[Tensor]:
    """Draw them in one launch. They lie 16 bytes apart, because Triton would compile anew for another alignment."""
    return list(torch.randint(2**63 - 1, (count, 2), dtype=torch.int64, device=device)[:, :1].unbind())


def with_seed(p: float, seeds: list[Tensor]) -> Dropout:
    """Use up one of `seeds`, if one is needed and left. Without one, the operator draws its own."""
    return Dropout(p, seeds.pop() if p and seeds else None)
