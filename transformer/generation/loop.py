"""The decoding loop: one prefill over the packed prompts, then one step for each further token.

Both are functions of their input tensors and write the cache the same way however often they run, so `Graphs` can
warm up, capture and replay them. Each leads to the next step's input, a state [rows, batch] that stays on the device.
Its first row holds the chosen tokens, and its second their positions.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedformer.graphs.inference import Checked
from fusedformer.graphs.store import Graphs, is_small
from fusedformer.packing import bucket, to_host

from .prompts import Packed, pack_prompts
from .workspace import Workspace

STEPS_BETWEEN_LOOKS = 8  # Checking for stop tokens is a host sync, which makes the GPU wait for Python.

Results = Sequence[Tensor]  # The logits [batch, vocabulary], then the next state's rows from its second on.


class Decoding(ABC):
    """One call of `generate`. A subclass gives the model's two functions, and the choice of a token."""

    model: Any
    width: int
    device: torch.device
    count: int  # the most tokens to choose
    replays: bool  # whether to use CUDA graphs
    choice: Hashable | None  # All that `choose` reads besides its arguments. None keeps it out of the graphs.
    draws: Tensor | None = None  # [count, ...] random numbers for `choose`
    workspace: Workspace

    @abstractmethod
    def begin(self) -> Tensor:
        """Cut the cache from the workspace, and return the first state. As a rule that calls `run_prefill`."""

    @abstractmethod
    def prefill(self, *prompts: Packed) -> Results: ...

    @abstractmethod
    def step(self, state: Tensor) -> Results: ...

    @abstractmethod
    def choose(self, results: Results, draw: Tensor | None) -> Tensor:
        """Choose each sequence's next token from the logits, and return the next step's state."""

    @abstractmethod
    def can_capture(self) -> bool:
        """A replay runs no Python, so it would skip a hook or a patch."""

    def before_step(self, index: int) -> None:  # noqa: B027
        """Runs before each step, so that a subclass can grow its cache."""

    def states(self, workspace: Workspace, every: int) -> Iterator[np.ndarray]:
        """Each state on the host. The device runs `every` steps between two syncs, so it may be that far ahead."""
        self.workspace, self._every, states = workspace, every, self._states()
        while chunk := list(islice(states, every)):
            yield from to_host(torch.stack(chunk))[0]

    def run_prefill(self, *prompts: tuple[np.ndarray, np.ndarray]) -> Tensor:
        """Each prompt is its tokens and its padding, [batch, length]."""
        batch = len(prompts[0][0])
        small = self.replays and is_small(sum(int((~padding).sum()) for _, padding in prompts), self.width)
        documents = bucket(0, batch, True)[1] if small else batch
        packed = [pack_prompts(*prompt, self.device, small) for prompt in prompts]

        def prefill(*flat: Tensor) -> Results:
            return self.prefill(*map(functools.partial(Packed.of, documents=documents), flat))

        return self._advance(self.workspace.prefills if small else None, prefill, 0, *packed)

    @torch.no_grad()
    def _states(self) -> Iterator[Tensor]:
        yield (state := self.begin())
        for index in range(1, self.count):
            self.before_step(index)
            yield (state := self._advance(self.workspace.steps if self.replays else None, self.step, index, state))

    def _advance(self, graphs: Graphs | None, forward: Callable[..., Results], index: int, *inputs: Tensor) -> Tensor:
        draws, chooses = () if self.draws is None else (self.draws[index],), self.choice is not None

        def function(*tensors: Tensor) -> Any:
            results = forward(*tensors[: len(inputs)])
            return Checked(self.choose(results, tensors[-1] if draws else None), results[0]) if chooses else results

        def prepare() -> Any:
            return function if self.can_capture() else None

        result = None
        if graphs is not None and not self.workspace.failure:
            graphs.check_weights()
            variant = self.workspace.request, self.choice
            # The model's check is most of a step's Python. The user's code runs only when the host has looked.
            is_unchanged = index > 1 and index % self._every != 0
            result = graphs.run(self.model, prepare, variant, *inputs, *draws, is_unchanged=is_unchanged)
        if result is not None and chooses:
            return result
        return self.choose(result or forward(*inputs), draws[0] if draws else None)
