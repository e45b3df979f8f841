"""Several projections of one input in one launch."""

import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.benchmarks.offline import launches_of
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.layer.attention import Attention, Source
from fusedformer.layer.weights import Dense, project_each
from support.feedforward import weight
from support.judge import DTYPES, check, on_kernels, randn


def ours(x, q, k, v, q_bias, v_bias):
    return project_each([Dense(q, q_bias), Dense(k), Dense(v, v_bias)], x)


def plain(x, q, k, v, q_bias, v_bias):
    return F.linear(x, q, q_bias), F.linear(x, k), F.linear(x, v, v_bias)


def inputs_of(shape, dtype, grad=False):
    sizes = {"q": (72, shape[-1]), "k": (24, shape[-1]), "v": (5, shape[-1]), "q_bias": (72,), "v_bias": (5,)}
    return {"x": randn(*shape, dtype=dtype)} | {n: weight(*size, dtype=dtype, grad=grad) for n, size in sizes.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(272,), (3, 1, 48), (70, 32)])
def test_three_widths_are_one_launch(shape, dtype):
    inputs = inputs_of(shape, dtype)
    with record_launches() as launches:
        check(ours, plain, **inputs)
    assert [launch.name for launch in launches] == ["projections"]
    assert all(out.is_contiguous() for out in ours(**inputs))


@pytest.mark.counts_calls
def test_the_weights_are_read_where_they_lie():
    inputs = inputs_of((1, 32), torch.float16)
    with on_kernels() as launches:
        ours(**inputs)
    assert [each.data.data_ptr() for each in launches[0].args[1:4]] == [inputs[name].data_ptr() for name in "qkv"]


def test_two_weights_and_a_strided_input():
    def two(function):
        return lambda x, a, b: function(x[:, -1], a, b)

    inputs = {"x": randn(2, 5, 32, dtype=torch.float16), "a": weight(16, 32, dtype=torch.float16, grad=False)}
    inputs["b"] = weight(40, 32, dtype=torch.float16, grad=False)[8:]
    ours, plain = two(lambda x, a, b: project_each([Dense(a), Dense(b)], x)), two(lambda x, a, b: (x @ a.T, x @ b.T))
    check(ours, plain, ["projections"], **inputs)


@pytest.mark.parametrize(("shape", "grad"), [((300, 32), False), ((2, 32), True), ((2, 20), False), ((0, 32), False)])
def test_many_rows_gradients_and_unaligned_weights_go_to_cublas(shape, grad):
    inputs = inputs_of(shape, torch.bfloat16, grad)
    with record_launches() as launches:
        torch.testing.assert_close(ours(**inputs), plain(**inputs), rtol=0, atol=0)
    assert not launches


@pytest.mark.parametrize("widths", [(2048, 512, 512), (4096, 1024, 1024), (768, 768, 768), (576, 192, 192)])
def test_one_row_keeps_the_sms_busy(widths):
    x, *weights = [torch.empty(rows, widths[0], dtype=torch.bfloat16, device="meta") for rows in (1, *widths)]
    (launch,) = launches_of(lambda: project_each([Dense(each) for each in weights], x), 90)
    assert launch.programs >= min(132, sum(widths) // 8)


def test_it_compiles():
    inputs = inputs_of((2, 32), torch.float16)
    with on_kernels("projections"):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs)
    torch.testing.assert_close(compiled, ours(**inputs), rtol=0, atol=0)


def test_attention_on_few_rows_copies_no_weight(monkeypatch):
    layers = [Dense(weight(32, 32, grad=False), randn(32)) for _ in range(4)]
    branch, x = Attention(tuple(layers[:3]), layers[3], 2, 2, 0.0), randn(2, 5, 32)
    q, k, v = (F.linear(x, *layer).view(2, 5, 2, 16).transpose(1, 2) for layer in layers[:3])
    expected = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    monkeypatch.delattr("fusedformer.layer.attention._concatenate")
    with on_kernels("projections"):
        torch.testing.assert_close(branch.attend(x, Source(ff.Mask()), []), expected)
