"""`fuse_loss`: the stock loss and gradients with no logits, and the stock code wherever that is in doubt."""

import copy
import os
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fusedformer as ff
from fusedformer.huggingface.families import FAMILIES, PACKABLE
from fusedformer.huggingface.logits import Logits, Uses
from fusedformer.huggingface.loss import COMPILES_VIEWS, FusedLoss
from fusedformer.huggingface.source import parameter_names
from support import families
from support.graphs import graphs
from support.huggingface import VOCABULARY, Shapes, assert_same, build, fused_copy, inputs_for
from support.judge import DEVICE, on_kernels, randn
from support.loss import chunks_on_pytorch

SAMPLE = "gemma2 cohere granite qwen3_moe bert roberta distilbert esmc bart marian t5 lfm2 llava whisper"
CHOSEN = sorted(
    (FAMILIES if os.environ.get("FUSEDFORMER_SWEEP") else set(SAMPLE.split())) & families.all_families().keys()
)
ENDINGS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "MTModel")

pytestmark = pytest.mark.filterwarnings("ignore")
in_chunks_on_pytorch = pytest.fixture(chunks_on_pytorch, autouse=True)


def labelled(inputs):
    """The first two tokens of each sequence, and the padding, have no label."""
    prefix = "decoder_" if "decoder_input_ids" in inputs else ""
    real = inputs[f"{prefix}attention_mask"]
    return inputs | {"labels": inputs[f"{prefix}input_ids"].masked_fill((real == 0) | (real.cumsum(1) < 3), -100)}


def train(model, inputs, **keywords):
    """The model's output, and its loss followed by all the gradients."""
    model.train().zero_grad()
    torch.manual_seed(0)
    output = model(**inputs, **keywords)
    output[0].backward()
    return output, [output[0].detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]


def without_dropout(family, **changes):
    model = build(family, **changes)
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is float and (name == "p" or "dropout" in name):
                setattr(module, name, 0.0)
    return model


def assert_fused(model, stock, inputs, **keywords):
    output, found = train(model, inputs, **keywords)
    assert (output[1] if isinstance(output, tuple) else output.get("logits", output.get("prediction_logits"))) is None
    families.assert_same(found, train(stock, inputs, **keywords)[1])


@pytest.mark.parametrize("family", CHOSEN)
def test_every_language_model_of_a_family(family):
    kinds = [kind for kind in families.model_classes(family) if kind.__name__.endswith(ENDINGS)]
    if not (kinds := [kind for kind in kinds if "labels" in parameter_names(kind)]):
        pytest.skip("has no language model")
    for kind in kinds:
        stock = families.build(kind)
        for name, bias in stock.named_buffers():
            if name == "final_logits_bias":
                bias.normal_()
        inputs = labelled(families.calls_for(stock, "right")[0][1])
        routes = "output_router_logits" in parameter_names(kind) and hasattr(stock, "router_aux_loss_coef")
        for drop_padding in {False, family in PACKABLE}:
            model = ff.fuse(copy.deepcopy(stock), fuse_loss=True, drop_padding=drop_padding)
            if family == "ergo":  # Its head is not a Linear.
                assert "lm_head is a" in FusedLoss.why_stock(model) and train(model, inputs)[0].logits is not None
                continue
            assert_fused(model, stock, inputs, **{"output_router_logits": True} if routes else {})
            assert FusedLoss.why_stock(model) == ""


@pytest.mark.parametrize(("family", "changes"), [("gemma2", {"final_logit_softcapping": 1.5}), ("bert", {})])
def test_on_the_kernels_no_tensor_holds_every_logit(family, changes):
    stock, inputs = without_dropout(family, **changes), labelled(inputs_for(family))
    model = fused_copy(stock, fuse_loss=True, drop_padding=True)
    with on_kernels("loss_logits", "loss_gradient", "loss_product"), Shapes() as shapes:
        found = train(model, inputs)[1]
    families.assert_same(found, train(stock, inputs)[1])
    assert not [shape for _, shape in shapes.seen if shape[-1:] == (VOCABULARY,) and shape[:-1].numel() in (14, 18)]


@pytest.mark.parametrize("tied", [True, False])
def test_the_keywords_of_the_loss(tied):
    stock, inputs = build("llama", tie_word_embeddings=tied), labelled(inputs_for("llama", "left"))
    model, shifted = fused_copy(stock, fuse_loss=True), inputs["labels"].roll(3, 1)
    assert_fused(model, stock, inputs, num_items_in_batch=torch.tensor(37))
    assert_fused(model, stock, inputs, num_items_in_batch=5, shift_labels=shifted)
    assert_fused(model, stock, inputs | {"labels": inputs["labels"].clamp(min=0)}, ignore_index=0, return_dict=False)
    assert_fused(model, stock, inputs | {"labels": shifted[:, -4:]}, logits_to_keep=4)


def test_a_second_loss_beside_the_language_model():
    stock = without_dropout("bert", kind="BertForPreTraining")
    inputs = labelled(inputs_for("bert")) | {"next_sentence_label": torch.tensor([0, 1], device=DEVICE)}
    assert_fused(fused_copy(stock, fuse_loss=True, drop_padding=True), stock, inputs)


@pytest.mark.parametrize("family", ["llama", "bart"])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_has_the_stock_dtypes(family, autocast):
    stock, inputs = (
        without_dropout(family).to(torch.float32 if autocast else torch.bfloat16),
        labelled(inputs_for(family)),
    )
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        (output, found), (_, expected) = train(fused_copy(stock, fuse_loss=True), inputs), train(stock, inputs)
    assert output.logits is None
    for result, wanted in zip(found, expected, strict=True):
        assert result.dtype == wanted.dtype and (result - wanted).norm() < 0.04 * wanted.norm()


@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_with_gradient_checkpointing(reentrant):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(build("llama"), config)
    model = fused_copy(stock, fuse_loss=True, drop_padding=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_fused(model, stock, labelled(inputs_for("llama")))


@pytest.mark.parametrize("fused_first", [True, False])
def test_a_head_that_peft_trains_a_copy_of(fused_first):
    def adapted(model):
        torch.manual_seed(0)
        options = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(**options, modules_to_save=["lm_head"]))
        model.add_adapter("other", peft.LoraConfig(**options))
        nn.init.normal_(model.lm_head.modules_to_save["default"].weight)
        return model

    stock, inputs, options = build("llama"), labelled(inputs_for("llama")), {"fuse_loss": True, "drop_padding": True}
    model = adapted(fused_copy(stock, **options)) if fused_first else ff.fuse(adapted(copy.deepcopy(stock)), **options)
    stock = adapted(stock)
    assert_fused(model, stock, inputs)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same(model(**inputs).loss, stock(**inputs).loss)
    model.lm_head.modules_to_save["default"].register_forward_hook(lambda *_: None)
    assert model(**inputs).logits is not None
    model.set_adapter("other"), stock.set_adapter("other")
    assert_fused(model, stock, inputs)


def test_the_layers_replay_as_cuda_graphs_while_the_labels_change():
    stock, inputs = build("llama", use_cache=False), labelled(inputs_for("llama"))
    with ff.backend("auto"), graphs() as captures:
        model = fused_copy(stock, fuse_loss=True, drop_padding=True, cuda_graphs=True)
        for token in 2, 3, 4:
            inputs["labels"][0, token] = -100
            assert_fused(model, stock, inputs)
    assert len(captures) == 2


def test_logits_come_back_in_evaluation_and_with_no_labels():
    stock, inputs = build("llama"), labelled(inputs_for("llama"))
    model, expected = fused_copy(stock, fuse_loss=True), stock(**inputs)
    assert_same(model(**inputs)[:2], expected[:2])
    assert_same(model.train()(**inputs | {"labels": None}).logits, expected.logits)
    with torch.no_grad():
        assert_same(model(**inputs)[:2], expected[:2])


def padded_model():
    """Of a family that has no class of ours without `fuse_loss`."""
    stock = families.build(hf.Lfm2ForCausalLM)
    return stock, labelled(families.text(stock, "right"))


def test_copies_pickles_and_unfusing():
    for stock, inputs in padded_model(), (build("llama"), labelled(inputs_for("llama"))):
        model = fused_copy(stock, fuse_loss=True)
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert_fused(other, stock, inputs)
        assert train(ff.fuse(copy.deepcopy(model)), inputs)[0].logits is not None
        assert type(ff.unfuse(model)) is type(stock) and vars(model).keys() == vars(stock).keys()


def hook(model, monkeypatch):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.flip(-1))


def adapt(model, monkeypatch):
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False), model)


def own_loss(model, monkeypatch):
    model.loss_function = lambda logits, labels, **_: logits.square().mean() * isinstance(logits, torch.Tensor)


def patch_cross_entropy(model, monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", lambda logits, *_, **__: logits.logsumexp(1).mean())


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (hook, "lm_head has hooks"),
        (adapt, "lm_head is a peft"),
        (own_loss, "a loss function of its own"),
        (patch_cross_entropy, "cross-entropy is patched"),
    ],
)
def test_what_could_change_the_loss_gets_the_logits(alter, reason, monkeypatch):
    stock, inputs = padded_model()
    model = fused_copy(stock, fuse_loss=True)
    alter(stock, monkeypatch), alter(model, monkeypatch)
    assert reason in str(ff.explain(model))
    (output, found), (stock_output, expected) = train(model, inputs), train(stock, inputs)
    families.assert_same([output.logits, *found], [stock_output.logits, *expected])


def test_an_unknown_use_gets_the_logits_and_is_explained_afterwards():
    stock = families.build(hf.CohereForCausalLM)
    stock.logit_scale, inputs = torch.rand(families.VOCABULARY, device=DEVICE), labelled(families.text(stock, "right"))
    model = fused_copy(stock, fuse_loss=True)
    (output, found), (stock_output, expected) = train(model, inputs), train(stock, inputs)
    families.assert_same([output.logits, *found], [stock_output.logits, *expected])
    assert FusedLoss.why_stock(model) == "its forward applies mul to the logits, so the logits are computed"


def test_a_subclass_that_reads_the_logits_keeps_them():
    class Regularized(hf.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            output = super().forward(input_ids, labels=labels)
            return output.loss + output.logits.square().mean()

    stock, tokens = build("llama", kind=Regularized).train(), inputs_for("llama")["input_ids"]
    model = fused_copy(stock, fuse_loss=True)
    assert_same(model(tokens, tokens), stock(tokens, tokens))
    assert "it has a forward of its own" in str(ff.explain(model))


def test_a_head_of_another_dtype_is_not_cast_silently():
    model = ff.fuse(build("llama").bfloat16(), fuse_loss=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.float())
    with pytest.raises(RuntimeError, match="dtype"):
        train(model, labelled(inputs_for("llama")))


def test_a_model_with_no_vocabulary_is_told():
    with pytest.warns(UserWarning, match="fuse_loss does nothing for this BertForSequenceClassification"):
        fused_copy(build("bert", kind="BertForSequenceClassification"), fuse_loss=True)


def in_place(z, labels):
    view = z.view(-1, 7)
    z[..., 0] = -3.0
    return F.cross_entropy(view, labels.flatten())


def plain(z, labels):
    return F.cross_entropy(z.reshape(-1, z.size(-1)), labels.flatten())


ROW = torch.linspace(-1, 1, 7, device=DEVICE)
FOLLOWED = [
    lambda z, y: plain(torch.tanh(0.5 * (ROW + z).float() / 3) * 4 / 2, y),
    lambda z, y: plain(z[..., :-1, :].contiguous()[y[:, 1:] > 1], y[:, 1:][y[:, 1:] > 1]),
    lambda z, y: nn.CrossEntropyLoss(ROW.abs(), ignore_index=2, reduction="none", label_smoothing=0.1)(
        z[0], y[0]
    ).sum(),
]
COMPUTED = [
    in_place,
    lambda z, y: plain(z * 2 + ROW, y),
    lambda z, y: plain(z.tanh().tanh() * -1, y),
    lambda z, y: plain(z[..., :5], y % 5),
    lambda z, y: plain(z[:, :, 1:], y % 5),
    lambda z, y: plain(z.half().float(), y),
    lambda z, y: plain(torch.cat([z, 1 - z], -1), y),
    lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    lambda z, y: F.cross_entropy(z, y[:, :1].expand(2, 7) % 3),
    lambda z, y: plain(z, y) + z.logsumexp(-1).square().mean(),
]


@pytest.mark.parametrize("use", FOLLOWED + COMPUTED)
def test_the_stand_in_equals_the_logits_whatever_is_done_to_it(use):
    head, x, uses = nn.Linear(8, 7, device=DEVICE), randn(2, 7, 8, grad=True), Uses()
    labels = torch.randint(7, (2, 7), device=DEVICE)
    losses = [use(logits, labels) for logits in (Logits.of(head, x, uses), head(x))]
    assert_same(*[[loss, *torch.autograd.grad(loss, [x, *head.parameters()])] for loss in losses])
    assert (not uses.why_computed) == (use in FOLLOWED)


@pytest.mark.parametrize("family", ["gemma2", "bert"])
def test_it_compiles_to_one_graph(family):
    """BERT's forward makes a `CrossEntropyLoss`, which torch.compile only takes with real logits."""
    torch.compiler.reset()
    stock, inputs = without_dropout(family, attention="eager"), labelled(inputs_for(family))
    model = fused_copy(stock, fuse_loss=True)
    model.compile(fullgraph=True, backend="aot_eager")
    output, found = train(model, inputs)
    families.assert_same(found, train(stock, inputs)[1])
    assert (
        (output.logits is None)
        == (family == "gemma2" and COMPILES_VIEWS)
        == ("torch.compile" not in FusedLoss.why_stock(model))
    )
