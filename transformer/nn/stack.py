"""Reads a run of torch.nn's encoder or decoder layers into one list of sublayers, and runs it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.graphs.store import can_replay_on, is_small
from fusedformer.kernels.attention.mask import Mask, MaskPlan
from fusedformer.kernels.gemm.formats import read_weight
from fusedformer.kernels.runtime.arguments import autocast, autocast_dtype
from fusedformer.kernels.runtime.compat import LAYER_BLOCKS, children_of, has_one_input_weight
from fusedformer.layer.adapters import (
    active_names,
    base_of,
    is_lora,
    why_adapter_is_called,
    why_weight_takes_no_adapter,
)
from fusedformer.layer.attention import Source
from fusedformer.layer.loop import Sublayer, run_layer
from fusedformer.layer.patches import patched_method
from fusedformer.layer.plain import has_global_hooks, is_quantized, why_not_plain
from fusedformer.layer.residual import Residual
from fusedformer.layer.weights import (
    DROPOUTS,
    Dense,
    FeedForward,
    Norm,
    activation_name,
    dropout_rate,
    weight_of,
    why_linear_is_called,
    why_norm_is_called,
    why_not_one_block,
)
from fusedformer.nn.attention import MultiheadAttention, count_extra_keys, input_weights, read_attention
from fusedformer.nn.fast_path import run_on_fast_path, suits_fast_path
from fusedformer.nn.masks import Masks, Ragged, check_tokens, extent
from fusedformer.nn.padding import Reads, packing_for, with_read_queries, zero_padding
from fusedformer.packing import Packing, plan_documents

# Each sublayer's attention (None for the feed-forward), dropout and norm.
_ENCODER = (("self_attn", "dropout1", "norm1"), (None, "dropout2", "norm2"))
_DECODER = (("self_attn", "dropout1", "norm1"), ("multihead_attn", "dropout2", "norm2"), (None, "dropout3", "norm3"))
_LISTS = (nn.ModuleList, nn.Sequential)


def _parts(layer: nn.Module) -> tuple[type, tuple[tuple[str | None, str, str], ...]]:
    if isinstance(layer, nn.TransformerDecoderLayer):
        return nn.TransformerDecoderLayer, _DECODER
    return nn.TransformerEncoderLayer, _ENCODER


def overridden_block(layer: nn.Module) -> str:
    stock, kind = _parts(layer)[0], type(layer)
    for block in LAYER_BLOCKS:
        if block in layer.__dict__ or getattr(kind, block, None) is not getattr(stock, block, None):
            return block
    return ""


def why_children_are_called(layer: Any) -> str:
    """Why this layer cannot run as fused sublayers, or ""."""
    if patched := patched_method(_parts(layer)[0]):
        return f"{patched} is patched"
    return _why_overridden(layer) or _why_children_are_called(layer, {})


def _why_overridden(layer: Any) -> str:
    return (block := overridden_block(layer)) and f"{block} is overridden"


def _why_children_are_called(layer: Any, unpatched: dict[type, Any]) -> str:
    parts, children = _parts(layer)[1], children_of(layer)
    for name in "linear1", "linear2":
        if reason := why_linear_is_called(children.get(name), unpatched):
            return f"{name} {reason}"
    up, out = children["linear1"], children["linear2"]
    if is_quantized(up) or is_quantized(out) or is_lora(up) or is_lora(out):
        if reason := why_not_one_block(Dense.of(up), Dense.of(out)):
            return f"linear2 {reason}"
    if reason := why_not_plain(children.get("dropout"), DROPOUTS, unpatched):
        return f"dropout {reason}"
    for attention, dropout, norm in parts:
        if attention is not None and (reason := _why_attention_is_called(children.get(attention), children, unpatched)):
            return f"{attention} {reason}"
        if reason := why_not_plain(children.get(dropout), DROPOUTS, unpatched):
            return f"{dropout} {reason}"
        if reason := why_norm_is_called(children.get(norm), unpatched):
            return f"{norm} {reason}"
    if activation_name(layer.activation) is None:
        return "activation is not a plain ReLU, GELU or SiLU"
    return ""


def _why_attention_is_called(module: Any, siblings: dict[str, Any], unpatched: dict[type, Any]) -> str:
    lora, module = (module, base_of(module)) if is_lora(module, "MultiheadAttention") else (None, module)
    if reason := why_not_plain(module, (MultiheadAttention, nn.MultiheadAttention), unpatched):
        return reason
    if count_extra_keys(module) or not has_one_input_weight(module):
        return "has extra keys or its own key and value widths"
    out_proj = children_of(module)["out_proj"]
    if reason := why_linear_is_called(out_proj, unpatched):
        return f"has an out_proj that {reason}"
    if lora is not None:
        weight = read_weight(weight_of(module, "in_proj_weight"))
        if reason := why_adapter_is_called(lora, unpatched) or why_weight_takes_no_adapter(lora, weight):
            return reason
        if not is_lora(out_proj) or active_names(out_proj) != active_names(lora):
            return "has other adapters than its out_proj"
        # PEFT unmerges the weight of `out_proj` in place before the backward reads it, so its gradients are not ours.
        if torch.is_grad_enabled() and active_names(lora):
            return "has an adapter that PEFT merges on each call, which is read only under no_grad"
    own = siblings["self_attn"]
    return "" if module is own or _layout(module) == _layout(own) else "differs from self_attn in layout or heads"


def _layout(attention: Any) -> tuple[int, int, bool]:
    return attention.embed_dim, int(attention.num_heads), attention.batch_first


def why_layer_is_called(layer: Any, kind: Any, unpatched: dict[type, Any] | None = None) -> str:
    """Like `why_not_plain` for the drop-in class `kind`, but a subclass that only changes its construction passes."""
    actual: Any = type(layer)
    if actual is not kind and isinstance(layer, kind.__base__):
        if actual.forward in (kind.forward, kind.__base__.forward) and actual.__call__ is nn.Module.__call__:
            kind = actual
    return why_not_plain(layer, (kind,), unpatched)


def why_layers_are_called(layers: Iterable[Any], kind: type) -> str:
    """Why a stack cannot run these layers, which should be of the drop-in class `kind`, as one. Or ""."""
    if type(layers) not in _LISTS:  # LayerDrop, for one, skips layers at random as it iterates.
        return f"layers is a {type(layers).__name__}"
    layouts = []
    unpatched: dict[type, Any] = {}
    for index, layer in enumerate(layers):
        if reason := why_layer_is_called(layer, kind, unpatched):
            return f"layers.{index} {reason}"
        # The check above has looked at every method of our own class, so only a subclass can override a block.
        if reason := (type(layer) is not kind and _why_overridden(layer)) or _why_children_are_called(layer, unpatched):
            return f"layers.{index}.{reason}"
        layouts.append(_layout(children_of(layer)["self_attn"]))
    if not layouts or layouts.count(layouts[0]) != len(layouts):
        return "the layers differ in layout or heads"
    return "global module hooks are set" if has_global_hooks() else ""


def _read_layer(layer: Any) -> list[Sublayer]:
    children, sublayers = children_of(layer), []
    for attention, dropout, norm in _parts(layer)[1]:
        branch: Any
        if attention is None:
            up, out = Dense.of(children["linear1"]), Dense.of(children["linear2"])
            branch = FeedForward(up, out, activation_name(layer.activation), dropout_rate(children["dropout"]))
        else:
            branch = read_attention(children[attention], cross=attention == "multihead_attn")
        sublayers.append(Sublayer(branch, dropout_rate(children[dropout]), Norm.of(children[norm])))
    return sublayers


class Stack(NamedTuple):
    """Layers and a norm that have passed the checks above, for the time of one call."""

    layers: list[Any]
    first: list[Sublayer]  # read ahead of any sync; each other layer is read while the GPU runs the one before
    final_norm: Norm | None
    heads: int
    batch_first: bool
    owner: Any = None  # The stack's module, if this call trains and may be replayed from its CUDA graphs.

    @staticmethod
    def of(layers: list[Any], final_norm: nn.Module | None = None) -> "Stack":
        _, heads, batch_first = _layout(children_of(layers[0])["self_attn"])
        return Stack(
            layers, _read_layer(layers[0]), None if final_norm is None else Norm.of(final_norm), heads, batch_first
        )

    def packing(self, x: Tensor, ragged: Ragged) -> Packing:
        tokens = ragged.count_tokens(x.shape[:-1].numel())
        return packing_for(x, ragged, self.batch_first, self.owner is not None and is_small(tokens, x.shape[-1]))

    def run(
        self, x: Tensor, mask: MaskPlan, memory: Tensor | None = None, memory_mask: MaskPlan | None = None
    ) -> Tensor:
        if self.owner is not None and x.numel() and is_small(x.shape[:-1].numel(), x.shape[-1]):
            if (out := self._replay(x, mask, memory, memory_mask)) is not None:
                return out
        return self._run(x, mask, memory, memory_mask)

    def _replay(self, *arguments: Any) -> Tensor | None:
        owner, norm = self.owner, None if self.final_norm is None else self.owner.norm

        def function(given: Any) -> Tensor:
            return Stack.of(self.layers, norm)._run(*given)

        owner.graphs.check_weights()
        return owner.graphs.run_on_tree(owner, lambda: function, norm is None, arguments)

    def _run(self, x: Tensor, mask: MaskPlan, memory: Tensor | None, memory_mask: MaskPlan | None) -> Tensor:
        if memory is not None:
            memory = autocast(memory, autocast_dtype(memory))  # once for all layers
        residual, sources = Residual(x), [Source(mask), *([] if memory is None else [Source(memory_mask, memory)])]
        is_fast = memory is None and self.batch_first and len(self.first) == 2 and suits_fast_path(x, mask)
        for count, layer in enumerate(self.layers, 1):
            sublayers = self.first if count == 1 else _read_layer(layer)
            if is_fast and (out := run_on_fast_path(residual.result(), layer.norm_first, sublayers)) is not None:
                residual = Residual(out)
                continue
            alone = layer.norm_first and count == len(self.layers) and self.final_norm is None
            run_layer(residual, layer.norm_first, sublayers, sources, alone)
        return residual.result(self.final_norm)

    def run_masked(
        self, x: Tensor, masks: Masks, memory: Tensor | None = None, memory_masks: Masks | None = None
    ) -> Tensor:
        """Compute every position."""
        batch, length = extent(x, self.batch_first)
        plan = masks.plan(batch, self.heads, length, length)
        if memory is None or memory_masks is None:
            return self.run(x, plan)
        memory_length = extent(memory, self.batch_first)[1]
        return self.run(x, plan, memory, memory_masks.plan(batch, self.heads, length, memory_length))

    def run_documents(self, tokens: Tensor, cu_seqlens: Tensor, is_key: Any = None, *, causal: bool = False) -> Tensor:
        """Encode [tokens, width] that are packed already."""
        return self.run(tokens, plan_documents(tokens.shape[0], cu_seqlens, is_key, causal))

    def run_dropping(
        self, x: Tensor, masks: Masks, reads: Reads, memory: Tensor | None = None, memory_masks: Masks | None = None
    ) -> Tensor:
        """Compute the positions that are real or read, given read masks. The others are the final norm of zeros."""
        ragged, memory_ragged = with_read_queries(masks, reads, memory is None), memory_masks and memory_masks.ragged
        if ragged is None or (memory is not None and not (memory_ragged and memory_ragged.packs_as_memory())):
            if masks.padding is None:
                return self.run_masked(x, masks, memory, memory_masks)
            x = self._replace(final_norm=None).run_masked(x, masks, memory, memory_masks)
            return Residual(zero_padding(x, masks, reads, self.batch_first)).result(self.final_norm)
        if ragged.is_full() and (not memory_ragged or memory_ragged.is_full()):
            masks = masks._replace(padding=None, is_causal=ragged.causal)
            return self.run_masked(x, masks, memory, memory_masks and memory_masks._replace(padding=None))
        if memory is None or not memory_ragged:
            return self.run_packed(x, ragged)
        keys = self.packing(memory, memory_ragged)
        return self.run_packed(x, ragged, keys.pack(memory), keys.cu_seqlens)

    def run_packed(
        self, x: Tensor, ragged: Ragged, memory: Tensor | None = None, cu_keys: Tensor | None = None
    ) -> Tensor:
        """Pack `x`, run it and unpack the result. `memory` is [tokens, width], packed already."""
        packing = self.packing(x, ragged)
        tokens, memory_plan = packing.pack(x), None
        if memory is not None:
            memory_plan = Mask(cu_seqlens=packing.cu_seqlens, cu_seqlens_k=cu_keys).plan(len(tokens), len(memory))
        tokens = self.run(tokens, packing.plan(ragged.causal), memory, memory_plan)
        return packing.unpack(tokens, None if self.final_norm is None else self.final_norm.bias)


def why_final_norm_is_called(stack: Any) -> str:
    norm = getattr(stack, "norm", None)
    reason = "" if norm is None else why_norm_is_called(norm)
    return reason and f"norm {reason}"


def read_stack(module: Any, whole: bool = False) -> Stack | None:
    """None if the layers have to be called. A final norm that has to be is left out, or with `whole` gives None."""
    layers, calls_norm = module.layers, bool(why_final_norm_is_called(module))
    if why_layers_are_called(layers, module.layer_kind) or (whole and calls_norm):
        return None
    stack = Stack.of(list(layers), None if calls_norm else module.norm)
    if module.graphs is None or module.graphs.failure or torch.compiler.is_compiling():
        return stack
    return stack._replace(owner=module) if can_replay_on(next(layers.parameters()), training=True) else stack


def why_padding_is_computed(module: Any) -> str:
    """Why this stack or layer, though asked to drop padding, computes all of it. Or ""."""
    if reason := module.reads.everything:
        return reason
    reason = why_final_norm_is_called(module)  # It may mix positions, as a batch norm does.
    return reason and f"{reason} and may read padded positions"


def reads_of(module: Any) -> Reads | None:
    """What is read of the padding of this stack or layer, or None if it computes all of it."""
    return module.reads if module.drop_padding and not why_padding_is_computed(module) else None


def check_inputs(
    layer: Any, x: Tensor, masks: Masks, memory: Tensor | None = None, memory_masks: Masks | None = None
) -> None:
    """Check the arguments of a stack that begins with this layer."""
    attention = children_of(layer)["self_attn"]
    _, heads, batch_first = _layout(attention)
    weight = input_weights(attention)[0]
    if memory_masks is None and getattr(x, "is_nested", False):
        if masks.scores is not None or masks.padding is not None or masks.is_causal:
            raise ValueError(f"a nested src takes no {', '.join(masks.names)}")
        return
    check_tokens("src" if memory_masks is None else "tgt", x, weight, batch_first)
    masks.check(x, x, heads, batch_first)
    if memory_masks is not None:
        memory = check_tokens("memory", memory, input_weights(layer.multihead_attn)[1], batch_first, x)
        memory_masks.check(x, memory, heads, batch_first)
