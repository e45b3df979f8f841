"""Reads and rewrites a tile table: TOML with one entry, and its comment, on each line."""

import json
import tomllib
from pathlib import Path
from typing import Any

HEADER = "# Written by `fusedformer tune`. Fields that an entry leaves out keep their family's default."


class TableFile:
    """Starts from the entries in `base`, then those already in `path`, and saves to `path`."""

    def __init__(self, base: Path, path: Path) -> None:
        self.path = path
        lines = [line for file in (base, path) if file.exists() for line in file.read_text().splitlines()]
        self._lines = {key: line for line in lines for key in tomllib.loads(line)}

    def get(self, key: str) -> dict[str, Any]:
        return tomllib.loads(self._lines.get(key, "")).get(key, {})

    def put(self, key: str, tile: dict[str, Any], comment: str) -> None:
        fields = ", ".join(f"{name} = {json.dumps(value)}" for name, value in tile.items())
        self._lines[key] = f"{json.dumps(key)} = {{{fields}}}  # {comment}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")  # an interrupted run leaves a whole table
        draft.write_text("\n".join([HEADER, *(self._lines[key] for key in sorted(self._lines)), ""]))
        draft.replace(self.path)
