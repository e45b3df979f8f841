"""No command destroys what a file held, and a results file is read however it was saved."""

import json
import os
import resource
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fusedformer.benchmarks import files, plots, runner
from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.harness.clock import device_name
from fusedformer.benchmarks.results_file import Results
from fusedformer.benchmarks.tuning.table import TableFile
from fusedformer.benchmarks.workers import Failure

COMMITTED = Path(__file__).parents[2] / "benchmarks" / "results"


def invoke(*args):
    result = CliRunner().invoke(app, [*map(str, args)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture
def run(monkeypatch):
    """Runs a command with no workers. Every call takes `ms`, and `ending` happens after `cases` cases."""

    def run(*args, ms, cases=None, ending=None):
        class Session:
            start = 0

            def __init__(self, chosen, *_):
                self.chosen = chosen

            def machine(self):
                return {"device": device_name()}

            def measure(self):
                for index, case in enumerate(self.chosen):
                    if index == cases and ending == "Ctrl-C":
                        raise KeyboardInterrupt
                    if index == cases and ending == "out of time":
                        return
                    for cell in case.cells:
                        cell.samples = [ms / 1e3]
                        cell.failure = Failure("raised") if index == cases else None
                    yield case

            prepare = close = lambda *_: None

            def trace(self, cases):
                return cases

        monkeypatch.setattr(runner, "Session", Session)
        return invoke(*args)

    return run


def times(path):
    return Counter((entry["workload"], entry["median_ms"]) for entry in Results.read(path).rows)


@pytest.mark.parametrize("ending", ["Ctrl-C", "out of time", "error"])
@pytest.mark.parametrize("flags", [[], ["--update"]], ids=str)
def test_a_run_that_does_not_succeed_leaves_the_earlier_results(run, tmp_path, ending, flags):
    path, partial = tmp_path / "results.json", tmp_path / "results.json.partial"
    options = ["--json", path, "-p", "fusedformer"]
    assert run("bench", "add-norm", "experts", *options, ms=1)[0] == 0
    held, cells = path.read_bytes(), times(path)["add-norm", 1] // 4

    status, output = run("bench", "add-norm", *options, *flags, ms=2, cases=3, ending=ending)
    assert (status == 0) == (ending == "out of time") and "keeps its earlier results" in output
    assert path.read_bytes() == held and times(partial) == {("add-norm", 2): 3 * cells}
    if ending != "error":
        assert run("bench", "add-norm", *options, "--resume", ms=4)[0] == 0
        assert times(path) == {("add-norm", 2): 3 * cells, ("add-norm", 4): cells, ("experts", 1): 2 * cells}
        assert list(tmp_path.iterdir()) == [path]


def test_results_that_replace_nothing_are_saved_at_once_and_a_finished_run_replaces_all(run, tmp_path):
    path = tmp_path / "results.json"
    path.touch()
    options = ["--json", path, "-p", "default"]
    run("bench", "add-norm", *options, ms=1, cases=1, ending="Ctrl-C")
    run("bench", "add-norm", *options, "--resume", ms=2, cases=2, ending="Ctrl-C")
    assert times(path) == {("add-norm", 1): 1, ("add-norm", 2): 2}
    run("bench", "experts", *options, "--update", ms=4)
    assert times(path) == {("add-norm", 1): 1, ("add-norm", 2): 2, ("experts", 4): 2}
    run("bench", "experts", *options, ms=8)
    assert times(path) == {("experts", 8): 2} and list(tmp_path.iterdir()) == [path]


def test_an_unfinished_sweep_leaves_the_earlier_one(run, tmp_path, monkeypatch):
    plotted = []
    monkeypatch.setattr(plots, "scaling_plots", lambda *args: plotted.append(args) or [])
    command = ["scale", "causal", "--longest", 512, "--out", tmp_path]
    run(*command, ms=1)
    held = (tmp_path / "scale.json").read_bytes()
    run(*command, ms=2, cases=1, ending="out of time")
    assert (tmp_path / "scale.json").read_bytes() == held and len(plotted) == 1
    assert "results of `scale`" in invoke("bench", "add-norm", "--json", tmp_path / "scale.json")[1]


@contextmanager
def room_for(size):
    """Writes fail beyond that many bytes, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_each_file_as_it_was(run, tmp_path):
    results, table, plot = tmp_path / "results.json", tmp_path / "table.toml", tmp_path / "plot.png"
    run("bench", "add-norm", "--json", results, ms=1)
    table.write_text('"a" = {m = 1}\n')
    plot.write_bytes(b"an earlier plot")
    held = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with room_for(100):
        status, output = run("bench", "experts", "--json", results, "--update", ms=2)
        with pytest.raises(OSError, match=r"cannot write .*table\.toml"):
            TableFile(table, table).put("b", {"m": 2}, "")
        with pytest.raises(OSError, match=r"cannot write .*plot\.png"):
            plots.scoreboard_plot(Results(), plot)
    assert status == 2 and f"cannot write {results}" in output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == held


def test_links_permissions_and_pipes_survive_a_write(tmp_path):
    target, link, pipe = tmp_path / "target", tmp_path / "link", tmp_path / "pipe"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to("target")
    with pytest.raises(KeyboardInterrupt), files.replacing(link) as draft:
        draft.write_text("ne")
        raise KeyboardInterrupt
    assert target.read_text() == "old"
    files.write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o640

    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.write_text(pipe, "through")
        assert reader.read() == "through"
    assert pipe.is_fifo() and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("content", ["my notes\n", '{"name": "x"}', '{"format": 1, "ro', "[1]", "[tool]\nx = 1\n"])
@pytest.mark.parametrize(
    "command",
    [
        "bench --json {}/a",
        "scale --out {}",
        "profile --out {}",
        "compile --json {}/a",
        "tune --out {}/a",
        "tune --log {}/a",
    ],
)
def test_a_file_that_holds_something_else_is_refused(tmp_path, command, content):
    paths = [tmp_path / name for name in ("a", "scale.json", "profile.json")]
    for path in paths:
        path.write_text(content)
    status, output = invoke(*(word.format(tmp_path) for word in command.split()))
    assert status == 2 and "choose another path" in output
    assert [path.read_text() for path in paths] == [content] * 3


@pytest.mark.parametrize("name", ["h100.json", "h100-scale.json"])
def test_a_file_of_format_1_opens_whole(tmp_path, name):
    Results.read(COMMITTED / name).write(tmp_path / name)
    assert json.loads((tmp_path / name).read_bytes()) == json.loads((COMMITTED / name).read_bytes())


@pytest.fixture
def sound():
    content = json.loads((COMMITTED / "h100.json").read_bytes())
    return content | {"device": "GPU à moi", "rows": content["rows"][:4], "untimed": content["untimed"][:1]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path, sound, encoding):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(sound))
    expected = invoke("report", path)
    path.write_text("\ufeff" + json.dumps(sound, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert invoke("report", path) == expected and expected[0] == 0 and "GPU à moi" in expected[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: b"", "it is empty"),
        (lambda c: json.dumps(c)[:300].encode(), "it is cut short or is not JSON"),
        (lambda c: b"\x89PNG\r\n", "is not JSON"),
        (lambda c: b"[]", "the whole file must be an object, got []"),
        (lambda c: c.update(format=2), "its format 2 is newer"),
        (lambda c: c.update(format="1"), 'format must be a whole number above 0, got "1"'),
        (lambda c: c.update(rows=None), "rows must be a list, got null"),
        (lambda c: c.update(ceilings={}), 'ceilings has no "matmul_flops_per_s"'),
        (lambda c: c.__delitem__("untimed"), 'it has no "untimed"'),
        (lambda c: c["rows"].append(3), "rows[4] must be an object, got 3"),
        (lambda c: c["rows"].append(c["rows"][1]), "rows[4] repeats the workload, case and provider of rows[1]"),
        (lambda c: c["rows"][2].__delitem__("peak_bytes"), 'rows[2] has no "peak_bytes"'),
        (lambda c: c["rows"][1].update(median_ms="5"), 'rows[1].median_ms must be a finite number above 0, got "5"'),
        (lambda c: c["rows"][1].update(median_ms=0), "rows[1].median_ms must be a finite number above 0, got 0"),
        (lambda c: c["rows"][0].update(ceiling_share=float("nan")), "rows[0].ceiling_share must be a finite"),
        (lambda c: c["rows"][0].update(status="wrong"), 'rows[0] has a "status"'),
        (lambda c: c["untimed"][0].update(status=[]), "untimed[0].status must be one of unsupported"),
    ],
)
def test_damage_is_named(tmp_path, sound, damage, message):
    path, data = tmp_path / "results.json", damage(sound)
    path.write_bytes(json.dumps(sound).encode() if data is None else data)
    status, output = invoke("report", path)
    assert status == 2 and str(path) in output and message in output
