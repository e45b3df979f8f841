"""Notices that a method or function is no longer the one that its library defined.

A patch may be older than our import, so there is no saved original to compare with. A code object tells where it was
written instead, which `functools.wraps` does not change. That is worked out once, and afterwards only the identity of
the objects is checked.
"""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fusedformer.kernels.runtime.compat import CALL_METHODS, FX_TRACER

# The functions of `torch.nn.functional` that do the work of these modules.
_FUNCTIONAL: dict[type, tuple[str, ...]] = {
    nn.Linear: ("linear",),
    nn.LayerNorm: ("layer_norm",),
    nn.RMSNorm: ("rms_norm",),
    nn.Dropout: ("dropout",),
    nn.ReLU: ("relu",),
    nn.GELU: ("gelu",),
    nn.SiLU: ("silu",),
    nn.Embedding: ("embedding",),
    nn.MultiheadAttention: ("multi_head_attention_forward", "scaled_dot_product_attention", "linear"),
}
# These also wrap methods from class decorators, from `__init_subclass__` and in generated classes.
_DECORATING = ("transformers", "kernels", "fusedformer")
_HUB_LAYERS = ("RMSNorm", "SiLU", "GeLU", "GeluTanh", "NewGELU", "FastGELU", "QuickGELU")
_HUB_FOLDER = "--kernels-community--"  # The Hub's cache names a repository's folder after its owner.
GENERATED = "_generated_attributes"  # A class that `fuse` generated keeps here what it was created with.


class _Verdict(NamedTuple):
    patched: str
    methods: tuple[str, ...]  # those that a call can reach, and that an instance can override
    read: Callable[[Any], Any]  # `read(owners)` gives `values` for as long as the verdict holds
    owners: SimpleNamespace
    values: Any
    attributes: Any  # a live view of the class's own, and how many there were
    size: int


_classes: dict[type, _Verdict] = {}
_functions: dict[tuple[str, str], tuple[Any, bool]] = {}


def is_generated(kind: type) -> bool:
    return GENERATED in kind.__dict__


def patched_method(kind: type) -> str:
    """The name, such as "Linear.forward", of a replaced method that calling a module of this class runs. Or "".

    Base classes count even where `kind` overrides them, so a drop-in answers for the class that it stands in for.
    """
    if torch.compiler.is_compiling():
        return _traced_patched_method(kind)
    return _verdict(kind).patched


def why_patched(module: nn.Module, unpatched: dict[type, Any] | None = None) -> str:
    """As `patched_method`, as the end of a sentence about the module. A method set on the instance counts too.

    A caller that asks about many modules in a row passes the same empty dict each time, to check each class once.
    """
    kind, patched = type(module), ""
    methods = unpatched.get(kind) if unpatched else None
    if methods is None:
        if torch.compiler.is_compiling():
            patched, methods = _traced_patched_method(kind), _traced_methods(kind).split()
        else:
            patched, methods = (verdict := _verdict(kind)).patched, verdict.methods
        if unpatched is not None and not patched:
            unpatched[kind] = methods
    own = module.__dict__
    for name in methods:
        if name in own and not is_hub_kernel(own[name], module):  # Offloading does this to `forward`.
            return f"has its own {name}"
    return patched and f"runs a patched {patched}"


def is_hub_kernel(method: Any, module: nn.Module) -> bool:
    """Whether this is Hugging Face's own kernel for a norm or an activation, which computes what the class does.

    On a GPU, `from_pretrained` sets those as the `forward` of each such module unasked.
    """
    if type(method) is not MethodType or method.__self__ is not module:
        return False
    is_simple = getattr(type(module), "kernel_layer_name", "") in _HUB_LAYERS
    return is_simple and _HUB_FOLDER in getattr(getattr(method, "__code__", None), "co_filename", "")


def methods_of(kind: type) -> Any:
    """A value that stays equal until a method or function that calling this class runs is replaced."""
    return _verdict(kind).values


def patched_function(module: ModuleType, *names: str) -> str:
    """The first of these functions of a Python module that was replaced, or "". A name that it lacks is skipped."""
    for name in names:
        if not _is_original_function(module.__name__, name):
            return name
    return ""


@torch.compiler.assume_constant_result
def _traced_patched_method(kind: type) -> str:
    return _verdict(kind).patched


@torch.compiler.assume_constant_result
def _traced_methods(kind: type) -> str:
    return " ".join(_verdict(kind).methods)


@torch.compiler.assume_constant_result
def _is_original_function(module_name: str, name: str) -> bool:
    module = sys.modules[module_name]
    function, known = vars(module).get(name), _functions.get((module_name, name))
    if known is None or known[0] is not function:
        known = _functions[module_name, name] = function, function is None or _belongs_to_module(function, module, name)
    return known[1]


def _verdict(kind: type) -> _Verdict:
    try:
        verdict = _classes[kind]
        if verdict.read(verdict.owners) == verdict.values and len(verdict.attributes) == verdict.size:
            return verdict
    except (KeyError, AttributeError):
        pass
    verdict = _classes[kind] = _examine(kind)
    return verdict


def _examine(kind: type) -> _Verdict:
    bases = kind.__mro__[:-1]
    methods, patches = list(CALL_METHODS), []
    for name in methods:  # The list grows by the methods that each one mentions.
        for base in bases:
            if name not in vars(base) or (base is nn.Module and name == "forward"):
                continue
            if is_generated(base) and getattr(base, GENERATED).get(name) is vars(base)[name]:
                continue
            function = _original_method(base, name)
            if function is None:
                patches.append(f"{base.__name__}.{name}")
            elif base is not nn.Module:
                mentioned = dict.fromkeys(names_in(function.__code__))
                methods += [other for other in mentioned if other not in methods and _is_method(kind, other)]
    functions = [name for base in bases for name in _FUNCTIONAL.get(base, ())]
    if name := patched_function(F, *functions):
        patches.append(f"torch.nn.functional.{name}")

    owners = SimpleNamespace(F=F, **{f"base{index}": base for index, base in enumerate(bases)})
    paths = [f"F.{name}" for name in functions]
    for index, base in enumerate(bases):
        if index == 0 or (base is not nn.Module and any(name in vars(base) for name in methods)):
            paths += [f"base{index}.{name}" for name in methods if hasattr(base, name)]
            if isinstance(getattr(base, "forward", None), FunctionType):
                paths.append(f"base{index}.forward.__code__")
    read = attrgetter(*paths)
    overridable = tuple(name for name in methods if not name.startswith("__"))
    return _Verdict(next(iter(patches), ""), overridable, read, owners, read(owners), vars(kind), len(vars(kind)))


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _is_method(kind: type, name: str) -> bool:
    """`nn.Module`'s own are left out: a forward that mentions `to` or `float` means the tensor's."""
    found = inspect.getattr_static(kind, name, None)
    if hasattr(nn.Module, name) or isinstance(found, type) or name in vars(type):
        return False
    return callable(found) or hasattr(found, "__get__")


def _original_method(base: type, name: str) -> FunctionType | None:
    """The function that the class's body defines under this name, or None if something else has taken its place."""
    method = vars(base)[name]
    if type(method) in (staticmethod, classmethod, property):
        method = method.fget if type(method) is property else method.__func__
    if base is nn.Module and type(method) is FunctionType and method.__globals__.get("__name__") == FX_TRACER:
        method = getattr(method, "__wrapped__", None)
    function = _undecorated(method, base.__module__)
    if function is not None and function is not method and base.__base__ is not object:
        if function is inspect.unwrap(getattr(super(base, base), name, None)):  # type: ignore[arg-type]
            return function  # `__init_subclass__` wrapped an inherited method, which is examined in its own class.
    if function is None or not _was_written_in(function, sys.modules.get(base.__module__)):
        return None
    owner, _, written_as = function.__code__.co_qualname.rpartition(".")
    is_alias = vars(base).get(written_as) is method  # as `__call__` is of `_wrapped_call_impl`
    return function if owner == base.__qualname__ and (written_as == name or is_alias) else None


def _belongs_to_module(found: Any, module: ModuleType, name: str) -> bool:
    if type(found) is BuiltinFunctionType:
        return found.__name__ == name
    if isinstance(found, nn.Module) and _library(type(found).forward) in _DECORATING and "forward" not in vars(found):
        cells = [cell.cell_contents for cell in type(found).forward.__closure__ or ()]
        found = next(filter(inspect.isfunction, cells), None)  # The `kernels` package turns a function into a module.
    function = _undecorated(found, module.__name__)
    if function is None or function.__code__.co_qualname != name:
        return False
    if any(line.startswith(f"def {name}(") for line in linecache.getlines(module.__file__ or "")):
        return _was_written_in(function, module)
    return _library(function) == module.__name__.partition(".")[0]  # It was imported from a neighbour.


def _undecorated(function: Any, module_name: str) -> FunctionType | None:
    """The function inside its library's decorators. None if anything else is wrapped round it."""
    wrappers = 0
    while type(function) is FunctionType and hasattr(function, "__wrapped__"):
        if _library(function) not in (module_name.partition(".")[0], "torch", *_DECORATING):
            return None
        function, wrappers = function.__wrapped__, wrappers + (_library(function) not in _DECORATING)
    if type(function) is not FunctionType:
        return None
    return function if not wrappers or wrappers <= _count_decorators(function.__code__) else None


def _count_decorators(code: CodeType) -> int:
    """PyTorch's decorators can be applied from outside too, as in `forward = torch.no_grad()(forward)`."""
    lines, count = linecache.getlines(code.co_filename), 0
    for line in map(str.lstrip, lines[code.co_firstlineno - 1 :]):
        if line.startswith("def "):
            break
        count += line.startswith("@")
    return count if lines else sys.maxsize


def _was_written_in(function: FunctionType, module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None) or ""
    if file.endswith(".py"):
        return function.__code__.co_filename == file
    return module is not None and function.__globals__ is vars(module)  # A notebook or a frozen program has no file.


def _library(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
