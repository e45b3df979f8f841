"""Models that people write themselves: their attention calls, feed-forward blocks and norms are recognised."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from support.judge import DEVICE, on_kernels

WIDTH = 32
LOG = []


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(q, k, v).transpose(1, 2).flatten(2)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0, is_causal=True)


def helper(q, k, v):
    return sdpa(query=q, key=k, value=v)


class Processor:
    def __call__(self, q, k, v):
        return helper(q, k, v)


class WithProcessor(Attention):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def attend(self, q, k, v):
        return self.processor(q, k, v)


class Checkpointing(Attention):
    def attend(self, q, k, v):
        return checkpoint(helper, q, k, v, use_reentrant=False)


class WithLayout(Attention):
    layout = "causal"

    def attend(self, q, k, v):
        return sdpa(q, k, v, is_causal=self.layout == "causal")


class Block(nn.Module):
    """Its forward is one of the functions below."""

    def __init__(self):
        super().__init__()
        self.up, self.gate, self.both = (nn.Linear(WIDTH, width) for width in (48, 48, 96))
        self.down, self.act, self.drop, self.nothing = nn.Linear(48, WIDTH), nn.GELU(), nn.Dropout(0.0), nn.Identity()
        self.rate, self.is_gated = 0.0, True


class Plain(Block):
    def forward(self, x):
        return self.drop(self.down(self.nothing(self.drop(self.act(self.up(x))))))


class Gated(Block):
    def forward(self, x):
        hidden = self.up(x) * F.silu(self.gate(x)) if self.is_gated else torch.relu(self.up(x))
        return self.down(F.dropout(hidden, p=self.rate, training=self.training))


class GateLast(Block):
    def forward(self, x):
        hidden, gate = self.both(x).chunk(2, dim=-1)
        return self.down(hidden * F.gelu(gate, approximate="tanh"))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.randn(WIDTH)), 1e-3

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps) * (1 + self.scale)).type_as(x)


def sequential():
    return nn.Sequential(nn.Linear(WIDTH, 48), nn.ReLU(), nn.Linear(48, WIDTH), nn.Dropout(0.0))


def results(model, x):
    model.zero_grad()
    out = model(x)
    (out * x).sum().backward()
    return [out, *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_same(fused, stock, x=None):
    x = torch.randn(2, 9, WIDTH, device=DEVICE) if x is None else x
    torch.testing.assert_close(results(fused, x), results(stock, x), rtol=1e-4, atol=1e-4)


def operators(model):
    with ff.backend("torch"), ff.record_paths() as paths:
        model(torch.randn(2, 9, WIDTH, device=DEVICE))
    return {path.op for path in paths}


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        *((make, "attention_fwd") for make in (Attention, WithProcessor, Checkpointing)),
        *((make, "hidden_forward") for make in (Plain, Gated, GateLast, sequential)),
        (Norm, "norm_forward"),
    ],
)
def test_it_runs_on_the_kernels_and_other_models_do_not(make, kernel):
    stock = make().to(DEVICE)
    fused = ff.fuse(copy.deepcopy(stock))
    with on_kernels(kernel):
        assert_same(fused, stock)
    assert not operators(stock) and type(fused).__name__ == type(stock).__name__
    assert all(operators(other) for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))))
    assert type(ff.unfuse(fused)) is type(stock)


class Scaled(Block):
    def forward(self, x):
        return 0.5 * self.down(self.act(self.up(x)))


class Logging(Block):
    def forward(self, x):
        LOG.append(1)
        return self.down(self.act(self.up(x)))


class Counting(Block):
    def forward(self, x):
        self.rate += 1
        return self.down(self.act(self.up(x)))


class InPlace(Block):
    def forward(self, x):
        hidden = self.up(x)
        hidden.mul_(2)
        return self.down(self.act(hidden))


class ByShape(Block):
    def forward(self, x):
        return self.down(self.act(self.up(x))) if x.shape[1] > 4 else x


class ByMode(Block):
    def forward(self, x):
        return self.down(self.act(self.up(x))) if torch.is_grad_enabled() else x


class ByDtype(Block):
    def forward(self, x):
        return self.down(self.act(self.up(x) if x.dtype == torch.float32 else self.gate(x)))


class AlwaysDropping(Block):
    def forward(self, x):
        return self.down(F.dropout(self.act(self.up(x)), 0.5))


class OtherAxis(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)


@pytest.mark.parametrize(
    "make", [Scaled, Logging, Counting, InPlace, ByShape, ByMode, ByDtype, AlwaysDropping, OtherAxis, WithLayout]
)
def test_what_only_looks_alike_is_left_alone(make):
    model = make().to(DEVICE)
    LOG.clear()
    with pytest.warns(UserWarning, match="as it was"):
        ff.fuse(model)
    assert type(model) is make and not LOG and getattr(model, "rate", 0) == 0


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (Gated, lambda model: setattr(model, "is_gated", False)),
        (Gated, lambda model: setattr(model, "rate", 1.0)),
        (Plain, lambda model: setattr(model, "nothing", nn.Tanh())),
        (Plain, lambda model: model.up.register_forward_hook(lambda _, __, out: out.sin())),
        (Norm, lambda model: setattr(model, "eps", 1.0)),
        (sequential, lambda model: model.append(nn.Tanh())),
    ],
)
def test_an_edit_after_fuse_is_followed_and_reported(make, edit):
    stock = make().to(DEVICE)
    fused = ff.fuse(copy.deepcopy(stock))
    edit(fused), edit(stock)
    assert_same(fused, stock)
    assert ff.explain(fused)[0].reason


def test_tools_that_trace_a_fused_model():
    stock, x = nn.Sequential(Norm(), Attention(), sequential()).to(DEVICE), torch.randn(2, 9, WIDTH, device=DEVICE)
    fused = ff.fuse(copy.deepcopy(stock))
    with ff.backend("torch"):
        assert_same(torch.compile(fused, backend="eager", fullgraph=True), stock)
        if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has no tracer.
            assert_same(torch.jit.trace(fused, x), stock)
        assert_same(torch.fx.symbolic_trace(fused[2]), stock[2])
        torch.testing.assert_close(torch.export.export(fused, (x,)).module()(x), stock(x))
        torch.testing.assert_close(fused[2][:2](x), stock[2][:2](x))


def test_fuse_warns_when_it_leaves_most_of_a_model_alone():
    model = nn.Sequential(*(nn.Conv1d(WIDTH, WIDTH, 9) for _ in range(3)), nn.MultiheadAttention(WIDTH, 2))
    with pytest.warns(UserWarning, match="left most of this Sequential alone"):
        ff.fuse(model)


def test_a_registry_of_subclasses_is_not_touched():
    registry = []

    class Registered(Attention):
        def __init_subclass__(cls):
            registry.append(cls)

    class Own(Registered):
        pass

    assert operators(ff.fuse(Own().to(DEVICE))) and registry == [Own]
