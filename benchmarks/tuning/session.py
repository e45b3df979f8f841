"""One run of the tuner: its processes, its clock, its files and what it prints."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.progress import track

from fusedformer.benchmarks.tuning import trials
from fusedformer.benchmarks.tuning.compiler import Compiler
from fusedformer.benchmarks.tuning.table import TableFile
from fusedformer.benchmarks.tuning.trials import Trial
from fusedformer.benchmarks.tuning.tuner import Candidate, Contest, Lab, Tuner
from fusedformer.benchmarks.tuning.worker import Worker

START_SECONDS = 120
RUN_SECONDS = 30  # a candidate that takes longer has deadlocked
console = Console(markup=False, highlight=False, soft_wrap=True)


class GpuLab:
    """The one process that uses the GPU. A candidate that corrupts its CUDA context costs a restart, no more."""

    def __init__(self) -> None:
        self._worker = Worker("spawn", after_error=trials.recover)
        self._started = ThreadPoolExecutor(1).submit(self._worker.run, trials.warm_up, timeout=START_SECONDS)

    @property
    def name(self) -> str:
        return self._started.result()

    def time_ms(self, candidate: Trial, kernels: set[str], budget_ms: float) -> float:
        self._started.result()
        return self._worker.run(trials.time_ms, candidate, kernels, budget_ms, timeout=RUN_SECONDS)

    def disagreement(self, candidate: Trial) -> str:
        return self._worker.run(trials.disagreement, candidate, "cuda", timeout=RUN_SECONDS)

    def close(self) -> None:
        self._worker.close()


def countdown(seconds: float) -> Callable[[], float]:
    deadline = time.monotonic() + seconds

    def remaining() -> float:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return min(left, 86_400)  # waits take no infinite timeout

    return remaining


def _summary(contest: Contest) -> str:
    counts = Counter(each.dropped.split(":")[0] or "sound" for each in contest.candidates)
    lines = [f"{contest.key}: " + ", ".join(f"{count} {state}" for state, count in counts.items())]
    lines += [f"  job {name} failed: {reason}" for name, reason in contest.failed_jobs.items()]
    faults = {each.dropped: each for each in contest.candidates if each.dropped.startswith(("wrong", "failed"))}
    return "\n".join(lines + [f"  {dict(each.fields)} {reason}" for reason, each in faults.items()])


def _timing(contest: Contest, winner: Candidate) -> str:
    before = contest.current
    return f"{winner.ms * 1000:.1f} us" + ("" if before.dropped else f", was {before.ms * 1000:.1f}")


def tune(contests: list[Contest], tuner: Tuner, lab: Lab | None, table: TableFile) -> int:
    """Save each key's winner as soon as it is known, and return how many keys were finished in time."""
    finished = 0
    try:
        for contest in track(tuner.compiled(contests), "Tuning", total=len(contests), console=console):
            winner = None if lab is None else tuner.decide(contest, lab)
            console.print(_summary(contest))
            if lab is not None and winner is not None:
                table.put(contest.key, dict(winner.fields), f"{lab.name}: {_timing(contest, winner)}")
                console.print(f"  -> {dict(winner.fields) or 'the default'}: {_timing(contest, winner)}")
            finished += 1
    except TimeoutError:
        console.print("Out of time. Not tuned: " + " ".join(contest.key for contest in contests[finished:]))
    return finished


def run(
    contests: list[Contest],
    table: TableFile,
    arch: int,
    on_gpu: bool,
    max_spill: int,
    log: Path | None,
    seconds: float | None,
) -> None:
    remaining = countdown(math.inf if seconds is None else seconds)
    with ExitStack() as stack:
        compiler = stack.enter_context(Compiler())
        lab = stack.enter_context(closing(GpuLab())) if on_gpu else None
        file = stack.enter_context(open(log or os.devnull, "a", buffering=1))
        finished = tune(
            contests, Tuner(arch, compiler, max_spill, lambda line: print(line, file=file), remaining), lab, table
        )
    if on_gpu:
        console.print(f"Finished {finished} of {len(contests)} keys. The table is {table.path}")
    else:
        console.print(f"No GPU: the candidates were only compiled, for sm_{arch}. Nothing was timed or written.")
