"""The sweep's operands and matrix products.

An input is `(parts, scale)`, whose rows are `scale * sum(parts)`. Half precision has one part and a scale of 1, and
float32 has the two float16 parts of the hi/lo split, which a launch beforehand wrote. A computed operand is rounded to
the same form. In float16 it is first scaled by a power of two, because scores, states and gradients leave that range.

Attention's products scale each row of an operand. A state and the values that are added to it are summed over their
rows, so here the whole tile takes one scale.
"""

import triton
import triton.language as tl

from fusedformer.kernels.attention.memory import load_rows
from fusedformer.kernels.common.hi_lo import low_part, row_scale, split_rows


@triton.jit
def load_operand(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, cfg: tl.constexpr, IS_VALUE: tl.constexpr
) -> tuple:
    """From `rows` [chunk], zero where not `live`: whole queries or keys, or values' columns from `first` on."""
    DIM: tl.constexpr = cfg.v_dim if IS_VALUE else cfg.k_dim
    BLOCK: tl.constexpr = cfg.v_block if IS_VALUE else cfg.k_block
    PART: tl.constexpr = cfg.v_part if IS_VALUE else cfg.k_part
    pointers, inside = rows[:, None] + first, live[:, None]
    if DIM % BLOCK:
        inside &= first + tl.arange(0, BLOCK)[None, :] < DIM
    parts: tl.tuple = (load_rows(pointers, inside, BLOCK, BLOCK),)
    scale = tl.full([cfg.chunk], 1.0, tl.float32)
    if cfg.split:
        scale = tl.load((rows + 2 * PART).to(tl.pointer_type(tl.float32)), mask=live, other=0.0)
        parts += (load_rows(pointers + PART, inside, BLOCK, BLOCK),)
    return parts, scale


@triton.jit
def weighted(x: tl.tuple, weights: tl.tensor) -> tl.tensor:
    """An input's float32 rows, times `weights` [chunk]."""
    parts, scale = x
    rows = parts[0].to(tl.float32)
    if len(parts) == 2:
        rows += parts[1].to(tl.float32)
    return rows * (scale * weights)[:, None]


@triton.jit
def _product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    if len(a) == 2:  # Tensor cores truncate as they accumulate: start from zero, with the small terms.
        product = tl.dot(a[0], b[0], tl.dot(a[1], b[0], tl.dot(a[0], b[1])))
    else:
        product = tl.dot(a[0], b[0])
    return product


@triton.jit
def _transposed(parts: tl.tuple) -> tuple:
    return (tl.trans(parts[0]), tl.trans(parts[1])) if len(parts) == 2 else (tl.trans(parts[0]),)


@triton.jit
def _scaled_parts(x: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Float16 parts of a computed tile, and the one scale that they carry."""
    scale, inverse = row_scale(tl.max(tl.abs(x)))
    x *= inverse
    high = x.to(tl.float16)
    return (high, low_part(x, high, 1)) if cfg.split else (high,), scale


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a @ b.T, for two inputs."""
    return _product(a[0], _transposed(b[0])) * a[1][:, None] * b[1][None, :]


@triton.jit
def read_state(q: tl.tuple, state: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """q @ state"""
    if cfg.bfloat16:
        product = tl.dot(q[0][0], state.to(tl.bfloat16))
    else:
        parts, scale = _scaled_parts(state, cfg)
        product = _product(q[0], parts) * (q[1] * scale)[:, None]
    return product


@triton.jit
def write_state(state: tl.tensor, k: tl.tuple, values: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """state + k.T @ values, for float32 `values`."""
    if cfg.bfloat16:
        state = tl.dot(tl.trans(k[0][0]), values.to(tl.bfloat16), state)
    else:
        parts, scale = _scaled_parts(values * k[1][:, None], cfg)
        state += _product(_transposed(k[0]), parts) * scale
    return state


@triton.jit
def add_weighted(out: tl.tensor, scores: tl.tensor, v: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """out + scores @ v, for float32 `scores`."""
    if cfg.bfloat16:
        out = tl.dot(scores.to(tl.bfloat16), v[0][0], out)
    else:
        high, low, scale = split_rows(scores * v[1][None, :])
        out += _product((high, low) if cfg.split else (high,), v[0]) * scale[:, None]
    return out
