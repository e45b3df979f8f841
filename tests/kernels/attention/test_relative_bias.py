"""`relative_bias`, with R small enough that each call has both near tiles and far ones."""

import pytest
import torch

import fusedformer as ff
from support.attention import check_attention, ints, qkv, textbook
from support.judge import DEVICE, check, on_kernels, randn
from support.tiles import tiles


def table(reach, heads=2, dtype=torch.float32, grad=True):
    return randn(heads, 2 * reach + 1, dtype=dtype, grad=grad)


CALLS = {
    "dense": lambda: qkv(1, 1, 140) | {"relative_bias": table(40, 1, torch.float16)},
    "documents, dropout": lambda: (
        qkv(1, 1, 110, dtype=torch.bfloat16)
        | {"mask": ff.Mask(cu_seqlens=ints(0, 9, 9, 100)), "relative_bias": table(7, 1), "dropout_p": 0.2}
    ),
    "offsets, lengths, grouped heads, float32": lambda: (
        qkv(2, 2, 40, 75, kv_heads=1, dtype=torch.float32)
        | {"mask": ff.Mask(causal=True, q_offset=ints(30, -4), key_lengths=ints(75, 33))}
        | {"relative_bias": table(5, dtype=torch.float64).T.contiguous().T}
    ),
    "every score feature": lambda: (
        qkv(2, 2, 40, 70)
        | {"mask": ff.Mask(keep=randn(40, 70) > -1, q_offset=ints(0, 20)), "relative_bias": table(200)}
        | {"bias": randn(40, 70, grad=True), "softcap": 2.0, "sinks": randn(2, grad=True), "return_lse": True}
    ),
    "only the table trains": lambda: qkv(1, 2, 70, dtype=torch.float32, grad=False) | {"relative_bias": table(1)},
    "R = 0": lambda: qkv(1, 1, 130, grad=False) | {"relative_bias": table(0, 1), "return_lse": True},
    "decoding": lambda: qkv(1, 4, 3, 400, kv_heads=2, grad=False) | {"relative_bias": table(70, 4, grad=False)},
    "weights": lambda: (
        qkv(1, 2, 70, grad=False)
        | {"relative_bias": table(3, grad=False), "alibi_slopes": randn(2) / 50, "return_weights": "mean"}
    ),
}


@pytest.mark.parametrize("case", CALLS)
def test_on_the_kernels(case):
    check_attention(**CALLS[case]())


@pytest.mark.parametrize(("m", "n"), [(64, 16), (32, 64)])
def test_tiles_that_are_not_square(m, n):
    shape = {"m": m, "n": n}
    with tiles(forward=shape, dq=shape, dkv=shape | {"turn_bias": True, "one_pass": True}):
        check_attention(**qkv(1, 1, 70, 100), bias=randn(70, 100), relative_bias=table(18, 1))


@pytest.mark.parametrize("reach", [2, 3])
def test_tiles_on_either_side_of_being_far(reach):
    """With this offset, the tiles beside the diagonal hold one distance of 2 or of -2."""
    for offset in (-1, 1):
        inputs = qkv(1, 1, 66, dtype=torch.float32) | {"mask": ff.Mask(q_offset=offset)}
        check_attention(**inputs, relative_bias=table(reach, 1))


def test_self_attention_and_a_second_derivative():
    qkv, relative_bias, mask = randn(1, 20, 3, 2, 16, grad=True), table(4), ff.Mask(cu_seqlens=ints(0, 7, 20))

    def penalty(attend):
        def run(qkv, relative_bias):
            loss = attend(qkv, relative_bias).sin().sum()
            return torch.autograd.grad(loss, (qkv, relative_bias), create_graph=True)

        return run

    fused = penalty(lambda x, table: ff.self_attention(x, mask, relative_bias=table))
    plain = penalty(lambda x, table: textbook(*x.permute(2, 0, 3, 1, 4), mask, relative_bias=table))
    check(fused, plain, qkv=qkv, relative_bias=relative_bias)


class Model(torch.nn.Module):
    def forward(self, x, relative_bias):
        return ff.attention(x, x.cos(), x.sin(), ff.Mask(causal=True), relative_bias=relative_bias)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_at_one_length_and_run_at_another(tracer, backend, monkeypatch):
    monkeypatch.undo()  # Dynamo cannot trace the poisoned allocators.
    torch._dynamo.reset()
    with ff.backend(backend):
        if tracer == "compile":
            traced = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
        else:
            sizes = {2: torch.export.Dim("length", max=4096)}, None
            traced = torch.export.export(Model(), (randn(1, 2, 9, 16), table(3)), dynamic_shapes=sizes).module()
        for length in (11, 13):
            inputs = randn(1, 2, length, 16, grad=True), table(3)
            results = [(out := f(*inputs), torch.autograd.grad(out.sin().sum(), inputs)) for f in (traced, Model())]
            torch.testing.assert_close(*results)


def test_a_table_may_hide_keys():
    inputs, relative_bias = qkv(1, 2, 70, grad=False), torch.zeros(2, 9, device=DEVICE)
    relative_bias[:, [0, -1]] = -torch.inf
    with on_kernels():
        out = ff.attention(**inputs, relative_bias=relative_bias)
        torch.testing.assert_close(out, ff.attention(**inputs, mask=ff.Mask(window=(3, 3))), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_empty_inputs(queries, keys):
    relative_bias = table(2)
    out = ff.attention(**qkv(1, 2, queries, keys), relative_bias=relative_bias)
    assert not out.any() and not torch.autograd.grad(out.sum(), relative_bias)[0].any()


@pytest.mark.parametrize(
    "bad", [torch.ones(2, 4), torch.ones(1, 3), torch.ones(3), torch.ones(2, 3).int(), torch.ones(2, 3, device="meta")]
)
def test_a_bad_table_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=r"^relative_bias must"):
        ff.attention(**qkv(1, 2, 4), relative_bias=bad if bad.is_meta else bad.to(DEVICE))


def test_a_part_filled_cache_needs_its_offset():
    with pytest.raises(ValueError, match="q_offset is required for relative_bias"):
        ff.attention(**qkv(1, 2, 1, 9), mask=ff.Mask(key_lengths=ints(4)), relative_bias=table(2))
