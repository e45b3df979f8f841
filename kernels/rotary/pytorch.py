"""The same calls on PyTorch's operators, for where the kernel does not run."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.backend import can_sync


class Angles(NamedTuple):
    """Positions and frequencies, or tables. A cache always needs the positions.

    Tables are [batch or 1, length, 2 * pairs], or [positions, pairs] to be looked up by position.
    """

    positions: Tensor | None
    inv_freq: Tensor | None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False  # Element 2i pairs with 2i + 1, and not i with i + pairs.


def rotate(q: Tensor | None, k: Tensor | None, angles: Angles, inverse: bool = False) -> tuple[Any, Any]:
    """With `inverse`, by the transposed matrix."""
    cos, sin = _factors(angles, q if q is not None else k)
    sin = (-sin[1], -sin[0]) if inverse else sin
    q, k = (x if x is None else _turn(x, cos, sin, angles.interleaved) for x in (q, k))
    return q, k


def _factors(angles: Angles, x: Any) -> list[Sequence[Tensor]]:
    """The cosines and the sines, each for the first half of the result and then for the second."""
    positions, inv_freq, *tables, _ = cast(Any, angles)
    if inv_freq is not None:
        exact = torch.float32 if x.is_mps else torch.float64  # Apple's GPUs have no float64
        radians = positions[..., None, :, None].to(exact) * inv_freq.to(exact)
        return [(wave.to(torch.promote_types(x.dtype, torch.float32)),) * 2 for wave in (radians.cos(), radians.sin())]
    if tables[0].dim() == 2:
        return [(_rows_at(table, positions)[..., None, :, :],) * 2 for table in tables]
    return [table[:, None].chunk(2, -1) for table in tables]


def _turn(x: Tensor, cos: Sequence[Tensor], sin: Sequence[Tensor], interleaved: bool) -> Tensor:
    dtype, pairs = torch.promote_types(x.dtype, torch.float32), cos[0].shape[-1]
    if interleaved:
        paired, rest = x.to(dtype).split_with_sizes([2 * pairs, x.shape[3] - 2 * pairs], -1)
        first, second = paired[..., 0::2], paired[..., 1::2]
    else:
        first, second, rest = x.to(dtype).split_with_sizes([pairs, pairs, x.shape[3] - 2 * pairs], -1)
    turned = [first * cos[0] - second * sin[0], second * cos[1] + first * sin[1]]
    return torch.cat([torch.stack(turned, -1).reshape_as(paired), rest] if interleaved else [*turned, rest], -1).to(
        x.dtype
    )


def append(
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    sequences: Tensor | None,
    caches: tuple[Tensor, Tensor, Tensor | None],
    ring: bool,
) -> None:
    """Write each token's key and value into `caches`, which are those of the keys and the values, and a block table."""
    k_cache, v_cache, block_table = caches
    if ring:
        positions = positions.where(positions < 0, positions % max(k_cache.shape[2], 1))
    if sequences is None:
        sequences = torch.arange(k.shape[0], device=k.device)[:, None]
    if block_table is not None:
        page_size = max(k_cache.shape[2], 1)
        sequences, positions = _pages_at(block_table, sequences, positions // page_size), positions % page_size
    all_fit = _is_within(sequences, k_cache.shape[0]) and _is_within(positions, k_cache.shape[2])
    for new, cache in (k, k_cache), (v, v_cache):
        if all_fit:
            cache[sequences.expand(k.shape[0], k.shape[2]), :, positions] = new.transpose(1, 2)
        else:
            _write_where_it_fits(new, cache, positions, sequences)


def _rows_at(table: Tensor, positions: Tensor) -> Tensor:
    if _is_within(positions, table.shape[0]):
        return table[positions]
    inside = positions.clamp(0, table.shape[0] - 1)
    return table[inside].masked_fill((inside != positions)[..., None], torch.nan)


def _pages_at(block_table: Tensor, rows: Tensor, entries: Tensor) -> Tensor:
    """Look up pages in the block table. The result is -1 where the table has no such entry."""
    if _is_within(rows, block_table.shape[0]) and _is_within(entries, block_table.shape[1]):
        return block_table[rows, entries]
    bordered = F.pad(block_table, (0, 1, 0, 1), value=-1)  # Index -1 finds the border too.
    return bordered[rows.clamp(-1, block_table.shape[0]), entries.clamp(-1, block_table.shape[1])]


def _is_within(index: Tensor, size: int) -> bool:
    """False also where looking would wait for a GPU."""
    if not (index.is_cpu and can_sync(index) and index.numel()):
        return False
    low, high = index.aminmax()
    return low.item() >= 0 and high.item() < size


def _write_where_it_fits(new: Tensor, cache: Tensor, positions: Tensor, sequences: Tensor) -> None:
    if new.numel() == 0 or cache.numel() == 0:
        return
    batch, _, length, _ = new.shape
    rows, slots = (index.expand(batch, length).flatten() for index in (sequences, positions))
    fits = (rows >= 0) & (rows < cache.shape[0]) & (slots >= 0) & (slots < cache.shape[2])
    # Selecting by `fits` would wait for the GPU. Instead the other tokens repeat the write of one that fits.
    tokens = torch.where(fits, torch.arange(batch * length, device=new.device), fits.int().argmax())
    rows, slots = (torch.where(fits.any(), index[tokens], 0) for index in (rows, slots))
    values = new.transpose(1, 2).flatten(0, 1)[tokens]
    cache[rows, :, slots] = torch.where(fits.any(), values, cache[0, :, 0])
