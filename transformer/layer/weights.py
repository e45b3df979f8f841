"""A layer's weights and settings as plain data, read from modules that are plain. Nothing is cached between calls."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.common.dropout import with_seed
from fusedformer.kernels.common.quantized import format_of, is_fp8
from fusedformer.kernels.feedforward.api import feed_forward
from fusedformer.kernels.gemm.api import linear, linear_each
from fusedformer.kernels.gemm.formats import read_weight
from fusedformer.kernels.gemm.operands import split_rows, unadapted
from fusedformer.kernels.runtime.compat import parameters_of

from .adapters import adapted, base_of, is_lora, why_adapter_is_called, why_weight_takes_no_adapter
from .fp8_copy import input_for
from .patches import patched_function
from .plain import DROPOUTS as DROPOUTS
from .plain import dropout_rate as dropout_rate
from .plain import has_global_hooks, is_conv1d, is_plain, is_quantized, why_not_plain
from .quantized import QuantizedLinear

# The exact classes that `Dense.of` and `Norm.of` understand. See `why_linear_is_called` for the former's others.
LINEARS = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, QuantizedLinear)
NORMS = (nn.LayerNorm, nn.RMSNorm)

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


def why_linear_is_called(module: Any, unpatched: dict[type, Any] | None = None) -> str:
    """Why `Dense.of` cannot stand in for this module and all inside it, or "". It reads Conv1D and LoRA layers too."""
    if type(module) in LINEARS:
        return why_not_plain(module, LINEARS, unpatched)
    if not is_lora(module):
        is_known = is_conv1d(module) and not is_quantized(module)
        return why_not_plain(module, (type(module),) if is_known else (), unpatched)
    if reason := why_linear_is_called(base_of(module), unpatched):
        return f"has a base layer that {reason}"
    weight = Dense.of(base_of(module)).weight
    return why_adapter_is_called(module, unpatched) or why_weight_takes_no_adapter(module, weight)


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
    weight: Any  # [out, in]: a tensor, or one that is `Quantized`, `Adapted` or both, which only our own calls take
    bias: Tensor | None = None

    @staticmethod
    def of(module: Any) -> "Dense":
        is_linear = type(module) in LINEARS
        if not is_linear and is_lora(module):
            return Dense(*adapted(module, *Dense.of(base_of(module))))
        weight, bias = weight_and_bias(module)
        return Dense(read_weight(weight) if is_linear or not is_conv1d(module) else weight.T, bias)


Projection = Dense | nn.Module  # A module stands here if it may have to be called.


def project(layer: Projection, x: Tensor) -> Tensor:
    if not isinstance(layer, Dense):
        if why_linear_is_called(layer) or has_global_hooks():
            return layer(x)
        layer = Dense.of(layer)
    return linear(input_for(layer.weight, x), *layer)


def project_each(layers: Sequence[Dense], x: Tensor) -> tuple[Tensor, ...]:
    """Several projections of one input, each contiguous. Up to three are one launch: see `share_a_launch`."""
    weights = [layer.weight for layer in layers]
    x = input_for(weights[0], x) if weights and all(map(is_fp8, weights)) else x
    return linear_each(x, weights, [layer.bias for layer in layers])


def cut(tensor: Tensor, rows: int) -> tuple[Tensor, ...]:
    """The first `rows` and the rest or, for 0, the whole."""
    return tuple(tensor.split_with_sizes((rows, tensor.shape[0] - rows))) if rows else (tensor,)


class Stacked(NamedTuple):
    """Two projections in one weight and bias: the first `rows` outputs, and the rest."""

    weight: Any
    bias: Tensor | None
    rows: int

    def parts(self) -> tuple[Dense, ...]:
        biases = (None, None) if self.bias is None else cut(self.bias, self.rows)
        weights = split_rows(self.weight, [self.rows, self.weight.shape[0] - self.rows])
        return tuple(Dense(*pair) for pair in zip(weights, biases, strict=True))


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None  # None is `nn.RMSNorm`'s default, which depends on the input's dtype
    kind: Any = "layer"  # or "rms"
    offset: float = 0.0  # is added to the weight

    @staticmethod
    def of(module: Any) -> "Norm":
        """Read one of `NORMS` that spans the last axis only."""
        if type(module) is nn.RMSNorm:
            return Norm(weight_of(module, "weight"), None, module.eps, "rms")
        return Norm(*weight_and_bias(module), module.eps)


def why_not_one_block(*layers: Dense | None) -> str:
    """Why these cannot be the layers of one `FeedForward`, as the end of a sentence about any of them. Or ""."""
    formats = {format_of(unadapted(layer.weight)) for layer in layers if layer is not None}
    return "" if len(formats) == 1 else "is not quantised like the rest of its block"


class FeedForward(NamedTuple):
    up: Dense
    out: Dense
    activation: Any
    dropout_p: float = 0.0  # between the activation and `out`
    gate: Dense | None = None

    def takes_fp8(self) -> bool:
        """Whether the input may come in FP8. It may not with an adapter, which needs it unrounded."""
        return is_fp8(self.up.weight) and (self.gate is None or is_fp8(self.gate.weight))

    def transform(self, x: Tensor, seeds: list[Tensor], with_bias: bool = True) -> Tensor:
        (w_in, b_in), (w_out, b_out), (w_gate, b_gate) = self.up, self.out, self.gate or (None, None)
        options: Any = {"activation": self.activation, "dropout_p": with_seed(self.dropout_p, seeds)}
        b_out = b_out if with_bias else None
        x = input_for(w_in, x) if self.takes_fp8() else x
        return feed_forward(x, w_in, w_out, b_in=b_in, b_out=b_out, w_gate=w_gate, b_gate=b_gate, **options)

    def update(self, x: Tensor, sources: Any, seeds: list[Tensor]) -> Update:
        return self.transform(x, seeds, with_bias=False), self.out.bias
