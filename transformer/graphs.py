"""Replays a module's inference as CUDA graphs, for inputs so small that the GPU would wait for Python."""

import gc
import operator
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.attention.dispatch import DENSE_IS_FASTER
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import can_sync, kernel_settings, obstacle, record_paths
from fusedformer.layer.patches import methods_of
from fusedformer.layer.plain import has_global_hooks

MAX_GRAPHS = 48  # for each module. Further shapes run eagerly: evicting would capture again and again

Function = Callable[..., Tensor]

# Held to capture a graph and to free one. A capture synchronises the device and pauses the garbage collector, and
# either would void another capture that is under way. Take a `Graphs`' own lock first.
_CAPTURING = threading.RLock()
_LAYOUT = operator.attrgetter("shape", "dtype")


def can_capture(x: Tensor) -> bool:
    return x.is_cuda


def can_replay(x: Tensor) -> bool:
    """Whether a call on `x` is inference on the kernels that nothing else traces or captures."""
    if torch.is_grad_enabled() or not can_sync(x) or not can_capture(x) or not x.numel():
        return False
    if compat.count_dispatch_modes():  # A dispatch mode would see none of a replay's operators.
        return False
    return not obstacle(x) and not has_global_hooks()


def _cublas_settings() -> Hashable:
    """A graph freezes these too, whereas a replay calls cuBLAS anew."""
    matmul = torch.backends.cuda.matmul
    reductions = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    return matmul.allow_fp16_accumulation, reductions


class Snapshot:
    """Notices any change to a module tree, other than to the values of its weights. The loops all run in C."""

    def __init__(self, root: nn.Module, runs_root: bool = False) -> None:
        """With `runs_root`, the graphs hold code of the root itself, so its own attributes and methods count too."""
        modules = list(root.modules())
        # The root's own hooks run outside its forward. Holding the root itself would keep it from being freed.
        self._children = modules[1:]
        self._types = list(map(type, self._children))
        self._classes = list(set(map(type, modules if runs_root else self._children)))
        self._methods = list(map(methods_of, self._classes))
        self._own = (type(root), _attributes(root)) if runs_root else None
        unregistered = [x for module in self._children for x in vars(module).values() if isinstance(x, Tensor)]
        self._tensors = [*root.parameters(), *root.buffers(), *unregistered]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._layouts = self._read_layouts()
        tables = compat.tables_of(root)
        for module in self._children:
            tables += [vars(module), *compat.tables_of(module), *compat.hook_tables(module)]
        self._tables = [table.values() for table in tables if table]
        self._values = list(chain.from_iterable(self._tables))
        self._size = len(self._values)
        self._empty = [table for table in tables if not table]

    def weights_in_place(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def modules_unchanged(self, root: nn.Module) -> bool:
        if self._own is not None:
            (kind, before), now = self._own, _attributes(root)
            if type(root) is not kind or now.keys() != before.keys() or any(now[n] is not before[n] for n in now):
                return False
        return (
            not any(self._empty)
            and sum(map(len, self._tables)) == self._size
            and all(map(operator.is_, chain.from_iterable(self._tables), self._values))
            and list(map(type, self._children)) == self._types
            and list(map(methods_of, self._classes)) == self._methods
            and self._read_layouts() == self._layouts
        )

    def _read_layouts(self) -> list[Any]:
        """`weight.data = weight.data.T` changes neither the object nor its address."""
        return [*map(_LAYOUT, self._tensors), *map(Tensor.stride, self._tensors), *map(type, self._tensors)]


def _attributes(root: nn.Module) -> dict[str, Any]:
    """Without the one that holds the graphs, which would form a cycle and keep their memory from being freed."""
    return {name: value for name, value in vars(root).items() if not isinstance(value, GraphHolder)}


class GraphHolder:
    """The base of whatever keeps the graphs of a module whose own code they run."""


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """One module's graphs. A copy or an unpickled one starts empty."""

    def __init__(self, runs_root: bool = False) -> None:
        self._runs_root = runs_root  # see `Snapshot`
        self._lock = threading.RLock()  # the graphs share buffers
        self._graphs: dict[Hashable, Graph | None] = {}  # None: this call cannot be captured
        self._snapshot: Snapshot | None = None
        self._recorders: dict[torch.device, Recorder] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._runs_root,)

    def __len__(self) -> int:
        return sum(graph is not None for graph in list(self._graphs.values()))  # Another thread may add one.

    def clear(self) -> None:
        with self._lock, _CAPTURING if self._graphs else nullcontext():
            self._graphs, self._snapshot, self._recorders = {}, None, {}

    def check_weights(self) -> None:
        """Drop the graphs if a weight has moved. This must precede each `run`, and can precede the caller's sync."""
        if (snapshot := self._snapshot) is not None and not snapshot.weights_in_place():
            self.clear()

    def run(
        self, module: nn.Module, prepare: Callable[[], Function | None], variant: Hashable, *inputs: Tensor
    ) -> Tensor | None:
        """`prepare()(*inputs)` as a fresh tensor, or None if the caller has to run eagerly.

        `prepare` is only called to capture. It returns None if a child of `module` has to be called, and otherwise a
        function that depends on nothing but those children, `variant` and the inputs, and never syncs with the host.
        It may run more than once for one call, so whatever else it writes must come out the same when repeated.
        """
        if compat.REPLICA_MARK in vars(module):  # DataParallel's copies last one call
            return None
        first = inputs[0]
        key = (
            variant,
            first.device,
            kernel_settings(first.device.type),
            _cublas_settings(),
            *[(x.shape, x.dtype) for x in inputs],
        )
        with self._lock:
            snapshot, graph = self._snapshot, self._graphs.get(key)
            if snapshot is not None:
                # Reading the old weights is safe, so the GPU starts now and the slower check runs beside it.
                output = None if graph is None else self._replay(graph, inputs)
                if not snapshot.modules_unchanged(module):
                    del graph  # so that `clear` frees it with the others
                    self.clear()
                elif key in self._graphs or len(self._graphs) >= MAX_GRAPHS:
                    return output
            function = prepare()
            if function is None:
                return None
            if self._snapshot is None:
                self._snapshot = Snapshot(module, self._runs_root)
            with _CAPTURING:
                graph = self._graphs[key] = self._capture(function, inputs)
            return None if graph is None else self._replay(graph, inputs)

    def _capture(self, function: Function, inputs: tuple[Tensor, ...]) -> Graph | None:
        device = inputs[0].device
        if device not in self._recorders:
            self._recorders[device] = Recorder(device)
        # Autocast's cached casts would outlive neither its block nor an update of the weights.
        dtype = autocast_dtype(inputs[0])
        uncached = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.inference_mode(False), torch.no_grad(), uncached:
            buffers = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            with record_paths() as paths:
                function(*buffers)  # compiles the kernels
            if any(path.op == "attention" and path.reason not in ("", DENSE_IS_FASTER) for path in paths):
                return None  # PyTorch's path may read the masks on the host; it is only faster where there are none
            collecting = gc.isenabled()
            gc.disable()  # freeing some other graph now would void the capture
            try:
                replay, output = self._recorders[device].record(lambda: function(*buffers))
            finally:
                if collecting:
                    gc.enable()
        return Graph(replay, buffers, output)

    def _replay(self, graph: Graph, inputs: tuple[Tensor, ...]) -> Tensor:
        self._recorders[graph.output.device].follow_last_replay()
        for buffer, x in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(x)
        graph.replay()
        return graph.output.clone()


class Recorder:
    """All that touches CUDA. Its graphs share one memory pool: each output is copied before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)

    def record(self, call: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        # Not `torch.cuda.graph`, which would empty the allocator's cache in the middle of serving.
        with torch.cuda.device(self._device), torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = call()
            finally:
                graph.capture_end()
        return graph.replay, output

    def follow_last_replay(self) -> None:
        """Keep replays in order when the caller changes stream."""
        if compat.current_stream(self._device.index) != self._last_stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._last_stream)
            self._last_stream = stream
