"""The drop-ins for torch.nn's encoder and decoder layers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedformer.layer.patches import patched_method
from fusedformer.layer.plain import has_global_hooks, is_plain
from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.dropin import DropIn, become, runs_stock
from fusedformer.nn.masks import Masks, read_masks
from fusedformer.nn.padding import NOTHING, Reads, zero_padding
from fusedformer.nn.stack import Stack, check_inputs, overridden_block, reads_of, why_children_are_called
from fusedformer.packing import map_nested

SRC = ("src_mask", "src_key_padding_mask", "is_causal")
TGT = ("tgt_mask", "tgt_key_padding_mask", "tgt_is_causal")
MEMORY = ("memory_mask", "memory_key_padding_mask", "memory_is_causal")


class TransformerEncoderLayer(nn.TransformerEncoderLayer, DropIn):
    """`torch.nn.TransformerEncoderLayer` on the fused kernels."""

    drop_padding = False
    reads = Reads()

    @functools.wraps(nn.TransformerEncoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        become(self.self_attn, MultiheadAttention)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = Masks.of(src, SRC, src_mask, src_key_padding_mask, is_causal)
        if runs_stock(self, nn.TransformerEncoderLayer, src):
            return nn.TransformerEncoderLayer.forward(self, src, **masks.keywords())
        if not (why_children_are_called(self) or has_global_hooks()):
            check_inputs(self, src, masks)
            stack = Stack.of([self])
            if src.is_nested:
                return map_nested(stack.run_documents, src)
            if src_key_padding_mask is not None and (reads := reads_of(self)):
                return stack.run_dropping(src, read_masks(masks)[0], reads)
            return stack.run_masked(src, masks)
        is_ours = is_plain(self.self_attn, (MultiheadAttention,)) and not _has_other_blocks(self)
        own = masks if is_ours and not has_global_hooks() else masks.as_stock_passes(src.dtype)
        attend = (lambda x: self._sa_block(x, own.scores, own.padding, is_causal=is_causal), self.norm1)
        return _call_children(self, src, masks, attend, (self._ff_block, self.norm2))


class TransformerDecoderLayer(nn.TransformerDecoderLayer, DropIn):
    """`torch.nn.TransformerDecoderLayer` on the fused kernels."""

    drop_padding = False
    reads = NOTHING

    @functools.wraps(nn.TransformerDecoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        become(self.self_attn, MultiheadAttention)
        become(self.multihead_attn, MultiheadAttention)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = Masks.of(tgt, TGT, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = Masks.of(tgt, MEMORY, memory_mask, memory_key_padding_mask, memory_is_causal)
        if runs_stock(self, nn.TransformerDecoderLayer, tgt):
            return nn.TransformerDecoderLayer.forward(self, tgt, memory, **masks.keywords(), **memory_masks.keywords())
        if not (why_children_are_called(self) or has_global_hooks()):
            check_inputs(self, tgt, masks, memory, memory_masks)
            return decode(Stack.of([self]), reads_of(self), tgt, masks, memory, memory_masks)
        attend = (lambda x: self._sa_block(x, tgt_mask, tgt_key_padding_mask, tgt_is_causal), self.norm1)
        recall = (
            lambda x: self._mha_block(x, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
            self.norm2,
        )
        return _call_children(self, tgt, masks, attend, recall, (self._ff_block, self.norm3))


def decode(stack: Stack, reads: Reads | None, tgt: Tensor, masks: Masks, memory: Tensor, memory_masks: Masks) -> Tensor:
    if reads is None or (masks.padding is None and memory_masks.padding is None):
        return stack.run_masked(tgt, masks, memory, memory_masks)
    masks, memory_masks = read_masks(masks, memory_masks)
    return stack.run_dropping(tgt, masks, reads, memory, memory_masks)


def _has_other_blocks(layer: nn.Module) -> bool:
    return bool(overridden_block(layer) or patched_method(nn.TransformerEncoderLayer))


def _call_children(
    layer: Any, x: Tensor, masks: Masks, *blocks: tuple[Callable[[Tensor], Tensor], nn.Module]
) -> Tensor:
    """The layer as PyTorch's ordinary path runs it, so that every child sees the tensors that it would see there."""
    for block, norm in blocks:
        x = x + block(norm(x)) if layer.norm_first else norm(x + block(x))
    reads = None if masks.padding is None else reads_of(layer)
    return x if reads is None else zero_padding(x, masks, reads, layer.self_attn.batch_first)
