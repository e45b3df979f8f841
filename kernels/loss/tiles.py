"""The tiles of the loss's three products. Hopper's follow the feed-forward block's measured ones of similar work."""

from typing import Literal

from torch import Tensor

from fusedformer.kernels.gemm.launcher import is_aligned
from fusedformer.kernels.gemm.tiles import Tile, Work
from fusedformer.kernels.runtime.device import kernel_target

Step = Literal["logits", "d_x", "d_weight"]


def choose(step: Step, weight: Tensor) -> tuple[Work, Tile]:
    hopper = kernel_target(weight).arch == 90
    if weight.element_size() == 4:
        kind, tile = "split", Tile(128, 128, 64, warps=8, parts=4, tma_load=True) if hopper else Tile(64, 64, 32)
    elif weight.shape[1] % 16 or not is_aligned(weight):
        kind, tile = "unaligned", Tile(64, 64, 32, warps=8, stages=2)
    elif not hopper:
        kind, tile = "half", Tile(128, 128, 32, warps=8, stages=4, parts=2)
    else:  # The gradients may be stored in float32, which leaves shared memory for narrow subtiles only.
        tma = Tile(128, 256, 64, warps=8, stages=4, persistent=1, parts=4, tma_load=True, tma_store=True)
        kind, tile = "half", tma._replace(flatten=True, parts=2) if step == "logits" else tma
    if step == "logits":  # All of a chunk's rows run together, so that the weight is read once.
        tile = tile._replace(group_m=4096 // tile.m)
    return Work("product", kind, "large"), tile
