"""`pytest benchmarks`: the scoreboard under pytest-benchmark, for its comparisons between commits."""

from typing import Any

import pytest

from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.station import Station
from fusedformer.benchmarks.selection import choose_works
from fusedformer.benchmarks.workloads.work import OURS, Work

CASES = choose_works(["*"], {}, [], "half" if clock.ON_GPU else "quick")


@pytest.mark.benchmark(max_time=0.2, min_rounds=3)
@pytest.mark.parametrize("provider", [OURS if clock.ON_GPU else f"{OURS}-torch", "default"])
@pytest.mark.parametrize(("row", "work"), CASES, ids=[f"{row}-{work.label.replace(' ', '-')}" for row, work in CASES])
def test_speed(benchmark: Any, row: str, work: Work, provider: str) -> None:
    station = Station()
    assert not station.check(work, provider).fault
    tokens = station.load(work).tokens
    peak, _ = station.open(work, provider)
    benchmark.group = f"{row}: {work.label}" + ("" if clock.ON_GPU else " (CPU operators: NOT kernel timings)")
    benchmark.extra_info.update(tokens=tokens, peak_bytes=peak, kernel_timings=clock.ON_GPU)
    with station.calling(provider) as call:
        benchmark(clock.seconds_per_call, call)  # synchronises before and after
    station.release()
