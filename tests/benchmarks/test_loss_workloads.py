"""The peers of `loss` and `hf-sft` that drop tokens compute the same loss. `test_workloads.py` checks the others."""

import pytest
import torch
import torch.nn.functional as F

from fusedformer.benchmarks.harness.case_runner import CaseRunner
from fusedformer.benchmarks.workloads.loss import FineTune, Loss


def by_sequence(q, k, v, starts, key_starts, longest, causal):
    pieces = zip(*(x.transpose(0, 1).tensor_split(starts[1:-1].tolist(), 1) for x in (q, k, v)), strict=True)
    outputs = [F.scaled_dot_product_attention(*piece, is_causal=causal, enable_gqa=True) for piece in pieces]
    return torch.cat(outputs, 1).transpose(0, 1)


def test_the_labelled_rows_alone_are_the_same_work():
    with torch.compiler.set_stance("force_eager"):
        assert not CaseRunner().check(Loss(ignored=0.85).small(), "labelled-compile").fault


@pytest.mark.parametrize("lora", [0, 16])
def test_a_padding_free_batch_is_the_same_work(lora, monkeypatch):
    monkeypatch.setattr("fusedformer.benchmarks.workloads.loss.varlen_attention", by_sequence)
    with torch.compiler.set_stance("force_eager"):
        assert not CaseRunner().check(FineTune(lora=lora, dtype="fp32").small(), "packed-compile").fault
