"""The PNG plots."""

import itertools
import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from fusedformer.benchmarks import files
from fusedformer.benchmarks.results_file import Results, mean_ratios
from fusedformer.benchmarks.scaling import SERIES, Curve, length_name
from fusedformer.benchmarks.tables import in_order, printable

OURS, GREY = "#d9480f", "#5c6773"
PEERS = {"default": "#1864ab", "plain": GREY}
OTHERS = ["#2b8a3e", "#862e9c", "#0c8599", "#e0a100", "#c2255c", "#5c940d"]
STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
}


def _literal(text: str) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def _save(figure: Figure, path: Path) -> None:
    with files.replacing(path) as draft:
        figure.savefig(draft)


def _titled(size: tuple[float, float], title: str, device: str, kernel_timings: bool) -> Figure:
    figure = Figure(figsize=size)
    where = device if kernel_timings else "PyTorch's CPU operators: NOT kernel timings"
    figure.suptitle(_literal(f"{title}  ·  {where}"), x=0.008, ha="left", fontsize=12, fontweight="bold")
    return figure


def _draw_curve(panels: list[Axes], curve: Curve, color: str) -> Line2D:
    lengths = [point["length"] for point in curve.points]
    style: Any = {"color": color, "marker": "o", "markersize": 4, "linewidth": 1.4}
    if color == OURS:
        style |= {"linewidth": 2.6, "markersize": 5, "zorder": 3}
    for axes, key, unit in zip(panels, ("tokens_per_s", "flops_per_s", "peak_bytes"), (1, 1e12, 1), strict=True):
        values = [point[key] / unit for point in curve.points]
        (line,) = axes.plot(lengths, values, **style)
        if key != "flops_per_s" and curve.out_of_memory_at:
            axes.plot([lengths[-1], curve.out_of_memory_at], [values[-1]] * 2, ":", color=color)
            axes.plot(curve.out_of_memory_at, values[-1], "X", color=color, markersize=9)
        if key == "tokens_per_s":
            for turn in curve.crossovers:
                height = math.exp(np.interp(math.log(turn["length"]), np.log(lengths), np.log(values)))
                axes.plot(turn["length"], height, "D", color=color, markerfacecolor="white", markersize=7, zorder=4)
    time, memory = curve.exponent("median_ms"), curve.exponent("peak_bytes")
    growth = f"\ntime $L^{{{time:.1f}}}$, memory $L^{{{memory:.1f}}}$" if time and memory else ""
    line.set_label(_literal(curve.provider) + growth)
    return line


@matplotlib.rc_context(STYLE)
def scaling_plots(results: Results, curves: list[Curve], folder: Path) -> list[Path]:
    """One figure for each series: tokens a second, TFLOP/s and peak memory."""
    paths = []
    for series in dict.fromkeys(curve.series for curve in curves if curve.series in SERIES):
        shown = [curve for curve in curves if curve.series == series]
        case = shown[0].points[0]["case"].split()
        settings = " ".join(word for word in case[1:] if not (word[0] in "bL" and word[1:].isdigit()))
        figure = _titled((13, 4.5), f"{SERIES[series][0]} ({settings})", results.device, results.kernel_timings)
        panels = list(figure.subplots(1, 3))
        spare = itertools.cycle(OTHERS)
        colors = [
            OURS if curve.provider == results.ours else PEERS.get(curve.provider) or next(spare) for curve in shown
        ]
        handles = [_draw_curve(panels, curve, color) for curve, color in zip(shown, colors, strict=True)]
        if any(curve.out_of_memory_at for curve in shown):
            handles.append(Line2D([], [], ls="", marker="X", markersize=9, color="black", label="out of memory"))
        if any(curve.crossovers for curve in shown):
            handles.append(Line2D([], [], ls="", marker="D", mfc="white", color="black", label="crosses ours"))
        lengths = sorted({entry["length"] for entry in results.entries if entry["workload"] == series})
        for axes, title in zip(panels, ("Tokens a second", "TFLOP/s of visible work", "Peak memory"), strict=True):
            axes.set(title=title, xscale="log", xlabel="sequence length L")
            axes.set_xticks(lengths, [length_name(length) for length in lengths], fontsize=8)
            axes.set_xticks([], minor=True)
        for axes, unit in ((panels[0], ""), (panels[2], "B")):
            axes.set_yscale("log")
            low, high = axes.get_ylim()
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
            axes.yaxis.set(major_formatter=EngFormatter(unit), minor_formatter=NullFormatter())
        panels[1].set_ylim(bottom=0)
        figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 7), fontsize=9)
        panels[1].set_xlabel("sequence length L (exponents below are for one sequence)")
        paths.append(folder / f"scale-{series}.png")
        _save(figure, paths[-1])
    return paths


@matplotlib.rc_context(STYLE)
def scoreboard_plot(results: Results, path: Path) -> None:
    """Each workload's two speedups, as bars that start at parity."""
    workloads = {name: mean_ratios(standings) for name, standings in in_order(results.standings())}
    figure = _titled((9, 1.3 + 0.36 * len(workloads)), "Times faster", results.device, results.kernel_timings)
    axes = figure.subplots()
    for column, (label, color) in enumerate([("than unchanged PyTorch", OURS), ("than the best peer", GREY)]):
        known = [(place, ratio) for place, ratios in enumerate(workloads.values()) if (ratio := ratios[column])]
        places, widths = [place - 0.2 + 0.4 * column for place, _ in known], [ratio - 1 for _, ratio in known]
        bars = axes.barh(places, widths, 0.38, left=1, color=color, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}x" for _, ratio in known], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.set_yticks(range(len(workloads)), list(map(_literal, workloads)))
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.axvline(1, color="black", linewidth=1)
    figure.legend(loc="outside lower center", ncols=2)
    _save(figure, path)


@matplotlib.rc_context(STYLE)
def profile_plot(report: dict[str, Any], path: Path) -> None:
    """Time by kernel: a panel for each provider, on one scale."""
    title = f"{report['workload']}: {report['case']}"
    figure = _titled((13, 4.6), title, report["device"], report["kernel_timings"])
    for axes, entry, color in zip(
        figure.subplots(1, 2, sharex=True), report["providers"], (OURS, PEERS["default"]), strict=True
    ):
        kernels = entry["top"]
        bars = axes.barh(range(len(kernels)), [kernel["ms"] for kernel in kernels], color=color)
        axes.bar_label(
            bars, [f"{kernel['ms']:.2f} ms, {kernel['calls']:g} calls" for kernel in kernels], padding=3, fontsize=8
        )
        axes.set_yticks(range(len(kernels)), [_literal(kernel["name"][:44]) for kernel in kernels], fontsize=8)
        axes.set_ylim(max(len(other["top"]) for other in report["providers"]) - 0.4, -0.6)
        axes.set(title=f"{entry['provider']}: {entry['wall_ms']:.2f} ms a call", xlabel="ms a call")
        axes.margins(x=0.35)
        axes.grid(axis="y", visible=False)
    _save(figure, path)
