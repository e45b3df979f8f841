"""What only hardware shows: the measured tiles at large sizes, races, graphs and grid limits."""

import pytest
import torch

import fusedformer as ff
from support.attention import check_attention, ints, qkv
from support.judge import on_kernels, randn

pytestmark = pytest.mark.gpu
LENGTH = 1501


def sparse():
    tiles = torch.rand(2, 1, 12, 12, device="cuda").repeat_interleave(128, 2).repeat_interleave(128, 3)
    tiles = tiles[:, :, :LENGTH, :LENGTH]
    return ff.Mask(keep=(tiles < 0.3) | ((tiles < 0.6) & (torch.rand_like(tiles) < 0.5)))


LARGE = {
    "dense": lambda: {},
    "causal": lambda: {"mask": ff.Mask(causal=True)},
    "sparse": lambda: {"mask": sparse()},
    "sparse, dropout": lambda: {"mask": sparse(), "dropout_p": 0.1},
    "sparse, bias": lambda: {"mask": sparse(), "bias": randn(4, LENGTH, LENGTH, dtype=torch.bfloat16, grad=True)},
}


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", LARGE)
def test_large(name, dim):
    check_attention(**qkv(2, 4, LENGTH, dim=dim, dtype=torch.bfloat16), **LARGE[name]())


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_float32_is_not_tf32(dim):
    check_attention(**qkv(1, 2, 4099, dim=dim, dtype=torch.float32), mask=ff.Mask(causal=True))


def test_tf32_only_when_allowed(monkeypatch):
    inputs = qkv(1, 2, 300, dim=64, dtype=torch.float32, grad=False)
    exact = ff.attention(**inputs)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with on_kernels():
        assert 1e-5 < (ff.attention(**inputs) - exact).abs().max() < 1e-2


@pytest.mark.parametrize(("dtype", "dropout_p"), [(torch.bfloat16, 0.0), (torch.bfloat16, 0.1), (torch.float32, 0.0)])
def test_large_documents(dtype, dropout_p):
    mask = ff.Mask(cu_seqlens=ints(0, 3, 515, 515, 700, 1400).int())
    check_attention(**qkv(1, 4, LENGTH, dim=64, dtype=dtype), mask=mask, dropout_p=dropout_p)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_long_ragged_decoding(dtype):
    inputs = qkv(3, 32, 1, 20001, dim=128, kv_heads=8, dtype=dtype, grad=False)
    check_attention(["combine_splits"], **inputs, mask=ff.Mask(key_lengths=ints(20001, 5, 7000)))


@pytest.mark.parametrize("name", ["causal", "sparse, dropout", "sparse, bias"])
def test_repeats_are_bitwise_equal(name):
    inputs = qkv(2, 4, LENGTH, dim=64, dtype=torch.bfloat16) | LARGE[name]()
    leaves = [x for x in inputs.values() if torch.is_tensor(x)]

    def run():
        torch.manual_seed(0)
        with on_kernels("attention_dkv"):
            out = ff.attention(**inputs)
            return out, *torch.autograd.grad(out, leaves, out)

    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(100))


@pytest.mark.parametrize("sizes", [(65_536, 1), (1, 65_536)])
def test_more_programs_than_a_second_grid_axis_holds(sizes):
    check_attention(**qkv(*sizes, 2))


def test_graph_replay_draws_fresh_dropout_and_needs_no_sync():
    inputs, mask = qkv(2, 4, LENGTH, dim=64, dtype=torch.bfloat16, grad=False), sparse()
    ff.attention(**inputs, mask=mask, dropout_p=0.1)
    graph = torch.cuda.CUDAGraph()
    with on_kernels("classify_bool_tiles"), torch.cuda.graph(graph):
        out = ff.attention(**inputs, mask=mask, dropout_p=0.1)
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        results.append(out.clone())
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_a_quadratic_fallback_warns():
    with pytest.warns(UserWarning, match="quadratic"):
        ff.attention(**qkv(dtype=torch.float64))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu():
    inputs = qkv(grad=False)
    with on_kernels():
        moved = ff.attention(**{name: x.to("cuda:1") for name, x in inputs.items()})
    assert torch.equal(moved.to("cuda:0"), ff.attention(**inputs))
