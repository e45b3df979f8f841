"""PEFT's LoRA on fused models, beside the same on stock ones."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import fusedformer as ff
from support.graphs import graphs
from support.huggingface import assert_same, build, inputs_for, real_logits, step
from support.judge import DEVICE, on_kernels, randn

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def settings(targets="all-linear", **options):
    return peft.LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)


def pair(base, config, fuse_first=False, change=lambda model: None, **options):
    """The stock and the fused model, with the same adapters."""

    def adapted(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
        change(model)
        return model

    other = copy.deepcopy(base)
    return adapted(base), adapted(ff.fuse(other, **options)) if fuse_first else ff.fuse(adapted(other), **options)


def called_adapters(model, call):
    """The names of the Linears whose adapter PEFT's own code ran."""
    names = {id(x.weight): name.split(".")[-3] for name, x in model.named_modules() if ".lora_A." in name}
    with Watch(names) as watch:
        call()
    return watch.seen


class Watch(torch.overrides.TorchFunctionMode):
    def __init__(self, names):
        super().__init__()
        self.names, self.seen = names, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.linear and id(args[1]) in self.names:
            self.seen.add(self.names[id(args[1])])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "fuse_first"), [("bert", True), ("bart", False), ("t5", True), ("gpt2", False), ("modernbert", True)]
)
def test_every_linear_of_a_family(family, fuse_first):
    inputs, options = inputs_for(family), {"drop_padding": family == "bert"}
    stock, fused = pair(build(family), settings(), fuse_first, **options)
    with on_kernels() as without:
        step(ff.fuse(build(family), **options), inputs)
    with on_kernels("hidden_backward", *{launch.name for launch in without if "norm" in launch.name}):
        result = step(fused, inputs)
    assert_same(result, step(stock, inputs))
    assert not [note for note in ff.explain(fused) if note.reason]
    assert family != "bert" or not any(ff.explain(fused).padding.values())


def test_mpnet():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    hf = pytest.importorskip("transformers")
    base, inputs = hf.MPNetForMaskedLM(hf.MPNetConfig(vocab_size=40, **sizes)).to(DEVICE), inputs_for("bert")
    stock, fused = pair(base, settings(["q", "v", "o", "dense"]))
    with on_kernels("hidden_backward", "attention_fwd"):
        assert_same(step(fused, inputs), step(stock, inputs))


@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_decoder_runs_its_adapters_on_the_kernels(fuse_first):
    inputs, (stock, fused) = inputs_for("llama"), pair(build("llama"), settings(), fuse_first, drop_padding=True)
    assert_same(step(fused, inputs), step(stock, inputs))
    with ff.backend("triton"):
        assert called_adapters(fused, lambda: fused(**inputs)) == set()
    assert len(called_adapters(stock, lambda: stock(**inputs))) == 7


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("targets", [["linear1", "linear2"], ["out_proj"]])
def test_torch_nn_layers(targets, fuse_first):
    base = nn.Transformer(32, 2, 1, 1, 48, 0.0, batch_first=True, device=DEVICE)
    stock, fused = pair(base, settings(targets), fuse_first, drop_padding=True)
    inputs, results = (randn(2, 5, 32, grad=True), randn(2, 3, 32)), []
    for model in fused, stock:
        with ff.backend("triton"), ff.record_paths() as paths:
            out = model(*inputs)
        leaves = [inputs[0], *(x for x in model.parameters() if x.requires_grad)]
        results.append((out, torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)))
        assert model is stock or [path.op for path in paths].count("feed_forward") == 2
    assert_same(*results)


def test_an_adapter_round_a_whole_multihead_attention():
    base = nn.Transformer(32, 2, 1, 1, 48, 0.0, batch_first=True, device=DEVICE)
    stock, fused = pair(base, settings(["self_attn", "multihead_attn"]))
    inputs = randn(2, 5, 32, grad=True), randn(2, 3, 32)
    expected = stock(*inputs)  # Under no_grad, PyTorch's fast path would skip the adapters.
    with torch.no_grad(), on_kernels("hidden_forward"):
        assert_same(fused(*inputs), expected)
    assert_same(*[torch.autograd.grad(model(*inputs).sin().sum(), inputs[0]) for model in (fused, stock)])


def test_cuda_graphs_follow_the_adapters():
    inputs, (stock, fused) = inputs_for("bert"), pair(build("bert"), settings(), cuda_graphs=True, drop_padding=True)
    with torch.no_grad(), graphs() as made:
        for change in "enable_adapter_layers", "disable_adapter_layers", "enable_adapter_layers", "merge_adapter":
            getattr(stock, change)(), getattr(fused, change)()
            for _ in range(2):
                assert_same(real_logits(fused, inputs), real_logits(stock, inputs))
    assert made


def test_our_own_model():
    base = ff.models.CausalLM(ff.models.Config(40, 32, 2, 1, 48, gated=True)).to(DEVICE)
    model, tokens = peft.inject_adapter_in_model(settings(["qkv", "up", "out"]), base), inputs_for("llama")["input_ids"]
    with on_kernels("hidden_forward"):
        result = model(tokens)
    for module in model.modules():
        if hasattr(module, "merge"):
            module.merge()
    assert_same(result, model(tokens))


def add_second(model, **options):
    model.add_adapter("second", settings(["q_proj", "up_proj", "down_proj"], **options))
    model.base_model.set_adapter(["default", "second"])
    model.eval()


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_several_adapters_disabling_merging_and_mixed_batches():
    inputs, models = inputs_for("llama"), pair(build("llama"), settings(use_rslora=True), change=add_second)

    def check(function, is_fused=True):
        with ff.record_paths() as paths:
            assert_same(*map(function, models))
        assert any(path.op == "feed_forward" for path in paths) == is_fused

    def disabled(model):
        with model.disable_adapter():
            return real_logits(model, inputs)

    def merged(model):
        model.merge_adapter()
        return real_logits(model, inputs)

    check(lambda model: step(model, inputs))
    check(lambda model: real_logits(model, inputs, adapter_names=["second", "__base__"]), is_fused=False)
    check(disabled)
    check(merged)
    check(disabled, is_fused=False)  # PEFT unmerges in this call.
    check(lambda model: real_logits(model, inputs))
    assert not any(getattr(module, "merged", False) for module in models[1].modules())


def test_an_adapter_with_a_bias():
    inputs, (stock, fused) = inputs_for("bert"), pair(build("bert"), settings(lora_bias=True))
    with on_kernels("hidden_backward"):
        assert_same(step(fused, inputs), step(stock, inputs))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_adapter_dropout_draws_what_stock_draws(backend):
    inputs, results = inputs_for("llama"), []
    for model in pair(build("llama"), settings(lora_dropout=0.5)):
        torch.manual_seed(2)
        with ff.backend(backend), ff.record_paths() as paths:
            results.append(step(model.train(), inputs))
    assert_same(*results)
    assert any(path.op == "feed_forward" for path in paths)
    assert not torch.allclose(results[1]["logits"], step(model, inputs)["logits"], atol=1e-2)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_bfloat16_weights(autocast):
    inputs, (stock, fused) = inputs_for("llama"), pair(build("llama").bfloat16(), settings())
    exact = step(copy.deepcopy(stock).float(), inputs)
    with torch.autocast(DEVICE, torch.bfloat16, autocast), on_kernels("hidden_backward"):
        results = step(fused, inputs), step(stock, inputs)
    ours, theirs = (sum((x[name] - exact[name]).norm() / exact[name].norm() for name in exact) for x in results)
    assert ours < 1.5 * theirs and {x.dtype for x in results[0].values()} == {torch.float32}


@pytest.mark.parametrize(
    ("config", "change", "reason"),
    [
        (settings(use_dora=True), None, "DoraLinearVariant"),
        (peft.IA3Config(target_modules=["up_proj"], feedforward_modules=[], init_ia3_weights=False), None, "ia3"),
        (settings(lora_dropout=1.0), lambda model: (add_second(model), model.train()), "a dropout of its own"),
    ],
)
def test_other_adapters_are_called(config, change, reason):
    inputs, (stock, fused) = inputs_for("llama"), pair(build("llama"), config, change=change or (lambda model: None))
    assert_same(step(fused, inputs), step(stock, inputs))
    assert reason in str(ff.explain(fused))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_adapters_dropout(reentrant):
    inputs, results = inputs_for("llama"), []
    stock, fused = pair(build("llama"), settings(lora_dropout=0.5))
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fused.enable_input_require_grads()
    for model in stock, fused:
        torch.manual_seed(2)
        with on_kernels("hidden_backward") if model is fused else contextlib.nullcontext():
            results.append(step(model.train(), inputs | {"use_cache": False}))
    assert_same(*results)
