"""Products with eight-bit or adapted weights on PyTorch's operators. Operands are rounded as the kernels round them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.quantized import Quantized, is_fp8, rounded

from .operands import Adapted, Adapter


def as_input(x: Tensor | Quantized, weight: Any, block: int = 0) -> Tensor:
    """`x` as this weight's product sees it."""
    if isinstance(x, Quantized):
        return x.widen(x.dtype)
    return rounded(x, block) if is_fp8(weight) else x


def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """`F.linear` for any kind of weight. `x` has been through `as_input`."""
    if type(weight) is Adapted:
        rate = weight.adapter.dropout_p
        return add_adapter(F.linear(x, weight.base, bias), F.dropout(x, rate) if rate else x, weight.adapter)
    if type(weight) is Quantized:
        return F.linear(x, weight.widen(x.dtype), None if bias is None else bias.to(x.dtype))
    return F.linear(x, weight, bias)


def add_adapter(out: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
    """`x` has been through the adapter's dropout."""
    return torch.add(out, F.linear(F.linear(x, adapter.down), adapter.up), alpha=adapter.scaling)
