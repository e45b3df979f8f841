"""Chooses between the Triton kernels and PyTorch's operators, and reports the choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedformer.kernels.device import HAS_TRITON, target
from fusedformer.kernels.watching import watching

Backend = Literal["auto", "triton", "torch"]
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Path(NamedTuple):
    """The code that one call ran."""

    op: str
    backend: Literal["triton", "torch"]
    reason: str  # why PyTorch's operators ran; empty for the kernels


# Process-wide, not per thread: checkpointing repeats a forward on autograd's own thread.
_backend: Backend = "auto"
_paths: list[Path] | None = None


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Run on the kernels only ("triton"), on PyTorch's operators only ("torch"), or on the best of both."""
    global _backend
    if name not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {name!r}")
    previous, _backend = _backend, name
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> Backend:
    return _backend


@contextmanager
def record_paths() -> Iterator[list[Path]]:
    """Collect the path that each eager call takes inside the block."""
    global _paths
    previous = _paths
    paths = _paths = []
    try:
        with watching():
            yield paths
    finally:
        _paths = previous
        if previous is not None:
            previous.extend(paths)


def note_path(op: str, reason: str) -> None:
    """Report that `op` ran the kernels or, given a reason, PyTorch's operators."""
    if not torch.compiler.is_compiling() and _paths is not None:
        _paths.append(Path(op, "torch" if reason else "triton", reason))


@torch.compiler.assume_constant_result
def _hardware_obstacle(device: torch.device) -> str:
    if not HAS_TRITON:
        return "Triton is not installed"
    gpu = target(device)
    if gpu is None:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    return "" if gpu.arch >= 80 else f"sm_{gpu.arch} is older than sm_80"


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is just strided memory, with no subclass that gives it another meaning."""
    if torch.compiler.is_compiling():
        return not tensor.is_nested and not hasattr(tensor, "__tensor_flatten__")
    return type(tensor) in _PLAIN_TYPES and not tensor.is_nested


def can_sync(tensor: Tensor) -> bool:
    """Whether this tensor's values may steer Python."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return False
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:  # `make_fx` on real tensors
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def device_obstacle(device: torch.device) -> str:
    """Why no kernel will run on `device` now, or ""."""
    if _backend == "torch":
        return 'backend("torch") is active'
    if not torch.compiler.is_compiling():
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "a torch.func transform or forward-mode differentiation is active"
        if torch._C._is_tracing():
            return "torch.jit.trace cannot record the kernels"
    return _hardware_obstacle(device)


def obstacle(first: Tensor, *others: Tensor | None) -> str:
    """Why the kernels will not run on these tensors, or "". `first` gives the device and dtype."""
    if reason := device_obstacle(first.device):
        return reason
    if first.dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {first.dtype}"
    for tensor in (first, *others):
        if tensor is not None and not is_plain(tensor):
            return "the kernels do not take nested tensors or tensor subclasses"
    return ""


def use_kernels(op: str, obstacle: str, torch_faster: str = "") -> bool:
    """Decide one call's path, given why the kernels cannot run and why PyTorch would be faster, if so."""
    if _backend == "triton" and obstacle:
        raise RuntimeError(f'{op} cannot run under backend("triton"): {obstacle}')
    reason = obstacle or (torch_faster if _backend == "auto" else "")
    note_path(op, reason)
    return not reason
