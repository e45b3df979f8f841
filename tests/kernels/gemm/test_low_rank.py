"""Products and feed-forward blocks with a LoRA adapter on each weight."""

import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.kernels.gemm.operands import Adapted, Adapter
from support import feedforward as textbook
from support.feedforward import dense_inputs, weight
from support.huggingface import Shapes
from support.judge import DEVICE, DTYPES, check, on_kernels, randn

BF16, SCALING, MATRICES = torch.bfloat16, 1.5, ("w_in", "w_gate", "w_out")


@pytest.fixture(autouse=True)
def fixed_dropout(monkeypatch):
    """A mask that depends on the shape alone, so that the textbook can draw it too."""

    def drop(x, p, train):
        keep = (torch.arange(x.numel(), device=DEVICE).square() % 1009 >= 1009 * p).view(x.shape)
        return x * keep * (1 / (1 - p)), keep

    monkeypatch.setattr(torch, "native_dropout", drop)


def ours(tensors, name, p):
    if f"{name}_down" not in tensors:
        return tensors.get(name)
    return Adapted(tensors[name], Adapter(tensors[f"{name}_down"], tensors[f"{name}_up"], SCALING, p))


def project(x, tensors, name, bias, p):
    """As PEFT does under autocast."""
    out = F.linear(x, tensors[name], tensors.get(bias))
    if f"{name}_down" not in tensors:
        return out
    down, up = tensors[f"{name}_down"].to(x.dtype), tensors[f"{name}_up"].to(x.dtype)
    return out + F.linear(F.linear(torch.native_dropout(x, p, True)[0], down), up) * SCALING


def with_factors(inputs, names, rank=5, dtype=None):
    for name in set(names) & set(inputs):
        (rows, columns), kind = inputs[name].shape, dtype or inputs[name].dtype
        inputs |= {f"{name}_down": weight(rank, columns, dtype=kind), f"{name}_up": weight(rows, rank, dtype=kind)}
    return dict(sorted(inputs.items()))


def blocks(activation, p):
    def fused(x, **tensors):
        biases = {name: tensor for name, tensor in tensors.items() if name.startswith("b_")}
        return ff.feed_forward(x, **{n: ours(tensors, n, p) for n in MATRICES}, **biases, activation=activation)

    def plain(x, **tensors):
        activate, up = textbook.ACTIVATIONS[activation], project(x, tensors, "w_in", "b_in", p)
        hidden = activate(project(x, tensors, "w_gate", "b_gate", p)) * up if "w_gate" in tensors else activate(up)
        return project(hidden, tensors, "w_out", "b_out", p)

    return fused, plain


def linears(p):
    return lambda x, **t: ff.linear(x, ours(t, "w", p), t["b"]), lambda x, **t: project(x, t, "w", "b", p)


def frozen_block(x_grad=True, **options):
    inputs = dense_inputs(**options, grad=False)
    inputs["x"].requires_grad_(x_grad)
    return inputs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width", "rank", "p"), [(3, 32, 1, 0.0), (260, 48, 70, 0.3), (40, 20, 8, 0.3)])
def test_a_projection(tokens, width, rank, p, dtype):
    inputs = {"x": randn(tokens, width, dtype=dtype, grad=True), "w": weight(144, width, dtype=dtype)}
    inputs = with_factors(inputs | {"b": weight(144, dtype=dtype)}, ["w"], rank)
    if width % 16 and dtype != torch.float32:  # cuBLAS takes these, so the check is shown a launch of another kind.
        fused, plain = linears(p)
        check(lambda x, **t: ff.add_norm(fused(x, **t)), lambda x, **t: F.layer_norm(plain(x, **t), [144]), **inputs)
    else:
        check(*linears(p), ["product"], **inputs)


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize(
    ("activation", "gated", "dtype", "tokens"),
    [("silu", True, BF16, 260), ("gelu", False, torch.float16, 40), ("gelu_tanh", True, torch.float32, 9)],
)
def test_a_block(activation, gated, dtype, tokens, p):
    inputs = with_factors(frozen_block(tokens=tokens, dtype=dtype, gated=gated), MATRICES)
    check(*blocks(activation, p), ["hidden_forward", "hidden_backward"], **inputs)


@pytest.mark.parametrize("x_grad", [False, True])
@pytest.mark.parametrize("name", MATRICES)
def test_one_adapter_alone(name, x_grad):
    check(*blocks("silu", 0.0), **with_factors(frozen_block(x_grad, tokens=9, dtype=BF16, gated=True), [name]))


def test_trained_weights_beside_adapters():
    check(*blocks("gelu", 0.3), **with_factors(dense_inputs(9, dtype=BF16), MATRICES))


def test_float32_adapters_on_bfloat16_weights():
    inputs = with_factors(frozen_block(dtype=BF16, gated=True), MATRICES, dtype=torch.float32)
    check(*blocks("silu", 0.0), ["hidden_backward"], **inputs)


def test_no_weight_is_merged_and_a_frozen_one_gets_no_gradient_work():
    inputs = with_factors(frozen_block(dtype=BF16, gated=True, biased=False), MATRICES)
    saved = []
    with on_kernels() as launches, Shapes() as shapes:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            out = blocks("silu", 0.0)[0](**inputs)
        out.backward(torch.ones_like(out))
    assert [x.name for x in launches] == ["hidden_forward", "product", "hidden_backward", "product", "product"]
    assert not [op for op, shape in shapes.seen if sorted(shape) == [32, 48] and not op.is_view]
    assert sorted(x.shape[1] for x in saved if len(x) == 40) == [5, 5, 5, 32, 48, 48]  # with x, hidden and the gate


@pytest.mark.parametrize("is_block", [False, True])
def test_second_derivatives(is_block):
    inputs = frozen_block(tokens=9, dtype=torch.float32, gated=True)
    inputs = inputs if is_block else {"x": inputs["x"], "w": inputs["w_in"], "b": inputs["b_in"]}
    inputs = with_factors(inputs, [*MATRICES, "w"])
    leaves, results = [x for x in inputs.values() if x.requires_grad], []
    for function in blocks("silu", 0.3) if is_block else linears(0.3):
        with ff.backend("triton"):
            first = torch.autograd.grad(function(**inputs).sin().sum(), leaves, create_graph=True)
            results.append(torch.autograd.grad(sum(each.square().mean() for each in first), leaves))
    for result, expected in zip(*results, strict=True):
        assert (result - expected).norm() < 1e-4 * expected.norm()


def test_it_compiles(monkeypatch):
    monkeypatch.undo()
    inputs, fused = with_factors(frozen_block(tokens=9, dtype=BF16, gated=True), MATRICES), blocks("silu", 0.0)[0]

    def both(x, **tensors):
        return ff.linear(fused(x, **tensors), ours(tensors, "w_in", 0.0))

    with on_kernels("hidden_backward"):
        compiled = textbook.results(torch.compile(both, fullgraph=True, backend="aot_eager"), inputs)
    textbook.assert_equal(compiled, textbook.results(both, inputs))
