"""The results file, and the speedups that are read from it."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from fusedformer.benchmarks import files, results_format

Entry = dict[str, Any]  # one provider on one case


class Standing(NamedTuple):
    """How we did on one case. A ratio above 1 means that we are faster."""

    ours: Entry
    default: Entry | None
    best: Entry | None

    def ratio(self, peer: Entry | None) -> float | None:
        return peer["median_ms"] / self.ours["median_ms"] if peer else None

    @property
    def ratios(self) -> tuple[float | None, float | None]:
        return self.ratio(self.default), self.ratio(self.best)


def _cell(entry: Entry) -> tuple[str, str, str]:
    return entry["workload"], entry["case"], entry["provider"]


def _means(pairs: Iterable[Iterable[float | None]]) -> list[float | None]:
    known = [[ratio for ratio in column if ratio] for column in zip(*pairs, strict=True)]
    return [geometric_mean(column) if column else None for column in known]


def mean_ratios(standings: list[Standing]) -> list[float | None]:
    """A workload's speedups over the default and over the best peer: geometric means over its cases."""
    return _means(standing.ratios for standing in standings)


def overall_ratios(workloads: dict[str, list[Standing]]) -> list[float | None]:
    """The geometric means over all workloads, losses included. Each counts once, however many cases it has."""
    return _means(map(mean_ratios, workloads.values()))


@dataclass
class Results:
    format: int = results_format.FORMAT
    device: str = ""
    torch: str = ""
    triton: str = ""
    commit: str = ""
    kernel_timings: bool = False
    ceilings: dict[str, float] = field(default_factory=dict)
    rows: list[Entry] = field(default_factory=list)  # the entries that have a time
    untimed: list[Entry] = field(default_factory=list)  # the others, each with a status and a reason
    extra: dict[str, Any] = field(default_factory=dict)  # the file's other keys, which are written back

    @classmethod
    def read(cls, path: Path, sweep: bool = False) -> "Results":
        """Raise OSError or ValueError, with a message for the user, unless the whole file is sound."""
        with files.naming("read", path):
            data = path.read_bytes()
        try:
            content = json.loads(data)  # Given bytes, this takes UTF-8, UTF-16 or UTF-32, with or without a BOM.
        except (ValueError, RecursionError) as error:
            fault = f"it is cut short or is not JSON ({error})" if data.strip() else "it is empty"
            raise ValueError(f"cannot read {path} as a results file: {fault}") from None
        try:
            results_format.check(content, sweep)
        except ValueError as error:
            raise ValueError(f"cannot read {path} as a results file: {error}") from None
        known = {key: content.pop(key) for key in cls.__annotations__ if key in content and key != "extra"}
        return cls(**known, extra=content)

    def write(self, path: Path, **more: Any) -> None:
        content = asdict(self)
        extra = content.pop("extra")
        files.write_text(path, json.dumps(content | extra | more, indent=1) + "\n")

    @property
    def entries(self) -> list[Entry]:
        return self.rows + self.untimed

    def set_entries(self, entries: list[Entry]) -> None:
        """Where two are for the same provider on the same case, the later one counts."""
        latest = {_cell(entry): entry for entry in entries}.values()
        self.rows = [entry for entry in latest if "status" not in entry]
        self.untimed = [entry for entry in latest if "status" in entry]

    def replace(self, workload: str, case: str, providers: list[str], entries: list[Entry]) -> None:
        """Put `entries` in place of what the file had for these providers on this case."""
        stale = {(workload, case, provider) for provider in providers}
        self.set_entries([entry for entry in self.entries if _cell(entry) not in stale] + entries)

    def cases(self) -> dict[tuple[str, str], list[Entry]]:
        cases = defaultdict(list)
        for entry in self.entries:
            cases[entry["workload"], entry["case"]].append(entry)
        return dict(cases)

    @property
    def ours(self) -> str:
        """The provider whose ratios are reported: without a GPU, the kernels have no time."""
        return "fusedformer" if self.kernel_timings else "fusedformer-torch"

    def standings(self, ours: str = "") -> dict[str, list[Standing]]:
        """By workload, the cases on which that provider of ours has a time."""
        workloads = defaultdict(list)
        for (workload, _), entries in self.cases().items():
            timed = {entry["provider"]: entry for entry in entries if "status" not in entry}
            peers = [entry for name, entry in timed.items() if not name.startswith("fusedformer")]
            if mine := timed.get(ours or self.ours):
                best = min(peers, key=lambda entry: entry["median_ms"], default=None)
                workloads[workload].append(Standing(mine, timed.get("default"), best))
        return dict(workloads)

    def faults(self) -> list[Entry]:
        """Our own entries that are wrong or raised. Only a missing package excuses work that we do not support."""
        return [
            entry
            for entry in self.untimed
            if entry["provider"].startswith("fusedformer")
            and entry["status"] in ("wrong", "error", "unsupported")
            and not (entry["status"] == "unsupported" and entry["reason"].endswith("not installed"))
        ]
