"""The one place that launches Triton kernels."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes

from fusedformer.kernels.device import INTERPRETED
from fusedformer.kernels.watching import watching

if INTERPRETED:
    from fusedformer.kernels.interpreter import repair

    repair()


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    warps: int
    stages: int
    registers: int | None

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers, "enable_fp_fusion": True}


class _Constants:
    """A NamedTuple's fields as `tl.constexpr` attributes. It hashes by identity, which keeps launches cheap."""

    def __init__(self, settings: Any) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in settings._asdict().items()})
        self._text = repr(settings)

    def __repr__(self) -> str:
        return self._text  # Triton's disk cache is keyed on this


@functools.lru_cache(maxsize=None, typed=True)
def constants(settings: Any) -> Any:
    """Turn a flat NamedTuple of compile-time settings into a single `tl.constexpr` kernel argument."""
    return settings if INTERPRETED else _Constants(settings)


_compiled: dict[tuple[Any, ...], Any] = {}
_recording: list[Launch] | None = None
_execute = True
listener: ContextVar[Callable[[Launch], None] | None] = ContextVar("listener", default=None)  # of this thread alone


@contextmanager
def record_launches(execute: bool = True) -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. With `execute=False` they are only collected."""
    global _recording, _execute
    previous, executed = _recording, _execute
    launches = _recording = []
    _execute = execute and executed
    try:
        with watching():
            yield launches
    finally:
        _recording, _execute = previous, executed
        if previous is not None:
            previous.extend(launches)


def launch(
    kernel: Any,
    programs: int,
    device: torch.device,
    *args: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
) -> None:
    """Run `kernel` on a one-axis grid (only that axis may pass 65,535). Every argument is positional."""
    if programs == 0:
        return
    if programs >= 2**31:
        raise ValueError(f"the input needs {programs} programs of {kernel.fn.__name__}; the limit is 2**31 - 1")
    this = Launch(kernel, programs, args, warps, stages, registers)
    if _recording is not None:
        _recording.append(this)
        if not _execute:
            return
    if (listen := listener.get()) is not None:
        listen(this)
    if INTERPRETED:
        with _disable_current_modes():  # the interpreter's own tensor operations are nobody's business
            kernel[(programs,)](*args)
    elif device.index == torch._C._cuda_getDevice():
        _run(this, device.index)
    else:
        with torch.cuda.device(device):
            _run(this, device.index)


def compiled_for(launch: Launch, index: int) -> Any:
    """The variant that a launch needs on the current GPU, whose index is given."""
    kernel, programs, args, *options = launch
    # Triton's own binder says which variant the arguments need. The rest of its launch path is skipped.
    key = (kernel.fn, index, *options, *kernel.device_caches[index][4](*args)[1])
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = kernel.run(*args, grid=(programs,), warmup=True, **launch.options)
    return compiled


def _run(launch: Launch, index: int) -> None:
    compiled, stream = compiled_for(launch, index), torch._C._cuda_getCurrentRawStream(index)
    run = compiled.run  # loads the code, and so sets `function`
    run(launch.programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *launch.args)
