"""States in memory, and the scan that carries them from one segment of a sequence to the next.

A state is contiguous float32 [dim, v dim], with the sum of the keys as one more column under normalisation. A sequence
of n segments has n - 1 *boundaries*, each of which holds a state. Every boundary follows a full segment, so its place
in the packed row, divided by the segment's length, is its own: short documents take no room.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .schedule import decode_sizes, sequence_of

SCAN_BLOCK = tl.constexpr(512)
# Unless the state is transposed, a program holds this many copies of the sum of keys: the fewest for a tensor core.
SUM_COPIES = tl.constexpr(16)


class States(NamedTuple):
    """None where there is none, or none is wanted."""

    initial: Tensor | None = None  # [sequences, heads, *state]
    boundaries: Tensor | None = None  # [batch, heads, boundaries, *state]
    final: Tensor | None = None  # like `initial`
    kept: Tensor | None = None  # [batch, heads, boundaries]: the decay over the segment that leads to each


@triton.jit
def first_boundary(sequence: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    return sequence.pair * sizes.boundaries + sequence.start // sizes.segment


@triton.jit
def _places(states: tl.tensor, index: tl.tensor, columns: tl.tensor, cfg: tl.constexpr) -> tuple:
    """Pointers and masks for a program's columns of a state, and for the sums of keys that go with them."""
    rows = tl.arange(0, cfg.k_block)
    DIM: tl.constexpr = cfg.v_dim if cfg.transposed else cfg.k_dim
    WIDTH: tl.constexpr = (cfg.k_dim if cfg.transposed else cfg.v_dim) + cfg.normalize
    states += index * (DIM * WIDTH)
    if cfg.transposed:
        keys, tile = columns, states + rows[:, None] + columns[None, :] * WIDTH
    else:
        keys, tile = rows, states + rows[:, None] * WIDTH + columns[None, :]
    inside = (rows < cfg.k_dim)[:, None] & (columns < cfg.v_dim)[None, :]
    return tile, inside, states + keys * WIDTH + (WIDTH - 1), keys < DIM


@triton.jit
def add_stored(
    carried: tl.tuple, states: tl.tensor, index: tl.tensor, live: tl.tensor, columns: tl.tensor, cfg: tl.constexpr
) -> tuple:
    """`carried`, which is (state, sum of keys), plus `states[index]` if `live`."""
    state, key_sum = carried
    if states is not None:
        tile, inside, sums, is_key = _places(states, index, columns, cfg)
        state += tl.load(tile, mask=inside & live, other=0.0)
        if cfg.normalize:
            stored = tl.load(sums, mask=is_key & live, other=0.0)
            key_sum += stored if cfg.transposed else stored[:, None]
    return state, key_sum


@triton.jit
def store_state(
    carried: tl.tuple, states: tl.tensor, index: tl.tensor, live: tl.tensor, columns: tl.tensor, cfg: tl.constexpr
) -> None:
    if states is not None:
        tile, inside, sums, is_key = _places(states, index, columns, cfg)
        tl.store(tile, carried[0], mask=inside & live)
        if cfg.normalize and cfg.transposed:
            tl.store(sums, carried[1], mask=is_key & live)
        elif cfg.normalize:  # Every block of columns has all the sums.
            tl.store(sums, tl.sum(carried[1], 1) / SUM_COPIES, mask=is_key & live & (tl.min(columns) == 0))


@triton.jit
def linear_scan(states: tl.tuple, cu: tl.tensor, sizes: tl.tuple, SIZE: tl.constexpr, REVERSE: tl.constexpr) -> None:
    """Turns what each segment adds, in `boundaries` [batch, heads, boundaries, SIZE], into the states there.

    `final` [sequences, heads, SIZE], if given, holds what the last segment adds with no decay, and gains the rest.
    """
    sizes = decode_sizes(sizes)
    BLOCKS: tl.constexpr = (SIZE + SCAN_BLOCK - 1) // SCAN_BLOCK
    program, elements = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * SCAN_BLOCK + tl.arange(0, SCAN_BLOCK)
    sequence = sequence_of(cu, sizes, program // sizes.heads, program % sizes.heads)
    count, first = tl.cdiv(sequence.length, sizes.segment) - 1, first_boundary(sequence, sizes)
    inside, state = elements < SIZE, tl.zeros([SCAN_BLOCK], tl.float32)
    for step in tl.range(count, num_stages=6):
        index = first + (count - 1 - step if REVERSE else step)
        if states.kept is not None:
            state *= tl.load(states.kept + index)
        state += tl.load(states.boundaries + index * SIZE + elements, mask=inside, other=0.0)
        tl.store(states.boundaries + index * SIZE + elements, state, mask=inside)
    if states.final is not None:
        if count > 0:
            final = states.final + sequence.number * SIZE + elements
            tl.store(final, state + tl.load(final, mask=inside, other=0.0), mask=inside)
