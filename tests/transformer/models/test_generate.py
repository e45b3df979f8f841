"""Generation: the cache, the choice of tokens, stopping and streaming."""

import numpy as np
import pytest
import torch

import fusedformer as ff
from fusedformer.models import CausalLM, Seq2SeqLM
from fusedformer.models.sampling import Sampling
from support.judge import DEVICE
from support.models import VARIANTS, VOCAB, config, greedy, ids, on_kernels_unsplit, small
from support.modules import pattern

PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [6], [5, 3, 5]]


def uncached(model, count):
    if isinstance(model, CausalLM):
        return [greedy(model, prompt, count) for prompt in PROMPTS]
    return [greedy(model, [0], count, source) for source in PROMPTS]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", [CausalLM, Seq2SeqLM])
@ff.backend("torch")
def test_cached_equals_uncached(kind, variant):
    model = small(kind, variant)
    assert model.generate(PROMPTS, 12) == uncached(model, 12)


@pytest.mark.parametrize(("kind", "variant"), [(CausalLM, "llama"), (CausalLM, "alibi-window"), (Seq2SeqLM, "2017")])
def test_cached_logits_equal_uncached_on_kernels(kind, variant):
    model, steps = small(kind, variant, num_layers=1), []
    with model.head.register_forward_hook(lambda _, __, logits: steps.append(logits)), on_kernels_unsplit():
        results = model.generate(PROMPTS[:2], 3)
    assert results == uncached(model, 3)[:2]
    for row, tokens in enumerate(results):
        inputs = [tokens[:-1]] if kind is CausalLM else [PROMPTS[row], tokens[:-1]]
        with ff.backend("torch"):
            whole = model(*(torch.tensor([x], device=DEVICE) for x in inputs))[0, -3:]
        torch.testing.assert_close(torch.stack(steps)[:, row], whole, rtol=1e-4, atol=1e-5)


@ff.backend("torch")
def test_prefill_runs_real_tokens_and_one_row_of_logits_each():
    model, rows = small(Seq2SeqLM), {"kv": [], "qkv": [], "head": []}
    block = model.decoder.blocks[0]
    for name, layer in ("kv", block.cross_attention.kv), ("qkv", block.attention.qkv), ("head", model.head):
        layer.register_forward_hook(lambda _, __, out, name=name: rows[name].append(out.shape[:-1].numel()))
    starts = [[1, 2, 3, 4], [5], [6, 7]]
    results = model.generate(PROMPTS, 3, start=starts)
    assert rows == {"kv": [11], "qkv": [7, 3, 3], "head": [3, 3, 3]}
    assert results == [greedy(model, start, 3, source) for start, source in zip(starts, PROMPTS, strict=True)]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@ff.backend("torch")
def test_padding_anywhere(dtype):
    model, padding = small(CausalLM, "gpt2"), pattern("xxx..", "..xxx", "x.x.x")
    tokens = ids(5, 3).T.masked_fill(padding, -100).to(dtype)
    out = model.generate(tokens, 6, padding=padding)
    assert out.dtype == dtype and torch.equal(out[:, :5], tokens)
    assert out[:, 5:].tolist() == [greedy(model, tokens[row][~padding[row]], 6)[3:] for row in range(3)]


@ff.backend("torch")
def test_stop_tokens():
    model, tokens = small(CausalLM), ids(3, 4)
    free = model.generate(tokens, 20)[:, 4:].tolist()
    stops = [free[0][1], free[1][5], free[2][10]]
    ended = [row[: 1 + min(row.index(stop) for stop in stops if stop in row)] for row in free]
    longest = max(map(len, ended))
    assert min(map(len, ended)) < longest < 20
    filled = [row + row[-1:] * (longest - len(row)) for row in ended]
    assert model.generate(tokens, 20, stop_tokens=stops)[:, 4:].tolist() == filled
    assert [row[4:] for row in model.generate(list(tokens), 20, stop_tokens=stops)] == ended
    assert list(zip(*model.stream(tokens, 20, stop_tokens=stops), strict=True)) == list(map(tuple, filled))
    assert model.generate(tokens[:1], 20, stop_tokens=free[0][0]).shape == (1, 5)


@ff.backend("torch")
def test_a_stream_is_lazy_and_leaves_gradients_on():
    model, calls = small(CausalLM), []
    model.head.register_forward_hook(lambda *_: calls.append(None))
    stream = model.stream(PROMPTS, 50)
    assert [next(stream), next(stream)] == [[row[step] for row in uncached(model, 2)] for step in (-2, -1)]
    assert len(calls) == 2 and torch.is_grad_enabled()


@ff.backend("torch")
def test_nothing_to_generate():
    model, tokens = small(CausalLM), ids(2, 3)
    assert torch.equal(model.generate(tokens, 0), tokens)
    assert model.generate([], 5) == [] and model.generate(tokens[:0], 5).shape[0] == 0


@ff.backend("torch")
def test_autocast():
    model, steps = small(Seq2SeqLM), []
    model.head.register_forward_hook(lambda _, __, logits: steps.append(logits))
    with torch.autocast(DEVICE, torch.float16):
        out = model.generate(source := ids(2, 5), 4)
    assert steps[0].dtype == torch.float16
    torch.testing.assert_close(torch.stack(steps, 1).float(), model(source, out[:, :-1]), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1.0}, [1, 4, 0, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 0, 9, 4]),
        ({"temperature": 1e-60}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 2}, [0, 4, 0, 3, 0]),
        ({"temperature": 1.0, "top_k": 99}, [1, 4, 0, 3, 2]),
        ({"temperature": 1.0, "top_p": 0.75}, [0, 4, 0, 3, 2]),
        ({"temperature": 1.0, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
    ],
)
def test_sampled_shares(settings, expected):
    sampling, count = Sampling(**settings), 40_000
    logits = torch.tensor([1.0, 4, 0, 3, 2], device=DEVICE).log().expand(count, 5)
    shares = sampling.choose(logits, sampling.draws(1, count, logits.device)[0]).bincount(minlength=5).cpu() / count
    expected = torch.tensor(expected) / sum(expected)
    assert torch.equal(shares == 0, expected == 0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.01)


@ff.backend("torch")
def test_sampling_follows_the_seed_and_is_fresh_for_each_row_and_step():
    model, tokens = small(CausalLM), ids(1, 3).expand(2, 3)

    def sample(seed):
        return model.generate(tokens, 30, temperature=100.0, generator=torch.Generator().manual_seed(seed))[:, 3:]

    first = sample(1)
    assert torch.equal(first, sample(1)) and not torch.equal(first, sample(2))
    assert not torch.equal(first[0], first[1]) and len(first[0].unique()) > 10
    assert model.generate(PROMPTS, 8, temperature=1.0, top_k=1) == uncached(model, 8)


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        (PROMPTS, {"max_new_tokens": 194}, ValueError, "the cache would be full"),
        (PROMPTS, {"max_new_tokens": -1}, ValueError, "max_new_tokens must be an int from 0"),
        (PROMPTS, {"temperature": -1}, ValueError, "temperature must be"),
        (PROMPTS, {"temperature": 1, "top_p": 0}, ValueError, "top_p must be"),
        (PROMPTS, {"temperature": 1, "top_k": 0}, ValueError, "top_k must be"),
        (PROMPTS, {"top_k": 5}, ValueError, "need a temperature"),
        (PROMPTS, {"stop_tokens": "."}, TypeError, "stop_tokens must be"),
        (PROMPTS, {"num_beams": 2}, TypeError, "num_beams"),
        (PROMPTS, {"padding": pattern("x")}, ValueError, "padding goes with a tensor"),
        ([[1], []], {}, ValueError, "number 1 has none"),
        ([[1, VOCAB]], {}, ValueError, "tokens must be from 0 to 39"),
        ([1, 2, 3], {}, TypeError, "a list of sequences of ints"),
    ],
)
def test_bad_arguments_are_refused_at_once(tokens, options, error, message):
    with pytest.raises(error, match=message):
        small(CausalLM).stream(tokens, **options)


@pytest.mark.parametrize(
    "how", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3}, {"temperature": 1.0, "top_p": 0.5}]
)
@pytest.mark.parametrize(("value", "columns"), [(torch.nan, 7), (torch.inf, 7), (-torch.inf, slice(None))])
def test_logits_without_a_distribution_raise(how, value, columns):
    model = small(CausalLM, num_layers=1)

    def spoil(module, args, logits):
        logits[1, columns] = value

    model.head.register_forward_hook(spoil)
    for run in model.generate, lambda *args, **how: next(model.stream(*args, **how)):
        with ff.backend("torch"), pytest.raises(RuntimeError, match="sequence 1: its logits hold NaN"):
            run(PROMPTS, 3, **how)


def test_banned_tokens_and_nan_after_a_stop_are_no_error():
    model, calls = small(CausalLM, num_layers=1), []

    def steer(module, args, logits):
        logits[:] = -torch.inf
        logits[0, 5], logits[1, 6] = torch.nan if calls else 0.0, 0.0
        calls.append(None)

    model.head.register_forward_hook(steer)
    with ff.backend("torch"):
        assert model.generate([[1], [2]], 3, stop_tokens=5) == [[1, 5], [2, 6, 6, 6]]


@pytest.mark.parametrize("number", [np.int64, np.uint8, np.array, torch.tensor])
def test_numbers_in_any_form(number):
    sizes = {"vocab_size": VOCAB, "d_model": 32, "num_heads": 2, "num_layers": 1, "window": 3, "stop_tokens": 9}
    others = {"gated": np.True_, "norm_eps": np.float32(0.5), "positions": np.str_("alibi")}
    given = config(**{name: number(size) for name, size in sizes.items()}, **others)
    assert repr(given) == repr(config(**sizes, gated=True, norm_eps=0.5, positions="alibi"))
    assert config(rope_frequencies=np.array([1, 0.5])).rope_frequencies == (1.0, 0.5)
    model, results = Seq2SeqLM(given).to(DEVICE), []
    for n, sources in (int, [[3, 1], [4, 1]]), (number, np.array([[3, 1], [4, 1]])):
        torch.manual_seed(0)
        with ff.backend("torch"):
            results.append(model.generate(sources, n(4), start=n(2), temperature=n(1), top_k=n(5), stop_tokens=n(7)))
    assert results[0] == results[1]
