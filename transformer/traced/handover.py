"""Lets a layer's last residual addition share a kernel with the norm that comes next, outside that layer."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.runtime.compat import children_of, has_hooks
from fusedformer.kernels.runtime.scoped import Scoped
from fusedformer.layer.fp8_copy import passing_fp8_copies
from fusedformer.layer.patches import why_patched
from fusedformer.layer.plain import has_global_hooks, hooks_of
from fusedformer.layer.quantized import holds_quantized
from fusedformer.traced.children import is_recorder

_LIBRARIES = ("transformers.", "torch.nn.", "peft.", "fusedformer.")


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


def handing_over_fp8(stack: Any) -> AbstractContextManager[None]:
    """A block in which the norms of this stack write their results in FP8 too, if that is of use and safe."""
    is_used = holds_quantized(stack, "fp8") and not _runs_users_code(stack)
    return passing_fp8_copies() if is_used else nullcontext()


def _runs_users_code(root: Any) -> bool:
    """Whether its forward may run a hook, a patch, or a module of the user's own class."""
    unpatched: dict[type, Any] = {}
    modules = [root]
    for module in modules:  # The list grows by each one's children, which is faster than `root.modules()`.
        if not type(module).__module__.startswith(_LIBRARIES) or why_patched(module, unpatched):
            return True
        if has_hooks(module) and module is not root and not all(map(is_recorder, hooks_of(module))):
            return True
        modules += [child for child in children_of(module).values() if child is not None]
    return has_global_hooks()
