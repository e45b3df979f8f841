"""Textbook feed-forward blocks, and inputs for them."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedformer.kernels.gemm import tiles
from support.judge import DEVICE, randn

ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}


def feed_forward(x, w_in, w_out, b_in=None, b_out=None, w_gate=None, b_gate=None, activation="gelu", kept=None):
    up = F.linear(x, w_in, b_in)
    hidden = ACTIVATIONS[activation](up if w_gate is None else F.linear(x, w_gate, b_gate))
    hidden = hidden if w_gate is None else hidden * up
    return F.linear(hidden if kept is None else (hidden * kept).to(hidden.dtype), w_out, b_out)


def experts(x, indices, weights, w_in, w_out, w_gate=None, packed_gate=False, activation="silu"):
    """Every expert on every token, then a weighted sum."""
    if packed_gate:
        w_gate, w_in = w_in.chunk(2, 1)
    total = 0
    for expert in range(len(w_in)):
        gate = None if w_gate is None else w_gate[expert]
        share = (weights * (indices == expert)).sum(-1, keepdim=True)
        total = total + share * feed_forward(x, w_in[expert], w_out[expert], w_gate=gate, activation=activation)
    return total.to(x.dtype)


def weight(*shape, dtype=torch.float32, grad=True):
    return (randn(*shape) * max(shape[-1], 1) ** -0.5).to(dtype).requires_grad_(grad)


def dense_inputs(tokens=40, width=32, hidden=48, dtype=torch.float16, gated=False, biased=True, grad=True):
    shapes = {"w_in": (hidden, width), "w_out": (width, hidden)}
    shapes |= {"b_in": (hidden,), "b_out": (width,)} if biased else {}
    shapes |= {"w_gate": (hidden, width)} if gated else {}
    shapes |= {"b_gate": (hidden,)} if gated and biased else {}
    parameters = {name: weight(*shape, dtype=dtype, grad=grad) for name, shape in shapes.items()}
    return {"x": randn(tokens, width, dtype=dtype, grad=grad)} | parameters


def expert_inputs(tokens=9, count=3, choices=2, width=32, hidden=48, dtype=torch.float16, gated=True, grad=True):
    shapes = {"w_in": (count, hidden, width), "w_out": (count, width, hidden)}
    shapes |= {"w_gate": (count, hidden, width)} if gated else {}
    scores, indices = torch.rand(tokens, count, device=DEVICE).topk(choices)
    routing = {"indices": indices, "weights": scores.to(dtype).requires_grad_(grad)}
    parameters = {name: weight(*shape, dtype=dtype, grad=grad) for name, shape in shapes.items()}
    return {"x": randn(tokens, width, dtype=dtype, grad=grad)} | routing | parameters


def packed(inputs):
    """The same experts with `w_gate` and `w_in` in one tensor."""
    both = torch.cat([inputs["w_gate"], inputs["w_in"]], 1).detach().requires_grad_(inputs["w_in"].requires_grad)
    return {name: x for name, x in inputs.items() if name != "w_gate"} | {"w_in": both}


def relaid(tensor, layout):
    """The same values, stored another way."""
    values = tensor.detach()
    if layout == "flipped" and values.dim() > 1:
        values = values.mT.contiguous().mT
    elif layout == "half":  # of a packed tensor
        values = torch.cat([values, values], -2 if values.dim() > 1 else 0).chunk(2, -2 if values.dim() > 1 else 0)[1]
    elif layout == "spaced":
        values = torch.stack([values, values], -1)[..., 0]
    elif layout == "offset":
        values = torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)
    return values.requires_grad_(tensor.requires_grad)


def every_tile(fields, key_part=""):
    """Inside the block, products whose key holds `key_part` use these tile fields, whatever their size."""
    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the tiles are Hopper's")

    def tuned(gpu, key, tile):
        return tile._replace(**fields) if key_part in key and set(fields) <= set(tile._fields) else tile

    return mock.patch.object(tiles, "tuned", tuned)


def results(function, inputs, **options):
    """The output, and the gradients of a fixed loss."""
    out = function(**inputs, **options)
    upstream = torch.linspace(-1, 1, out.numel(), device=DEVICE).view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, [x for x in inputs.values() if x.requires_grad], upstream)


def assert_equal(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
