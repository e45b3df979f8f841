"""The peers that need a GPU's packed attention, run on a textbook stand-in for that operator."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from fusedformer.benchmarks import compat
from fusedformer.benchmarks.harness.case_runner import TOLERANCE, CaseRunner, relative_error
from fusedformer.benchmarks.workloads import operators
from fusedformer.benchmarks.workloads.attention import Attention
from fusedformer.benchmarks.workloads.model import Model
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
from support.graphs import Graph
from support.judge import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OPERATORS = {"flash_attention": compat.flash_attention, "cudnn_attention": compat.cudnn_attention}


def flash_attention(q, k, v, query_starts, key_starts, longest_q, longest_k, p, causal, debug, **options):
    """One dense product under a mask, which reads nothing on the host."""

    def place(x, starts):
        index = torch.arange(x.size(0))
        sequence = (index[:, None] >= starts[1:]).sum(1)
        return sequence, index - starts[sequence]

    (of_query, i), (of_key, j) = place(q, query_starts), place(k, key_starts)
    keep = (of_query[:, None] == of_key) & (i[:, None] < longest_q) & (j < longest_k)
    if causal:
        keep &= j <= i[:, None]
    if "seqused_k" in options:
        keep &= j < options["seqused_k"][of_key]
    if "window_size_left" in options:
        keep &= (j >= i[:, None] - options["window_size_left"]) & (j <= i[:, None] + options["window_size_right"])
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, keep, p, scale=options.get("scale"), enable_gqa=True)
    return [out[0].transpose(0, 1).contiguous()]


def cudnn_attention(q, k, v, bias, query_starts, key_starts, longest_q, longest_k, saves_lse, p, causal):
    assert all(x.is_contiguous() and x.shape[1:] == q.shape[1:] for x in (q, k, v)) and saves_lse == q.requires_grad
    return flash_attention(q, k, v, query_starts, key_starts, longest_q, longest_k, p, causal, False)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """The real operators still parse each call's arguments, before they find that they have no CPU kernel."""

    def parsed_by(operator, stand_in):
        def call(q, k, v, *args, **options):
            if not torch.compiler.is_compiling():
                assert q.dtype == k.dtype == v.dtype == torch.bfloat16
                assert all(x.dtype == torch.int32 for x in (*args, *options.values()) if torch.is_tensor(x))
                with suppress(NotImplementedError), _disable_current_modes():  # A checkpoint is not to count this.
                    operator(q, k, v, *args, **options)
            return stand_in(q, k, v, *args, **options)

        return call

    if DEVICE == "cpu":
        monkeypatch.setattr(operators, "_require_gpu", lambda x: None)
        for name, operator in OPERATORS.items():
            monkeypatch.setattr(compat, name, parsed_by(operator, globals()[name]))


def small(workload, index=0, **settings):
    return replace(WORKLOADS[workload].cases[index].small(), **settings)


@pytest.mark.parametrize(
    ("work", "provider"),
    [
        *((Attention(mask=mask, train=True).small(), "varlen") for mask in ("padding", "window", "documents")),
        *((Attention(mask=mask, train=True).small(), "cudnn-varlen") for mask in ("padding", "documents")),
        (small("decode-attention"), "varlen"),
        (small("encoder-padded"), "varlen"),
    ],
    ids=lambda value: getattr(value, "label", value),
)
def test_an_eager_peer_passes_the_right_boundaries(work, provider):
    assert not CaseRunner().check(work, provider).fault


MODELS = {name: small(name) for name in ("encoder-padded", "seq2seq-train", "hf-bert-train", "hf-t5-train")}
MODELS |= {"modernbert": small("hf-embed"), "qwen3": small("hf-embed", 1), "minilm": small("hf-embed-latency", 1)}
MODELS |= {"llama": small("hf-llama-generate", new=6), "sft": small("hf-sft"), "lora": small("hf-sft", 1)}


@pytest.mark.parametrize(
    ("model", "name"),
    [(model, name) for model, work in MODELS.items() for name in work.peers() if name.endswith("compile-graphs")],
)
def test_a_graphed_peer_is_right_on_another_batch_and_never_waits_for_the_gpu(model, name):
    work = replace(MODELS[model], dropout=0.0)
    provider, inputs = work.peers()[name], work.input_sets(torch.device(DEVICE))[1]
    if work.train and isinstance(work, Model):
        inputs.upstream = inputs.upstream.masked_fill(inputs.paddings[-1][..., None], 0)
    with work.running(provider), torch.compiler.set_stance("force_eager"):
        work.step(provider, inputs)
        with Graph():
            results = work.step(provider, inputs)
        error = relative_error(work.excerpt(inputs, results), work.reference(inputs))
    assert error < TOLERANCE["bf16"] * work.slack


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("encoder-padded", "varlen-compile"),
        ("qwen3", "cudnn-compile"),
        ("minilm", "varlen-compile"),
        ("hf-t5-train", "packed-compile"),
        ("llama", "varlen-compile-graphs"),
        ("sft", "packed-compile"),
    ],
)
def test_one_compilation_serves_every_number_of_tokens(model, name):
    work = MODELS[model]
    sets = work.input_sets(torch.device(DEVICE))
    assert len({work.cost(inputs).flops for inputs in sets}) > 2
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        for index, inputs in enumerate(sets):
            provider = work.peers()[name]  # The harness sets a provider up anew for each of its steps.
            with work.running(provider), torch._dynamo.config.patch(error_on_recompile=index > ("cudnn" in name)):
                work.step(provider, inputs)
    assert "cudnn" in name or any("scaled_dot_product" in graph.print_readable(False) for graph in graphs)
    torch.compiler.reset()
