"""Whichever tile the tuner picks, the results are the same."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.runtime.device import Target, pretend
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.tuned import trial
from support.attention import check_attention, ints, qkv
from support.judge import DEVICE, on_kernels, randn
from support.tiles import tiles

ONE_PASS = {"one_pass": True, "hoist": False}


def everywhere(**fields):
    return dict.fromkeys(("forward", "dq", "dkv", "dbias"), fields)


def padding(length, *lengths):
    return ff.Mask(keep=(torch.arange(length, device=DEVICE) < ints(*lengths)[:, None])[:, None, None])


def full_and_partial():
    return torch.rand(200, 200, device=DEVICE) < torch.arange(200, device=DEVICE) // 128 * 0.5 + 0.5


TILES = {
    "two loops": everywhere(one_loop=False),
    "pointers": everywhere(n=16, tma=False, hoist=False),
    "lag, one pass": {"forward": {"lag": True, "n": 64}, "dkv": ONE_PASS | {"n": 64}},
    "lag, one pass, two loops": {"forward": {"lag": True, "one_loop": False}, "dkv": ONE_PASS | {"one_loop": False}},
}
CALLS = {
    "documents": lambda: qkv(1, 1, 200) | {"mask": ff.Mask(causal=True, cu_seqlens=ints(0, 30, 30, 190))},
    "mask tensor": lambda: qkv(1, 1, 200, dim=64) | {"mask": ff.Mask(window=(190, None), keep=full_and_partial())},
    "rows that see nothing": lambda: qkv(1, 1, 170, 70, dtype=torch.bfloat16) | {"mask": ff.Mask(causal=True)},
    "every score feature": lambda: (
        qkv(2, 2, 70, 100, dim=40, kv_heads=1, v_dim=16)
        | {"mask": ff.Mask(key_lengths=ints(100, 35), q_offset=5), "bias": randn(2, 70, 100, grad=True)}
        | {"softcap": 2.0, "sinks": randn(2, grad=True), "alibi_slopes": randn(2).abs() / 8, "return_lse": True}
    ),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", TILES)
def test_results_do_not_depend_on_the_tile(name, call):
    with tiles(**TILES[name]):
        kernels = ["convert_dq" if "one pass" in name else "attention_dkv"]
        check_attention(kernels, **CALLS[call](), dropout_p=0.2)


@pytest.mark.parametrize("shape", [(2, 70, 75), (75,), (70, 1)], ids=str)
def test_a_turned_bias_gives_the_same_gradients(shape):
    inputs = qkv(1, 2, 70, 75) | {"bias": randn(*shape, grad=True), "alibi_slopes": randn(2) / 50, "sinks": randn(2)}
    with tiles(dkv={"turn_bias": True}):
        check_attention(**inputs)


def test_under_padding_a_program_may_own_more_queries_than_a_tile_of_the_plan():
    with tiles(forward={"m": 128, "n": 64, "lag": True}, dq={"m": 128, "one_loop": False}, dbias={"m": 128}):
        bias = randn(200, 200, grad=True)
        check_attention(["attention_dbias"], **qkv(2, 1, 200), mask=padding(200, 200, 100), bias=bias)
        with pytest.raises(AssertionError, match="spans tiles of the plan"), ff.backend("triton"):
            ff.attention(**qkv(1, 1, 200), mask=ff.Mask(keep=full_and_partial()))


def test_a_key_for_padding_refines_the_general_one():
    key = "attention/forward/half/d64/sparse"
    with trial({key: {"n": 16}, key + "/padding": {"stages": 5}}), on_kernels() as launches:
        ff.attention(**qkv(2, 1, 200, grad=False), mask=padding(200, 200, 100))
    assert launches[-1].stages == 5 and launches[-1].args[-1].n == 16


@pytest.mark.parametrize("one_loop", [False, True])
def test_in_one_pass_garbage_reaches_no_other_query(one_loop):
    inputs, bias = qkv(1, 1, 150), randn(150)
    with torch.no_grad():
        for x in inputs["k"], inputs["v"], bias[:, None]:
            x[..., :10, :] = x[..., 140:, :] = torch.nan
    mask = ff.Mask(cu_seqlens=ints(0, 10, 150), key_lengths=ints(140))
    with tiles(dkv=ONE_PASS | {"one_loop": one_loop}), on_kernels("convert_dq"):
        out = ff.attention(**inputs, mask=mask, bias=bias)
        grads = torch.autograd.grad(out, list(inputs.values()), torch.ones_like(out))
    assert all(grad[:, :, 10:].isfinite().all() for grad in grads)


@pytest.mark.parametrize("frozen", ["q", "k", "v"])
def test_one_pass_with_a_frozen_input(frozen):
    inputs = qkv(1, 1, 70)
    inputs[frozen].requires_grad_(False)
    with tiles(dkv=ONE_PASS):
        check_attention(**inputs)


def test_deterministic_algorithms_keep_two_passes(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with tiles(dkv=ONE_PASS), on_kernels("attention_dkv") as launches:
        ff.attention(**qkv(1, 1, 70)).sum().backward()
    assert "convert_dq" not in {launch.name for launch in launches}


@pytest.mark.interpreter
@pytest.mark.counts_calls
def test_one_pass_makes_five_products_for_seven():
    from support.interpreter import count_dot_work

    out = ff.attention(**qkv(1, 1, 128))
    with tiles(dkv=ONE_PASS), count_dot_work() as work:
        out.sum().backward()
    assert work.total == 5 * 128 * 128 * 32


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "m", "n"), [(64, 64, 64), (128, 64, 32), (128, 128, 64)])
@pytest.mark.parametrize("causal", [False, True])
def test_lag_and_one_pass_at_a_large_size(dim, m, n, causal):
    with tiles(forward={"lag": True, "m": m, "n": m, "stages": 3}, dkv=ONE_PASS | {"m": m, "n": n}):
        inputs = qkv(2, 4, 3001, dim=dim, dtype=torch.bfloat16)
        check_attention(["convert_dq"], **inputs, mask=ff.Mask(causal=causal))


def test_a_calls_variant_does_not_depend_on_the_calls_before_it():
    def variant(heads_in_a_row):
        q = torch.empty(2, 70, heads_in_a_row, 64, dtype=torch.float16, device="meta")[:, :, :4].transpose(1, 2)
        with pretend(Target.of(90)), record_launches(execute=False) as launches:
            ff.attention(q, q, q)
        return launches[0].args[-1]

    strides = [variant(count).first_stride for count in range(4, 40)]
    assert strides == [64 * count for count in range(4, 13)] + [0] * 27  # Up to the width of a fused projection.
