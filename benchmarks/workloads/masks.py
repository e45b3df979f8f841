"""Ragged lengths and the scoreboard's masks, each written once as a rule on indices."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

TILE = 128
SCOREBOARD_MASKS = ("padding", "window", "documents", "prefix", "blocks")
MASKS = ("none", "causal", *SCOREBOARD_MASKS)
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (batch, head, query, key) -> visible


def ragged_lengths(batch: int, longest: int, typical: bool = True) -> Tensor:
    """Log-normal. A `typical` batch holds even quantiles, shuffled, so its token count is always the same."""
    normal = torch.special.ndtri((torch.randperm(batch) + 0.5) / batch) if typical else torch.randn(batch)
    return (0.3 * longest * (0.6 * normal).exp()).round().clamp(min(8, longest), longest).int()


def block_mask(partial: Tensor, full: Tensor, rule: Rule | None, lengths: tuple[int, int]) -> BlockMask:
    """FlexAttention's lists, from bool [batch, 1, query tiles, key tiles]."""
    lists: list[Any] = []
    for tiles in (partial, full):
        lists += [tiles.sum(-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()]
    return BlockMask.from_kv_blocks(lists[0], lists[1], lists[2], lists[3], TILE, rule, lengths)


@dataclass(eq=False)
class Pattern:
    """A mask over [batch, queries, keys]. A `batch` of None means that all sequences share it."""

    rule: Rule
    batch: int | None
    queries: int
    keys: int
    device: torch.device
    lengths: Tensor | None = None  # padding: int32 [batch]
    starts: Tensor | None = None  # documents: their int32 offsets in the flattened batch, then its size
    tiles: Tensor | None = None  # blocks: bool [batch, 1, query tiles, key tiles]

    def rows(self, first: int, last: int, sequences: slice = slice(None)) -> Tensor:
        """Bool, for queries `first` to `last`, in the smallest shape that broadcasts to the scores."""
        index = functools.partial(torch.arange, device=self.device)
        b = index(self.batch or 1)[sequences if self.batch else slice(None), None, None, None]
        return self.rule(b, b, index(first, last)[:, None], index(self.keys)[None, :])

    def dense(self) -> Tensor:
        return self.rows(0, self.queries)

    @functools.cached_property
    def tile_counts(self) -> Tensor:
        """[batch or 1, 1, query tiles, key tiles]: the visible scores in each tile. Takes little memory."""
        batch, strips = self.batch or 1, []
        step = TILE * max(1, 2**26 // (batch * TILE * self.keys))
        for first in range(0, self.queries, step):
            count = min(step, self.queries - first)
            keep = self.rows(first, first + count).expand(batch, 1, count, self.keys)
            tiles = F.pad(keep, (0, -self.keys % TILE, 0, -count % TILE)).unflatten(3, (-1, TILE))
            strips.append(tiles.sum(4, dtype=torch.int32).unflatten(2, (-1, TILE)).sum(3))
        return torch.cat(strips, 2)

    def visible_share(self) -> float:
        return self.tile_counts.sum().item() / ((self.batch or 1) * self.queries * self.keys)

    def hidden_tiles(self) -> float:
        return (self.tile_counts == 0).float().mean().item()

    def block_mask(self) -> BlockMask:
        """What `create_block_mask` returns, without its compilation or its quadratic memory."""
        if self.tiles is not None:
            return block_mask(torch.zeros_like(self.tiles), self.tiles, None, (self.queries, self.keys))
        full = self.tile_counts == TILE * TILE
        return block_mask((self.tile_counts > 0) & ~full, full, self.rule, (self.queries, self.keys))


def draw(name: str, batch: int, queries: int, keys: int, window: int, device: torch.device) -> Pattern | None:
    """A new random mask of the named kind. "band" is `window` keys on either side."""
    pattern = functools.partial(Pattern, batch=batch, queries=queries, keys=keys, device=device)
    match name:
        case "none":
            return None
        case "causal":
            return pattern(lambda b, h, i, j: j <= i, batch=None)
        case "window":
            return pattern(lambda b, h, i, j: (j <= i) & (j > i - window), batch=None)
        case "band":
            return pattern(lambda b, h, i, j: (j <= i + window) & (j >= i - window), batch=None)
        case "padding":
            lengths = ragged_lengths(batch, keys).to(device)
            return pattern(lambda b, h, i, j: j < lengths[b], lengths=lengths)
        case "documents":
            sizes = (keys / 16 * (0.6 * torch.randn(batch, 64)).exp()).ceil().long()
            begins = torch.zeros(batch, keys + 1, dtype=torch.bool).scatter(1, sizes.cumsum(1).clamp(max=keys), True)
            begins[:, 0] = True
            ids = begins[:, :keys].cumsum(1).int().to(device)
            starts = F.pad(begins[:, :keys].flatten(), (0, 1), value=True).nonzero().flatten().int().to(device)
            return pattern(lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), starts=starts)
        case "prefix":
            prefix = torch.randint(keys // 4 + 1, (batch,), dtype=torch.int32).to(device)
            return pattern(lambda b, h, i, j: (j <= i) | (j < prefix[b]))
        case "blocks":
            count = math.ceil(keys / TILE)
            chosen = ((torch.rand(batch, count, count) < 0.15) | torch.eye(count, dtype=torch.bool)).to(device)
            return pattern(lambda b, h, i, j: chosen[b, i // TILE, j // TILE], tiles=chosen[:, None])
    raise ValueError(f"mask must be one of {', '.join(MASKS)}, got {name!r}")
