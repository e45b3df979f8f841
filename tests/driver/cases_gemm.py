"""Several projections in one launch, adapters, and weights in eight bits."""

import functools

import torch

import fusedformer as ff
from driver.cases import call, zeros
from fusedformer.kernels.common.quantized import FP8, Quantized
from fusedformer.kernels.gemm.api import linear_each
from fusedformer.kernels.gemm.operands import Adapted, Adapter


def quantized(rows, columns, kind):
    return Quantized(zeros(rows, columns, dtype=kind), zeros(rows, 1, dtype=torch.float32), torch.bfloat16)


def projections():
    return call(linear_each, zeros(2, 64), [zeros(64, 64), zeros(16, 64), zeros(16, 64)], [zeros(64), None, None])


def adapters():
    def adapted(rows, columns):
        return Adapted(zeros(rows, columns), Adapter(zeros(8, columns, grad=True), zeros(rows, 8, grad=True), 2.0, 0.1))

    return call(ff.feed_forward, zeros(300, 64, grad=True), adapted(256, 64), adapted(64, 256))


def eight_bits(kind):
    x, square = zeros(300, 64), quantized(64, 64, kind)
    w_in, w_out = quantized(256, 64, kind), quantized(64, 256, kind)
    if kind != FP8:
        square = Adapted(square, Adapter(zeros(8, 64), zeros(64, 8), 2.0))

    def layer():
        normed = ff.add_norm(x, for_fp8=kind == FP8)
        return ff.feed_forward(linear_each(normed, [w_in, square], [None, None])[1], w_in, w_out)

    return call(layer)


CASES = {
    "three projections": projections,
    "feed-forward with adapters": adapters,
    "fp8": functools.partial(eight_bits, FP8),
    "int8 weights": functools.partial(eight_bits, torch.int8),
}
