"""Chooses each next token on the device. The random numbers are drawn ahead, so a replayed graph needs no seed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .config import as_count, as_real

NO_TOKEN = -1  # chosen where the logits define no distribution


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        for name in "temperature", "top_p":
            object.__setattr__(self, name, as_real(name, getattr(self, name)))
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 (greedy) or more, got {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if self.top_k is not None:
            object.__setattr__(self, "top_k", as_count("top_k", self.top_k))
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top_k and top_p need a temperature above 0; at 0 the choice is greedy")

    @property
    def variant(self) -> tuple[int | None, bool]:
        """All that `choose` reads from these settings. The rest travels in the draws, and needs no new graph."""
        return self.top_k, self.top_p < 1

    def draws(self, steps: int, batch: int, device: torch.device) -> Tensor | None:
        """[steps, 3, batch, 1]: a number in (0, 1], the temperature and top-p. None when greedy."""
        if self.temperature == 0:
            return None
        origin = device if self.generator is None else self.generator.device
        uniform = 1 - torch.rand((steps, batch, 1), generator=self.generator, dtype=torch.float32, device=origin)
        tiny = torch.finfo(torch.float32).tiny
        settings = [torch.full_like(uniform, max(value, tiny)) for value in (self.temperature, self.top_p)]
        return torch.stack([uniform, *settings], 1).to(device)

    def choose(self, logits: Tensor, draw: Tensor | None) -> Tensor:
        """[batch, vocabulary] -> [batch]. Top-k applies first, and top-p to what it leaves.

        A row that holds NaN or +inf, or nothing but -inf, gives `NO_TOKEN`. Each of those shows in the row's maximum.
        """
        if draw is None:
            largest, likeliest = logits.max(-1)
            return likeliest.where(largest.abs() < math.inf, NO_TOKEN)
        largest = logits.amax(-1, keepdim=True).float()
        (uniform, temperature, top_p), tokens = draw.unbind(), None
        if self.top_k is not None:
            logits, tokens = logits.topk(min(self.top_k, logits.shape[-1]))
        elif self.top_p < 1:
            logits, tokens = logits.sort(descending=True)
        shares = ((logits.float() - largest) / temperature).softmax(-1)
        running = shares.cumsum(-1)
        total = running[:, -1:]
        if self.top_p < 1:  # the fewest tokens whose shares reach top_p
            total = running.gather(-1, (running < top_p * total).sum(-1, keepdim=True))
        rank = (running < uniform * total).sum(-1, keepdim=True)
        chosen = rank if tokens is None else tokens.gather(-1, rank)
        return chosen.where(largest.abs() < math.inf, NO_TOKEN)[:, 0]
