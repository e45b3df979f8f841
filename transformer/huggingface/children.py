"""Reads a module's children into the sublayers' tuples, when that is the same as calling them. Nothing is cached."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from fusedformer.huggingface.layouts import Mlp
from fusedformer.kernels.arguments import autocast_dtype
from fusedformer.plain import hooks_of, why_not_plain
from fusedformer.sublayers import DROPOUTS, LINEARS, Dense, FeedForward, activation_name, dropout_rate

_ACTIVATIONS = {
    activations.GELUActivation: "gelu",
    activations.NewGELUActivation: "gelu_tanh",
    activations.GELUTanh: "gelu_tanh",
    activations.SiLUActivation: "silu",
}
_DENSE = (*LINEARS, Conv1D)
OWN_CODE = ("transformers.models.", "fusedformer.huggingface.")


def is_recorder(hook: Any) -> bool:
    """Whether this is a hook that a model leaves on its layers once it has been asked for hidden states or weights."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def name_activation(module: Any) -> str | None:
    kind = type(module)
    return (
        _ACTIVATIONS[kind] if kind in _ACTIVATIONS and not why_not_plain(module, (kind,)) else activation_name(module)
    )


class Reader:
    """Reads below one module. `obstacle` is then the first reason why the children have to be called instead."""

    def __init__(self, root: nn.Module) -> None:
        self.obstacle = ""
        self._holders: dict[str, Any] = {"": root}

    def refuse(self, path: str, reason: str) -> None:
        if reason and not self.obstacle:
            self.obstacle = f"{path} {reason}"

    def holder(self, path: str) -> Any:
        """A module of the model's own, whose forward is about to be skipped."""
        if path not in self._holders:
            module = self._holders[path] = self.child(path)
            kind = type(module)
            own = kind is nn.ModuleList or kind.__module__.startswith(OWN_CODE)
            reason = why_not_plain(module, (kind,) if own else ())
            if reason == "has hooks" and _only_records(module):
                reason = ""
            self.refuse(path, reason)
        return self._holders[path]

    def child(self, path: str) -> Any:
        parent_path, _, name = path.rpartition(".")
        parent = self.holder(parent_path)
        if parent is None:
            return None
        return parent._modules[name] if name in parent._modules else getattr(parent, name, None)

    def dense(self, path: str) -> Any:
        module = self.child(path)
        self.refuse(path, why_not_plain(module, _DENSE))
        if self.obstacle:
            return None
        dense = Dense.of(module)
        return Dense(dense.weight.T, dense.bias) if type(module) is Conv1D else dense

    def rate(self, path: str) -> float:
        """Of a dropout module, or a number that its holder applies in training."""
        dropout = self.child(path) if path else 0.0
        if isinstance(dropout, (int, float)):
            return float(dropout) if self.holder(path.rpartition(".")[0]).training else 0.0
        self.refuse(path, why_not_plain(dropout, DROPOUTS))
        return 0.0 if self.obstacle else dropout_rate(dropout)

    def mlp(self, layout: Mlp) -> Any:
        up, out = self.dense(layout.up), self.dense(layout.out)
        gate = self.dense(layout.gate) if layout.gate else None
        activation, dropout_p = name_activation(self.child(layout.activation)), self.rate(layout.inner)
        self.refuse(layout.activation, "" if activation else "is not a plain ReLU, GELU or SiLU")
        if self.obstacle:
            return None
        if up.weight.dtype != out.weight.dtype:  # T5 in float16
            self.refuse(layout.out, f"is {out.weight.dtype}, unlike {layout.up}")
        if layout.gate == layout.up:
            biases = (None, None) if up.bias is None else up.bias.chunk(2)
            weights = up.weight.chunk(2)
            gate, up = Dense(weights[0], biases[0]), Dense(weights[1], biases[1])
        return FeedForward(up, out, activation, dropout_p, gate)


def _only_records(module: nn.Module) -> bool:
    return "forward" not in vars(module) and all(map(is_recorder, hooks_of(module)))


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether the product needs no conversion other than autocast's."""
    return x.dtype == weight.dtype or (autocast_dtype(x) is not None and x.dtype != torch.float64)
