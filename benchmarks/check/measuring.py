"""The stages that compile, tune, time and profile. Each runs the command of that name in a process of its own."""

import functools
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from fusedformer.benchmarks import files, selection, tables
from fusedformer.benchmarks.check import kernel_cache, switches
from fusedformer.benchmarks.check.run import ROUND_SECONDS, Run, Status, distinct, read_lines
from fusedformer.benchmarks.harness.clock import ON_GPU
from fusedformer.benchmarks.harness.session import Case
from fusedformer.benchmarks.output import Output
from fusedformer.benchmarks.results_file import Results, mean_ratios
from fusedformer.benchmarks.tuning import session
from fusedformer.benchmarks.tuning.table import TableFile
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
from fusedformer.benchmarks.workloads.work import OURS
from fusedformer.kernels.runtime.tuned import table_path

BEHIND = 2  # A peer that took this many times as long as the best one, on every case of a workload, is left out.
ALWAYS = ("default", "bettertransformer")
BOX = 0.15  # three samples
WINDING_UP = 40  # seconds that `bench` takes beyond its `--seconds`, to start and to end its last requests
PROFILED_BELOW_MS = 2000  # A slower call has too many kernels for the profiler.
PROFILED_TOGETHER = 4  # `profile` holds the tensors of all its workloads at once.


def _crash(name: str, status: int | None, output: str) -> list[str]:
    last_line = output.strip().rpartition("\n")[2]
    return [f"`fusedformer {name}` exited with {status}: {last_line[:200]}"] if status else []


def restore_winners(log: Path, path: Path) -> None:
    """In a fresh copy of the checkout, the table again has the tiles that an earlier command replaced."""
    table = TableFile(path, path)
    for line in read_lines(log):
        if line.get("replaced") == table.get(line["key"]):
            table.put(line["key"], line["tile"], line["comment"])


class Tune:
    """The keys that judge an untimed switch, those that the table lacks, then the rest.

    The winners go to the package's table, where the scoreboard finds them.
    """

    share, shortest = 150.0, 60.0

    def __init__(self, run: Run, patterns: list[str]) -> None:
        self._run, self._log = run, run.folder / "tune.jsonl"
        plan = session.plan(patterns, None, None)
        self._keys, self._table = [contest.key for contest in plan.contests], table_path(plan.arch)
        self._groups = [switches.KEYS, [key for key in self._keys if not plan.table.has(key)], self._keys]
        self._earlier, self._failures = len(read_lines(self._log)), list[str]()

    def work(self) -> None:
        left = set(self._keys) - self._finished().keys()
        keys = next(chosen for group in self._groups if (chosen := [key for key in group if key in left]))
        ended = self._run.fusedformer("tune", *keys, f"--log={self._log}", f"--seconds={self._run.seconds_left:.0f}")
        self._failures = _crash("tune", *ended)
        if ON_GPU and self._table.exists():
            files.write_text(self._run.folder / self._table.name, self._table.read_text())

    def status(self) -> Status:
        finished = self._finished()
        faults = [fault for faults in finished.values() for fault in faults]
        return Status(len(finished), len(self._keys) - len(finished), self._failures + faults, [])

    def _finished(self) -> dict[str, list[str]]:
        """The keys that need no more work, with the tiles that gave wrong values and the jobs that could not run.

        A key is tuned again if it had such faults with an earlier command, or the table has lost its winner.
        """
        table, finished, faults = TableFile(self._table, self._table), {}, defaultdict(list)
        for index, line in enumerate(read_lines(self._log)):
            key = line["key"]
            if line["event"] == "job failed" or line.get("reason", "").startswith("wrong"):
                faults[key].append(f"{key} {line['tile']}: {line['reason'][:200]}")
            elif line["event"] == "finished":
                found = faults.pop(key, [])
                if (
                    key in self._keys
                    and line["tile"] in (None, table.get(key))
                    and (index >= self._earlier or not found)
                ):
                    finished[key] = found
        return finished


def compile_ahead(run: Run, workloads: list[str], keys: list[str]) -> Status:
    """Compile what the scoreboard and the tuner will launch on an H100 or H200. It uses no GPU."""
    failures, done = [], 0
    for command in ["compile", *workloads], ["tune", *keys]:
        status, output = run.fusedformer(*command, CUDA_VISIBLE_DEVICES="")
        failures += _crash(command[0], status, output)
        done += status is not None
    kernel_cache.trim(run.kernels)
    return Status(done, 2 - done, failures, [run.commit])


def far_behind(earlier: list[Results], workload: str, peer: str) -> bool:
    """Whether this peer is not worth a GPU's time. Eager attention has to have shown that it is."""
    if peer in ALWAYS or peer.startswith(OURS):
        return False
    ratios = []
    for results in earlier:
        times = {e["case"]: e["median_ms"] for e in results.rows if (e["workload"], e["provider"]) == (workload, peer)}
        bests = (standing.best for standing in results.standings().get(workload, []))
        ratios += [times[best["case"]] / best["median_ms"] for best in bests if best and best["case"] in times]
    return min(ratios) > BEHIND if ratios else peer == "plain"


class Scoreboard:
    """The first case of every workload, then half of all cases, then the rest."""

    share, shortest = 2.0 * ROUND_SECONDS, 240.0  # In less time, the peers would hardly be compiled.

    def __init__(self, run: Run, patterns: list[str]) -> None:
        self._run, self._path = run, run.folder / "scoreboard.json"
        needs = {
            name: WORKLOADS[name].cases[0].needs
            for name in selection.matching(patterns or ["*"], WORKLOADS, "workload")
        }
        # Where our own call cannot run, the peers are not worth a GPU's time.
        self.names = [name for name, package in needs.items() if not package or find_spec(package)]
        self.left_out = {name: package for name, package in needs.items() if name not in self.names}
        committed = sorted((run.root / "benchmarks" / "results").glob("*.json"))
        earlier = [Results.read(path) for path in committed if not path.stem.endswith("-scale")]
        self._is_behind = functools.cache(functools.partial(far_behind, earlier))
        self._has_started, self._failures = False, list[str]()
        self.results()  # A damaged file is refused before any stage runs.

    def results(self) -> Results:
        """Without what failed with an earlier command, so that it is tried again."""
        results = Output(self._path, resume=True).results
        stale = [] if self._has_started else [entry for entry in results.faults() if entry["workload"] in self.names]
        results.untimed = [entry for entry in results.untimed if entry not in stale]
        return results

    def work(self) -> None:
        self._keep(results := self.results())
        self._has_started = True
        parts = [(self.names, size) for size in ("first", "half", "")]
        if not results.entries:  # The first cases need two rounds, so generation waits for the second.
            parts.insert(0, ([name for name in self.names if WORKLOADS[name].cases[0].size_class < 2], "first"))
        for names, size in parts:
            if before := len(self._left(names, size)):
                options = [f"--skip={skip}" for skip in self._skips(names, size)] + [f"--{size}"] * bool(size)
                options += [f"--json={self._path}", "--resume", f"--commit={self._run.commit}"]
                options += [f"--seconds={max(1, self._run.seconds_left - WINDING_UP):.0f}", *[f"--box={BOX}"] * ON_GPU]
                status, output = self._run.fusedformer("bench", *names, *options)
                self._keep(results := self.results())
                self._failures = [] if results.faults() else _crash("bench", status, output)
                if len(self._left(names, size)) < before or self._run.seconds_left <= 0:
                    return  # Otherwise this part is stuck, and the next gets the time.

    def status(self) -> Status:
        results, left = self.results(), len(self._left(self.names, ""))
        faults = [entry for entry in results.faults() if entry["workload"] in self.names]
        failures = [f"{e['provider']} on {e['workload']}: {e['case']}: {tables.excuse(e)}" for e in faults]
        commits = distinct(entry.get("commit", "") for entry in results.entries)
        return Status(len(self._cases(self.names, "")) - left, left, self._failures + failures, commits)

    def _skips(self, names: list[str], size: str) -> list[str]:
        pairs = ((name, peer) for name, work in selection.choose_works(names, {}, [], size) for peer in work.peers())
        return [f"{name}/{peer}" for name, peer in dict.fromkeys(pairs) if self._is_behind(name, peer)]

    def _cases(self, names: list[str], size: str) -> list[Case]:
        if not names:
            return []
        works = selection.choose_works(names, {}, [], size)
        return selection.choose_providers(works, [], self._skips(names, size), False)

    def _left(self, names: list[str], size: str) -> list[Case]:
        return selection.unfinished(self._cases(names, size), self.results())

    def _keep(self, results: Results) -> None:
        """`bench` sets aside whatever would replace an earlier result. Here the later one always counts."""
        if results.device:
            results.write(self._path)
        self._path.with_name(f"{self._path.name}.partial").unlink(missing_ok=True)


class Profiles:
    """The timed workloads that miss a target, the furthest first."""

    share, shortest = 0.0, 60.0

    def __init__(self, run: Run, scoreboard: Scoreboard) -> None:
        self._run, self._scoreboard, self._folder = run, scoreboard, run.folder / "profiles"
        self._failures: dict[str, str] = {}

    def work(self) -> None:
        while (names := self._left()[:PROFILED_TOGETHER]) and self._run.seconds_left > 0:
            if self._profile(names):  # One failure loses all the workloads of a process, so each gets its own.
                for name in (name for name in names if not self._path(name).exists()):
                    if crash := self._profile([name]):
                        self._failures[name] = f"{name}: {crash[0]}"

    def status(self) -> Status:
        left = len(self._left())
        return Status(len(self._wanted()) - left, left, list(self._failures.values()), [])

    def _path(self, name: str) -> Path:
        return self._folder / name / "profile.json"

    def _profile(self, names: list[str]) -> list[str]:
        out = self._folder if names[1:] else self._folder / names[0]
        return _crash("profile", *self._run.fusedformer("profile", *names, "--quick", f"--out={out}"))

    def _wanted(self) -> list[str]:
        shares = {}
        for name, standings in self._scoreboard.results().standings().items():
            default = standings[0].default
            if name in self._scoreboard.names and default and default["median_ms"] < PROFILED_BELOW_MS:
                pairs = zip(mean_ratios(standings), WORKLOADS[name].targets, strict=True)
                shares[name] = min(ratio / target for ratio, target in pairs if ratio)
        return sorted((name for name in shares if shares[name] < 1), key=shares.__getitem__)

    def _left(self) -> list[str]:
        return [name for name in self._wanted() if name not in self._failures and not self._path(name).exists()]
