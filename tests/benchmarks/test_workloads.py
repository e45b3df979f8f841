"""Every workload's providers compute the same thing, and the checks notice one that does not."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.flop_counter import FlopCounterMode

from fusedformer.benchmarks.harness.case_runner import TOLERANCE, CaseRunner, relative_error
from fusedformer.benchmarks.harness.clock import DEVICE, ON_GPU
from fusedformer.benchmarks.harness.remote import explain
from fusedformer.benchmarks.workloads import masks, paged
from fusedformer.benchmarks.workloads.attention import Attention
from fusedformer.benchmarks.workloads.blocks import AddNorm, FeedForward
from fusedformer.benchmarks.workloads.mask_functions import MaskFunction
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
from fusedformer.benchmarks.workloads.stacks import fast_path_off
from fusedformer.benchmarks.workloads.work import Provider, Redundant, Unsupported

CPU = torch.device("cpu")
SAMPLE = {
    f"{name}-{work.label.replace(' ', '-')}": work
    for name, workload in WORKLOADS.items()
    if name not in ("encoder-full", "encoder-fp32", "dense-128", "hf-bert")  # the same code as their neighbours
    for work in (case.small() for case in (workload.half[::2] if name == "mask-fresh" else workload.cases[-1:]))
}
SAMPLE["decode-attention-unpaged"] = WORKLOADS["decode-attention"].cases[1].small()
SAMPLE["decode-attention-small-pages"] = replace(WORKLOADS["decode-attention"].cases[2].small(), length=150)
SAMPLE |= {f"mask-function-{mask}": MaskFunction(mask=mask).small() for mask in ("window", "documents")}
SAMPLE["hf-embed-modernbert"] = WORKLOADS["hf-embed"].cases[0].small()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", SAMPLE)
def test_every_provider_is_correct_or_says_why_not(name):
    work, runner, correct = SAMPLE[name], CaseRunner(), set()
    if work.size_class:  # ModernBERT's layers differ.
        work = replace(work, layers=1 + ("modernbert" in name), batch=min(work.batch, 2))
    for provider, traits in work.providers(ON_GPU).items():
        # Uncompiled, Flex ignores its tile lists.
        if traits.graphed or (provider.startswith("flex") and "blocks" in name):
            continue
        try:
            with torch.compiler.set_stance("force_eager"):
                check = runner.check(work, provider)
        except Exception as error:
            if explain(error, [])[0] not in ("unsupported", "redundant"):
                raise
        else:
            assert not check.fault, provider
            correct.add(provider)
    assert {"fusedformer", "default"} <= correct and ("packed-flex" in correct) == ("packed-flex" in work.peers())
    assert "flex" in correct or "flex" not in work.peers() or work.train or "blocks" in name


def test_the_paged_flex_peer_lists_exactly_the_pages_in_use(monkeypatch):
    """Uncompiled, FlexAttention ignores its lists."""
    monkeypatch.setattr(paged, "compiled", lambda function: lambda q, k, v, blocks, size: blocks)
    work = SAMPLE["decode-attention-small-pages"]
    (x,) = work.input_sets(DEVICE, 1)
    for listed, row, length in zip(work.flex_on_pages()(x).to_dense(), x.table, x.pattern.lengths, strict=True):
        assert listed.flatten().nonzero().flatten().tolist() == sorted(row[: -(-length // 16)].tolist())


@pytest.mark.parametrize(("workload", "provider"), [("encoder-padded", "compile"), ("mask-fresh", "flex")])
def test_a_compiled_peer_is_one_graph_that_new_inputs_reuse(workload, provider):
    work, runner = WORKLOADS[workload].cases[0].small(), CaseRunner()
    with torch.compiler.set_stance(force_backend="eager"):
        assert not runner.check(work, provider).fault
        runner.release()
        with torch._dynamo.config.patch(error_on_recompile=True):
            runner.open(work, provider)
    torch.compiler.reset()


@dataclass(frozen=True, kw_only=True)
class WithImpostors(AddNorm):
    def fusedformer(self):
        return self.calling(self.textbook())

    def peers(self):
        honest = self.calling(self.textbook())
        return {
            "wrong-output": Provider(lambda x: honest(x) * 1.1),
            "wrong-gradient": Provider(lambda x: honest(x) + x.tensors["x"] - x.tensors["x"].detach()),
            "nan": Provider(lambda x: honest(x) * math.nan),
            "no-dropout": Provider(lambda x: self.textbook()(**x.tensors, p=0.0)),
        }


@pytest.mark.parametrize(
    ("provider", "dropout", "fault"),
    [
        ("wrong-output", 0.0, "relative error"),
        ("wrong-output", 0.1, "relative error"),
        ("wrong-gradient", 0.0, "relative error"),
        ("nan", 0.0, "relative error inf"),
        ("nan", 0.1, "not finite"),
        ("no-dropout", 0.1, "dropout changes nothing"),
        ("fusedformer", 0.0, "none of our kernels ran"),
    ],
)
def test_an_impostor_is_caught(provider, dropout, fault):
    assert fault in CaseRunner().check(WithImpostors(tokens=8, train=True, dropout=dropout), provider).fault


def test_a_model_that_ignores_its_padding_is_caught(monkeypatch):
    work = WORKLOADS["encoder-padded"].cases[0].small()
    monkeypatch.setattr(type(work), "stock", lambda self, model, x: model(x.sequences[0]))
    assert CaseRunner().check(work, "default").fault


@pytest.mark.parametrize("workload", ["hf-bert", "hf-embed"])
def test_a_deep_hugging_face_model_that_ignores_its_padding_is_caught(workload):
    work = replace(WORKLOADS[workload].cases[0].small(), layers=WORKLOADS[workload].cases[0].layers)
    (x,), default = work.input_sets(DEVICE, 1), work.peers()["default"]
    with work.running(default):
        results = work.step(default, x.changed(keeps=[torch.ones_like(x.keeps[0])]))
        assert relative_error(work.excerpt(x, results), work.reference(x)) > 0.3  # FP8 gets 0.24.


@pytest.mark.parametrize("role", ["linear1.weight", "norm2.bias"])
def test_a_weight_gradient_that_misses_the_first_sequence_is_caught(role):
    work = replace(WORKLOADS["encoder-train"].cases[0].small(), batch=6, dropout=0.0)
    (inputs,), default = work.input_sets(DEVICE, 1), work.peers()["default"]
    index = 2 + [name for name, _ in inputs.model.named_parameters()].index(f"layers.1.{role}")
    right, expected = work.step(default, inputs), work.reference(inputs)
    partial = work.step(default, inputs.changed(upstream=inputs.upstream.index_fill(0, torch.tensor(0).to(DEVICE), 0)))
    wrong = [*right[:index], partial[index], *right[index + 1 :]]
    errors = [relative_error(work.excerpt(inputs, results), expected) for results in (right, wrong)]
    assert errors[0] < 0.02 and errors[1] > 0.06


def test_fine_tuning_at_full_depth_passes_in_bf16_unless_it_misses_an_example():
    work = replace(WORKLOADS["hf-sft"].cases[0].small(), layers=16)
    (x, *others), default = work.input_sets(DEVICE), work.peers()["default"]
    fewer = x.changed(padded={name: tensor[1:] for name, tensor in x.padded.items()})
    right, wrong = (relative_error(work.excerpt(x, work.step(default, y)), work.reference(x)) for y in (x, fewer))
    assert right < TOLERANCE["bf16"] * work.slack < wrong
    assert len({work.cost(y).tokens for y in (x, *others)}) > 2


def test_generation_is_judged_by_the_likelihood_of_its_tokens():
    work = WORKLOADS["generate"].cases[-1].small()
    (inputs,) = work.input_sets(DEVICE, 1)
    static = work.peers()["compile-graphs"]
    with work.running(static), torch.compiler.set_stance("force_eager"):
        (tokens,) = work.step(static, inputs)
        errors = [relative_error(work.excerpt(inputs, [t]), work.reference(inputs)) for t in (tokens, tokens.flip(0))]
    assert errors[0] < 0.02 < 0.3 < errors[1]


def test_bettertransformer_needs_the_profilers_proof():
    work = WORKLOADS["encoder-padded"].cases[0].small()
    assert not CaseRunner().check(work, "bettertransformer").fault
    with fast_path_off(), pytest.raises(Unsupported, match="_nested_tensor_from_mask"):
        CaseRunner().check(work, "bettertransformer")


def test_auto_is_left_out_where_it_takes_our_path():
    work = Attention(mask="padding").small()
    auto, (inputs,) = (
        work.providers()["fusedformer-auto"],
        work.input_sets(DEVICE, 1),
    )
    with work.running(auto), pytest.raises(Redundant):
        auto.proof(lambda: work.step(auto, inputs))


def test_ragged_lengths_follow_the_scoreboard():
    lengths = masks.ragged_lengths(1001, 4096).double()
    assert lengths.median() == round(0.3 * 4096) and lengths.max() == 4096
    assert (lengths.quantile(0.8413) / lengths.median()).log().item() == pytest.approx(0.6, abs=0.01)
    assert masks.ragged_lengths(1001, 32).min() == 8


@pytest.mark.parametrize(
    ("name", "shape", "visible"),
    [
        ("padding", (8, 1, 1, 2048), 0.35),
        ("window", (2048, 2048), 0.117),
        ("documents", (8, 1, 2048, 2048), 0.054),
        ("prefix", (8, 1, 2048, 2048), 0.51),
        ("blocks", (8, 1, 2048, 2048), 0.2),
    ],
)
def test_masks_have_the_scoreboards_shapes_and_density(name, shape, visible):
    pattern = masks.draw(name, 8, 2048, 2048, 256, CPU)
    dense = pattern.dense()
    assert dense.shape == shape and dense.any(-1).all()
    assert pattern.visible_share() == pytest.approx(dense.count_nonzero().item() / dense.numel())
    assert pattern.visible_share() == pytest.approx(visible, rel=0.2)


@pytest.mark.parametrize("name", ["causal", *masks.SCOREBOARD_MASKS])
def test_flex_gets_the_tiles_that_pytorch_would_list(name):
    pattern = masks.draw(name, 2, 768, 768, 300, CPU)
    ours, theirs = pattern.block_mask(), create_block_mask(pattern.rule, pattern.batch, None, 768, 768, "cpu")
    for field in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "full_q_indices"):
        assert torch.equal(getattr(ours, field), getattr(theirs, field)), field


def test_costs_count_real_tokens_and_visible_scores():
    def cost(work):
        return work.cost(work.input_sets(CPU, 1)[0])

    full = Attention(batch=2, length=256, heads=2)
    assert cost(full)[:2] == (512, 4 * 2 * 2 * 256 * 256 * 64)
    assert cost(replace(full, mask="causal", train=True)).flops == 14 * 2 * 2 * (256 * 257 // 2) * 64
    assert cost(replace(full, mask="padding")).tokens == masks.ragged_lengths(2, 256).sum()
    assert cost(FeedForward(tokens=4, width=8, hidden=16, gated=True)).flops == 3 * 2 * 4 * 8 * 16
    encoder = WORKLOADS["encoder-full"].cases[0].small()
    with FlopCounterMode(display=False) as counted:
        encoder.call("cpu", "plain")()
    assert cost(encoder).flops == counted.get_total_flops()


def test_half_of_a_workload_keeps_every_mask_at_every_length_and_head_dim():
    workload = WORKLOADS["mask-fresh"]
    assert (len(workload.cases), len(workload.half)) == (20, 10)
    assert (
        len({(work.mask, work.length) for work in workload.half})
        == len({(w.mask, w.head_dim) for w in workload.half})
        == 10
    )
    assert all(len({work.label for work in workload.cases}) == len(workload.cases) for workload in WORKLOADS.values())
