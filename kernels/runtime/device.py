"""What the kernels need to know about the GPU that they run on."""

import functools
import importlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from .compat import HAS_TRITON, compile_c
from .scoped import Scoped
from .tracing import disable_replay

INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"

# Shared memory that one block may use, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


class Target(NamedTuple):
    arch: int  # compute capability: 90 is Hopper
    sm_count: int
    shared_bytes: int

    @classmethod
    def of(cls, arch: int, sm_count: int = 132) -> "Target":
        return cls(arch, sm_count, SHARED_KIB.get(arch, min(SHARED_KIB.values())) * 1024)

    @property
    def has_tma(self) -> bool:
        """Whether kernels may go through tensor descriptors.

        On Blackwell the driver builds faulty ones for small strided tensors. Triton repairs those from 3.7 on.
        """
        return self.arch == 90 or (self.arch > 90 and _triton_version() >= (3, 7))


@functools.cache
def _triton_version() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))


@functools.cache
def why_triton_cannot_start() -> str:
    """Triton builds its launchers from C at run time, which slim containers have no compiler or headers for."""
    from triton.runtime import driver

    try:
        # Triton's cache may hold the driver's module and not every launcher, so the compiler itself is tried.
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <Python.h>\n")
            compile_c(str(source), folder)
        driver.active.get_current_target()
    except Exception as error:  # a missing compiler, header or libcuda each raises another type
        reason = f"Triton cannot start, for it needs a C compiler, Python's headers and libcuda ({error})"
        warnings.warn(f"fusedformer runs on PyTorch's operators: {reason}", stacklevel=2)
        return reason
    return ""


# Hopper's tiles, on so few SMs that small inputs make persistent kernels loop.
_INTERPRETER = Target.of(90, sm_count=4)
_pretended: Target | None = None


@functools.cache
def _gpu(index: int) -> Target:
    properties = torch.cuda.get_device_properties(index)
    return Target.of(properties.major * 10 + properties.minor, properties.multi_processor_count)


def target(device: torch.device) -> Target | None:
    """The GPU to choose tiles for, or None where Triton cannot run on `device`."""
    if _pretended is not None:
        return _pretended
    if device.type == "cuda" and torch.version.hip is None:
        return _gpu(device.index)
    return _INTERPRETER if INTERPRETED and device.type == "cpu" else None


def kernel_target(tensor: torch.Tensor) -> Target:
    """The GPU of a tensor that is already on its way to a kernel."""
    gpu = target(tensor.device)
    assert gpu is not None, f"no Triton target for {tensor.device}"
    return gpu


@contextmanager
def pretend(gpu: Target) -> Iterator[None]:
    """Send tensors of any device down the Triton path with this GPU's tiles."""
    global _pretended
    previous, _pretended = _pretended, gpu
    try:
        with disable_replay():
            yield
    finally:
        _pretended = previous


_dependent = Scoped[bool]()


@contextmanager
def dependent_launches() -> Iterator[None]:
    """Use programmatic dependent launch, from sm_90 on: a kernel is set up while the one before it still runs."""
    with _dependent.set_for_this_thread(True), disable_replay():
        yield


def launches_are_dependent() -> bool:
    return _dependent.get_for_this_thread() is not None
