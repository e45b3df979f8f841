"""Runs one call while noting its operators and launches, and with gradients its backward's too."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import TorchDispatchMode

from fusedformer.kernels.launch import listener

from .nesting import Unreplayable, describe, substitute
from .writer import Line, Writer, tensors_in, written_by

Call = Callable[[list[Tensor]], Any]
Replay = Callable[..., Any]


class _Notes(TorchDispatchMode):
    """A call that turns out to be unreplayable still runs to its end, unless it is only a rehearsal."""

    def __init__(self, writer: Writer, rehearsal: bool) -> None:
        super().__init__()
        self.writer, self.rehearsal, self.failed = writer, rehearsal, False
        self._lines: list[Line] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # never used under torch.compile, and the wrapper doubles the cost of recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.rehearsal and any(self.writer.root(tensor).is_input for tensor in written_by(op, args, kwargs)):
            raise Unreplayable  # before the write, which the real call would repeat
        result = op(*args, **kwargs)
        self.note(self.writer.operator, op, args, kwargs, result)
        return result

    def note(self, write: Callable[..., Line | None], *step: Any) -> None:
        try:
            if not self.failed and (line := write(*step)):
                self._lines.append(line)
        except Unreplayable:
            self.failed = True

    def lines(self) -> list[Line]:
        if self.failed or not any(line.launches for line in self._lines):
            raise Unreplayable  # PyTorch's own path gains little, and can be differentiated twice
        return self._lines


@contextmanager
def _noting(writer: Writer, rehearsal: bool = False) -> Iterator[_Notes]:
    notes = _Notes(writer, rehearsal)
    token = listener.set(functools.partial(notes.note, writer.launch))
    try:
        with notes:
            yield notes
    finally:
        listener.reset(token)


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
    originals = dict(zip(map(id, aliases), inputs, strict=True))
    return substitute(result, (originals.get(id(x), x) for x in tensors_in(result))), replay


def record_with_backward(call: Call, inputs: list[Tensor], zeros_for_unused: bool) -> Replay | None:
    """Rehearse a call and its backward, leaving no trace, and return a differentiable replay if there can be one."""
    device = inputs[0].device
    rng = torch.random.fork_rng([device] if device.type == "cuda" else [])
    try:
        with rng, torch.autograd.set_multithreading_enabled(False):  # launches are heard on this thread alone
            return _rehearse(call, [x.detach().requires_grad_(x.requires_grad) for x in inputs], zeros_for_unused)
    except (Unreplayable, torch.OutOfMemoryError):
        return None


def _rehearse(call: Call, leaves: list[Tensor], zeros_for_unused: bool) -> Replay:
    writer = Writer(leaves[0].device)
    names = writer.inputs(leaves)
    with _noting(writer, rehearsal=True) as notes:
        result = call(leaves)
    forward, given = notes.lines(), set(map(id, leaves))
    describe([result], [], [])
    outputs = list({id(x): x for x in tensors_in(result) if id(x) not in given}.values())
    # Autograd would not know that an output shares memory with an input or with another output.
    owners = {root.name for root in map(writer.root, outputs) if not root.is_input}
    if not outputs or len(owners) < len(outputs) or not all(output.requires_grad for output in outputs):
        raise Unreplayable
    if len(outputs) > 1 and not zeros_for_unused:
        raise Unreplayable

    upstream = [torch.zeros_like(output) for output in outputs]
    upstream_names, wanted = writer.inputs(upstream), [leaf for leaf in leaves if leaf.requires_grad]
    with torch._C._DisableAutocast(), _noting(writer) as notes:
        found = iter(torch.autograd.grad(outputs, wanted, upstream, allow_unused=True))
    gradients = (None, *(next(found) if leaf.requires_grad else None for leaf in leaves))
    backward = [*notes.lines(), writer.returning(gradients)]
    made = {name for line in backward for name in line.defines}.union(upstream_names)
    saved = sorted({name for line in backward for name in line.reads} - made)

    tapes = _Tapes(
        writer.function(names, [*forward, writer.returning(outputs, saved)]),
        writer.function(upstream_names + saved, backward),
        [gradient.stride() for gradient in upstream],
    )
    assemble = writer.function(writer.inputs(outputs) + names, [writer.returning(result)])
    apply = super(torch.autograd.Function, _Replayed).apply  # type: ignore[misc]  # without torch.func's unwrapping
    return lambda *inputs: assemble(*apply(tapes, *inputs), *inputs)


class _Tapes(NamedTuple):
    forward: Replay  # inputs -> the outputs, then what the backward reads of the forward's tensors
    backward: Replay  # the outputs' gradients, then those tensors -> the inputs' gradients
    strides: list[tuple[int, ...]]  # of the outputs' gradients


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tapes: _Tapes, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = tapes.forward(*inputs)
        ctx.tapes = tapes
        ctx.save_for_backward(*saved)
        # Autograd forbids changing a Function's views in place.
        return tuple([output if output._base is None else output.detach() for output in outputs])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        as_recorded = [
            x if x.stride() == strides and x.data_ptr() % 16 == 0 else x.new_empty_strided(x.shape, strides).copy_(x)
            for x, strides in zip(upstream, ctx.tapes.strides, strict=True)
        ]
        return ctx.tapes.backward(*as_recorded, *ctx.saved_tensors)
