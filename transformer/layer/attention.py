"""The attention branch of a layer: projections, rotary positions, the KV cache and attention itself."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.common.dropout import with_seed
from fusedformer.kernels.common.quantized import is_fp8
from fusedformer.kernels.gemm.api import has_few_rows, linear
from fusedformer.kernels.rotary.api import rotary, rotary_into_cache
from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype, needs_grad

from .weights import Dense, Stacked, Update, project, project_each


class Source(NamedTuple):
    """What an attention attends to in one call. A layer is given its self-attention's, then its cross-attention's."""

    mask: Any
    memory: Tensor | None = None  # for cross-attention
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    inv_freq: Tensor | None = None  # for rotary positions
    positions: Any = None  # of the tokens that give keys, for rotary positions and as their slots in the cache
    cache_rows: Tensor | None = None  # of packed tokens
    reads_cache: bool = False  # In a step of generation, all the keys come from the cache.
    keep_weights: Callable[[Tensor], None] | None = None
    relative_bias: Tensor | None = None
    ring: bool = False  # A token's slot in the cache is its position modulo the capacity.


class Attention(NamedTuple):
    projections: Any  # (QKV,), (Q, KV) or (Q, K, V); or Q and KV as one `Stacked`
    out: Any
    heads: int
    kv_heads: int
    dropout_p: float
    cross: bool = False
    batch_first: bool = True
    scale: float | None = None
    cache: Tensor | None = None  # [keys and values, batch, kv heads, capacity, dim]

    def takes_fp8(self) -> bool:
        """Whether everything that reads the branch's input is a weight in FP8."""
        readers = [self.projections] if type(self.projections) is Stacked else self.projections
        return all(isinstance(each, (Dense, Stacked)) and is_fp8(each.weight) for each in readers)

    def update(self, x: Tensor, sources: list[Source], seeds: list[Tensor]) -> Update:
        return linear(self.attend(x, sources[int(self.cross)], seeds), self.out.weight), self.out.bias

    def attend(self, x: Tensor, source: Source, seeds: list[Tensor]) -> Tensor:
        """Up to but not including the output projection."""
        options: Any = {"bias": source.bias, "alibi_slopes": source.alibi_slopes, "scale": self.scale}
        options |= {"dropout_p": with_seed(self.dropout_p, seeds), "relative_bias": source.relative_bias}
        if self.cross:
            q, k, v = self._project_apart(x, source.memory)
        elif len(self.projections) > 1 and not _repay_a_copy(self.projections, x):
            projected = zip(project_each(self.projections, x), (self.heads, self.kv_heads, self.kv_heads), strict=True)
            q, k, v = [self._split(each, heads)[0] for each, heads in projected]
        else:
            qkv = project(self.projections[0] if len(self.projections) == 1 else _concatenate(*self.projections), x)
            if self.cache is None and source.inv_freq is None and self.heads == self.kv_heads:
                out = self_attention(split_heads(qkv, self.batch_first, 3, self.heads), source.mask, **options)
                return merge_heads(out, x, self.batch_first)
            q, k, v = self._split(qkv, self.heads, self.kv_heads, self.kv_heads)
        if self.cache is not None:
            cached: Any = self.cache.unbind()
            rotation: Any = {"inv_freq": source.inv_freq, "sequences": source.cache_rows, "ring": source.ring}
            if not self.cross:
                q, k = rotary_into_cache(q, k, v, source.positions, *cached, **rotation)
            elif source.memory is not None:
                rotary_into_cache(k, k, v, source.positions, *cached, **rotation)
            k, v = cached if source.reads_cache else (k, v)
        elif source.inv_freq is not None:
            q, k = rotary(q, k, source.positions, inv_freq=source.inv_freq)
        out = attention(q, k, v, source.mask, return_weights=source.keep_weights is not None, **options)
        if source.keep_weights is not None:
            out, weights = out
            source.keep_weights(weights)
        return merge_heads(out.transpose(1, 2), x, self.batch_first)

    def _project_apart(self, x: Tensor, memory: Tensor | None) -> tuple[Any, ...]:
        """Without a memory, the keys and values are in the cache already."""
        to_q, *to_kv = self.projections.parts() if type(self.projections) is Stacked else self.projections
        (q,) = self._split(project(to_q, x), self.heads)
        if memory is None:
            return q, None, None
        memory, counts = autocast(memory, autocast_dtype(memory)), [self.kv_heads] * (2 // len(to_kv))
        projected = project_each(to_kv, memory) if len(to_kv) > 1 else [project(to_kv[0], memory)]
        return q, *[part for each in projected for part in self._split(each, *counts)]

    def _split(self, projected: Tensor, *heads: int) -> tuple[Tensor, ...]:
        """Views [batch, heads, length, dim] of one projection."""
        whole = split_heads(projected, self.batch_first, sum(heads))
        parts = whole.split_with_sizes(heads, 2) if len(heads) > 1 else [whole]
        return tuple(part.transpose(1, 2) for part in parts)


def _repay_a_copy(parts: tuple[Dense, ...], x: Tensor) -> bool:
    """Whether copying the three weights together costs less than two more products, and their sums in the backward."""
    weights = [part.weight for part in parts]
    if not all(isinstance(weight, Tensor) for weight in weights):
        return False
    if needs_grad(x, *weights):  # The copy of a frozen weight would be saved, and could get a gradient.
        return all(weight.requires_grad for weight in weights)
    return not has_few_rows(x)


def _concatenate(*parts: Dense) -> Dense:
    weight = torch.cat([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Dense(weight)
    return Dense(weight, torch.cat([w.new_zeros(w.shape[0]) if b is None else b for w, b in parts]))


def split_heads(x: Tensor, batch_first: bool, *counts: int) -> Tensor:
    """View [tokens, width], [batch, length, width] or [length, batch, width] as [batch, length, *counts, dim]."""
    shape = (*counts, x.shape[-1] // math.prod(counts))
    if x.dim() == 2:
        return x.view(1, x.shape[0], *shape)
    x = x.view(x.shape[0], x.shape[1], *shape)
    return x if batch_first else x.transpose(0, 1)


def merge_heads(out: Tensor, like: Tensor, batch_first: bool) -> Tensor:
    """Undo `split_heads` on [batch, length, heads, dim]. Attention lays its result out so that this is a view."""
    if len(like.shape) == 2:
        return out.reshape(out.shape[1], out.shape[2] * out.shape[3])
    return (out if batch_first else out.transpose(0, 1)).flatten(2)
