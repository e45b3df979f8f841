"""The relative bias: a tile's values from the table [heads, 2R + 1], and the table's gradient from a tile's dS.

A score's distance is its key's position less its query's, so it is constant along each diagonal of a tile. A tile is
far if all its distances are clamped to the same end of the table.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.common.no_specialize import decode
from fusedformer.kernels.runtime.arguments import ceil_div

from .memory import load_in_place
from .params import Sweep
from .schedule import clamp


@triton.jit
def _distances(inputs: tl.tuple, sequence: tl.tuple, at: tl.tuple, cfg: tl.constexpr) -> tuple:
    """A `ScoreTile`'s distances [m, n], the one at its first row and column, R, and whether the tile is far."""
    reach, columns = decode(inputs.reach), at.column + tl.arange(0, cfg.n)[None, :]
    distances = (at.rows - columns if cfg.by_key else columns - at.rows) - sequence.offset
    corner = (at.row - at.column if cfg.by_key else at.column - at.row) - sequence.offset
    queries, keys = (cfg.n, cfg.m) if cfg.by_key else (cfg.m, cfg.n)
    return distances, corner, reach, (corner - queries + 1 >= reach) | (corner + keys - 1 <= -reach)


@triton.jit
def add_relative(scores: tl.tensor, inputs: tl.tuple, owner: tl.tuple, at: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """A `ScoreTile`'s `scores` plus their bias. `owner` is (sequence, head), or with folded heads [m, 1] of them."""
    sequence, head = owner
    distances, corner, reach, is_far = _distances(inputs, sequence, at, cfg)
    middle = inputs.relative_bias + tl.cast(head, tl.int64) * (2 * reach + 1) + reach
    if is_far:  # Adding inside each branch keeps the scores in the tensor cores' layout.
        scores += tl.load(middle + clamp(corner, -reach, reach)).to(tl.float32)
    else:
        scores += load_in_place(middle + clamp(distances, -reach, reach)).to(tl.float32)
    return scores


def zero_partials(sweep: Sweep, table: Tensor) -> Tensor:
    """float32 [batch * slots, planes, heads, 2R + 1], for the dQ programs' sums of dS. See `sum_diagonals`."""
    shape = (sweep.problem.q.shape[0] * sweep.slots, ceil_div(sweep.tile.m, sweep.tile.n) + 1, *table.shape)
    return table.new_zeros(shape, dtype=torch.float32)


@triton.jit
def _planes(partials: tl.tensor, inputs: tl.tuple, owner: tl.tuple, cfg: tl.constexpr) -> tuple:
    """Pointers to distance 0 in each plane of `owner`, which is (sequence, head, slot)."""
    sequence, head, slot = owner
    PLANES: tl.constexpr = (cfg.m + cfg.n - 1) // cfg.n + 1
    sizes, reach = sequence.sizes, decode(inputs.reach)
    first = (sequence.batch * sizes.slots + slot).to(tl.int64) * PLANES
    planes: tl.tuple = ()
    for PLANE in tl.static_range(PLANES):
        planes += (partials + ((first + PLANE) * sizes.heads + head) * (2 * reach + 1) + reach,)
    return planes


@triton.jit
def sum_diagonals(
    ds: tl.tensor, ends: tl.tuple, partials: tl.tensor, inputs: tl.tuple, where: tl.tuple, cfg: tl.constexpr
) -> tuple:
    """Store the sums of `ds` [queries, keys] by distance, and return `ends` plus each row's sums at -R and at R.

    `where` is (owner, `ScoreTile`). Rolling row i left by i puts diagonals c, c - n, ... in column c, and each of those
    goes to a plane of its own. A program's tiles start a multiple of n keys apart, so nothing is written twice.
    """
    owner, at = where
    low, high = ends
    distances, corner, reach, is_far = _distances(inputs, owner[0], at, cfg)
    if is_far:
        total = tl.sum(ds, axis=1)
        low, high = low + tl.where(corner < 0, total, 0.0), high + tl.where(corner < 0, 0.0, total)
    else:
        low += tl.sum(tl.where(distances <= -reach, ds, 0.0), axis=1)
        high += tl.sum(tl.where(distances >= tl.maximum(reach, 1), ds, 0.0), axis=1)
        lanes, planes = tl.arange(0, cfg.n), _planes(partials, inputs, owner, cfg)
        source = tl.arange(0, cfg.m)[:, None] + lanes[None, :]
        rolled = tl.gather(ds, source % cfg.n, axis=1)
        for PLANE in tl.static_range(len(planes)):
            sums = tl.sum(tl.where(source // cfg.n == PLANE, rolled, 0.0), axis=0)
            distance = corner + lanes - PLANE * cfg.n
            tl.store(planes[PLANE] + distance, sums, mask=tl.abs(distance) < reach)
    return low, high


@triton.jit
def store_ends(ends: tl.tuple, partials: tl.tensor, inputs: tl.tuple, owner: tl.tuple, cfg: tl.constexpr) -> None:
    """Finish `sum_diagonals`. The ends go to different planes, since for R = 0 they are the same element."""
    planes, reach = _planes(partials, inputs, owner, cfg), decode(inputs.reach)
    tl.store(planes[0] - reach, tl.sum(ends[0]))
    tl.store(planes[1] + reach, tl.sum(ends[1]))
