"""Chooses between the Triton kernels and PyTorch's operators, and reports the choice."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from . import compat
from .arguments import autocast_dtype
from .device import INTERPRETED, target, why_triton_cannot_start
from .scoped import Scoped
from .tracing import disable_replay, is_exporting_to_onnx, is_traced

Backend = Literal["auto", "triton", "torch"]
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Below these a device waits for Python, and PyTorch's operators start sooner than ours. They are estimates.
_FEW_TOKENS = 256
_FEW_SCORES = 4096  # For each head, between a call's tokens and the keys of a cache or an encoder.
_LITTLE_WORK = 2**31  # This is tokens * width**2 in half precision. float32 takes eight times as long.


class Path(NamedTuple):
    """The code that one call ran."""

    op: str
    backend: Literal["triton", "torch"]
    reason: str  # why PyTorch's operators ran; empty for the kernels


_backend = Scoped[Backend]()
_traced_backend: Backend | None = None  # of a block inside a function that torch.compile is tracing
_paths = Scoped[list[Path]]()
_capturing = Scoped[bool]()


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Run on the kernels only ("triton"), on PyTorch's operators only ("torch"), or on the best of both."""
    global _traced_backend
    if name not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {name!r}")
    if not torch.compiler.is_dynamo_compiling():
        with _backend.set(name):
            yield
        return
    outer, _traced_backend = _traced_backend, name  # the tracer cannot follow a lock, and needs none
    try:
        yield
    finally:
        _traced_backend = outer


def current_backend() -> Backend:
    return _traced_backend or _backend.get() or "auto"


def on_current_backend(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, bound to the backend that is in force now, whenever and on whichever thread it is called."""
    name = current_backend()

    def bound(*args: Any, **kwargs: Any) -> Any:
        with _backend.set_for_this_thread(name):
            return function(*args, **kwargs)

    return bound


# The two paths draw dropout differently and save different tensors, so a repeated forward must not change paths.
compat.bind_checkpointed_functions(on_current_backend)


def kernel_settings(device_type: str) -> tuple[Any, ...]:
    """The global settings that decide which kernels a call runs, and that a replay or a CUDA graph would freeze."""
    casts = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    precision, deterministic = compat.matmul_precision("cuda", "matmul"), torch.are_deterministic_algorithms_enabled()
    return current_backend(), casts, precision, deterministic, *map(operator.call, compat.SDPA_SWITCHES)


@contextmanager
def record_paths() -> Iterator[list[Path]]:
    """Collect the path that each eager call takes inside the block."""
    outer, paths = _paths.get_for_this_thread(), list[Path]()
    try:
        with _paths.set(paths), disable_replay():
            yield paths
    finally:
        if outer is not None:
            outer.extend(paths)


def note_path(op: str, reason: str) -> None:
    """Report that `op` ran the kernels or, given a reason, PyTorch's operators."""
    if not torch.compiler.is_compiling() and (paths := _paths.get()) is not None:
        paths.append(Path(op, "torch" if reason else "triton", reason))


@torch.compiler.assume_constant_result
def _hardware_obstacle(device: torch.device) -> str:
    if not compat.HAS_TRITON:
        return "Triton is not installed"
    gpu = target(device)
    if gpu is None:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if gpu.arch < 80:
        return f"sm_{gpu.arch} is older than sm_80"
    return why_triton_cannot_start() if device.type == "cuda" and not INTERPRETED else ""


def is_strided(tensor: Tensor) -> bool:
    """Whether a tensor is just strided memory, with no subclass that gives it another meaning."""
    if torch.compiler.is_compiling():
        return not tensor.is_nested and not hasattr(tensor, "__tensor_flatten__")
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested


@contextmanager
def capturing() -> Iterator[None]:
    """For a capture of ours and the eager runs beside it, which must take the same path."""
    with _capturing.set_for_this_thread(True), disable_replay():
        yield


def is_capturing() -> bool:
    """Whether this thread is inside `capturing`. The work is then meant for a graph, which replays without Python."""
    return not torch.compiler.is_compiling() and _capturing.get_for_this_thread() is not None


def can_sync(tensor: Tensor) -> bool:
    """Whether this tensor's values may steer Python."""
    if is_traced() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if compat.in_func_transform() or torch.jit.is_tracing() or is_capturing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def device_obstacle(device: torch.device) -> str:
    """Why no kernel will run on `device` now, or ""."""
    if current_backend() == "torch":
        return 'backend("torch") is active'
    if torch.compiler.is_compiling():
        if is_exporting_to_onnx():
            return "ONNX has no operators for the kernels"
    else:
        if compat.in_func_transform() or compat.in_forward_mode():
            return "a torch.func transform or forward-mode differentiation is active"
        if torch.jit.is_tracing():
            return "torch.jit.trace cannot record the kernels"
    return _hardware_obstacle(device)


def why_stock_is_faster(device: torch.device) -> str:
    """For an operator whose PyTorch path is no faster than the code that a model brings: why that code should run."""
    return device_obstacle(device) if current_backend() == "auto" else ""


def obstacle(first: Tensor, *others: Tensor | None) -> str:
    """Why the kernels will not run on these tensors, or "". `first` gives the device and dtype."""
    if reason := device_obstacle(first.device):
        return reason
    if first.dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {first.dtype}"
    for tensor in (first, *others):
        if tensor is not None and not is_strided(tensor):
            return "the kernels do not take nested tensors or tensor subclasses"
    return ""


def is_launch_bound(x: Tensor, tokens: int, width: int) -> bool:
    """Whether a layer of this size, when it is not replayed, runs sooner on PyTorch's operators."""
    if torch.compiler.is_compiling() or current_backend() != "auto" or is_capturing():
        return False
    if not x.is_cuda:  # Triton's interpreter is there to run the kernels, however slowly.
        return tokens < _FEW_TOKENS and target(x.device) is None
    cost = 8 if x.dtype == torch.float32 and autocast_dtype(x) is None else 1
    return tokens < _FEW_TOKENS or tokens * width**2 * cost < _LITTLE_WORK


def is_small_call(x: Tensor, tokens: int, earlier_keys: float = 0) -> bool:
    """Whether all of a layer is launch-bound, at any width and with any mask."""
    return not torch.compiler.is_compiling() and (
        tokens < _FEW_TOKENS and tokens * earlier_keys < _FEW_SCORES and is_launch_bound(x, tokens, 0)
    )


def use_kernels(op: str, obstacle: str, torch_faster: str = "") -> bool:
    """Decide one call's path, given why the kernels cannot run and why PyTorch would be faster, if so."""
    chosen = current_backend()
    if chosen == "triton" and obstacle:
        raise RuntimeError(f'{op} cannot run under backend("triton"): {obstacle}')
    reason = obstacle or (torch_faster if chosen == "auto" else "")
    note_path(op, reason)
    return not reason
