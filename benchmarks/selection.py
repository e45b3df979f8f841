"""Turns a command's arguments into the cases to run. Bad arguments raise ValueError."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from fusedformer.benchmarks.harness.clock import ON_GPU
from fusedformer.benchmarks.harness.session import Case
from fusedformer.benchmarks.results_file import Results
from fusedformer.benchmarks.workloads.rows import ROWS
from fusedformer.benchmarks.workloads.work import OURS, Provider, Work


def matching(patterns: list[str], known: Iterable[str], kind: str) -> list[str]:
    names = list(dict.fromkeys(known))
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise ValueError(f"unknown {kind} {pattern!r}; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def customise(work: Work, own: dict[str, Any]) -> Work:
    """`work`, shrunk where there is no GPU, with those of the user's settings that it has."""
    settings = {name: value for name, value in own.items() if value is not None and hasattr(work, name)}
    return replace(work if ON_GPU else work.small(), **settings)


def check_settings(works: list[Work], own: dict[str, Any]) -> None:
    for name, value in own.items():
        if value is not None and not any(hasattr(work, name) for work in works):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to the chosen workloads")


def choose_works(patterns: list[str], own: dict[str, Any], words: list[str], size: str) -> list[tuple[str, Work]]:
    """`size` is "quick" for each row's first and last case, "half", or empty for all."""
    chosen = []
    for name in matching(patterns, ROWS, "workload"):
        try:
            works = [customise(work, own) for work in (ROWS[name].half if size == "half" else ROWS[name].cases)]
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        works = [work for work in works if not words or any({*w.split()} <= {*work.label.split()} for w in words)]
        chosen += [(name, work) for work in dict.fromkeys(works[:1] + works[-1:] if size == "quick" else works)]
    if not chosen:
        raise ValueError(f"no case has the words {' or '.join(map(repr, words))}; --list shows the cases")
    check_settings([work for _, work in chosen], own)
    return chosen


def _skips(pattern: str, row: str, provider: str) -> bool:
    return fnmatch(provider, pattern) or fnmatch(f"{row}/{provider}", pattern)


def choose_providers(works: list[tuple[str, Work]], only: list[str], skip: list[str], quick: bool) -> list[Case]:
    """Unless they are named, compiled peers run only in a full run on a GPU."""
    pairs = [(row, name) for row, work in works for name in work.providers(ON_GPU)]
    named = matching(only, (name for _, name in pairs), "provider")
    for pattern in skip:
        if not any(_skips(pattern, *pair) for pair in pairs):
            names = ", ".join(dict.fromkeys(name for _, name in pairs))
            raise ValueError(
                f"--skip {pattern!r} matches no PROVIDER or ROW/PROVIDER of these rows, which have {names}"
            )
    if OURS in named and not ON_GPU:
        named.append(f"{OURS}-torch")

    def case_of(row: str, work: Work) -> Case:
        def wanted(name: str, provider: Provider) -> bool:
            if any(_skips(pattern, row, name) for pattern in skip):
                return False
            return name in named if only else not provider.compiled or (ON_GPU and not quick)

        return Case.of(row, work, wanted)

    cases = [case for row, work in works if (case := case_of(row, work)).cells]
    if not cases:
        raise ValueError("--skip leaves no provider to run")
    return cases


def unfinished(cases: list[Case], results: Results) -> list[Case]:
    """The cases with a cell that `results` lacks or ran out of time for. They run whole, to stay interleaved."""
    known = results.cases()

    def finished(case: Case) -> bool:
        entries = known.get((case.workload, case.work.label), [])
        done = {entry["provider"] for entry in entries if entry.get("status") != "out of time"}
        return bool(entries) and all(cell.name in done or cell.name == f"{OURS}-auto" for cell in case.cells)

    return [case for case in cases if not finished(case)]
