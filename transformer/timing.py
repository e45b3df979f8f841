"""Time and memory of a call, for `ff.compare` and the benchmarks."""

import itertools
import os
import platform
import time
from collections.abc import Callable, Sequence

import torch
from torch.autograd.profiler import profile

WARM_CALLS = 24  # Our calls reach their steady state, a replay of recorded launches, within this many.


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"


def synchronize(devices: Sequence[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def seconds_per_call(devices: Sequence[torch.device], call: Callable[[], object], calls: int = 1) -> float:
    """Wall time of back-to-back calls, so that whichever of the host and the GPU is slower sets it."""
    synchronize(devices)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(devices)
    return (time.perf_counter() - start) / calls


def peak_bytes(devices: Sequence[torch.device], call: Callable[[], object]) -> int:
    """The most memory that `call` holds at once, beyond what was allocated before it. Several GPUs are added up."""
    if gpus := [device for device in devices if device.type == "cuda"]:
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        before = sum(map(torch.cuda.memory_allocated, gpus))
        call()
        return sum(map(torch.cuda.max_memory_allocated, gpus)) - before
    # The profiler would log each start and stop, and the lack of a GPU as an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(profile_memory=True) as trace:
        call()
    events = sorted(trace.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def repeat(call: Callable[[], object], seconds: float) -> None:
    """WARM_CALLS calls, or as many as the host can start in that time."""
    end = time.perf_counter() + seconds
    for _ in range(WARM_CALLS):
        if time.perf_counter() < end:
            call()
