"""What whole models share: padded batches of embeddings, their cost, and how they are checked."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Work


@dataclass(frozen=True, kw_only=True)
class Model(Work):
    """An encoder or an encoder-decoder. It trains as most do: float32 weights under autocast."""

    batch: int
    length: int
    layers: int = 12  # in each stack
    width: int = 768
    heads: int = 12
    hidden: int = 3072
    mask: str = "padding"

    known_masks: ClassVar[tuple[str, ...]] = ("none", "padding")
    slack: ClassVar[float] = 3
    size_class: ClassVar[int] = 1
    checked: ClassVar[slice] = slice(-4, None)  # the sequences that are held to the reference

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask not in self.known_masks:
            raise ValueError(f"mask must be one of {', '.join(self.known_masks)}, got {self.mask!r}")
        if self.width % self.heads:
            raise ValueError(f"heads must divide the width {self.width}, got {self.heads}")

    @abstractmethod
    def exact(self, model: Any, sequences: list[Tensor], x: Inputs) -> Tensor:
        """Textbook code on the `checked` sequences, given a copy of the model in `exact_dtype`."""

    @property
    def longest(self) -> list[int]:
        """The padded length of the source and, for an encoder-decoder, of the target."""
        return [self.length]

    @property
    def shape(self) -> str:
        return f"{self.mask} b{self.batch} L{self.length} {self.layers}x{self.width}/{self.hidden} h{self.heads}"

    def small(self) -> Self:
        length = 48 if self.length <= 512 else 192
        return replace(self, batch=min(self.batch, 3), length=length, layers=2, width=64, heads=2, hidden=128)

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.train else self.torch_dtype

    def autocast(self, forward: Callable[[Inputs], Tensor]) -> Callable[[Inputs], Tensor]:
        def cast(x: Inputs) -> Tensor:
            with torch.autocast("cuda" if x.upstream.is_cuda else "cpu", self.torch_dtype):
                return forward(x)

        return cast if self.weight_dtype != self.torch_dtype else forward

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        x = Inputs(model=weights, sequences=[], lengths=[], paddings=[], band=None)
        for longest in self.longest:
            values = torch.randn(self.batch, longest, self.width, device=device, dtype=self.weight_dtype)
            ragged = self.mask == "padding"
            lengths = masks.ragged_lengths(self.batch, longest) if ragged else torch.full([self.batch], longest)
            x.sequences.append(values.requires_grad_(self.train))
            x.lengths.append(lengths.double())
            x.paddings.append((torch.arange(longest) >= lengths[:, None]).to(device))
        x.leaves = [*x.sequences, *(parameter for parameter in weights.parameters() if parameter.requires_grad)]
        x.upstream = torch.randn_like(x.sequences[-1]).masked_fill_(x.paddings[-1][..., None], 0)
        return x

    def cost(self, x: Inputs) -> Cost:
        """Source and target tokens both count."""
        source, *targets = x.lengths
        tokens = sum(lengths.sum().item() for lengths in x.lengths)
        products = tokens * self.width * (4 * self.width + 2 * self.hidden)
        scores = source.square().sum().item() * (x.band.visible_share() if x.band else 1)
        for target in targets:  # causal self-attention, and cross-attention with its projections
            products += 2 * tokens * self.width**2
            scores += (target * (target + 1) / 2 + target * source).sum().item()
        flops = 6 * products + 14 * scores * self.width if self.train else 2 * products + 4 * scores * self.width
        return Cost(tokens, self.layers * flops, sum(parameter.nbytes for parameter in x.leaves[len(x.lengths) :]))

    def hidden_tiles(self, x: Inputs) -> float:
        real = (x.lengths[0] / masks.TILE).ceil().square().mean().item() / math.ceil(self.length / masks.TILE) ** 2
        return x.band.hidden_tiles() if x.band else 1 - real

    def excerpt(self, x: Inputs, results: list[Tensor]) -> list[Tensor]:
        """The output and the inputs' gradients, at the real positions of a few sequences."""
        paddings = [x.paddings[-1], *x.paddings]
        return [t[self.checked][~padding[self.checked]] for t, padding in zip(results, paddings, strict=False)]

    def reference(self, x: Inputs) -> list[Tensor]:
        model = copy.deepcopy(x.model).to(self.exact_dtype).eval().requires_grad_(False)
        sequences = [t[self.checked].detach().to(self.exact_dtype).requires_grad_(self.train) for t in x.sequences]
        out = self.exact(model, sequences, x)
        grads = torch.autograd.grad(out, sequences, x.upstream[self.checked].to(out.dtype)) if self.train else ()
        return self.excerpt(x, [out.detach(), *grads])
