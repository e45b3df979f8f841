"""GPT-2 and Llama checkpoints give what they give in `transformers`."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fusedformer as ff
from fusedformer.models import CausalLM
from support.judge import DEVICE
from support.models import VOCAB, ids, on_kernels_unsplit
from support.modules import shaken

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def tiny(family, **changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes | changes)
    return shaken(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")).eval()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 48, "activation_function": "relu", "tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3}),
        ("llama", {"head_dim": 24, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    ],
)
@ff.backend("torch")
def test_from_a_folder(tmp_path, family, changes):
    theirs, tokens = tiny(family, **changes), ids(2, 30)
    theirs.save_pretrained(tmp_path)
    ours = CausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)
    assert not ours.training and ours.config.stop_tokens == (2,)
    assert sum(x.numel() for x in ours.parameters() if x.requires_grad) == theirs.num_parameters()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_from_memory_on_kernels(family):
    theirs, tokens = tiny(family, num_hidden_layers=1), ids(1, 6)
    ours = CausalLM.from_transformers(theirs)
    assert not {x.data_ptr() for x in ours.parameters()} & {x.data_ptr() for x in theirs.parameters()}
    with on_kernels_unsplit():
        assert torch.equal(ours.generate(tokens, 4), theirs.generate(tokens, max_new_tokens=4))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mistral", {}, "model_type"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"hidden_act": "tanh"}, "hidden_act"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}, "rope_type"),
    ],
)
def test_refused_before_any_weight_is_read(tmp_path, family, changes, named):
    tiny(family, **changes).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot load {named}="):
        CausalLM.from_pretrained(tmp_path)


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    tiny("llama").model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no fitting weights for \['lm_head.weight'\]"):
        CausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "extra", "refused"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias", True),
        ("llama", "model.layers.0.self_attn.q_norm.weight", True),
        ("gpt2", "transformer.h.2.ln_1.weight", True),
        ("gpt2", "transformer.h.0.attn.masked_bias", False),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", False),
    ],
)
def test_unexpected_weights_are_refused_unless_they_follow_from_the_config(tmp_path, family, extra, refused):
    tiny(family).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {extra: torch.ones(32)}, file, {"format": "pt"})
    with pytest.raises(ValueError, match=extra) if refused else nullcontext():
        CausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda model: setattr(model.layers[1].self_attn, "scaling", 1.0), "self_attn has scaling=1.0"),
        (lambda model: setattr(model.config, "rms_norm_eps", 0.1), "has variance_epsilon"),
        (lambda model: setattr(model.layers[0].mlp, "act_fn", nn.Tanh()), "act_fn is a Tanh"),
        (lambda model: setattr(model.norm, "forward", torch.tanh), "norm has its own forward"),
        (lambda model: model.norm.register_forward_hook(lambda *_: None), "norm has hooks"),
        (lambda model: model.rotary_emb.inv_freq.mul_(0.5), "other frequencies"),
    ],
)
def test_a_model_that_no_longer_matches_its_config_is_refused(edit, named):
    theirs = tiny("llama")
    edit(theirs.model)
    with pytest.raises(ValueError, match=named):
        CausalLM.from_transformers(theirs)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@ff.backend("torch")
def test_a_model_that_was_used_fused_and_resized_is_taken(family):
    theirs, tokens = ff.fuse(tiny(family)), ids(1, 6)
    theirs.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    expected = theirs(tokens, output_hidden_states=True).logits
    torch.testing.assert_close(CausalLM.from_transformers(theirs)(tokens), expected)
    CausalLM.from_transformers(theirs.bfloat16())


@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_greedy_text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The capital of France is", "Once upon"], padding=True, return_tensors="pt").to(DEVICE)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    expected = theirs.generate(**prompts, max_new_tokens=16, do_sample=False)
    del theirs
    ours = CausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    with ff.backend("torch" if DEVICE == "cpu" else "auto"):  # the interpreter would take hours
        out = ours.generate(prompts.input_ids, 16, padding=prompts.attention_mask == 0)
    assert tokenizer.batch_decode(out) == tokenizer.batch_decode(expected)
