"""The same calls on PyTorch's operators, for where the kernels do not run."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def feed_forward(
    x: Tensor,
    w_in: Tensor,
    b_in: Tensor | None,
    w_gate: Tensor | None,
    b_gate: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    activation: str,
    dropout_p: float,
) -> Tensor:
    activate, hidden = ACTIVATIONS[activation], F.linear(x, w_in, b_in)
    hidden = activate(hidden) if w_gate is None else activate(F.linear(x, w_gate, b_gate)) * hidden
    return F.linear(F.dropout(hidden, dropout_p), w_out, b_out)


def experts(
    x: Tensor, indices: Tensor, weights: Tensor, w_in: Tensor, w_gate: Tensor | None, w_out: Tensor, activation: str
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    gates = [None] * len(w_in) if w_gate is None else w_gate.unbind()
    for expert, (up, gate, down) in enumerate(zip(w_in.unbind(), gates, w_out.unbind(), strict=True)):
        tokens, choices = torch.where(indices == expert)
        y = feed_forward(x[tokens], up, None, gate, None, down, None, activation, 0.0)
        out.index_add_(0, tokens, y.to(out.dtype) * weights[tokens, choices, None].to(out.dtype))
    return out.to(x.dtype)
