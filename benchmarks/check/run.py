"""What the stages of one check share: its folder, its record, its clock and its child processes."""

import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from importlib.util import cache_from_source
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from fusedformer.benchmarks import files
from fusedformer.benchmarks.harness import clock

ROUND_SECONDS = 510  # No stage runs longer without a pause in which its record is complete.
OPTIONAL = ("torchao", "peft", "liger-kernel", "fla-core", "flash-attn")
_PACKAGES = ("torch", "triton", "transformers", *OPTIONAL)
_OUTPUTS = ("tests.jsonl", "tune.jsonl", "scoreboard.json", "log.txt", "profiles")


class Status(NamedTuple):
    """How far a stage has come."""

    done: int
    left: int
    failures: list[str]
    commits: list[str]  # at which its results were made, if they say

    @property
    def state(self) -> str:
        return "failed" if self.failures else "unfinished" if self.left else "passed"


def distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))


def append(path: Path, text: str) -> None:
    """One write, which other processes cannot split. It starts a line, in case a kill has left one unfinished."""
    with open(path, "ab", buffering=0) as file:
        file.write(f"\n{text}".encode())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A log of JSON lines, without any that a kill has cut short."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return {"device": clock.device_name(), "on_gpu": clock.ON_GPU, "versions": versions}


def _is_record(content: bytes) -> bool:
    record = json.loads(content)
    texts = [record["device"], *record["versions"].values()]
    stages = record["stages"].values()
    return all(isinstance(text, str) for text in texts) and all(stage.keys() >= {*Status._fields} for stage in stages)


def _child_settings(bytecode: Path) -> dict[str, str]:
    settings = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}  # Nothing is to wait for a network.
    if not os.path.exists(cache_from_source(torch.__file__)):
        # An installation without bytecode, which may be read-only. Each process would compile PyTorch's Python again.
        settings |= {"PYTHONPYCACHEPREFIX": sys.pycache_prefix or str(bytecode), "PYTHONDONTWRITEBYTECODE": ""}
    return settings


@dataclass
class Run:
    root: Path  # the checkout
    folder: Path
    kernels: Path  # Triton's cache
    commit: str
    workers: int
    deadline: float = 0.0  # of the round in progress
    _children: set[subprocess.Popen[bytes]] = field(default_factory=set)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def open_record(self) -> dict[str, Any]:
        """Raise ValueError if the folder holds something else, or a check of another GPU, PyTorch or Triton."""
        path, now = self.folder / "check.json", machine()
        files.check_output(path, "the record of a check", _is_record)
        if not files.has_content(path):
            if taken := [name for name in _OUTPUTS if (self.folder / name).exists()]:
                raise ValueError(f"{self.folder} has a {taken[0]} but no check.json; choose another --out")
            return now | {"stages": {}}
        held = json.loads(path.read_bytes())

        def setting(record: dict[str, Any]) -> str:
            return " ".join([record["device"], *(record["versions"].get(name, "") for name in _PACKAGES[:2])])

        if setting(held) != setting(now):
            raise ValueError(f"{path} is a check on {setting(held)}, and this is {setting(now)}; choose another --out")
        return held | now

    def save(self, record: dict[str, Any]) -> None:
        files.write_text(self.folder / "check.json", json.dumps(record, indent=1) + "\n")

    def python(self, arguments: Sequence[object], output: IO[bytes], **environment: str) -> tuple[int | None, str]:
        """The exit status and what it added to `output`. The status is None if the round ended first."""
        command = [sys.executable, "-P", *map(str, arguments)]
        settings = _child_settings(self.root / "build" / "bytecode") | {"TRITON_CACHE_DIR": str(self.kernels)}
        environment = os.environ | settings | environment
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        start = output.tell()
        child = subprocess.Popen(command, cwd=self.root, env=environment, process_group=0, **streams)
        self._children.add(child)
        try:
            status = child.wait(min(max(self.seconds_left, 0), 1e6))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _kill(child)  # Even after a crash, its own workers may still hold the GPU.
            child.wait()
            self._children.remove(child)
        output.seek(start)
        return status if self.deadline else None, output.read().decode(errors="replace")

    def fusedformer(self, *arguments: object, **environment: str) -> tuple[int | None, str]:
        with open(self.log, "a+b", buffering=0) as log:
            log.write(f"\n$ fusedformer {' '.join(map(str, arguments))}\n".encode())
            return self.python(["-m", "fusedformer.benchmarks", *arguments], log, **environment)

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """End the children with this process. Its signals do not reach their process groups."""
        handlers = {
            number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)
        }
        try:
            yield
        finally:
            self.stop()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def stop(self) -> None:
        """End the round now."""
        self.deadline = 0.0
        for child in list(self._children):
            _kill(child)


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
