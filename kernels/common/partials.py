"""Finishes a sum over rows. Each program of a kernel wrote a partial sum, and these are added in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.launch import launch

# Many narrow programs, each with all of its loads in flight at once.
_ROWS, _COLUMNS = tl.constexpr(512), tl.constexpr(16)


def add_partials(partials: Tensor, totals: tuple[Tensor | None, ...]) -> None:
    """Set each of `totals` [width] that is wanted to the sum of its float32 `partials` [len(totals), count, width]."""
    _, count, width = partials.shape
    programs = len(totals) * ceil_div(width, _COLUMNS.value)
    launch(sum_partials, programs, partials.device, partials, totals, count, width, len(totals), warps=8)


@triton.jit(do_not_specialize=["count"])
def sum_partials(
    partials: tl.tensor, totals: tl.tuple, count: tl.tensor, width: tl.tensor, TOTALS: tl.constexpr
) -> None:
    """`partials` [TOTALS, count, width] -> each of `totals` [width]. A program sums 16 columns of one of them."""
    columns = tl.program_id(0) // TOTALS * _COLUMNS + tl.arange(0, _COLUMNS)
    for i in tl.static_range(TOTALS):
        if totals[i] is not None:
            if tl.program_id(0) % TOTALS == i:
                total = tl.zeros([_ROWS, _COLUMNS], tl.float32)
                for start in range(0, count, _ROWS):
                    rows = start + tl.arange(0, _ROWS)[:, None]
                    inside = (rows < count) & (columns < width)[None, :]
                    offsets = (i * count + rows).to(tl.int64) * width + columns[None, :]
                    total += tl.load(partials + offsets, inside, other=0.0)
                out = totals[i]
                tl.store(out + columns, tl.sum(total, 0).to(out.dtype.element_ty), columns < width)
