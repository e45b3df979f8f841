"""Replays a call that needs gradients as one node of autograd's graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import TorchDispatchMode, base_of, is_lazy, outside_vmap, schema_of, tree_map_only
from ..double_backward import Gradients, WithValue, add_gradients, gradients_of, placeholder, takes_batched_gradients
from ..launch import listener
from .codegen import tensors_in

_CHANGED = "a second derivative needs the settings that its forward ran under, such as fp32_precision and sdpa_kernel"


class Layout(NamedTuple):
    """All of a tensor but its values."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> "Layout":
        return Layout(x.shape, x.stride(), x.dtype, x.device, x.requires_grad)

    def zeros(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).zero_()

    def holding(self, x: Tensor | None) -> Tensor:
        """The gradient `x`, where None stands for zeros, as the recorded launches can read it."""
        if x is None:
            return self.zeros()
        if x.stride() == self.strides and x.data_ptr() % 16 == 0 and not is_lazy(x):
            return x
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).copy_(x)


class Traces(NamedTuple):
    forward: Callable[..., Any]  # inputs -> the outputs, then the tensors to keep for the backward
    backward: Callable[..., Any]  # the outputs' gradients, then the kept tensors -> the inputs' gradients
    saved: Callable[..., list[Tensor]]  # the kept tensors -> what the recorded call's own nodes saved, in order
    call: Callable[[list[Tensor]], Any]  # the function that was recorded
    inputs: list[Layout]
    upstream: list[Layout]
    trained: int  # the number of elements in the inputs that need gradients


def new_outputs(result: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    given = set(map(id, inputs))
    return list({id(x): x for x in tensors_in(result) if id(x) not in given}.values())


class _Replayed(torch.autograd.Function):
    """Returns the outputs, then one placeholder for all the inputs that need gradients, laid end to end."""

    @staticmethod
    def forward(ctx: Any, traces: Traces, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = traces.forward(*inputs)
        joined = placeholder(inputs[0], (traces.trained,), torch.float32)
        ctx.traces = traces
        ctx.save_for_backward(joined, *kept)
        ctx.set_materialize_grads(False)
        # Autograd forbids changing a Function's views in place.
        return *[output if base_of(output) is None else output.detach() for output in outputs], joined

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, *received: Tensor | None) -> Gradients:
        traces, (joined, *kept), (*upstream, d_joined) = ctx.traces, ctx.saved_tensors, received
        if all(x is None for x in upstream):
            gradients: Sequence[Tensor | None] = [None] * len(traces.inputs)
        elif torch.is_grad_enabled():
            gradients = _differentiable_backward(traces, joined, kept, upstream)
        else:
            gradients = traces.backward(*map(Layout.holding, traces.upstream, upstream), *kept)
        if d_joined is not None:
            gradients = list(map(add_gradients, gradients, _separate(d_joined, traces.inputs)))
        return None, *gradients


# Without the unwrapping for torch.func, under which nothing is replayed.
replay_with_backward = super(torch.autograd.Function, _Replayed).apply  # type: ignore[misc]


def _separate(joined: Tensor, inputs: list[Layout]) -> list[Tensor | None]:
    pieces = iter(joined.split([math.prod(x.shape) for x in inputs if x.requires_grad]))
    return [next(pieces).view(x.shape).to(x.dtype) if x.requires_grad else None for x in inputs]


def _differentiable_backward(
    traces: Traces, joined: Tensor, kept: list[Tensor], upstream: list[Tensor | None]
) -> Gradients:
    """Build the graph that the replay skipped, and let its nodes differentiate themselves.

    The inputs may be gone, so the function runs on zeros and launches nothing. Each tensor that its nodes save is
    exchanged for the one that the replay kept, which is all that a backward reads.
    """
    saved = iter(traces.saved(*[x.detach() for x in kept]))

    def exchange(blank: Tensor) -> Tensor:
        real = next(saved, None)
        if real is None or (real.shape, real.dtype) != (blank.shape, blank.dtype):
            raise RuntimeError(_CHANGED)
        return real

    token = listener.set(lambda launch: False)
    try:
        with outside_vmap():  # Only the upstream gradients may be batched.
            pieces = zip(traces.inputs, _separate(joined, traces.inputs), strict=True)
            inputs = [x.zeros() if piece is None else WithValue.apply(piece, x.zeros()) for x, piece in pieces]
            with _WithoutDraws(), torch.autograd.graph.saved_tensors_hooks(exchange, lambda real: real):
                outputs = new_outputs(traces.call(inputs), inputs)
    finally:
        listener.reset(token)
    if next(saved, None) is not None:
        raise RuntimeError(_CHANGED)
    return gradients_of(outputs, inputs, [x.requires_grad for x in traces.inputs], upstream)


class _WithoutDraws(TorchDispatchMode):
    """Random operators give zeros, and leave the generator, which other threads share, as it is."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # PyTorch's attention has the tag, but runs beside our kernels only without dropout.
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in op.name():
            return op(*args, **kwargs)
        if schema_of(op).is_mutable:
            return args[0]
        device = kwargs.get("device") or args[0].device
        on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        shapes = op(*tree_map_only(Tensor, lambda x: x.to("meta"), args), **on_meta)
        return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=device), shapes)
