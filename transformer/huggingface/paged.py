"""One batch of continuous batching, on the pages that transformers' own scheduler has handed out.

The pages of a layer with a window of W keys form a ring, where position p has the slot p % W.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.huggingface import compat
from fusedformer.huggingface.caches import Attended, ForwardCache, Target, mask_of_step
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.runtime.arguments import ceil_div


class PagedStep(ForwardCache):
    """One new token for each sequence.

    `positions` is [batch, 1], `lengths` [batch] and `tables` [groups, batch, pages]. A spare row has no key or page.
    """

    def __init__(self, pool: Any, layers: int, positions: Tensor, lengths: Tensor, tables: Tensor) -> None:
        super().__init__([None] * layers, positions)
        self._pool, self._tables = pool, tables
        self._places: dict[int | None, tuple[Tensor, Tensor]] = {None: (positions, lengths)}

    def target(self, layer: int) -> Target:
        slots, _, table = self._paging(layer)
        return Target(*compat.pages_of(self._pool, layer), slots, block_table=table)

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        (slots, lengths, table), group = self._paging(self.layer), compat.group_of(self._pool, self.layer)
        mask = mask_of_step(slots, lengths, window, group.ring or table.shape[1] * group.page_size)
        return Attended(*compat.pages_of(self._pool, self.layer), mask, table)

    def _paging(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """The new tokens' slots, how many slots of each sequence are filled, and the block table."""
        number, _, page_size, ring = compat.group_of(self._pool, layer)
        if ring is None:
            return *self._places[None], self._tables[number]
        if ring not in self._places:
            positions, lengths = self._places[None]
            self._places[ring] = positions % ring, lengths.clamp(max=ring)
        return *self._places[ring], self._tables[number, :, : ceil_div(ring, page_size)]


class _Paging(NamedTuple):
    slots: Tensor  # of the new tokens, each within its page
    pages: Tensor
    table: Tensor | None  # None where no sequence has earlier keys


class PagedChunks(ForwardCache):
    """Packed chunks of prompts and single tokens. The scheduler gives the index of each key to write and to read.

    Attention reads the pages in place if it gets the keys that were stored, which `is_direct` says. Otherwise
    transformers gathers them, and so it does where a chunk would go round a ring and overwrite keys that it needs.
    """

    def __init__(self, layers: int, batch: dict[str, Any], is_direct: bool) -> None:
        super().__init__([None] * layers, batch["position_ids"])
        self._pool, self._batch, self._is_direct = batch["cache"], batch, is_direct
        self._pagings: dict[int, _Paging | None] = {}

    def target(self, layer: int) -> Target | None:
        paging = self._paging(layer)
        return paging and Target(*compat.pages_of(self._pool, layer), paging.slots, paging.pages)

    def stored(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return (keys, values) if self._paging(layer) else compat.write_and_gather(self._batch, keys, values, layer)

    def attended(self, keys: Tensor, values: Tensor, window: tuple[int, int] | None) -> Attended:
        cu_keys = self._of_group("cu_seq_lens_k", compat.group_of(self._pool, self.layer))
        mask = Mask(True, window, cu_seqlens=self._batch["cu_seq_lens_q"], cu_seqlens_k=cu_keys)
        if (paging := self._paging(self.layer)) is None or paging.table is None:
            return Attended(keys, values, mask)
        return Attended(*compat.pages_of(self._pool, self.layer), mask, paging.table)

    def _of_group(self, name: str, group: compat.Group) -> Any:
        found = self._batch[name]
        return found[group.kind] if isinstance(found, dict) else found

    def _paging(self, layer: int) -> _Paging | None:
        """None if the layer's keys are to be gathered."""
        group = compat.group_of(self._pool, layer)
        if group.number not in self._pagings:
            self._pagings[group.number] = self._read_paging(group) if self._is_direct else None
        return self._pagings[group.number]

    def _read_paging(self, group: compat.Group) -> _Paging | None:
        (number, _, size, ring), batch = group, self._batch
        written, read = batch["write_index"][number], batch["read_index"][number]
        if not len(read):
            return _Paging(written % size, written // size, None)
        # A sequence with no more keys than the ring either has not filled it, or has one query, which sees them all.
        longest = self._of_group(compat.name_of_longest(batch), group)
        if ring is not None and longest > ring:
            return None
        firsts = torch.arange(ceil_div(longest, size), device=read.device) * size  # the key that begins each page
        if ring is not None:  # Its keys are listed from the oldest on, with a placeholder for each new one.
            read = read.masked_scatter(read == compat.placeholder_of(self._pool, group), written)
            starts = self.positions[0, batch["cu_seq_lens_q"][:-1].clamp(max=len(written) - 1)]
            firsts = (firsts - (starts[:, None] - ring + 1).clamp(min=0)) % ring
        keys = (self._of_group("cu_seq_lens_k", group)[:-1, None] + firsts).clamp(max=len(read) - 1)
        return _Paging(written % size, written // size, read[keys] // size)
