"""The caches on which a model's own forward runs in the decoding loop, and the mask that goes with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from fusedformer.generation.prompts import Packed, rows_in_ring
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.rotary.api import rotary_from_tables, rotary_into_cache


class Target(NamedTuple):
    """Where one layer's new keys and values go. `rotary_into_cache` has the meanings."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    rows: Tensor | None = None
    ring: bool = False
    block_table: Tensor | None = None

    def write(self, q: Tensor, k: Tensor, v: Tensor, tables: Any = None) -> tuple[Tensor, Tensor]:
        if not q.dtype == k.dtype == v.dtype == self.keys.dtype:  # Under autocast, attention would cast them so too.
            q, k, v = (x.to(self.keys.dtype) for x in (q, k, v))
        where: Any = {"sequences": self.rows, "ring": self.ring, "block_table": self.block_table}
        return rotary_into_cache(q, k, v, self.slots, self.keys, self.values, inv_freq=None, tables=tables, **where)


class Attended(NamedTuple):
    keys: Tensor
    values: Tensor
    mask: Mask
    block_table: Tensor | None = None


def mask_of_step(positions: Tensor, lengths: Tensor, window: tuple[int, int] | None, capacity: int) -> Mask:
    """For one new token at `positions` [batch, 1], in a cache whose first `lengths` slots are filled."""
    if window is None or capacity <= window[0] + 1:  # The token sees each filled slot, also of a ring.
        return Mask(key_lengths=lengths)
    return Mask(True, window, positions[:, 0], lengths)


class ForwardCache(Cache):
    """Lives for one forward. The model gets it as its cache and, inside a `CacheMask`, as its attention mask."""

    def __init__(self, windows: Sequence[int | None], positions: Tensor) -> None:
        super().__init__(layers=[DynamicSlidingWindowLayer(size) if size else DynamicLayer() for size in windows])
        self.positions = positions  # shaped like the ids
        self.layer = 0  # the one that has last stored its keys
        self._written: tuple[Any, ...] = ()

    def target(self, layer: int) -> Target | None:
        """Where this layer's new keys and values are to be written, or None if `stored` writes them."""
        return None

    def stored(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """What the layer gets back for its new keys and values."""
        return keys, values

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        """The arguments of attention, given what the layer has made of the last `stored`."""
        raise NotImplementedError

    def get_seq_length(self, layer_idx: int = 0) -> None:
        """Each sequence has its own, and a graph would freeze it. A model that computes with this None raises."""

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, v: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Rotary positions, and in the same launch the write that the coming `update` would do."""
        if (target := self.target(layer)) is None or k.dtype != target.keys.dtype:
            return rotary_from_tables(q, k, cos, sin)
        q, k = target.write(q, k, v, (cos, sin))
        self._written = k, v
        return q, k

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        written, self._written, self.layer = self._written, (), layer_idx
        is_written = written and written[0] is keys and written[1] is values
        if not is_written and (target := self.target(layer_idx)) is not None:
            target.write(keys, keys, values)
        return self.stored(keys, values, layer_idx)


class CacheMask:
    """Stands for a causal mask. The model hands it to the mask hook, which adds the window of each kind of layer."""

    ndim = 4

    def __init__(self, cache: ForwardCache, window: tuple[int, int] | None = None) -> None:
        self.cache, self.window = cache, window


class Slots(NamedTuple):
    """One layer's memory in a `StaticCache`. Unwritten slots hold anything.

    Each sequence's real tokens stand at their positions, with no padding before them. A layer with a window of W keys
    keeps W slots as a ring: rotary positions are already in its keys, so their order does not matter.
    """

    keys: Tensor  # [batch, kv heads, capacity, dim], as are the values
    values: Tensor
    window: int | None

    def at(self, positions: Tensor, rows: Tensor | None = None) -> Target:
        return Target(self.keys, self.values, positions, rows, ring=self.window == self.keys.shape[2])

    def load(self, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        """From a `DynamicLayer`, which holds the last columns of `positions` [batch, columns]; -1 is padding."""
        count = min(keys.shape[2], self.window or keys.shape[2])
        self.at(positions[:, -count:]).write(keys[:, :, -count:], keys[:, :, -count:], values[:, :, -count:])

    def read(self, positions: Tensor) -> list[Tensor]:
        """The keys and values at `positions` [batch, columns], with zeros at -1."""
        slots, padding = (positions % self.keys.shape[2])[:, None, :, None], (positions < 0)[:, None, :, None]
        return [x.take_along_dim(slots, 2).masked_fill_(padding, 0) for x in (self.keys, self.values)]


class StaticCache(ForwardCache):
    """For a prefill over packed `prompts`, or without them for a step at `positions` [batch, 1]."""

    def __init__(self, slots: Sequence[Slots], positions: Tensor, prompts: Packed | None = None) -> None:
        super().__init__([layer.window for layer in slots], positions)
        self._slots, self._prompts, self._ring_rows = slots, prompts, dict[int, Tensor]()
        self.lengths = prompts.cu_seqlens.diff() if prompts else positions[:, 0] + 1

    def target(self, layer: int) -> Target:
        prompts = self._prompts
        target = self._slots[layer].at(self.positions, prompts.rows if prompts else None)
        if not prompts or not target.ring:
            return target
        if (size := target.keys.shape[2]) not in self._ring_rows:
            self._ring_rows[size] = rows_in_ring(prompts.rows, prompts.positions, self.lengths, size)
        return target._replace(rows=self._ring_rows[size])

    def stored(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return (keys, values) if self._prompts else (self._slots[layer].keys, self._slots[layer].values)

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        if self._prompts:
            return Attended(keys, values, Mask(True, window, cu_seqlens=self._prompts.cu_seqlens))
        return Attended(keys, values, mask_of_step(self.positions, self.lengths, window, keys.shape[2]))


class MeasuringCache(ForwardCache):
    """For a short prompt. It stores nothing, and notes what each layer does."""

    def __init__(self, windows: Sequence[int | None], length: int, device: torch.device) -> None:
        super().__init__(windows, torch.arange(length, device=device)[None])
        self.seen: list[tuple[int, Tensor, Tensor]] = []
        self.is_direct = True  # whether attention gets the keys and values as the cache returned them

    def stored(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        self.seen.append((layer, keys, values))
        return keys, values

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        layer, *stored = self.seen[-1]
        if (size := vars(self.layers[layer]).get("sliding_window")) and window and window[0] + 1 != size:
            raise NotImplementedError("its mask and its cache have different windows")
        self.is_direct &= keys is stored[0] and values is stored[1]
        return Attended(keys, values, Mask(True, window))
