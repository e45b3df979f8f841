"""Attention, feed-forward and experts, and the blocks and stack made of them.

Each branch can run two ways. `read` gives its children's weights as plain data, on which a whole block runs fused.
`forward` calls the children, and runs when one of them has hooks or was replaced, as sharding does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.generation.prompts import rows_in_ring
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.feedforward.pytorch import ACTIVATIONS
from fusedformer.kernels.moe.api import experts
from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer import attention, weights
from fusedformer.layer.adapters import is_lora
from fusedformer.layer.attention import Source
from fusedformer.layer.loop import Sublayer, run_layer
from fusedformer.layer.plain import has_global_hooks, is_plain, is_quantized, why_not_plain
from fusedformer.layer.quantized import Castable
from fusedformer.layer.residual import Residual
from fusedformer.layer.weights import (
    LINEARS,
    Dense,
    Norm,
    Projection,
    Update,
    project,
    why_linear_is_called,
    why_norm_is_called,
    why_not_one_block,
)

from .cache import Cache, ring_size
from .config import Config
from .layout import Layout
from .linear import GatedLinearAttention
from .positions import Positions


class CallState:
    """What all layers share during one call. Not a tuple: FSDP would cast the float32 tensors inside one."""

    def __init__(self, stack: "Stack", layout: Layout, source: Layout | None, cache: Any, kept: Any) -> None:
        config, device, steps = stack.config, layout.positions.device, layout.cached_lengths is not None
        self.cache, self.causal = cache, stack.causal
        self.dropout = self.embedding_dropout = self.attention_dropout = 0.0
        if stack.training and not layout.generating:
            self.dropout, self.attention_dropout = config.dropout, config.attention_dropout
            self.embedding_dropout = config.dropout if config.embedding_dropout is None else config.embedding_dropout
        queries = layout.positions.shape[-1]
        window = None if config.window is None else (config.window - 1, config.window - 1)
        ring = cache is not None and cache.own.shape[4] == ring_size(config)
        if ring and layout.sequences is not None and layout.cu_seqlens is not None:
            rows = rows_in_ring(layout.sequences, layout.positions, layout.cu_seqlens.diff(), cache.own.shape[4])
            layout = layout._replace(sequences=rows)
        if steps and ring:  # The newest token sees each slot that is filled.
            plan = Mask(key_lengths=layout.cached_lengths).plan(1, cache.own.shape[4])
        elif steps:
            plan = Mask(stack.causal, window, layout.positions[:, 0], layout.cached_lengths).plan(1, cache.own.shape[4])
        else:
            plan = Mask(stack.causal, window, cu_seqlens=layout.cu_seqlens).plan(queries, queries)
        inv_freq = stack.positions.rates(device) if config.positions == "rotary" else None
        slopes = stack.positions.rates(device) if config.positions == "alibi" else None
        self.own = layout.as_source(plan)._replace(inv_freq=inv_freq, alibi_slopes=slopes, ring=ring)
        self.cross = None
        if source is not None:
            mask = Mask(key_lengths=source.cached_lengths, cu_seqlens=layout.cu_seqlens, cu_seqlens_k=source.cu_seqlens)
            plan = mask.plan(queries, cache.memory.shape[4] if steps else source.positions.shape[-1])
            self.cross = source.as_source(plan)._replace(
                keep_weights=None if kept is None else lambda x: kept.append(x)
            )

    def sources(self, memory: Tensor | None) -> list[Source]:
        """The memory travels beside this object, so that checkpointing and FSDP see it."""
        return [self.own] if self.cross is None else [self.own, self.cross._replace(memory=memory)]


class _Mixture(NamedTuple):
    router: Projection
    up: Tensor
    gate: Tensor | None
    out: Tensor
    activation: str
    choices: int

    def update(self, x: Tensor, *unused: Any) -> Update:
        scores = project(self.router, x)
        routing, chosen = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).topk(self.choices)
        if self.choices > 1:  # a lone weight scaled to 1 would leave the router without a gradient
            routing = routing / routing.sum(-1, keepdim=True)
        return experts(x, chosen, routing, self.up, self.out, w_gate=self.gate, activation=self.activation), None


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

    def forward(self, x: Tensor, memory: Tensor | None, state: CallState) -> Tensor:
        branch = self.read(state, _as_it_is)
        return project(self.out, branch.attend(x, state.sources(memory)[int(branch.cross)], []))

    def read(self, state: CallState, of: Callable[[nn.Module], Projection] = Dense.of) -> attention.Attention:
        cross, cache = isinstance(self, CrossAttention), state.cache
        projections = (of(self.q), of(self.kv)) if cross else (of(self.qkv),)  # type: ignore[arg-type]
        cache = None if cache is None else (cache.memory if cross else cache.own)[self.layer]
        sizes = self.heads, self.kv_heads
        return attention.Attention(projections, of(self.out), *sizes, state.attention_dropout, cross, cache=cache)


class SelfAttention(Attention):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.qkv = _linear(config.d_model, (self.heads + 2 * self.kv_heads) * self.dim, config.bias)


class CrossAttention(Attention):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.q = _linear(config.d_model, self.heads * self.dim, config.bias)
        self.kv = _linear(config.d_model, 2 * self.kv_heads * self.dim, config.bias)


class LinearAttention(nn.Module):
    """Self-attention whose cost is linear in length. `layer` says which of the cache's states is its own."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.kv_heads = layer, config.num_heads, config.kv_heads
        self.out = _linear(self.heads * config.dim, config.d_model, config.bias)
        self.qkv = _linear(config.d_model, (self.heads + 2 * self.kv_heads) * config.dim, config.bias)
        self.decay = nn.Linear(config.d_model, self.heads)
        with torch.no_grad():  # The heads start with memories from about 4 tokens to about 512.
            self.decay.bias.copy_(torch.linspace(math.log(4), math.log(512), self.heads))

    def forward(self, x: Tensor, memory: Tensor | None, state: CallState) -> Tensor:
        return project(self.out, self.read(state, _as_it_is).attend(x, state.own))

    def read(self, state: CallState, of: Callable[[nn.Module], Projection] = Dense.of) -> GatedLinearAttention:
        projections = of(self.qkv), of(self.decay), of(self.out)
        states = None if state.cache is None else state.cache.states[self.layer]
        return GatedLinearAttention(*projections, self.heads, self.kv_heads, state.causal, states)


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = _linear(config.d_model, config.d_ff, config.bias)
        self.gate = _linear(config.d_model, config.d_ff, config.bias) if config.gated else None
        self.out = _linear(config.d_ff, config.d_model, config.bias)

    def forward(self, x: Tensor, memory: Tensor | None, state: CallState) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        return self.out(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))

    def read(self, state: CallState) -> weights.FeedForward:
        gate = None if self.gate is None else Dense.of(self.gate)
        return weights.FeedForward(Dense.of(self.up), Dense.of(self.out), self.activation, gate=gate)


class Experts(Castable):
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

    def forward(self, x: Tensor, memory: Tensor | None, state: CallState) -> Tensor:
        return self.read(state, _as_it_is).update(x)[0]

    def read(self, state: CallState, of: Callable[[nn.Module], Projection] = Dense.of) -> _Mixture:
        return _Mixture(of(self.router), self.up, self.gate, self.out, self.activation, self.choices)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int, cross: bool) -> None:
        super().__init__()
        self.norm_first, self.cross = config.norm_first, cross
        *earlier, kind = config.attention_kinds(layer + 1)
        self.attention_norm = _norm(config)
        self.attention = (LinearAttention if kind == "linear" else SelfAttention)(config, earlier.count(kind))
        if cross:
            self.cross_attention_norm, self.cross_attention = _norm(config), CrossAttention(config, layer)
        self.feed_forward_norm = _norm(config)
        self.feed_forward = FeedForward(config) if config.num_experts is None else Experts(config, config.num_experts)

    def branches(self) -> list[tuple[nn.Module, Any]]:
        cross = [(self.cross_attention_norm, self.cross_attention)] if self.cross else []
        return [(self.attention_norm, self.attention), *cross, (self.feed_forward_norm, self.feed_forward)]

    def forward(self, x: Tensor, memory: Tensor | None, state: CallState) -> Tensor:
        if has_plain_children(self):
            return self.fused(Residual(x), memory, state).result()
        for norm, branch in self.branches():
            update = branch(norm(x) if self.norm_first else x, memory, state)
            x = x + F.dropout(update, state.dropout)
            x = x if self.norm_first else norm(x)
        return x

    def fused(self, residual: Residual, memory: Tensor | None, state: CallState) -> Residual:
        parts = [Sublayer(branch.read(state), state.dropout, Norm.of(norm)) for norm, branch in self.branches()]
        run_layer(residual, self.norm_first, parts, state.sources(memory))
        return residual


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
        state = CallState(self, layout, source, cache, cross_weights)
        x = self.positions(x, layout.positions)
        residual = Residual(F.dropout(x, state.embedding_dropout) if state.embedding_dropout else x)
        if memory is not None:
            memory = autocast(memory, autocast_dtype(memory))  # once for all layers
        block: Any
        for block in self.blocks:
            if is_plain(block, (Block,)) and has_plain_children(block):
                block.fused(residual, memory, state)
            else:
                residual = Residual(block(residual.result(), memory, state))
        if self.norm is None:
            return residual.result()
        if not why_norm_is_called(self.norm) and not has_global_hooks():
            return residual.result(Norm.of(self.norm))
        return self.norm(residual.result())


_BRANCHES = (SelfAttention, CrossAttention, LinearAttention, FeedForward, Experts)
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
    for name, child in children_of(module).items():
        if child is None:
            continue
        if kinds is LINEARS and not name.endswith("norm"):  # An adapter's own children are looked at with it.
            if why_linear_is_called(child, unpatched):
                return False
            continue
        if why_norm_is_called(child, unpatched) if name.endswith("norm") else why_not_plain(child, kinds, unpatched):
            return False
        if children_of(child) and not _are_readable(child, unpatched):
            return False
    if type(module) is FeedForward and any(is_quantized(x) or is_lora(x) for x in module.children()):
        return not why_not_one_block(*map(Dense.of, module.children()))
    return True
