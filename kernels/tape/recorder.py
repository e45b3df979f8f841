"""Runs one call while noting its operators and launches, and with gradients its backward's too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import TorchDispatchMode

from fusedformer.kernels.launch import listener

from .writer import Operator, Step, Unreplayable, Writer, tensors_in

Replay = Callable[..., Any]


class _Notes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # never used under torch.compile, and the wrapper doubles the cost of recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.steps.append(Operator(op, args, kwargs or {}, result))
        return result


@contextmanager
def _noting() -> Iterator[list[Step]]:
    notes = _Notes()
    token = listener.set(notes.steps.append)
    try:
        with notes:
            yield notes.steps
    finally:
        listener.reset(token)


def record(call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> tuple[Any, Replay | None]:
    """The result of a call that needs no gradients, and a function of `inputs` that repeats it, if one can."""
    inputs = [tensor.detach() for tensor in inputs]  # arguments that coincide now need not do so later
    with _noting() as steps:
        result = call(inputs)
    try:
        writer = Writer(inputs)
        return result, writer.function(writer.names_of(inputs), writer.lines(steps), result)
    except Unreplayable:
        return result, None


def record_with_backward(call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Replay | None:
    """Rehearse a call and its backward, leaving no trace, and return a differentiable replay if there can be one."""
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    device = leaves[0].device
    # The backward runs on this thread, where launches are heard, and outside autocast as it normally does.
    rng = torch.random.fork_rng([device] if device.type == "cuda" else [])
    try:
        with rng, torch.autograd.set_multithreading_enabled(False):
            with _noting() as forward:
                result = call(leaves)
            given = {id(leaf) for leaf in leaves}
            outputs = list({id(x): x for x in tensors_in(result) if id(x) not in given}.values())
            if not outputs or not all(output.requires_grad for output in outputs):
                return None
            upstream = [torch.zeros_like(output) for output in outputs]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            with torch._C._DisableAutocast(), _noting() as backward:
                found = iter(torch.autograd.grad(outputs, wanted, upstream, allow_unused=True))
        gradients = (None, *(next(found) if leaf.requires_grad else None for leaf in leaves))
        return _Differentiable(
            Writer(leaves + upstream), leaves, forward, outputs, result, upstream, backward, gradients
        )
    except (Unreplayable, torch.OutOfMemoryError):
        return None


class _Differentiable:
    """A forward and a backward tape. What the backward reads of the forward's tensors is saved, as autograd would."""

    def __init__(
        self,
        writer: Writer,
        inputs: list[Tensor],
        forward: list[Step],
        outputs: list[Tensor],
        result: Any,
        upstream: list[Tensor],
        backward: list[Step],
        gradients: tuple[Tensor | None, ...],
    ) -> None:
        forward_lines, backward_lines = writer.lines(forward), writer.lines(backward)
        input_names, upstream_names = writer.names_of(inputs), writer.names_of(upstream)
        saved = sorted(writer.needs(backward_lines, gradients) - set(upstream_names))
        self.backward = writer.function(upstream_names + saved, backward_lines, gradients)
        self.forward = writer.function(input_names, forward_lines, (outputs, writer.tensors_named(saved)))
        self.assemble = writer.function(writer.names_of(outputs) + input_names, [], result)
        self.strides = [gradient.stride() for gradient in upstream]

    def __call__(self, *inputs: Tensor) -> Any:
        return self.assemble(*_Replayed.apply(self, *inputs), *inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Differentiable, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = tape.forward(*inputs)
        ctx.tape = tape
        ctx.save_for_backward(*saved)
        # Autograd forbids changing a Function's views in place.
        return tuple([output if output._base is None else output.detach() for output in outputs])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        as_recorded = [
            x if x.stride() == strides and x.data_ptr() % 16 == 0 else x.new_empty_strided(x.shape, strides).copy_(x)
            for x, strides in zip(upstream, ctx.tape.strides, strict=True)
        ]
        return ctx.tape.backward(*as_recorded, *ctx.saved_tensors)
