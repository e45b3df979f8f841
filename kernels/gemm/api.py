"""`linear`, and the checks and the choice of path that the other calls built on the GEMM share with it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.common.quantized import Quantized, format_of, is_fp8, why_no_fp8
from fusedformer.kernels.runtime import arguments
from fusedformer.kernels.runtime.backend import device_obstacle, is_strided, obstacle, use_kernels
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.kernels.runtime.device import target
from fusedformer.kernels.runtime.replay.api import replayable
from fusedformer.kernels.runtime.tracing import is_exporting, surely

from . import pytorch
from .formats import NOT_TRAINABLE, read_weight
from .operands import Adapted, Adapter, unadapted
from .tiles import FEW_ROWS

if HAS_TRITON:
    from . import low_rank, ops

# Splitting float32 operands costs two more launches and a pass over the weight. These are estimates.
_SPLIT_MIN_SIDE = 256
_SPLIT_MIN_MULTIPLIES = 2**31


def linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with float32 products on tensor cores at float32 accuracy. Half precision goes to cuBLAS.

    A weight that `quantize` has stored in eight bits is multiplied as it is.
    """
    if type(weight) is not torch.nn.Parameter:
        if type(unadapted(weight := read_weight(weight))) is Quantized:
            return _linear_each(x, (weight,), (bias,))[0]
        if type(weight) is Adapted:
            return _adapted_linear(x, weight, bias)
    if x.dtype != torch.float32 or arguments.autocast_dtype(x) is not None or arguments.tf32_allowed():
        return F.linear(x, weight, bias)
    return _float32_linear(x, weight, bias)


@replayable
def _float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    checked_input(x)
    width = shape_of("weight", weight, 2)[0]
    checked_weight("weight", weight, (width, x.shape[-1]), x, None)
    checked_weight("bias", bias, (width,), x, None)
    if not runs_on_kernels("linear", x, (weight, bias), why_cublas_is_faster(x, weight)):
        return F.linear(x, weight, bias)
    return like_rows_of(x, ops.linear(as_rows(x), weight, bias))


@replayable
def _adapted_linear(x: Tensor, weight: Adapted, bias: Tensor | None) -> Tensor:
    x, cast = checked_input(x)
    width = shape_of("weight", weight, 2)[0]
    weight = checked_weight("weight", weight, (width, x.shape[-1]), x, cast)
    bias = checked_weight("bias", bias, (width,), x, cast)
    pytorch_is_faster = why_cublas_is_faster(x, weight) or why_unmeasured(x.device, x.dtype)
    if not runs_on_kernels("linear", x, (weight, bias), pytorch_is_faster):
        return pytorch.linear(x, weight, bias, x)
    return like_rows_of(x, low_rank.linear(as_rows(x), weight, bias))


def linear_each(x: Any, weights: Sequence[Any], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`linear` of one input with each weight and bias. Each result is contiguous."""
    if share_a_launch(x, weights, biases):
        return _linear_each(x, tuple(weights), tuple(biases))
    return tuple(linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))


def has_few_rows(x: Tensor) -> bool:
    """Whether a product of `x` is bound by reading its weight."""
    return x.dim() > 0 and surely(x.numel() <= FEW_ROWS * x.shape[-1])


def share_a_launch(x: Any, weights: Sequence[Any], biases: Sequence[Tensor | None]) -> bool:
    """Whether these products are one launch: always in eight bits, and otherwise for few rows at inference."""
    if not 2 <= len(weights) <= 3:
        return False
    if (kind := format_of(unadapted(weights[0]))) is not None:
        return all(format_of(unadapted(weight)) == kind for weight in weights)
    if device_obstacle(x.device) or not has_few_rows(x):
        return False
    for weight in weights:  # cuBLAS has kernels for weights that are transposed, or whose rows are not aligned.
        if not (isinstance(weight, Tensor) and is_strided(weight) and weight.dim() == 2 and weight.dtype == x.dtype):
            return False
        if weight.stride(1) != 1 or (weight.stride(0) | weight.shape[1]) % 16:
            return False
    is_cast = arguments.autocast_dtype(x) not in (None, x.dtype)
    return not (is_cast or obstacle(x, *biases) or arguments.needs_grad(x, *weights, *biases))


@replayable
def _linear_each(x: Any, weights: tuple[Any, ...], biases: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    x, cast = checked_input(x)
    weights = tuple(checked_weight("weight", w, (shape_of("weight", w, 2)[0], x.shape[-1]), x, cast) for w in weights)
    biases = tuple(checked_bias("bias", bias, weight, x, cast) for weight, bias in zip(weights, biases, strict=True))

    def multiply() -> tuple[Tensor, ...]:
        rows = as_rows(x)
        if runs_on_kernels("linear", x, (*weights, *biases), ""):
            return ops.linear_each(rows, weights, biases)
        rounded = pytorch.as_input(rows, weights[0])
        return tuple(pytorch.linear(rounded, weight, bias, rows) for weight, bias in zip(weights, biases, strict=True))

    return tuple(like_rows_of(x, out) for out in inference_only(multiply, x, *weights, *biases))


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[], Any], *inputs: Tensor) -> Any:
        return function()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(NOT_TRAINABLE)


def inference_only(function: Callable[[], Any], *inputs: Any) -> Any:
    """`function()`. It may be called with gradients enabled, but a backward through it raises."""
    tensors = [tensor for operand in inputs for tensor in _tensors_of(operand) if tensor is not None]
    return _InferenceOnly.apply(function, *tensors) if arguments.needs_grad(*tensors) else function()


def _tensors_of(operand: Any) -> tuple[Tensor | None, ...]:
    if type(operand) is Quantized:
        return operand.data, operand.scale
    if type(operand) is Adapted:
        return *_tensors_of(operand.base), operand.adapter.down, operand.adapter.up
    return (operand,)


def runs_on_kernels(op: str, x: Any, others: tuple[Any, ...], pytorch_is_faster: str) -> bool:
    tensors = [tensor for operand in (x, *others) for tensor in _tensors_of(operand)]
    if any(tensor is not None and tensor.numel() == 0 for tensor in tensors):
        return False  # Neither path has anything to launch.
    reason = obstacle(x.scale if type(x) is Quantized else x, *tensors[1:])
    if not reason and any(is_fp8(unadapted(operand)) for operand in others):
        reason = why_no_fp8(x.device)
    if is_exporting() and any(type(operand) is Adapted for operand in others):
        reason = "an exported program has no operator for a product with an adapter"
    return use_kernels(op, reason, pytorch_is_faster)


@torch.compiler.assume_constant_result
def why_unmeasured(device: torch.device, dtype: torch.dtype) -> str:
    gpu = target(device)
    newer = gpu is not None and gpu.arch >= 100 and dtype != torch.float32
    return "our half-precision tiles have not been measured against cuBLAS on this GPU" if newer else ""


def why_cublas_is_faster(x: Tensor, weight: Any) -> str:
    if x.dtype != torch.float32 or arguments.tf32_allowed():
        return ""
    thin = surely(x.numel() < _SPLIT_MIN_SIDE * x.shape[-1]) or any(side < _SPLIT_MIN_SIDE for side in weight.shape)
    small = thin or surely(x.numel() * weight.shape[0] < _SPLIT_MIN_MULTIPLIES)
    return "cuBLAS is faster on a float32 product this small" if small else ""


def as_rows(x: Any) -> Any:
    if type(x) is Quantized:
        return Quantized(as_rows(x.data), as_rows(x.scale), x.dtype)
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def like_rows_of(x: Any, out: Tensor) -> Tensor:
    return out if len(x.shape) == 2 else out.view(*x.shape[:-1], out.shape[1])


def checked_input(x: Any) -> tuple[Any, torch.dtype | None]:
    """`x` as autocast would pass it on, and autocast's dtype. A norm may have rounded it to FP8 already."""
    if type(x) is Quantized:
        return x, None
    arguments.check_rows("x", x)
    cast = arguments.autocast_dtype(x)
    return arguments.autocast(x, cast), cast


def shape_of(name: str, weight: Any, rank: int) -> torch.Size:
    if type(weight) not in (Quantized, Adapted):
        arguments.check_floating(name, weight)
    if len(weight.shape) != rank:
        raise ValueError(f"{name} must have {rank} dimensions, got shape {list(weight.shape)}")
    return weight.shape


def checked_weight(name: str, tensor: Any, shape: tuple[int, ...], x: Any, cast: Any) -> Any:
    """The tensor as autocast would pass it on, or None for None. One in eight bits serves inputs of any dtype."""
    if type(tensor) is Quantized:
        arguments.check_shape(name, tensor.data, shape)
        arguments.check_device(name, tensor.data, x.device)
    elif type(tensor) is Adapted:
        down, up, scaling, dropout_p = tensor.adapter
        rank = shape_of(f"the adapter of {name}", down, 2)[0]
        arguments.check_operand(f"the adapter of {name}", down, (rank, shape[1]), x.device)
        arguments.check_operand(f"the adapter of {name}", up, (shape[0], rank), x.device)
        adapter = Adapter(down.to(x.dtype), up.to(x.dtype), scaling, dropout_p)
        return Adapted(checked_weight(name, tensor.base, shape, x, cast), adapter)
    elif tensor is not None:
        arguments.check_operand(name, tensor, shape, x.device)
        arguments.check_dtype(name, tensor := arguments.autocast(tensor, cast), x.dtype)
    return tensor


def checked_bias(name: str, bias: Tensor | None, weight: Any, x: Any, cast: Any) -> Any:
    """That of a weight in eight bits may have any dtype too."""
    if type(unadapted(weight)) is not Quantized or bias is None:
        return bias if bias is None else checked_weight(name, bias, weight.shape[:1], x, cast)
    arguments.check_operand(name, bias, weight.shape[:1], x.device)
    return bias


def are_quantized(**weights: Any) -> bool:
    """Whether the weights of one block are in eight bits. All that are given must be, in one format, or none."""
    formats = {name: format_of(unadapted(weight)) for name, weight in weights.items() if weight is not None}
    if len(set(formats.values())) > 1:
        raise ValueError(f"the weights must be quantised alike, got {formats}")
    return None not in formats.values()
