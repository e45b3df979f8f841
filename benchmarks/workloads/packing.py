"""How the packed peers find the real tokens of a padded batch, gather them and put them back."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fusedformer.benchmarks.workloads.work import Inputs, Provider, varying


class Packing(NamedTuple):
    places: Tensor  # [tokens]: where each real token stands in the flattened batch
    starts: Tensor  # int32 [batch + 1]: each sequence's first token among the packed ones
    batch: int
    length: int

    @classmethod
    def of(cls, real: Tensor) -> "Packing":
        """From bool [batch, length]. This waits for the GPU, to learn the number of tokens."""
        places = varying(real.flatten().nonzero().squeeze(1))
        return cls(places, F.pad(real.sum(1).cumsum(0), (1, 0)).int(), *real.shape)

    def pack(self, padded: Tensor) -> Tensor:
        return varying(padded.flatten(0, 1).index_select(0, self.places))

    def unpack(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(self.batch * self.length, *packed.shape[1:]).index_copy_(0, self.places, packed)
        return padded.unflatten(0, (self.batch, self.length))


def packings(x: Inputs) -> list[Packing]:
    return [Packing.of(~padding) for padding in x.paddings]


def compiled_and_graphed(name: str, run: Callable[[Inputs, list[Packing]], Tensor]) -> dict[str, Provider]:
    """A compiled peer on packed tokens, and the same as a CUDA graph.

    A graph cannot wait for the number of tokens. So that peer is told where they are, as a collator could tell it.
    """
    told = functools.cache(packings)
    return {
        f"{name}-compile": Provider(lambda x: run(x, packings(x)), compiled=True),
        f"{name}-compile-graphs": Provider(lambda x: run(x, told(x)), compiled=True, graphed=True),
    }
