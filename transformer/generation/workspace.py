"""What a model keeps between `generate` calls, so that its CUDA graphs stay valid."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedformer.graphs import store
from fusedformer.graphs.snapshot import GraphHolder
from fusedformer.kernels.runtime.arguments import ceil_div

Part = tuple[tuple[int, ...], torch.dtype]  # the shape and dtype of one tensor
_ALIGNMENT = 256
_SMALL = 2**30  # bytes. A buffer below this at least doubles when it grows.
_MAX_IDLE = 8


class Workspace:
    """One buffer that caches of any shape are cut from, and the graphs that hold its address."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._views: list[Tensor] = []
        self.request: Any = None  # what the views were cut for
        self.prefills = store.Graphs(runs_root=True, on_repeat=True)
        self.steps = store.Graphs(runs_root=True, dependent=True)

    @property
    def failure(self) -> str:
        return self.prefills.failure or self.steps.failure

    def cut(self, parts: tuple[Part, ...], device: torch.device) -> list[Tensor]:
        """Uninitialised tensors. The same request gives the same addresses, until a larger one comes."""
        if len(self.steps) >= store.MAX_GRAPHS:
            self.steps.clear()  # A step's capture pays for itself within one call.
        if self.request != (parts, device):
            self.request, self._views = None, []  # They would keep an outgrown buffer.
            with torch.inference_mode(False):  # Later calls may run outside that mode.
                self._views = self._cut(parts, device)
            self.request = parts, device
        return self._views

    def _cut(self, parts: tuple[Part, ...], device: torch.device) -> list[Tensor]:
        sizes = [ceil_div(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT for shape, dtype in parts]
        if len(self._buffer) < sum(sizes) or self._buffer.device != device:
            self.prefills.clear()
            self.steps.clear()
            size = max(sum(sizes), min(2 * len(self._buffer), _SMALL))  # Each growth costs all the graphs.
            self._buffer = torch.empty(0, dtype=torch.uint8)  # It is freed first, so that the two never coexist.
            self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        pieces = zip(self._buffer[: sum(sizes)].split(sizes), parts, strict=True)
        return [piece.view(dtype)[: math.prod(shape)].view(shape) for piece, (shape, dtype) in pieces]


class SpareWorkspace(GraphHolder):
    """Holds the idle workspaces: one, or a few if calls have overlapped. A copy or an unpickled one starts empty."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def failure(self) -> str:
        return max((workspace.failure for workspace in self._idle), default="")

    def release(self) -> None:
        self._idle = []  # A borrower returns its workspace to the old list.

    @contextmanager
    def borrow(self) -> Iterator[Workspace]:
        """Calls that overlap, from threads or open streams, each get their own."""
        idle = self._idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            yield workspace
        finally:
            idle.append(workspace)
            del idle[:-_MAX_IDLE]
