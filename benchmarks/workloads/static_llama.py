"""Llama written for speed in PyTorch: joined projections, a static cache, compiled layers and no host sync."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.benchmarks.workloads.operators import varlen_attention
from fusedformer.benchmarks.workloads.packing import Packing
from fusedformer.benchmarks.workloads.work import compiled, varying

# Takes q, k and v as [batch, length, heads, dim], a layer's cache, and what it needs to know of this step.
Attend = Callable[..., Tensor]


def _folded(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """A KV head's query heads as the rows of one query, so that the cache is read once."""
    return F.scaled_dot_product_attention(q.reshape(*keys.shape[:2], -1, q.size(3)), keys, values, mask)


def _in_step(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
    """All sequences are at the same positions. The cache is [2, batch, KV heads, capacity, dim]."""
    cache[:, :, :, slots] = torch.stack([k, v]).transpose(2, 3)
    if q.size(1) == 1:
        return _folded(q, cache[0], cache[1], mask)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _prefill(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, longest: int) -> Tensor:
    """One row of packed prompts. From here on the cache is [2, batch * capacity, KV heads, dim]."""
    cache[:, slots] = torch.cat([k, v])
    return varlen_attention(q[0], k[0], v[0], starts, starts, (longest, longest), causal=True)


def varlen_step(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, *others: Tensor) -> Tensor:
    """Reads only the keys that each sequence has."""
    cache[:, slots] = torch.stack([k, v])[:, :, 0]
    (queries, keys, lengths, _), longest = others, (1, cache.size(1) // len(q))
    return varlen_attention(q[:, 0], cache[0], cache[1], queries, keys, longest, seqused_k=lengths)


def folded_step(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, *others: Tensor) -> Tensor:
    cache[:, slots] = torch.stack([k, v])[:, :, 0]
    keys, values = cache.unflatten(1, (len(q), -1)).transpose(2, 3)
    return _folded(q, keys, values, others[-1])


def _block(
    x: Tensor, weights: list[Tensor], cos: Tensor, sin: Tensor, eps: float, attend: Attend, *state: Any
) -> Tensor:
    """One layer on [batch, length, width]. `cos` and `sin` are [batch or 1, length, 1, dim]."""
    norm, qkv, out, second_norm, gate_up, down = weights
    dim = cos.size(3)
    projected = F.linear(F.rms_norm(x, norm.shape, norm, eps), qkv).unflatten(2, (-1, dim))
    heads = out.size(1) // dim
    q, k, v = projected.split([heads, *[(projected.size(2) - heads) // 2] * 2], 2)
    q, k = (t * cos + torch.cat([-t[..., dim // 2 :], t[..., : dim // 2]], -1) * sin for t in (q, k))
    x = x + F.linear(attend(q, k, v, *state).reshape(*x.shape[:2], -1), out)
    gate, up = F.linear(F.rms_norm(x, norm.shape, second_norm, eps), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


class StaticLlama:
    def __init__(self, model: Any) -> None:
        self.model, self.layers = model, []
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
            gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            first = [layer.input_layernorm.weight, qkv, attention.o_proj.weight]
            self.layers.append([*first, layer.post_attention_layernorm.weight, gate_up, mlp.down_proj.weight])

    def generate(self, tokens: Tensor, new: int) -> Tensor:
        """After prompts of one length."""
        config, (batch, length) = self.model.config, tokens.shape
        slots, cos, sin, visible = self._tables(length + new)
        caches = self._caches(batch, config.num_key_value_heads, len(slots), config.head_dim)
        chosen, first = [], 0
        for last in range(length, length + new):
            state = slots[first:last].clone(), visible[None, None, last - 1 : last]
            x = self._layers(tokens, cos[None, first:last], sin[None, first:last], _in_step, caches, *state)
            tokens, first = self._choose(x[:, -1:]), last
            chosen.append(tokens)
        return torch.cat(chosen, 1)

    def generate_packed(self, tokens: Tensor, packing: Packing, new: int, step: Attend) -> Tensor:
        """After prompts that are padded on the left, whose padding is never computed."""
        config, (places, starts, batch, length) = self.model.config, packing
        slots, cos, sin, visible = self._tables(length + new)
        caches = self._caches(batch * len(slots), config.num_key_value_heads, config.head_dim)
        rows, lengths = torch.arange(batch + 1, dtype=torch.int32, device=tokens.device), starts.diff()
        firsts, sequences = rows * len(slots), places // length
        positions = (places % length - (length - lengths)[sequences])[None]
        state = varying(firsts[sequences] + positions[0]), starts, length
        rotary = varying(cos[positions], 1), varying(sin[positions], 1)
        x = self._layers(packing.pack(tokens)[None], *rotary, _prefill, caches, *state)
        chosen = [self._choose(x[0, starts[1:] - 1, None])]
        for _ in range(new - 1):
            positions, lengths = lengths[:, None], lengths + 1
            others = (firsts[:-1] + positions[:, 0]).long(), rows, firsts, lengths, visible[positions[:, None]]
            chosen.append(self._choose(self._layers(chosen[-1], cos[positions], sin[positions], step, caches, *others)))
        return torch.cat(chosen, 1)

    def _tables(self, positions: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each slot of a cache: its index, its cos and sin as [1, dim], and the additive mask of its query."""
        zero = self.model.model.norm.weight.new_zeros(())
        slots = torch.arange(-(-positions // 16) * 16, device=zero.device)  # SDPA copies an unaligned mask
        cos, sin = (table[0, :, None] for table in self.model.model.rotary_emb(zero, slots[None]))
        return slots, cos, sin, torch.where(slots <= slots[:, None], zero, -torch.inf)

    def _caches(self, *shape: int) -> list[Tensor]:
        return [self.model.model.norm.weight.new_zeros(2, *shape) for _ in self.layers]

    def _layers(
        self, tokens: Tensor, cos: Tensor, sin: Tensor, attend: Attend, caches: list[Tensor], *state: Any
    ) -> Tensor:
        x, eps = self.model.model.embed_tokens(tokens), self.model.config.rms_norm_eps
        for weights, cache in zip(self.layers, caches, strict=True):
            x = compiled(_block)(
                varying(x, 1) if attend is _prefill else x, weights, cos, sin, eps, attend, cache, *state
            )
        return x

    def _choose(self, x: Tensor) -> Tensor:
        norm = self.model.model.norm.weight
        return self.model.lm_head(F.rms_norm(x, norm.shape, norm, self.model.config.rms_norm_eps)).argmax(-1)
