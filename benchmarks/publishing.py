"""Writes the tables and plots of the README and the manual from benchmarks/results/."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from fusedformer.benchmarks import plots, scaling, tables
from fusedformer.benchmarks.results_file import Results, mean_ratios
from fusedformer.benchmarks.tables import Table, times
from fusedformer.benchmarks.workloads.rows import ROWS

NO_FIGURES = "No GPU figures exist yet. `fusedformer bench` measures them on your GPU."
SCALE_SUFFIX = "-scale"


def _fill(path: Path, block: str, text: str) -> None:
    """Replace what stands between `<!-- block -->` and `<!-- /block -->`."""
    begin, end = f"<!-- {block} -->", f"<!-- /{block} -->"
    page, count = re.subn(f"{begin}.*?{end}", lambda _: f"{begin}\n{text}\n{end}", path.read_text(), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{path} must have the markers {begin} and {end}, once")
    path.write_text(page)


def _folded(title: str, table: Table) -> str:
    return f"<details><summary>{title}</summary>\n\n{table.markdown()}\n\n</details>"


def _peers_table(results: Results) -> Table:
    """Our ratio against every peer, by row."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    cases = results.cases()
    for row, standings in tables.in_order(results.standings()):
        for standing in standings:
            for entry in cases[row, standing.ours["case"]]:
                if "status" not in entry and entry is not standing.ours:
                    ratios[row][entry["provider"]].append(entry["median_ms"] / standing.ours["median_ms"])
    lines = []
    for row, peers in ratios.items():
        means = sorted((geometric_mean(values), name) for name, values in peers.items())
        lines.append([row, ", ".join(f"{name} {times(ratio)}" for ratio, name in means)])
    return Table(["row", "how many times faster we are"], lines)


def _untimed_table(results: Results) -> Table:
    rows = defaultdict(list)
    for entry in results.untimed:
        rows[entry["provider"], tables.excuse(entry)].append(entry["workload"])
    lines = [[name, reason, ", ".join(dict.fromkeys(names))] for (name, reason), names in sorted(rows.items())]
    return Table(["provider", "reason", "rows"], lines)


def _headline(results: Results, name: str) -> str:
    lines = [
        [f"`{row}`", ROWS[row].about, *map(times, mean_ratios(standings))]
        for row, standings in tables.in_order(results.standings())
        if row in ROWS
    ]
    table = Table(["row", "work", "x unchanged PyTorch", "x best peer"], lines)
    where = f"How many times faster the kernels are on an {results.device} with PyTorch {results.torch}"
    return f"{where}; below 1 is a loss. [Every case and peer.](docs/benchmarks.md#{name})\n\n{table.markdown()}"


def _section(name: str, results: Results, scale: Results | None, images: Path) -> str:
    images.mkdir(parents=True, exist_ok=True)
    plots.scoreboard_plot(results, images / "scoreboard.png")
    parts = [f"### {name}", tables.about(results), f"![Each row's ratios](images/{name}/scoreboard.png)"]
    parts += [tables.rows_table(results).markdown(), _folded("Every case", tables.cases_table(results))]
    for variant, title in ("auto", "Where the default backend takes another path"), ("graphs", "With CUDA graphs"):
        if (cases := tables.cases_table(results, f"fusedformer-{variant}")).lines:
            parts.append(_folded(f"{title} (fusedformer-{variant})", cases))
    parts += [_folded("Every peer", _peers_table(results)), _folded("Cells with no time", _untimed_table(results))]
    if scale:
        curves = scaling.curves(scale)
        parts += [f"#### Sequence length on the {name}", tables.about(scale)]
        parts += [f"![{path.stem}](images/{name}/{path.name})" for path in plots.scaling_plots(scale, curves, images)]
        parts.append(scaling.table(curves).markdown())
    return "\n\n".join(parts)


def publish(root: Path) -> list[Path]:
    """The README's headline comes from the run with the most timed cells."""
    runs = {path.stem: Results.read(path) for path in sorted((root / "benchmarks" / "results").glob("*.json"))}
    if on_cpu := [name for name, results in runs.items() if not results.kernel_timings]:
        raise ValueError(f"benchmarks/results/{on_cpu[0]}.json was not measured on a GPU")
    boards = {name: results for name, results in runs.items() if not name.endswith(SCALE_SUFFIX)}
    images, manual, readme = root / "docs" / "images", root / "docs" / "benchmarks.md", root / "README.md"
    sections = [_section(name, board, runs.get(name + SCALE_SUFFIX), images / name) for name, board in boards.items()]
    _fill(manual, "results", "\n\n".join(sections) or NO_FIGURES)
    fullest = max(boards, key=lambda name: len(boards[name].rows), default=None)
    _fill(readme, "headline", _headline(boards[fullest], fullest) if fullest else NO_FIGURES)
    return [manual, readme, *(images / name for name in boards)]
