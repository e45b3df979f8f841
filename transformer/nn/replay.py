"""Chooses the CUDA graph that answers an encoder call."""

import functools
from typing import Any

from torch import Tensor

from fusedformer.graphs import Function, round_up
from fusedformer.kernels.arguments import ceil_div
from fusedformer.nn.layers import TransformerEncoderLayer
from fusedformer.nn.masks import Masks, Ragged, extent
from fusedformer.nn.stack import packing_for, read_stack

MAX_TOKENS = 16384  # beyond this the GPU's work outlasts the launches


def replayed_counts(tokens: int, documents: int) -> tuple[int, int]:
    """Few sizes while spare tokens are nearly free, then steps of 512."""
    coarse, documents = round_up(tokens, documents)
    return min(coarse, ceil_div(tokens, 512) * 512) if tokens > 2048 else coarse, documents


def replay(encoder: Any, src: Tensor, masks: Masks, drops: bool, batch_first: bool) -> Tensor | None:
    """The encoder's output, or None if the call has to run eagerly. With `drops`, the masks have been read."""
    batch, length = extent(src, batch_first)
    positions, ragged = batch * length, masks.ragged if drops else None
    if masks.padding is None and (masks.scores is None or masks.is_causal):
        ragged = Ragged(None, bool(masks.is_causal))
    if (positions if ragged is None else ragged.count_tokens(positions)) > MAX_TOKENS:
        return None
    if ragged is None:
        return _replay_as_shaped(encoder, src, masks, drops)
    if ragged.is_full() and (src.dim() == 2 or replayed_counts(positions, batch)[0] == positions):
        return _replay_as_shaped(encoder, src, Masks(masks.names, None, None, ragged.causal), False)
    return _replay_packed(encoder, src, ragged, batch_first)


def _replay_packed(encoder: Any, src: Tensor, ragged: Ragged, batch_first: bool) -> Tensor | None:
    """Batches of any shape share a graph when their token counts round up to the same."""

    def prepare() -> Function | None:
        stack = read_stack(encoder, TransformerEncoderLayer, whole=True)
        return None if stack is None else functools.partial(stack.run_documents, causal=ragged.causal)

    packing = packing_for(src, ragged, batch_first, replayed_counts)
    out = encoder.graphs.run(encoder, prepare, ("packed", ragged.causal), packing.pack(src), packing.cu_seqlens)
    return None if out is None else packing.unpack(out, getattr(encoder.norm, "bias", None))


def _replay_as_shaped(encoder: Any, src: Tensor, masks: Masks, drops: bool) -> Tensor | None:
    """A graph for these very shapes, with the mask tensors among its inputs."""
    given = {name: mask for name in ("scores", "padding") if (mask := getattr(masks, name)) is not None}

    def prepare() -> Function | None:
        stack = read_stack(encoder, TransformerEncoderLayer, whole=True)
        if stack is None:
            return None
        run = stack.run_dropping if drops else stack.run_masked
        return lambda x, *tensors: run(x, masks._replace(**dict(zip(given, tensors, strict=True))))

    return encoder.graphs.run(encoder, prepare, (drops, bool(masks.is_causal), *given), src, *given.values())
