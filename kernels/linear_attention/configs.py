"""The tiles of the sweep, and how many segments a sequence is cut into."""

from typing import NamedTuple

import torch

from fusedformer.kernels.attention.configs import block_dim
from fusedformer.kernels.runtime.arguments import ceil_div
from fusedformer.kernels.runtime.device import kernel_target

from .problem import Problem

_PROGRAMS_PER_SM = 2
_MIN_SEGMENT = 256  # tokens. Shorter ones would save less time than their two more launches take.


class Tile(NamedTuple):
    chunk: int  # tokens in one step
    k_block: int  # The state's rows, which a program holds all of.
    v_block: int  # Its columns are divided among programs.
    warps: int
    stages: int


def chunk_size(problem: Problem) -> int:
    """All the sweeps of one call share it. Rows of q and k take most of the shared memory."""
    row_bytes = block_dim(int(max(problem.q.shape[3], problem.v.shape[3]))) * problem.q.itemsize
    if row_bytes > 512:
        return 16
    return 32 if row_bytes == 512 and kernel_target(problem.q).shared_bytes < 200 * 1024 else 64


def sweep_tile(problem: Problem, transposed: bool, with_decay_terms: bool = False) -> Tile:
    """As many columns as the registers of sm_90 hold, by offline compilation. No GPU has timed these.

    `with_decay_terms` is for a sweep that also computes its share of the decay's gradient. It changes only `stages`.
    """
    k_dim, v_dim = (int(x.shape[3]) for x in ((problem.v, problem.q) if transposed else (problem.q, problem.v)))
    k_block, dtype = block_dim(k_dim), problem.q.dtype
    if problem.normalize:  # Fewer rows than Hopper's tensor cores take would spill, so a narrow state is padded.
        k_block = max(k_block, 64)
    warps, stages = 8, 2
    if dtype == torch.float32:
        is_wide = k_block <= 64 or (k_block == 256 and not transposed)
        columns = 32 if is_wide and not problem.normalize else 16
        if k_block == 64 and problem.normalize and problem.cu_seqlens is not None:
            stages = 1
    elif k_block == 256:
        columns = 32 if dtype == torch.bfloat16 and not problem.normalize else 16
    elif dtype == torch.float16:
        columns = 16 if problem.normalize else 64
    else:
        columns, warps, stages = 32 if problem.normalize else 64, 4, 3 if k_block <= 64 else 2
        if k_block == 128 and with_decay_terms and not problem.normalize:
            stages = 1  # Loading ahead would spill. Without it, two programs fit on an SM and hide each other's loads.
    if (k_block == 128 or dtype == torch.float16) and kernel_target(problem.q).arch // 10 not in (9, 10):
        columns = min(columns, 32)  # Both operands take registers there.
    return Tile(chunk_size(problem), k_block, min(block_dim(v_dim), columns), warps, stages)


def count_segments(problem: Problem) -> int:
    """How many segments to cut a sequence into, so that one wave of programs fills the GPU. Sizes may be symbolic."""
    batch, heads, length, v_dim = *problem.q.shape[:3], problem.v.shape[3]
    programs = batch * heads * ceil_div(v_dim, sweep_tile(problem, False).v_block)
    room = _PROGRAMS_PER_SM * kernel_target(problem.q).sm_count // programs
    return torch.sym_max(torch.sym_min(room, length // _MIN_SEGMENT), 1)  # type: ignore[return-value]
