"""Models whose self-attention is linear, in every layer or in some."""

import pickle

import pytest
import torch

import fusedformer as ff
from fusedformer.generation.workspace import Workspace
from fusedformer.models import CausalLM, Encoder, Seq2SeqLM
from fusedformer.models.cache import Cache
from support.graphs import graphs
from support.judge import DEVICE, on_kernels
from support.models import Textbook, config, greedy, ids, small

PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]  # Their first steps read different copies of the state.
HYBRID = {"attention": ("linear", "softmax"), "num_layers": 3}
MODELS = [("llama", {"attention": "linear"}), ("2017", {"attention": "linear"}), ("alibi-window", HYBRID)]

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")


def assert_like_the_textbook(model, tokens, padding, tolerance):
    weights = {name: x.detach().double().requires_grad_() for name, x in model.named_parameters()}
    textbook, found = Textbook(model.config, weights), model(tokens, padding)
    expected = torch.cat([textbook(row[~gaps]) for row, gaps in zip(tokens, padding, strict=True)])
    assert not found[padding].any()
    upstream = torch.randn_like(expected)
    found[~padding].backward(upstream.to(found)), expected.backward(upstream)
    pairs = [(found[~padding], expected), *((x.grad, weights[name].grad) for name, x in model.named_parameters())]
    for ours, exact in pairs:
        assert (ours - exact).norm() <= tolerance * exact.norm() + 1e-9


@pytest.mark.parametrize("kind", [Encoder, CausalLM])
@pytest.mark.parametrize(("variant", "changes"), MODELS)
def test_results_and_gradients_with_padding_dropped(kind, variant, changes):
    padding = torch.rand(3, 40, device=DEVICE) < 0.3
    assert_like_the_textbook(small(kind, variant, **changes).double(), ids(3, 40), padding, 1e-5)


@pytest.mark.parametrize("kind", [Encoder, CausalLM])
def test_on_the_kernels(kind):
    padding = torch.arange(9, device=DEVICE) >= torch.tensor([[9], [4]], device=DEVICE)
    with on_kernels("linear_sweep", "linear_decay_gradient"):
        assert_like_the_textbook(small(kind, attention="linear", num_layers=1), ids(2, 9), padding, 1e-4)


@pytest.mark.parametrize(("variant", "changes"), MODELS)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_generation_gives_the_tokens_of_a_full_forward(variant, changes, cuda_graphs):
    model = small(CausalLM, variant, **changes)
    with graphs() as captures:
        for prompts, count in (PROMPTS, 12), ([[7], [8, 8, 8]], 5):
            found = model.generate(prompts, count, cuda_graphs=cuda_graphs)
            assert found == [greedy(model, prompt, count) for prompt in prompts]
    assert len(captures) == 2 * cuda_graphs


def test_generation_on_the_kernels():
    model = small(CausalLM, attention="linear", num_layers=1)
    with on_kernels("linear_sweep", "linear_step"):
        assert model.generate(PROMPTS, 3) == [greedy(model, prompt, 3) for prompt in PROMPTS]


def test_translation():
    model = small(Seq2SeqLM, "2017", **HYBRID)
    with ff.backend("torch"):
        assert model.generate(PROMPTS, 8) == [greedy(model, [0], 8, source) for source in PROMPTS]


def test_the_cache_does_not_grow():
    def shapes(capacity):
        cache = Cache.of(
            Workspace(), config(attention="linear"), 3, (capacity, 0), torch.bfloat16, torch.device(DEVICE)
        )
        assert cache.states.dtype == torch.float32
        return [x.shape for x in cache if x.numel()]

    assert shapes(10) == shapes(10**6) == [(2, 3, 2, 2, 16, 16)]


def test_a_hooked_child_is_called():
    model, tokens, calls = small(CausalLM, attention="linear"), ids(2, 9), []
    with ff.backend("torch"):
        expected = model(tokens)
        model.decoder.blocks[1].attention.decay.register_forward_hook(lambda *_: calls.append(1))
        torch.testing.assert_close(model(tokens), expected)
    assert calls == [1]


def test_config():
    hybrid = config(attention=["linear", "linear", "softmax"])
    assert hybrid.attention_kinds(4) == ["linear", "linear", "softmax", "linear"]
    assert pickle.loads(pickle.dumps(hybrid)) == hybrid and hash(hybrid)
    for bad in "fast", (), ("linear", None), None:
        with pytest.raises(ValueError, match="attention must be"):
            config(attention=bad)
    for name, value in ("window", 4), ("attention_dropout", 0.1):
        with pytest.raises(ValueError, match=f"{name} applies to softmax attention"):
            config(attention="linear", **{name: value})
