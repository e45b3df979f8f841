"""`fusedformer host`: the time that Python takes to issue a 12-layer encoder. It needs no GPU.

Everything up to the driver runs: checks, tile choices, Triton's argument binder and replays. No kernel does, and the
model is so narrow that PyTorch's own operators cost little besides their dispatch.
"""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from rich.table import Table
from triton.runtime.jit import JITFunction

import fusedformer as ff
from fusedformer.benchmarks.offline import offline_driver
from fusedformer.benchmarks.workers import Worker
from fusedformer.kernels.runtime import compat, device
from fusedformer.kernels.runtime.replay import api as replay
from fusedformer.kernels.runtime.tracing import disable_replay

LAYERS, WIDTH, MODES = 12, 16, ("inference", "training")
SHAPES = list(itertools.product(range(2, 6), range(2, 12)))  # (batch, length)


class Timing(NamedTuple):
    """Microseconds for one call, or for one forward and backward."""

    repeated: float
    new: float
    without_replay: float


@contextmanager
def _stubbed_launches() -> Iterator[None]:
    kernel = SimpleNamespace(run=lambda *args: None, function=0, packed_metadata=())  # For every compiled kernel.
    stubs: Any = {"current_device": lambda: None, "current_stream": lambda index: 0, "load_on_gpu": lambda kernel: None}
    with ExitStack() as stack:
        stack.enter_context(offline_driver(90))
        stack.enter_context(mock.patch.multiple(compat, **stubs))
        stack.enter_context(mock.patch.object(JITFunction, "run", lambda *args, **options: kernel))
        stack.enter_context(mock.patch.object(device, "_pretended", device.Target.of(90)))
        stack.enter_context(mock.patch.object(replay, "DEVICE", "cpu"))
        yield


def measure(train: bool, shapes: list[tuple[int, int]], rounds: int) -> Timing:
    """Run in a process of its own, where Triton does not interpret. Each figure is a mean of the shapes' best times."""
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # It would plan a product for each new shape.
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, batch_first=True, dtype=torch.bfloat16)
    model = ff.fuse(torch.nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)).train(train)

    def seconds(x: torch.Tensor, replays: bool = True) -> float:
        with nullcontext() if replays else disable_replay():
            start = time.perf_counter()
            out = model(x)
            if train:
                torch.autograd.grad(out, [x, *model.parameters()], x)
            return time.perf_counter() - start

    def times(x: torch.Tensor) -> list[float]:
        replay.clear_replays()
        without, new = seconds(x, replays=False), seconds(x)
        for _ in range(2 * replay.RECORD_AFTER // LAYERS + 1):
            seconds(x)
        return [seconds(x), new, without]

    inputs = [torch.zeros(*shape, WIDTH, dtype=torch.bfloat16, requires_grad=train) for shape in shapes]
    with _stubbed_launches(), ff.backend("triton"), torch.set_grad_enabled(train):
        found = torch.tensor([[times(x) for x in inputs] for _ in range(rounds)], dtype=torch.float64)
    return Timing(*(found.amin(0).mean(0) * 1e6).tolist())


def run(rounds: int) -> dict[str, Timing]:
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
        worker = Worker("spawn")
    with closing(worker):
        return {name: worker.run(measure, name == "training", SHAPES, rounds, timeout=600 * rounds) for name in MODES}


def table(timings: dict[str, Timing]) -> Table:
    columns = "repeated shape, us", "new shape, us", "no replay, us", "new / no replay (lower is better)"
    result = Table(f"{LAYERS}-layer encoder", *columns, box=None, caption="Host time only: no kernel ran.")
    for name, timing in timings.items():
        result.add_row(name, *(f"{value:.0f}" for value in timing), f"{timing.new / timing.without_replay:.2f}")
    return result
