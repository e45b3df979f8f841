"""A model's own `generate` after `fuse(cuda_graphs=True)`, against the stock loop."""

import contextlib
import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import BPE

import fusedformer as ff
from fusedformer.graphs import capture, store
from fusedformer.huggingface import generate
from fusedformer.huggingface.decoder import cache_name
from fusedformer.models import CausalLM
from support.graphs import count_syncs, graphs
from support.huggingface import DECODERS, VOCABULARY, assert_same, build, fused_copy, text
from support.judge import DEVICE

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")
NEW = {"max_new_tokens": 12}


@pytest.fixture
def captures():
    with graphs() as made:
        yield made


def pair(family="llama", **changes):
    stock = build(family, **changes)
    if family == "gpt_oss":  # Its experts stay stock, and the default ones loop on the host.
        stock.set_experts_implementation("batched_mm")
    return stock, fused_copy(stock, cuda_graphs=True)


def prompts(*lengths):
    return text(max(lengths), "left", lengths)


def run(model, inputs, reason="", seed=0, **options):
    """The result, and the random number that follows it. A fused model must take our loop, unless for `reason`."""
    torch.manual_seed(seed)
    with ff.record_paths() as paths:
        result = model.generate(**inputs, **NEW | options)
    if hasattr(model, "workspace"):
        (found,) = [path.reason for path in paths if path.op == "generate"]
        assert reason in found and bool(found) == bool(reason)
    return result, torch.rand(1, device=DEVICE)


def assert_as_stock(models, inputs, reason="", **options):
    expected, result = (run(model, inputs, reason, **options) for model in models)
    assert torch.equal(result[0], expected[0]) and torch.equal(result[1], expected[1])
    return result[0]


def early_stops(stock, inputs, **options):
    """Tokens that end the sequences at different steps, the last of them between two looks."""
    new = run(stock, inputs, **options)[0][:, inputs["input_ids"].shape[1] :]
    return [int(row[min(index, 2)]) for index, row in enumerate(new)]


@pytest.mark.parametrize("family", DECODERS)
def test_ragged_batches_give_the_stock_tokens_and_logits(captures, family):
    models = pair(family)
    for lengths in (9, 2, 6), (3, 7, 1):
        assert_as_stock(models, prompts(*lengths))
    assert len(captures) == 2  # one prefill and one step
    options, inputs = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}, prompts(7, 3)
    expected, result = (run(model, inputs, min_new_tokens=3, eos_token_id=5, **options)[0] for model in models)
    assert_same(
        [result.sequences, result.logits, result.scores], [expected.sequences, expected.logits, expected.scores]
    )


SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.3}


@pytest.mark.parametrize("options", [{}, SAMPLING, SAMPLING | {"num_return_sequences": 2}, {"no_repeat_ngram_size": 2}])
def test_steps_past_the_end_leave_no_trace(captures, options):
    models, inputs = pair(), prompts(5, 2, 4)
    stops = early_stops(models[0], inputs, **options)
    assert assert_as_stock(models, inputs, eos_token_id=stops, **options).shape[1] <= 5 + 3


def test_the_users_processors_criteria_and_streamer_see_what_they_would_in_stock(captures):
    inputs, logs = prompts(5, 2), []
    for model in pair():
        log = []

        class Streamer:
            put, end = (
                staticmethod(lambda x, log=log: log.append(x.clone())),
                staticmethod(lambda log=log: log.append(0)),
            )

        def processor(ids, scores, log=log):
            log.extend([ids.clone(), scores.clone()])
            return scores.roll(len(log), -1)

        def criterion(ids, scores, log=log):
            log.append(ids.clone())
            return torch.tensor([ids.shape[1] > 6, ids.shape[1] > 8], device=DEVICE)

        own = {"logits_processor": [processor], "stopping_criteria": [criterion], "eos_token_id": VOCABULARY}
        logs.append([run(model, inputs, streamer=Streamer, **own), run(model, inputs, streamer=Streamer), log])
    assert_same(*logs)


@pytest.mark.parametrize(
    ("family", "configured"), [("llama", True), ("mistral", True), ("qwen2", True), ("qwen2", False)]
)
def test_a_cache_is_passed_back_for_the_next_turn(captures, family, configured):
    models, turns, results = pair(family), [prompts(6, 2), prompts(3, 3), prompts(1, 1)], []
    stops = early_stops(models[0], turns[0])
    for model in models:
        cache, seen = hf.DynamicCache(config=model.config if configured else None), []
        inputs = {name: x[:, :0] for name, x in turns[0].items()}
        for turn in turns:
            inputs = {name: torch.cat([x, turn[name]], 1) for name, x in inputs.items()}
            tokens, _ = run(model, inputs | {cache_name(model): cache}, eos_token_id=stops)
            mask = torch.nn.functional.pad(
                inputs["attention_mask"], (0, tokens.shape[1] - inputs["input_ids"].shape[1]), value=1
            )
            inputs = {"input_ids": tokens, "attention_mask": mask}
            for layer in cache.layers:
                real = mask[:, None, :-1, None][:, :, -layer.keys.shape[2] :]
                seen += [tokens, layer.get_seq_length(), layer.keys * real, layer.values * real]
        results.append(seen)
    assert_same(*results)


@pytest.mark.parametrize("last", [None, KeyboardInterrupt])
def test_the_cache_is_filled_when_a_stream_ends_or_is_cancelled(captures, last):
    inputs, results = prompts(6), []
    for model in pair("qwen2"):
        cache, streamer = hf.DynamicCache(config=model.config), mock.Mock(**{"put.side_effect": [None] * 3 + [last]})
        results.append(seen := [])
        streamer.end.side_effect = lambda cache=cache, seen=seen: seen.append(cache.get_seq_length())
        with pytest.raises(last) if last else contextlib.nullcontext():
            run(model, inputs | {cache_name(model): cache}, max_new_tokens=3, streamer=streamer)
        seen += [[x.keys for x in cache.layers], run(model, inputs)[0]]
    assert_same(*results)


def test_stop_strings(captures):
    letters = Tokenizer(BPE({chr(ord("A") + index): index for index in range(VOCABULARY)}, []))
    letters.decoder = Fuse()
    tokenizer, models, inputs = hf.PreTrainedTokenizerFast(tokenizer_object=letters), pair(), prompts(5, 2)
    stops = tokenizer.batch_decode(run(models[0], inputs)[0][:, 7:9])
    assert assert_as_stock(models, inputs, stop_strings=stops, tokenizer=tokenizer).shape[1] <= 9


def test_a_returned_cache_continues_with_padding_between_the_turns(captures):
    first, second, results = prompts(6, 2), prompts(1, 4), []
    for model in pair():
        out, _ = run(model, first, return_dict_in_generate=True)
        mask = torch.cat([first["attention_mask"], torch.ones_like(out.sequences[:, 6:]), second["attention_mask"]], 1)
        inputs = {"input_ids": torch.cat([out.sequences, second["input_ids"]], 1), "attention_mask": mask}
        results.append(run(model, inputs | {cache_name(model): out[cache_name(model)]})[0])
    assert torch.equal(*results)


def test_embeddings_chunks_and_no_mask(captures):
    models, inputs = pair("qwen2"), prompts(7, 3)
    embeds = models[0].get_input_embeddings()(inputs["input_ids"]).detach()
    assert_as_stock(models, {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]})
    assert_as_stock(models, inputs, prefill_chunk_size=3)
    assert_as_stock(models, {"input_ids": inputs["input_ids"][:1]}, max_new_tokens=1)


def test_the_cache_grows_with_the_text_and_a_window_keeps_its_size(captures, monkeypatch):
    monkeypatch.setattr(generate, "_FIRST_STEPS", 4)
    models, inputs = pair("qwen2"), prompts(58, 3)
    stops = early_stops(models[0], inputs)
    for options, capacity in ({"max_new_tokens": 10**6, "eos_token_id": stops}, 128), ({"max_new_tokens": 80}, 192):
        assert_as_stock(models, inputs, **options)
        with models[1].workspace.borrow() as workspace:
            assert [shape[2] for shape, _ in workspace.request[0][:4]] == [4, 4, capacity, capacity]


def _hooked(model, inputs):
    model.model.embed_tokens.register_forward_hook(lambda module, args, out: out * 2)


def _with_own_inputs(model, inputs):
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(prepare)(lambda ids, **rest: prepare(ids // 2, **rest))


STOCK_LOOP = {
    "has hooks": (_hooked, {}),
    "its own prepare_inputs": (_with_own_inputs, {}),
    "training mode": (lambda model, inputs: model.train(), {}),
    "padded on the right": (lambda model, inputs: inputs.update(text(6)), {}),
    "positions of their own": (None, {"position_ids": torch.arange(3, 9, device=DEVICE)[None].repeat(2, 1)}),
    "padding inside": (lambda model, inputs: inputs["attention_mask"][0, 4].zero_(), {}),
    "StaticCache": (None, {"cache_implementation": "static", "disable_compile": True}),
    "without a cache": (None, {"use_cache": False}),
    "output_hidden_states": (None, {"output_hidden_states": True}),
}


@pytest.mark.parametrize("reason", STOCK_LOOP)
def test_what_the_loop_cannot_honour_runs_the_stock_loop(captures, reason):
    models, inputs, (change, options) = pair("qwen2"), prompts(6, 3), STOCK_LOOP[reason]
    assert_as_stock(models, inputs)
    for model in models if change else ():
        change(model, inputs)
    assert_as_stock(models, inputs, reason, **options)


def test_beam_search_is_stock(captures):
    inputs = prompts(6, 3)
    assert torch.equal(*(model.generate(**inputs, **NEW, num_beams=2) for model in pair())) and not captures


def assert_same_logits(models, inputs, reason="", **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    assert_same(*(run(model, inputs, reason, **options)[0].logits for model in models))


def test_dynamic_frequencies_are_stock_only_in_calls_that_may_change_them(captures):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    models = pair(rope_parameters=rope, max_position_embeddings=10)
    # A long call leaves its frequencies to the next one, unless that begins below the limit.
    for length, new, reason in (6, 4, ""), (6, 12, "dynamic"), (11, 2, "dynamic"), (6, 4, ""), (6, 5, "dynamic"):
        assert_same_logits(models, prompts(length, 3), reason, max_new_tokens=new)
    assert captures


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@pytest.mark.parametrize(("kind", "crossing"), [("Phi3ForCausalLM", "a new cache"), ("LlamaForCausalLM", "longrope")])
def test_longrope_runs_on_either_side_of_its_limit(captures, kind, crossing):
    limit = {"original_max_position_embeddings": 10}
    models = pair(kind=kind, rope_parameters=LONGROPE | limit, max_position_embeddings=40, **limit)
    for length, new, reason in (6, 4, ""), (11, 4, ""), (6, 4, ""), (10, 2, crossing), (6, 6, crossing):
        assert_same_logits(models, prompts(length, 3), reason, max_new_tokens=new)
    assert captures
    if crossing != "longrope":  # Phi-3 leaves the caller's cache empty.
        run(models[1], prompts(11, 3) | {cache_name(models[1]): hf.DynamicCache()}, crossing)


def test_adapters_and_changes_to_the_model_show_in_the_next_call(captures):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(build("llama"), config).eval()
    models, inputs = (stock, fused_copy(stock, cuda_graphs=True)), prompts(6, 3)
    changes = [
        lambda model: model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 0.25),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: setattr(model.base_model.model.model.layers[0].self_attn, "scaling", -1.0),
        lambda model: model.double(),
    ]
    seen = [assert_as_stock(models, inputs)]
    for change in changes:
        for model in models:
            change(model)
        seen.append(assert_as_stock(models, inputs))
    assert not any(map(torch.equal, seen[:3], seen[1:4]))


def test_a_change_that_a_streamer_makes_shows_in_the_next_step(captures):
    inputs, results = prompts(6, 3), []
    for model in pair():
        scales, attention = iter([0.25] * 4 + [-1.0] * 9), model.model.layers[0].self_attn
        streamer = mock.Mock(**{"put.side_effect": lambda _, x=attention, y=scales: setattr(x, "scaling", next(y))})
        results.append(run(model, inputs, streamer=streamer)[0])
    assert torch.equal(*results)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_autocast_on_float32_weights(captures, family):
    options, inputs = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 2}, prompts(6, 3)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected, result = (run(model, inputs, **options)[0].logits for model in pair(family))
    torch.testing.assert_close(result, expected, rtol=0, atol=0.15)  # They reach 4, where bfloat16's step is 0.03.


def test_a_resized_vocabulary_and_a_padding_token_outside_it(captures):
    stock, inputs = build("llama"), prompts(5)
    stock.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    stops = early_stops(stock, inputs, **SAMPLING)
    assert_as_stock(
        (stock, fused_copy(stock, cuda_graphs=True)), inputs, eos_token_id=stops, pad_token_id=-1, **SAMPLING
    )


def test_a_prefill_is_captured_when_it_comes_again():
    models = pair()
    with graphs(on_repeat=True) as captures:
        for count in 1, 2, 2:
            assert_as_stock(models, prompts(6, 3))
            assert len(captures) == count


def test_bad_ids_and_lengths_are_refused_and_the_users_cache_is_kept(captures):
    models, inputs = pair("gpt2", n_positions=10), prompts(7, 3)
    fused, cache = models[1], hf.DynamicCache()
    assert_as_stock(models, inputs, max_new_tokens=4)
    assert_as_stock(models, inputs, eos_token_id=early_stops(models[0], inputs, max_new_tokens=4))
    cases = {"from 0 to 39": inputs | {"input_ids": inputs["input_ids"] + 40}, "11 tokens": prompts(11), "full": inputs}
    for message, given in cases.items():
        with pytest.raises(ValueError, match=message):
            fused.generate(**given, **NEW, **{cache_name(fused): cache})
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("options", [{}, SAMPLING])
def test_a_step_has_no_sync(captures, options, monkeypatch):
    _, fused = pair()
    monkeypatch.setattr(torch, "multinomial", lambda probs, count: probs.argmax(-1, True))  # On a GPU it has none.
    counts = []
    for new in 16, 16, 48:
        with count_syncs() as syncs:
            fused.generate(**prompts(6, 3), max_new_tokens=new, eos_token_id=VOCABULARY, **options)
        counts.append(syncs.total())
    assert counts[2] - counts[1] == 32 // generate.STEPS_BETWEEN_LOOKS


@pytest.mark.interpreter
def test_a_step_on_the_kernels_launches_no_more_than_our_own_model():
    models, inputs = pair(num_hidden_layers=2), prompts(3, 1)
    own = CausalLM.from_transformers(models[0])
    with graphs(kernels=True) as captures:
        assert_as_stock(models, inputs, max_new_tokens=3)
        own.generate([[3], [4]], 2)
    step, own_step = captures[1].launches, captures[3].launches
    assert len(step) <= len(own_step), (step, own_step)
    assert step.count("rotary_kernel (dependent)") == step.count("attention_fwd (dependent)") == 2
    assert all(name.startswith("aten.") or name.endswith("(dependent)") for name in step + own_step)


@pytest.mark.interpreter
def test_gemmas_norms_take_one_launch_each():
    with graphs(kernels=True) as captures:
        assert_as_stock(pair("gemma2"), prompts(3, 1), max_new_tokens=2)
    step = captures[1].launches
    assert step.count("norm_forward (dependent)") == 9 and "aten._to_copy" not in step[8:-8], step


@pytest.mark.interpreter
def test_rings_and_experts_on_the_kernels():
    with graphs(kernels=True):
        assert_as_stock(pair("mixtral", sliding_window=4), prompts(6, 3), max_new_tokens=3)


@pytest.mark.interpreter
def test_a_wrong_graph_is_never_used(captures, monkeypatch):
    """A dependent launch that fails the check is captured again without; a second failure runs eagerly."""
    models, inputs, verdicts = pair(), prompts(6, 3), iter([True, True, False])
    with monkeypatch.context() as patch:
        patch.setattr(capture, "_agree", lambda *_: next(verdicts, True))
        assert_as_stock(models, inputs)
    assert [graph.replays for graph in captures] == [2, 1, 12]
    monkeypatch.setattr(capture, "_agree", lambda *_: False)
    with pytest.warns(UserWarning, match="did not match the eager call") as warned:
        for lengths in (1, 2, 3), (1, 2, 3, 4):
            assert_as_stock(models, prompts(*lengths))
    assert len(warned) == 1


def test_a_model_that_syncs_runs_the_loop_eagerly(captures):
    stock = build("gpt_oss", experts_implementation="eager")
    with pytest.warns(UserWarning, match="would wait for the GPU"):
        assert_as_stock((stock, fused_copy(stock, cuda_graphs=True)), prompts(6, 3))
    assert not captures


def live_tensors():
    gc.collect()
    return {id(x): x for x in gc.get_objects() if type(x) is torch.Tensor}


def test_memory_stays_flat_over_changing_shapes(captures, monkeypatch):
    monkeypatch.setattr(store, "MAX_GRAPHS", 3)
    (_, fused), counts, older = pair(), [], live_tensors()
    for index in range(40):
        fused.generate(**prompts(*[1 + index % 7] * (5 - index % 5)), max_new_tokens=2)
        captures.clear()
        if index in (9, 39):
            counts.append(sum(x.nbytes for key, x in live_tensors().items() if key not in older))
    assert 0 < counts[1] <= counts[0] * 1.05


def test_threads_share_a_model(captures):
    (stock, fused), batches = pair("qwen2"), [prompts(3 + index, 2) for index in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda inputs: fused.generate(**inputs, **NEW), batches))
    assert len(captures) <= 2 * 3
    assert all(torch.equal(x, stock.generate(**inputs, **NEW)) for x, inputs in zip(results, batches, strict=True))


def test_copies_start_afresh_and_nothing_outlives_the_model(captures):
    (stock, fused), inputs = pair(), prompts(6, 3)
    with torch.inference_mode():
        assert_as_stock((stock, fused), inputs)
    for other in fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), fused.double().float():
        assert_as_stock((stock, other), inputs)
    assert len(captures) == 8 and fused.state_dict().keys() == stock.state_dict().keys()
    with fused.workspace.borrow() as workspace:
        reference = weakref.ref(workspace)
    del workspace
    assert vars(ff.unfuse(fused)).keys() == vars(stock).keys()
    gc.collect()
    assert reference() is None


def test_without_graphs_the_loop_runs_where_it_drops_padding():
    with ff.backend("torch"):
        assert_as_stock(pair("qwen2"), prompts(9, 2), **SAMPLING)
        assert_as_stock(pair("qwen2"), prompts(9), "no padding to drop")
