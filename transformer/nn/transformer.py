"""The drop-ins for torch.nn's encoder, decoder and whole Transformer."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from fusedformer.graphs.store import Graphs, can_replay, releasing
from fusedformer.layer.plain import has_global_hooks, is_plain
from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.dropin import DropIn, become, runs_stock
from fusedformer.nn.layers import MEMORY, SRC, TGT, TransformerDecoderLayer, TransformerEncoderLayer, decode
from fusedformer.nn.masks import Masks, detect_causal, read_masks
from fusedformer.nn.padding import NOTHING, Reads, with_read_queries, zero_padding
from fusedformer.nn.replay import replay
from fusedformer.nn.stack import (
    Stack,
    check_inputs,
    read_stack,
    reads_of,
    why_children_are_called,
    why_final_norm_is_called,
    why_layer_is_called,
)
from fusedformer.packing import map_nested

_ENCODER_NAMES = ("mask", "src_key_padding_mask", "is_causal")
_SOURCE_NAMES = (*SRC[:2], "src_is_causal")
_AS_MEMORY = Reads(everything="cross-attention may read its padded positions")


class _KeepsGraphs(nn.Module):
    graphs: Graphs | None = None

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`to`, `cpu` and `half` come through here, and should free the graphs' memory."""
        return super()._apply(fn if self.graphs is None else releasing(fn, self.graphs.clear), recurse)


class TransformerEncoder(nn.TransformerEncoder, DropIn, _KeepsGraphs):
    """`torch.nn.TransformerEncoder` on the fused kernels. `fuse` sets its two options."""

    layer_kind: ClassVar[type] = TransformerEncoderLayer
    drop_padding = False
    reads = Reads()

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
        masks = Masks.of(src, _ENCODER_NAMES, mask, src_key_padding_mask, is_causal)
        if runs_stock(self, nn.TransformerEncoder, src):
            return nn.TransformerEncoder.forward(self, src, **masks.keywords())
        return self._encode(src, masks, None if src_key_padding_mask is None else reads_of(self))

    def _encode(self, src: Tensor, masks: Masks, reads: Reads | None) -> Tensor:
        """With `reads`, the padding that nothing reads is dropped. Without, only what PyTorch would drop is."""
        layers = self.layers
        first = layers[0]
        nests = masks.padding is not None and self._stock_would_drop(first, src, masks)
        if self.graphs is not None and can_replay(src) and _begins_plainly(first, TransformerEncoderLayer):
            check_inputs(first, src, masks)
            self.graphs.check_weights()
            masks, reads = self._read(masks, reads, nests)
            if (out := replay(self, src, masks, reads, first.self_attn.batch_first)) is not None:
                return out
        stack = read_stack(self)  # This comes before the sync, so that the GPU's earlier work hides it.
        if stack or _begins_plainly(first, TransformerEncoderLayer):
            check_inputs(first, src, masks)
        if stack:
            masks, reads = self._read(masks, reads, nests)
            if src.is_nested:
                out = map_nested(stack.run_documents, src)
            else:
                out = stack.run_masked(src, masks) if reads is None else stack.run_dropping(src, masks, reads)
            return _finish(self, stack, out)
        if nests:
            masks, reads = self._read(masks, reads, nests)
        out, given = src, masks._replace(names=SRC, is_causal=bool(masks.is_causal))
        if not _are_ours(self):
            given = given.as_stock_passes(src.dtype)._replace(is_causal=detect_causal(masks))
        for layer in layers:
            out = layer(out, **given.keywords())
        if reads is not None:
            out = zero_padding(out, masks, reads, first.self_attn.batch_first)
        return _finish(self, None, out)

    def _read(self, masks: Masks, reads: Reads | None, nests: bool) -> tuple[Masks, Reads | None]:
        """Read the masks if padding may be dropped. On PyTorch's nested path all of it is, whatever reads it."""
        if reads is None and not nests:
            return masks, None
        (masks,) = read_masks(masks)
        ragged = masks.ragged
        if nests and (not getattr(self, "mask_check", True) or (ragged is not None and ragged.is_right_padded())):
            return masks._replace(ragged=ragged._replace(leaks=False)) if ragged and ragged.leaks else masks, NOTHING
        return masks, reads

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


class TransformerDecoder(nn.TransformerDecoder, DropIn, _KeepsGraphs):
    """`torch.nn.TransformerDecoder` on the fused kernels."""

    layer_kind: ClassVar[type] = TransformerDecoderLayer
    drop_padding = False
    reads = NOTHING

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
        masks = Masks.of(tgt, TGT, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = Masks.of(tgt, MEMORY, memory_mask, memory_key_padding_mask, memory_is_causal)
        if runs_stock(self, nn.TransformerDecoder, tgt):
            return nn.TransformerDecoder.forward(self, tgt, memory, **masks.keywords(), **memory_masks.keywords())
        return self._decode(tgt, masks, memory, memory_masks)

    def _decode(self, tgt: Tensor, masks: Masks, memory: Tensor, memory_masks: Masks) -> Tensor:
        layers, reads = self.layers, reads_of(self)
        if stack := read_stack(self):
            check_inputs(layers[0], tgt, masks, memory, memory_masks)
            return _finish(self, stack, decode(stack, reads, tgt, masks, memory, memory_masks))
        out, own = tgt, masks._replace(is_causal=bool(masks.is_causal) if _are_ours(self) else detect_causal(masks))
        for layer in layers:
            out = layer(out, memory, **own.keywords(), **memory_masks.keywords())
        if reads is not None:
            out = zero_padding(out, masks, reads, layers[0].self_attn.batch_first)
        return _finish(self, None, out)


class Transformer(nn.Transformer, DropIn):
    """`torch.nn.Transformer` on the fused kernels. A `custom_encoder` or `custom_decoder` stays as it is given."""

    @functools.wraps(nn.Transformer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for stack in self.encoder, self.decoder:
            if not any(stack is argument for argument in (*args, *kwargs.values())):
                adopt(stack)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        encoder = getattr(self, "encoder", None)
        if getattr(encoder, "drop_padding", False) and "reads" not in vars(encoder):  # Older pickles lack it.
            encoder.reads = _AS_MEMORY  # type: ignore[union-attr]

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
        source = Masks.of(src, _SOURCE_NAMES, src_mask, src_key_padding_mask, src_is_causal)
        target = Masks.of(tgt, TGT, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = Masks.of(tgt, MEMORY, memory_mask, memory_key_padding_mask, memory_is_causal)
        padded = any(masks.padding is not None for masks in (source, target, cross))
        if runs_stock(self, nn.Transformer, src) or not (padded and _both_drop_padding(encoder, decoder)):
            return nn.Transformer.forward(self, src, tgt, **source.keywords(), **target.keywords(), **cross.keywords())
        check_inputs(encoder.layers[0], src, source)
        check_inputs(decoder.layers[0], tgt, target, src, cross)
        stacks = None if source.padding is None else _stacks_sharing_a_packing(encoder, decoder)
        source, target, cross = read_masks(source, target, cross)  # one sync for both stacks
        kept, seen, reads = source.ragged, cross.ragged, reads_of(decoder)
        # The source's padding may be dropped only if the decoder is sure not to see it.
        unseen = kept and seen and not kept.leaks and seen.packs_as_memory() and seen.hides(kept)
        if (
            stacks and unseen and reads and kept and seen and kept.hides(seen) and not kept.is_full()
        ):  # the memory stays packed
            if queries := with_read_queries(target, reads, alone=False):
                keys = stacks[0].packing(src, kept)
                memory = stacks[0].run_documents(keys.pack(src), keys.cu_seqlens, causal=kept.causal)
                return stacks[1].run_packed(tgt, queries, memory, keys.cu_seqlens)
        drops = unseen and not why_final_norm_is_called(encoder) and (stacks or read_stack(decoder))
        return decoder._decode(tgt, target, encoder._encode(src, source, NOTHING if drops else None), cross)


DROP_INS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
    nn.Transformer: Transformer,
}


def adopt(root: nn.Module) -> None:
    """Turn every stock module in the tree into its drop-in."""
    for module in root.modules():
        if type(module) in DROP_INS:
            become(module, DROP_INS[type(module)])


def _begins_plainly(first: Any, kind: type) -> bool:
    """Whether the first layer is known to want PyTorch's kind of input, so that it may be checked."""
    return not (why_layer_is_called(first, kind) or why_children_are_called(first) or has_global_hooks())


def _both_drop_padding(encoder: Any, decoder: Any) -> bool:
    return all(
        is_plain(stack, (kind,)) and stack.drop_padding and _begins_plainly(stack.layers[0], stack.layer_kind)
        for stack, kind in ((encoder, TransformerEncoder), (decoder, TransformerDecoder))
    )


def _stacks_sharing_a_packing(encoder: Any, decoder: Any) -> tuple[Stack, Stack] | None:
    if encoder.graphs is not None and not torch.is_grad_enabled():  # Its own forward picks the graph.
        return None
    first = read_stack(encoder, whole=True)
    second = first and read_stack(decoder, whole=True)
    return (first, second) if first and second and first.batch_first == second.batch_first else None


def _finish(module: Any, stack: Stack | None, out: Tensor) -> Tensor:
    norm = module.norm
    return out if norm is None or (stack is not None and stack.final_norm is not None) else norm(out)


def _are_ours(stack: Any) -> bool:
    """Whether only our own code sees the arguments of these layers, so that their form does not matter."""
    if type(stack.layers) is not nn.ModuleList or has_global_hooks():
        return False
    return all(is_plain(layer, (stack.layer_kind,)) for layer in stack.layers)
