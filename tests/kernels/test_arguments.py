"""Unusual forms of an argument give the result of the usual one."""

import numpy as np
import pytest
import torch

import fusedformer as ff
from support.attention import qkv, textbook
from support.judge import DEVICE, on_kernels, randn

CALLS = {
    "attention": lambda x: ff.attention(*[x[None, None]] * 3, bias=x[:, :8]),
    "feed_forward": lambda x: ff.feed_forward(x, x, x.T),
    "linear": lambda x: ff.linear(x, x),
    "add_norm": lambda x: ff.add_norm(x, x, x[0]),
    "rotary": lambda x: ff.rotary(*[x[None, None]] * 2, torch.arange(8, device=DEVICE), inv_freq=x[0, :8].data)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_that_pytorch_negates_on_reading(name):
    x = torch.complex(randn(8, 16), randn(8, 16)).conj().imag
    assert x.is_neg()
    with on_kernels():
        torch.testing.assert_close(CALLS[name](x), CALLS[name](x.resolve_neg()))


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_of_zeros_that_has_no_memory(name):
    x = randn(8, 16, grad=True)
    with on_kernels():
        (gradient,) = torch.autograd.grad(CALLS[name](x).sgn().sum(), x)
    assert not gradient.any()


def test_numpy_numbers_in_a_mask():
    inputs = qkv(queries=9, dtype=torch.float32, grad=False)
    mask = ff.Mask(causal=np.True_, window=np.array([3, 0]), q_offset=np.int64(1))
    with on_kernels():
        found = ff.attention(**inputs, mask=mask.plan(np.int32(9), np.int64(9)), scale=np.float32(0.25))
    torch.testing.assert_close(found, textbook(**inputs, mask=ff.Mask(True, (3, 0), 1), scale=0.25))


@pytest.mark.filterwarnings("ignore:attention runs on PyTorch")
def test_a_trainable_softcap_gets_its_gradient():
    inputs, cap = qkv(queries=9, dtype=torch.float32), torch.tensor(1.5, device=DEVICE, requires_grad=True)
    attends = ff.attention, textbook
    torch.testing.assert_close(*(torch.autograd.grad(f(**inputs, softcap=cap).sin().sum(), cap) for f in attends))
    with ff.backend("triton"), pytest.raises(RuntimeError, match="no gradient for softcap"):
        ff.attention(**inputs, softcap=cap)


def test_other_trainable_numbers_are_refused():
    x, number = randn(1, 1, 4, 16), torch.tensor(0.1, device=DEVICE, requires_grad=True)
    for name in "scale", "dropout_p":
        with pytest.raises(TypeError, match=name):
            ff.attention(x, x, x, **{name: number})
    with pytest.raises(TypeError, match="eps"):
        ff.add_norm(x, eps=number)
