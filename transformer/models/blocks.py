"""Attention, feed-forward and experts, and the blocks and stack made of them.

Each branch can run two ways. `read` gives its children's weights as plain data, on which a whole block runs fused.
`forward` calls the children, and runs when one of them has hooks or was replaced, as LoRA and sharding do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer import sublayers
from fusedformer.kernels.arguments import autocast, autocast_dtype
from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.feedforward.api import experts, linear
from fusedformer.kernels.feedforward.pytorch import ACTIVATIONS
from fusedformer.kernels.rotary.api import rotary, rotary_into_cache
from fusedformer.plain import has_global_hooks, is_plain, why_not_plain
from fusedformer.sublayers import (
    LINEARS,
    Dense,
    Norm,
    Stream,
    Sublayer,
    Update,
    replay_sublayers,
    why_norm_is_called,
)

from .cache import Cache
from .config import Config
from .layout import Layout
from .positions import Positions

Projection = Dense | nn.Module


class Scope(NamedTuple):
    """What one attention needs beside its weights and inputs."""

    mask: MaskPlan
    keys: Layout  # of the tokens that give keys and values
    dropout_p: float
    inv_freq: Tensor | None = None
    slopes: Tensor | None = None
    keep_weights: Callable[[Tensor], None] | None = None


class Context:
    """What all layers share during one call. Not a tuple: FSDP would cast the float32 tensors inside one."""

    def __init__(
        self, stack: "Stack", layout: Layout, source: Layout | None, cache: Cache | None, weights: list[Tensor] | None
    ) -> None:
        config, device, lengths = stack.config, layout.positions.device, layout.cached_lengths
        self.cache = cache
        self.dropout = self.embedding_dropout = attention_dropout = 0.0
        if stack.training and not layout.generating:
            self.dropout, attention_dropout = config.dropout, config.attention_dropout
            self.embedding_dropout = config.dropout if config.embedding_dropout is None else config.embedding_dropout
        inv_freq = stack.positions.rates(device) if config.positions == "rotary" else None
        slopes = stack.positions.rates(device) if config.positions == "alibi" else None

        queries = layout.positions.shape[-1]
        window = None if config.window is None else (config.window - 1, config.window - 1)
        if cache is not None and lengths is not None:
            plan = Mask(stack.causal, window, layout.positions[:, 0], lengths).plan(1, cache.own.shape[4])
        else:
            plan = Mask(stack.causal, window, cu_seqlens=layout.cu_seqlens).plan(queries, queries)
        self.own = Scope(plan, layout, attention_dropout, inv_freq, slopes)
        if source is not None:
            keys = source.positions.shape[-1] if cache is None or lengths is None else cache.memory.shape[4]
            mask = Mask(key_lengths=source.cached_lengths, cu_seqlens=layout.cu_seqlens, cu_seqlens_k=source.cu_seqlens)
            keep = None if weights is None else lambda layer_weights: weights.append(layer_weights)
            self.cross = Scope(mask.plan(queries, keys), source, attention_dropout, keep_weights=keep)


def project(layer: Projection, x: Tensor) -> Tensor:
    if isinstance(layer, Dense):
        return linear(x, *layer)
    return linear(x, *Dense.of(layer)) if is_plain(layer, LINEARS) and not has_global_hooks() else layer(x)


class _Heads(NamedTuple):
    """One attention: self-attention if `kv` is None, and then `q` projects to all three."""

    q: Projection
    kv: Projection | None
    out: Any
    heads: int
    kv_heads: int
    dim: int
    scope: Scope
    cache: Tensor | None  # [keys and values, batch, kv heads, capacity, dim]

    def update(self, x: Tensor, memory: Tensor | None) -> Update:
        return linear(self.attend(x, memory), self.out.weight), self.out.bias

    def attend(self, x: Tensor, memory: Tensor | None) -> Tensor:
        projected = project(self.q, x)
        return (self.to_itself(projected) if self.kv is None else self.to_memory(projected, memory)).flatten(2)

    def split(self, projected: Tensor, *heads: int) -> tuple[Tensor, ...]:
        """Views [batch, heads, length, dim] of one projection."""
        return projected.unflatten(2, (sum(heads), self.dim)).transpose(1, 2).split_with_sizes(heads, 1)

    def to_itself(self, qkv: Tensor) -> Tensor:
        mask, layout, dropout_p, inv_freq, slopes, _ = self.scope
        options: dict[str, Any] = {"dropout_p": dropout_p, "alibi_slopes": slopes}
        if self.cache is None and inv_freq is None and self.heads == self.kv_heads:
            return self_attention(qkv.unflatten(2, (3, self.heads, self.dim)), mask, **options)
        q, k, v = self.split(qkv, self.heads, self.kv_heads, self.kv_heads)
        if self.cache is not None:
            keys, values = self.cache.unbind()
            q, k = rotary_into_cache(
                q, k, v, layout.positions, keys, values, inv_freq=inv_freq, sequences=layout.sequences
            )
            if layout.cached_lengths is not None:
                k, v = keys, values
        elif inv_freq is not None:
            q, k = rotary(q, k, layout.positions, inv_freq=inv_freq)
        return attention(q, k, v, mask, **options).transpose(1, 2)

    def to_memory(self, projected: Tensor, memory: Tensor | None) -> Tensor:
        (q,), (mask, source, dropout_p, _, _, keep_weights) = self.split(projected, self.heads), self.scope
        cached: Any = None if self.cache is None else self.cache.unbind()
        if memory is None or self.kv is None:  # a step: the prefill left them in the cache
            k, v = cached
        else:
            k, v = self.split(project(self.kv, memory), self.kv_heads, self.kv_heads)
            if cached is not None:
                rotary_into_cache(k, k, v, source.positions, *cached, inv_freq=None, sequences=source.sequences)
        out = attention(q, k, v, mask, dropout_p=dropout_p, return_weights=keep_weights is not None)
        if keep_weights is not None:
            out, weights = out
            keep_weights(weights)
        return out.transpose(1, 2)


class _Mixture(NamedTuple):
    router: Projection
    up: Tensor
    gate: Tensor | None
    out: Tensor
    activation: str
    choices: int

    def update(self, x: Tensor, memory: Tensor | None) -> Update:
        scores = project(self.router, x)
        shares, chosen = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).topk(self.choices)
        if self.choices > 1:  # a lone share scaled to 1 would leave the router without a gradient
            shares = shares / shares.sum(-1, keepdim=True)
        return experts(x, chosen, shares, self.up, self.out, w_gate=self.gate, activation=self.activation), None


def _as_it_is(module: nn.Module) -> Projection:
    return module


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _norm(config: Config) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.d_model, config.norm_eps)
    return nn.LayerNorm(config.d_model, config.norm_eps, bias=config.bias)


class Attention(nn.Module):
    """The part that self- and cross-attention share. `layer` says which entry of the cache is theirs."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.kv_heads, self.dim = layer, config.num_heads, config.kv_heads, config.dim
        self.out = _linear(self.heads * self.dim, config.d_model, config.bias)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        return project(self.out, self.read(context, _as_it_is).attend(x, memory))

    def read(self, context: Context, of: Callable[[nn.Module], Projection] = Dense.of) -> _Heads:
        raise NotImplementedError


class SelfAttention(Attention):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.qkv = _linear(config.d_model, (self.heads + 2 * self.kv_heads) * self.dim, config.bias)

    def read(self, context: Context, of: Callable[[nn.Module], Projection] = Dense.of) -> _Heads:
        cache = None if context.cache is None else context.cache.own[self.layer]
        return _Heads(of(self.qkv), None, of(self.out), self.heads, self.kv_heads, self.dim, context.own, cache)


class CrossAttention(Attention):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.q = _linear(config.d_model, self.heads * self.dim, config.bias)
        self.kv = _linear(config.d_model, 2 * self.kv_heads * self.dim, config.bias)

    def read(self, context: Context, of: Callable[[nn.Module], Projection] = Dense.of) -> _Heads:
        cache = None if context.cache is None else context.cache.memory[self.layer]
        return _Heads(of(self.q), of(self.kv), of(self.out), self.heads, self.kv_heads, self.dim, context.cross, cache)


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = _linear(config.d_model, config.d_ff, config.bias)
        self.gate = _linear(config.d_model, config.d_ff, config.bias) if config.gated else None
        self.out = _linear(config.d_ff, config.d_model, config.bias)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        return self.out(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))

    def read(self, context: Context) -> sublayers.FeedForward:
        gate = None if self.gate is None else Dense.of(self.gate)
        return sublayers.FeedForward(Dense.of(self.up), Dense.of(self.out), self.activation, gate=gate)


class Experts(nn.Module):
    """Sends each token to the experts that the router scores highest. No token is dropped."""

    def __init__(self, config: Config, count: int) -> None:
        super().__init__()
        self.activation, self.choices = config.activation, config.experts_per_token
        self.router = nn.Linear(config.d_model, count, bias=False)

        def stacked(outputs: int, inputs: int) -> nn.Parameter:  # each expert starts as an `nn.Linear` does
            return nn.Parameter(torch.empty(count, outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))

        self.up = stacked(config.d_ff, config.d_model)
        self.gate = stacked(config.d_ff, config.d_model) if config.gated else None
        self.out = stacked(config.d_model, config.d_ff)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        return self.read(context, _as_it_is).update(x, memory)[0]

    def read(self, context: Context, of: Callable[[nn.Module], Projection] = Dense.of) -> _Mixture:
        return _Mixture(of(self.router), self.up, self.gate, self.out, self.activation, self.choices)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int, cross: bool) -> None:
        super().__init__()
        self.norm_first, self.cross = config.norm_first, cross
        self.attention_norm, self.attention = _norm(config), SelfAttention(config, layer)
        if cross:
            self.cross_attention_norm, self.cross_attention = _norm(config), CrossAttention(config, layer)
        self.feed_forward_norm = _norm(config)
        self.feed_forward = FeedForward(config) if config.num_experts is None else Experts(config, config.num_experts)

    def branches(self) -> list[tuple[nn.Module, Any]]:
        cross = [(self.cross_attention_norm, self.cross_attention)] if self.cross else []
        return [(self.attention_norm, self.attention), *cross, (self.feed_forward_norm, self.feed_forward)]

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        if has_plain_children(self):
            return self.fused(Stream(x), memory, context).result()
        for norm, branch in self.branches():
            update = branch(norm(x) if self.norm_first else x, memory, context)
            x = x + F.dropout(update, context.dropout)
            x = x if self.norm_first else norm(x)
        return x

    def fused(self, stream: Stream, memory: Tensor | None, context: Context) -> Stream:
        parts = [Sublayer(branch.read(context), context.dropout, Norm.of(norm)) for norm, branch in self.branches()]
        replay_sublayers(stream, self.norm_first, parts, memory)
        return stream


class Stack(nn.Module):
    """Positions, blocks and, for pre-norm, the last norm: from embeddings to hidden states."""

    def __init__(self, config: Config, layers: int, causal: bool, cross: bool = False) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.positions = Positions(config)
        self.blocks = nn.ModuleList(Block(config, layer, cross) for layer in range(layers))
        self.norm = _norm(config) if config.norm_first else None

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        memory: Tensor | None = None,
        source: Layout | None = None,
        cache: Cache | None = None,
        cross_weights: list[Tensor] | None = None,
    ) -> Tensor:
        """`source` is the layout of `memory`. `cross_weights` collects each layer's cross-attention."""
        context = Context(self, layout, source, cache, cross_weights)
        x = self.positions(x, layout.positions)
        stream = Stream(F.dropout(x, context.embedding_dropout) if context.embedding_dropout else x)
        if memory is not None:
            memory = autocast(memory, autocast_dtype(memory))  # once for all layers
        block: Any
        for block in self.blocks:
            if is_plain(block, (Block,)) and has_plain_children(block):
                block.fused(stream, memory, context)
            else:
                stream = Stream(block(stream.result(), memory, context))
        if self.norm is None:
            return stream.result()
        if not why_norm_is_called(self.norm) and not has_global_hooks():
            return stream.result(Norm.of(self.norm))
        return self.norm(stream.result())


_BRANCHES = (SelfAttention, CrossAttention, FeedForward, Experts)
# The classes that each module's children may have, apart from its norms.
_CHILDREN: dict[type, tuple[type, ...]] = {
    **dict.fromkeys(_BRANCHES, LINEARS),
    Block: _BRANCHES,
    nn.ModuleList: (Block,),
    Stack: (Positions, nn.ModuleList),
    Positions: (nn.Embedding,),
}
_OF_A_MODEL = (nn.Embedding, Stack, *LINEARS)


def has_plain_children(module: nn.Module) -> bool:
    """Whether reading the weights of everything below `module` is the same as calling it."""
    return not has_global_hooks() and _are_readable(module, {})


def _are_readable(module: Any, unpatched: dict[type, Any]) -> bool:
    kinds = _CHILDREN.get(type(module)) or (_BRANCHES if isinstance(module, Block) else _OF_A_MODEL)
    for name, child in module._modules.items():
        if child is None:
            continue
        if why_norm_is_called(child, unpatched) if name.endswith("norm") else why_not_plain(child, kinds, unpatched):
            return False
        if child._modules and not _are_readable(child, unpatched):
            return False
    return True
