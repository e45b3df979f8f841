"""Lets a folder of compiled kernels travel from a machine without a GPU to one with."""

import json
from pathlib import Path

from fusedformer.benchmarks.tuning.compiler import SUMMARY

_INDICES = "*/__grp__*.json"  # Each lists the files of one kernel.
_INTERMEDIATE = (".source", ".ttir", ".ttgir", ".llir", ".ptx")


def trim(cache: Path) -> None:
    """Keep of each kernel its binary, its metadata and our summary, which are all that launching and tuning read."""
    for index in cache.glob(_INDICES):
        if (index.parent / SUMMARY).exists():
            names = _names(index)
            _rewrite(index, [name for name in names if not name.endswith(_INTERMEDIATE)])
            for name in (name for name in names if name.endswith(_INTERMEDIATE)):
                (index.parent / name).unlink(missing_ok=True)


def relocate(cache: Path) -> None:
    """Triton lists each kernel's files by their absolute paths, which change when the folder is copied."""
    for index in cache.glob(_INDICES):
        _rewrite(index, _names(index))


def _names(index: Path) -> list[str]:
    return list(json.loads(index.read_bytes())["child_paths"])


def _rewrite(index: Path, names: list[str]) -> None:
    text = json.dumps({"child_paths": {name: str(index.parent / name) for name in names}})
    if text != index.read_text():
        draft = index.with_suffix(".draft")  # With thousands of these, `files.write_text` would wait for the disk.
        draft.write_text(text)
        draft.replace(index)
