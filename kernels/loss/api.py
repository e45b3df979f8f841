"""`linear_cross_entropy`: checks the arguments and chooses the path."""

import math

import torch
from torch import Tensor

from fusedformer.kernels.runtime import arguments, compat
from fusedformer.kernels.runtime.backend import can_sync, is_strided, obstacle, use_kernels
from fusedformer.kernels.runtime.tracing import is_exporting

from . import ops
from .problem import Head, Options
from .pytorch import textbook

REDUCTIONS = ("mean", "sum", "none")
_LABEL_DTYPES = (torch.int64, torch.int32, torch.uint8)
_FEW_LOGITS = 2**22  # Chunks would cost more time than so few logits cost memory.
_FEW_GPU_LOGITS = 2**24  # A GPU computes this many sooner than the host can launch a chunk. It is an estimate.


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, without holding the logits.

    `input` is [..., width] and `target` holds a class for each of its rows. Rows whose class is `ignore_index`, by
    default -100, cost no product. `weight` is that of each class. With `softcap` the logits are
    `softcap * tanh(logits / softcap)`.
    """
    arguments.check_rows("input", input)
    arguments.check_floating("linear_weight", linear_weight)
    if linear_bias is not None:
        arguments.check_floating("linear_bias", linear_bias)
    if softcap is not None and not 0 < (softcap := arguments.number("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, got {softcap}")
    if ignore_index is not None and isinstance(target, Tensor) and target.is_floating_point():
        raise ValueError("ignore_index cannot be given when target holds probabilities")
    cast = arguments.autocast_dtype(input)
    dtype = operand_dtype(input, cast)
    for name, tensor in ("linear_weight", linear_weight), ("linear_bias", linear_bias):
        if tensor is not None and operand_dtype(tensor, cast) != dtype:
            raise TypeError(f"{name} must be {dtype} like the other inputs, got {tensor.dtype}")
    smoothing = arguments.number("label_smoothing", label_smoothing)
    options = Options(dtype, -100 if ignore_index is None else ignore_index, smoothing, 1.0, softcap)
    result = head_loss(input, Head(linear_weight, linear_bias, weight), target, options, reduction)
    return result if cast is not None else result.to(dtype)


def operand_dtype(tensor: Tensor, cast: torch.dtype | None) -> torch.dtype:
    """The dtype in which a product takes this tensor, under autocast to `cast`."""
    return tensor.dtype if cast is None or tensor.dtype == torch.float64 else cast


def head_loss(x: Tensor, head: Head, target: Tensor, options: Options, reduction: str) -> Tensor:
    """`linear_cross_entropy` with a scale for the logits, in float32 at least. It casts to `options.dtype` itself."""
    _check(x, head, target, options, reduction)
    shape = target.shape
    if target.is_floating_point() or head.weight.dim() > 2:
        use_kernels("linear_cross_entropy", "the kernels take one class for each row of the input")
        if x.dim() > 2:  # Only probabilities get here.
            result = textbook(x.flatten(0, -2), head, target.flatten(0, -2), options, reduction)
            return result.view(shape[:-1]) if reduction == "none" else result
        return textbook(x, head, target if target.is_floating_point() else target.long(), options, reduction)
    x, labels = x.reshape(target.numel(), x.shape[-1]), target.flatten().long()
    if x.numel() == 0 or head.weight.numel() == 0:
        result = textbook(x, head, labels, options, reduction)
    elif use_kernels(
        "linear_cross_entropy", obstacle(x, *head, labels), _why_torch_is_faster(x, head, labels, options)
    ):
        result = _in_chunks(x, head, labels, options, reduction, on_kernels=True)
    elif _needs_plain_operators(x, *head, labels):
        result = textbook(x, head, labels, options, reduction)
    elif _has_few_logits(head, labels):
        result = _at_once(x, head, labels, options, reduction)
    else:
        result = _in_chunks(x, head, labels, options, reduction, on_kernels=False)
    return result.view(shape) if reduction == "none" else result


def _has_few_logits(head: Head, labels: Tensor) -> bool:
    """With no more classes than the width, the logits are no larger than the input, so chunks would save nothing."""
    (classes, width), most = head.weight.shape, _FEW_GPU_LOGITS if labels.is_cuda else _FEW_LOGITS
    return can_sync(labels) and (classes <= width or len(labels) * classes <= most)


def _why_torch_is_faster(x: Tensor, head: Head, labels: Tensor, options: Options) -> str:
    if x.is_cuda and _has_few_logits(head, labels):
        return "there are too few logits to gain from chunks"
    if options.dtype == torch.float32:
        return "the kernels do not use TF32" if arguments.tf32_allowed() else ""
    return "the width is not a multiple of 16" if x.shape[1] % 16 else ""


def _needs_plain_operators(*tensors: Tensor | None) -> bool:
    """Whether a tensor subclass, a tracer or a transform has to see each operator, which the chunks would hide."""
    if not all(tensor is None or is_strided(tensor) for tensor in tensors):
        return True
    if torch.compiler.is_compiling():
        return is_exporting()
    return compat.in_func_transform() or compat.in_forward_mode() or torch.jit.is_tracing()


def _at_once(x: Tensor, head: Head, labels: Tensor, options: Options, reduction: str) -> Tensor:
    """`F.linear` and `F.cross_entropy`, on the labelled rows."""
    count = ops.count_labelled(labels, len(head.weight), options.ignore_index)
    if count == len(labels):
        return textbook(x, head, labels, options, reduction)
    rows = torch.nonzero_static(labels != options.ignore_index, size=count)[:, 0]  # `nonzero` would sync again.
    result = textbook(x.index_select(0, rows), head, labels[rows], options, reduction)
    return result.new_zeros(len(labels)).index_copy(0, rows, result) if reduction == "none" else result


def _in_chunks(x: Tensor, head: Head, labels: Tensor, options: Options, reduction: str, on_kernels: bool) -> Tensor:
    result = ops.loss(x, head, labels, options, reduction == "none", on_kernels)
    if reduction != "mean":
        return result
    counted = labels != options.ignore_index
    if head.class_weight is not None:
        counted = head.class_weight[labels.clamp(0, len(head.weight) - 1)].to(result.dtype).masked_fill(~counted, 0)
    return _mean(result, counted.sum())


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """As in PyTorch, the mean of nothing is NaN and its gradients are zeros."""
    is_empty = count == 0
    return (total / count.masked_fill(is_empty, 1)).masked_fill(is_empty, math.nan)


def _check(x: Tensor, head: Head, target: Tensor, options: Options, reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {reduction!r}")
    arguments.check_probability("label_smoothing", options.smoothing)
    if head.weight.dim() < 2 or (head.weight.dim() > 2 and x.dim() != 2):
        raise ValueError(f"linear_weight must have shape [classes, width], got {list(head.weight.shape)}")
    classes = tuple(head.weight.shape[:-1])
    arguments.check_operand("linear_weight", head.weight, (*classes, x.shape[-1]), x.device)
    if head.bias is not None:
        arguments.check_operand("linear_bias", head.bias, classes, x.device)
    if head.class_weight is not None:
        arguments.check_operand("weight", head.class_weight, classes[:1], x.device)
        if arguments.needs_grad(head.class_weight):
            raise ValueError("the classes' weight gets no gradient, so it must require none")
    if not isinstance(target, Tensor) or not (target.is_floating_point() or target.dtype in _LABEL_DTYPES):
        raise TypeError(f"target must hold int64 or int32 classes, got {getattr(target, 'dtype', type(target))}")
    arguments.check_shape("target", target, (*x.shape[:-1], *classes[0 if target.is_floating_point() else 1 :]))
    arguments.check_device("target", target, x.device)
