"""Each recipe in docs/migrating.md, run as it is written there and held to textbook code in float64."""

import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import fusedformer as ff
from support.judge import DEVICE, randn

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text()
HEADS, KV_HEADS, DIM = 2, 1, 16
SLOPES = torch.tensor([0.5, 0.125], device=DEVICE)
INV_FREQ = 100 ** -(torch.arange(0, 12, 2, device=DEVICE) / 12)  # The last four elements are not rotated.
OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (2, -1), "softmax_scale": 0.4},
    {"window_size": (-1, 1), "alibi_slopes": SLOPES},
    {"causal": True, "window_size": (3, 2), "softcap": 1.5, "alibi_slopes": SLOPES},
]


@pytest.fixture(scope="module")
def page():
    namespace = {}
    with ff.backend("torch"):
        for snippet in re.findall(r"^```python\n(.*?)^```", PAGE, flags=re.DOTALL | re.MULTILINE):
            exec(snippet, namespace)
    return SimpleNamespace(**namespace)


@pytest.fixture(autouse=True, params=["torch", "triton"])
def backend(request):
    with ff.backend(request.param):
        yield


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=2e-5)


def textbook(q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0.0, alibi_slopes=None):
    """One sequence [length, heads, dim], by the meaning that flash-attn documents for each argument."""
    k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or DIM**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k), device=DEVICE) - torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if side == -1 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(), v)


def textbook_rotary(x, first_position, interleaved):
    """One sequence. Each pair is a complex number, which turns by its angle."""
    x, pairs = x.double().clone(), torch.arange(len(INV_FREQ), device=DEVICE)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    angles = (first_position + torch.arange(len(x), device=DEVICE))[:, None, None] * INV_FREQ.double()
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles).exp()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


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


@pytest.mark.parametrize("options", OPTIONS)
def test_flash_attn_func(page, options):
    for queries, keys in (3, 7), (6, 4):
        q, k, v = randn(1, queries, HEADS, DIM), randn(1, keys, KV_HEADS, DIM), randn(1, keys, KV_HEADS, DIM)
        assert_close(page.attend(q, k, v, **options)[0], textbook(q[0], k[0], v[0], **options))


@pytest.mark.parametrize("options", OPTIONS)
def test_flash_attn_varlen_func(page, options):
    q, k, v = randn(9, HEADS, DIM), randn(11, KV_HEADS, DIM), randn(11, KV_HEADS, DIM)
    cu_q, cu_k = (0, 3, 9), (0, 7, 11)
    spans = zip(pairwise(cu_q), pairwise(cu_k), strict=True)
    expected = torch.cat([textbook(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans])
    assert_close(page.attend_varlen(q, k, v, ints(*cu_q), ints(*cu_k), **options), expected)


def test_packed_projection_and_log_sum_exp():
    qkv = randn(1, 5, 3, HEADS, DIM)
    q, k, v = qkv[0].unbind(1)
    out, lse = ff.self_attention(qkv, return_lse=True)
    assert_close(out[0], textbook(q, k, v))
    assert_close(lse[0], (torch.einsum("ihd,jhd->hij", q, k).double() * DIM**-0.5).logsumexp(-1))


@pytest.mark.parametrize(
    ("new", "rotary", "options"),
    [
        (1, {}, OPTIONS[1]),
        (3, {}, OPTIONS[0]),
        (1, {"inv_freq": INV_FREQ}, OPTIONS[0]),
        (3, {"inv_freq": INV_FREQ}, OPTIONS[4]),
        (3, {"inv_freq": INV_FREQ, "rotary_interleaved": False}, OPTIONS[2]),
    ],
)
def test_flash_attn_with_kvcache(page, new, rotary, options):
    q, k, v = randn(2, new, HEADS, DIM), randn(2, new, KV_HEADS, DIM), randn(2, new, KV_HEADS, DIM)
    caches, lengths = randn(2, 2, 12, KV_HEADS, DIM), (8, 2)
    expected = caches.double()
    out = page.attend_with_cache(q, *caches, k, v, ints(*lengths), **rotary, **options)
    for b, length in enumerate(lengths):
        interleaved = rotary.get("rotary_interleaved", True)  # This is flash-attn's default.
        query, key = (textbook_rotary(x[b], length, interleaved) if rotary else x[b] for x in (q, k))
        expected[0, b, length : length + new], expected[1, b, length : length + new] = key, v[b]
        assert_close(out[b], textbook(query, *expected[:, b, : length + new], **options))
    assert_close(caches, expected)


def test_reordered_projections_need_no_copies(page):
    q, k, v = randn(1, 5, HEADS, DIM), randn(1, 5, KV_HEADS, DIM), randn(1, 5, KV_HEADS, DIM)
    order, caches = page.halves_order(DIM, 2 * len(INV_FREQ)), randn(2, 1, KV_HEADS, 5, DIM)
    heads_first = (x.transpose(1, 2) for x in (q[..., order], k[..., order], v))
    rotated, _ = ff.rotary_into_cache(*heads_first, ints(*range(5)), *caches, inv_freq=INV_FREQ)
    expected = textbook(textbook_rotary(q[0], 0, True), textbook_rotary(k[0], 0, True), v[0])
    assert_close(ff.attention(rotated, *caches)[0].transpose(0, 1), expected)


def test_caches_that_are_only_read_left_padded_or_indexed(page):
    def quoted(start):
        """The page's own expression that begins so."""
        return re.search(f"`({re.escape(start)}[^`]*)`", PAGE)[1]

    q, k, v = randn(2, 2, HEADS, DIM), randn(2, 2, KV_HEADS, DIM), randn(2, 2, KV_HEADS, DIM)
    caches, lengths, pads, slots = randn(2, 2, 12, KV_HEADS, DIM), ints(8, 4), ints(3, 0), ints(1, 0)
    positions = lengths[:, None] + ints(0, 1)
    names = vars(page) | {"q": q, "k_cache": caches[0], "v_cache": caches[1], "capacity": 12, "positions": positions}
    names |= {"cache_seqlens": lengths, "cache_leftpad": pads, "cache_batch_idx": slots}

    read = eval(quoted("attend(q, k_cache").removesuffix(")") + ", causal=True)", names)
    with torch.device(DEVICE):
        keep, sequences = (eval(f"dict({quoted(start)})", names) for start in ("keep=torch", "sequences="))
    padded = page.attend_with_cache(q, *caches, k, v, lengths, causal=True, **keep)
    for b, (pad, length) in enumerate(zip(pads.tolist(), lengths.tolist(), strict=True)):
        assert_close(read[b], textbook(q[b], *caches[:, b, :length], causal=True))
        assert_close(padded[b], textbook(q[b], *caches[:, b, pad : length + 2], causal=True))

    new = (x.transpose(1, 2) for x in (q, k, v))
    ff.rotary_into_cache(*new, positions, *caches.transpose(2, 3), inv_freq=None, **sequences)
    assert torch.equal(caches[0, 1, 8:10], k[0]) and torch.equal(caches[1, 0, 4:6], v[1])
