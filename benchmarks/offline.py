"""Compiles the launches that real calls make for a GPU that need not be present, and reads their resources."""

import io
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.backend import backend
from fusedformer.kernels.runtime.device import Target, pretend
from fusedformer.kernels.runtime.launch import Launch, record_launches

_LOG = "ptxas.log"  # kept beside the kernel in Triton's cache


class Resources(NamedTuple):
    kernel: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_core_instructions: int
    serialized_wgmma: bool


def launches_of(call: Callable[[], Any], arch: int) -> list[Launch]:
    """The launches that `call` would make on that GPU. Its tensors may be on the CPU or on "meta"."""
    with pretend(Target.of(arch)), backend("triton"), record_launches(execute=False) as launches:
        call()
    return launches


def offline_driver(arch: int) -> AbstractContextManager[Any]:
    stub = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: f"offline-{arch}",  # keys Triton's in-memory cache
        get_current_stream=lambda device: 0,
    )
    return mock.patch.object(driver, compat.ACTIVE_DRIVER, stub)


def variant_of(launch: Launch, arch: int) -> str:
    """Equal for launches that share a compiled kernel, in any process."""
    with offline_driver(arch):
        specialization = compat.specialization_of(launch.kernel, driver.active.get_current_device(), launch.args)
    return f"{launch.kernel!r} sm_{arch} {launch.options} {specialization}"


def _with_assembler_log(work: Callable[[], Any]) -> tuple[Any, str]:
    with knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as captured:
        knobs.nvidia.dump_ptxas_log = True
        return work(), captured.getvalue()


def compile_launch(launch: Launch, arch: int) -> CompiledKernel:
    with offline_driver(arch):
        kernel, log = _with_assembler_log(
            lambda: launch.kernel.run(*launch.args, grid=(launch.programs,), warmup=True, **launch.options)
        )
    if "ptxas info" in log:
        get_cache_manager(kernel.hash).put(log, _LOG, binary=False)
    return kernel


def _assembler_log(kernel: CompiledKernel) -> str:
    if path := get_cache_manager(kernel.hash).get_file(_LOG):
        with open(path) as log:
            return log.read()
    # An ordinary launch compiled this kernel and kept no log, so the last stage runs again.
    target = kernel.metadata.target
    assemble = make_backend(target).make_cubin
    return _with_assembler_log(lambda: assemble(kernel.asm["ptx"], {}, kernel.metadata, target.arch))[1]


def resources(kernel: CompiledKernel) -> Resources:
    log = _assembler_log(kernel)
    return Resources(
        kernel=kernel.name,
        registers=int(re.findall(r"Used (\d+) registers", log)[0]),
        spill_bytes=int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        shared_bytes=kernel.metadata.shared,
        tensor_core_instructions=len(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\.", kernel.asm["ptx"])),
        serialized_wgmma="instructions are serialized" in log,
    )
