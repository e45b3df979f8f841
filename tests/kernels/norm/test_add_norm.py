from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer.kernels.norm.api import MAX_WIDTH
from fusedformer.kernels.norm.pytorch import Options
from support.judge import DEVICE, DTYPES, assert_accurate, check, on_kernels, randn

NAMES = ("x", "residual", "weight", "bias", "x_bias")
BF16, FP32 = torch.bfloat16, torch.float32


def textbook(x, residual=None, weight=None, bias=None, x_bias=None, *, keep=1, norm="layer", eps=1e-5, **returns):
    """The unfused code, whose norm works in float32 as PyTorch's does. `keep` is dropout's scaled mask."""
    s = x if x_bias is None else (x + x_bias).to(x.dtype)
    s = (s * keep).to(x.dtype)
    s = s if residual is None else residual + s
    exact = x.dtype == torch.float64
    y = s if exact else s.float()
    if norm == "layer":
        y = F.layer_norm(y, y.shape[-1:], eps=eps)
    else:
        y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * (weight.to(y.dtype) + returns.get("weight_offset", 0))
    y = y if bias is None else y + bias
    results = [y if exact else y.to(returns.get("out_dtype") or s.dtype)]
    results += [s] if returns.get("return_sum") else []
    if also_as := returns.get("also_as"):
        results.append(results[0] if exact or also_as == results[0].dtype else y.to(also_as))
    return tuple(results)


def tensors(*shape, dtype=FP32, names=NAMES, grads=NAMES, **dtypes):
    return {
        name: randn(*(shape if name in NAMES[:2] else shape[-1:]), dtype=dtypes.get(name, dtype), grad=name in grads)
        for name in names
    }


def seeded(function, *args, **kwargs):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return function(*args, **kwargs)


def dropout_mask(shape, p):
    with on_kernels():
        return ff.add_norm(torch.ones(shape, device=DEVICE), dropout_p=p, return_sum=True)[1]


def check_add_norm(inputs, dropout_p=0.0, **options):
    keep = seeded(dropout_mask, inputs["x"].shape, dropout_p) if dropout_p else 1
    fused = partial(seeded, ff.add_norm, dropout_p=dropout_p, **options)
    check(fused, partial(textbook, keep=keep, **options), ["norm_forward"], **inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm", "return_sum"), [("layer", False), ("rms", True)])
def test_every_input_at_once(dtype, norm, return_sum):
    check_add_norm(tensors(2, 21, 768, dtype=dtype), 0.25, norm=norm, return_sum=return_sum)


@pytest.mark.parametrize("width", [96, MAX_WIDTH])
def test_a_weight_offset_is_added_in_float32(width):
    inputs = tensors(3, width, dtype=BF16, names=NAMES[:3])
    check_add_norm(inputs, norm="rms", weight_offset=1.0)
    x, small = inputs["x"], torch.full_like(inputs["weight"], 2**-10)  # bfloat16 rounds 1 + 2**-10 to 1.
    for path in on_kernels(), ff.backend("torch"):
        with path:
            plain, y = ff.add_norm(x, out_dtype=FP32), ff.add_norm(x, None, small, weight_offset=1, out_dtype=FP32)
        torch.testing.assert_close(y, plain * (1 + 2**-10))
    with pytest.raises(ValueError, match="weight_offset needs a weight"):
        ff.add_norm(x, weight_offset=1)


@pytest.mark.parametrize("width", [1, 3, 100, 1025, MAX_WIDTH])
def test_widths(width):
    check_add_norm(tensors(3, width), return_sum=True)


@pytest.mark.parametrize("options", [{"also_as": BF16}, {"out_dtype": BF16, "return_sum": True}, {"also_as": FP32}])
def test_the_dtypes_of_autocast(options):
    check_add_norm(tensors(9, 96, x=BF16), 0.1, **options)


LAYOUTS = {
    "contiguous": lambda t: t,
    "sliced": lambda t: torch.cat([t, t], -1)[..., t.shape[-1] :],
    "every other": lambda t: torch.stack([t, t], -1)[..., 1],
    "reversed axes": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "offset by one": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand_as(t),
}


@settings(max_examples=40 if DEVICE == "cpu" else 15)
@given(st.data())
def test_any_combination(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    shape = draw((), (1,), (19,), (3, 5)) + (draw(8, 33, 64, 200),)
    names = ["x", *(name for name in NAMES[1:] if draw(True, False))]
    half = draw(*DTYPES)
    dtypes = {name: draw(half, FP32) for name in names}
    inputs = {
        name: LAYOUTS[draw(*LAYOUTS)](tensor).requires_grad_(draw(True, False))
        for name, tensor in tensors(*shape, names=names, grads=(), **dtypes).items()
    }
    options = {"norm": draw("layer", "rms"), "eps": draw(1e-5, 0.1), "also_as": draw(None, half)}
    has_own_sum = "residual" in names and inputs["residual"].requires_grad
    check_add_norm(inputs, draw(0.0, 0.3), return_sum=has_own_sum and draw(True, False), **options)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_the_upstream_gradient_and_the_saved_tensors(layout):
    inputs, upstream = tensors(3, 4, 24), layout(randn(3, 4, 24))
    saved_layout = LAYOUTS["every other"]
    with on_kernels("norm_backward"):
        expected = torch.autograd.grad(ff.add_norm(**inputs), list(inputs.values()), upstream.contiguous())
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_layout(t.detach()), lambda t: t):
            y = ff.add_norm(**inputs)
        torch.testing.assert_close(torch.autograd.grad(y, list(inputs.values()), upstream), expected)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (1, 2), (0, 2)])
def test_a_loss_on_some_of_the_outputs(used):
    def some(function, **inputs):
        results = function(**inputs, return_sum=True, also_as=torch.float16)
        return tuple(results[index] for index in used)

    check(partial(some, ff.add_norm), partial(some, textbook), ["norm_backward"], **tensors(7, 40))


@pytest.mark.parametrize("name", NAMES)
def test_frozen_inputs_cost_nothing(name):
    inputs = tensors(6, 32, grads=[name])
    with on_kernels() as launches:
        check_add_norm(inputs)
    assert [launch.name for launch in launches].count("sum_partials") == (name not in ("x", "residual"))
    backward = next(launch for launch in launches if launch.name == "norm_backward")
    arguments = dict(zip(backward.kernel.arg_names, backward.args, strict=True))
    written = [arguments["dx_out"], arguments["d_residual_out"], *arguments["d_parameters"]]
    assert [tensor is not None for tensor in written] == [each == name for each in NAMES]


def test_one_tensor_of_rows_is_saved_and_none_is_written_for_inference():
    inputs, saved = tensors(50, 64), []
    with on_kernels(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        ff.add_norm(**inputs, dropout_p=0.1)
    assert sorted(saved) == [1, 64, 2 * 50, 50 * 64]
    with on_kernels() as launches, torch.no_grad():
        ff.add_norm(**inputs)
    (launch,) = launches
    (outputs,) = [arg for arg in launch.args if hasattr(arg, "stats")]
    assert [name for name, tensor in outputs._asdict().items() if tensor is not None] == ["y"]


@pytest.mark.parametrize("value", [0.0, 0.1, 1000.1, -3e6])
def test_a_constant_row_gives_the_bias(value):
    x, bias = torch.full((3, 768), value, device=DEVICE, requires_grad=True), randn(768)
    with on_kernels():
        y = ff.add_norm(x, None, randn(768), bias, eps=1e-12)
        y.backward(torch.randn_like(y))
    assert torch.equal(y, bias.expand_as(y)) and x.grad.isfinite().all()


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize(("dtype", "scale"), [(FP32, 1e-12), (FP32, 1e12), (torch.float16, 1e4)])
def test_badly_scaled_rows(norm, dtype, scale):
    x = (randn(6, 200) * scale).to(dtype).requires_grad_()
    check_add_norm({"x": x} | tensors(200, dtype=dtype, names=["weight"]), norm=norm)


def test_rows_far_from_zero():
    check_add_norm({"x": (randn(16, 200) + 1e4).requires_grad_()})


def test_nan_stays_in_its_row():
    x = randn(4, 24)
    x[1, 3] = torch.nan
    with on_kernels():
        assert ff.add_norm(x).isnan().sum(1).tolist() == [0, 24, 0, 0]


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8)])
def test_no_rows(shape):
    inputs = tensors(*shape)
    with ff.backend("triton"):
        y = ff.add_norm(**inputs)
        y.sum().backward()
    assert y.shape == inputs["x"].grad.shape == shape
    assert all(inputs[name].grad.tolist() == [0] * 8 for name in NAMES[2:])


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
def test_offsets_past_32_bits(strides):
    view = torch.empty(2**31 + 8, dtype=torch.float16, device=DEVICE).as_strided((3, 3), strides)
    dense = randn(3, 3, dtype=torch.float16, grad=True)
    view.copy_(dense.detach()).requires_grad_()

    def results(function, x):  # the view is also the residual, the saved sum and an upstream gradient
        return *function(x, x), *torch.autograd.grad(function(x), x, x.detach().T)

    with on_kernels():
        fused = results(lambda *inputs: (ff.add_norm(*inputs),), view)
    for triple in zip(fused, results(textbook, dense), results(textbook, dense.double()), strict=True):
        assert_accurate(*triple)


def test_dropout_is_fresh_seeded_and_even():
    first, again = (seeded(dropout_mask, (64, 512), 0.3) for _ in range(2))
    second = dropout_mask((64, 512), 0.3)
    assert torch.equal(first, again) and not torch.equal(first, second)
    torch.testing.assert_close(first.unique().cpu(), torch.tensor([0, 1 / 0.7]))
    kept = (first > 0).float()
    assert abs(kept.mean() - 0.7) < 0.01
    assert torch.corrcoef(kept).fill_diagonal_(0).abs().max() < 0.2  # rows are independent
    assert not dropout_mask((4, 64), 1.0).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def gradients(wrap):
        inputs = seeded(tensors, 5, 32, names=NAMES[:3])
        with on_kernels():
            seeded(wrap, partial(ff.add_norm, dropout_p=0.5), *inputs.values()).square().sum().backward()
        return [tensor.grad for tensor in inputs.values()]

    plain = gradients(lambda function, *args: function(*args))
    assert all(map(torch.equal, gradients(partial(checkpoint, use_reentrant=reentrant)), plain))


@pytest.mark.parametrize("options", [{}, {"return_sum": True, "also_as": BF16, "dropout_p": 0.2, "eps": 0.01}])
def test_torch_compile_with_dynamic_shapes(options):
    compiled = torch.compile(partial(ff.add_norm, **options), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 12):
        keep = seeded(dropout_mask, (rows, 24), 0.2) if options else 1
        check(partial(seeded, compiled), partial(textbook, keep=keep, **options), **tensors(rows, 24))


def test_torch_compile_with_one_tensor_passed_twice():
    compiled = torch.compile(lambda x, p: ff.add_norm(x, x, p, p), fullgraph=True, backend="aot_eager")
    check(compiled, lambda x, p: textbook(x, x, p, p), x=randn(3, 24, grad=True), p=randn(24, grad=True))


def test_the_operators_pass_opcheck():
    x, weight, no_dropout = randn(4, 16), randn(16), (0.0, None)
    y, total, stats = torch.zeros_like(x), torch.zeros_like(x), x.new_zeros(4, 2)
    options = Options(1e-5, True, True, FP32, FP32, None, weight_offset=1.0)
    forward = (x, x.clone(), weight, None, None, y, None, total, stats, *no_dropout, *options)
    torch.library.opcheck(torch.ops.fusedformer.add_norm_forward, forward)
    backward = (x, None, None, total, stats, weight, y, None, weight.clone(), None, None, *no_dropout, *options)
    torch.library.opcheck(torch.ops.fusedformer.add_norm_backward, backward)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("norm", "stock"), [("layer", F.layer_norm), ("rms", F.rms_norm)])
def test_results_have_the_dtype_that_pytorch_gives(autocast, backend, norm, stock):
    x = randn(3, 16, dtype=BF16)
    with torch.autocast(DEVICE, BF16, enabled=autocast), ff.backend(backend):
        for residual in (x, x.float()):
            y, s = ff.add_norm(x, residual, norm=norm, return_sum=True)
            assert (y.dtype, s.dtype) == (stock(x + residual, [16]).dtype, residual.dtype)


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize(
    ("width", "dtypes", "reason"),
    [(MAX_WIDTH + 1, {"x": BF16}, "widths 1 to"), (8, {"dtype": torch.float64}, "float64")],
)
def test_pytorch_takes_over_visibly(norm, width, dtypes, reason):
    inputs, options = tensors(3, width, **dtypes), {"norm": norm, "return_sum": True, "out_dtype": dtypes.get("x")}
    with ff.record_paths() as paths:
        results = ff.add_norm(**inputs, **options)
    assert [(path.backend, reason in path.reason) for path in paths] == [("torch", True)]
    exact = textbook(**{name: tensor.double() for name, tensor in inputs.items()}, **options)
    for triple in zip(results, textbook(**inputs, **options), exact, strict=True):
        assert_accurate(*triple)
    with ff.backend("triton"), pytest.raises(RuntimeError, match=reason):
        ff.add_norm(**inputs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.ones(2, 8, dtype=torch.int32)),
        ("x", torch.tensor(1.0)),
        ("residual", torch.ones(1, 8)),
        ("weight", torch.ones(7)),
        ("bias", torch.ones(8, device="meta")),
        ("x_bias", [0.0] * 8),
        ("dropout_p", 1.5),
        ("eps", -1.0),
        ("norm", "batch"),
        ("also_as", torch.int8),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        ff.add_norm(**{"x": torch.ones(2, 8), name: value})


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width", "dtype"), [(70_001, 768, BF16), (70_001, 768, FP32), (9001, 4096, BF16)])
def test_large_inputs_give_the_same_right_bits_every_time(rows, width, dtype):
    inputs = tensors(rows, width, dtype=dtype, x=BF16)
    check_add_norm(inputs, 0.1)
    upstream = randn(rows, width, dtype=dtype)

    def run():
        y = seeded(ff.add_norm, **inputs, dropout_p=0.1)
        return y, *torch.autograd.grad(y, list(inputs.values()), upstream)

    with on_kernels("sum_partials"):
        first = run()
    assert all(all(map(torch.equal, run(), first)) for _ in range(100))


@pytest.mark.gpu
def test_more_than_2_31_elements():
    x = torch.randn(2**21 + 5, 1024, device=DEVICE, dtype=BF16, requires_grad=True)
    tail = x[-5:].detach().requires_grad_()
    with on_kernels():
        y, expected = ff.add_norm(x), ff.add_norm(tail)
        assert torch.equal(y[-5:], expected)
        y.backward(x.detach())
        expected.backward(tail.detach())
    assert torch.equal(x.grad[-5:], tail.grad)


@pytest.mark.gpu
def test_a_cuda_graph_draws_new_dropout_on_each_replay():
    dropout_mask((64, 512), 0.3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = dropout_mask((64, 512), 0.3)
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert not torch.equal(mask, first) and abs(mask.mean() - 1) < 0.02
