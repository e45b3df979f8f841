"""torch.nn's attention, whose query, key and value weights are stacked in that order, as branches of a layer."""

from typing import Any, NamedTuple

from torch import Tensor

from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.attention.mask import MaskPlan
from fusedformer.kernels.feedforward.api import linear
from fusedformer.sublayers import Dense, Stacked, Update


class Context(NamedTuple):
    """What the layers of a stack share during one call."""

    mask: MaskPlan
    batch_first: bool = True
    memory: Any = None
    memory_mask: MaskPlan | None = None


class SelfAttention(NamedTuple):
    qkv: Dense
    out: Dense
    heads: int
    dropout_p: float

    def attend(self, x: Tensor, context: Context) -> Tensor:
        """Up to but not including the output projection."""
        dim = x.shape[-1] // self.heads
        qkv = split_heads(linear(x, *self.qkv), context.batch_first, 3, self.heads, dim)
        return merge_heads(self_attention(qkv, context.mask, dropout_p=self.dropout_p), x, context.batch_first)

    def update(self, x: Tensor, context: Context) -> Update:
        return linear(self.attend(x, context), self.out.weight), self.out.bias


class CrossAttention(NamedTuple):
    qkv: Stacked | tuple[Dense, ...]  # the queries' projection, then the keys' and values'
    out: Dense
    heads: int
    dropout_p: float

    def update(self, x: Tensor, context: Context) -> Update:
        _, batch_first, memory, mask = context
        to_q, to_kv = self.qkv.parts() if isinstance(self.qkv, Stacked) else self.qkv
        shape = (self.heads, x.shape[-1] // self.heads)
        q = split_heads(linear(x, *to_q), batch_first, *shape)
        k, v = split_heads(linear(memory, *to_kv), batch_first, 2, *shape).unbind(2)
        out = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, dropout_p=self.dropout_p)
        return linear(merge_heads(out.transpose(1, 2), x, batch_first), self.out.weight), self.out.bias


def split_heads(x: Tensor, batch_first: bool, *shape: int) -> Tensor:
    """View [tokens, width], [batch, length, width] or [length, batch, width] as [batch, length, *shape]."""
    if x.dim() == 2:
        return x.view(1, x.shape[0], *shape)
    x = x.view(x.shape[0], x.shape[1], *shape)
    return x if batch_first else x.transpose(0, 1)


def merge_heads(out: Tensor, like: Tensor, batch_first: bool) -> Tensor:
    """Undo `split_heads` on [batch, length, heads, dim]. Attention lays its result out so that this is a view."""
    if like.dim() == 2:
        return out.reshape(out.shape[1], out.shape[2] * out.shape[3])
    return (out if batch_first else out.transpose(0, 1)).flatten(2)
