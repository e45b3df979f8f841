"""Runs one call while tracing its operators and launches, and with gradients its backward's too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .. import compat
from ..launch import Launch, listener
from .cache_key import Unreplayable, describe, map_tensors
from .codegen import Line, Writer, written_by
from .training import Layout, Traces, new_outputs, replay_with_backward

Call = Callable[[list[Tensor]], Any]
Replay = Callable[..., Any]


class _Trace(compat.EagerDispatchMode):
    """A call that turns out to be unreplayable still runs to its end."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer = writer
        self.failed = self.writes_input = self.draws = False
        self.saved: list[Line] = []  # an expression for each tensor that autograd saved, in order
        self._lines: list[Line] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self._append(self._lines, self.writer.operator, op, args, kwargs, result)
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags and "backward" not in op.name()
        if not self.failed:
            self.writes_input |= any(self.writer.root(tensor).is_input for tensor in written_by(op, args, kwargs))
        return result

    def on_launch(self, launch: Launch) -> bool:
        self._append(self._lines, self.writer.launch, launch)
        return True

    def pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        self._append(self.saved, lambda: self.writer.line(self.writer.tensor(tensor)))
        return tensor.detach(), compat.version_of(tensor)

    def _append(self, lines: list[Line], write: Callable[..., Line | None], *step: Any) -> None:
        try:
            if not self.failed and (line := write(*step)):
                lines.append(line)
        except Unreplayable:
            self.failed = True

    def lines(self) -> list[Line]:
        if self.failed or not any(line.launches for line in self._lines):
            raise Unreplayable  # PyTorch's own path gains little
        return self._lines


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if compat.version_of(tensor) != version:  # autograd leaves this check to the hooks
        raise RuntimeError("a tensor that is needed for gradient computation has been modified by an inplace operation")
    return tensor


@contextmanager
def _tracing(writer: Writer) -> Iterator[_Trace]:
    trace = _Trace(writer)
    token = listener.set(trace.on_launch)
    try:
        with trace:
            yield trace
    finally:
        listener.reset(token)


def record(call: Call, inputs: list[Tensor], with_backward: bool, zeros_for_unused: bool) -> tuple[Any, Replay | None]:
    """The result of a call, and a function of `inputs` that repeats it, if one can.

    `with_backward` says that the call needs gradients. Its backward then runs once more than it would, on zeros.
    """
    # Each argument gets an alias of its own, because arguments that coincide now need not do so later.
    aliases = [torch.ops.aten.alias(x) if with_backward else x.detach() for x in inputs]
    writer = Writer(inputs[0].device)
    names, replay = writer.inputs(aliases), None
    with _tracing(writer) as trace, saved_tensors_hooks(trace.pack, _unpack) if with_backward else nullcontext():
        result = call(aliases)
    try:
        describe([result])
    except Unreplayable:  # The result could hide tensors.
        return result, None
    with suppress(Unreplayable, torch.OutOfMemoryError, NotImplementedError):  # The last: there is no backward.
        if with_backward:
            replay = _add_backward(call, trace, names, aliases, result, zeros_for_unused)
        else:
            replay = writer.function(names, [*trace.lines(), writer.returning(result)])
    originals = dict(zip(map(id, aliases), inputs, strict=True))  # A call may have to return its very argument.
    return map_tensors(lambda x: originals.get(id(x), x), result), replay


def _add_backward(
    call: Call, forward_trace: _Trace, names: list[str], inputs: list[Tensor], result: Any, zeros_for_unused: bool
) -> Replay:
    writer, forward, outputs = forward_trace.writer, forward_trace.lines(), new_outputs(result, inputs)
    # Autograd would not know that an output shares memory with an input or with another output.
    owners = {root.name for root in map(writer.root, outputs) if not root.is_input}
    if not outputs or len(owners) < len(outputs) or not all(output.requires_grad for output in outputs):
        raise Unreplayable
    if forward_trace.writes_input or (len(outputs) > 1 and not zeros_for_unused):
        raise Unreplayable

    upstream = [torch.zeros_like(output) for output in outputs]
    upstream_names, wanted = writer.inputs(upstream), [x for x in inputs if x.requires_grad]
    # Only the launches of this thread are traced.
    with torch.autograd.set_multithreading_enabled(False), compat.without_autocast(), _tracing(writer) as trace:
        found = iter(torch.autograd.grad(outputs, wanted, upstream, retain_graph=True, allow_unused=True))
    if trace.draws:  # a checkpoint inside the call rewound the generator first, which a replay would not
        raise Unreplayable
    backward = [*trace.lines(), writer.returning([next(found) if x.requires_grad else None for x in inputs])]
    made = {name for line in backward for name in line.defines}.union(upstream_names)
    saved = sorted({name for line in backward + forward_trace.saved for name in line.reads} - made)
    views = Line(f"return [{', '.join(line.code for line in forward_trace.saved)}]", set(saved), [], False)

    traces = Traces(
        forward=writer.function(names, [*forward, writer.returning(outputs, saved)]),
        backward=writer.function(upstream_names + saved, backward),
        saved=writer.function(saved, [views]),
        call=call,
        inputs=list(map(Layout.of, inputs)),
        upstream=list(map(Layout.of, upstream)),
        trained=sum(x.numel() for x in wanted),
    )
    assemble = writer.function(writer.inputs(outputs) + names, [writer.returning(result)])
    return lambda *tensors: assemble(*replay_with_backward(traces, *tensors)[:-1], *tensors)
