"""`fusedformer gpu-check`, rehearsed in a checkout of a few tests."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fusedformer.benchmarks.check import measuring, testing
from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.harness.clock import ON_GPU
from fusedformer.benchmarks.results_file import Results

pytestmark = pytest.mark.skipif(ON_GPU, reason="would tune and time at full size")
ROOT = Path(__file__).parents[2]
KEY = "norm.forward.w4096.b16"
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


def test_the_later_stages_stop_in_time_and_go_on(checkout):
    command = ["scoreboard", "profiles", "--workload", "experts", "--commit", "abc"]
    assert "scoreboard unfinished 0 2" in gpu_check(*command, "--seconds", 1, status=3)
    output = gpu_check(*command, status=0)
    assert "scoreboard passed 2 0 0 abc" in output and "profiles passed 1 0 0 abc" in output
    folder = checkout / "build/gpu-check"
    assert {row["provider"] for row in Results.read(folder / "scoreboard.json").rows} == {
        "default",
        "fusedformer-torch",
    }
    assert json.loads((folder / "profiles/experts/profile.json").read_text())["workload"] == "experts"
    log = (folder / "log.txt").read_text()
    assert "profiles passed 1 0 0 abc" in gpu_check(*command, status=0) and (folder / "log.txt").read_text() == log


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


def test_tests_that_no_gpu_has_run_come_first(monkeypatch):
    monkeypatch.setattr(testing, "BATCH", 2)
    tests = ["a::old", "a::new[x::y]", "a::new[2]", "a::new[3]", "b::Class::newer", "b::old"]
    batches = [["a::new[x::y]", "a::new[2]"], ["b::Class::newer"], ["a::new[3]"], ["a::old"], ["b::old"]]
    assert testing.batches(tests, {"old"}) == batches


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
        (["tests", "--out", "tests"], "holds something other than a check"),
        (["tests", "--out", "other"], "is a check on Another GPU"),
    ],
)
def test_bad_arguments_get_a_message(checkout, args, message):
    (checkout / "other").mkdir()
    other = {"device": "Another GPU", "on_gpu": True, "versions": {}, "stages": {}}
    (checkout / "other/check.json").write_text(json.dumps(other))
    assert message in gpu_check(*args, status=2)
