"""Finds the families' cases. Worker processes import this module by name, to make a case's launches."""

import importlib
from pathlib import Path
from typing import NamedTuple

from compile.carries import refuse_lost_carries
from fusedformer.benchmarks.offline import launches_of

FAMILIES = sorted(path.stem.removeprefix("cases_") for path in Path(__file__).parent.glob("cases_*.py"))


def family(name):
    return importlib.import_module(f"compile.cases_{name}")


class Case(NamedTuple):
    family: str
    name: str
    arch: int

    def launches(self):
        refuse_lost_carries()  # this process goes on to compile them
        call = family(self.family).CASES[self.name]
        return launches_of(call, self.arch)
