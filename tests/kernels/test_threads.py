"""Blocks and recordings on one thread leave the other threads alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.runtime.backend import current_backend
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.replay.api import replayable
from support.judge import DEVICE, randn
from support.replays import replaying


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


class Thread:
    """Runs each step that it is given on one other thread, and waits for it."""

    def __init__(self):
        self.pool, self.blocks = ThreadPoolExecutor(1), ExitStack()

    def run(self, function, *args):
        return self.pool.submit(function, *args).result()

    def enter(self, block):
        return self.run(self.blocks.enter_context, block)

    def leave(self):
        self.run(self.blocks.close)


def test_overlapping_backends_end_in_any_order():
    first, second = Thread(), Thread()
    first.enter(ff.backend("torch"))
    second.enter(ff.backend("triton"))
    assert (first.run(current_backend), second.run(current_backend)) == ("torch", "triton")
    first.leave()
    assert second.run(current_backend) == "triton"
    second.leave()
    assert {current_backend(), first.run(current_backend), second.run(current_backend)} == {"auto"}


def test_a_block_covers_the_threads_that_it_hands_work_to():
    with ff.backend("torch"), ff.record_paths() as paths:
        Thread().run(ff.add_norm, randn(2, 8))
    assert [path.backend for path in paths] == ["torch"]


@pytest.mark.parametrize("recorder", [ff.record_paths, record_launches])
def test_overlapping_recorders_keep_their_own_calls(recorder, replays):
    first, second, x = Thread(), Thread(), randn(2, 8)
    one, two = first.enter(recorder()), second.enter(recorder())
    first.run(ff.add_norm, x)
    first.leave()
    second.run(ff.add_norm, x), second.run(ff.add_norm, x)
    second.leave()
    ff.add_norm(x), ff.add_norm(x)
    assert (len(one), len(two)) == (1, 2) and replays


def test_recording_does_not_rewind_another_threads_random_numbers(replays):
    other, draws = Thread(), []

    def draw():
        draws.append(other.run(lambda: torch.rand(1, device=DEVICE).item()))

    @replayable
    def block(x):
        draw()
        return ff.add_norm(x, x, dropout_p=0.5)

    block(randn(2, 8, grad=True))
    draw(), draw()
    block(randn(2, 8, grad=True))
    assert replays and len(set(draws)) == len(draws)


def test_threads_that_share_a_layer_each_get_their_own_result(replays):
    layer = ff.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, device=DEVICE).eval()
    inputs, together = randn(4, 1, 3, 16), threading.Barrier(4)

    @torch.no_grad()
    def serve(x):
        together.wait()
        return [layer(x), layer(x)]

    with ff.backend("triton"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(serve, inputs))
    with ff.backend("torch"), torch.no_grad():
        torch.testing.assert_close(results, [[layer(x)] * 2 for x in inputs])
