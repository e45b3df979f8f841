"""The KV cache, and what a model keeps between `generate` calls so that its CUDA graphs stay valid."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.graphs import MAX_GRAPHS, GraphHolder, Graphs

from .config import Config


class Cache(NamedTuple):
    """Each is [layers, keys and values, batch, kv heads, capacity, dim]. Unwritten slots hold anything."""

    own: Tensor
    memory: Tensor  # cross-attention's; its capacity is 0 without an encoder


class Workspace:
    """One buffer that caches of any shape are cut from, and the graphs that hold its address."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)
        self._last: tuple[Any, Cache] | None = None  # a request and its views
        self.prefills, self.steps = Graphs(runs_root=True), Graphs(runs_root=True)

    def cache(
        self, config: Config, batch: int, capacities: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> Cache:
        if len(self.steps) >= MAX_GRAPHS:
            self.steps.clear()  # a step's capture pays for itself within one call
        request = (config, batch, capacities, dtype, device)
        if self._last is None or self._last[0] != request:
            self._last = None  # its views would keep an outgrown buffer
            with torch.inference_mode(False):  # later calls may run outside that mode
                self._last = request, self._cut(*request)
        return self._last[1]

    def _cut(
        self, config: Config, batch: int, capacities: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> Cache:
        shapes = [(config.num_layers, 2, batch, config.kv_heads, capacity, config.dim) for capacity in capacities]
        sizes = [math.prod(shape) for shape in shapes]
        if self._buffer.numel() < sum(sizes) or (self._buffer.dtype, self._buffer.device) != (dtype, device):
            self.prefills.clear()
            self.steps.clear()
            self._buffer = torch.empty(0)  # freed first, so that the two never coexist
            self._buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
        parts = self._buffer[: sum(sizes)].split(sizes)
        return Cache(*(part.view(shape) for part, shape in zip(parts, shapes, strict=True)))


class SpareWorkspace(GraphHolder):
    """Holds at most one idle workspace. A copy or an unpickled one starts empty."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return SpareWorkspace, ()

    def release(self) -> None:
        self._idle = []  # a borrower returns its workspace to the old list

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
            idle[:] = [workspace]
