"""A stand-in for CUDA graphs, with a capture's rules.

It notes each operator and kernel with the very tensors that it had, and a replay runs those again. So addresses and
Python values are frozen, and no Python of the model's runs twice. Whatever would wait for a GPU raises.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedformer as ff
from fusedformer.graphs import capture, store
from fusedformer.kernels.feedforward.pytorch import Weights, feed_forward
from fusedformer.kernels.moe import pytorch as moe
from fusedformer.kernels.runtime import launch
from fusedformer.kernels.runtime.backend import is_capturing
from support.judge import DEVICE

ATEN = torch.ops.aten
_ALLOCATIONS = (ATEN.empty, ATEN.empty_like, ATEN.new_empty, ATEN.empty_strided, ATEN.new_empty_strided)
_SYNCS = (ATEN._local_scalar_dense, ATEN.nonzero, ATEN.equal, ATEN.masked_select, ATEN._unique2, ATEN.bincount)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.launches, self.replays = [], [], 0  # `launches` has the name of each node

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket in _SYNCS:
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
        result = operator(*args, **kwargs)
        given = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs)) if type(x) is torch.Tensor}
        is_new = [x.untyped_storage().data_ptr() not in given for x in _tensors(result)]
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if operator.overloadpacket not in _ALLOCATIONS and not operator.is_view and (writes or any(is_new)):
            # A node keeps the memory and its layout, even if the tensor is later given other memory.
            frozen = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self.nodes.append(lambda: self._rerun(operator, *frozen, is_new))
            self.launches.append(str(operator.overloadpacket))
        return result

    @staticmethod
    def _rerun(operator, args, kwargs, result, is_new):
        for old, new, wanted in zip(_tensors(result), _tensors(operator(*args, **kwargs)), is_new, strict=True):
            if wanted:
                old.copy_(new)

    def hear(self, kernel):
        self.nodes.append(lambda: launch.run(kernel, None))
        self.launches.append(kernel.name + " (dependent)" * kernel.dependent)
        return False  # As in a capture, it does not run now.

    def replay(self):
        self.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch._C._AutoDispatchBelowADInplaceOrView():
            for node in self.nodes:
                node()


class Recorder:
    def __init__(self, device):
        self.follow_last_replay = self.make_room = lambda: None

    def record(self, call):
        state, listening = torch.get_rng_state(), launch.listener.set((graph := Graph()).hear)
        try:
            with graph:
                outputs = call()
        finally:
            launch.listener.reset(listening)
            torch.set_rng_state(state)
        return capture.Recording(graph.replay, outputs)


def _refused_in_a_capture(name):
    method = getattr(torch.Tensor, name)

    def guarded(tensor, *args, **keywords):
        if is_capturing() and launch.listener.get() is not None:
            raise RuntimeError(f"Tensor.{name} is not permitted when a stream is capturing")
        return method(tensor, *args, **keywords)

    return mock.patch.object(torch.Tensor, name, guarded)


def _on_pytorch():
    """PyTorch's path reads experts' tokens on the host. In a capture this runs every expert on every token."""
    experts = moe.experts

    def every_expert(mixture, activation, packed):
        x, indices, weights, w_in, w_gate, w_out = mixture[:6]
        w_gate, w_in = w_in.tensor_split(2, 1) if packed else (w_gate, w_in)
        parts = zip(w_in, w_out, [None] * len(w_in) if w_gate is None else w_gate, strict=True)
        shares = [(weights * (indices == expert)).sum(1, keepdim=True) for expert in range(len(w_in))]
        results = [feed_forward(x, Weights(*part), activation, 0.0) for part in parts]
        return sum(share * y for share, y in zip(shares, results, strict=True)).to(x.dtype)

    return [
        ff.backend("torch"),
        mock.patch.object(capture, "stays_on_the_kernels", lambda paths: True),
        mock.patch.object(moe, "experts", lambda *args: (every_expert if is_capturing() else experts)(*args)),
    ]


@contextmanager
def graphs(kernels=False, on_repeat=False):
    """Yields a list that gains each capture: without a GPU, its `Graph`.

    Without a GPU or `kernels`, calls run on PyTorch's operators, which saves the interpreter's time. Unless
    `on_repeat`, a prefill is captured when it first comes.
    """
    made, recorder = [], capture.Recorder if DEVICE == "cuda" else Recorder
    record = recorder.record

    def counted(self, call):
        recording = record(self, call)
        made.append(recording.replay.__self__)
        return recording

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(recorder, "record", counted))
        if not on_repeat:
            seen = store.Graphs._has_come_before
            at_once = lambda self, key: self._on_repeat or seen(self, key)  # noqa: E731
            stack.enter_context(mock.patch.object(store.Graphs, "_has_come_before", at_once))
        if DEVICE == "cpu":
            patches = [
                mock.patch.object(capture, "Recorder", Recorder),
                mock.patch.object(store, "can_capture", lambda x: not kernels or not store.obstacle(x)),
                *map(_refused_in_a_capture, ("tolist", "numpy")),
            ]
            patches += [] if kernels else _on_pytorch()
            for patch in patches:
                stack.enter_context(patch)
        yield made


@contextmanager
def count_syncs():
    """Counts, by name, the calls that on a GPU would wait for it."""
    syncs = Counter()

    def counting(name):
        method = getattr(torch.Tensor, name)
        return lambda tensor, *args, **keywords: syncs.update([name]) or method(tensor, *args, **keywords)

    with ExitStack() as stack:
        for name in "tolist", "numpy", "item", "__bool__", "__int__", "nonzero":
            stack.enter_context(mock.patch.object(torch.Tensor, name, counting(name)))
        yield syncs
