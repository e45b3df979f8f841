"""Which of PyTorch's tracers, if any, is following the call."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def is_traced() -> bool:
    """Whether torch.compile, torch.export or `make_fx` is following the operators, or they run on shapes alone."""
    if torch.compiler.is_compiling():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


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
