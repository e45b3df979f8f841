"""The same call on PyTorch's operators, for where the kernels do not run and for second derivatives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.common.quantized import Quantized
from fusedformer.kernels.feedforward.pytorch import Weights, feed_forward
from fusedformer.kernels.gemm.operands import cut_in_half
from fusedformer.kernels.runtime.arguments import needs_grad
from fusedformer.kernels.runtime.backend import can_sync


class Mixture(NamedTuple):
    """The checked tensors of a call, with one axis of tokens."""

    x: Tensor
    indices: Tensor
    weights: Tensor
    w_in: Tensor
    w_gate: Tensor | None
    w_out: Tensor


def _each(stack: Any) -> Any:
    if type(stack) is not Quantized:
        return stack.unbind()
    return [Quantized(data, scale, stack.dtype) for data, scale in zip(stack.data, stack.scale, strict=True)]


def experts(mixture: Mixture, activation: str, packed: bool) -> Tensor:
    x, indices, weights, w_in, w_gate, w_out = mixture
    if packed:
        w_gate, w_in = cut_in_half(w_in)
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    # An idle expert is skipped, unless that would lose a gradient or steer a trace.
    may_skip = can_sync(indices) and (type(w_in) is Quantized or not needs_grad(x, weights, w_in, w_gate, w_out))
    busy = set(indices.flatten().tolist()) if may_skip else None
    gates = [None] * w_in.shape[0] if w_gate is None else _each(w_gate)
    for expert, (up, gate, down) in enumerate(zip(_each(w_in), gates, _each(w_out), strict=True)):
        if busy is None or expert in busy:
            # A token that chooses an expert twice is listed once: ONNX's `index_add` would keep only one of the two.
            chosen = indices == expert
            (tokens,) = torch.where(chosen.any(1))
            weight = torch.where(chosen, weights.to(out.dtype), 0).sum(1, keepdim=True).index_select(0, tokens)
            y = feed_forward(x.index_select(0, tokens), Weights(up, down, gate), activation, 0.0)
            out.index_add_(0, tokens, y * weight)
    return out.to(x.dtype)
