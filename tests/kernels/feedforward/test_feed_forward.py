from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedformer as ff
from fusedformer.benchmarks.tuning import feedforward as tuning
from fusedformer.kernels.runtime.launch import record_launches
from support import feedforward as textbook
from support.feedforward import ACTIVATIONS, assert_equal, dense_inputs, every_tile, relaid, results
from support.judge import DEVICE, DTYPES, assert_accurate, check, on_kernels, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KERNELS = ("hidden_forward", "hidden_backward")


def holds(inputs, kernels=KERNELS, **options):
    check(ff.feed_forward, textbook.feed_forward, kernels, **inputs, **options)


def seeded(function, *args, **kwargs):
    torch.manual_seed(7)
    return function(*args, **kwargs)


def kept_share(tokens, hidden, p, dtype=FP16):
    """Dropout's scaled mask, read through a block that passes its hidden layer on."""
    x, eye = torch.zeros(tokens, hidden, dtype=dtype, device=DEVICE), torch.eye(hidden, dtype=dtype, device=DEVICE)
    with on_kernels("hidden_forward"):
        return ff.feed_forward(x, eye, eye, b_in=eye.sum(0), activation="relu", dropout_p=p)


def holds_with_dropout(inputs, p=0.5, **options):
    kept = seeded(kept_share, len(inputs["x"]), len(inputs["w_in"]), p) != 0
    ours = partial(seeded, ff.feed_forward, dropout_p=p)
    check(ours, partial(textbook.feed_forward, kept=kept.double() / (1 - p)), KERNELS, **inputs, **options)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_slope_over_the_whole_range(activation, dtype):
    values = torch.cat([torch.linspace(-9, 9, 1008), torch.tensor([0, 1e-4, 20, 90, 3e3, 1e4, 3e4, 6e4]).repeat(2)])
    values[-8:] *= -1
    if activation == "relu2":  # Beyond this, the dtype cannot hold the square.
        values = values.clamp(max=0.99 * torch.finfo(dtype).max ** 0.5)
    x, eye = values.view(32, 32).to(DEVICE, dtype).requires_grad_(), torch.eye(32, dtype=dtype, device=DEVICE)
    with on_kernels(*KERNELS):
        y = ff.feed_forward(x, eye, eye, activation=activation)
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y))
    exact = ACTIVATIONS[activation](wide := x.detach().double().requires_grad_())
    eps = torch.finfo(dtype).eps * (8 if dtype == FP32 else 1)
    torch.testing.assert_close(y.double(), exact, rtol=eps, atol=eps if dtype == FP32 else eps / 64)
    torch.testing.assert_close(slope.double(), torch.autograd.grad(exact.sum(), wide)[0], rtol=eps, atol=eps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_row(activation):
    inputs = dense_inputs(tokens=4, grad=False)
    inputs["x"][2, 5] = torch.nan
    with on_kernels():
        out = ff.feed_forward(**inputs, activation=activation)
    assert out.isnan().sum(1).tolist() == [0, 0, 32, 0]


@settings(max_examples=12)
@given(
    tokens=st.sampled_from([1, 17, 33, 70]),
    width=st.sampled_from([1, 7, 16, 80]),
    hidden=st.sampled_from([1, 19, 48, 80]),
    dtype=st.sampled_from(DTYPES),
    gated=st.booleans(),
    biased=st.booleans(),
    activation=st.sampled_from(["gelu", "gelu_tanh", "silu"]),
    layouts=st.lists(st.sampled_from(["plain", "flipped", "half", "spaced", "offset"]), min_size=7, max_size=7),
)
def test_any_shape_layout_and_feature(activation, layouts, **sizes):
    inputs = seeded(dense_inputs, **sizes)
    holds(
        {name: relaid(x, layout) for (name, x), layout in zip(inputs.items(), layouts, strict=False)},
        activation=activation,
    )


@pytest.mark.parametrize(
    ("tile", "gated", "layout"),
    [
        (tuning.PLAIN[0], False, "plain"),
        (tuning.PLAIN[0], False, "flipped"),
        (tuning.PAIRED._replace(parts=8, ahead=2, prefetch=True)._asdict(), True, "half"),
        (tuning.PAIRED._replace(parts=4, sum_by_dot=True)._asdict(), True, "plain"),
        (tuning.GATED[-1], True, "flipped"),
        (tuning.PAIRED._replace(tma_load=False, tma_store=False, group_m=2)._asdict(), False, "flipped"),
        ({"fused": False}, True, "plain"),
    ],
)
def test_each_kind_of_tile_with_ragged_edges_and_dropout(tile, gated, layout):
    inputs = dense_inputs(272 if layout == "flipped" else 261, 80, 272, gated=gated)
    with every_tile(tile), record_launches() as launches:
        holds_with_dropout({name: relaid(x, layout) for name, x in inputs.items()})
    products = [launch for launch in launches if launch.name in KERNELS]
    assert all(hasattr(launch.args[0], "block_shape") == tile.get("tma_load", False) for launch in products)


@pytest.mark.parametrize("activation", ["silu", "quick_gelu"])
def test_a_flattened_loop_saves_the_input_of_a_sigmoid_activation(activation):
    with every_tile(tuning.WIDE._asdict(), "saving"), record_launches() as launches:
        holds(dense_inputs(133, 80, 272, BF16), activation=activation)
    assert any(launch.name == "hidden_forward" and launch.args[-1].flatten for launch in launches)


@pytest.mark.parametrize("hidden", [48, 19])  # the second runs the epilogue alone, in place
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_dropout_is_saved_with_each_activation(activation, gated, hidden):
    holds_with_dropout(dense_inputs(20, 16, hidden, BF16, gated), activation=activation)


@pytest.mark.parametrize(("hidden", "frozen"), [(48, ""), (19, ""), (48, "w_out")])
def test_keeping_the_slope(hidden, frozen):
    inputs = {name: x.requires_grad_(name != frozen) for name, x in dense_inputs(20, 16, hidden).items()}
    with every_tile({"slope": True}):
        assert saved_shapes(inputs).count((20, hidden)) == (1 if frozen else 2)
        holds(inputs)
        holds_with_dropout(inputs)


def test_swiglu_has_its_gradients_at_every_gate():
    gates = torch.cat(
        [torch.linspace(-9, 9, 245), torch.tensor([0, -0.0, 1e-30, -1e-12, 20, -20, 90, -90, 1e4, -1e4, 0])]
    )
    inputs = dense_inputs(1, 16, 256, BF16, gated=True, grad=False)
    inputs |= {"x": inputs["x"] * 0, "b_gate": gates.to(DEVICE, BF16), "w_out": torch.ones_like(inputs["w_out"])}
    inputs["b_in"][-1] = 0.0
    slopes = []
    for function, dtype in (ff.feed_forward, BF16), (textbook.feed_forward, torch.float64):
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
        with on_kernels(*KERNELS) if dtype == BF16 else nullcontext():
            out = function(**leaves, activation="silu")[0, 0]
            slopes.append(torch.stack(torch.autograd.grad(out, [leaves["b_in"], leaves["b_gate"]])).double())
    torch.testing.assert_close(*slopes, rtol=torch.finfo(BF16).eps, atol=1e-6)


@pytest.mark.parametrize("layout", ["flipped", "half"])
@pytest.mark.counts_calls
def test_views_of_weights_are_read_in_place(layout):
    inputs = {name: relaid(x, layout) for name, x in dense_inputs(16, gated=True).items()}
    with on_kernels(*KERNELS) as launches:
        d_w_in = results(ff.feed_forward, inputs)[2]
    forward, backward = launches[:2]
    read = [operand.data.data_ptr() for operand in (*forward.args[1:3], backward.args[1])]
    assert read == [inputs[name].data_ptr() for name in ("w_in", "w_gate", "w_out")]
    assert d_w_in.stride() == inputs["w_in"].stride()


@pytest.mark.parametrize("shape", [(32,), (2, 3, 32)])
def test_leading_dimensions(shape):
    holds(dense_inputs() | {"x": randn(*shape, dtype=FP16, grad=True)})


def test_any_layout_of_the_upstream_gradient():
    inputs = dense_inputs(16)
    with on_kernels(*KERNELS):
        out = ff.feed_forward(**inputs)
        ones = torch.ones_like(out)
        first, *others = (
            torch.autograd.grad(out, list(inputs.values()), upstream, retain_graph=True)
            for upstream in (ones, ones[:1, :1].expand_as(out), relaid(ones, "flipped"))
        )
    for other in others:
        assert_equal(other, first)


@pytest.mark.parametrize(
    ("wanted", "steps"),
    [("x", 3), ("w_in", 2), ("w_gate", 2), ("b_in", 2), ("b_gate", 2), ("w_out", 1), ("b_out", 0)],
)
@pytest.mark.counts_calls
def test_frozen_inputs_cost_nothing(wanted, steps):
    inputs = dense_inputs(5, gated=True, grad=False)
    inputs[wanted].requires_grad_()
    holds(inputs, ["hidden_forward"])
    with on_kernels():
        out = ff.feed_forward(**inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as ran, record_launches() as launches:
        out.backward(out.detach())
    assert len(launches) + sum(event.name in ("aten::mm", "aten::addmm") for event in ran.events()) == steps


def saved_shapes(inputs, **options):
    saved = []
    with on_kernels(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        ff.feed_forward(**inputs, **options, dropout_p=0.1)
    return saved


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_more_is_saved_than_the_pre_activation(activation, gated):
    assert saved_shapes(dense_inputs(5, dtype=BF16, gated=gated), activation=activation).count((5, 48)) == 1 + gated


@pytest.mark.parametrize("sizes", [(0, 32, 48), (4, 0, 48), (4, 32, 0)])
def test_empty(sizes):
    inputs = dense_inputs(*sizes)
    with ff.backend("triton"):
        assert_equal(results(ff.feed_forward, inputs), results(textbook.feed_forward, inputs))


@pytest.mark.parametrize("name", ["x", "w_in", "w_out"])
@pytest.mark.parametrize("flipped", [False, True])
def test_offsets_past_32_bits(name, flipped):
    inputs = dense_inputs(16, 16, 16)
    strides = (1, 2**27 + 2**24) if flipped else (2**27 + 2**24, 1)
    view = torch.empty(16 * max(strides), dtype=FP16, device=DEVICE).as_strided((16, 16), strides)
    view.copy_(inputs[name].detach()).requires_grad_()
    holds(inputs | {name: view})


def test_dropout_is_fresh_seeded_and_even():
    first, again, fresh = (
        seeded(kept_share, 64, 128, 0.25),
        seeded(kept_share, 64, 128, 0.25),
        kept_share(64, 128, 0.25),
    )
    assert torch.equal(first, again) and not torch.equal(first, fresh)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3], rel=1e-3)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert len(first.unique(dim=0)) == 64 and len(first.T.unique(dim=0)) == 128
    assert not kept_share(4, 16, 1.0).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_replays_under_checkpointing(reentrant):
    inputs = dense_inputs(5)
    x = inputs.pop("x")
    block, grads = partial(ff.feed_forward, **inputs, dropout_p=0.5), []
    for function in (block, partial(checkpoint, block, use_reentrant=reentrant)):
        with on_kernels(*KERNELS):
            seeded(function, x).sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert torch.equal(*grads)


def test_autocast():
    inputs = dense_inputs(5, dtype=FP32, gated=True)
    exact = results(textbook.feed_forward, {name: x.detach().double().requires_grad_() for name, x in inputs.items()})
    with on_kernels(*KERNELS), torch.autocast(DEVICE, BF16):
        ours, theirs = results(ff.feed_forward, inputs), results(textbook.feed_forward, inputs)
    for three in zip(ours, theirs, exact, strict=True):
        assert_accurate(*three, factor=3)


@pytest.mark.parametrize(("dtype", "dropout_p"), [(FP16, 0.5), (FP32, 0.0)])
def test_compiles_whole_with_dynamic_lengths(dtype, dropout_p):
    def twice(x, **parameters):
        return ff.feed_forward(ff.feed_forward(x, **parameters), **parameters, dropout_p=dropout_p)

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(5, "default"), (9, "fail_on_recompile")]:
        inputs = dense_inputs(tokens, dtype=dtype, gated=dtype == FP16)
        with on_kernels(*KERNELS), torch.compiler.set_stance(stance):
            ours = seeded(results, compiled, inputs)
        with on_kernels(*KERNELS):
            assert_equal(ours, seeded(results, twice, inputs))


def test_a_weight_used_twice_gets_both_gradients_when_compiled():
    def tied(x, w_in):
        return ff.feed_forward(x, w_in, w_in)

    inputs = {name: x for name, x in dense_inputs(5, 16, 16).items() if name in ("x", "w_in")}
    with on_kernels(*KERNELS):
        assert_equal(results(torch.compile(tied, fullgraph=True, backend="aot_eager"), inputs), results(tied, inputs))


def variant(arg):
    """What Triton specializes on."""
    if isinstance(arg, tuple):
        return tuple(map(variant, arg))
    if isinstance(arg, int):
        return arg == 1, arg % 16 == 0
    return type(arg) if torch.is_tensor(arg) or hasattr(arg, "block_shape") else arg


def test_new_lengths_need_few_variants():
    inputs = dense_inputs()
    with on_kernels(), record_launches(execute=False) as launches:
        for tokens in [*range(1, 300), 1000, 2049, 4000]:
            results(ff.feed_forward, inputs | {"x": inputs["x"].new_zeros(tokens, 32).requires_grad_()})
    # Both kernels end with m, n, k and the settings, and Triton is told to ignore m.
    products = [launch for launch in launches if launch.name in KERNELS]
    assert len({(launch.name, variant(launch.args[:-4]), variant(launch.args[-3:])) for launch in products}) <= 8


@pytest.mark.parametrize("gated", [False, True])
def test_pytorch_path(gated):
    inputs = dense_inputs(dtype=torch.float64, gated=gated)
    with ff.record_paths() as paths:
        assert_equal(results(ff.feed_forward, inputs), results(textbook.feed_forward, inputs))
    assert [path.backend for path in paths] == ["torch"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be"),
        ({"x": torch.zeros(3, 32, dtype=torch.int64)}, TypeError, "x must be a floating"),
        ({"w_in": randn(48, 31, dtype=FP16)}, ValueError, r"w_in must have shape \[48, 32\]"),
        ({"w_out": randn(48, dtype=FP16)}, ValueError, "w_out must have 2 dimensions"),
        ({"b_in": randn(48)}, TypeError, "b_in must be torch.float16"),
        ({"b_out": torch.zeros(32, dtype=FP16, device="meta")}, ValueError, "b_out must be on"),
        ({"b_gate": randn(48, dtype=FP16)}, ValueError, "b_gate needs w_gate"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ff.feed_forward(**dense_inputs() | change)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "gated"),
    [
        ((11611, 768, 3072), BF16, False),
        ((16384, 2048, 5632), BF16, True),
        ((700, 768, 3072), FP16, False),
        ((16384, 768, 3072), FP32, False),
        ((3001, 1024, 2816), FP32, True),
    ],
)
def test_large_and_repeatable(sizes, dtype, gated):
    inputs, activation = dense_inputs(*sizes, dtype=dtype, gated=gated), "silu" if gated else "gelu"
    holds(inputs, activation=activation)
    holds({name: x.detach() for name, x in inputs.items()}, ["hidden_forward"], activation=activation)
    with on_kernels(*KERNELS):
        first = results(ff.feed_forward, inputs, activation=activation)
    with ff.backend("triton"):  # a record of the launches would keep every result alive
        for _ in range(100):
            assert all(map(torch.equal, results(ff.feed_forward, inputs, activation=activation), first))


@pytest.mark.gpu
def test_large_with_dropout():
    holds_with_dropout(dense_inputs(11611, 768, 3072, BF16), p=0.1)


@pytest.mark.gpu
def test_more_than_2_31_hidden_elements():
    inputs = dense_inputs(2**19 + 130, 64, 4096, BF16, grad=False)
    with on_kernels(*KERNELS):
        tails = []
        for x in (inputs["x"], inputs["x"][-4096:]):
            x = x.detach().requires_grad_()
            out = ff.feed_forward(**inputs | {"x": x})
            tails.append((out[-4096:], torch.autograd.grad(out, x, x.detach())[0][-4096:]))
    torch.testing.assert_close(*tails, rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_a_cuda_graph_draws_fresh_dropout():
    kept_share(64, 128, 0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kept = kept_share(64, 128, 0.5)
    graph.replay()
    first = kept.clone()
    graph.replay()
    assert (first != kept).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_a_frozen_block_leaves_a_selective_checkpoints_products_alone():
    x, w, gain = randn(3, 8), randn(8, 8), randn(3, 8, grad=True)
    frozen = torch.no_grad()(partial(ff.feed_forward, x, w, w))
    keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with ff.backend("torch"):
        checkpoint(lambda: frozen() * gain, use_reentrant=False, context_fn=keep_products).sum().backward()
        assert torch.equal(gain.grad, frozen())


@pytest.mark.parametrize("gated", [False, True])
def test_the_transposed_tile_sums_the_biases_gradients(gated):
    tile = tuning.PAIRED._replace(warps=8, parts=4, ahead=4)._asdict()
    with every_tile(tile, "backward"), on_kernels() as launches:
        check(ff.feed_forward, textbook.feed_forward, KERNELS, **dense_inputs(150, 32, 144, torch.bfloat16, gated))
    assert [x.args[-1].swapped for x in launches if x.name == "hidden_backward"] == [True]
