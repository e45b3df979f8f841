"""The drop-ins for torch.nn's encoder, decoder and whole Transformer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fusedformer.graphs import Graphs, can_replay
from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.layers import MEMORY, SRC, TGT, TransformerDecoderLayer, TransformerEncoderLayer, decode
from fusedformer.nn.masks import Masks, read_masks
from fusedformer.nn.replay import replay
from fusedformer.nn.stack import (
    Stack,
    check_inputs,
    packing_for,
    read_stack,
    why_children_are_called,
    why_layer_is_called,
    zero_padding,
)
from fusedformer.packing import map_nested
from fusedformer.plain import has_global_hooks, is_plain

_ENCODER_NAMES = ("mask", "src_key_padding_mask", "is_causal")
_SOURCE_NAMES = (*SRC[:2], "src_is_causal")


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused kernels. `fuse` sets its two options."""

    drop_padding = False
    graphs: Graphs | None = None

    @functools.wraps(nn.TransformerEncoder.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self.layers)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._encode(src, Masks(_ENCODER_NAMES, mask, src_key_padding_mask, is_causal))

    def _encode(self, src: Tensor, masks: Masks) -> Tensor:
        layers = self.layers
        first = layers[0]
        drops = masks.padding is not None and (self.drop_padding or self._stock_would_drop(first, src, masks))
        only_on_the_right = drops and not self.drop_padding and getattr(self, "mask_check", True)
        if _begins_plainly(first, TransformerEncoderLayer):
            check_inputs(first, src, masks)
            if self.graphs is not None and can_replay(src):
                self.graphs.check_weights()
                masks, drops = _read(masks, only_on_the_right) if drops else (masks, False)
                if (out := replay(self, src, masks, drops, first.self_attn.batch_first)) is not None:
                    return out
            # Before the sync, so that the GPU's earlier work hides it.
            if stack := read_stack(self, TransformerEncoderLayer):
                masks, drops = _read(masks, only_on_the_right) if drops else (masks, False)
                if src.is_nested:
                    out = map_nested(stack.run_documents, src)
                else:
                    out = stack.run_dropping(src, masks) if drops else stack.run_masked(src, masks)
                return _finish(self, stack, out)
        out, given = src, _for_layers(layers, masks, src)
        for layer in layers:
            out = layer(out, src_mask=given.scores, is_causal=bool(given.is_causal), src_key_padding_mask=given.padding)
        if drops:
            out = zero_padding(out, masks, first.self_attn.batch_first, only_on_the_right)
        return _finish(self, None, out)

    def _stock_would_drop(self, first: nn.Module, src: Tensor, masks: Masks) -> bool:
        """PyTorch's conditions for its nested path, other than that all padding is on the right."""
        if first.training or masks.scores is not None or not getattr(self, "use_nested_tensor", False):
            return False
        if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
            return False
        if torch.compiler.is_compiling() and getattr(self, "mask_check", True):
            return False
        if src.dim() != 3 or src.device.type not in ("cpu", "cuda", "xpu") or has_torch_function((src,)):
            return False
        return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self.graphs is not None:  # `to`, `cpu`, `half`: free their memory now
            self.graphs.clear()
        return super()._apply(*args, **kwargs)


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused kernels."""

    drop_padding = False

    @functools.wraps(nn.TransformerDecoder.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self.layers)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = Masks(TGT, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        return self._decode(tgt, masks, memory, Masks(MEMORY, memory_mask, memory_key_padding_mask, memory_is_causal))

    def _decode(self, tgt: Tensor, masks: Masks, memory: Tensor, memory_masks: Masks) -> Tensor:
        layers = self.layers
        if stack := read_stack(self, TransformerDecoderLayer):
            check_inputs(layers[0], tgt, masks, memory, memory_masks)
            return _finish(self, stack, decode(stack, self.drop_padding, tgt, masks, memory, memory_masks))
        out, own, cross = tgt, _for_layers(layers, masks, tgt), _for_layers(layers, memory_masks, tgt)
        arguments = {
            name: value
            for given in (own, cross)
            for name, value in zip(given.names, (given.scores, given.padding, bool(given.is_causal)), strict=True)
        }
        for layer in layers:
            out = layer(out, memory, **arguments)
        if self.drop_padding:
            out = zero_padding(out, masks, layers[0].self_attn.batch_first)
        return _finish(self, None, out)


class Transformer(nn.Transformer):
    """`torch.nn.Transformer` on the fused kernels. A `custom_encoder` or `custom_decoder` stays as it is given."""

    @functools.wraps(nn.Transformer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for stack in self.encoder, self.decoder:
            if not any(stack is argument for argument in (*args, *kwargs.values())):
                adopt(stack)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        encoder, decoder = self.encoder, self.decoder
        source = Masks(_SOURCE_NAMES, src_mask, src_key_padding_mask, src_is_causal)
        target = Masks(TGT, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = Masks(MEMORY, memory_mask, memory_key_padding_mask, memory_is_causal)
        padded = any(masks.padding is not None for masks in (source, target, cross))
        if not (padded and _both_drop_padding(encoder, decoder)):
            return super().forward(
                src,
                tgt,
                src_mask,
                tgt_mask,
                memory_mask,
                src_key_padding_mask,
                tgt_key_padding_mask,
                memory_key_padding_mask,
                src_is_causal,
                tgt_is_causal,
                memory_is_causal,
            )
        check_inputs(encoder.layers[0], src, source)
        check_inputs(decoder.layers[0], tgt, target, src, cross)
        same_padding = source.padding is not None and source.padding is cross.padding
        stacks = _stacks_sharing_a_packing(encoder, decoder) if same_padding else None
        source, target, cross = read_masks(source, target, cross)  # one sync for both stacks
        if stacks and source.ragged and target.ragged and cross.ragged:
            if cross.ragged.packs_as_memory() and not source.ragged.is_full():  # the memory stays packed
                keys = packing_for(src, source.ragged, stacks[0].batch_first)
                memory = stacks[0].run_documents(keys.pack(src), keys.cu_seqlens, source.ragged.causal)
                return stacks[1].run_packed(tgt, target.ragged, memory, keys.cu_seqlens)
        return decoder._decode(tgt, target, encoder._encode(src, source), cross)


DROP_INS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
    nn.Transformer: Transformer,
}


def adopt(root: nn.Module) -> None:
    """Turn every stock module in the tree into its drop-in. They hold the same state, so only the class changes."""
    for module in root.modules():
        if type(module) in DROP_INS:
            module.__class__ = DROP_INS[type(module)]


def _begins_plainly(first: Any, kind: type) -> bool:
    """Whether the first layer is known to want PyTorch's kind of input, so that it may be checked."""
    return not (why_layer_is_called(first, kind) or why_children_are_called(first) or has_global_hooks())


def _both_drop_padding(encoder: Any, decoder: Any) -> bool:
    stacks = (
        (encoder, TransformerEncoder, TransformerEncoderLayer),
        (decoder, TransformerDecoder, TransformerDecoderLayer),
    )
    return all(
        is_plain(stack, (kind,)) and stack.drop_padding and _begins_plainly(stack.layers[0], layer_kind)
        for stack, kind, layer_kind in stacks
    )


def _stacks_sharing_a_packing(encoder: Any, decoder: Any) -> tuple[Stack, Stack] | None:
    if encoder.graphs is not None:
        return None
    first = read_stack(encoder, TransformerEncoderLayer, whole=True)
    second = first and read_stack(decoder, TransformerDecoderLayer, whole=True)
    return (first, second) if first and second and first.batch_first == second.batch_first else None


def _read(masks: Masks, only_on_the_right: bool) -> tuple[Masks, bool]:
    """The masks once read, and whether padding is still to be dropped."""
    (masks,) = read_masks(masks)
    return masks, not only_on_the_right or (masks.ragged is not None and masks.ragged.is_right_padded())


def _finish(module: Any, stack: Stack | None, out: Tensor) -> Tensor:
    norm = module.norm
    return out if norm is None or (stack is not None and stack.final_norm is not None) else norm(out)


def _for_layers(layers: Any, masks: Masks, x: Tensor) -> Masks:
    are_ours = all(type(layer) in (TransformerEncoderLayer, TransformerDecoderLayer) for layer in layers)
    return masks if are_ours else masks.as_stock_passes(x.dtype)
