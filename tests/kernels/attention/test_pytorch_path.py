"""The PyTorch path cuts the scores into blocks, and keys to their lengths. float64 takes that path everywhere."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fusedformer as ff
from fusedformer.kernels.attention import pytorch
from fusedformer.kernels.runtime.backend import capturing
from support.attention import ints, qkv, textbook
from support.graphs import count_syncs
from support.judge import DEVICE, randn

LENGTHS = (5, 5, 0, 12, 40)  # of 12 slots


class Sizes(TorchDispatchMode):
    """Collects the number of elements in each new tensor."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        self.sizes.append(out.numel() if torch.is_tensor(out) and not operator.is_view else 0)
        return out


@pytest.fixture(autouse=True)
def always_cut(monkeypatch):
    monkeypatch.setattr(pytorch, "_WORTH_A_CALL", 1)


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
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize(
    ("q_bounds", "k_bounds"),
    [((0, 3, 6, 9, 12), (0, 3, 6, 9, 12)), ((0, 2, 3, 3, 5, 6, 6, 8, 10), (0, 3, 3, 4, 7, 7, 7, 10, 11))],
)
def test_short_documents_of_one_length_share_a_call(q_bounds, k_bounds, extras, monkeypatch):
    monkeypatch.setattr(pytorch, "_WORTH_A_CALL", 2**14)
    monkeypatch.setattr(pytorch, "_documents", None)
    inputs = qkv(1, 4, 12, 13, 8, kv_heads=2, v_dim=4, dtype=torch.float64)
    with_nan = inputs | {name: inputs[name].index_fill(2, ints(12).long(), torch.nan) for name in "kv"}
    mask = ff.Mask(causal=True, cu_seqlens=ints(*q_bounds), cu_seqlens_k=ints(*k_bounds))
    options = {"alibi_slopes": randn(4).double(), "sinks": randn(4).double(), "return_lse": True} if extras else {}
    results = []
    for attend, given in (ff.attention, with_nan), (textbook, inputs):
        out = attend(**given, mask=mask, **options)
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
    with Sizes(sizes):
        ff.attention(**inputs, mask=ff.Mask(key_lengths=ints(*LENGTHS)))
    assert max(sizes) <= inputs["q"].numel()


LONG = {
    "alibi": lambda: {"mask": ff.Mask(causal=True), "alibi_slopes": randn(2).double().abs()},
    "offsets": lambda: {"mask": ff.Mask(causal=True, q_offset=ints(0, -3))},
    "offsets, window": lambda: {"mask": ff.Mask(window=(5, 2), q_offset=ints(4, -3))},
    "cap, sinks": lambda: {"softcap": 3.0, "sinks": randn(2).double()},
    "left window, lengths": lambda: {"mask": ff.Mask(window=(5, None), key_lengths=ints(500, 9))},
    "relative bias": lambda: {"relative_bias": randn(2, 81).double().requires_grad_()},
    "lse": lambda: {"return_lse": True},
}


@pytest.mark.filterwarnings("ignore:attention runs on PyTorch")
@pytest.mark.parametrize("case", LONG)
def test_long_inputs_never_hold_every_score(case, monkeypatch):
    monkeypatch.setattr(pytorch, "_BLOCK_SCORES", 2**12)
    monkeypatch.setattr(pytorch, "_BLOCK_ROWS", (32, 32))
    length = 512
    inputs, options, sizes = qkv(2, 2, length, dim=4, dtype=torch.float64), LONG[case](), []

    def results(attend):
        out = attend(**inputs, **options)
        outputs = out if isinstance(out, tuple) else (out,)
        return *outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), list(inputs.values()))

    with Sizes(sizes):
        found = results(ff.attention)
    torch.testing.assert_close(found, results(textbook))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda _: None):
        ff.attention(**inputs, **options)
    assert max(sizes) < length**2 / 2 and sum(saved) < length**2 * 3 / 2


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (0, 3, 2, 1), (3, 1, 2, 0)])
def test_queries_whose_last_axis_is_not_innermost(order):
    inputs = qkv(2, 2, 8, dim=8, dtype=torch.float32, grad=False)
    inputs["q"] = inputs["q"].permute(order).contiguous().permute(order)
    with ff.backend("torch"):
        torch.testing.assert_close(ff.attention(**inputs), textbook(**inputs))


def test_documents_are_not_read_on_the_host_in_a_capture():
    x, boundaries = qkv(1, 2, 12, dim=8, dtype=torch.float64), ints(0, 3, 3, 10)
    with ff.backend("torch"), capturing(), count_syncs() as syncs:
        out = ff.attention(**x, mask=ff.Mask(causal=True, cu_seqlens=boundaries))
    assert not syncs
    torch.testing.assert_close(out, textbook(**x, mask=ff.Mask(causal=True, cu_seqlens=boundaries)))
