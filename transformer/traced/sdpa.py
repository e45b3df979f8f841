"""Runs a module's own calls of `F.scaled_dot_product_attention` on the kernels.

A function mode is active only while that module's forward runs, and only on its thread. `F` is not patched.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedformer.kernels.attention.sdpa import scaled_dot_product_attention
from fusedformer.kernels.runtime.backend import is_small_call, is_strided
from fusedformer.kernels.runtime.compat import COMPILES_FUNCTION_MODES, bind_checkpointed_functions
from fusedformer.kernels.runtime.scoped import Scoped
from fusedformer.layer.patches import names_in
from fusedformer.traced.classes import Fused

# The second is diffusers' way to the first, through a table of backends.
_NAMES = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_DEPTH = 3  # How many helper functions deep the call is looked for.


class _OnKernels(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and all(map(_is_ordinary, (*args, *kwargs.values()))):
            function = scaled_dot_product_attention
        return function(*args, **kwargs)


_is_intercepting = Scoped[bool]()


def _intercepted(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    with nullcontext() if torch.compiler.is_compiling() else _is_intercepting.set_for_this_thread(True), _OnKernels():
        return function(*args, **keywords)


def _keep_intercepting(function: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint inside the forward is repeated after the mode has ended, and must take the same path again."""
    return partial(_intercepted, function) if _is_intercepting.get_for_this_thread() else function


bind_checkpointed_functions(_keep_intercepting)


def _is_ordinary(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return is_strided(argument) and not argument.is_meta
    return argument is None or isinstance(argument, bool | int | float | torch.SymFloat)


class FusedAttention(Fused):
    @classmethod
    def layout_of(cls, module: Any) -> Any:
        functions = [*_methods(type(module))]
        for helper in vars(module).values():  # diffusers keeps the code in a processor, others in a function.
            if callable(helper) and not isinstance(helper, type):
                functions += [helper] if inspect.isroutine(helper) else _methods(type(helper))
        return () if _NAMES.intersection(_names_reached(functions, _DEPTH)) else None

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() and not COMPILES_FUNCTION_MODES:
            return None
        x = args[0] if args else None
        if type(x) is Tensor and x.is_cpu and not torch.is_grad_enabled() and is_strided(x) and x.dim() == 3:
            if is_small_call(x, x.shape[0] * x.shape[1]):  # The mode would slow down each operator of the forward.
                return None
        result = _intercepted(self.stock.forward, self, *args, **keywords)
        return self.RETURNED_NONE if result is None else result


def _methods(kind: type) -> Iterator[Any]:
    """Those that calling an instance can reach."""
    names = ["forward" if issubclass(kind, nn.Module) else "__call__"]
    for name in names:  # The list grows by the methods that each one mentions.
        for base in kind.__mro__:
            method = getattr(vars(base).get(name), "__func__", vars(base).get(name))
            if type(method) is FunctionType and not base.__module__.startswith("torch."):
                yield (method := inspect.unwrap(method))
                mentioned = names_in(method.__code__) if type(method) is FunctionType else ()
                names += [other for other in dict.fromkeys(mentioned) if other not in names]


def _names_reached(functions: list[Any], depth: int) -> Iterator[str]:
    """The names that these functions use, and that the helpers which they call do. PyTorch's own are not entered."""
    for function in map(inspect.unwrap, functions):
        home = getattr(function, "__module__", None) or ""
        if home.startswith("torch"):
            yield function.__name__  # It may have been imported under another.
        if type(function) is FunctionType and home.partition(".")[0] not in ("torch", "fusedformer") and depth:
            names = list(dict.fromkeys(names_in(function.__code__)))
            yield from names
            found = [function.__globals__.get(name) for name in names]
            found += [vars(home).get(name) for home in found if type(home) is ModuleType for name in names]
            yield from _names_reached([each for each in found if inspect.isroutine(each)], depth - 1)
