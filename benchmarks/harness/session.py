"""One run in two stages: compile and check everything in parallel, then time one case at a time on an idle machine.

A provider is timed by the process that compiled it, because tracing and cuDNN's plans are not kept on disk.
"""

import itertools
import math
import os
import queue
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.station import Check
from fusedformer.benchmarks.harness.worker import Failure, Worker
from fusedformer.benchmarks.workloads.work import OURS, Cost, Provider, Work

ROUNDS = 5
COMPILE_SHARE = 0.55  # of a time budget; no compilation starts later
PATIENCE = 240  # seconds that one request may take, compilation included
GRACE = 15  # seconds that a request may run past the end of its stage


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


@dataclass(eq=False)
class Case:
    workload: str
    work: Work
    cells: list[Cell]
    cost: Cost = field(default_factory=lambda: Cost(0))
    tags: dict[str, Any] = field(default_factory=dict)  # further keys for its entries in the results file

    @classmethod
    def of(cls, workload: str, work: Work, wanted: Callable[[str, Provider], bool]) -> "Case":
        providers = work.providers(clock.ON_GPU).items()
        return cls(workload, work, [Cell(name, traits) for name, traits in providers if wanted(name, traits)])

    def units(self) -> list[list[Cell]]:
        """The cells that share a process: all the eager ones, and each compiled one with its graphed twin."""
        units: dict[str, list[Cell]] = {}
        for cell in self.cells:
            units.setdefault(cell.name.removesuffix("-graphs") if cell.traits.compiled else "", []).append(cell)
        return list(units.values())

    def live(self) -> list[Cell]:
        return [cell for cell in self.cells if not cell.failure]


def default_workers() -> int:
    """One for each core, as long as each has 5 GB of the GPU."""
    if not clock.ON_GPU:
        return 1
    return max(1, min(os.cpu_count() or 1, int(torch.cuda.get_device_properties(0).total_memory / 5e9)))


def schedule(estimate: float, box: float) -> tuple[int, int]:
    """Samples, and calls in each, that fill about `box` seconds. Slow calls get two samples, very slow ones one."""
    samples = max(2 if estimate < 5 * box else 1, min(ROUNDS, int(2 * box / estimate)))
    return samples, max(1, round(box / ROUNDS / estimate))


class Session:
    def __init__(self, cases: list[Case], workers: int, seconds: float, box: float) -> None:
        """`seconds` bounds the run, and `box` the timing of one cell."""
        self.cases, self.box = cases, box
        self.start, self.seconds = time.monotonic(), seconds
        self.deadline = self.start + COMPILE_SHARE * seconds
        self.workers = [Worker() for _ in range(min(workers, sum(len(case.units()) for case in cases)))]
        self.threads = ThreadPoolExecutor(len(self.workers))

    def close(self) -> None:
        self.deadline = 0
        for worker in self.workers:
            worker.close()
        self.threads.shutdown()

    def ask(self, worker: Worker | None, method: str, *args: Any) -> Any:
        assert worker is not None
        return worker.ask(method, *args, timeout=min(PATIENCE, max(self.deadline - time.monotonic(), 0) + GRACE))

    def release(self, worker: Worker) -> None:
        if worker.answers:  # one that is starting again holds nothing
            with suppress(Failure):
                self.ask(worker, "release")

    def prepare(self, done: Callable[[Case, list[Cell], float], None]) -> None:
        """Stage one. Reports each finished unit, with the seconds that it took."""

        def urgency(job: tuple[Case, list[Cell]]) -> int:  # long compilations first, so that they end with the rest
            case, unit = job
            return 1 if not unit[0].traits.compiled else 0 if case.work.slow_to_compile else 2

        # Take the rows in turn: neighbours in a row would compile the same kernels at the same time.
        rows = [list(cases) for _, cases in itertools.groupby(self.cases, lambda case: case.workload)]
        mixed = filter(None, itertools.chain(*itertools.zip_longest(*rows)))
        jobs: queue.SimpleQueue[tuple[Case, list[Cell]]] = queue.SimpleQueue()
        for job in sorted(((case, unit) for case in mixed for unit in case.units()), key=urgency):
            jobs.put(job)

        def serve(worker: Worker) -> None:
            with suppress(queue.Empty):
                while time.monotonic() < self.deadline:
                    case, unit = jobs.get_nowait()
                    began = time.monotonic()
                    for cell in unit:
                        cell.worker = worker
                        if not cell.traits.bulky:
                            self._check_beside_others(case, cell)
                        if cell.failure and cell.failure.status == "out of time":
                            break
                    self.release(worker)
                    done(case, unit, time.monotonic() - began)

        list(self.threads.map(serve, self.workers))
        self.deadline = self.start + self.seconds

    def _check_beside_others(self, case: Case, cell: Cell) -> None:
        for _ in range(3):
            try:
                cell.check = self.ask(cell.worker, "check", case.work, cell.name)
                return
            except Failure as failure:
                if failure.status != "out of memory":
                    cell.failure = failure
                    return
                time.sleep(1)  # the others' memory may be the cause; stage two has the last word

    def machine(self) -> dict[str, Any]:
        """The device and its ceilings. Call it between the stages."""
        worker = max(self.workers, key=lambda worker: worker.answers)  # not one that is starting again
        about = self.ask(worker, "machine")
        self.release(worker)
        return about

    def measure(self) -> Iterator[Case]:
        """Stage two. Yields each case as it is finished, until the time is up."""
        for case in sorted(
            self.cases, key=lambda case: not any(c.worker and not c.traits.compiled for c in case.cells)
        ):
            if time.monotonic() > self.deadline:
                return
            for cell in case.live():
                if cell.traits.compiled and not cell.worker:
                    cell.failure = Failure("out of time", "not compiled within the time budget")
                cell.worker = cell.worker or self.workers[0]
            workers = {cell.worker for cell in case.live() if cell.worker}
            while not self._measure(case):
                pass  # a worker was lost with one cell; start again without that cell
            list(self.threads.map(self.release, workers))
            yield case

    def _measure(self, case: Case) -> bool:
        def load(worker: Worker | None) -> None:
            with suppress(Failure):  # it fails again when a cell is opened, and becomes that cell's reason
                case.cost = self.ask(worker, "load", case.work)

        def attempt(cell: Cell, action: Callable[[Cell], None]) -> bool:
            try:
                action(cell)
            except Failure as failure:
                cell.failure = failure
            return not (cell.failure and cell.failure.fatal)

        def open_cell(cell: Cell) -> None:
            cell.check = cell.check or self.ask(cell.worker, "check", case.work, cell.name)
            if cell.name == OURS and not clock.ON_GPU:
                raise Failure("interpreted", "checked in Triton's interpreter, not timed")
            cell.peak, estimate = self.ask(cell.worker, "open", case.work, cell.name)
            plans[cell] = schedule(estimate, self.box)
            cell.samples = [estimate] if plans[cell][0] < ROUNDS else []

        def sample(cell: Cell) -> None:
            samples, calls = plans[cell]
            if len(cell.samples) < samples:
                cell.samples.append(self.ask(cell.worker, "sample", cell.name, calls))

        plans: dict[Cell, tuple[int, int]] = {}
        list(self.threads.map(load, {cell.worker for cell in case.live()}))
        # A bulky provider opens last, when the others already hold the memory that they need.
        if not all(attempt(cell, open_cell) for cell in sorted(case.live(), key=lambda cell: cell.traits.bulky)):
            return False
        return all(attempt(cell, sample) for _ in range(ROUNDS) for cell in case.live())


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
            if ceilings:
                # Float32 accuracy costs six half-precision products on tensor cores.
                rate = ceilings["matmul_flops_per_s"] / (6 if case.work.dtype == "fp32" else 1)
                entry["ceiling_share"] = max(cost.flops / rate, cost.bytes / ceilings["copy_bytes_per_s"]) / seconds
            yield entry
