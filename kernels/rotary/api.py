"""`rotary`, `rotary_from_tables` and `rotary_into_cache`: check the arguments and choose the path."""

import torch
from torch import Tensor

from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.backend import obstacle, use_kernels
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.replay.api import replayable

from . import pytorch
from .pytorch import Angles

if HAS_TRITON:
    from . import kernel, ops

MAX_HEAD_DIM = 1024


@replayable
def rotary(
    q: Tensor, k: Tensor, positions: Tensor, *, inv_freq: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys by their positions, as Llama does: element `i` pairs with element `i + len(inv_freq)`.

    Args:
        q, k: [batch, heads, length, dim], any strides. Their head counts may differ. The results are laid out alike.
        positions: int32 or int64, [length], [1, length] or [batch, length].
        inv_freq: [pairs], the radians that each pair turns per position. Elements from `2 * pairs` on pass through.
        interleaved: element `2 * i` pairs with `2 * i + 1` instead, as in GPT-J.
    """
    arguments.check_floating("inv_freq", inv_freq)
    _check(q, k, positions, inv_freq)
    if use_kernels("rotary", obstacle(q, k, positions, inv_freq) or _beyond_limits(q, q, inv_freq)):
        return _frozen_like(q, k, *ops.rotary(q, k, positions, inv_freq, bool(interleaved)))
    return pytorch.rotate(q, k, Angles(positions, inv_freq, interleaved=bool(interleaved)))


@replayable
def rotary_from_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` on the first R elements of q and k, as Hugging Face models compute it.

    Args:
        q, k: [batch, heads, length, dim], any strides. Each result has the dtype and the layout of its input.
        cos, sin: [batch or 1, length, R] of any floating dtype, with R even. Elements from R on pass through.
    """
    _check_tables(q, k, cos, sin)
    reason = obstacle(q, cos, sin) or obstacle(k) or _beyond_limits(q, q, None)
    trained = "the kernel has no gradient for cos and sin" if arguments.needs_grad(cos, sin) else ""
    if use_kernels("rotary", reason or trained):
        return _frozen_like(q, k, *ops.rotary_from_tables(q, k, cos, sin))
    return pytorch.rotate(q, k, Angles(None, None, cos, sin))


@replayable
def rotary_into_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    inv_freq: Tensor | None,
    sequences: Tensor | None = None,
    tables: tuple[Tensor, Tensor] | None = None,
    ring: bool = False,
    interleaved: bool = False,
    block_table: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `rotary`, for inference; the same launch writes each token's rotated key and its value into a cache.

    A token whose position or sequence lies outside the cache is not written, so -1 marks padding. Nothing here waits
    for the GPU: refusing a full cache is up to the caller, who knows the lengths.

    Args:
        v: [batch, kv heads, length, value dim].
        k_cache, v_cache: [sequences, kv heads, capacity, dim or value dim]. A token's position is its slot.
        inv_freq: None for no rotation; `q` and `k` then come back as they are.
        sequences: each token's row of the cache, shaped like `positions`, for packed tokens. By default its batch row.
        tables: the `cos` and `sin` of `rotary_from_tables`, in place of `inv_freq`. Or each is [positions, pairs],
            and a token takes the row of its position, or NaN if there is none.
        ring: a token's slot is its position modulo the capacity, as a sliding window needs. No two tokens of one call
            may then share a slot.
        block_table: [sequences, pages each], as for `attention`. The caches are then [pages, kv heads, page size, dim].
    """
    _check(q, k, positions, inv_freq)
    if tables is not None:
        if inv_freq is not None:
            raise ValueError("give inv_freq or tables, not both")
        if getattr(tables[0], "ndim", 0) == 2:
            _check_tables_by_position(q, *tables)
        elif interleaved:
            raise ValueError("interleaved needs inv_freq, or tables of [positions, pairs]")
        else:
            _check_tables(q, k, *tables)
    _check_cache(k, v, k_cache, v_cache, sequences, block_table)
    if ring and block_table is not None:
        raise ValueError("a cache with a block_table cannot be a ring")
    if arguments.needs_grad(q, k, v):
        raise RuntimeError("rotary_into_cache has no gradient: call it under torch.no_grad(), or use rotary")
    tensors = (k, v, positions, k_cache, v_cache, inv_freq, sequences, block_table, *(tables or ()))
    cos, sin = tables or (None, None)
    angles, caches = Angles(positions, inv_freq, cos, sin, bool(interleaved)), (k_cache, v_cache, block_table)
    rotates = inv_freq is not None or tables is not None
    if not use_kernels("rotary_into_cache", obstacle(q, *tensors) or _beyond_limits(q, v, inv_freq)):
        q, k = pytorch.rotate(q, k, angles) if rotates else (q, k)
        pytorch.append(k, v, positions, sequences, caches, ring)
        return q, k
    if not rotates:
        kernel.rotate(None, k, v, angles, sequences, None, None, *caches, False, ring)
        return q, k
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    kernel.rotate(q, k, v, angles, sequences, q_out, k_out, *caches, False, ring)
    return q_out, k_out


def _frozen_like(q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor) -> tuple[Tensor, Tensor]:
    """The results share one autograd node, but that of a frozen input stays frozen."""
    if q.requires_grad == k.requires_grad:
        return q_out, k_out
    return (q_out, k_out.detach()) if q.requires_grad else (q_out.detach(), k_out)


def _check_heads(name: str, tensor: Tensor, like: Tensor) -> None:
    arguments.check_floating(name, tensor)
    if tensor.dim() != 4:
        raise ValueError(f"{name} must have shape [batch, heads, length, dim], got {list(tensor.shape)}")
    arguments.check_dtype(name, tensor, like.dtype)
    arguments.check_device(name, tensor, like.device)


def _check_per_token(name: str, tensor: Tensor, q: Tensor) -> None:
    arguments.check_integers(name, tensor)
    batch, _, length, _ = q.shape
    shape = (length,) if tensor.dim() < 2 else (1 if tensor.shape[0] == 1 else batch, length)
    arguments.check_shape(name, tensor, shape)
    arguments.check_device(name, tensor, q.device)


def _check(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor | None) -> None:
    _check_heads("q", q, q)
    _check_heads("k", k, q)
    batch, _, length, dim = q.shape
    arguments.check_shape("k", k, (batch, k.shape[1], length, dim))
    _check_per_token("positions", positions, q)
    if inv_freq is not None:
        arguments.check_floating("inv_freq", inv_freq)
        arguments.check_device("inv_freq", inv_freq, q.device)
        if inv_freq.dim() != 1 or not 0 < inv_freq.shape[0] <= dim // 2:
            raise ValueError(f"inv_freq must have shape [pairs] with 1 to {dim // 2} pairs, got {list(inv_freq.shape)}")


def _check_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    _check_heads("q", q, q)
    _check_heads("k", k, k)
    batch, _, length, dim = q.shape
    arguments.check_operand("k", k, (batch, k.shape[1], length, dim), q.device)
    arguments.check_floating("cos", cos)
    if cos.dim() != 3 or cos.shape[2] % 2 or cos.shape[2] > dim:
        raise ValueError(f"cos must be [batch or 1, length, R] with an even R up to {dim}, got {list(cos.shape)}")
    for name, table in ("cos", cos), ("sin", sin):
        arguments.check_operand(name, table, (1 if cos.shape[0] == 1 else batch, length, cos.shape[2]), q.device)


def _check_tables_by_position(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    for name, table in ("cos", cos), ("sin", sin):
        arguments.check_operand(name, table, cos.shape, q.device)
    if cos.shape[0] == 0 or not 0 < cos.shape[1] <= q.shape[3] // 2:
        raise ValueError(f"cos must be [positions, pairs] with 1 to {q.shape[3] // 2} pairs, got {list(cos.shape)}")


def _check_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, sequences: Tensor | None, block_table: Tensor | None
) -> None:
    for name, tensor in (("v", v), ("k_cache", k_cache), ("v_cache", v_cache)):
        _check_heads(name, tensor, k)
    batch, heads, length, dim = k.shape
    rows, capacity = batch if sequences is None and block_table is None else k_cache.shape[0], k_cache.shape[2]
    arguments.check_shape("v", v, (batch, heads, length, v.shape[3]))
    arguments.check_shape("k_cache", k_cache, (rows, heads, capacity, dim))
    arguments.check_shape("v_cache", v_cache, (rows, heads, capacity, v.shape[3]))
    if sequences is not None:
        _check_per_token("sequences", sequences, k)
    if block_table is not None:
        arguments.check_integers("block_table", block_table)
        arguments.check_device("block_table", block_table, k.device)
        if block_table.dim() != 2 or (sequences is None and block_table.shape[0] != batch):
            shape = f"[{batch if sequences is None else 'sequences'}, pages each]"
            raise ValueError(f"block_table must have shape {shape}, got {list(block_table.shape)}")


def _beyond_limits(q: Tensor, v: Tensor, inv_freq: Tensor | None) -> str:
    if not (0 < q.shape[3] <= MAX_HEAD_DIM and 0 < v.shape[3] <= MAX_HEAD_DIM):
        return f"the kernel takes head dims 1 to {MAX_HEAD_DIM}"
    return "the kernel has no gradient for inv_freq" if arguments.needs_grad(inv_freq) else ""
