"""What each public call asks of an H100: its launches, and no operator that the manual does not list."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.benchmarks.offline import launches_of


class Operators(TorchDispatchMode):
    """Counts those that touch memory."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name in ("_unsafe_view", "promote_types")):
            self.counts[name] += 1
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def unpoisoned(monkeypatch):
    monkeypatch.undo()  # filling new buffers with NaN would be counted


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def heads(length):
    return [meta(2, length, 4, 64).transpose(1, 2) for _ in "qkv"]


def masked(q, k, v, bias):
    return ff.attention(q, k, v, ff.Mask(keep=meta(2, 1, 1, k.shape[2], dtype=torch.bool)), bias=bias)


def rotary(q, k):
    return ff.rotary(q, k, meta(q.shape[2], dtype=torch.int64), inv_freq=torch.empty(32, device="meta"))


def biased(x, w_in, w_out, b_in):
    return ff.feed_forward(x, w_in, w_out, b_in=b_in)


# The call, its inputs at a length, and the forward's and the backward's (launches, operators).
CALLS = {
    "attention": (ff.attention, heads, (1, {}), (2, {})),
    "sdpa": (ff.scaled_dot_product_attention, heads, (1, {}), (2, {})),
    "self_attention": (ff.self_attention, lambda n: [meta(2, n, 3, 4, 64)], (1, {}), (2, {})),
    "mask and bias": (masked, lambda n: [*heads(n), meta(4, n, n)], (3, {}), (3, {})),
    "feed_forward": (
        ff.feed_forward,
        lambda n: [meta(2, n, 256), meta(1024, 256), meta(256, 1024)],
        (1, {"mm": 1}),
        (1, {"mm": 3}),
    ),
    "feed_forward with a bias": (
        biased,
        lambda n: [meta(n, 256), meta(1024, 256), meta(256, 1024), meta(1024)],
        (1, {"mm": 1}),
        (2, {"mm": 3}),
    ),
    "add_norm": (ff.add_norm, lambda n: [meta(2, n, 256), meta(2, n, 256), meta(256), meta(256)], (1, {}), (2, {})),
    "rotary": (rotary, lambda n: heads(n)[:2], (1, {}), (1, {})),
}


def cost(call):
    with Operators() as operators:
        launches = launches_of(call, 90)
    return len(launches), dict(operators.counts)


@pytest.mark.parametrize("length", [40, 8200])
@pytest.mark.parametrize("name", CALLS)
def test_launches_and_no_hidden_copy(name, length):
    function, make, forward, backward = CALLS[name]
    inputs, results = make(length), []
    assert cost(lambda: results.append(function(*inputs))) == forward
    outputs = results[0] if isinstance(results[0], tuple) else results
    assert cost(lambda: torch.autograd.grad(outputs, inputs, [torch.empty_like(x) for x in outputs])) == backward


@pytest.mark.parametrize(("tokens", "forward"), [(1, 4), (8192, 6)])
def test_experts_run_no_operator(tokens, forward):
    x, weights, *matrices = inputs = [meta(tokens, 256), meta(tokens, 8), meta(64, 256, 256), meta(64, 256, 128)]
    indices, results = meta(tokens, 8, dtype=torch.int64), []
    assert cost(lambda: results.append(ff.experts(x, indices, weights, *matrices, packed_gate=True))) == (forward, {})
    assert cost(lambda: torch.autograd.grad(results, inputs, torch.empty_like(x))) == (8, {})


def test_decoding_reads_the_cache_in_place():
    cache, lengths = meta(2, 2, 8200, 2, 128).detach().transpose(2, 3), meta(2, dtype=torch.int32)
    assert cost(lambda: ff.attention(meta(2, 8, 1, 128).detach(), *cache, ff.Mask(key_lengths=lengths))) == (2, {})
