"""On a GPU these replay real graphs. Without one, those of the stand-in."""

import copy
import functools
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.graphs import store
from fusedformer.kernels.attention import dispatch
from fusedformer.packing import bucket
from support.graphs import graphs
from support.judge import DEVICE, on_kernels, randn
from support.modules import (
    WIDTH,
    as_float,
    dropped_by_an_encoder,
    encoder,
    fused_copy,
    future,
    ordinary_path,
    pattern,
    right_padding,
    served_by_threads,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")


@pytest.fixture(autouse=True)
def captures(request):
    """A list that grows by one with each capture."""
    with graphs(kernels=request.node.name in ON_KERNELS) as made, torch.no_grad():
        yield made


ON_KERNELS = (
    "test_ragged_batches_share_a_graph_and_outputs_stay_valid",
    "test_a_left_padded_batch_replays_with_its_first_positions",
    "test_what_is_not_small_inference_runs_eagerly",
    "test_attention_that_is_only_faster_in_pytorch_is_captured",
)


def graphed(layers=1, drop_padding=False, **options):
    return ff.fuse(encoder(layers, **options).eval(), cuda_graphs=True, drop_padding=drop_padding)


def assert_right(model, src, mask=None, padding=None, dropped=True, tolerance=2e-5, **hint):
    out = model(src, mask, padding, **hint)
    with ordinary_path():
        expected = ff.unfuse(copy.deepcopy(model))(src, mask, padding, **hint)
    if padding is not None and dropped:
        hidden = dropped_by_an_encoder(padding.bool())
        hidden = hidden if model.layers[0].self_attn.batch_first else hidden.T
        expected[hidden] = 0 if model.norm is None else model.norm.bias
    torch.testing.assert_close(out, expected, rtol=tolerance, atol=tolerance)
    return out


def test_ragged_batches_share_a_graph_and_outputs_stay_valid(captures):
    model, outputs = graphed(2, norm=True), []
    with on_kernels():
        for lengths in (9, 3, 0), (2,), (1, 1, 7, 5, 9), (9, 9):
            out = assert_right(model, randn(len(lengths), 9, WIDTH), padding=right_padding(9, *lengths))
            outputs.append((out, out.clone()))
        assert_right(model, randn(1, 11, WIDTH))
    assert len(captures) == 1 and all(torch.equal(*pair) for pair in outputs)


def test_a_batch_that_fills_its_graph_is_not_packed(captures):
    model = graphed()
    first, second = (assert_right(model, randn(2, 32, WIDTH)) for _ in range(2))
    assert len(captures) == 1 and not torch.equal(first, second)


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_one_bad_input_does_not_spoil_the_next():
    model = graphed()
    model(torch.full((1, 20, WIDTH), torch.nan, device=DEVICE))
    assert_right(model, randn(1, 5, WIDTH))


@pytest.mark.parametrize("drop", [False, True])
def test_other_masks_are_inputs_of_the_graph(captures, drop):
    model = graphed(norm_first=True, batch_first=False, drop_padding=drop)
    for rows, mask in (("xx.x.", "xxxxx"), randn(5, 5)), (("..xxx", "x...."), randn(5, 5)):
        assert_right(model, randn(5, 2, WIDTH), mask, as_float(pattern(*rows)), dropped=drop)
    assert len(captures) == 1


def test_causal_and_full_attention_get_different_graphs(captures):
    model, src = graphed(drop_padding=True, batch_first=False), randn(5, 2, WIDTH)
    assert_right(model, src)
    assert_right(model, src, future(5), is_causal=True)
    assert_right(model, src, future(5), pattern("x.xx.", "xxxxx"))
    assert len(captures) == 2


def _replace_data(layer):
    layer.linear1.weight.data = torch.randn_like(layer.linear1.weight) / 8


def _transpose(layer):
    weight = layer.self_attn.out_proj.weight
    weight.data = weight.data.T


def _narrow(layer):
    up, out = layer.linear1, layer.linear2
    up.weight.data, up.bias.data, out.weight.data = up.weight.data[:16], up.bias.data[:16], out.weight.data[:, :16]


CHANGES = {
    "moved": _replace_data,
    "transposed": _transpose,
    "narrowed": _narrow,
    "replaced": lambda layer: setattr(layer.norm1, "bias", nn.Parameter(randn(WIDTH))),
    "new child": lambda layer: setattr(layer, "norm2", nn.LayerNorm(WIDTH, device=DEVICE)),
    "eps": lambda layer: setattr(layer.norm2, "eps", 1.0),
    "activation": lambda layer: setattr(layer, "activation", nn.SiLU()),
    "dropout": lambda layer: setattr(layer.dropout1.train(), "p", 1.0),
    "hooked": lambda layer: layer.linear2.register_forward_hook(lambda module, args, out: out * 2),
    "own forward": lambda layer: setattr(layer.dropout2, "forward", torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_shows_in_the_next_call(captures, change):
    model, src = graphed(2), randn(1, 64, WIDTH)
    before = model(src)
    CHANGES[change](model.layers[1])
    assert not torch.allclose(assert_right(model, src), before)
    assert len(captures) == (1 if change in ("hooked", "own forward") else 2)


def test_a_module_that_changes_back_finds_its_graphs(captures):
    model, src = graphed(), randn(1, 5, WIDTH)
    norm = model.layers[0].norm2
    for eps in (1e-5, 1.0, 2.0) * 3:
        norm.eps = eps
        assert_right(model, src)
    assert len(captures) == len(model.graphs) == 3
    old, norm.bias = weakref.ref(norm.bias), nn.Parameter(randn(WIDTH))
    assert_right(model, src)
    captures.clear()
    assert len(model.graphs) == 1 and old() is None


def test_a_module_that_never_stays_the_same_is_seldom_captured(captures, monkeypatch):
    monkeypatch.setattr(store, "_MAX_CREDIT", 5 * store._CALLS_PER_CAPTURE)
    holder, module, x = store.Graphs(), nn.Sequential(nn.Identity()), randn(3)
    for call in range(10 * store._CALLS_PER_CAPTURE):
        module[0].factor = float(call)
        result = holder.run(module, lambda: lambda x: x * module[0].factor, (), x)
        assert result is None or torch.equal(result, x * call)
    assert len(captures) == 14 and len(holder) == store._MAX_STATES


def test_a_patched_class_and_a_new_final_norm_show_in_the_next_call(captures, monkeypatch):
    model, src = graphed(), randn(1, 5, WIDTH)
    before = model(src)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Dropout, "forward", lambda self, x: -x)
        assert not torch.allclose(assert_right(model, src), before)
    torch.testing.assert_close(model(src), before)
    model.norm = torch.tanh
    torch.testing.assert_close(model(src), before.tanh())
    assert len(captures) == 1


def test_settings_that_choose_kernels_get_their_own_graph(captures):
    model, src = graphed(), randn(1, 5, WIDTH)
    model(src)
    with sdpa_kernel(SDPBackend.MATH):
        model(src)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        model(src)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert len(captures) == 3
    with FlopCounterMode(display=False):
        assert not store.can_replay(src)


def test_a_left_padded_batch_replays_with_its_first_positions(captures):
    model = graphed(drop_padding=True, norm=True)
    for rows in ("..xxx", "xx...", "....."), (".x.x.", "....x"):
        assert_right(model, randn(len(rows), 5, WIDTH), padding=pattern(*rows))
    assert len(captures) == 1


@pytest.mark.interpreter
def test_captures_take_turns_and_leave_the_collector_running():
    inside, overlaps = [], []
    other_is_inside = threading.Event()

    def function(x):
        inside.append(None)
        if len(inside) > 1:
            other_is_inside.set()
        overlaps.append(other_is_inside.wait(0.05))
        inside.pop()
        return x + 1

    @torch.no_grad()
    def capture():
        store.Graphs().run(nn.Identity(), lambda: function, (), torch.ones(2))

    threads = [threading.Thread(target=capture) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps == [False] * 4 and gc.isenabled()


@pytest.mark.parametrize("autocast", [False, True])
def test_weights_updated_in_place_need_no_new_graph(captures, autocast):
    model, src = graphed(), randn(1, 5, WIDTH)
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16, autocast), torch.inference_mode():
            assert_right(model, src, tolerance=0.1 if autocast else 2e-5)
        model.load_state_dict(encoder(1).state_dict())
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        model(src)  # a graph made in inference mode works outside it
    assert len(captures) == 1


def test_copies_start_without_graphs_and_the_model_is_freed():
    model, src = graphed(), randn(1, 5, WIDTH)
    expected = model(src)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert len(twin.graphs) == 0
        torch.testing.assert_close(twin(src), expected)
    assert len(model.to(DEVICE).float().graphs) == 1 and len(model.double().graphs) == 0
    model.float()(src)
    reference = weakref.ref(model.graphs)
    del model
    gc.collect()
    assert reference() is None


def test_what_is_not_small_inference_runs_eagerly(captures, monkeypatch):
    model = graphed()
    with torch.enable_grad():
        assert model(randn(1, 5, WIDTH)).requires_grad
    with ff.backend("torch"):
        model(randn(1, 5, WIDTH))
    monkeypatch.setattr(ff.nn.replay, "MAX_TOKENS", 4)
    assert_right(model, randn(1, 5, WIDTH))
    assert not captures


def test_attention_that_is_only_faster_in_pytorch_is_captured(captures, monkeypatch):
    monkeypatch.setattr(dispatch, "why_pytorch_is_faster", lambda *args, **options: dispatch.DENSE_IS_FASTER)
    model = graphed().half()
    with ff.record_paths() as paths:
        for _ in range(2):
            assert_right(model, randn(1, 64, WIDTH, dtype=torch.float16), tolerance=2e-2)
    assert len(captures) == 1 and any(path.reason == dispatch.DENSE_IS_FASTER for path in paths)


def test_the_number_of_graphs_is_bounded(captures, monkeypatch):
    monkeypatch.setattr(store, "MAX_GRAPHS", 1)
    model = graphed()
    for length in 3, 4, 3:
        assert_right(model, randn(1, length, WIDTH), randn(length, length))
    assert len(captures) == 1


def test_token_counts_round_up_to_few_sizes():
    counts = {tokens: bucket(tokens, 1, for_graph=True)[0] for tokens in range(ff.nn.replay.MAX_TOKENS + 1)}
    assert all(tokens <= size <= min(max(128, 1.5 * tokens), tokens + 512) for tokens, size in counts.items())
    assert len(set(counts.values())) <= store.MAX_GRAPHS


@pytest.mark.parametrize("fault", ["mismatch", "sync", "memory", pytest.param("invalid", marks=pytest.mark.gpu)])
def test_after_a_failed_capture_all_runs_eagerly_and_random_numbers_still_come(fault):
    holder, module, calls = store.Graphs(dependent=True), nn.Identity(), []

    def function(x):
        calls.append(None)
        if fault == "memory":
            raise torch.OutOfMemoryError
        if fault == "invalid" and len(calls) > 1:
            torch.cuda.current_stream().synchronize()
        return x + (x.sum().item() if fault == "sync" else len(calls))

    with pytest.warns(UserWarning, match="runs without CUDA graphs") as warned:
        assert all(holder.run(module, lambda: function, (), randn(size)) is None for size in (2, 3))
    assert len(warned) == 1 and holder.failure and not len(holder) and randn(2).isfinite().all()


def test_a_first_call_may_wait_for_the_device_to_fill_a_table(captures):
    holder, module, x = store.Graphs(), nn.Identity(), randn(3)
    table = functools.cache(lambda: torch.tensor([x.sum().item()], device=DEVICE))

    def function(x):
        return x + table() + torch.rand_like(x)

    torch.manual_seed(1)
    replayed = holder.run(module, lambda: function, (), x)
    torch.manual_seed(1)
    assert len(captures) == 1 and torch.equal(replayed, function(x))


@pytest.mark.gpu
def test_a_replay_launches_nothing_from_python():
    from fusedformer.kernels.runtime.launch import record_launches

    model, src = graphed(), randn(1, 64, WIDTH)
    model(src)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with record_launches() as launches:
            model(src)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not launches


@pytest.mark.gpu
def test_threads_on_their_own_streams_share_a_model():
    model, inputs = graphed(2), [randn(1, 5 + 20 * i, WIDTH) for i in range(4)]
    expected = [assert_right(model, src) for src in inputs]
    outputs = served_by_threads(model, inputs, calls=50)
    assert all(torch.equal(out, expected[index]) for index in range(4) for out in outputs[index])


@pytest.mark.gpu
def test_graphs_survive_an_emptied_cache_and_each_other():
    first, second = (graphed().bfloat16() for _ in range(2))
    src = randn(1, 64, WIDTH, dtype=torch.bfloat16)
    expected = first(src)
    second(src)
    del second
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.equal(first(src), expected)


@pytest.mark.gpu
def test_no_two_pools_capture_on_one_stream():
    """Freeing the graphs of one would free the cuBLAS workspace of the other's."""
    models, streams = [graphed() for _ in range(8)], set()
    for model in models:
        for _ in range(31):  # PyTorch's next stream is then the one that it gave last time.
            torch.cuda.Stream()
        model(randn(1, 5, WIDTH))
        streams |= {pool.recorder._capture_stream for pool in model.graphs._pools.values()}
    assert len(streams) == len(models)


@pytest.mark.gpu
def test_a_caller_can_capture_a_padded_call_itself():
    model, src, padding = fused_copy(encoder(1).eval(), drop_padding=True), randn(2, 9, WIDTH), right_padding(9, 9, 4)
    expected, graph = model(src, None, padding), torch.cuda.CUDAGraph()
    model.drop_padding = model.use_nested_tensor = False
    model(src, None, padding)  # compiles the unpacked kernels
    model.drop_padding = True
    with torch.cuda.graph(graph):
        out = model(src, None, padding)
    graph.replay()
    torch.testing.assert_close(out, expected, rtol=2e-5, atol=2e-5)
