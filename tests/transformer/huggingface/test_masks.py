"""What the mask hook makes, and dropping padding."""

import inspect

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, StaticCache

import fusedformer as ff
from fusedformer.kernels.runtime.launch import record_launches
from support.huggingface import Shapes, answers, assert_same, build, fused_copy, inputs_for, real_logits, step, text
from support.judge import DEVICE, on_kernels


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("family", "kinds"), [("bert", 1), ("modernbert", 2), ("qwen2", 2), ("gpt2", 1)])
def test_masks_are_linear_in_length_and_planned_once(family, kinds, side):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kinds == 2 else {}
    model = ff.fuse(build(family, num_hidden_layers=4, **layers))
    inputs = text(301, side)
    with torch.no_grad(), ff.backend("triton"), record_launches(execute=False) as launches, Shapes() as shapes:
        model(**inputs)
    names = [launch.name for launch in launches]
    assert names.count("attention_fwd") == 4
    assert names.count("classify_bool_tiles") == (kinds if side == "left" else 0)
    assert not [seen for seen in shapes.seen if seen[1].count(301) > 1]


def test_t5_stores_no_bias():
    model = ff.fuse(build("t5", num_layers=3))
    with torch.no_grad(), ff.backend("triton"), record_launches(execute=False) as launches, Shapes() as shapes:
        model(**text(301), decoder_input_ids=text(301)["input_ids"])
    tables = [launch.args[0].relative_bias for launch in launches if launch.name == "attention_fwd"]
    assert len(tables) == 9 and sum(table is None for table in tables) == 3
    assert not [seen for seen in shapes.seen if seen[1].count(301) > 1]


def test_code_that_edits_the_mask_gets_a_tensor():
    def hide_a_key(module, args, keywords):
        mask = keywords["attention_mask"]
        mask[:, :, 2:, 1] = torch.finfo(mask.dtype).min

    stock, inputs = build("llama"), text()
    models = fused_copy(stock), stock
    for model in models:
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with ff.backend("torch"):
        assert_same(*(real_logits(model, inputs) for model in models))


@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_callers_own_mask_is_complete(family, additive):
    eager, inputs = build(family), inputs_for(family)
    keep = (torch.rand(2, 1, 9, 9, device=DEVICE) < 0.5) | torch.eye(9, dtype=torch.bool, device=DEVICE)
    bias = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
    if family == "t5":
        eager, inputs = eager.encoder, {"input_ids": inputs["input_ids"]}
    with ff.backend("torch"):
        result = fused_copy(eager)(**inputs | {"attention_mask": bias if additive else keep})
    assert_same(result[0], eager(**inputs | {"attention_mask": bias})[0])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("family", "side"),
    [("llama", "left"), ("mistral", "right"), ("modernbert", "right"), ("bart", "left"), ("t5", "left")],
)
def test_a_query_that_sees_no_key_gets_what_the_stock_attention_gives(family, side, attention):
    """A loss reads such a position: it predicts the first real token from the padding before it."""
    stock, inputs = build(family, attention), text(side=side, lengths=[9, 2, 0])
    if family in ("bart", "t5"):
        inputs |= {f"decoder_{name}": x for name, x in inputs.items()}
    fused, labels = fused_copy(stock), inputs["input_ids"]
    with ff.backend("torch"), sdpa_kernel(SDPBackend.MATH):  # The fused backends have wrong gradients for these rows.
        with torch.no_grad():
            assert_same(answers(fused, inputs), answers(stock, inputs))
        assert_same(answers(fused, inputs, labels=labels), answers(stock, inputs, labels=labels))


def test_queries_that_see_no_key_on_the_kernels():
    eager, inputs = build("gemma2"), text(side="left")
    with on_kernels("attention_fwd"):
        result = answers(fused_copy(eager), inputs, labels=inputs["input_ids"])
    assert_same(result, answers(eager, inputs, labels=inputs["input_ids"]))


def test_one_source_serves_a_batch_of_targets():
    eager, inputs = build("bart", use_cache=False), text(lengths=[6]) | {"decoder_input_ids": text(4)["input_ids"]}
    with ff.backend("torch"):
        assert_same(answers(fused_copy(eager), inputs), answers(eager, inputs))


def test_a_four_axis_mask_of_integers_is_refused():
    with pytest.raises(TypeError, match="attention_mask must be bool or additive"):
        ff.fuse(build("llama"))(text()["input_ids"], attention_mask=torch.ones(2, 1, 9, 9, dtype=torch.long))


def test_documents_packed_by_position_do_not_see_each_other():
    eager, tokens = build("mistral"), text(lengths=[9])["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2]], device=DEVICE)
    with torch.no_grad(), on_kernels("attention_fwd"):
        result = fused_copy(eager)(tokens, position_ids=positions, use_cache=False).logits
    assert_same(result, torch.cat([eager(part).logits for part in tokens.split([6, 3], dim=1)], dim=1))


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_fed_in_pieces(static, side):
    """Past the window, so that the sliding cache drops keys; a static cache gives its offset as a tensor."""
    eager, inputs = build("qwen2"), text(12, side, None if side else [12, 12])
    fused, real = fused_copy(eager), inputs["attention_mask"]
    cache = StaticCache(eager.config, max_cache_len=20) if static else DynamicCache(config=eager.config)
    keyword = "cache" if "cache" in inspect.signature(eager.forward).parameters else "past_key_values"
    with torch.no_grad(), ff.backend("torch"):
        pieces = [
            fused(inputs["input_ids"][:, a:b], real[:, :b] if side else None, **{keyword: cache}).logits
            for a, b in [(0, 3), (3, 6), (6, 7), (7, 12)]
        ]
    assert_same(torch.cat(pieces, dim=1)[real.bool()], real_logits(eager, inputs))


@pytest.mark.parametrize(("family", "side"), [("bert", "right"), ("distilbert", "left")])
def test_dropping_padding_computes_real_tokens_only(family, side):
    eager, inputs = build(family), text(side=side, lengths=[9, 0, 4])
    fused = fused_copy(eager, drop_padding=True)
    with on_kernels("attention_fwd", "hidden_forward"), ff.record_paths() as paths, Shapes() as shapes:
        result = step(fused, inputs)
    assert_same(result, step(eager, inputs))
    assert [path.op for path in paths].count("add_norm") == 2
    hidden_rows = {shape[0] for _, shape in shapes.seen if len(shape) == 2 and shape[1] == 48}
    assert (13 if DEVICE == "cpu" else 16) in hidden_rows and 27 not in hidden_rows  # a GPU rounds the count up


@pytest.mark.parametrize("obstacle", [None, "hook", "hidden states", "earlier hidden states", "no tokens", "decoder"])
def test_dropped_positions_are_zeros_however_they_are_computed(obstacle):
    eager = build("roberta", is_decoder=obstacle == "decoder").roberta
    fused, inputs = fused_copy(eager, drop_padding=True), text(lengths=[0, 0] if obstacle == "no tokens" else None)
    inputs["use_cache"], seen = False, []
    if obstacle == "hook":
        fused.encoder.layer[0].output.register_forward_hook(lambda _, __, out: seen.append(out.shape))
    with ff.backend("torch"):
        if obstacle == "earlier hidden states":
            fused(**inputs, output_hidden_states=True)
        result = fused(**inputs, output_hidden_states=obstacle == "hidden states")
    kept = inputs["attention_mask"].index_fill(1, torch.tensor(0, device=DEVICE), 1)  # Poolers read position 0.
    assert_same(result.last_hidden_state, eager(**inputs).last_hidden_state * kept[..., None])
    assert seen == [(2, 9, 32)] * (obstacle == "hook")
    assert any(note.reason for note in ff.explain(fused)) == (obstacle == "hook")
    assert [x.shape for x in result.hidden_states or ()] == [(2, 9, 32)] * 2 * (obstacle == "hidden states")


def test_options_that_do_not_apply_are_reported():
    with pytest.warns(UserWarning, match="computes its padding"):
        ff.fuse(build("whisper"), drop_padding=True)
    with pytest.warns(UserWarning, match="no loop over layers for a CUDA graph"):
        ff.fuse(build("whisper"), cuda_graphs=True)


@pytest.mark.parametrize("family", ["bert", "gpt2", "mistral", "llama", "bart"])
@pytest.mark.parametrize("lengths", [[9, 5], [9, 9]])
def test_few_tokens_on_a_gpu_go_to_pytorch_with_the_same_result(family, lengths, monkeypatch):
    for module in "kernels.attention.dispatch", "traced.blocks":
        monkeypatch.setattr(f"fusedformer.{module}.is_launch_bound", lambda *_: True)
    stock, inputs = build(family, "sdpa"), inputs_for(family) | text(side="left", lengths=lengths)
    with ff.backend("torch"), ff.record_paths() as paths:
        assert_same(step(fused_copy(stock), inputs), step(stock, inputs))
    expected = family in ("bert", "bart") or (family != "mistral" and lengths == [9, 9])
    assert any("few tokens" in path.reason for path in paths) == expected
    assert {path.op for path in paths} == {"attention"}
