"""Writes the tables and plots of the README and the manual from benchmarks/results/."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from urllib.parse import quote

from fusedformer.benchmarks import files, peers, plots, scaling, tables
from fusedformer.benchmarks.results_file import Results, mean_ratios, overall_ratios
from fusedformer.benchmarks.tables import Markdown, Table, escaped, times
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS

NO_FIGURES = "No GPU figures exist yet. `fusedformer bench` measures them on your GPU."
SCALE_SUFFIX = "-scale"


def _around(path: Path, block: str) -> tuple[str, str]:
    """The page up to and including `<!-- block -->`, and from `<!-- /block -->` on."""
    begin, end = f"<!-- {block} -->", f"<!-- /{block} -->"
    with files.naming("read", path):
        page = path.read_bytes().decode()
    if not (page.count(begin) == page.count(end) == 1 and page.index(begin) < page.index(end)):
        raise ValueError(f"{path} must have the markers {begin} and {end}, once each and in that order")
    return page[: page.index(begin)] + begin, page[page.index(end) :]


def _fill(path: Path, around: tuple[str, str], text: str) -> None:
    before, after = around
    newline = "\r\n" if "\r\n" in before + after else "\n"
    files.write_text(path, before + f"\n{text}\n".replace("\n", newline) + after)


def _folded(title: str, table: Table) -> str:
    return f"<details><summary>{title}</summary>\n\n{table.markdown()}\n\n</details>"


def _peers_table(results: Results) -> Table:
    """Our speedup over every peer, by workload."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    cases = results.cases()
    for workload, standings in tables.in_order(results.standings()):
        for standing in standings:
            for entry in cases[workload, standing.ours["case"]]:
                if "status" not in entry and entry is not standing.ours:
                    ratios[workload][entry["provider"]].append(entry["median_ms"] / standing.ours["median_ms"])
    lines = []
    for workload, by_peer in ratios.items():
        means = sorted((geometric_mean(values), name) for name, values in by_peer.items())
        lines.append([workload, ", ".join(f"{name} {times(ratio)}" for ratio, name in means)])
    return Table(["workload", "our speedup over each peer"], lines)


def _untimed_table(results: Results) -> Table:
    workloads = defaultdict(list)
    for entry in results.untimed:
        workloads[entry["provider"], tables.excuse(entry)].append(entry["workload"])
    lines = [[name, reason, ", ".join(dict.fromkeys(names))] for (name, reason), names in sorted(workloads.items())]
    return Table(["provider", "reason", "workloads"], lines)


def _code(*names: str) -> Markdown:
    """Names of ours are set as code. Any other text from a results file is escaped."""
    return Markdown(", ".join(f"`{name}`" if re.fullmatch(r"[a-z0-9*-]+", name) else escaped(name) for name in names))


def _absent_table(results: Results) -> Table:
    return Table(
        ["peer that did not run", "workloads"], [[peer, _code(*names)] for peer, names in peers.absent(results)]
    )


def headline(results: Results, name: str) -> str:
    """The README's account of one run: every workload's speedups, their means, and what was and was not compared."""
    workloads, lines, best = results.standings(), [], []
    for workload, standings in tables.in_order(workloads):
        about = WORKLOADS[workload].about if workload in WORKLOADS else ""
        best += tables.best_peers(standings)
        lines.append(
            [_code(workload), about, *map(times, mean_ratios(standings)), _code(*tables.best_peers(standings))]
        )
    over_default, over_best = map(times, overall_ratios(workloads) or [None, None])
    lost = sum((mean_ratios(standings)[1] or 1) < 1 for standings in workloads.values())
    summary = (
        f"Over all {len(workloads)} workloads, losses included, the geometric mean speedup is **{over_default} over "
        f"unchanged PyTorch** and **{over_best} over the best peer that ran**.\nWe are slower than that peer on {lost}."
    )
    link = f"[Every case and peer.](docs/benchmarks.md#{quote(name)})"
    header = ["workload", "work", "speedup over unchanged PyTorch", "speedup over best peer", "best peer"]
    meanings = [[_code(peer), peers.MEANINGS[peer]] for peer in sorted(set(best) & peers.MEANINGS.keys())]
    parts = [
        f"{summary}\n{escaped(tables.measured_on(results))}\n{tables.SPEEDUP}\n{link}",
        Table(header, lines).markdown(),
        "The best peer is chosen for each case: the fastest correct one among those that ran.",
        _folded("What each of those peers runs", Table(["best peer", "what it runs"], meanings)),
        "These peers did not run on these workloads. Where one would be the fastest, our lead is smaller than shown.",
        _absent_table(results).markdown(),
    ]
    return "\n\n".join(parts)


def _section(name: str, results: Results, scale: Results | None, images: Path) -> str:
    folder = f"images/{quote(name)}"
    plots.scoreboard_plot(results, images / "scoreboard.png")
    parts = [f"### {escaped(name)}", f"{escaped(tables.about(results))}\n{tables.SPEEDUP}"]
    parts += [f"![Each workload's speedups]({folder}/scoreboard.png)", tables.workloads_table(results).markdown()]
    parts += [_absent_table(results).markdown(), _folded("Every case", tables.cases_table(results))]
    if (host := tables.host_table(results)).lines:
        parts += [_folded("First calls, and waiting for the host", host), tables.HOST]
    for variant, title in ("auto", "Where the default backend takes another path"), ("graphs", "With CUDA graphs"):
        if (cases := tables.cases_table(results, f"fusedformer-{variant}")).lines:
            parts.append(_folded(f"{title} (fusedformer-{variant})", cases))
    parts += [_folded("Every peer", _peers_table(results)), _folded("Cases with no time", _untimed_table(results))]
    if scale:
        curves = scaling.curves(scale)
        parts += [f"#### Sequence length on the {escaped(name)}", escaped(tables.about(scale))]
        parts += [f"![{path.stem}]({folder}/{path.name})" for path in plots.scaling_plots(scale, curves, images)]
        parts.append(scaling.table(curves).markdown())
    return "\n\n".join(parts)


def publish(root: Path) -> list[Path]:
    """Check every input, then write. The README's headline comes from the run with the most timed entries."""
    paths = sorted((root / "benchmarks" / "results").glob("*.json"))
    runs = {path.stem: Results.read(path, sweep=path.stem.endswith(SCALE_SUFFIX)) for path in paths}
    if on_cpu := [name for name, results in runs.items() if not results.kernel_timings]:
        raise ValueError(f"benchmarks/results/{on_cpu[0]}.json was not measured on a GPU")
    boards = {name: results for name, results in runs.items() if not name.endswith(SCALE_SUFFIX)}
    images, manual, readme = root / "docs" / "images", root / "docs" / "benchmarks.md", root / "README.md"
    pages = {manual: _around(manual, "results"), readme: _around(readme, "headline")}
    for page in pages:
        files.check_writable(page)
    sections = [_section(name, board, runs.get(name + SCALE_SUFFIX), images / name) for name, board in boards.items()]
    fullest = max(boards, key=lambda name: len(boards[name].rows), default=None)
    _fill(manual, pages[manual], "\n\n".join(sections) or NO_FIGURES)
    _fill(readme, pages[readme], headline(boards[fullest], fullest) if fullest else NO_FIGURES)
    return [manual, readme, *(images / name for name in boards)]
