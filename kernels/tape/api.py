"""Skips the Python between launches when a call repeats.

Checks, tile choices and argument packing depend only on shapes, strides, dtypes and options, and take longer than
many kernels do. So once a function has seen the same ones often enough, one call is recorded: its allocations,
PyTorch operators and launches, and those of its backward. Later calls run those alone, on their own tensors.
No tensor is kept.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _device

from fusedformer.kernels.arguments import needs_grad
from fusedformer.kernels.backend import current_backend, on_current_backend
from fusedformer.kernels.device import HAS_TRITON
from fusedformer.kernels.seed import is_sharing_draws
from fusedformer.kernels.watching import watchers

from .nesting import Unreplayable, describe, substitute

if HAS_TRITON:
    from fusedformer.kernels.launch import has_launch_hooks

    from .recorder import record, record_with_backward

Function = TypeVar("Function", bound=Callable[..., Any])
Shelf = dict[tuple[Any, ...], Any]  # a count of calls, then the replay, or None if there can be none

RECORD_AFTER = 16  # calls; a recording costs about as much as ten replays save
MAX_TAPES = 512  # for each function
ON_CPU = False  # the interpreter gains nothing, so only tests set this

_C: Any = torch._C
_shelves: list[Shelf] = []
_recording = threading.Lock()  # entering a dispatch mode sets flags that all threads share


def _is_intercepted() -> bool:
    """Whether anything expects to see, or change, the operators that a replay would skip."""
    return bool(
        watchers
        or has_launch_hooks()
        or _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack() > (_device.CURRENT_DEVICE is not None)  # a default device is harmless
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C.is_anomaly_enabled()
        or _C._is_tracing()
        # Hooks on saved tensors may move them, and checkpointing needs two runs to save the same ones.
        or (_C.is_grad_enabled() and _C._autograd._top_saved_tensors_default_hooks(True))
    )


def _settings() -> tuple[Any, ...]:
    """All besides its arguments that decides what a call runs."""
    device = "cpu" if ON_CPU else "cuda"
    return (
        current_backend(),
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        ON_CPU or _C._cuda_getDevice(),
    )


def _can_record(tensors: list[Tensor]) -> bool:
    if ON_CPU:
        return True
    current = torch.cuda.current_device()
    return all(x.is_cuda and x.get_device() == current for x in tensors) and not _C._cuda_isCurrentStreamCapturing()


def _make_room(tapes: Shelf) -> None:
    """Shapes that never came back go first."""
    kept = {key: tape for key, tape in tapes.copy().items() if type(tape) is not int}
    tapes.clear()
    if len(kept) < MAX_TAPES * 3 // 4:
        tapes.update(kept)


def _on_other_tensors(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Callable[[list[Tensor]], Any]:
    """This call as a function of its tensors, of which it holds none, under the present backend and autocast."""
    names, outline = list(kwargs), substitute((args, list(kwargs.values())), itertools.repeat(torch.empty(0)))
    device = "cpu" if ON_CPU else "cuda"
    casts = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def call(tensors: list[Tensor]) -> Any:
        positional, named = substitute(outline, iter(tensors))
        with torch.autocast(device, *casts):
            return function(*positional, **dict(zip(names, named, strict=True)))

    return on_current_backend(call)


def forget() -> None:
    for tapes in _shelves:
        tapes.clear()


def taped(function: Function, *, zeros_for_unused: bool = False, draws_seeds: bool = True) -> Function:
    """Replay repeated calls of a function that only computes tensors from its arguments.

    Arguments and results are tensors and plain values, in any nesting of tuples and lists. Calls that launch no
    kernel, read a tensor's values or use a tensor that they were not given always run the function itself.

    A replayed backward takes zeros as the gradient of an unused result, and so gives zeros where the function may
    give None. With several differentiable results there is therefore no replay, unless `zeros_for_unused` allows it.

    A tape cannot take a seed that was drawn outside it, so inside `sharing_draws` one that `draws_seeds` pauses.
    """
    if not HAS_TRITON:
        return function
    tapes: Shelf = {}
    _shelves.append(tapes)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (ON_CPU or torch.cuda._initialized) or _is_intercepted():
            return function(*args, **kwargs)
        if draws_seeds and is_sharing_draws():
            return function(*args, **kwargs)
        description: list[Any] = [*kwargs]
        tensors: list[Tensor] = []
        try:
            describe((*args, *kwargs.values()), description, tensors, True)
        except (Unreplayable, RuntimeError):  # nested and sparse tensors have no strides or no address
            tensors = []
        if not tensors:
            return function(*args, **kwargs)
        key = (*description, *_settings())
        tape = tapes.get(key, 0)
        if type(tape) is not int:
            return function(*args, **kwargs) if tape is None else tape(*tensors)
        if tape == 0 and len(tapes) >= MAX_TAPES:
            _make_room(tapes)
        if tape < RECORD_AFTER or not _can_record(tensors) or not _recording.acquire(blocking=False):
            tapes[key] = tape + 1
            return function(*args, **kwargs)

        call_on = _on_other_tensors(function, args, kwargs)
        try:
            if needs_grad(*tensors):
                result, tapes[key] = record_with_backward(call_on, tensors, zeros_for_unused)
            else:
                result, tapes[key] = record(call_on, tensors)
        finally:
            _recording.release()
        return result

    return call  # type: ignore[return-value]
