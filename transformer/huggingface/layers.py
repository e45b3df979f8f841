"""Runs a layer from its layout, with each residual, dropout and norm in one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.huggingface import NAME, NAMES
from fusedformer.huggingface.attention import hides_finitely, is_causal_by_default, read_mask
from fusedformer.huggingface.children import Reader
from fusedformer.huggingface.layouts import Attend, Layer, Mlp, RmsNorm
from fusedformer.huggingface.masks import PlannedMask
from fusedformer.huggingface.stock import why_attention_is_stock
from fusedformer.kernels.arguments import autocast, autocast_dtype
from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.feedforward.api import linear
from fusedformer.kernels.tape.api import taped
from fusedformer.plain import why_not_plain
from fusedformer.sublayers import (
    Dense,
    Norm,
    Stream,
    Sublayer,
    Update,
    apply_sublayers,
    one_draw_for,
    weight_of,
    why_norm_is_called,
)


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
    layer: nn.Module, layout: Layer, x: Tensor | None, sources: list[Source], keywords: dict[str, Any]
) -> tuple[list[Sublayer], str]:
    """The layer's sublayers, or the reason why its own forward has to run. `x` is None outside a call."""
    mask = sources[0].mask
    shares = type(mask) is PlannedMask and not torch.compiler.is_compiling()
    reader, sublayers = Reader(layer, mask.unpatched if shares else None), []
    reader.check_root()
    crosses = sources[1].memory is not None and (not layout.crosses_if or getattr(layer, layout.crosses_if))
    for branch, dropout, norm in layout.steps:
        if isinstance(branch, Mlp):
            weights = reader.mlp(branch)
        elif crosses or not branch.memory:
            weights = _read_attention(reader, branch, x, sources[1 if branch.memory else 0], keywords)
        else:
            continue
        sublayers.append(Sublayer(weights, reader.rate(dropout), _read_norm(reader, norm)))
    if vars(layer).get("chunk_size_feed_forward"):
        reader.refuse("chunk_size_feed_forward", "is set")
    return sublayers, reader.obstacle


def _read_attention(
    reader: Reader, layout: Attend, x: Tensor | None, source: Source, keywords: dict[str, Any]
) -> Heads | Call | None:
    module, cross = reader.holder(layout.module), bool(layout.memory)
    config = getattr(module, "config", None)
    if config is None or config._attn_implementation not in NAMES:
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
    if x is not None and not has_cache(keywords) and not why_attention_is_stock(config):
        heads = _read_heads(reader.inside(), layout, x, source, keywords)
    return Call(cross, layout, module, out, keywords) if heads is None else heads


def _read_heads(reader: Reader, layout: Attend, x: Tensor, source: Source, keywords: dict[str, Any]) -> Heads | None:
    """None for anything unusual, which the module and the attention callback then handle."""
    module, (memory, mask, _) = reader.holder(layout.module), source
    q, k, v, out = [reader.dense(path) for path in (*layout.qkv, layout.out)]
    dropout_p, scale = reader.attention_rate(layout.inner), module.scaling
    if reader.obstacle or not isinstance(scale, (int, float)) or hides_finitely(mask, module.config):
        return None
    width, keys = q.weight.shape[0], x if memory is None else memory
    if k.weight.shape[0] != width or v.weight.shape[0] != width or keys.dim() != 3 or keys.shape[0] != x.shape[0]:
        return None
    causal = is_causal_by_default(module, keywords.get("is_causal"))
    if type(mask) is PlannedMask:
        if mask.empty_rows is not None or not mask.fits(x.shape[0], x.shape[1], keys.shape[1], causal):
            return None
    return Heads(bool(layout.memory), q, k, v, out, width // getattr(module, layout.head_dim), scale, causal, dropout_p)


def _read_norm(reader: Reader, path: str) -> Any:
    module = reader.child(path)
    layout: Any = vars(type(module)).get("layout")
    is_fused = isinstance(layout, RmsNorm) and not layout.offset
    if not is_fused:
        reader.refuse(path, why_norm_is_called(module, reader.unpatched))
        return None if reader.obstacle else Norm.of(module)
    reader.refuse(path, why_not_plain(module, (type(module),), reader.unpatched))
    weight, eps = weight_of(module, "weight"), getattr(module, layout.eps)
    if weight is None or weight.dim() != 1 or weight.shape[0] == 1 or isinstance(eps, Tensor):
        reader.refuse(path, "lacks a fixed eps or a weight for each feature")
    return Norm(weight, None, eps, "rms")


def run_layer(
    sublayers: list[Sublayer], layout: Layer, x: Tensor, own: Source, cross: Source
) -> tuple[Tensor, Tensor | None]:
    """The layer's result, and the bias that its self-attention used."""
    sources, calls = [own, cross], False
    for branch, _, _ in sublayers:
        if isinstance(branch, Heads):
            memory, mask, bias = sources[int(branch.cross)]
            sources[int(branch.cross)] = Source(memory, *read_mask(mask, branch.causal, bias))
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
