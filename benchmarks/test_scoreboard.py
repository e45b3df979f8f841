"""`pytest benchmarks`: the scoreboard under pytest-benchmark, for its comparisons between commits."""

from typing import Any

import pytest

from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.case_runner import CaseRunner
from fusedformer.benchmarks.selection import choose_works
from fusedformer.benchmarks.workloads.work import OURS, Work

CASES = choose_works(["*"], {}, [], "half" if clock.ON_GPU else "quick")
IDS = [f"{workload}-{work.label.replace(' ', '-')}" for workload, work in CASES]


@pytest.mark.benchmark(max_time=0.2, min_rounds=3)
@pytest.mark.parametrize("provider", [OURS if clock.ON_GPU else f"{OURS}-torch", "default"])
@pytest.mark.parametrize(("workload", "work"), CASES, ids=IDS)
def test_speed(benchmark: Any, workload: str, work: Work, provider: str) -> None:
    runner = CaseRunner()
    assert not runner.check(work, provider).fault
    tokens = runner.load(work).tokens
    peak, _ = runner.open(work, provider)
    benchmark.group = f"{workload}: {work.label}" + ("" if clock.ON_GPU else " (CPU operators: NOT kernel timings)")
    benchmark.extra_info.update(tokens=tokens, peak_bytes=peak, kernel_timings=clock.ON_GPU)
    with runner.calling(provider) as call:
        benchmark(clock.seconds_per_call, call)  # This synchronises before and after each call.
    runner.release()
