"""What, if anything, is following the call: one of PyTorch's tracers, or a block that observes or steers it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import compat

observers: list[None] = []  # One entry for each open `disable_replay` block.


@contextmanager
def disable_replay() -> Iterator[None]:
    """For a block that has to see or change every call, which a replay would skip."""
    observers.append(None)
    try:
        yield
    finally:
        observers.pop()


def is_traced() -> bool:
    """Whether torch.compile, torch.export or `make_fx` is following the operators, or they run on shapes alone."""
    return torch.compiler.is_compiling() or (compat.count_dispatch_modes() > 0 and compat.in_symbolic_mode())


def is_selective() -> bool:
    """Whether a policy of selective checkpointing is choosing which operators' results to keep."""
    return not torch.compiler.is_compiling() and compat.count_dispatch_modes() > 0 and compat.in_selective_mode()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked from outside the trace, because inside one PyTorch 2.11 says True for torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def is_exporting_to_onnx() -> bool:
    """By either exporter: one uses torch.export, the other torch.jit.trace."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def surely(condition: Any) -> bool:
    """A condition on sizes that only picks the faster code or refuses the absurd.

    An exported program has to serve every size, so there it counts only if it holds for all of them.
    """
    return statically_known_true(condition) if is_exporting() else bool(condition)
