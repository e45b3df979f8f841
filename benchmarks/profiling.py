"""Where one call's time goes, for our provider and one peer."""

import functools
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusedformer.benchmarks import files
from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.case_runner import CaseRunner
from fusedformer.benchmarks.runner import console
from fusedformer.benchmarks.tables import NOT_KERNEL_TIMINGS, Table, figure
from fusedformer.benchmarks.workloads.work import OURS, Work
from fusedformer.kernels.runtime.compat import HAS_TRITON

TRACED_CALLS = 3
SHOWN = 12  # kernels in the table and the plot; the JSON has them all


@functools.cache
def short_name(kernel: str) -> str:
    """A C++ kernel's name without its namespaces and types, but with the functor that says what it computes."""
    name, _, types = kernel.removeprefix("void ").replace("(anonymous namespace)::", "").partition("<")
    if not types:
        return name
    functors = re.findall(r"\b(\w*(?:Functor\w*|Impl|_kernel_cuda|_kernel|Ops)|cutlass_\w+)\b", types)
    functors = [functor for functor in functors if not functor.startswith("gpu_kernel")]
    return name.split("::")[-1] + (f"<{functors[0]}>" if functors else "")


def _host_seconds(call: Callable[[], object]) -> float:
    """Until the call returns, with the GPU idle at its start."""
    clock.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _kernels(call: Callable[[], object], calls: int, trace_path: Path) -> list[dict[str, Any]]:
    """A call's time by GPU kernel or, without a GPU, by operator; longest first."""
    trace = clock.trace(call, calls)
    with files.replacing(trace_path) as draft:
        trace.export_chrome_trace(str(draft))
    totals: dict[str, dict[str, Any]] = {}
    for name, count, ms in clock.spans(trace):
        total = totals.setdefault(short_name(name), {"name": short_name(name), "ms": 0.0, "calls": 0})
        total["ms"] += ms
        total["calls"] += count
    per_call = [total | {key: total[key] / calls for key in ("ms", "calls")} for total in totals.values()]
    return sorted(per_call, key=lambda total: -total["ms"])


def _top(kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rest = kernels[SHOWN - 1 :]
    total = {"name": f"{len(rest)} others"} | {key: sum(kernel[key] for kernel in rest) for key in ("ms", "calls")}
    return kernels if len(kernels) <= SHOWN else [*kernels[: SHOWN - 1], total]


def _planned_launches(work: Work) -> dict[str, int]:
    """The Triton launches that our call would make on an H100."""
    from fusedformer.benchmarks.offline import launches_of

    return dict(Counter(launch.name for launch in launches_of(work.call("cpu"), 90)))


def _time(runner: CaseRunner, work: Work, peer: str, calls: int) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for name in (OURS if clock.ON_GPU else f"{OURS}-torch", peer):
        try:
            fault = runner.check(work, name).fault
        except Exception as error:
            raise ValueError(f"{name} cannot run this case: {type(error).__name__}: {error}") from error
        if fault:
            raise ValueError(f"{name} is wrong on this case: {fault}")
        peak, _ = runner.open(work, name)
        with runner.calling(name) as call:
            host = statistics.median(_host_seconds(call) for _ in range(calls))
        wall = runner.sample(name, calls)
        entries.append({"provider": name, "wall_ms": 1e3 * wall, "host_ms": 1e3 * host, "peak_bytes": peak})
    return entries


def _trace(runner: CaseRunner, work: Work, entries: list[dict[str, Any]], calls: int, folder: Path) -> dict[str, Any]:
    for entry in entries:
        with runner.calling(entry["provider"]) as call:
            kernels = _kernels(call, min(calls, TRACED_CALLS), folder / f"trace-{entry['provider']}.json")
        entry |= {"busy_ms": sum(k["ms"] for k in kernels), "launches": sum(k["calls"] for k in kernels)}
        entry |= {"kernels": kernels, "top": _top(kernels)}
    report = {"case": work.label, "device": clock.device_name(), "kernel_timings": clock.ON_GPU}
    report |= {"tiles_skipped": work.hidden_tiles(runner.inputs(work, 1)[0]), "providers": entries}
    runner.release()
    return report | ({"planned_launches": _planned_launches(work)} if HAS_TRITON and not clock.ON_GPU else {})


def run(works: dict[str, Work], peers: dict[str, str], calls: int, folders: dict[str, Path]) -> list[dict[str, Any]]:
    """Profile each workload's case. All are timed first, because the profiler slows launches from then on."""
    paths = {name: folder / "profile.json" for name, folder in folders.items()}
    for path in paths.values():
        files.check_output(path, "a profile", lambda held: "providers" in json.loads(held))
    runners, reports = {name: CaseRunner() for name in works}, []
    with console.status("profiling"):
        timed = {name: _time(runners[name], work, peers[name], calls) for name, work in works.items()}
        for name, work in works.items():
            reports.append({"workload": name} | _trace(runners[name], work, timed[name], calls, folders[name]))
            files.write_text(paths[name], json.dumps(reports[-1], indent=1) + "\n")
            _show(reports[-1], folders[name])
    return reports


def _show(report: dict[str, Any], folder: Path) -> None:
    entries, unit = report["providers"], "kernel" if clock.ON_GPU else "operator"
    console.print(f"{report['workload']}: {report['case']}, on {report['device']}", style="bold")
    for entry in entries:
        lines = [
            [k["name"][:70], f"{k['calls']:g}", figure(k["ms"]), f"{k['ms'] / entry['busy_ms']:.0%}"]
            for k in entry["top"]
        ]
        console.print(f"\n{entry['provider']}", Table([unit, "calls", "ms", "share"], lines))
    totals = {"wall_ms": "wall time, ms", "host_ms": "host time, ms", "busy_ms": f"time in {unit}s, ms"}
    lines = [[label, *(figure(entry[key]) for entry in entries)] for key, label in totals.items()]
    lines.append(["launches" if clock.ON_GPU else "operator calls", *(f"{entry['launches']:g}" for entry in entries)])
    lines.append(["peak MiB", *(figure(entry["peak_bytes"] / 2**20) for entry in entries)])
    console.print("\nOne call", Table(["", *(entry["provider"] for entry in entries)], lines), "")
    if report["tiles_skipped"] is not None:
        console.print(
            f"Tiles skipped: the mask hides {report['tiles_skipped']:.0%} of the 128 x 128 score tiles whole."
        )
    if planned := report.get("planned_launches"):
        console.print(f"Triton launches on an H100: {', '.join(f'{n} {name}' for name, n in planned.items())}.")
    console.print(f"Results and traces are in {folder}. Open a trace at ui.perfetto.dev.\n")
    if not clock.ON_GPU:
        console.print(NOT_KERNEL_TIMINGS.partition(";")[0] + ".", style="yellow")
