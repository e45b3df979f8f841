"""The tuner's decisions, with a made-up compiler and clock; then its real processes."""

import json
import os
import sys
import time
import tomllib
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.offline import Resources
from fusedformer.benchmarks.tuning import norm, session, trials
from fusedformer.benchmarks.tuning.compiler import Built, Planned
from fusedformer.benchmarks.tuning.job import Job, product
from fusedformer.benchmarks.tuning.table import TableFile
from fusedformer.benchmarks.tuning.tuner import Tuner, contests
from fusedformer.benchmarks.workers import Failure, Worker
from fusedformer.kernels.norm.configs import Tile
from fusedformer.kernels.runtime.device import Target
from fusedformer.kernels.runtime.tuned import tuned
from support.judge import DEVICE

DEFAULT_M = 9


def m_of(trial):
    return dict(trial.fields).get("m", DEFAULT_M)


def done(value):
    future = Future()
    future.set_exception(value) if isinstance(value, Exception) else future.set_result(value)
    return future


class Rig:
    """Both the compiler and the GPU. A tile is one number, `m`, which changes one of a job's two kernels."""

    name = "Test GPU"

    def __init__(self, path, monkeypatch):
        self.path, self.lines, self.timed, self.seconds_left = path, [], [], 1000
        self.ms = {"a": {1: 5, 2: 4, 3: 3, 4: 2, 5: 1, DEFAULT_M: 8}}
        self.ms["b"] = dict(self.ms["a"])
        self.spills, self.too_large, self.broken, self.crashes, self.wrong, self.broken_jobs = (set() for _ in range(6))
        tiles = product(m=[1, 2, 3, 4, 5])
        jobs = [Job("a", None, {"x.one": tiles, "x.two": tiles}), Job("b", None, {"x.one": tiles})]
        monkeypatch.setitem(sys.modules, "made_up_jobs", SimpleNamespace(JOBS=jobs))

    def plan(self, trial):
        if trial.job.load().name in self.broken_jobs:
            return done(Failure("no such tensor"))
        return done([Planned("tiled", f"m={m_of(trial)}", ""), Planned("fixed", "", "")])

    def build(self, trial, plan, kernels=None):
        m = m_of(trial)
        found = Resources("tiled", 64, 16 * (m in self.spills), 2**20 * (m in self.too_large), 1, False)
        return [done(Failure("does not compile") if m in self.broken else Built(found, True))]

    def time_ms(self, trial, kernels, budget_ms):
        assert kernels == {"tiled"}
        self.timed.append(m_of(trial))
        self.seconds_left -= 1
        if m_of(trial) in self.crashes:
            raise Failure("crashed its process")
        return self.ms[trial.job.load().name][m_of(trial)]

    def disagreement(self, trial):
        return "differs" if m_of(trial) in self.wrong else ""

    def remaining(self):
        if self.seconds_left <= 0:
            raise TimeoutError
        return self.seconds_left

    def tune(self, *patterns, max_spill=0):
        table = TableFile(self.path, self.path)
        tuner = Tuner(90, self, max_spill, lambda line: self.lines.append(json.loads(line)), self.remaining)
        session.tune(contests({"family": "made_up_jobs"}, list(patterns), table), tuner, self, table)
        return tomllib.loads(self.path.read_text())

    def reasons(self):
        return {
            line["tile"].get("m"): line["reason"].split(":")[0] for line in self.lines if line["event"] == "dropped"
        }


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path / "tables" / "sm_90.toml", monkeypatch)


def test_the_fastest_tile_wins_and_its_time_is_recorded(rig):
    assert rig.tune() == {"x.one": {"m": 5}, "x.two": {"m": 5}}
    assert "# Test GPU: 1000.0 us\n" in rig.path.read_text()
    timed = [line for line in rig.lines if line["event"] == "timed" and line["key"] == "x.one"]
    assert {(line["job"], line["ms"]) for line in timed} == {(job, ms) for job in "ab" for ms in rig.ms[job].values()}


def test_jobs_vote_by_geometric_mean(rig):
    rig.ms["b"] = {1: 500, 2: 400, 3: 100, 4: 120, 5: 300, DEFAULT_M: 800}
    assert rig.tune("x.one") == {"x.one": {"m": 4}}


def test_unsound_tiles_are_never_timed(rig):
    rig.spills, rig.too_large, rig.broken = {5}, {4}, {3}
    assert rig.tune("x.one") == {"x.one": {"m": 2}}
    assert set(rig.timed) == {1, 2, DEFAULT_M}
    assert rig.reasons() == {5: "spills", 4: "too large", 3: "failed"}
    assert rig.tune("x.one", max_spill=16) == {"x.one": {"m": 5}}


def test_wrong_and_crashing_tiles_lose(rig, capsys):
    rig.crashes, rig.wrong = {5}, {2, 3, 4}
    assert rig.tune("x.one") == {"x.one": {"m": 1}}
    assert rig.reasons() == {5: "failed", 4: "wrong", 3: "wrong", 2: "wrong"}
    assert "wrong: a: differs" in capsys.readouterr().out


def test_a_failing_job_only_loses_its_vote(rig):
    rig.broken_jobs = {"a"}
    assert rig.tune() == {"x.one": {"m": 5}}


def test_the_current_tile_stands_and_other_entries_stay(rig):
    rig.path.parent.mkdir()
    rig.path.write_text('"x.one" = {m = 7}\n"y" = {tma = true, mode = "fast"}  # Old GPU: 3 us\n')
    rig.ms["a"][7] = rig.ms["b"][7] = 0.5
    rig.spills = {7}
    assert rig.tune("x.one") == {"x.one": {"m": 7}, "y": {"tma": True, "mode": "fast"}}
    assert "# Old GPU: 3 us" in rig.path.read_text()


def test_running_out_of_time_keeps_finished_keys(rig):
    rig.seconds_left = 20
    assert rig.tune("x.two", "family") == {"x.two": {"m": 5}}


def test_a_later_wave_runs_with_the_earlier_winners(rig, monkeypatch):
    jobs, seen, time_ms = sys.modules["made_up_jobs"].JOBS, {}, rig.time_ms
    jobs[:] = [job._replace(wave=lambda key: key == "x.one") for job in jobs]
    monkeypatch.setattr(rig, "time_ms", lambda trial, *rest: seen.update({trial.key: trial}) or time_ms(trial, *rest))
    assert rig.tune() == {"x.one": {"m": 5}, "x.two": {"m": 5}}
    assert seen["x.two"].settled == () and seen["x.one"].settled == (("x.two", (("m", 5),)),)


def test_a_key_that_changes_no_launch_keeps_its_entry(rig, monkeypatch):
    rig.path.parent.mkdir()
    rig.path.write_text('"x.one" = {m = 7}\n')
    monkeypatch.setattr(rig, "plan", lambda trial: done([Planned("fixed", "", "")]))
    assert rig.tune("x.one") == {"x.one": {"m": 7}} and not rig.timed


def test_a_mistyped_key_lists_the_known_ones():
    result = CliRunner().invoke(app, ["tune", "norm.froward.*"])
    assert result.exit_code == 2 and "norm.forward" in result.output


def test_a_worker_outlives_errors_crashes_and_hangs():
    with closing(Worker("fork")) as worker:
        first = worker.run(os.getpid, timeout=30)
        with pytest.raises(Failure, match="ValueError"):
            worker.run(int, "x", timeout=30)
        assert worker.run(os.getpid, timeout=30) == first
        with pytest.raises(Failure, match="died"):
            worker.run(os._exit, 1, timeout=30)
        with pytest.raises(Failure, match="no answer"):
            worker.run(time.sleep, 60, timeout=0.1)
        assert worker.run(os.getpid, timeout=30) != first


@pytest.mark.parametrize(("rows", "agrees"), [(8, True), (7, False)])
def test_the_value_check_sees_an_unwritten_row(monkeypatch, rows, agrees):
    def call():
        out = torch.ones(8, 4, device=DEVICE).new_empty_strided((8, 4), (4, 1))
        out[: tuned(Target.of(90), "key", Tile(8, 1)).rows] = 1
        return [out]

    monkeypatch.setitem(sys.modules, "one_job", SimpleNamespace(JOBS=[Job("", lambda device: call, {})]))
    candidate = trials.Trial(trials.JobName("one_job", 0), "key", (("rows", rows),), 90)
    assert (trials.disagreement(candidate, DEVICE) == "") == agrees


def test_the_command_compiles_real_candidates_and_times_them_on_a_gpu(tmp_path):
    key, log, out = "norm.forward.w4096.b16", tmp_path / "log.jsonl", tmp_path / "table.toml"
    result = CliRunner().invoke(app, ["tune", key, "--log", str(log), "--out", str(out)])
    assert result.exit_code == 0, result.output
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    compiled = {json.dumps(line["tile"]): line["kernels"] for line in lines if line["event"] == "compiled"}
    assert all(json.dumps(tile) in compiled for job in norm.JOBS for tile in job.candidates.get(key, []))
    assert {kernel["kernel"] for kernels in compiled.values() for kernel in kernels} == {"norm_forward"}
    if DEVICE == "cuda":
        assert [line["tile"] for line in lines if line["event"] == "won"] == [tomllib.loads(out.read_text())[key]]
    else:
        assert "No GPU" in result.output and not out.exists()
