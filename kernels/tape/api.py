"""Skips the Python between launches when a call repeats.

Checks, tile choices and argument packing depend only on shapes, strides, dtypes and options, and take longer than
many kernels do. So once a function has seen the same ones often enough, one call is recorded: its allocations,
PyTorch operators and launches, and those of its backward. Later calls run those alone, on their own tensors.
No tensor is kept.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedformer.kernels.arguments import needs_grad
from fusedformer.kernels.backend import current_backend
from fusedformer.kernels.device import HAS_TRITON
from fusedformer.kernels.watching import watchers

if HAS_TRITON:
    from .recorder import record, record_with_backward

Function = TypeVar("Function", bound=Callable[..., Any])

RECORD_AFTER = 16  # calls; a recording costs about as much as ten replays save
MAX_TAPES = 512  # for each function
ON_CPU = False  # the interpreter gains nothing, so only tests set this

_TENSORS = {Tensor, torch.nn.Parameter}
_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device}
_C = torch._C
_shelves: list[dict[Any, Any]] = []


class _Untapeable(Exception):
    pass


def _describe(items: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    for item in items:
        kind = type(item)
        if kind in _ATOMS:
            key.append(item)
        elif kind in _TENSORS:
            if not (item.is_cuda or ON_CPU):
                raise _Untapeable
            tensors.append(item)
            key += (item.shape, item.stride(), item.dtype, item.get_device(), item.data_ptr() & 15, item.requires_grad)
        elif isinstance(item, tuple | list):
            key += (kind, len(item))
            _describe(item, key, tensors)
        elif dataclasses.is_dataclass(kind):
            key.append(kind)
            _describe(vars(item).values(), key, tensors)
        else:
            raise _Untapeable


def _substitute(item: Any, tensors: Iterator[Tensor]) -> Any:
    """`item` with its tensors replaced, in the order that `_describe` met them."""
    if type(item) in _TENSORS:
        return next(tensors)
    if isinstance(item, tuple | list):
        items = [_substitute(each, tensors) for each in item]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    if type(item) not in _ATOMS:
        item = copy.copy(item)
        vars(item).update({name: _substitute(each, tensors) for name, each in vars(item).items()})
    return item


def _settings() -> list[Any]:
    """All besides its arguments that decides what a call runs."""
    device = "cpu" if ON_CPU else "cuda"
    return [
        current_backend(),
        _C.is_grad_enabled(),
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_deterministic_algorithms(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        ON_CPU or _C._cuda_getDevice(),
    ]


def forget() -> None:
    for tapes in _shelves:
        tapes.clear()


def taped(function: Function) -> Function:
    """Replay repeated calls of a function that only computes tensors from its arguments.

    Arguments and results are tensors and plain values, in any nesting of tuples and lists. Calls that launch no
    kernel, read a tensor's values or use a tensor that they were not given always run the function itself.
    """
    if not HAS_TRITON:
        return function
    tapes: dict[tuple[Any, ...], Any] = {}  # a count of calls, then the replay, or None if there can be none
    _shelves.append(tapes)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or watchers
            or _C._len_torch_dispatch_stack()
            or forward_ad._current_level >= 0
        ):
            return function(*args, **kwargs)
        description: list[Any] = [*kwargs]
        tensors: list[Tensor] = []
        try:
            _describe((*args, *kwargs.values()), description, tensors)
        except (_Untapeable, RuntimeError):  # nested, sparse and vmapped tensors have no strides or no address
            tensors = []
        # Hooks on saved tensors may move them, and checkpointing needs two runs to save the same ones.
        if not tensors or (_C.is_grad_enabled() and _C._autograd._top_saved_tensors_default_hooks(True)):
            return function(*args, **kwargs)
        key = (*description, *_settings())
        tape = tapes.get(key, 0)
        if type(tape) is not int:
            return function(*args, **kwargs) if tape is None else tape(*tensors)
        if len(tapes) >= MAX_TAPES:
            tapes.clear()
        if tape < RECORD_AFTER or (not ON_CPU and torch.cuda.is_current_stream_capturing()):
            tapes[key] = tape + 1
            return function(*args, **kwargs)

        def call_on(others: list[Tensor]) -> Any:
            positional, named = _substitute((args, list(kwargs.values())), iter(others))
            return function(*positional, **dict(zip(kwargs, named, strict=True)))

        if needs_grad(*tensors):
            tapes[key] = record_with_backward(call_on, tensors)
            return function(*args, **kwargs)
        result, tapes[key] = record(call_on, tensors)
        return result

    return call  # type: ignore[return-value]
