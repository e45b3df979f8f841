"""Compiles the launches that real calls make for a GPU that need not be present, and reads their resources."""

import io
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend
from triton.runtime import driver

from fusedformer.kernels.backend import backend
from fusedformer.kernels.device import Target, pretend
from fusedformer.kernels.launch import Launch, record_launches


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


def compile_launch(launch: Launch, arch: int) -> CompiledKernel:
    stub = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: f"offline-{arch}",  # keys Triton's in-memory cache
        get_current_stream=lambda device: 0,
    )
    with mock.patch.object(driver, "_active", stub):
        return launch.kernel.run(*launch.args, grid=(launch.programs,), warmup=True, **launch.options)


def disassemble(kernel: CompiledKernel) -> str:
    """The whole SASS; Triton's own copy stops after 4096 instructions."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True)


def resources(kernel: CompiledKernel) -> Resources:
    meta = kernel.metadata
    # Triton does not keep the assembler's log, so its last stage runs again.
    with knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as captured:
        knobs.nvidia.dump_ptxas_log = True
        make_backend(meta.target).make_cubin(kernel.asm["ptx"], {}, meta, meta.target.arch)
    log = captured.getvalue()
    return Resources(
        kernel=kernel.name,
        registers=int(re.findall(r"Used (\d+) registers", log)[0]),
        spill_bytes=int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        shared_bytes=meta.shared,
        tensor_core_instructions=len(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\.", kernel.asm["ptx"])),
        serialized_wgmma="instructions are serialized" in log,
    )
