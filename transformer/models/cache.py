"""The shapes of a model's KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.generation.workspace import SpareWorkspace, Workspace

from .config import Config

__all__ = ["Cache", "SpareWorkspace"]  # Pickles of release 0.1.0 name the second here.


class Cache(NamedTuple):
    """Each is [layers, keys and values, batch, kv heads, capacity, dim]. Unwritten slots hold anything."""

    own: Tensor
    memory: Tensor  # cross-attention's; its capacity is 0 without an encoder

    @staticmethod
    def of(
        workspace: Workspace,
        config: Config,
        batch: int,
        capacities: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Cache":
        shapes = [(config.num_layers, 2, batch, config.kv_heads, capacity, config.dim) for capacity in capacities]
        return Cache(*workspace.cut(tuple((shape, dtype) for shape in shapes), device))
