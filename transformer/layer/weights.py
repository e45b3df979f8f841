"""A layer's weights and settings as plain data, read from modules that are plain. Nothing is cached between calls."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.common.dropout import with_seed
from fusedformer.kernels.feedforward.api import feed_forward
from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.runtime.compat import parameters_of

from .patches import patched_function
from .plain import has_global_hooks, is_plain, why_not_plain

# The exact classes that `Dense.of`, `Norm.of` and `dropout_rate` understand.
LINEARS = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)
NORMS = (nn.LayerNorm, nn.RMSNorm)
DROPOUTS = (nn.Dropout, nn.Identity)

Update = tuple[Tensor, Tensor | None]  # a branch's output, and the bias still to be added to it

_ACTIVATION_FUNCTIONS = ((F, "relu"), (F, "gelu"), (F, "silu"), (torch, "relu"))
_ACTIVATION_MODULES = {nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu"}


def weight_of(module: nn.Module, name: str) -> Any:
    """`getattr`, without the microsecond that `nn.Module` spends on finding a parameter."""
    parameters = parameters_of(module)
    return parameters[name] if name in parameters else getattr(module, name, None)


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    parameters = parameters_of(module)
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return weight_of(module, "weight"), weight_of(module, "bias")


def dropout_rate(module: Any) -> float:
    return float(module.p) if module.training and type(module) is not nn.Identity else 0.0


def why_norm_is_called(module: Any, unpatched: dict[type, Any] | None = None) -> str:
    """Why `Norm.of` cannot stand in for this module, or ""."""
    if reason := why_not_plain(module, NORMS, unpatched):
        return reason
    return "" if len(module.normalized_shape) == 1 else "spans several axes"


def activation_name(activation: Any) -> str | None:
    """The kernels' name for an activation function or module, or None if it has to be called."""
    for module, name in _ACTIVATION_FUNCTIONS:
        if activation is getattr(module, name):
            return None if patched_function(module, name) else name
    if type(activation) is functools.partial:
        is_tanh = activation.func is F.gelu and not activation.args and activation.keywords == {"approximate": "tanh"}
        return "gelu_tanh" if is_tanh and not patched_function(F, "gelu") else None
    if not is_plain(activation, tuple(_ACTIVATION_MODULES)):
        return None
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return "gelu_tanh"
    return _ACTIVATION_MODULES[type(activation)]


class Dense(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None

    @staticmethod
    def of(module: Any) -> "Dense":
        return Dense(*weight_and_bias(module))


Projection = Dense | nn.Module  # A module stands here if it may have to be called.


def project(layer: Projection, x: Tensor) -> Tensor:
    if isinstance(layer, Dense):
        return linear(x, *layer)
    return linear(x, *Dense.of(layer)) if is_plain(layer, LINEARS) and not has_global_hooks() else layer(x)


def project_each(layers: Sequence[Dense], x: Tensor) -> tuple[Tensor, ...]:
    """Several projections of one input, each contiguous."""
    return tuple(project(layer, x) for layer in layers)


def cut(tensor: Tensor, rows: int) -> tuple[Tensor, ...]:
    """The first `rows` and the rest or, for 0, the whole."""
    return tuple(tensor.split_with_sizes((rows, tensor.shape[0] - rows))) if rows else (tensor,)


class Stacked(NamedTuple):
    """Two projections in one weight and bias: the first `rows` outputs, and the rest."""

    weight: Tensor
    bias: Tensor | None
    rows: int

    def parts(self) -> tuple[Dense, ...]:
        biases = (None, None) if self.bias is None else cut(self.bias, self.rows)
        return tuple(Dense(*pair) for pair in zip(cut(self.weight, self.rows), biases, strict=True))


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None  # None is `nn.RMSNorm`'s default, which depends on the input's dtype
    kind: Any = "layer"  # or "rms"

    @staticmethod
    def of(module: Any) -> "Norm":
        """Read one of `NORMS` that spans the last axis only."""
        if type(module) is nn.RMSNorm:
            return Norm(weight_of(module, "weight"), None, module.eps, "rms")
        return Norm(*weight_and_bias(module), module.eps)


class FeedForward(NamedTuple):
    up: Dense
    out: Dense
    activation: Any
    dropout_p: float = 0.0  # between the activation and `out`
    gate: Dense | None = None

    def transform(self, x: Tensor, seeds: list[Tensor], with_bias: bool = True) -> Tensor:
        (w_in, b_in), (w_out, b_out), (w_gate, b_gate) = self.up, self.out, self.gate or (None, None)
        options: Any = {"activation": self.activation, "dropout_p": with_seed(self.dropout_p, seeds)}
        b_out = b_out if with_bias else None
        return feed_forward(x, w_in, w_out, b_in=b_in, b_out=b_out, w_gate=w_gate, b_gate=b_gate, **options)

    def update(self, x: Tensor, sources: Any, seeds: list[Tensor]) -> Update:
        return self.transform(x, seeds, with_bias=False), self.out.bias
