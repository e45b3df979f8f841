"""Runs a layer from its layout, with each residual, dropout and norm in one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.huggingface import NAME
from fusedformer.huggingface.attention import read_mask
from fusedformer.huggingface.children import Reader
from fusedformer.huggingface.layouts import Attend, Layer, Mlp, RmsNorm
from fusedformer.kernels.arguments import autocast, autocast_dtype
from fusedformer.kernels.attention.api import self_attention
from fusedformer.kernels.feedforward.api import linear
from fusedformer.sublayers import NORMS, Dense, FeedForward, Norm, Stream, transform, weight_of, why_not_plain


class Heads(NamedTuple):
    layout: Attend
    module: Any
    qkv: list[Dense] | None  # None where `module` has to be called
    out: Dense | None  # None where that call includes it
    dropout_p: float


class Sublayer(NamedTuple):
    branch: Heads | FeedForward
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
        elif branch.qkv or has_memory:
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
    if layout.qkv and not cached:
        inside = Reader(layer)  # an adapter in here costs only the merged projection
        *qkv, own_out = [inside.dense(path) for path in (*layout.qkv, layout.out)]
        dropout_p = inside.rate(layout.inner)
        if not inside.obstacle:
            return Heads(layout, module, qkv, own_out, dropout_p)
    return Heads(layout, module, None, out, 0.0)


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
    stream, bias = Stream(x), None
    for branch, dropout_p, norm in sublayers:
        x = stream.read(norm if layout.norm_first else None)
        out_bias = None if branch.out is None else branch.out.bias
        if isinstance(branch, FeedForward) and layout.norm_first:  # no norm is left to add the bias
            x, out_bias = transform(x, branch), None
        elif isinstance(branch, FeedForward):
            x = transform(x, branch, with_bias=False)
        elif branch.layout.qkv:
            x, bias = _attend(x, branch, own, keywords)
        else:
            x, _ = _attend(x, branch, cross, keywords)
        stream.add(x, out_bias, dropout_p)
        if not layout.norm_first:
            stream.normalize(norm)
    x = stream.result()
    if layout.clamps and x.dtype == torch.float16:
        limit = torch.finfo(x.dtype).max - 1000
        x = x.clamp(-limit, limit)
    return x, bias


def _attend(x: Tensor, heads: Heads, source: Source, keywords: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    layout, module, qkv, out, dropout_p = heads
    memory, mask, bias = source
    relative = vars(module).get("has_relative_attention_bias")  # None outside T5
    if qkv is None:
        keywords = {**keywords, layout.mask: mask}
        if memory is not None:
            keywords[layout.memory] = autocast(memory, autocast_dtype(memory))  # once for keys and values
        if relative is None:
            x = module(x, **keywords)[0]
        elif relative or bias is not None:
            x, bias = module(x, position_bias=bias, **keywords)[:2]
        else:  # given None, it would make [1, heads, L, S] zeros for the kernel to read
            x = module(x, position_bias=x.new_zeros(0), **keywords)[0]
    else:
        if relative and bias is None:
            bias = module.compute_bias(x.shape[1], x.shape[1], device=x.device)
        plan, scores_bias = read_mask(mask, keywords.get("is_causal", module.is_causal), bias)
        projected = linear(x, *_stacked(qkv)).unflatten(2, (3, getattr(module, layout.heads), -1))
        x = self_attention(projected, plan, bias=scores_bias, scale=module.scaling, dropout_p=dropout_p).flatten(2)
    return (x if out is None else linear(x, out.weight)), bias


def _stacked(parts: list[Dense]) -> Dense:
    """Copying the three weights together costs less than two more products, and their two sums in the backward."""
    weight = torch.cat([part.weight for part in parts])
    if all(part.bias is None for part in parts):
        return Dense(weight)
    return Dense(weight, torch.cat([w.new_zeros(w.shape[0]) if b is None else b for w, b in parts]))
