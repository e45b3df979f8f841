import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from fusedformer.benchmarks.tuning import feedforward as tuning
from fusedformer.kernels.moe.routing import plan_routes
from support import feedforward as textbook
from support.feedforward import assert_equal, every_tile, expert_inputs, packed, relaid, results
from support.judge import DEVICE, DTYPES, check, on_kernels

KERNELS = ("route", "permute_rows", "hidden_forward", "product", "combine_rows")


def holds(inputs, **options):
    check(ff.experts, textbook.experts, KERNELS, **inputs, **options)


@pytest.mark.parametrize(("length", "count"), [(1, 5), (40, 3), (256, 3), (2100, 2), (3, 70), (8300, 130)])
def test_routes_sort_every_choice_once(length, count):
    indices, weights = torch.randint(-1, count + 1, (length, 2), device=DEVICE), torch.rand(length, 2, device=DEVICE)
    with on_kernels("route"):
        starts, owners, tokens, row_weights, rows, _ = plan_routes(indices, weights, count)
    named = (indices >= 0) & (indices < count)
    assert starts[0] == 0 and starts[-1] <= len(tokens) and not (starts % 16).any()
    assert (rows[~named] == -1).all() and torch.equal(row_weights[rows[named]], weights[named])
    assert torch.equal(tokens[rows[named]].long(), named.nonzero()[:, 0])
    for expert, (start, end) in enumerate(zip(starts.tolist(), starts[1:].tolist(), strict=False)):
        mine = (indices == expert).nonzero()[:, 0].tolist()
        assert rows[indices == expert].tolist() == list(range(start, start + len(mine)))
        assert tokens[start:end].tolist() == mine + [-1] * (end - start - len(mine))
        assert (owners[start:end] == expert).all() and not row_weights[start + len(mine) : end].any()


@settings(max_examples=5)
@given(
    tokens=st.sampled_from([1, 5, 26]),
    width=st.sampled_from([1, 7, 32]),
    hidden=st.sampled_from([19, 48]),
    dtype=st.sampled_from(DTYPES),
    gated=st.booleans(),
    activation=st.sampled_from(["gelu", "silu"]),
    layouts=st.lists(st.sampled_from(["plain", "flipped", "half", "spaced"]), min_size=6, max_size=6),
)
def test_any_shape_layout_and_feature(activation, layouts, **sizes):
    torch.manual_seed(0)
    inputs = expert_inputs(**sizes)
    holds(
        {name: relaid(x, layout) for (name, x), layout in zip(inputs.items(), layouts, strict=False)},
        activation=activation,
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_idle_experts_repeated_choices_and_stray_indices(dtype):
    indices = torch.tensor([[1, 1], [1, 3], [-1, 1], [4, 2**31 - 1]], dtype=torch.int32, device=DEVICE)
    holds(expert_inputs(4, count=4, hidden=32, dtype=dtype) | {"indices": indices})


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_weights_and_zero_gates_have_their_gradients(dtype):
    inputs = expert_inputs(6, count=2, dtype=dtype)
    with torch.no_grad():
        inputs["weights"][::2, 0], inputs["weights"][1, 1], inputs["w_gate"][0, ::2] = 0.0, -0.5, 0.0
    holds(inputs)


@pytest.mark.parametrize(("tile", "layout"), [({}, "half"), (tuning.PLAIN[0] | {"n": 128}, "flipped")])
def test_large_tiles(tile, layout):
    inputs = expert_inputs(260, count=2, choices=1, hidden=144)
    inputs["indices"][:] = torch.arange(260, device=DEVICE)[:, None] % 3 // 2
    with every_tile(tile, ".product."):
        holds({name: relaid(x, layout) if name.startswith("w_") else x for name, x in inputs.items()})


@pytest.mark.parametrize(
    ("tokens", "tile", "layout", "copies"),
    [(5, {}, "half", 0), (5, {}, "spaced", 1), (140, {}, "plain", 1), (140, {"gather": True}, "plain", 0)],
)
def test_the_first_product_may_read_tokens_where_they_are(tokens, tile, layout, copies):
    inputs = expert_inputs(tokens, count=2, width=80, grad=False)
    inputs["indices"][3, 1] = -1
    with every_tile(tile), on_kernels() as launches:
        check(ff.experts, textbook.experts, ["hidden_forward"], **inputs | {"x": relaid(inputs["x"], layout)})
    assert [launch.name for launch in launches].count("permute_rows") == copies


@pytest.mark.parametrize(("tokens", "hidden", "layout"), [(5, 19, "plain"), (5, 16, "flipped"), (140, 48, "plain")])
def test_a_packed_gate_takes_one_product_for_each_gradient(tokens, hidden, layout):
    inputs = packed(expert_inputs(tokens, count=2, hidden=hidden, dtype=torch.bfloat16))
    with on_kernels() as launches:
        holds(inputs | {"w_in": relaid(inputs["w_in"], layout)}, packed_gate=True)
    assert [launch.name for launch in launches].count("product") == 4


@pytest.mark.parametrize("wanted", ["nothing", "x", "weights", "w_in"])
def test_a_packed_gate_with_frozen_inputs(wanted):
    inputs = {name: x.requires_grad_(name == wanted) for name, x in packed(expert_inputs(3, grad=False)).items()}
    check(ff.experts, textbook.experts, ["hidden_forward"], **inputs, packed_gate=True)


@pytest.mark.parametrize(("wanted", "products"), [("x", 2), ("weights", 0), ("w_gate", 1), ("w_out", 1)])
def test_frozen_inputs_cost_nothing(wanted, products):
    inputs = expert_inputs(2, count=2, hidden=16, grad=False)
    inputs[wanted].requires_grad_()
    with on_kernels() as launches:
        holds(inputs)
    assert [launch.name for launch in launches].count("product") == 1 + products


def test_leading_dimensions_and_float32_routing_weights():
    inputs = expert_inputs(4, hidden=16, grad=False)
    inputs |= {name: inputs[name].view(2, 2, -1) for name in ("x", "indices", "weights")}
    holds(inputs | {"weights": inputs["weights"].float().requires_grad_()})


def test_no_tokens():
    inputs = expert_inputs(0)
    with ff.backend("triton"):
        assert_equal(results(ff.experts, inputs), results(textbook.experts, inputs))


def test_offsets_past_32_bits():
    inputs = expert_inputs(3, choices=3, width=16, hidden=16)
    buffer = torch.empty(2**31 + 2048, dtype=torch.float16, device=DEVICE)
    for place, name in enumerate(["x", "w_in", "w_gate", "w_out"]):
        view = buffer.as_strided(inputs[name].shape, (2**30, *inputs[name].stride()[1:]), 256 * place)
        inputs[name] = view.copy_(inputs[name].detach()).detach()
    holds({name: x.requires_grad_(x.is_floating_point()) for name, x in inputs.items()})


@pytest.mark.parametrize("packed_gate", [False, True])
def test_compiles_whole_with_dynamic_lengths(packed_gate):
    torch.compiler.reset()
    compiled = torch.compile(ff.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(4, "default"), (5, "fail_on_recompile")]:
        inputs = (packed if packed_gate else dict)(expert_inputs(tokens, hidden=16))
        with on_kernels(*KERNELS), torch.compiler.set_stance(stance):
            assert_equal(*(results(each, inputs, packed_gate=packed_gate) for each in (compiled, ff.experts)))


def test_compiles_whole_with_a_fixed_length():
    torch.compiler.reset()
    compiled, inputs = torch.compile(ff.experts, fullgraph=True, backend="aot_eager"), expert_inputs(4, hidden=16)
    with on_kernels(*KERNELS):
        assert_equal(results(compiled, inputs), results(ff.experts, inputs))


@pytest.mark.parametrize("tokens", [0, 4])
@pytest.mark.parametrize("gated", [False, True])
def test_pytorch_path_with_idle_experts_and_stray_choices(tokens, gated):
    inputs = expert_inputs(tokens, count=4, gated=gated, dtype=torch.float64)
    inputs["indices"] = torch.tensor([[1, 1], [1, 3], [-1, 1], [4, 2**31 - 1]], device=DEVICE).int()[:tokens]
    expected = results(textbook.experts, inputs)
    torch.testing.assert_close(results(ff.experts, inputs), expected)
    with torch.no_grad():
        inputs["weights"][3:] = torch.nan
        torch.testing.assert_close(ff.experts(**inputs), expected[0])


def test_pytorch_path():
    inputs = expert_inputs(dtype=torch.float64)
    inputs["indices"][0, 0] = -1
    torch.testing.assert_close(results(ff.experts, inputs), results(textbook.experts, inputs))
    torch.testing.assert_close(
        *(results(each, packed(inputs), packed_gate=True) for each in (ff.experts, textbook.experts))
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.zeros(9, 2)}, TypeError, "indices must be an int32 or int64"),
        ({"indices": torch.zeros(8, 2, dtype=torch.int64)}, ValueError, "indices must have shape"),
        ({"weights": torch.zeros(9, 3)}, ValueError, r"weights must have shape \[9, 2\]"),
        ({"w_in": torch.zeros(48, 32)}, ValueError, "w_in must have 3 dimensions"),
        ({"packed_gate": True}, ValueError, "w_gate must be None"),
        ({"packed_gate": True, "w_gate": None}, ValueError, r"w_out must have shape \[3, 32, 24\]"),
        ({"w_out": torch.zeros(3, 48, 32)}, ValueError, r"w_out must have shape \[3, 32, 48\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ff.experts(**expert_inputs() | change)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.bfloat16), (500, torch.float16), (4099, torch.bfloat16), (1100, torch.float32)]
)
def test_large_repeatable_and_never_waiting_for_the_device(tokens, dtype):
    inputs = expert_inputs(tokens, count=64, choices=8, width=1024, hidden=384, dtype=dtype)
    inputs["indices"][inputs["indices"] == 5] = 6
    holds(inputs)
    holds(packed(inputs), packed_gate=True)
    with on_kernels(*KERNELS):
        first = results(ff.experts, inputs)
    with ff.backend("triton"):  # a record of the launches would keep every result alive
        for _ in range(100):
            torch.cuda.set_sync_debug_mode("error")
            try:
                again = results(ff.experts, inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert all(map(torch.equal, again, first))


def test_a_hook_may_change_the_layout_of_saved_tensors():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: relaid(x, "spaced").detach()):
        holds(expert_inputs())
