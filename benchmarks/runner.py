"""Runs cases for a command: shows progress, prints results and saves them as they come."""

import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fusedformer.benchmarks import selection, tables
from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.session import Case, Cell, Session, default_workers, records
from fusedformer.benchmarks.output import Output
from fusedformer.benchmarks.results_file import Results
from fusedformer.benchmarks.workloads.work import OURS

console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 160)


def say(text: str, style: str | None = None) -> None:
    """Print one line that may hold text from a results file."""
    console.print(tables.printable(text), style=style)


def current_commit() -> str:
    """Empty unless the package runs from a checkout of its own."""
    root = Path(__file__).resolve().parents[1]  # An editable install is a tree of links.
    if not (root / ".git").exists() or not shutil.which("git"):
        return ""
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    return described.stdout.strip()


def show_case(results: Results, workload: str, case: str) -> None:
    entries = results.cases().get((workload, case), [])
    console.print()
    say(f"{workload}: {case}", "bold")
    if (table := tables.providers_table(entries, results.ours)).lines:
        console.print(table)
    for entry in entries:
        if "status" in entry:
            style = "red" if entry["status"] in ("wrong", "error") else "dim"
            say(f" {entry['provider']}: {tables.excuse(entry)}", style)


def run(
    cases: list[Case], output: Output, workers: int | None, seconds: float, box: float, commit: str, details: bool
) -> None:
    """Measure the cases that `output` lacks, and save each as it is finished. With `details`, print its table."""
    try:
        if remaining := selection.unfinished(cases, output.measured):
            _measure(remaining, output, workers, seconds, box, commit, details)
        else:
            say("Nothing is left to run.")
        output.save(complete=not selection.unfinished(cases, output.measured))
    finally:
        if output.set_aside:
            advice = "--resume runs what they lack; rename that file to keep them as they are."
            say(f"{output.path} keeps its earlier results. This run's are in {output.partial}: {advice}", "yellow")


def _measure(
    cases: list[Case], output: Output, workers: int | None, seconds: float, box: float, commit: str, details: bool
) -> None:
    if not clock.ON_GPU:
        console.print(tables.NOT_KERNEL_TIMINGS, style="yellow")
    bars = Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), console=console, transient=True)
    preparing = bars.add_task("compile and check", total=sum(len(case.units()) for case in cases))
    timing = bars.add_task("time", total=len(cases))
    finished, commit = list[Case](), commit or current_commit()

    def note(text: str) -> None:
        if not console.is_terminal:  # A log gets lines in place of bars.
            console.print(f"[{time.monotonic() - session.start:5.1f} s] {text}")

    def prepared(case: Case, unit: list[Cell], took: float) -> None:
        bars.advance(preparing)
        names = unit[0].name if unit[0].traits.compiled else "eager providers"
        note(f"prepared {case.workload}: {case.work.label}: {names} in {took:.1f} s")

    def record(case: Case) -> None:
        entries = [entry | {"commit": commit} for entry in records(case, output.measured.ceilings)]
        output.record(case.workload, case.work.label, [cell.name for cell in case.cells], entries)

    with bars, closing(Session(cases, workers or default_workers(), seconds, box)) as session:
        session.prepare(prepared)
        vars(output.measured).update(session.machine(), commit=commit)
        for case in session.measure():
            record(case)
            finished.append(case)
            bars.advance(timing)
            if details:
                show_case(output.results, case.workload, case.work.label)
            steps = ", ".join(f"{step} {ms}" for step, ms in case.spent.most_common(6))
            note(f"timed {len(finished)} of {len(cases)} in {case.spent.total()} ms: {steps}")
        for case in session.trace(finished if details and clock.ON_GPU else []):
            record(case)
    if len(finished) < len(cases):
        console.print(f"Out of time, with {len(cases) - len(finished)} cases left. --resume goes on from here.")


def sign_off(results: Results) -> None:
    """Say what the figures are. The exit status is 1 if one of our providers was wrong or raised."""
    say(tables.about(results), None if results.kernel_timings else "yellow")
    if ours := [entry for entry in results.entries if entry["provider"] == OURS]:
        passed = sum(entry.get("status", "interpreted") == "interpreted" for entry in ours)
        say(f"The Triton kernels passed the check on {passed} of {len(ours)} cases.")
    for entry in results.faults():
        say(f"FAILED {entry['provider']} on {entry['workload']}: {entry['case']}: {tables.excuse(entry)}")
    if results.faults():
        raise typer.Exit(1)


def conclude(results: Results) -> None:
    if (host := tables.host_table(results)).lines:
        console.print("", host, "", tables.HOST, sep="\n")
    console.print("", tables.cases_table(results), "", tables.workloads_table(results), "", tables.SPEEDUP, sep="\n")
    sign_off(results)
