"""Holds one case's tensors in a worker process, and checks and times its providers on request."""

import functools
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.workloads.work import OURS, VARYING_SETS, Cost, Inputs, Provider, Unsupported, Work
from fusedformer.kernels.runtime.compat import HAS_TRITON
from fusedformer.timing import WARM_CALLS, repeat

# Relative error, in the 2-norm, of each output and gradient. TF32 fails the float32 bound.
TOLERANCE = {"bf16": 2e-2, "fp16": 3e-3, "fp32": 5e-5}
# Calls shorter than this many seconds rotate their inputs, or they would find them in the L2 cache.
ROTATE_BELOW = 0.02
FIRST_CALLS = 100  # Where batches vary, so many new ones are timed apart from the steady state.
OUR_WARM_PASSES = 3  # A shape is replayed, or captured for training, only once it has come back.
Step = Callable[[Inputs], list[Tensor]]


class Check(NamedTuple):
    error: float
    fault: str  # empty when the provider is correct


def relative_error(results: list[Tensor], expected: list[Tensor]) -> float:
    errors = [(got.to(want.dtype) - want).norm() / want.norm() for got, want in zip(results, expected, strict=True)]
    return torch.stack(errors).nan_to_num(math.inf, math.inf).max().item()


def _graphed(step: Step) -> Step:
    """Capture a graph for each input set, in one memory pool. The peer is not charged for copying inputs in."""
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @functools.cache
    def capture(inputs: Inputs) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # Compilation and library set-up cannot happen during a capture.
            step(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream):
            results = step(inputs)
        return graph, results

    def replay(inputs: Inputs) -> list[Tensor]:
        graph, results = capture(inputs)
        graph.replay()
        return results

    return replay


def _step(work: Work, provider: Provider) -> Step:
    if provider.graphed and not clock.ON_GPU:
        raise Unsupported("needs a GPU")
    step = functools.partial(work.step, provider)
    return _graphed(step) if provider.graphed else step


class CaseRunner:
    """A provider goes through `check`, then `open`, then any number of `sample` calls."""

    def __init__(self) -> None:
        self.sets: dict[Work, list[Inputs]] = {}
        self.references: dict[Work, list[Tensor]] = {}
        self.opened: dict[str, tuple[Work, Provider, Callable[[], object]]] = {}

    def machine(self) -> dict[str, Any]:
        return clock.machine()

    def inputs(self, work: Work, count: int) -> list[Inputs]:
        if len(self.sets.get(work, [])) < count:
            self.sets[work] = work.input_sets(clock.DEVICE, count)
        return self.sets[work][:count]

    def check(self, work: Work, name: str) -> Check:
        """Run the provider for the first time, which compiles it, and hold its results to the reference."""
        if name == OURS and not HAS_TRITON:
            raise Unsupported("Triton is not installed")
        if name.startswith(OURS) and work.needs and not find_spec(work.needs):
            raise Unsupported(f"{work.needs} is not installed")
        own, *others = self.inputs(work, work.period if work.varies else 1)
        steady = replace(work, dropout=0.0)  # Inputs are seeded, so this has the same ones.
        (inputs,) = self.inputs(steady, 1)
        provider = work.providers(clock.ON_GPU)[name]
        with torch.set_grad_enabled(work.train):
            if steady not in self.references:
                self.references[steady] = steady.reference(inputs)
            expected = provider.reference(inputs) if provider.reference else self.references[steady]
        torch.cuda.empty_cache()  # The other workers need the reference's memory while this one compiles.

        def error_of(case: Work, provider: Provider, step: Step, inputs: Inputs) -> float:
            with case.running(provider):
                return relative_error(case.excerpt(inputs, step(inputs)), expected)

        if provider.proof:
            with work.running(provider):
                provider.proof(lambda: work.step(provider, own))
        step = _step(work, provider)
        with ff.record_paths() as paths:
            error = error_of(work, provider, step, own)
        if name.startswith(OURS) and clock.ON_GPU:  # The timed calls are replays, so one of those is checked too.
            with work.running(provider):
                repeat(lambda: step(own), seconds=2)
            error = max(error, error_of(work, provider, step, own))
        if provider.compiled or (name.startswith(OURS) and clock.ON_GPU):
            with work.running(provider):  # Whatever other numbers of tokens need compiled is compiled now.
                for other in others:
                    work.step(provider, other)
        as_timed = error
        if work.dropout:
            provider = steady.providers(clock.ON_GPU)[name]
            with torch.compiler.set_stance("force_eager"):  # Compiling again would not check the timed code either.
                error = error_of(steady, provider, functools.partial(steady.step, provider), inputs)
            if not math.isfinite(as_timed):
                return Check(error, "not finite with dropout on")
            if work.dropout >= 0.01 and as_timed < 1.5 * error < 0.1:
                return Check(error, "dropout changes nothing")
        if name == OURS and not any(path.backend == "triton" for path in paths):
            return Check(error, "none of our kernels ran")
        bound = TOLERANCE[work.dtype] * work.slack * provider.slack
        return Check(error, "" if error <= bound else f"relative error {error:.2g}, over {bound:.2g}")

    def load(self, work: Work) -> Cost:
        """Make the input sets, and return what a call must do on average."""
        return Cost(*map(fmean, zip(*map(work.cost, self.inputs(work, work.period)), strict=True)))

    def first_calls(self, work: Work, name: str, seconds: float) -> tuple[int, float]:
        """Time a newly set up provider on batches that it has never seen, for FIRST_CALLS calls or about `seconds`.

        Returns the number of calls, and the mean time of one.
        """
        provider, (typical,) = work.providers(clock.ON_GPU)[name], self.inputs(work, 1)
        torch.manual_seed(1)
        batches, calls = [work.redrawn(typical) for _ in range(FIRST_CALLS)], 0
        with work.running(provider):
            work.step(provider, typical)
            clock.synchronize()
            began = time.perf_counter()
            while calls < FIRST_CALLS and (not calls or time.perf_counter() - began < seconds):
                work.step(provider, batches[calls])
                calls += 1
            clock.synchronize()
            return calls, (time.perf_counter() - began) / calls

    def open(self, work: Work, name: str, warm_seconds: float = 0.05) -> tuple[int, float]:
        """Warm the provider up for `sample`. Returns its peak memory, set-up included, and one call's time."""
        provider, sets = work.providers(clock.ON_GPU)[name], self.inputs(work, work.period)
        step, needed = _step(work, provider), sets if work.varies else sets[:1]
        with work.running(provider):
            began = time.perf_counter()
            peak = clock.peak_bytes(lambda: step(sets[0]))
            clock.synchronize()
            seconds = time.perf_counter() - began
            # Stock generation has no set-up to leave out, and is too slow to run twice.
            if work.varies or not (clock.ON_GPU and name == "default" and work.size_class == 2 and seconds > 1):
                repeats = name.startswith(OURS) and clock.ON_GPU and work.size_class < 2  # Generation repeats itself.
                for inputs in needed * OUR_WARM_PASSES if repeats else needed[1:]:
                    step(inputs)
                seconds = fmean(clock.seconds_per_call(functools.partial(step, inputs)) for inputs in needed)
            rotation = itertools.cycle(sets if seconds < ROTATE_BELOW else needed)
            self.opened[name] = work, provider, lambda: step(next(rotation))
            if seconds < ROTATE_BELOW:
                warm = len(sets) * math.ceil(min(WARM_CALLS, warm_seconds / seconds) / len(sets))
                seconds = min(seconds, clock.seconds_per_call(self.opened[name][2], warm))
        return peak, seconds

    @contextmanager
    def calling(self, name: str) -> Iterator[Callable[[], object]]:
        """An opened provider's call, which takes the input sets in turn."""
        work, provider, call = self.opened[name]
        with work.running(provider):
            yield call

    def sample(self, name: str, calls: int) -> float:
        with self.calling(name) as call:
            if calls > VARYING_SETS:
                call()  # This call is not timed, because another process had the GPU until now.
            return clock.seconds_per_call(call, calls)

    def busy_seconds(self, name: str, calls: int) -> float:
        """How long the device works in one call. The profiler slows this process's launches from then on."""
        with self.calling(name) as call:
            return sum(ms for _, _, ms in clock.spans(clock.trace(call, calls))) / 1e3 / calls

    def release(self) -> None:
        """Give the memory back. Compiled code and cuDNN's plans stay."""
        self.sets, self.references, self.opened = {}, {}, {}
        gc.collect()
        torch.cuda.empty_cache()
