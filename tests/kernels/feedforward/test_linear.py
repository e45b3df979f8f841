import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.kernels.device import Target, pretend
from fusedformer.kernels.launch import record_launches
from support import feedforward as textbook
from support.feedforward import dense_inputs, every_tile, relaid, weight
from support.judge import DEVICE, check, on_kernels, randn

KERNELS = ("split_planes", "product")


def plain(x, weight, bias=None):
    return F.linear(x, weight, bias)


def inputs_of(tokens, width, out):
    return {"x": randn(tokens, width, grad=True), "weight": weight(out, width), "bias": randn(out, grad=True)}


@pytest.mark.parametrize(
    ("sizes", "layout"),
    [((1, 1, 1), "plain"), ((131, 70, 9), "flipped"), ((3, 4100, 5), "half"), ((9, 20, 130), "spaced")],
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


def assert_each_sum_is_accurate(x, w):
    """Every result is judged by the size of its own terms."""
    with on_kernels(*KERNELS):
        out = ff.linear(x, w)
    assert ((out - x.double() @ w.double().T).abs() <= 2**-21 * (x.double().abs() @ w.double().abs().T)).all()


def test_badly_scaled_and_zero_rows():
    scales = torch.tensor([0, 1e-25, 1e-10, 1, 1e10, 1e30], device=DEVICE)[:, None]
    assert_each_sum_is_accurate(randn(6, 40) * scales, randn(6, 40) * scales.clamp(1e-5, 1e5))


def test_badly_scaled_columns():
    scales = torch.logspace(-4, 3, 40, device=DEVICE)
    assert_each_sum_is_accurate(randn(6, 40) * scales, randn(6, 40) / scales)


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
    assert [launch.name for launch in launches] == ["hidden_forward", "hidden_backward"]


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
