"""Results as tables of text, for the terminal and for Markdown."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

import rich.table
from rich import box
from rich.text import Text

from fusedformer.benchmarks.results_file import Entry, Results, Standing, mean_ratios, overall_ratios
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS

NOT_KERNEL_TIMINGS = (
    "No GPU: these are NOT kernel timings. They time PyTorch's CPU operators at small sizes; "
    "the Triton kernels are only checked, in the interpreter."
)
SPEEDUP = "A speedup is the peer's time divided by ours, so above 1x we are faster and below 1x we are slower."
HOST = (
    "The first calls are on batches whose numbers of tokens are new. Busy is the share of a steady call in which the "
    "device works; for the rest it waits for the host."
)
SPEEDUP_COLUMNS = ["speedup over default", "speedup over best peer"]


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file neither breaks a line nor steers a terminal."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text)


class Markdown(str):
    """Text of our own that is already formatted, and so is not escaped."""


def escaped(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return text if isinstance(text, Markdown) else re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))


class Table(NamedTuple):
    header: list[str]
    lines: list[list[str]]

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold figures, and so align right."""
        return [
            all(re.fullmatch(r"[-\d.,/ %xk]+( of \d+)?", line[i]) for line in self.lines)
            for i in range(len(self.header))
        ]

    def __rich__(self) -> rich.table.Table:
        table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for name, numeric in zip(self.header, self.numeric, strict=True):
            table.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
        for line in self.lines:
            table.add_row(*(Text(printable(cell)) for cell in line))
        return table

    def markdown(self) -> str:
        rule = ["--:" if numeric else "---" for numeric in self.numeric]
        lines = [self.header, rule, *self.lines]
        return "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)


def figure(value: float | None, unit: str = "") -> str:
    """Three significant digits, never in exponent form."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}{unit}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _mib(entry: Entry | None) -> str:
    return figure(entry["peak_bytes"] / 2**20) if entry else "-"


def _peer(entry: Entry | None) -> str:
    return entry["provider"] if entry else "-"


def measured_on(results: Results) -> str:
    commits = dict.fromkeys(filter(None, (entry.get("commit", results.commit) for entry in results.rows)))
    at = f"commits {' and '.join(commits)}" if len(commits) > 1 else f"commit {next(iter(commits), 'unknown')}"
    return f"Measured on {results.device} with PyTorch {results.torch} and Triton {results.triton}, at {at}."


def about(results: Results) -> str:
    text = measured_on(results)
    if not results.entries:
        return "Nothing was measured."
    if not results.kernel_timings:
        return f"{text} {NOT_KERNEL_TIMINGS}"
    matmul, copy = results.ceilings["matmul_flops_per_s"] / 1e12, results.ceilings["copy_bytes_per_s"] / 1e12
    return f"{text} Ceilings measured in the run: {matmul:.0f} TFLOP/s in bf16, {copy:.2f} TB/s."


def providers_table(entries: list[Entry], ours: str) -> Table:
    """Every provider on one case, fastest first."""
    timed = sorted((entry for entry in entries if "status" not in entry), key=lambda entry: entry["median_ms"])
    mine = next((entry["median_ms"] for entry in timed if entry["provider"] == ours), None)
    lines = []
    for entry in timed:
        median = entry["median_ms"]
        spread = (entry["max_ms"] - entry["min_ms"]) / median if entry["samples"] > 1 else None
        speed = [figure(median), _percent(spread), f"{entry['tokens_per_s']:,.0f}"]
        lines.append([entry["provider"], *speed, _mib(entry), times(mine and median / mine)])
    return Table(["provider", "ms", "spread", "tokens/s", "peak MiB", "our speedup"], lines)


def excuse(entry: Entry) -> str:
    """Why a cell has no time."""
    if entry["status"] == "interpreted" and "error" in entry:
        return f"{entry['reason']}: relative error {entry['error']:.1e}"
    return f"{entry['status']}: {entry['reason']}" if entry["status"] in ("wrong", "error") else entry["reason"]


def in_order(standings: dict[str, list[Standing]]) -> list[tuple[str, list[Standing]]]:
    places = {name: place for place, name in enumerate(WORKLOADS)}
    return sorted(standings.items(), key=lambda item: places.get(item[0], len(places)))


def cases_table(results: Results, ours: str = "") -> Table:
    lines = []
    for workload, standings in in_order(results.standings(ours)):
        for standing in standings:
            mine = standing.ours
            speed = [figure(mine["median_ms"]), f"{mine['tokens_per_s']:,.0f}", _percent(mine.get("ceiling_share"))]
            memory = f"{_mib(mine)} / {_mib(standing.default)}"
            lines.append([workload, mine["case"], *speed, memory, *map(times, standing.ratios), _peer(standing.best)])
    header = ["workload", "case", "ms", "tokens/s", "of ceiling", "MiB, ours / default"]
    return Table([*header, *SPEEDUP_COLUMNS, "best peer"], lines)


def host_table(results: Results) -> Table:
    """What the host costs us, the default and the best peer: on new batches, and in the steady state."""
    lines = []
    for workload, standings in in_order(results.standings()):
        for standing in standings:
            for entry in {entry["provider"]: entry for entry in standing if entry}.values():
                if entry.keys() & {"first_ms", "busy_ms"}:
                    busy = min(entry["busy_ms"] / entry["median_ms"], 1) if "busy_ms" in entry else None
                    first = [figure(entry.get("first_ms")), str(entry.get("first_calls", "-"))]
                    steady = [figure(entry["median_ms"]), _percent(busy)]
                    lines.append([workload, entry["case"], entry["provider"], *first, *steady])
    return Table(["workload", "case", "provider", "first ms", "first calls", "steady ms", "busy"], lines)


def best_peers(standings: list[Standing]) -> list[str]:
    """Each peer that is the fastest on some case, the most frequent first."""
    return [name for name, _ in Counter(_peer(standing.best) for standing in standings).most_common()]


def workloads_table(results: Results) -> Table:
    """Each workload's two speedups beside its targets, on how many of its cases a peer is faster, and the mean."""

    def lost(standings: list[Standing]) -> str:
        return f"{sum((standing.ratios[1] or 1) < 1 for standing in standings)} of {len(standings)}"

    lines, workloads = [], results.standings()
    for name, standings in in_order(workloads):
        targets = WORKLOADS[name].targets if name in WORKLOADS and results.kernel_timings else ()
        aims = " / ".join(f"{target:g}" for target in targets) or "-"
        lines.append(
            [name, *map(times, mean_ratios(standings)), aims, ", ".join(best_peers(standings)), lost(standings)]
        )
    if workloads:
        every_case = [standing for standings in workloads.values() for standing in standings]
        mean = map(times, overall_ratios(workloads))
        lines.append([f"geometric mean of {len(workloads)}", *mean, "-", "-", lost(every_case)])
    return Table(["workload", *SPEEDUP_COLUMNS, "targets", "best peer", "cases lost"], lines)
