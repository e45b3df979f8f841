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
from fusedformer.sublayers import NORMS, Dense, FeedForward, Norm, Stream, transform, weight_of, why_not_plain


class Heads(NamedTuple):
    """An attention module's weights and settings."""

    cross: bool
    qkv: list[Dense]
    out: Dense
    heads: int
    scale: float
    causal: bool  # where there is no mask
    dropout_p: float


class Call(NamedTuple):
    """An attention module that has to be called."""

    cross: bool
    layout: Attend
    module: Any
    out: Dense | None  # None where the call includes it


class Sublayer(NamedTuple):
    branch: Heads | Call | FeedForward
    dropout_p: float
    norm: Norm


class Source(NamedTuple):
    """What one attention attends to."""

    memory: Tensor | None
    mask: Any
    bias: Tensor | None = None


def read_layer(layer: nn.Module, layout: Layer, has_memory: bool, cached: bool) -> tuple[list[Sublayer], str]:
    """The layer's sublayers, or the reason why its own forward has to run."""
    reader, sublayers = Reader(layer), []
    for branch, dropout, norm in layout.steps:
        if isinstance(branch, Mlp):
            weights = reader.mlp(branch)
        elif has_memory or not branch.memory:
            weights = _read_heads(reader, layer, branch, cached)
        else:
            continue
        sublayers.append(Sublayer(weights, reader.rate(dropout), _read_norm(reader, norm)))
    if vars(layer).get("chunk_size_feed_forward"):
        reader.refuse("chunk_size_feed_forward", "is set")
    return sublayers, reader.obstacle


def _read_heads(reader: Reader, layer: nn.Module, layout: Attend, cached: bool) -> Any:
    module = reader.child(layout.module)
    config = getattr(module, "config", None)
    if config is None or config._attn_implementation != NAME:
        reader.refuse(layout.module, f'does not use attn_implementation="{NAME}"')
        return None
    out = None if layout.out.startswith(f"{layout.module}.") else reader.dense(layout.out)
    if not cached:
        inside = Reader(layer)  # an adapter in here costs the rest of the layer nothing
        *qkv, own_out = [inside.dense(path) for path in (*layout.qkv, layout.out)]
        dropout_p = inside.rate(layout.inner)
        if not inside.obstacle:
            heads = getattr(module, layout.heads)
            return Heads(bool(layout.memory), qkv, own_out, heads, module.scaling, module.is_causal, dropout_p)
    return Call(bool(layout.memory), layout, module, out)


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
    if calls:
        x, bias = _run(sublayers, layout.norm_first, x, sources, keywords)
    else:  # tensors and plain values only, so a tape can replay the whole layer
        x, bias = _replayed(sublayers, layout.norm_first, x, sources[: len(sublayers) - 1], None)
    if layout.clamps and x.dtype == torch.float16:
        limit = torch.finfo(x.dtype).max - 1000
        x = x.clamp(-limit, limit)
    return x, own.bias if bias is None else bias


def _run(
    sublayers: list[Sublayer], norm_first: bool, x: Tensor, sources: list[Source], keywords: Any
) -> tuple[Tensor, Tensor | None]:
    stream, bias = Stream(x), None
    for branch, dropout_p, norm in sublayers:
        x = stream.read(norm if norm_first else None)
        out_bias = None if branch.out is None else branch.out.bias
        if isinstance(branch, FeedForward):  # after a pre-norm layer's last product, no norm is left to add its bias
            x, out_bias = transform(x, branch, with_bias=norm_first), None if norm_first else out_bias
        else:
            memory, mask, scores_bias = sources[int(branch.cross)]
            memory = None if memory is None else autocast(memory, autocast_dtype(memory))  # once for keys and values
            if isinstance(branch, Heads):
                x = _attend(x, branch, Source(memory, mask, scores_bias))
            else:
                x, scores_bias = _call(x, branch, Source(memory, mask, scores_bias), keywords)
                bias = bias if branch.cross else scores_bias
            x = x if branch.out is None else linear(x, branch.out.weight)
        stream.add(x, out_bias, dropout_p)
        if not norm_first:
            stream.normalize(norm)
    return stream.result(), bias


_replayed = taped(_run)


def _attend(x: Tensor, weights: Heads, source: Source) -> Tensor:
    memory, mask, bias = source
    options: Any = {"bias": bias, "scale": weights.scale, "dropout_p": weights.dropout_p}
    if memory is None:
        qkv = linear(x, *_stacked(weights.qkv)).unflatten(2, (3, weights.heads, -1))
        return self_attention(qkv, mask, **options).flatten(2)
    q, k, v = (
        linear(tokens, *dense).unflatten(2, (weights.heads, -1)).transpose(1, 2)
        for tokens, dense in zip((x, memory, memory), weights.qkv, strict=True)
    )
    return attention(q, k, v, mask, **options).transpose(1, 2).flatten(2)


def _call(x: Tensor, call: Call, source: Source, keywords: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    memory, mask, bias = source
    keywords = {**keywords, call.layout.mask: mask}
    if call.cross:
        keywords[call.layout.memory] = memory
    relative = vars(call.module).get("has_relative_attention_bias")  # None outside T5
    if relative is None:
        return call.module(x, **keywords)[0], None
    if relative or bias is not None:
        return call.module(x, position_bias=bias, **keywords)[:2]
    # Given None, it would make [1, heads, L, S] zeros for the kernel to read.
    return call.module(x, position_bias=x.new_zeros(0), **keywords)[0], None


def _stacked(parts: list[Dense]) -> Dense:
    """Copying the three weights together costs less than two more products, and their two sums in the backward."""
    weight = torch.cat([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Dense(weight)
    return Dense(weight, torch.cat([w.new_zeros(w.shape[0]) if b is None else b for w, b in parts]))
