"""Every family that `fuse` takes, against its stock self. `make test` runs a sample, and `make families` all of them.

These run on PyTorch's path: what differs between families lies above the kernels.
"""

import copy
import os

import pytest
import torch

import fusedformer as ff
from fusedformer.huggingface.families import FAMILIES, PACKABLE
from support import families
from support.judge import on_kernels

SAMPLE = """gemma3 qwen3_moe deepseek_v3 phi3 cohere olmo2 granite gpt_neox clip siglip dinov2 mpnet electra eurobert
mt5 marian wav2vec2 llava qwen2_vl lfm2"""
RUNS_ALL = bool(os.environ.get("FUSEDFORMER_SWEEP"))
CHOSEN = sorted((FAMILIES if RUNS_ALL else set(SAMPLE.split())) & families.all_families().keys())

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("family", CHOSEN)
def test_outputs_gradients_and_greedy_text(family):
    with ff.backend("torch"):
        operators = families.check_family(family)
    assert operators & {"attention", "self_attention"}
    assert family not in SAMPLE.split() or operators & {"feed_forward", "experts"}


@pytest.mark.parametrize("family", CHOSEN)
def test_small_calls(family, small_calls):
    families.check_family(family)


@pytest.mark.parametrize("family", [family for family in CHOSEN if family in PACKABLE])
def test_dropping_padding(family):
    with ff.backend("torch"):
        families.check_packing(family)


@pytest.mark.parametrize("family", [family for family in CHOSEN if family in PACKABLE])
def test_cuda_graphs(family):
    replayed = families.check_graphs(family)
    print(family, sorted(replayed))
    assert family not in SAMPLE.split() or {"inference", "training"} <= replayed


@pytest.mark.skipif(not RUNS_ALL, reason="builds every family")
def test_most_families_have_every_part_fused():
    whole = 0
    for family in CHOSEN:
        model = ff.fuse(families.build(families.main_class(family)))
        with torch.no_grad(), ff.backend("torch"), ff.record_paths() as paths:
            families.answers(model, families.calls_for(model, "right"))
        operators = {path.op for path in paths}
        whole += "add_norm" in operators and bool(operators & {"feed_forward", "experts"})
    print(f"{whole} of {len(CHOSEN)} families have attention, feed-forward or experts, and norms fused")
    assert whole >= 150


@pytest.mark.parametrize("family", ["deepseek_v3", "phi3", "clip", "mpnet"])
def test_on_the_kernels(family):
    eager = families.build(families.main_class(family))
    calls = families.calls_for(eager, "right")
    with on_kernels("attention_fwd", "hidden_forward"):
        result = families.answers(ff.fuse(copy.deepcopy(eager)), calls)
    families.assert_same(result, families.answers(eager, calls))


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_an_image_among_the_text(family):
    """Gemma 3 lets an image's tokens see each other, by a mask function of its own."""
    eager = families.build(families.main_class(family))
    (_, inputs), (_, image) = families.calls_for(eager, "left")
    inputs |= {"pixel_values": image["pixel_values"][:1]}
    count = eager.get_image_features(inputs["pixel_values"]).pooler_output[0].shape[0]
    shown = torch.full((3, count), 20).index_fill(0, torch.tensor(0), eager.config.image_token_id).to(eager.device)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], shown], 1)
    inputs["attention_mask"] = torch.cat([inputs["attention_mask"], torch.ones_like(shown)], 1)
    if family == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == eager.config.image_token_id).long()
    with ff.backend("torch"):
        result = families.answers(ff.fuse(copy.deepcopy(eager)), [("__call__", inputs)])
    families.assert_same(result, families.answers(eager, [("__call__", inputs)]))
