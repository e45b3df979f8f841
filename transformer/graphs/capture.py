"""Captures calls as CUDA graphs, and keeps a graph only if its first replay gives what the eager call gave."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention.dispatch import DENSE_IS_FASTER
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import autocast_dtype, tf32_allowed
from fusedformer.kernels.runtime.backend import Path, capturing, record_paths
from fusedformer.kernels.runtime.device import dependent_launches, target

# Held to capture a graph, to free one and to sample. A capture synchronises the device, pauses the garbage collector
# and takes over the random generator. Take a `Graphs`' own lock first.
CAPTURING = threading.RLock()

Call = Callable[[], Sequence[Tensor]]
_ATEN = torch.ops.aten
_INDEXING = (_ATEN.index, _ATEN.index_put, _ATEN.index_put_)
_STREAMS = 32  # This is how many PyTorch has on a device.


class CaptureError(RuntimeError):
    """The calls have to run eagerly, which is worth a warning."""


class Recording(NamedTuple):
    replay: Callable[[], None]
    outputs: Sequence[Tensor]


@functools.cache
def _spare_streams(device: torch.device) -> list[Any]:
    """The streams that no pool captures on. Two calls of `Stream` may give the same one, so all are taken at once.

    Pools must not share a stream, because its cuBLAS workspace is freed with the pool that first captured on it.
    """
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]


class Recorder:
    """All that touches CUDA. Its graphs share one memory pool: each output is copied before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        with CAPTURING:  # Otherwise two threads could each make a list of the same streams.
            spare = _spare_streams(device)
        self._capture_stream = spare.pop() if spare else torch.cuda.Stream(device)
        weakref.finalize(self, spare.append, self._capture_stream)
        self._last_stream = torch.cuda.current_stream(device)
        self._newest: Any = None  # A pool cannot be used again once all its graphs are gone, as after a failed check.

    def make_room(self) -> None:
        """A capture can use neither the allocator's cached blocks nor the pools of graphs that are gone."""
        torch.cuda.empty_cache()

    def record(self, call: Call) -> Recording:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        # Not `torch.cuda.graph`, which would empty the allocator's cache for each new shape in the middle of serving.
        with torch.cuda.device(self._device), torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = call()
            finally:
                self._end(graph)
        return Recording(graph.replay, outputs)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # PyTorch's generator now counts as capturing, and would refuse every draw.
            (trivial := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()
            raise
        self._newest = graph

    def follow_last_replay(self) -> None:
        """Keep replays in order when the caller changes stream."""
        if compat.current_stream(self._device.index) != self._last_stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._last_stream)
            self._last_stream = stream


class Pool:
    """The memory that one module's graphs share on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.recorder = device, Recorder(device)
        self.gradients: dict[str, Tensor] = {}  # Every backward graph leaves the weights' gradients here.
        self.turn = 0  # Counts the replays. Each overwrites the activations that the one before has left.

    def take_turn(self) -> int:
        self.recorder.follow_last_replay()
        self.turn += 1
        return self.turn


def capture(pool: Pool, calls: Sequence[Call], dependent: bool = False) -> list[Recording] | None:
    """A graph for each call, or None where attention is not on the kernels.

    The calls are a forward and perhaps its backward. They run several times, in order.
    With `dependent`, each kernel is launched while the one before it still runs, unless that fails the check.
    """
    device = pool.device
    with CAPTURING, capturing():
        is_first = pool.take_turn() == 1
        before, guard = rng_state(device), SyncGuard(device)

        def rewind() -> None:
            if guard.draws:  # Other threads may draw random numbers, so this is only for calls that draw some too.
                set_rng_state(device, before)

        try:
            expected, paths = _run_eagerly(calls, guard)  # This also compiles the kernels.
            if guard.sync:  # Only a first call may wait, as it does to upload a table that it then keeps.
                rewind()
                expected, paths = _run_eagerly(calls, guard)
            if guard.sync:
                raise CaptureError(f"{guard.sync} would wait for the GPU")
            if not stays_on_the_kernels(paths):
                return None
            if is_first or torch.is_grad_enabled():
                pool.recorder.make_room()
            if dependent and (gpu := target(device)) is not None and gpu.arch >= 90:
                with suppress(CaptureError), dependent_launches():
                    return _record(pool, calls, expected, rewind, warm_up=True)
            return _record(pool, calls, expected, rewind, warm_up=False)
        finally:
            rewind()


def _run_eagerly(calls: Sequence[Call], guard: "SyncGuard") -> tuple[list[list[Tensor]], list[Path]]:
    guard.sync = ""
    with record_paths() as paths, guard:
        return [[x.clone() for x in call()] for call in calls], paths


def stays_on_the_kernels(paths: list[Path]) -> bool:
    """Unable to read the masks, PyTorch's path would compute every score. It is only faster where there are none."""
    return all(path.op != "attention" or path.reason in ("", DENSE_IS_FASTER) for path in paths)


def _record(
    pool: Pool, calls: Sequence[Call], expected: list[list[Tensor]], rewind: Callable[[], None], warm_up: bool
) -> list[Recording]:
    """Capture the calls, and hold their first replay to `expected`. `warm_up` compiles the kernels beforehand."""
    try:
        for call in calls if warm_up else ():
            call()
        with _without_collection():
            recordings = [pool.recorder.record(call) for call in calls]
    except RuntimeError as error:
        raise CaptureError(f"its capture failed: {error}") from error
    rewind()
    for index, ((replay, outputs), wanted) in enumerate(zip(recordings, expected, strict=True)):
        replay()
        tolerance, least_norm = _allowance(wanted, expected[0], is_backward=index > 0)
        if not all(_agree(*pair, tolerance, least_norm) for pair in zip(outputs, wanted, strict=True)):
            raise CaptureError("its first replay did not match the eager call")
    return recordings


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing some other graph would void the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _allowance(expected: list[Tensor], forward: list[Tensor], is_backward: bool) -> tuple[float, float]:
    """The error that each result may have, as a share of its norm, and the least norm to take that share of.

    As a rule a replay gives the same bits. But cuBLAS may sum in another order during a capture, and the atomics of
    an attention's backward always may. Every later layer then rounds differently, in the dtype that it computes in.
    Some gradients, such as that of the keys' bias, are nothing but rounding, so they are held to a typical norm.
    """
    dtypes = [torch.float16 if tf32_allowed() else torch.float32]  # TF32 has the mantissa of float16.
    dtypes += [dtype for x in forward if x.is_floating_point() for dtype in (x.dtype, autocast_dtype(x)) if dtype]
    roundings = 16 if is_backward else 4
    tolerance = max(roundings * max(torch.finfo(dtype).eps for dtype in dtypes), 1e-4)
    norms = [_finite(x).norm() for x in expected if is_backward]
    return tolerance, float(torch.stack(norms).median()) if norms else 0.0


def _agree(result: Tensor, expected: Tensor, tolerance: float, least_norm: float) -> bool:
    if result.shape != expected.shape or not result.is_floating_point():
        return torch.equal(result, expected)
    if not torch.equal(result.isfinite(), expected.isfinite()):
        return False
    result, expected = _finite(result), _finite(expected)
    return bool((result - expected).norm() <= tolerance * expected.norm().clamp(min=least_norm))


def _finite(x: Tensor) -> Tensor:
    return x.float().nan_to_num(0, 0, 0)


class SyncGuard(compat.EagerDispatchMode):
    """Notices an operator that waits for the device. In a real capture that would leave CUDA in a bad state."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.sync = ""  # the first such operator
        self.draws = False  # whether an operator has used the random generator

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.sync and self._syncs(operator, args, kwargs):
            self.sync = str(operator)
        self.draws |= torch.Tag.nondeterministic_seeded in operator.tags
        return operator(*args, **kwargs)

    def _syncs(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        kind, devices = operator.overloadpacket, {x.device.type for x in args if isinstance(x, Tensor)}
        if kind in (compat.to_copy, _ATEN.copy_) and kwargs.get("device") is not None:
            devices.add(kwargs["device"].type)
        if self._device.type not in devices:
            return False
        if kind in (compat.to_copy, _ATEN.copy_):
            return len(devices) > 1
        if kind is _ATEN.lift_fresh:  # `torch.tensor` has copied from the host.
            return "cpu" not in devices
        if kind in _INDEXING:
            is_fill = kind is not _ATEN.index and args[2].numel() == 1  # PyTorch turns this into `masked_fill_`.
            indices = [x for x in args[1] if x is not None]
            return any((x.dtype == torch.bool and not is_fill) or x.device != args[0].device for x in indices)
        is_sized = kwargs.get("output_size") is not None
        return torch.Tag.data_dependent_output in operator.tags or (
            torch.Tag.dynamic_output_shape in operator.tags and not is_sized
        )


def rng_state(device: torch.device) -> Tensor:
    """This waits for no GPU: its generator is a seed and a counter on the host."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_rng_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
