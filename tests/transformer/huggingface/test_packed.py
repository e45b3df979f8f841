"""Dropping the padding of decoders and encoder-decoders, and batches that come without any."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer import packing
from fusedformer.kernels.runtime.launch import record_launches
from support.huggingface import SEQ2SEQ, Shapes, answers, assert_same, build, fused_copy, generate, real_logits, text
from support.judge import DEVICE, on_kernels


@pytest.fixture(autouse=True)
def on_pytorchs_path():
    with ff.backend("torch"):
        yield


def labelled(inputs, prefix=""):
    real, tokens = inputs[f"{prefix}attention_mask"], inputs[f"{prefix}input_ids"]
    return inputs | {"labels": torch.where(real == 1, tokens, -100)}


def products(model, inputs):
    """The work of the products with weights, forward and backward."""
    with FlopCounterMode(display=False) as counter:
        result = model(**inputs)
        result[0].sum().backward()
    counts = counter.get_flop_counts()["Global"]
    return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, None) for family in ("llama", "mistral", "gpt2", "mixtral", "modernbert", "bart", "t5")),
        ("llama", "LlamaModel"),
        ("modernbert", "ModernBertModel"),
        ("t5", "T5EncoderModel"),
    ],
)
def test_three_quarters_of_padding_leave_three_tenths_of_the_work(family, kind, side, monkeypatch):
    monkeypatch.setattr("fusedformer.packing.BUCKETED_DEVICES", ())  # A GPU would round so few tokens up by a quarter.
    stock, inputs = build(family, "sdpa", kind), text(64, side, [40, 8, 6, 10])
    if family in SEQ2SEQ and not kind:
        inputs["labels"] = labelled(text(64, "right", [9, 30, 12, 13]))["labels"]
    elif not kind:
        inputs = labelled(inputs)
    assert 0 < products(fused_copy(stock, drop_padding=True), inputs) <= 0.3 * products(stock, inputs)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_oss"])
@pytest.mark.parametrize("masks_labels", [False, True])
def test_a_causal_loss_and_its_gradients(family, attention, side, masks_labels):
    stock, inputs = build(family, "eager" if family == "gpt_oss" else attention), text(side=side, lengths=[9, 3, 6])
    inputs = labelled(inputs) if masks_labels else inputs | {"labels": inputs["input_ids"]}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = [answers(model, inputs) for model in (fused_copy(stock, drop_padding=True), stock)]
    assert_same(*({**result, "logits": result["logits"][inputs["attention_mask"] == 1]} for result in results))


@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_training_on_the_kernels(family, reentrant):
    rates = {"t5": {"dropout_rate": 0.0, "num_layers": 2}, "bart": {"dropout": 0.0}, "llama": {"num_hidden_layers": 2}}
    stock, inputs = build(family, **rates[family]).train(), text(lengths=[9, 3])
    inputs["labels"] = labelled(inputs if family == "llama" else text(7, lengths=[2, 7]))["labels"]
    fused = fused_copy(stock, drop_padding=True)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with on_kernels("attention_fwd") if reentrant else ff.backend("torch"):
        result = answers(fused, inputs)
    expected = answers(stock, inputs)
    assert_same(*({n: x for n, x in each.items() if n.endswith(("loss", "weight"))} for each in (result, expected)))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "t5", "bart"])
def test_generation_after_a_packed_prompt(family, side, options):
    stock, inputs = build(family, "sdpa"), text(side=side, lengths=[9, 2, 6])
    models = fused_copy(stock, drop_padding=True), stock
    assert_same(*(generate(model, inputs, max_new_tokens=4, **options) for model in models))


@pytest.mark.parametrize("family", ["llama", "qwen2", "modernbert", "t5"])
def test_holes_in_the_mask_keep_their_distances(family):
    stock, inputs = build(family), text(12, lengths=[12, 9])
    inputs["attention_mask"][:, 2:5], inputs["input_ids"][:, 2:5] = 0, 0
    inputs |= {"decoder_input_ids": text(4)["input_ids"]} if family == "t5" else {}
    models = fused_copy(stock, drop_padding=True), stock
    assert_same(*(model(**inputs).logits if family == "t5" else real_logits(model, inputs) for model in models))


def test_an_encoder_called_alone_is_whole():
    """Its caller may hand the result to the decoder without the mask."""
    stock, inputs = build("t5"), text()
    assert_same(fused_copy(stock, drop_padding=True).encoder(**inputs)[0], stock.encoder(**inputs)[0])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pads_with_tokens", [False, True])
@pytest.mark.parametrize(("family", "name"), [("bert", "Bert"), ("llama", "Llama"), ("modernbert", "ModernBert")])
def test_a_classifier_drops_padding_unasked(family, name, side, pads_with_tokens):
    stock, inputs = build(family, "sdpa", f"{name}ForSequenceClassification"), text(32, side, [32, 4, 6])
    if pads_with_tokens:
        inputs["input_ids"] = text(32, lengths=[32] * 3)["input_ids"]
    fused, inputs = fused_copy(stock), inputs | {"labels": torch.tensor([0, 1, 1], device=DEVICE)}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same(answers(fused, inputs), answers(stock, inputs))
    assert "padding of (model): dropped" in str(ff.explain(fused))
    assert DEVICE != "cpu" or products(fused, inputs) < 0.8 * products(stock, inputs)


def documents_alone(model, documents):
    return torch.cat([model(torch.tensor([each["input_ids"]], device=DEVICE))[0] for each in documents], 1)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "modernbert", "bert"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_flattened_batch_keeps_its_documents_apart(family, use_cache):
    stock, documents = build(family), [{"input_ids": list(range(2, 2 + length))} for length in (7, 1, 5)]
    batch = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}
    with torch.no_grad(), on_kernels("attention_fwd") if use_cache else ff.backend("torch"):
        assert_same(fused_copy(stock)(**batch, use_cache=use_cache)[0], documents_alone(stock, documents))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_several_rows_of_packed_positions(family):
    stock, tokens = build(family), text(lengths=[9, 9])["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2], [3, 4, 0, 1, 2, 3, 4, 5, 6]], device=DEVICE)
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False, "labels": tokens}
    assert_same(answers(fused_copy(stock), inputs), answers(stock, inputs))


def test_packed_positions_take_memory_linear_in_length():
    model, positions = ff.fuse(build("qwen2")), torch.arange(301, device=DEVICE)[None] % 100
    with torch.no_grad(), ff.backend("triton"), record_launches(execute=False), Shapes() as shapes:
        model(torch.ones_like(positions), position_ids=positions, use_cache=False)
    assert not [seen for seen in shapes.seen if seen[1].count(301) > 1]


def test_document_boundaries_that_cannot_be_honoured_are_refused():
    boundaries = torch.tensor([0, 4, 18], device=DEVICE)
    with pytest.raises(ValueError, match="cu_seq_lens_q is for a batch without padding"):
        ff.fuse(build("llama"))(**text(), cu_seq_lens_q=boundaries, cu_seq_lens_k=boundaries)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_decoders_additions_and_rotations_are_all_fused(mode):
    model = ff.fuse(build("llama", num_hidden_layers=3))
    with mode(), ff.backend("triton"), record_launches(execute=False), ff.record_paths() as paths, Shapes() as shapes:
        model(text(lengths=[9, 9])["input_ids"])
    operators = [path.op for path in paths]
    assert (operators.count("add_norm"), operators.count("rotary")) == (7, 3)
    assert not [shape for function, shape in shapes.seen if function is torch.ops.aten.add.Tensor and len(shape) > 2]


def test_hidden_states_that_are_edited_between_layers():
    stock, inputs = build("llama", num_hidden_layers=2), text()
    models = fused_copy(stock), copy.deepcopy(stock)
    for model in models:
        model.model.layers[0].register_forward_hook(lambda _, __, out: out.add_(out.sin()))
    with torch.inference_mode():
        assert_same(*(real_logits(model, inputs) for model in models))


def test_explain_fits_on_a_screen_and_says_why_padding_is_computed():
    lines = str(ff.explain(ff.fuse(build("llama", num_hidden_layers=12)))).splitlines()
    assert len(lines) <= 8 and "model.layers.*.mlp (12 modules) [LlamaMLP]: fused" in lines
    assert lines[-1].endswith("drop_padding was not given")


def test_an_adapter_that_averages_over_positions_keeps_the_padding():
    peft = pytest.importorskip("peft")
    settings = peft.LilyConfig(task_type="SEQ_CLS", target_modules=["query", "value"], init_weights=False)
    stock = peft.get_peft_model(build("bert", kind="BertForSequenceClassification"), settings).eval()
    fused, inputs = fused_copy(stock), text()
    assert_same(fused(**inputs).logits, stock(**inputs).logits)
    assert "may mix tokens" in str(ff.explain(fused))


def test_generation_returns_whole_hidden_states_of_the_encoder():
    stock, (tokens, real) = build("t5"), text().values()
    options = {"output_hidden_states": True, "return_dict_in_generate": True, "decoder_start_token_id": 1}
    config, models = hf.GenerationConfig(max_new_tokens=1, **options), (fused_copy(stock, drop_padding=True), stock)
    assert_same(*(model.generate(tokens, config, attention_mask=real).encoder_hidden_states for model in models))


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_prompt_in_chunks(family):
    stock, inputs = build(family, "sdpa"), text(side="left")
    models = fused_copy(stock, drop_padding=True), stock
    assert_same(*(generate(model, inputs, max_new_tokens=3, prefill_chunk_size=4) for model in models))


def test_t5_with_a_bias_that_has_to_be_stored():
    stock, inputs = build("t5", num_layers=2), text() | {"decoder_input_ids": text(4)["input_ids"]}
    fused = fused_copy(stock, drop_padding=True)
    fused.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.register_forward_hook(lambda *_: None)
    assert_same(fused(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "modernbert", "t5", "bart"])
def test_a_token_count_that_is_rounded_up_as_on_a_gpu(family, monkeypatch):
    monkeypatch.setattr(packing, "BUCKETED_DEVICES", (DEVICE,))
    stock, inputs = build(family), text(lengths=[9, 2, 6])
    inputs["labels"] = labelled(text(7, lengths=[2, 7, 1]) if family in SEQ2SEQ else inputs)["labels"]
    with on_kernels("attention_fwd"):
        result = answers(fused_copy(stock, drop_padding=True), inputs)
    expected = answers(stock, inputs)
    assert_same(*({n: x for n, x in each.items() if n.endswith(("loss", "weight"))} for each in (result, expected)))
