"""Time, memory and ceilings, measured on the device that this process uses."""

import functools
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from fusedformer import timing
from fusedformer.kernels.runtime.compat import HAS_TRITON

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
if not ON_GPU:
    # The profiler, which several commands use, would log each start and stop, and the lack of a GPU as an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

synchronize = functools.partial(timing.synchronize, [DEVICE])
seconds_per_call = functools.partial(timing.seconds_per_call, [DEVICE])
peak_bytes = functools.partial(timing.peak_bytes, [DEVICE])
device_name = functools.partial(timing.device_name, DEVICE)


def trace(call: Callable[[], object], calls: int) -> profile:
    with profile(use_device="cuda" if ON_GPU else None, use_kineto=True) as traced:
        seconds_per_call(call, calls)
    return traced


def spans(traced: Any) -> list[tuple[str, int, float]]:
    """The name, count and milliseconds of what ran: GPU kernels or, without a GPU, operators."""
    if not ON_GPU:
        return [(event.key, event.count, event.self_cpu_time_total / 1e3) for event in traced.key_averages()]
    # Raw events, because building the profiler's Python objects takes seconds for a model.
    events = traced.kineto_results.events()
    kernels = (e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation())
    return [(kernel.name(), 1, kernel.duration_ns() / 1e6) for kernel in kernels]


def _ceilings() -> dict[str, float]:
    def rate(call: Callable[[], object], amount: float) -> float:
        return amount / min(seconds_per_call(call, 10) for _ in range(4))

    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device=DEVICE)
    source, target = torch.randn(2, 2**27, device=DEVICE)
    return {
        "matmul_flops_per_s": rate(lambda: a @ b.T, 2 * 8192**3),
        "copy_bytes_per_s": rate(lambda: target.copy_(source), 2 * source.nbytes),
    }


def machine() -> dict[str, Any]:
    """What a results file says about where it was measured."""
    return {
        "device": device_name(),
        "torch": str(torch.__version__),
        "triton": version("triton") if HAS_TRITON else "",
        "kernel_timings": ON_GPU,
        "ceilings": _ceilings() if ON_GPU else {},
    }
