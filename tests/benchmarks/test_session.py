"""A run survives its peers and its time budget."""

import time
import warnings
from contextlib import closing
from types import SimpleNamespace

import pytest

from fusedformer.benchmarks.harness import remote
from fusedformer.benchmarks.harness.case_runner import CaseRunner, Check
from fusedformer.benchmarks.harness.session import SAMPLE_SECONDS, Case, Session, records, schedule
from fusedformer.benchmarks.workers import Failure
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
from fusedformer.benchmarks.workloads.work import Cost
from support.unruly import Unruly


class Local:
    """A worker in this process."""

    tasks_run, process = 1, None

    def __init__(self, run):
        self.run = run


def case_with(*names):
    return Case.of("unruly", Unruly(tokens=8), lambda name, _: name in names)


def test_failures_become_cells_and_the_others_are_still_timed():
    case = case_with("default", "slow", "wrong", "raises", "fills-memory", "dies")
    with closing(Session([case], workers=1, seconds=600, box=0.02)) as session:
        prepared = []
        session.prepare(lambda _, unit, seconds: prepared.append(session.pool.workers[0].tasks_run))
        assert prepared[0] == 0 < prepared[1]  # the process died, and its successor did the unit again
        case.cells += case_with("compiles").cells  # as if no time had been left to compile it
        (finished,) = session.measure()
        cells = {entry["provider"]: entry for entry in records(finished, {})}

        assert {name: (cell["status"], cell["reason"]) for name, cell in cells.items() if "status" in cell} == {
            "wrong": ("wrong", "relative error 2, over 0.02"),
            "raises": ("error", "ZeroDivisionError: division by zero"),
            "fills-memory": ("out of memory", "out of memory"),
            "dies": ("error", "its process died"),
            "compiles": ("out of time", "not compiled within the time budget"),
        }
        assert "median_ms" not in cells["wrong"]
        assert cells["slow"]["min_ms"] > 30 > cells["default"]["min_ms"]  # the host's time counts
        assert cells["slow"]["tokens_per_s"] == pytest.approx(8e3 / cells["slow"]["median_ms"])

        worker, stuck = session.pool.workers[0], session.pool.workers[0].process
        with pytest.raises(Failure, match="no answer"):
            worker.run(remote.call, "check", case.work, "hangs", timeout=0.2)
        assert not stuck.is_alive() and worker.process.is_alive()

        session.deadline = time.monotonic()
        assert not list(session.measure())


def local_session(monkeypatch, cases, run, seconds=600):
    pool = SimpleNamespace(workers=[Local(run)], threads=SimpleNamespace(map=lambda *args: list(map(*args))))
    monkeypatch.setattr(remote, "start_pool", lambda size: pool)
    return Session(cases, workers=1, seconds=seconds, box=0.1)


def scripted(trouble):
    """A worker that takes no time. `trouble` gets each request and the providers that are open, and may raise."""
    opened = set()

    def run(_, method, *args, timeout):
        trouble(method, args[1:2], opened, timeout)
        opened.clear() if method == "release" else opened.update(args[1:2] if method == "open" else ())
        return {"check": Check(0, ""), "load": Cost(1), "open": (1, 1.0)}.get(method)

    return run


@pytest.mark.parametrize("when", ["check", "open"])
def test_a_peer_that_others_left_no_memory_is_timed_alone(monkeypatch, when):
    def trouble(method, name, opened, timeout):
        if (method, name) == (when, ("slow",)) and (opened or not is_timing):
            raise Failure("out of memory", "out of memory", fatal=when == "check")

    session, is_timing = local_session(monkeypatch, [case_with("default", "slow")], scripted(trouble)), False
    session.prepare(lambda *_: None)
    is_timing = True
    assert [entry.get("median_ms") for case in session.measure() for entry in records(case, {})] == [1e3, 1e3]


@pytest.mark.parametrize(("seconds", "status"), [(600, "error"), (100, "out of time")])
def test_a_hang_is_final_unless_the_budget_cut_it_short(monkeypatch, seconds, status):
    def trouble(method, name, opened, timeout):
        if name == ("hangs",):
            raise Failure(f"no answer in {timeout:.0f} s", "out of time", fatal=True)

    session = local_session(monkeypatch, [case_with("default", "hangs")], scripted(trouble), seconds)
    assert [entry.get("status") for case in session.measure() for entry in records(case, {})] == [None, status]


def test_no_request_starts_once_the_time_is_up(monkeypatch):
    def trouble(method, name, opened, timeout):
        assert name != ("fills-memory",)
        session.deadline -= 1000 * (method == "open")

    session = local_session(monkeypatch, [case_with("default", "fills-memory")], scripted(trouble))
    assert [entry.get("status") for case in session.measure() for entry in records(case, {})] == [None, "out of time"]


def test_a_graph_that_we_failed_to_capture_is_reported_once(monkeypatch, capsys):
    def sample():
        warnings.warn("something else", stacklevel=1)
        warnings.warn("Encoder runs without CUDA graphs, because its capture failed", stacklevel=1)

    monkeypatch.setattr(remote, "_case_runner", lambda: SimpleNamespace(sample=sample))
    remote.call("sample"), remote.call("sample")
    assert capsys.readouterr().err == "Warning: Encoder runs without CUDA graphs, because its capture failed\n"


def test_a_model_is_timed_on_whole_passes_over_batches_of_different_sizes(monkeypatch):
    work, runner, samples = WORKLOADS["encoder-padded"].cases[0].small(), CaseRunner(), []

    def run(_, method, *args, timeout):
        result = getattr(runner, method)(*args)
        if method == "sample":
            samples.append((args[1], result))
        return result

    case = Case.of("encoder-padded", work, lambda name, _: name in ("default", "fastpath-off"))
    session = local_session(monkeypatch, [case], run)
    (traced,) = session.trace(list(session.measure()))
    default, _ = records(traced, {})
    assert len({work.cost(inputs).tokens for inputs in runner.inputs(work, work.period)}) > 2
    assert all(calls % work.period == 0 for calls, _ in samples)
    assert sum(calls * seconds >= SAMPLE_SECONDS for calls, seconds in samples) >= 2
    assert 1 <= default["first_calls"] <= 100 and default["first_ms"] > 0 and default["busy_ms"] > 0


@pytest.mark.parametrize(
    ("seconds", "plan"), [(1e-4, (5, 500)), (0.03, (5, 2)), (0.15, (3, 1)), (0.6, (2, 1)), (2, (1, 1))]
)
def test_timing_fits_its_box(seconds, plan):
    assert schedule(seconds, box=0.25) == plan
