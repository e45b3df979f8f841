"""The same call on PyTorch's operators, for where the kernels do not run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.quantized import FP8_BLOCK
from fusedformer.kernels.gemm.operands import Adapted
from fusedformer.kernels.gemm.pytorch import as_input, linear
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.backend import can_sync

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
}
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": lambda x: torch.ops.aten.gelu_(x, approximate="tanh"),
    "silu": torch.ops.aten.silu_,
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
    "relu2": lambda x: x.relu_().square_(),
}


class Weights(NamedTuple):
    """Outside an exported program, a `Quantized` or an `Adapted` weight may stand for a matrix."""

    w_in: Tensor
    w_out: Tensor
    w_gate: Tensor | None = None
    b_in: Tensor | None = None
    b_gate: Tensor | None = None
    b_out: Tensor | None = None


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")


def feed_forward(x: Any, weights: Weights, activation: str, dropout_p: float) -> Tensor:
    rounded = as_input(x, weights.w_in)
    gate = None if weights.w_gate is None else linear(rounded, weights.w_gate, weights.b_gate, x)
    hidden = linear(rounded, weights.w_in, weights.b_in, x)
    # On a CPU, the fresh pages of a second hidden-sized tensor cost more than the activation does.
    # A dispatch mode may have kept the first, as selective checkpointing does.
    in_place = hidden.is_cpu and can_sync(hidden) and not (torch.is_grad_enabled() or compat.count_dispatch_modes())
    activate = (_IN_PLACE if in_place else ACTIVATIONS)[activation]
    hidden = activate(hidden) if gate is None else activate(gate) * hidden
    hidden = F.dropout(hidden, dropout_p) if dropout_p else hidden
    block = 0 if type(weights.w_out) is Adapted else FP8_BLOCK  # Below an adapter, the kernels scale whole rows.
    return linear(as_input(hidden, weights.w_out, block), weights.w_out, weights.b_out, hidden)
