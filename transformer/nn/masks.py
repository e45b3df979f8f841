"""Translates torch.nn's masks, in which True blocks and floats add, into plans and packings."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype, check_device, check_floating, check_shape
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.packing import HIDDEN, is_on_the_right, nearest, to_host, upload

# Up to this many [batch, L, S] elements two masks are merged, so that the tiles which either hides are skipped.
_MERGE_LIMIT = 2**25
# No score makes up for a float mask at or below this: -1e9 as bfloat16 rounds it, or the lowest float16.
_OPAQUE = {torch.float16: -65504.0, None: -9.9e8}


class Ragged(NamedTuple):
    """Masks that say no more than which tokens are real and whether attention is causal."""

    padding: np.ndarray | None  # bool [batch, length]
    causal: bool
    averages: bool = False  # a row is all finite padding, over which attention takes the mean
    leaks: bool = False  # the mask is so weak that a padded key with a large score is still seen
    queries: np.ndarray | None = None  # the padded positions that are packed too, as queries only

    def count_tokens(self, positions: int) -> int:
        return positions if self.padding is None else positions - int(np.count_nonzero(self.padding))

    def is_full(self) -> bool:
        return self.padding is None or not self.padding.any()

    def packs_as_memory(self) -> bool:
        return not (self.causal or self.averages or self.leaks)

    def hides(self, other: "Ragged") -> bool:
        """Whether all the other's padding is padding here too."""
        return other.padding is None or (self.padding is not None and not (other.padding & ~self.padding).any())

    def is_right_padded(self) -> bool:
        return self.padding is None or is_on_the_right(self.padding)


class Masks(NamedTuple):
    """The mask arguments of one attention, and what the caller's signature names them."""

    names: tuple[str, str, str]
    scores: Tensor | None  # [L, S] or [batch * heads, L, S]
    padding: Tensor | None  # [batch, S], or [S] for unbatched input
    is_causal: bool | None  # a hint about `scores`
    ragged: Ragged | None = None  # the same for packed tokens, if `read_masks` found that it can be said so
    was_read: bool = False

    @staticmethod
    def of(x: Any, names: tuple[str, str, str], scores: Any, padding: Any, is_causal: bool | None) -> "Masks":
        """A caller's arguments for the tokens `x`. Masks that are still on the host go to their device."""
        if isinstance(x, Tensor):
            scores, padding = upload(scores, x.device), upload(padding, x.device)
        return Masks(names, scores, padding, is_causal)

    def check(self, queries: Tensor, keys: Tensor, heads: int, batch_first: bool) -> None:
        names, scores, padding, is_causal = self.names, self.scores, self.padding, self.is_causal
        if is_causal and scores is None:
            raise RuntimeError(f"{names[2]} is a hint about {names[0]}: pass the causal mask too")
        if scores is None and padding is None:
            return
        for name, mask in (names[0], scores), (names[1], padding):
            if mask is not None:
                if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
                    kind = getattr(mask, "dtype", type(mask))
                    raise TypeError(f"{name} must be a bool (True blocks) or floating-point tensor, got {kind}")
                check_device(name, mask, queries.device)
        (batch, length), (_, key_length) = extent(queries, batch_first), extent(keys, batch_first)
        if scores is not None:
            shape = (batch * heads, length, key_length)
            check_shape(names[0], scores, shape if scores.dim() > 2 else shape[1:])
        if padding is not None:
            check_shape(names[1], padding, (batch, key_length) if queries.dim() == 3 else (key_length,))

    def plan(self, batch: int, heads: int, queries: int, keys: int) -> MaskPlan:
        scores, padding, is_causal = self.scores, self.padding, self.is_causal
        if is_causal and padding is None:
            return Mask(causal=True, q_offset=0).plan(queries, keys)
        if scores is not None and scores.dim() == 3:
            scores = scores.unflatten(0, (batch, heads))
        if padding is not None:
            padding = padding.reshape(batch, 1, 1, keys)
        if scores is not None and padding is not None:
            if scores.is_floating_point() and padding.is_floating_point():
                scores, padding = scores + padding, None
            elif scores.dim() == 4 or torch.compiler.is_compiling() or batch * queries * keys <= _MERGE_LIMIT:
                scores, padding = _merge(scores, padding), None
            elif scores.dtype == padding.dtype:  # a plan takes one bool mask and one additive
                padding = _additive(padding, torch.float32)
        keep = bias = None
        for mask in scores, padding:
            if mask is not None and mask.dtype == torch.bool:
                keep = ~mask
            elif mask is not None:
                bias = autocast(mask, autocast_dtype(mask))  # as in PyTorch, where `finfo.min` then overflows
        return Mask(keep=keep).plan_unwatched(queries, keys, bias=bias)

    def keywords(self) -> dict[str, Any]:
        """The arguments by name, as PyTorch passes them. A patched forward may pick them out of its `**kwargs`."""
        return {self.names[0]: self.scores, self.names[1]: self.padding, self.names[2]: self.is_causal}

    def as_stock_passes(self, dtype: torch.dtype) -> "Masks":
        """Code that is not ours may count on PyTorch's encoder turning bool masks into floats."""
        return self._replace(scores=_additive(self.scores, dtype), padding=_additive(self.padding, dtype))


def detect_causal(masks: Masks) -> bool:
    """The hint that PyTorch's stacks give their layers: without one from the caller, they look at the mask."""
    scores = masks.scores
    if masks.is_causal is None and scores is not None and scores.dim() == 2 and can_sync(scores):
        return scores.shape[0] == scores.shape[1] and bool(_is_causal(nearest(scores)))
    return bool(masks.is_causal)


def _is_causal(scores: Tensor) -> Tensor:
    return (scores == torch.full_like(scores, True if scores.dtype == torch.bool else -torch.inf).triu_(1)).all()


def read_masks(*all_masks: Masks) -> list[Masks]:
    """Fill in `ragged` for these checked masks, with at most one host sync for all."""
    pending = [None if masks.was_read else _questions(masks) for masks in all_masks]
    tensors = [tensor for questions in pending if questions for tensor in questions if tensor is not None]
    answers = iter(to_host(*tensors) if tensors else ())
    results = []
    for masks, questions in zip(all_masks, pending, strict=True):
        ragged = masks.ragged
        if questions is not None:
            values, causal = (None if tensor is None else next(answers) for tensor in questions)
            if causal is None or causal:
                ragged = _ragged(values, masks.scores is not None, getattr(masks.padding, "dtype", None))
        results.append(masks._replace(ragged=ragged, was_read=True))
    return results


def _questions(masks: Masks) -> tuple[Tensor | None, Tensor | None] | None:
    """What the host needs to see: the padding, and whether `scores` is the causal mask. None if it cannot be."""
    scores, padding, is_causal = masks.scores, masks.padding, masks.is_causal
    for mask in scores, padding:
        if mask is not None and (mask.requires_grad or mask.dim() != 2 or not can_sync(mask)):
            return None
    if scores is None or (is_causal and padding is None):
        return padding, None
    if scores.shape[0] != scores.shape[1]:
        return None
    return padding, _is_causal(nearest(scores))


def _ragged(values: np.ndarray | None, causal: bool, dtype: torch.dtype | None) -> Ragged | None:
    if values is None or values.dtype == bool:
        return Ragged(values, causal)
    padding = values <= HIDDEN
    if not np.array_equal(padding, values != 0):  # the mask also biases real keys
        return None
    leaks = bool((values[padding] > _OPAQUE.get(dtype, _OPAQUE[None])).any())
    return Ragged(padding, causal, bool(np.isfinite(values[padding.all(1)]).any()), leaks)


def _merge(first: Tensor, second: Tensor) -> Tensor:
    """One mask for two, at least one of which is bool."""
    if first.dtype == second.dtype:
        return first | second
    blocked, bias = (first, second) if first.dtype == torch.bool else (second, first)
    return torch.where(blocked, -torch.inf, bias)


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def extent(x: Tensor, batch_first: bool) -> tuple[int, int]:
    """The batch size and length of [batch, length, width], [length, batch, width] or [length, width]."""
    shape = x.shape
    if len(shape) == 2:
        return 1, shape[0]
    return (shape[0], shape[1]) if batch_first else (shape[1], shape[0])


def check_tokens(name: str, x: Any, weight: Tensor, batch_first: bool, like: Tensor | None = None) -> Tensor:
    """`x` must be sequences that `weight` can project: a batch or a single one, as the queries `like` are."""
    check_floating(name, x)
    width = weight.shape[-1]
    if x.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device} like the module, got {x.device}")
    if x.dtype != weight.dtype and autocast_dtype(x) is None:
        raise TypeError(f"{name} must be {weight.dtype} like the module, got {x.dtype}")
    if x.dim() not in (2, 3) or x.shape[-1] != width:
        axes = "batch, length" if batch_first else "length, batch"
        raise ValueError(f"{name} must be [{axes}, {width}] or [length, {width}], got {list(x.shape)}")
    if like is not None and (x.dim() != like.dim() or extent(x, batch_first)[0] != extent(like, batch_first)[0]):
        raise ValueError(f"{name} must have the batch size of the queries {list(like.shape)}, got {list(x.shape)}")
    return x
