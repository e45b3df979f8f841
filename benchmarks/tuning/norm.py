"""Tuning jobs for `add_norm`: what an encoder (post-norm) and a language model (pre-norm) ask of it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.tuning.job import Call, Job, product
from fusedformer.kernels.norm.configs import key, padded

ELEMENTS = 2**25  # in each tensor, so that no job fits in the L2 cache


def _prepare(width: int, dtype: torch.dtype, train: bool, device: torch.device) -> Call:
    """`dtype` is that of the residual and the parameters: float32 is what autocast gives."""
    rows = (ELEMENTS // width, width)
    shapes = [(rows, torch.bfloat16), (rows, dtype), *[((width,), dtype)] * 3]
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=train) for shape, dtype in shapes]
    x, residual, weight, bias, x_bias = inputs
    upstream = [torch.randn_like(residual), torch.randn_like(x)]

    def call() -> list[Tensor]:
        options: dict[str, Any] = {"x_bias": x_bias, "dropout_p": 0.1 * train}
        if width > 1024:
            outputs = ff.add_norm(x, residual, weight, bias, return_sum=True, out_dtype=x.dtype, **options)[::-1]
        else:
            outputs = ff.add_norm(x, residual, weight, bias, also_as=x.dtype, **options)
            outputs = outputs[:1] if dtype == x.dtype else outputs
        return [*outputs, *(torch.autograd.grad(outputs, inputs, upstream[: len(outputs)]) if train else ())]

    return call


def _tiles(width: int, rows: list[int], per_thread: list[int]) -> list[dict[str, Any]]:
    tiles = [{"rows": n, "warps": n * padded(width) // (32 * values)} for n in rows for values in per_thread]
    return [tile for tile in tiles if 1 <= tile["warps"] <= 16]


def _jobs(width: int, dtype: torch.dtype) -> list[Job]:
    narrow = width <= 1024
    forward = _tiles(width, [1, 2, 4] if narrow else [1, 2], [8, 16, 32])
    # Each thread takes four to sixteen columns, because every column keeps three running sums in registers.
    # `persistent` changes only the grid, so its values share one compiled kernel.
    backward = [
        tile | loop
        for tile in _tiles(width, [1, 2, 4] if narrow else [1, 2], [8, 16, 32])
        if 32 * tile["warps"] * 4 <= padded(width) <= 32 * tile["warps"] * 16
        for loop in product(stages=[1, 3], persistent=[n // tile["warps"] for n in (8, 16, 32) if n >= tile["warps"]])
    ]
    name = f"norm {width} {str(dtype).removeprefix('torch.')}"
    forward_key, backward_key = (key(direction, width, dtype.itemsize) for direction in ("forward", "backward"))
    return [
        Job(f"{name} inference", partial(_prepare, width, dtype, False), {forward_key: forward}),
        Job(f"{name} train", partial(_prepare, width, dtype, True), {forward_key: forward, backward_key: backward}),
    ]


JOBS = [
    *_jobs(768, torch.bfloat16),
    *_jobs(4096, torch.bfloat16),
    *_jobs(768, torch.float32),
]
