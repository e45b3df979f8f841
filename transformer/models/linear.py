"""The branch of a linear-attention layer: gated linear attention with one gate a head, as in RetNet and Mamba-2.

    log_decay = logsigmoid(decay(x))
    out = rms_norm(linear_attention(q, k, v, log_decay=log_decay))   # each head apart

There is no feature map and no division by the weights' sum, so rotary positions stay relative.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.linear_attention.api import linear_attention, step_in_cache
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.rotary.api import rotary
from fusedformer.layer.attention import Source, split_heads
from fusedformer.layer.weights import Projection, Update, project


class GatedLinearAttention(NamedTuple):
    qkv: Projection
    decay: Projection
    out: Projection
    heads: int
    kv_heads: int
    causal: bool
    states: Tensor | None  # this layer's part of `Cache.states`

    def update(self, x: Tensor, sources: list[Source], seeds: list[Tensor]) -> Update:
        return linear(self.attend(x, sources[0]), self.out.weight), self.out.bias  # type: ignore[arg-type,return-value]

    def attend(self, x: Tensor, source: Source) -> Tensor:
        """Up to but not including the output projection."""
        counts = self.heads, self.kv_heads, self.kv_heads
        q, k, v = split_heads(project(self.qkv, x), True, sum(counts)).transpose(1, 2).split_with_sizes(counts, 1)
        if source.inv_freq is not None:
            q, k = rotary(q, k, source.positions, inv_freq=source.inv_freq)
        gates = project(self.decay, x)
        log_decay = F.logsigmoid(gates.to(torch.promote_types(gates.dtype, torch.float32))).transpose(1, 2)
        if source.alibi_slopes is not None:  # ALiBi multiplies a weight by exp(-slope) for each step, as a decay does.
            log_decay = log_decay - source.alibi_slopes[:, None]
        cu_seqlens = source.mask.intervals.cu_queries
        if self.states is None:
            out = linear_attention(q, k, v, causal=self.causal, log_decay=log_decay, cu_seqlens=cu_seqlens)
        elif source.reads_cache:
            out = step_in_cache(q, k, v, log_decay, self.states, source.positions[:, 0])
        else:
            out, final = linear_attention(q, k, v, log_decay=log_decay, cu_seqlens=cu_seqlens, return_state=True)
            self.states.copy_(final[: len(self.states), None])  # Both copies, whichever the first step reads.
        return add_norm(out.transpose(1, 2), norm="rms", out_dtype=out.dtype).flatten(2)
