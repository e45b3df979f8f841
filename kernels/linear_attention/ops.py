"""Allocation and autograd around the kernels of linear attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attention.params import empty_rows
from fusedformer.kernels.runtime.arguments import distinct, needs_grad
from fusedformer.kernels.runtime.custom_op import exported_as
from fusedformer.kernels.runtime.double_backward import differentiate, takes_batched_gradients
from fusedformer.kernels.runtime.replay.api import backward_nests_too
from fusedformer.kernels.runtime.tracing import is_exporting

from . import pytorch
from .passes import Gradients, Results, Saved, is_global, linear_attention_backward, linear_attention_forward
from .problem import Problem
from .step import linear_attention_step


def attend(problem: Problem, return_state: bool) -> tuple[Tensor, Tensor | None]:
    """The output, and on request the state after each sequence."""
    (batch, heads, length, dim), v_dim = problem.q.shape, problem.v.shape[3]
    if not is_exporting() and length == 1 and problem.cu_seqlens is None and not needs_grad(*problem[:5]):
        out = problem.q.new_empty((batch, heads, 1, v_dim))
        final = out.new_empty(problem.state_shape, dtype=torch.float32) if return_state else None
        linear_attention_step(problem, None, out, final)
        return out, final
    if dim % 8 == 0 and v_dim % 8 == 0:
        out, *finals = _swept(problem, return_state)
        return out, finals[0] if finals else None
    q, k, v = (F.pad(x, (0, -x.shape[3] % 8)) for x in problem[:3])  # Rows are read 16 bytes at a time.
    if (state := problem.state) is not None:
        state = torch.cat([F.pad(state[..., :v_dim], (0, -v_dim % 8)), state[..., v_dim:]], 3)
        state = F.pad(state, (0, 0, 0, -dim % 8))
    out, final = attend(problem._replace(q=q, k=k, v=v, state=state), return_state)
    if final is not None:
        final = torch.cat([final[:, :, :dim, :v_dim], final[:, :, :dim, v.shape[3] :]], 3)
    return out[..., :v_dim], final


def _allocate(problem: Problem, return_state: bool) -> list[Tensor]:
    out = empty_rows(problem.q, problem.v.shape[3])
    return [out, out.new_empty(problem.state_shape, dtype=torch.float32)] if return_state else [out]


@exported_as("linear_attention", _allocate)
def _swept(problem: Problem, return_state: bool) -> list[Tensor]:
    if needs_grad(*problem[:5]):
        tensors = problem.q, distinct(problem.k), distinct(problem.v), *problem[3:6]
        results = _LinearAttention.apply(*tensors, problem[6:], return_state)
        return list(results) if return_state else [results]
    return linear_attention_forward(problem, return_state)[: 2 if return_state else 1]


@backward_nests_too
class _LinearAttention(torch.autograd.Function):
    """Saves the inputs and the states between segments. The states between chunks are computed again."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, decay: Any, state: Any, cu: Any, options: Any, return_state: bool
    ) -> Any:
        problem = Problem(q, k, v, decay, state, cu, *options)
        out, final, totals, boundaries = Results(*linear_attention_forward(problem, return_state))
        normalized = (out, totals) if problem.normalize else (None, None)
        ctx.save_for_backward(q, k, v, decay, state, cu, boundaries, final if is_global(problem) else None, *normalized)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return (out, final) if return_state else out

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None = None) -> Any:
        q, k, v, decay, state, cu, *saved = ctx.saved_tensors
        problem, needed = Problem(q, k, v, decay, state, cu, *ctx.options), ctx.needs_input_grad[:5]
        if torch.is_grad_enabled():

            def again(*inputs: Any) -> Any:
                return pytorch.attend(Problem._make([*inputs, *problem[5:]]), d_final is not None)

            return *differentiate(again, problem[:5], needed, (d_out, d_final)), None, None, None
        if d_out is None:
            d_out = q.new_zeros(v.shape[3]).expand(*q.shape[:3], -1)
        d_qkv = [empty_rows(x, x.shape[3]) if want else None for x, want in zip((q, k, v), needed[:3], strict=True)]
        d_decay = decay.new_empty(q.shape[:3]) if needed[3] else None
        d_state = state.new_empty(state.shape) if needed[4] else None
        linear_attention_backward(problem, Saved(*saved), d_out, d_final, Gradients._make([*d_qkv, d_decay, d_state]))
        return *d_qkv, None if d_decay is None else d_decay.sum_to_size(decay.shape), d_state, None, None, None
