"""`torch.nn.functional.scaled_dot_product_attention`, translated to `attention`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype, check_floating
from fusedformer.kernels.runtime.backend import is_strided, note_path, use_kernels
from fusedformer.kernels.runtime.replay.api import replayable

from . import dispatch
from .api import attention
from .mask import Mask
from .torch_sdpa import torch_sdpa

_TOP_LEFT = Mask(causal=True, q_offset=0)
_LOWER_RIGHT = Mask(causal=True)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's signature and meaning. `is_causal` and `attn_mask` together intersect."""
    # Decided before any translation, so that handing a call to PyTorch costs next to nothing.
    if attn_mask is None and not dropout_p and (scale is None or scale > 0) and _are_alike(query, key, value):
        if reason := dispatch.why_pytorch_is_faster(query, key, value, dense=True):
            note_path("attention", reason)
            return torch_sdpa(query, key, value, is_causal=is_causal, scale=scale)
    return _translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _are_alike(query: Tensor, key: Tensor, value: Tensor) -> bool:
    are_strided = type(query) is type(key) is type(value) is Tensor and not query.is_nested
    return are_strided and query.dim() == 4 and query.shape == key.shape == value.shape


@replayable
def _translate(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *options: Any) -> Tensor:
    dropout_p, is_causal, scale, enable_gqa = options
    for name, x in ("query", query), ("key", key), ("value", value):
        check_floating(name, x)
        if x.dim() < 2:
            raise ValueError(f"{name} must be [..., length, dim], got {list(x.shape)}")
    if not (is_strided(query) and is_strided(key) and is_strided(value)):
        use_kernels("scaled_dot_product_attention", "the kernels do not take nested tensors or tensor subclasses")
        return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    mask, bias = _TOP_LEFT if is_causal else None, None
    if isinstance(attn_mask, CausalBias):
        mask, attn_mask = _causal_bias(attn_mask, is_causal, query.shape[-2], key.shape[-2]), None
    elif attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask must be a tensor, got {type(attn_mask).__name__}")
        dtype = autocast_dtype(query)
        attn_mask = autocast(attn_mask, dtype)
        if attn_mask.dtype not in (torch.bool, torch.float32, dtype, query.dtype):
            raise TypeError(f"attn_mask must be bool, float32 or the query's {query.dtype}, got {attn_mask.dtype}")

    leading = None
    if not (query.dim() == 4 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]):
        query, key, value, attn_mask, leading = _as_four_axes(query, key, value, attn_mask, enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        mask = Mask(causal=bool(is_causal), q_offset=0, keep=attn_mask)
    elif attn_mask is not None:
        bias = attn_mask
    out = attention(query, key, value, mask, bias=bias, scale=scale, dropout_p=dropout_p)
    return out if leading is None else out.reshape(*leading, *out.shape[-2:])


def _causal_bias(bias: CausalBias, is_causal: bool, queries: int, keys: int) -> Mask:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(f"attn_mask is for lengths {bias.seq_len_q} and {bias.seq_len_kv}, got {queries} and {keys}")
    return _LOWER_RIGHT if bias.variant == CausalVariant.LOWER_RIGHT else _TOP_LEFT


def _broadcast(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Shapes of equal rank; `torch.broadcast_shapes` takes longer than a small attention call."""
    result = []
    for sizes in zip(*shapes, strict=True):
        size = max(sizes) if min(sizes) else 0
        if any(other != 1 and other != size for other in sizes):
            raise ValueError(f"{what} must broadcast, got {' and '.join(str(list(shape)) for shape in shapes)}")
        result.append(size)
    return tuple(result)


def _as_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Broadcast the leading axes to [batch, heads]. Also returns the leading axes of the result."""
    rank = max(query.dim(), key.dim(), value.dim())
    if mask is not None and mask.dim() > max(query.dim(), key.dim()):
        raise ValueError(f"attn_mask cannot have more axes than the scores, got {list(mask.shape)}")

    def lifted(x: Tensor) -> Tensor:
        return x if x.dim() >= max(rank, 4) else x[(None,) * (max(rank, 4) - x.dim())]

    query, key, value = lifted(query), lifted(key), lifted(value)
    batch = _broadcast("the batch axes of query, key and value", query.shape[:-3], key.shape[:-3], value.shape[:-3])
    heads, k_heads, v_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if not grouped:
        (heads,) = _broadcast("without enable_gqa, the head counts", (heads,), (k_heads,), (v_heads,))
    elif not k_heads or not v_heads or heads % k_heads or heads % v_heads:
        raise ValueError(f"query's {heads} heads must be a multiple of key's {k_heads} and value's {v_heads}")
    kv_heads = k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)

    def flattened(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        if x.shape[:-2] != (*batch, count):
            x = x.expand(*batch, count, -1, -1)
        return x.flatten(0, -4)

    if mask is not None and len(batch) > 1:
        mask = lifted(mask)
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = mask.flatten(0, -4) if shared else flattened(mask, mask.shape[-3])
    leading = (*batch, heads)[len(batch) + 3 - rank :]
    return flattened(query, heads), flattened(key, kv_heads), flattened(value, kv_heads), mask, leading
