"""`fusedformer compile`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.compile_report import OfflineCase, SkipLargeOperators
from fusedformer.benchmarks.tuning.compiler import Compiler
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU, so it runs where time is cheap"),
    pytest.mark.xdist_group("compile"),
]


def test_the_report_lists_real_launches_even_under_the_interpreter(tmp_path):
    file = tmp_path / "report.json"
    result = CliRunner().invoke(app, ["compile", "--arch", "sm_90", "encoder-padded", "--json", str(file)])
    assert result.exit_code == 0, result.output
    entries = json.loads(file.read_text())
    assert sum(entry["tensor_core_instructions"] > 0 for entry in entries) >= 2  # attention and feed-forward
    assert "norm_forward" in [entry["kernel"] for entry in entries]
    for entry in entries:
        assert entry["workload"] == "encoder-padded" and entry["kernel"] in result.output
        assert 0 < entry["registers"] <= 255 and entry["shared_bytes"] <= 227 * 1024
        assert entry["spill_bytes"] == 0 and not entry["serialized_wgmma"]


def test_every_workload_reaches_the_kernels_at_full_size():
    with Compiler() as compiler:
        plans = {name: compiler.plan(OfflineCase(workload.cases[-1], 90)) for name, workload in WORKLOADS.items()}
        assert {name: plan.exception() for name, plan in plans.items() if plan.exception() or not plan.result()} == {}


def test_large_operators_are_skipped_and_small_ones_keep_their_values():
    with SkipLargeOperators(), torch.autocast("cpu", torch.bfloat16):
        x = torch.ones(1000, 1000)
        assert x.mul_(2) is x and (x @ x.T).dtype == torch.bfloat16
        assert x.sum().item() == 0 and torch.ones(5).sum().item() == 5


@pytest.mark.parametrize(("arguments", "hint"), [(["encoder-paded"], "encoder-padded"), (["--arch", "90"], "sm_90")])
def test_a_mistake_lists_the_choices(arguments, hint):
    result = CliRunner().invoke(app, ["compile", *arguments])
    assert result.exit_code == 2 and hint in result.output
