"""Textbook attention, and the meaning of `Mask` spelled out query by query."""

import itertools

import torch

import fusedformer as ff
from support.judge import DEVICE, check, randn


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def qkv(batch=1, heads=2, queries=70, keys=None, dim=32, *, kv_heads=None, v_dim=None, dtype=torch.float16, grad=True):
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    return {
        "q": randn(batch, heads, queries, dim, dtype=dtype, grad=grad),
        "k": randn(batch, kv_heads, keys, dim, dtype=dtype, grad=grad),
        "v": randn(batch, kv_heads, keys, v_dim or dim, dtype=dtype, grad=grad),
    }


def spell_out(mask, batch, queries, keys):
    """Bool [batch, 1 or heads, L, S] of visible pairs, and each query's own position [batch, 1, L, 1]."""
    mask = mask or ff.Mask()
    seen = torch.zeros(batch, 1, queries, keys, dtype=torch.bool)
    position = torch.zeros(batch, 1, queries, 1, dtype=torch.int64)
    q_bounds = [0, queries] if mask.cu_seqlens is None else mask.cu_seqlens.tolist()
    k_bounds = [0, keys] if mask.cu_seqlens is None else q_bounds
    k_bounds = k_bounds if mask.cu_seqlens_k is None else mask.cu_seqlens_k.tolist()
    left, right = mask.window or (None, None)
    alike = mask.key_lengths is None and not torch.is_tensor(mask.q_offset)
    for b in [slice(None)] if alike else range(batch):
        length = keys if mask.key_lengths is None else int(mask.key_lengths[b])
        for (q0, q1), (k0, k1) in zip(itertools.pairwise(q_bounds), itertools.pairwise(k_bounds), strict=True):
            offset = int(mask.q_offset[b]) if torch.is_tensor(mask.q_offset) else mask.q_offset
            offset = (k1 - k0) - (q1 - q0) if offset is None else offset
            for i in range(q0, q1):
                own = position[b, 0, i] = k0 + offset + i - q0
                first = k0 if left is None else max(k0, own - left)
                end = min(k1, length, own + 1 if mask.causal else k1, k1 if right is None else own + right + 1)
                seen[b, 0, i, first : max(end, first)] = True
    seen = seen.to(DEVICE)
    return seen if mask.keep is None else seen & mask.keep, position.to(DEVICE)


def textbook(
    q, k, v, mask=None, *, bias=None, scale=None, softcap=None, sinks=None, alibi_slopes=None, relative_bias=None,
    return_lse=False, return_weights=False, dropout_p=0.0, survivors=None,
):  # fmt: skip
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    seen, position = spell_out(mask, batch, queries, keys)
    if mask is not None and mask.key_lengths is not None:
        used = (torch.arange(keys, device=DEVICE) < mask.key_lengths[:, None])[:, None, :, None]
        k, v = k.where(used, 0), v.where(used, 0)
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * (position - torch.arange(keys, device=DEVICE)).abs()).to(
            q.dtype
        )
    if relative_bias is not None:
        reach = relative_bias.shape[1] // 2
        index = (torch.arange(keys, device=DEVICE) - position).clamp(-reach, reach) + reach
        # Indexing in half precision would also sum the gradient in it, which is too easy a standard.
        table = relative_bias.to(torch.promote_types(relative_bias.dtype, torch.float32))
        scores = scores + table[torch.arange(heads, device=DEVICE)[:, None, None], index].to(q.dtype)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(batch, heads, queries, 1)], dim=-1)
    empty = (scores == -torch.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(dim=-1).masked_fill(empty, 0)[..., :keys]
    if dropout_p:
        weights = weights * survivors / (1 - dropout_p)
    results = [weights @ v]
    if return_lse:
        lse = scores.logsumexp(dim=-1).masked_fill(empty[..., 0], -torch.inf)
        results.append(lse.to(torch.promote_types(q.dtype, torch.float32)))
    if return_weights:
        results.append(weights.mean(dim=1) if return_weights == "mean" else weights)
    return tuple(results) if len(results) > 1 else results[0]


def survivors_of(q, k, mask, dropout_p, seed):
    """The dropout mask that a call of these sizes draws after `manual_seed(seed)`."""
    q, k = (torch.zeros(*q.shape[:2], x.shape[2], 16, device=DEVICE, dtype=torch.float16) for x in (q, k))
    documents = mask and ff.Mask(cu_seqlens=mask.cu_seqlens, cu_seqlens_k=mask.cu_seqlens_k)
    torch.manual_seed(seed)
    with ff.backend("triton"):
        return ff.attention(q, k, k, documents, dropout_p=dropout_p, return_weights=True)[1] != 0


def check_attention(kernels=("attention_fwd",), **inputs):
    """`judge.check` for `ff.attention`, giving the textbook the same dropout mask."""
    survivors = None
    if inputs.get("dropout_p"):
        survivors = survivors_of(inputs["q"], inputs["k"], inputs.get("mask"), inputs["dropout_p"], seed=7)

    def fused(**arguments):
        torch.manual_seed(7)
        return ff.attention(**arguments)

    check(fused, lambda **arguments: textbook(**arguments, survivors=survivors), kernels, **inputs)
