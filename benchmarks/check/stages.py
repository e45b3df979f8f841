"""Runs the chosen stages in order, each in rounds, and keeps the record of what has passed."""

import time
from typing import Any, Protocol

import typer

from fusedformer.benchmarks import runner, tables
from fusedformer.benchmarks.check import kernel_cache
from fusedformer.benchmarks.check.measuring import Profiles, Scoreboard, Tune, compile_ahead
from fusedformer.benchmarks.check.run import ROUND_SECONDS, Run, Status, distinct
from fusedformer.benchmarks.check.testing import Tests
from fusedformer.benchmarks.harness.clock import ON_GPU

SHOWN = 20  # failures of a stage. The record has them all
SHORTEST_ROUND = 60  # In fewer seconds, a further round would only start its processes.


class Stage(Protocol):
    def work(self) -> None:
        """Go on from the files in the run's folder, until the round ends or nothing is left."""

    def status(self) -> Status: ...


def prepare(run: Run, names: list[str], tests: Tests, keys: list[str], workloads: list[str]) -> dict[str, Stage]:
    """Bad arguments raise ValueError here, before any stage runs."""
    scoreboard = Scoreboard(run, workloads)
    stages: dict[str, Stage] = {"tests": tests, "scoreboard": scoreboard, "profiles": Profiles(run, scoreboard)}
    if "tune" in names:
        stages["tune"] = Tune(run, keys)
    return {name: stages[name] for name in names}


def _finish(name: str, stage: Stage, run: Run, record: dict[str, Any], end: float) -> Status:
    """Work in rounds until nothing is left, the time is up, or a round gets no further."""
    status, shortest = stage.status(), 0
    commits = record["stages"].get(name, {}).get("commits", [])
    while status.left and end - time.monotonic() > shortest:
        run.deadline, before, shortest = min(end, time.monotonic() + ROUND_SECONDS), status, SHORTEST_ROUND
        stage.work()
        status, commits = stage.status(), distinct([*commits, run.commit])
        record["stages"][name] = {"state": status.state} | status._asdict() | {"commits": status.commits or commits}
        run.save(record)
        runner.say(f"{name}: {status.done} done, {status.left} left, {len(status.failures)} failed")
        if status.done <= before.done:
            break
    return status._replace(commits=status.commits or commits)


def _conclude(statuses: dict[str, Status], run: Run) -> None:
    """Exit with 1 after a failure, and with 3 if only time was lacking."""
    for name, status in statuses.items():
        for failure in status.failures[:SHOWN]:
            runner.say(f"FAILED {name}: {failure}")
    lines = [
        [name, each.state, *map(str, (each.done, each.left, len(each.failures))), " ".join(each.commits)]
        for name, each in statuses.items()
    ]
    runner.console.print("", tables.Table(["stage", "state", "done", "left", "failed", "commits"], lines), "", sep="\n")
    runner.say(f"Every command's output is in {run.log}.")
    states = {status.state for status in statuses.values()}
    if any(status.left for status in statuses.values()):
        runner.say("The same command goes on from here.")
    if states != {"passed"}:
        raise typer.Exit(1 if "failed" in states else 3)


def check(stages: dict[str, Stage], run: Run, record: dict[str, Any], end: float) -> None:
    """A failure in one stage does not stop the next."""
    if not ON_GPU:
        runner.say("No GPU: this is a rehearsal. It shows nothing about the kernels on a GPU.", "yellow")
    run.save(record)
    kernel_cache.relocate(run.kernels)
    with run.stopping():
        statuses = {name: _finish(name, stage, run, record, end) for name, stage in stages.items()}
    if isinstance(scoreboard := stages.get("scoreboard"), Scoreboard) and scoreboard.results().rows:
        runner.console.print("", tables.workloads_table(scoreboard.results()), sep="\n")
    _conclude(statuses, run)


def only_compile(run: Run, workloads: list[str], keys: list[str], end: float) -> None:
    run.kernels.mkdir(parents=True, exist_ok=True)
    run.folder, run.deadline = run.kernels, end
    kernel_cache.relocate(run.kernels)
    with run.stopping():
        status = compile_ahead(run, workloads, keys)
    _conclude({"compile": status}, run)
