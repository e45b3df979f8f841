"""Products in eight bits, each held to float64 on the same quantised operands."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.common import int8
from fusedformer.kernels.common.dropout import Dropout
from fusedformer.kernels.common.quantized import FP8, Quantized, quantize
from fusedformer.kernels.feedforward.hidden import Pair, scaled_hidden_layer
from fusedformer.kernels.gemm import eight_bit
from fusedformer.kernels.gemm.api import linear_each
from fusedformer.kernels.gemm.operands import Adapted, Adapter
from fusedformer.kernels.runtime.device import Target, pretend
from fusedformer.kernels.runtime.launch import record_launches
from support import feedforward as textbook
from support.feedforward import relaid
from support.judge import DEVICE, DTYPES, assert_accurate, on_kernels, randn

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")
BF16, FORMATS = torch.bfloat16, [FP8, torch.int8]


def weight(*shape, kind, dtype=BF16):
    values = randn(*shape) * shape[-1] ** -0.5 * (0.5 + randn(*shape[:-1], 1).abs())
    if kind == FP8:
        return quantize(values)._replace(dtype=dtype)
    scale = values.abs().amax(-1, keepdim=True) / 127
    return Quantized((values / scale).round().to(kind), scale, dtype)


def exact(matrix):
    return matrix.data.double() * matrix.scale.double()


def seen_by(w, x):
    return exact(quantize(x)) if w.data.dtype == FP8 else x.double()


def assert_rounded(result, expected):
    """The error of rounding the result alone. On a GPU, tensor cores sum FP8 to about 14 bits."""
    slack = 1 + 2**-11 * (DEVICE == "cuda")
    assert_accurate(result, (expected * slack).to(result.dtype), expected)


def names(launches):
    return [launch.name for launch in launches]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["plain", "flipped"])
@pytest.mark.parametrize("shape", [(1, 1), (37, 100), (2, 4200)])
def test_the_kernel_rounds_to_the_bit_as_pytorch_does(shape, layout, dtype):
    x = relaid(randn(*shape, dtype=dtype) * torch.logspace(-3, 3, shape[0], device=DEVICE)[:, None].to(dtype), layout)
    x[0] = 0
    with on_kernels("quantize_rows"):
        data, scale = eight_bit.as_input(x, weight(1, 1, kind=FP8))
    assert torch.equal(data.float(), quantize(x).data.float()) and torch.equal(scale, quantize(x).scale)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (1, 272, BF16),
        (3, 20, torch.float32),
        (70, 48, torch.float16),
        (260, 144, BF16),
        (260, 20, BF16),
        (2050, 32, BF16),
    ],
)
def test_projections(rows, width, dtype, kind):
    x, weights = randn(rows, width, dtype=dtype), [weight(n, width, kind=kind) for n in (144, 16, 5)]
    biases = [randn(144, dtype=dtype), None, randn(5)]
    with on_kernels() as launches:
        results = linear_each(x, weights, biases)
    assert names(launches) == ["quantize_rows"] * (kind == FP8) + ["projections"]
    for result, w, bias in zip(results, weights, biases, strict=True):
        assert result.dtype == dtype
        assert_rounded(result, seen_by(w, x) @ exact(w).T + (0 if bias is None else bias))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [3, 40, 260])
def test_the_hidden_layer_is_written_in_fp8_with_a_scale_for_each_block(rows, gated):
    x, w_in, bias = randn(rows, 48, dtype=BF16), weight(272, 48, kind=FP8), randn(272)
    w_gate, w_out = weight(272, 48, kind=FP8) if gated else None, weight(40, 272, kind=FP8)
    bias[130], bias[256:] = 1e4, -1e4  # One block has an outlier, and the last may be all zeros.
    with on_kernels("hidden_forward", "product"):
        data, scale = scaled_hidden_layer(x, (w_in, w_gate), Pair(bias, None), "relu", Dropout(0.0))
        out = eight_bit.scaled_matmul((data, scale), w_out, None, torch.float32)
    hidden = seen_by(w_in, x) @ exact(w_in).T + bias
    hidden = (seen_by(w_in, x) @ exact(w_gate).T).relu() * hidden if gated else hidden.relu()
    units = scale.T.repeat_interleave(128, 1)[:, :272].double()
    assert ((data.double() * units - hidden).abs() <= 1.02 * 2**-4 * hidden.abs() + 2**-9 * units).all()
    assert (data.float()[:, :128].abs().amax(1) == 448).all()
    assert_rounded(out.bfloat16(), data.double() * units @ exact(w_out).T)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (40, torch.float32), (260, torch.float16), (2050, BF16)])
def test_a_block_with_int8_weights(rows, dtype, gated):
    weights = {name: weight(144, 48, kind=torch.int8) for name in ["w_in", "w_gate"][: 1 + gated]}
    weights["w_out"] = weight(48, 144, kind=torch.int8)
    others = {"x": randn(rows, 48, dtype=dtype), "b_in": randn(144, dtype=dtype), "b_out": randn(48, dtype=dtype)}
    with on_kernels() as launches:
        result = ff.feed_forward(**weights, **others)
    assert names(launches) == ["hidden_forward", "product"]
    plain = textbook.feed_forward(**{name: exact(w).to(dtype) for name, w in weights.items()}, **others)
    doubles = {name: exact(w) for name, w in weights.items()} | {name: x.double() for name, x in others.items()}
    assert_accurate(result, plain, textbook.feed_forward(**doubles))


def test_a_large_batch_widens_int8_weights_once(monkeypatch):
    monkeypatch.setattr(eight_bit, "WIDEN_FROM", 20)
    x, w_in, w_out = randn(20, 48, dtype=BF16), weight(272, 48, kind=torch.int8), weight(48, 272, kind=torch.int8)
    with on_kernels() as launches:
        block, projection = ff.feed_forward(x, w_in, w_out), ff.linear(x, w_in)
    assert names(launches) == ["widen_rows", "widen_rows", "hidden_forward", "widen_rows"]
    assert torch.equal(block, ff.feed_forward(x, w_in.widen(BF16), w_out.widen(BF16)))
    assert torch.equal(projection, ff.linear(x, w_in.widen(BF16)))


def run_assembly(code, source):
    """The registers after the straight-line PTX of `int8.assembly`, for an int64 tensor of its input's bits."""
    values = {"$1" if "cvt" in code else "$2": source}

    def halves(x, dtype):
        return x.to(torch.int32).view(dtype).double()

    def bits(x, dtype):
        return x.to(dtype).view(torch.int32).long() & 0xFFFFFFFF

    def permute(a, b, selector):
        return sum((((a | b << 32) >> 8 * (selector >> 4 * i & 7)) & 255) << 8 * i for i in range(4))

    def lookup(a, b, c, table):
        return sum((table >> (4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1)) & 1) << i for i in range(32))

    operations = {
        "mov.b32": lambda a: a,
        "cvt.u32.u16": lambda a: a & 0xFFFF,
        "xor.b32": torch.bitwise_xor,
        "prmt.b32": permute,
        "lop3.b32": lookup,
        "sub.f16x2": lambda a, b: bits(halves(a, torch.float16) - halves(b, torch.float16), torch.float16),
        "fma.rn.bf16x2": lambda a, b, c: bits(halves(a, BF16) * halves(b, BF16) + halves(c, BF16), BF16),
    }
    for line in code.split(";")[1:-1]:
        name, result, *inputs = line.replace(",", " ").split()
        operands = [values[x] if x in values else torch.full_like(source, int(x, 0)) for x in inputs]
        values[result] = operations[name](*operands)
    return values


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("count", [2, 4])
def test_the_assembly_converts_every_int8_exactly(count, dtype):
    """The interpreter cannot run assembly, so its few instructions are followed here."""
    numbers = torch.stack([torch.randperm(256) - 128 for _ in range(4)], 1).to(torch.int8)
    values = run_assembly(int8.assembly(dtype == BF16, count), numbers.view(torch.int32)[:, 0].long() & 0xFFFFFFFF)
    result = torch.stack([values[f"${i}"] for i in range(count // 2)], 1).to(torch.int32).view(dtype)
    assert torch.equal(result, numbers[:, :count].to(dtype))


def assert_both_paths_agree(call, *kernels):
    """In float32, so that only the order of the sums differs, and seldom the rounding of a hidden value."""
    with on_kernels(*kernels):
        result = call()
    with ff.backend("torch"):
        expected = call()
    assert (result - expected).norm() < (2e-2 if DEVICE == "cuda" else 2e-3) * expected.norm()


def adapted(base, dtype, rank=5):
    rows, columns = base.shape
    return Adapted(base, Adapter(randn(rank, columns, dtype=dtype) / columns, randn(rows, rank, dtype=dtype), 1.5))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("rows", "rank", "dtype"), [(3, 70, BF16), (260, 5, BF16), (20, 5, torch.float32)])
def test_an_adapter_reads_the_input_unrounded(rows, rank, dtype, kind, monkeypatch):
    monkeypatch.setattr(eight_bit, "WIDEN_FROM", 1000 if dtype == BF16 else 20)
    x, plain, bias = randn(rows, 48, dtype=dtype), weight(16, 48, kind=kind), randn(144, dtype=dtype)
    w = adapted(weight(144, 48, kind=kind), dtype, rank)
    with on_kernels() as launches:
        other, result = linear_each(x, [plain, w], [None, bias])
    assert names(launches).count("projections") == (kind == FP8 or dtype == BF16)
    reduced = (1.5 * x.double() @ w.adapter.down.double().T).to(dtype).double()
    assert_rounded(other.bfloat16(), seen_by(plain, x) @ exact(plain).T)
    assert_rounded(result.bfloat16(), seen_by(w.base, x) @ exact(w.base).T + bias + reduced @ w.adapter.up.double().T)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("rows", "targets"), [(3, "w_in w_gate w_out"), (40, "w_gate"), (40, "w_out")])
def test_a_block_with_adapters(rows, targets, kind, monkeypatch):
    monkeypatch.setattr(eight_bit, "WIDEN_FROM", 40 if targets == "w_out" else 100)
    shapes = {"w_in": (144, 48), "w_gate": (144, 48), "w_out": (48, 144)}
    x, weights = randn(rows, 48), {name: weight(*shape, kind=kind) for name, shape in shapes.items()}
    weights |= {name: adapted(weights[name], x.dtype) for name in targets.split()}
    assert_both_paths_agree(lambda: ff.feed_forward(x, **weights, activation="silu"), "hidden_forward")


def test_widening_is_exact_for_every_number():
    data = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FP8)[None]
    numbers = ~data.float().isnan()
    widened = Quantized(data, torch.full((1, 1), 3.0, device=DEVICE), BF16).widen(torch.float32)
    assert torch.equal(widened[numbers], 3 * data.float()[numbers])


@pytest.mark.parametrize("kind", FORMATS)
def test_pytorch_multiplies_a_large_weight_in_parts(kind):
    x, w, bias = randn(2, 3, 1024), weight(600, 1024, kind=kind), randn(600)
    with ff.backend("torch"):
        torch.testing.assert_close(ff.linear(x, w, bias), (seen_by(w, x) @ exact(w).T + bias).float())


def test_pytorch_rounds_a_block_as_the_kernels_do():
    x, w_in, w_gate = randn(2, 9, 48), weight(272, 48, kind=FP8), weight(272, 48, kind=FP8)
    w_out = weight(48, 272, kind=FP8)
    assert_both_paths_agree(lambda: ff.feed_forward(x, w_in, w_out, w_gate=w_gate, activation="relu"), "product")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("tokens", "packed"), [(3, True), (40, False), (200, True)])
def test_experts(tokens, packed, kind):
    x, (routing, indices) = randn(tokens, 32), torch.rand(tokens, 3, device=DEVICE).topk(2)
    indices[0, 0] = -1
    options = {"packed_gate": True} if packed else {"w_gate": weight(3, 144, 32, kind=kind)}
    w_in, w_out = weight(3, 288 if packed else 144, 32, kind=kind), weight(3, 32, 144, kind=kind)
    assert_both_paths_agree(lambda: ff.experts(x, indices, routing, w_in, w_out, **options), "hidden_forward")
    if kind == torch.int8:
        doubles = options if packed else {"w_gate": exact(options["w_gate"])}
        expected = textbook.experts(x.bfloat16().double(), indices, routing, exact(w_in), exact(w_out), **doubles)
        assert_rounded(ff.experts(x.bfloat16(), indices, routing, w_in, w_out, **options), expected)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_outliers_do_not_saturate_and_infinities_show(backend):
    x, w = randn(4, 32, dtype=BF16), weight(16, 32, kind=FP8)
    x[0, 3], x[1, 3], x[2, 3] = 1e30, torch.inf, torch.nan
    with ff.backend(backend):
        out = ff.linear(x, w)
    torch.testing.assert_close(out[0].double(), 1e30 * exact(w)[:, 3], rtol=2e-2, atol=0)
    assert not out[1:3].isfinite().any() and out[3].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"return_sum": True, "norm": "rms"}, {"also_as": BF16}])
def test_the_norm_writes_what_a_pass_of_its_own_would(options):
    inputs = randn(2, 5, 100, dtype=BF16), randn(2, 5, 100), randn(100), randn(100)
    with on_kernels() as launches:
        results = ff.add_norm(*inputs, **options, for_fp8=True)
    assert names(launches) == ["norm_forward"]
    expected = ff.add_norm(*inputs, **options)
    for result, plain in zip(results, expected, strict=True) if options else [(results, expected)]:
        if type(result) is Quantized:
            assert result.dtype == plain.dtype and torch.equal(exact(result), exact(quantize(plain)))
        else:
            assert torch.equal(result, plain)
    assert type(results[-("also_as" in options)] if options else results) is Quantized


def test_without_fp8_tensor_cores_pytorch_runs():
    x, w = randn(3, 32, dtype=BF16), weight(16, 32, kind=FP8)
    with pretend(Target.of(80)), ff.record_paths() as paths, record_launches() as launches:
        assert_rounded(ff.linear(x, w), seen_by(w, x) @ exact(w).T)
    assert paths == [("linear", "torch", "sm_80 has no FP8 tensor cores")] and not launches


@pytest.mark.parametrize("kind", FORMATS)
def test_bad_and_empty_calls(kind):
    w_in, w_out = weight(16, 32, kind=kind), weight(32, 16, kind=kind)
    assert ff.feed_forward(randn(2, 0, 32), w_in, w_out).shape == (2, 0, 32)
    with pytest.raises(ValueError, match=r"weight must have shape \[16, 31\]"):
        ff.linear(randn(2, 31), w_in)
    with pytest.raises(ValueError, match="quantised alike"):
        ff.feed_forward(randn(2, 32), w_in, randn(32, 16))
    for out in ff.linear(randn(2, 32, grad=True), w_in), ff.feed_forward(randn(2, 32, grad=True), w_in, w_out):
        with pytest.raises(NotImplementedError, match="quantised weight cannot be trained"):
            out.sum().backward()
