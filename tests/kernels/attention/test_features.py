"""Bias, ALiBi, soft cap, sinks, grouped heads, head dims, decoding, weights and dropout."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.kernels.attention.api import self_attention
from support.attention import check_attention, ints, qkv, survivors_of, textbook
from support.judge import DEVICE, DTYPES, check, on_kernels, randn


@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 75), (1, 2, 70, 75), (70, 75), (2, 1, 1, 75), (2, 70, 1), (1, 2, 1, 1), (75,), ()], ids=str
)
def test_trainable_bias_of_any_shape(shape):
    bias = randn(*shape, dtype=torch.float16, grad=True)
    # With a sink, a bias that is the same for every key has a gradient too.
    check_attention(["attention_dbias"], **qkv(2, 2, 70, 75, grad=False), bias=bias, sinks=randn(2))


@pytest.mark.parametrize("slopes", [False, True])
def test_a_bias_shared_by_sequences_of_their_own_lengths_and_offsets(slopes):
    mask = ff.Mask(causal=True, key_lengths=ints(20, 75, 66), q_offset=ints(3, 5, -2))
    features = {"bias": randn(70, 75, grad=True), "alibi_slopes": randn(3, 2).abs() / 8 if slopes else None}
    check_attention(["attention_dbias"], **qkv(3, 2, 70, 75, grad=False), mask=mask, **features)


def test_a_bias_summed_over_more_sequences_than_one_look_covers():
    lengths = torch.arange(35, device=DEVICE) % 3 * 4
    keep = (torch.arange(8, device=DEVICE) < lengths[:, None])[:, None, None]
    bias = randn(8, 8, dtype=torch.float16, grad=True)
    check_attention(["attention_dbias"], **qkv(35, 1, 8, dim=16, grad=False), bias=bias, mask=ff.Mask(keep=keep))


def test_bias_with_the_heads_innermost_and_padding():
    bias = randn(140, 140, 2).permute(2, 0, 1)[None].requires_grad_()
    keep = (torch.arange(140, device=DEVICE) < ints(140, 20)[:, None])[:, None, None]
    check_attention(["attention_dbias"], **qkv(2, 2, 140, dtype=torch.bfloat16), bias=bias, mask=ff.Mask(keep=keep))


@pytest.mark.parametrize("shape", [(100, 100), (1, 100), (100, 1)], ids=str)
def test_trainable_bias_within_documents(shape):
    bias, mask = randn(*shape, dtype=torch.float16, grad=True), ff.Mask(cu_seqlens=ints(0, 7, 90))
    check_attention(["attention_dbias"], **qkv(1, 1, 100), bias=bias, mask=mask, sinks=randn(1), dropout_p=0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_score_feature_at_once(dtype):
    check_attention(
        **qkv(2, 2, 50, 70, kv_heads=1, dtype=dtype),
        mask=ff.Mask(causal=True, key_lengths=ints(70, 60), q_offset=ints(20, 10)),
        bias=randn(2, 50, 70, dtype=dtype, grad=True),
        softcap=2.0,
        sinks=randn(2, grad=True),
        alibi_slopes=randn(2, 2).abs() / 8,
        dropout_p=0.25,
        return_lse=True,
    )


def test_a_large_soft_cap_keeps_float32_accuracy():
    check_attention(**qkv(1, 1, 40, dtype=torch.float32), softcap=1000.0)


def test_log_sum_exp_is_differentiable_and_marks_empty_rows():
    check_attention(**qkv(1, 1, 90, 70), mask=ff.Mask(causal=True), return_lse=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 2), (9, 3), (7, 1)])
def test_grouped_heads(heads, kv_heads):
    check_attention(**qkv(1, heads, 34, kv_heads=kv_heads), mask=ff.Mask(causal=True))


@pytest.mark.parametrize(("dim", "v_dim"), [(1, 1), (8, 8), (40, 40), (59, 59), (80, 80), (256, 256), (192, 128)])
def test_head_dims(dim, v_dim):
    check_attention(**qkv(1, 1, 70, dim=dim, v_dim=v_dim))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_zero_and_negative_scale(scale):
    check_attention(**qkv(1, 1, 70), mask=ff.Mask(causal=True), scale=scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_scores_pick_the_largest(dtype, sign):
    inputs = qkv(1, 1, 100, dtype=dtype, grad=False)
    q, k, v = (x.requires_grad_() for x in (inputs["q"].abs() * 100, inputs["k"].abs() * 100 * sign, inputs["v"]))
    with on_kernels("attention_dkv"):
        out = ff.attention(q, k, v, scale=12345.0)
        grads = torch.autograd.grad(out.sum(), (q, k, v))
    torch.testing.assert_close(out[0, 0], v[0, 0, (q.double() @ k.double().mT).argmax(-1).flatten()])
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(("dtype", "queries"), [(torch.bfloat16, 40), (torch.float32, 20)])
def test_huge_scores_keep_their_gradients(dtype, queries):
    inputs = qkv(1, 1, queries, 100, dtype=dtype, grad=False)
    q, k = ((x * 20).round() * 256 for x in (inputs["q"], inputs["k"]))  # their products are exact in any order
    check_attention(q=q, k=k, v=inputs["v"].requires_grad_(), scale=0.125)


def test_nan_passes_through_the_soft_cap():
    inputs = qkv(1, 1, 40, grad=False)
    inputs["q"][0, 0, 3, 0] = torch.nan
    with on_kernels():
        assert ff.attention(**inputs, softcap=30.0).isnan().all(-1).flatten().tolist() == [i == 3 for i in range(40)]


def test_merging_log_sum_exps_of_an_empty_row_gives_finite_gradients():
    inputs = qkv(1, 1, 9, 7)
    with on_kernels("attention_dkv"):
        lse = ff.attention(**inputs, mask=ff.Mask(causal=True), return_lse=True)[1]
        grads = torch.autograd.grad(torch.logaddexp(lse, lse).exp().sum(), [inputs["q"], inputs["k"]])
    assert all(grad.isfinite().all() for grad in grads)


DECODING = {
    "ragged": lambda: {"mask": ff.Mask(key_lengths=ints(700, 0))},
    "causal window": lambda: {"mask": ff.Mask(True, (550, 0), ints(697, 97), ints(700, 100)), "return_lse": True},
    "padding tensor": lambda: {"mask": ff.Mask(keep=(torch.arange(700, device=DEVICE) > 300).expand(2, 1, 3, 700))},
    "mask for each head": lambda: {"mask": ff.Mask(keep=torch.rand(4, 3, 700, device=DEVICE) < 0.5)},
    "score features": lambda: {"bias": randn(4, 3, 700), "sinks": randn(4), "alibi_slopes": randn(4) / 100},
}


@pytest.mark.parametrize("name", DECODING)
def test_decoding_splits_the_keys(name):
    inputs = qkv(2, 4, 3, 700, kv_heads=1, grad=name == "ragged")
    check_attention(["combine_splits"], **inputs, **DECODING[name]())


def test_decoding_with_more_folded_rows_than_a_tile():
    check_attention(**qkv(1, 7, 19, 90, kv_heads=1, grad=False), mask=ff.Mask(causal=True))


@pytest.mark.parametrize("weights", [True, "mean"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_weights(weights, dropout_p):
    inputs, mask = qkv(2, 2, 70, 50, grad=False), ff.Mask(causal=True)
    check_attention(["attention_dbias"], **inputs, mask=mask, return_weights=weights, dropout_p=dropout_p)


def test_weights_are_differentiable():
    inputs = qkv(dtype=torch.float32)
    with ff.backend("triton"), ff.record_paths() as paths:
        weights = ff.attention(**inputs, return_weights="mean")[1]
    expected = textbook(**inputs, return_weights="mean")[1]
    torch.testing.assert_close(*(torch.autograd.grad(w.square().sum(), inputs["q"]) for w in (weights, expected)))
    assert "weights" in paths[0].reason


def test_packed_projection_gets_one_gradient():
    def expected(qkv):
        return textbook(*qkv.permute(2, 0, 3, 1, 4), ff.Mask(causal=True)).transpose(1, 2)

    packed = randn(2, 70, 3, 2, 32, dtype=torch.float16, grad=True)
    check(lambda qkv: self_attention(qkv, ff.Mask(causal=True)), expected, ["attention_dkv"], qkv=packed)
    assert self_attention(packed).is_contiguous()


def test_dropout_has_the_right_rate_and_no_structure():
    q = randn(2, 2, 128, 16)
    kept = survivors_of(q, q, None, 0.3, seed=1).float()
    assert abs(kept.mean() - 0.7) < 0.01
    others = [kept.roll(1, axis) for axis in range(4)] + [kept.roll(8, 2), kept.roll(8, 3), kept.roll((8, 8), (2, 3))]
    for other in [*others, survivors_of(q, q, None, 0.3, seed=2).float()]:
        assert abs((kept * other).mean() - 0.49) < 0.015


def test_dropout_is_fresh_on_each_call_and_follows_the_seed():
    inputs = qkv(1, 1, 40, grad=False)
    with on_kernels():
        torch.manual_seed(1)
        first, second = (ff.attention(**inputs, dropout_p=0.5) for _ in range(2))
        torch.manual_seed(1)
        assert torch.equal(first, ff.attention(**inputs, dropout_p=0.5)) and not torch.equal(first, second)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_dropping_everything_gives_zeros(backend):
    with ff.backend(backend):
        assert not ff.attention(**qkv(1, 1, 40, grad=False), dropout_p=1.0).any()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("backend", "weights"), [("triton", False), ("triton", True), ("torch", False)])
def test_checkpointing_replays_dropout(reentrant, backend, weights):
    def block(x):
        results = ff.attention(x, x, x, bias=x[..., 0], dropout_p=0.5, return_weights=weights)
        return results[0] if weights else results

    results = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x = randn(1, 1, 40, 32, dtype=torch.float16, grad=True)
        with on_kernels() if backend == "triton" else ff.backend("torch"):
            (out := run(x)).sum().backward()
        results.append((out, x.grad))
    (out, grad), (repeated_out, repeated_grad) = results
    assert torch.equal(grad, repeated_grad)
    torch.testing.assert_close(out, repeated_out, atol=4e-3, rtol=2e-3)  # other draws would differ by about 1


@st.composite
def calls(draw):
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.integers(1, 2))
    heads, queries, keys = kv_heads * group, draw(st.integers(1, 140)), draw(st.integers(1, 140))
    dtype, dims = draw(st.sampled_from(DTYPES)), st.sampled_from([16, 24, 64])
    inputs = qkv(batch, heads, queries, keys, draw(dims), kv_heads=kv_heads, v_dim=draw(dims), dtype=dtype, grad=False)
    for name, x in inputs.items():
        order = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)]))
        inputs[name] = x.permute(order).contiguous().permute(order).requires_grad_(draw(st.booleans()))

    def maybe(make):
        return make() if draw(st.booleans()) else None

    def broadcast():
        return [size if draw(st.booleans()) else 1 for size in (batch, heads, queries, keys)]

    def boundaries(length):
        return ints(0, *sorted(draw(st.lists(st.integers(0, length), min_size=3, max_size=3))))

    packed = batch == 1 and draw(st.booleans())
    side = st.none() | st.integers(0, 100)
    mask = ff.Mask(
        causal=draw(st.booleans()),
        window=maybe(lambda: (draw(side), draw(side))),
        q_offset=draw(st.integers(-10, keys)),
        key_lengths=maybe(lambda: torch.randint(keys + 1, (batch,), device=DEVICE)),
        cu_seqlens=boundaries(queries) if packed else None,
        cu_seqlens_k=boundaries(keys) if packed else None,
        keep=maybe(lambda: torch.rand(broadcast(), device=DEVICE) < 0.8),
    )
    return inputs | {
        "mask": mask,
        "bias": maybe(lambda: randn(*broadcast()[:3], keys, dtype=dtype, grad=draw(st.booleans()))),
        "softcap": maybe(lambda: 3.0),
        "sinks": maybe(lambda: randn(heads, dtype=dtype, grad=True)),
        "alibi_slopes": maybe(lambda: randn(heads).abs() / 16),
        "relative_bias": maybe(lambda: randn(heads, 2 * draw(st.integers(1, 80)) + 1, dtype=dtype, grad=True)),
        "return_lse": draw(st.booleans()),
    }


@settings(max_examples=8 if DEVICE == "cuda" else 12)
@given(calls(), st.sampled_from([0.0, 0.2]))
def test_any_combination_on_the_kernels(inputs, dropout_p):
    check_attention(**inputs, dropout_p=dropout_p)


@settings(max_examples=150)
@given(calls())
def test_any_combination_on_pytorch(inputs):
    inputs = {name: x.detach().double() if torch.is_tensor(x) else x for name, x in inputs.items()}
    with ff.backend("torch"):
        torch.testing.assert_close(ff.attention(**inputs), textbook(**inputs))
