"""PyTorch's one operator for a whole encoder layer. On a CPU it answers a small call sooner than Python can."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.mask import MaskPlan
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import can_sync, is_small_call, note_path
from fusedformer.kernels.runtime.compat import encoder_layer_forward, has_function_modes, in_forward_mode
from fusedformer.layer.loop import Sublayer

_ORDINARY = (Tensor, torch.nn.Parameter)


def suits_fast_path(x: Tensor, mask: MaskPlan) -> bool:
    """For [batch, length, width]. It has no derivative, and its masks and its GELU on a GPU are not the usual ones."""
    if not x.is_cpu or torch.is_grad_enabled() or not can_sync(x) or x.dim() != 3 or not x.numel():
        return False
    if mask.keep is not None or mask.bias is not None or not mask.intervals.is_everything():
        return False
    is_followed = autocast_dtype(x) is not None or has_function_modes() or in_forward_mode()
    return is_small_call(x, x.shape[0] * x.shape[1]) and not is_followed and torch.backends.mha.get_fastpath_enabled()


def run_on_fast_path(x: Tensor, norm_first: bool, sublayers: list[Sublayer]) -> Tensor | None:
    """The layer's result, or None if the operator cannot compute this layer."""
    (attention, first_p, first), (mlp, second_p, second) = sublayers
    if first_p or second_p or attention.dropout_p or mlp.dropout_p or mlp.activation not in ("relu", "gelu"):
        return None
    weights: Any = (*attention.projections[0], *attention.out, *first[:2], *second[:2], *mlp.up, *mlp.out)
    if first.eps != second.eps or any(type(each) not in _ORDINARY or each.dtype != x.dtype for each in weights):
        return None  # That covers a missing bias, and so an RMS norm.
    note_path("encoder_layer", "PyTorch's fast path is faster on so few tokens")
    options = mlp.activation == "gelu", norm_first, first.eps
    return encoder_layer_forward(x, x.shape[2], attention.heads, *weights[:4], *options, *weights[4:])
