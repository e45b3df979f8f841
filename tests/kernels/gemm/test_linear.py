from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.kernels.runtime.device import Target, pretend
from fusedformer.kernels.runtime.launch import record_launches
from support import feedforward as textbook
from support.feedforward import dense_inputs, every_tile, relaid, weight
from support.judge import DEVICE, check, on_kernels, randn

KERNELS = ("split_hi_lo", "product")


def plain(x, weight, bias=None):
    return F.linear(x, weight, bias)


def inputs_of(tokens, width, out):
    return {"x": randn(tokens, width, grad=True), "weight": weight(out, width), "bias": randn(out, grad=True)}


@pytest.mark.parametrize(
    ("sizes", "layout"),
    [((1, 1, 1), "plain"), ((131, 70, 9), "flipped"), ((3, 16400, 5), "half"), ((9, 20, 130), "spaced")],
)
def test_float32_accuracy(sizes, layout):
    check(ff.linear, plain, KERNELS, **{name: relaid(x, layout) for name, x in inputs_of(*sizes).items()})


def test_pointer_tiles():
    with every_tile({"m": 64, "n": 64, "k": 32, "warps": 4, "parts": 1, "tma_load": False}):
        check(ff.linear, plain, KERNELS, **inputs_of(70, 40, 33))


def test_a_long_weight_gradient_is_summed_in_pieces():
    inputs = inputs_of(16, 8, 4) | {"x": randn(8, 1100).T}
    with record_launches() as launches:
        check(ff.linear, plain, KERNELS, **inputs)
    assert launches[-1].programs > 1


def assert_accurate_sums(result, a, b):
    """Every element of `a @ b.T` is judged by the size of its own terms."""
    a, b = a.detach().double(), b.detach().double()
    assert ((result - a @ b.T).abs() <= 2**-21 * (a.abs() @ b.abs().T)).all()


def assert_each_sum_is_accurate(x, w):
    with on_kernels(*KERNELS):
        assert_accurate_sums(ff.linear(x, w), x, w)


def test_badly_scaled_and_zero_rows():
    scales = torch.tensor([0, 1e-25, 1e-10, 1, 1e10, 1e30], device=DEVICE)[:, None]
    assert_each_sum_is_accurate(randn(6, 40) * scales, randn(6, 40) * scales.clamp(1e-5, 1e5))


@pytest.mark.parametrize("layout", ["plain", "flipped"])
@pytest.mark.parametrize("decades", [4, 6, 8, 15])
def test_badly_scaled_columns(decades, layout):
    scales = torch.logspace(-decades, decades, 40, device=DEVICE)
    assert_each_sum_is_accurate(relaid(randn(6, 40) * scales, layout), randn(6, 40) / scales)


@pytest.mark.parametrize("huge", [1e9, 1e12, 1e15, 1e30])
@pytest.mark.parametrize("where", ["x", "upstream", "both", "one element"])
def test_huge_values_that_meet_zeros_leave_the_weight_gradient_alone(where, huge):
    x, w, upstream = randn(40, 9), weight(7, 9), torch.ones(40, 7, device=DEVICE)
    if where in ("x", "both"):  # a token that the loss ignores
        x[3], upstream[3] = huge, 0.0
    if where in ("upstream", "both"):
        x[38], upstream[38] = 0.0, huge
    if where == "one element":
        x[3, 2], upstream[3, 5] = huge, 0.0
    with on_kernels(*KERNELS):
        assert_accurate_sums(torch.autograd.grad(ff.linear(x, w), w, upstream)[0], upstream.T, x.T)


def test_a_feed_forward_block_ignores_huge_padding_and_features():
    inputs = dense_inputs(1100, 8, 16, torch.float32, gated=True)
    with torch.no_grad():
        inputs["x"][700::3] *= 1e13
        inputs["x"][:, 2], inputs["w_in"][:, 2], inputs["w_gate"][:, 2] = 1e15, 0.0, 0.0
    real = inputs["x"][:, :1].abs() < 1e3
    gradients = []
    for function, dtype in (ff.feed_forward, torch.float32), (textbook.feed_forward, torch.float64):
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
        with on_kernels(*KERNELS) if function is ff.feed_forward else nullcontext():
            out = function(**leaves, activation="silu") * real
            gradients.append(torch.autograd.grad(out.square().sum(), list(leaves.values())))
    for ours, exact in zip(*gradients, strict=True):
        assert ((ours - exact).abs() <= 2**-19 * exact.abs().amax(0)).all()


@pytest.mark.interpreter
def test_harmless_tiny_values_and_zeros_cost_no_second_product():
    from support.interpreter import count_dot_work

    x, w = randn(6, 64).relu(), randn(6, 64)
    with on_kernels(*KERNELS), count_dot_work() as usual:
        ff.linear(x, w)
    x[2], w[:, 7] = 0.0, 1e-30
    with on_kernels(*KERNELS), count_dot_work() as work:
        ff.linear(x, w)
    assert work.total == usual.total


@pytest.mark.interpreter
def test_a_unit_that_only_a_well_predicted_token_excites_costs_no_second_product():
    from support.interpreter import count_dot_work

    hidden, w, upstream, work = randn(40, 9).relu(), weight(7, 9), randn(40, 7), []
    hidden[:, 4] = torch.arange(40) == 3
    for scale in (1.0, 1e-8):
        upstream[3] = scale
        with on_kernels(*KERNELS), count_dot_work() as dots:
            (gradient,) = torch.autograd.grad(ff.linear(hidden, w), w, upstream)
        assert_accurate_sums(gradient, upstream.T, hidden.T)
        work.append(dots.total)
    assert work[0] == work[1]


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
@pytest.mark.parametrize("side", [0, 1])
def test_values_that_only_just_survive_the_split(side, rows):
    pair = [1 + torch.rand(6, 40, device=DEVICE), randn(6, 40)]
    pair[0][rows, 2], pair[1][:, 2] = 2.0**37, 0.0
    assert_each_sum_is_accurate(pair[side], pair[1 - side])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layout", ["plain", "flipped"])
def test_infinities_and_nan_are_those_of_pytorch(layout):
    x, w = randn(5, 40), randn(7, 40)
    x[0, 3], x[1, 4], x[2, 5], w[6, 9] = torch.inf, -torch.inf, torch.nan, 0.0
    with on_kernels(*KERNELS):
        torch.testing.assert_close(ff.linear(relaid(x, layout), w), F.linear(x, w), equal_nan=True)


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
def test_offsets_past_32_bits(strides):
    view = torch.empty(2**31 + 8, device=DEVICE).as_strided((3, 3), strides).copy_(randn(3, 3))
    assert_each_sum_is_accurate(view, view)


def test_auto_leaves_small_products_and_half_precision_to_pytorch():
    small, large = inputs_of(8, 64, 64), {"x": randn(2048, 1024), "weight": randn(1024, 1024)}
    with ff.record_paths() as paths, record_launches(execute=False) as launches:
        assert torch.equal(ff.linear(**small), plain(**small))
        assert ff.linear(small["x"].half(), small["weight"].half()).dtype == torch.float16
        with torch.autocast(DEVICE, torch.bfloat16):
            assert ff.linear(**small).dtype == torch.bfloat16
        ff.linear(randn(2**14, 1024), randn(128, 1024))  # many multiplications, but as narrow as a router
        assert not launches
        ff.linear(**large)
    assert [path.backend for path in paths] == ["torch", "torch", "triton"]


def test_auto_leaves_half_precision_feed_forward_to_pytorch_on_unmeasured_gpus():
    x, weight = randn(4, 32, dtype=torch.float16), randn(32, 32, dtype=torch.float16)
    with ff.record_paths() as paths, record_launches(execute=False):
        for arch in 90, 100:
            with pretend(Target.of(arch)):
                ff.feed_forward(x, weight, weight, dropout_p=np.float32(0.1))
    assert [path.backend for path in paths] == ["triton", "torch"]


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = previous


def test_tf32_goes_to_cublas_with_our_epilogue(tf32):
    with record_launches() as launches:
        check(ff.feed_forward, textbook.feed_forward, **dense_inputs(dtype=torch.float32, gated=True))
    assert [launch.name for launch in launches] == ["hidden_forward", "hidden_backward", "sum_partials"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"weight must have shape \[4, 8\]"):
        ff.linear(randn(2, 8), randn(4, 7))
    with pytest.raises(ValueError, match=r"bias must have shape \[4\]"):
        ff.linear(randn(2, 8), randn(4, 8), randn(3))


@pytest.mark.gpu
@pytest.mark.parametrize("positive", [False, True])
def test_long_sums_are_not_truncated(positive):
    """Sums that only grow show the tensor cores' truncation most."""
    inputs = {
        name: (x.detach().abs() if positive else x).requires_grad_() for name, x in inputs_of(16384, 3072, 768).items()
    }
    check(ff.linear, plain, KERNELS, **inputs)
