"""Attention, feed-forward and experts, and the blocks and stack made of them.

Each branch can run two ways. `fused` reads its children's weights and leaves the last bias to the next norm's kernel.
`forward` calls the children, and runs when one of them has hooks or was replaced, as LoRA and sharding do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer import sublayers
from fusedformer.kernels.arguments import autocast, autocast_dtype
from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.feedforward.api import experts, linear
from fusedformer.kernels.feedforward.pytorch import ACTIVATIONS
from fusedformer.kernels.rotary.api import rotary, rotary_into_cache
from fusedformer.sublayers import LINEARS, NORMS, Dense, Norm, Stream, has_global_hooks, is_plain

from .cache import Cache
from .config import Config
from .layout import Layout
from .positions import Positions

Update = tuple[Tensor, Tensor | None]  # a branch's output, and the bias still to be added to it


class Context:
    """What all layers share during one call. Not a tuple: FSDP would cast the float32 tensors inside one."""

    def __init__(
        self, stack: "Stack", layout: Layout, source: Layout | None, cache: Cache | None, weights: list[Tensor] | None
    ) -> None:
        config, device, lengths = stack.config, layout.positions.device, layout.cached_lengths
        self.layout, self.source, self.cache, self.cross_weights = layout, source, cache, weights
        self.dropout = self.embedding_dropout = self.attention_dropout = 0.0
        if stack.training and not layout.generating:
            self.dropout, self.attention_dropout = config.dropout, config.attention_dropout
            self.embedding_dropout = config.dropout if config.embedding_dropout is None else config.embedding_dropout
        self.inv_freq = stack.positions.rates(device) if config.positions == "rotary" else None
        self.slopes = stack.positions.rates(device) if config.positions == "alibi" else None

        queries = layout.positions.shape[-1]
        window = None if config.window is None else (config.window - 1, config.window - 1)
        if cache is not None and lengths is not None:
            self.mask = Mask(stack.causal, window, layout.positions[:, 0], lengths).plan(1, cache.own.shape[4])
        else:
            self.mask = Mask(stack.causal, window, cu_seqlens=layout.cu_seqlens).plan(queries, queries)
        if source is not None:
            keys = source.positions.shape[-1] if cache is None or lengths is None else cache.memory.shape[4]
            mask = Mask(key_lengths=source.cached_lengths, cu_seqlens=layout.cu_seqlens, cu_seqlens_k=source.cu_seqlens)
            self.memory_mask = mask.plan(queries, keys)


def project(layer: nn.Module, x: Tensor) -> Tensor:
    return linear(x, *Dense.of(layer)) if is_plain(layer, LINEARS) and not has_global_hooks() else layer(x)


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
        return project(self.out, self.attend(x, memory, context).flatten(2))

    def fused(self, x: Tensor, memory: Tensor | None, context: Context) -> Update:
        weight, bias = Dense.of(self.out)
        return linear(self.attend(x, memory, context).flatten(2), weight), bias

    def attend(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        """[batch, length, heads, dim]."""
        raise NotImplementedError

    def split(self, projected: Tensor, *heads: int) -> tuple[Tensor, ...]:
        """Views [batch, heads, length, dim] of one projection."""
        return projected.unflatten(2, (sum(heads), self.dim)).transpose(1, 2).split_with_sizes(heads, 1)


class SelfAttention(Attention):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.qkv = _linear(config.d_model, (self.heads + 2 * self.kv_heads) * self.dim, config.bias)

    def attend(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        qkv, layout, inv_freq = project(self.qkv, x), context.layout, context.inv_freq
        options: dict[str, Any] = {"dropout_p": context.attention_dropout, "alibi_slopes": context.slopes}
        if context.cache is None and inv_freq is None and self.heads == self.kv_heads:
            return self_attention(qkv.unflatten(2, (3, self.heads, self.dim)), context.mask, **options)
        q, k, v = self.split(qkv, self.heads, self.kv_heads, self.kv_heads)
        if context.cache is not None:
            keys, values = context.cache.own[self.layer].unbind()
            q, k = rotary_into_cache(
                q, k, v, layout.positions, keys, values, inv_freq=inv_freq, sequences=layout.sequences
            )
            if layout.cached_lengths is not None:
                k, v = keys, values
        elif inv_freq is not None:
            q, k = rotary(q, k, layout.positions, inv_freq=inv_freq)
        return attention(q, k, v, context.mask, **options).transpose(1, 2)


class CrossAttention(Attention):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.q = _linear(config.d_model, self.heads * self.dim, config.bias)
        self.kv = _linear(config.d_model, 2 * self.kv_heads * self.dim, config.bias)

    def attend(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        (q,), source = self.split(project(self.q, x), self.heads), context.source
        cached: Any = None if context.cache is None else context.cache.memory[self.layer].unbind()
        if memory is None or source is None:  # a step: the prefill left them in the cache
            k, v = cached
        else:
            k, v = self.split(project(self.kv, memory), self.kv_heads, self.kv_heads)
            if cached is not None:
                rotary_into_cache(k, k, v, source.positions, *cached, inv_freq=None, sequences=source.sequences)
        weights = context.cross_weights
        out = attention(
            q, k, v, context.memory_mask, dropout_p=context.attention_dropout, return_weights=weights is not None
        )
        if weights is not None:
            out, layer_weights = out
            weights.append(layer_weights)
        return out.transpose(1, 2)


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

    def fused(self, x: Tensor, memory: Tensor | None, context: Context) -> Update:
        gate = None if self.gate is None else Dense.of(self.gate)
        weights = sublayers.FeedForward(Dense.of(self.up), Dense.of(self.out), self.activation, gate=gate)
        return sublayers.transform(x, weights, with_bias=False), weights.out.bias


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
        scores = project(self.router, x)
        shares, chosen = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).topk(self.choices)
        if self.choices > 1:  # a lone share scaled to 1 would leave the router without a gradient
            shares = shares / shares.sum(-1, keepdim=True)
        return experts(x, chosen, shares, self.up, self.out, w_gate=self.gate, activation=self.activation)

    def fused(self, x: Tensor, memory: Tensor | None, context: Context) -> Update:
        return self.forward(x, memory, context), None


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
        for module, branch in self.branches():
            norm = Norm.of(module)
            update, bias = branch.fused(stream.read(norm if self.norm_first else None), memory, context)
            stream.add(update, bias, context.dropout)
            if not self.norm_first:
                stream.normalize(norm)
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
        if _is_readable(self.norm, NORMS) and not has_global_hooks():
            return stream.result(Norm.of(self.norm))
        return self.norm(stream.result())


_BRANCHES = (SelfAttention, CrossAttention, FeedForward, Experts)
_KINDS = (*LINEARS, *NORMS, *_BRANCHES, Block, Stack, Positions, nn.Embedding, nn.ModuleList)


def has_plain_children(module: nn.Module) -> bool:
    """Whether reading the weights of everything below `module` is the same as calling it."""
    return not has_global_hooks() and all(_is_readable(child, _KINDS) for child in list(module.modules())[1:])


def _is_readable(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    return is_plain(module, kinds) and not (type(module) is nn.RMSNorm and module.eps is None)
