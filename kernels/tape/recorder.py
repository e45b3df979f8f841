"""Runs one call while noting its operators and launches, and with gradients its backward's too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedformer.kernels.launch import Launch, listener

from .nesting import Unreplayable, describe, substitute
from .training import Layout, Tapes, new_outputs, replay_with_backward
from .writer import Line, Writer, tensors_in, written_by

Call = Callable[[list[Tensor]], Any]
Replay = Callable[..., Any]


class _Notes(TorchDispatchMode):
    """A call that turns out to be unreplayable still runs to its end."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self.writer = writer
        self.failed = self.writes_input = self.draws = False
        self.saved: list[Line] = []  # an expression for each tensor that autograd saved, in order
        self._lines: list[Line] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # never used under torch.compile, and the wrapper doubles the cost of recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self._note(self._lines, self.writer.operator, op, args, kwargs, result)
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags and "backward" not in op.name()
        if not self.failed:
            self.writes_input |= any(self.writer.root(tensor).is_input for tensor in written_by(op, args, kwargs))
        return result

    def hear(self, launch: Launch) -> bool:
        self._note(self._lines, self.writer.launch, launch)
        return True

    def pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        self._note(self.saved, lambda: self.writer.line(self.writer.tensor(tensor)))
        return tensor.detach(), tensor._version

    def _note(self, lines: list[Line], write: Callable[..., Line | None], *step: Any) -> None:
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
    if tensor._version != version:  # autograd leaves this check to the hooks
        raise RuntimeError("a tensor that is needed for gradient computation has been modified by an inplace operation")
    return tensor


@contextmanager
def _noting(writer: Writer) -> Iterator[_Notes]:
    notes = _Notes(writer)
    token = listener.set(notes.hear)
    try:
        with notes:
            yield notes
    finally:
        listener.reset(token)


def _in_terms_of(inputs: list[Tensor], aliases: list[Tensor], result: Any) -> Any:
    """A call that returns an argument must return that very tensor."""
    originals = dict(zip(map(id, aliases), inputs, strict=True))
    return substitute(result, (originals.get(id(x), x) for x in tensors_in(result)))


def record(call: Call, inputs: list[Tensor]) -> tuple[Any, Replay | None]:
    """The result of a call that needs no gradients, and a function of `inputs` that repeats it, if one can."""
    aliases = [tensor.detach() for tensor in inputs]  # arguments that coincide now need not do so later
    writer = Writer(inputs[0].device)
    names = writer.inputs(aliases)
    with _noting(writer) as notes:
        result = call(aliases)
    try:
        describe([result], [], [])  # refuses a result that could hide tensors
        replay = writer.function(names, [*notes.lines(), writer.returning(result)])
    except Unreplayable:
        return result, None
    return _in_terms_of(inputs, aliases, result), replay


def record_with_backward(call: Call, inputs: list[Tensor], zeros_for_unused: bool) -> tuple[Any, Replay | None]:
    """As `record`, for a call that needs gradients. Its backward runs once more than it would, on zeros."""
    aliases = [torch.ops.aten.alias(tensor) for tensor in inputs]
    writer = Writer(inputs[0].device)
    names = writer.inputs(aliases)
    with _noting(writer) as notes, torch.autograd.graph.saved_tensors_hooks(notes.pack, _unpack):
        result = call(aliases)
    try:
        describe([result], [], [])
    except Unreplayable:
        return result, None
    try:
        replay = _add_backward(call, notes, names, aliases, result, zeros_for_unused)
    except (Unreplayable, torch.OutOfMemoryError):
        replay = None
    return _in_terms_of(inputs, aliases, result), replay


def _add_backward(
    call: Call, noted: _Notes, names: list[str], inputs: list[Tensor], result: Any, zeros_for_unused: bool
) -> Replay:
    writer, forward, outputs = noted.writer, noted.lines(), new_outputs(result, inputs)
    # Autograd would not know that an output shares memory with an input or with another output.
    owners = {root.name for root in map(writer.root, outputs) if not root.is_input}
    if not outputs or len(owners) < len(outputs) or not all(output.requires_grad for output in outputs):
        raise Unreplayable
    if noted.writes_input or (len(outputs) > 1 and not zeros_for_unused):
        raise Unreplayable

    upstream = [torch.zeros_like(output) for output in outputs]
    upstream_names, wanted = writer.inputs(upstream), [x for x in inputs if x.requires_grad]
    # Launches are heard on this thread alone.
    with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast(), _noting(writer) as notes:
        found = iter(torch.autograd.grad(outputs, wanted, upstream, retain_graph=True, allow_unused=True))
    if notes.draws:  # a checkpoint inside the call rewound the generator first, which a replay would not
        raise Unreplayable
    backward = [*notes.lines(), writer.returning([next(found) if x.requires_grad else None for x in inputs])]
    made = {name for line in backward for name in line.defines}.union(upstream_names)
    saved = sorted({name for line in backward + noted.saved for name in line.reads} - made)
    views = Line(f"return [{', '.join(line.code for line in noted.saved)}]", set(saved), [], False)

    tapes = Tapes(
        writer.function(names, [*forward, writer.returning(outputs, saved)]),
        writer.function(upstream_names + saved, backward),
        writer.function(saved, [views]),
        call,
        list(map(Layout.of, inputs)),
        list(map(Layout.of, upstream)),
        sum(x.numel() for x in wanted),
    )
    assemble = writer.function(writer.inputs(outputs) + names, [writer.returning(result)])
    return lambda *tensors: assemble(*replay_with_backward(tapes, *tensors)[:-1], *tensors)
