"""The one place that launches Triton kernels."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import knobs

from . import compat
from .device import INTERPRETED, launches_are_dependent
from .scoped import Scoped
from .tracing import disable_replay

if INTERPRETED:
    from .interpreter import repair

    repair()


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    warps: int
    stages: int
    registers: int | None
    dependent: bool = False

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def options(self) -> dict[str, Any]:
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return options | {"enable_fp_fusion": True} | ({"launch_pdl": True} if self.dependent else {})


class _Constants(str):
    """The fields of some NamedTuples as `tl.constexpr` attributes.

    It is the tuples' text because a string hashes cheaply, and because Triton writes constants as JSON for its hooks.
    """

    def __init__(self, configs: tuple[Any, ...]) -> None:
        for name, value in (field for config in configs for field in config._asdict().items()):
            setattr(self, name, value if INTERPRETED else tl.constexpr(value))

    def __repr__(self) -> str:
        return str(self)  # Triton's disk cache is keyed on this


@functools.lru_cache(maxsize=None, typed=True)
def constants(*configs: Any) -> Any:
    """Merge flat NamedTuples of compile-time constants into a single `tl.constexpr` kernel argument."""
    return _Constants(configs)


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
        with _recording.set(recording), disable_replay():
            yield recording.launches
    finally:
        if outer is not None:
            outer.launches.extend(recording.launches)


def has_launch_hooks() -> bool:
    """Whether a profiler such as Proton waits for launches. A hook is a chain of them, a function or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def launch(
    kernel: Any, programs: int, device: torch.device, *args: Any, warps: int = 4, stages: int = 1, registers: int = 0
) -> None:
    """Run `kernel` on a one-axis grid (only that axis may pass 65,535). `registers` is a cap, or 0 for none."""
    if programs == 0:
        return
    if programs >= 2**31:
        raise ValueError(f"the input needs {programs} programs of {kernel.fn.__name__}; the limit is 2**31 - 1")
    this = Launch(kernel, programs, args, warps, stages, registers or None)
    if launches_are_dependent():
        this = this._replace(kernel=kernel if INTERPRETED else _waiting(kernel), dependent=True)
    if (recording := _recording.get()) is not None:
        recording.launches.append(this)
        if not recording.execute:
            return
    if (listen := listener.get()) is not None and not listen(this):
        return
    if INTERPRETED or device.index == compat.current_device():
        run(this, device.index)
    else:
        with torch.cuda.device(device):
            run(this, device.index)


@functools.cache
def _waiting(kernel: Any) -> Any:
    """The kernel for a dependent launch. Before any access it waits for the one before, and lets the next be set up."""
    return compat.with_first_statements(kernel, "tl.extra.cuda.gdc_wait(); tl.extra.cuda.gdc_launch_dependents()")


def is_direct() -> bool:
    """Whether launches may skip Triton's own launch path, which takes several times as long as the launch."""
    return compat.HAS_DIRECT_LAUNCH and not INTERPRETED and not has_launch_hooks()


def run(launch: Launch, index: int) -> None:
    """Launch on the current GPU, whose index is given."""
    if is_direct():
        launcher, head = compat.launcher_of(compiled_for(launch, index), launch.programs, compat.current_stream(index))
        launcher(*head, *launch.args)
        return
    with _inside_triton, compat.without_dispatch_modes():  # A mode is not to see the interpreter's tensor operations.
        launch.kernel[(launch.programs,)](*launch.args, **launch.options)


def compiled_for(launch: Launch, index: int) -> Any:
    """The loaded variant that a launch needs on the current GPU."""
    kernel, programs, args, *options = launch
    key = (kernel.fn, index, *options, *compat.specialization_of(kernel, index, args))
    if (compiled := _compiled.get(key)) is None:
        with _inside_triton:
            compiled = kernel.run(*args, grid=(programs,), warmup=True, **launch.options)
            if compiled is None:
                raise RuntimeError(f"Triton's jit_cache_hook stopped {launch.name} from being compiled")
            compat.load_on_gpu(compiled)
            _compiled[key] = compiled
    return compiled
