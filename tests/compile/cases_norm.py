"""Calls that cover every feature of the norm and rotary kernels."""

import torch

import fusedformer as ff
from fusedformer.kernels.norm.api import MAX_WIDTH
from fusedformer.kernels.rotary.api import rotary_from_tables

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def add_norm(width, dtype, rest, rows=4001, inputs=5, train=True, used=slice(None), **options):
    """`rest` is the dtype of everything but x."""
    shapes = [((rows, width), dtype), ((rows, width), rest), (width, rest), (width, rest), (width, rest)][:inputs]
    tensors = [torch.empty(shape, dtype=dtype, device="meta", requires_grad=train) for shape, dtype in shapes]
    results = ff.add_norm(**dict(zip(["x", "residual", "weight", "bias", "x_bias"], tensors, strict=False)), **options)
    results = (results if isinstance(results, tuple) else (results,))[used]
    if train:
        torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def rotary(heads, kv_heads, dim, pairs, length=77, dtype=BF16, cache=False, packed=False):
    fused = torch.empty(2, length, heads + 2 * kv_heads, dim, dtype=dtype, device="meta", requires_grad=not cache)
    q, k, v = fused.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
    positions = torch.empty(2, length, dtype=torch.int32 if packed else torch.int64, device="meta")
    inv_freq = torch.empty(pairs, device="meta") if pairs else None
    if cache:
        caches = fused.new_empty(2, 2, kv_heads, 999, dim)
        ff.rotary_into_cache(q, k, v, positions, *caches, inv_freq=inv_freq, sequences=positions if packed else None)
    else:
        ff.rotary(q, k, positions, inv_freq=inv_freq)[1].sum().backward()


def tables(dim, width, dtype, length=77):
    q = torch.empty(2, length, 12, dim, dtype=BF16, device="meta", requires_grad=True).transpose(1, 2)
    cos, sin = torch.empty(2, 1, length, width, dtype=dtype, device="meta")
    rotary_from_tables(q, q[:, :4], cos, sin)[0].sum().backward()


CASES = {
    "post-norm under autocast": lambda: add_norm(768, BF16, FP32, dropout_p=0.1, also_as=BF16),
    "pre-norm, rms": lambda: add_norm(4096, BF16, BF16, inputs=3, norm="rms", return_sum=True),
    "weights centred on zero": lambda: add_norm(2304, BF16, BF16, inputs=3, norm="rms", weight_offset=1.0),
    "inference": lambda: add_norm(768, FP16, FP16, train=False),
    "loss on the sum alone": lambda: add_norm(100, FP16, FP16, return_sum=True, used=slice(1, 2)),
    "norm alone, size 1": lambda: add_norm(1, FP32, FP32, rows=1, inputs=1),
    "widest": lambda: add_norm(MAX_WIDTH, BF16, FP32, dropout_p=0.1, return_sum=True, out_dtype=BF16),
    "partial rotary": lambda: rotary(9, 3, 80, 16, dtype=FP32),
    "rotary decoding": lambda: rotary(64, 8, 128, 64, length=1, cache=True),
    "packed cache, no rotation": lambda: rotary(1, 1, 1, 0, dtype=FP16, cache=True, packed=True),
    "tables": lambda: tables(128, 128, BF16),
    "tables, partial, one token": lambda: tables(80, 20, torch.float64, length=1),
}
PORTABLE = ["widest", "pre-norm, rms"]
