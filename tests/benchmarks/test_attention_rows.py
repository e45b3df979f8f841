"""Paged decoding and mask functions: every provider computes the same thing."""

import pytest
import torch

from fusedformer.benchmarks.harness.case_runner import CaseRunner
from fusedformer.benchmarks.harness.clock import DEVICE, ON_GPU
from fusedformer.benchmarks.harness.remote import explain
from fusedformer.benchmarks.workloads import paged
from fusedformer.benchmarks.workloads.mask_functions import MaskFunction

WORKS = [paged.PagedDecode(batch=32, length=4096, heads=32, kv_heads=8, page_size=size) for size in (16, 256)]
WORKS += [MaskFunction(mask=mask, length=4096, train=mask == "window") for mask in ("window", "documents", "prefix")]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.label)
def test_every_provider_is_correct_or_says_why_not(work):
    work, runner, correct = work.small(), CaseRunner(), set()
    for provider in [name for name, traits in work.providers(ON_GPU).items() if not traits.graphed]:
        try:
            with torch.compiler.set_stance("force_eager"):
                assert not runner.check(work, provider).fault, provider
            correct.add(provider)
        except Exception as error:
            if explain(error, [])[0] not in ("unsupported", "redundant"):
                raise
    assert {"fusedformer", "default"} <= correct and (work.train or "flex" in correct)


def test_the_paged_flex_peer_lists_exactly_the_pages_in_use(monkeypatch):
    """Uncompiled, FlexAttention ignores its lists."""
    monkeypatch.setattr(paged, "compiled", lambda function: lambda q, k, v, blocks, size: blocks)
    work = WORKS[0].small()
    (x,) = work.input_sets(torch.device(DEVICE), 1)
    for listed, row, length in zip(
        work.flex_on_pages()(x).to_dense(), x.table, x.pattern.lengths.tolist(), strict=True
    ):
        assert listed.flatten().nonzero().flatten().tolist() == sorted(row[: -(-length // 16)].tolist())
