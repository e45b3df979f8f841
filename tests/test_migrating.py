"""The tables of docs/migrating.md: each argument means here what it meant there."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedformer as ff
from fusedformer.flash_attn import flash_attn_with_kvcache
from support.attention import ints
from support.judge import DEVICE, randn

HEADS, KV_HEADS, DIM = 2, 1, 16


@pytest.fixture(autouse=True, params=["torch", "triton"])
def backend(request):
    with ff.backend(request.param):
        yield


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-5)


def test_sdpa_arguments():
    q, k, v = randn(1, HEADS, 4, DIM), randn(1, KV_HEADS, 7, DIM), randn(1, KV_HEADS, 7, DIM)
    keep, bias = (randn(4, 7) > 0).index_fill(1, ints(0).long(), True), randn(4, 7)
    for theirs, ours in [
        ({"is_causal": True}, {"mask": ff.Mask(causal=True, q_offset=0)}),
        ({"attn_mask": causal_lower_right(4, 7)}, {"mask": ff.Mask(causal=True)}),
        ({"attn_mask": keep}, {"mask": ff.Mask(keep=keep)}),
        ({"attn_mask": bias}, {"bias": bias}),
    ]:
        assert_close(ff.attention(q, k, v, **ours), F.scaled_dot_product_attention(q, k, v, **theirs, enable_gqa=True))


def test_flash_attn_arguments():
    q, (k, v), used = randn(2, 3, HEADS, DIM), randn(2, 2, 12, KV_HEADS, DIM), ints(8, 4)
    theirs = flash_attn_with_kvcache(q, k, v, cache_seqlens=used, window_size=(2, -1), softmax_scale=0.4, softcap=1.5)
    mask = ff.Mask(window=(2, None), key_lengths=used, q_offset=used - 3)
    assert_close(
        ff.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=0.4, softcap=1.5).transpose(1, 2), theirs
    )


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_arguments():
    q, (k, v), prefix = randn(2, HEADS, 5, DIM), randn(2, 2, KV_HEADS, 5, DIM), ints(3, 0)
    bias, slopes, table = randn(5, 5), randn(HEADS).abs(), randn(HEADS, 5)

    def mask_mod(b, h, i, j):
        return (j <= i) | (j < prefix[b])

    def score_mod(score, b, h, i, j):
        return 2 * torch.tanh(score / 2) + bias[i, j] - slopes[h] * (i - j).abs() + table[h, (j - i).clamp(-2, 2) + 2]

    blocks = create_block_mask(mask_mod, 2, None, 5, 5, DEVICE)
    theirs = flex_attention(q, k, v, score_mod, blocks, scale=0.4, enable_gqa=True, return_lse=True)
    options = {"bias": bias, "alibi_slopes": slopes, "relative_bias": table, "softcap": 2.0, "scale": 0.4}
    for mask in ff.Mask(function=mask_mod), blocks:
        assert_close(ff.attention(q, k, v, mask, **options, return_lse=True), theirs)
