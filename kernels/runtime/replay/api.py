"""Skips the Python between launches when a call repeats.

Checks, tile choices and argument packing depend only on shapes, strides, dtypes and options, and take longer than
many kernels do. So once a function has seen the same ones often enough, one call is recorded: its allocations,
PyTorch operators and launches, and those of its backward. Later calls run those alone, on their own tensors.
No tensor is kept.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import compat
from ..arguments import needs_grad
from ..backend import kernel_settings, on_current_backend
from ..tracing import observers
from .cache_key import Unreplayable, describe, map_tensors

if compat.HAS_TRITON:
    from ..launch import has_launch_hooks
    from .recorder import record

Function = TypeVar("Function", bound=Callable[..., Any])
Cache = dict[tuple[Any, ...], Any]  # A key holds a count of calls, and later its replay, or None if there can be none.

RECORD_AFTER = 16  # This many calls come first, because a recording costs about as much as ten replays save.
MAX_REPLAYS = 512  # For each function.
DEVICE = "cuda"  # The interpreter gains nothing from a replay, so only tests and the host benchmark set "cpu".

_caches: list[Cache] = []
_recording = threading.Lock()  # Entering a dispatch mode sets flags that all threads share.


class _Thread(threading.local):
    is_counting = False  # A function further up the stack may be recorded later, so those inside it need not be.


_thread = _Thread()


def _counting(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    outer, _thread.is_counting = _thread.is_counting, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_counting = outer


def backward_nests_too(kind: Any) -> Any:
    """For an `autograd.Function`. Its backward will be recorded with the function that its forward ran inside."""
    forward, backward = kind.forward, kind.backward

    def noting_forward(ctx: Any, *args: Any) -> Any:
        ctx.is_nested = not torch.compiler.is_compiling() and _thread.is_counting
        return forward(ctx, *args)

    def nested_backward(ctx: Any, *gradients: Any) -> Any:
        return _counting(backward, (ctx, *gradients), {}) if ctx.is_nested else backward(ctx, *gradients)

    kind.forward, kind.backward = staticmethod(noting_forward), staticmethod(nested_backward)
    return kind


def _is_intercepted() -> bool:
    """Whether anything expects to see, or change, the operators that a replay would skip."""
    return bool(
        observers
        or has_launch_hooks()
        or compat.count_dispatch_modes()
        or compat.has_function_modes()
        or compat.in_func_transform()
        or compat.in_forward_mode()
        or torch.is_anomaly_enabled()
        or torch.jit.is_tracing()
        # Hooks on saved tensors may move them, and checkpointing needs two runs to save the same ones.
        or (torch.is_grad_enabled() and compat.saved_tensor_hooks(True))
    )


def _make_room(cache: Cache) -> None:
    """Drop the shapes that have no recording yet. If that frees too little, drop the recordings too."""
    kept = {key: replay for key, replay in cache.copy().items() if type(replay) is not int}
    cache.clear()
    if len(kept) < MAX_REPLAYS * 3 // 4:
        cache.update(kept)


def _on_other_tensors(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Callable[[list[Tensor]], Any]:
    """This call as a function of its tensors, of which it holds none, under the present backend and autocast."""
    names, outline = list(kwargs), map_tensors(lambda x: torch.empty(0), (*args, *kwargs.values()))
    places = {id(blank): index for index, blank in enumerate(describe(outline, with_dataclasses=True)[1])}
    casts, count = (DEVICE, torch.get_autocast_dtype(DEVICE), torch.is_autocast_enabled(DEVICE)), len(args)

    def call(tensors: list[Tensor]) -> Any:
        values = map_tensors(lambda blank: tensors[places[id(blank)]], outline)
        with torch.autocast(*casts):
            return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return on_current_backend(call)


def clear_replays() -> None:
    for cache in _caches:
        cache.clear()


def replayable(function: Function, *, zeros_for_unused: bool = False) -> Function:
    """Replay repeated calls of a function that only computes tensors from its arguments.

    Arguments and results are tensors and plain values, in any nesting of tuples and lists. Calls that launch no
    kernel, read a tensor's values or use a tensor that they were not given always run the function itself. Where such
    functions call each other, only the outermost one that can be replayed counts its calls and is recorded.

    A replayed backward takes zeros as the gradient of an unused result, and so gives zeros where the function may
    give None. With several differentiable results there is therefore no replay, unless `zeros_for_unused` allows it.
    """
    if not compat.HAS_TRITON or compat.missing_for_replay:
        return function
    cache: Cache = {}
    _caches.append(cache)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.is_counting:
            return function(*args, **kwargs)
        if (DEVICE == "cuda" and not torch.cuda.is_initialized()) or _is_intercepted():
            return function(*args, **kwargs)
        try:
            description, tensors = describe((*args, *kwargs.values()), with_dataclasses=True)
        except (Unreplayable, RuntimeError):  # Nested and sparse tensors have no strides or no address.
            tensors = []
        if not tensors:
            return function(*args, **kwargs)
        device = compat.current_device() if DEVICE == "cuda" else -1
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = (*description, *kwargs, device, modes, kernel_settings(DEVICE))
        entry = cache.get(key, 0)
        if type(entry) is not int:
            return function(*args, **kwargs) if entry is None else entry(*tensors)
        if entry == 0 and len(cache) >= MAX_REPLAYS:
            _make_room(cache)
        cache[key] = entry + 1
        if entry >= RECORD_AFTER:
            if any(x.get_device() != device or x.device.type != DEVICE for x in tensors):
                cache[key] = None
            elif (device < 0 or not torch.cuda.is_current_stream_capturing()) and _recording.acquire(blocking=False):
                try:
                    task = _on_other_tensors(function, args, kwargs), tensors, needs_grad(*tensors), zeros_for_unused
                    result, cache[key] = _counting(record, task, {})
                    return result
                finally:
                    _recording.release()
        return _counting(function, args, kwargs)

    return call  # type: ignore[return-value]
