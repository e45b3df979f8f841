"""The four ways to tell a model where its tokens stand."""

import torch
from torch import Tensor, nn

from .config import Config


class Positions(nn.Module):
    """Adds sinusoidal or learned positions to the embeddings, and gives attention its rotary or ALiBi constants."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Embedding(config.max_length, config.d_model) if config.positions == "learned" else None
        if self.table is not None:
            nn.init.normal_(self.table.weight, std=0.02)
        # Not a buffer, which `half()` would round and `to_empty()` would lose.
        self._rates: dict[torch.device, Tensor] = {}

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.table is not None:
            return x + self.table(positions).to(x.dtype)
        if self.config.positions != "sinusoidal":
            return x
        angles = positions[..., None] * self.rates(x.device)
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)
        return x + waves[..., : x.shape[-1]].to(x.dtype)

    def rates(self, device: torch.device) -> Tensor:
        """float32: the radians a position for each pair of elements, or ALiBi's slope for each head."""
        rates = self._rates.get(device)
        if rates is None or rates.device != device:  # `torch.load` can move it
            with torch.inference_mode(False):  # a later backward may save it
                rates = self._rates[device] = torch.tensor(_rates(self.config), dtype=torch.float32, device=device)
        return rates


def _rates(config: Config) -> list[float]:
    if config.positions == "alibi":
        # A geometric series for the largest power of two; further heads fall between its terms.
        series = 1 << (config.num_heads.bit_length() - 1)
        steps = [*range(1, series + 1), *(head + 0.5 for head in range(config.num_heads - series))]
        return [2 ** (-8 * step / series) for step in steps]
    if config.positions == "rotary" and config.rope_frequencies is not None:
        return list(config.rope_frequencies)
    base, width = (config.rope_base, config.dim) if config.positions == "rotary" else (10_000.0, config.d_model)
    return [base ** (-element / width) for element in range(0, width, 2)]
