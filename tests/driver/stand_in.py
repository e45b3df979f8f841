"""A process in which the compiled launch path runs on CPU tensors, against the driver in `libcuda.c`."""

import ctypes
import functools
import importlib.util
import multiprocessing
import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from fusedformer.kernels.runtime import compat, device
from fusedformer.kernels.runtime.replay import api

STREAM = 0x5EA


def build(folder):
    """Compile the stand-in against the `cuda.h` in Triton's wheel."""
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    flags = ["-shared", "-fPIC", "-O1", "-fno-strict-aliasing", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return library


def start(library, arch, **environment):
    """An executor with one such process."""
    environment |= {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(library.parent), "TRITON_INTERPRET": "0"}
    environment |= {"STAND_IN_ARCH": str(arch), "STAND_IN_SHARED_KIB": str(device.SHARED_KIB[arch])}
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment, CUDA_VISIBLE_DEVICES=""):
        process.submit(_pose_as_gpu, arch).result()
    return process


def _pose_as_gpu(arch):
    """A CPU tensor's device has the index None, so that is made the current device."""
    compat.current_device, compat.current_stream = lambda: None, lambda index: STREAM
    torch._C._cuda_getCurrentRawStream = compat.current_stream  # Triton asks this one.
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda index=None: divmod(arch, 10)
    device._pretended = device.Target.of(arch)  # `pretend` would pause replays.
    api.DEVICE, api.RECORD_AFTER = "cpu", 1
    cuda()


@functools.cache
def cuda():
    library = ctypes.CDLL(os.environ.pop("LD_PRELOAD"))  # Compilers that this process starts do not need it.
    library.stand_in_take_log.restype, library.stand_in_allocations.restype = ctypes.c_char_p, ctypes.c_long
    return library


def start_triton():
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    driver.set_active(CudaDriver())


def take_log():
    """One line for each launch since the last call: its code, grid, shared memory, stream and parameters."""
    return cuda().stand_in_take_log().decode().splitlines()


def launches_on_new_inputs(case):
    """The log of one call, with inputs numbered as they were made and other tensors as they first appear."""
    first = cuda().stand_in_allocations()
    call = case()
    end, others = cuda().stand_in_allocations(), {}
    take_log()
    call()

    def rename(match):
        number = int(match[1])
        return f"@input{number - first}" if number < end else f"@new{others.setdefault(number, len(others))}"

    return [re.sub(r"@(\d+)", rename, line) for line in take_log()]
