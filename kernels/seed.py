"""The host's side of dropout: a seed and a rate, as the kernels in `dropout.py` take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.arguments import pin


class Dropout(NamedTuple):
    """A kernel's dropout argument. `seed` is None when dropout is off."""

    seed: Tensor | None  # int64 [1] on the device, so that CUDA graphs and checkpointing replay it
    threshold: int  # pinned; a 16-bit draw below it is dropped
    gain: float  # scales the kept elements


def new_dropout(p: float, device: torch.device) -> Dropout:
    """Draw a fresh seed from PyTorch's generator. The backward must reuse the result."""
    if p == 0.0:
        return Dropout(None, pin(0), 1.0)  # not a shared constant, whose float torch.compile would make symbolic
    p = float(p)
    seed = torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)
    return Dropout(seed, pin(min(round(p * 65536), 65535)), 1 / (1 - p) if p < 1 else 0.0)
