"""The helpers with which flash-attn's users pack a padded batch for the `varlen` functions, and unpack the result."""

import numpy as np
import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import check_shape
from fusedformer.packing import index_tokens


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The inverse of `index_first_axis`, with zeros in the rows that `indices` does not name."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `hidden_states` [batch, length, ...] at which either mask [batch, length] is not zero.

    Returns those tokens, their rows in the flattened batch, `cu_seqlens`, the longest length, and each sequence's
    number of tokens in `attention_mask` alone. The host waits once for each mask.
    """
    check_shape("attention_mask", attention_mask, hidden_states.shape[:2])
    is_used = is_packed = attention_mask.bool().cpu().numpy()
    if unused_mask is not None:
        check_shape("unused_mask", unused_mask, hidden_states.shape[:2])
        is_packed = is_used | unused_mask.bool().cpu().numpy()
    ends, rows = index_tokens(~is_packed, bucketed=False, for_graph=False)
    indices, cu_seqlens, used_lengths = (
        torch.from_numpy(array).to(hidden_states.device, non_blocking=hidden_states.is_cuda)
        for array in (rows.astype(np.int64), ends.astype(np.int32), is_used.sum(1, dtype=np.int32))
    )
    longest = int(np.diff(ends).max(initial=0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest, used_lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """[tokens, ...] -> [batch, seqlen, ...], with zeros for the padding. `indices` are from `unpad_input`."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
