"""Picks each key's tile: compile every candidate, time those that are sound, re-time the best, check the winner."""

import json
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import import_module
from itertools import groupby
from typing import Any, Protocol

from fusedformer.benchmarks.tuning.compiler import Built, Compiler, Planned
from fusedformer.benchmarks.tuning.table import TableFile
from fusedformer.benchmarks.tuning.trials import Fields, JobName, Trial, Winners
from fusedformer.benchmarks.workers import Failure
from fusedformer.kernels.runtime.device import Target

FINALISTS, FINAL_ROUNDS = 3, 3
FIRST_MS, FINAL_MS = 2.0, 5.0  # Each timing replays the launches for this long.


class Lab(Protocol):
    """Where candidates run. Both calls may raise `Failure`."""

    @property
    def name(self) -> str: ...

    def time_ms(self, candidate: Trial, kernels: set[str], budget_ms: float) -> float: ...

    def disagreement(self, candidate: Trial) -> str: ...


@dataclass
class Candidate:
    fields: Fields
    current: bool = False  # what runs today, so it is timed even if it spills
    dropped: str = ""  # why it is out of the contest
    plans: dict[JobName, list[Planned]] = field(default_factory=dict)
    builds: list[Future[Built]] = field(default_factory=list)
    times: dict[JobName, float] = field(default_factory=dict)  # ms

    @property
    def ms(self) -> float:
        return statistics.geometric_mean(self.times.values())


@dataclass
class Contest:
    """The search for one table key: its candidate tiles, and the jobs on which they are timed."""

    key: str
    jobs: list[JobName]
    candidates: list[Candidate]
    wave: int
    settled: Winners = ()  # the winners of earlier waves
    kernels: set[str] = field(default_factory=set)  # those that some candidate changes; only they are timed
    failed_jobs: dict[str, str] = field(default_factory=dict)

    @property
    def current(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.current)

    @property
    def standing(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.dropped]


def _fields(tile: dict[str, Any]) -> Fields:
    return tuple((name, value) for name, value in tile.items() if value is not None)  # TOML has no None


def contests(modules: dict[str, str], patterns: list[str], table: TableFile) -> list[Contest]:
    """The keys that `patterns` choose, by wave and then in that order. A pattern is a family in `modules` or a glob."""
    found: dict[str, tuple[str, list[JobName], list[Fields]]] = {}
    for family, module in modules.items():
        for position, job in enumerate(import_module(module).JOBS):
            for key, tiles in job.candidates.items():
                _, jobs, listed = found.setdefault(key, (family, [], []))
                jobs.append(JobName(module, position))
                listed.extend(map(_fields, tiles))
    chosen: dict[str, Contest] = {}
    for pattern in patterns or ["*"]:
        keys = [key for key, (family, _, _) in found.items() if pattern == family or fnmatchcase(key, pattern)]
        if not keys:
            raise ValueError(f"{pattern!r} matches no family ({', '.join(modules)}) and no key: {', '.join(found)}")
        for key in keys:
            _, jobs, listed = found[key]
            current = _fields(table.get(key))
            candidates = [Candidate(tile, tile == current) for tile in dict.fromkeys([*listed, current, ()])]
            chosen.setdefault(key, Contest(key, jobs, candidates, jobs[0].load().wave(key)))
    return sorted(chosen.values(), key=lambda contest: contest.wave)


@dataclass
class Tuner:
    arch: int
    compiler: Compiler
    max_spill: int
    log: Callable[[str], object]  # takes one line of JSON
    remaining: Callable[[], float]  # seconds; raises TimeoutError when there are none
    winners: dict[str, Fields] = field(default_factory=dict)

    def compiled(self, contests: list[Contest]) -> Iterator[Contest]:
        """Each contest once its candidates are compiled and the unsound ones dropped. Later ones compile meanwhile."""
        for _, group in groupby(contests, key=lambda contest: contest.wave):
            wave, settled = list(group), tuple(self.winners.items())
            for contest in wave:
                contest.settled = settled
            plans = [[self._plan(contest, each) for each in contest.candidates] for contest in wave]
            for contest, futures in zip(wave, plans, strict=True):
                self._start_builds(contest, futures)
            for contest in wave:
                for candidate in contest.standing:
                    self._inspect(contest, candidate)
                yield contest

    def decide(self, contest: Contest, lab: Lab) -> Candidate | None:
        """The fastest candidate whose values are right, if any ran."""
        self._time(contest, contest.standing, lab, FIRST_MS, rounds=1)
        while contest.standing:
            ranked = sorted(contest.standing, key=lambda candidate: candidate.ms)
            finalists = [each for rank, each in enumerate(ranked) if rank < FINALISTS or each.current]
            self._time(contest, finalists, lab, FINAL_MS, FINAL_ROUNDS)
            best = min((each for each in finalists if not each.dropped), key=lambda each: each.ms, default=None)
            if best is not None and self._is_right(contest, best, lab):
                self._note(contest, best, "won", ms=best.ms)
                self.winners[contest.key] = best.fields
                return best
        return None

    def _trial(self, contest: Contest, job: JobName, candidate: Candidate) -> Trial:
        return Trial(job, contest.key, candidate.fields, self.arch, contest.settled)

    def _plan(self, contest: Contest, candidate: Candidate) -> dict[JobName, Future[list[Planned]]]:
        return {job: self.compiler.plan(self._trial(contest, job, candidate)) for job in contest.jobs}

    def _note(self, contest: Contest, candidate: Candidate, event: str, **details: Any) -> None:
        self.log(json.dumps({"key": contest.key, "tile": dict(candidate.fields), "event": event, **details}))

    def _drop(self, contest: Contest, candidate: Candidate, reason: str) -> None:
        candidate.dropped = reason
        self._note(contest, candidate, "dropped", reason=reason)

    def _settle(self, contest: Contest, job: JobName, errors: list[tuple[Candidate, str]], tried: int) -> None:
        """Drop the tiles that failed. If all did, the one in use too, drop the job instead."""
        if len(errors) == tried and len(contest.jobs) > 1 and not contest.current.dropped:
            contest.jobs.remove(job)
            for candidate in contest.candidates:
                candidate.times.pop(job, None)
            contest.failed_jobs[job.load().name] = errors[0][1]
            self._note(contest, contest.current, "job failed", job=job.load().name, reason=errors[0][1])
        else:
            for candidate, error in errors:
                self._drop(contest, candidate, f"failed: {job.load().name}: {error}")

    def _start_builds(self, contest: Contest, plans: list[dict[JobName, Future[list[Planned]]]]) -> None:
        for job in list(contest.jobs):
            errors, tried = [], len(contest.standing)
            for candidate, futures in zip(contest.candidates, plans, strict=True):
                try:
                    if not candidate.dropped:
                        candidate.plans[job] = futures[job].result(self.remaining())
                except Failure as failure:
                    errors.append((candidate, str(failure)))
            self._settle(contest, job, errors, tried)

        distinct: dict[tuple[Planned, ...], Candidate] = {}
        planned = len(contest.standing)
        for candidate in contest.standing:
            twin = distinct.setdefault(tuple(each for job in contest.jobs for each in candidate.plans[job]), candidate)
            if twin is not candidate:
                twin.current, candidate.current = twin.current or candidate.current, False
                self._drop(contest, candidate, f"duplicate: {dict(twin.fields)}")
        if len(distinct) == 1 < planned:  # The tiles all give the same launches, so there is nothing to compare.
            self._drop(contest, contest.standing[0], "unused: no tile changes a launch")
        launch_sets = [set(launches) for launches in distinct]
        common = set.intersection(*launch_sets) if len(launch_sets) > 1 else set()
        contest.kernels = {each.kernel for launches in launch_sets for each in launches - common}

        for candidate in contest.standing:
            for job in contest.jobs:
                source, plan = self._trial(contest, job, candidate), candidate.plans[job]
                if candidate.current:
                    self.compiler.build(source, plan)  # the job's other kernels run too
                candidate.builds += self.compiler.build(source, plan, contest.kernels)

    def _inspect(self, contest: Contest, candidate: Candidate) -> None:
        try:
            built = [future.result(self.remaining()).resources for future in dict.fromkeys(candidate.builds)]
        except Failure as failure:
            return self._drop(contest, candidate, f"failed: {failure}")
        self._note(contest, candidate, "compiled", kernels=[each._asdict() for each in built])
        shared = max((each.shared_bytes for each in built), default=0)
        spill = max((each.spill_bytes for each in built), default=0)
        if shared > Target.of(self.arch).shared_bytes:
            self._drop(contest, candidate, f"too large: {shared} bytes of shared memory")
        elif spill > self.max_spill and not candidate.current:
            self._drop(contest, candidate, f"spills: {spill} bytes")
        elif any(each.serialized_wgmma for each in built) and not candidate.current:
            self._drop(contest, candidate, "serialized: the assembler waits for each tensor-core instruction")

    def _time(self, contest: Contest, candidates: list[Candidate], lab: Lab, budget_ms: float, rounds: int) -> None:
        for job in list(contest.jobs):
            samples: list[tuple[Candidate, list[float]]] = [(each, []) for each in candidates if not each.dropped]
            errors: list[tuple[Candidate, str]] = []
            for turn in range(rounds):
                for candidate, times in samples:
                    if len(times) == turn:  # otherwise it failed in an earlier round
                        self.remaining()
                        try:
                            times.append(lab.time_ms(self._trial(contest, job, candidate), contest.kernels, budget_ms))
                        except Failure as failure:
                            errors.append((candidate, str(failure)))
                        else:
                            event = "timed" if rounds == 1 else "retimed"
                            self._note(contest, candidate, event, job=job.load().name, ms=times[-1])
            self._settle(contest, job, errors, len(samples))
            for candidate, times in samples:
                if len(times) == rounds and job in contest.jobs:
                    candidate.times[job] = statistics.median(times)

    def _is_right(self, contest: Contest, candidate: Candidate, lab: Lab) -> bool:
        for job in contest.jobs:
            try:
                complaint = lab.disagreement(self._trial(contest, job, candidate))
            except Failure as failure:
                complaint = str(failure)
            if complaint:
                self._drop(contest, candidate, f"wrong: {job.load().name}: {complaint}")
                return False
        return True
