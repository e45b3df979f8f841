"""Every kind of mask, forward and backward, and the work that it saves."""

import itertools

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attention.block_mask import plan_tiles
from support.attention import check_attention, ints, qkv, textbook
from support.judge import DEVICE, DTYPES, on_kernels, randn

ALL_KERNELS = ("attention_fwd", "attention_dq", "attention_dkv")


def coin(*shape, p=0.5):
    return torch.rand(shape, device=DEVICE) < p


def blocky(batch, heads, queries, keys):
    """Hidden, full and partial 128 x 128 tiles."""
    tiles = torch.arange(batch * heads * 9, device=DEVICE).view(batch, heads, 3, 3)
    kinds = ((tiles + tiles // 3 + tiles // 9) % 3).repeat_interleave(128, 2).repeat_interleave(128, 3)
    kinds = kinds[:, :, :queries, :keys]
    return (kinds == 1) | ((kinds == 2) & coin(*kinds.shape))


def additive(keep, hidden=-torch.inf, dtype=torch.float16):
    return torch.zeros(keep.shape, dtype=dtype, device=DEVICE).masked_fill(~keep, hidden)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_dense(dtype, causal):
    check_attention(ALL_KERNELS, **qkv(1, 1, 150, dim=64, dtype=dtype), mask=ff.Mask(causal=causal))


INTERVALS = {
    "causal, more keys": (70, 200, lambda: ff.Mask(causal=True)),
    "causal, more queries": (200, 70, lambda: ff.Mask(causal=True)),
    "causal, top left": (70, 200, lambda: ff.Mask(causal=True, q_offset=0)),
    "first tiles hidden": (300, 300, lambda: ff.Mask(causal=True, window=(8, None))),
    "two-sided window": (260, 260, lambda: ff.Mask(window=(140, 70))),
    "left bound only": (140, 140, lambda: ff.Mask(window=(5, None))),
    "huge window": (70, 70, lambda: ff.Mask(window=(2**40, 2**40))),
    "key lengths": (70, 150, lambda: ff.Mask(key_lengths=ints(0, 131))),
    "key lengths out of range": (70, 150, lambda: ff.Mask(key_lengths=ints(-3, 2**40))),
    "part-filled cache": (40, 200, lambda: ff.Mask(causal=True, key_lengths=ints(170, 33), q_offset=ints(130, -7))),
}


@pytest.mark.parametrize("name", INTERVALS)
def test_intervals(name):
    queries, keys, make = INTERVALS[name]
    mask = make()
    check_attention(ALL_KERNELS, **qkv(1 if mask.key_lengths is None else 2, 1, queries, keys), mask=mask)


def test_window_counts_keys_beside_the_query():
    q = torch.zeros(1, 1, 40, 16, device=DEVICE)
    with on_kernels("attention_dbias"):
        weights = ff.attention(q, q, q, ff.Mask(causal=True, window=(3, None)), return_weights=True)[1]
    assert weights[0, 0, 9].nonzero().flatten().tolist() == [6, 7, 8, 9]


DOCUMENTS = {
    "self": (230, 230, lambda: ff.Mask(cu_seqlens=ints(0, 5, 5, 140, 204, 205))),
    "causal window": (230, 230, lambda: ff.Mask(causal=True, window=(20, 0), cu_seqlens=ints(0, 90, 230).int())),
    "cross": (
        90,
        200,
        lambda: ff.Mask(True, cu_seqlens=ints(0, 10, 10, 80, 88), cu_seqlens_k=ints(0, 100, 120, 190, 190)),
    ),
    "with keep": (100, 100, lambda: ff.Mask(cu_seqlens=ints(0, 33, 100), keep=coin(100, 100))),
    "with key lengths": (100, 100, lambda: ff.Mask(cu_seqlens=ints(0, 33, 80, 100), key_lengths=ints(50))),
    "none": (40, 40, lambda: ff.Mask(cu_seqlens=ints(0))),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents(name):
    queries, keys, make = DOCUMENTS[name]
    check_attention(ALL_KERNELS, **qkv(1, 1, queries, keys), mask=make())


def test_more_documents_than_one_search_step():
    check_attention(**qkv(1, 1, 135, grad=False), mask=ff.Mask(cu_seqlens=ints(*range(131), 135)))


@pytest.mark.parametrize("shape", [(2, 1, 1, 260), (1, 1, 260, 260), (1, 2, 140, 1), (2, 2, 140, 130)])
@pytest.mark.parametrize("form", ["bool", "additive"])
def test_mask_tensors(shape, form):
    keep = blocky(*shape)
    inputs = qkv(shape[0], shape[1], 140 if shape[2] == 1 else shape[2], 140 if shape[3] == 1 else shape[3])
    mask = {"mask": ff.Mask(keep=keep)} if form == "bool" else {"bias": additive(keep)}
    check_attention(
        ("classify_bool_tiles" if form == "bool" else "classify_additive_tiles", *ALL_KERNELS), **inputs, **mask
    )


FLAGS = {
    "rows of whole words": lambda: blocky(1, 2, 150, 260),
    "odd rows": lambda: blocky(1, 1, 130, 259),
    "odd start": lambda: blocky(1, 1, 70, 264)[..., 3:259],
    "transposed": lambda: blocky(1, 1, 260, 132).mT,
    "true is any byte": lambda: (
        (blocky(1, 1, 70, 384) * torch.randint(1, 256, (384,), device=DEVICE)).to(torch.uint8).view(torch.bool)
    ),
}


@pytest.mark.parametrize("name", FLAGS)
def test_the_plan_of_a_bool_mask(name):
    keep = FLAGS[name]()
    with on_kernels("classify_bool_tiles"):
        plan = plan_tiles(keep, alone=True)
    kinds = set()
    for head, i, j in itertools.product(*map(range, plan.hidden_bits.shape[1:4])):
        hidden = keep.view(torch.uint8)[0, head, i * 64 : i * 64 + 64, j * 64 : j * 64 + 64] == 0
        full, partial = plan.by_query[0, head, i, 2 * plan.hidden_bits.shape[3] :].view(2, -1).diff()[:, j].tolist()
        assert (full, partial) == (not hidden.any(), hidden.any() and not hidden.all())
        kinds.add((full, partial))
        if partial:
            bits = (plan.hidden_bits[0, head, i, j, ..., None] >> torch.arange(32, device=DEVICE) & 1).flatten(2) == 1
            for stored in bits[0], bits[1].T:
                assert torch.equal(stored[: hidden.shape[0], : hidden.shape[1]], hidden)
    assert len(kinds) == 3


def test_mask_tensor_with_intervals():
    mask = ff.Mask(causal=True, window=(200, None), key_lengths=ints(290), keep=blocky(1, 1, 330, 330))
    check_attention(ALL_KERNELS, **qkv(1, 1, 330), mask=mask)


def test_left_padding_and_a_row_that_sees_nothing():
    keep = (torch.arange(230, device=DEVICE) >= 200).repeat(40, 1)
    keep[-1] = False
    inputs = qkv(1, 1, 40, 230)
    check_attention(**inputs, mask=ff.Mask(keep=keep))
    assert not ff.attention(**inputs, mask=ff.Mask(keep=keep))[:, :, -1].any()


def test_strided_and_expanded_masks():
    keep = coin(150, 2, 140).permute(1, 2, 0)[:, None].expand(2, 2, 140, 150)
    check_attention(**qkv(2, 2, 140, 150, grad=False), mask=ff.Mask(keep=keep))


def test_a_plan_is_reused_without_reading_the_mask_again():
    inputs, mask = qkv(1, 1, 140, grad=False), ff.Mask(causal=True, keep=coin(140, 140))
    plan = mask.plan(140, 140)
    with on_kernels() as launches:
        planned = ff.attention(**inputs, mask=plan)
    assert [launch.name for launch in launches] == ["attention_fwd"]
    assert torch.equal(planned, ff.attention(**inputs, mask=mask))


def test_a_plan_made_on_one_path_serves_the_other():
    inputs, mask = qkv(1, 1, 70, grad=False), ff.Mask(keep=coin(70, 70))
    with ff.backend("torch"):
        plan = mask.plan(70, 70)
    with on_kernels():
        torch.testing.assert_close(ff.attention(**inputs, mask=plan), textbook(**inputs, mask=mask), atol=2e-3, rtol=0)


def finite_masks():
    low = torch.finfo(torch.float32).min
    position = torch.arange(200, device=DEVICE)
    causal, padding = position[:, None] >= position, (position >= 140).expand(200, 200)
    return {
        "minimum": additive(causal & padding, low, torch.float32),
        "-1e9": additive(causal & padding, -1e9, torch.float32),
        "-inf plus minimum": additive(causal, -torch.inf, torch.float32) + additive(padding, low, torch.float32),
        "-1e9 twice": additive(causal, -1e9, torch.float32) + additive(padding, -1e9, torch.float32),
    }


@pytest.mark.parametrize("name", ["minimum", "-1e9", "-inf plus minimum", "-1e9 twice"])
def test_rows_hidden_by_finite_values_follow_the_math_backend(name):
    inputs, bias = qkv(1, 1, 200, dim=16, dtype=torch.float32), finite_masks()[name]
    with on_kernels(*ALL_KERNELS):
        out = ff.attention(**inputs, bias=bias)
        grads = torch.autograd.grad(out, list(inputs.values()), upstream := torch.randn_like(out))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*inputs.values(), bias)
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        grads, torch.autograd.grad(expected, list(inputs.values()), upstream), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("queries", [1, 40])
def test_garbage_past_the_key_lengths_is_never_read(queries):
    inputs = qkv(2, 1, queries, 300)
    with torch.no_grad():
        inputs["k"][0, :, 33:] = inputs["v"][0, :, 33:] = torch.nan
    check_attention(**inputs, mask=ff.Mask(key_lengths=ints(33, 300)))


def test_one_document_cannot_spoil_another():
    inputs = qkv(1, 1, 100)
    with torch.no_grad():
        for x in inputs.values():
            x[:, :, 40:] = torch.nan
    with on_kernels(*ALL_KERNELS):
        out = ff.attention(**inputs, mask=ff.Mask(cu_seqlens=ints(0, 40, 90)))
        grads = torch.autograd.grad(out, list(inputs.values()), torch.ones_like(out))
    assert all(x[:, :, :40].isfinite().all() and not x[:, :, 90:].any() for x in (out, *grads))


def test_pytorch_path_ignores_what_follows_the_last_document():
    inputs = qkv(1, 1, 40, grad=False)
    for x in inputs.values():
        x[:, :, 30:] = torch.nan
    with ff.backend("torch"):
        out, weights = ff.attention(**inputs, mask=ff.Mask(cu_seqlens=ints(0, 10, 30)), return_weights=True)
    assert out.isfinite().all() and weights.isfinite().all()


@pytest.mark.interpreter
@pytest.mark.parametrize("form", ["bool", -torch.inf, -1e9, torch.finfo(torch.bfloat16).min])
def test_hidden_tiles_cost_no_matrix_work(form):
    from support.interpreter import count_dot_work

    tiles = torch.tensor([[1, 0, 0], [0, 0, 1], [0, 1, 0]], dtype=torch.bool)
    keep = tiles.repeat_interleave(128, 0).repeat_interleave(128, 1) & coin(384, 384, p=0.9)
    mask = keep if form == "bool" else additive(keep, form, torch.bfloat16)
    inputs = qkv(1, 1, 384, dim=16, dtype=torch.bfloat16)
    with on_kernels(*ALL_KERNELS), count_dot_work() as work:
        ff.scaled_dot_product_attention(*inputs.values(), mask).backward(randn(1, 1, 384, 16, dtype=torch.bfloat16))
    products = 2 + 3 + 4  # forward, dQ, dK and dV
    assert work.total <= 1.1 * products * int(tiles.sum()) * 128 * 128 * 16
