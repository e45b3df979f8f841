"""Moves the real tokens of a padded batch into one row, and back.

    padding   F F T      cu_seqlens  0 2 3
              F T T      index       0 1 3      (rows of the flattened batch)

The mask is small, so it is copied to the host and indexed there: one sync, one copy back, no launches.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedformer.kernels.arguments import ceil_div, next_power_of_2

# A float padding mask hides a key at or below this: the -1e4 of older BERT code, as bfloat16 rounds it.
HIDDEN = -9984.0

Rounding = Callable[[int, int], tuple[int, int]]  # the counts of tokens and documents -> those to make room for


def round_slightly(tokens: int, documents: int) -> tuple[int, int]:
    """Counts that come back often enough for their calls to be replayed: whole tiles of 128 tokens, as a rule."""
    power = next_power_of_2(tokens)
    step = max(min(power // 8, 128), power // 128, 8)
    return ceil_div(tokens, step) * step, max(next_power_of_2(documents), 8)


def rounding_for(x: Tensor) -> Rounding | None:
    return round_slightly if x.is_cuda else None


class Packing(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # [tokens, or more when rounded up]
    cu_seqlens: Tensor  # [batch + 1, or more when rounded up]
    tokens: int
    shape: tuple[int, int]  # the padded tensor's first two axes

    @staticmethod
    def of(
        padding: np.ndarray,
        device: torch.device,
        batch_first: bool = True,
        round_up: Rounding | None = None,
    ) -> "Packing":
        """Index a bool [batch, length] array in which True is padding, wherever in a row it stands.

        `round_up(tokens, documents)` gives larger counts, so that few shapes occur. The spare documents are empty;
        the spare tokens lie past the last document and repeat a real one, so they are as finite as the input.
        """
        batch, length = padding.shape
        (index,) = (~padding).ravel().nonzero()
        cu_seqlens = index.searchsorted(np.arange(batch + 1) * length)
        if not batch_first:
            index = index % length * batch + index // length
        tokens = len(index)
        rows, documents = round_up(tokens, batch) if round_up else (tokens, batch)
        table = np.empty(documents + 1 + rows, np.int64)
        ends, sources = table[: documents + 1], table[documents + 1 :]
        ends[: batch + 1], ends[batch + 1 :] = cu_seqlens, tokens
        sources[:tokens], sources[tokens:] = index, index[0] if tokens else 0
        on_device = torch.from_numpy(table).to(device, non_blocking=True).split_with_sizes((documents + 1, rows))
        return Packing(on_device[1], on_device[0], tokens, (batch, length) if batch_first else (length, batch))

    @property
    def rows(self) -> int:
        return self.index.shape[0]

    def pack(self, x: Tensor) -> Tensor:
        """[*shape, ...] -> [tokens, ...]."""
        return x.flatten(0, 1).index_select(0, self.index)

    def unpack(self, packed: Tensor, fill: Tensor | None = None) -> Tensor:
        """[tokens, ...] -> [*shape, ...], with zeros or the row `fill` at padded positions."""
        index = self.index
        if self.rows != self.tokens:
            index, packed = index[: self.tokens], packed[: self.tokens]
        size = (self.shape[0] * self.shape[1], *packed.shape[1:])
        padded = packed.new_zeros(size) if fill is None else fill.to(packed.dtype).expand(size).clone()
        return padded.index_copy_(0, index, packed).unflatten(0, self.shape)


def is_on_the_right(padding: np.ndarray) -> bool:
    """Whether no real token follows padding in any row of a bool [batch, length]."""
    flat, length = padding.ravel(), max(padding.shape[1], 1)  # NumPy is slow over many short rows
    resumes = flat[:-1] > flat[1:]
    return np.count_nonzero(resumes) == np.count_nonzero(resumes[length - 1 :: length])


def to_host(*tensors: Tensor) -> list[np.ndarray]:
    """Copy tensors of one device to the host with a single sync. Floats arrive as float32."""
    joined = tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])
    if joined.is_floating_point():
        joined = joined.detach().float()  # NumPy has no bfloat16
    values, arrays = joined.cpu().numpy().reshape(-1), []
    for tensor in tensors:
        array, values = values[: tensor.numel()].reshape(tensor.shape), values[tensor.numel() :]
        arrays.append(array.astype(bool, copy=False) if tensor.dtype == torch.bool else array)
    return arrays


def map_nested(function: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Run `function(tokens, cu_seqlens)`, which keeps the shape, on a nested [batch, ragged, width] tensor."""
    x = x.contiguous()
    if x.layout == torch.jagged:
        offsets = x.offsets()  # type: ignore[attr-defined]
        return torch.nested.nested_tensor_from_jagged(function(x.values(), offsets), offsets)
    sizes = x._nested_tensor_size()  # on the host
    cu_seqlens = torch.nn.functional.pad(sizes[:, 0].cumsum(0), (1, 0))
    tokens = x.values()[: x.numel()].view(-1, x.size(-1))
    out = function(tokens, cu_seqlens.to(x.device, non_blocking=True))
    return torch._nested_view_from_buffer(
        out.flatten(), sizes, x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    )
