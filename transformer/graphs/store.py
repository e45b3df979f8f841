"""Keeps one module's graphs, finds the one for a call, and follows the module when it changes."""

import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.arguments import autocast_dtype, needs_grad
from fusedformer.kernels.runtime.backend import can_sync, kernel_settings, obstacle
from fusedformer.layer.plain import has_global_hooks

from .capture import CAPTURING, CaptureError, Pool
from .inference import InferenceGraph
from .snapshot import GraphHolder, Snapshot, memory_of
from .training import TrainingGraph

MAX_GRAPHS = 48  # for each state of a module. Further shapes run eagerly: evicting would capture again and again
MAX_TOKENS = 16384  # Beyond this, or this many tokens * width**2, the GPU's work outlasts the launches.
MAX_WORK = 2**33
_MAX_SEEN = 1024
_MAX_STATES = 4  # such as training and evaluation, each with an adapter on and off
# A capture costs several eager calls. A module that keeps losing its graphs gets one for every so many calls.
_CALLS_PER_CAPTURE = 16
_MAX_CREDIT = MAX_GRAPHS * _CALLS_PER_CAPTURE

Function = Callable[..., Any]


def can_capture(x: Tensor) -> bool:
    return x.is_cuda and not obstacle(x)


def can_replay(x: Tensor, training: bool = False) -> bool:
    """Whether a call on `x` runs on the kernels, and nothing else traces, captures or repeats it.

    It must be inference, or with `training` have gradients on.
    """
    if torch.is_grad_enabled() != training or not can_sync(x) or not can_capture(x) or not x.numel():
        return False
    # A checkpoint's two passes must run alike, and a dispatch mode would see none of a replay's operators.
    return not compat.is_checkpointing() and not compat.count_dispatch_modes() and not has_global_hooks()


def can_replay_on(weight: Tensor, training: bool = False) -> bool:
    """As `can_replay`, for activations of this weight's dtype and device. The weight itself may be quantised."""
    return can_replay(torch.empty(1, dtype=weight.dtype, device=weight.device), training)


def is_small(tokens: int, width: int) -> bool:
    return tokens <= MAX_TOKENS and tokens * width**2 <= MAX_WORK


def _cublas_settings() -> Hashable:
    """A graph freezes these too, whereas a replay calls cuBLAS anew."""
    matmul = torch.backends.cuda.matmul
    reductions = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
    return matmul.allow_fp16_accumulation, reductions


def releasing(convert: Callable[[Tensor], Tensor], release: Callable[[], None]) -> Callable[[Tensor], Tensor]:
    """The function of a module's `to` or `half`, which now frees its graphs if it really moves or casts a tensor.

    Some libraries call `to` before each batch, with the device that the model is already on.
    """

    def converted(x: Tensor) -> Tensor:
        if (result := convert(x)) is not x:
            release()
        return result

    return converted


class _State(NamedTuple):
    """The graphs that were captured while a module was as in the snapshot."""

    snapshot: Snapshot
    memory: list[Any]  # See `memory_of`.
    graphs: dict[Hashable, Function | None]  # None: this call cannot be captured


class Graphs(GraphHolder):
    """The CUDA graphs of one module. A copy, or one that was unpickled, starts with none."""

    def __init__(self, runs_root: bool = False, dependent: bool = False, on_repeat: bool = False) -> None:
        """With `on_repeat`, as always in training, a call is only captured when it comes for the second time."""
        self._on_repeat = on_repeat
        self._runs_root, self._dependent = runs_root, dependent  # See `Snapshot` and `capture`.
        self._lock = threading.RLock()  # The graphs share buffers.
        self._states: list[_State] = []  # the latest first
        self._state: _State | None = None  # the one of them that the last call found the module in
        self._seen: set[Hashable] = set()  # the calls that have come once
        self._credit = _MAX_CREDIT  # Calls earn it, and captures spend it.
        self._pools: dict[torch.device, Pool] = {}
        self.failure = ""  # Why a capture has failed. No other is tried.

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._runs_root, self._dependent, self._on_repeat)

    def __len__(self) -> int:
        graphs = [graph for state in self._states for graph in list(state.graphs.values())]  # A thread may add one.
        return sum(graph is not None for graph in graphs)

    def clear(self) -> None:
        with self._lock, CAPTURING if self._states else nullcontext():
            self._states, self._state, self._pools = [], None, {}

    def give_up(self, module: nn.Module, reason: str) -> None:
        self.failure = reason
        warnings.warn(f"{type(module).__name__} runs without CUDA graphs, because {reason}", stacklevel=2)

    def check_weights(self) -> None:
        """Drop the graphs if a weight has moved. This must precede each `run`, and can precede the caller's sync."""
        if (state := self._state) is not None and not state.snapshot.weights_in_place():
            self.clear()

    def run(
        self,
        module: nn.Module,
        prepare: Callable[[], Function | None],
        variant: Hashable,
        *inputs: Tensor,
        is_unchanged: bool = False,
    ) -> Any:
        """`prepare()(*inputs)` in fresh tensors, or None if the caller has to run eagerly.

        `prepare` is only called to capture. It returns None if a child of `module` has to be called, and otherwise a
        function that depends on nothing but those children, `variant` and the inputs, and never syncs with the host.
        It may run more than once for one call, so whatever else it writes must come out the same when repeated.
        With gradients on, it returns one tensor and reads the weights anew each time.
        `is_unchanged` says that no code of the user's has run since the last call, which saves checking the module.
        """
        if compat.REPLICA_MARK in vars(module) or compat.SHARDED_MARK in vars(module):  # The weights last one call.
            return None
        device, training = inputs[0].device, torch.is_grad_enabled()
        layouts = [(x.shape, x.dtype, training and x.requires_grad) for x in inputs]
        key = (variant, training, device, kernel_settings(device.type), _cublas_settings(), *layouts)
        with self._lock:
            self._credit = min(self._credit + 1, _MAX_CREDIT)
            # Reading the old weights is safe, so the GPU starts now and the slower check runs beside it.
            result = self._replay(key, inputs)
            if self._state is None or not (is_unchanged or self._state.snapshot.modules_unchanged(module)):
                del result  # so that it is freed with its graph
                self._find_state(module)
                result = self._replay(key, inputs)
            if self._state is not None and (key in self._state.graphs or len(self._state.graphs) >= MAX_GRAPHS):
                return result
            if self.failure or self._credit < _CALLS_PER_CAPTURE:
                return None
            if training and not needs_grad(*inputs, *module.parameters()):
                return None
            if (training or self._on_repeat) and not self._has_come_before(key):
                return None
            if (function := prepare()) is None:
                return None
            self._credit -= _CALLS_PER_CAPTURE
            graph = self._capture(module, function, inputs)
            self._state = self._state or self._add_state(module)  # A first run may fill some caches.
            self._state.graphs[key] = graph
            return self._replay(key, inputs)

    def run_on_tree(self, module: nn.Module, prepare: Callable[[], Function | None], variant: Any, tree: Any) -> Any:
        """As `run`, for a function of one nested argument. Its leaves that are no tensors must be hashable."""
        leaves, structure = compat.tree_flatten(tree)
        tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
        places = {identity: place for place, identity in enumerate(tensors)}
        slots = tuple((Tensor, places[id(x)]) if isinstance(x, Tensor) else (type(x), x) for x in leaves)

        def on_tensors() -> Function | None:
            function = prepare()
            return function and (lambda *inputs: function(compat.tree_unflatten(_filled(slots, inputs), structure)))

        key: Any = variant, structure, slots
        return self.run(module, on_tensors, key, *tensors.values())

    def _replay(self, key: Hashable, inputs: tuple[Tensor, ...]) -> Any:
        graph = None if (state := self._state) is None else state.graphs.get(key)
        return None if graph is None else graph(*inputs)

    def _find_state(self, module: nn.Module) -> None:
        """A module may change back, as after an evaluation. Its graphs hold its weights, so they go with those."""
        self._state = None
        if self._states and self._states[0].memory != memory_of(module):
            self.clear()
        for state in self._states:
            if state.snapshot.weights_in_place() and state.snapshot.modules_unchanged(module):
                self._state, self._states = state, [state, *(other for other in self._states if other is not state)]
                return

    def _add_state(self, module: nn.Module) -> _State:
        state = _State(Snapshot(module, self._runs_root), memory_of(module), {})
        with CAPTURING:  # The oldest state's graphs are freed here.
            self._states = [state, *self._states[: _MAX_STATES - 1]]
        return state

    def _has_come_before(self, key: Hashable) -> bool:
        """A capture costs several calls, which a shape that comes only once would not repay."""
        has_come = key in self._seen
        if len(self._seen) > _MAX_SEEN:
            self._seen.clear()
        self._seen.add(key)
        return has_come

    def _capture(self, module: nn.Module, function: Function, inputs: tuple[Tensor, ...]) -> Function | None:
        device, training = inputs[0].device, torch.is_grad_enabled()
        pool = self._pools[device] = self._pools.get(device) or Pool(device)
        # Autocast's cached casts would outlive neither its block nor an update of the weights.
        dtype = autocast_dtype(inputs[0])
        uncached = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.inference_mode(False), torch.set_grad_enabled(training), uncached:
            buffers = [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]
            try:
                if not training:
                    return InferenceGraph.of(pool, function, buffers, self._dependent)
                buffers = [buffer.requires_grad_(x.requires_grad) for buffer, x in zip(buffers, inputs, strict=True)]
                return TrainingGraph(pool, buffers).capture(module, function)
            except (CaptureError, torch.OutOfMemoryError) as error:
                self._pools = self._pools if len(self) else {}
                self.give_up(module, str(error) if isinstance(error, CaptureError) else "a capture ran out of memory")
                return None


def _filled(slots: tuple[tuple[type, Any], ...], inputs: tuple[Tensor, ...]) -> list[Any]:
    return [inputs[value] if kind is Tensor else value for kind, value in slots]
