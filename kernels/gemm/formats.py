"""Reads torchao's quantised tensors. Their classes are known by name, so that the library need not be imported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedformer.kernels.common.quantized import FP8, Quantized

NOT_TRAINABLE = (
    "a quantised weight cannot be trained, and no gradient passes through it. Train the model first and quantise it "
    "afterwards; for inference, call it under torch.no_grad()"
)


def _is_eight_bit(weight: Any) -> bool:
    kind = type(weight)
    return kind.__name__ in ("Float8Tensor", "Int8Tensor") and kind.__module__.startswith("torchao.")


def scheme_of(weight: Any) -> str:
    """For a torchao tensor that the kernels can read, "fp8" or "int8-weights". For anything else, ""."""
    if not _is_eight_bit(weight):
        return ""
    inputs = weight.act_quant_kwargs
    if weight.qdata.dim() < 2 or any(size != 1 for size in weight.scale.shape[-1:]):
        return ""  # It has several scales along the sum.
    if weight.scale.numel() != 1 and weight.scale.shape[:-1] != weight.qdata.shape[:-1]:
        return ""
    if weight.qdata.dtype == torch.int8:
        return "int8-weights" if inputs is None and weight.act_pre_scale is None else ""
    if inputs is None or inputs.hp_value_ub is not None:  # Its inputs are not rounded, or are clipped.
        return ""
    return "fp8" if weight.qdata.dtype == FP8 and inputs.float8_dtype == FP8 else ""


def read_weight(weight: Any) -> Any:
    """A `Quantized` view of a weight that has a scheme. Anything else is returned as it is."""
    if type(weight) is torch.nn.Parameter or weight is None or not scheme_of(weight):
        return weight
    if torch.is_grad_enabled() and weight.requires_grad:
        raise NotImplementedError(NOT_TRAINABLE)
    data: Tensor = weight.qdata
    scale: Tensor = weight.scale.float()
    return Quantized(data, scale.expand(*data.shape[:-1], 1) if scale.numel() == 1 else scale, weight.dtype)


def rebuilt(weight: Any, change: Callable[[Tensor], Tensor] = lambda part: part, **attributes: Any) -> Any:
    """One of torchao's tensors, with `change` applied to each tensor inside it, and with these attributes."""
    names, known = weight.__tensor_flatten__()
    parts = {name: change(getattr(weight, name)) for name in names}
    return weight.__tensor_unflatten__(parts, known | attributes, None, None)


def transposed(weight: Any) -> Any:
    """A contiguous transpose of a matrix in eight bits, which torchao lacks for int8. Anything else stays as it is."""
    if not _is_eight_bit(weight):
        return weight
    return rebuilt(weight, lambda part: part.t().contiguous(), block_size=list(weight.block_size)[::-1])
