"""The mask hook: a model calls it once a forward for each kind of mask, and hands the result to every layer."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

from fusedformer.huggingface import stock
from fusedformer.huggingface.compat import recorded_outputs
from fusedformer.huggingface.layouts import FAMILIES, family_of
from fusedformer.huggingface.names import NAME
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.compat import tree_map_only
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
        self.request: dict[str, Any] = {}  # what the model asked the hook for
        self.causal: bool | None = None  # what the mask assumes of a module's `is_causal`, where "sdpa" may read that
        self.empty_rows: Tensor | None = None  # bool [batch, L or 1]: queries that see no key and get the values' mean
        self.read: np.ndarray | None = None  # bool [batch, S]: positions that a head reads even if they are padding
        self.unpatched: dict[type, Any] = {}  # lets the layers of one forward check each class for patches once

    def fits(self, batch: int, queries: int, keys: int, causal: bool) -> bool:
        """Whether the plan is for this call. A mask of another shape is no error: a tensor may broadcast."""
        return self.shape == (batch, 1, queries, keys) and (self.causal in (None, causal) or queries == 1)

    def as_stock(self, device: torch.device) -> Tensor | None:
        """The mask that the unfused model would have made."""
        mask = stock.stock_mask(**self.request)
        return mask if mask is None else mask.to(device)

    def to(self, device: Any, **options: Any) -> "PlannedMask":
        """For `accelerate`, which moves the arguments of each layer to that layer's device."""
        moved, tensors = copy.copy(self), (self.plan, self.real, self.empty_rows)
        moved.plan, moved.real, moved.empty_rows = tree_map_only(Tensor, lambda x: x.to(device, **options), tensors)
        return moved

    def contiguous(self) -> "PlannedMask":
        return self


def wants_weights(mask: Any, keywords: dict[str, Any]) -> bool:
    if keywords.get("output_attentions"):
        return True
    return mask.records_weights if type(mask) is PlannedMask else "attentions" in recorded_outputs()


def plan_mask(*, config: Any, attention_mask: Any = None, read: Tensor | None = None, **request: Any) -> Any:
    """A `PlannedMask` as a rule. `read` is copied to the host with the padding, in the same sync."""
    if family_of(config) not in FAMILIES:
        raise ValueError(f'attn_implementation="{NAME}" does not know {family_of(config)} models; use "sdpa"')
    if type(attention_mask) is PlannedMask:
        attention_mask.records_weights = "attentions" in recorded_outputs()
        return attention_mask
    if stock.is_leaving_pytorch() or stock.why_mask_is_stock(config):
        return stock.stock_mask(config, attention_mask=attention_mask, **request)
    if request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip"):
        if isinstance(request.get("q_offset"), Tensor):  # A static cache advances its own in place.
            request["q_offset"] = request["q_offset"].clone()
        planned = _describe(attention_mask, read, **request)
        if stock.stock_name(config) == "sdpa":
            planned.causal = bool(request.get("allow_is_causal_skip"))
        if planned.real is not None and stock.averages_empty_rows(config):
            planned.empty_rows = _find_empty_rows(planned)
    else:  # packed position_ids, a caller's own function, or the single row of a static cache's step
        keep = sdpa_mask(attention_mask=attention_mask, **request)
        plan = Mask(keep=keep).plan_unwatched(request["q_length"], request["kv_length"])
        planned = PlannedMask(plan, request["batch_size"])
    planned.request = {"config": config, "attention_mask": attention_mask, **request}
    planned.records_weights = "attentions" in recorded_outputs()
    return planned


def _describe(
    real: Tensor | None,
    read: Tensor | None,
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
    causal, keep, lengths, padding, read_on_host = allow_is_causal_skip, None, None, None, None
    if real is not None:
        if real.dim() != 2:
            raise ValueError(f"attention_mask must be [batch, keys] or have four axes, got {list(real.shape)}")
        real = prepare_padding_mask(real, kv_length, kv_offset)[:, kv_offset : kv_offset + kv_length]
        real = real.expand(batch_size, -1)
        if can_sync(real):  # as "sdpa" does: dense attention is the fastest, and lengths need no planning
            on_host = to_host(real) if read is None else to_host(real, read)
            padding, read_on_host = ~on_host[0], None if read is None else on_host[1]
        if padding is not None and not padding.any():
            real = padding = None
        elif padding is not None and is_on_the_right(padding):
            lengths = real.sum(1, dtype=torch.int32)
        else:
            keep = real[:, None, None]

    window = None
    if local_size is not None:  # a causal window counts the query's own key; the other is a radius
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    offset = q_offset - kv_offset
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
    planned = PlannedMask(mask.plan_unwatched(q_length, kv_length), batch_size, real, padding)
    planned.read = read_on_host
    return planned


def _find_empty_rows(mask: PlannedMask) -> Tensor | None:
    """The queries whose keys are all padding. None if the host's copy of the padding shows that there are none."""
    real: Any = mask.real
    padding, (_, _, queries, keys) = mask.padding, mask.shape
    intervals = mask.plan.intervals
    left, right, offset, offsets = intervals.left, intervals.right, intervals.offset, intervals.offsets
    if offsets is not None:  # The queries' positions are on the device.
        padding = None
    first = offsets[:1] if offsets is not None else keys - queries if offset is None else offset
    if padding is not None and left is None:  # No query sees fewer keys than the first does.
        if not padding[:, : None if right is None else first + 1].all(1).any():
            return None
    elif padding is not None and not padding[:, first : first + queries].any():  # A real token sees itself.
        return None
    if right is None:
        return ~real.any(1, keepdim=True)
    seen = real if padding is None else torch.from_numpy(~padding)
    before = torch.nn.functional.pad(seen.cumsum(1), (1, 0))  # how many real keys precede each position
    positions = torch.arange(queries, device=seen.device) + first
    counts = before[:, (positions + right + 1).clamp(0, keys)]
    if left is not None:
        counts = counts - before[:, (positions - left).clamp(0, keys)]
    empty = counts == 0
    return empty.to(real.device, non_blocking=True) if padding is None or empty.any() else None
