"""Which padded positions a stack may drop, and how those that are read get computed all the same."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedformer.nn.masks import Masks, Ragged, extent
from fusedformer.packing import HIDDEN, Packing


class Reads(NamedTuple):
    """Which padded positions of a stack's output are read. `readers.py` finds this out."""

    leading: bool = True  # position 0 of a sequence that is padded on the left, where an encoder's heads look
    first: bool = False  # position 0 of every sequence, even of an empty one
    last: bool = False
    by_layers: bool = False  # further layers take the output under the same masks
    everything: str = ""  # why any position may be read

    def dropped(self, padding: Any, positions: Any) -> Any:
        """The part of a bool [..., length] that nothing reads. `positions` is an `arange`, in NumPy or PyTorch too."""
        if self.first:
            padding = padding & (positions != 0)
        elif self.leading:
            padding = padding & ((positions != 0) | ((~padding).sum(-1) == 0)[..., None])
        return padding & (positions != padding.shape[-1] - 1) if self.last else padding


NOTHING = Reads(leading=False)


def with_read_queries(masks: Masks, reads: Reads, alone: bool = True) -> Ragged | None:
    """The read masks for packing, with the padded queries that are read. None if every position has to be computed.

    Only self-attention `alone`, without cross-attention, has a packed form for such queries.
    """
    ragged = masks.ragged
    if ragged is None or ragged.leaks:
        return None
    padding = ragged.padding
    if padding is None or not (reads.last or ((reads.leading or reads.first) and padding[:, :1].any())):
        return ragged
    queries = padding & ~reads.dropped(padding, np.arange(padding.shape[1]))
    if not queries.any():
        return ragged
    return ragged._replace(queries=queries) if alone and not (ragged.causal or ragged.averages) else None


def packing_for(x: Tensor, ragged: Ragged, batch_first: bool, for_graph: bool = False) -> Packing:
    padding = np.zeros(extent(x, batch_first), bool) if ragged.padding is None else ragged.padding
    return Packing.of(padding, x.device, batch_first, for_graph, ragged.queries)


def zero_padding(x: Tensor, masks: Masks, reads: Reads, batch_first: bool) -> Tensor:
    """Give computed positions the zeros that packing would have left.

    Further layers get the computed values instead: a mask that could not be packed may let them see padded keys.
    """
    if masks.padding is None or reads.by_layers:
        return x
    hidden = masks.padding if masks.padding.dtype == torch.bool else masks.padding <= HIDDEN
    hidden = reads.dropped(hidden, torch.arange(hidden.shape[-1], device=hidden.device))
    return torch.where((hidden if batch_first or x.dim() == 2 else hidden.transpose(0, 1))[..., None], 0, x)
