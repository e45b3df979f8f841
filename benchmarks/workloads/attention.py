"""One attention call, under a mask, with or without a trainable bias; and one decoding step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import fusedformer as ff
from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.operators import cudnn_attention, textbook_attention, varlen_attention
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Unsupported, Work, compiled, optional

SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _flex(q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask | None, bias: Tensor | None, options: Any) -> Any:
    add_bias = None if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
    return flex_attention(q, k, v, add_bias, blocks, enable_gqa=q.size(1) != k.size(1), kernel_options=options)


def _fresh_block_mask(pattern: masks.Pattern) -> BlockMask:
    """Compiled, so that the dense mask never exists. In one graph with the attention it crashes PyTorch 2.11."""
    if pattern.tiles is not None:
        return compiled(masks.Pattern.block_mask)(pattern)
    return compiled(create_block_mask)(pattern.rule, pattern.batch, None, pattern.queries, pattern.keys, pattern.device)


@dataclass(frozen=True, kw_only=True)
class Attention(Work):
    length: int = 2048
    batch: int | None = None  # by default, enough for 32k tokens
    head_dim: int = 64
    heads: int | None = None  # by default, enough for a width of 1024
    kv_heads: int | None = None
    mask: str = "none"
    window: int = 256
    fresh: bool = False  # every call pays to prepare its mask
    described: bool = False  # padding and windows reach us as `Mask` fields, not as a tensor
    bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask not in masks.MASKS:
            raise ValueError(f"mask must be one of {', '.join(masks.MASKS)}, got {self.mask!r}")
        if self.sizes[1] % (self.kv_heads or 1):
            raise ValueError(f"kv_heads must divide the {self.sizes[1]} heads, got {self.kv_heads}")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Batch, heads and queries."""
        return self.batch or max(1, 2**15 // self.length), self.heads or max(1, 1024 // self.head_dim), self.length

    @property
    def shape(self) -> str:
        batch, heads, _ = self.sizes
        groups = f"/{self.kv_heads}" if self.kv_heads else ""
        mask = f"{self.mask}{'+bias' * self.bias}" + f" w{self.window}" * (self.mask == "window")
        return f"{mask} b{batch} L{self.length} h{heads}{groups} d{self.head_dim}"

    def small(self) -> Self:
        return replace(self, batch=min(self.sizes[0], 2), heads=2, kv_heads=self.kv_heads and 1, length=160, window=48)

    def weights(self, device: torch.device) -> Tensor | None:
        return self.randn(device, 1, self.sizes[1], self.sizes[2], self.length) if self.bias else None

    def inputs(self, device: torch.device, weights: Tensor | None) -> Inputs:
        batch, heads, queries = self.sizes

        def projected(length: int, heads: int) -> Tensor:  # laid out as a model's projection leaves it
            return self.randn(device, batch, length, heads, self.head_dim).detach().transpose(1, 2)

        q, k, v = projected(queries, heads), *(projected(self.length, self.kv_heads or heads) for _ in "kv")
        leaves = [x.requires_grad_(self.train) for x in (q, k, v, weights) if x is not None]
        upstream = projected(queries, heads) if self.train else None
        pattern = masks.draw(self.mask, batch, queries, self.length, self.window, device)
        described = self.mask == "causal" or (self.described and self.mask in ("padding", "window"))
        keep = pattern.dense() if pattern and not described else None  # No provider's peak memory counts this.
        return Inputs(q=q, k=k, v=v, bias=weights, pattern=pattern, keep=keep, leaves=leaves, upstream=upstream)

    def cost(self, x: Inputs) -> Cost:
        batch, heads, queries = self.sizes
        real = x.pattern.lengths.sum().item() / (batch * self.length) if self.mask == "padding" else 1
        scores = batch * heads * queries * self.length * (x.pattern.visible_share() if x.pattern else 1)
        moved = 2 * x.q.nbytes + 2 * x.k.nbytes * real + (x.bias.nbytes if self.bias else 0)
        flops, moved = (14, 3 * moved) if self.train else (4, moved)  # The backward adds five matmuls to the two.
        return Cost(batch if queries == 1 else batch * queries * real, flops * scores * self.head_dim, moved)

    def hidden_tiles(self, x: Inputs) -> float:
        return x.pattern.hidden_tiles() if x.pattern else 0.0

    def prepared(self, prepare: Callable[[Inputs], Any]) -> Callable[[Inputs], Any]:
        return prepare if self.fresh else functools.cache(prepare)

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        @self.prepared
        def mask(x: Inputs) -> Any:
            if x.keep is not None:
                return ff.Mask(keep=x.keep) if self.fresh else ff.Mask(keep=x.keep).plan(self.sizes[2], self.length)
            if self.mask == "padding":
                return ff.Mask(key_lengths=x.pattern.lengths)
            return x.pattern and ff.Mask(causal=True, window=(self.window - 1, 0) if self.mask == "window" else None)

        return lambda x: ff.attention(x.q, x.k, x.v, mask(x), bias=x.bias, dropout_p=self.dropout)

    def peers(self) -> dict[str, Provider]:
        bulky = self.mask not in ("none", "causal", "padding") and self.length > 16384
        peers = {"default": Provider(self.sdpa(self.dense()), bulky=bulky)}
        peers["plain"] = Provider(self.plain(), bulky=True)
        for name, backend in SDPA_BACKENDS.items():
            sdpa = self.sdpa(self.additive() if not self.fresh and not self.bias else self.dense())
            peers[name] = Provider(sdpa, functools.partial(sdpa_kernel, backend), bulky=bulky)
        peers["flex"] = Provider(self.flex(), compiled=not self.dropout)
        if not self.dropout:
            peers["flex-tuned"] = Provider(self.flex(tuned=True), compiled=True, searches=True)
            peers |= {f"{name}-graphs": peers[name]._replace(graphed=True) for name in ("flex", "flex-tuned")}
        if self.mask not in ("none", "causal"):
            peers["varlen"] = Provider(self.varlen())
        if self.mask in ("padding", "documents") and not self.bias and self.sizes[2] == self.length:
            peers["cudnn-varlen"] = Provider(self.cudnn_varlen())
        if self.mask in ("none", "causal", "window") and not self.bias:
            peers["flash-attn"] = Provider(self.flash_attn)
        return peers

    def dense(self) -> Callable[[Inputs], Tensor]:
        """The mask as a bool tensor. A peer that needs one where the caller has none makes it once."""
        return functools.cache(lambda x: x.keep if x.keep is not None else x.pattern and x.pattern.dense())

    def plain(self) -> Callable[[Inputs], Tensor]:
        keep = self.dense()
        return lambda x: textbook_attention(x.q, x.k, x.v, keep(x), x.bias, self.dropout)

    def additive(self) -> Callable[[Inputs], Tensor]:
        """The form that SDPA would otherwise make of a bool mask on every call."""
        keep = self.dense()
        return functools.cache(lambda x: torch.where(keep(x), x.q.new_zeros(()), -torch.inf))

    def sdpa(self, tensor_of: Callable[[Inputs], Tensor]) -> Callable[[Inputs], Tensor]:
        causal = self.mask == "causal" and not self.bias

        def forward(x: Inputs) -> Tensor:
            mask = None if causal or x.pattern is None else tensor_of(x)
            if self.bias:
                mask = x.bias if mask is None else torch.where(mask, x.bias, -torch.inf)
            grouped = self.kv_heads is not None
            return F.scaled_dot_product_attention(x.q, x.k, x.v, mask, self.dropout, causal, enable_gqa=grouped)

        return forward

    def flex(self, tuned: bool = False) -> Callable[[Inputs], Tensor]:
        # Under a window or documents, or with decoding's split keys, a query's first tile may show it no key.
        is_safe = self.mask not in ("window", "documents") and self.sizes[2] >= masks.TILE
        options = {"ROWS_GUARANTEED_SAFE": True} if tuned and is_safe else None
        build = _fresh_block_mask if self.fresh else masks.Pattern.block_mask
        blocks = self.prepared(lambda x: x.pattern and build(x.pattern))

        def forward(x: Inputs) -> Tensor:
            if self.dropout:
                raise Unsupported("has no dropout")
            return compiled(_flex, tuned=tuned)(x.q, x.k, x.v, blocks(x), x.bias, options)

        return forward

    def longest(self, x: Inputs) -> tuple[int, int]:
        """Of the packed queries and keys. The packed peers are told these, as a collator could tell them."""
        if self.mask == "documents":
            return (int(x.pattern.starts.diff().max()),) * 2
        return self.length, int(x.pattern.lengths.max()) if self.mask == "padding" else self.length

    def varlen(self) -> Callable[[Inputs], Tensor]:
        (batch, _, length), longest = self.sizes, functools.cache(self.longest)
        window: dict[str, Any] = (
            {"window_size_left": self.window - 1, "window_size_right": 0} if self.mask == "window" else {}
        )

        @self.prepared
        def starts(x: Inputs) -> tuple[Tensor, Tensor]:
            if self.mask == "documents":
                return x.pattern.starts, x.pattern.starts
            rows = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=x.q.device)
            if self.mask == "window":
                return rows, rows
            # Each row's padding becomes a sequence with no queries, which saves gathering K and V.
            doubled = rows.repeat_interleave(2)
            keys = doubled[:-1].clone()
            keys[1::2] += x.pattern.lengths
            return doubled[1:].clone(), keys

        def forward(x: Inputs) -> Tensor:
            if self.bias or self.mask not in ("padding", "window", "documents"):
                raise Unsupported("takes no bias" if self.bias else "cannot express this mask")
            q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (x.q, x.k, x.v))
            causal = self.mask == "documents"
            queries, keys = starts(x)
            out = varlen_attention(q, k, v, queries, keys, longest(x), self.dropout, causal, **window)
            return out.unflatten(0, (batch, length)).transpose(1, 2)

        return forward

    def cudnn_varlen(self) -> Callable[[Inputs], Tensor]:
        """Padded keys are left out by a gather. The peer is told their number too."""
        (batch, _, length), longest = self.sizes, functools.cache(self.longest)
        real_keys = functools.cache(lambda x: int(x.pattern.lengths.sum()))

        @self.prepared
        def layout(x: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
            if self.mask == "documents":
                return x.pattern.starts, x.pattern.starts, None
            rows = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=x.q.device)
            places = x.pattern.dense().flatten().nonzero_static(size=real_keys(x)).squeeze(1)
            return rows, F.pad(x.pattern.lengths.cumsum(0, dtype=torch.int32), (1, 0)), places

        def forward(x: Inputs) -> Tensor:
            q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (x.q, x.k, x.v))
            queries, keys, places = layout(x)
            if places is not None:
                k, v = k.index_select(0, places), v.index_select(0, places)
            out = cudnn_attention(q, k, v, queries, keys, longest(x), self.dropout, causal=places is None)
            return out.unflatten(0, (batch, length)).transpose(1, 2)

        return forward

    def flash_attn(self, x: Inputs) -> Tensor:
        attend = optional("flash_attn", x.q.device).flash_attn_func
        q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
        window = (self.window - 1, 0) if self.mask == "window" else (-1, -1)
        return attend(q, k, v, self.dropout, causal=self.mask != "none", window_size=window).transpose(1, 2)

    @property
    def checked(self) -> tuple[slice, slice]:
        """The last few sequences, or all where they share a bias, and the last KV head's query heads."""
        _, heads, queries = self.sizes
        return slice(0 if self.bias else -max(1, 4096 // queries), None), slice(
            -heads // (self.kv_heads or heads), None
        )

    def excerpt(self, x: Inputs, results: list[Tensor]) -> list[Tensor]:
        sequences, group = self.checked
        return [t[sequences, group if t.size(1) == self.sizes[1] else slice(-1, None)] for t in results]

    def reference(self, x: Inputs) -> list[Tensor]:
        leaves = [t.detach().to(self.exact_dtype).requires_grad_(self.train) for t in self.excerpt(x, x.leaves)]
        q, k, v, *bias = leaves
        strips = []
        for first in range(0, q.size(2), 2048):  # in strips of queries, to bound the scores' memory
            rows = slice(first, min(first + 2048, q.size(2)))
            keep = x.pattern and x.pattern.rows(rows.start, rows.stop, self.checked[0])
            strip = textbook_attention(q[:, :, rows], k, v, keep, bias[0][:, :, rows] if bias else None)
            if self.train:
                strip.backward(x.upstream[self.checked][:, :, rows].to(strip.dtype))
            strips.append(strip.detach())
        return [torch.cat(strips, 2), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


@dataclass(frozen=True, kw_only=True)
class Decode(Attention):
    """One query for each sequence, against caches of capacity `length` that are partly filled."""

    mask: str = "padding"
    described: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask != "padding" or self.train:
            raise ValueError("decoding takes only the padding mask, and does not train")

    @property
    def sizes(self) -> tuple[int, int, int]:
        return *super().sizes[:2], 1

    def peers(self) -> dict[str, Provider]:
        peers = super().peers() | {"folded": Provider(self.folded())}
        if self.sizes[0] == 1:
            peers["flash"] = peers["flash"]._replace(forward=self.sliced())
        return peers

    def folded(self) -> Callable[[Inputs], Tensor]:
        """SDPA with a KV head's query heads as the rows of one query, so that the cache is read once."""
        mask = self.additive()

        def forward(x: Inputs) -> Tensor:
            q = x.q.reshape(x.q.size(0), x.k.size(1), -1, self.head_dim)
            return F.scaled_dot_product_attention(q, x.k, x.v, mask(x), self.dropout).reshape(x.q.shape)

        return forward

    def sliced(self) -> Callable[[Inputs], Tensor]:
        """A lone sequence needs no mask: the host knows its length and can cut the cache there."""
        filled = functools.cache(lambda x: [t[:, :, : int(x.pattern.lengths)] for t in (x.k, x.v)])
        sdpa = functools.partial(F.scaled_dot_product_attention, dropout_p=self.dropout, enable_gqa=True)
        return lambda x: sdpa(x.q, *filled(x))

    def varlen(self) -> Callable[[Inputs], Tensor]:
        @functools.cache
        def packed(x: Inputs) -> tuple[Tensor, ...]:
            rows = torch.arange(x.q.size(0) + 1, dtype=torch.int32, device=x.q.device)
            return *(t.transpose(1, 2).flatten(0, 1) for t in (x.q, x.k, x.v)), rows, rows * self.length

        def forward(x: Inputs) -> Tensor:
            q, k, v, queries, keys = packed(x)
            out = varlen_attention(q, k, v, queries, keys, (1, self.length), self.dropout, seqused_k=x.pattern.lengths)
            return out.reshape(x.q.shape)

        return forward
