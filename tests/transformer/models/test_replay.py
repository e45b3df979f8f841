"""Generation as CUDA graphs. Without a GPU they are those of the stand-in."""

import copy
import pickle
from contextlib import suppress

import pytest
import torch

import fusedformer as ff
from fusedformer.graphs import capture
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.models import CausalLM, Config, Seq2SeqLM, architectures, generate
from support.graphs import graphs
from support.judge import DEVICE
from support.models import VARIANTS, greedy, ids, on_kernels_unsplit, small

PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")


@pytest.fixture
def captures():
    with graphs() as made:
        yield made


def expected(model, prompts, count):
    return [greedy(model, prompt, count) for prompt in prompts]


def test_later_calls_replay_the_first_call_s_graphs(captures):
    model = small(CausalLM)
    for prompts, count in (PROMPTS, 12), ([[7], [8, 8, 8]], 20), (PROMPTS, 1):
        assert model.generate(prompts, count) == expected(model, prompts, count)
        assert len(captures) == 2
    assert model.generate(PROMPTS[:1], 5) == expected(model, PROMPTS[:1], 5)  # a smaller cache in the same buffer
    assert model.generate(PROMPTS, 5) == expected(model, PROMPTS, 5) and len(captures) == 4
    assert model.generate(PROMPTS, 70) == expected(model, PROMPTS, 70)  # a larger buffer voids the old graphs
    assert model.generate(PROMPTS, 5) == expected(model, PROMPTS, 5) and len(captures) == 8


def test_sources_change_between_replays(captures):
    model = small(Seq2SeqLM, "2017")
    for sources in PROMPTS, [[7], [8, 9, 10, 11, 12, 13]]:
        assert model.generate(sources, 8) == [greedy(model, [0], 8, source) for source in sources]
    assert len(captures) == 2


@pytest.mark.parametrize(("variant", "window", "slots"), [("llama", 3, 3), ("gpt2", 6, 6), ("alibi-window", 3, 64)])
def test_a_window_bounds_the_cache(captures, variant, window, slots):
    model = small(CausalLM, variant, window=window)
    assert model.generate(PROMPTS, 9) == expected(model, PROMPTS, 9)
    with model.workspace.borrow() as workspace:
        assert workspace.request[0][0][0][4] == slots


def test_replays_sample_as_eager_steps_do(captures):
    model = small(CausalLM)
    for seed, settings in enumerate([(0.7, None, 0.9), (2.0, None, 0.5), (2.0, 5, 1.0), (1.0, None, 1.0)]):
        how, results = dict(zip(("temperature", "top_k", "top_p"), settings, strict=True)), []
        for cuda_graphs in (True, False):
            torch.manual_seed(seed)
            results.append(model.generate(PROMPTS, 12, cuda_graphs=cuda_graphs, **how))
        assert results[0] == results[1]
    assert len(captures) == 6  # another temperature or top_p alone needs no capture


def test_changed_weights_and_new_hooks_are_noticed(captures):
    model, seen = small(CausalLM), []
    model.generate(PROMPTS, 6)
    model.load_state_dict(small(CausalLM).state_dict())
    assert model.generate(PROMPTS, 6) == expected(model, PROMPTS, 6) and len(captures) == 2
    model.load_state_dict(small(CausalLM).state_dict(), assign=True)
    assert model.generate(PROMPTS, 6) == expected(model, PROMPTS, 6) and len(captures) == 4
    model.decoder.blocks[1].feed_forward.up.register_forward_hook(lambda *_: seen.append(None))
    assert model.generate(PROMPTS, 6) == expected(model, PROMPTS, 6) and len(captures) == 4
    assert len(seen) >= 6


def test_a_moved_weight_and_an_added_layer_are_noticed(captures):
    model, deeper = small(CausalLM, num_layers=1), small(CausalLM, num_layers=2)
    model.generate(PROMPTS, 6)
    model.embedding.weight.data = deeper.embedding.weight.detach()
    assert model.generate(PROMPTS, 6) == expected(model, PROMPTS, 6) and len(captures) == 4
    model.config, model.decoder = deeper.config, deeper.decoder
    assert model.generate(PROMPTS, 6) == expected(model, PROMPTS, 6)


def test_a_transposed_weight_the_models_attributes_and_patches_are_noticed(captures, monkeypatch):
    model = small(CausalLM, num_layers=1)
    weight, embed = model.decoder.blocks[0].attention.out.weight, CausalLM.embed
    changes = [
        (lambda: setattr(weight, "data", weight.data.T), 4),
        (lambda: setattr(model, "scaled", True), 6),
        (lambda: monkeypatch.setattr(architectures.Model, "embed", lambda self, tokens: -self.embedding(tokens)), 6),
        (lambda: monkeypatch.setattr(architectures.Model, "embed", embed), 6),  # It finds its earlier graphs.
        (lambda: monkeypatch.setattr(torch.nn.RMSNorm, "forward", lambda self, x: x.sin()), 6),
    ]
    before = model.generate(PROMPTS, 6)
    for change, count in changes:
        change()
        after = model.generate(PROMPTS, 6)
        assert before != after == model.generate(PROMPTS, 6, cuda_graphs=False) and len(captures) == count
        before = after


def test_logits_that_turn_to_nan_between_two_looks_raise(captures):
    model = small(CausalLM, "gpt2", num_layers=1)
    model.decoder.positions.table.weight.data[6] = torch.nan
    assert len(model.generate(PROMPTS, 2)[0]) == 7
    with pytest.raises(RuntimeError, match="sequence 0: its logits hold NaN"):
        model.generate(PROMPTS, 6)


def test_copies_and_moves_start_afresh(captures):
    model = small(CausalLM)
    size = len(pickle.dumps(model))
    with torch.inference_mode():
        results = model.generate(PROMPTS, 6)
    assert model.to(DEVICE).generate(PROMPTS, 6) == results and len(captures) == 2
    assert len(pickle.dumps(model)) < size + 2000
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double().float()):
        before = len(captures)
        assert other.generate(PROMPTS, 6) == results and len(captures) == before + 2


def test_open_streams_do_not_share_a_cache(captures):
    model, others = small(CausalLM), [[7], [8, 8, 8]]
    model.generate(PROMPTS, 6)
    first, second = zip(*zip(model.stream(PROMPTS, 6), model.stream(others, 6), strict=True), strict=True)
    for steps, prompts in (first, PROMPTS), (second, others):
        assert [list(row) for row in zip(*steps, strict=True)] == [row[-6:] for row in expected(model, prompts, 6)]


def test_steps_past_a_stop_are_cut(captures):
    model = small(CausalLM)
    stops = [row[-18] for row in expected(model, PROMPTS, 20)]
    prompts = generate.Prompts("tokens", PROMPTS, None, model.config.vocab_size)
    steps = [list(generate.Generation(model, prompts, None, 20, stop_tokens=stops).steps(every)) for every in (1, 8)]
    assert steps[0] == steps[1] and len(steps[0]) <= 3


@pytest.mark.interpreter
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernels_path_never_touches_the_host(variant, monkeypatch):
    model = small(Seq2SeqLM, variant, num_layers=1)
    monkeypatch.setattr(capture, "_agree", lambda *_: True)  # No kernel runs, so the logits may hold anything.
    with graphs(kernels=True) as captures, record_launches(execute=False), suppress(RuntimeError):
        model.generate(PROMPTS, 2, temperature=1.0, top_k=5, top_p=0.9)
    assert ["aten.topk" in graph.launches for graph in captures] == [True, True]


@pytest.mark.interpreter
def test_rounded_prefill_on_kernels():
    model = small(CausalLM, num_layers=1)
    with graphs(kernels=True) as captures, on_kernels_unsplit():
        tokens = model.generate(PROMPTS, 1)
    assert tokens == expected(model, PROMPTS, 1) and len(captures) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["gpt2", "alibi-window", "experts"])
def test_real_graphs_for_each_variant(captures, variant):
    model = small(CausalLM, variant)
    for prompts in PROMPTS, [[7], [8, 8, 8]]:
        assert model.generate(prompts, 20) == expected(model, prompts, 20)
    assert len(captures) == 2


@pytest.mark.gpu
def test_long_bfloat16_generation_in_steady_memory():
    llama = {"num_kv_heads": 2, "positions": "rotary", "norm": "rms", "gated": True, "activation": "silu"}
    model = CausalLM(Config(40, 512, 8, 2, 1024, bias=False, tie_embeddings=False, **llama)).to(DEVICE, torch.bfloat16)
    tokens = ids(4, 512)
    model.generate(tokens, 128)  # A prefill is captured when it comes again.
    out = model.generate(tokens, 128)
    used = torch.cuda.memory_allocated()
    with record_launches() as launches:
        assert torch.equal(model.generate(tokens, 128), out)
    assert not launches and torch.cuda.memory_allocated() <= used
    with torch.no_grad(), ff.backend("torch"):
        logits = model.float()(out[:, :-1])[:, 511:]
    # Rounding may swap near ties, so each token need only be as good as the best; a random one is about 1 worse.
    assert (logits.amax(-1) - logits.gather(-1, out[:, 512:, None])[..., 0]).max() < 0.05
