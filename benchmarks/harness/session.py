"""One run: compile and check everything in parallel, time one case at a time on an idle machine, then profile.

A provider is timed by the process that compiled it, because tracing and cuDNN's plans are not kept on disk.
"""

import itertools
import math
import os
import queue
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from fusedformer.benchmarks.harness import clock, remote
from fusedformer.benchmarks.harness.case_runner import Check
from fusedformer.benchmarks.workers import Failure, Worker
from fusedformer.benchmarks.workloads.work import OURS, Cost, Provider, Work

ROUNDS = 5  # The providers of a case take turns up to this many times, for one sample each.
SAMPLE_SECONDS = 0.05  # No sample is shorter.
COMPILE_SHARE = 0.5  # No compilation starts after this share of the time budget.
# One that has started may go on until this share. Stopping it kills its process, with all that it has compiled.
COMPILE_LIMIT = 0.75
LONG_COMPILE_SHARE = 0.25  # So a case that compiles for minutes has to start before this share.
OUR_FIRST_SECONDS = 10  # for our first calls on new batches. A peer's get twice the box
TRACE_BELOW = 0.5  # A call of more seconds has too many kernels for the profiler.
REQUEST_SECONDS = 240  # A request that takes longer, compilation included, counts as hung.
GRACE_SECONDS = 15  # Requests may run this long past the end of their stage.
MEMORY_TRIES = 5  # of a check that finds the GPU full while other workers are using it


@dataclass(eq=False)
class Cell:
    """One provider on one case."""

    name: str
    traits: Provider
    worker: Worker | None = None
    check: Check | None = None
    failure: Failure | None = None
    peak: int = 0
    samples: list[float] = field(default_factory=list)  # seconds a call
    first: tuple[int, float] | None = None  # the number of first calls on new batches, and the seconds of one
    busy: float | None = None  # the seconds of a call in which the device works

    @property
    def is_right(self) -> bool:
        return self.check is not None and not self.check.fault

    def isolate(self) -> None:
        """Give it another try with the GPU to itself, after it ran out of memory beside other providers."""
        self.traits, self.failure = self.traits._replace(bulky=True), None


@dataclass(eq=False)
class Case:
    """One setting of a workload, with a cell for each provider that runs it."""

    workload: str
    work: Work
    cells: list[Cell]
    cost: Cost = field(default_factory=lambda: Cost(0))
    spent: Counter[str] = field(default_factory=Counter)  # milliseconds of stage two, by step and provider
    tags: dict[str, Any] = field(default_factory=dict)  # further keys for its entries in the results file

    @classmethod
    def of(cls, workload: str, work: Work, wanted: Callable[[str, Provider], bool]) -> "Case":
        providers = work.providers(clock.ON_GPU).items()
        return cls(workload, work, [Cell(name, traits) for name, traits in providers if wanted(name, traits)])

    @property
    def stride(self) -> int:
        """A sample is a multiple of this many calls, so that every provider's covers the same tokens."""
        return self.work.period if self.work.varies else 1

    @property
    def compiles_long(self) -> bool:
        """Whether a peer searches for a backward's tiles, or compiles a whole model for generation."""
        searches = self.work.train and any(cell.traits.searches for cell in self.cells)
        return searches or (self.work.size_class == 2 and any(cell.traits.compiled for cell in self.cells))

    def units(self) -> list[list[Cell]]:
        """The groups of cells that share a process: all the eager ones, and each compiled one with its CUDA graph."""
        units: dict[str, list[Cell]] = {}
        for cell in self.cells:
            units.setdefault(cell.name.removesuffix("-graphs") if cell.traits.compiled else "", []).append(cell)
        return list(units.values())

    @contextmanager
    def spending(self, step: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.spent[step] += round(1e3 * (time.monotonic() - began))

    def live(self) -> list[Cell]:
        return [cell for cell in self.cells if not cell.failure]


Job = tuple[Case, list[Cell]]


def default_workers() -> int:
    """One for each core, as long as each has 5 GB of the GPU."""
    if not clock.ON_GPU:
        return 1
    return max(1, min(os.cpu_count() or 1, int(torch.cuda.get_device_properties(0).total_memory / 5e9)))


def schedule(estimate: float, box: float) -> tuple[int, int]:
    """Samples, and calls in each, that fill about `box` seconds. Slow calls get two samples, very slow ones one."""
    seconds = max(SAMPLE_SECONDS, box / ROUNDS)
    fitting = min(round(box / seconds), int(2 * box / estimate))
    return max(2 if estimate < 5 * box else 1, fitting), math.ceil(round(seconds / estimate, 6))


class Session:
    def __init__(self, cases: list[Case], workers: int, seconds: float, box: float) -> None:
        """`seconds` bounds the run, and `box` the timing of one cell."""
        self.cases, self.box = cases, box
        self.start, self.seconds = time.monotonic(), seconds
        self.deadline = self.start + COMPILE_LIMIT * seconds
        self.pool = remote.start_pool(min(workers, sum(len(case.units()) for case in cases)))

    def close(self) -> None:
        self.deadline = 0
        self.pool.close()

    def ask(self, worker: Worker | None, method: str, *args: Any) -> Any:
        """Call a method of that worker's `CaseRunner`, or raise `Failure`."""
        assert worker is not None
        left = math.inf if method in ("machine", "release") else self.deadline + GRACE_SECONDS - time.monotonic()
        if left <= 0:
            raise Failure("not reached within the time budget", "out of time")
        try:
            return worker.run(remote.call, method, *args, timeout=min(REQUEST_SECONDS, left))
        except Failure as failure:
            if failure.status == "out of time" and left >= REQUEST_SECONDS:  # It hung, and would again on --resume.
                failure.status = "error"
            raise

    def release(self, worker: Worker | None) -> None:
        if worker and worker.tasks_run:  # A worker that has just been replaced holds nothing.
            with suppress(Failure):
                self.ask(worker, "release")

    def prepare(self, done: Callable[[Case, list[Cell], float], None]) -> None:
        """Stage one. Reports each finished unit, with the seconds that it took."""

        def length(job: Job) -> tuple[bool, int, bool]:
            case, (first, *_) = job
            # If the time may run out, whole cases come first: a case that lacks one provider has to run again.
            return case.compiles_long, case.work.size_class, first.traits.compiled and math.isinf(self.seconds)

        def may_start(case: Case) -> bool:
            is_early = time.monotonic() < self.start + LONG_COMPILE_SHARE * self.seconds
            return is_early or not case.compiles_long or any(cell.worker for cell in case.cells)

        # Alternate between workloads, because neighbouring cases of one would compile the same kernels at once.
        workloads = [list(cases) for _, cases in itertools.groupby(self.cases, lambda case: case.workload)]
        mixed = filter(None, itertools.chain(*itertools.zip_longest(*workloads)))
        jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        # Long compilations start first, so that they end with the rest.
        for job in sorted(((case, unit) for case in mixed for unit in case.units()), key=length, reverse=True):
            jobs.put(job)

        def serve(worker: Worker) -> None:
            held: list[Job] = []
            with suppress(queue.Empty):
                while time.monotonic() < min(self.deadline, self.start + COMPILE_SHARE * self.seconds):
                    case, unit = job = jobs.get_nowait()
                    if not may_start(case):
                        continue
                    began, process = time.monotonic(), worker.process
                    held.append(job)
                    for cell in unit:
                        cell.worker = worker
                        if not cell.traits.bulky and not cell.failure:
                            self._check_beside_others(case, cell)
                        if worker.process is not process:
                            break
                    self.release(worker)
                    done(case, unit, time.monotonic() - began)
                    # A lost process takes its compiled code along. Compile it again now, not while others are timed.
                    while worker.process is not process and held:
                        for cell in held[-1][1]:
                            cell.worker = None
                        jobs.put(held.pop())

        list(self.pool.threads.map(serve, self.pool.workers))
        self.deadline = self.start + self.seconds

    def _check_beside_others(self, case: Case, cell: Cell) -> None:
        for attempt in range(MEMORY_TRIES):  # After these, stage two tries again.
            try:
                cell.check = self.ask(cell.worker, "check", case.work, cell.name)
                return
            except Failure as failure:
                if failure.status != "out of memory":
                    cell.failure = failure
                    return
                if failure.fatal:
                    return cell.isolate()
                time.sleep(1 + attempt)

    def _ready_worker(self) -> Worker:
        return max(self.pool.workers, key=lambda worker: worker.tasks_run)  # A new one is still starting.

    def machine(self) -> dict[str, Any]:
        """The device and its ceilings. Call it between the stages."""
        worker = self._ready_worker()
        about = self.ask(worker, "machine")
        self.release(worker)
        return about

    def measure(self) -> Iterator[Case]:
        """Stage two. Yields each case as it is finished, cheap ones first, until the time is up."""

        def cost(case: Case) -> tuple[bool, int]:
            return any(not cell.worker and not cell.traits.compiled for cell in case.live()), case.work.size_class

        for case in sorted(self.cases, key=cost):
            if time.monotonic() > self.deadline:
                return
            for cell in case.live():
                if cell.traits.compiled and not cell.worker:
                    cell.failure = Failure("not compiled within the time budget", "out of time")
                cell.worker = cell.worker or self._ready_worker()
            light = [cell for cell in case.live() if not cell.traits.bulky]
            self._measure_together(case, light)
            for cell in light:
                if cell.failure and cell.failure.status == "out of memory":
                    cell.isolate()
            for cell in (cell for cell in case.live() if cell.traits.bulky):
                self._measure_together(case, [cell])
            yield case

    def _measure_together(self, case: Case, cells: list[Cell]) -> None:
        while not self._measure(case, [cell for cell in cells if not cell.failure]):
            pass  # One cell killed its worker, so the others start again.
        with case.spending("release"):
            list(self.pool.threads.map(self.release, {cell.worker for cell in cells}))

    def _measure(self, case: Case, cells: list[Cell]) -> bool:
        """Check, warm up and time the cells in turns. False means that a worker was lost."""
        plans: dict[Cell, tuple[int, int]] = {}

        def load(worker: Worker | None) -> None:
            with suppress(Failure):  # Opening a cell raises the same error, which is recorded then.
                case.cost = self.ask(worker, "load", case.work)

        def attempt(action: Callable[[Cell], None], cell: Cell) -> bool:
            try:
                if not cell.failure:
                    with case.spending(f"{action.__name__} {cell.name}"):
                        action(cell)
            except Failure as failure:
                cell.failure = failure
                return not failure.fatal
            return True

        def check(cell: Cell) -> None:
            cell.check = cell.check or self.ask(cell.worker, "check", case.work, cell.name)
            if cell.name == OURS and not clock.ON_GPU:
                raise Failure("checked in Triton's interpreter, not timed", "interpreted")

        def first_calls(cell: Cell) -> None:
            # A graphed peer has a graph for each batch, which no program would capture for a single use.
            if case.work.varies and not cell.traits.graphed and not cell.traits.bulky:
                seconds = OUR_FIRST_SECONDS if cell.name.startswith(OURS) and clock.ON_GPU else 2 * self.box
                cell.first = self.ask(cell.worker, "first_calls", case.work, cell.name, seconds)

        def warm(cell: Cell) -> None:
            cell.peak, estimate = self.ask(cell.worker, "open", case.work, cell.name, self.box / 4)
            samples, passes = schedule(estimate * case.stride, self.box)
            plans[cell] = samples, passes * case.stride
            cell.samples = [estimate] if estimate * case.stride >= SAMPLE_SECONDS else []

        def sample(cell: Cell) -> None:
            samples, calls = plans[cell]
            while len(cell.samples) < samples:
                seconds = self.ask(cell.worker, "sample", cell.name, calls)
                if seconds * calls >= SAMPLE_SECONDS:
                    return cell.samples.append(seconds)
                calls = schedule(0.9 * seconds * case.stride, self.box)[1] * case.stride  # The estimate was too high.
                plans[cell] = samples, calls

        with case.spending("load"):
            list(self.pool.threads.map(load, {cell.worker for cell in cells}))
        # Graphs are captured first, because a capture empties the allocator's cache that the others have warmed.
        cells = sorted(cells, key=lambda cell: not cell.traits.graphed)
        actions = [check, first_calls, warm, *[sample] * ROUNDS]
        return all(attempt(action, cell) for action in actions for cell in cells)

    def trace(self, cases: list[Case]) -> Iterator[Case]:
        """Stage three, on timed models: how long we, the default and the best peer keep the device busy.

        It comes last, because the profiler slows the launches of a process that has used it.
        """
        for case in (case for case in cases if case.work.size_class):
            timed = {cell: statistics.median(cell.samples) for cell in case.live() if cell.is_right}
            peers = [cell for cell in timed if not cell.name.startswith(OURS)]
            best = min(peers, key=timed.__getitem__, default=None)
            for cell, seconds in timed.items():
                if time.monotonic() > self.deadline:
                    return
                if seconds < TRACE_BELOW and (cell is best or cell.name == "default" or cell not in peers):
                    with suppress(Failure):  # The time stands without it.
                        self.ask(cell.worker, "open", case.work, cell.name, self.box / 4)
                        cell.busy = self.ask(cell.worker, "busy_seconds", cell.name, case.stride)
                    self.release(cell.worker)
            yield case


def records(case: Case, ceilings: dict[str, float]) -> Iterator[dict[str, Any]]:
    """A finished case as entries of the results file. Those with a `status` have no valid time."""
    cost = case.cost
    for cell in case.cells:
        entry: dict[str, Any] = {"workload": case.workload, "case": case.work.label, "provider": cell.name}
        entry |= case.tags
        if cell.check and math.isfinite(cell.check.error):
            entry["error"] = cell.check.error
        if cell.check and cell.check.fault:
            rejected = {"rejected_ms": 1e3 * statistics.median(cell.samples)} if cell.samples else {}
            yield entry | {"status": "wrong", "reason": cell.check.fault} | rejected
        elif cell.failure:
            if cell.failure.status != "redundant":
                yield entry | {"status": cell.failure.status, "reason": cell.failure.reason}
        else:
            seconds = statistics.median(cell.samples)
            entry |= {"median_ms": 1e3 * seconds, "tokens_per_s": cost.tokens / seconds, "peak_bytes": cell.peak}
            entry |= {"min_ms": 1e3 * min(cell.samples), "max_ms": 1e3 * max(cell.samples)}
            entry |= {"samples": len(cell.samples), "flops_per_s": cost.flops / seconds}
            if cell.first:
                entry |= {"first_calls": cell.first[0], "first_ms": 1e3 * cell.first[1]}
            if cell.busy:
                entry["busy_ms"] = 1e3 * cell.busy
            if ceilings:
                # Float32 accuracy costs three half-precision products on tensor cores.
                rate = ceilings["matmul_flops_per_s"] / (3 if case.work.dtype == "fp32" else 1)
                entry["ceiling_share"] = max(cost.flops / rate, cost.bytes / ceilings["copy_bytes_per_s"]) / seconds
            yield entry
