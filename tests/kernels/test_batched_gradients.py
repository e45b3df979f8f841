"""Autograd's `is_grads_batched=True` and `vmap` hand a backward gradients that no kernel could read."""

import pytest
import torch

import fusedformer as ff
from support.attention import ints
from support.judge import on_kernels, randn
from support.loss import use_small_chunks
from support.replays import replaying

replays = pytest.fixture(replaying)
CALLS = {
    "attention": lambda x, w: ff.attention(x, x * w[0], x, ff.Mask(causal=True)),
    "linear attention": lambda x, w: ff.linear_attention(x, x * w[0], x, log_decay=-x[..., 0].abs()),
    "loss": lambda x, w: ff.linear_cross_entropy(x[0, 0], w, ints(4, -100, 0)),
    "loss of each token": lambda x, w: ff.linear_cross_entropy(x[0, 0], w, ints(4, -100, 0), reduction="none"),
}


@pytest.mark.parametrize("name", CALLS)
def test_batched_gradients_equal_one_backward_each(name, replays, monkeypatch):
    use_small_chunks(monkeypatch)
    leaves = randn(1, 1, 3, 16, grad=True), randn(20, 16, grad=True)
    with on_kernels():
        first = CALLS[name](*leaves)
    with ff.backend("triton"):
        replayed = [CALLS[name](*leaves) for _ in range(2)][1]
    with ff.backend("torch"):
        plain = CALLS[name](*leaves)
    upstream = randn(2, *first.shape)
    each = [torch.autograd.grad(plain, leaves, row, retain_graph=True) for row in upstream]
    expected = tuple(map(torch.stack, zip(*each, strict=True)))
    for out in first, replayed, plain:
        batched = torch.autograd.grad(out, leaves, upstream, retain_graph=True, is_grads_batched=True)
        assert not any(x.requires_grad for x in batched)
        torch.testing.assert_close(batched, expected, atol=1e-4, rtol=1e-4)
    mapped = torch.vmap(lambda row: torch.autograd.grad(first, leaves, row, retain_graph=True))(upstream)
    torch.testing.assert_close(mapped, expected, atol=1e-4, rtol=1e-4)
