"""What PyTorch's activation checkpointing needs from the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Function = Callable[..., Any]

_SELECTIVE_MODES = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)


def is_selective() -> bool:
    """Whether a policy of selective checkpointing is choosing which operators' results to keep."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return any(isinstance(mode, _SELECTIVE_MODES) for mode in _get_current_dispatch_mode_stack())


def bind_checkpointed_functions(bind: Callable[[Function], Function]) -> None:
    """Pass the function of each future checkpoint through `bind`, as its forward begins.

    PyTorch restores the random generators and autocast for the repeated forward, but has no hook for other state.
    """
    reentrant, frame = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    @functools.wraps(reentrant)
    def forward(ctx: Any, run_function: Function, *args: Any) -> Any:
        return reentrant(ctx, bind(run_function), *args)

    @functools.wraps(frame)
    def initialize(self: Any, recompute_fn: Function, *args: Any, **kwargs: Any) -> None:
        frame(self, bind(recompute_fn), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign,assignment]
    checkpoint._CheckpointFrame.__init__ = initialize  # type: ignore[method-assign,assignment]
