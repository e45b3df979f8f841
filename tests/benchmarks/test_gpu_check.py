"""`fusedformer gpu-check`, rehearsed in a checkout of a few tests."""

import json
import math
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fusedformer.benchmarks import files, runner, selection
from fusedformer.benchmarks.check import measuring, stages, switches, testing
from fusedformer.benchmarks.check.command import STAGES
from fusedformer.benchmarks.check.run import Run, Status
from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.results_file import Results
from fusedformer.benchmarks.tuning import session
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS

pytestmark = pytest.mark.skipif(clock.ON_GPU, reason="would tune and time at full size")
ROOT = Path(__file__).parents[2]
KEY = "norm.forward.w4096.b16"
TIMES = [("a", 1), ("b", 4)]
UNRULY = """
import os, pathlib, time, pytest
from fusedformer.benchmarks.check import journal
def test_passes():
    with open("runs", "a") as runs:
        runs.write("x")
def test_crashes():
    pathlib.Path("mended").exists() or os.abort()
def test_fails():
    if not pathlib.Path("mended").exists():
        journal.require_working_cuda = None  # As if it had broken CUDA, this now raises.
        raise AssertionError("not mended")
def test_is_skipped():
    assert journal.require_working_cuda
    pytest.skip()
def test_hangs():
    pathlib.Path("mended").exists() or time.sleep(600)
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_unruly.py").write_text(UNRULY)
    (tmp_path / "tests/test_optional.py").write_text("import a_package_that_is_not_installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # which saves seconds
    return tmp_path


def gpu_check(*args, status):
    result = CliRunner().invoke(app, ["gpu-check", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def record(checkout):
    return json.loads((checkout / "build/gpu-check/check.json").read_text())


@pytest.mark.slow
def test_a_crash_or_a_hang_loses_one_test_and_only_failures_run_again(checkout):
    output = gpu_check("tests", "--test-seconds", 2, "--commit", "first", status=1)
    assert record(checkout)["stages"]["tests"]["failures"] == [
        "tests/test_unruly.py::test_crashes: its process exited with -6",
        "tests/test_unruly.py::test_fails: AssertionError: not mended",
        "tests/test_unruly.py::test_hangs: no end in 2 s",
    ]
    assert "rehearsal" in output and "tests failed 5 0 3 first" in output

    (checkout / "mended").touch()
    assert "tests passed 5 0 0 first second" in gpu_check("tests", "--commit", "second", status=0)
    assert (checkout / "runs").read_text() == "x" and not (checkout / testing.KNOWN).exists()
    assert record(checkout)["on_gpu"] is False and record(checkout)["versions"].keys() >= {"torch", "triton"}


@pytest.mark.slow
def test_the_later_stages_stop_in_time_and_go_on(checkout):
    command = ["scoreboard", "profiles", "--workload", "encoder-fp32", "--commit", "abc"]
    assert "scoreboard unfinished 0 1" in gpu_check(*command, "--seconds", 1, status=3)
    output = gpu_check(*command, status=0)
    assert "scoreboard passed 1 0 0 abc" in output and "profiles passed 1 0 0 abc" in output
    folder = checkout / "build/gpu-check"
    timed = {row["provider"] for row in Results.read(folder / "scoreboard.json").rows}
    assert timed == {"default", "bettertransformer", "fastpath-off", "fusedformer-torch"}
    assert json.loads((folder / "profiles/encoder-fp32/profile.json").read_text())["workload"] == "encoder-fp32"
    log = (folder / "log.txt").read_text()
    assert "profiles passed 1 0 0 abc" in gpu_check(*command, status=0) and (folder / "log.txt").read_text() == log


@pytest.mark.slow
def test_kernels_that_were_compiled_ahead_serve_in_another_folder(checkout):
    first, moved = checkout / "first", checkout / "moved"
    assert "compile passed" in gpu_check(
        "--compile-ahead", "--key", KEY, "--workload", "add-norm", "--kernels", first, status=0
    )
    shutil.move(first, moved)
    binaries = {path: path.stat().st_mtime_ns for path in moved.glob("*/*.cubin")}
    assert "tune passed 1 0 0" in gpu_check("tune", "--key", KEY, "--kernels", moved, status=0)
    assert binaries and {path: path.stat().st_mtime_ns for path in moved.glob("*/*.cubin")} == binaries
    assert not list(moved.glob("*/*.ptx")) and '"compiled"' in (checkout / "build/gpu-check/tune.jsonl").read_text()


def test_tests_that_no_gpu_has_run_come_first_and_each_function_before_more_cases_of_any():
    tests = ["a::old", "a::new[x::y]", "a::new[2]", "a::new[3]", "b::Class::newer", "b::old"]
    batches = [["a::new[x::y]", "b::Class::newer"], ["a::new[2]", "a::new[3]"], ["a::old", "b::old"]]
    assert testing.batches(tests, {"old"}, workers=3) == batches


def test_three_commands_give_each_stage_its_share_before_any_gets_more(tmp_path, monkeypatch):
    now, rounds, record = [0.0], [], {"stages": {}}
    monkeypatch.setattr(stages, "time", SimpleNamespace(monotonic=lambda: now[0]))
    run = Run(tmp_path, tmp_path, tmp_path, "abc", 1)

    def endless(name, kind):
        def work():
            rounds.append((name, run.deadline - now[0]))
            now[0] = run.deadline

        return SimpleNamespace(
            share=kind.share, shortest=kind.shortest, work=work, status=lambda: Status(len(rounds), 1, [], [])
        )

    kinds = [testing.Tests, measuring.Tune, measuring.Scoreboard, measuring.Profiles]
    for _ in range(4):
        stages.Schedule(run, record, now[0] + 520).follow(dict(zip(STAGES, map(endless, STAGES, kinds), strict=True)))
        record = json.loads((tmp_path / "check.json").read_text())
    assert rounds == [("tests", 360), ("tune", 150), ("scoreboard", 510), ("scoreboard", 510), ("tests", 510)]


def test_the_scoreboard_starts_with_one_case_of_every_workload(tmp_path, monkeypatch):
    """With the sizes and the peers of a GPU. Each command is parsed, and then has every result."""
    monkeypatch.setattr(selection, "ON_GPU", True)
    run, chosen = Run(ROOT, tmp_path, tmp_path, "abc", 1, math.inf), []

    def measure(cases, output, *args, **keywords):
        chosen.append([case.workload for case in selection.unfinished(cases, output.measured)])
        output.measured.device = clock.device_name()
        for case in cases:
            entry = {"workload": case.workload, "case": case.work.label, "status": "interpreted", "reason": ""}
            output.measured.untimed += [entry | {"provider": cell.name} for cell in case.cells]
        output.measured.set_entries(output.measured.entries)
        output.save()

    monkeypatch.setattr(runner, "run", measure)
    monkeypatch.setattr(run, "fusedformer", lambda *args: (CliRunner().invoke(app, args).exit_code, ""))
    scoreboard = measuring.Scoreboard(run, [])
    for _ in range(4):
        scoreboard.work()
    assert sorted(chosen[0] + chosen[1]) == sorted(WORKLOADS) and "hf-serve" in chosen[1]
    assert scoreboard.status()[1:3] == (0, [])


def test_every_untimed_switch_is_tuned_first_and_gets_a_verdict(tmp_path, monkeypatch):
    run, commands, log = Run(ROOT, tmp_path, tmp_path, "abc", 1), [], []
    monkeypatch.setattr(run, "fusedformer", lambda *args: commands.append(args) or (0, ""))
    measuring.Tune(run, []).work()
    for contest in session.plan(list(commands[0][1:-2]), None, None).contests:
        for tile in (dict(candidate.fields) for candidate in contest.candidates):
            switched = any(tile.get(field) == value for field, (value, _) in switches.SWITCHES.items())
            line = {"key": contest.key, "tile": tile}
            log += [line | {"event": "timed", "job": job, "ms": ms / 2 if switched else ms} for job, ms in TIMES]
            log += [line | {"event": "dropped", "reason": "wrong: a: differs"}] * tile.get("gather", False)
        log.append({"key": contest.key, "tile": None, "event": "finished"})
    lines = switches.table(switches.verdicts(log)).lines
    assert [line[0].split()[0] for line in lines] == [
        name for name, (_, keys) in switches.SWITCHES.items() for _ in keys
    ]
    assert all(line[2] == "1.00" for line in lines[:-1]) and lines[0][3:] == ["2.00", "2.00x", ""]
    assert lines[-1][2:] == ["-", "2.00", "-", "wrong"]


def test_a_fresh_checkout_gets_the_winners_back_unless_its_table_was_edited(tmp_path):
    log, table = tmp_path / "tune.jsonl", tmp_path / "sm_90.toml"
    won = {"event": "finished", "tile": {"m": 2}, "comment": "Test GPU: 1 us"}
    lines = [won | {"key": key, "replaced": old} for key, old in [("a", {"m": 1}), ("b", {"m": 1}), ("c", {})]]
    log.write_text("\n".join(map(json.dumps, lines)) + '\n{"key": "cut sh')
    table.write_text('"a" = {m = 1}\n"b" = {m = 7}\n')
    measuring.restore_winners(log, table)
    assert tomllib.loads(table.read_text()) == {"a": {"m": 2}, "b": {"m": 7}, "c": {"m": 2}}


@pytest.mark.parametrize(
    ("workload", "peer", "skipped"),
    [
        ("encoder-train", "plain", True),
        ("encoder-window", "fastpath-off", True),
        ("encoder-window", "bettertransformer", False),
        ("encoder-window", "default", False),
        ("mask-reused", "flex", False),
        ("mask-reused", "flex-tuned", False),  # It has not been timed.
        ("mask-reused", "plain", True),  # Nor has this.
        ("hf-t5-train", "plain", False),
    ],
)
def test_peers_that_were_far_behind_are_left_out(workload, peer, skipped):
    assert measuring.far_behind([Results.read(ROOT / "benchmarks/results/h100.json")], workload, peer) == skipped


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["test"], "unknown stage 'test'; choose from tests, tune"),
        (["--workload", "nothing"], "unknown workload"),
        (["--key", "nothing"], "matches no family"),
        (["--tests", "nothing.py"], "nothing.py does not exist"),
        (["tests", "--out", "tests"], "has a log.txt but no check.json"),
        (["tests", "--out", "other"], "is a check on Another GPU"),
        (["tests", "--out", "list"], "holds something other than the record of a check"),
        (["tests", "--out", "cut"], "scoreboard.json as a results file: it is cut short"),
    ],
)
def test_bad_arguments_get_a_message(checkout, args, message):
    other = {"device": "Another GPU", "on_gpu": True, "versions": {}, "stages": {}}
    held = {"other/check.json": json.dumps(other), "list/check.json": "[1]", "cut/scoreboard.json": "{"}
    for name, text in (held | {"tests/log.txt": ""}).items():
        files.write_text(checkout / name, text)
    assert message in gpu_check(*args, status=2)
