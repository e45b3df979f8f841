"""Runs a small module's forward on symbols, and returns what it computes as a term.

A term is a nested tuple. `self.down(F.relu(self.up(x)))` gives

    ("dense", "down", ("relu", ("dense", "up", INPUT)))

Unlike `torch.fx`, this patches nothing and keeps what the forward assumed: each setting that it read becomes a guard.
The forward runs with globals of its own, in which only PyTorch exists, so it can have no side effect.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import is_generated, patched_method
from fusedformer.layer.plain import DROPOUTS, is_conv1d

Term = Any
INPUT: Term = ("input",)
MISSING = "no such attribute"

_CONSTANTS = (type(None), bool, int, float, str)
_KEYWORDS = ("chunks", "p", "dim", "keepdim", "training", "approximate")  # in the order that they take as positionals
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_SIDE_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "STORE_ATTR", "DELETE_ATTR", "PUSH_EXC_INFO"}


class Guard(NamedTuple):
    path: str  # dotted, from the traced module
    expected: Any  # a constant, a module's class, a container's names, or MISSING


class Trace(NamedTuple):
    term: Term  # Casts are left out of it. They are to float32 or back, and the result has the input's dtype.
    guards: tuple[Guard, ...]
    ends_in_cast: bool


class UntraceableError(Exception):
    pass


def trace(module: nn.Module) -> Trace | None:
    """None unless the forward is straight-line code on one tensor, and the same on each device and in each dtype."""
    traces = []
    for device, dtype in itertools.product(("cpu", "cuda"), (torch.float32, torch.bfloat16, torch.float16)):
        run = _Run(torch.device(device), dtype)
        try:
            result = _Module(run, module, "")(_Symbol(run, INPUT, dtype))
        except Exception:  # Any error only means that the forward does something which symbols cannot.
            return None
        if type(result) is not _Symbol or result.dtype != dtype or not run.operations <= set(_subterms(result.term)):
            return None
        traces.append(Trace(result.term, tuple(run.guards), result.is_cast))
    if any(other.term != traces[0].term for other in traces):
        return None
    guards = tuple(dict.fromkeys(guard for each in traces for guard in each.guards))
    return Trace(traces[0].term, guards, any(each.ends_in_cast for each in traces))


def broken_guard(module: nn.Module, guards: tuple[Guard, ...]) -> str:
    """Which assumption of a trace no longer holds, or ""."""
    for path, expected in guards:
        found: Any = module
        for name in path.split(".") if path else ():
            found = getattr(found, name, MISSING)
        if type(expected) is tuple:
            found = tuple(children_of(found)) if isinstance(found, nn.Module) else None
        elif isinstance(expected, type):
            found = type(found)
        if type(found) is not type(expected) or found != expected:
            return f"{path or 'it'} has changed since fuse"
    return ""


def is_dense(module: nn.Module) -> bool:
    """A Linear, perhaps quantised or under an adapter. Whether its weights can be read is asked at each call."""
    return isinstance(module, nn.Linear) or is_conv1d(module) or "base_layer" in children_of(module)


def _subterms(term: Term) -> Iterator[Term]:
    if type(term) is tuple:
        yield term
        for part in term:
            yield from _subterms(part)


class _Run:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype  # of the input and of every weight
        self.guards: list[Guard] = []
        self.operations: set[Term] = set()  # One that the result does not use was run for its side effect.

    def apply(self, name: str, *args: Any, **keywords: Any) -> "_Symbol":
        args += tuple(keywords[key] for key in sorted(keywords, key=_KEYWORDS.index))
        if not all(type(arg) in (_Symbol, *_CONSTANTS) for arg in args):
            raise UntraceableError
        term = (name, *(arg.term if type(arg) is _Symbol else arg for arg in args))
        self.operations.add(term)
        dtypes = [arg.dtype for arg in args if type(arg) is _Symbol]
        return _Symbol(self, term, functools.reduce(torch.promote_types, dtypes))

    def call(self, function: Any, *args: Any, **keywords: Any) -> Any:
        """Run a method with nothing but PyTorch's stand-in among its globals."""
        code = function.__code__
        if code.co_freevars or any(step.opname in _SIDE_EFFECTS for step in dis.get_instructions(code)):
            raise UntraceableError
        builtins = {"len": len, "hasattr": hasattr, "getattr": getattr, "isinstance": _is_tensor}
        names = {name: self.stand_in(function.__globals__.get(name)) for name in code.co_names}
        names = {name: found for name, found in names.items() if found is not None} | {"__builtins__": builtins}
        copy = FunctionType(code, names, argdefs=function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy(*args, **keywords)

    def stand_in(self, found: Any) -> Any:
        if found is Tensor or isinstance(found, torch.dtype):
            return found
        if found is torch or found is nn or found is F:
            return _Library(self, found)
        name = getattr(found, "__name__", "")
        if inspect.isroutine(found) and re.fullmatch(r"is_torch_(\w+_available|version)", name):
            return found  # diffusers asks these, and the answer depends only on what is installed.
        is_operator = inspect.isroutine(found) and (vars(torch).get(name) is found or vars(F).get(name) is found)
        return functools.partial(self.apply, name) if is_operator else None


def _is_tensor(value: Any, kind: Any) -> bool:
    if type(value) is not _Symbol or kind is not Tensor:
        raise UntraceableError
    return True


class _Library:
    def __init__(self, run: _Run, library: ModuleType) -> None:
        self._run, self._library = run, library

    def __getattr__(self, name: str) -> Any:
        if (found := self._run.stand_in(getattr(self._library, name))) is None:
            raise UntraceableError
        return found


class _Symbol:
    """Stands for a tensor, or for a module's `training`."""

    def __init__(self, run: _Run, term: Term, dtype: torch.dtype, is_cast: bool = False) -> None:
        self._run, self.term, self.dtype, self.device, self.is_cast = run, term, dtype, run.device, is_cast

    def __getattr__(self, name: str) -> Any:
        if not inspect.isroutine(getattr(Tensor, name, None)):  # such as `shape` or `is_cuda`
            raise UntraceableError
        return functools.partial(self._run.apply, name, self)

    def to(self, dtype: torch.dtype) -> "_Symbol":
        if dtype not in (torch.float32, self._run.dtype):
            raise UntraceableError
        return _Symbol(self._run, self.term, dtype, is_cast=True)

    def type_as(self, other: "_Symbol") -> "_Symbol":
        return self.to(other.dtype)

    def float(self) -> "_Symbol":
        return self.to(torch.float32)

    def __iter__(self) -> Iterator["_Symbol"]:
        """The two halves that `chunk` gives."""
        return iter([self._run.apply("part", self, 0), self._run.apply("part", self, 1)])

    def __add__(self, other: Any) -> "_Symbol":
        return self._run.apply("add", self, other)

    def __mul__(self, other: Any) -> "_Symbol":
        return self._run.apply("mul", self, other)

    def __sub__(self, other: Any) -> "_Symbol":
        return self._run.apply("sub", self, other)

    def __truediv__(self, other: Any) -> "_Symbol":
        return self._run.apply("div", self, other)

    def __pow__(self, other: Any) -> "_Symbol":
        return self._run.apply("pow", self, other)

    def _refuse(self, *_: Any) -> Any:
        raise UntraceableError

    __radd__, __rmul__ = __add__, __mul__
    __bool__ = __eq__ = __iadd__ = __imul__ = __isub__ = __itruediv__ = __ipow__ = _refuse


class _Leaf:
    """A child that is not traced into: a "dense" layer, a "dropout" or an "activation"."""

    def __init__(self, run: _Run, role: str, path: str) -> None:
        self._run, self._role, self._path = run, role, path

    def __call__(self, x: _Symbol) -> _Symbol:
        return self._run.apply(self._role, self._path, x)

    def __getattr__(self, name: str) -> _Symbol:
        if name != "weight" or self._role != "dense":
            raise UntraceableError
        return _Symbol(self._run, ("weight", f"{self._path}.weight"), self._run.dtype)


class _Module:
    """Stands for `self`, or for a child that is traced into."""

    def __init__(self, run: _Run, module: nn.Module, path: str) -> None:
        if is_generated(type(module)) or patched_method(type(module)):  # The innermost match is the one that stays.
            raise UntraceableError
        self.__run, self.__module, self.__path = run, module, path
        if path:
            run.guards.append(Guard(path, type(module)))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.__run.call(type(self.__module).forward, self, *args, **keywords)

    def __iter__(self) -> Iterator[Any]:
        if type(self.__module) not in _CONTAINERS:
            raise UntraceableError
        names = tuple(children_of(self.__module))
        self.__run.guards.append(Guard(self.__path, names))
        return iter([self.__getattr__(name) for name in names])

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def __getattr__(self, name: str) -> Any:
        run, module, path = self.__run, self.__module, f"{self.__path}.{name}".lstrip(".")
        on_class = inspect.getattr_static(type(module), name, None)
        if type(on_class) is FunctionType:
            return functools.partial(run.call, on_class, self)
        if hasattr(on_class, "__get__"):
            raise UntraceableError
        if name == "training":
            return _Symbol(run, ("training", self.__path), torch.bool)
        found = getattr(module, name, MISSING)
        if type(found) in _CONSTANTS:
            run.guards.append(Guard(path, found))
            if found is MISSING:
                raise AttributeError(name)
            return found
        if isinstance(found, Tensor):
            return _Symbol(run, ("weight", path), run.dtype)
        if not isinstance(found, nn.Module):
            if not callable(found):
                raise UntraceableError
            return _Leaf(run, "activation", path)
        if is_dense(found):
            return _Leaf(run, "dense", path)
        if isinstance(found, DROPOUTS):
            return _Leaf(run, "dropout", path)
        has_dense = any(map(is_dense, found.modules()))
        return _Module(run, found, path) if has_dense else _Leaf(run, "activation", path)

    def __bool__(self) -> bool:
        raise UntraceableError
