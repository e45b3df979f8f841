"""What a kernel family gives the tuner."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

Call = Callable[[], Sequence[torch.Tensor]]


class Job(NamedTuple):
    """One piece of work, timed under each candidate tile. Where jobs share a key, their geometric mean decides."""

    name: str
    prepare: Callable[[torch.device], Call]  # makes the inputs; must also work on "meta"
    candidates: dict[str, list[dict[str, Any]]]  # table key -> tile fields to try
    # Keys are tuned in waves, lowest first. A key is timed with the winners of all earlier waves in place.
    wave: Callable[[str], int] = lambda key: 0


def product(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
