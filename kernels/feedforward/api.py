"""The public feed-forward calls: checks, autocast and the choice of path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels import arguments
from fusedformer.kernels.backend import obstacle, use_kernels
from fusedformer.kernels.device import HAS_TRITON, target
from fusedformer.kernels.feedforward import pytorch
from fusedformer.kernels.tape.api import taped
from fusedformer.kernels.tracing import surely

if HAS_TRITON:
    from fusedformer.kernels.feedforward import ops

# Splitting float32 operands costs two more launches and a pass over the weight. Estimated, not measured.
_SPLIT_MIN_SIDE = 256
_SPLIT_MIN_MULTIPLIES = 2**31


@taped
def feed_forward(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    w_gate: Tensor | None = None,
    b_gate: Tensor | None = None,
    activation: str = "gelu",
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(act(x @ w_in.T + b_in)) @ w_out.T + b_out`, with weights in `nn.Linear`'s layout.

    With `w_gate` the hidden layer is `act(x @ w_gate.T + b_gate) * (x @ w_in.T + b_in)`. `activation` is "relu",
    "gelu", "gelu_tanh" or "silu". Dropout applies whenever `dropout_p` is positive.
    """
    _check_activation(activation)
    dropout_p = arguments.number("dropout_p", dropout_p)
    arguments.check_probability("dropout_p", dropout_p)
    if b_gate is not None and w_gate is None:
        raise ValueError("b_gate needs w_gate")
    x, cast = _input(x)
    hidden, width = _sizes("w_in", w_in, 2)[0], _sizes("w_out", w_out, 2)[0]
    w_in = _parameter("w_in", w_in, (hidden, x.shape[-1]), x, cast)
    w_out = _parameter("w_out", w_out, (width, hidden), x, cast)
    w_gate = None if w_gate is None else _parameter("w_gate", w_gate, w_in.shape, x, cast)
    b_in = None if b_in is None else _parameter("b_in", b_in, (hidden,), x, cast)
    b_gate = None if b_gate is None else _parameter("b_gate", b_gate, (hidden,), x, cast)
    b_out = None if b_out is None else _parameter("b_out", b_out, (width,), x, cast)
    parameters = (w_in, b_in, w_gate, b_gate, w_out, b_out)
    if not _on_kernels("feed_forward", x, parameters, _too_small_to_split(x, w_in) or _unmeasured(x.device, x.dtype)):
        return pytorch.feed_forward(x, *parameters, activation, dropout_p)
    return _like_rows_of(x, ops.feed_forward(_rows(x), *parameters, activation, dropout_p))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with float32 products on tensor cores at float32 accuracy. Half precision goes to cuBLAS."""
    if x.dtype != torch.float32 or arguments.autocast_dtype(x) is not None or arguments.tf32_allowed():
        return F.linear(x, weight, bias)
    return _float32_linear(x, weight, bias)


@taped
def _float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _input(x)
    width = _sizes("weight", weight, 2)[0]
    _parameter("weight", weight, (width, x.shape[-1]), x, None)
    if bias is not None:
        _parameter("bias", bias, (width,), x, None)
    if not _on_kernels("linear", x, (weight, bias), _too_small_to_split(x, weight)):
        return F.linear(x, weight, bias)
    return _like_rows_of(x, ops.linear(_rows(x), weight, bias))


@taped
def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    *,
    w_gate: Tensor | None = None,
    packed_gate: bool = False,
    activation: str = "silu",
) -> Tensor:
    """A mixture of experts: each token's sum over its choices of `weights * feed_forward(x, expert indices)`.

    `x` is [..., width]; `indices` and `weights` are [..., choices]; `w_in` and `w_gate` are [experts, hidden, width]
    and `w_out` is [experts, width, hidden]. A choice whose index names no expert adds nothing.

    With `packed_gate`, `w_in` is [experts, 2 * hidden, width], with the gate's rows first. That trains with less work
    than its two halves would.
    """
    _check_activation(activation)
    x, cast = _input(x)
    if packed_gate and w_gate is not None:
        raise ValueError("with packed_gate the gate is part of w_in, so w_gate must be None")
    count, height, _ = _sizes("w_in", w_in, 3)
    hidden = height // 2 if packed_gate else height
    w_in = _parameter("w_in", w_in, (count, 2 * hidden if packed_gate else hidden, x.shape[-1]), x, cast)
    w_out = _parameter("w_out", w_out, (count, x.shape[-1], hidden), x, cast)
    w_gate = None if w_gate is None else _parameter("w_gate", w_gate, w_in.shape, x, cast)
    arguments.check_integers("indices", indices)
    if indices.dim() != x.dim() or indices.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"indices must have shape {[*x.shape[:-1], 'choices']}, got {list(indices.shape)}")
    arguments.check_floating("weights", weights)
    arguments.check_shape("weights", weights, indices.shape)
    arguments.check_device("indices", indices, x.device)
    arguments.check_device("weights", weights, x.device)
    path = ops if _on_kernels("experts", x, (indices, weights, w_in, w_gate, w_out), "") else pytorch
    out = path.experts(_rows(x), _rows(indices), _rows(weights), w_in, w_gate, w_out, activation, packed_gate)
    return _like_rows_of(x, out)


def _on_kernels(op: str, x: Tensor, others: tuple[Tensor | None, ...], torch_faster: str) -> bool:
    if any(tensor is not None and tensor.numel() == 0 for tensor in (x, *others)):
        return False  # nothing to launch on either path
    return use_kernels(op, obstacle(x, *others), torch_faster)


def _too_small_to_split(x: Tensor, weight: Tensor) -> str:
    if x.dtype != torch.float32 or arguments.tf32_allowed():
        return ""
    thin = surely(x.numel() < _SPLIT_MIN_SIDE * x.shape[-1]) or any(side < _SPLIT_MIN_SIDE for side in weight.shape)
    small = thin or surely(x.numel() * weight.shape[0] < _SPLIT_MIN_MULTIPLIES)
    return "cuBLAS is faster on a float32 product this small" if small else ""


@torch.compiler.assume_constant_result
def _unmeasured(device: torch.device, dtype: torch.dtype) -> str:
    gpu = target(device)
    newer = gpu is not None and gpu.arch >= 100 and dtype != torch.float32
    return "our half-precision tiles have not been measured against cuBLAS on this GPU" if newer else ""


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _like_rows_of(x: Tensor, out: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def _check_activation(activation: str) -> None:
    if activation not in pytorch.ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(pytorch.ACTIVATIONS)}, got {activation!r}")


def _input(x: Tensor) -> tuple[Tensor, torch.dtype | None]:
    """`x` as autocast would pass it on, and autocast's dtype."""
    arguments.check_floating("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., width], got a scalar")
    cast = arguments.autocast_dtype(x)
    return arguments.autocast(x, cast), cast


def _sizes(name: str, weight: Tensor, rank: int) -> torch.Size:
    arguments.check_floating(name, weight)
    if weight.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, got shape {list(weight.shape)}")
    return weight.shape


def _parameter(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor, cast: torch.dtype | None) -> Tensor:
    arguments.check_floating(name, tensor)
    arguments.check_shape(name, tensor, shape)
    arguments.check_device(name, tensor, x.device)
    tensor = arguments.autocast(tensor, cast)
    arguments.check_dtype(name, tensor, x.dtype)
    return tensor
