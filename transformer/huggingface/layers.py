"""Runs a layer from its layout, with each residual, dropout and norm in one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.huggingface import NAME
from fusedformer.huggingface.attention import read_mask
from fusedformer.huggingface.children import Reader
from fusedformer.huggingface.layouts import Attend, Layer, Mlp, RmsNorm
from fusedformer.kernels.arguments import autocast, autocast_dtype
from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.feedforward.api import linear
from fusedformer.kernels.tape.api import taped
from fusedformer.plain import why_not_plain
from fusedformer.sublayers import NORMS, Dense, Norm, Stream, Sublayer, Update, apply_sublayers, one_draw_for, weight_of


class Source(NamedTuple):
    """What one attention attends to. A layer has a list of them: its self-attention's, then its cross-attention's."""

    memory: Tensor | None
    mask: Any
    bias: Tensor | None = None


class Heads(NamedTuple):
    """An attention module's weights and settings."""

    cross: bool
    q: Dense
    k: Dense
    v: Dense
    out: Dense
    heads: int
    scale: float
    causal: bool  # where there is no mask
    dropout_p: float

    def update(self, x: Tensor, sources: list[Source]) -> Update:
        memory, mask, bias = sources[int(self.cross)]
        options: Any = {"bias": bias, "scale": self.scale, "dropout_p": self.dropout_p}
        if memory is None:
            qkv = linear(x, *_stacked(self.q, self.k, self.v)).unflatten(2, (3, self.heads, -1))
            out = self_attention(qkv, mask, **options)
        else:
            memory = autocast(memory, autocast_dtype(memory))  # once for keys and values
            q, k, v = (
                linear(tokens, *dense).unflatten(2, (self.heads, -1)).transpose(1, 2)
                for tokens, dense in ((x, self.q), (memory, self.k), (memory, self.v))
            )
            out = attention(q, k, v, mask, **options).transpose(1, 2)
        return linear(out.flatten(2), self.out.weight), self.out.bias


class Call(NamedTuple):
    """An attention module that has to be called."""

    cross: bool
    layout: Attend
    module: Any
    out: Dense | None  # None where the call includes it
    keywords: dict[str, Any]

    def update(self, x: Tensor, sources: list[Source]) -> Update:
        """A bias that the module makes is left in its source."""
        memory, mask, bias = source = sources[int(self.cross)]
        keywords = {**self.keywords, self.layout.mask: mask}
        if self.cross:
            keywords[self.layout.memory] = memory if memory is None else autocast(memory, autocast_dtype(memory))
        relative = vars(self.module).get("has_relative_attention_bias")  # None outside T5
        if relative is None:
            x = self.module(x, **keywords)[0]
        elif relative or bias is not None:
            x, bias = self.module(x, position_bias=bias, **keywords)[:2]
            sources[int(self.cross)] = source._replace(bias=bias)
        else:  # given None, it would make [1, heads, L, S] zeros for the kernel to read
            x = self.module(x, position_bias=x.new_zeros(0), **keywords)[0]
        return (x, None) if self.out is None else (linear(x, self.out.weight), self.out.bias)


def has_cache(keywords: dict[str, Any]) -> bool:
    return keywords.get("cache") is not None or keywords.get("past_key_values") is not None


def read_layer(
    layer: nn.Module, layout: Layer, has_memory: bool, keywords: dict[str, Any]
) -> tuple[list[Sublayer], str]:
    """The layer's sublayers, or the reason why its own forward has to run."""
    reader, sublayers = Reader(layer), []
    for branch, dropout, norm in layout.steps:
        if isinstance(branch, Mlp):
            weights = reader.mlp(branch)
        elif has_memory or not branch.memory:
            weights = _read_heads(reader, layer, branch, keywords)
        else:
            continue
        sublayers.append(Sublayer(weights, reader.rate(dropout), _read_norm(reader, norm)))
    if vars(layer).get("chunk_size_feed_forward"):
        reader.refuse("chunk_size_feed_forward", "is set")
    return sublayers, reader.obstacle


def _read_heads(reader: Reader, layer: nn.Module, layout: Attend, keywords: dict[str, Any]) -> Any:
    module = reader.child(layout.module)
    config = getattr(module, "config", None)
    if config is None or config._attn_implementation != NAME:
        reader.refuse(layout.module, f'does not use attn_implementation="{NAME}"')
        return None
    out = None if layout.out.startswith(f"{layout.module}.") else reader.dense(layout.out)
    if not has_cache(keywords):
        inside = Reader(layer)  # an adapter in here costs the rest of the layer nothing
        q, k, v, own_out = [inside.dense(path) for path in (*layout.qkv, layout.out)]
        dropout_p = inside.rate(layout.inner)
        if not inside.obstacle:
            heads = getattr(module, layout.heads)
            return Heads(bool(layout.memory), q, k, v, own_out, heads, module.scaling, module.is_causal, dropout_p)
    return Call(bool(layout.memory), layout, module, out, keywords)


def _read_norm(reader: Reader, path: str) -> Any:
    module = reader.child(path)
    layout = getattr(type(module), "layout", None)
    reader.refuse(path, why_not_plain(module, (type(module),) if isinstance(layout, RmsNorm) else NORMS))
    if reader.obstacle:
        return None
    if layout is None:
        return Norm.of(module)
    return Norm(weight_of(module, "weight"), None, getattr(module, layout.eps), "rms")


def run_layer(
    sublayers: list[Sublayer], layout: Layer, x: Tensor, own: Source, cross: Source, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The layer's result, and the bias that its self-attention used."""
    sources, calls = [own, cross], False
    for branch, _, _ in sublayers:
        if isinstance(branch, Heads):
            memory, mask, bias = sources[int(branch.cross)]
            sources[int(branch.cross)] = Source(
                memory, *read_mask(mask, keywords.get("is_causal", branch.causal), bias)
            )
        calls = calls or isinstance(branch, Call)
    # Without calls there are tensors and plain values only, so a tape can replay the whole layer.
    sources = sources[: len(sublayers) - 1]
    x = (_run if calls else _replayed)(x, layout.norm_first, sublayers, sources)
    if layout.clamps and x.dtype == torch.float16:
        limit = torch.finfo(x.dtype).max - 1000
        x = x.clamp(-limit, limit)
    return x, sources[0].bias if isinstance(sublayers[0].branch, Call) else own.bias


def _run(x: Tensor, norm_first: bool, sublayers: list[Sublayer], sources: list[Source]) -> Tensor:
    stream = Stream(x)
    apply_sublayers(stream, norm_first, sublayers, sources, ends_bare=norm_first)
    return stream.result()


@taped
def _replayed(x: Tensor, norm_first: bool, sublayers: list[Sublayer], sources: list[Source]) -> Tensor:
    with one_draw_for(sublayers):
        return _run(x, norm_first, sublayers, sources)


def _stacked(*parts: Dense) -> Dense:
    """Copying the three weights together costs less than two more products, and their two sums in the backward."""
    weight = torch.cat([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Dense(weight)
    return Dense(weight, torch.cat([w.new_zeros(w.shape[0]) if b is None else b for w, b in parts]))
