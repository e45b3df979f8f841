"""Reads a module's children into the sublayers' tuples, when that is the same as calling them. Nothing is cached."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from fusedformer.huggingface.layouts import Mlp
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_function, why_patched
from fusedformer.layer.plain import hooks_of, why_not_plain
from fusedformer.layer.weights import DROPOUTS, LINEARS, Dense, FeedForward, activation_name, dropout_rate

_ACTIVATIONS = {
    activations.GELUActivation: "gelu",
    activations.NewGELUActivation: "gelu_tanh",
    activations.GELUTanh: "gelu_tanh",
    activations.SiLUActivation: "silu",
}
_DENSE = (*LINEARS, Conv1D)
SHARDING = "torch.distributed.fsdp."
OWN_CODE = ("transformers.models.", "fusedformer.huggingface.")


def is_recorder(hook: Any) -> bool:
    """Whether this is a hook that a model leaves on its layers once it has been asked for hidden states or weights."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def name_activation(module: Any) -> str | None:
    kind = type(module)
    if kind not in _ACTIVATIONS:
        return activation_name(module)
    if why_not_plain(module, (kind,)):
        return None
    if kind is activations.SiLUActivation:
        return activation_name(F.silu)
    function = getattr(module, "act", None)  # The GELUs keep here the function that they call.
    return _ACTIVATIONS[kind] if function is None else activation_name(function)


def stock_class(module: Any) -> type:
    """The module's class before `fuse` and FSDP each made a subclass of it."""
    kind = type(module)
    if kind.__module__.startswith(SHARDING):
        kind = kind.__bases__[-1]
    return kind.stock if kind.__module__ == "fusedformer.huggingface.modules" else kind


class Reader:
    """Reads below one module. `obstacle` is then the first reason why the children have to be called instead."""

    def __init__(self, root: Any, unpatched: dict[type, Any] | None = None) -> None:
        self.obstacle = ""
        self._holders: dict[str, Any] = {"": root}
        self.unpatched = {} if unpatched is None else unpatched  # for `why_patched`, which then checks each class once
        self._home = root.stock.__module__

    def inside(self) -> "Reader":
        """A reader whose obstacles stay its own, so that an adapter in one place costs the rest nothing."""
        reader = Reader(self._holders[""], self.unpatched)
        reader._holders = dict(self._holders)
        return reader

    def check_root(self) -> None:
        """Our forward stands in for the root's own, and for the methods and functions which that one calls."""
        self.refuse("it", why_patched(self._holders[""], self.unpatched))
        patched = patched_function(sys.modules[self._home], "apply_chunking_to_forward")
        self.refuse(patched, patched and "is patched")

    def refuse(self, path: str, reason: str) -> None:
        if reason and not self.obstacle:
            self.obstacle = f"{path} {reason}"

    def holder(self, path: str) -> Any:
        """A module of the model's own, whose forward is about to be skipped."""
        if path not in self._holders:
            module = self._holders[path] = self.child(path)
            kind = type(module)
            own = kind is nn.ModuleList or (
                kind.__module__.startswith(OWN_CODE) and stock_class(module).__module__ == self._home
            )
            reason = why_not_plain(module, (kind,) if own else (), self.unpatched)
            if reason == "has hooks" and _only_records(module):
                reason = ""
            self.refuse(path, reason)
        return self._holders[path]

    def child(self, path: str) -> Any:
        parent_path, _, name = path.rpartition(".")
        parent = self.holder(parent_path)
        if parent is None:
            return None
        return children_of(parent)[name] if name in children_of(parent) else getattr(parent, name, None)

    def dense(self, path: str) -> Any:
        module = self.child(path)
        self.refuse(path, why_not_plain(module, _DENSE, self.unpatched))
        if self.obstacle:
            return None
        dense = Dense.of(module)
        return Dense(dense.weight.T, dense.bias) if type(module) is Conv1D else dense

    def rate(self, path: str) -> float:
        """Of a dropout module, or a number that its holder applies in training."""
        dropout = self.child(path) if path else 0.0
        if isinstance(dropout, (int, float)):
            self.refuse("torch.nn.functional.dropout", patched_function(F, "dropout") and "is patched")
            return float(dropout) if self.holder(path.rpartition(".")[0]).training else 0.0
        self.refuse(path, why_not_plain(dropout, DROPOUTS, self.unpatched))
        return 0.0 if self.obstacle else dropout_rate(dropout)

    def attention_rate(self, path: str) -> float:
        """Attention takes only the rate from its dropout module, and goes by its own `training`."""
        if not self.holder(path.rpartition(".")[0]).training:
            return 0.0
        dropout = self.child(path)
        rate: Any = getattr(dropout, "p", dropout)
        self.refuse(path, "" if isinstance(rate, (int, float)) else "has no rate")
        return 0.0 if self.obstacle else float(rate)

    def mlp(self, layout: Mlp) -> Any:
        up, out = self.dense(layout.up), self.dense(layout.out)
        gate = self.dense(layout.gate) if layout.gate else None
        activation, dropout_p = name_activation(self.child(layout.activation)), self.rate(layout.inner)
        self.refuse(layout.activation, "" if activation else "is not a plain ReLU, GELU or SiLU")
        if self.obstacle:
            return None
        if up.weight.dtype != out.weight.dtype:  # T5 in float16
            self.refuse(layout.out, f"is {out.weight.dtype}, unlike {layout.up}")
        if gate is not None and gate.weight.shape != up.weight.shape:
            self.refuse(layout.gate, f"has another shape than {layout.up}")
        if layout.gate == layout.up:
            biases = (None, None) if up.bias is None else up.bias.chunk(2)
            weights = up.weight.chunk(2)
            gate, up = Dense(weights[0], biases[0]), Dense(weights[1], biases[1])
        return FeedForward(up, out, activation, dropout_p, gate)


def _only_records(module: nn.Module) -> bool:
    return not why_patched(module) and all(map(is_recorder, hooks_of(module)))


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether the product needs no conversion other than autocast's."""
    return x.dtype == weight.dtype or (autocast_dtype(x) is not None and x.dtype != torch.float64)
