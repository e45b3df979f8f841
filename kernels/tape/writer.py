"""Writes recorded steps out as a straight-line Python function such as this:

def replay(t0, t1):
    stream = current_stream(0)
    t2 = allocate((4096, 768), (768, 1), bfloat16)
    run(132, 1, 1, stream, kernel, ..., (t0.data_ptr() + 1536, 2304), t2.data_ptr(), 4096)
    t3 = mm(t2, t1)
    del t2
    return t3
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedformer.kernels.device import INTERPRETED
from fusedformer.kernels.launch import Launch, compiled_for

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
# What compiled PyTorch code allocates with: the caching allocator, without the dispatcher.
_guards: Any = torch._C._dynamo.guards


class Unreplayable(Exception):
    pass


class Operator(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Line(NamedTuple):
    code: str
    reads: set[str]
    defines: list[str]
    only_views: bool  # then it is dropped unless a later line needs its tensors


Step = Operator | Launch


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, TensorDescriptor):
        return [value.base]
    return [value] if isinstance(value, Tensor) else []


class Writer:
    def __init__(self, inputs: list[Tensor]) -> None:
        self.device = inputs[0].device
        on_current_device = self.device.type == "cpu" or self.device.index == torch.cuda.current_device()
        if not on_current_device or any(tensor.device != self.device for tensor in inputs):
            raise Unreplayable
        self.scope: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # by a tensor's identity; the recording keeps them all alive
        self.tensors: dict[str, Tensor] = {}
        self.roots: dict[str, str] = {}  # the tensor that each is a view of
        self.reads: set[str] = set()  # by the line being written
        for tensor in inputs:
            self.define(tensor, None)

    def names_of(self, tensors: list[Tensor]) -> list[str]:
        return [self.name(tensor) for tensor in tensors]

    def tensors_named(self, names: list[str]) -> list[Tensor]:
        return [self.tensors[name] for name in names]

    def lines(self, steps: list[Step]) -> list[_Line]:
        if not any(isinstance(step, Launch) for step in steps):
            raise Unreplayable  # PyTorch's own path follows settings that a tape does not know
        return [self.launch(step) if isinstance(step, Launch) else self.operator(step) for step in steps]

    def needs(self, lines: list[_Line], result: Any) -> set[str]:
        """The tensors that these lines read and do not make."""
        return self.body(lines, result)[1]

    def body(self, lines: list[_Line], result: Any) -> tuple[list[str], set[str]]:
        """The lines that matter, freeing each tensor after its last use; and what they need."""
        last = self.line(f"return {self.expression(result)}")
        body, live = [last.code], set(last.reads)
        for line in reversed(lines):
            if not line.only_views or live.intersection(line.defines):
                if dead := {*line.reads, *line.defines} - live:
                    body.append(f"del {', '.join(sorted(dead))}")
                body.append(line.code)
                live = live.difference(line.defines) | line.reads
        return body[::-1], live

    def function(self, parameters: list[str], lines: list[_Line], result: Any) -> Callable[..., Any]:
        if len(set(parameters)) < len(parameters):
            raise Unreplayable
        body = self.body(lines, result)[0]
        if lines and not INTERPRETED:
            body.insert(0, f"stream = {self.constant(torch._C._cuda_getCurrentRawStream)}({self.device.index})")
        # The recorded operators are those below autocast.
        head = f"def replay({', '.join(parameters)}):\n    with {self.constant(torch._C._DisableAutocast)}():"
        exec("\n        ".join([head, *body]), self.scope)
        return self.scope.pop("replay")

    def line(self, code: str, defines: list[str] | None = None, only_views: bool = False) -> _Line:
        reads, self.reads = self.reads, set()
        return _Line(code, reads, defines or [], only_views)

    def define(self, tensor: Tensor, viewed: Tensor | None) -> str:
        name = self.names[tensor._cdata] = f"t{len(self.tensors)}"
        self.tensors[name], self.roots[name] = tensor, name if viewed is None else self.roots[self.name(viewed)]
        return name

    def constant(self, value: Any) -> str:
        name = f"c{id(value)}"
        self.scope[name] = value
        return name

    def name(self, tensor: Tensor) -> str:
        if tensor._cdata not in self.names:
            raise Unreplayable
        return self.names[tensor._cdata]

    def expression(self, value: Any, as_addresses: bool = False) -> str:
        if isinstance(value, Tensor):
            root = self.roots[self.name(value)]
            address = self.tensors[root].data_ptr()
            self.reads.add(root if as_addresses else self.name(value))
            return f"{root}.data_ptr() + {value.data_ptr() - address}" if as_addresses else self.name(value)
        if isinstance(value, TensorDescriptor):  # checked once already, and the launcher only reads its fields
            kind, fields = SimpleNamespace if as_addresses else TensorDescriptor, vars(value).copy()
            return f"{self.constant(kind)}(base={self.expression(fields.pop('base'))}, **{self.constant(fields)})"
        if not tensors_in(value):
            return self.constant(value)
        items = "".join(f"{self.expression(item, as_addresses)}, " for item in value)
        if hasattr(value, "_fields") and not as_addresses:
            return f"{self.constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def launch(self, launch: Launch) -> _Line:
        if INTERPRETED:
            return self.line(f"{self.constant(launch.kernel)}[{launch.programs},](*{self.expression(launch.args)})")
        kernel = compiled_for(launch, self.device.index)
        self.constant(kernel)  # keeps its code loaded
        head = f"{launch.programs}, 1, 1, stream, {kernel.function}, {self.constant(kernel.packed_metadata)}"
        arguments = ", ".join(self.expression(argument, as_addresses=True) for argument in launch.args)
        return self.line(f"{self.constant(kernel.run)}({head}, None, None, None, {arguments})")

    def operator(self, step: Operator) -> _Line:
        op, args, kwargs, result = step
        outputs = tensors_in(result)
        reads_values = (result is not None and not outputs) or torch.Tag.dynamic_output_shape in op.tags
        if reads_values or any(tensor.device != self.device for tensor in outputs):
            raise Unreplayable
        if op is _aten.detach.default:
            self.names[result._cdata] = self.name(args[0])
            return self.line("", only_views=True)
        viewed = None
        if op.overloadpacket in _ALLOCATORS:
            allocate = _guards._empty_strided_cuda if result.is_cuda else _guards._empty_strided_cpu
            call = f"{self.constant(allocate)}({tuple(result.shape)}, {result.stride()}, {self.constant(result.dtype)})"
        else:
            named = (f"{key}={self.expression(value)}" for key, value in kwargs.items())
            call = f"{self.constant(op)}({', '.join([*map(self.expression, args), *named])})"
            if outputs and args and isinstance(args[0], Tensor) and not op._schema.is_mutable:
                viewed = args[0] if all(torch._C._is_alias_of(args[0], tensor) for tensor in outputs) else None
        defines = [self.define(tensor, viewed) for tensor in outputs if tensor._cdata not in self.names]
        if defines and isinstance(result, Tensor):
            call = f"{defines[0]} = {call}"
        elif defines:
            call = f"{''.join((self.name(x) if isinstance(x, Tensor) else '_') + ', ' for x in result)}= {call}"
        return self.line(call, defines, viewed is not None)
