"""Every family against its `eager` self, through the kernels."""

from contextlib import nullcontext

import pytest
import torch

import fusedformer as ff
from fusedformer import packing
from support.huggingface import (
    DECODERS,
    MODELS,
    SEQ2SEQ,
    assert_same,
    build,
    fused_copy,
    generate,
    inputs_for,
    real_logits,
    step,
    text,
)
from support.judge import DEVICE, on_kernels
from support.replays import replaying


def kernels_of(family):
    kernels = ["attention_fwd"] + ([] if family == "gpt_oss" else ["hidden_forward"])
    return [*kernels, "route"] if family == "mixtral" else kernels


@pytest.mark.parametrize("family", MODELS)
def test_outputs_and_gradients(family):
    eager = build(family)
    fused, inputs = fused_copy(eager), inputs_for(family, "left" if family in DECODERS else "right")
    with on_kernels(*kernels_of(family)):
        result = step(fused, inputs)
    assert_same(result, step(eager, inputs))
    assert all(note.fused and not note.reason for note in ff.explain(fused)) == (family != "gpt_oss")


@pytest.mark.parametrize("family", sorted(set(MODELS) - {"vit"}))
def test_padding_on_the_other_side(family):
    """On PyTorch's path: the masks are what differs, and the test above takes both kinds through the kernels."""
    eager = build(family)
    fused, inputs = fused_copy(eager), inputs_for(family, "right" if family in DECODERS else "left")
    with ff.backend("torch"):
        assert_same(step(fused, inputs), step(eager, inputs))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("t5", {"feed_forward_proj": "gated-gelu", "num_layers": 2}),
        ("modernbert", {"mlp_bias": True}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "n_layer": 2}),
        ("llama", {"mlp_bias": True, "hidden_act": "relu"}),
        ("llama", {"is_causal": False}),
        ("bert", {"hidden_act": "mish"}),
        ("bert", {"chunk_size_feed_forward": 3}),
    ],
)
def test_other_configurations(family, changes):
    eager, inputs = build(family, **changes), inputs_for(family)
    with ff.backend("torch"):
        assert_same(step(fused_copy(eager), inputs), step(eager, inputs))


def test_bert_as_a_decoder_with_cross_attention():
    eager = build("bert", is_decoder=True, add_cross_attention=True).bert
    inputs = text() | {"encoder_hidden_states": torch.randn(2, 6, 32, device=DEVICE)}
    inputs["encoder_attention_mask"] = text(6)["attention_mask"]
    with torch.no_grad(), on_kernels("hidden_forward"):
        result = fused_copy(eager)(**inputs).last_hidden_state
    assert_same(result, eager(**inputs).last_hidden_state)


@pytest.mark.parametrize("family", DECODERS + SEQ2SEQ)
def test_greedy_text(family):
    eager, inputs = build(family), inputs_for(family, "left")
    with on_kernels("attention_fwd"):
        result = generate(fused_copy(eager), inputs, max_new_tokens=3)
    assert_same(result, generate(eager, inputs, max_new_tokens=3))


@pytest.mark.parametrize("options", [{"cache_implementation": "static", "disable_compile": True}, {"num_beams": 2}])
@pytest.mark.parametrize("family", DECODERS + SEQ2SEQ)
def test_static_caches_and_beams(family, options):
    eager, inputs = build(family), inputs_for(family, "left")
    with ff.backend("torch"):
        result = generate(fused_copy(eager), inputs, max_new_tokens=6, **options)
    assert_same(result, generate(eager, inputs, max_new_tokens=6, **options))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        *((family, {}, {"prefill_chunk_size": 2}) for family in ("bart", "t5", "qwen2")),
        *((family, {}, {"guidance_scale": 1.5}) for family in ("bart", "qwen2")),  # The stock T5 raises.
        ("mistral", {"sliding_window": 1}, {}),
    ],
)
def test_generation_whose_masks_do_not_fit_the_keys(family, changes, options, attention):
    """The stock mask is then absent, or broadcasts."""
    stock, inputs = build(family, attention, **changes), text(side="left")
    with ff.backend("torch"):
        assert_same(*(generate(model, inputs, max_new_tokens=4, **options) for model in (fused_copy(stock), stock)))


def test_a_static_cache_on_the_kernels():
    eager, inputs = build("qwen2"), text(side="left")
    options = {"max_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    with on_kernels("attention_fwd"):
        result = generate(fused_copy(eager), inputs, **options)
    assert_same(result, generate(eager, inputs, **options))


@pytest.mark.parametrize("family", MODELS)
def test_attention_weights(family):
    eager, inputs = build(family), inputs_for(family)
    with torch.no_grad(), on_kernels() if family in ("gpt2", "t5") else ff.backend("torch"):
        result = fused_copy(eager)(**inputs, output_attentions=True)
    expected = eager(**inputs, output_attentions=True)
    names = [name for name in expected if name.endswith("attentions") and expected[name]]
    assert len(names) == (3 if family in SEQ2SEQ else 1)
    for name in names:  # the first three queries are real in both rows
        assert_same([x[:, :, :3] for x in result[name]], [x[:, :, :3] for x in expected[name]])


@pytest.mark.parametrize("family", ["bert", "t5", "gemma2", "gpt2"])
def test_choosing_the_name_at_load_time(family, tmp_path):
    eager, inputs = build(family), inputs_for(family)
    eager.save_pretrained(tmp_path)
    loaded = type(eager).from_pretrained(tmp_path, attn_implementation="fusedformer").to(DEVICE)
    with torch.no_grad(), on_kernels("attention_fwd"):
        assert_same(real_logits(loaded, inputs), real_logits(eager, inputs))
    with ff.record_paths() as paths:
        real_logits(ff.unfuse(loaded), inputs)
    assert not paths


@pytest.mark.parametrize("family", ["bert", "t5", "bart", "whisper", "vit", "distilbert", "gpt2", "modernbert"])
def test_every_dropout_is_applied_where_the_model_applies_it(family):
    """At a rate of one, dropout is no longer random. Each of the config's rates is tried alone."""
    config = build(family).config
    rates = [n for n, x in config.to_dict().items() if "drop" in n and "layerdrop" not in n and isinstance(x, float)]
    assert rates
    for rate in rates:
        eager, inputs = build(family, **dict.fromkeys(rates, 0.0) | {rate: 1.0}).train(), inputs_for(family)
        with ff.backend("torch"):
            assert_same(real_logits(fused_copy(eager), inputs), real_logits(eager, inputs))


@pytest.mark.parametrize(
    ("family", "dtype"), [("t5", torch.float16), ("whisper", torch.float16), ("gemma2", torch.bfloat16)]
)
def test_half_precision_checkpoints(family, dtype, tmp_path):
    exact, inputs = build(family), inputs_for(family)
    exact.save_pretrained(tmp_path)
    eager = type(exact).from_pretrained(tmp_path, dtype=dtype, attn_implementation="eager").to(DEVICE)
    halved = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.no_grad():
        with on_kernels("attention_fwd"):
            result = real_logits(fused_copy(eager), halved)
        expected, truth = real_logits(eager, halved), real_logits(exact, inputs)
    assert result.dtype == expected.dtype
    assert (result - truth).abs().max() <= 2 * (expected - truth).abs().max()


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


@pytest.mark.parametrize(("family", "training"), [("bert", False), ("bert", True), ("t5", True)])
def test_each_layer_is_replayed_as_one_replay(family, training, replays, monkeypatch):
    monkeypatch.setattr(packing, "BUCKETED_DEVICES", (DEVICE,))
    eager = build(family, use_cache=False)
    fused, run = fused_copy(eager, drop_padding=family == "bert"), step if training else real_logits
    with ff.backend("triton"), torch.set_grad_enabled(training):
        real_logits(fused, inputs_for(family))
        replays.clear()
        inputs = inputs_for(family)
        assert_same(run(fused, inputs), run(eager, inputs))
    assert len(replays) == (3 if training else 1) * (4 if family == "t5" else 1)  # two layers and two final norms


def test_a_replayed_layer_casts_and_drops_as_the_layer_does(replays):
    fused, inputs, results = ff.fuse(build("bert")).train(), inputs_for("bert"), []
    for disable_replay in nullcontext, nullcontext, ff.record_paths:
        torch.manual_seed(1)
        with disable_replay(), torch.autocast(DEVICE, torch.float16):
            logits = real_logits(fused, inputs)
        trained = list(fused.bert.encoder.parameters())
        results.append([logits, *torch.autograd.grad(logits, trained, logits.detach().cos())])
    assert len(replays) >= 3 and all(map(torch.equal, results[1], results[2]))
