"""Makes calls replay at once, and on the CPU too."""

from contextlib import nullcontext
from unittest import mock

import torch

from fusedformer.kernels.runtime import launch
from fusedformer.kernels.runtime.replay import api, codegen
from support.judge import DEVICE


def replaying(monkeypatch):
    """For a fixture: a list that grows by one for each replay without gradients, and by three for each with."""
    replayed, write = [], codegen.Writer.function

    def counting(*args):
        replay = write(*args)
        return lambda *tensors: (replayed.append(1), replay(*tensors))[1]

    monkeypatch.setattr(api, "RECORD_AFTER", 0)
    monkeypatch.setattr(api, "DEVICE", DEVICE)
    monkeypatch.setattr(codegen.Writer, "function", counting)
    api.clear_replays()
    yield replayed
    api.clear_replays()


def replay_every_call(monkeypatch):
    """Each call is recorded on copies of its tensors, with no kernel running, and then replayed on the real ones."""

    def then_replay(record):
        def run(call, tensors, *options):
            with torch.random.fork_rng(), mock.patch.object(launch, "run"):
                replay = record(call, list(map(_copy, tensors)), *options)[1]
            return call(tensors) if replay is None else replay(*tensors), 0  # The next call is recorded again.

        return run

    monkeypatch.setattr(api, "RECORD_AFTER", 0)
    monkeypatch.setattr(api, "DEVICE", DEVICE)
    monkeypatch.setattr(api, "record", then_replay(api.record))
    monkeypatch.setattr(
        launch, "disable_replay", nullcontext
    )  # `record_launches` sees the recording, and pauses nothing.


def _copy(x):
    """With the same strides and alignment. The tests of huge strides have too much memory to copy."""
    storage = x.untyped_storage()
    memory = storage.clone() if storage.nbytes() < 2**28 else storage
    return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride()).requires_grad_(x.requires_grad)
