"""Calls that cover the products in FP8 and with int8 weights."""

import torch

import fusedformer as ff
from fusedformer.kernels.common.quantized import FP8, Quantized
from fusedformer.kernels.gemm.api import linear_each
from fusedformer.kernels.gemm.operands import Adapted, Adapter

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(*shape, kind):
    return Quantized(empty(*shape, dtype=kind), empty(*shape[:-1], 1, dtype=FP32), BF16)


def layer(kind, tokens, gated=False, dtype=BF16, **options):
    """The products of one layer, the first of them on what a norm wrote."""
    width, hidden = (2048, 8192) if gated else (768, 3072)
    x, bias = empty(tokens, width, dtype=dtype), None if gated else empty(width, dtype=dtype)
    normed = ff.add_norm(x, x, empty(width), also_as=dtype, for_fp8=True)[1] if kind == FP8 else x
    linear_each(normed, [weight(width, width, kind=kind)] * 3, [bias] * 3)
    ff.linear(x, weight(width, width, kind=kind))
    options |= {"w_gate": weight(hidden, width, kind=kind), "activation": "silu"} if gated else {"b_in": empty(hidden)}
    ff.feed_forward(normed, weight(hidden, width, kind=kind), weight(width, hidden, kind=kind), **options)


def odd_widths(kind, tokens, width=1000):
    weights = [weight(*shape, kind=kind) for shape in ((3000, width), (width, 3000), (3000, width))]
    ff.feed_forward(empty(tokens, width), *weights[:2], w_gate=weights[2], activation="silu")


def adapters(kind, tokens, gated=False):
    def adapted(rows, columns):
        return Adapted(weight(rows, columns, kind=kind), Adapter(empty(16, columns), empty(rows, 16), 2.0))

    options = {"w_gate": adapted(8192, 2048), "activation": "silu"} if gated else {}
    ff.feed_forward(empty(tokens, 2048), adapted(8192, 2048), adapted(2048, 8192), **options)


def experts(kind, tokens):
    routing = empty(tokens, 8, dtype=torch.int64), empty(tokens, 8)
    weights = weight(64, 1536, 2048, kind=kind), weight(64, 2048, 768, kind=kind)
    ff.experts(empty(tokens, 2048), *routing, *weights, packed_gate=True)


CASES = {
    "fp8": lambda: layer(FP8, 11611),
    "fp8, gated": lambda: layer(FP8, 11611, gated=True),
    "fp8, 1000 tokens": lambda: layer(FP8, 1000, dtype=FP16),
    "fp8, 100 tokens": lambda: layer(FP8, 100, gated=True),
    "fp8, one token": lambda: layer(FP8, 1, gated=True),
    "fp8 in a float32 model": lambda: layer(FP8, 11611, dtype=FP32),
    "fp8, odd widths": lambda: odd_widths(FP8, 5000),
    "fp8, an odd hidden width, one token": lambda: odd_widths(FP8, 1, width=1024),
    "fp8 with adapters": lambda: adapters(FP8, 5000),
    "fp8 experts": lambda: experts(FP8, 8192),
    "fp8 experts, one token": lambda: experts(FP8, 1),
    "int8, one token": lambda: layer(INT8, 1, gated=True),
    "int8, 100 tokens": lambda: layer(INT8, 100, gated=True, dtype=FP16),
    "int8, 1000 tokens": lambda: layer(INT8, 1000, gated=True),
    "int8, 3000 tokens": lambda: layer(INT8, 3000),
    "int8, an odd vocabulary": lambda: ff.linear(empty(3000, 768), weight(50257, 768, kind=INT8)),
    "int8, widened": lambda: ff.linear(empty(11611, 1000), weight(768, 1000, kind=INT8)),
    "int8 in a float32 model": lambda: layer(INT8, 100, dtype=FP32),
    "int8 with adapters": lambda: adapters(INT8, 3000, gated=True),
    "int8 with adapters, one token": lambda: adapters(INT8, 1, gated=True),
    "int8 experts": lambda: experts(INT8, 8192),
    "int8 experts, one token": lambda: experts(INT8, 1),
}
PORTABLE = ["int8, one token", "int8, 1000 tokens"]
