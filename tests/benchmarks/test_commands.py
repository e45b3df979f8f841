"""The commands, as a user runs them."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.benchmarks import host, publishing, scaling, selection
from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.harness.clock import ON_GPU
from fusedformer.benchmarks.profiling import short_name
from fusedformer.benchmarks.results_file import Results, mean_ratios

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROOT = Path(__file__).parents[2]
CEILINGS = {"matmul_flops_per_s": 8e14, "copy_bytes_per_s": 3e12}


def fusedformer(*args, status=0):
    result = CliRunner().invoke(app, [*map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def entry(workload, case, provider, ms, **more):
    figures = {"median_ms": ms, "min_ms": ms, "max_ms": ms, "samples": 1, "tokens_per_s": 1 / ms, "peak_bytes": 2**20}
    return {"workload": workload, "case": case, "provider": provider, "flops_per_s": 1e12 / ms} | figures | more


@pytest.fixture
def invented():
    times = {"a": {"fusedformer": 1, "default": 8, "flex": 2}, "b": {"fusedformer": 2, "default": 4, "flex": 0.25}}
    rows = [entry("mask-fresh", case, name, ms) for case in times for name, ms in times[case].items()]
    rows.append(entry("mask-fresh", "b", "fusedformer-auto", 0.1))
    wrong = {"workload": "mask-fresh", "case": "a", "provider": "cudnn", "status": "wrong", "reason": "off by 3"}
    return Results(device="Test GPU", kernel_timings=True, ceilings=CEILINGS, rows=rows, untimed=[wrong])


@pytest.fixture
def invented_scaling():
    """Ours is linear with a fixed cost; the peer is quadratic, and runs out of memory at 8k."""
    results = Results(device="Test GPU", kernel_timings=True, ceilings=CEILINGS)
    for length in (128, 256, 512, 1024, 2048, 4096):
        sizes = {"length": length, "batch": 4096 // length}
        results.rows.append(entry("window", f"window L{length}", "fusedformer", 700, **sizes))
        results.rows.append(entry("window", f"window L{length}", "plain", length, **sizes, peak_bytes=length))
    full = {"status": "out of memory", "reason": "out of memory", "length": 8192, "batch": 1}
    results.untimed.append({"workload": "window", "case": "window L8192", "provider": "plain"} | full)
    return results


def test_bench_writes_its_results_and_resumes(tmp_path):
    path = tmp_path / "new" / "results.json"
    command = ["bench", "encoder-padded", "--quick", "--json", path, "--length", 40, "--layers", 1, "--commit", "abc"]
    output = fusedformer(*command)
    results = json.loads(path.read_text())
    assert {"device", "torch", "triton", "rows"} <= results.keys() and results["commit"] == "abc"
    rows = {row["provider"]: row for row in results["rows"]}
    assert {"default", "plain", "bettertransformer"} <= rows.keys() and "L40" in rows["default"]["case"]
    assert all(row["median_ms"] > 0 and row["tokens_per_s"] > 0 and row["peak_bytes"] > 0 for row in rows.values())
    assert ("fusedformer" in rows) == results["kernel_timings"] == ON_GPU
    assert ("NOT kernel timings" in output) == ("checked in Triton's interpreter" in output) == (not ON_GPU)
    assert "tokens/s" in output and "speedup over best peer" in output and "passed the check on 1 of 1 cases" in output
    assert "Nothing is left to run" in fusedformer(*command, "--resume")
    assert json.loads(path.read_text()) == results


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["bench", "encoder"], "unknown workload 'encoder'; choose from encoder-padded, encoder-full"),
        (["bench", "dense-64", "-p", "cuddn"], "unknown provider 'cuddn'; choose from fusedformer"),
        (["bench", "dense-64", "--dtype", "fp8"], "dtype must be one of bf16, fp16, fp32"),
        (["bench", "dense-64", "--mask", "diagonal"], "mask must be one of none, causal"),
        (["bench", "encoder-full", "--mask", "blocks"], "encoder-full: mask must be one of none, padding, window"),
        (["bench", "encoder-full", "--heads", "7"], "heads must divide the width"),
        (["bench", "dense-64", "--heads", "3", "--kv-heads", "2"], "kv_heads must divide"),
        (["bench", "add-norm", "--head-dim", "64"], "--head-dim does not apply"),
        (["bench", "add-norm", "--case", "causal"], "no case has the words 'causal'"),
        (["bench", "add-norm", "--skip", "*"], "leaves no provider"),
        (["bench", "add-norm", "--skip", "compil"], "--skip 'compil' matches no PROVIDER"),
        (["bench", "add-norm", "--skip", "experts/default"], "--skip 'experts/default' matches no PROVIDER"),
        (["bench", "--resume"], "need --json FILE"),
        (["scale", "casual"], "choose from causal, window, encoder"),
        (["profile", "--against", "nobody"], "unknown peer 'nobody'"),
        (["report", "missing.json"], "cannot read missing.json"),
    ],
)
def test_bad_arguments_get_a_message(args, message):
    assert message in fusedformer(*args, status=2)


@pytest.mark.parametrize(
    "args",
    [
        ["bench", "add-norm", "--json"],
        ["scale", "--out"],
        ["profile", "--out"],
        ["compile", "add-norm", "--json"],
        ["tune", "norm", "--log"],
        ["tune", "norm", "--out"],
    ],
    ids=" ".join,
)
def test_a_file_that_cannot_be_written_is_refused_before_the_run(args, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in fusedformer(*args, tmp_path / "file" / "result", status=2)


def test_cases_and_providers_can_be_chosen():
    choice = ["--case", "window d64", "--length", 1000, "--dtype", "fp16", "-p", "fl*", "--skip", "mask-*/flash*"]
    about, line = fusedformer("bench", "mask-fr*", "--list", *choice).split(" In a case's name")[0].split(" window ")
    assert about == "mask-fresh: Attention's forward pass, with a new mask tensor on each call"
    assert "L1000" in line and line.endswith("d64 fp16 forward: flex flex-tuned flex-graphs flex-tuned-graphs")


def test_results_of_another_device_are_not_mixed_in(tmp_path, invented):
    invented.write(tmp_path / "results.json")
    assert "from Test GPU" in fusedformer(
        "bench", "add-norm", "--update", "--json", tmp_path / "results.json", status=2
    )


def test_resuming_reruns_what_ran_out_of_time():
    cases = selection.choose_providers(selection.choose_works(["add-norm"], {}, [], ""), ["default"], [], False)
    results = Results()
    for case, more in zip(cases, [{}, {"status": "unsupported"}, {"status": "out of time"}], strict=False):
        results.replace(
            "add-norm", case.work.label, ["default"], [entry("add-norm", case.work.label, "default", 1, **more)]
        )
    assert selection.unfinished(cases, results) == cases[2:]


def test_ratios_are_geometric_means_and_losses_show(tmp_path, invented):
    assert mean_ratios(invented.standings()["mask-fresh"]) == pytest.approx([4, 0.5])
    invented.write(tmp_path / "results.json")
    output = fusedformer("report", tmp_path / "results.json")
    assert "mask-fresh 4.00x 0.50x 5 / 1.7 flex 1 of 2" in output and "cudnn: wrong: off by 3" in output


def test_the_overall_mean_counts_each_workload_once(tmp_path, invented):
    invented.rows += [entry("experts", "a", "fusedformer", 4), entry("experts", "a", "default", 1)]
    invented.write(tmp_path / "results.json")
    assert "geometric mean of 2 1.00x 0.35x - - 2 of 3" in fusedformer("report", tmp_path / "results.json")


def test_the_report_says_who_waits_for_the_host(tmp_path, invented):
    invented.rows[0] |= {"first_ms": 1.5, "first_calls": 100}
    invented.rows[2] |= {"busy_ms": 1.44}
    invented.write(tmp_path / "results.json")
    output = fusedformer("report", tmp_path / "results.json")
    assert "mask-fresh a fusedformer 1.50 100 1.00 - mask-fresh a flex - - 2.00 72%" in output


def test_the_readme_says_what_the_committed_results_say():
    headline = publishing.headline(Results.read(ROOT / "benchmarks/results/h100.json"), "h100")
    assert headline in (ROOT / "README.md").read_text(encoding="utf-8")
    assert "**2.94x over unchanged PyTorch** and **1.40x over the best peer that ran**" in headline
    assert "| 3.46x | 2.88x | `plain` |" in headline and "| FlashAttention-3 and FlashAttention-4 |" in headline
    assert "| torch.compile on each layer, with the padding computed | `hf-t5-train` |" in headline


def test_the_version_is_the_packages():
    assert fusedformer("--version") == f"fusedformer {ff.__version__}"


def test_a_wrong_kernel_fails_the_command(tmp_path, invented):
    invented.replace("mask-fresh", "a", ["fusedformer"], [invented.untimed[0] | {"provider": "fusedformer"}])
    invented.write(tmp_path / "results.json")
    assert "FAILED fusedformer on mask-fresh" in fusedformer("report", tmp_path / "results.json", status=1)


@pytest.mark.parametrize(("reason", "status"), [("Triton is not installed", 0), ("no such overload", 1)])
def test_an_unchecked_kernel_fails_the_command_unless_a_package_is_missing(tmp_path, invented, reason, status):
    unchecked = invented.untimed[0] | {"provider": "fusedformer", "status": "unsupported", "reason": reason}
    invented.replace("mask-fresh", "a", ["fusedformer"], [unchecked])
    invented.write(tmp_path / "results.json")
    assert "passed the check on 1 of 2 cases" in fusedformer("report", tmp_path / "results.json", status=status)


def test_curves_give_exponents_crossovers_and_the_memory_limit(invented_scaling):
    ours, plain = (curve.summary() for curve in scaling.curves(invented_scaling))
    assert [ours["time_exponent"], plain["time_exponent"], plain["memory_exponent"]] == pytest.approx([1, 2, 2])
    assert plain["crossovers"] == [{"length": 700, "ours_faster_after": True}]
    assert (ours["out_of_memory_at"], plain["out_of_memory_at"]) == (None, 8192)


def test_scale_writes_curves_and_a_plot(tmp_path):
    fusedformer("scale", "causal", "--longest", 256, "--heads", 1, "--out", tmp_path, "--workers", 1)
    results = json.loads((tmp_path / "scale.json").read_text())
    assert {row["length"] for row in results["rows"]} == {128, 256}
    assert len(results["curves"]) >= 3 and all(math.isfinite(curve["time_exponent"]) for curve in results["curves"])
    assert (tmp_path / "scale-causal.png").read_bytes().startswith(b"\x89PNG")
    again = ["scale", "causal", "--longest", 256, "--out", tmp_path, "--resume"]
    assert "needs the earlier run's settings" in fusedformer(*again, "--heads", 2, status=2)
    assert "Nothing is left to run" in fusedformer(*again, "--heads", 1)


def test_profile_writes_kernels_and_traces(tmp_path):
    output = fusedformer("profile", "--quick", "--out", tmp_path, "--length", 384, "--layers", 1)
    report = json.loads((tmp_path / "profile.json").read_text())
    assert 0.5 < report["tiles_skipped"] < 1 and "host time" in output and (tmp_path / "profile.png").exists()
    for provider in report["providers"]:
        assert provider["launches"] > 0 and provider["busy_ms"] == pytest.approx(sum(k["ms"] for k in provider["top"]))
        assert json.loads((tmp_path / f"trace-{provider['provider']}.json").read_text())["traceEvents"]


def test_profile_takes_several_workloads(tmp_path):
    fusedformer("profile", "add-norm", "feed-forward", "--quick", "--out", tmp_path)
    assert {path.parent.name for path in tmp_path.glob("*/profile.png")} == {"add-norm", "feed-forward"}


def test_pytest_benchmarks_really_times(tmp_path):
    pytest.importorskip("pytest_benchmark")
    command = [sys.executable, "-P", "-m", "pytest", "benchmarks", "-k", "add-norm and 768 and forward"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    report = tmp_path / "report.json"
    subprocess.run([*command, f"--benchmark-json={report}"], cwd=ROOT, env=environment, check=True)
    timed = json.loads(report.read_text())["benchmarks"]
    assert len(timed) == 2 and all(one["stats"]["median"] > 0 and one["extra_info"]["tokens"] for one in timed)


def test_kernel_names_keep_what_they_compute():
    name = (
        "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, Array<char*, 3> >(int)"
    )
    assert short_name(name) == "vectorized_elementwise_kernel<CUDAFunctor_add>"
    assert short_name("attention_fwd") == "attention_fwd"


def test_publish_fills_the_pages_from_gpu_runs_only(tmp_path, invented, invented_scaling):
    readme, manual, folder = tmp_path / "README.md", tmp_path / "docs/benchmarks.md", tmp_path / "benchmarks/results"
    folder.mkdir(parents=True)
    manual.parent.mkdir()
    readme.write_text("before\n<!-- headline -->\nstale\n<!-- /headline -->\nafter\n")
    manual.write_text("<!-- results --><!-- /results -->")
    fusedformer("publish", tmp_path)
    assert "No GPU figures exist yet" in readme.read_text() and "stale" not in readme.read_text()

    invented.write(folder / "test.json")
    invented_scaling.write(folder / "test-scale.json")
    fusedformer("publish", tmp_path)
    assert "| 4.00x | 0.50x |" in readme.read_text() and readme.read_text().endswith("/headline -->\nafter\n")
    assert "off by 3" in manual.read_text() and "slower from 700" in manual.read_text()
    assert {path.name for path in (tmp_path / "docs/images/test").iterdir()} == {"scoreboard.png", "scale-window.png"}

    replace(invented, kernel_timings=False).write(folder / "laptop.json")
    assert "laptop.json was not measured on a GPU" in fusedformer("publish", tmp_path, status=2)


def test_text_in_a_results_file_stays_text(tmp_path, invented):
    text = "[red]a[/b] :smile: $\\nope{$ <b>*|</b> <!-- /results -->\n\x1b[2J"
    invented.device = invented.untimed[0]["reason"] = text
    invented.rows += [entry(text, "a", name, 1) for name in ("fusedformer", "<i>")]
    readme, manual, path = (
        tmp_path / "README.md",
        tmp_path / "docs/benchmarks.md",
        tmp_path / "benchmarks/results/a.json",
    )
    invented.write(path)
    assert fusedformer("report", path).count(r"[red]a[/b] :smile: $\nope{$ <b>*|</b> <!-- /results -->\n\x1b[2J") >= 3

    manual.parent.mkdir()
    manual.write_text("<!-- results --><!-- /results -->")
    readme.write_text("no markers")
    assert "must have the markers" in fusedformer("publish", tmp_path, status=2)
    assert list(manual.parent.iterdir()) == [manual] and manual.read_text() == "<!-- results --><!-- /results -->"
    readme.write_bytes("\ufeffé\r\n<!-- headline --><!-- /headline -->\r\n".encode())
    fusedformer("publish", tmp_path)
    assert readme.read_bytes().startswith("\ufeffé\r\n".encode())
    assert readme.read_bytes().count(b"\n") == readme.read_bytes().count(b"\r\n")
    assert manual.read_text().count("<!-- /results -->") == 1 and "<i>" not in manual.read_text()
    assert r"| \[red\]a\[/b\] :smile: \$\\nope{\$ \<b\>\*\|\</b\> " in manual.read_text()


def test_a_name_that_the_terminal_cannot_encode_is_spelt_out(tmp_path, invented):
    replace(invented, device="GPÜ").write(tmp_path / "results.json")
    result = CliRunner(charset="ascii").invoke(app, ["report", str(tmp_path / "results.json")])
    assert result.exit_code == 0 and r"GP\xdc" in result.output


def test_host_times_an_encoder_without_a_gpu(monkeypatch):
    monkeypatch.setattr(host, "SHAPES", host.SHAPES[:3])
    result = CliRunner().invoke(app, ["host", "--rounds", "1"])
    rows = {line.split()[0]: line.split()[1:] for line in result.output.splitlines() if line.strip()}
    assert result.exit_code == 0 and "no kernel ran" in result.output
    assert all(len(rows[mode]) == 4 and min(map(float, rows[mode])) > 0 for mode in ("inference", "training"))
