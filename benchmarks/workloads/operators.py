"""PyTorch's ways to compute attention, which both the attention peers and the model peers use."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.benchmarks import compat
from fusedformer.benchmarks.workloads.work import Unsupported, varying


def textbook_attention(
    q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, bias: Tensor | None = None, dropout: float = 0.0
) -> Tensor:
    """Matmul, masked softmax, matmul, on [batch, heads, length, dim]."""
    if k.size(1) != q.size(1):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = (q * q.size(-1) ** -0.5) @ k.mT
    if bias is not None:
        scores = scores + bias
    if keep is not None:
        scores = torch.where(keep, scores, -torch.inf)
    return F.dropout(scores.softmax(-1), dropout) @ v


def _require_gpu(x: Tensor) -> None:
    if x.is_cpu:
        raise Unsupported("needs a GPU")


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    longest: tuple[int, int],
    dropout: float = 0.0,
    causal: bool = False,
    **flash_options: object,
) -> Tensor:
    """Packed [tokens, heads, dim] on the operators behind `varlen_attn` and jagged SDPA.

    Called directly they take dropout, which `varlen_attn` does not, and cost the host less than either wrapper.
    """
    _require_gpu(q)
    q, k = q.to(v.dtype), k.to(v.dtype)  # Under autocast, rotary positions leave them in float32.
    starts = (query_starts, key_starts, *longest, dropout)
    if q.dtype != torch.float32:
        return compat.flash_attention(q, k, v, *starts, causal, False, **flash_options)[0]
    if flash_options.keys() - {"scale"}:
        raise Unsupported("takes this mask only in half precision")
    attend = compat.efficient_attention
    return attend(q[None], k[None], v[None], None, *starts, int(causal), q.requires_grad, **flash_options)[0].squeeze(0)


@torch.compiler.disable  # The operator has no shape function, so the compiled code pauses round it.
def cudnn_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    longest: tuple[int, int],
    dropout: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """As `varlen_attention`, on cuDNN's ragged operator. It gets contiguous tensors with equally many heads."""
    _require_gpu(q)
    if v.dtype == torch.float32:
        raise Unsupported("needs half precision")
    if k.size(1) != q.size(1):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    q, k, v = (x.to(v.dtype).contiguous() for x in (q, k, v))
    starts = (query_starts, key_starts, *longest)
    return varying(compat.cudnn_attention(q, k, v, None, *starts, q.requires_grad, dropout, causal)[0])
