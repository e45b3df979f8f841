"""The results file, and the ratios that are read from it."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

FORMAT = 1
Entry = dict[str, Any]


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


def mean_ratios(standings: list[Standing]) -> list[float | None]:
    """A row's ratios against the default and the best peer: geometric means over its cases."""
    known = [[ratio for ratio in column if ratio] for column in zip(*(s.ratios for s in standings), strict=True)]
    return [geometric_mean(column) if column else None for column in known]


@dataclass
class Results:
    format: int = FORMAT
    device: str = ""
    torch: str = ""
    triton: str = ""
    commit: str = ""
    kernel_timings: bool = False
    ceilings: dict[str, float] = field(default_factory=dict)
    rows: list[Entry] = field(default_factory=list)
    untimed: list[Entry] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            content = json.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f"{path} is not a results file of format {FORMAT}")
        return cls(**{key: value for key, value in content.items() if key in cls.__annotations__})

    def write(self, path: Path, **extra: Any) -> None:
        """Replace the file in one step, so that an interrupted run never leaves half of one."""
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(asdict(self) | extra, indent=1) + "\n")
        draft.replace(path)

    def replace(self, workload: str, case: str, providers: list[str], entries: list[Entry]) -> None:
        """Put `entries` in place of what the file had for these providers on this case."""
        stale = {(workload, case, provider) for provider in providers}
        kept = [e for e in self.rows + self.untimed if (e["workload"], e["case"], e["provider"]) not in stale]
        self.rows = [entry for entry in kept + entries if "status" not in entry]
        self.untimed = [entry for entry in kept + entries if "status" in entry]

    def cases(self) -> dict[tuple[str, str], list[Entry]]:
        cases = defaultdict(list)
        for entry in self.rows + self.untimed:
            cases[entry["workload"], entry["case"]].append(entry)
        return dict(cases)

    @property
    def ours(self) -> str:
        """The provider whose ratios are reported: without a GPU, the kernels have no time."""
        return "fusedformer" if self.kernel_timings else "fusedformer-torch"

    def standings(self, ours: str = "") -> dict[str, list[Standing]]:
        """By row, the cases on which that provider of ours has a time."""
        rows = defaultdict(list)
        for (workload, _), entries in self.cases().items():
            timed = {entry["provider"]: entry for entry in entries if "status" not in entry}
            peers = [entry for name, entry in timed.items() if not name.startswith("fusedformer")]
            if mine := timed.get(ours or self.ours):
                best = min(peers, key=lambda entry: entry["median_ms"], default=None)
                rows[workload].append(Standing(mine, timed.get("default"), best))
        return dict(rows)

    def faults(self) -> list[Entry]:
        """Our own cells that are wrong or raised."""
        ours = [entry for entry in self.untimed if entry["provider"].startswith("fusedformer")]
        return [entry for entry in ours if entry["status"] in ("wrong", "error")]
