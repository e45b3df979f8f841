"""The drop-ins for torch.nn's encoder and decoder layers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.masks import Masks, read_masks
from fusedformer.nn.stack import Stack, check_inputs, overridden_block, why_children_are_called, zero_padding
from fusedformer.packing import map_nested
from fusedformer.plain import has_global_hooks

SRC = ("src_mask", "src_key_padding_mask", "is_causal")
TGT = ("tgt_mask", "tgt_key_padding_mask", "tgt_is_causal")
MEMORY = ("memory_mask", "memory_key_padding_mask", "memory_is_causal")


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` on the fused kernels."""

    drop_padding = False

    @functools.wraps(nn.TransformerEncoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attn.__class__ = MultiheadAttention

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = Masks(SRC, src_mask, src_key_padding_mask, is_causal)
        if not (why_children_are_called(self) or has_global_hooks()):
            check_inputs(self, src, masks)
            stack = Stack.of([self])
            if src.is_nested:
                return map_nested(stack.run_documents, src)
            if self.drop_padding and src_key_padding_mask is not None:
                return stack.run_dropping(src, read_masks(masks)[0])
            return stack.run_masked(src, masks)
        own = _for_child(self, self.self_attn, masks, src)
        attend = (lambda x: self._sa_block(x, own.scores, own.padding, is_causal=is_causal), self.norm1)
        return _call_children(self, src, masks, attend, (self._ff_block, self.norm2))


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` on the fused kernels."""

    drop_padding = False

    @functools.wraps(nn.TransformerDecoderLayer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_attn.__class__ = self.multihead_attn.__class__ = MultiheadAttention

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
        masks = Masks(TGT, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = Masks(MEMORY, memory_mask, memory_key_padding_mask, memory_is_causal)
        if not (why_children_are_called(self) or has_global_hooks()):
            check_inputs(self, tgt, masks, memory, memory_masks)
            return decode(Stack.of([self]), self.drop_padding, tgt, masks, memory, memory_masks)
        own = _for_child(self, self.self_attn, masks, tgt)
        cross = _for_child(self, self.multihead_attn, memory_masks, tgt)
        attend = (lambda x: self._sa_block(x, own.scores, own.padding, tgt_is_causal), self.norm1)
        recall = (lambda x: self._mha_block(x, memory, cross.scores, cross.padding, memory_is_causal), self.norm2)
        return _call_children(self, tgt, masks, attend, recall, (self._ff_block, self.norm3))


def decode(stack: Stack, drop_padding: bool, tgt: Tensor, masks: Masks, memory: Tensor, memory_masks: Masks) -> Tensor:
    if not drop_padding or (masks.padding is None and memory_masks.padding is None):
        return stack.run_masked(tgt, masks, memory, memory_masks)
    masks, memory_masks = read_masks(masks, memory_masks)
    return stack.run_dropping(tgt, masks, memory, memory_masks)


def _for_child(layer: nn.Module, attention: nn.Module, masks: Masks, x: Tensor) -> Masks:
    is_ours = type(attention) is MultiheadAttention and not overridden_block(layer)
    return masks if is_ours else masks.as_stock_passes(x.dtype)


def _call_children(
    layer: Any, x: Tensor, masks: Masks, *blocks: tuple[Callable[[Tensor], Tensor], nn.Module]
) -> Tensor:
    """The layer as PyTorch's ordinary path runs it, so that every child sees the tensors that it would see there."""
    for block, norm in blocks:
        x = x + block(norm(x)) if layer.norm_first else norm(x + block(x))
    return zero_padding(x, masks, layer.self_attn.batch_first) if layer.drop_padding else x
