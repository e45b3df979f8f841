"""`linear_attention`: checks the arguments and chooses the path."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.attention.api import checked_inputs
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.attention.problem import MAX_HEAD_DIM
from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.backend import note_path, obstacle, use_kernels
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.replay.api import replayable

from . import pytorch
from .problem import Problem

if HAS_TRITON:
    from . import ops, step


@replayable
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    log_decay: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """`S[t] = exp(log_decay[t]) * S[t - 1] + outer(k[t], v[t])` and `out[t] = scale * q[t] @ S[t]`, in linear time.

    Returns the output [batch, heads, length, v dim], or with `return_state` the pair (output, last state).

    Args:
        q, k, v: [batch, heads, length, dim], any strides. k and v may have fewer heads, and v another dim.
        causal: with False a query sees the later keys too, decayed by the same steps that lie between the two.
        log_decay: at most 0, and -inf forgets everything. Three axes that broadcast to [batch, heads, length].
        scale: by default 1 / sqrt(dim).
        normalize: divide each output by the sum of its weights, plus 1e-10. For q and k without negative elements.
        cu_seqlens: [documents + 1] boundaries of documents packed along a batch of one. Each has its own state, and
            tokens past the last give zeros.
        state: S before the first token, [batch or documents, heads, dim, v dim]. With `normalize`, one more column
            holds the decayed sum of the keys. It is not changed. The state that is returned is float32 or wider.
    """
    problem = _problem(q, k, v, causal, log_decay, scale, normalize, cu_seqlens, state)
    out, final = (ops if _use_kernels(problem) else pytorch).attend(problem, bool(return_state))
    return (out, final) if return_state else out


def step_in_cache(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, states: Tensor, positions: Tensor) -> Tensor:
    """One token for each sequence, with no gradients, from `states` [batch, 2, heads, dim, v dim].

    The token at position p reads state p % 2 and writes the other. So a step may be repeated, as capturing a CUDA
    graph does, and nothing about it depends on the host.
    """
    problem = _problem(q, k, v, True, log_decay, None, False, None, None)
    arguments.check_shape("states", states, (q.shape[0], 2, *problem.state_shape[1:]))
    if _use_kernels(problem):
        out = problem.q.new_empty((*q.shape[:3], v.shape[3]))
        step.linear_attention_step(problem, positions, out, states)
        return out
    both, sources = states.flatten(0, 1), torch.arange(0, 2 * q.shape[0], 2, device=q.device) + (positions & 1)
    out, final = pytorch.attend(problem._replace(state=both.index_select(0, sources)), True)
    both.index_copy_(0, sources ^ 1, final)  # type: ignore[arg-type]
    return out


def _use_kernels(problem: Problem) -> bool:
    if problem.q.numel() == 0 or problem.v.numel() == 0 or problem.state_shape[0] == 0:
        note_path("linear_attention", "an input is empty")
        return False
    too_wide = max(problem.q.shape[3], problem.v.shape[3]) > MAX_HEAD_DIM
    limit = f"the kernels take head dims up to {MAX_HEAD_DIM}" if too_wide else ""
    return use_kernels("linear_attention", obstacle(*problem[:6]) or limit)


def _problem(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, log_decay: Any, scale: Any, normalize: bool, cu: Any, state: Any
) -> Problem:
    q, k, v = checked_inputs(q, k, v)
    (batch, heads, length, dim), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
    if k.shape[2] != length:
        raise ValueError(f"k and v must have q's length of {length}, got {k.shape[2]}; earlier tokens go in `state`")
    mask = Mask(causal=causal, cu_seqlens=cu)
    mask.plan_unwatched(length, length).check_fits(batch, heads, length, length, q.device)
    if log_decay is not None:
        arguments.check_floating("log_decay", log_decay)
        arguments.check_device("log_decay", log_decay, q.device)
        sizes = zip(log_decay.shape, (batch, heads, length), strict=False)
        if log_decay.dim() != 3 or any(size != full and size != 1 for size, full in sizes):
            expected, found = [batch, heads, length], list(log_decay.shape)
            raise ValueError(f"log_decay must have three axes that broadcast to {expected}, got {found}")
        log_decay = log_decay.to(wide)
    scale = arguments.number("scale", scale) if scale is not None else 1 / math.sqrt(dim) if dim else 1.0
    problem = Problem(q, k, v, log_decay, None, cu, mask.causal, scale, bool(normalize))
    if state is None:
        return problem
    arguments.check_operand("state", state, problem.state_shape, q.device)
    return problem._replace(state=state.to(wide))
