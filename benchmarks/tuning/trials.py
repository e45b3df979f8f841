"""A job under one candidate tile, and what the workers do with it: list its launches, time it, check its values."""

import functools
import importlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.benchmarks import compat
from fusedformer.benchmarks.offline import launches_of
from fusedformer.benchmarks.tuning.job import Call, Job
from fusedformer.kernels.runtime.backend import backend
from fusedformer.kernels.runtime.compat import TorchDispatchMode
from fusedformer.kernels.runtime.launch import Launch, launch, record_launches
from fusedformer.kernels.runtime.tuned import Table, trial

Fields = tuple[tuple[str, Any], ...]  # a candidate tile, hashable; () is the default
Winners = tuple[tuple[str, Fields], ...]
# How far a tile's results may lie from the default tile's, as a share of the largest value.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MAX_REPEATS = 40


class JobName(NamedTuple):
    module: str
    position: int  # in its JOBS

    def load(self) -> Job:
        return importlib.import_module(self.module).JOBS[self.position]


@functools.lru_cache(maxsize=8)
def _prepared(job: JobName, device: str) -> Call:
    torch.manual_seed(0)
    return job.load().prepare(torch.empty(0, device=device).device)


class Trial(NamedTuple):
    job: JobName
    key: str
    fields: Fields
    arch: int
    settled: Winners = ()  # of other keys, in this run

    def _tiles(self) -> Table:
        return {key: dict(fields) for key, fields in (*self.settled, (self.key, self.fields))}

    def launches(self) -> list[Launch]:
        with trial(self._tiles()) as keys:
            launches = launches_of(lambda: _prepared(self.job, "meta")(), self.arch)
        if self.key not in keys:
            raise LookupError(f"the job never looks up {self.key}, only {sorted(set(keys))}")
        return launches

    def run(self, device: str) -> Sequence[Tensor]:
        with backend("triton"):
            call = _prepared(self.job, device)
            torch.manual_seed(0)
            with trial(self._tiles()):
                return call()


def _replay_ms(launches: list[Launch], repeats: int) -> float:
    """GPU time of one replay. The GPU idles until all are queued, so the host's speed plays no part."""
    device = torch.device("cuda", torch.cuda.current_device())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    cycles = 100_000 * (repeats * len(launches) + 2)  # some 50 us for each launch
    for _ in range(5):
        compat.spin_gpu(cycles)
        start.record()
        for kernel, programs, args, warps, stages, registers, _ in launches * repeats:
            launch(kernel, programs, device, *args, warps=warps, stages=stages, registers=registers or 0)
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            break
        cycles *= 3
    return start.elapsed_time(end) / repeats


def time_ms(candidate: Trial, kernels: set[str], budget_ms: float) -> float:
    """Run the job once, then replay its launches of `kernels` for about `budget_ms`."""
    with record_launches() as launches:
        candidate.run("cuda")
    launches = [each for each in launches if each.name in kernels]
    if not launches:
        raise LookupError(f"launches none of {sorted(kernels)}")
    once = _replay_ms(launches, 1)
    repeats = min(int(budget_ms / once), MAX_REPEATS)
    return _replay_ms(launches, repeats) if repeats > 1 else once


class _PoisonedBuffers(TorchDispatchMode):
    """Fills fresh buffers with NaN. Recycled ones hold an earlier run's right answers, which would hide a gap."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__ and result.is_floating_point():
            result.fill_(torch.nan)
        return result


def disagreement(candidate: Trial, device: str) -> str:
    """How the job's results under this tile differ from those under the default tile, or ""."""
    with _PoisonedBuffers():
        expected = [tensor.detach().clone() for tensor in candidate._replace(fields=()).run(device)]
        results = [tensor.detach() for tensor in candidate.run(device)]
    # A float32 result of half-precision work is no more exact than the rest.
    tolerance = max(TOLERANCE.get(tensor.dtype, 0.0) for tensor in expected)
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if result.numel():
            limit = tolerance * wanted.float().nan_to_num(0.0, 0.0, 0.0).abs().max().item()
            wrong = (~torch.isclose(result.float(), wanted.float(), rtol=0, atol=limit, equal_nan=True)).sum().item()
            if wrong:
                return f"{wrong} values of result {index} are more than {limit:.2g} from the default tile's"
    return ""


def warm_up() -> str:
    """Start CUDA, bring its clocks up and name the GPU."""
    importlib.import_module("fusedformer.benchmarks.tuning.warm")
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    until = time.monotonic() + 0.3
    while time.monotonic() < until:
        (x @ x).sum().item()
    return torch.cuda.get_device_name()


def recover() -> None:
    """Free a failed job's memory. Raises if the error has broken the CUDA context for good."""
    _prepared.cache_clear()
    torch.cuda.synchronize()
