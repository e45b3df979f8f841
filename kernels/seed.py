"""The host's side of dropout: a seed and a rate, as the kernels in `dropout.py` take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.arguments import pin

_SEEDS_A_DRAW = 8  # a decoder layer needs six
_spare: ContextVar[list[Tensor] | None] = ContextVar("spare_seeds", default=None)


class Dropout(NamedTuple):
    """A kernel's dropout argument. `seed` is None when dropout is off."""

    seed: Tensor | None  # int64 [1] on the device, so that CUDA graphs and checkpointing replay it
    threshold: int  # pinned; a 16-bit draw below it is dropped
    gain: float  # scales the kept elements


@contextmanager
def sharing_draws() -> Iterator[None]:
    """The dropouts inside get their seeds, each its own, from one launch.

    Checkpointing must repeat the whole block or none of it, so the block may not call a user's code.
    """
    token = _spare.set([])
    try:
        yield
    finally:
        _spare.reset(token)


def is_sharing_draws() -> bool:
    return _spare.get() is not None


def _new_seed(device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or (spare := _spare.get()) is None:
        return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)
    if not spare:  # 16 bytes apart, since Triton would compile anew for another alignment
        spare += torch.randint(2**63 - 1, (_SEEDS_A_DRAW, 2), dtype=torch.int64, device=device)[:, :1].unbind()
    return spare.pop()


def new_dropout(p: float, device: torch.device) -> Dropout:
    """Draw a fresh seed from PyTorch's generator. The backward must reuse the result."""
    if p == 0.0:
        return Dropout(None, pin(0), 1.0)  # not a shared constant, whose float torch.compile would make symbolic
    p = float(p)
    return Dropout(_new_seed(device), pin(min(round(p * 65536), 65535)), 1 / (1 - p) if p < 1 else 0.0)
