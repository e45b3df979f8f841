"""Attention on a paged cache and under a mask function, whose kernels take tuples of tuples."""

import torch

import fusedformer as ff
from driver.cases import call, zeros
from fusedformer.flash_attn import flash_attn_with_kvcache


def paged_step():
    caches, (k, v), (cos, sin) = zeros(2, 9, 16, 1, 64), zeros(2, 2, 1, 1, 64), zeros(2, 400, 32)
    used, table = zeros(2, dtype=torch.int32), zeros(2, 25, dtype=torch.int32)
    return call(flash_attn_with_kvcache, zeros(2, 1, 4, 64), *caches, k, v, cos, sin, used, block_table=table)


def mask_function():
    q, ids = zeros(2, 2, 200, 64), zeros(2, 200, dtype=torch.int64)
    return call(ff.attention, q, q, q, ff.Mask(function=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i - j < 99)))


CASES = {"paged step": paged_step, "mask function": mask_function}
