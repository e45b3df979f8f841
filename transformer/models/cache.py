"""The shapes of a model's cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.generation.workspace import SpareWorkspace, Workspace

from .config import Config

__all__ = ["Cache", "SpareWorkspace"]  # Pickles of release 0.1.0 name the second here.


def ring_size(config: Config) -> int | None:
    """A window's keys can overwrite each other in a ring, unless ALiBi needs their order."""
    return None if config.positions == "alibi" else config.window


class Cache(NamedTuple):
    """The first axis of each counts the layers that use it. Unwritten slots hold anything."""

    own: Tensor  # softmax self-attention's: [layers, keys and values, batch, kv heads, capacity, dim]
    memory: Tensor  # cross-attention's, likewise. Its capacity is 0 without an encoder
    states: Tensor  # linear attention's: [layers, batch, 2, heads, dim, dim]. A step reads one and writes the other

    @staticmethod
    def of(
        workspace: Workspace,
        config: Config,
        batch: int,
        capacities: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Cache":
        linear = config.attention_kinds(config.num_layers).count("linear")
        softmax, heads, dim = config.num_layers - linear, config.kv_heads, config.dim
        # Without softmax layers no shape depends on the length, so one graph of a step serves every call.
        capacity = min(capacities[0], ring_size(config) or capacities[0]) if softmax else 0
        own = (softmax, 2, batch, heads, capacity, dim), dtype
        memory = (config.num_layers, 2, batch, heads, capacities[1], dim), dtype
        states = (linear, batch, 2, config.num_heads, dim, dim), torch.promote_types(dtype, torch.float32)
        return Cache(*workspace.cut((own, memory, states), device))
