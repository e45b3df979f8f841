"""Causal linear attention with a decay for each token and head. Its default peer is causal softmax attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads.attention import Attention
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Unsupported, optional

_STRIP = 256


def textbook_linear_attention(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    """A loop over strips of tokens: the quadratic form within each, and a state between them."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    state, outs = log_decay.new_zeros(*q.shape[:2], q.size(3), v.size(3)), []
    for query, key, value, gates in zip(*(x.split(_STRIP, 2) for x in (q, k, v, log_decay)), strict=True):
        query, key, value = (x.to(state.dtype) for x in (query, key, value))
        sums = gates.cumsum(2)[..., None]
        scores = query @ key.mT * (sums - sums.mT).tril().exp().tril()
        outs.append(scores @ value + query * sums.exp() @ state)
        state = state * sums[:, :, -1:].exp() + (key * (sums[:, :, -1:] - sums).exp()).mT @ value
    return (torch.cat(outs, 2) / math.sqrt(q.size(3))).to(q.dtype)


def _fla_operators(x: Inputs) -> Any:
    operators = optional("fla.ops.simple_gla", x.q.device)
    if x.q.size(1) != x.k.size(1):
        raise Unsupported("has no grouped heads")
    return operators


def _fla(name: str) -> Callable[[Inputs], Tensor]:
    """It takes [batch, length, heads, dim], which is how the inputs lie in memory."""

    def forward(x: Inputs) -> Tensor:
        attend = getattr(_fla_operators(x), name)
        return attend(*(t.transpose(1, 2) for t in (x.q, x.k, x.v, x.log_decay)))[0].transpose(1, 2)

    return forward


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Attention):
    mask: str = "causal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask != "causal" or self.bias or self.dropout:
            raise ValueError("linear attention takes only the causal mask, and neither a bias nor dropout")

    @property
    def shape(self) -> str:
        return f"linear {super().shape}"

    def inputs(self, device: torch.device, weights: Tensor | None) -> Inputs:
        x, (batch, heads, length) = super().inputs(device, weights), self.sizes
        gates = F.logsigmoid(torch.randn(batch, length, heads, device=device)) / 16  # as in gated linear attention
        x.log_decay = gates.transpose(1, 2).requires_grad_(self.train)
        x.leaves.append(x.log_decay)
        return x

    def cost(self, x: Inputs) -> Cost:
        """The recurrence writes the state and reads it for each token. Its backward does twice that."""
        batch, heads, length = self.sizes
        flops, moved = 4 * batch * heads * length * self.head_dim**2, 2 * (x.q.nbytes + x.k.nbytes) + x.log_decay.nbytes
        return Cost(batch * length, *((3 * flops, 3 * moved) if self.train else (flops, moved)))

    def hidden_tiles(self, x: Inputs) -> Any:
        return None

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        return lambda x: ff.linear_attention(x.q, x.k, x.v, log_decay=x.log_decay)

    def peers(self) -> dict[str, Provider]:
        return {
            "default": Provider(self.sdpa(self.dense()), reference=self.softmax_reference),
            "chunked": Provider(lambda x: textbook_linear_attention(x.q, x.k, x.v, x.log_decay)),
            "fla": Provider(_fla("chunk_simple_gla"), compiled=True, searches=True),
            "fla-fused": Provider(_fla("fused_chunk_simple_gla"), compiled=True),
        }

    def softmax_reference(self, x: Inputs) -> list[Tensor]:
        return super().reference(x.changed(leaves=x.leaves[:3]))

    def step(self, provider: Provider, inputs: Inputs) -> list[Tensor]:
        """SDPA leaves the decay unused."""
        out = provider.forward(inputs)
        if not self.train:
            return [out]
        gradients = torch.autograd.grad(out, inputs.leaves, inputs.upstream, allow_unused=True)
        return [out.detach(), *(gradient for gradient in gradients if gradient is not None)]

    def reference(self, x: Inputs) -> list[Tensor]:
        leaves = [t.detach().to(self.exact_dtype).requires_grad_(self.train) for t in self.excerpt(x, x.leaves)]
        out = textbook_linear_attention(*leaves)
        upstream = x.upstream[self.checked].to(out.dtype) if self.train else None
        return [out.detach(), *(torch.autograd.grad(out, leaves, upstream) if self.train else ())]
