"""Importing this pays, once, the seconds that each compiling process would otherwise spend on its first task."""

import torch
import torch._dynamo  # the first operator on "meta" imports it
from triton.runtime.cache import triton_key

import fusedformer.benchmarks.cli
import fusedformer.benchmarks.tuning.compiler  # noqa: F401

triton_key()  # hashes the whole compiler
torch.ones(1, device="meta", requires_grad=True).exp()
