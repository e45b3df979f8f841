"""The cases of every file here whose name starts with `cases`."""

import importlib
from pathlib import Path

_FILES = sorted(Path(__file__).parent.glob("cases*.py"))
CASES = {name: case for path in _FILES for name, case in importlib.import_module(f"driver.{path.stem}").CASES.items()}
