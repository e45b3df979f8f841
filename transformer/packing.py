"""Moves the real tokens of a padded batch into one row, and back.

    padding   F F T      cu_seqlens  0 2 3
              F T T      index       0 1 3      (rows of the flattened batch)

The mask is small, so it is copied to the host and indexed there: one sync, one copy back, no launches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2
from fusedformer.kernels.runtime.backend import can_sync

# A float padding mask hides a key at or below this: the -1e4 of older BERT code, as bfloat16 rounds it.
HIDDEN = -9984.0
BUCKETED_DEVICES = ("cuda",)  # Only there does a shape that comes back gain a replay.
_HOST_COPY = "fusedformer_host_copy"  # an attribute of the tensors that `upload` makes


def bucket(tokens: int, documents: int, for_graph: bool) -> tuple[int, int]:
    """Round the counts up, so that few shapes occur and their calls can be replayed.

    As a rule tokens go up to whole tiles of 128. A CUDA graph costs more to keep, so it has fewer sizes: 64, 128, 192,
    256, 384, 512, 768, 1024, and from there steps of 512.
    """
    power = next_power_of_2(tokens)
    step = max(min(power // 4, 512), power // 32, 64) if for_graph else max(min(power // 8, 128), power // 128, 8)
    return ceil_div(max(tokens, for_graph), step) * step, max(next_power_of_2(documents), 8)


def index_tokens(padding: np.ndarray, bucketed: bool, for_graph: bool) -> tuple[np.ndarray, np.ndarray]:
    """`cu_seqlens`, and each token's row in the flattened batch, for a bool [batch, length] that is True at padding.

    A bucket's spare documents are empty. Its spare tokens lie past the last document and repeat a real one, so they
    are as finite as the input.
    """
    batch, length = padding.shape
    (index,) = (~padding).ravel().nonzero()
    tokens, documents = bucket(len(index), batch, for_graph) if bucketed or for_graph else (len(index), batch)
    spare = np.full(tokens - len(index), index[0] if len(index) else 0)
    return index.searchsorted(np.arange(documents + 1) * length), np.concatenate([index, spare])


def plan_documents(
    tokens: int, cu_seqlens: Tensor, is_key: Tensor | None = None, causal: bool = False, window: Any = None
) -> MaskPlan:
    """The self-attention mask of packed tokens."""
    return Mask(causal=causal, window=window, cu_seqlens=cu_seqlens, keep=is_key).plan_unwatched(tokens, tokens)


class Packing(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # [tokens, or more in a bucket]
    cu_seqlens: Tensor  # [batch + 1, or more in a bucket]
    tokens: int
    shape: tuple[int, int]  # the padded tensor's first two axes
    is_key: Tensor | None = None  # bool, like `index`: False at padding that is packed only because it is read
    padding: Tensor | None = None  # bool [*shape], if the padding is still there, past the last document

    @staticmethod
    def of(
        padding: np.ndarray,
        device: torch.device,
        batch_first: bool = True,
        for_graph: bool = False,
        queries: np.ndarray | None = None,
    ) -> "Packing":
        """`padding` is bool [batch, length]. `queries` is the part of it that is computed, but never attended to."""
        (batch, length), dropped = padding.shape, padding if queries is None else padding & ~queries
        cu_seqlens, index = index_tokens(dropped, device.type in BUCKETED_DEVICES, for_graph)
        is_key = None if queries is None else torch.from_numpy(~queries.ravel()[index]).to(device, non_blocking=True)
        table = np.concatenate([cu_seqlens, index if batch_first else index % length * batch + index // length])
        uploaded = torch.from_numpy(table).to(device, non_blocking=True)
        ends, rows = uploaded.split_with_sizes((len(cu_seqlens), len(index)))
        return Packing(rows, ends, int(cu_seqlens[-1]), (batch, length) if batch_first else (length, batch), is_key)

    @staticmethod
    def without_sync(padding: Tensor) -> "Packing":
        """For compiled or captured code, whose shapes cannot follow values: the padding only moves to the end."""
        order, ends = padding.flatten().argsort(stable=True), (~padding).sum(1).cumsum(0)
        return Packing(order, F.pad(ends, (1, 0)), padding.numel(), (padding.shape[0], padding.shape[1]), None, padding)

    def plan(self, causal: bool, window: Any = None) -> MaskPlan:
        return plan_documents(self.index.shape[0], self.cu_seqlens, self.is_key, causal, window)

    def to(self, device: torch.device) -> "Packing":
        """For a model whose layers are spread over several devices."""
        is_there = self.index.device == device
        return self if is_there else Packing(*(x.to(device) if isinstance(x, Tensor) else x for x in self))  # type: ignore[arg-type]

    def pack(self, x: Tensor) -> Tensor:
        """[*shape, ...] -> [tokens, ...]."""
        return self._zero_padding(x).flatten(0, 1).index_select(0, self.index)

    def unpack(self, packed: Tensor, fill: Tensor | None = None) -> Tensor:
        """[tokens, ...] -> [*shape, ...], with zeros or the row `fill` at padded positions."""
        index = self.index
        if index.shape[0] != self.tokens:
            index, packed = index[: self.tokens], packed[: self.tokens]
        size = (self.shape[0] * self.shape[1], *packed.shape[1:])
        padded = packed.new_zeros(size) if fill is None else fill.to(packed.dtype).expand(size).clone()
        return self._zero_padding(padded.index_copy_(0, index, packed).unflatten(0, self.shape))

    def _zero_padding(self, x: Tensor) -> Tensor:
        padding = self.padding
        return x if padding is None else x.masked_fill(padding if x.dim() == 2 else padding[..., None], 0)


def is_on_the_right(padding: np.ndarray) -> bool:
    """Whether no real token follows padding in any row of a bool [batch, length]."""
    flat, length = padding.ravel(), max(padding.shape[1], 1)  # NumPy is slow over many short rows
    resumes = flat[:-1] > flat[1:]
    return np.count_nonzero(resumes) == np.count_nonzero(resumes[length - 1 :: length])


def is_on_the_host(mask: Tensor, device: torch.device) -> bool:
    """Whether a mask for tokens on this device has yet to go there."""
    return mask.is_cpu and device.type == "cuda"


def upload(mask: Any, device: torch.device) -> Any:
    """A mask that is still on the host, on the device. It keeps a copy, so that reading it costs no sync."""
    if type(mask) is not Tensor or not is_on_the_host(mask, device):
        return mask
    if not can_sync(mask) or mask.requires_grad:
        return mask.to(device)
    copy = mask.clone()  # The caller may reuse pinned memory before the transfer has ended.
    uploaded = copy.to(device, non_blocking=True, copy=True)
    setattr(uploaded, _HOST_COPY, copy)
    return uploaded


def nearest(tensor: Tensor) -> Tensor:
    """The tensor, or the copy on the host that `upload` has kept."""
    return vars(tensor).get(_HOST_COPY, tensor)


def to_host(*tensors: Tensor) -> list[np.ndarray]:
    """Copy tensors to the host with at most one sync. Floats arrive as float32."""
    tensors = tuple(map(nearest, tensors))
    if remote := [x for x in tensors if not x.is_cpu]:
        joined = remote[0] if len(remote) == 1 else torch.cat([x.flatten() for x in remote])
        parts = iter(joined.cpu().flatten().split_with_sizes([x.numel() for x in remote]))
        tensors = tuple(x if x.is_cpu else next(parts).view(x.shape).to(x.dtype) for x in tensors)
    return [(x.detach().float() if x.is_floating_point() else x).numpy() for x in tensors]  # NumPy has no bfloat16.


def map_nested(function: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Run `function(tokens, cu_seqlens)`, which keeps the shape, on a nested [batch, ragged, width] tensor."""
    x = x.contiguous()
    if x.layout == torch.jagged:
        offsets = x.offsets()  # type: ignore[attr-defined]
        return torch.nested.nested_tensor_from_jagged(function(x.values(), offsets), offsets)
    cu_seqlens = F.pad(compat.nested_lengths(x).cumsum(0), (1, 0)).to(x.device, non_blocking=True)
    return compat.nested_like(function(x.values()[: x.numel()].view(-1, x.size(-1)), cu_seqlens), x)
