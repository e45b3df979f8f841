"""Packs prompts on the host, where it costs no launches, into one tensor that a graph can take."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedformer.packing import index_tokens


class Packed(NamedTuple):
    cu_seqlens: Tensor  # [batch + 1, or more in a bucket]
    ids: Tensor  # [tokens], as are the next two
    positions: Tensor  # within each token's own sequence
    rows: Tensor  # each token's row of the cache, or -1 for a bucket's spare tokens

    @staticmethod
    def of(flat: Tensor, documents: int) -> "Packed":
        """Views of what `pack_prompts` gave."""
        return Packed(flat[: documents + 1], *flat[documents // 2 * 2 + 2 :].view(3, -1))


def rows_in_ring(rows: Tensor, positions: Tensor, lengths: Tensor, size: int) -> Tensor:
    """`rows`, with -1 for all but the last `size` tokens of each prompt. The others would race for a ring's slots."""
    return rows.where(positions >= lengths[rows] - size, -1)


def pack_prompts(tokens: np.ndarray, padding: np.ndarray, device: torch.device, for_graph: bool) -> Tensor:
    """`tokens` and the bool `padding` are [batch, length]."""
    cu_seqlens, index = index_tokens(padding, False, for_graph)
    positions, rows = (~padding).cumsum(1) - 1, index // padding.shape[1]
    rows[cu_seqlens[-1] :] = -1
    gap = np.zeros(len(cu_seqlens) % 2, np.int64)  # It aligns what follows to 16 bytes.
    flat = np.concatenate([cu_seqlens, gap, tokens.ravel()[index], positions.ravel()[index], rows])
    return torch.from_numpy(flat).to(device, non_blocking=True)
