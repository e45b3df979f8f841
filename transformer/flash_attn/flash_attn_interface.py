"""The functions of flash-attn 2, with its signatures, defaults and layouts, so that only the import changes.

flash-attn puts the length before the heads, and `attention` puts it after. Every translation here is a view.
"""

import numbers
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention import api, paged_cache
from fusedformer.kernels.attention.api import Options
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.attention.problem import MAX_SPLITS
from fusedformer.kernels.rotary.api import rotary_into_cache
from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.replay.api import replayable


class _Cache(NamedTuple):
    k: Tensor
    v: Tensor
    used: Tensor  # flash-attn's `cache_seqlens`
    rows: Tensor | None  # its `cache_batch_idx`
    leftpad: Tensor | None
    block_table: Tensor | None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [batch, L, heads, dim], and k and v are [batch, S, kv heads, dim]. The result is shaped like q.

    `causal` and `window_size` line the last query up with the last key. A negative side of the window is no bound, and
    a `softcap` of 0 is no cap. `return_attn_probs` gives (out, log-sum-exp [batch, heads, L], an empty tensor).
    """
    _check_axes("batch, seqlen, nheads, headdim", q=q, k=k, v=v)
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _returned(*_attend(q, k, v, _mask(causal, window_size), options))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with kv [batch, S, 2, kv heads, dim]."""
    _check_axes("batch, seqlen, 2, nheads, headdim", kv=kv)
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with qkv [batch, L, 3, heads, dim]. Its gradient is written as one tensor."""
    _check_axes("batch, seqlen, 3, nheads, headdim", qkv=qkv)
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _returned(*_attend_packed(qkv, _mask(causal, window_size), options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, on packed sequences [tokens, heads, dim]. The log-sum-exp is [heads, tokens].

    The schedule needs no longest length, so `max_seqlen_q` and `max_seqlen_k` are not read. With `block_table`, k and v
    are [pages, page size, kv heads, dim], and there is no gradient.
    """
    _check_axes("total, nheads, headdim", q=q)
    if block_table is None:
        _check_axes("total, nheads, headdim", k=k, v=v)
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    else:
        _check_axes("num_blocks, page_block_size, nheads, headdim", k=k, v=v)
    arguments.check_integers("cu_seqlens_q", cu_seqlens_q)
    arguments.check_integers("cu_seqlens_k", cu_seqlens_k)
    mask = _mask(causal, window_size, cu_seqlens=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    results = _attend(q.unsqueeze(0), k, v, mask, options._replace(block_table=block_table))
    return _returned(*(x.squeeze(0) for x in results))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with kv [tokens, 2, kv heads, dim]."""
    _check_axes("total, 2, nheads, headdim", kv=kv)
    k, v = kv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with qkv [tokens, 3, heads, dim]. Its gradient is written as one tensor."""
    _check_axes("total, 3, nheads, headdim", qkv=qkv)
    arguments.check_integers("cu_seqlens", cu_seqlens)
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    results = _attend_packed(qkv.unsqueeze(0), _mask(causal, window_size, cu_seqlens=cu_seqlens), options)
    return _returned(*(x.squeeze(0) for x in results))


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v to the caches in place, then attend to them. As in flash-attn, the result has no gradient.

    Args:
        q, k, v: [batch, L, heads, dim], and [batch, new tokens, kv heads, dim].
        k_cache, v_cache: [rows, capacity, kv heads, dim], or with `block_table` [pages, page size, kv heads, dim].
        rotary_cos, rotary_sin: [positions, pairs]. New keys and the queries stand at `cache_seqlens` and after, except
            that with neither `causal` nor a window all queries stand at `cache_seqlens`.
        cache_seqlens: the slots in use before this call, left padding included. It is not changed.
        cache_batch_idx, cache_leftpad: [batch]: each sequence's row of the caches, and its first slot there.
        num_splits: of each sequence's keys, for split-KV; 0 chooses.
    """
    _check_axes("batch, seqlen, nheads, headdim", q=q, k_cache=k_cache, v_cache=v_cache)
    _check_new_tokens(q, k, v, rotary_cos, rotary_sin, cache_seqlens)
    if num_splits > MAX_SPLITS:
        raise ValueError(f"num_splits is limited to {MAX_SPLITS}, got {num_splits}")
    if block_table is not None:
        arguments.check_integers("block_table", block_table)
        _check_axes("batch, max_num_blocks_per_seq", block_table=block_table)
    if not isinstance(cache_seqlens, Tensor):  # As a tensor, it lets one replay serve every step.
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        used, new = capacity if cache_seqlens is None else cache_seqlens, 0 if k is None else k.shape[1]
        if not isinstance(used, int | numbers.Integral | torch.SymInt):
            raise TypeError(f"cache_seqlens must be an int or a tensor, got {type(used).__name__}")
        if not 0 <= used <= capacity - new:
            raise ValueError(f"cache_seqlens must leave room for {new} new tokens in a cache of {capacity}, got {used}")
        cache_seqlens = torch.full((q.shape[0],), used, dtype=torch.int32, device=q.device)
    cache = _Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    options = _options(0.0, softmax_scale, softcap, alibi_slopes, False, return_softmax_lse)
    rotation = None if rotary_cos is None else (rotary_cos, rotary_sin), rotary_interleaved
    return _append_and_attend(q, k, v, cache, rotation, causal, window_size, options, max(num_splits, 0))


@replayable
def _append_and_attend(
    q: Tensor, k: Any, v: Any, cache: _Cache, rotation: Any, causal: bool, window: Any, options: Options, splits: int
) -> Any:
    """`rotation` is the pair of rotary tables or None, and whether the layout is interleaved."""
    table, queries, new = _as_pages(q, cache), q.shape[1], 0 if k is None else k.shape[1]
    capacity = table.shape[1] * cache.k.shape[1]
    _check_per_sequence("cache_seqlens", cache.used, q)
    _check_values(cache, capacity - new)
    earlier = cache.used if cache.leftpad is None else cache.used - cache.leftpad
    lengths, offsets = (earlier + more if more else earlier for more in (new, new - queries))
    mask = _mask(causal, window, key_lengths=lengths, q_offset=offsets)
    caches = cache.k.transpose(1, 2), cache.v.transpose(1, 2)
    problem = api.paged_problem(q.transpose(1, 2), *caches, table, mask, options)
    problem = problem._replace(first_slots=cache.leftpad, splits=splits)
    sequences = paged_cache.read_and_check(problem)  # Nothing is written until every check has passed.
    if k is not None:
        # flash-attn takes a side of the window that spans the whole cache for no bound.
        is_ordered = mask.causal or any(side is not None and side < capacity for side in mask.window or ())
        keywords = {"inv_freq": None, "tables": rotation[0], "interleaved": rotation[1], "block_table": table}
        new_tokens = k.transpose(1, 2), v.transpose(1, 2)
        problem = problem._replace(q=_append(problem.q, *new_tokens, caches, cache.used, is_ordered, keywords))
    with _keeping_half_precision(q):
        out, *lse = api.attend_paged(problem, options.return_lse, sequences)
    out = _laid_out_like(q, out.transpose(1, 2))
    return (out, *lse) if lse else out


def _append(
    q: Tensor, k: Tensor, v: Tensor, caches: tuple[Tensor, Tensor], used: Tensor, is_ordered: bool, keywords: Any
) -> Tensor:
    """Write the new tokens after the `used` slots, and return the rotated queries. Heads come before lengths here.

    If `is_ordered`, the queries have consecutive positions. Otherwise they all have the first new key's.
    """

    def positions(count: int) -> Tensor:
        return used[:, None] if count == 1 else used[:, None] + torch.arange(count, device=used.device)

    queries, new, tables = q.shape[2], k.shape[2], keywords["tables"]
    if tables is not None and _is_readable(used):
        last = max(used.tolist()) + max(new, queries if is_ordered else 1)
        if last > tables[0].shape[0]:
            raise ValueError(f"rotary_cos has {tables[0].shape[0]} positions, but this call needs {last}")
    if queries == new and (is_ordered or queries == 1):
        return rotary_into_cache(q, k, v, positions(new), *caches, **keywords)[0]
    # The queries have other positions than the keys, so each take a launch, in which the others have no heads.
    rotary_into_cache(k[:, :0], k, v, positions(new), *caches, **keywords)
    if tables is None:
        return q
    own = positions(queries) if is_ordered else used[:, None].expand(-1, queries)
    unused = caches[0][:, :0]
    return rotary_into_cache(q, q[:, :0], q[:, :0], own, unused, unused, **keywords)[0]


def _as_pages(q: Tensor, cache: _Cache) -> Tensor:
    """The block table. In a cache that has none, each sequence's row counts as its only page."""
    for name, tensor in ("cache_batch_idx", cache.rows), ("cache_leftpad", cache.leftpad):
        if tensor is not None:
            if cache.block_table is not None:
                raise ValueError(f"{name} cannot be combined with block_table")
            _check_per_sequence(name, tensor, q)
    if cache.block_table is not None:
        return cache.block_table
    if cache.rows is not None:
        return cache.rows[:, None]
    if cache.k.shape[0] < q.shape[0]:
        raise ValueError(f"k_cache must have a row for each of the {q.shape[0]} sequences, got {cache.k.shape[0]}")
    return torch.arange(q.shape[0], dtype=torch.int32, device=q.device)[:, None]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> tuple[Tensor, ...]:
    with _keeping_half_precision(q, k, v):
        out, *lse = api.attend_separate(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, mask, options)
    return _laid_out_like(q, out.transpose(1, 2)), *lse


def _attend_packed(qkv: Tensor, mask: Mask, options: Options) -> tuple[Tensor, ...]:
    with _keeping_half_precision(qkv):
        out, *lse = api.attend_packed(qkv, mask, options)
    return _laid_out_like(qkv, out), *lse


def _keeping_half_precision(q: Tensor, *others: Tensor) -> AbstractContextManager[Any]:
    """flash-attn ignores autocast. So autocast applies here only to inputs that flash-attn would refuse."""
    would_cast = arguments.autocast_dtype(q) not in (None, q.dtype)
    if would_cast and q.element_size() == 2 and all(x.dtype == q.dtype for x in others):
        return torch.autocast(q.device.type, enabled=False)
    return nullcontext()


def _laid_out_like(q: Tensor, out: Tensor) -> Tensor:
    """Callers merge the result's heads with `view`. The kernels store it so already, but not all of PyTorch's path."""
    is_usual = (q.shape[0] == 1 or q.stride(0) >= q.stride(1)) and q.stride(1) >= q.stride(-2)
    return out.contiguous() if is_usual else out


def _returned(out: Tensor, lse: Tensor | None = None) -> Any:
    """Without dropout, flash-attn leaves the probabilities empty too."""
    return out if lse is None else (out, lse, out.new_empty(0))


def _mask(causal: bool, window_size: Sequence[int], **fields: Any) -> Mask:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), with -1 for no bound, got {window_size}")
    sides = [int(side) if isinstance(side, Tensor) else side for side in window_size]
    left, right = (None if side is None or side < 0 else side for side in sides)
    return Mask(causal=bool(causal), window=(left, right), **fields)


def _options(
    dropout_p: float, scale: float | None, softcap: float, slopes: Tensor | None, deterministic: bool, lse: bool
) -> Options:
    if lse and dropout_p:
        raise ValueError(
            "return_attn_probs cannot be combined with dropout_p: the probabilities would be in the format of "
            "flash-attn's own kernel. fusedformer.attention has return_weights and return_lse"
        )
    cap = None if softcap is None or softcap <= 0 else softcap
    options: Any = {"alibi_slopes": slopes, "return_lse": bool(lse), "deterministic": bool(deterministic)}
    return Options(scale=scale, dropout_p=dropout_p, softcap=cap, **options)


def _check_axes(axes: str, **tensors: Any) -> None:
    names = axes.split(", ")
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.dim() != len(names) or any(
            a in ("2", "3") and size != int(a) for a, size in zip(names, x.shape, strict=True)
        ):
            raise ValueError(f"{name} must be [{axes}], got {list(x.shape)}")


def _check_per_sequence(name: str, tensor: Tensor, q: Tensor) -> None:
    arguments.check_integers(name, tensor)
    arguments.check_shape(name, tensor, (q.shape[0],))
    arguments.check_device(name, tensor, q.device)


def _check_new_tokens(q: Tensor, k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any) -> None:
    if (k is None) != (v is None) or (cos is None) != (sin is None):
        raise ValueError("k needs v, and rotary_cos needs rotary_sin: give both of a pair, or neither")
    if k is not None:
        _check_axes("batch, seqlen_new, nheads, headdim", k=k, v=v)
        arguments.check_shape("k", k, (q.shape[0], *k.shape[1:]))
        if cache_seqlens is None:
            raise ValueError("k and v need cache_seqlens, which says where they go")
    if cos is not None:
        _check_axes("seqlen_ro, rotary_dim / 2", rotary_cos=cos, rotary_sin=sin)
        if k is None:
            raise ValueError("rotary_cos and rotary_sin apply only when k and v are appended")


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and can_sync(tensor) and tensor.numel() > 0


def _check_values(cache: _Cache, room: int) -> None:
    """A GPU is not made to wait for this. Its kernels write nothing out of bounds, and an overrun gives NaN."""
    used, rows, leftpad, row_count = cache.used, cache.rows, cache.leftpad, cache.k.shape[0]
    if not _is_readable(used):
        return
    lengths = used.tolist()
    if min(lengths) < 0 or max(lengths) > room:
        raise ValueError(f"cache_seqlens must be from 0 to {room} for the new tokens to fit the cache, got {used}")
    if rows is not None and not all(0 <= row < row_count for row in rows.tolist()):
        raise ValueError(f"cache_batch_idx must be from 0 to {row_count - 1}, got {rows}")
    if leftpad is not None and not all(0 <= pad <= n for pad, n in zip(leftpad.tolist(), lengths, strict=True)):
        raise ValueError(f"cache_leftpad must be from 0 to cache_seqlens, got {leftpad}")
