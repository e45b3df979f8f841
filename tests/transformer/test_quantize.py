"""`ff.quantize` on whole models."""

import contextlib
import copy
import io
import sys

import pytest
import torch
from torch import nn

import fusedformer as ff
from fusedformer.kernels.gemm.formats import scheme_of
from fusedformer.kernels.runtime.device import Target, pretend
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.layer.quantized import QuantizedLinear
from fusedformer.models import CausalLM, Config
from support.graphs import graphs
from support.huggingface import Shapes, build, generate, inputs_for, real_logits
from support.judge import DEVICE, on_kernels, randn
from support.replays import replaying

ao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")
SCHEMES = ["fp8", "int8-weights"]
LOSS = {"fp8": 0.2, "int8-weights": 0.04}  # of these random models, relative to the size of their results


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


def encoder(layers=2, dtype=torch.float32, **options):
    layer = nn.TransformerEncoderLayer(32, 2, 144, 0.0, "gelu", batch_first=True, device=DEVICE, dtype=dtype, **options)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).eval()


def error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def quantized_names(model):
    return {name for name, weight in model.named_parameters() if scheme_of(weight)}


def assert_quantized(model, call, scheme, **options):
    """Close to the stock model and not equal to it, on the kernels alone, and the same on PyTorch's operators."""
    expected = call(model)
    assert ff.quantize(model, scheme, **options) is model
    with on_kernels("projections", "hidden_forward", "product") as launches, ff.record_paths() as paths:
        result = call(model)
    assert all(path.backend == "triton" for path in paths)
    assert 1e-4 < error(result, expected) < LOSS[scheme]
    with ff.backend("torch"):  # In FP8, a value near the middle of two numbers may go either way.
        assert error(call(model), result) < (0.3 * error(result, expected) if scheme == "fp8" else 1e-4)
    return [launch.name for launch in launches]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_that_drops_its_padding(scheme, norm_first):
    x, padding = randn(2, 9, 32), torch.arange(9, device=DEVICE) >= torch.tensor([[9], [4]], device=DEVICE)
    model = encoder(norm_first=norm_first)
    names = assert_quantized(model, lambda m: m(x, src_key_padding_mask=padding)[~padding], scheme, drop_padding=True)
    # Attention's result is the only tensor of a layer that takes a pass of its own. The input may take one more.
    assert names.count("quantize_rows") == (2 + (not norm_first) if scheme == "fp8" else 0)
    assert sum(name not in ("quantize_rows", "split_streamed") for name in names) == 2 * 7  # as in bfloat16
    assert model.drop_padding and len(quantized_names(model)) == 8


@pytest.mark.parametrize("scheme", SCHEMES)
def test_cross_attention_and_attention_alone(scheme):
    model = nn.Transformer(32, 2, 1, 1, 48, 0.0, batch_first=True, device=DEVICE).eval()
    source, target = randn(2, 5, 32), randn(2, 3, 32)
    assert_quantized(model, lambda m: m(source, target), scheme)
    for options, key in ({}, source), ({"kdim": 16, "vdim": 16}, randn(2, 5, 16)):
        attention = nn.MultiheadAttention(32, 2, batch_first=True, device=DEVICE, **options)
        expected = attention(target, key, key)[0]
        assert 1e-4 < error(ff.quantize(attention, scheme)(target, key, key)[0], expected) < LOSS[scheme]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["bert", "t5", "llama", "gpt2", "mixtral", "modernbert"])
def test_hugging_face_models(family, scheme):
    every_expert = {"num_experts_per_tok": 3} if family == "mixtral" else {}  # Rounding cannot change the choice.
    model, inputs = build(family, **every_expert), inputs_for(family)
    options = {"drop_padding": True} if family in ("bert", "llama") else {}
    assert_quantized(model, lambda m: real_logits(m, inputs), scheme, **options)
    assert all(not note.reason for note in ff.explain(model) if note.kind != f"weights in {scheme}")
    assert not options or not any(ff.explain(model).padding.values())
    in_layers = {name for name, x in model.named_parameters() if x.dim() > 1 and ".0." in name}
    exact = {name.split(".")[-2] for name in in_layers - quantized_names(model)}
    assert exact <= {"gate", "relative_attention_bias"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_norm_hands_its_fp8_copy_to_the_models_own_code(mode):
    model, inputs = ff.quantize(build("llama", num_hidden_layers=2), "fp8"), inputs_for("llama", length=5)
    with mode():
        with on_kernels() as launches:
            result = model(**inputs).logits
        assert [launch.name for launch in launches].count("quantize_rows") == 2  # each layer's attention result
        model.model.norm.register_forward_hook(lambda *_: None)  # No copy is made now.
        assert torch.equal(model(**inputs).logits, result)


@pytest.mark.parametrize("writer", ["norm's hook", "pre-hook", "global hook", "patch", "subclass"])
def test_a_write_that_pytorch_does_not_count_reaches_the_linear(writer):
    def logits(double):
        model = copy.deepcopy(quantized)
        layer, cleanup = model.model.layers[0], contextlib.nullcontext()
        norm, mlp, forward = layer.post_attention_layernorm, layer.mlp, layer.mlp.forward
        if writer == "norm's hook":
            norm.register_forward_hook(lambda module, args, out: double(out))
        elif writer == "pre-hook":
            mlp.register_forward_pre_hook(lambda module, args: double(args[0]))
        elif writer == "global hook":
            hook = nn.modules.module.register_module_forward_hook
            cleanup = hook(lambda module, args, out: double(out) if module is norm else None)
        elif writer == "patch":
            mlp.forward = lambda x: forward(double(x))
        else:
            layer.mlp = nn.Sequential(type("Double", (nn.Module,), {"forward": lambda self, x: double(x)})(), mlp)
        with cleanup, on_kernels("norm_forward"):
            return model(**inputs).logits

    quantized, inputs = ff.quantize(build("llama"), "fp8"), {"input_ids": torch.tensor([[3, 4, 5]], device=DEVICE)}
    assert torch.equal(logits(lambda x: (x.data.mul_(2), x)[1]), logits(lambda x: 2 * x))


def test_generation_reads_int8_weights_alone():
    model, inputs = build("llama", tie_word_embeddings=False), inputs_for("llama", "left")
    expected = generate(model, inputs, max_new_tokens=2)[1]
    ff.quantize(model, "int8-weights")
    with on_kernels("projections"), Shapes() as shapes:
        logits = generate(model, inputs, max_new_tokens=2)[1]
    assert error(logits[0], expected[0]) < LOSS["int8-weights"]
    assert not [op for op, _ in shapes.seen if "mm" in op.name() and "bmm" not in op.name()]
    tied = ff.quantize(build("llama", tie_word_embeddings=True), "int8-weights")
    assert tied.lm_head.weight is tied.model.embed_tokens.weight and not scheme_of(tied.lm_head.weight)


def test_int8_scales_favour_a_column_with_an_outlier():
    model = encoder(1)
    weight = model.layers[0].linear2.weight
    weight[0, 7], weight[1] = 1.0, 0.0
    stored = ff.quantize(model, "int8-weights").layers[0].linear2.weight
    errors = (stored.dequantize() - weight).abs() / stored.scale
    assert errors.max() <= 0.501 and errors[2:, 7].mean() < 0.25 * errors[2:].mean()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("experts", [None, 3])
def test_our_own_models(scheme, experts):
    sizes = {"d_model": 32, "num_heads": 2, "d_ff": 48, "num_layers": 1}
    model = CausalLM(Config(vocab_size=40, **sizes, num_experts=experts)).to(DEVICE).eval()
    tokens = torch.randint(40, (2, 5), device=DEVICE)
    names = assert_quantized(model, lambda m: m(tokens), scheme)
    assert names.count("norm_forward") == 3  # The blocks are still read, and not called.
    assert not [name for name in quantized_names(model) if "router" in name]
    assert model.generate(tokens, 2).shape == (2, 7)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_weights_take_half_the_memory(scheme):
    def stored(weight):
        return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]] if scheme_of(weight) else [weight]

    model = nn.TransformerEncoderLayer(512, 8, 2048, dtype=torch.bfloat16)
    before = sum(weight.nbytes for weight in model.parameters())
    parts = [part for weight in ff.quantize(model, scheme).parameters() for part in stored(weight)]
    assert sum(part.untyped_storage().nbytes() for part in parts) < 0.51 * before and not list(model.buffers())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_saving_and_loading(scheme):
    model, x = ff.quantize(encoder(1), scheme), randn(1, 3, 32)
    state, whole = io.BytesIO(), io.BytesIO()
    torch.save(model.state_dict(), state), torch.save(model, whole)
    state.seek(0), whole.seek(0)
    other = ff.quantize(encoder(1), scheme)
    other.load_state_dict(torch.load(state, weights_only=True))
    for again in other, torch.load(whole, weights_only=False), copy.deepcopy(model):
        assert torch.equal(again(x), model(x))
    with pytest.raises(ValueError, match="in_proj_weight is not quantised as"):
        other.load_state_dict(encoder(1).state_dict())
    other.share_memory().bfloat16().load_state_dict(model.state_dict())
    with torch.inference_mode():
        assert torch.equal(other(x.bfloat16()), model.bfloat16()(x.bfloat16()))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama", "int8-weights"), ("mixtral", "fp8"), ("bert", "fp8"), ("t5", "int8-weights"), ("bart", "fp8")],
)
def test_save_pretrained(family, scheme, tmp_path):
    model, inputs = ff.quantize(build(family, tie_word_embeddings=True), scheme), inputs_for(family)
    loaded = model
    for folder in "first", "again":
        loaded.save_pretrained(tmp_path / folder)
        loaded = ff.fuse(type(model).from_pretrained(tmp_path / folder).to(DEVICE)).float()
    assert quantized_names(loaded) == quantized_names(model)
    with ff.backend("torch"):
        torch.testing.assert_close(real_logits(loaded, inputs), real_logits(model, inputs))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_gpt2_keeps_the_layout_of_its_files(scheme, tmp_path):
    model, inputs = build("gpt2"), inputs_for("gpt2")
    shapes = {name: x.shape for name, x in model.state_dict().items()}
    loaded = ff.quantize(model, scheme)
    assert {name: x.shape for name, x in model.state_dict().items()} == shapes
    for folder in "first", "again":
        loaded.save_pretrained(tmp_path / folder)
        loaded = ff.fuse(type(model).from_pretrained(tmp_path / folder).to(DEVICE))
    other = ff.quantize(build("gpt2"), scheme)
    other.load_state_dict(model.state_dict())
    for again in loaded, other, copy.deepcopy(model):
        assert quantized_names(again) == quantized_names(model)
        with ff.backend("torch"):
            assert torch.equal(real_logits(again, inputs), real_logits(model, inputs))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["nn", "ours", "mixtral", "t5"])
def test_a_cast_reaches_the_quantised_weights(family, scheme):
    """The result is that of a model which was cast before, to a dtype that holds its weights exactly."""
    tokens = torch.randint(40, (2, 5), device=DEVICE)
    if family == "nn":
        model, x = encoder(1), randn(2, 5, 32)
        call = lambda m: m(x.to(m.layers[0].norm1.weight.dtype))  # noqa: E731
    elif family == "ours":
        model = CausalLM(Config(vocab_size=40, d_model=32, num_heads=2, d_ff=48, num_layers=1, num_experts=3))
        model, call = model.to(DEVICE).eval(), lambda m: m(tokens)
    else:
        model, call = build(family), lambda m: m(tokens, labels=tokens).logits
    model.bfloat16().half().float()
    late = ff.quantize(copy.deepcopy(model), scheme)
    for cast in lambda m: m.half(), lambda m: m.to(DEVICE, torch.bfloat16), lambda m: m.float():
        early, late = ff.quantize(cast(copy.deepcopy(model)), scheme), copy.deepcopy(cast(late))
        assert [x.dtype for x in late.parameters()] == [x.dtype for x in early.parameters()]
        with ff.backend("torch"):
            assert torch.equal(call(late), call(early))
    with on_kernels("hidden_forward"):
        assert call(late.bfloat16()).dtype == torch.bfloat16


def test_a_model_that_torchao_quantised_stays_fused():
    model, inputs = build("llama"), inputs_for("llama")
    ao.quantize_(model, ao.Int8WeightOnlyConfig(granularity=ao.PerRow(), version=2))
    expected = real_logits(model, inputs)
    ff.fuse(model)
    assert type(model.lm_head) is QuantizedLinear
    with on_kernels("hidden_forward", "projections"):
        assert error(real_logits(model, inputs), expected) < 1e-5


def test_other_schemes_of_torchao_are_called():
    model, inputs = build("llama"), inputs_for("llama")
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig(version=2))
    expected = real_logits(model, inputs)
    ff.fuse(model)
    with ff.record_paths() as paths:
        assert error(real_logits(model, inputs), expected) < 1e-2
    assert not {"linear", "feed_forward"} & {path.op for path in paths}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_torchao_multiplies_the_weights_of_an_unfused_model(scheme):
    if scheme == "fp8" and DEVICE == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch takes no row scales on a CPU")
    mixtral = build("mixtral", num_experts_per_tok=3, experts_implementation="grouped_mm")
    inputs, x = inputs_for("mixtral"), randn(2, 5, 32)
    for model, call in (mixtral, lambda m: real_logits(m, inputs)), (encoder(1), lambda m: m(x)):
        expected = call(model)
        ff.unfuse(ff.quantize(model, scheme))
        assert QuantizedLinear not in map(type, model.modules()) and quantized_names(model)
        assert error(call(model), expected) < LOSS[scheme]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_is_replayed(scheme, replays):
    model, x = ff.quantize(encoder(3, torch.bfloat16), scheme), randn(1, 5, 32, dtype=torch.bfloat16)
    first, count = model(x), len(replays)
    assert torch.equal(model(x), first) and len(replays) == count + 3
    with torch.enable_grad():
        assert torch.equal(model(x), first) and torch.equal(model(x), first)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_encoder_keeps_its_cuda_graphs(scheme):
    model, x = ff.fuse(encoder(1), cuda_graphs=True), randn(1, 5, 32)
    with graphs(kernels=True) as made:
        model(x)
        ff.quantize(model, scheme)
        results = [model(x) for _ in range(3)]
    torch.testing.assert_close(results[-1], ff.fuse(model)(x))
    assert len(made) == 2 and (DEVICE == "cuda" or (made[1].replays and "projections" in made[1].launches))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_decoding_step_is_a_cuda_graph(scheme):
    model, inputs = ff.quantize(build("llama"), scheme, cuda_graphs=True), inputs_for("llama", "left")
    expected = generate(model, inputs, max_new_tokens=3)[0]
    with graphs(kernels=True) as made:
        assert torch.equal(model.generate(**inputs, max_new_tokens=3, do_sample=False), expected)
    if DEVICE == "cpu":  # Q, K and V are one launch, and so are the output and an int8 head.
        step = [name.partition(" ")[0] for name in made[-1].launches]
        assert made[-1].replays and step.count("projections") == 2 + (scheme != "fp8")
        assert step.count("hidden_forward") == 1 and step.count("quantize_rows") == (scheme == "fp8")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compile_and_autocast(scheme):
    model, x = ff.quantize(encoder(1), scheme), randn(1, 5, 32)
    with on_kernels("projections"):
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected := model(x))
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels("projections"):
        assert error(model(x), expected) < 0.05


def test_a_hook_still_sees_its_linear():
    model, seen = encoder(1), []
    model.layers[0].linear1.register_forward_hook(lambda module, args, out: seen.append(out.shape))
    ff.quantize(model, "fp8")(randn(1, 5, 32))
    assert seen == [(1, 5, 144)] and type(model.layers[0].linear1) is QuantizedLinear


def test_a_weight_that_other_code_reads_stays_exact():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called, self.layer = nn.Linear(32, 32), nn.Linear(32, 32), encoder(1).layers[0]

        def forward(self, x):
            return self.layer(self.called(x) @ self.read.weight)

    names = quantized_names(ff.quantize(nn.ModuleList([Block()]), "fp8"))
    assert "0.called.weight" in names and "0.read.weight" not in names


def test_explain_says_what_multiplies():
    model = ff.quantize(encoder(1), "fp8")
    assert ff.explain(model)[-1] == ("", "weights in fp8", True, "")
    with pretend(Target.of(80)), record_launches(execute=False) as launches:
        reason = ff.explain(model)[-1].reason
        model(randn(1, 5, 32))
    assert reason.startswith("sm_80 has no FP8 tensor cores, so PyTorch's operators")
    assert {launch.name for launch in launches} == {"attention_fwd", "norm_forward"}


def test_training_is_refused():
    model, x = ff.quantize(encoder(1), "fp8").train(), randn(1, 5, 32)
    with torch.enable_grad():
        with pytest.raises(NotImplementedError, match="cannot be trained"):
            model(x).sum().backward()
        with pytest.raises(NotImplementedError, match="cannot be trained"):
            model.requires_grad_()(x)


def test_errors_leave_the_model_as_it_was(monkeypatch):
    model = encoder(1)
    before = [*model.parameters(), *map(type, model.modules())]
    with pytest.raises(ValueError, match="scheme must be"):
        ff.quantize(model, "int4")
    with pytest.raises(TypeError, match="colour"):
        ff.quantize(model, "fp8", colour=True)
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"fusedformer\[quantize\]"):
        patch.setitem(sys.modules, "torchao.quantization", None)
        ff.quantize(model, "fp8")
    from_hp, calls = ao.Float8Tensor.from_hp, iter(range(2))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):  # The third weight fails.
        patch.setattr(ao.Float8Tensor, "from_hp", lambda *a, **k: (next(calls), from_hp(*a, **k))[1])
        ff.quantize(model, "fp8")
    assert all(a is b for a, b in zip(before, [*model.parameters(), *map(type, model.modules())], strict=True))
    with pytest.raises(ValueError, match='as "fp8" already'):
        ff.quantize(ff.quantize(model, "fp8"), "int8-weights")
    with pytest.raises(ValueError, match="no layer with weights"), pytest.warns(match="left this Linear"):
        ff.quantize(nn.Linear(4, 4), "fp8")


def test_compare_takes_a_scheme(monkeypatch):
    monkeypatch.setattr(sys.modules["fusedformer.compare"], "WARM_SECONDS", 0.0)
    model, inputs = build("llama"), inputs_for("llama")
    with ff.backend("torch"):
        report = ff.compare(model, kwargs=inputs, scheme="int8-weights")
    assert 1e-3 < report.error < LOSS["int8-weights"] and "int8-weights" in str(report)
    assert not quantized_names(model) and not hasattr(model.config, "quantization_config")
    with pytest.raises(ValueError, match="does not go with train"):
        ff.compare(model, kwargs=inputs, scheme="fp8", train=True)


def with_lora(model, targets="all-linear", **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:TorchaoLoraLinear")
@pytest.mark.parametrize(
    ("family", "scheme", "adapter_first"),
    [("llama", "fp8", False), ("llama", "int8-weights", True), ("bert", "fp8", True), ("gpt2", "int8-weights", False)],
)
def test_an_adapter_on_a_quantised_weight(family, scheme, adapter_first):
    base, inputs = build(family, tie_word_embeddings=True), inputs_for(family, length=5)
    without = ff.quantize(copy.deepcopy(base), scheme)
    model = with_lora(base if adapter_first else copy.deepcopy(without))
    model = ff.quantize(model, scheme) if adapter_first else model
    assert len(quantized_names(model)) == len(quantized_names(without))
    assert not [note for note in ff.explain(model) if note.reason]
    with on_kernels("hidden_forward"):
        result = real_logits(model, inputs)
    with ff.backend("torch"):
        with nn.modules.module.register_module_forward_hook(lambda *_: None):  # PEFT's own code runs.
            assert error(result, real_logits(model, inputs)) < (0.02 if scheme == "fp8" else 1e-4)
        before, plain = real_logits(model, inputs), real_logits(without, inputs)
        assert error(result, plain) > 0.2
        with model.disable_adapter():
            assert torch.equal(real_logits(model, inputs), plain)
        for merge in model.merge_adapter, model.merge_and_unload:
            with pytest.raises(NotImplementedError, match=r"merge_and_unload\(\) before ff.quantize"):
                merge()
        assert torch.equal(real_logits(model, inputs), before)
        with torch.enable_grad(), pytest.raises(NotImplementedError, match="cannot be trained"):
            real_logits(model, inputs).sum().backward()
        assert torch.equal(real_logits(model.unload(), inputs), plain)


def test_an_adapter_that_was_merged_before_stays_merged():
    model, inputs = with_lora(build("llama")), inputs_for("llama")
    expected = real_logits(model, inputs)
    model.merge_adapter()
    with pytest.raises(NotImplementedError, match="or taken out of one"):
        ff.quantize(model, "int8-weights").unmerge_adapter()
    with ff.backend("torch"):
        assert error(real_logits(model, inputs), expected) < LOSS["int8-weights"]


def test_a_weight_that_its_adapter_reads_stays_exact():
    with pytest.warns(match="2 modules have an adapter.*merge_and_unload"):
        model = ff.quantize(with_lora(build("llama"), ["q_proj", "up_proj"], use_dora=True), "fp8")
    assert len(quantized_names(model)) == 5
    with pytest.raises(ValueError, match=r"no layer with weights.*merge_and_unload"):
        ff.quantize(with_lora(build("llama"), use_dora=True), "fp8")


def test_an_adapter_can_still_be_saved_with_its_whole_modules(tmp_path):
    model = with_lora(build("llama", tie_word_embeddings=False), ["q_proj", "lm_head"], modules_to_save=["down_proj"])
    model.save_pretrained(tmp_path / "before")
    ff.quantize(model, "int8-weights").save_pretrained(tmp_path / "after")
    before, after = (tmp_path / name / "adapter_model.safetensors" for name in ("before", "after"))
    assert before.read_bytes() == after.read_bytes()


@pytest.mark.parametrize("size", [37, 40, 43])
def test_an_int8_head_is_resized(size):
    original, inputs = ff.quantize(build("llama", tie_word_embeddings=False), "int8-weights"), inputs_for("llama")
    inputs["input_ids"] %= 37
    model = copy.deepcopy(original)
    model.resize_token_embeddings(size)
    with ff.backend("torch"):
        result, expected = real_logits(model, inputs), real_logits(original, inputs)
    assert (result.shape[1], model.config.vocab_size, expected.shape[1]) == (size, size, 40)
    torch.testing.assert_close(result[:, :37], expected[:, :37])
    assert ("lm_head.weight" in quantized_names(model)) == (size == 40)
    assert not [note for note in ff.explain(model) if note.reason]


def test_a_base_model_is_saved_without_its_head(tmp_path):
    model = ff.quantize(build("llama"), "int8-weights").model
    model.save_pretrained(tmp_path)
    assert quantized_names(type(model).from_pretrained(tmp_path)) == quantized_names(model)


def test_a_model_that_was_built_from_the_same_config_is_not_saved_as_quantised(tmp_path):
    model = build("llama")
    other = type(model)(model.config)
    ff.quantize(model, "fp8")
    assert model.config is model.model.layers[0].self_attn.config
    other.save_pretrained(tmp_path)
    torch.testing.assert_close(type(other).from_pretrained(tmp_path).state_dict(), other.state_dict())
