"""Calls that cover every feature and every tile of linear attention."""

import torch

import fusedformer as ff
from fusedformer.kernels.linear_attention.api import step_in_cache

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def empty(*shape, dtype=FP32, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def call(dim, dtype=BF16, v_dim=None, length=4099, kv_heads=4, train=True, decay=True, state=False, docs=0, **options):
    shapes = (4, dim), (kv_heads, dim), (kv_heads, v_dim or dim)
    q, k, v = (empty(1, length, *shape, dtype=dtype, grad=train).transpose(1, 2) for shape in shapes)
    if decay:
        options["log_decay"] = empty(1, length, 4, grad=train).transpose(1, 2)
    if docs:
        options["cu_seqlens"] = empty(docs + 1, dtype=torch.int64)
    if state:
        options["state"] = empty(docs or 1, 4, dim, v.shape[3] + options.get("normalize", 0), grad=train)
    results = ff.linear_attention(q, k, v, return_state=state, **options)
    results = results if state else (results,)
    if train:
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def cached_step():
    q, states = empty(3, 4, 1, 128, dtype=BF16), empty(3, 2, 4, 128, 128)
    step_in_cache(q, q[:, :1], q[:, :1], empty(3, 4, 1), states, empty(3, dtype=torch.int64))


EVERYTHING = {"normalize": True, "state": True, "docs": 3, "kv_heads": 2}
CASES = {
    "dim 64": lambda: call(64),
    "dim 128": lambda: call(128),
    "widest": lambda: call(256, length=300, **EVERYTHING),
    "both directions": lambda: call(40, v_dim=8, length=300, causal=False, normalize=True),
    "neither causal nor decayed": lambda: call(64, causal=False, decay=False, **EVERYTHING),
    "float16": lambda: call(128, FP16, v_dim=64, length=300, **EVERYTHING),
    "float16, not normalised": lambda: call(64, FP16, v_dim=128, length=300),
    "float32": lambda: call(128, FP32, v_dim=64, length=300),
    "float32, normalised": lambda: call(64, FP32, length=300, normalize=True),
    "float32, narrow and packed": lambda: call(32, FP32, v_dim=16, **EVERYTHING),
    "float32, widest, inference": lambda: call(256, FP32, length=100, train=False),
    "training on one token": lambda: call(16, length=1, decay=False),
    "step": lambda: call(256, FP32, v_dim=1, length=1, train=False, state=True, normalize=True),
    "step in a cache": cached_step,
}
PORTABLE = ["dim 128", "widest", "float32"]
