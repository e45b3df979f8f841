"""Compiles on all cores, each distinct kernel once, into Triton's disk cache."""

import functools
import json
import multiprocessing.forkserver
import os
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.cache import get_cache_manager

from fusedformer.benchmarks.offline import Resources, compile_launch, resources, variant_of
from fusedformer.benchmarks.workers import Failure, WorkerPool
from fusedformer.kernels.runtime.launch import Launch

TASK_SECONDS = 180
SUMMARY = "resources.summary"  # kept beside a kernel in Triton's cache, which then needs none of its intermediate forms


class Source(Protocol):
    """A small, hashable, picklable recipe from which a worker makes launches; tensors and kernels do not travel."""

    @property
    def arch(self) -> int: ...

    def launches(self) -> list[Launch]: ...

    def __hash__(self) -> int: ...


class Planned(NamedTuple):
    """One launch of a source. Equal ones do the same work."""

    kernel: str
    variant: str
    sizes: str  # the grid, and the arguments' shapes and values


class Built(NamedTuple):
    resources: Resources
    has_dots: bool


@functools.lru_cache(maxsize=8, typed=True)
def _launches(source: Source) -> list[Launch]:
    return source.launches()


def _sizes(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return [_sizes(item) for item in arg]
    return list(arg.shape) if hasattr(arg, "shape") else arg  # a tensor or a descriptor


def _plan(source: Source) -> list[Planned]:
    return [
        Planned(launch.name, variant_of(launch, source.arch), f"{launch.programs} {_sizes(launch.args)}")
        for launch in _launches(source)
    ]


def _build(source: Source, index: int, launcher: bool) -> Built:
    kernel = compile_launch(_launches(source)[index], source.arch)
    if launcher:
        # Triton 3.6 builds a C stub for each signature at the first launch. Later versions have none, and raise here.
        with suppress(Exception):
            CudaLauncher(kernel.src, kernel.metadata)
    cache = get_cache_manager(kernel.hash)
    if path := cache.get_file(SUMMARY):
        found, has_dots = json.loads(Path(path).read_bytes())
        return Built(Resources(*found), has_dots)
    built = Built(resources(kernel), "tt.dot" in kernel.asm["ttir"])
    cache.put(json.dumps(built), SUMMARY, binary=False)
    return built


class Compiler:
    """A context manager. Work starts in the order asked for, and a future that fails raises `Failure`."""

    def __init__(self) -> None:
        self._launchers = torch.cuda.is_available()
        # Workers fork from one warm process that has neither the interpreter nor a GPU, so replacing one is quick.
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.set_forkserver_preload(["fusedformer.benchmarks.tuning.warm", __name__])
            multiprocessing.forkserver.ensure_running()
        self._pool = WorkerPool(len(os.sched_getaffinity(0)), "forkserver")
        self._builds: dict[str, Future[Built]] = {}

    def __enter__(self) -> "Compiler":
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()

    def plan(self, source: Source) -> Future[list[Planned]]:
        return self._pool.submit(_plan, source, timeout=TASK_SECONDS)

    def build(self, source: Source, plan: list[Planned], kernels: set[str] | None = None) -> list[Future[Built]]:
        """Compile each distinct variant in `plan`, or only those of the named kernels."""
        chosen = {each.variant: index for index, each in enumerate(plan) if kernels is None or each.kernel in kernels}
        for variant, index in chosen.items():
            if variant not in self._builds:
                self._builds[variant] = self._pool.submit(_build, source, index, self._launchers, timeout=TASK_SECONDS)
        return [self._builds[variant] for variant in chosen]

    def build_all(self, sources: list[Source]) -> dict[Source, list[Future[Built]]]:
        """Start on every launch of every source. One that cannot be planned gets a single, failed future."""
        builds: dict[Source, list[Any]] = {}
        for source, plan in [(source, self.plan(source)) for source in sources]:
            try:
                builds[source] = self.build(source, plan.result())
            except Failure:
                builds[source] = [plan]
        return builds
