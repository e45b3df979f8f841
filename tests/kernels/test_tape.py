"""A replayed call must be indistinguishable from the call itself."""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.kernels.launch import record_launches
from fusedformer.kernels.tape import api as tape
from fusedformer.kernels.tape import writer
from support.attention import ints
from support.judge import DEVICE, randn


@pytest.fixture
def replays(monkeypatch):
    """Record on the first call, and count the replays that follow."""
    replayed = []

    write = writer.Writer.function

    def counting(*args):
        replay = write(*args)
        return lambda *tensors: (replayed.append(1), replay(*tensors))[1]

    monkeypatch.undo()  # filling new buffers with NaN would be recorded too
    monkeypatch.setattr(tape, "RECORD_AFTER", 0)
    monkeypatch.setattr(tape, "ON_CPU", DEVICE == "cpu")
    monkeypatch.setattr(writer.Writer, "function", counting)
    yield replayed
    tape.forget()


def attention(x, w, lengths):
    q, k, v = (x @ w.T).view(2, 40, 3, 2, 16).permute(2, 0, 3, 1, 4)
    keep = torch.arange(40, device=DEVICE) < lengths[:, None, None, None]
    return ff.attention(q, k, v, ff.Mask(causal=True, keep=keep), bias=x[0, 0, 0], dropout_p=0.2)


def decoding(x, w, lengths):
    cache = x.view(2, 1, 40, 32).repeat(1, 1, 16, 1)
    return ff.attention(w[:4].view(2, 2, 1, 32), cache, cache, ff.Mask(key_lengths=lengths * 15))


def block(x, w, lengths):
    update = ff.feed_forward(x, w, w.T, b_in=w[:, 0], w_gate=w, activation="silu", dropout_p=0.1)
    return ff.add_norm(update, x, w[0], w[1], dropout_p=0.1)


def experts(x, w, lengths):
    indices = (x[..., :2] > 0).long() + lengths[0] % 2
    return ff.experts(x, indices, x[..., 2:4], w.view(3, 32, 32), w.view(3, 32, 32).mT)


@pytest.mark.parametrize("mode", ["inference", "training", "autocast", "float32"])
@pytest.mark.parametrize("function", [attention, decoding, block, experts])
def test_replays_equal_the_calls(function, mode, replays):
    dtype = torch.float32 if mode in ("autocast", "float32") else torch.float16

    whole = tape.taped(function)

    def run(x, w, lengths):
        torch.manual_seed(1)
        with ff.backend("triton"), torch.inference_mode(mode == "inference"):
            with torch.autocast(DEVICE, torch.float16, enabled=mode == "autocast"):
                out = whole(x, w, lengths)
            return (out,) if mode == "inference" else (out, *torch.autograd.grad(out, (x, w), out))

    for lengths in ints(40, 7), ints(3, 31):
        x, w = randn(2, 40, 32, dtype=dtype, grad=True), (randn(96, 32, dtype=dtype) / 8).requires_grad_()
        results = run(x, w, lengths)
    assert replays
    with record_launches():
        assert all(map(torch.equal, results, run(x, w, lengths)))


def test_a_training_replay_behaves_like_the_call(replays):
    x, w = randn(2, 3, 32, dtype=torch.float16, grad=True), randn(96, 32, dtype=torch.float16, grad=True)
    whole = tape.taped(lambda x, w: (ff.feed_forward(x, w, w.T, dropout_p=0.5), w))

    def gradients(run):
        torch.manual_seed(1)
        out, same = run(whole, x, w)
        assert same is w
        return torch.autograd.grad(out.mul_(2).sum(), (x, w))  # changed in place, and an expanded upstream gradient

    calls = [lambda f, *args: f(*args)] * 2 + [functools.partial(checkpoint, use_reentrant=False)]
    first, *others = map(gradients, calls)
    assert replays and all(all(map(torch.equal, first, other)) for other in others)
    assert x.grad is None and w.grad is None

    out = whole(x, w)[0]
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_coinciding_arguments_are_not_assumed_later(replays):
    a, b, c = (randn(1, 1, 8, 16) for _ in range(3))
    for inputs in (a, a, b), (a, b, b), (a, b, c), (c, c, a):
        out = ff.attention(*inputs)
        with record_launches():
            assert torch.equal(out, ff.attention(*inputs))
    assert replays


def test_settings_and_alignment_choose_another_tape(replays):
    x = randn(2, 1, 1, 8, 16)
    shifted = x.flatten()[1:129].view(1, 1, 8, 16)
    ff.attention(x[0], x[0], x[0])
    ff.attention(shifted, x[0], x[0])
    with torch.autocast(DEVICE, torch.float16):
        assert ff.attention(x[0], x[0], x[0]).dtype == torch.float16
    with ff.backend("torch"):
        ff.attention(x[0], x[0], x[0])
    assert not replays


@pytest.mark.parametrize("hazard", ["reads a value", "closes over a tensor"])
def test_what_cannot_be_replayed_is_not(hazard, replays):
    outside = randn(4, 16)

    @tape.taped
    def scaled(x):
        return ff.add_norm(x) * (x[0, 0].item() if hazard == "reads a value" else outside)

    for _ in range(2):
        x, outside = randn(4, 16), randn(4, 16)
        with record_launches():
            expected = scaled(x)
        assert torch.equal(scaled(x), expected)


def test_a_tape_keeps_no_tensor(replays):
    x = randn(1, 1, 8, 16)
    references = [weakref.ref(ff.attention(x, x, x)) for _ in range(2)] + [weakref.ref(x)]
    del x
    gc.collect()
    assert replays and not any(reference() is not None for reference in references)
