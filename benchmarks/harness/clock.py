"""Time, memory and ceilings, measured on the device that this process uses."""

import itertools
import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from torch.autograd.profiler import profile

from fusedformer.kernels.runtime.compat import HAS_TRITON

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
if not ON_GPU:
    # The profiler measures memory then. It would log each start and stop, and the lack of a GPU as an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def seconds_per_call(call: Callable[[], object], calls: int = 1) -> float:
    """Wall time of back-to-back calls, so that whichever of the host and the GPU is slower sets it."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return (time.perf_counter() - start) / calls


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that `call` holds at once, beyond what was allocated before it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True) as trace:
        call()
    events = sorted(trace.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _ceilings() -> dict[str, float]:
    def rate(call: Callable[[], object], amount: float) -> float:
        return amount / min(seconds_per_call(call, 10) for _ in range(4))

    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device=DEVICE)
    source, target = torch.randn(2, 2**27, device=DEVICE)
    return {
        "matmul_flops_per_s": rate(lambda: a @ b.T, 2 * 8192**3),
        "copy_bytes_per_s": rate(lambda: target.copy_(source), 2 * source.nbytes),
    }


def device_name() -> str:
    return torch.cuda.get_device_name() if ON_GPU else f"cpu ({platform.machine()})"


def machine() -> dict[str, Any]:
    """What a results file says about where it was measured."""
    return {
        "device": device_name(),
        "torch": str(torch.__version__),
        "triton": version("triton") if HAS_TRITON else "",
        "kernel_timings": ON_GPU,
        "ceilings": _ceilings() if ON_GPU else {},
    }
