"""The loss, over two chunks."""

import torch

import fusedformer as ff
from driver.cases import call, zeros


def loss():
    x, weight, bias = zeros(200, 64, grad=True), zeros(300, 64, grad=True), zeros(300, grad=True)
    return call(ff.linear_cross_entropy, x, weight, zeros(200, dtype=torch.int64), linear_bias=bias)


CASES = {"loss, training": loss}
