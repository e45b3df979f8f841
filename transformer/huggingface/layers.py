"""Runs a layer from its layout, with each residual, dropout and norm in one kernel."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.huggingface.attention import CAUSAL, hides_finitely, is_causal_by_default, is_table, read_mask
from fusedformer.huggingface.compat import attention_of
from fusedformer.huggingface.layouts import Attend, Layer
from fusedformer.huggingface.masks import PlannedMask
from fusedformer.huggingface.names import NAME, NAMES
from fusedformer.huggingface.packed import CACHES
from fusedformer.huggingface.stock import why_attention_is_stock
from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype
from fusedformer.layer import loop
from fusedformer.layer.attention import Attention, Source
from fusedformer.layer.loop import Sublayer
from fusedformer.layer.patches import patched_function, why_patched
from fusedformer.layer.plain import why_not_plain
from fusedformer.layer.residual import Residual
from fusedformer.layer.weights import Dense, Norm, Update, weight_of, why_norm_is_called
from fusedformer.traced.blocks import FusedNorm
from fusedformer.traced.children import Reader
from fusedformer.traced.patterns import Mlp


class Call(NamedTuple):
    """An attention module that has to be called."""

    cross: bool
    layout: Attend
    module: Any
    out: Dense | None  # None where the call includes it
    keywords: dict[str, Any]

    def update(self, x: Tensor, sources: list[Source], seeds: list[Tensor]) -> Update:
        """A bias that the module makes is left in its source."""
        source = sources[int(self.cross)]
        memory, bias, keywords = source.memory, source.bias, {**self.keywords, self.layout.mask: source.mask}
        if self.cross:
            keywords[self.layout.memory] = memory if memory is None else autocast(memory, autocast_dtype(memory))
        if "has_relative_attention_bias" in vars(self.module):  # T5
            x, bias, *_ = self.module(x, position_bias=bias, **keywords)
            sources[int(self.cross)] = source._replace(bias=bias)
        else:
            x = self.module(x, **keywords)[0]
        return (x, None) if self.out is None else (linear(x, self.out.weight), self.out.bias)


def has_cache(keywords: dict[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in CACHES)


def read_layer(
    layer: Any, layout: Layer, x: Tensor | None, sources: list[Source], keywords: dict[str, Any]
) -> tuple[list[Sublayer], str]:
    """The layer's sublayers, or the reason why its own forward has to run. `x` is None outside a call."""
    mask = sources[0].mask
    shares = type(mask) is PlannedMask and not torch.compiler.is_compiling()
    reader, sublayers = Reader(layer, mask.unpatched if shares else None, layer.stock.__module__), []
    # Our forward stands in for the layer's own, and for the methods and functions which that one calls.
    reader.refuse("it", why_patched(layer, reader.unpatched))
    patched = patched_function(sys.modules[layer.stock.__module__], "apply_chunking_to_forward")
    reader.refuse(patched, patched and "is patched")
    crosses = sources[1].memory is not None and (not layout.crosses_if or getattr(layer, layout.crosses_if))
    for branch, dropout, norm in layout.steps:
        if isinstance(branch, Mlp):
            weights = reader.mlp(branch)
        elif crosses or not branch.memory:
            weights = _read_attention(reader, branch, x, sources, keywords)
        else:
            continue
        sublayers.append(Sublayer(weights, reader.rate(dropout), _read_norm(reader, norm)))
    if vars(layer).get("chunk_size_feed_forward"):
        reader.refuse("chunk_size_feed_forward", "is set")
    return sublayers, reader.obstacle


def _read_attention(
    reader: Reader, layout: Attend, x: Tensor | None, sources: list[Source], keywords: dict[str, Any]
) -> Attention | Call | None:
    module, cross = reader.holder(layout.module), bool(layout.memory)
    config = getattr(module, "config", None)
    if config is None and not layout.on_registry:  # It cannot be called with our mask, so its weights must be read.
        return _read_heads(reader, layout, x, sources, keywords)
    if config is None or attention_of(config) not in NAMES:
        reader.refuse(layout.module, f'does not use attn_implementation="{NAME}"')
        return None
    if layout.flag and bool(reader.child(layout.flag)) != cross:
        reader.refuse(layout.flag, "is changed")
    if cross and vars(module).get("has_relative_attention_bias"):
        reader.refuse(layout.module, "has a relative bias")
    out = None if layout.out.startswith(f"{layout.module}.") else reader.dense(layout.out)
    if reader.obstacle:
        return None
    heads = None
    is_usual = not has_cache(keywords) and keywords.get("cu_seq_lens_q") is None
    if x is not None and is_usual and not why_attention_is_stock(config):
        heads = _read_heads(reader.inside(), layout, x, sources, keywords)
    return Call(cross, layout, module, out, keywords) if heads is None else heads


def _read_heads(reader: Reader, layout: Attend, x: Any, sources: list[Source], keywords: Any) -> Attention | None:
    """None for anything unusual, which the module and the attention callback then handle."""
    module, cross = reader.holder(layout.module), bool(layout.memory)
    source = sources[int(cross)]
    memory, mask = source.memory, source.mask
    q, k, v, out = [reader.dense(path) for path in (*layout.qkv, layout.out)]
    dropout_p = reader.attention_rate(layout.inner) if layout.on_registry else reader.rate(layout.inner)
    if reader.obstacle or x is None:
        return None
    scale = module.scaling if layout.on_registry else getattr(module, layout.head_dim) ** -0.5
    if not isinstance(scale, (int, float)) or (layout.on_registry and hides_finitely(mask, module.config)):
        return None
    width, keys = q.weight.shape[0], x if memory is None else memory
    if k.weight.shape[0] != width or v.weight.shape[0] != width or keys.dim() != 3 or keys.shape[0] != x.shape[0]:
        return None
    causal = layout.on_registry and is_causal_by_default(module, keywords.get("is_causal"))
    if type(mask) is PlannedMask:
        is_usual = mask.empty_rows is None and mask.plan.queries == x.shape[1]
        if not is_usual or not mask.fits(x.shape[0], x.shape[1], keys.shape[1], causal):
            return None
    if mask is None and causal:
        sources[int(cross)] = source._replace(mask=CAUSAL)
    heads = width // getattr(module, layout.head_dim)
    return Attention((q, k, v), out, heads, heads, dropout_p, cross, scale=scale)


def _read_norm(reader: Reader, path: str) -> Any:
    module = reader.child(path)
    if not isinstance(module, FusedNorm):
        reader.refuse(path, why_norm_is_called(module, reader.unpatched))
        return None if reader.obstacle else Norm.of(module)
    reader.refuse(path, why_not_plain(module, (type(module),), reader.unpatched))
    width = getattr(weight_of(module, module.layout.weight or "weight"), "shape", [1])[-1]
    norm = None if reader.obstacle or width == 1 else module.read_norm(width, None)
    reader.refuse(path, "" if norm else "lacks a fixed eps or a weight for each feature")
    return norm


def run_layer(
    layout: Layer, sublayers: list[Sublayer], x: Tensor, sources: list[Source]
) -> tuple[Tensor, Tensor | None]:
    """The layer's result, and the bias that its self-attention used."""
    given, sources = sources[0].bias, sources[: len(sublayers) - 1]
    for index, source in enumerate(sources):
        if type(sublayers[index].branch) is Attention:
            table = source.bias if is_table(source.bias) else None
            is_stored = source.bias is not None and source.bias.dim() > 2
            mask, bias = read_mask(source.mask, source.bias if is_stored else None)
            sources[index] = Source(mask, source.memory, bias, relative_bias=table)
    loop.run_layer(residual := Residual(x), layout.norm_first, sublayers, sources, alone=True)
    x = residual.result()
    if layout.clamps and x.dtype == torch.float16:
        limit = torch.finfo(x.dtype).max - 1000
        x = x.clamp(-limit, limit)
    return x, sources[0].bias if type(sublayers[0].branch) is Call else given
