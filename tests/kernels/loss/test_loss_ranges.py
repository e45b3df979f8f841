"""The loss's small gradients, which the accuracy rule's largest error does not see. They are judged row by row."""

import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from support.judge import DEVICE, randn
from support.loss import use_small_chunks

BF16, FP16 = torch.bfloat16, torch.float16
TOKENS, WIDTH, COMMON, RARE = 256, 16, 32, 32


@pytest.fixture(autouse=True, params=["triton", "torch"])
def in_two_chunks(request, monkeypatch):
    use_small_chunks(monkeypatch)
    with ff.backend(request.param):
        yield


def textbook(x, weight, labels, /, linear_bias=None, **options):
    return F.cross_entropy(
        F.linear(x, weight, linear_bias).to(torch.promote_types(x.dtype, torch.float32)), labels, **options
    )


def problem(dtype, rarity=0.0):
    """No token has a rare class as its label, and the bias makes each `exp(rarity)` times less likely."""
    x, weight = (randn(TOKENS, WIDTH) + 1).to(dtype), (randn(COMMON + RARE, WIDTH) / 8).to(dtype)
    bias = F.pad(torch.zeros(COMMON, device=DEVICE), (0, RARE), value=-rarity).to(dtype)
    return x, weight, bias, torch.randint(COMMON, (TOKENS,), device=DEVICE)


def assert_every_row_is_accurate(x, head, bias, labels, upstream, weight=None, autocast=None, **options):
    def gradients(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, head)]
        class_weight = weight if weight is None else weight.to(torch.promote_types(dtype, torch.float32))
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            loss = function(*leaves, labels, linear_bias=bias.to(dtype), weight=class_weight, **options)
        return torch.autograd.grad(loss, leaves, upstream.to(loss))

    found, plain = gradients(ff.linear_cross_entropy, x.dtype), gradients(textbook, x.dtype)
    for ours, theirs, exact in zip(found, plain, gradients(textbook, torch.float64), strict=True):
        error, baseline = (
            ((y - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-200)).max() for y in (ours, theirs)
        )
        assert error <= 3 * baseline < 0.5


def test_a_grad_scalers_factor_keeps_rare_classes_in_float16():
    """Their probabilities, near 1e-8, are below float16's least number. The stock code scales them before it rounds."""
    assert_every_row_is_accurate(*problem(torch.float32, rarity=15), torch.tensor(65536.0), autocast=FP16)


def test_large_float16_operands_overflow_no_sooner_than_in_stock():
    """A `GradScaler` could not cure an overflow that its factor has no part in."""
    x, weight, bias, labels = problem(FP16)
    x[:, 0], weight[:, 0], x[:, 1], weight[:, 1] = 1e4, 0, 0, weight[:, 1] * 1e4
    assert_every_row_is_accurate(x, weight, bias, labels % 2, torch.tensor(1.0))


def test_outliers_and_rare_classes_in_bfloat16():
    x, weight, bias, labels = problem(BF16, rarity=13)
    x[0, 0], x[:, 1], weight[:, :2] = 1e4, 1e4, 0
    x[:, 2:] *= 1e-3
    assert_every_row_is_accurate(x, weight, bias, labels, torch.tensor(1.0))


def test_the_weight_of_a_class_that_is_no_label_costs_no_range():
    """Inverse frequencies are such weights."""
    class_weight = F.pad(torch.ones(COMMON, device=DEVICE), (0, RARE), value=1e6)
    assert_every_row_is_accurate(*problem(BF16, rarity=10), torch.tensor(1.0), class_weight)
    assert_every_row_is_accurate(*problem(torch.float32, rarity=10), torch.tensor(65536.0), class_weight, FP16)


def test_tokens_that_count_for_nothing_give_zeros():
    x, weight, _, labels = problem(BF16)
    loss = ff.linear_cross_entropy(x * 1e30, weight.requires_grad_(), labels, reduction="none")
    assert not torch.autograd.grad(loss, weight, torch.zeros_like(loss))[0].any()
