"""Autograd's `is_grads_batched=True` and `vmap` hand a backward gradients that no kernel could read."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.rotary.api import rotary_from_tables
from support.attention import ints
from support.judge import DEVICE, on_kernels, randn
from support.loss import use_small_chunks
from support.modules import WIDTH, encoder
from support.replays import replaying

replays = pytest.fixture(replaying)
CALLS = {
    "attention": lambda x, w: ff.attention(x, x * w[0], x, ff.Mask(causal=True)),
    "linear attention": lambda x, w: ff.linear_attention(x, x * w[0], x, log_decay=-x[..., 0].abs()),
    "loss": lambda x, w: ff.linear_cross_entropy(x[0, 0], w, ints(4, -100, 0)),
    "loss of each token": lambda x, w: ff.linear_cross_entropy(x[0, 0], w, ints(4, -100, 0), reduction="none"),
    "norm": lambda x, w: ff.add_norm(x, x, w[0], w[1], x_bias=w[2]),
    "linear": lambda x, w: ff.linear(x, w, w[:, 0]),
    "feed-forward": lambda x, w: ff.feed_forward(x, w, w.T, w_gate=w.flip(0), activation="silu"),
    "experts": lambda x, w: ff.experts(
        x, ints(1, 0, 1).view(1, 1, 3, 1), x[..., :1], w.view(2, 10, 16), w.view(2, 16, 10)
    ),
    "rotary": lambda x, w: sum(ff.rotary(x, x * w[0], ints(0, 4, 9), inv_freq=w[1, :4].detach(), interleaved=True)),
    "rotary tables": lambda x, w: sum(rotary_from_tables(x, x * w[0], *w[:6].detach().view(2, 1, 3, 16))),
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
        mapped = torch.vmap(lambda row, out=out: torch.autograd.grad(out, leaves, row, retain_graph=True))(upstream)
        torch.testing.assert_close(mapped, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_fused_encoder_with_dropout(autocast):
    model, x = ff.fuse(encoder(dropout=0.2)).train(), randn(1, 3, WIDTH, grad=True)
    leaves = x, *model.parameters()
    with on_kernels(), torch.autocast(DEVICE, torch.float16, enabled=autocast):
        out = model(x)
    upstream = randn(2, *out.shape)
    batched = torch.autograd.grad(out, leaves, upstream, retain_graph=True, is_grads_batched=True)
    tolerance = 2e-2 if autocast else 1e-4
    for found, expected in zip(batched, torch.autograd.grad(out, leaves, upstream[1]), strict=True):
        torch.testing.assert_close(found[1], expected, atol=tolerance, rtol=tolerance)
