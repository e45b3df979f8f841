"""`ff.compare` reports the real difference, and leaves no trace on the model."""

import copy
import importlib
import inspect
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import fusedformer as ff

compare = importlib.import_module("fusedformer.compare")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name, value in {"ROUNDS": 2, "SAMPLE_SECONDS": 0, "WARM_SECONDS": 0}.items():
        monkeypatch.setattr(compare, name, value)
    with ff.backend("torch"):  # The interpreter is slow.
        yield


def encoder(batch_first=True):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.3, batch_first=batch_first, device=DEVICE)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


def batch(lengths=(6, 2, 4)):
    padding = torch.arange(6) >= torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), 6, 16, device=DEVICE), padding.to(DEVICE)


class Probe(nn.Module):
    """Returns `finish(self, x)`. It has a drop-in's parent, and so can tell which side is running."""

    def __init__(self, finish):
        super().__init__()
        self.encoder, self.norm, self.finish, self.calls = encoder(), nn.BatchNorm1d(6, device=DEVICE), finish, 0

    @property
    def is_fused(self):
        return type(self.encoder) is not nn.TransformerEncoder

    def forward(self, x, padding=None, **masks):
        self.calls += 1
        return self.finish(self, self.norm(self.encoder(x)))


def state_of(model):
    modules = [
        (type(m), {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(m).items()}) for m in model.modules()
    ]
    values = {name: x.tolist() for name, x in model.state_dict().items()}
    gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    return modules, values, gradients, generators


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_dropped_padding_and_dropout_are_no_difference(train, batch_first):
    x, padding = batch((6, 2, 4, 1, 3, 5))  # The batch is square, so shapes do not tell the layout.
    args = (x if batch_first else x.transpose(0, 1)).requires_grad_(), None, padding
    model = encoder(batch_first)
    report = ff.compare(model, args, train=train, drop_padding=True)
    assert report.error < 1e-4 and (report.gradient_error is not None) == train and args[0].grad is None
    assert report.speedup == report.stock.seconds / report.fused.seconds and report.stock.peak_bytes > 0
    assert report.explanation == str(ff.explain(ff.fuse(model, drop_padding=True)))
    for text in (
        "time, ms",
        "peak memory",
        "Difference",
        report.device,
        "No kernel ran",
        report.explanation.split("\n")[0],
    ):
        assert text in str(report)


def test_there_is_no_note_when_kernels_run():
    with ff.backend("triton"):
        report = ff.compare(nn.MultiheadAttention(16, 1, device=DEVICE), [torch.randn(2, 1, 16, device=DEVICE)] * 3)
    assert not report.note and "Note" not in str(report) and report.error < 1e-4


@pytest.mark.parametrize("name", ["padding", "attention_mask", "decoder_attention_mask", "memory_key_padding_mask"])
@pytest.mark.parametrize(("position", "counts"), [(1, True), (2, False)])
def test_only_real_positions_count(name, position, counts):
    x, padding = batch()
    spoil = torch.zeros_like(x)
    spoil[1, position] = math.nan
    model = Probe(lambda self, x: {"a": (None, [x, x + spoil if self.is_fused else x])})
    report = ff.compare(model, (x,), {name: (~padding).long() if "attention" in name else padding})
    assert report.error == math.inf if counts else report.error < 1e-4


def test_the_error_is_relative_and_covers_gradients():
    x, _ = batch()
    assert ff.compare(Probe(lambda self, x: x * (100 + 10 * self.is_fused)), (x,)).error == pytest.approx(0.1, rel=1e-3)
    report = ff.compare(Probe(lambda self, x: x + self.is_fused * (x - x.detach())), (x,), train=True)
    assert report.output_error < 1e-4 and report.error == pytest.approx(1, rel=1e-3)
    assert ff.compare(Probe(lambda self, x: x[: 1 + self.is_fused]), (x,)).error == math.inf
    assert ff.compare(Probe(lambda self, x: (x + torch.randn_like(x), x - math.inf)), (x,)).error < 1e-4


def test_a_target_is_not_masked_by_the_sources_padding():
    class Pair(Probe):
        def forward(self, src, tgt, src_key_padding_mask):
            return tgt + self.is_fused * src_key_padding_mask[..., None]

    x, padding = batch()
    assert ff.compare(Pair(None), (x, x, padding)).error > 0.1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("stop", [None, 1, 6, 11])
def test_everything_is_left_as_it_was(fused, stop):
    calls = []

    def finish(self, x):
        calls.append((random.random(), np.random.rand()))
        if len(calls) == stop:
            raise KeyboardInterrupt
        return x

    model, (x, _) = Probe(finish), batch()
    model.encoder.layers[0].dropout.eval()
    model.norm.weight.grad = torch.ones_like(model.norm.weight)
    if fused:
        ff.fuse(model, drop_padding=True)
    before = state_of(model)
    try:
        ff.compare(model, (x,), train=True, drop_padding=False)
    except KeyboardInterrupt:
        assert len(calls) == stop
    else:
        assert stop is None
    assert state_of(model) == before


def test_sides_warm_up_past_replay_and_then_take_turns(monkeypatch):
    monkeypatch.setattr(compare, "WARM_SECONDS", math.inf)
    monkeypatch.setattr(compare, "ROUNDS", 3)
    sides = []
    ff.compare(Probe(lambda self, x: sides.append(self.is_fused) or x), batch())
    assert sides[-6:] == [False, True, True, False, False, True] and sum(sides[:-6]) > 17


def test_a_fused_model_is_timed_with_its_own_options():
    x, padding = batch()
    model, zeros = ff.fuse(encoder(), drop_padding=True), []
    model.register_forward_hook(lambda module, args, out: zeros.append(not out[padding].any()))
    ff.compare(model, (x, None, padding))
    assert set(zeros) == {False, True}


def test_a_hugging_face_model_keeps_its_config_and_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).to(DEVICE)
    tokens, cache = torch.randint(32, (2, 5), device=DEVICE), transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    mask = torch.ones(2, 10, dtype=torch.long, device=DEVICE)
    mask[0, -2:] = 0
    model(tokens, **{name: cache})
    before, config, keys = state_of(model), dict(vars(model.config)), cache.layers[0].keys
    assert ff.compare(model, (tokens, mask), {name: cache}, drop_padding=True).error < 1e-4
    assert cache.layers[0].keys is keys and vars(model.config) == config and state_of(model) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ff.compare(len, (x,)), "model must be a torch.nn.Module"),
        (lambda x: ff.compare(encoder(), x), r"write args=\(x,\)"),
        (lambda x: ff.compare(encoder(), {"src": x}), "write kwargs=inputs"),
        (lambda x: ff.compare(encoder(), (), [x]), "kwargs must be a mapping"),
        (lambda x: ff.compare(encoder(), (x,), train="no"), "train must be True or False"),
        (lambda x: ff.compare(encoder(), (x,), drop_pading=True), "drop_pading"),
        (lambda x: ff.compare(encoder().requires_grad_(False), (x,), train=True), "requires grad"),
        (lambda x: ff.compare(encoder().to("meta"), (x.to("meta"),)), "meta device"),
        (lambda x: ff.compare(nn.LazyLinear(3), (x,)), "lazy modules"),
        (lambda x: ff.compare(Probe(lambda self, x: "text"), (x,)), "returned no tensor"),
    ],
)
def test_bad_input_gets_a_message(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(batch()[0])
