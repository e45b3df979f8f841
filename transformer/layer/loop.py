"""Runs one layer: a list of sublayers, each of which adds a branch's output to the residual stream."""

from typing import Any, NamedTuple

import torch

from fusedformer.kernels.common.dropout import draw_seeds
from fusedformer.kernels.runtime.backend import device_obstacle
from fusedformer.kernels.runtime.replay.api import replayable

from .attention import Attention, Source
from .casting import cast_together
from .residual import Residual
from .weights import FeedForward, Norm


class Sublayer(NamedTuple):
    branch: Any  # A NamedTuple with the method `update(x, sources, seeds) -> Update`, such as `Attention`.
    dropout_p: float  # of the branch's output
    norm: Norm


def run_layer(
    residual: Residual, norm_first: bool, sublayers: list[Sublayer], sources: list[Source], alone: bool = False
) -> None:
    """If the branches call no module, a layer that repeats is one replay forward and one backward.

    With `alone`, the caller takes the stream's result next, so the layer leaves no addition to a later norm.
    """
    if not (norm_first or alone):  # Every post-norm layer then starts in the same state, and shares one replay.
        residual.read(fp8=_takes_fp8(sublayers[0].branch))
    residual.resume(_replayed(residual.state(), norm_first, sublayers, sources, alone))


def _run(state: Any, norm_first: bool, sublayers: list[Sublayer], sources: list[Source], alone: bool) -> Any:
    x, *_ = state
    residual = Residual(x).resume(state)
    if sublayers[0].dropout_p and not torch.compiler.is_compiling() and not device_obstacle(x.device):
        residual.seeds = draw_seeds(2 * len(sublayers), x.device)  # Each has a dropout inside it and one after it.
    branches = cast_together([sublayer.branch for sublayer in sublayers], x)
    for branch, (_, dropout_p, norm) in zip(branches, sublayers, strict=True):
        x = residual.read(norm if norm_first else None, _takes_fp8(branch))
        if alone and norm_first and isinstance(branch, FeedForward):  # No norm is left to add its last bias.
            update, bias = branch.transform(x, residual.seeds), None
        else:
            update, bias = branch.update(x, sources, residual.seeds)
        residual.add(update, bias, dropout_p)
        if not norm_first:
            residual.normalize(norm)
    if alone:
        residual.result()
    elif not norm_first:
        residual.read(fp8=_takes_fp8(branches[0]))  # The next layer is likely to be of this one's kind.
    return residual.state()


def _takes_fp8(branch: Any) -> bool:
    return type(branch) in (Attention, FeedForward) and branch.takes_fp8()


_replayed = replayable(_run, zeros_for_unused=True)  # Everything that the layer reads reaches the stream's result.
