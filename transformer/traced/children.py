"""Reads a module's children into the sublayers' tuples, when that is the same as calling them. Nothing is cached."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.common.quantized import Quantized
from fusedformer.kernels.gemm.operands import Adapted, cut_in_half, unadapted
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_function, why_patched
from fusedformer.layer.plain import hooks_of, why_not_plain
from fusedformer.layer.weights import (
    DROPOUTS,
    Dense,
    FeedForward,
    activation_name,
    dropout_rate,
    why_linear_is_called,
    why_not_one_block,
)
from fusedformer.traced.patterns import Mlp

# Known by name, so that no library has to be imported.
_ACTIVATIONS = {
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.QuickGELUActivation": "quick_gelu",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.SiLUActivation": "silu",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "timm.layers.activations.QuickGELU": "quick_gelu",
}
_CALLED_FUNCTION = {"gelu_tanh": "gelu", "relu2": "relu"}  # of `torch.nn.functional`, where the name differs


def is_recorder(hook: Any) -> bool:
    """Whether this is a hook that a model leaves on its layers once it has been asked for hidden states or weights."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def name_activation(module: Any) -> str | None:
    kind = type(module)
    if (name := _ACTIVATIONS.get(f"{kind.__module__}.{kind.__name__}")) is None:
        return activation_name(module)
    if why_not_plain(module, (kind,)):
        return None
    function = module.__dict__.get("act")  # Hugging Face's GELUs keep here the function that they call.
    return _unless_patched(name) if function is None else activation_name(function)


def _unless_patched(name: str) -> str | None:
    return None if patched_function(F, _CALLED_FUNCTION.get(name, name)) else name


class Reader:
    """Reads below one module. `obstacle` is then the first reason why the children have to be called instead.

    `home` is the Python module whose classes a layout describes. A trace has guards on the classes, and needs none.
    """

    def __init__(self, root: Any, unpatched: dict[type, Any] | None = None, home: str = "") -> None:
        self.obstacle = ""
        self._holders: dict[str, Any] = {"": root}
        self.unpatched = {} if unpatched is None else unpatched  # for `why_patched`, which then checks each class once
        self._home = home

    def inside(self) -> "Reader":
        """A reader whose obstacles stay its own, so that an adapter in one place costs the rest nothing."""
        reader = Reader(self._holders[""], self.unpatched, self._home)
        reader._holders = dict(self._holders)
        return reader

    def refuse(self, path: str, reason: str) -> None:
        if reason and not self.obstacle:
            self.obstacle = f"{path} {reason}"

    def holder(self, path: str) -> Any:
        """A module of the model's own, whose forward is about to be skipped."""
        if path not in self._holders:
            module = self._holders[path] = self.child(path)
            kind = type(module)
            own = not self._home or kind is nn.ModuleList or kind.__module__ == self._home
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
        self.refuse(path, why_linear_is_called(module, self.unpatched))
        return None if self.obstacle else Dense.of(module)

    def rate(self, path: str | float) -> float:
        """Of a dropout module, or a number that its holder applies in training. `path` may be that number."""
        if not path:
            return 0.0
        path, dropout = (path, self.child(path)) if isinstance(path, str) else ("", path)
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
        activation = _unless_patched(layout.function) if layout.function else None
        activation = activation or (layout.activation and name_activation(self.child(layout.activation)))
        self.refuse(layout.activation or layout.function, "" if activation else "is not an activation of the kernels'")
        dropout_p = self.rate(layout.inner)
        for path in layout.identities:
            self.refuse(path, "is a second dropout" if self.rate(path) else "")
        if self.obstacle:
            return None
        if up.weight.dtype != out.weight.dtype:  # T5 in float16
            self.refuse(layout.out, f"is {out.weight.dtype}, unlike {layout.up}")
        self.refuse(layout.out, why_not_one_block(up, out, gate))
        if gate is not None and gate.weight.shape != up.weight.shape:
            self.refuse(layout.gate, f"has another shape than {layout.up}")
        if layout.gate == layout.up:
            self.refuse(layout.up, "has an odd width" if up.weight.shape[0] % 2 else "")
            if type(up.weight) is Adapted and up.weight.adapter.dropout_p:
                self.refuse(layout.up, "has an adapter whose dropout both halves share")
            biases = (None, None) if up.bias is None else up.bias.chunk(2)
            weights = cut_in_half(up.weight)
            halves = Dense(weights[0], biases[0]), Dense(weights[-1], biases[-1])
            gate, up = halves if layout.gate_first else halves[::-1]
        return FeedForward(up, out, activation, dropout_p, gate)


def _only_records(module: nn.Module) -> bool:
    return not why_patched(module) and all(map(is_recorder, hooks_of(module)))


def suits(x: Tensor, weight: Any) -> bool:
    """Whether the product needs no conversion other than autocast's. A weight in eight bits serves any dtype."""
    if x.dtype == weight.dtype or type(unadapted(weight)) is Quantized:
        return True
    return autocast_dtype(x) is not None and x.dtype != torch.float64
