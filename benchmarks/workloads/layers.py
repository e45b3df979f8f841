"""A stock post-norm Transformer's weights, run by short functions whose attention can be swapped.

Most compiled peers compile one layer and reuse it, as PyTorch's guide to regional compilation advises. That costs
host time for each layer, so a peer that the host limits, and that has no CUDA graph, compiles the whole stack.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention

from fusedformer.benchmarks.workloads.operators import cudnn_attention, textbook_attention, varlen_attention
from fusedformer.benchmarks.workloads.packing import Packing
from fusedformer.benchmarks.workloads.work import Unsupported, compiled, varying


class View(NamedTuple):
    """What one attention may see. Padded peers read `mask`; packed peers read the starts."""

    mask: Any = None  # a bool tensor, or FlexAttention's BlockMask
    causal: bool = False
    query_starts: Any = None
    key_starts: Any = None
    longest: int = 0


Compile = Literal["", "layer", "tuned layer", "stack"]
# Each takes q, k and v as [batch, length, heads, dim] or, when packed, [tokens, heads, dim].
Attend = Callable[[Tensor, Tensor, Tensor, View, float], Tensor]


def plain(q: Tensor, k: Tensor, v: Tensor, view: View, p: float) -> Tensor:
    keep = q.new_ones(q.size(1), k.size(1), dtype=torch.bool).tril() if view.causal else view.mask
    return textbook_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), keep, None, p).transpose(1, 2)


def sdpa(q: Tensor, k: Tensor, v: Tensor, view: View, p: float) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, view.mask, p, view.causal).transpose(1, 2)


def flex(q: Tensor, k: Tensor, v: Tensor, view: View, p: float) -> Tensor:
    out: Any = flex_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), block_mask=view.mask)
    return out.transpose(1, 2)


def varlen(q: Tensor, k: Tensor, v: Tensor, view: View, p: float) -> Tensor:
    return varlen_attention(q, k, v, view.query_starts, view.key_starts, (view.longest, view.longest), p, view.causal)


def cudnn(q: Tensor, k: Tensor, v: Tensor, view: View, p: float) -> Tensor:
    return cudnn_attention(q, k, v, view.query_starts, view.key_starts, (view.longest, view.longest), p, view.causal)


def jagged(q: Tensor, k: Tensor, v: Tensor, view: View, p: float) -> Tensor:
    if q.is_cpu:
        raise Unsupported("needs a GPU")

    def nested(x: Tensor, starts: Tensor) -> Tensor:  # with the bounds given, SDPA does not wait to read them
        return torch.nested.nested_tensor_from_jagged(x, starts, min_seqlen=1, max_seqlen=view.longest)

    q, k, v = nested(q, view.query_starts), nested(k, view.key_starts), nested(v, view.key_starts)
    return sdpa(q, k, v, view, p).values()


def _multihead(module: Any, x: Tensor, memory: Tensor | None, attend: Attend, view: View) -> Tensor:
    weight, bias, width = module.in_proj_weight, module.in_proj_bias, module.embed_dim
    if attend is cudnn:  # Separate products leave q, k and v contiguous.
        sources = (x, x, x) if memory is None else (x, memory, memory)
        parts = tuple(map(F.linear, sources, weight.chunk(3), bias.chunk(3)))
    elif memory is None:
        parts = F.linear(x, weight, bias).chunk(3, -1)
    else:
        parts = F.linear(x, weight[:width], bias[:width]), *F.linear(memory, weight[width:], bias[width:]).chunk(2, -1)
    q, k, v = (part.unflatten(-1, (module.num_heads, -1)) for part in parts)
    return module.out_proj(attend(q, k, v, view, module.dropout if module.training else 0.0).flatten(-2))


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.linear2(layer.dropout(layer.activation(layer.linear1(x))))


def encoder_layer(layer: Any, x: Tensor, attend: Attend, view: View) -> Tensor:
    x = layer.norm1(x + layer.dropout1(_multihead(layer.self_attn, x, None, attend, view)))
    return layer.norm2(x + layer.dropout2(_feed_forward(layer, x)))


def decoder_layer(layer: Any, x: Tensor, memory: Tensor, attend: Attend, own: View, cross: View) -> Tensor:
    x = layer.norm1(x + layer.dropout1(_multihead(layer.self_attn, x, None, attend, own)))
    x = layer.norm2(x + layer.dropout2(_multihead(layer.multihead_attn, x, memory, attend, cross)))
    return layer.norm3(x + layer.dropout3(_feed_forward(layer, x)))


def run_stack(
    stack: nn.TransformerEncoder | nn.TransformerDecoder, compile: Compile, x: Tensor, *context: Any
) -> Tensor:
    if compile == "stack":
        return compiled(run_stack)(stack, "", x, *context)
    step: Any = encoder_layer if isinstance(stack, nn.TransformerEncoder) else decoder_layer
    if compile:
        step = compiled(step, whole=all(each is not cudnn for each in context), tuned=compile == "tuned layer")
    for layer in stack.layers:
        x = step(layer, varying(x) if x.dim() == 2 else x, *context)
    return stack.norm(x) if stack.norm else x


def run_padded(model: Any, attend: Attend, compile: Compile, sequences: list[Tensor], mask: Any) -> Tensor:
    """`sequences` is the source and, for an encoder-decoder, the target. `mask` hides source keys."""
    source, *target = sequences
    if not target:
        return run_stack(model, compile, source, attend, View(mask))
    memory = run_stack(model.encoder, compile, source, attend, View(mask))
    # The padding is on the right, so causality alone hides it from every real token.
    return run_stack(model.decoder, compile, target[0], memory, attend, View(causal=True), View(mask))


def run_packed(
    model: Any, attend: Attend, compile: Compile, sequences: list[Tensor], packings: list[Packing]
) -> Tensor:
    """Gather the real tokens, run every layer on those alone, and scatter the result."""
    source, *target = map(Packing.pack, packings, sequences)

    def view(queries: int, keys: int, causal: bool = False) -> View:
        return View(None, causal, packings[queries].starts, packings[keys].starts, packings[0].length)

    out = run_stack(model.encoder if target else model, compile, source, attend, view(0, 0))
    if target:
        out = run_stack(model.decoder, compile, target[0], varying(out), attend, view(1, 1, True), view(1, 0))
    return packings[-1].unpack(out)
