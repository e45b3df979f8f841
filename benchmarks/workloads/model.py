"""What whole models share: padded batches of embeddings, their cost, and how they are checked."""

import copy
import math
import re
from abc import abstractmethod
from collections import defaultdict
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
    cuda_graphs: bool = False  # ours

    known_masks: ClassVar[tuple[str, ...]] = ("none", "padding")
    slack: ClassVar[float] = 3
    size_class: ClassVar[int] = 1
    checked: ClassVar[slice] = slice(-4, None)  # the sequences that the reference computes at once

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

    @property
    def varies(self) -> bool:
        return self.mask == "padding"

    def autocast(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def cast(x: Inputs, *others: Any) -> Tensor:
            with torch.autocast("cuda" if x.upstream.is_cuda else "cpu", self.torch_dtype):
                return forward(x, *others)

        return cast if self.weight_dtype != self.torch_dtype else forward

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        x = Inputs(model=weights, sequences=[], band=None)
        for longest in self.longest:
            values = torch.randn(self.batch, longest, self.width, device=device, dtype=self.weight_dtype)
            x.sequences.append(values.requires_grad_(self.train))
        x = self.with_lengths(x, typical=True)
        x.leaves = [*x.sequences, *(parameter for parameter in weights.parameters() if parameter.requires_grad)]
        x.unmasked = torch.randn_like(x.sequences[-1])
        x.upstream = x.unmasked.masked_fill(x.paddings[-1][..., None], 0)
        return x

    def redrawn(self, x: Inputs) -> Inputs:
        return self.with_lengths(x, typical=False).changed(upstream=x.unmasked)

    def with_lengths(self, x: Inputs, typical: bool) -> Inputs:
        """`keeps` are the masks as a tokenizer gives them."""
        x = x.changed(lengths=[], paddings=[], keeps=[])
        for n in self.longest:
            lengths = masks.ragged_lengths(self.batch, n, typical) if self.varies else torch.full([self.batch], n)
            x.lengths.append(lengths.double())
            x.paddings.append((torch.arange(n) >= lengths[:, None]).to(x.sequences[0].device))
            x.keeps.append((~x.paddings[-1]).long())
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
        """The output and the inputs' gradients at the real positions of a few sequences, and all weights' gradients."""
        paddings = [x.paddings[-1], *x.paddings]
        by_token = [t[self.checked][~padding[self.checked]] for t, padding in zip(results, paddings, strict=False)]
        return by_token + _by_role(x.model, results[len(paddings) :])

    def reference(self, x: Inputs) -> list[Tensor]:
        """The weights' gradients need every sequence, so in training the `checked` ones are the last of many groups."""
        model = copy.deepcopy(x.model).to(self.exact_dtype).eval()
        for last in reversed(range(self.batch, 0 if self.train else self.batch - 1, self.checked.start)):
            some = x.changed(paddings=[t[:last] for t in x.paddings], keeps=[t[:last] for t in x.keeps])
            sequences = [t[:last][self.checked].detach() for t in x.sequences]
            sequences = [
                t.to(self.exact_dtype).requires_grad_(self.train) if t.is_floating_point() else t for t in sequences
            ]
            out = self.exact(model, sequences, some)
            if self.train:
                out.backward(x.upstream[:last][self.checked].to(out.dtype))
        grads = [leaf.grad for leaf in (*sequences, *model.parameters()) if leaf.requires_grad and self.train]
        return self.excerpt(x, [out.detach(), *grads])


def _by_role(model: Any, grads: list[Tensor]) -> list[Tensor]:
    """One vector for each role of a weight, over all layers: in a single layer it can be too small to judge."""
    names = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    roles = defaultdict(list)
    for name, grad in zip(names, grads, strict=False):
        if not name.endswith("key.bias"):  # The softmax ignores it, so its gradient is rounding alone.
            roles[re.sub(r"\.\d+", "", name, count=1)].append(grad.flatten())
    return [torch.cat(parts) for parts in roles.values()]
