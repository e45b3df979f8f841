"""Matrices in eight bits, as the host sees them: the numbers' format, and how PyTorch's operators round to it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.runtime.device import target
from fusedformer.kernels.runtime.tracing import is_traced

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A row that is smaller still, or all zeros, is scaled as if it reached this. The ratio of two scales then stays finite.
LEAST_AMAX = 2.0**-40
# The hidden layer has a scale for this many columns of a row: its kernel holds no more of them at once.
FP8_BLOCK = 128


class Quantized(NamedTuple):
    """The matrix `data * scale`, or a stack of such. A weight in FP8 meets inputs in FP8; one in int8 does not."""

    data: Tensor  # FP8 or int8 [..., rows, columns]
    scale: Tensor  # float32 [..., rows, 1]
    dtype: torch.dtype  # that it stands for

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def widen(self, dtype: torch.dtype) -> Tensor:
        if self.data.dtype != FP8 or not self.data.is_cpu or is_traced():
            return self.data.float().mul_(self.scale).to(dtype)
        # A CPU converts FP8 one number at a time. Moved into float16's fields, its bits are the value / 256. That
        # turns NaN into a number, but a row that holds one has no finite scale.
        bits = self.data.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(self.scale * 256).to(dtype)


def format_of(weight: Any) -> torch.dtype | None:
    """FP8 or int8, and None for any weight that is not quantised."""
    return weight.data.dtype if type(weight) is Quantized else None


def is_fp8(weight: Any) -> bool:
    return format_of(weight) == FP8


@torch.compiler.assume_constant_result
def why_no_fp8(device: torch.device) -> str:
    gpu = target(device)
    return f"sm_{gpu.arch} has no FP8 tensor cores" if gpu is not None and gpu.arch < 89 else ""


def quantize(x: Tensor) -> Quantized:
    """Each row in FP8, with a scale that puts its largest magnitude at the top of the range."""
    amax = x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros((*x.shape[:-1], 1))
    scale = amax.float().clamp(min=LEAST_AMAX) * (1 / FP8_MAX)
    return Quantized((x * scale.reciprocal()).to(FP8), scale, x.dtype)


def rounded(x: Tensor, block: int = 0) -> Tensor:
    """The values that FP8 keeps, with a scale for each row or for each `block` of columns in it."""
    if not block or x.shape[-1] <= block:
        return quantize(x).widen(x.dtype)
    blocks = F.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))
    return rounded(blocks).flatten(-2)[..., : x.shape[-1]]
