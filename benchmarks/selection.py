"""Turns a command's arguments into the cases to run. Bad arguments raise ValueError."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

from fusedformer.benchmarks.harness.clock import ON_GPU
from fusedformer.benchmarks.harness.session import Case
from fusedformer.benchmarks.results_file import Results
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
from fusedformer.benchmarks.workloads.work import OURS, Provider, Work

CASE_WORDS = """\
In a case's name, b is the batch size, L the length, h the heads (query/KV), d the head dim, w the window, t the tokens,
p the dropout rate and new the tokens generated. 12x768/3072 is layers x width / feed-forward width."""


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
    """`size` is "quick" for each workload's first and last case, "first", "half", or empty for all."""
    chosen = []
    for name in matching(patterns, WORKLOADS, "workload"):
        try:
            works = [
                customise(work, own) for work in (WORKLOADS[name].half if size == "half" else WORKLOADS[name].cases)
            ]
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        works = [work for work in works if not words or any({*w.split()} <= {*work.label.split()} for w in words)]
        works = {"quick": works[:1] + works[-1:], "first": works[:1]}.get(size, works)
        chosen += [(name, work) for work in dict.fromkeys(works)]
    if not chosen:
        raise ValueError(f"no case has the words {' or '.join(map(repr, words))}; --list shows the cases")
    check_settings([work for _, work in chosen], own)
    return chosen


def _skips(pattern: str, workload: str, provider: str) -> bool:
    return fnmatch(provider, pattern) or fnmatch(f"{workload}/{provider}", pattern)


def choose_providers(works: list[tuple[str, Work]], only: list[str], skip: list[str], quick: bool) -> list[Case]:
    """Unless they are named, compiled peers run only in a full run on a GPU."""
    pairs = [(workload, name) for workload, work in works for name in work.providers(ON_GPU)]
    named = matching(only, (name for _, name in pairs), "provider")
    for pattern in skip:
        if not any(_skips(pattern, *pair) for pair in pairs):
            names = ", ".join(dict.fromkeys(name for _, name in pairs))
            raise ValueError(
                f"--skip {pattern!r} matches no PROVIDER or WORKLOAD/PROVIDER of these workloads, which have {names}"
            )
    if OURS in named and not ON_GPU:
        named.append(f"{OURS}-torch")

    def case_of(workload: str, work: Work) -> Case:
        def wanted(name: str, provider: Provider) -> bool:
            if any(_skips(pattern, workload, name) for pattern in skip):
                return False
            return name in named if only else not provider.compiled or (ON_GPU and not quick)

        return Case.of(workload, work, wanted)

    cases = [case for workload, work in works if (case := case_of(workload, work)).cells]
    if not cases:
        raise ValueError("--skip leaves no provider to run")
    return cases


def describe(cases: list[Case]) -> str:
    """Each workload in words, then its cases with their providers."""
    lines = []
    for name, group in itertools.groupby(cases, lambda case: case.workload):
        lines.append(f"{name}: {WORKLOADS[name].about}")
        lines += [f"  {case.work.label}: {' '.join(cell.name for cell in case.cells)}" for case in group]
    shrunk = [] if ON_GPU else ["There is no GPU, so the cases are smaller than their descriptions."]
    return "\n".join([*lines, "", CASE_WORDS, *shrunk])


def unfinished(cases: list[Case], results: Results) -> list[Case]:
    """The cases with a cell that `results` lacks or ran out of time for. All their providers run again, in turns."""
    known = results.cases()

    def finished(case: Case) -> bool:
        entries = known.get((case.workload, case.work.label), [])
        done = {entry["provider"] for entry in entries if entry.get("status") != "out of time"}
        return bool(entries) and all(cell.name in done or cell.name == f"{OURS}-auto" for cell in case.cells)

    return [case for case in cases if not finished(case)]
