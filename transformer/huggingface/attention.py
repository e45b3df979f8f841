"""The attention callback."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fusedformer.huggingface import NAME
from fusedformer.huggingface.masks import PlannedMask, wants_weights
from fusedformer.kernels.arguments import autocast_dtype
from fusedformer.kernels.attention.api import attention
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.backend import current_backend, note_path

# Below these a GPU waits for Python, and PyTorch's operators start sooner than Triton kernels. Estimated.
_FEW_TOKENS = 256
_LITTLE_WORK = 2**31  # tokens * width**2 in half precision; float32 takes eight times as long
_FEW_KEYS = 16384
_REFUSED = ("indices", "block_indices", "cache", "block_table")  # sparse and paged attention


def launches_dominate(x: Tensor, tokens: int, width: int) -> bool:
    if torch.compiler.is_compiling() or not x.is_cuda or current_backend() != "auto":
        return False
    if tokens < _FEW_TOKENS:
        return True
    return tokens * width**2 * (8 if x.dtype == torch.float32 and autocast_dtype(x) is None else 1) < _LITTLE_WORK


def read_mask(mask: Any, causal: bool, bias: Tensor | None) -> tuple[Mask | MaskPlan | None, Tensor | None]:
    """The mask and bias for `attention`. `causal` counts only where there is no mask, as with "sdpa"."""
    if type(mask) is PlannedMask:
        return mask.plan, bias
    if mask is None:
        return (Mask(causal=True, q_offset=0) if causal else None), bias
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"a 4-D attention_mask must be bool or additive, got {getattr(mask, 'dtype', type(mask))}")
    if mask.dtype == torch.bool:
        return Mask(keep=mask), bias
    return None, mask if bias is None else bias + mask


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """[batch, heads, length, dim] -> [batch, length, heads, dim], and the weights if the model collects them."""
    for name in _REFUSED:
        if keywords.get(name) is not None:
            raise NotImplementedError(f'attn_implementation="{NAME}" does not take `{name}`; unfuse the model')
    if position_bias is not None and position_bias.dim() == 1:  # `layers.py` says "no bias" so
        position_bias = None
    batch, heads, queries, dim = query.shape
    causal = False
    if attention_mask is None and queries > 1:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    weights = wants_weights(attention_mask, keywords)

    small = launches_dominate(query, batch * queries, heads * dim) and batch * key.shape[2] < _FEW_KEYS
    if small and not weights and softcap is None and s_aux is None and position_bias is None:
        if (form := _sdpa_form(attention_mask, causal, heads != key.shape[1])) is not None:
            note_path("attention", "PyTorch's kernel starts sooner on so few tokens")
            keep, causal = form
            return sdpa_attention_forward(module, query, key, value, keep, dropout, scaling, is_causal=causal)

    mask, bias = read_mask(attention_mask, causal, position_bias)
    result = attention(
        query,
        key,
        value,
        mask,
        bias=bias,
        scale=scaling,
        dropout_p=dropout,
        softcap=softcap,
        sinks=s_aux,
        return_weights=weights,
    )
    return (result[0].transpose(1, 2), result[1]) if weights else (result.transpose(1, 2), None)


def _sdpa_form(mask: Any, causal: bool, grouped: bool) -> tuple[Tensor | None, bool] | None:
    """SDPA's mask and `is_causal`, unless it would need a mask with a row for each query or copies of K and V."""
    if type(mask) is not PlannedMask:
        return (None, causal) if mask is None else None
    plan, real = mask.plan, mask.real
    left, right, offset, offsets, _, documents, _ = plan.intervals
    if left is not None or offsets is not None or documents is not None:
        return None
    if real is not None:
        return (real[:, None, None], False) if right is None and not grouped else None
    if plan.keep is None and (right is None or (offset is None and plan.queries == plan.keys)):
        return None, right is not None
    return None
