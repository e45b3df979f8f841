"""Calls that cover several projections in one launch, and products with a low-rank term."""

import torch

import fusedformer as ff
from fusedformer.kernels.gemm.api import linear_each
from fusedformer.kernels.gemm.operands import Adapted, Adapter

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def empty(*shape, dtype=BF16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def projections(rows, dtype, widths=(2048, 512, 512)):
    weights = [empty(width, widths[0], dtype=dtype) for width in widths]
    linear_each(empty(rows, widths[0], dtype=dtype), weights, [empty(widths[0], dtype=dtype), None, None])


def adapted(rows, columns, rank, dropout_p):
    down, up = empty(rank, columns, dtype=FP32, grad=True), empty(rows, rank, dtype=FP32, grad=True)
    return Adapted(empty(rows, columns), Adapter(down, up, 2.0, dropout_p))


def lora(tokens, rank, gated, dropout_p=0.0, **options):
    w_in, w_gate, w_out = (adapted(*shape, rank, dropout_p) for shape in [(8192, 2048), (8192, 2048), (2048, 8192)])
    options |= {"w_gate": w_gate, "activation": "silu"} if gated else {"b_in": empty(8192)}
    out = ff.feed_forward(empty(tokens, 2048, grad=True), w_in, w_out, **options)
    out.backward(torch.empty_like(out))


CASES = {
    "one row": lambda: projections(1, BF16),
    "one row of a narrow model": lambda: projections(1, FP16, (576, 192, 192)),
    "200 rows": lambda: projections(200, BF16, (8192, 1024, 1024)),
    "one row in float32": lambda: projections(1, FP32),
    "200 rows in float32": lambda: projections(200, FP32, (8192, 1024, 1024)),
    "lora on swiglu": lambda: lora(16384, 16, gated=True),
    "lora with dropout on swiglu": lambda: lora(16384, 128, gated=True, dropout_p=0.05),
    "lora with dropout on gelu": lambda: lora(16384, 8, gated=False, dropout_p=0.05),
    "lora on 1000 tokens": lambda: lora(1000, 16, gated=True, dropout_p=0.05),
    "lora on one token": lambda: lora(1, 16, gated=True),
}
PORTABLE = ["200 rows", "200 rows in float32", "lora with dropout on swiglu"]
