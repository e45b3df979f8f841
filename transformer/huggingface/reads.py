"""What a model's call tells the stacks of layers below it: which padded positions of their results are read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedformer.kernels.runtime.scoped import Scoped
from fusedformer.packing import Packing, to_host

RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")  # These read every position.


@dataclass
class Reads:
    """Real tokens are always read. Of an encoder under a decoder, nothing else is."""

    stacks: list[Any]  # The last gives the model's result.
    why_all: Callable[[], str]  # Why every position may be read. It is slow, so it is asked only if there is padding.
    first: bool = False  # Position 0 is read.
    marks: Tensor | None = None  # bool [batch, length], True at the other positions that are read
    predicting: bool = False  # The padded position before a real token is read, unless that needs all the others.
    ends_at_marks: bool = False  # There is no mask, and whatever follows a row's last mark is padding.
    is_asked: bool = True  # If the user did not ask, padding is dropped only where that surely saves time.

    # The call fills these in.
    masks: list[Any] = field(default_factory=list)
    marks_on_host: np.ndarray | None = None
    packing: Packing | None = None  # of the last stack

    def to_host(self, real: Tensor) -> np.ndarray:
        """Copy a mask to the host, and the marks in the same sync."""
        if self.marks is None or self.marks_on_host is not None or self.marks.device != real.device:
            return to_host(real)[0]
        real_on_host, self.marks_on_host = to_host(real, self.marks)
        return real_on_host


_current = Scoped[Reads]()
reading = _current.set_for_this_thread


def current_reads() -> Reads | None:
    return None if torch.compiler.is_compiling() else _current.get_for_this_thread()
