"""The stage that runs the tests, in batches that each get a process, and first those that no GPU has run."""

import json
import math
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fusedformer.benchmarks import files
from fusedformer.benchmarks.check.run import Run, Status, append, distinct, read_lines
from fusedformer.benchmarks.harness.clock import ON_GPU

KNOWN = "tests/ran_on_a_gpu.txt"  # the names of test functions. A check on a GPU adds those that pass
# These need no GPU, or do what the later stages do.
IGNORED = ("tests/compile", "tests/driver", "tests/benchmarks", "tests/test_packaging.py")
BATCH = 25  # A process takes some ten seconds to start, and a longer batch would end long after the rest.


def function_of(test: str) -> str:
    return test.partition("[")[0].rpartition("::")[2]


def batches(tests: list[str], known: set[str], workers: int) -> list[list[str]]:
    """New tests before old ones, and among either, one case of every function before the second of any."""
    firsts = {*{test.partition("[")[0]: test for test in reversed(tests)}.values()}
    ordered = sorted(tests, key=lambda test: (function_of(test) in known, test not in firsts))
    size = min(BATCH, math.ceil(len(tests) / workers) or 1)
    return [ordered[at : at + size] for at in range(0, len(ordered), size)]


class Tests:
    """A test that has passed is not run again. One that has failed gets another try with each command."""

    share, shortest = 360.0, 60.0

    def __init__(self, run: Run, paths: list[str], test_seconds: float) -> None:
        self._run, self._paths, self._test_seconds = run, paths, test_seconds
        self._journal = run.folder / "tests.jsonl"
        self._tests: list[str] | None = None
        self._uncollected: list[dict[str, Any]] = []  # files that could not be imported
        self._earlier = len(read_lines(self._journal))

    def work(self) -> None:
        if self._tests is None:
            self._collect()
        path = self._run.root / KNOWN
        known = set(path.read_text().split()) if path.exists() else set()
        with ThreadPoolExecutor(self._run.workers) as threads:
            try:
                list(threads.map(self._run_batch, batches(self._left(), known, self._run.workers)))
            except BaseException:
                self._run.stop()
                raise
        outcomes = self._outcomes()
        for test in self._tests or ():  # The others may have filled the GPU, so these get it to themselves.
            if "out of memory" in outcomes.get(test, {}).get("message", "") and self._run.seconds_left > 0:
                self._pytest([test], self._journal)
        if ON_GPU:
            ended = [(function_of(test), entry["outcome"]) for test, entry in self._outcomes().items()]
            unsettled = {*map(function_of, self._left()), *(name for name, outcome in ended if outcome == "failed")}
            known |= {name for name, outcome in ended if outcome == "passed"} - unsettled
            for copy in path, self._run.folder / path.name:
                files.write_text(copy, "".join(f"{name}\n" for name in sorted(known)))

    def status(self) -> Status | None:
        if self._tests is None:
            return None
        outcomes = self._outcomes()
        ended = [outcomes[test] for test in self._tests if test in outcomes]
        failed = [entry for entry in self._uncollected + ended if entry["outcome"] == "failed"]
        failures = [f"{entry['test']}: {_gist(entry['message'])}" for entry in failed]
        return Status(len(ended), len(self._tests) - len(ended), failures, distinct(each["commit"] for each in ended))

    def _outcomes(self) -> dict[str, dict[str, Any]]:
        """The last word on each test that has one."""
        entries = enumerate(read_lines(self._journal))
        last = {entry["test"]: (index, entry) for index, entry in entries if entry["outcome"] != "started"}
        return {
            test: entry for test, (at, entry) in last.items() if entry["outcome"] != "failed" or at >= self._earlier
        }

    def _left(self) -> list[str]:
        outcomes = self._outcomes()
        return [test for test in self._tests or () if test not in outcomes]

    def _pytest(self, arguments: list[str], journal: Path) -> tuple[int | None, str]:
        options = ["-q", "--tb=short", "--capture=sys", "-p", "no:faulthandler", "-p", "no:cacheprovider"]
        options += ["-p", f"{__package__}.journal", f"--journal={journal}", f"--commit={self._run.commit}"]
        options += [f"--test-seconds={self._test_seconds}", f"--rootdir={self._run.root}"]
        environment = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        environment["TRITON_INTERPRET"] = str(int(not ON_GPU))  # The plugin imports the package before conftest.py.
        with tempfile.TemporaryFile(buffering=0) as file:  # Other processes are writing too.
            status, output = self._run.python(["-m", "pytest", *options, *arguments], file, **environment)
        append(self._run.log, f"$ pytest {arguments[0]} ...\n{output}")
        return status, output

    def _collect(self) -> None:
        paths = self._paths or ["tests", *(f"--ignore={path}" for path in IGNORED)]
        with tempfile.TemporaryDirectory() as folder:
            journal = Path(folder, "collected")
            status, output = self._pytest(["--collect-only", "-qqq", "-m", "not download", *paths], journal)
            entries = read_lines(journal)
        if status is not None:
            self._tests = [entry["test"] for entry in entries if entry["outcome"] == "collected"]
            self._uncollected = [entry for entry in entries if entry["outcome"] != "collected"]
            if not entries:
                self._uncollected = [{"test": "no test was found", "outcome": "failed", "message": output[-3000:]}]
            for entry in self._uncollected:
                self._note(entry)

    def _run_batch(self, tests: list[str]) -> None:
        """Whenever the process dies, the test that it was running has failed, and a new one takes the rest."""
        while tests and self._run.seconds_left > 0:
            since = len(read_lines(self._journal))
            status, output = self._pytest(tests, self._journal)
            if status is None:
                return
            last = {entry["test"]: entry["outcome"] for entry in read_lines(self._journal)[since:]}
            unreached = [test for test in tests if test not in last]
            lost = tests if unreached == tests else [test for test in tests if last.get(test) == "started"]
            ending = (
                f"no end in {self._test_seconds:g} s" if "Timeout (" in output else f"its process exited with {status}"
            )
            for test in lost:
                self._note({"test": test, "outcome": "failed", "message": f"{output[-3000:]}\nE {ending}"})
            tests = [test for test in unreached if test not in lost]

    def _note(self, entry: dict[str, Any]) -> None:
        append(self._journal, json.dumps(entry | {"commit": self._run.commit}))


def _gist(message: str) -> str:
    """The first line of the last error."""
    errors = re.findall(r"(?m)^E +(.*)(?:\nE.*)*", message) or message.strip().splitlines() or [""]
    return errors[-1][:200]
