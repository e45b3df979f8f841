"""Whole models under replay: each layer is one replay, and gives the same bits as the layer itself."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer import packing
from fusedformer.kernels.attention import dispatch
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.replay import api as replay
from support import models
from support.judge import DEVICE, randn
from support.modules import (
    WIDTH,
    assert_like_stock,
    encoder,
    fused_copy,
    future,
    right_padding,
    served_by_threads,
    transformer,
)
from support.replays import replaying

gpu = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


@pytest.fixture(autouse=True)
def rounded(replays, monkeypatch):
    monkeypatch.setattr(packing, "BUCKETED_DEVICES", (DEVICE,))


def assert_replayed(model, batches, replays, count):
    """The last of `batches` must run as `count` replayed functions, and give what it gives without them."""

    def run(arguments):
        torch.manual_seed(1)
        with torch.autocast(DEVICE, torch.float16, enabled=model.training), torch.set_grad_enabled(model.training):
            out = model(*arguments)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [out, *(torch.autograd.grad(out, trained, out.detach().cos()) if model.training else ())]

    for arguments in batches:
        replays.clear()
        results = run(arguments)
    assert len(replays) == count
    with record_launches():
        assert all(map(torch.equal, results, run(arguments)))


@pytest.mark.parametrize(
    ("training", "norm_first"),
    [(True, False), (False, True), pytest.param(True, True, marks=gpu), pytest.param(False, False, marks=gpu)],
)
def test_ragged_batches_share_the_replays_of_an_encoder(training, norm_first, replays):
    model = fused_copy(encoder(2, dropout=0.1, norm_first=norm_first), drop_padding=True).train(training)
    model, dtype = (model, torch.float32) if training else (model.half(), torch.float16)
    batches = [
        (randn(len(lengths), 9, WIDTH, dtype=dtype, grad=True), None, right_padding(9, *lengths))
        for lengths in ((9, 2), (3, 9, 1))
    ]
    assert_replayed(model, batches, replays, 6 if training else 2)


@gpu
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("lengths", [(512,) * 4, (512, 300, 77, 8)])
def test_a_full_size_encoder(training, lengths, replays):
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True, device=DEVICE)
    model = ff.fuse(torch.nn.TransformerEncoder(layer, 3), drop_padding=True).train(training)
    model, dtype = (model, torch.float32) if training else (model.bfloat16(), torch.bfloat16)
    batches = [(randn(4, 512, 768, dtype=dtype, grad=True), None, right_padding(512, *lengths)) for _ in range(2)]
    assert_replayed(model, batches, replays, 9 if training else 3)


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_is_one_replay_with_pytorchs_attention_too(training, replays, monkeypatch):
    monkeypatch.setattr(dispatch, "why_pytorch_is_faster", lambda *args, **options: dispatch.DENSE_IS_FASTER)
    layer = torch.nn.TransformerEncoderLayer(80, 1, 16, dropout=0.0, batch_first=True, device=DEVICE)
    model, dtype = ff.fuse(layer).train(training), torch.float32 if training else torch.float16
    batches = [(randn(2, 8, 80, dtype=dtype),) for _ in range(2)]
    assert_replayed(model.to(dtype), batches, replays, 3 if training else 1)
    with ff.record_paths() as paths, torch.autocast(DEVICE, torch.float16):
        model(*batches[0])
    assert any(path.reason == dispatch.DENSE_IS_FASTER for path in paths)


def test_gradients_arrive_layer_by_layer_inside_a_checkpoint(replays):
    model, src, arrivals = fused_copy(encoder(2)).half(), randn(1, 3, WIDTH, dtype=torch.float16, grad=True), []
    for layer in model.layers:
        layer.linear1.weight.register_post_accumulate_grad_hook(lambda weight: arrivals.append(len(replays)))
    gradients = []
    for _ in range(2):  # the first records in the middle of a backward
        src.grad = None
        checkpoint(model, src, use_reentrant=True).backward(src.detach())
        gradients.append(src.grad)
    assert torch.equal(*gradients) and arrivals[-1] == arrivals[-2] + 1


def test_dropout_is_the_same_however_much_of_a_layer_is_replayed(replays, monkeypatch):
    monkeypatch.setattr(replay, "RECORD_AFTER", 2)
    model, src = fused_copy(encoder(1, dropout=0.3)).half(), randn(1, 3, WIDTH, dtype=torch.float16, grad=True)
    plain, results = lambda model, src: model(src), []
    for run in [plain] * 4 + [functools.partial(checkpoint, use_reentrant=kind) for kind in (True, False)]:
        torch.manual_seed(1)
        src.grad, out = None, run(model, src)
        out.backward(src.detach())
        results.append((out, src.grad))
    assert replays and all(all(map(torch.equal, results[0], other)) for other in results[1:])


@gpu
def test_threads_record_and_replay_on_their_own_streams(replays):
    model = fused_copy(encoder(2)).half().eval()
    inputs = [randn(2, 20 + index % 2, WIDTH, dtype=torch.float16) for index in range(4)]
    with torch.no_grad(), record_launches():
        expected = [model(src) for src in inputs]
    outputs = served_by_threads(model, inputs, calls=30)
    assert replays and all(torch.equal(out, expected[index]) for index in range(4) for out in outputs[index])


@gpu
def test_a_replay_can_be_captured(replays):
    model, src = fused_copy(encoder(2)).half().eval(), randn(2, 20, WIDTH, dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(src)
        replays.clear()
        with torch.cuda.graph(graph):
            out = model(src)
        src.normal_()
        graph.replay()
        with record_launches():
            assert len(replays) == 2 and torch.equal(out, model(src))


def test_a_transformer(replays):
    model, source, target = fused_copy(transformer(dropout=0.1), drop_padding=True), (9, 4), (2, 7)
    masks = (None, future(7), None, padding := right_padding(9, *source), right_padding(7, *target), padding)
    batches = [(randn(2, 9, WIDTH, grad=True), randn(2, 7, WIDTH, grad=True), *masks) for _ in range(2)]
    assert_replayed(model, batches, replays, 12)  # two layers and two final norms


@pytest.mark.parametrize("variant", ["llama", *(pytest.param(name, marks=gpu) for name in ("2017", "experts"))])
def test_a_language_model(variant, replays):
    model = models.small(ff.models.CausalLM, variant, num_layers=1, dropout=0.1).train()
    model.embedding.requires_grad_(False)  # its gradient is summed in no fixed order
    batches = [(models.ids(2, 9), right_padding(9, *lengths)) for lengths in ((9, 2), (4, 9))]
    assert_replayed(model, batches, replays, 3 if variant == "2017" else 6)


def test_generation_writes_its_cache_under_replay(replays):
    model, prompt = models.small(ff.models.CausalLM, num_layers=1).half(), models.ids(1, 3)
    tokens = model.generate(prompt, 4, cuda_graphs=False)
    assert replays
    with record_launches():
        assert torch.equal(tokens, model.generate(prompt, 4, cuda_graphs=False))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("kernels", [("attention",), None])
def test_spare_tokens_add_nothing_to_any_gradient(kernels):
    stock, source, target = transformer(), right_padding(5, 5, 4), right_padding(3, 2, 3)
    inputs = {"src": randn(2, 5, WIDTH, grad=True), "tgt": randn(2, 3, WIDTH, grad=True), "tgt_mask": future(3)}
    inputs |= {"src_key_padding_mask": source, "tgt_key_padding_mask": target, "memory_key_padding_mask": source}
    fused = fused_copy(stock, drop_padding=True)
    assert_like_stock(stock, fused, real=~target, autocast=kernels and torch.float16, kernels=kernels, **inputs)


def test_token_counts_are_rounded_slightly():
    for tokens in range(0, 100_000, 7):
        spare = packing.bucket(tokens, 1, for_graph=False)[0] - tokens
        assert 0 <= spare <= min(max(tokens // 4, 7), max(tokens // 64, 127))
    assert len({packing.bucket(tokens, 60 + tokens % 5, for_graph=False) for tokens in range(11_000, 12_000)}) <= 9
