"""One batch of continuous batching, on the pages that transformers' own scheduler has handed out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer.huggingface import compat
from fusedformer.huggingface.caches import Attended, ForwardCache, Target
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.runtime.arguments import ceil_div


class PagedStep(ForwardCache):
    """One new token for each sequence.

    `positions` is [batch, 1], `lengths` [batch] and `tables` [groups, batch, pages]. A spare row has no key or page.
    """

    def __init__(self, pool: Any, layers: int, positions: Tensor, lengths: Tensor, tables: Tensor) -> None:
        super().__init__([None] * layers, positions)
        self._pool, self._lengths, self._tables, self._layer = pool, lengths, tables, 0
        size = compat.pages_of(pool, 0)[0].shape[2]
        self._slots, self._pages = positions % size, tables.take_along_dim((positions // size).long()[None], 2)

    def target(self, layer: int) -> Target:
        return Target(
            *compat.pages_of(self._pool, layer), self._slots, self._pages[compat.group_of(self._pool, layer)[0]]
        )

    def stored(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        self._layer = layer
        return keys, values

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        table = self._tables[compat.group_of(self._pool, self._layer)[0]]
        return Attended(*compat.pages_of(self._pool, self._layer), Mask(key_lengths=self._lengths), table)


class PagedChunks(ForwardCache):
    """Packed chunks of prompts and single tokens. The scheduler gives the slot of each key to write and to read.

    With `in_place`, the layers without a window attend to their pages. The others get their keys gathered by
    transformers, whose windows are rings that a chunk would overwrite before it had read them.
    """

    def __init__(self, windows: Sequence[int | None], batch: dict[str, Any], in_place: bool) -> None:
        super().__init__(windows, batch["position_ids"])
        self._pool, self._batch, self._layer = batch["cache"], batch, 0
        self._in_place = [in_place and size is None for size in windows]
        self._indices: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}

    def target(self, layer: int) -> Target | None:
        return Target(*compat.pages_of(self._pool, layer), *self._paging(layer)[:2]) if self._in_place[layer] else None

    def stored(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        self._layer = layer
        return (keys, values) if self._in_place[layer] else compat.write_and_gather(self._batch, keys, values, layer)

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        layer, batch = self._layer, self._batch
        mask = Mask(True, window, cu_seqlens=batch["cu_seq_lens_q"], cu_seqlens_k=self._of_kind("cu_seq_lens_k", layer))
        table = self._paging(layer)[2] if self._in_place[layer] else None
        return (
            Attended(keys, values, mask)
            if table is None
            else Attended(*compat.pages_of(self._pool, layer), mask, table)
        )

    def _of_kind(self, name: str, layer: int) -> Any:
        found = self._batch[name]
        return found[compat.group_of(self._pool, layer)[1]] if isinstance(found, dict) else found

    def _paging(self, layer: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The new tokens' slots and pages, and the block table. There is none where no sequence has earlier keys."""
        group, size = compat.group_of(self._pool, layer)[0], compat.pages_of(self._pool, layer)[0].shape[2]
        if group not in self._indices:
            written, read, table = self._batch["write_index"][group], self._batch["read_index"][group], None
            if len(read):
                longest = self._of_kind(compat.name_of_longest(self._batch), layer)
                firsts = torch.arange(ceil_div(longest, size), device=read.device) * size
                table = (
                    read[(self._of_kind("cu_seq_lens_k", layer)[:-1, None] + firsts).clamp(max=len(read) - 1)] // size
                )
            self._indices[group] = written % size, written // size, table
        return self._indices[group]
