"""The same call on PyTorch's operators, for where the kernels do not run and for second derivatives.

All chunks are computed side by side, as [batch, heads, chunks, tokens of a chunk, dim], in float32 or wider.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from fusedformer.kernels.runtime.arguments import autocast_dtype, ceil_div
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.tracing import is_exporting, is_exporting_to_onnx, is_traced, surely

from .problem import Problem, divisors

_CHUNK = 32
_SHORT_CHUNK = 16  # Each document is padded to whole chunks, so short ones get these.
_SCAN_GROUP = 16
_SHORT_SCAN = 2 * _SCAN_GROUP  # Up to so many states are scanned as one group.
_CACHED_ELEMENTS = 2**17  # in each intermediate, for each thread


def attend(problem: Problem, return_state: bool) -> tuple[Tensor, Tensor | None]:
    """The output, and on request the state after each sequence."""
    if is_exporting() and not is_exporting_to_onnx() and _varies(problem.q.shape[2]):
        out, *finals = _attend_at_any_length(problem, return_state)
        return out, finals[0] if finals else None
    if autocast_dtype(problem.q) is not None:
        with torch.autocast(problem.q.device.type, enabled=False):
            return attend(problem, return_state)
    outs, state = [], problem.state
    pieces = _pieces(problem)
    for piece in pieces:
        out, state = _attend(piece._replace(state=state), return_state or piece is not pieces[-1])
        outs.append(out)
    # As on the kernels, the output of a projection's heads is stored so that merging them needs no copy.
    if surely(problem.q.stride(1) < problem.q.stride(2)):
        rows = [out.transpose(1, 2) for out in outs]
        return (torch.cat(rows, 1) if len(rows) > 1 else rows[0]).contiguous().transpose(1, 2), state
    return torch.cat(outs, 2) if len(outs) > 1 else outs[0], state


def _pieces(problem: Problem) -> list[Problem]:
    """A CPU is bound by its memory, unless it takes the sequence in pieces whose intermediates stay in its caches."""
    if not (problem.q.is_cpu and problem.causal and problem.cu_seqlens is None) or is_traced():
        return [problem]
    batch, heads, length, dim = problem.q.shape
    chunk = _chunk_size(dim)
    chunks = _CACHED_ELEMENTS * torch.get_num_threads() // max(batch * heads * chunk * max(dim, chunk), 1)
    if length <= (size := max(chunks, 1) * chunk):
        return [problem]
    tensors = [*problem[:3]] if problem.log_decay is None else [*problem[:3], problem.log_decay.expand(-1, -1, length)]
    pieces = zip(*(x.split(size, 2) for x in tensors), strict=True)
    return [problem._replace(**dict(zip(problem._fields, parts, strict=False))) for parts in pieces]


def _chunk_size(dim: int) -> int:
    """Each chunk has a state of dim x dim, so wide heads gain from fewer chunks."""
    return 2 * _CHUNK if dim > 128 else _CHUNK


def _allocate(problem: Problem, return_state: bool) -> list[Tensor]:
    out, dtype = problem.q.new_empty((*problem.q.shape[:3], problem.v.shape[3])), problem.q.dtype
    final = out.new_empty(problem.state_shape, dtype=torch.promote_types(dtype, torch.float32))
    return [out, final] if return_state else [out]


@exported_as("linear_attention_pytorch", _allocate)
def _attend_at_any_length(problem: Problem, return_state: bool) -> list[Tensor]:
    """The depth of the scan depends on the length, so an exported program keeps the call whole."""
    return [x.contiguous() for x in attend(problem, return_state) if x is not None]


def _attend(problem: Problem, return_state: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, log_decay, state, cu_seqlens = problem[:6]
    (batch, heads, length, _), dtype = q.shape, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(dtype) * problem.scale, k.to(dtype), v.to(dtype)
    if problem.normalize:  # The sum of a query's weights is its output for values of 1.
        v = F.pad(v, (0, 1), value=1.0)
    if heads != k.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    if log_decay is not None:
        log_decay = log_decay.expand(batch, heads, length)
    final: Tensor | None
    if length == 0 or problem.state_shape[0] == 0:
        out = torch.zeros_like(v) + _zero_from(q, k, v, log_decay)
        final = q.new_zeros(problem.state_shape) if state is None else state.clone()
    elif cu_seqlens is None and (length == 1 or (not problem.causal and log_decay is None)):
        final = k.mT * v if length == 1 else k.mT @ v  # Every query reads this one state.
        if state is not None:
            final = final + state if log_decay is None else final.addcmul(state, log_decay.exp()[..., None])
        elif log_decay is not None:
            final = final + _zero_from(log_decay)
        out = q @ final
    else:
        out, final = _chunked(problem._replace(q=q, k=k, v=v, log_decay=log_decay), return_state)
    if problem.normalize:
        out, total = out.split_with_sizes((out.shape[3] - 1, 1), 3)
        out = out / divisors(total)
    return out.to(problem.q.dtype), final if return_state else None


def _zero_from(*unused: Tensor | None) -> Tensor:
    """Adding it gives inputs that play no part a gradient of zeros, as the kernels do and as DDP waits for."""
    return torch.stack([x[..., :0].sum() for x in unused if x is not None]).sum()


class _Documents(NamedTuple):
    """Packed documents, moved apart so that each starts a chunk. Every shape follows from sizes, so nothing syncs."""

    tokens: Tensor  # [chunks * chunk]: the token at each place, or the length where there is none
    places: Tensor  # [length]: each token's place, or the number of places for those of no document
    first_chunks: Tensor  # [documents + 1]

    @staticmethod
    def of(cu_seqlens: Tensor, length: int, chunk: int) -> "_Documents":
        starts, device = cu_seqlens.long().clamp(0, length), cu_seqlens.device
        documents, tokens = starts.shape[0] - 1, torch.arange(length, device=device)
        first_chunks = starts // chunk + torch.arange(documents + 1, device=device)
        owners, size = torch.searchsorted(starts[1:], tokens, right=True), (length // chunk + documents) * chunk
        places = torch.where(owners < documents, tokens + (first_chunks * chunk - starts)[owners], size)
        return _Documents(starts.new_full((size + 1,), length).scatter(0, places, tokens)[:size], places, first_chunks)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Of x [batch, heads, n, width]. Row n is zeros."""
    return F.pad(x, (0, 0, 0, 1)).index_select(2, index)


def _chunked(problem: Problem, return_state: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v, log_decay, state, cu_seqlens = problem[:6]
    length, chunk, documents = q.shape[2], _chunk_size(q.shape[3]), None
    if cu_seqlens is not None:
        chunk = chunk if length >= 4 * chunk * problem.state_shape[0] else _SHORT_CHUNK
        documents = _Documents.of(cu_seqlens, length, chunk)

    def in_chunks(x: Tensor) -> Tensor:
        if documents is not None:
            return _rows(x, documents.tokens).unflatten(2, (-1, chunk))
        return (x[:, :, None] if length <= chunk else _in_groups(x, chunk)).contiguous()

    q, k, v = in_chunks(q), in_chunks(k), in_chunks(v)
    scores, from_start, to_end = q @ k.mT, None, None
    if log_decay is None:
        totals = q.new_zeros((1, 1, q.shape[2], 1))
    else:
        gaps = in_chunks(log_decay[..., None])
        between, sums = _sums_between(gaps), gaps.cumsum(3)
        weights, totals = _exp(between if problem.causal else between + between.mT), sums[..., -1, :]
        scores, from_start, to_end = scores * weights, _exp(sums), weights[..., -1, :, None]
    out, final = (scores.tril() if problem.causal else scores) @ v, None

    if return_state or state is not None or q.shape[2] > 1:
        added = k.mT @ _times(v, to_end)
        entering = _entering_states(added, totals, state, None if documents is None else documents.first_chunks[:-1])
        out = out + _times(q, from_start) @ entering
        if return_state:
            ends = slice(-1, None) if documents is None else documents.first_chunks[1:] - 1
            final = added[:, :, ends].addcmul(entering[:, :, ends], totals[:, :, ends, None].exp())
            final = final.transpose(1, 2).flatten(0, 1)
    if not problem.causal and q.shape[2] > 1:  # A second state runs from the end to the start.
        added = (k.mT @ _times(v, from_start)).flip(2)
        firsts = None if documents is None else q.shape[2] - documents.first_chunks[1:]
        out = out + _times(q, to_end) @ _entering_states(added, totals.flip(2), None, firsts).flip(2)
    out = out.flatten(2, 3)
    return out[:, :, :length] if documents is None else _rows(out, documents.places), final


def _entering_states(added: Tensor, totals: Tensor, state: Tensor | None, firsts: Tensor | None) -> Tensor:
    """The state before each chunk, from what each adds [batch, heads, chunks, dim, v dim] and its total log decay.

    Documents start afresh at the chunks `firsts`, from `state` or from zeros.
    """
    head = torch.zeros_like(added[:, :, :1]) if state is None or firsts is not None else state[:, :, None]
    if added.shape[2] == 1 and firsts is None:
        return head
    added, totals = torch.cat([head, added[:, :, :-1]], 2), totals.roll(1, 2)
    if firsts is not None:
        totals = totals.index_fill(2, firsts, -math.inf)
        if state is None:
            added = added.index_fill(2, firsts, 0.0)
        else:
            added = added.index_copy(2, firsts, state.transpose(0, 1)[None])
    return _scan(added.flatten(3), totals, firsts is not None).view(added.shape)


def _scan(x: Tensor, log_decay: Tensor, packed: bool) -> Tensor:
    """y[n] = exp(log_decay[n]) y[n - 1] + x[n], for x [..., n, width]: a scan in each group, then one of the groups.

    If `packed`, a log decay of -inf starts a document. What came before is then masked, because a product with 0 would
    carry NaN from one document into another, forward and backward.
    """
    count = x.shape[-2]
    if count <= _SHORT_SCAN:
        return _scan_by_steps(x, log_decay) if packed else _exp(_sums_between(log_decay)).tril() @ x
    log_decay = _in_groups(log_decay, _SCAN_GROUP)
    within, sums = _scan(_in_groups(x, _SCAN_GROUP), log_decay, packed), log_decay.cumsum(-2)
    if packed:
        afresh = (log_decay == -math.inf).cumsum(-2) > 0
        sums = sums.masked_fill(afresh, -math.inf)
    before = F.pad(_scan(within[..., :-1, -1, :], sums[..., :-1, -1, :], packed), (0, 0, 1, 0))[..., None, :]
    before = torch.where(afresh, 0.0, before) if packed else before
    return within.addcmul(_exp(sums), before).flatten(-3, -2)[..., :count, :]


def _scan_by_steps(x: Tensor, log_decay: Tensor) -> Tensor:
    count = x.shape[-2]
    if _varies(count):  # One unrolled loop then serves every count.
        x, log_decay = (F.pad(each, (0, 0, 0, _SHORT_SCAN + 1 - count)) for each in (x, log_decay))
    added, kept, afresh = (each.unbind(-2) for each in (x, _exp(log_decay), log_decay == -math.inf))
    states = [added[0]]
    for n in range(1, len(added)):
        states.append(added[n].addcmul(kept[n], torch.where(afresh[n], 0.0, states[-1])))
    return torch.stack(states, -2)[..., :count, :]


def _in_groups(x: Tensor, size: int) -> Tensor:
    """[..., n, width] -> [..., groups, size, width], padded with zeros."""
    count = x.shape[-2]
    # Always padding saves torch.compile a graph for each size that happens to divide.
    groups = count // size + 1 if _varies(count) else ceil_div(count, size)
    padding = groups * size - count
    return (F.pad(x, (0, 0, 0, padding)) if padding else x).unflatten(-2, (groups, size))


def _varies(size: int) -> bool:
    """Whether a trace has to serve other values of this size too."""
    return torch.compiler.is_compiling() and not has_static_value(size)


def _sums_between(log_decay: Tensor) -> Tensor:
    """[..., n, 1] -> [..., n, n], whose element (i, j) is the sum over j < t <= i.

    A difference of two running sums would lose the gentle decays that follow a steep one, and give NaN after -inf.
    """
    size = log_decay.shape[-2]
    return log_decay.expand(*log_decay.shape[:-1], size).tril(-1).cumsum(-2)


def _exp(x: Tensor) -> Tensor:
    """Factors so small that products with them would be subnormal become 0, for a CPU is very slow on those."""
    return F.threshold(x, math.log(torch.finfo(x.dtype).tiny) * 2 / 3, -math.inf).exp()


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor
