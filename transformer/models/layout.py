"""Where the tokens of one call stand. Activations are always [batch, length, width], in one of three forms:

rows      [batch, length]   a batch without padding
packed    [1, tokens]       the real tokens of a ragged batch, divided by `cu_seqlens`
step      [batch, 1]        each sequence's newest token; the earlier ones are in the cache
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.mask import MaskPlan
from fusedformer.kernels.runtime.arguments import check_device, check_integers, check_shape
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.layer.attention import Source
from fusedformer.packing import Packing, to_host


class Layout(NamedTuple):
    positions: Tensor  # within each token's own sequence; broadcasts to [batch, length]
    cu_seqlens: Tensor | None = None
    sequences: Tensor | None = None  # of packed prompts: each token's row of the cache, or -1
    cached_lengths: Tensor | None = None  # of a step: [batch], its own token included

    @property
    def generating(self) -> bool:
        return self.sequences is not None or self.cached_lengths is not None

    def as_source(self, mask: MaskPlan) -> Source:
        """For an attention whose keys come from these tokens."""
        steps = self.cached_lengths is not None
        return Source(mask, positions=self.positions, cache_rows=self.sequences, reads_cache=steps)


class Batch:
    """Drops the padding of `x`, [batch, length, ...], and puts zeros in its place in the results."""

    def __init__(self, x: Tensor, padding: Tensor | None) -> None:
        self._packing: Packing | None = None
        if padding is None:
            self.x, self.layout = x, Layout(torch.arange(x.shape[1], device=x.device))
            return
        positions = ((~padding).cumsum(1) - 1).clamp(min=0)  # This is launched ahead of the sync.
        packing = Packing.of(to_host(padding)[0], x.device) if can_sync(padding) else Packing.without_sync(padding)
        self.x, self.layout = packing.pack(x)[None], Layout(packing.pack(positions), packing.cu_seqlens)
        self._packing = packing

    def restore(self, result: Tensor) -> Tensor:
        return result if self._packing is None else self._packing.unpack(result[0])


def check_tokens(name: str, tokens: Tensor) -> None:
    check_integers(name, tokens)
    if tokens.dim() != 2:
        raise ValueError(f"{name} must have shape [batch, length], got {list(tokens.shape)}")


def check_padding(name: str, padding: Tensor | None, x: Tensor) -> None:
    if padding is None:
        return
    if getattr(padding, "dtype", None) != torch.bool:
        kind = getattr(padding, "dtype", type(padding))
        raise TypeError(f"{name} must be a bool tensor, True at padding (`attention_mask == 0`), got {kind}")
    check_shape(name, padding, x.shape[:2])
    check_device(name, padding, x.device)
