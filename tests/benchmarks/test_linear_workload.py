"""The peers of the linear-attention workload, which the scoreboard's own test cannot reach without a GPU."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fusedformer.benchmarks.harness.case_runner import CaseRunner, relative_error
from fusedformer.benchmarks.workloads import linear_attention
from fusedformer.benchmarks.workloads.linear_attention import LinearAttention

WORK = LinearAttention(train=True, batch=1, heads=2, length=300, head_dim=16)


def test_sdpa_is_held_to_softmax_attention(monkeypatch):
    error, fault = CaseRunner().check(WORK, "default")
    assert error < 0.01 and not fault
    monkeypatch.setattr(LinearAttention, "sdpa", lambda *_: lambda x: x.q * x.k * x.v)
    assert "relative error" in CaseRunner().check(WORK, "default").fault


def test_flash_linear_attention_is_given_the_same_problem(monkeypatch):
    """Its reference, which is plain PyTorch, takes the arguments of its kernels."""
    if not (package := importlib.util.find_spec("fla")):
        pytest.skip("needs flash-linear-attention")
    spec = importlib.util.spec_from_file_location("naive", Path(package.origin).parent / "ops/simple_gla/naive.py")
    spec.loader.exec_module(naive := importlib.util.module_from_spec(spec))
    library = SimpleNamespace(chunk_simple_gla=naive.naive_chunk_simple_gla)
    monkeypatch.setattr(linear_attention, "_fla_operators", lambda x: library)
    (inputs,) = WORK.input_sets(torch.device("cpu"), 1)
    found = WORK.excerpt(inputs, WORK.step(WORK.peers()["fla"], inputs))
    assert relative_error(found, WORK.reference(inputs)) < 5e-3
