"""Speed and memory against sequence length: the cases, and what is read from their curves."""

import itertools
import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

from fusedformer.benchmarks import selection
from fusedformer.benchmarks.harness.clock import ON_GPU
from fusedformer.benchmarks.harness.session import Case
from fusedformer.benchmarks.results_file import Entry, Results
from fusedformer.benchmarks.tables import Table
from fusedformer.benchmarks.workloads.attention import Attention
from fusedformer.benchmarks.workloads.linear_attention import LinearAttention
from fusedformer.benchmarks.workloads.stacks import Encoder

SERIES: dict[str, tuple[str, Attention | Encoder, list[str]]] = {  # title, work, the peers that run by default
    "causal": ("Causal attention", Attention(mask="causal"), ["default", "plain", "flash", "efficient"]),
    "window": (
        "Sliding-window attention",
        Attention(mask="window", described=True),
        ["default", "plain", "flex", "varlen"],
    ),
    "encoder": ("A whole encoder", Encoder(batch=1, length=128, layers=4), ["default", "plain", "fastpath-off"]),
    "linear": ("Linear attention, beside causal SDPA", LinearAttention(), ["default", "chunked", "fla"]),
}
FITTED_POINTS = 3  # An exponent is fitted to this many of the longest lengths that a provider ran.
TIE = 0.03  # A smaller difference in speed is a tie, which makes no crossover.


def length_name(length: float) -> str:
    return f"{length / 1024:.3g}k" if length >= 1024 else f"{length:.0f}"


def choose_cases(
    patterns: list[str], own: dict[str, Any], longest: int | None, only: list[str], quick: bool
) -> list[Case]:
    """Lengths from 128 up, at a constant number of tokens until the batch is down to one."""
    longest = longest or ((8192 if quick else 2**17) if ON_GPU else (512 if quick else 2048))
    lengths = [2**power for power in range(7, longest.bit_length(), 2 if quick and ON_GPU else 1)]
    tokens = 2**15 if ON_GPU else 256
    works = []
    for name in selection.matching(patterns, SERIES, "series"):
        for length in lengths:
            sizes = {"length": length, "batch": own["batch"] or max(1, tokens // length)}
            works.append((name, selection.customise(SERIES[name][1], own | sizes), sizes))
    selection.check_settings([work for _, work, _ in works], own)
    cases = selection.choose_providers([(name, work) for name, work, _ in works], only, [], quick)
    tags = {(name, work): sizes for name, work, sizes in works}

    def trimmed(case: Case) -> Case:
        usual = {"fusedformer", "fusedformer-torch", *SERIES[case.workload][2]}
        cells = [cell for cell in case.cells if only or cell.name in usual]
        return replace(case, cells=cells, tags=tags[case.workload, case.work])

    return [trimmed(case) for case in cases]


def check_same_shapes(cases: list[Case], results: Results) -> None:
    """A curve that went on with other settings would join points of two different workloads."""
    labels = {(case.workload, case.tags["length"]): case.work.label for case in cases}
    for entry in results.entries:
        if (label := labels.get((entry["workload"], entry["length"]), entry["case"])) != entry["case"]:
            raise ValueError(f"--resume needs the earlier run's settings: it has {entry['case']!r}, not {label!r}")


@dataclass
class Curve:
    series: str
    provider: str
    points: list[Entry]  # by length
    out_of_memory_at: int | None
    crossovers: list[dict[str, Any]]  # where we overtake this provider, or it overtakes us
    ours_faster: bool | None  # at the longest length that both ran

    def exponent(self, key: str) -> float | None:
        """p, where one sequence's time or memory grows as length^p."""
        points = [point for point in self.points if point[key] > 0][-FITTED_POINTS:]
        if len({point["length"] for point in points}) < 2:
            return None
        x, y = zip(*((math.log(p["length"]), math.log(p[key] / p["batch"])) for p in points), strict=True)
        return statistics.linear_regression(x, y).slope

    def summary(self) -> dict[str, Any]:
        exponents = {"time_exponent": self.exponent("median_ms"), "memory_exponent": self.exponent("peak_bytes")}
        return {key: value for key, value in vars(self).items() if key != "points"} | exponents


def _crossovers(leads: list[tuple[int, float]]) -> list[dict[str, Any]]:
    """Where our lead, the log of a speed ratio at each length, changes sign."""
    found = []
    for (short, before), (long, after) in itertools.pairwise(lead for lead in leads if abs(lead[1]) > TIE):
        if before * after < 0:
            length = short * (long / short) ** (before / (before - after))
            found.append({"length": round(length), "ours_faster_after": after > 0})
    return found


def curves(results: Results) -> list[Curve]:
    timed: dict[tuple[str, str], list[Entry]] = {}
    for entry in sorted(results.rows, key=lambda entry: (entry["length"], entry["provider"] != results.ours)):
        timed.setdefault((entry["workload"], entry["provider"]), []).append(entry)
    found = []
    for (series, provider), points in sorted(timed.items(), key=lambda item: item[0][0]):
        ours = {point["length"]: point["median_ms"] for point in timed.get((series, results.ours), [])}
        both = [point for point in points if point["length"] in ours and provider != results.ours]
        leads = [(point["length"], math.log(point["median_ms"] / ours[point["length"]])) for point in both]
        failed = [e for e in results.untimed if (e["workload"], e["provider"]) == (series, provider)]
        full = min((entry["length"] for entry in failed if entry["status"] == "out of memory"), default=None)
        decided = [lead > 0 for _, lead in leads if abs(lead) > TIE]
        found.append(Curve(series, provider, points, full, _crossovers(leads), decided[-1] if decided else None))
    return found


def stored_curves(results: Results) -> dict[str, Any]:
    return {"curves": [curve.summary() for curve in curves(results)]}


def table(found: list[Curve]) -> Table:
    lines = []
    for curve in found:
        exponents = (curve.exponent(key) for key in ("median_ms", "peak_bytes"))
        turns = [
            f"{'slower' if turn['ours_faster_after'] else 'faster'} from {length_name(turn['length'])}"
            for turn in curve.crossovers
        ]
        steady = {True: "never faster", False: "never slower", None: "-"}[curve.ours_faster]
        full = length_name(curve.out_of_memory_at) if curve.out_of_memory_at else "-"
        growth = ["-" if exponent is None else f"{exponent:.2f}" for exponent in exponents]
        lines.append([curve.series, curve.provider, *growth, full, ", ".join(turns) or steady])
    return Table(
        ["series", "provider", "time exponent", "memory exponent", "runs out of memory at", "its speed against ours"],
        lines,
    )
