"""Reads and rewrites a tile table: TOML with one entry, and its comment, on each line."""

import json
import tomllib
from pathlib import Path
from typing import Any

from fusedformer.benchmarks import files
from fusedformer.kernels.runtime.tuned import migrate_table

HEADER = """\
# Written by `fusedformer tune`. Fields that an entry leaves out keep their family's default.
# A time is that of the entry's kernels on the tuner's jobs for that key, which are in benchmarks/tuning/."""


def _entry_lines(content: bytes) -> dict[str, str]:
    return {
        key: line for line in migrate_table(content.decode("utf-8-sig")).splitlines() for key in tomllib.loads(line)
    }


def is_table(content: bytes) -> bool:
    """Each line must be a comment or a whole entry. Rewriting any other TOML would scramble it."""
    lines = _entry_lines(content)
    return all(isinstance(tomllib.loads(line)[key], dict) and line.lstrip()[0] != "[" for key, line in lines.items())


class TableFile:
    """Starts from the entries in `base`, then those already in `path`, and saves to `path`."""

    def __init__(self, base: Path, path: Path) -> None:
        self.path = path
        self._lines: dict[str, str] = {}
        for file in filter(files.has_content, (base, path)):
            self._lines |= _entry_lines(file.read_bytes())

    def has(self, key: str) -> bool:
        return key in self._lines

    def get(self, key: str) -> dict[str, Any]:
        return tomllib.loads(self._lines.get(key, "")).get(key, {})

    def put(self, key: str, tile: dict[str, Any], comment: str) -> None:
        fields = ", ".join(f"{name} = {json.dumps(value)}" for name, value in tile.items())
        self._lines[key] = f"{json.dumps(key)} = {{{fields}}}  # {comment}"
        files.write_text(self.path, "\n".join([HEADER, *(self._lines[key] for key in sorted(self._lines)), ""]))
