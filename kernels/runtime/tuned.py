"""Measured tile sizes: one table for each architecture in `tables/`, written by `fusedformer tune`."""

import functools
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from .device import Target
from .tracing import disable_replay

Tile = TypeVar("Tile", bound=Any)  # a kernel family's NamedTuple of sizes and switches
Table = dict[str, dict[str, Any]]  # key -> the fields of a tile

_RENAMED = {"resident": "persistent", "band": "group_m", "pairs": "dbias"}
_trial: Table = {}
_keys_read: list[str] | None = None


def table_path(arch: int) -> Path:
    return Path(__file__).resolve().parents[1] / "tables" / f"sm_{arch}.toml"


def migrate_table(text: str) -> str:
    """A table that version 0.1 wrote has other names for two fields and for one kernel."""
    return re.sub(r"\b(resident|band|pairs)\b", lambda name: _RENAMED[name[0]], text)


@functools.cache
def _table(arch: int) -> Table:
    path = table_path(arch)
    return tomllib.loads(migrate_table(path.read_text())) if path.exists() else {}


@functools.lru_cache(maxsize=None, typed=True)
def _measured(arch: int, key: str, default: Any) -> Any:
    return default._replace(**_table(arch).get(key, {}))


def tuned(gpu: Target, key: str, default: Tile) -> Tile:
    """The measured tile for `key` on this GPU, or `default` where none was measured."""
    if _keys_read is not None:
        _keys_read.append(key)
        if key in _trial:
            return default._replace(**_trial[key])
    return _measured(gpu.arch, key, default)


@contextmanager
def trial(tiles: Table) -> Iterator[list[str]]:
    """Use `tiles` ahead of the table inside the block, and collect the keys that are looked up."""
    global _trial, _keys_read
    previous = _trial, _keys_read
    _trial = tiles
    keys = _keys_read = []
    try:
        with disable_replay():
            yield keys
    finally:
        _trial, _keys_read = previous
