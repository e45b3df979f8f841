"""Inference as CUDA graphs: a small call whole, and of a larger one its layers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedformer as ff
from fusedformer import packing
from fusedformer.huggingface import call_graphs, models
from support.graphs import count_syncs, graphs
from support.huggingface import answers, assert_same, build, fused_copy, inputs_for, text

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")
BATCHES = [(9, 3, 5), (4, 2, 1, 4), (17, 1, 2)]
KINDS = {"bert": "BertModel", "roberta": "RobertaForSequenceClassification", "modernbert": "ModernBertForMaskedLM"}


@pytest.fixture
def captures():
    with graphs() as made, torch.no_grad():
        yield made


def ragged(*lengths):
    return text(max(lengths), lengths=lengths)


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_small_ragged_batches_share_one_graph_and_never_sync(captures, family, drop):
    stock = build(family, "sdpa", KINDS[family])
    eager, fused = (fused_copy(stock, drop_padding=drop, cuda_graphs=x) for x in (False, True))
    for lengths in BATCHES:
        inputs = ragged(*lengths)
        with count_syncs() as syncs:
            result = answers(fused, inputs)
        assert lengths == BATCHES[0] or not syncs
        assert all(x.is_contiguous() for x in result.values())
        if drop and family == "modernbert":  # A head's results at padding are not read.
            result["logits"] *= inputs["attention_mask"][..., None]
        assert_same(result, answers(eager if drop else stock, inputs))
    assert len(captures) == 1 and ff.explain(fused).graphs[""] == ""


def test_every_form_of_call(captures):
    stock, inputs = build("bert", "sdpa", "BertModel", max_position_embeddings=20), ragged(20, 3)
    fused, ids = fused_copy(stock, cuda_graphs=True), inputs["input_ids"]
    types, positions = ids % 2, torch.arange(20, device=ids.device).flip(0)[None]
    calls = [((ids,), {}), ((ids, inputs["attention_mask"].bool(), types, positions), {"return_dict": False})]
    for args, keywords in calls:
        result, expected = fused(*args, **keywords), stock(*args, **keywords)
        assert type(result) is type(expected)
        assert_same(result, expected)
    assert len(captures) == 2
    assert_same(fused(**inputs, output_hidden_states=True), stock(**inputs, output_hidden_states=True))
    assert len(captures) == 2


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3", "t5", "bart"])
def test_larger_batches_share_a_graph_of_the_layers_on_packed_tokens(captures, monkeypatch, family):
    monkeypatch.setattr(call_graphs, "MAX_WORK", 0)
    stock = build(family, "sdpa", **{"t5": {"num_layers": 2}}.get(family, {}))
    eager, fused = (fused_copy(stock, drop_padding=True, cuda_graphs=x) for x in (False, True))
    options = {} if "bert" in family else {"use_cache": False}
    for length in 9, 8, 12, 10:
        inputs = inputs_for(family, length=length)
        assert_same(answers(fused, inputs, **options), answers(eager, inputs, **options))
    assert len(captures) == (2 if family in ("t5", "bart") else 1)


def test_documents_in_position_ids_stay_apart(captures):
    stock, ids = build("llama", "sdpa", "LlamaModel"), text(6, lengths=[6])["input_ids"]
    inputs = {"input_ids": ids, "position_ids": torch.arange(6, device=ids.device)[None] % 3, "use_cache": False}
    fused = fused_copy(stock, cuda_graphs=True)
    for _ in range(3):
        assert_same(answers(fused, inputs), answers(stock, inputs))


def test_a_model_of_images_has_a_graph_of_its_layers(captures):
    stock = build("vit", "sdpa", num_hidden_layers=2)
    fused = fused_copy(stock, cuda_graphs=True)
    for inputs in [inputs_for("vit") for _ in range(3)]:
        assert_same(answers(fused, inputs), answers(stock, inputs))
    assert len(captures) == 1


def test_hooks_and_a_changed_config_show_in_the_next_call(captures):
    stock, inputs = build("modernbert", "sdpa"), ragged(9, 3)
    fused = fused_copy(stock, cuda_graphs=True)
    changes = [
        lambda model: None,
        lambda model: setattr(model.config, "local_attention", 8),
        lambda model: model.model.embeddings.register_forward_hook(lambda module, args, out: -out),
        lambda model: model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: -out),
    ]
    for change in changes:
        change(stock), change(fused)
        for _ in range(2):
            assert_same(answers(fused, inputs), answers(stock, inputs))
    assert len(captures) == 3 and "has hooks" in ff.explain(fused).graphs["model"]


def test_a_loop_that_leaves_out_layers_runs_eagerly(captures, monkeypatch):
    monkeypatch.setattr(call_graphs, "MAX_WORK", 0)
    stock, inputs = build("llama", "sdpa", num_hidden_layers=3), text() | {"use_cache": False}
    fused = fused_copy(stock, cuda_graphs=True)
    fused(**inputs)
    stock.config.num_hidden_layers = fused.config.num_hidden_layers = 2
    with pytest.warns(UserWarning, match="cannot run apart from their loop"):
        assert_same(answers(fused, inputs), answers(stock, inputs))


def test_threads_share_a_model(captures):
    stock = build("bert", "sdpa", "BertModel")
    fused, batches = fused_copy(stock, cuda_graphs=True), [ragged(*lengths) for lengths in BATCHES * 3]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.no_grad()(lambda inputs: answers(fused, inputs)), batches))
    assert_same(results, [answers(stock, inputs) for inputs in batches])


@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_a_mask_on_the_host_is_not_fetched_back(family, monkeypatch):
    stock, inputs, read = build(family, "sdpa", KINDS.get(family)), inputs_for(family), []
    fused, nearest = fused_copy(stock, drop_padding=True), packing.nearest
    with ff.backend("torch"):
        expected = answers(fused, inputs)
        inputs = {name: x.cpu() if "mask" in name else x for name, x in inputs.items()}
        for module in packing, models:  # Without a GPU, the CPU stands in for both sides.
            monkeypatch.setattr(module, "is_on_the_host", lambda mask, device: mask.is_cpu and nearest(mask) is mask)
        monkeypatch.setattr(packing, "nearest", lambda x: read.append(nearest(x) is not x) or nearest(x))
        assert_same(answers(fused, inputs), expected)
    assert read and all(read)


@pytest.mark.interpreter
def test_on_the_kernels():
    stock, inputs = build("bert", "sdpa", "BertModel"), ragged(5)
    with graphs(kernels=True) as captures, torch.no_grad():
        assert_same(answers(fused_copy(stock, cuda_graphs=True), inputs), answers(stock, inputs))
    assert "attention_fwd" in captures[0].launches


def test_a_move_to_where_the_model_is_keeps_its_graphs(captures):
    model = fused_copy(build("bert", "sdpa", "BertModel"), cuda_graphs=True)
    for _ in range(3):
        model.to(model.device)(**text())
    assert len(captures) == len(model.call_graphs) == 1 and not len(model.double().call_graphs)
