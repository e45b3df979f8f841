"""Tile sizes of the norm kernels."""

from typing import NamedTuple

from fusedformer.kernels.runtime.arguments import next_power_of_2
from fusedformer.kernels.runtime.device import Target
from fusedformer.kernels.runtime.tuned import tuned


class Tile(NamedTuple):
    """A tile is `rows` whole rows, each padded to a power of two."""

    rows: int
    warps: int
    stages: int = 1  # backward: tiles in flight in a program's loop
    persistent: int = 1  # backward: programs on each SM


def padded(width: int) -> int:
    return max(next_power_of_2(width), 16)


def key(direction: str, width: int, itemsize: int) -> str:
    """`itemsize` is that of the sum."""
    return f"norm.{direction}.w{padded(width)}.b{8 * itemsize}"


def forward_tile(gpu: Target, width: int, itemsize: int) -> Tile:
    columns = padded(width)
    rows = max(1024 // columns, 1)
    return tuned(gpu, key("forward", width, itemsize), Tile(rows, warps=rows * columns // 512))  # 16 values a thread


def backward_tile(gpu: Target, width: int, itemsize: int) -> Tile:
    columns = padded(width)
    warps = 4 if columns <= 1024 else 8
    rows = max(2048 // columns, 1)
    persistent = {2048: 2, 4096: 2, 8192: 1}.get(columns, 4)
    # A stage holds a tile of the sum and of up to three gradients. A third of the shared memory stays free.
    stage_bytes = 4 * rows * columns * itemsize
    stages = min(gpu.shared_bytes * 2 // 3 // (persistent * stage_bytes) + 1, 3)
    return tuned(gpu, key("backward", width, itemsize), Tile(rows, warps, stages, persistent))
