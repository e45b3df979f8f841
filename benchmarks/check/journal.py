"""A pytest plugin that notes each test as it starts and ends, and ends the process when a test hangs or breaks CUDA."""

import faulthandler
import json
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from fusedformer.benchmarks.check.run import append
from fusedformer.benchmarks.harness.remote import require_working_cuda


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="append JSON lines to this file")
    parser.addoption("--commit", default="", help="for the journal")
    parser.addoption("--test-seconds", type=float, default=180, help="end the process when a test takes longer")


def pytest_configure(config: pytest.Config) -> None:
    faulthandler.enable(sys.__stderr__ or 2)
    config.pluginmanager.register(Journal(config.option))


class Journal:
    def __init__(self, options: Any) -> None:
        self._options, self._reports = options, list[pytest.TestReport]()

    def _note(self, test: str, outcome: str, **details: Any) -> None:
        entry = {"test": test, "outcome": outcome, "commit": self._options.commit}
        append(self._options.journal, json.dumps(entry | details))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lacks_package = "ModuleNotFoundError" in report.longreprtext.rpartition("\n")[2]
            is_ours = "'fusedformer" in report.longreprtext.rpartition("\n")[2]
            self._note(report.nodeid, "skipped" if lacks_package and not is_ours else "failed", **_why(report))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._options.collectonly:
            for item in session.items:
                self._note(item.nodeid, "collected")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._note(item.nodeid, "started")
        self._reports.clear()
        # This watchdog needs no Python, so it also ends a process that waits for a kernel, or cannot exit.
        faulthandler.dump_traceback_later(self._options.test_seconds, exit=True, file=sys.__stderr__ or 2)
        result = yield
        worst = max(self._reports, key=lambda report: (report.failed, report.skipped))
        seconds = round(sum(report.duration for report in self._reports), 2)
        self._note(item.nodeid, worst.outcome, seconds=seconds, **_why(worst) if worst.failed else {})
        if worst.failed:
            try:
                require_working_cuda()
            except Exception:  # Every later test would fail too. They get a new process.
                item.session.shouldstop = "the CUDA context is broken"
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)


def _why(report: Any) -> dict[str, str]:
    return {"message": report.longreprtext[-3000:]}
