"""Lets a layer's last residual addition share a kernel with the norm that comes next, outside that layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Handover:
    """Lives for one call of a loop over layers, in which nothing else sees a layer's result."""

    next_norms: dict[Any, Any]  # for each layer
    pending: tuple[Any, Tensor, Tensor] | None = None  # a norm, its coming input, and its result


_current = ContextVar[Handover | None]("handover", default=None)


def current_handover() -> Handover | None:
    return None if torch.compiler.is_compiling() else _current.get()


@contextmanager
def handing_over(handover: Handover) -> Iterator[None]:
    token = _current.set(handover)
    try:
        yield
    finally:
        _current.reset(token)


def take_normed(norm: Any, x: Any) -> Tensor | None:
    """`norm(x)`, if the layer before has computed it."""
    handover = current_handover()
    if handover is None or (pending := handover.pending) is None or pending[0] is not norm or pending[1] is not x:
        return None
    handover.pending = None
    return pending[2]
