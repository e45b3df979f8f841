"""`fusedformer.flash_attn`, held to the meaning that flash-attn documents for each argument, in float64."""

import inspect
from itertools import pairwise

import pytest
import torch

import fusedformer as ff
from fusedformer import flash_attn as fa
from fusedformer.flash_attn import bert_padding
from fusedformer.kernels.attention import paged_cache
from fusedformer.kernels.runtime.compat import TorchDispatchMode
from support.judge import DEVICE, on_kernels, randn
from support.replays import replaying
from support.tiles import tiles

HEADS, KV_HEADS, DIM, PAIRS = 2, 1, 16, 6  # The last four elements are not rotated.
SLOPES = torch.tensor([0.5, 0.125], device=DEVICE)
ANGLES = torch.arange(40, device=DEVICE)[:, None] * 100 ** -(torch.arange(PAIRS, device=DEVICE) / PAIRS)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
OPTIONS = [
    {},
    {"causal": True, "softcap": 0.0},
    {"window_size": (2, -1), "softmax_scale": 0.4},
    {"window_size": [-1, 1], "alibi_slopes": SLOPES},
    {"causal": True, "window_size": (3, 2), "softcap": 1.5, "alibi_slopes": torch.stack([SLOPES, SLOPES / 3])},
]
replays = pytest.fixture(replaying)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    with ff.backend(request.param):
        yield request.param


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=2e-5)


def textbook(q, k, v, number, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0.0, alibi_slopes=None):
    """The sequence of that `number`, [length, heads, dim]."""
    k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or DIM**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k), device=DEVICE) - torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    if alibi_slopes is not None:
        scores = (
            scores - (alibi_slopes[number] if alibi_slopes.dim() == 2 else alibi_slopes)[:, None, None] * ahead.abs()
        )
    left, right = (torch.inf if side == -1 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -1e9).softmax(-1).masked_fill(hidden, 0), v)


def textbook_rotary(x, positions, interleaved):
    """One sequence. Each pair is a complex number, which turns by its angle."""
    x, pairs = x.double().clone(), torch.arange(PAIRS, device=DEVICE)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + PAIRS)
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * ANGLES[positions, None].double()).exp()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def assert_trains_alike(out, expected, *leaves):
    assert out.is_contiguous()
    assert_close(out, expected)
    upstream = torch.randn_like(out)
    for grad, exact in zip(*(torch.autograd.grad(x, leaves, upstream.to(x)) for x in (out, expected)), strict=True):
        assert_close(grad, exact)


def test_signatures_are_those_of_flash_attn_2():
    shared = (
        "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
        "deterministic=False, return_attn_probs=False"
    )
    lengths = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
    expected = {
        "flash_attn_func": f"q, k, v, {shared}",
        "flash_attn_kvpacked_func": f"q, kv, {shared}",
        "flash_attn_qkvpacked_func": f"qkv, {shared}",
        "flash_attn_varlen_func": f"q, k, v, {lengths}, {shared}, block_table=None",
        "flash_attn_varlen_kvpacked_func": f"q, kv, {lengths}, {shared}",
        "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {shared}",
        "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, "
        "causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False",
    }
    parameters = {name: inspect.signature(getattr(fa, name)).parameters.values() for name in fa.__all__}
    assert {
        name: ", ".join(str(p.replace(annotation=p.empty)) for p in ps) for name, ps in parameters.items()
    } == expected


@pytest.mark.parametrize(("options", "queries"), list(zip(OPTIONS, (3, 9, 3, 9, 3), strict=True)))
def test_batches(backend, options, queries):
    q, kv = randn(2, queries, HEADS, DIM, grad=True), randn(2, 7, 2, KV_HEADS, DIM, grad=True)
    expected = torch.stack([textbook(q[b], *kv[b].unbind(1), b, **options) for b in range(2)])
    assert_trains_alike(fa.flash_attn_kvpacked_func(q, kv, **options), expected, q, kv)


@pytest.mark.parametrize("options", OPTIONS)
def test_packed_sequences(backend, options):
    q, kv, cu_q, cu_k = randn(9, HEADS, DIM, grad=True), randn(11, 2, KV_HEADS, DIM, grad=True), (0, 3, 9), (0, 7, 11)
    spans = enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True))
    expected = torch.cat([textbook(q[a:b], *kv[c:d].unbind(1), n, **options) for n, ((a, b), (c, d)) in spans])
    out = fa.flash_attn_varlen_kvpacked_func(q, kv, ints(*cu_q), ints(*cu_k), 6, 7, **options)
    assert_trains_alike(out, expected, q, kv)

    pages = torch.stack([kv[7:11], kv[0:4], kv[4:8]]).detach().unbind(2)
    table = ints(1, 2, 0, -1).view(2, 2)
    assert_close(
        fa.flash_attn_varlen_func(q.detach(), *pages, ints(*cu_q), ints(*cu_k), 6, 7, **options, block_table=table),
        expected,
    )


def test_one_projection_and_the_log_sum_exp(backend):
    qkv = randn(2, 5, 3, HEADS, DIM, grad=True)
    sums = (torch.einsum("bihd,bjhd->bhij", qkv[:, :, 0], qkv[:, :, 1]).double() * DIM**-0.5).logsumexp(-1)
    out, lse, probabilities = fa.flash_attn_qkvpacked_func(qkv, return_attn_probs=True)
    assert_trains_alike(out, torch.stack([textbook(*x.unbind(1), 0) for x in qkv]), qkv)
    assert_close(lse, sums)
    assert probabilities.numel() == 0
    packed, lse, _ = fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ints(0, 5, 10), 5, return_attn_probs=True)
    assert_close(packed, out.flatten(0, 1))
    assert_close(lse, sums.transpose(0, 1).flatten(1))


def test_a_padded_batch_is_packed_and_unpacked():
    x, mask = randn(3, 4, HEADS, DIM, grad=True), ints(0, 1, 1, 1, 0, 0, 0, 0, 1, 0, 1, 0).view(3, 4)
    tokens, indices, cu_seqlens, longest, lengths = bert_padding.unpad_input(x, mask)
    expected = ints(1, 2, 3, 8, 10).long(), ints(0, 3, 3, 5), 3, ints(3, 0, 2)
    torch.testing.assert_close((indices, cu_seqlens, longest, lengths), expected)
    out = fa.flash_attn_varlen_func(tokens, tokens, tokens, cu_seqlens, cu_seqlens, longest, longest)
    expected = x.new_zeros(x.shape, dtype=torch.float64)
    for b, real in enumerate(mask.bool()):
        expected[b, real] = textbook(*[x[b, real]] * 3, b)
    assert_trains_alike(bert_padding.pad_input(out, indices, 3, 4), expected, x)
    _, _, cu_seqlens, longest, lengths = bert_padding.unpad_input(x, mask, unused_mask=mask == 0)
    assert (cu_seqlens.tolist(), longest, lengths.tolist()) == ([0, 4, 8, 12], 4, [3, 0, 2])


def test_a_side_of_the_window_may_be_none_or_a_tensor():
    q = randn(1, 9, HEADS, DIM)
    out = fa.flash_attn_func(q, q, q, window_size=(ints(2)[0], None))
    assert_close(out[0], textbook(q[0], q[0], q[0], 0, window_size=(2, -1)))


def test_dropout_is_that_of_attention(backend):
    q = randn(1, 9, HEADS, DIM)
    torch.manual_seed(1)
    expected = ff.attention(*[q.transpose(1, 2)] * 3, dropout_p=0.5).transpose(1, 2)
    torch.manual_seed(1)
    assert torch.equal(fa.flash_attn_func(q, q, q, 0.5), expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_keeps_atomics_out_of_the_backward(deterministic):
    q = randn(1, 9, HEADS, DIM, dtype=torch.float16, grad=True)
    with tiles(dkv={"one_pass": True}), on_kernels() as launches:
        fa.flash_attn_func(q, q, q, deterministic=deterministic).sum().backward()
    assert any(launch.name == "convert_dq" for launch in launches) != deterministic


@pytest.mark.parametrize(
    ("queries", "new", "rotary", "cache", "options"),
    [
        (1, 1, ROTARY, {}, OPTIONS[0]),
        (3, 3, ROTARY, {"cache_batch_idx": ints(2, 0)}, OPTIONS[4]),
        (3, 3, ROTARY, {"cache_leftpad": ints(3, 2)}, OPTIONS[0]),
        (
            3,
            2,
            ROTARY | {"rotary_interleaved": False},
            {"block_table": ints(5, 0, 2, 3, -1, -1).view(2, 3)},
            OPTIONS[2],
        ),
        (2, 3, {}, {"cache_batch_idx": ints(1, 2), "cache_leftpad": ints(5, 0)}, OPTIONS[3]),
        (3, 0, {}, {"cache_leftpad": ints(1, 0), "num_splits": 3}, OPTIONS[1]),
    ],
)
def test_caches(backend, queries, new, rotary, cache, options):
    q, (k, v), lengths = randn(2, queries, HEADS, DIM, grad=True), randn(2, 2, new, KV_HEADS, DIM), (8, 2)
    rows, pads = (
        cache.get(name, default).tolist()
        for name, default in [("cache_batch_idx", ints(0, 1)), ("cache_leftpad", ints(0, 0))]
    )
    caches = torch.full(
        (2, 6, 4, KV_HEADS, DIM) if "block_table" in cache else (2, 3, 12, KV_HEADS, DIM), torch.nan, device=DEVICE
    )

    def slots(b, first, end):
        at = torch.arange(first, end, device=DEVICE)
        return (
            (slice(None), cache["block_table"][b, at // 4], at % 4)
            if "block_table" in cache
            else (slice(None), rows[b], at)
        )

    for b, (pad, length) in enumerate(zip(pads, lengths, strict=True)):
        caches[slots(b, pad, length)] = randn(2, length - pad, KV_HEADS, DIM)
    expected, given = caches.double(), ints(*lengths)
    tokens = {"k": k, "v": v} if new else {}
    out = fa.flash_attn_with_kvcache(q, *caches, **tokens, cache_seqlens=given, **rotary, **cache, **options)
    assert given.tolist() == list(lengths) and out.is_contiguous() and not out.requires_grad
    for b, (pad, length) in enumerate(zip(pads, lengths, strict=True)):
        query, key, interleaved = q[b].detach(), k[b], rotary.get("rotary_interleaved", True)
        if rotary:
            query = textbook_rotary(query, [length + i * bool(options) for i in range(queries)], interleaved)
            key = textbook_rotary(key, list(range(length, length + new)), interleaved)
        expected[slots(b, length, length + new)] = torch.stack([key.double(), v[b].double()])
        assert_close(out[b], textbook(query, *expected[slots(b, pad, length + new)], b, **options))
    assert_close(caches.nan_to_num(7), expected.nan_to_num(7))


@pytest.mark.parametrize("used", [None, 5])
def test_a_cache_with_one_length(backend, used):
    q, caches = randn(1, 2, HEADS, DIM), randn(2, 3, 9, KV_HEADS, DIM)
    out, lse = fa.flash_attn_with_kvcache(q, *caches, cache_seqlens=used, return_softmax_lse=True)
    assert_close(out[0], textbook(q[0], *caches[:, 0, :used], 0))
    assert_close(lse[0], (torch.einsum("ihd,jd->hij", q[0], caches[0, 0, :used, 0]) * DIM**-0.5).logsumexp(-1))


def step_inputs(dtype=torch.float32):
    q, (k, v) = randn(2, 1, HEADS, DIM, dtype=dtype), randn(2, 2, 1, KV_HEADS, DIM, dtype=dtype)
    k_cache, v_cache = randn(2, 2, 12, KV_HEADS, DIM, dtype=dtype)
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": ints(3, 11)} | ROTARY


@pytest.mark.counts_calls
def test_a_step_takes_two_kernels_and_copies_nothing():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    x, names = step_inputs(torch.float16), set()
    with on_kernels() as launches, Operators():
        fa.flash_attn_with_kvcache(**x, cache_batch_idx=ints(1, 0), cache_leftpad=ints(0, 2))
        fa.flash_attn_varlen_func(x["k_cache"][0], x["k_cache"][0], x["v_cache"][0], ints(0, 12), ints(0, 12), 12, 12)
    assert [launch.name for launch in launches] == ["rotary_kernel", "attention_fwd", "attention_fwd"]
    assert not names & {"clone", "copy_", "_to_copy", "index", "index_select", "gather", "cat", "index_put_"}


def test_steps_with_an_int_length_share_a_replay(replays, monkeypatch):
    for module in fa.flash_attn_interface, paged_cache:  # As on a GPU, the host cannot read the lengths.
        monkeypatch.setattr(module, "can_sync", lambda tensor: False)
    x = step_inputs()
    with ff.backend("triton"):
        steps = [fa.flash_attn_with_kvcache(**x | {"cache_seqlens": used}) for used in range(4)]
    assert len(replays) == 3
    assert_close(steps[3], fa.flash_attn_with_kvcache(**x | {"cache_seqlens": ints(3, 3)}))
    with pytest.raises(TypeError, match="cache_seqlens must be an int or a tensor"):
        fa.flash_attn_with_kvcache(**x | {"cache_seqlens": 3.5})


REFUSED = {
    "cache_seqlens must be from 0 to 11": {"cache_seqlens": ints(3, 12)},
    "cache_seqlens must leave room": {"cache_seqlens": 12},
    "cache_seqlens must have shape": {"cache_seqlens": ints(3)},
    "need cache_seqlens": {"cache_seqlens": None},
    "cache_batch_idx must be from 0 to 1": {"cache_batch_idx": ints(0, 2)},
    "cache_leftpad must be from 0": {"cache_leftpad": ints(4, 0)},
    "cache_leftpad cannot": {"cache_leftpad": ints(0, 0), "block_table": ints(0, 1)[:, None]},
    r"block_table\[1, 0\] is -1": {"block_table": ints(0, -1)[:, None]},
    "rotary_cos has 11 positions": {name: table[:11] for name, table in ROTARY.items()},
    "rotary_cos and rotary_sin apply only": {"k": None, "v": None},
    "k needs v": {"v": None},
    "num_splits is limited": {"num_splits": 129},
    "window_size must be": {"window_size": 4},
    "alibi_slopes must have shape": {"alibi_slopes": SLOPES[:1]},
}


@pytest.mark.interpreter
@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_step_writes_nothing(message):
    x = step_inputs()
    before = x["k_cache"].clone()
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(**x | REFUSED[message])
    assert torch.equal(x["k_cache"], before)


def test_an_overrun_that_the_host_cannot_see_gives_nan(backend, monkeypatch):
    for module in fa.flash_attn_interface, paged_cache:
        monkeypatch.setattr(module, "can_sync", lambda tensor: False)
    x = step_inputs() | {"cache_seqlens": ints(12, 3)}
    before = x["k_cache"].clone()
    out = fa.flash_attn_with_kvcache(**x)
    assert out[0].isnan().all() and out[1].isfinite().all()
    assert (x["k_cache"] != before).any(3).any(2).nonzero().tolist() == [[1, 3]]


def test_autocast_leaves_half_precision_alone(backend):
    def calls(x):
        qkv = x["q"][:, :, None].expand(-1, -1, 3, -1, -1)
        return fa.flash_attn_func(*qkv.unbind(2)), fa.flash_attn_qkvpacked_func(qkv), fa.flash_attn_with_kvcache(**x)

    x = step_inputs(torch.float16)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = calls(x)
    torch.testing.assert_close(results, calls(x), rtol=0, atol=0)


def test_other_refusals():
    q = randn(1, 4, HEADS, DIM)
    with pytest.raises(ValueError, match="return_attn_probs cannot be combined with dropout_p"):
        fa.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"q must be \[total, nheads, headdim\]"):
        fa.flash_attn_varlen_func(q, q, q, ints(0, 4), ints(0, 4), 4, 4)
    with pytest.raises(ValueError, match=r"kv must be \[batch, seqlen, 2, "):
        fa.flash_attn_kvpacked_func(q, torch.stack([q] * 3, 2))


def test_they_compile_whole(backend):
    def step(x):
        q, cu, slopes = x["v_cache"].flatten(0, 1), ints(0, 9, 24), SLOPES[:, None]
        packed = fa.flash_attn_varlen_func(q, q, q, cu, cu, 15, 15, causal=True, alibi_slopes=slopes)
        return packed, fa.flash_attn_with_kvcache(**x, cache_leftpad=ints(1, 0)), x["k_cache"]

    x = {name: tensor.clone() for name, tensor in step_inputs().items()}
    expected = step({name: tensor.clone() for name, tensor in x.items()})
    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(x), expected)
