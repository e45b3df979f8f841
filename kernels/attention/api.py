"""The public attention calls: checks, the choice of path, and nothing numerical."""

import math
import warnings
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.arguments import autocast, needs_grad
from fusedformer.kernels.runtime.backend import KERNEL_DTYPES, current_backend, note_path, use_kernels
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.replay.api import replayable
from fusedformer.kernels.runtime.tracing import is_exporting, is_traced, surely

from . import dispatch, paged_cache, pytorch
from .mask import Mask, MaskPlan, over_scores, tiles_of, tiles_of_function, up_to_date
from .problem import MAX_LENGTH, Problem
from .pytorch_block import is_plain_sdpa

if HAS_TRITON:
    from . import ops

Weights = bool | Literal["mean"]
_NO_MASK = Mask()


class Options(NamedTuple):
    """The keywords of `attention`, and one field of `Problem` that only `fusedformer.flash_attn` sets."""

    bias: Tensor | None = None
    scale: float | None = None
    dropout_p: float | Dropout = 0.0
    softcap: Any = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    relative_bias: Tensor | None = None
    return_lse: bool = False
    return_weights: Weights = False
    block_table: Tensor | None = None
    deterministic: bool = False


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | MaskPlan | BlockMask | None = None,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float | Dropout = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    return_lse: bool = False,
    return_weights: Weights = False,
    block_table: Tensor | None = None,
) -> Any:
    """dropout(softmax(cap(q @ k.T * scale) + alibi + biases, over the keys that `mask` shows)) @ v.

    q is [batch, heads, L, dim]; k and v are [batch or 1, kv heads, S, dim], with any strides. `bias` broadcasts to
    [batch, heads, L, S]. `sinks` [heads] are logits that only join the softmax's denominator. `alibi_slopes` is
    [heads], [batch, heads] or [documents, heads]. `relative_bias` [heads, 2R + 1] adds its element R + clamp(key
    position - query position, -R, R). A query that sees no key gives zeros.

    With `block_table` [sequences, pages each], k and v are a paged cache [pages, kv heads, page size, dim], and S is
    pages each * page size. A sequence is a batch entry, or one of the mask's documents. There is no gradient.

    Returns the output, followed on request by the natural-log float32 log-sum-exp [batch, heads, L] and by the
    weights after dropout: [batch, heads, L, S], or for "mean" their average over heads.
    """
    options = Options(
        bias, scale, dropout_p, softcap, sinks, alibi_slopes, relative_bias, return_lse, return_weights, block_table
    )
    results = attend_separate(q, k, v, None, up_to_date(mask), options)
    return results if len(results) > 1 else results[0]


def self_attention(
    qkv: Tensor,
    mask: Mask | MaskPlan | BlockMask | None = None,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float | Dropout = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    return_lse: bool = False,
    return_weights: Weights = False,
) -> Any:
    """`attention` on one projection [batch, L, 3, heads, dim], giving [batch, L, heads, dim].

    The three gradients are written straight into one tensor, which slicing by hand would copy together.
    """
    options = Options(bias, scale, dropout_p, softcap, sinks, alibi_slopes, relative_bias, return_lse, return_weights)
    results = attend_packed(qkv, up_to_date(mask), options)
    return results if len(results) > 1 else results[0]


@replayable
def attend_packed(qkv: Tensor, mask: Any, options: Options) -> tuple[Tensor, ...]:
    arguments.check_floating("qkv", qkv)
    if qkv.dim() != 5 or qkv.shape[2] != 3:
        raise ValueError(f"qkv must be [batch, length, 3, heads, dim], got {list(qkv.shape)}")
    qkv = autocast(qkv, arguments.autocast_dtype(qkv))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    out, *others = _attend(q, k, v, qkv, mask, options)
    return out.transpose(1, 2), *others


def _attend(q: Tensor, k: Tensor, v: Tensor, qkv: Tensor | None, mask: Any, options: Options) -> tuple[Tensor, ...]:
    """`qkv` is the projection that q, k and v are views of, if there is one."""
    if options.block_table is not None:
        problem = paged_problem(q, k, v, options.block_table, mask, options)
        return attend_paged(problem, options.return_lse, paged_cache.read_and_check(problem))
    q, k, v = checked_inputs(q, k, v)
    problem = _problem(q, k, v, k.shape[2], mask, options)
    lse, weights = options.return_lse, options.return_weights
    reason, dropout_p, survivors = dispatch.why_kernels_cannot_run(problem), problem.dropout.p, None
    if q.numel() == 0 or v.numel() == 0:
        note_path("attention", "an input is empty")
    elif weights and needs_grad(q, k, v, problem.bias, problem.sinks, problem.slopes, problem.relative_bias):
        note_path("attention", "differentiable weights were asked for")
        if dropout_p and not reason:  # Reentrant checkpointing ran this call on the kernels, and needs the same mask.
            with torch.no_grad():
                survivors = _on_kernels(_seeded(problem), None, False, True)[1] != 0
    else:
        is_bound = options.deterministic and needs_grad(q, k, v)  # PyTorch's fused backward adds in any order.
        dense = not (reason or dropout_p or lse or weights or is_bound) and is_plain_sdpa(problem)
        causal, packed = problem.intervals.right is not None, qkv is not None
        faster = dispatch.why_pytorch_is_faster(q, k, v, dense=True, causal=causal, packed=packed) if dense else ""
        if use_kernels("attention", reason, faster):
            return _export_or_launch(_seeded(problem), qkv, lse, weights)
        if reason and q.is_cuda and current_backend() == "auto" and not torch.compiler.is_compiling():
            warnings.warn(f"attention runs on PyTorch, whose memory may be quadratic in length: {reason}", stacklevel=4)
    result = pytorch.attend(problem, lse, bool(weights), survivors)
    if result.weights is not None and weights == "mean":
        result = result._replace(weights=result.weights.mean(1))
    return tuple(x for x in result if x is not None)


attend_separate = replayable(_attend)


def attend_paged(problem: Problem, lse: bool, sequences: paged_cache.Sequences | None) -> tuple[Tensor, ...]:
    """`problem` is from `paged_problem`, and `sequences` from `paged_cache.read_and_check`."""
    if (dtype := arguments.autocast_dtype(problem.q)) is not None:
        with torch.autocast(problem.q.device.type, enabled=False):
            out, *others = attend_paged(problem, lse, sequences)
        return autocast(out, dtype), *others
    if problem.q.numel() == 0 or problem.v.numel() == 0 or problem.key_count() == 0:
        note_path("attention", "an input is empty")
    elif use_kernels("attention", dispatch.why_kernels_cannot_run(problem)):
        return _export_or_launch(problem, None, lse, False)
    return tuple(x for x in paged_cache.attend(problem, lse, sequences) if x is not None)


def _export_or_launch(problem: Problem, qkv: Tensor | None, lse: bool, weights: Weights) -> tuple[Tensor, ...]:
    if is_exporting():
        return tuple(_plan_and_attend(problem, lse, bool(weights), weights == "mean"))
    return _on_kernels(problem, qkv, lse, weights)


def _seeded(problem: Problem) -> Problem:
    return problem._replace(dropout=problem.dropout.seeded(problem.q.device)) if problem.dropout.p else problem


@exported_as("attention")
def _plan_and_attend(problem: Problem, lse: bool, weights: bool, mean: bool) -> list[Tensor]:
    if problem.tiles.by_query is None and not is_traced():
        if problem.function.text:
            tiles = tiles_of_function(problem.function, problem.sizes(), problem.intervals, problem.q.device)
        else:
            tiles = tiles_of(problem.keep, problem.bias, problem.intervals)
        problem = problem._replace(tiles=tiles)
    return list(_on_kernels(problem, None, lse, "mean" if mean else weights))


def _on_kernels(problem: Problem, qkv: Tensor | None, lse: bool, weights: Weights) -> tuple[Tensor, ...]:
    q, v, bias, keep = problem.q, problem.v, problem.bias, problem.keep
    if bias is not None or keep is not None:
        bias = bias.float() if bias is not None and bias.dtype == torch.float64 else bias
        if keep is not None and problem.tiles.by_query is None:
            bias = torch.where(keep, q.new_zeros(()) if bias is None else bias, -torch.inf)
        problem = problem._replace(bias=bias, keep=None)
    if problem.relative_bias is not None and problem.relative_bias.dtype not in KERNEL_DTYPES:
        problem = problem._replace(relative_bias=problem.relative_bias.float())
    v_dim = v.shape[3]
    if q.shape[3] % 8 == 0 and v_dim % 8 == 0:
        return ops.attend(problem, qkv, lse, weights)
    problem = paged_cache.with_listed_pages(problem)
    q, k, v = (F.pad(x, (0, -x.shape[3] % 8)) for x in (q, problem.k, problem.v))  # Rows are read 16 bytes at a time.
    out, *others = ops.attend(problem._replace(q=q, k=k, v=v), None, lse, weights)
    return (out[..., :v_dim], *others)


def checked_inputs(q: Tensor, k: Tensor, v: Tensor, is_paged: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in ("q", q), ("k", k), ("v", v):
        arguments.check_floating(name, x)
        if x.dim() != 4:
            raise ValueError(f"{name} must be [batch, heads, length, dim], got {list(x.shape)}")
    if (dtype := arguments.autocast_dtype(q)) is not None:
        if is_paged:  # Casting a pool would copy all of it, so the queries take its dtype instead.
            q = autocast(q, k.dtype)
        else:
            q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    device, dtype = q.device, q.dtype
    for name, x in ("k", k), ("v", v):
        arguments.check_device(name, x, device)
        arguments.check_dtype(name, x, dtype)
    (batch, heads, _, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    if is_paged:
        batch = k.shape[0]
    elif k.shape[0] == 1 and v.shape[0] == 1 and batch != 1:  # All sequences share them, as SDPA and Flex allow.
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    arguments.check_shape("k", k, (batch, kv_heads, keys, dim))
    arguments.check_shape("v", v, (batch, kv_heads, keys, v.shape[3]))
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"q's {heads} heads must be a multiple of k's and v's {kv_heads}")
    return q, k, v


def _plan(mask: Any, bias: Tensor | None, queries: int, keys: int) -> MaskPlan:
    if isinstance(mask, BlockMask):
        mask = Mask(function=mask)
    if mask is None or isinstance(mask, Mask):
        return (_NO_MASK if mask is None else mask).plan_unwatched(queries, keys, bias=bias)
    if not isinstance(mask, MaskPlan):
        advice = "a function as Mask(function=...)" if callable(mask) else "a tensor as Mask(keep=...)"
        raise TypeError(f"mask must be a Mask or its plan, got {type(mask).__name__}; wrap {advice}")
    if bias is None:
        return mask
    if mask.bias is not None:
        raise ValueError("bias was given both to Mask.plan and to this call; add the two and give it once")
    arguments.check_floating("bias", bias)
    return mask._replace(bias=over_scores("bias", bias, queries, keys))


def _problem(q: Tensor, k: Tensor, v: Tensor, keys: int, mask: Any, options: Options) -> Problem:
    batch, heads, queries, dim = q.shape
    scale, softcap, slopes = options.scale, options.softcap, options.alibi_slopes
    plan = _plan(mask, options.bias, queries, keys)
    plan.check_fits(batch, heads, queries, keys, q.device)
    if dispatch.is_trainable(scale):
        raise TypeError("scale must be a number; multiply q by a trainable scale instead")
    if isinstance(softcap, Tensor) and softcap.numel() != 1:
        raise ValueError(f"softcap must be one number, got shape {list(softcap.shape)}")
    if dispatch.is_trainable(softcap):  # It stays a tensor, which only PyTorch's path is given.
        softcap = softcap.reshape(())
    elif softcap is not None and not 0 < (softcap := float(softcap)) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, got {softcap}")
    if options.return_weights not in (False, True, "mean"):
        raise ValueError(f'return_weights must be a bool or "mean", got {options.return_weights!r}')
    if options.sinks is not None:
        arguments.check_operand("sinks", options.sinks, (heads,), q.device)
    if slopes is not None:
        has_batch, documents = getattr(slopes, "ndim", 1) == 2, plan.intervals.cu_queries
        rows = documents.shape[0] - 1 if has_batch and documents is not None and slopes.shape[0] > 1 else batch
        arguments.check_operand("alibi_slopes", slopes, (rows, heads) if has_batch else (heads,), q.device)
        plan.intervals.check_positions(queries, keys, "alibi_slopes")
        slopes = slopes if has_batch else slopes[None]
    if (table := options.relative_bias) is not None:
        _check_relative_bias(table, heads, q.device)
        plan.intervals.check_positions(queries, keys, "relative_bias")
    scale = float(scale) if scale is not None else 1 / math.sqrt(dim) if dim else 1.0
    dropout, tf32 = Dropout.of(options.dropout_p), q.dtype == torch.float32 and arguments.tf32_allowed()
    bias, keep, sinks, intervals, tiles = plan.bias, plan.keep, options.sinks, plan.intervals, plan.tiles
    numbers = scale, softcap, tf32
    problem = Problem(q, k, v, bias, keep, sinks, slopes, intervals, tiles, dropout, *numbers, table)
    problem = problem._replace(deterministic=True) if options.deterministic else problem
    return problem if plan.function is None else plan.function.applied_to(problem, (batch, heads, queries, keys))


def paged_problem(q: Tensor, k: Tensor, v: Tensor, table: Tensor, mask: Any, options: Options) -> Problem:
    q, k, v = checked_inputs(q, k, v, is_paged=True)
    arguments.check_integers("block_table", table)
    arguments.check_device("block_table", table, q.device)
    if table.dim() != 2:
        raise ValueError(f"block_table must be [sequences, pages each], got {list(table.shape)}")
    if surely((keys := table.shape[1] * k.shape[2]) > MAX_LENGTH):
        raise ValueError(f"lengths are limited to {MAX_LENGTH}, but block_table has room for {keys} keys a sequence")
    # The documents' keys do not lie along one axis, so no length of the cache bounds their boundaries.
    if isinstance(mask, Mask) and mask.cu_seqlens is not None:
        _refuse_with_pages("documents and a block_table", keep=mask.keep, function=mask.function, bias=options.bias)
        keys = q.shape[2] if mask.cu_seqlens_k is None else MAX_LENGTH
    elif isinstance(mask, MaskPlan) and mask.intervals.cu_queries is not None:
        _refuse_with_pages("documents and a block_table", function=mask.function)
        keys = mask.keys
    problem = _problem(q, k, v, keys, mask, options)
    _refuse_with_pages(
        "a block_table", dropout_p=problem.dropout.p or None, return_weights=options.return_weights or None
    )
    rows, documents = q.shape[0], problem.intervals.cu_queries
    if documents is not None:
        rows, lengths = documents.shape[0] - 1, problem.intervals.key_lengths
        _refuse_with_pages("documents and a block_table", keep=problem.keep, bias=problem.bias, key_lengths=lengths)
    if table.shape[0] != rows:
        raise ValueError(f"block_table must have a row for each of the {rows} sequences, got {list(table.shape)}")
    softcap = problem.softcap if isinstance(problem.softcap, Tensor) else None
    if needs_grad(q, k, v, problem.bias, problem.sinks, problem.slopes, problem.relative_bias, softcap):
        raise RuntimeError("attention with a block_table has no gradient: call it under torch.no_grad()")
    return problem._replace(block_table=table)


def _refuse_with_pages(what: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} cannot be combined with {what}")


def _check_relative_bias(table: Tensor, heads: int, device: torch.device) -> None:
    arguments.check_floating("relative_bias", table)
    arguments.check_device("relative_bias", table, device)
    if table.dim() != 2 or table.shape[0] != heads or surely(table.shape[1] % 2 == 0):
        raise ValueError(f"relative_bias must have shape [{heads}, 2R + 1], got {list(table.shape)}")
    if surely(table.shape[1] // 2 > MAX_LENGTH):
        raise ValueError(f"relative_bias is limited to R = {MAX_LENGTH}, got {table.shape[1] // 2}")
