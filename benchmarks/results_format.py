"""What a results file must hold. `check` says where a damaged one departs from it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

FORMAT = 1


class Kind(NamedTuple):
    name: str
    accepts: Callable[[Any], bool]


TEXT = Kind("text", lambda value: isinstance(value, str))
FLAG = Kind("true or false", lambda value: isinstance(value, bool))
LIST = Kind("a list", lambda value: isinstance(value, list))
OBJECT = Kind("an object", lambda value: isinstance(value, dict))
# The bounds refuse NaN and infinity, and keep every ratio of two figures finite.
AMOUNT = Kind("a finite number from 0 up", lambda value: type(value) in (int, float) and 0 <= value < 1e100)
POSITIVE = Kind("a finite number above 0", lambda value: AMOUNT.accepts(value) and value > 1e-100)
COUNT = Kind("a whole number above 0", lambda value: POSITIVE.accepts(value) and value % 1 == 0)
STATUSES = ("unsupported", "out of memory", "wrong", "error", "out of time", "interpreted")
STATUS = Kind(f"one of {', '.join(STATUSES)}", lambda value: value in STATUSES)

HEADER = {"device": TEXT, "torch": TEXT, "triton": TEXT, "kernel_timings": FLAG, "ceilings": OBJECT}
CEILINGS = {"matmul_flops_per_s": POSITIVE, "copy_bytes_per_s": POSITIVE}
CELL = {"workload": TEXT, "case": TEXT, "provider": TEXT}
TIMED = {"median_ms": POSITIVE, "min_ms": POSITIVE, "max_ms": POSITIVE, "samples": COUNT}
TIMED |= {"tokens_per_s": AMOUNT, "flops_per_s": AMOUNT, "peak_bytes": AMOUNT}
ENTRIES = {"rows": CELL | TIMED, "untimed": CELL | {"status": STATUS, "reason": TEXT}}
SWEEP = {"length": COUNT, "batch": COUNT}
OPTIONAL = {"commit": TEXT, "error": AMOUNT, "ceiling_share": AMOUNT}
OPTIONAL |= {"first_calls": COUNT, "first_ms": POSITIVE, "busy_ms": POSITIVE}


def _require(value: Any, kind: Kind, place: str) -> None:
    if not kind.accepts(value):
        raise ValueError(f"{place} must be {kind.name}, got {json.dumps(value)[:60]}")


def _check_object(content: Any, required: dict[str, Kind], place: str = "") -> None:
    _require(content, OBJECT, place)
    for name, kind in (required | OPTIONAL).items():
        if name in content:
            _require(content[name], kind, f"{place}.{name}" if place else name)
        elif name in required:
            raise ValueError(f'{place or "it"} has no "{name}"')


def check(content: Any, sweep: bool) -> None:
    """Raise ValueError at the first fault. The entries of a `sweep`, which `scale` writes, also have their sizes."""
    _require(content, OBJECT, "the whole file")
    _check_object(content, {"format": COUNT})
    if content["format"] > FORMAT:
        raise ValueError(
            f"its format {content['format']} is newer than this fusedformer's {FORMAT}; upgrade to read it"
        )
    _check_object(content, HEADER | dict.fromkeys(ENTRIES, LIST))
    _check_object(content["ceilings"], CEILINGS if content["kernel_timings"] else {}, "ceilings")
    places: dict[tuple[str, ...], str] = {}
    for name, required in ENTRIES.items():
        for index, entry in enumerate(content[name]):
            place = f"{name}[{index}]"
            _check_object(entry, required | (SWEEP if sweep else {}), place)
            if name == "rows" and "status" in entry:
                raise ValueError(f'{place} has a "status", which belongs in "untimed"')
            if (first := places.setdefault(tuple(entry[key] for key in CELL), place)) != place:
                raise ValueError(f"{place} repeats the workload, case and provider of {first}")
