"""The one place that launches Triton kernels."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton import knobs

from fusedformer.kernels.device import INTERPRETED
from fusedformer.kernels.scoped import Scoped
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


class _Constants(str):
    """A NamedTuple's fields as `tl.constexpr` attributes.

    It is the tuple's text because a string hashes cheaply, and because Triton writes constants as JSON for its hooks.
    """

    def __init__(self, settings: Any) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in settings._asdict().items()})

    def __repr__(self) -> str:
        return str(self)  # Triton's disk cache is keyed on this


@functools.lru_cache(maxsize=None, typed=True)
def constants(settings: Any) -> Any:
    """Turn a flat NamedTuple of compile-time settings into a single `tl.constexpr` kernel argument."""
    return settings if INTERPRETED else _Constants(settings)


class _Recording(NamedTuple):
    launches: list[Launch]
    execute: bool


_compiled: dict[tuple[Any, ...], Any] = {}
# Triton marks a kernel as loaded before it is, and its interpreter patches `triton.language` for all threads.
_inside_triton = threading.RLock()
_recording = Scoped[_Recording]()
# Hears this thread's launches, and returns whether each is to run.
listener: ContextVar[Callable[[Launch], bool] | None] = ContextVar("listener", default=None)


@contextmanager
def record_launches(execute: bool = True) -> Iterator[list[Launch]]:
    """Collect the launches made inside the block. With `execute=False` they are only collected."""
    outer = _recording.get_for_this_thread()
    recording = _Recording([], execute and (outer is None or outer.execute))
    try:
        with _recording.set(recording), watching():
            yield recording.launches
    finally:
        if outer is not None:
            outer.launches.extend(recording.launches)


def has_launch_hooks() -> bool:
    """Whether a profiler such as Proton waits for launches. A hook is a chain of them, a function or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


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
    if (recording := _recording.get()) is not None:
        recording.launches.append(this)
        if not recording.execute:
            return
    if (listen := listener.get()) is not None and not listen(this):
        return
    if INTERPRETED:
        interpret(kernel, programs, *args)
    elif device.index == torch._C._cuda_getDevice():
        _run(this, device.index)
    else:
        with torch.cuda.device(device):
            _run(this, device.index)


def interpret(kernel: Any, programs: int, *args: Any) -> None:
    with _inside_triton, _disable_current_modes():  # the interpreter's own tensor operations are nobody's business
        kernel[(programs,)](*args)


def compiled_for(launch: Launch, index: int) -> Any:
    """The loaded variant that a launch needs on the current GPU, whose index is given."""
    kernel, programs, args, *options = launch
    # Triton's own binder says which variant the arguments need. The rest of its launch path is skipped.
    key = (kernel.fn, index, *options, *kernel.device_caches[index][4](*args)[1])
    if (compiled := _compiled.get(key)) is None:
        with _inside_triton:
            compiled = kernel.run(*args, grid=(programs,), warmup=True, **launch.options)
            if compiled is None:
                raise RuntimeError(f"Triton's jit_cache_hook stopped {launch.name} from being compiled")
            compiled._init_handles()
            _compiled[key] = compiled
    return compiled


def _run(launch: Launch, index: int) -> None:
    compiled, stream = compiled_for(launch, index), torch._C._cuda_getCurrentRawStream(index)
    grid = (launch.programs, 1, 1)
    if has_launch_hooks():
        compiled[grid](*launch.args, stream=stream)
    else:
        compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *launch.args)
