"""One token for each sequence, as in decoding. The time goes to reading and writing the state, once each."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div, contiguous, next_power_of_2
from fusedformer.kernels.runtime.custom_op import custom_op
from fusedformer.kernels.runtime.launch import launch

from .normalizer import reciprocals
from .problem import Problem

_COLUMNS = tl.constexpr(32)


@triton.jit
def _load_vector(x: tl.tuple, batch: tl.tensor, head: tl.tensor, elements: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    data, batch_stride, head_stride, stride = x
    pointers = data + batch * batch_stride + head * head_stride + elements.to(tl.int64) * stride
    return tl.load(pointers, mask=elements < DIM, other=0.0).to(tl.float32)


@triton.jit
def linear_step(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    log_decay: tl.tuple,
    initial: tl.tensor,
    final: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    V_DIM: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """q, k [batch, heads, 1, DIM], v and `initial` [batch, heads, DIM, V_DIM] -> `out` and `final`, by 32 columns.

    With `positions` [batch], both are one tensor [batch, 2, heads, DIM, V_DIM], whose halves take turns.
    """
    BLOCKS: tl.constexpr = (V_DIM + _COLUMNS - 1) // _COLUMNS
    WIDTH: tl.constexpr = V_DIM + NORMALIZE
    block, pair = tl.program_id(0) % BLOCKS, tl.cast(tl.program_id(0) // BLOCKS, tl.int64)
    batch, head, source, target = pair // HEADS, pair % HEADS, pair, pair
    if positions is not None:
        parity = tl.load(positions + batch) & 1
        source, target = (2 * batch + parity) * HEADS + head, (2 * batch + 1 - parity) * HEADS + head
    rows, columns = tl.arange(0, DIM_BLOCK), block * _COLUMNS + tl.arange(0, _COLUMNS)
    offsets, inside = rows[:, None] * WIDTH + columns[None, :], (rows < DIM)[:, None] & (columns < V_DIM)[None, :]

    query, key = _load_vector(q, batch, head, rows, DIM) * scale, _load_vector(k, batch, head // GROUP, rows, DIM)
    state, key_sum = key[:, None] * _load_vector(v, batch, head // GROUP, columns, V_DIM)[None, :], key
    if initial is not None:
        kept = 1.0
        if log_decay is not None:
            kept = tl.exp(tl.load(log_decay[0] + batch * log_decay[1] + head * log_decay[2]))
        initial += source * (DIM * WIDTH)
        state += tl.load(initial + offsets, mask=inside, other=0.0) * kept
        if NORMALIZE:
            key_sum += tl.load(initial + rows * WIDTH + V_DIM, mask=rows < DIM, other=0.0) * kept
    if final is not None:
        final += target * (DIM * WIDTH)
        tl.store(final + offsets, state, mask=inside)
        if NORMALIZE:
            tl.store(final + rows * WIDTH + V_DIM, key_sum, mask=(rows < DIM) & (block == 0))
    result = tl.sum(query[:, None] * state, 0)
    if NORMALIZE:
        result *= reciprocals(tl.sum(query * key_sum))
    tl.store(out + pair * V_DIM + columns, result.to(out.dtype.element_ty), mask=columns < V_DIM)


@custom_op("out", "final")
def linear_attention_step(problem: Problem, positions: Tensor | None, out: Tensor, final: Tensor | None) -> None:
    """`out` and `final` are contiguous. With `positions`, `final` holds two states a sequence and is read too."""
    (batch, heads, _, dim), v_dim, log_decay = problem.q.shape, problem.v.shape[3], problem.log_decay
    vectors = [(x, x.stride(0), x.stride(1), x.stride(3)) for x in problem[:3]]
    decay = None if log_decay is None else (log_decay, *log_decay.expand(batch, heads, 1).stride()[:2])
    states = contiguous(problem.state) if positions is None else final, final, contiguous(positions)
    sizes = heads, heads // problem.k.shape[1], dim, next_power_of_2(dim), v_dim, int(problem.normalize)
    programs = batch * heads * ceil_div(v_dim, _COLUMNS.value)
    launch(linear_step, programs, out.device, *vectors, decay, *states, out, problem.scale, *sizes)
