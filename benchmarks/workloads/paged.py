"""One decoding step on a paged cache."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import fusedformer as ff
from fusedformer.benchmarks.workloads.attention import Decode
from fusedformer.benchmarks.workloads.masks import TILE
from fusedformer.benchmarks.workloads.work import Inputs, Provider, Unsupported, compiled, optional


def _flex(q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask, page_size: int) -> Any:
    options: Any = {"BLOCK_N": page_size} if page_size < TILE else None  # Its tiles may not span blocks.
    return flex_attention(q, k, v, block_mask=blocks, enable_gqa=True, kernel_options=options)


@dataclass(frozen=True, kw_only=True)
class PagedDecode(Decode):
    """As `Decode`, with each cache scattered over a pool [pages, page size, kv heads, dim]."""

    page_size: int = 16

    @property
    def shape(self) -> str:
        return f"{super().shape} page{self.page_size}"

    def small(self) -> Self:
        return replace(self, batch=min(self.sizes[0], 2), heads=2, kv_heads=1, length=max(160, 2 * self.page_size))

    def inputs(self, device: torch.device, weights: Tensor | None) -> Inputs:
        """The dense `k` and `v` stay, for the reference alone."""
        x = super().inputs(device, weights)
        order = torch.randperm(self.sizes[0] * -(-self.length // self.page_size)).to(device)
        x.table = order.argsort().int().view(self.sizes[0], -1)
        whole_pages = (F.pad(t, (0, 0, 0, -self.length % self.page_size)).transpose(1, 2) for t in (x.k, x.v))
        x.pools = [t.unflatten(1, (-1, self.page_size)).flatten(0, 1)[order].contiguous() for t in whole_pages]
        return x

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        @functools.cache
        def cache(x: Inputs) -> tuple[Any, ...]:
            return *(pool.transpose(1, 2) for pool in x.pools), ff.Mask(key_lengths=x.pattern.lengths)

        return lambda x: ff.attention(x.q, *cache(x), block_table=x.table)

    def peers(self) -> dict[str, Provider]:
        return {
            "default": Provider(self.gathered(fold=False)),
            "folded": Provider(self.gathered(fold=True)),
            "flex": Provider(self.flex_on_pages(), compiled=True),
            "flex-graphs": Provider(self.flex_on_pages(), compiled=True, graphed=True),
            "varlen": Provider(self.varlen()),
            "flash-attn": Provider(self.flash_attn),
        }

    def gathered(self, fold: bool) -> Callable[[Inputs], Tensor]:
        """SDPA on a copy of the pages, up to the longest sequence's last. `fold` is as in `Decode.folded`."""

        @functools.cache
        def used(x: Inputs) -> tuple[Tensor, Tensor]:
            table = x.table[:, : -(-int(x.pattern.lengths.max()) // self.page_size)].long()
            keys = torch.arange(table.size(1) * self.page_size, device=table.device)
            keep = keys < x.pattern.lengths[:, None, None, None]
            return table, torch.where(keep, x.q.new_zeros(()), -torch.inf)

        def forward(x: Inputs) -> Tensor:
            table, mask = used(x)
            k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in x.pools)
            q = x.q.reshape(x.q.size(0), k.size(1), -1, self.head_dim) if fold else x.q
            return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=not fold).reshape(x.q.shape)

        return forward

    def flex_on_pages(self) -> Callable[[Inputs], Tensor]:
        """As PyTorch's own paged attention: the pool is one sequence, and a block mask lists each query's pages."""
        size = self.page_size

        @functools.cache
        def blocks(x: Inputs) -> BlockMask:
            (batch, width), lengths = x.table.shape, x.pattern.lengths
            place = x.table.flatten().argsort()  # of each page in the table
            owner, filled = place // width, lengths[place // width] - place % width * size

            def rule(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return (owner[j // size] == b) & (j % size < filled[j // size])

            last = x.table.gather(1, (lengths[:, None].long() // size).clamp(max=width - 1))
            partial, full = (F.pad(t, (0, batch * width - t.size(1)))[:, None, None] for t in (last, x.table))
            counts = [n.int()[:, None, None] for n in (lengths % size > 0, lengths // size)]
            lengths_seen = (1, batch * width * size)
            return BlockMask.from_kv_blocks(counts[0], partial, counts[1], full, (TILE, size), rule, lengths_seen)

        def forward(x: Inputs) -> Tensor:
            k, v = (pool.flatten(0, 1).transpose(0, 1)[None] for pool in x.pools)
            return compiled(_flex)(x.q, k, v, blocks(x), size)

        return forward

    def varlen(self) -> Callable[[Inputs], Tensor]:
        takes_tables = "block_table" in inspect.signature(varlen_attn).parameters

        @functools.cache
        def starts(x: Inputs) -> tuple[Tensor, Tensor]:
            rows = torch.arange(x.q.size(0) + 1, dtype=torch.int32, device=x.q.device)
            return rows, rows * self.length

        def forward(x: Inputs) -> Tensor:
            if x.q.is_cpu or not takes_tables:
                raise Unsupported("needs a GPU" if takes_tables else "takes no block table in this PyTorch")
            paging: Any = {"enable_gqa": True, "seqused_k": x.pattern.lengths, "block_table": x.table}
            out: Any = varlen_attn(x.q[:, :, 0], x.pools[0], x.pools[1], *starts(x), 1, self.length, **paging)
            return out[:, :, None]

        return forward

    def flash_attn(self, x: Inputs) -> Tensor:
        if self.page_size % 256:
            raise Unsupported("takes only pages of a multiple of 256 keys")
        attend = optional("flash_attn", x.q.device).flash_attn_with_kvcache
        out = attend(x.q.transpose(1, 2), *x.pools, cache_seqlens=x.pattern.lengths, block_table=x.table)
        return out.transpose(1, 2)
