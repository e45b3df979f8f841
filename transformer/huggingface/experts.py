"""The experts callback."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from fusedformer.huggingface import compat
from fusedformer.huggingface.stock import BEFORE
from fusedformer.kernels.gemm.formats import scheme_of
from fusedformer.kernels.moe.api import experts
from fusedformer.kernels.runtime.backend import is_strided, use_kernels, why_stock_is_faster
from fusedformer.kernels.runtime.compat import in_func_transform
from fusedformer.traced.children import name_activation
from fusedformer.traced.classes import is_leaving_pytorch


def why_experts_are_stock(module: Any) -> str:
    """Why these experts are not Mixtral's kind, or ""."""
    usual = module.has_gate and module.is_concatenated and not module.has_bias and not module.is_transposed
    if not usual or compat.has_own_gate(module) or vars(module).get("has_post_expert_norm"):
        return "its experts have biases, or a layout or gate of their own"
    if compat.is_expert_parallel(module):
        return "its experts are spread over several processes"
    w_in, w_out = module.gate_up_proj, module.down_proj
    is_ordinary = is_strided(w_in) and is_strided(w_out) and w_out.element_size() > 1
    if not is_ordinary and not (scheme_of(w_in) and scheme_of(w_in) == scheme_of(w_out)):
        return "its experts' weights are sharded, or quantised in another scheme"
    return "" if name_activation(getattr(module, "act_fn", None)) else "act_fn is not an activation of the kernels'"


def _stock_experts(module: Any) -> Any:
    """The implementation that ours replaced. The class's own is hidden once a patch has taken the forward's place."""
    before = vars(module).get(BEFORE, {}).get(compat.EXPERTS, "eager")
    if before in moe.ALL_EXPERTS_FUNCTIONS:
        return moe.ALL_EXPERTS_FUNCTIONS[before]
    own = inspect.unwrap(type(module).forward)
    return own if own.__module__.startswith("transformers.models.") else moe.ALL_EXPERTS_FUNCTIONS["batched_mm"]


def mix_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # Ours chooses each expert's tokens by their values, which ONNX export and `torch.vmap` cannot follow.
    is_followed = is_leaving_pytorch() or in_func_transform()
    reason = "ONNX export or torch.func is active" if is_followed else why_experts_are_stock(module)
    if not reason and not torch.compiler.is_compiling() and not scheme_of(module.down_proj):
        reason = why_stock_is_faster(hidden_states.device)
    if reason:
        use_kernels("experts", reason)
        return _stock_experts(module)(module, hidden_states, top_k_index, top_k_weights)
    activation: Any = name_activation(module.act_fn)
    w_in, w_out = module.gate_up_proj, module.down_proj
    out = experts(hidden_states, top_k_index, top_k_weights, w_in, w_out, packed_gate=True, activation=activation)
    return out.to(hidden_states.dtype)
