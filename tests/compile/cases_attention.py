"""Attention calls that cover every kernel feature."""

import torch

import fusedformer as ff
from support.tiles import tiles


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def call(dim=64, queries=2001, keys=2001, *, batch=2, kv_heads=4, dtype=torch.bfloat16, train=True, **options):
    q = meta(batch, 4, queries, dim, dtype=dtype, grad=train)
    k, v = (meta(batch, kv_heads, keys, dim, dtype=dtype, grad=train) for _ in range(2))
    results = ff.attention(q, k, v, **options)
    if train:
        (results[0] if isinstance(results, tuple) else results).sum().backward()


def lengths(count=2):
    return meta(count, dtype=torch.int32)


def keep(*shape):
    return ff.Mask(keep=meta(*shape, dtype=torch.bool))


def lag_and_one_pass():
    forward, dkv = {"lag": True, "m": 128, "n": 64}, {"one_pass": True, "hoist": False}
    with tiles(forward=forward, dkv=dkv):
        call(128, mask=keep(2, 1, 1, 2001), dropout_p=0.1)


CASES = {
    "causal, dim 128": lambda: call(128, mask=ff.Mask(causal=True)),
    "mask tensor, dropout": lambda: call(mask=keep(2, 1, 2001, 2001), dropout_p=0.1),
    "documents, dropout": lambda: call(batch=1, mask=ff.Mask(cu_seqlens=lengths(9)), dropout_p=0.1),
    "trainable bias, padding": lambda: call(128, mask=keep(2, 1, 1, 2001), bias=meta(1, 4, 2001, 2001, grad=True)),
    "mask tensor of whole words": lambda: call(64, 2048, 2048, mask=keep(2048, 2048), train=False),
    "additive mask": lambda: call(bias=meta(2001, 2001, dtype=torch.float32), train=False),
    "float32": lambda: call(dtype=torch.float32, mask=ff.Mask(causal=True)),
    "decoding": lambda: call(128, 1, 9000, kv_heads=1, mask=ff.Mask(key_lengths=lengths()), train=False),
    "score features, weights": lambda: call(
        40,
        mask=ff.Mask(window=(100, 3), q_offset=lengths()),
        softcap=30.0,
        sinks=meta(4),
        alibi_slopes=meta(4),
        return_lse=True,
        return_weights="mean",
        train=False,
    ),
    "size 1 everywhere": lambda: call(16, 1, 1, batch=1, kv_heads=1, dtype=torch.float16, bias=meta(1, grad=True)),
    "lag and one pass": lag_and_one_pass,
    "dim 256": lambda: call(256, mask=keep(2001, 2001)),
    "float32 bias, mask tensor, dropout": lambda: call(
        128, mask=keep(2001, 2001), bias=meta(2001, 2001, dtype=torch.float32), dropout_p=0.1
    ),
    "relative bias, documents, dropout": lambda: call(
        batch=1, mask=ff.Mask(cu_seqlens=lengths(9)), relative_bias=meta(4, 257, grad=True), dropout_p=0.1
    ),
    "relative bias, padding, dim 128": lambda: call(
        128, mask=keep(2, 1, 1, 2001), relative_bias=meta(4, 3, dtype=torch.float32, grad=True)
    ),
    "relative bias, float32": lambda: call(dtype=torch.float32, relative_bias=meta(4, 257, grad=True)),
    "relative bias, decoding": lambda: call(64, 1, 9000, kv_heads=1, relative_bias=meta(4, 1), train=False),
}
PORTABLE = ["dim 256", "lag and one pass"]
