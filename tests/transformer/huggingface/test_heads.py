"""With `drop_padding`, whatever a head reads is computed, and the rest is still left out."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import fusedformer as ff
from fusedformer.huggingface import reads
from fusedformer.packing import Packing
from support.huggingface import answers, assert_same, build, fused_copy, text
from support.judge import DEVICE, on_kernels

PREFIXES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "distilbert": "DistilBert"}


@pytest.fixture(autouse=True)
def on_pytorchs_path():
    """What is tested here is decided above the kernels."""
    with ff.backend("torch"):
        yield


@pytest.fixture
def packed():
    """The number of tokens in each packed batch."""
    counts, pack = [], Packing.of

    def counting(*args, **keywords):
        packing = pack(*args, **keywords)
        counts.append(packing.tokens)
        return packing

    with mock.patch.object(Packing, "of", counting):
        yield counts


def with_head(family, task, attention="eager", **changes):
    stock = build(family, attention, PREFIXES[family] + task, **changes)
    return fused_copy(stock, drop_padding=True), stock


def reasons(model):
    return " ".join(note.reason for note in ff.explain(model))


def longs(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("family", PREFIXES)
@pytest.mark.parametrize(("side", "tokens"), [("right", 14), ("left", 15)])
def test_a_classifier_gets_position_zero_and_keeps_the_saving(family, side, tokens, packed):
    (fused, stock), inputs = with_head(family, "ForSequenceClassification"), text(side=side) | {"labels": longs(0, 1)}
    with mock.patch.object(reads, "to_host", wraps=reads.to_host) as sync:
        assert_same(answers(fused, inputs), answers(stock, inputs))
    assert packed == [tokens] and sync.call_count == 1 and not reasons(fused).strip()


def test_a_padded_query_is_no_key_on_the_kernels(packed):
    fused, stock = with_head("bert", "ForSequenceClassification")
    inputs = text(side="left", lengths=[9, 5, 2]) | {"labels": longs(0, 1, 1)}
    with on_kernels("attention_fwd"):
        assert_same(answers(fused, inputs), answers(stock, inputs))
    assert packed == [18]


@pytest.mark.parametrize("hidden_states", [False, True])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_base_model_has_position_zero_and_zeros_at_other_padding(is_decoder, hidden_states):
    (fused, stock), inputs = with_head("bert", "Model", is_decoder=is_decoder, use_cache=False), text(side="left")
    expected = answers(stock, inputs)
    expected["last_hidden_state"] = expected["last_hidden_state"].clone()
    expected["last_hidden_state"][1, 1:4] = 0
    assert_same(answers(fused, inputs, output_hidden_states=hidden_states), expected)


@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForMaskedLM"])
def test_hidden_states_under_a_head_are_whole(task):
    models, inputs = with_head("bert", task), text(side="left")
    assert_same(*(model(**inputs, output_hidden_states=True).hidden_states for model in models))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("lengths", [[9, 0, 4], [0, 0, 0]])
def test_a_sample_that_is_all_padding(attention, lengths):
    models = with_head("bert", "ForSequenceClassification", attention)
    inputs = text(lengths=lengths) | {"labels": longs(0, 1, 1)}
    assert_same(*(answers(model, inputs) for model in models))


def test_multiple_choice():
    inputs = {name: x.view(2, 2, 9) for name, x in text(side="left", lengths=[9, 5, 3, 7]).items()}
    assert_same(*(answers(m, inputs, labels=longs(0, 1)) for m in with_head("roberta", "ForMultipleChoice")))


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_question_answering_reads_every_position(family):
    fused, stock = with_head(family, "ForQuestionAnswering")
    inputs = text() | {"start_positions": longs(1, 2), "end_positions": longs(3, 2)}
    assert_same(answers(fused, inputs), answers(stock, inputs))
    assert "ForQuestionAnswering may read any position" in reasons(fused)


@pytest.mark.parametrize("task", ["ForTokenClassification", "ForMaskedLM", "ForPreTraining"])
@pytest.mark.parametrize("labelled", [0, 1])
def test_padded_positions_with_a_label_are_computed(task, labelled, packed):
    (fused, stock), inputs = with_head("bert", task), text(side="left")
    inputs["labels"] = torch.where(inputs["attention_mask"] == 1, inputs["input_ids"] % 2, -100)
    inputs["labels"][1, 2] = 1 if labelled else -100
    if task == "ForPreTraining":
        inputs["next_sentence_label"] = longs(0, 1)
    with mock.patch.object(reads, "to_host", wraps=reads.to_host) as sync:
        results = [answers(model, inputs) for model in (fused, stock)]
    for result in results:
        name = "prediction_logits" if task == "ForPreTraining" else "logits"
        result[name] = result[name][inputs["labels"] != -100]
    assert_same(*results)
    assert packed == [14 + labelled + (task == "ForPreTraining")] and sync.call_count == 1


def test_a_token_that_the_mask_hides_still_gets_its_logits(packed):
    models, inputs = with_head("roberta", "ForMaskedLM"), text()
    inputs["attention_mask"][0, 3] = 0
    assert_same(*(model(*inputs.values()).logits[0] for model in models))
    assert packed == [14]


@pytest.mark.parametrize("way", ["a loss elsewhere", "embeddings"])
def test_token_logits_are_whole_where_their_use_is_unknown(way):
    models = with_head("bert", "ForTokenClassification", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    inputs = text()
    if way == "embeddings":
        inputs |= {"input_ids": None, "inputs_embeds": torch.randn(2, 9, 32, device=DEVICE)}
    calls = [model.train(way == "a loss elsewhere") for model in models]
    assert_same(*(call(**inputs).logits for call in calls))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_loss_shifts_labels_onto_padding(side):
    inputs = text(side=side)
    inputs["labels"] = torch.where(inputs["attention_mask"] == 1, inputs["input_ids"], -100)
    results = [answers(model, inputs) for model in with_head("bert", "LMHeadModel", is_decoder=True)]
    assert_same(*(result | {"logits": result["logits"][inputs["attention_mask"] == 1]} for result in results))


class MeanPooler(nn.Module):
    def forward(self, x):
        return x.mean(1)


class OwnHead(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.text = hf.BertModel(config)
        self.post_init()

    def forward(self, **inputs):
        return (self.text(**inputs)[0].mean(1),)


class OwnBase(hf.BertModel):
    def forward(self, **inputs):
        return (super().forward(**inputs)[0].mean(1),)


@pytest.mark.parametrize("kind", [OwnHead, OwnBase])
def test_an_unknown_model_round_the_encoder_gets_every_position(kind):
    stock, inputs = build("bert", kind=kind), text()
    fused = fused_copy(stock, drop_padding=True)
    assert_same(fused(**inputs), stock(**inputs))
    assert f"{kind.__name__} may read any position" in reasons(fused)


def test_an_encoder_under_a_decoder_gets_every_position():
    stock = hf.EncoderDecoderModel(encoder=build("bert").bert, decoder=build("gpt2", add_cross_attention=True)).eval()
    fused, inputs = fused_copy(stock, drop_padding=True), text() | {"decoder_input_ids": text(4)["input_ids"]}
    assert_same(answers(fused, inputs), answers(stock, inputs))
    assert "EncoderDecoderModel may read any position" in reasons(fused)


class Smooth(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


@pytest.mark.parametrize(
    ("family", "task", "path", "kind"),
    [
        ("bert", "ForSequenceClassification", "bert.pooler", MeanPooler),
        ("roberta", "ForSequenceClassification", "classifier", MeanPooler),
        ("bert", "ForTokenClassification", "dropout", Smooth),
        ("bert", "ForSequenceClassification", "bert.encoder.layer.0.attention.output.dropout", Smooth),
    ],
)
def test_a_module_that_mixes_positions_is_noticed_after_fuse(family, task, path, kind):
    models, inputs = with_head(family, task, num_hidden_layers=2), text()
    for model in models:
        model.set_submodule(path, kind())
    assert_same(*(answers(model, inputs) for model in models))
    assert kind.__name__ in reasons(models[0])


def test_two_heads_on_one_encoder(packed):
    stock = [build("bert", kind=f"BertFor{task}") for task in ("QuestionAnswering", "SequenceClassification")]
    stock[0].bert = stock[1].bert
    fused, inputs = [ff.fuse(head, drop_padding=True) for head in copy.deepcopy(stock)], text()
    assert_same([answers(head, inputs) for head in fused], [answers(head, inputs) for head in stock])
    assert packed == [14]  # for the classifier only


class Reads(nn.Module):
    """A head of the user's own, round a base model or round one that has logits for each token."""

    def __init__(self, model):
        super().__init__()
        self.base_model = model

    def forward(self, **inputs):
        return self.base_model(**inputs)[0].mean(1)


@pytest.mark.parametrize("task", ["Model", "ForMaskedLM"])
def test_a_plain_module_round_the_model_gets_every_position(task, packed):
    stock, inputs = Reads(build("bert", kind=f"Bert{task}")).eval(), text()
    fused = fused_copy(stock, drop_padding=True)
    assert_same(fused(**inputs), stock(**inputs))
    assert not packed and "Reads may read any position" in reasons(fused)
    ff.fuse(fused.base_model, drop_padding=True)  # The user vouches for the code round it.
    fused(**inputs)
    assert packed == [14]


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, lambda model: nn.ModuleList([model])])
def test_a_wrapper_that_only_hands_over_keeps_the_saving(wrap, packed):
    model = build("bert")
    ff.fuse(wrap(model), drop_padding=True)
    model(**text())
    assert packed == [14]


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_on_a_head_sees_the_callers_arguments_and_all_logits(everywhere):
    models, inputs, seen = with_head("bert", "ForTokenClassification"), text(), []

    def record(module, args, out):
        if module in models:
            seen.append((args, out.logits))

    for model in models:
        with (
            nn.modules.module.register_module_forward_hook(record)
            if everywhere
            else model.register_forward_hook(record)
        ):
            model(*inputs.values())
    assert_same(*seen)


def test_copies_know_their_head_and_unfuse_leaves_no_hook():
    (fused, stock), inputs = with_head("bert", "ForQuestionAnswering"), text()
    for model in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert_same(answers(model, inputs), answers(stock, inputs))
        assert not any(module._forward_pre_hooks for module in ff.unfuse(model).modules())


def test_lora_on_a_classifier_keeps_the_saving(packed):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False)
    stock = peft.get_peft_model(build("roberta", kind="RobertaForSequenceClassification"), settings).eval()
    inputs = text(side="left")
    assert_same(answers(fused_copy(stock, drop_padding=True), inputs), answers(stock, inputs))
    assert packed == [15]
