"""The attention callback."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fusedformer.huggingface.caches import CacheMask
from fusedformer.huggingface.masks import PlannedMask, wants_weights
from fusedformer.huggingface.names import NAME
from fusedformer.huggingface.stock import folds_mask_into_bias, stock_attention, stock_name, why_attention_is_stock
from fusedformer.kernels.attention import dispatch
from fusedformer.kernels.attention.api import attention
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.runtime.arguments import needs_grad
from fusedformer.kernels.runtime.backend import note_path, why_stock_is_faster
from fusedformer.kernels.runtime.compat import in_forward_mode
from fusedformer.traced.classes import is_leaving_pytorch, small_call

CAUSAL = Mask(causal=True, q_offset=0)  # As with "sdpa", a causal module is so where it is given no mask.
_REFUSED = ("indices", "block_indices", "cache", "block_table")  # sparse and paged attention


def is_causal_by_default(module: Any, is_causal: bool | None) -> bool:
    """Whether the module is causal where it is given no mask."""
    if stock_name(module.config) == "eager":
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def hides_finitely(mask: Any, config: Any) -> bool:
    """Whether this is a bool mask that T5 would fold into its bias, so that a query which sees no key gets the mean."""
    return isinstance(mask, Tensor) and mask.dtype == torch.bool and folds_mask_into_bias(config)


def read_mask(mask: Any, bias: Tensor | None) -> tuple[Mask | MaskPlan | None, Tensor | None]:
    """The mask and bias for `attention`."""
    if type(mask) is PlannedMask:
        return mask.plan, bias
    if mask is None or mask is CAUSAL:
        return mask, bias
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"a 4-D attention_mask must be bool or additive, got {getattr(mask, 'dtype', type(mask))}")
    if mask.dtype == torch.bool:
        return Mask(keep=mask), bias
    return None, mask if bias is None else bias + mask


def is_table(bias: Tensor | None) -> bool:
    """Whether a position bias is [heads, 2R + 1] for the distances from -R to R, as `modules.py` makes it."""
    return bias is not None and bias.dim() == 2


def stored(bias: Any, length: int) -> Any:
    """The position bias of self-attention as the stock code has it, [1, heads, L, L]."""
    if not is_table(bias):
        return bias
    positions, reach = torch.arange(length, device=bias.device), bias.shape[1] // 2
    return bias[:, (positions - positions[:, None]).clamp(-reach, reach) + reach][None]


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """[batch, heads, length, dim] -> [batch, length, heads, dim], and the weights if the model collects them."""
    for name in _REFUSED:
        if keywords.get(name) is not None:
            raise NotImplementedError(f'attn_implementation="{NAME}" does not take `{name}`; unfuse the model')
    small, is_stock_mask = small_call(), attention_mask is None or type(attention_mask) is Tensor
    if small is not None and is_stock_mask and not wants_weights(attention_mask, keywords):
        if not (query.is_cpu and _is_differentiated(query, key, value)):
            if (stock := small.attention.get(id(module.config))) is None:  # Reading a config takes microseconds.
                stock = small.attention[id(module.config)] = stock_attention(module.config)
            note_path("attention", "the model's own code is faster on so few tokens")
            return stock(module, query, key, value, attention_mask, *args, **keywords)
    return _attend(module, query, key, value, attention_mask, *args, **keywords)


def _is_differentiated(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """SDPA has neither the second nor the forward-mode derivative that "eager" and our attention have."""
    return needs_grad(query, key, value) or in_forward_mode()


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | Tensor | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    if position_bias is not None and position_bias.dim() == 1:  # `modules.py` says "no bias" so
        position_bias = None
    if is_leaving_pytorch() or why_attention_is_stock(module.config):
        if type(attention_mask) is PlannedMask:
            attention_mask = attention_mask.as_stock(query.device)
        position_bias = stored(position_bias, query.shape[2])
        given = {"is_causal": is_causal, "position_bias": position_bias, "softcap": softcap, "s_aux": s_aux}
        keywords |= {name: option for name, option in given.items() if option is not None}
        stock = stock_attention(module.config)
        return stock(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **keywords)

    if isinstance(scaling, Tensor):  # It may be trained, or differ from head to head.
        query, scaling = (query * scaling).to(query.dtype), 1.0
    if type(attention_mask) is CacheMask:
        if position_bias is not None:
            raise NotImplementedError("it has a position bias")
        key, value, seen, pages = attention_mask.cache.attended(key, value, attention_mask.window)
        out = attention(query, key, value, seen, block_table=pages, scale=scaling, softcap=softcap, sinks=s_aux)
        return out.transpose(1, 2).contiguous(), None
    if key.shape[0] != query.shape[0]:  # One source may serve a batch of targets, or the other way round.
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    batch, heads, queries, _ = query.shape
    causal, weights = is_causal_by_default(module, is_causal), wants_weights(attention_mask, keywords)
    if type(attention_mask) is PlannedMask:
        has_documents = attention_mask.plan.intervals.cu_queries is not None
        is_unusual = has_documents and batch > 1 and (weights or position_bias is not None)
        if is_unusual or not attention_mask.fits(batch, queries, key.shape[2], causal):
            attention_mask = attention_mask.as_stock(query.device)
    if hides_finitely(attention_mask, module.config):
        position_bias = stored(position_bias, queries)
        visible = query.new_zeros(()) if position_bias is None else position_bias
        attention_mask, position_bias = torch.where(attention_mask, visible, torch.finfo(visible.dtype).min), None
    causal = causal and attention_mask is None and bool(queries > 1)

    reason = dispatch.why_pytorch_is_faster(query, key, value, dense=False, replayed=False)
    if reason and _is_differentiated(query, key, value):  # Only a GPU that had SDPA anyway gains enough by it.
        reason = "" if why_stock_is_faster(query.device) or stock_name(module.config) == "eager" else reason
    boundaries = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if reason and not weights and all(x is None for x in (softcap, s_aux, position_bias, boundaries[0])):
        if (form := _sdpa_form(attention_mask, causal, heads != key.shape[1])) is not None:
            note_path("attention", reason)
            keep, causal = form
            return sdpa_attention_forward(module, query, key, value, keep, dropout, scaling, is_causal=causal)

    options: Any = {"scale": scaling, "dropout_p": dropout, "softcap": softcap, "return_weights": weights}
    table = position_bias if is_table(position_bias) else None
    mask, bias = read_mask(CAUSAL if causal else attention_mask, position_bias if table is None else None)
    if boundaries[0] is not None:
        mask = _within_documents(mask, *boundaries, query, key, module.config)
    inputs = query, key, value
    if batch > 1 and type(mask) is MaskPlan and mask.intervals.cu_queries is not None:  # They lie along one row.
        inputs = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in inputs)  # type: ignore[assignment]
    result = attention(*inputs, mask, bias=bias, relative_bias=table, sinks=s_aux, **options)
    results = list(result) if weights else [result]
    if results[0].shape[0] != batch:
        results[0] = results[0][0].unflatten(1, (batch, queries)).transpose(0, 1)
    if type(attention_mask) is PlannedMask and attention_mask.empty_rows is not None:
        empty = attention_mask.empty_rows[:, None, :, None]
        is_eager = stock_name(module.config) == "eager"  # "sdpa" overwrites the bias where it hides a key.
        bias = stored(position_bias, queries) if is_eager else None
        is_needed = attention_mask.padding is not None or attention_mask.real is None
        means = _attend_evenly(query, key, value, bias, options, is_needed)
        results = [torch.where(empty, mean.to(x.dtype), x) for mean, x in zip(means, results, strict=False)]
    return results[0].transpose(1, 2).contiguous(), results[1] if weights else None


def _within_documents(mask: Any, cu_queries: Any, cu_keys: Any, query: Tensor, key: Tensor, config: Any) -> MaskPlan:
    """The mask, cut to the documents of a padding-free batch. Their boundaries count along the flattened batch."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    if config.is_encoder_decoder or queries != keys:
        raise ValueError("cu_seq_lens_q marks documents for self-attention: it takes no encoder and no filled cache")
    plan = mask if type(mask) is MaskPlan else (mask or Mask()).plan_unwatched(queries, keys)
    keep, intervals = plan.keep, plan.intervals
    if intervals.key_lengths is not None:
        keep = (torch.arange(keys, device=key.device) < intervals.key_lengths[:, None])[:, None, None]
    if keep is not None and batch > 1:
        raise ValueError("cu_seq_lens_q is for a batch without padding; with an attention_mask, it needs one row")
    cu_queries, cu_keys = (None if x is None else x.to(query.device).flatten() for x in (cu_queries, cu_keys))
    window = None if intervals.left is None else (intervals.left, intervals.right)
    documents = Mask(intervals.right == 0, window, cu_seqlens=cu_queries, cu_seqlens_k=cu_keys, keep=keep)
    return documents.plan_unwatched(batch * queries, batch * keys)


def _attend_evenly(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: dict[str, Any], is_needed: bool
) -> tuple[Tensor, ...]:
    """The output and weights of queries whose keys are all hidden by a finite number, which swallows the scores.

    The scores still get gradients. Those cost a second attention, so they are left out where the mask could not be
    read, and it is not known that any query `is_needed`.
    """
    keys = key.shape[2]
    if is_needed and (options["dropout_p"] or needs_grad(query, key, value, bias)):
        hidden = query.new_full((keys,), torch.finfo(torch.float32).min, dtype=torch.float32)
        result = attention(query, key, value, bias=hidden if bias is None else bias + hidden, **options)
        return result if options["return_weights"] else (result,)
    mean = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // value.shape[1], dim=1)
    return mean, mean.new_ones(()) / keys


def _sdpa_form(mask: Any, causal: bool, grouped: bool) -> tuple[Tensor | None, bool] | None:
    """SDPA's mask and `is_causal`, unless it would need a mask with a row for each query or copies of K and V."""
    if type(mask) is not PlannedMask:
        return (None, causal) if mask is None else None
    plan, real = mask.plan, mask.real
    left, right, offset, offsets, _, documents, *_ = plan.intervals
    if left is not None or offsets is not None or documents is not None or mask.empty_rows is not None:
        return None
    if real is not None:
        return (real[:, None, None], False) if right is None and not grouped else None
    if plan.keep is None and (right is None or (offset is None and plan.queries == plan.keys)):
        return None, right is not None
    return None
