"""The drop-in for `torch.nn.MultiheadAttention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.attention.api import attention, self_attention
from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.gemm.formats import read_weight
from fusedformer.kernels.gemm.operands import split_rows
from fusedformer.kernels.runtime.compat import children_of, has_one_input_weight
from fusedformer.layer.adapters import adapted, base_of, is_lora
from fusedformer.layer.attention import Attention, Source, merge_heads, split_heads
from fusedformer.layer.weights import Dense, Stacked, weight_and_bias, weight_of
from fusedformer.nn.dropin import DropIn, runs_stock
from fusedformer.nn.masks import Masks, check_tokens, extent
from fusedformer.packing import map_nested, plan_documents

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
        is_self, extra_keys = query is key and key is value and has_one_input_weight(self), count_extra_keys(self)
        masks = Masks.of(query, _NAMES, attn_mask, key_padding_mask, is_causal)
        masked = attn_mask is not None or key_padding_mask is not None or is_causal
        if runs_stock(self, nn.MultiheadAttention, query) or (
            nested and (masked or need_weights or extra_keys or not is_self)
        ):
            options: Any = {"need_weights": need_weights, "average_attn_weights": average_attn_weights}
            return nn.MultiheadAttention.forward(self, query, key, value, **masks.keywords(), **options)
        if nested:
            return map_nested(self._attend_packed, query), None

        batch_first, heads = self.batch_first, int(self.num_heads)
        w_q, w_k, w_v = input_weights(self)
        check_tokens("query", query, w_q, batch_first)
        if not is_self:
            check_tokens("key", key, w_k, batch_first, query)
            check_tokens("value", value, w_v, batch_first, query)
            if key.shape[:-1] != value.shape[:-1]:
                raise ValueError(f"value must be as long as key {list(key.shape)}, got {list(value.shape)}")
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
        options = {"dropout_p": weights.dropout_p, "return_weights": wanted}
        if is_self and not extra_keys:
            qkv = split_heads(linear(query, *weights.projections[0]), batch_first, 3, heads)
            results = self_attention(qkv, plan, **options)
        else:
            results = attention(*self._project(*weights.projections, query, key, value), plan, **options)
        out, probabilities = results if wanted else (results, None)
        out = out if is_self and not extra_keys else out.transpose(1, 2)
        if probabilities is not None:
            probabilities = probabilities if query.dim() == 3 else probabilities[0]
            if query.is_cuda and torch.is_autocast_enabled("cuda") and probabilities.dtype != torch.float64:
                probabilities = probabilities.float()  # as from autocast's softmax
        return linear(merge_heads(out, query, batch_first), *weights.out), probabilities

    def _project(self, qkv: Dense, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V as [batch, heads, length, dim], with the learned and the zero key appended."""
        is_stacked = has_one_input_weight(self)
        weights = split_rows(qkv.weight, [qkv.weight.shape[0] // 3] * 3) if is_stacked else input_weights(self)
        biases = (None,) * 3 if qkv.bias is None else qkv.bias.chunk(3)
        q, k, v = (
            split_heads(linear(x, weight, bias), self.batch_first, int(self.num_heads))
            for x, weight, bias in zip(inputs, weights, biases, strict=True)
        )
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, extra.to(x.dtype).view(x.shape[2:]).expand(x.shape[0], 1, -1, -1)], 1)
                for x, extra in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def _attend_packed(self, tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
        weights, source = read_attention(self), Source(plan_documents(tokens.shape[0], cu_seqlens))
        return linear(weights.attend(tokens, source, []), *weights.out)


def count_extra_keys(module: Any) -> int:
    return (weight_of(module, "bias_k") is not None) + bool(module.add_zero_attn)


def input_weights(module: Any) -> tuple[Tensor, ...]:
    """The tensors that hold the query's, the key's and the value's projection: one and the same, or three."""
    if has_one_input_weight(module):
        return (weight_of(module, "in_proj_weight"),) * 3
    return module.q_proj_weight, module.k_proj_weight, module.v_proj_weight


def read_attention(module: Any, cross: bool = False) -> Attention:
    """Like PyTorch, this reads `out_proj`'s weights and never calls it.

    So PEFT adapts both projections from a layer round the whole module, which merges them and applies no dropout.
    """
    lora, module = (module, base_of(module)) if is_lora(module, "MultiheadAttention") else (None, module)
    weight, bias = read_weight(weight_of(module, "in_proj_weight")), weight_of(module, "in_proj_bias")
    out_proj = children_of(module)["out_proj"]
    out_weight, out_bias = weight_and_bias(out_proj)
    out = Dense(read_weight(out_weight), out_bias)
    if lora is not None:
        (weight, bias), out = adapted(lora, weight, bias, drops=False), Dense(*adapted(out_proj, *out, drops=False))
    projections = Stacked(weight, bias, weight.shape[1]) if cross else (Dense(weight, bias),)
    heads, dropout_p = int(module.num_heads), float(module.dropout) if module.training else 0.0
    return Attention(projections, out, heads, heads, dropout_p, cross, module.batch_first)
