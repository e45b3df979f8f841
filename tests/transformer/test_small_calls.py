"""Calls that wait for Python run the model's own code, with its answers and at next to no cost."""

import copy
import cProfile
import pstats
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from support.huggingface import MODELS, assert_same, build, fused_copy, generate, inputs_for, step, text
from support.judge import DEVICE

OWN_CODE = "the model's own code is faster on so few tokens"
on_a_cpu = pytest.mark.interpreter
pytestmark = pytest.mark.usefixtures("small_calls")


def is_small(call):
    with torch.no_grad(), ff.record_paths() as paths:
        call()
    return {path.reason for path in paths if path.op == "attention"} == {OWN_CODE}


@pytest.mark.parametrize("family", [family for family in MODELS if family not in ("vit", "whisper")])
@torch.no_grad()
def test_a_small_call_gives_the_stock_answer_at_every_position(family):
    stock = build(family, "eager" if family in ("gemma2", "gpt_oss", "roberta") else "sdpa")
    fused, inputs = fused_copy(stock), inputs_for(family, "left")
    assert is_small(lambda: fused(**inputs))
    assert_same(fused(**inputs).logits, stock(**inputs).logits)
    if stock.can_generate():
        assert_same(*(generate(model, inputs, max_new_tokens=2) for model in (fused, stock)))


@on_a_cpu
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@torch.no_grad()
def test_a_layer_makes_few_more_python_calls_than_the_stock_one(family):
    def calls(model):
        model(**inputs)
        (profile := cProfile.Profile()).runcall(model, **inputs)
        return pstats.Stats(profile).total_calls

    inputs, name = text(), "n_layer" if family == "gpt2" else "num_hidden_layers"
    one, two = (build(family, "sdpa", **{name: layers}) for layers in (1, 2))
    assert calls(fused_copy(two)) - calls(fused_copy(one)) <= calls(two) - calls(one) + 75


def test_calls_that_can_gain_stay_ours():
    fused, inputs = fused_copy(build("llama", "sdpa", max_position_embeddings=5000)), text()
    assert not is_small(lambda: fused(**text(128)))
    cache = hf.DynamicCache()
    cache.update(*torch.zeros(2, 2, 1, 2048, 16, device=DEVICE), 0)
    assert not is_small(lambda: fused(inputs["input_ids"][:, :1], past_key_values=cache))
    with ff.backend("torch"):
        assert not is_small(lambda: fused(**inputs))
    assert not is_small(lambda: fused.train()(**inputs))


@torch.no_grad()
def test_what_only_our_attention_does_is_still_done():
    fused, ids = fused_copy(build("llama", "sdpa")), text()["input_ids"][:1]
    assert fused(ids, output_attentions=True).attentions[0].shape == (1, 2, 9, 9)
    bounds = torch.tensor([0, 4, 9], device=DEVICE)
    together = fused(ids, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, use_cache=False).logits
    assert_same(together[:, 4:], fused(ids[:, 4:]).logits)


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM"])
@torch.no_grad()
def test_dropped_padding_is_zero_in_a_small_call_too(kind):
    stock, inputs = build("bert", "sdpa", kind), text()
    fused = fused_copy(stock, drop_padding=True)
    assert_same(fused(**inputs)[0], stock(**inputs)[0] * inputs["attention_mask"][..., None])
    assert is_small(lambda: fused(**text(lengths=[9, 9])))


def test_the_decision_ends_with_its_call_and_spares_a_model_that_a_hook_calls():
    outer, inner, seen = fused_copy(build("llama", "sdpa")), fused_copy(build("bert", "sdpa")), []

    def hook(*_):
        seen.append(is_small(lambda: inner(**text(128))))
        raise KeyError

    outer.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.raises(KeyError):
        outer(**text())
    assert seen == [False] and not is_small(lambda: inner.bert.encoder(torch.randn(2, 128, 32, device=DEVICE)))


def test_a_checkpoint_repeats_the_small_path():
    stock, inputs = build("t5", "sdpa"), inputs_for("t5")
    fused = fused_copy(stock)
    for block in fused.encoder.block:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert_same(step(fused, inputs), step(stock, inputs))


@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives_survive(training):
    def penalty_gradient(model):
        (first,) = torch.autograd.grad(model.train(training)(inputs_embeds=x).logits.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().mean(), x)[0] / first.square().mean()

    eager, x = build("llama"), torch.randn(1, 5, 32, device=DEVICE, requires_grad=True)
    assert_same(penalty_gradient(fused_copy(eager)), penalty_gradient(eager))


@on_a_cpu
@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ({}, True),
        ({"norm_first": True, "activation": "gelu"}, True),
        ({"activation": nn.GELU("tanh")}, False),
        ({"bias": False}, False),
        ({"batch_first": False}, False),
    ],
)
def test_an_encoder_takes_pytorchs_fast_path_where_that_is_right(options, is_fast):
    layer = nn.TransformerEncoderLayer(24, 3, 32, **{"batch_first": True} | options)
    stock = nn.TransformerEncoder(layer, 3, nn.LayerNorm(24), enable_nested_tensor=False).eval()
    stock.layers[1].norm2.eps = 0.1  # The operator has one eps, so this layer cannot take it.
    fused, x = ff.fuse(copy.deepcopy(stock)), torch.randn(5, 5, 24).transpose(0, 1)
    padding = torch.arange(5) >= torch.arange(5)[:, None]
    for masks in {}, {"src_key_padding_mask": padding}:
        expected = stock(x, **masks)  # With gradients, this is PyTorch's ordinary path.
        with torch.no_grad(), ff.record_paths() as paths:
            assert_same(fused(x, **masks), expected)
        assert [path.op for path in paths].count("encoder_layer") == (2 if is_fast and not masks else 0)
