"""Runs cases for a command: shows progress, prints results and saves them as they come."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fusedformer.benchmarks import tables
from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.session import Case, Cell, Session, default_workers, records
from fusedformer.benchmarks.results_file import Results

console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 160)


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def check_writable(*paths: Path | None) -> None:
    """Make each file's folder and try it, to fail before the run and not after it."""
    for path in filter(None, paths):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}: {path.parent}") from None


def check_destination(results: Results, path: Path | None) -> None:
    if results.device and results.device != clock.device_name():
        raise ValueError(f"{path} holds results from {results.device}, and this is {clock.device_name()}")
    check_writable(path)


def _current_commit() -> str:
    """Empty unless the package runs from a checkout of its own."""
    root = Path(__file__).parents[1]
    if not (root / ".git").exists():
        return ""
    return subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True).stdout.decode()


def show_case(results: Results, workload: str, case: str) -> None:
    entries = results.cases().get((workload, case), [])
    console.print(f"\n{workload}: {case}", style="bold")
    if (table := tables.providers_table(entries, results.ours)).lines:
        console.print(table)
    for entry in entries:
        if "status" in entry:
            style = "red" if entry["status"] in ("wrong", "error") else "dim"
            console.print(f" {entry['provider']}: {tables.excuse(entry)}", style=style)


def run(
    cases: list[Case],
    results: Results,
    path: Path | None,
    workers: int | None,
    seconds: float,
    box: float,
    commit: str,
    details: bool,
) -> None:
    """Add the cases to `results`. With `details`, print each one's table."""
    if not cases:
        console.print("Nothing is left to run.")
        return
    if not clock.ON_GPU:
        console.print(tables.NOT_KERNEL_TIMINGS, style="yellow")
    bars = Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn(), console=console, transient=True)
    preparing = bars.add_task("compile and check", total=sum(len(case.units()) for case in cases))
    timing = bars.add_task("time", total=len(cases))
    finished, commit = 0, commit or _current_commit().strip()

    def note(text: str) -> None:
        if not console.is_terminal:  # a log gets lines in place of bars
            console.print(f"[{time.monotonic() - session.start:5.1f} s] {text}")

    def prepared(case: Case, unit: list[Cell], took: float) -> None:
        bars.advance(preparing)
        names = unit[0].name if unit[0].traits.compiled else "eager providers"
        note(f"prepared {case.workload}: {case.work.label}: {names} in {took:.1f} s")

    with bars, closing(Session(cases, workers or default_workers(), seconds, box)) as session:
        session.prepare(prepared)
        vars(results).update(session.machine(), commit=commit)
        for finished, case in enumerate(session.measure(), 1):
            entries = [entry | {"commit": commit} for entry in records(case, results.ceilings)]
            results.replace(case.workload, case.work.label, [cell.name for cell in case.cells], entries)
            if path:
                results.write(path)
            bars.advance(timing)
            if details:
                show_case(results, case.workload, case.work.label)
            steps = ", ".join(f"{step} {ms}" for step, ms in case.spent.most_common(6))
            note(f"timed {finished} of {len(cases)} in {case.spent.total()} ms: {steps}")
    if finished < len(cases):
        console.print(f"Out of time, with {len(cases) - finished} cases left. --resume goes on from here.")


def sign_off(results: Results) -> None:
    """Say what the figures are. The exit status is 1 if one of our providers was wrong or raised."""
    console.print(tables.about(results), style=None if results.kernel_timings else "yellow")
    for entry in results.faults():
        console.print(f"FAILED {entry['provider']} on {entry['workload']}: {entry['case']}: {tables.excuse(entry)}")
    if results.faults():
        raise typer.Exit(1)


def conclude(results: Results) -> None:
    console.print("", tables.cases_table(results), "", tables.rows_table(results), "", sep="\n")
    sign_off(results)
