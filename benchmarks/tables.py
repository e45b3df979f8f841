"""Results as tables of text, for the terminal and for Markdown."""

import re
from collections import Counter
from typing import NamedTuple

import rich.table
from rich import box
from rich.text import Text

from fusedformer.benchmarks.results_file import Entry, Results, Standing, mean_ratios
from fusedformer.benchmarks.workloads.rows import ROWS

NOT_KERNEL_TIMINGS = (
    "No GPU: these are NOT kernel timings. They time PyTorch's CPU operators at small sizes; "
    "the Triton kernels are only checked, in the interpreter."
)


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
            table.add_column(name, justify="right" if numeric else "left", overflow="fold")
        for line in self.lines:
            table.add_row(*map(Text, line))
        return table

    def markdown(self) -> str:
        rule = ["--:" if numeric else "---" for numeric in self.numeric]
        lines = [self.header, rule, *self.lines]
        return "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines)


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


def about(results: Results) -> str:
    commits = " and ".join(dict.fromkeys(entry.get("commit", "") for entry in results.rows)) or results.commit
    text = f"{results.device}, PyTorch {results.torch}, Triton {results.triton}, commit {commits or 'unknown'}."
    if not results.device:
        return "Nothing was measured."
    if not results.kernel_timings:
        return f"{text} {NOT_KERNEL_TIMINGS}"
    matmul, copy = results.ceilings["matmul_flops_per_s"] / 1e12, results.ceilings["copy_bytes_per_s"] / 1e12
    return f"{text} Ceilings measured in the run: {matmul:.0f} TFLOP/s in bf16, {copy:.2f} TB/s."


def providers_table(entries: list[Entry], ours: str) -> Table:
    """Every provider on one case, fastest first. "ours" is how many times faster we are."""
    timed = sorted((entry for entry in entries if "status" not in entry), key=lambda entry: entry["median_ms"])
    mine = next((entry["median_ms"] for entry in timed if entry["provider"] == ours), None)
    lines = []
    for entry in timed:
        median = entry["median_ms"]
        spread = (entry["max_ms"] - entry["min_ms"]) / median if entry["samples"] > 1 else None
        speed = [figure(median), _percent(spread), f"{entry['tokens_per_s']:,.0f}"]
        lines.append([entry["provider"], *speed, _mib(entry), times(mine and median / mine)])
    return Table(["provider", "ms", "spread", "tokens/s", "peak MiB", "ours"], lines)


def excuse(entry: Entry) -> str:
    """Why a cell has no time."""
    if entry["status"] == "interpreted":
        return f"{entry['reason']}: relative error {entry['error']:.1e}"
    return f"{entry['status']}: {entry['reason']}" if entry["status"] in ("wrong", "error") else entry["reason"]


def in_order(standings: dict[str, list[Standing]]) -> list[tuple[str, list[Standing]]]:
    places = {name: place for place, name in enumerate(ROWS)}
    return sorted(standings.items(), key=lambda item: places.get(item[0], len(places)))


def cases_table(results: Results, ours: str = "") -> Table:
    lines = []
    for row, standings in in_order(results.standings(ours)):
        for standing in standings:
            mine = standing.ours
            speed = [figure(mine["median_ms"]), f"{mine['tokens_per_s']:,.0f}", _percent(mine.get("ceiling_share"))]
            memory = f"{_mib(mine)} / {_mib(standing.default)}"
            lines.append([row, mine["case"], *speed, memory, *map(times, standing.ratios), _peer(standing.best)])
    header = ["row", "case", "ms", "tokens/s", "of ceiling", "MiB, ours / default", "x default", "x best", "best peer"]
    return Table(header, lines)


def rows_table(results: Results) -> Table:
    """Each row's two ratios beside its targets, and on how many of its cases a peer is faster."""
    lines = []
    for row, standings in in_order(results.standings()):
        best = Counter(_peer(standing.best) for standing in standings).most_common(2)
        lost = sum((standing.ratios[1] or 1) < 1 for standing in standings)
        targets = (
            " / ".join(f"{target:g}" for target in ROWS[row].targets) if row in ROWS and results.kernel_timings else "-"
        )
        ratios = map(times, mean_ratios(standings))
        lines.append([row, *ratios, targets, ", ".join(name for name, _ in best), f"{lost} of {len(standings)}"])
    return Table(["row", "x default", "x best", "targets", "best peer", "cases lost"], lines)
