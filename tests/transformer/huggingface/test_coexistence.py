"""Saving, copying, adapters, hooks, offloading, and the models that are left alone."""

import copy
import pickle
import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import fusedformer as ff
from support.huggingface import assert_same, build, fused_copy, inputs_for, real_logits, step, text
from support.judge import DEVICE, on_kernels


@pytest.fixture(autouse=True)
def on_pytorchs_path():
    """Which children run is decided above the kernels."""
    with ff.backend("torch"):
        yield


def operations(model, inputs):
    with ff.record_paths() as paths:
        real_logits(model, inputs)
    return {path.op for path in paths}


@pytest.mark.parametrize("family", ["bert", "t5", "mixtral", "vit"])
def test_save_pretrained_writes_the_same_files(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path / "stock")
    ff.fuse(model).save_pretrained(tmp_path / "fused")
    stock, fused = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "fused"))
    assert stock == fused and "model.safetensors" in stock


@pytest.mark.parametrize("family", ["bert", "t5", "mixtral"])
def test_copies_stay_fused_and_unfuse_restores_everything(family):
    model, inputs = build(family), inputs_for(family)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    expected, parameters = real_logits(model, inputs), list(model.parameters())
    ff.fuse(ff.fuse(model), drop_padding=family == "bert")
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert operations(other, inputs) >= {"attention", "add_norm"}
        assert_same(real_logits(other, inputs), expected)
    ff.unfuse(model)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert not operations(model, inputs) and torch.equal(real_logits(model, inputs), expected)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["bert", "distilbert", "t5", "whisper", "vit", "gpt2", "gemma2", "modernbert"])
def test_a_hook_on_any_one_module_is_called(family):
    eager, inputs = build(family), inputs_for(family)
    fused = fused_copy(eager)

    def scale(module, args, out):
        return out * 1.5 if torch.is_tensor(out) and out.is_floating_point() else None

    for name, _ in eager.named_modules():
        results, calls = [], []
        for model in fused, eager:
            module = model.get_submodule(name)
            count = module.register_forward_pre_hook(lambda *_, seen=calls, model=model: seen.append(model))
            with torch.no_grad(), count, module.register_forward_hook(scale):
                results.append(real_logits(model, inputs))
        assert calls.count(fused) == calls.count(eager), name
        assert_same(*results)


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"), [("bert", ["query", "value"]), ("llama", "all-linear"), ("t5", ["q", "o", "wi"])]
)
def test_lora(family, targets, fuse_first):
    peft = pytest.importorskip("peft")
    base, inputs = build(family), inputs_for(family)

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))

    options = {"drop_padding": family == "bert"}
    fused = adapted(fused_copy(base, **options)) if fuse_first else ff.fuse(adapted(copy.deepcopy(base)), **options)
    eager = adapted(base)
    assert_same(step(fused, inputs), step(eager, inputs))
    assert "feed_forward" in operations(fused, inputs)
    merged = fused.merge_and_unload()
    assert "feed_forward" in operations(merged, inputs)
    assert_same(real_logits(merged, inputs), real_logits(eager, inputs))


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("family", ["bert", "mixtral", "t5"])
def test_offloading(family, fuse_first):
    accelerate = pytest.importorskip("accelerate")
    eager, inputs = build(family), inputs_for(family, "left")
    options = {"drop_padding": family == "bert"}
    model = fused_copy(eager, **options) if fuse_first else copy.deepcopy(eager)
    accelerate.cpu_offload(model, execution_device=torch.device(DEVICE))
    ff.fuse(model, **options)
    assert next(model.parameters()).is_meta
    with torch.no_grad():
        assert_same(real_logits(model, inputs), real_logits(eager, inputs))
    assert "attention" in operations(model, inputs)


class Int8Linear(nn.Linear):
    """As bitsandbytes does it: a subclass whose `weight` is not the matrix."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) / 64, self.bias)


@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_quantised_layers(family):
    eager, inputs = build(family), inputs_for(family)
    for name, module in eager.named_modules():
        if type(module) is nn.Linear and "lm_head" not in name and "cls" not in name:
            module.__class__ = Int8Linear
            module.weight = nn.Parameter((module.weight * 64).round().to(torch.int8), requires_grad=False)
    fused = fused_copy(eager)
    assert_same(real_logits(fused, inputs), real_logits(eager, inputs))
    assert "Int8Linear" in str(ff.explain(fused))


_SMALL = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
OTHERS = {
    "bloom": {},
    "deberta-v2": {"intermediate_size": 48},
    "falcon": {},
    "mimo_v2_flash": {"intermediate_size": 48, "num_key_value_heads": 1},
}


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_are_left_alone_with_a_reason(family):
    config, inputs = hf.AutoConfig.for_model(family, **_SMALL | OTHERS[family]), text()
    stock = hf.AutoModel.from_config(copy.deepcopy(config)).to(DEVICE).eval()
    reason = f"{family.replace('-', '_')} is not one of the known families"
    with pytest.warns(UserWarning, match=reason):
        fused = fused_copy(stock)
    with pytest.warns(UserWarning, match=reason):
        loaded = hf.AutoModel.from_config(config, attn_implementation="fusedformer").to(DEVICE).eval()
    loaded.load_state_dict(stock.state_dict())
    for model in fused, loaded:
        assert torch.equal(model(**inputs)[0], stock(**inputs)[0])
    if family == "mimo_v2_flash":
        with pytest.warns(UserWarning, match=reason):
            loaded.set_attn_implementation("fusedformer")
        assert loaded.config._attn_implementation == stock.config._attn_implementation
        loaded.config._attn_implementation = "fusedformer"
        with pytest.raises(ValueError, match="does not know mimo_v2_flash"):
            loaded(**inputs)


def test_a_transformers_that_is_too_old_is_named(monkeypatch):
    model = build("bert")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.0rc1")
    with pytest.warns(UserWarning, match=r"transformers 4\.57\.0rc1 is too old: fusedformer needs 5\.17"):
        ff.fuse(model)
    assert [note.fused for note in ff.explain(ff.unfuse(model))] == [False]


def test_known_models_inside_another_are_fused():
    decoder = build("gpt2", add_cross_attention=True)
    eager = hf.EncoderDecoderModel(encoder=build("bert").bert, decoder=decoder).eval()
    fused, inputs = fused_copy(nn.ModuleList([eager]))[0], inputs_for("bart")
    assert "feed_forward" in operations(fused, inputs)
    assert_same(real_logits(fused, inputs), real_logits(eager, inputs))


def test_a_module_that_reads_the_mask_itself_keeps_its_model_unfused():
    class Mixer(nn.Module):
        def forward(self, hidden_states, attention_mask=None, **_):
            return attention_mask[:, 0].softmax(-1) @ hidden_states, None

    eager, inputs = build("bert"), text()
    eager.bert.encoder.layer[0].attention.self = Mixer()
    with pytest.warns(UserWarning, match="Mixer that may read the mask itself"):
        assert torch.equal(real_logits(fused_copy(eager), inputs), real_logits(eager, inputs))


def test_a_subclass_that_makes_its_own_mask_is_left_alone():
    class OwnMask(hf.LlamaModel):
        def forward(self, input_ids, attention_mask):
            x = self.embed_tokens(input_ids)
            mask = hf.masking_utils.create_causal_mask(self.config, x, attention_mask, None)
            return super().forward(inputs_embeds=x, attention_mask=mask + torch.eye(9, device=DEVICE))

    eager, inputs = build("llama", kind=OwnMask), text()
    with pytest.warns(UserWarning, match="OwnMask that may read the mask itself"):
        assert torch.equal(fused_copy(eager)(**inputs)[0], eager(**inputs)[0])


def test_switching_back_to_eager_is_followed_and_reported():
    """Whisper does this by itself when asked for token timestamps."""
    eager, inputs = build("whisper"), inputs_for("whisper")
    fused = fused_copy(eager)
    fused.config._attn_implementation = "eager"
    assert not operations(fused, inputs) and 'its attention is set to "eager"' in str(ff.explain(fused))
    assert_same(real_logits(fused, inputs), real_logits(eager, inputs))


def test_sparse_attention_keywords_are_refused():
    with pytest.raises(NotImplementedError, match="block_indices"):
        ff.fuse(build("llama"))(**text(), block_indices=torch.zeros(1))


def test_experts_can_be_chosen_at_load_time():
    eager, inputs = build("mixtral"), text()
    loaded = build("mixtral", experts_implementation="fusedformer")
    loaded.load_state_dict(eager.state_dict())
    with torch.no_grad(), on_kernels("route"):
        assert_same(real_logits(loaded, inputs), real_logits(eager, inputs))


def test_importing_fusedformer_first_registers_the_name_without_importing_transformers(tmp_path):
    program = """
import sys, torch, fusedformer as ff
ff.fuse(torch.nn.MultiheadAttention(8, 2))
assert "transformers" not in sys.modules
from transformers import AttentionInterface, AttentionMaskInterface
assert "fusedformer" in AttentionInterface() and "fusedformer" in AttentionMaskInterface()
assert not [finder for finder in sys.meta_path if type(finder).__module__.startswith("fusedformer")]
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


HUB_LAYERS = """
import torch
calls = []

class RMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        calls.append("norm")
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

class SiLU(torch.nn.Module):
    def forward(self, input):
        calls.append("activation")
        return torch.nn.functional.silu(input)
"""


@pytest.mark.parametrize("owner", ["kernels-community", "someone"])
def test_kernels_from_the_hub(owner, tmp_path):
    hub = pytest.importorskip("kernels")
    (path := tmp_path / f"kernels--{owner}--layers.py").write_text(HUB_LAYERS)
    layers, stock, inputs = runpy.run_path(str(path)), build("llama"), inputs_for("llama")
    mapping = {name: {DEVICE: mock.Mock(load=lambda name=name: layers[name])} for name in ("RMSNorm", "SiLU")}

    def kernelize(model):
        with hub.use_kernel_mapping(mapping, inherit_mapping=False):
            return hub.kernelize(model, mode=hub.Mode.INFERENCE, device=DEVICE)

    def hub_calls(model):
        layers["calls"].clear()
        assert_same(real_logits(model, inputs), real_logits(stock, inputs))
        return len(layers["calls"])

    model, is_trusted = kernelize(copy.deepcopy(stock)), owner == "kernels-community"
    assert hub_calls(model) == 4
    ff.fuse(model, drop_padding=True, cuda_graphs=True)
    notes = ff.explain(kernelize(model))  # transformers does this again when the model's mode changes.
    assert any([*(note.reason for note in notes), *notes.padding.values(), *notes.graphs.values()]) != is_trusted
    assert hub_calls(model) == (0 if is_trusted else 4)
    assert hub_calls(ff.unfuse(model)) == 4
