"""The public attention calls: checks, the choice of path, and nothing numerical."""

import math
import warnings
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels import arguments
from fusedformer.kernels.arguments import autocast, needs_grad
from fusedformer.kernels.backend import current_backend, note_path, obstacle, use_kernels
from fusedformer.kernels.device import HAS_TRITON
from fusedformer.kernels.export import exported_as
from fusedformer.kernels.seed import new_dropout
from fusedformer.kernels.tape.api import taped
from fusedformer.kernels.tracing import is_exporting, is_traced, surely

from . import fallback
from .configs import TORCH_FASTER, torch_is_faster
from .mask import Mask, MaskPlan, over_scores, tiles_of, up_to_date
from .problem import MAX_BIAS_ROW, MAX_HEAD_DIM, Problem

if HAS_TRITON:
    from . import ops

Weights = bool | Literal["mean"]
_NO_MASK = Mask()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | MaskPlan | None = None,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    return_weights: Weights = False,
) -> Any:
    """dropout(softmax(cap(q @ k.T * scale) + alibi + bias, over the keys that `mask` shows)) @ v.

    q is [batch, heads, L, dim]; k and v are [batch, kv heads, S, dim], with any strides. `bias` broadcasts to
    [batch, heads, L, S]. `sinks` [heads] are logits that only join the softmax's denominator. `alibi_slopes` is
    [heads] or [batch, heads]. A query that sees no key gives zeros.

    Returns the output, followed on request by the natural-log float32 log-sum-exp [batch, heads, L] and by the
    weights after dropout: [batch, heads, L, S], or for "mean" their average over heads.
    """
    options = (bias, scale, dropout_p, softcap, sinks, alibi_slopes, return_lse, return_weights)
    results = _attend_separate(q, k, v, up_to_date(mask), *options)
    return results if len(results) > 1 else results[0]


def self_attention(
    qkv: Tensor,
    mask: Mask | MaskPlan | None = None,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    return_weights: Weights = False,
) -> Any:
    """`attention` on one projection [batch, L, 3, heads, dim], giving [batch, L, heads, dim].

    The three gradients are written straight into one tensor, which slicing by hand would copy together.
    """
    options = (bias, scale, dropout_p, softcap, sinks, alibi_slopes, return_lse, return_weights)
    results = _attend_packed(qkv, up_to_date(mask), *options)
    return results if len(results) > 1 else results[0]


@taped
def _attend_separate(*inputs_and_options: Any) -> tuple[Tensor, ...]:
    return _attend(None, *inputs_and_options)


@taped
def _attend_packed(qkv: Tensor, *options: Any) -> tuple[Tensor, ...]:
    arguments.check_floating("qkv", qkv)
    if qkv.dim() != 5 or qkv.shape[2] != 3:
        raise ValueError(f"qkv must be [batch, length, 3, heads, dim], got {list(qkv.shape)}")
    qkv = autocast(qkv, arguments.autocast_dtype(qkv))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    out, *others = _attend(qkv, q, k, v, *options)
    return out.transpose(1, 2), *others


def _attend(
    qkv: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | MaskPlan | None,
    bias: Tensor | None,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
    return_lse: bool,
    return_weights: Weights,
) -> tuple[Tensor, ...]:
    q, k, v = _checked_inputs(q, k, v)
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    plan = _plan(mask, bias, queries, keys)
    plan.check_fits(batch, heads, queries, keys, q.device)
    _check_options(q, plan, scale, dropout_p, softcap, sinks, slopes, return_weights)
    if scale is None:
        scale = 1 / math.sqrt(dim) if dim else 1.0
    if slopes is not None and slopes.dim() == 1:
        slopes = slopes[None]
    dropout_p = arguments.number("dropout_p", dropout_p)
    if softcap is not None:  # a trainable one stays a tensor, which only PyTorch's path is given
        softcap = softcap.reshape(()) if _is_trainable(softcap) else float(softcap)  # type: ignore[attr-defined]
    tf32 = q.dtype == torch.float32 and arguments.tf32_allowed()
    problem = Problem(
        q,
        k,
        v,
        plan.bias,
        sinks,
        slopes,
        plan.intervals,
        plan.tiles,
        new_dropout(0.0, q.device),
        float(scale),
        softcap,
        tf32,
    )

    reason, survivors = _obstacle(problem, plan.keep), None
    if q.numel() == 0 or v.numel() == 0:
        note_path("attention", "an input is empty")
    elif return_weights and needs_grad(q, k, v, plan.bias, sinks, slopes):
        note_path("attention", "differentiable weights were asked for")
        if dropout_p and not reason:  # reentrant checkpointing ran this call on the kernels, and needs the same draws
            with torch.no_grad():
                survivors = _on_kernels(problem, None, plan.keep, dropout_p, False, True)[1] != 0
    else:
        plain = not (reason or dropout_p or return_lse or return_weights) and plan.keep is None
        # At small head dims PyTorch gains less than it would lose by copying a projection's three gradients together.
        plain = plain and not (qkv is not None and dim <= 64 and needs_grad(qkv))
        causal = plan.intervals.right is not None
        torch_faster = plain and fallback.is_plain_sdpa(problem) and torch_is_faster(q, k, v, causal)
        if use_kernels("attention", reason, TORCH_FASTER if torch_faster else ""):
            if is_exporting():
                wanted = (return_lse, bool(return_weights), return_weights == "mean")
                return tuple(_plan_and_attend(problem, plan.keep, dropout_p, *wanted))
            return _on_kernels(problem, qkv, plan.keep, dropout_p, return_lse, return_weights)
        if reason and q.is_cuda and current_backend() == "auto" and not torch.compiler.is_compiling():
            warnings.warn(f"attention runs on PyTorch, whose memory may be quadratic in length: {reason}", stacklevel=5)
    out, lse, weights = fallback.attend(problem, plan.keep, dropout_p, return_lse, bool(return_weights), survivors)
    if weights is not None and return_weights == "mean":
        weights = weights.mean(1)
    return tuple(x for x in (out, lse, weights) if x is not None)


def _obstacle(problem: Problem, keep: Tensor | None) -> str:
    q, k, v, bias, sinks, slopes = problem[:6]
    if reason := obstacle(q, k, v, bias, keep, sinks, slopes):
        return reason
    if q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:
        return f"head dims are limited to {MAX_HEAD_DIM}"
    if bias is not None and surely(bias.shape[3] > MAX_BIAS_ROW) and bias.shape[2] > 1:
        return f"a bias with a row for each query is limited to {MAX_BIAS_ROW} keys"
    # Whether or not gradients are on, so that checkpointing repeats the path.
    trained = "alibi_slopes" if _is_trainable(slopes) else "softcap" if _is_trainable(problem.softcap) else ""
    return trained and f"the kernels give no gradient for {trained}"


def _is_trainable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


@exported_as("attention")
def _plan_and_attend(
    problem: Problem, keep: Tensor | None, dropout_p: float, lse: bool, weights: bool, mean: bool
) -> list[Tensor]:
    if problem.tiles.by_query is None and not is_traced():
        problem = problem._replace(tiles=tiles_of(keep, problem.bias, problem.intervals))
    return list(_on_kernels(problem, None, keep, dropout_p, lse, "mean" if mean else weights))


def _on_kernels(
    problem: Problem, qkv: Tensor | None, keep: Tensor | None, dropout_p: float, lse: bool, weights: Weights
) -> tuple[Tensor, ...]:
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    if bias is not None and bias.dtype == torch.float64:
        problem = problem._replace(bias=(bias := bias.float()))
    if keep is not None and problem.tiles.by_query is None:
        visible = q.new_zeros(()) if bias is None else bias
        problem = problem._replace(bias=torch.where(keep, visible, -torch.inf))
    if dropout_p:
        problem = problem._replace(dropout=new_dropout(dropout_p, q.device))
    v_dim = v.shape[3]
    if q.shape[3] % 8 == 0 and v_dim % 8 == 0:
        return ops.attend(problem, qkv, lse, weights)
    q, k, v = (F.pad(x, (0, -x.shape[3] % 8)) for x in (q, k, v))  # rows are read 16 bytes at a time
    out, *others = ops.attend(problem._replace(q=q, k=k, v=v), None, lse, weights)
    return (out[..., :v_dim], *others)


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in ("q", q), ("k", k), ("v", v):
        arguments.check_floating(name, x)
        if x.dim() != 4:
            raise ValueError(f"{name} must be [batch, heads, length, dim], got {list(x.shape)}")
    if (dtype := arguments.autocast_dtype(q)) is not None:
        q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    device, dtype = q.device, q.dtype
    for name, x in ("k", k), ("v", v):
        arguments.check_device(name, x, device)
        arguments.check_dtype(name, x, dtype)
    (batch, heads, _, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    arguments.check_shape("k", k, (batch, kv_heads, keys, dim))
    arguments.check_shape("v", v, (batch, kv_heads, keys, v.shape[3]))
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"q's {heads} heads must be a multiple of k's and v's {kv_heads}")
    return q, k, v


def _plan(mask: Mask | MaskPlan | None, bias: Tensor | None, queries: int, keys: int) -> MaskPlan:
    if mask is None or isinstance(mask, Mask):
        return (_NO_MASK if mask is None else mask).plan_unwatched(queries, keys, bias=bias)
    if not isinstance(mask, MaskPlan):
        raise TypeError(f"mask must be a Mask or its plan, got {type(mask).__name__}; wrap a tensor as Mask(keep=...)")
    if bias is None:
        return mask
    if mask.bias is not None:
        raise ValueError("bias was given both to Mask.plan and to this call; add the two and give it once")
    arguments.check_floating("bias", bias)
    return mask._replace(bias=over_scores("bias", bias, queries, keys))


def _check_options(
    q: Tensor,
    plan: MaskPlan,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
    return_weights: Weights,
) -> None:
    arguments.check_probability("dropout_p", dropout_p)
    if _is_trainable(scale):
        raise TypeError("scale must be a number; multiply q by a trainable scale instead")
    if isinstance(softcap, Tensor) and softcap.numel() != 1:
        raise ValueError(f"softcap must be one number, got shape {list(softcap.shape)}")
    if softcap is not None and not _is_trainable(softcap) and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, got {softcap}")
    if return_weights not in (False, True, "mean"):
        raise ValueError(f'return_weights must be a bool or "mean", got {return_weights!r}')
    for name, tensor in ("sinks", sinks), ("alibi_slopes", slopes):
        if tensor is not None:
            arguments.check_floating(name, tensor)
            arguments.check_device(name, tensor, q.device)
            arguments.check_shape(name, tensor, q.shape[:2] if tensor is slopes and tensor.dim() == 2 else q.shape[1:2])
    if slopes is not None:
        plan.intervals.check_positions(plan.queries, plan.keys, "alibi_slopes")
