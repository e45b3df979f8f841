"""Decides whether an attention call runs on the kernels or on PyTorch. Every front end asks here."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.runtime.arguments import needs_grad
from fusedformer.kernels.runtime.backend import current_backend, is_launch_bound, obstacle
from fusedformer.kernels.runtime.device import target
from fusedformer.kernels.runtime.tracing import surely
from fusedformer.kernels.runtime.tuned import tuned

from .mask_function import LazyKeep
from .problem import MAX_BIAS_ROW, MAX_HEAD_DIM, Problem
from .torch_sdpa import has_unusual_strides

DENSE_IS_FASTER = "PyTorch's kernel is faster for dense half precision"
_FEW_KEYS = 16384  # In the whole batch. With more, reading them outlasts a launch. It is an estimate.


class Threshold(NamedTuple):
    torch_from: int = 0  # PyTorch measured faster from this many queries up; 0 for never.


_UNMEASURED = {64: Threshold(0), 128: Threshold(128)}  # For head dims up to 64, and above.


def why_kernels_cannot_run(problem: Problem) -> str:
    q, v, bias = problem.q, problem.v, problem.bias
    if isinstance(problem.keep, LazyKeep):
        return problem.keep.why_it_has_no_program()
    others = problem.keep, problem.sinks, problem.slopes, problem.relative_bias, problem.block_table
    if reason := obstacle(q, problem.k, v, bias, *others):
        return reason
    if q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:
        return f"head dims are limited to {MAX_HEAD_DIM}"
    if bias is not None and surely(bias.shape[3] > MAX_BIAS_ROW) and bias.shape[2] > 1:
        return f"a bias with a row for each query is limited to {MAX_BIAS_ROW} keys"
    # This holds whether or not gradients are on, so that checkpointing repeats the path.
    trained = "alibi_slopes" if is_trainable(problem.slopes) else "softcap" if is_trainable(problem.softcap) else ""
    return trained and f"the kernels give no gradient for {trained}"


def is_trainable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def why_pytorch_is_faster(
    q: Tensor, k: Tensor, v: Tensor, *, dense: bool, causal: bool = False, packed: bool = False, replayed: bool = True
) -> str:
    """For a call that SDPA can take. Returns "" where the kernels are faster.

    Args:
        dense: it has nothing but a positive scale and perhaps SDPA's `is_causal`: no other mask, and no dropout.
        packed: q, k and v are views of one projection.
        replayed: the caller's shapes repeat, so that our launches cost little on the host.
    """
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    if not replayed and is_launch_bound(q, batch * queries, heads * dim) and batch * keys < _FEW_KEYS:
        return "PyTorch's kernel starts sooner on so few tokens"
    if not (dense and q.is_cuda and q.element_size() == 2 and current_backend() == "auto"):
        return ""
    is_odd = dim % 8 or dim > MAX_HEAD_DIM or dim != v.shape[3]
    if is_odd or q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1 or (causal and queries != keys):
        return ""  # PyTorch may have only its quadratic kernel for these.
    trains = needs_grad(q, k, v)
    # At small head dims PyTorch gains less than it would lose by copying a projection's three gradients together.
    if has_unusual_strides(q) or (packed and trains and dim <= 64):
        return ""
    shortest = _threshold(q.device, 128 if dim > 64 else 64, trains)
    return DENSE_IS_FASTER if shortest > 0 and not surely(queries < shortest) else ""


@torch.compiler.assume_constant_result
def _threshold(device: torch.device, dim: int, train: bool) -> int:
    key, gpu = f"attention/auto/d{dim}/{'train' if train else 'forward'}", target(device)
    return tuned(gpu, key, _UNMEASURED[dim]).torch_from if gpu else 0
