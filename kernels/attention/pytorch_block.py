"""One dense block of scores on PyTorch's operators: by SDPA where that is safe, and otherwise written out."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import needs_grad
from fusedformer.kernels.runtime.tracing import is_exporting_to_onnx

from .mask_function import LazyKeep
from .problem import Problem
from .torch_sdpa import call_sdpa


class Result(NamedTuple):
    out: Tensor
    lse: Tensor | None
    weights: Tensor | None


def _geometry(problem: Problem) -> tuple[Tensor, list[Tensor]]:
    """Each query's own position among the keys, [batch or 1, 1, L, 1], and the conditions for seeing a key."""
    intervals, device = problem.intervals, problem.q.device
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    rows, columns = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    q_start: Tensor | int = 0
    k_start: Tensor | int = 0
    offset: Tensor | int = keys - queries
    conditions = []
    if intervals.cu_queries is not None and intervals.cu_keys is not None:
        cu_q, cu_k = intervals.cu_queries.contiguous(), intervals.cu_keys
        following = torch.searchsorted(cu_q, rows, right=True)
        document, following = following - 1, following.clamp(max=cu_q.shape[0] - 1)
        q_start, k_start = cu_q[document], cu_k[document]
        offset = cu_k[following] - k_start - (cu_q[following] - q_start)
        conditions.append((columns >= k_start) & (columns < cu_k[following]))
    if intervals.offsets is not None:
        offset = intervals.offsets[:, None, None, None]
    elif intervals.offset is not None:
        offset = intervals.offset
    position = rows - q_start + offset + k_start
    if intervals.left is not None:
        conditions.append(columns >= position - intervals.left)
    if intervals.right is not None:
        conditions.append(columns <= position + intervals.right)
    if intervals.key_lengths is not None:
        conditions.append(columns < intervals.key_lengths[:, None, None, None])
    return position, conditions


def is_plain_sdpa(problem: Problem) -> bool:
    """Whether SDPA needs no mask tensor for this, only perhaps `is_causal`."""
    intervals = problem.intervals
    if problem.bias is not None or problem.relative_bias is not None or problem.keep is not None:
        return False
    if problem.function.text or not fits_sdpa(problem):
        return False
    offset = problem.k.shape[2] - problem.q.shape[2] if intervals.offset is None else intervals.offset
    others = (intervals.left, intervals.offsets, intervals.key_lengths, intervals.cu_queries)
    return intervals.is_everything() or (intervals.right == 0 and offset == 0 and all(x is None for x in others))


def fits_sdpa(problem: Problem) -> bool:
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    if problem.sinks is not None or problem.slopes is not None or problem.softcap is not None:
        return False
    if not torch.compiler.is_compiling() and compat.in_forward_mode():
        return False  # its fused kernels have no forward-mode derivative
    # Its fused kernels give NaN for a scale from 0 down, and wrong gradients for rows of huge negative bias.
    return problem.scale > 0 and k.numel() > 0 and (bias is None or not needs_grad(q, k, v, bias))


def _stored_bias(problem: Problem, table: Tensor) -> Tensor:
    """The relative bias of every pair, [batch or 1, heads, L, S]."""
    reach, columns = table.shape[1] // 2, torch.arange(problem.k.shape[2], device=table.device)
    index = (columns - _geometry(problem)[0]).clamp(-reach, reach) + reach
    stored = table.index_select(1, index.flatten()).unflatten(1, index.shape)
    return stored[None] if index.dim() == 2 else stored[:, :, 0].transpose(0, 1)


def attend_block(problem: Problem, lse: bool, weights: bool = False, survivors: Tensor | None = None) -> Result:
    if isinstance(problem.keep, LazyKeep):
        problem = problem._replace(keep=problem.keep.compute())
    if problem.relative_bias is not None:
        stored = _stored_bias(problem, problem.relative_bias)
        problem = problem._replace(bias=stored if problem.bias is None else problem.bias + stored, relative_bias=None)
    q, k, v, bias, keep, dropout_p = problem.q, problem.k, problem.v, problem.bias, problem.keep, problem.dropout.p
    # On a GPU, SDPA gives NaN when it drops everything. And with a bias, needing gradients must not change the draws.
    own_dropout = dropout_p == 1 or (dropout_p > 0 and bias is not None)
    fused = not (own_dropout or lse or weights) and fits_sdpa(problem)

    def sdpa(mask: Tensor | None, causal: bool) -> Tensor:
        return call_sdpa(q, k, v, mask, dropout_p, causal, problem.scale)

    if fused and is_plain_sdpa(problem):
        return Result(sdpa(None, problem.intervals.right is not None), None, None)
    position = None
    if problem.slopes is not None or not problem.intervals.is_everything():
        position, conditions = _geometry(problem)
        for condition in conditions:
            keep = condition if keep is None else keep & condition
    if fused and (bias is None or bias.dtype == q.dtype):
        mask = keep if bias is None else bias if keep is None else torch.where(keep, bias, -torch.inf)
        assert mask is not None
        if q.is_cpu and not is_exporting_to_onnx():
            return Result(sdpa(mask, False), None, None)
        # Not every GPU backend or ONNX runtime takes a broadcast key axis, or gives zeros for a row that sees nothing.
        empty = ~(mask if bias is None else mask > -torch.inf).any(-1, keepdim=True)
        mask = mask.expand(*mask.shape[:-1], k.shape[2])
        mask = mask | empty if bias is None else mask.masked_fill(empty, 0)
        return Result(sdpa(mask, False).masked_fill(empty, 0), None, None)
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        return _attend_explicitly(problem._replace(keep=keep), position, lse, weights, survivors)


def _attend_explicitly(problem: Problem, position: Any, lse: bool, weights: bool, survivors: Tensor | None) -> Result:
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    q, k, v = problem.q.to(dtype), problem.k.to(dtype), problem.v.to(dtype)
    (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    rows = heads // max(kv_heads, 1) * queries  # a KV head's query heads, folded into rows
    products = q.reshape(batch, kv_heads, rows, dim) @ k.transpose(2, 3)
    scores = products.view(batch, heads, queries, keys) * problem.scale
    if problem.softcap is not None:
        scores = torch.tanh(scores / problem.softcap) * problem.softcap
    if problem.slopes is not None:
        distance = (position - torch.arange(keys, device=q.device)).abs()
        scores = scores - _slopes_by_query(problem, problem.slopes.to(dtype)) * distance
    if problem.bias is not None:
        scores = scores + problem.bias.to(dtype)
    if problem.keep is not None:
        scores = torch.where(problem.keep, scores, -torch.inf)
    if problem.sinks is not None:
        scores = torch.cat([scores, problem.sinks.to(dtype)[:, None, None].expand(batch, heads, queries, 1)], dim=-1)
    p = _softmax(scores)
    if problem.sinks is not None:
        p = p[..., :keys]
    p = F.dropout(p, problem.dropout.p) if survivors is None else p * survivors * problem.dropout.gain
    out = (p.reshape(batch, kv_heads, rows, keys) @ v).view(batch, heads, queries, v_dim).to(problem.q.dtype)
    return Result(out, _log_sum_exp(scores) if lse else None, p.to(out.dtype) if weights else None)


def _slopes_by_query(problem: Problem, slopes: Tensor) -> Tensor:
    """Each query's ALiBi slope, as [batch or 1, heads, L or 1, 1]."""
    if (boundaries := problem.intervals.cu_queries) is None or slopes.shape[0] == 1:
        return slopes[:, :, None, None]
    rows = torch.arange(problem.q.shape[2], device=slopes.device)
    documents = torch.searchsorted(boundaries.contiguous(), rows, right=True) - 1
    return slopes[documents.clamp(0, slopes.shape[0] - 1)].T[None, :, :, None]


def _softmax(scores: Tensor) -> Tensor:
    """A softmax that gives zeros for a row whose keys are all masked."""
    if not is_exporting_to_onnx():
        return compat.safe_softmax(scores, -1)
    return scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)


def _log_sum_exp(scores: Tensor) -> Tensor:
    """With a finite gradient for a row that sees nothing."""
    empty = (scores == -torch.inf).all(-1)
    return scores.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -torch.inf)
