"""The two graphs of a call with gradients: its forward and its backward.

`torch.cuda.make_graphed_callables` does not serve. It hands out its own buffers as gradients, which accumulation then
overwrites, and a second forward silently replaces the activations of the first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.kernels.runtime import compat

from .capture import Pool, capture, rng_state, set_rng_state


class _Caller(nn.Module):
    """Lets `functional_call` replace a module's weights while a function runs."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.forward = module, function


class TrainingGraph:
    def __init__(self, pool: Pool, inputs: list[Tensor]) -> None:
        self._pool, self._inputs = pool, inputs
        self._upstream: Any = None
        self._weights: list[Tensor] = []  # those that get a gradient
        self._used: list[bool] = []  # whether each input gets one

    def capture(self, module: nn.Module, function: Callable[..., Tensor]) -> "TrainingGraph | None":
        caller, results, gradients = _Caller(module, function), [], self._pool.gradients
        weights = {name: x for name, x in caller.named_parameters() if x.requires_grad}

        def forward() -> list[Tensor]:
            # New leaves on the same memory have none of the user's hooks, and no autograd node on another stream.
            aliases: dict[str, Tensor] = {name: nn.Parameter(x.detach()) for name, x in weights.items()}
            inputs = tuple(x.detach().requires_grad_(x.requires_grad) for x in self._inputs)
            out = torch.func.functional_call(caller, aliases, inputs)
            results.append((out, inputs, aliases))
            if self._upstream is None:  # Any values serve the check, as long as they differ.
                self._upstream = torch.arange(out.numel(), device=out.device).sin().to(out.dtype).view(out.shape)
            return [out.detach()]

        def backward() -> list[Tensor]:
            out, inputs, aliases = results.pop()
            leaves = [x for x in (*inputs, *aliases.values()) if x.requires_grad]
            with torch.autocast(out.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
                found = iter(torch.autograd.grad(out, leaves, self._upstream, allow_unused=True))
            of_inputs = [next(found) if x.requires_grad else None for x in inputs]
            of_weights = {name: x for name, x in zip(weights, found, strict=True) if x is not None}
            self._used, self._weights = [x is not None for x in of_inputs], [weights[name] for name in of_weights]
            gradients.update({name: torch.empty_like(weights[name]) for name in of_weights.keys() - gradients.keys()})
            if shared := [gradients[name] for name in of_weights]:  # Otherwise each graph would keep a set of its own.
                compat.copy_each(shared, list(of_weights.values()))
            return [*(x for x in of_inputs if x is not None), *shared]

        if (recordings := capture(self._pool, [forward, backward])) is None:
            return None
        self._forward, self._backward = recordings
        self._read = list(module.parameters())
        self._addresses = list(map(Tensor.data_ptr, self._read))
        return self

    def __call__(self, *inputs: Tensor) -> Tensor:
        return _Replay.apply(self, *inputs, *self._weights)

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, tuple[int, Tensor]]:
        """The output's buffer, and what `backward` needs to know of this call."""
        state = self._pool.take_turn(), rng_state(self._pool.device)
        for buffer, x in zip(self._inputs, tensors, strict=False):
            buffer.detach().copy_(x)
        self._forward.replay()
        return self._forward.outputs[0], state

    def backward(self, tensors: tuple[Tensor, ...], state: tuple[int, Tensor], upstream: Tensor) -> list[Tensor | None]:
        if list(map(Tensor.data_ptr, self._read)) != self._addresses:
            raise RuntimeError("the weights were moved between a forward that ran as a CUDA graph and its backward")
        (turn, then), device = state, self._pool.device
        if turn != self._pool.turn:  # The activations are gone, so the forward runs again, with the same dropout.
            now = rng_state(device)
            set_rng_state(device, then)
            self.forward(tensors)
            set_rng_state(device, now)
        self._pool.take_turn()
        self._upstream.copy_(upstream)
        self._backward.replay()
        gradients = iter(compat.clone_each(self._backward.outputs))
        return [*(next(gradients) if used else None for used in self._used), *gradients]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: TrainingGraph, *tensors: Tensor) -> Tensor:
        out, ctx.state = graph.forward(tensors)
        ctx.graph = graph
        ctx.save_for_backward(*tensors)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a CUDA graph has no second derivative: for create_graph=True, fuse without cuda_graphs")
        return None, *ctx.graph.backward(ctx.saved_tensors, ctx.state, upstream)
