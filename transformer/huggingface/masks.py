"""The mask hook: a model calls it once a forward for each kind of mask, and hands the result to every layer."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

from fusedformer.huggingface import stock
from fusedformer.huggingface.caches import CacheMask
from fusedformer.huggingface.compat import parts_of_mask, recorded_outputs
from fusedformer.huggingface.families import FAMILIES, family_of
from fusedformer.huggingface.names import NAME
from fusedformer.huggingface.reads import current_reads
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.compat import tree_map_only
from fusedformer.packing import is_on_the_right, plan_documents, to_host
from fusedformer.traced.classes import is_leaving_pytorch, small_call

_NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_DOCUMENTS = "packed_sequence_mask_function"
_WINDOWS = {"sliding_window_overlay", "sliding_window_bidirectional_overlay"}


class PlannedMask:
    """Travels where a [batch, 1, L, S] mask would.

    It is no tensor, so checkpointing passes it on whole. Code that uses it as one gets the stock mask, which attention
    then uses too. With a static cache `generate` makes it ahead of the forward, which hands it back to the hook.
    """

    ndim = 4

    def __init__(self, plan: MaskPlan, batch: int, real: Tensor | None = None, padding: Any = None) -> None:
        self.plan = plan  # With documents it is for one row of all the batch's tokens.
        rows = 1 if plan.intervals.cu_queries is None else batch
        self.shape = (batch, 1, plan.queries // rows, plan.keys // rows)
        self.real = real  # bool [batch, S], False at padding; None if nothing is padded or the mask is unusual
        self.padding: np.ndarray | None = padding  # its opposite on the host, if it could be read
        self.records_weights = False  # checkpointing repeats a layer after the model has stopped recording
        self.request: dict[str, Any] = {}  # what the model asked the hook for
        self.causal: bool | None = None  # what the mask assumes of a module's `is_causal`, where "sdpa" may read that
        self.empty_rows: Tensor | None = None  # bool [batch, L or 1]: queries that see no key and get the values' mean
        self.unpatched: dict[type, Any] = {}  # lets the layers of one forward check each class for patches once
        self.touched: Tensor | None = None  # the stock mask, once code has used this as a tensor and may have edited it

    def fits(self, batch: int, queries: int, keys: int, causal: bool) -> bool:
        """Whether the plan is for this call. A mask of another shape is no error: a tensor may broadcast."""
        is_right = self.shape == (batch, 1, queries, keys) and self.touched is None
        return is_right and (self.causal in (None, causal) or queries == 1)

    def as_stock(self, device: torch.device) -> Tensor | None:
        """The mask that the unfused model would have made."""
        mask = self._make_stock() if self.touched is None else self.touched
        return mask if mask is None else mask.to(device)

    def _make_stock(self, **changes: Any) -> Any:
        if not self.request:
            raise TypeError("the mask of a batch whose padding was dropped is no tensor; fuse without drop_padding")
        return stock.stock_mask(**self.request | changes)

    def _touch(self) -> Tensor:
        if self.touched is None:
            self.touched = self._make_stock(**_NO_SKIP)
        return self.touched

    def to(self, *args: Any, **options: Any) -> Any:
        """For `accelerate`, which moves the arguments of each layer to that layer's device."""
        if self.touched is not None or any(isinstance(x, torch.dtype) for x in (*args, *options.values())):
            return self._touch().to(*args, **options)
        moved, tensors = copy.copy(self), (self.plan, self.real, self.empty_rows)
        moved.plan, moved.real, moved.empty_rows = tree_map_only(Tensor, lambda x: x.to(*args, **options), tensors)
        return moved

    def contiguous(self) -> "PlannedMask":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._touch, (args, kwargs or {}))
        return function(*args, **kwargs)


def _as_tensor(name: str) -> Any:
    if callable(getattr(Tensor, name)):
        return lambda mask, *args, **keywords: getattr(mask._touch(), name)(*args, **keywords)
    return property(lambda mask: getattr(mask._touch(), name))


_OPERATORS = "getitem setitem add radd sub rsub mul rmul and or invert neg lt le gt ge eq ne"
_METHODS = """dtype device dim size bool float int long type_as clone detach expand expand_as repeat repeat_interleave
view reshape squeeze unsqueeze transpose permute all any sum masked_fill masked_fill_ logical_not is_floating_point"""
for _name in (*_METHODS.split(), *(f"__{operator}__" for operator in _OPERATORS.split())):
    setattr(PlannedMask, _name, _as_tensor(_name))


def wants_weights(mask: Any, keywords: dict[str, Any]) -> bool:
    if keywords.get("output_attentions"):
        return True
    return mask.records_weights if type(mask) is PlannedMask else "attentions" in recorded_outputs()


def plan_mask(*, config: Any, attention_mask: Any = None, **request: Any) -> Any:
    """The mask function that transformers calls. It returns a `PlannedMask` for most calls."""
    if family_of(config) not in FAMILIES:
        raise ValueError(f'attn_implementation="{NAME}" does not know {family_of(config)} models; use "sdpa"')
    if type(attention_mask) is PlannedMask:
        attention_mask.records_weights = "attentions" in recorded_outputs()
        return attention_mask
    if type(attention_mask) is CacheMask:
        if not request.get("allow_is_causal_skip"):
            raise NotImplementedError("its mask is more than causality and a window")
        return CacheMask(attention_mask.cache, _window(request.get("local_size") or None, causal=True))
    if small_call() is not None or is_leaving_pytorch() or stock.why_mask_is_stock(config):
        return stock.stock_mask(config, attention_mask=attention_mask, **request)
    size, end = request.get("local_size"), request["kv_length"] + request.get("kv_offset", 0)
    if size == 0 and "sliding_attention" not in (config.__dict__.get("layer_types") or ["sliding_attention"]):
        return None  # Some models make a window's mask that none of their layers takes.
    is_chunked = size is not None and size == config.__dict__.get("attention_chunk_size") and end > size
    if not is_chunked and (request.get("allow_is_causal_skip") or request.get("allow_is_bidirectional_skip")):
        if isinstance(request.get("q_offset"), Tensor):  # A static cache advances its own in place.
            request["q_offset"] = request["q_offset"].clone()
        planned = _describe(attention_mask, **request)
        if stock.stock_name(config) == "sdpa":
            planned.causal = bool(request.get("allow_is_causal_skip"))
        if planned.real is not None and stock.averages_empty_rows(config):
            planned.empty_rows = _find_empty_rows(planned)
    elif (found := _describe_documents(attention_mask, **request)) is not None:
        planned = found
    else:  # chunks, a caller's own function, or the single row of a static cache's step
        keep = sdpa_mask(attention_mask=attention_mask, **request | _NO_SKIP)
        plan = Mask(keep=keep).plan_unwatched(request["q_length"], request["kv_length"])
        planned = PlannedMask(plan, request["batch_size"])
        if attention_mask is not None and request["q_length"] > 1 and stock.averages_empty_rows(config):
            empty = ~keep[:, 0].any(-1)
            planned.empty_rows = None if can_sync(empty) and not empty.any() else empty
    planned.request = {"config": config, "attention_mask": attention_mask, **request}
    planned.records_weights = "attentions" in recorded_outputs()
    if (reads := current_reads()) is not None:
        reads.masks.append(planned)
    return planned


def _window(size: int | None, causal: bool) -> tuple[int, int] | None:
    """A causal window counts the query's own key. The other kind is a radius."""
    return None if size is None else (size - 1, 0) if causal else (size, size)


def _describe_documents(
    real: Tensor | None, mask_function: Any = None, local_size: int | None = None, **_: Any
) -> PlannedMask | None:
    """Documents that transformers has found in `position_ids`, in memory linear in length. None for other masks."""
    if real is not None or torch.compiler.is_compiling():
        return None
    parts = parts_of_mask(mask_function)
    documents, causal = parts.pop(_DOCUMENTS, None), "causal_mask_function" in parts  # [batch, length] of numbers
    windows = {size for name, size in parts.items() if name in _WINDOWS}
    if documents is None or not can_sync(documents) or len(parts) != 1 + len(windows) or windows - {local_size}:
        return None
    if not causal and "bidirectional_mask_function" not in parts:
        return None
    (starts,) = np.diff(to_host(documents)[0], axis=1, prepend=-1).ravel().nonzero()
    tokens = documents.numel()
    cu_seqlens = torch.from_numpy(np.append(starts, tokens)).to(documents.device, non_blocking=True)
    window = _window(local_size if windows else None, causal)
    return PlannedMask(plan_documents(tokens, cu_seqlens, causal=causal, window=window), len(documents))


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
        if kv_offset or real.shape != (batch_size, kv_length):  # A view would not know of a copy on the host.
            real = prepare_padding_mask(real, kv_length, kv_offset)[:, kv_offset : kv_offset + kv_length]
            real = real.expand(batch_size, -1)
        if can_sync(real):  # as "sdpa" does: dense attention is the fastest, and lengths need no planning
            reads = current_reads()
            padding = ~(to_host(real)[0] if reads is None else reads.to_host(real))
        if padding is not None and not padding.any():
            real = padding = None
        elif padding is not None and is_on_the_right(padding):
            lengths = real.sum(1, dtype=torch.int32)
        else:
            keep = real[:, None, None]

    window = _window(local_size, causal)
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
    return PlannedMask(mask.plan_unwatched(q_length, kv_length), batch_size, real, padding)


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
