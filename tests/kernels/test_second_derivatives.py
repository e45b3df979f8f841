"""Each operator's gradients, made with `create_graph`, are differentiated again and held to the textbook's."""

import copy
import functools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from support import attention, feedforward
from support.attention import ints, qkv, survivors_of
from support.feedforward import dense_inputs, every_tile, expert_inputs, packed
from support.judge import DEVICE, assert_accurate, check, on_kernels, randn
from support.replays import replaying


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


def gradients_of(function):
    """`function`, turned into one that returns the differentiable gradients of a curved loss."""

    def gradients(**inputs):
        torch.manual_seed(7)
        results = function(**inputs)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(x.nan_to_num(neginf=0).sin().sum() for x in results)
        trained = [x for x in inputs.values() if torch.is_tensor(x) and x.requires_grad]
        return torch.autograd.grad(loss, trained, create_graph=True)

    return gradients


def check_twice(function, textbook, kernels, **inputs):
    check(gradients_of(function), gradients_of(textbook), kernels, **inputs)


def frozen(inputs, *trained):
    return {name: x.detach().requires_grad_(name in trained) for name, x in inputs.items()}


ATTENTION = {
    "causal": lambda: {"mask": ff.Mask(causal=True)},
    "mask tensor, dropout": lambda: {"mask": ff.Mask(keep=randn(2, 1, 9, 9) > 0.5), "dropout_p": 0.3},
    "bias, sinks, lse": lambda: {"bias": randn(4, 9, 9, grad=True), "sinks": randn(4, grad=True), "return_lse": True},
    "lengths, cap, slopes": lambda: {"mask": ff.Mask(key_lengths=ints(0, 6)), "softcap": 3, "alibi_slopes": randn(4)},
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(case):
    inputs = qkv(2, 4, 9, dim=12, kv_heads=2, dtype=torch.float32) | ATTENTION[case]()
    kept = survivors_of(inputs["q"], inputs["k"], None, 0.3, seed=7) if "dropout" in case else None
    check_twice(ff.attention, functools.partial(attention.textbook, survivors=kept), ["attention_fwd"], **inputs)


def test_packed_documents_in_one_projection():
    def textbook(qkv, mask):
        return attention.textbook(*qkv.permute(2, 0, 3, 1, 4), mask).transpose(1, 2)

    mask = ff.Mask(causal=True, cu_seqlens=ints(0, 3, 3, 8))
    check_twice(ff.self_attention, textbook, [], qkv=randn(1, 9, 3, 2, 16, dtype=torch.float16, grad=True), mask=mask)


def test_inputs_that_are_computed_from_each_other():
    def chained(attend, x):
        return attend(x, x, x.cos(), bias=x[..., :5])

    ours, textbook = (functools.partial(chained, attend) for attend in (ff.attention, attention.textbook))
    check_twice(ours, textbook, ["attention_fwd"], x=randn(1, 2, 5, 16, grad=True))


@pytest.mark.parametrize("mask", [None, ff.Mask(causal=True), ff.Mask(window=(2, 0), q_offset=-2)])
def test_attention_on_pytorchs_fused_kernels(mask):
    inputs = qkv(1, 4, 9, kv_heads=2, dtype=torch.float32) | {"mask": mask}
    results = []
    for attend in ff.attention, attention.textbook:
        with ff.backend("torch"):
            penalty = sum(x.square().sum() for x in gradients_of(attend)(**inputs))
        results.append(torch.autograd.grad(penalty, [inputs[name] for name in "qkv"]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_forward_mode():
    q, k, v, tangent = randn(4, 1, 2, 5, 16)
    attends = ff.attention, attention.textbook
    torch.testing.assert_close(*(torch.func.jvp(lambda x, f=f: f(x, k, v), (q,), (tangent,)) for f in attends))


def dropout_factors(inputs, p):
    """Of the hidden layer, seen through a block whose activation is 1 everywhere."""
    (tokens, _), hidden, dtype = inputs["x"].shape, len(inputs["w_in"]), inputs["x"].dtype
    eye = torch.eye(hidden, device=DEVICE, dtype=dtype)
    torch.manual_seed(7)
    with ff.backend("triton"):
        kept = ff.feed_forward(eye.new_ones(tokens, hidden), eye, eye, activation="relu", dropout_p=p) != 0
    return kept / (1 - p)


@pytest.mark.parametrize("trained", [None, ("x",), ("b_in", "w_out"), ("w_out",)], ids=str)
@pytest.mark.parametrize(
    ("activation", "gated", "dtype", "keeps_slope"),
    [
        ("gelu", False, torch.float32, False),
        ("gelu_tanh", False, torch.float16, True),
        ("relu", False, torch.float16, False),
        ("silu", True, torch.bfloat16, False),
        ("gelu_tanh", True, torch.float16, False),
    ],
)
def test_feed_forward_from_whatever_it_saved(activation, gated, dtype, keeps_slope, trained):
    inputs = dense_inputs(9, dtype=dtype, gated=gated)
    inputs = inputs if trained is None else frozen(inputs, *trained)
    ours = functools.partial(ff.feed_forward, dropout_p=0.25)
    textbook = functools.partial(feedforward.feed_forward, kept=dropout_factors(inputs, 0.25))
    with every_tile({"slope": True}) if keeps_slope else nullcontext():
        check_twice(ours, textbook, ["hidden_forward"], **inputs, activation=activation)


def test_linear():
    inputs = {"input": randn(9, 32, grad=True), "weight": feedforward.weight(16, 32), "bias": randn(16, grad=True)}
    check_twice(lambda **given: ff.linear(*given.values()), F.linear, ["product"], **inputs)


def test_experts():
    inputs = packed(expert_inputs(dtype=torch.float32))
    check_twice(ff.experts, feedforward.experts, ["hidden_forward"], **inputs, packed_gate=True)


@pytest.mark.parametrize(("norm", "dropout_p", "offset"), [("layer", 0.3, 0), ("rms", 0.0, 1)])
@pytest.mark.parametrize("trained", [None, ("x",), ("weight",)], ids=str)
def test_add_norm(norm, dropout_p, offset, trained):
    inputs = {name: randn(5, 24, grad=True) for name in ("x", "residual")}
    inputs |= {name: randn(24, grad=True) for name in ("weight", "bias", "x_bias")}
    torch.manual_seed(7)
    with on_kernels():
        kept = ff.add_norm(torch.ones(5, 24, device=DEVICE), dropout_p=dropout_p, return_sum=True)[1] != 0

    def textbook(x, residual, weight, bias, x_bias):
        total = residual + (x + x_bias) * kept / (1 - dropout_p)
        normed = F.layer_norm(total, [24]) if norm == "layer" else F.rms_norm(total, [24], eps=1e-5)
        return normed * (weight + offset) + bias, total

    ours = functools.partial(ff.add_norm, norm=norm, dropout_p=dropout_p, weight_offset=offset, return_sum=True)
    check_twice(ours, textbook, ["norm_forward"], **inputs if trained is None else frozen(inputs, *trained))


def test_a_lone_norm_and_its_third_derivative():
    def second(norm, x):
        return gradients_of(gradients_of(lambda x: norm(x).exp()))(x=x)

    x = randn(3, 8, grad=True)
    ours, exact = (functools.partial(second, norm) for norm in (ff.add_norm, plain_norm))
    check(ours, exact, ["norm_forward"], x=x)


def plain_norm(x):
    centered = x - x.mean(-1, keepdim=True)
    return centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def test_rotary():
    def rotate(backend, q, k):
        with ff.backend(backend):
            return ff.rotary(q, k, torch.arange(5, device=DEVICE), inv_freq=torch.linspace(1, 0.1, 3, device=DEVICE))

    ours, exact = (functools.partial(rotate, backend) for backend in ("triton", "torch"))
    check_twice(ours, exact, [], q=randn(1, 2, 5, 8, grad=True), k=randn(1, 1, 5, 8, grad=True))


def layer(dropout=0.0, kind=nn.TransformerEncoderLayer, **options):
    return kind(32, 2, 48, dropout, "gelu", batch_first=True, device=DEVICE, **options)


def penalty_gradients(model, *inputs, call=lambda model, *inputs: model(*inputs)):
    """The gradients of a loss plus the norm of its own gradient, as in a gradient penalty."""
    torch.manual_seed(7)
    trained = [inputs[0], *(x for x in model.parameters() if x.requires_grad)]
    loss = call(model, *inputs).float().sin().sum()
    (slope,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
    return torch.autograd.grad(loss + slope.square().sum(), trained)


@pytest.mark.parametrize("how", ["hvp", "checkpoint", "autocast"])
def test_a_fused_decoder_layer(how):
    stock, x, memory = layer(kind=nn.TransformerDecoderLayer), randn(2, 5, 32, grad=True), randn(2, 3, 32)

    def results(model, x, memory):
        if how == "hvp":
            model.requires_grad_(False)
            return torch.autograd.functional.hvp(lambda x: model(x, memory).sin().sum(), x, x.detach().cos())[1:]
        if how == "checkpoint":
            return penalty_gradients(model, x, memory, call=functools.partial(checkpoint, use_reentrant=False))
        return penalty_gradients(model, x, memory, call=torch.autocast(DEVICE, torch.float16)(nn.Module.__call__))

    with on_kernels("attention_fwd", "hidden_forward", "norm_forward"):
        found = results(ff.fuse(copy.deepcopy(stock)), x, memory)
    with sdpa_kernel(SDPBackend.MATH):
        plain, exact = results(stock, x, memory), results(copy.deepcopy(stock).double(), x.double(), memory.double())
    assert_accurate(*(torch.cat([x.flatten() for x in each]) for each in (found, plain, exact)), factor=3)


@pytest.mark.parametrize(("norm_first", "trains"), [(False, True), (True, True), (True, False)])
def test_a_replayed_layer_gives_what_the_layer_does(norm_first, trains, replays):
    model, x = ff.fuse(layer(0.2, norm_first=norm_first)).requires_grad_(trains), randn(2, 5, 32, grad=True)
    with on_kernels():
        expected, after = penalty_gradients(model, x), torch.rand(1, device=DEVICE)

    def on_the_kernels(model, x):  # the backward comes after the block, and has to find the backend by itself
        with ff.backend("triton"):
            return model(x)

    for _ in range(2):
        replays.clear()
        found = penalty_gradients(model, x, call=on_the_kernels)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert torch.equal(torch.rand(1, device=DEVICE), after)
    assert replays
