"""Writes operators and launches, as they run, into a straight-line Python function such as this:

def replay(t0, t1):
    stream = current_stream(0)
    t2 = allocate((4096, 768), (768, 1), bfloat16)
    run(132, 1, 1, stream, kernel, ..., (t0.data_ptr() + 1536, 2304), t2.data_ptr(), 4096)
    t3 = mm(t2, reinterpret(t1, (768, 64), (1, 768), 0))
    del t2
    return t3

Only inputs and tensors that own their memory get a name. A view is rebuilt from that root where it is used.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import compat
from ..launch import Launch, compiled_for, is_direct, run
from .cache_key import Unreplayable

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_BINDINGS = {_aten.mm: torch.mm, _aten.addmm: torch.addmm}  # These parse their arguments faster than `torch.ops`.
_STREAM = object()  # Stands for the CUDA stream, which each replay looks up anew.


class _Root(NamedTuple):
    name: str
    geometry: tuple[Any, ...]  # shape, strides and storage offset
    is_input: bool


class Line(NamedTuple):
    code: str
    reads: set[str]
    defines: list[str]
    launches: bool


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, TensorDescriptor):
        return [value.base]
    return [value] if isinstance(value, Tensor) else []


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not compat.schema_of(op).is_mutable:
        return []
    parameters = compat.schema_of(op).arguments
    given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
    return tensors_in([given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _view(root: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    """Unlike `reinterpret`, this lets autograd notice a change in place."""
    return root.as_strided(shape, strides, root.storage_offset() + offset)


def _descriptor(fields: dict[str, Any], base: Tensor) -> Any:
    descriptor = object.__new__(TensorDescriptor)  # its checks passed once, and take longer than the launch
    descriptor.__dict__ = {**fields, "base": base}
    return descriptor


def _follows_values(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or (result is not None and not tensors_in(result))


class Writer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.scope: dict[str, Any] = {}
        self.roots: dict[int, _Root] = {}  # by the identity of a tensor
        self.identities: list[Any] = []  # weak references: the memory is freed as usual, but no identity is reused
        self.reads: set[str] = set()  # by the line being written

    def inputs(self, tensors: list[Tensor]) -> list[str]:
        return [self.define(tensor, is_input=True) for tensor in tensors]

    def define(self, tensor: Tensor, viewed: Tensor | None = None, is_input: bool = False) -> str:
        root = _Root(f"t{len(self.identities)}", _geometry(tensor), is_input) if viewed is None else self.root(viewed)
        self.roots[compat.identity_of(tensor)] = root
        self.identities.append(compat.weak_reference(tensor))
        return root.name

    def root(self, tensor: Tensor) -> _Root:
        if compat.identity_of(tensor) not in self.roots:
            raise Unreplayable  # neither given nor made here
        return self.roots[compat.identity_of(tensor)]

    def constant(self, value: Any) -> str:
        name = f"c{id(value)}"
        self.scope[name] = value
        return name

    def tensor(self, tensor: Tensor, view: Any = compat.reinterpret) -> str:
        """With `view=None`, its address."""
        (name, geometry, _), (shape, strides, offset) = self.root(tensor), _geometry(tensor)
        self.reads.add(name)
        if view is None:
            return f"{name}.data_ptr() + {(offset - geometry[2]) * tensor.itemsize}".removesuffix(" + 0")
        if (shape, strides, offset) == geometry:
            return name
        return f"{self.constant(view)}({name}, {shape}, {strides}, {offset - geometry[2]})"

    def expression(self, value: Any, spell: Callable[[Tensor], str]) -> str:
        if isinstance(value, Tensor):
            return spell(value)
        if isinstance(value, TensorDescriptor):
            fields = {**vars(value), "base": None}
            return f"{self.constant(_descriptor)}({self.constant(fields)}, {self.tensor(value.base)})"
        if not tensors_in(value):
            return self.constant(value)
        items = "".join(f"{self.expression(item, spell)}, " for item in value)
        if hasattr(value, "_fields") and spell != self.address:
            return f"{self.constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def address(self, tensor: Tensor) -> str:
        return self.tensor(tensor, None)

    def line(self, code: str, defines: list[str] | None = None, launches: bool = False) -> Line:
        reads, self.reads = self.reads, set()
        return Line(code, reads, defines or [], launches)

    def launch(self, launch: Launch) -> Line:
        if not is_direct():
            return self.line(f"{self.constant(run)}({self.expression(launch, self.tensor)}, None)", launches=True)
        kernel = compiled_for(launch, self.device.index)
        self.constant(kernel)  # This keeps its code loaded.
        launcher, head = compat.launcher_of(kernel, launch.programs, _STREAM)
        arguments = ["stream" if x is _STREAM else self.expression(x, self.address) for x in (*head, *launch.args)]
        return self.line(f"{self.constant(launcher)}({', '.join(arguments)})", launches=True)

    def operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Line | None:
        if not tensors_in([result, args, *kwargs.values()]):
            return None  # such as `promote_types`
        outputs, written = tensors_in(result), {id(tensor) for tensor in written_by(op, args, kwargs)}
        leaves_device = outputs and all(tensor.device != self.device for tensor in outputs)
        if leaves_device or torch.Tag.inplace_view in op.tags or _follows_values(op, args, result):
            raise Unreplayable
        first = args[0] if outputs and args and isinstance(args[0], Tensor) and not written else None
        if first is not None and all(x.dtype == first.dtype and compat.is_alias(first, x) for x in outputs):
            for tensor in outputs:
                self.define(tensor, first)
            return None

        def spell(tensor: Tensor) -> str:
            changes_input = id(tensor) in written and self.root(tensor).is_input
            return self.tensor(tensor, _view) if changes_input else self.tensor(tensor)

        if op.overloadpacket in _ALLOCATORS and not written:
            allocate = compat.empty_on_gpu if result.is_cuda else compat.empty_on_cpu
            call = f"{self.constant(allocate)}({tuple(result.shape)}, {result.stride()}, {self.constant(result.dtype)})"
        else:
            arguments = [self.expression(value, spell) for value in args]
            arguments += [f"{key}={self.expression(value, spell)}" for key, value in kwargs.items()]
            call = f"{self.constant(_BINDINGS.get(op.overloadpacket) or compat.bare_call(op))}({', '.join(arguments)})"
        several = isinstance(result, tuple | list)
        names = [
            self.define(x) if isinstance(x, Tensor) and compat.identity_of(x) not in self.roots else "_"
            for x in (result if several else [result])
        ]
        defines = [name for name in names if name != "_"]
        return self.line(f"{', '.join(names)}{',' * several} = {call}" if defines else call, defines)

    def returning(self, result: Any, names: list[str] | None = None) -> Line:
        """The last line. With `names`, it returns those roots too."""
        views: dict[int, str] = {}

        def spell(tensor: Tensor) -> str:  # a tensor that is returned twice stays one object, as autograd expects
            if compat.identity_of(tensor) in views:
                return views[compat.identity_of(tensor)]
            name = views[compat.identity_of(tensor)] = f"r{len(views)}"
            return f"({name} := {self.tensor(tensor, _view)})"

        self.reads.update(names or ())
        return self.line(
            f"return {self.expression(result, spell)}" + ("" if names is None else f", [{', '.join(names)}]")
        )

    def function(self, parameters: list[str], lines: list[Line]) -> Callable[..., Any]:
        """Compile lines that end with `returning`, freeing each tensor after its last use."""
        body, live = [lines[-1].code], set(lines[-1].reads)
        for line in reversed(lines[:-1]):
            if dead := {*line.reads, *line.defines} - live:
                body.append(f"del {', '.join(sorted(dead))}")
            body.append(line.code)
            live = live.difference(line.defines) | line.reads
        if is_direct():
            body.append(f"stream = {self.constant(compat.current_stream)}({self.device.index})")
        # The recorded operators are those below autocast.
        head = f"def replay({', '.join(parameters)}):\n    with {self.constant(compat.without_autocast)}():"
        exec("\n        ".join([head, *reversed(body)]), self.scope)
        return self.scope.pop("replay")
