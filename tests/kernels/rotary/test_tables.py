"""`rotary_from_tables`. The tables are random, so their halves differ and they are no rotation."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.rotary.api import rotary_from_tables
from support.judge import DEVICE, DTYPES, check, on_kernels, randn


def textbook(q, k, cos, sin):
    def rotate(x):
        turned, rest = x.split([cos.shape[2], x.shape[3] - cos.shape[2]], -1)
        first, second = turned.chunk(2, -1)
        turned = turned * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned.to(x.dtype), rest], -1)

    return rotate(q), rotate(k)


def inputs(length=3, dim=16, width=12, rows=2, dtype=torch.float32, table_dtype=torch.float32):
    q, k = (x.requires_grad_() for x in randn(2, length, 5, dim, dtype=dtype).transpose(1, 2).split([3, 2], 1))
    cos, sin = randn(rows, length, width, dtype=table_dtype), randn(rows, width, length, dtype=table_dtype).mT
    return {"q": q, "k": k, "cos": cos, "sin": sin}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("dim", "width", "rows", "table_dtype"),
    [(64, 64, 1, torch.bfloat16), (21, 10, 2, torch.float32), (8, 2, 1, torch.float64), (8, 0, 2, torch.float16)],
)
def test_on_the_kernel(dtype, dim, width, rows, table_dtype):
    check(rotary_from_tables, textbook, ["rotary_kernel"], **inputs(3, dim, width, rows, dtype, table_dtype))


def test_results_keep_their_own_dtypes_and_a_frozen_one_stays_frozen():
    given = inputs() | {"k": randn(2, 1, 3, 16, dtype=torch.float16)}
    check(rotary_from_tables, textbook, **given)
    with on_kernels():
        assert [x.requires_grad for x in rotary_from_tables(**given)] == [True, False]


def test_a_second_derivative():
    def gradients(rotate):
        def run(q, k, **tables):
            loss = sum(x.sin().sum() for x in rotate(q, k, **tables))
            return torch.autograd.grad(loss, (q, k), create_graph=True)

        return run

    check(gradients(rotary_from_tables), gradients(textbook), **inputs())


def test_trainable_tables_go_to_pytorch():
    given = inputs(rows=1)
    given["sin"].requires_grad_()
    with ff.record_paths() as paths:
        results = [function(**given) for function in (rotary_from_tables, textbook)]
    torch.testing.assert_close(*[(*out, *torch.autograd.grad(out[1].sum(), given["sin"])) for out in results])
    assert [path[:2] for path in paths] == [("rotary", "torch")] and "cos and sin" in paths[0][2]


class Model(torch.nn.Module):
    def forward(self, q, k, cos, sin):
        return rotary_from_tables(q, k, cos, sin)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_traced_at_one_length_and_run_at_another(tracer):
    if tracer == "compile":
        traced = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        length = torch.export.Dim("length", max=4096)
        example = {name: x.detach().clone() for name, x in inputs(4).items()}  # Export fails on views of one tensor.
        sizes = {name: {x.dim() - 2: length} for name, x in example.items()}
        with ff.backend("triton"):
            traced = torch.export.export(Model(), (), example, dynamic_shapes=sizes).module()
    for length in (6, 7):
        check(traced, textbook, **inputs(length))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("k", (2, 2, 4, 16)), ("cos", (3, 12)), ("cos", (2, 3, 11)), ("cos", (2, 3, 18)), ("sin", (2, 3, 10))],
)
def test_bad_arguments_are_named(name, shape):
    with pytest.raises(ValueError, match=f"^{name} must"):
        rotary_from_tables(**inputs() | {name: randn(*shape)})


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_tables_rotate_into_a_ring(backend):
    q, k, v, cos, sin = randn(1, 4, 5, 16), randn(1, 2, 5, 16), randn(1, 2, 5, 8), randn(1, 5, 16), randn(1, 5, 16)
    caches = torch.zeros(2, 2, 4, 16, device=DEVICE), torch.zeros(2, 2, 4, 8, device=DEVICE)
    positions, rows = torch.tensor([[3, 4, 9, -4, 2], [0, 0, 1, 1, -1]], device=DEVICE)
    with ff.backend(backend):
        out = ff.rotary_into_cache(
            q, k, v, positions, *caches, inv_freq=None, sequences=rows, tables=(cos, sin), ring=True
        )
    with ff.backend("torch"):
        torch.testing.assert_close(out, rotary_from_tables(q, k, cos, sin))
    for cache, new in zip(caches, (out[1], v), strict=True):
        expected = torch.zeros_like(cache)
        expected[[0, 0, 1], :, [3, 0, 1]] = new[0, :, :3].transpose(0, 1)
        assert torch.equal(cache, expected)
