"""A language model's loss with no logits. The stock forward runs, and its head returns a stand-in for them."""

import inspect
import sys
import warnings
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from transformers.loss import loss_utils

from fusedformer.huggingface.families import OWN_CODE
from fusedformer.huggingface.logits import Logits, Uses
from fusedformer.huggingface.packed import StandIn, view_of
from fusedformer.huggingface.source import named_arguments, parameter_names
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_function, patched_method
from fusedformer.layer.plain import has_global_hooks, is_plain, why_not_plain
from fusedformer.traced.classes import SHARDING, Fused, adopt, release, stock_class

_LOSS_FUNCTIONS = ("ForCausalLMLoss", "ForMaskedLMLoss")
COMPILES_VIEWS = torch.__version__ >= "2.14"


class FusedLoss(Fused):
    """A model that may have been given `fuse_loss`."""

    SETTINGS: ClassVar[tuple[str, ...]] = ("loss_head", "why_logits")
    loss_head: tuple[str, ...] = ()  # The path to the Linear that gives the logits. It is empty without `fuse_loss`.
    why_logits = ""  # Why the last training call had to compute the logits. Only running the forward shows that.

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        return True if vars(module).get("loss_head") else None

    def why_stock(self) -> str:
        reason = self.loss_head and (self._why_head_is_called(between_calls=True) or self.why_logits)
        return f"{reason}, so the logits are computed" if reason else ""

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        return self._forward_with_loss(self, args, keywords)

    def _forward_with_loss(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """`view` is the model, or a shallow copy of it whose heads run on packed tokens."""
        trains = self.loss_head and self.training and torch.is_grad_enabled()
        if (
            not trains
            or named_arguments(self.stock, args, keywords).get("labels") is None
            or self._why_head_is_called()
        ):
            return self.stock.forward(view, *args, **keywords)
        if torch.compiler.is_compiling() and (reason := _why_not_compiled(self.stock)):
            self.why_logits = reason
            return self.stock.forward(view, *args, **keywords)
        uses, name = Uses(), self.loss_head[0]
        lazy = _with_lazy_head(children_of(self)[name], self.loss_head[1:], uses)
        # An Identity may follow the head, and must not pack the stand-in's tokens.
        stand_ins = {key: x for key, x in children_of(self).items() if type(x) is nn.Identity} | {name: lazy}
        result = self.stock.forward(view_of(view, **stand_ins), *args, **keywords)
        reason = uses.why_computed or ("" if uses.has_loss else "its loss is no cross-entropy of its head's result")
        self.why_logits = reason

        def returned(value: Any) -> Any:
            return value if not isinstance(value, Logits) else value.real() if reason else None

        if isinstance(result, tuple):
            return tuple(returned(value) for value in result)
        for key, value in list(result.items()):  # A key stays with its None, so that the others keep their places.
            if isinstance(value, Logits):
                result[key] = returned(value)
        return result

    def _why_head_is_called(self, between_calls: bool = False) -> str:
        """Why some code other than the library's could meet the stand-in, or the head is more than its weights."""
        if has_global_hooks():
            return "a global hook may read them"
        if reason := _why_loss_is_custom(self):
            return reason
        module: Any = self
        for depth, name in enumerate(self.loss_head, 1):
            path, module = ".".join(self.loss_head[:depth]), children_of(module).get(name)
            if module is None:
                return f"it has no {path}"
            if depth == len(self.loss_head):
                reason = why_not_plain(_in_use(module), (nn.Linear,))
            else:
                is_own = stock_class(module).__module__.startswith(OWN_CODE)
                reason = why_not_plain(module, (type(module) if is_own else nn.Sequential,))
            # FSDP gathers the model's own weights as its forward begins.
            is_gathered = between_calls and reason == "holds a DTensor" and type(self).__module__.startswith(SHARDING)
            if reason and not is_gathered:
                return f"{path} {reason}"
        return ""


def _in_use(head: Any) -> Any:
    """PEFT's `modules_to_save` wraps a head and each adapter's copy of it, and calls one of them."""
    kind = type(head)
    if (kind.__module__, kind.__name__) != ("peft.utils.other", "ModulesToSaveWrapper") or not is_plain(head, (kind,)):
        return head
    names, copies = head.active_adapters, head.modules_to_save
    has_copy = names and not head.disable_adapters and all(name in copies for name in names)
    return copies[names[0]] if has_copy else head.original_module


def _why_not_compiled(kind: Any) -> str:
    if _mentions(kind, "CrossEntropyLoss"):
        return "torch.compile passes only tensors to a CrossEntropyLoss that the forward makes"
    return "" if COMPILES_VIEWS else "torch.compile may not follow a shallow copy of a module before PyTorch 2.14"


def _why_loss_is_custom(model: Any) -> str:
    if reason := _why_code_is_custom(model.stock):
        return reason
    if _mentions(model.stock, "loss_function"):  # Merely reading it makes a model that has none log a warning.
        is_stock = any(model.loss_function is getattr(loss_utils, name) for name in _LOSS_FUNCTIONS)
        if not is_stock or patched_function(loss_utils, *_LOSS_FUNCTIONS, "fixed_cross_entropy"):
            return "it has a loss function of its own"
    for name, child in children_of(model).items():
        if "loss" in name and child is not None and (reason := why_not_plain(child, (nn.CrossEntropyLoss,))):
            return f"{name} {reason}"
    return ""


@torch.compiler.assume_constant_result
def _why_code_is_custom(kind: Any) -> str:
    home = inspect.unwrap(kind.forward).__module__
    if not home.startswith(OWN_CODE) or patched_method(kind):
        return "it has a forward of its own"
    criteria = nn.CrossEntropyLoss, vars(sys.modules[home]).get("CrossEntropyLoss", nn.CrossEntropyLoss)
    is_replaced = any(getattr(x, "__module__", "") != "torch.nn.modules.loss" or patched_method(x) for x in criteria)
    return "PyTorch's cross-entropy is patched" if is_replaced or patched_function(F, "cross_entropy") else ""


@torch.compiler.assume_constant_result
def _mentions(kind: Any, name: str) -> bool:
    return name in inspect.unwrap(kind.forward).__code__.co_names


def _with_lazy_head(module: Any, path: tuple[str, ...], uses: Uses) -> Any:
    """What stands in for `module`, whose descendant at `path` is the head."""
    if not path:
        return StandIn(module, lambda head, x: Logits.of(_in_use(head), x, uses))
    lazy = _with_lazy_head(children_of(module)[path[0]], path[1:], uses)
    if not isinstance(module, nn.Sequential):
        kind: Any = stock_class(module)
        view = view_of(module, **{path[0]: lazy})
        return StandIn(module, lambda _, *args, **keywords: kind.forward(view, *args, **keywords))

    def in_turn(_: Any, x: Any) -> Any:
        for name, child in children_of(module).items():
            x = (lazy if name == path[0] else child)(x)
        return x

    return StandIn(module, in_turn)


def switch_on(root: nn.Module, models: list[Any]) -> None:
    """Give `fuse_loss` to each language model, unless another Hugging Face model holds it and may read its logits."""
    inner = {child for model in models for child in model.modules() if child is not model}
    granted = False
    for model in models:
        if model in inner or "labels" not in parameter_names(stock_class(model)):
            continue
        head = model.get_output_embeddings()
        if path := next((name for name, module in model.named_modules() if module is head), ""):
            if not isinstance(model, FusedLoss):
                release(model)
            model.loss_head = tuple(path.split("."))
            adopt(model, [FusedLoss])
            if isinstance(model, FusedLoss):
                granted = True
            else:  # FSDP has made a class of its own for it.
                del model.loss_head
    if not granted:
        message = f"fuse_loss does nothing for this {type(root).__name__}"
        warnings.warn(f"{message}: it takes a Hugging Face language model, before any sharding", stacklevel=4)
