"""A model that was patched or edited gives its stock answer, whether that happened before `fuse` or after."""

import copy
import functools
import inspect
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import prune_linear_layer

import fusedformer as ff
from support.huggingface import assert_same, build, fused_copy, inputs_for, real_logits, step, text
from support.judge import DEVICE


@pytest.fixture(autouse=True)
def on_pytorchs_path():
    """What is tested here is decided above the kernels."""
    with ff.backend("torch"):
        yield


def distorted(function, wraps=False):
    """The function, with its first floating result changed in a way that no norm undoes."""

    def patch(*args, **keywords):
        result = function(*args, **keywords)
        first, *rest = result if type(result) is tuple else (result,)
        if torch.is_tensor(first) and first.is_floating_point():
            first = first + 0.3 * first.sin().square()
        return (first, *rest) if type(result) is tuple else first

    if function.__name__.endswith("_chunk"):  # Its caller counts its parameters.
        patch.__signature__ = inspect.signature(function)
    return functools.wraps(function)(patch) if wraps else patch


@pytest.mark.parametrize("family", ["bert", "distilbert", "t5", "bart", "vit", "gpt2", "gemma2", "mixtral"])
def test_a_patch_on_any_one_method_of_any_class(family):
    stock, inputs = build(family, use_cache=False), inputs_for(family)
    earlier = fused_copy(stock, drop_padding=family.endswith("bert"))
    kinds = dict.fromkeys(type(module) for module in stock.modules() if not isinstance(module, hf.PreTrainedModel))
    methods = [(kind, name) for kind in kinds for name, x in vars(kind).items() if inspect.isfunction(x)]
    for count, (kind, name) in enumerate(pair for pair in methods if not pair[1].startswith("__")):
        with torch.no_grad(), mock.patch.object(kind, name, distorted(getattr(kind, name), wraps=count % 2)):
            expected = real_logits(stock, inputs)
            assert_same({(kind, name): real_logits(earlier, inputs)}, {(kind, name): expected})
            if name == "forward" and "Attention" in kind.__name__:
                assert_same(real_logits(fused_copy(stock), inputs), expected)
    assert not any(note.reason for note in ff.explain(earlier))


@pytest.mark.parametrize(
    ("family", "attention", "home", "name"),
    [
        ("bert", "eager", None, "apply_chunking_to_forward"),
        ("distilbert", "eager", None, "apply_chunking_to_forward"),
        ("bert", "eager", None, "eager_attention_forward"),
        ("t5", "eager", None, "eager_attention_forward"),
        ("llama", "eager", None, "repeat_kv"),
        ("bert", "sdpa", F, "scaled_dot_product_attention"),
        ("bart", "eager", F, "dropout"),
        ("bert", "eager", F, "gelu"),
        ("llama", "eager", F, "silu"),
    ],
)
def test_a_patched_function(family, attention, home, name):
    stock, inputs = build(family, attention, use_cache=False), inputs_for(family)
    fused, home = fused_copy(stock), home or sys.modules[type(stock).__module__]
    with mock.patch.object(home, name, distorted(getattr(home, name), wraps=True)):
        assert_same(real_logits(fused, inputs), real_logits(stock, inputs))
        assert name == "gelu" or any(note.reason for note in ff.explain(fused))


def test_attention_functions_of_the_users_own():
    own, inputs = distorted(ALL_ATTENTION_FUNCTIONS["sdpa"]), text(lengths=[9, 9])
    with mock.patch.dict(hf.AttentionInterface._global_mapping, {"sdpa": own, "own": own}):
        stock = build("bert", "sdpa")
        assert_same(real_logits(fused_copy(stock), inputs), real_logits(stock, inputs))
        stock = build("bert", "own")
        with pytest.warns(UserWarning, match='"own", which fuse does not know'):
            assert_same(real_logits(fused_copy(stock), inputs), real_logits(stock, inputs))


def test_a_patched_attention_gets_the_usual_mask():
    def forward(self, hidden_states, attention_mask=None, **_):
        return attention_mask[:, 0].softmax(-1) @ hidden_states, None

    stock, inputs = build("bert"), text()
    fused, attention = fused_copy(stock, drop_padding=True), stock.bert.encoder.layer[0].attention.self
    with mock.patch.object(type(attention), "forward", forward):
        assert_same(real_logits(fused, inputs), real_logits(stock, inputs))
    attention.forward = types.MethodType(forward, attention)
    with pytest.warns(UserWarning, match="may read the mask itself"):
        assert_same(real_logits(fused_copy(stock), inputs), real_logits(stock, inputs))


def prune(*names):
    """An edit that keeps one head of two in these projections, the last of which is the output's."""

    def edit(module):
        for name in names:
            kept = torch.arange(16, device=DEVICE)
            module.set_submodule(name, prune_linear_layer(module.get_submodule(name), kept, int(name == names[-1])))

    return edit


def put(name, value):
    return lambda module: setattr(module, name, copy.deepcopy(value))


def wrap(name):
    return lambda module: setattr(module, name, distorted(getattr(module, name)))


def drop_all(module):
    module.dropout.p, module.training = 1.0, True


def one_key_head(module):
    for name in "key", "value":
        setattr(module, name, prune_linear_layer(getattr(module, name), torch.arange(16, device=DEVICE)))


def pre_norm_output(module):
    output = hf.models.megatron_bert.modeling_megatron_bert.MegatronBertOutput(module.attention.self.config)
    output.dense, output.LayerNorm = module.output.dense, module.output.LayerNorm
    module.output = output.eval()


BERT, BART, T5, LLAMA = "bert.encoder.layer.0", "model.encoder.layers.0", "decoder.block.0", "model.layers.0"
EDITS = {
    "pruned bert": ("bert", f"{BERT}.attention", prune("self.query", "self.key", "self.value", "output.dense")),
    "pruned bart": ("bart", f"{BART}.self_attn", prune("q_proj", "k_proj", "v_proj", "out_proj")),
    "smaller heads": ("bert", f"{BERT}.attention.self", put("attention_head_size", 8)),
    "a stale count of heads": ("distilbert", "distilbert.transformer.layer.0.attention", put("n_heads", 4)),
    "one head of keys": ("bert", f"{BERT}.attention.self", one_key_head),
    "only a dropout trains": ("bert", f"{BERT}.attention.self.dropout", lambda module: module.train()),
    "only attention trains": ("bert", f"{BERT}.attention.self", drop_all),
    "another scale": ("bart", f"{BART}.self_attn", put("scaling", 0.9)),
    "a trained scale": ("bert", f"{BERT}.attention.self", put("scaling", nn.Parameter(torch.tensor(0.5)))),
    "a scale for each head": ("llama", f"{LLAMA}.self_attn", put("scaling", nn.Parameter(torch.rand(2, 1, 1)))),
    "default eps": ("bert", f"{BERT}.output", put("LayerNorm", nn.RMSNorm(32))),
    "a norm over two axes": ("bert", f"{BERT}.output", put("LayerNorm", nn.LayerNorm((9, 32)))),
    "a norm without weights": ("bart", BART, put("final_layer_norm", nn.LayerNorm(32, elementwise_affine=False))),
    "one weight in a norm": ("t5", f"{T5}.layer.0.layer_norm", put("weight", nn.Parameter(torch.tensor([2.0])))),
    "norm weights by head": ("qwen3", f"{LLAMA}.self_attn.q_norm", put("weight", nn.Parameter(torch.rand(2, 16)))),
    "another function in GELU": ("bert", f"{BERT}.intermediate.intermediate_act_fn", put("act", torch.tanh)),
    "another family's block": ("bert", BERT, pre_norm_output),
    "one more sublayer": ("t5", f"{T5}.layer", lambda layers: layers.append(nn.Tanh())),
    "a layer's own helper": ("bert", BERT, wrap("feed_forward_chunk")),
    "a block's own helper": ("distilbert", "distilbert.transformer.layer.0.ffn", wrap("ff_chunk")),
    "a norm's own helper": ("gemma2", f"{LLAMA}.input_layernorm", wrap("_norm")),
    "an own bias": ("t5", f"{T5}.layer.0.SelfAttention", wrap("compute_bias")),
    "an own gate": ("mixtral", f"{LLAMA}.mlp.experts", wrap("_apply_gate")),
    "the other mask": ("bert", f"{BERT}.attention", put("is_cross_attention", True)),
}


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_module(name, fuse_first):
    family, path, edit = EDITS[name]
    changes = {"experts_implementation": "batched_mm"} if family == "mixtral" else {}
    stock, inputs = build(family, use_cache=False, **changes), inputs_for(family)
    fused = fused_copy(stock) if fuse_first else copy.deepcopy(stock)
    for model in fused, stock:
        edit(model.get_submodule(path))
        model.to(DEVICE)
    assert_same(step(fused if fuse_first else ff.fuse(fused), inputs), step(stock, inputs))


@pytest.mark.parametrize("lengths", [[9, 9], [9, 5]])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "bart"])
def test_is_causal_counts_just_where_the_stock_attention_reads_it(family, attention, lengths):
    stock, inputs = build(family, attention, use_cache=False), inputs_for(family) | text(lengths=lengths)
    for module in stock.modules():
        if "is_causal" in vars(module):
            module.is_causal = not module.is_causal
    assert_same(real_logits(fused_copy(stock), inputs), real_logits(stock, inputs))


def test_an_encoder_layer_ignores_a_memory():
    stock, inputs = build("bert", is_decoder=True, add_cross_attention=True, use_cache=False), text()
    stock.bert.encoder.layer[0].is_decoder = False
    inputs["encoder_hidden_states"] = torch.randn(2, 6, 32, device=DEVICE)
    assert_same(real_logits(fused_copy(stock), inputs), real_logits(stock, inputs))


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_unfuse_while_offloaded_and_fuse_once_back(family, fuse_first):
    accelerate = pytest.importorskip("accelerate")
    model, inputs = build(family), inputs_for(family)
    expected = real_logits(model, inputs)
    accelerate.cpu_offload(ff.fuse(model) if fuse_first else model, execution_device=torch.device(DEVICE))
    with torch.no_grad():
        assert_same(real_logits(ff.fuse(model), inputs), expected)
        with ff.record_paths() as paths:
            assert_same(real_logits(ff.unfuse(model), inputs), expected)
        assert not paths
        accelerate.hooks.remove_hook_from_submodules(model)
        assert_same(real_logits(ff.fuse(model), inputs), expected)


def test_a_wrapper_that_keeps_a_fused_forward_past_unfuse():
    stock, inputs = build("bert"), text()
    fused = fused_copy(stock)
    for model in fused, stock:
        wrap("forward")(model.bert.encoder.layer[0])
    assert_same(real_logits(ff.unfuse(fused), inputs), real_logits(stock, inputs))
