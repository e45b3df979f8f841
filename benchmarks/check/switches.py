"""The tile options that no GPU has timed, and their verdicts from the tuner's log."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

from fusedformer.benchmarks.tables import Table, figure, times

_HALF = "attention/{}/half/d{}/{}".format
# For each field, its untimed value and the keys on which it stands its best chance. These keys are tuned first.
SWITCHES = {
    "lag": (True, [_HALF("forward", 64, "dense"), _HALF("forward", 128, "dense")]),
    "one_pass": (True, [_HALF("dkv", 128, "dense"), _HALF("dkv", 64, "sparse+dropout")]),
    "hoist": (False, [_HALF("dkv", 128, "sparse+bias16")]),
    "slope": (True, ["feedforward.memory.half"]),
    "sum_by_dot": (True, ["feedforward.backward.half.large"]),
    "prefetch": (True, ["feedforward.backward.half.large", "feedforward.backward.half.gated.large"]),
    "gather": (True, ["experts.forward.half.gated.large"]),
}
KEYS = list(dict.fromkeys(key for _, keys in SWITCHES.values() for key in keys))


def verdicts(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each switch on each finished key, the time of the best tile with it and of the best one without."""
    lines, finished = defaultdict(list), {}
    for line in log:
        lines[line["key"]].append(line)
        if line["event"] == "finished":
            finished[line["key"]] = lines.pop(line["key"])
    found = []
    for field, (value, keys) in SWITCHES.items():
        for key in filter(finished.__contains__, keys):
            on = [line for line in finished[key] if line["tile"] and line["tile"].get(field) == value]
            off = [line for line in finished[key] if line not in on]
            failed = {line["job"] for line in finished[key] if line["event"] == "job failed"}
            sides = {"with_ms": _best_ms(on, failed), "without_ms": _best_ms(off, failed)}
            dropped = sorted({line["reason"].partition(":")[0] for line in on if line["event"] == "dropped"})
            found.append({"switch": f"{field} = {str(value).lower()}", "key": key, **sides, "dropped": dropped})
    return found


def _best_ms(lines: list[dict[str, Any]], failed_jobs: set[str]) -> float | None:
    """As the tuner ranks them: by the geometric mean over the jobs, without the tiles that were dropped."""
    by_tile: dict[str, dict[str, float]] = defaultdict(dict)
    for line in lines:
        if line["event"] == "timed" and line["job"] not in failed_jobs:
            by_tile[str(line["tile"])][line["job"]] = line["ms"]
        elif line["event"] == "dropped":
            by_tile.pop(str(line["tile"]), None)
    return min((geometric_mean(by_job.values()) for by_job in by_tile.values()), default=None)


def table(found: list[dict[str, Any]]) -> Table:
    lines = []
    for each in found:
        on, off = each["with_ms"], each["without_ms"]
        speedup = times(off / on if on and off else None)
        lines.append([each["switch"], each["key"], figure(on), figure(off), speedup, ", ".join(each["dropped"])])
    return Table(["switch", "key", "ms with", "ms without", "speedup", "tiles with it dropped as"], lines)
