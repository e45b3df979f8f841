"""The same calls on PyTorch's operators, for where the kernels do not run."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.arguments import needs_grad
from fusedformer.kernels.backend import can_sync

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": lambda x: torch.ops.aten.gelu_(x, approximate="tanh"),
    "silu": torch.ops.aten.silu_,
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
    hidden = F.linear(x, w_in, b_in)
    # On a CPU, the fresh pages of a second hidden-sized tensor cost more than the activation does.
    # A dispatch mode may have kept the first, as selective checkpointing does.
    in_place = x.is_cpu and can_sync(hidden) and not (torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack())
    activate = (_IN_PLACE if in_place else ACTIVATIONS)[activation]
    hidden = activate(hidden) if w_gate is None else activate(F.linear(x, w_gate, b_gate)) * hidden
    return F.linear(F.dropout(hidden, dropout_p) if dropout_p else hidden, w_out, b_out)


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_gate: Tensor | None,
    w_out: Tensor,
    activation: str,
    packed: bool,
) -> Tensor:
    if packed:
        w_gate, w_in = w_in.tensor_split(2, 1)
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    # An idle expert is skipped, unless that would lose a gradient or steer a trace.
    may_skip = can_sync(indices) and not needs_grad(x, weights, w_in, w_gate, w_out)
    busy = set(indices.flatten().tolist()) if may_skip else None
    gates = [None] * len(w_in) if w_gate is None else w_gate.unbind()
    for expert, (up, gate, down) in enumerate(zip(w_in.unbind(), gates, w_out.unbind(), strict=True)):
        if busy is None or expert in busy:
            # A token that chooses an expert twice is listed once: ONNX's `index_add` would keep only one of the two.
            chosen = indices == expert
            (tokens,) = torch.where(chosen.any(1))
            weight = torch.where(chosen, weights.to(out.dtype), 0).sum(1, keepdim=True).index_select(0, tokens)
            y = feed_forward(x.index_select(0, tokens), up, None, gate, None, down, None, activation, 0.0)
            out.index_add_(0, tokens, y * weight)
    return out.to(x.dtype)
