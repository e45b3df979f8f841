"""Importing this pays, once, the seconds that each compiling process would otherwise spend on its first task."""

import torch
from triton.runtime.cache import triton_key

import fusedformer.benchmarks.offline
import fusedformer.benchmarks.workloads.scoreboard  # noqa: F401

triton_key()  # This hashes the whole compiler.
torch.ones(1, device="meta", requires_grad=True).exp()
