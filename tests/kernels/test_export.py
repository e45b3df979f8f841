"""Each public operator, traced at one length, gives the right values at another."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fusedformer as ff
from support.judge import DEVICE, on_kernels, randn

pytestmark = pytest.mark.filterwarnings("ignore")


def heads(x):
    return x.view(2, -1, 2, 16).transpose(1, 2)


def attention(x, w):
    keep = x[:, None, None, :, 0] > -0.5
    return ff.attention(heads(x), heads(x)[:, :1], heads(x.cos())[:, 1:], ff.Mask(causal=True, keep=keep))


def score_features(x, w):
    options = {"softcap": 5.0, "sinks": w[0, :2], "alibi_slopes": x.new_tensor([0.5, 0.25])}
    return ff.attention(*[heads(x)] * 3, ff.Mask(window=(3, 1)), **options)


def experts(x, w):
    return ff.experts(x, (x[..., :2] > 0).long(), x[..., 2:4], w.view(2, 24, 32), w.view(2, 32, 24))


def rotary(x, w):
    positions = torch.arange(x.shape[1], device=x.device)
    return torch.cat(ff.rotary(heads(x), heads(x.cos()), positions, inv_freq=x.new_full((8,), 0.3)))


CALLS = {
    "attention": attention,
    "attention, score features": score_features,
    "feed_forward": lambda x, w: ff.feed_forward(x, w, w.T, b_in=w[:, 0], w_gate=w, activation="silu"),
    "linear": lambda x, w: ff.linear(x, w, w[:, 0]),
    "experts": experts,
    "add_norm": lambda x, w: ff.add_norm(x, x.cos(), w[0], norm="rms"),
    "rotary": rotary,
}
LENGTH = ({1: torch.export.Dim("length", min=2, max=4096)},)


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.call, self.weight = CALLS[name], nn.Parameter(randn(48, 32) / 6)

    def forward(self, x):
        return self.call(x, self.weight)


def with_gradient(model, x):
    out = model(x)
    return out, *torch.autograd.grad(out.sin().sum(), x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_an_exported_program_runs_and_trains_on_the_kernels(name, strict):
    model, x = Model(name), randn(2, 67, 32, grad=True)
    with ff.backend("triton"):
        program = torch.export.export(model, (randn(2, 5, 32),), dynamic_shapes=LENGTH, strict=strict)
    assert f"fusedformer.{name.split(',')[0]}.default" in str(program.graph)
    with on_kernels():
        found = with_gradient(program.module(), x)
    with ff.backend("torch"):
        torch.testing.assert_close(found, with_gradient(model, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_make_fx_records_the_launches(name):
    model, x = Model(name).requires_grad_(False), randn(2, 5, 32)
    with ff.backend("triton"):
        graph = make_fx(model)(randn(2, 5, 32))
    with on_kernels():
        found = graph(x)
    with ff.backend("torch"):
        torch.testing.assert_close(found, model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")

    class All(nn.ModuleList):
        def forward(self, x):
            return tuple(model(x) for model in self)

    model, x, path = All(map(Model, CALLS)).eval(), randn(2, 67, 32), str(tmp_path / "model.onnx")
    lengths = {"dynamic_shapes": LENGTH} if dynamo else {"dynamic_axes": {"x": {1: "length"}}}
    torch.onnx.export(model, (randn(2, 5, 32),), path, input_names=["x"], dynamo=dynamo, **lengths)
    found = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.cpu().numpy()})
    with ff.backend("torch"):
        torch.testing.assert_close([torch.from_numpy(y).to(DEVICE) for y in found], model(x), atol=1e-4, rtol=1e-4)
