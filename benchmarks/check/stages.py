"""Shares the time between the chosen stages, runs each in rounds, and keeps the record of what has passed."""

import math
import re
import time
from typing import Any, Protocol

import typer

from fusedformer.benchmarks import runner, tables
from fusedformer.benchmarks.check import kernel_cache, switches
from fusedformer.benchmarks.check.measuring import Profiles, Scoreboard, Tune, compile_ahead, restore_winners
from fusedformer.benchmarks.check.run import OPTIONAL, ROUND_SECONDS, Run, Status, distinct, read_lines
from fusedformer.benchmarks.check.testing import Tests
from fusedformer.benchmarks.harness.clock import DEVICE, ON_GPU
from fusedformer.kernels.runtime.device import target
from fusedformer.kernels.runtime.tuned import table_path

SHOWN = 20  # failures of a stage. The record has them all


class Stage(Protocol):
    """Each does its most telling work first."""

    # Over all commands, a stage gets this many seconds before any gets more. Together they make three rounds.
    share: float
    shortest: float  # In fewer seconds, a round would hardly get past starting its processes.

    def work(self) -> None:
        """Go on from the files in the run's folder, until the round ends or nothing is left."""

    def status(self) -> Status | None:
        """None if it has to work before it can tell."""


def prepare(run: Run, names: list[str], tests: Tests, keys: list[str], workloads: list[str]) -> dict[str, Stage]:
    """Bad arguments raise ValueError here, before any stage runs."""
    scoreboard = Scoreboard(run, workloads)
    stages: dict[str, Stage] = {"tests": tests, "scoreboard": scoreboard, "profiles": Profiles(run, scoreboard)}
    if "tune" in names:
        stages["tune"] = Tune(run, keys)
    return {name: stages[name] for name in names}


class Schedule:
    """The rounds of one command, which stops at `end`."""

    def __init__(self, run: Run, record: dict[str, Any], end: float) -> None:
        self._run, self._record, self._end = run, record, end
        self._worked, self._stuck = False, set[str]()

    def follow(self, stages: dict[str, Stage]) -> dict[str, Status]:
        for name, stage in stages.items() if len(stages) > 1 else ():
            if self._held(name)["left"]:  # What has only failed is not repeated ahead of what has never run.
                self._work(name, stage, stage.share)
        for name, stage in stages.items():
            self._work(name, stage, math.inf)
        return {name: self._status(name, stage) for name, stage in stages.items()}

    def _held(self, name: str) -> dict[str, Any]:
        return Status(0, 1, [], [])._asdict() | {"seconds": 0} | self._record["stages"].get(name, {})

    def _status(self, name: str, stage: Stage) -> Status:
        held = Status(*map(self._held(name).get, Status._fields))  # type: ignore[arg-type]
        status = stage.status() or held
        return status._replace(commits=status.commits or held.commits)

    def _work(self, name: str, stage: Stage, limit: float) -> None:
        """Until nothing is left, the command's time or the stage's `limit` is up, or a round gets no further."""
        while name not in self._stuck and (before := stage.status() or Status(0, 1, [], [])).left:
            began, held = time.monotonic(), self._held(name)
            allowed, left = limit - held["seconds"], self._end - began
            if allowed < stage.shortest or left < (stage.shortest if self._worked else 0):
                return
            self._run.deadline, self._worked = began + min(allowed, left, ROUND_SECONDS), True
            try:
                stage.work()
            finally:  # Ctrl-C loses no results, so the record counts them too.
                status = self._status(name, stage)
                entry = {"state": status.state, "seconds": held["seconds"] + round(time.monotonic() - began)}
                commits = distinct([*status.commits, self._run.commit])
                self._record["stages"][name] = entry | status._replace(commits=commits)._asdict()
                self._record["switches"] = switches.verdicts(read_lines(self._run.folder / "tune.jsonl"))
                self._run.save(self._record)
            runner.say(f"{name}: {status.done} done, {status.left} left, {len(status.failures)} failed")
            if status.done <= before.done:
                self._stuck.add(name)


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
    scoreboard = stages.get("scoreboard")
    if missing := [name for name in OPTIONAL if name not in record["versions"]]:
        runner.say(f"Not installed, so their tests and peers will not run: {', '.join(missing)}.", "yellow")
    for name, package in scoreboard.left_out.items() if isinstance(scoreboard, Scoreboard) else ():
        runner.say(f"{name} is left out until {package} is installed.", "yellow")
    run.save(record)
    kernel_cache.relocate(run.kernels)
    if ON_GPU and (gpu := target(DEVICE)):
        restore_winners(run.folder / "tune.jsonl", table_path(gpu.arch))
    with run.stopping():
        statuses = Schedule(run, record, end).follow(stages)
    if record.get("switches"):
        runner.console.print("", switches.table(record["switches"]), sep="\n")
    if isinstance(scoreboard, Scoreboard) and scoreboard.results().rows:
        runner.console.print("", tables.workloads_table(scoreboard.results()), sep="\n")
    log = run.log.read_text(errors="replace") if run.log.exists() else ""
    for warning in distinct(re.findall(r"(?m)^Warning: .*", log))[:SHOWN]:
        runner.say(warning, "yellow")
    _conclude(statuses, run)


def only_compile(run: Run, workloads: list[str], keys: list[str], end: float) -> None:
    run.kernels.mkdir(parents=True, exist_ok=True)
    run.folder, run.deadline = run.kernels, end
    kernel_cache.relocate(run.kernels)
    with run.stopping():
        status = compile_ahead(run, workloads, keys)
    _conclude({"compile": status}, run)
