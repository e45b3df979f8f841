"""How each product is cut into tiles, and the defaults for where no table has been measured."""

import functools
from typing import NamedTuple

import torch

from fusedformer.kernels.common.quantized import FP8_BLOCK
from fusedformer.kernels.runtime.device import Target, target
from fusedformer.kernels.runtime.tuned import tuned


class Tile(NamedTuple):
    m: int
    n: int  # of each accumulator; a gated forward has two
    k: int
    warps: int = 4
    stages: int = 3
    registers: int = 0  # A cap for each thread, which fits more programs on an SM; 0 for none.
    persistent: int = 0  # Programs for each SM, which loop over the tiles; 0 for one program a tile.
    flatten: bool = False  # A persistent program loads its next tile during the epilogue.
    parts: int = 1  # The epilogue takes the columns in this many subtiles.
    ahead: int = 0  # Subtiles of the saved tensors that the backward loads before it needs them; at most `parts`.
    prefetch: bool = False  # The backward prefetches the saved tensors into L2 before its product.
    sum_by_dot: bool = False  # In half precision, the biases' gradients are summed by a product with ones.
    group_m: int = 8  # Rows of tiles that run together, to share operands in L2.
    tma_load: bool = False
    tma_store: bool = False
    gather: bool = False  # The experts' forward reads tokens where they are, and not from a sorted copy.
    fused: bool = True  # False leaves the product to cuBLAS, and runs the epilogue alone.


class Work(NamedTuple):
    """What a tile is chosen by."""

    # "forward", "saving" (a forward that writes more to keep), "backward", "product", "projections" or "gradient"
    step: str
    # "half", "split" (float32 by the hi/lo split), "float32", or "unaligned" half precision. In eight bits: "fp8",
    # "fp8-blocks" (`a` has several scales in a row), "int8" weights with half precision, or "int8-float32".
    operands: str
    size: str  # see `size_class`
    gated: bool = False
    dropout: bool = False
    experts: bool = False
    adapted: bool = False  # There is a low-rank term.
    unaligned: bool = False  # In eight bits, some tensor has to be read or written one element at a time.

    @property
    def key(self) -> str:
        flags = [name for name in ("gated", "dropout", "adapted", "unaligned") if getattr(self, name)]
        return ".".join(["experts" if self.experts else "feedforward", self.step, self.operands, *flags, self.size])


FEW_ROWS = 256  # Up to here, a product is bound by reading its weights.
EPILOGUE_ONLY = Tile(16, 128, 16, stages=1, group_m=1, fused=False)
# Each expert's rows are padded to a multiple of this, which no tile of its size class may exceed.
EXPERT_ROWS = {"tiny": 16, "small": 64, "large": 128}


class Memory(NamedTuple):
    slope: bool = False  # An ungated forward saves the hidden layer and its slope: twice the bytes, for less work.


@torch.compiler.assume_constant_result
def keeps_hidden(device: torch.device, dtype: torch.dtype, activation: str, gated: bool) -> bool:
    """Whether the backward is given the hidden layer. It is wherever that takes no more bytes than rebuilding it."""
    if gated:  # the gate's gradient divides by the gate, which needs float32's range
        return activation == "silu" and dtype == torch.bfloat16
    gpu = target(device)
    assert gpu is not None
    return activation == "relu" or (dtype != torch.float32 and tuned(gpu, "feedforward.memory.half", Memory()).slope)


def size_class(tokens: int) -> str:
    return "tiny" if tokens <= 32 else "small" if tokens <= FEW_ROWS else "medium" if tokens <= 2048 else "large"


def choose(gpu: Target, work: Work) -> Tile:
    return tuned(gpu, *_key_and_default(gpu, work))


def narrowed(tile: Tile, gpu: Target, work: Work, width: int) -> Tile:
    """With few rows, reading the weights is the limit, so a result this wide needs a tile for each SM."""
    if work.size not in ("tiny", "small") or work.experts:
        return tile
    # Each tile reads all its rows of `a` again, so one with more rows stays wider.
    least = 32 if work.size == "small" else 8 if work.operands in ("half", "float32") else 16
    while tile.n > least and width < 0.9 * gpu.sm_count * tile.n:
        tile = tile._replace(n=tile.n // 2)
    return tile


@functools.cache
def _key_and_default(gpu: Target, work: Work) -> tuple[str, Tile]:
    tile = _default(gpu, work)
    if work.experts:
        axis = "k" if work.step == "gradient" else "m"
        tile = tile._replace(**{axis: min(getattr(tile, axis), EXPERT_ROWS[work.size])})
        tile = tile._replace(gather=not tile.tma_load)  # the loads are by pointers anyway
    return work.key, tile


def _default(gpu: Target, work: Work) -> Tile:
    hopper = gpu.arch == 90
    accumulators = 2 if work.gated and work.step != "backward" else 1
    if work.operands.startswith(("fp8", "int8")):
        return _eight_bit(gpu, work)
    if work.step == "projections":  # These have few rows, and are `narrowed`.
        k = 128 if work.operands == "half" else 64
        return Tile(16, 32, 2 * k, stages=4) if work.size == "tiny" else Tile(64, 64, k if hopper else k // 2, stages=4)
    if work.operands in ("float32", "unaligned"):
        return Tile(64, 32 if work.gated else 64, 32, stages=2) if work.experts else EPILOGUE_ONLY
    if work.operands == "split" and work.adapted:
        return EPILOGUE_ONLY
    if work.operands == "split":  # three accumulators for each product
        if not hopper:
            return Tile(64, 64 // accumulators, 32)
        if work.step == "backward" or work.gated:
            return Tile(128, 64, 64, warps=8, parts=2, tma_load=True)
        return Tile(128, 128, 64, warps=8, parts=4, tma_load=True)
    if work.size == "tiny" and work.step != "gradient":  # Reading the weights is the limit here.
        return Tile(16, 32, 128, stages=4)
    if work.size == "small" and work.step != "gradient":
        return Tile(64, 64 // accumulators, 64, stages=4)
    if not hopper:
        return Tile(128, 64 if work.gated else 128, 32, warps=8, stages=4, parts=2)
    tma = Tile(128, 128, 64, warps=8, tma_load=True, tma_store=True)
    if work.step == "backward":  # With two programs on an SM, one's memory traffic overlaps the other's product.
        if work.experts:  # the routing weights' gradient leaves no registers for a larger tile
            return tma._replace(m=64, warps=4, parts=2, ahead=2)
        # An adapter's dropout mask takes the registers that loading ahead needs.
        return tma._replace(warps=4, parts=8 if work.gated else 4, ahead=0 if work.adapted else 1)
    if work.step == "gradient":
        return tma._replace(n=256, stages=4)
    if work.adapted and not work.gated:  # A second program on the SM hides the low-rank term's unpipelined loads.
        return tma._replace(warps=4, parts=4 if work.dropout else 2)
    if work.dropout and work.step == "forward" and not work.gated:  # Four warps would spill with ReLU.
        return tma._replace(registers=128, parts=2)
    if work.size == "medium" or (work.dropout and not work.gated):
        return tma._replace(n=128 // accumulators, warps=4, parts=4 if work.dropout and work.step == "forward" else 2)
    if accumulators == 2:  # ptxas would serialize the products of a flattened loop.
        return tma._replace(stages=4)
    return tma._replace(n=256, stages=4, persistent=1, flatten=True, parts=2)


def _eight_bit(gpu: Target, work: Work) -> Tile:
    """In FP8, a hidden layer's subtile is one block of scales wide, and no step along k crosses such a block."""
    stages = 4 if gpu.shared_bytes > 2**17 else 3
    is_hidden, is_large = work.step == "forward", gpu.arch == 90 and work.size in ("medium", "large")
    if work.operands == "int8-float32":
        return Tile(16, 32, 64, stages=stages) if work.size == "tiny" else Tile(64, 32, 32, stages=2)
    n = FP8_BLOCK if is_hidden and work.operands == "fp8" else 64
    if work.unaligned and (work.size != "tiny" or n == FP8_BLOCK):  # Each element in flight takes several registers.
        return Tile(16 if work.size == "tiny" else 64, n, 32, warps=8, stages=2)
    if work.operands == "int8":
        return _int8(gpu, work, stages)
    if work.size == "tiny":
        return Tile(16, n, 128, stages=stages if is_hidden else 8)
    if not is_large:
        m = 64 if work.size == "small" or work.gated else 128
        return Tile(m, n if m == 64 else 128, 128 if gpu.arch >= 90 else 64, warps=8 if m == 128 else 4, stages=3)
    tma = Tile(128, 128, 128, warps=8, tma_load=True, tma_store=True)
    if work.gated:
        return tma._replace(stages=4)
    if work.adapted:  # The term's own loop cannot be flattened, and needs more registers than two programs leave.
        return tma._replace(stages=4)
    if is_hidden or work.operands == "fp8-blocks" or work.size == "medium":
        # With two programs on an SM, one's product overlaps the other's epilogue or change of scale.
        return tma._replace(registers=128, parts=1 if is_hidden else 2)
    return tma._replace(n=256, stages=4, persistent=1, flatten=True, parts=4)


def _int8(gpu: Target, work: Work, stages: int) -> Tile:
    """Each tile converts its weights anew, so the more tokens it has, the smaller the conversion's share is."""
    if work.size == "tiny":
        return Tile(16, 32, 256, stages=4)
    if work.size == "small":
        return Tile(64, 64, 128, stages=stages)
    if gpu.arch != 90:
        return Tile(64 if work.gated else 128, 128, 64, warps=8, stages=stages)
    tma = Tile(128, 128, 64, warps=8, stages=4, tma_load=True, tma_store=True)
    # Two programs fit on an SM, so one converts while the other multiplies. A gated layer's registers allow only one,
    # but there one weight is converted during the other's product, and a longer step halves the barriers.
    return tma._replace(k=128, stages=3) if work.gated else tma
