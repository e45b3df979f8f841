"""The mask hook: a model calls it once a forward for each kind of mask, and hands the result to every layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import prepare_padding_mask, sdpa_mask
from transformers.utils.output_capturing import _active_collector

from fusedformer.huggingface import NAME
from fusedformer.huggingface.layouts import FAMILIES
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.backend import can_sync
from fusedformer.packing import is_on_the_right, to_host


class PlannedMask:
    """Travels where a [batch, 1, L, S] mask would.

    It is no tensor, so that code which edits masks fails instead of misreading it, and so that checkpointing passes
    it on whole. With a static cache `generate` makes it ahead of the forward, which hands it back to the hook.
    """

    ndim = 4

    def __init__(self, plan: MaskPlan, batch: int, real: Tensor | None = None, padding: Any = None) -> None:
        self.plan = plan
        self.shape = (batch, 1, plan.queries, plan.keys)
        self.real = real  # bool [batch, S], False at padding; None if nothing is padded or the mask is unusual
        self.padding: np.ndarray | None = padding  # its opposite on the host, if it could be read
        self.records_weights = False  # checkpointing repeats a layer after the model has stopped recording

    def to(self, device: Any, **options: Any) -> "PlannedMask":
        """For `accelerate`, which moves the arguments of each layer to that layer's device."""
        plan, real = tree_map_only(Tensor, lambda x: x.to(device, **options), (self.plan, self.real))
        moved = PlannedMask(plan, self.shape[0], real, self.padding)
        moved.records_weights = self.records_weights
        return moved

    def contiguous(self) -> "PlannedMask":
        return self


def recorded_outputs() -> dict[str, Any]:
    """What the running model's hooks collect. Some models tell their layers in no other way."""
    return (_active_collector.global_var if torch.compiler.is_compiling() else _active_collector.get()) or {}


def wants_weights(mask: Any, keywords: dict[str, Any]) -> bool:
    if keywords.get("output_attentions"):
        return True
    return mask.records_weights if type(mask) is PlannedMask else "attentions" in recorded_outputs()


def plan_mask(*, config: Any, attention_mask: Any = None, **request: Any) -> PlannedMask:
    if config.model_type not in FAMILIES:
        raise ValueError(f'attn_implementation="{NAME}" does not know {config.model_type} models; use "sdpa"')
    if type(attention_mask) is PlannedMask:
        planned = attention_mask
    elif request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip"):
        planned = _describe(attention_mask, **request)
    else:  # packed position_ids, a caller's own function, or the single row of a static cache's step
        keep = sdpa_mask(attention_mask=attention_mask, **request)
        planned = PlannedMask(Mask(keep=keep).plan(request["q_length"], request["kv_length"]), request["batch_size"])
    planned.records_weights = "attentions" in recorded_outputs()
    return planned


def _describe(
    real: Tensor | None,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **_: Any,
) -> PlannedMask:
    """Padding, causality and a window, in memory linear in length."""
    causal, keep, lengths, padding = allow_is_causal_skip, None, None, None
    if real is not None:
        if real.dim() != 2:
            raise ValueError(f"attention_mask must be [batch, keys] or have four axes, got {list(real.shape)}")
        real = prepare_padding_mask(real, kv_length, kv_offset)[:, kv_offset : kv_offset + kv_length]
        real = real.expand(batch_size, -1)
        if can_sync(real):  # as "sdpa" does: dense attention is the fastest, and lengths need no planning
            padding = ~to_host(real)[0]
        if padding is not None and not padding.any():
            real = padding = None
        elif padding is not None and is_on_the_right(padding):
            lengths = real.sum(1, dtype=torch.int32)
        else:
            keep = real[:, None, None]

    window = None
    if local_size is not None:  # a causal window counts the query's own key; the other is a radius
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    offset = q_offset - kv_offset  # a new tensor, for a static cache advances its own in place
    if not causal and window is None:
        offset = None
    elif isinstance(offset, Tensor):
        offset = offset.expand(batch_size).contiguous()
    elif offset == kv_length - q_length:
        if q_length == 1 and (local_size is None or kv_length <= local_size):  # the newest token sees every key
            causal, window = False, None
        if lengths is None or q_length == kv_length:
            offset = None
    mask = Mask(causal=causal, window=window, q_offset=offset, key_lengths=lengths, keep=keep)
    return PlannedMask(mask.plan(q_length, kv_length), batch_size, real, padding)
