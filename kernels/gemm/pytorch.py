"""Products with eight-bit or adapted weights on PyTorch's operators. Operands are rounded as the kernels round them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.quantized import Quantized, is_fp8, rounded
from fusedformer.kernels.runtime.tracing import is_traced

from .operands import Adapted, Adapter, unadapted

_CACHED_VALUES = 2**18


def as_input(x: Tensor | Quantized, weight: Any, block: int = 0) -> Tensor:
    """The values of `x` that the product multiplies. An FP8 weight takes them rounded to FP8."""
    if isinstance(x, Quantized):
        return x.widen(x.dtype)
    return rounded(x, block) if is_fp8(unadapted(weight)) else x


def linear(x: Tensor, weight: Any, bias: Tensor | None, unrounded: Tensor) -> Tensor:
    """`F.linear` for any kind of weight. `x` has been through `as_input`. An adapter reads it `unrounded`."""
    if type(weight) is Adapted:
        rate, out = weight.adapter.dropout_p, linear(x, weight.base, bias, unrounded)
        return add_adapter(out, F.dropout(unrounded, rate) if rate else unrounded, weight.adapter)
    if type(weight) is Quantized:
        return _widening_linear(x, weight, None if bias is None else bias.to(x.dtype))
    return F.linear(x, weight, bias)


def _widening_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """A CPU widens as many rows at a time as stay in its cache. Fresh pages for all cost more than the product."""
    rows = max(_CACHED_VALUES // max(weight.shape[1], 1), 16)
    if not x.is_cpu or is_traced() or weight.shape[0] <= rows:
        return F.linear(x, weight.widen(x.dtype), bias)
    parts = [Quantized(*pair, x.dtype) for pair in zip(weight.data.split(rows), weight.scale.split(rows), strict=True)]
    biases = [None] * len(parts) if bias is None else bias.split(rows)
    return torch.cat([F.linear(x, part.widen(x.dtype), b) for part, b in zip(parts, biases, strict=True)], -1)


def add_adapter(out: Tensor, x: Tensor, adapter: Adapter) -> Tensor:
    """`x` has been through the adapter's dropout."""
    return torch.add(out, F.linear(F.linear(x, adapter.down), adapter.up), alpha=adapter.scaling)
