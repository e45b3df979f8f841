"""Lets a layer's last residual addition share a kernel with the norm that comes next, outside that layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.scoped import Scoped


@dataclass
class Handover:
    """Lives for one call of a loop over layers, in which nothing else sees a layer's result."""

    next_norms: dict[Any, Any]  # For each layer, the norm that its result goes to.
    pending: tuple[Any, Tensor, Tensor] | None = None  # a norm, its coming input, and its result


_current = Scoped[Handover]()
handing_over = _current.set_for_this_thread


def current_handover() -> Handover | None:
    return None if torch.compiler.is_compiling() else _current.get_for_this_thread()


def take_normed(norm: Any, x: Any) -> Tensor | None:
    """`norm(x)`, if the layer before has computed it."""
    handover = current_handover()
    if handover is None or (pending := handover.pending) is None or pending[0] is not norm or pending[1] is not x:
        return None
    handover.pending = None
    return pending[2]
