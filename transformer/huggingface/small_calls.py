"""Finds the calls that take less time on the device than in Python, where the model's own code is the fastest.

A base model decides at the start of its forward. Its layers, mask hook and attention callback read that decision.
"""

from typing import Any

from torch import Tensor

from fusedformer.huggingface.packed import CACHES
from fusedformer.huggingface.reads import Reads
from fusedformer.kernels.runtime.backend import can_sync, is_small_call

# Stock attention ignores these, and ours does not.
_OURS_ALONE = ("output_attentions", "cu_seq_lens_q")


def small_input(inputs: dict[str, Any]) -> Tensor | None:
    """The ids or embeddings of a small call that has nothing but a padding mask, or else None."""
    given = {name: x for name, x in inputs.items() if x is not None and x is not False}
    x, axes = (given.pop("input_ids"), 2) if "input_ids" in given else (given.pop("inputs_embeds", None), 3)
    mask, memory = given.pop("attention_mask", None), given.pop("encoder_hidden_states", None)
    if type(x) is not Tensor or x.dim() != axes or not can_sync(x):
        return None
    if mask is not None and (type(mask) is not Tensor or mask.dim() != 2):
        return None
    if given.keys() & _OURS_ALONE or any(isinstance(other, Tensor) and other.dim() > 2 for other in given.values()):
        return None  # Such a tensor may be an image, which is many tokens more.
    batch, length = x.shape[:2]
    earlier = _count_cached(inputs) if mask is None else mask.shape[1] - length
    if isinstance(memory, Tensor) and memory.dim() == 3:
        earlier += memory.shape[1]
    return x if is_small_call(x, batch * length, earlier) else None


def _count_cached(inputs: dict[str, Any]) -> Any:
    """A static cache keeps its length on the device, so it counts as too long to ask."""
    cache = next((inputs[name] for name in CACHES if inputs.get(name) is not None), None)
    length = 0 if cache is None else cache.get_seq_length() if hasattr(cache, "get_seq_length") else None
    return length if type(length) is int else float("inf")


def has_padding(reads: Reads, inputs: dict[str, Any]) -> bool:
    masks = [inputs.get(name) for name in ("attention_mask", "encoder_attention_mask")]
    return reads.ends_at_marks or not all(mask is None or (type(mask) is Tensor and mask.all()) for mask in masks)
