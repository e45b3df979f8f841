"""One run of the tuner: its processes, its clock, its files and what it prints."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track

from fusedformer.benchmarks import files
from fusedformer.benchmarks.tuning import trials
from fusedformer.benchmarks.tuning.compiler import Compiler
from fusedformer.benchmarks.tuning.table import TableFile, is_table
from fusedformer.benchmarks.tuning.trials import Trial
from fusedformer.benchmarks.tuning.tuner import Candidate, Contest, Lab, Tuner, contests
from fusedformer.benchmarks.workers import WorkerPool
from fusedformer.kernels.runtime.device import target
from fusedformer.kernels.runtime.tuned import table_path

FAMILIES = ("attention", "feedforward", "norm")
DEFAULT_ARCH = 90  # Without a GPU, the candidates are compiled for this architecture.
START_SECONDS = 120
RUN_SECONDS = 30  # A candidate that takes longer has deadlocked.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class GpuLab:
    """The one process that uses the GPU. A candidate that corrupts its CUDA context costs a restart, no more."""

    def __init__(self) -> None:
        self._pool = WorkerPool(1, "spawn", trials.recover)
        self._started = self._pool.submit(trials.warm_up, timeout=START_SECONDS)

    @property
    def name(self) -> str:
        return self._started.result()

    def time_ms(self, candidate: Trial, kernels: set[str], budget_ms: float) -> float:
        self._started.result()
        return self._pool.submit(trials.time_ms, candidate, kernels, budget_ms, timeout=RUN_SECONDS).result()

    def disagreement(self, candidate: Trial) -> str:
        return self._pool.submit(trials.disagreement, candidate, "cuda", timeout=RUN_SECONDS).result()

    def close(self) -> None:
        self._pool.close()


def countdown(seconds: float) -> Callable[[], float]:
    deadline = time.monotonic() + seconds

    def remaining() -> float:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return min(left, 86_400)  # `Future.result` does not accept an infinite timeout.

    return remaining


def _summary(contest: Contest) -> str:
    counts = Counter(each.dropped.split(":")[0] or "sound" for each in contest.candidates)
    lines = [f"{contest.key}: " + ", ".join(f"{count} {state}" for state, count in counts.items())]
    lines += [f"  job {name} failed: {reason}" for name, reason in contest.failed_jobs.items()]
    faults = {each.dropped: each for each in contest.candidates if each.dropped.startswith(("wrong", "failed"))}
    return "\n".join(lines + [f"  {dict(each.fields)} {reason}" for reason, each in faults.items()])


def _timing(candidate: Candidate) -> str:
    return f"{candidate.ms * 1000:.1f} us"


def tune(contests: list[Contest], tuner: Tuner, lab: Lab | None, table: TableFile) -> int:
    """Save each key's winner as soon as it is known, and return how many keys were finished in time."""
    finished = 0
    try:
        for contest in track(tuner.compiled(contests), "Tuning", total=len(contests), console=console):
            winner = None if lab is None else tuner.decide(contest, lab)
            console.print(_summary(contest))
            ending: dict[str, Any] = {"tile": None}
            if lab is not None and winner is not None:
                comment = f"{lab.name}: {_timing(winner)}"
                ending = {"tile": dict(winner.fields), "comment": comment, "replaced": table.get(contest.key)}
                table.put(contest.key, ending["tile"], comment)
                before = "" if contest.current.dropped else f" (the tile in use takes {_timing(contest.current)})"
                console.print(f"  -> {dict(winner.fields) or 'the default'}: {_timing(winner)}{before}")
            tuner.log(json.dumps({"key": contest.key, "event": "finished"} | ending))
            finished += 1
    except TimeoutError:
        console.print("Out of time. Not tuned: " + " ".join(contest.key for contest in contests[finished:]))
    return finished


class Plan(NamedTuple):
    contests: list[Contest]
    table: TableFile
    arch: int
    on_gpu: bool


def plan(patterns: list[str], log: Path | None, out: Path | None) -> Plan:
    """Choose the keys and check the files. Bad arguments raise ValueError or OSError."""
    gpu = target(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    arch = DEFAULT_ARCH if gpu is None else gpu.arch
    if log:
        files.check_output(log, "a tuning log", lambda held: "event" in json.loads(held.splitlines()[0]))
    if out or gpu is not None:
        files.check_output(out or table_path(arch), "a tile table", is_table)
    table = TableFile(table_path(arch), out or table_path(arch))
    named = {pattern.split(".")[0] for pattern in patterns or ["*"]}
    families = sorted(named) if named <= set(FAMILIES) else FAMILIES
    chosen = contests({name: f"{__package__}.{name}" for name in families}, patterns, table)
    return Plan(chosen, table, arch, gpu is not None)


def run(plan: Plan, max_spill: int, log: Path | None, seconds: float | None) -> None:
    remaining = countdown(math.inf if seconds is None else seconds)
    with ExitStack() as stack:
        lab = stack.enter_context(closing(GpuLab())) if plan.on_gpu else None
        compiler = stack.enter_context(Compiler())
        file = stack.enter_context(open(log or os.devnull, "a", buffering=1))
        tuner = Tuner(plan.arch, compiler, max_spill, lambda line: print(line, file=file), remaining)
        finished = tune(plan.contests, tuner, lab, plan.table)
    if plan.on_gpu:
        console.print(f"Finished {finished} of {len(plan.contests)} keys. The table is {plan.table.path}")
    else:
        console.print(f"No GPU: the candidates were only compiled, for sm_{plan.arch}. Nothing was timed or written.")
