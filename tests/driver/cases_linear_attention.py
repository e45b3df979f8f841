"""Linear attention, in segments and as a step."""

import torch

import fusedformer as ff
from driver.cases import call, zeros


def training():
    q, k, log_decay = zeros(1, 2, 600, 16, grad=True), zeros(1, 1, 600, 16, grad=True), zeros(1, 2, 600, grad=True)
    return call(ff.linear_attention, q, k, k, log_decay=log_decay, normalize=True)


def step():
    x, state = zeros(2, 2, 1, 16), zeros(2, 2, 16, 16, dtype=torch.float32)
    return call(ff.linear_attention, x, x, x, log_decay=zeros(2, 2, 1), state=state, return_state=True)


CASES = {"linear attention, training": training, "linear attention, a step": step}
