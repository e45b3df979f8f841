"""The PyTorch path cuts keys to their lengths on a CPU. float64 takes that path everywhere."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.kernels.attention import fallback
from support.attention import ints, qkv, textbook
from support.judge import DEVICE, randn

LENGTHS = (5, 5, 0, 12, 40)  # of 12 slots


@pytest.fixture(autouse=True)
def always_cut(monkeypatch):
    monkeypatch.setattr(fallback, "_WORTH_A_CALL", 1)


@pytest.mark.filterwarnings("ignore:attention runs on PyTorch")
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("shape", [{}, {"causal": True}, {"window": (2, 1)}])
@pytest.mark.parametrize("offset", [None, 4, (4, 2, 0, 11, -1)])
@pytest.mark.parametrize("extras", [False, True])
def test_ragged_caches(queries, shape, offset, extras):
    queries = 12 if offset is None and (shape or extras) else queries
    inputs = qkv(5, 4, queries, 12, 8, kv_heads=2, v_dim=4 if extras else 8, dtype=torch.float64)
    with torch.no_grad():
        inputs["k"][:3, :, 5:] = inputs["v"][:3, :, 5:] = torch.nan
    mask = ff.Mask(key_lengths=ints(*LENGTHS), q_offset=ints(*offset) if isinstance(offset, tuple) else offset, **shape)
    options = {"alibi_slopes": randn(4).double(), "sinks": randn(4).double(), "return_lse": True} if extras else {}
    results = []
    for attend in ff.attention, textbook:
        out = attend(**inputs, mask=mask, **options)
        outputs = out if extras else (out,)
        results.append([*outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), list(inputs.values()))])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:attention runs on PyTorch")
def test_a_trace_does_not_keep_the_lengths():
    def attend(x, lengths):
        return ff.attention(x, x, x, ff.Mask(key_lengths=lengths))

    x = randn(1, 2, 5, 8, dtype=torch.float64)
    torch.testing.assert_close(make_fx(attend)(x, ints(2))(x, ints(4)), attend(x, ints(4)))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU would wait for the lengths")
def test_decoding_copies_no_cache():
    inputs, sizes = qkv(5, 4, 1, 64, 8, kv_heads=2, dtype=torch.float64, grad=False), []

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **kwargs or {})
            sizes.append(out.numel() if torch.is_tensor(out) and not operator.is_view else 0)
            return out

    with Results():
        ff.attention(**inputs, mask=ff.Mask(key_lengths=ints(*LENGTHS)))
    assert max(sizes) <= inputs["q"].numel()
