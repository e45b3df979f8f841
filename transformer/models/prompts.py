"""Reads prompts on the host, where checking them costs no launches, and returns results in their form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedformer.packing import to_host

from .layout import check_padding, check_tokens

Tokens = Tensor | Sequence[Sequence[int]] | Sequence[Tensor]


class Prompts:
    """A [batch, length] tensor with optional padding, or a list of sequences of any lengths."""

    def __init__(self, name: str, tokens: Tokens, padding: Tensor | None, vocab_size: int) -> None:
        self._given = tokens
        if isinstance(tokens, Tensor):
            check_tokens(name, tokens)
            check_padding("padding", padding, tokens)
            if padding is None:
                self.tokens, self.padding = to_host(tokens)[0], np.zeros(tokens.shape, bool)
            else:
                self.tokens, self.padding = to_host(tokens, padding)
        elif padding is not None:
            raise ValueError(f"padding goes with a tensor; as a list, {name} holds real tokens only")
        else:
            self.tokens, self.padding = _padded(name, tokens)
        is_real = ~self.padding
        self.lengths, real = is_real.sum(1), self.tokens[is_real]
        lengths = self.lengths.tolist()
        if 0 in lengths:
            raise ValueError(f"every sequence of {name} needs a token; number {lengths.index(0)} has none")
        if real.size and not (real.min() >= 0 and real.max() < vocab_size):
            raise ValueError(f"{name} must be from 0 to {vocab_size - 1}, got {real.min()} to {real.max()}")
        self.batch, self.longest = len(lengths), max(lengths, default=0)

    def followed_by(self, steps: list[list[int]], stop_tokens: frozenset[int]) -> Any:
        """The prompts as they were given, with each step's tokens after them."""
        new = np.array(steps, np.int64).reshape(len(steps), self.batch).T
        if isinstance(self._given, Tensor):
            return torch.cat([self._given, torch.from_numpy(new).to(self._given)], 1)
        results = []
        for prompt, length, row in zip(self.tokens.tolist(), self.lengths, new.tolist(), strict=True):
            end = next((index + 1 for index, token in enumerate(row) if token in stop_tokens), None)
            results.append(prompt[:length] + row[:end])
        return results


def _padded(name: str, sequences: Any) -> tuple[np.ndarray, np.ndarray]:
    rows = [np.asarray(row.cpu() if isinstance(row, Tensor) else row) for row in sequences]
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise TypeError(f"{name} must be a [batch, length] tensor or a list of sequences of ints")
    lengths = np.array([len(row) for row in rows], np.int64)
    padding = np.arange(lengths.max(initial=0)) >= lengths[:, None]
    tokens = np.zeros(padding.shape, np.int64)
    for target, row in zip(tokens, rows, strict=True):
        target[: len(row)] = row
    return tokens, padding
