"""What normalisation adds to a sweep.

`out = numerator / total`, so the backward is that of the numerator with `d_out / total`. The total is the numerator for
values of 1, and its gradient, `-d_out . out / total`, acts as one more column of `d_out`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.attention.memory import load_rows

from . import problem
from .schedule import chunk_slot, decode_sizes, locate, token_pointers

_EPS = tl.constexpr(problem.EPS)


class Normalizer(NamedTuple):
    totals: Tensor | None = None  # [batch, heads, length]: the sum of each query's weights, which the forward writes
    table: Tensor | None = None  # from `linear_normalizer_table`, which the backward reads


@triton.jit
def reciprocals(totals: tl.tensor) -> tl.tensor:
    """1 / `problem.divisors`. A gain of 1 / EPS would push the other rows of a scaled tile out of float16's range."""
    return tl.where(totals == 0.0, 0.0, 1.0 / (totals + _EPS))


@triton.jit
def linear_normalizer_table(
    out: tl.tuple,
    d_out: tl.tuple,
    normalizer: tl.tuple,
    cu: tl.tensor,
    sizes: tl.tuple,
    scale: tl.tensor,
    CHUNK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills the table [batch, heads, chunk slots, 2, CHUNK] with `scale / total` and with `-d_out . out`."""
    sizes, lanes = decode_sizes(sizes), tl.arange(0, CHUNK)
    sequence, chunk = locate(cu, sizes, tl.program_id(0), CHUNK)
    if chunk * CHUNK < sequence.length:
        tokens = chunk * CHUNK + lanes
        live = (tokens < sequence.length) & sequence.is_real
        x = load_rows(token_pointers(out, sequence, sequence.head, tokens)[:, None], live[:, None], DIM, BLOCK)
        dx = load_rows(token_pointers(d_out, sequence, sequence.head, tokens)[:, None], live[:, None], DIM, BLOCK)
        totals = tl.load(normalizer.totals + sequence.pair * sizes.length + sequence.start + tokens, live, other=0.0)
        rows = normalizer.table + chunk_slot(sequence, sizes, chunk, CHUNK) * (2 * CHUNK) + lanes
        tl.store(rows, reciprocals(totals) * scale)
        tl.store(rows + CHUNK, -tl.sum(x.to(tl.float32) * dx.to(tl.float32), 1))


@triton.jit
def query_weights(table: tl.tensor, slot: tl.tensor, scale: tl.tensor, cfg: tl.constexpr) -> tuple:
    """For a chunk: what multiplies each true query, and in a normalised backward the extra column of its d_out."""
    if table is None:
        deltas = tl.full([cfg.chunk], 1.0, tl.float32)
        gains = deltas * scale
    else:
        rows = table + slot * (2 * cfg.chunk) + tl.arange(0, cfg.chunk)
        gains, deltas = tl.load(rows), tl.load(rows + cfg.chunk)
    return gains, deltas
