"""The experts callback."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from fusedformer.huggingface.children import name_activation
from fusedformer.kernels.backend import is_plain, use_kernels
from fusedformer.kernels.feedforward.api import experts


def why_experts_are_stock(module: Any) -> str:
    """Why these experts are not Mixtral's kind, or ""."""
    usual = module.has_gate and module.is_concatenated and not module.has_bias and not module.is_transposed
    extra = vars(module).get("has_post_expert_norm") or module._apply_gate.__func__ is not _default_apply_gate
    if not usual or extra:
        return "its experts have biases, or a layout or gate of their own"
    if not (is_plain(module.gate_up_proj) and is_plain(module.down_proj) and module.down_proj.element_size() > 1):
        return "its experts' weights are sharded or quantised"
    return "" if name_activation(module.act_fn) else "act_fn is not a plain ReLU, GELU or SiLU"


def mix_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if reason := why_experts_are_stock(module):
        use_kernels("experts", reason)
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    activation: Any = name_activation(module.act_fn)
    w_in, w_out = module.gate_up_proj, module.down_proj
    out = experts(hidden_states, top_k_index, top_k_weights, w_in, w_out, packed_gate=True, activation=activation)
    return out.to(hidden_states.dtype)
