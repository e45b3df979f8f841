"""The drop-in for `torch.nn.MultiheadAttention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.feedforward.api import linear
from fusedformer.nn.branches import Context, SelfAttention, merge_heads, split_heads
from fusedformer.nn.dropin import DropIn, runs_stock
from fusedformer.nn.masks import Masks, check_tokens, extent
from fusedformer.packing import map_nested
from fusedformer.sublayers import Dense, weight_of

_NAMES = ("attn_mask", "key_padding_mask", "is_causal")


class MultiheadAttention(nn.MultiheadAttention, DropIn):
    """`torch.nn.MultiheadAttention` on the fused kernels. A query that sees no key has zero weights, not NaN."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        nested = any(getattr(x, "is_nested", False) for x in (query, key, value))
        is_self, extra_keys = query is key and key is value and self._qkv_same_embed_dim, count_extra_keys(self)
        masked = attn_mask is not None or key_padding_mask is not None or is_causal
        if runs_stock(self, nn.MultiheadAttention, query) or (
            nested and (masked or need_weights or extra_keys or not is_self)
        ):
            return nn.MultiheadAttention.forward(
                self,
                query,
                key,
                value,
                key_padding_mask=key_padding_mask,
                need_weights=need_weights,
                attn_mask=attn_mask,
                average_attn_weights=average_attn_weights,
                is_causal=is_causal,
            )
        if nested:
            return map_nested(self._attend_packed, query), None

        batch_first, (heads, dim) = self.batch_first, head_shape(self)
        w_q, w_k, w_v = input_weights(self)
        check_tokens("query", query, w_q, batch_first)
        if not is_self:
            check_tokens("key", key, w_k, batch_first, query)
            check_tokens("value", value, w_v, batch_first, query)
            if key.shape[:-1] != value.shape[:-1]:
                raise ValueError(f"value must be as long as key {list(key.shape)}, got {list(value.shape)}")
        masks = Masks(_NAMES, attn_mask, key_padding_mask, is_causal)
        masks.check(query, key, heads, batch_first)
        if need_weights:  # PyTorch ignores the hint then
            masks = masks._replace(is_causal=False)
        if extra_keys:
            scores, padding = (None if m is None else F.pad(m, (0, extra_keys)) for m in (attn_mask, key_padding_mask))
            masks = masks._replace(scores=scores, padding=padding)
        batch, queries = extent(query, batch_first)
        plan = masks.plan(batch, heads, queries, extent(key, batch_first)[1] + extra_keys)

        weights = read_attention(self)
        wanted: Any = need_weights and ("mean" if average_attn_weights else True)
        options: Any = {"dropout_p": weights.dropout_p, "return_weights": wanted}
        if is_self and not extra_keys:
            qkv = split_heads(linear(query, *weights.qkv), batch_first, 3, heads, dim)
            results = self_attention(qkv, plan, **options)
            out, probabilities = results if wanted else (results, None)
        else:
            results = attention(*self._project(weights.qkv, query, key, value), plan, **options)
            out, probabilities = results if wanted else (results, None)
            out = out.transpose(1, 2)
        if probabilities is not None:
            probabilities = probabilities if query.dim() == 3 else probabilities[0]
            if query.is_cuda and torch.is_autocast_enabled("cuda") and probabilities.dtype != torch.float64:
                probabilities = probabilities.float()  # as from autocast's softmax
        return linear(merge_heads(out, query, batch_first), *weights.out), probabilities

    def _project(self, qkv: Dense, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V as [batch, heads, length, dim], with the learned and the zero key appended."""
        weights = qkv.weight.chunk(3) if self._qkv_same_embed_dim else input_weights(self)
        biases = (None,) * 3 if qkv.bias is None else qkv.bias.chunk(3)
        shape = head_shape(self)
        q, k, v = (
            split_heads(linear(x, weight, bias), self.batch_first, *shape)
            for x, weight, bias in zip(inputs, weights, biases, strict=True)
        )
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, extra.to(x.dtype).view(shape).expand(x.shape[0], 1, *shape)], 1)
                for x, extra in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def _attend_packed(self, tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
        weights, count = read_attention(self), tokens.shape[0]
        return linear(weights.attend(tokens, Context(Mask(cu_seqlens=cu_seqlens).plan(count, count))), *weights.out)


def head_shape(module: Any) -> tuple[int, int]:
    """The number of heads and their width. PyTorch's forward does not read `head_dim`, which may be out of date."""
    heads = int(module.num_heads)
    return heads, int(module.embed_dim) // heads


def count_extra_keys(module: Any) -> int:
    return (weight_of(module, "bias_k") is not None) + bool(module.add_zero_attn)


def input_weights(module: Any) -> tuple[Tensor, ...]:
    """The tensors that hold the query's, the key's and the value's projection: one and the same, or three."""
    if module._qkv_same_embed_dim:
        return (weight_of(module, "in_proj_weight"),) * 3
    return module.q_proj_weight, module.k_proj_weight, module.v_proj_weight


def read_attention(module: Any) -> SelfAttention:
    """Like PyTorch, this reads `out_proj`'s weights and never calls it."""
    qkv = Dense(weight_of(module, "in_proj_weight"), weight_of(module, "in_proj_bias"))
    dropout_p = float(module.dropout) if module.training else 0.0
    return SelfAttention(qkv, Dense.of(module._modules["out_proj"]), int(module.num_heads), dropout_p)
