"""A replayed call must be indistinguishable from the call itself."""

import ctypes
import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import fusedformer as ff
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.replay import api as replay
from fusedformer.kernels.runtime.replay import codegen
from support.attention import ints
from support.judge import DEVICE, randn
from support.replays import replaying


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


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


CASES = [(attention, "autocast"), (decoding, "inference"), (block, "training"), (experts, "training")]
CASES += [
    pytest.param(function, mode, marks=pytest.mark.gpu)
    for function in (attention, decoding, block, experts)
    for mode in ("inference", "training", "autocast", "float32")
    if (function, mode) not in CASES
]


@pytest.mark.parametrize(("function", "mode"), CASES)
def test_replays_equal_the_calls(function, mode, replays):
    dtype = torch.float32 if mode in ("autocast", "float32") else torch.float16
    whole = replay.replayable(function)

    def run(x, w, lengths):
        torch.manual_seed(1)
        with ff.backend("triton"), torch.inference_mode(mode == "inference"):
            with torch.autocast(DEVICE, torch.float16, enabled=mode == "autocast"):
                out = whole(x, w, lengths)
            return (out,) if mode == "inference" else (out, *torch.autograd.grad(out, (x, w), out))

    for lengths in ints(40, 7), ints(3, 31):
        x, w = randn(2, 40, 32, dtype=dtype, grad=True), (randn(96, 32, dtype=dtype) / 8).requires_grad_()
        replays.clear()
        results = run(x, w, lengths)
    assert len(replays) == (1 if mode == "inference" else 3)  # the whole, not its parts
    with record_launches():
        assert all(map(torch.equal, results, run(x, w, lengths)))


def at_addresses(given, recorded):
    """Check a launcher's argument against the recorded one, and put tensors where it holds addresses."""
    if isinstance(recorded, SimpleNamespace):
        assert type(given) is int and given % 16 == recorded.alignment
        memory = (ctypes.c_char * recorded.bytes).from_address(given)
        return torch.frombuffer(memory, dtype=recorded.dtype)
    if isinstance(recorded, tuple):
        items = [at_addresses(*pair) for pair in zip(given, recorded, strict=True)]
        return type(recorded)(*items) if hasattr(recorded, "_fields") else tuple(items)
    if isinstance(recorded, TensorDescriptor):
        assert type(given) is TensorDescriptor and vars(given) | {"base": 0} == vars(recorded) | {"base": 0}
        assert given.base.shape == tuple(given.shape) and given.base.stride() == tuple(given.strides)
        return given
    assert given is recorded
    return given


def outline(value):
    if isinstance(value, torch.Tensor):
        size = value.untyped_storage().nbytes() - value.storage_offset() * value.itemsize
        return SimpleNamespace(dtype=value.dtype, alignment=value.data_ptr() % 16, bytes=size)
    if isinstance(value, tuple):
        return type(value)(*map(outline, value)) if hasattr(value, "_fields") else tuple(map(outline, value))
    return value


@pytest.mark.interpreter
def test_the_launcher_of_a_gpu_gets_the_right_addresses(replays, monkeypatch):
    descriptors = []

    def compiled_for(launch, index):
        recorded, kernel = outline(launch.args), launch.kernel

        def run(x, y, z, stream, function, metadata, *arguments):
            assert (y, z, stream, function, metadata, *arguments[:3]) == (1, 1, 7, 8, (9,), None, None, None)
            descriptors.extend(argument for argument in arguments if isinstance(argument, TensorDescriptor))
            with _disable_current_modes():
                kernel[x,](*at_addresses(arguments[3:], recorded))

        return SimpleNamespace(run=run, function=8, packed_metadata=(9,))

    monkeypatch.setattr(codegen, "is_direct", lambda: True)
    monkeypatch.setattr(codegen, "compiled_for", compiled_for)
    monkeypatch.setattr(compat, "current_stream", lambda index: 7)

    @replay.replayable
    def whole(x, w):
        update = ff.feed_forward(x[1:], w, w.T, dropout_p=0.1)
        return ff.self_attention(update[:8].view(1, 8, 3, 1, 16))

    def run(x, w):
        torch.manual_seed(1)
        out = whole(x, w)
        return out, *torch.autograd.grad(out, (x, w), out)

    for offset in 3, 0:
        x = randn(270, 48, dtype=torch.float16)[offset : offset + 260].requires_grad_()
        w = (randn(64, 48, dtype=torch.float16) / 8).requires_grad_()
        results = run(x, w)
    with record_launches():
        assert descriptors and all(map(torch.equal, results, run(x, w)))


def test_an_unused_result_leaves_no_gradient(replays):
    x, residual, weight = randn(4, 16, grad=True), randn(4, 16, grad=True), randn(16, grad=True)
    for _ in range(2):
        ff.add_norm(x, residual, weight, return_sum=True)[1].sum().backward()
        assert weight.grad is None


def test_one_gradient_for_two_inputs_is_not_shared(replays):
    for _ in range(2):
        x, residual = randn(2, 4, 16, grad=True), randn(2, 4, 16, grad=True)
        ff.add_norm(x, residual).backward(randn(2, 4, 16))
        assert x.grad.data_ptr() != residual.grad.data_ptr()
    assert replays


def test_frozen_arguments_choose_another_replay(replays):
    x, weight, upstream = randn(4, 16), randn(16), randn(4, 16)
    for trained in [[x], [weight], [x, weight]] * 2:
        for tensor in x, weight:
            tensor.requires_grad_(any(tensor is each for each in trained))
        gradients = torch.autograd.grad(ff.add_norm(x, None, weight), trained, upstream)
        with record_launches():
            assert all(
                map(torch.equal, gradients, torch.autograd.grad(ff.add_norm(x, None, weight), trained, upstream))
            )
    assert len(replays) >= 9


@pytest.mark.parametrize("grad", [False, True])
def test_an_argument_is_written_once_a_call(grad, replays):
    counted = replay.replayable(lambda x, counts: ff.add_norm(x) * counts[1:].add_(1))
    x, counts = randn(4, 16, grad=grad), torch.zeros(2, device=DEVICE)
    for _ in range(3):
        counted(x, counts)
    assert counts.tolist() == [0, 3] and counts._version == 3


def test_views_follow_their_argument(replays):
    def cut(x):
        return ff.add_norm(x.as_strided((2, 16), (32, 1), x.storage_offset() + 16)), x[1:, 2], x

    replayed, buffer = replay.replayable(cut), randn(12, 16)
    for x in buffer[:4], buffer[4:8]:
        results = replayed(x)
        assert results[2] is x and results[1].data_ptr() == x[1:, 2].data_ptr()
        with record_launches():
            assert all(map(torch.equal, results, cut(x)))
    assert replays


def test_recording_frees_memory_as_the_call_does(replays):
    @replay.replayable
    def chain(x):
        first = ff.add_norm(x)
        storage = weakref.ref(first.untyped_storage())
        second = ff.add_norm(first)
        del first
        gc.collect()  # the interpreter leaves cycles
        assert storage() is None
        return second

    chain(randn(4, 16)), chain(randn(4, 16))
    assert replays == [1]


def test_shapes_that_never_return_do_not_evict_a_replay(replays, monkeypatch):
    monkeypatch.setattr(replay, "MAX_REPLAYS", 4)
    normed = replay.replayable(lambda x, n: ff.add_norm(x) if n == 0 else x)
    normed(x := randn(1, 16), 0)
    monkeypatch.setattr(replay, "RECORD_AFTER", 2)
    for n in [*range(1, 10), 0]:
        normed(x, n)
    assert replays == [1]


def test_a_training_replay_behaves_like_the_call(replays):
    x, w = randn(2, 3, 32, dtype=torch.float16, grad=True), randn(96, 32, dtype=torch.float16, grad=True)
    whole = replay.replayable(lambda x, w: (ff.feed_forward(x, w, w.T, dropout_p=0.5), w))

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


def test_settings_and_alignment_choose_another_replay(replays):
    x = randn(2, 1, 1, 8, 16)
    shifted = x.flatten()[1:129].view(1, 1, 8, 16)
    ff.attention(x[0], x[0], x[0])
    ff.attention(shifted, x[0], x[0])
    with torch.autocast(DEVICE, torch.float16):
        assert ff.attention(x[0], x[0], x[0]).dtype == torch.float16
    anomaly = functools.partial(torch.autograd.set_detect_anomaly, True)
    for setting in functools.partial(ff.backend, "torch"), anomaly, torch.overrides.BaseTorchFunctionMode:
        with setting():
            ff.attention(x[0], x[0], x[0])
    assert not replays


@pytest.mark.parametrize("hazard", ["reads a value", "closes over a tensor", "hides its result"])
def test_what_cannot_be_replayed_is_not(hazard, replays):
    outside = randn(4, 16)

    @replay.replayable
    def scaled(x):
        if hazard == "hides its result":
            return {0: ff.add_norm(x)}
        return [ff.add_norm(x) * (x[0, 0].item() if hazard == "reads a value" else outside)]

    for _ in range(2):
        x, outside = randn(4, 16), randn(4, 16)
        with record_launches():
            expected = scaled(x)
        assert torch.equal(scaled(x)[0], expected[0])


def test_a_replay_keeps_no_tensor(replays):
    x = randn(1, 1, 8, 16)
    references = [weakref.ref(ff.attention(x, x, x)) for _ in range(2)] + [weakref.ref(x)]
    del x
    gc.collect()
    assert replays and not any(reference() is not None for reference in references)


def test_only_the_outermost_function_counts_and_records(replays, monkeypatch):
    monkeypatch.setattr(replay, "RECORD_AFTER", 2)
    outer = replay.replayable(lambda x: ff.add_norm(ff.add_norm(ff.add_norm(x))))
    for calls in range(1, 5):
        outer(randn(4, 16, grad=True)).sum().backward()
        assert sum(map(len, replay._caches)) == 1 and bool(replays) == (calls > 3)


def test_inner_functions_take_over_from_one_that_cannot_be_replayed(replays):
    outer = replay.replayable(lambda x: ff.add_norm(x) * x[0, 0].item())
    for _ in range(3):
        outer(randn(4, 16))
    assert replays == [1]
