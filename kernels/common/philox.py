"""Counter-based dropout: an element's fate depends only on a seed and its coordinates, never on the tiling.

The generator is Philox-2x32 with seven rounds. One call decides four elements, 16 bits each.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .dropout import Dropout
from .no_specialize import decode, no_specialize


class DropoutParams(NamedTuple):
    """A kernel's dropout argument. `seed` is None when dropout is off."""

    seed: Tensor | None
    threshold: int  # An element is dropped if its 16 random bits are below this.
    gain: float


_OFF = DropoutParams(None, no_specialize(0), 1.0)


def dropout_params(dropout: Dropout) -> DropoutParams:
    if dropout.seed is None:
        return _OFF
    return DropoutParams(dropout.seed, no_specialize(min(round(dropout.p * 65536), 65535)), dropout.gain)


@triton.jit
def init_rng(dropout: tl.tuple, subsequence: tl.tensor) -> tuple:
    """The generator's (key, counter offset, threshold). Each `subsequence`, such as a head, gives another mask."""
    seed = tl.load(dropout.seed)
    key = seed.to(tl.uint32) + tl.cast(subsequence, tl.uint32) * 0x2C1B3C6D
    return key, (seed >> 32).to(tl.uint32), tl.cast(decode(dropout.threshold), tl.uint32) << 16


@triton.jit
def _philox(rng: tl.tuple, row: tl.tensor, column: tl.tensor) -> tuple:
    key, offset, _ = rng
    left, right = tl.broadcast(column.to(tl.uint32) + offset, row.to(tl.uint32))
    for _ in tl.static_range(7):
        product = left.to(tl.uint64) * 0xD256D193
        left, right = (product >> 32).to(tl.uint32) ^ key ^ right, product.to(tl.uint32)
        key += 0x9E3779B9
    return left, right


@triton.jit
def keep_tile(
    rng: tl.tuple, row: tl.tensor, column: tl.tensor, M: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Bool [M, N]: what survives in the accumulator tile at (`row`, `column`), both multiples of 16.

    With TRANSPOSED the tile is one of the transposed matrix. A call covers (i, j), (i, j + 8), (i + 8, j) and
    (i + 8, j + 8): one thread holds those four of a tensor-core tile either way, so no bits cross threads.
    """
    rows = row // 2 + tl.arange(0, M // 2)[:, None]
    columns = column // 2 + tl.arange(0, N // 2)[None, :]
    if TRANSPOSED:
        a, b = _philox(rng, columns, rows)
        draws = tl.join(tl.join(a, a << 16), tl.join(b, b << 16))
    else:
        a, b = _philox(rng, rows, columns)
        draws = tl.join(tl.join(a, b), tl.join(a << 16, b << 16))
    draws = tl.permute(tl.reshape(draws, (M // 16, 8, N // 16, 8, 2, 2)), (0, 4, 1, 2, 5, 3))
    return tl.reshape(draws, (M, N)) >= rng[2]


@triton.jit
def keep_rows(rng: tl.tuple, rows: tl.tensor, column: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Bool [M, N] for `rows` [M] from `column`, a multiple of 4. A call covers four neighbours in a row."""
    a, b = _philox(rng, rows[:, None], column // 4 + tl.arange(0, N // 4)[None, :])
    return tl.reshape(tl.join(tl.join(a, b), tl.join(a << 16, b << 16)), (rows.shape[0], N)) >= rng[2]
