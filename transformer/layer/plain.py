"""Decides whether a module is plain: whether using its weights is the same as calling it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from fusedformer.kernels.gemm.formats import scheme_of
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.compat import has_hooks, parameters_of

from .patches import why_patched

DROPOUTS = (nn.Dropout, nn.Identity)  # The exact classes that `dropout_rate` understands.
_PLAIN_WEIGHTS = (nn.Parameter, type(None), Tensor, *compat.TRACING_TENSORS)  # `functional_call` puts bare tensors in.


def hooks_of(module: Any) -> list[Callable[..., Any]]:
    return [hook for table in compat.hook_tables(module) for hook in table.values()] if has_hooks(module) else []


def why_not_plain(module: Any, kinds: tuple[type, ...], unpatched: dict[type, Any] | None = None) -> str:
    """Why using this module's weights could differ from calling it, or "". Its children are not looked at.

    `unpatched` spares a loop over many modules from checking a class twice: see `why_patched`.
    """
    if (kind := type(module)) not in kinds:  # This covers subclasses, parametrizations, adapters and FSDP.
        return f"is a {kind.__module__}.{kind.__name__}"
    if has_hooks(module):
        return "has hooks"
    if reason := why_patched(module, unpatched):
        return reason
    for weight in parameters_of(module).values():
        if type(weight) not in _PLAIN_WEIGHTS and not scheme_of(weight):
            return f"holds a {type(weight).__name__}"
    return ""


def is_plain(module: Any, kinds: tuple[type, ...]) -> bool:
    """Whether `module` is exactly one of `kinds`, as its library made it. Also ask `has_global_hooks` once a call."""
    return not why_not_plain(module, kinds)


def is_conv1d(module: Any) -> bool:
    """Whether this is GPT-2's Linear, which holds its weight transposed."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def is_quantized(linear: Any) -> bool:
    weight = parameters_of(linear).get("weight")
    return type(weight) not in _PLAIN_WEIGHTS and bool(scheme_of(weight))


def dropout_rate(module: Any) -> float:
    return float(module.p) if module.training and type(module) is not nn.Identity else 0.0


def has_global_hooks() -> bool:
    """Whether a hook waits for every module call. The FLOP counter's do not count: it should see the usual path."""
    for hooks in compat.global_hook_tables():
        if hooks and any(type(getattr(hook, "__self__", None)) is not ModuleTracker for hook in hooks.values()):
            return True
    return False
