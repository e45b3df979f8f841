"""Checks and conversions that the public calls share."""

from typing import Any

import torch
from torch import Tensor


def check_probability(name: str, p: float) -> None:
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")


def check_integers(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(tensor, 'dtype', type(tensor))}")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {tensor.device}")


def check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype} like the other inputs, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {getattr(tensor, 'dtype', type(tensor))}")


def check_rows(name: str, tensor: Tensor) -> None:
    check_floating(name, tensor)
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have shape [..., width], got a scalar")


def check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    check_floating(name, tensor)
    check_shape(name, tensor, shape)
    check_device(name, tensor, device)


def number(name: str, value: Any) -> float:
    """A Python or NumPy number, or a tensor of one element, as a float."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} gets no gradient, so it must be a number or a tensor that requires none")
    return float(value)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a matrix product on this tensor's device, or None when it is off."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast as autocast does: float64 and integers stay."""
    eligible = dtype is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@torch.compiler.assume_constant_result
def tf32_allowed() -> bool:
    # The older getters raise once this setting has been used.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def distinct(tensor: Tensor | None) -> Tensor | None:
    """For an argument of an autograd.Function that may repeat another: torch.compile loses one's gradient."""
    return tensor.view_as(tensor) if tensor is not None and torch.compiler.is_compiling() else tensor
