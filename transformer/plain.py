"""Decides whether a module is plain: whether using its weights is the same as calling it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

from fusedformer.patches import why_patched

# `torch.func.functional_call` puts bare tensors in, and `torch.export` fake ones.
_PLAIN_WEIGHTS = (nn.Parameter, Tensor, type(None), FakeTensor, FunctionalTensor)


def hooks_of(module: Any) -> list[Callable[..., Any]]:
    if not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks):
        return []
    tables = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for table in tables for hook in table.values()]


def why_not_plain(module: Any, kinds: tuple[type, ...], unpatched: dict[type, Any] | None = None) -> str:
    """Why using this module's weights could differ from calling it, or "". Its children are not looked at.

    `unpatched` spares a loop over many modules from checking a class twice: see `why_patched`.
    """
    if type(module) not in kinds:  # also subclasses, parametrizations, LoRA, quantised layers and FSDP
        return f"is a {type(module).__module__}.{type(module).__name__}"
    own = module.__dict__  # This is faster than going through `nn.Module`'s attribute lookup.
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return "has hooks"
    if reason := why_patched(module, unpatched):
        return reason
    for weight in own["_parameters"].values():
        if type(weight) not in _PLAIN_WEIGHTS:
            return f"holds a {type(weight).__name__}"
    return ""


def is_plain(module: Any, kinds: tuple[type, ...]) -> bool:
    """Whether `module` is exactly one of `kinds`, as its library made it. Also ask `has_global_hooks` once a call."""
    return not why_not_plain(module, kinds)


def has_global_hooks() -> bool:
    """Whether a hook waits for every module call. The FLOP counter's do not count: it should see the usual path."""
    for hooks in (
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_backward_pre_hooks,
    ):
        if hooks and any(type(getattr(hook, "__self__", None)) is not ModuleTracker for hook in hooks.values()):
            return True
    return False
