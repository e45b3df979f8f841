"""Chooses the CUDA graph that answers an encoder call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fusedformer.graphs.store import MAX_TOKENS, Function
from fusedformer.layer.weights import Norm
from fusedformer.nn.masks import Masks, Ragged, extent
from fusedformer.nn.padding import Reads, packing_for, with_read_queries
from fusedformer.nn.stack import read_stack
from fusedformer.packing import bucket


def replay(encoder: Any, src: Tensor, masks: Masks, reads: Reads | None, batch_first: bool) -> Tensor | None:
    """The encoder's output, or None if the call has to run eagerly. With `reads`, the masks have been read."""
    batch, length = extent(src, batch_first)
    positions, ragged = batch * length, reads and with_read_queries(masks, reads)
    if masks.padding is None and (masks.scores is None or masks.is_causal):
        ragged = Ragged(None, bool(masks.is_causal))
    if (positions if ragged is None else ragged.count_tokens(positions)) > MAX_TOKENS:
        return None
    if ragged is None:
        return _replay_as_shaped(encoder, src, masks, reads)
    if ragged.is_full() and (src.dim() == 2 or bucket(positions, batch, for_graph=True)[0] == positions):
        return _replay_as_shaped(encoder, src, Masks(masks.names, None, None, ragged.causal), None)
    return _replay_packed(encoder, src, ragged, batch_first)


def _replay_packed(encoder: Any, src: Tensor, ragged: Ragged, batch_first: bool) -> Tensor | None:
    """Batches of any shape share a graph when their token counts round up to the same."""

    def prepare() -> Function | None:
        stack = read_stack(encoder, whole=True)
        return None if stack is None else functools.partial(stack.run_documents, causal=ragged.causal)

    packing = packing_for(src, ragged, batch_first, for_graph=True)
    boundaries = [x for x in (packing.cu_seqlens, packing.is_key) if x is not None]
    out = _run(encoder, prepare, ("packed", ragged.causal), packing.pack(src), *boundaries)
    return None if out is None else packing.unpack(out, None if encoder.norm is None else Norm.of(encoder.norm).bias)


def _replay_as_shaped(encoder: Any, src: Tensor, masks: Masks, reads: Reads | None) -> Tensor | None:
    """A graph for these very shapes, with the mask tensors among its inputs."""
    given = {name: mask for name in ("scores", "padding") if (mask := getattr(masks, name)) is not None}

    def prepare() -> Function | None:
        stack = read_stack(encoder, whole=True)
        if stack is None:
            return None
        run = stack.run_masked if reads is None else functools.partial(stack.run_dropping, reads=reads)
        return lambda x, *tensors: run(x, masks._replace(ragged=None, **dict(zip(given, tensors, strict=True))))

    return _run(encoder, prepare, (reads, bool(masks.is_causal), *given), src, *given.values())


def _run(encoder: Any, prepare: Callable[[], Function | None], variant: Hashable, *inputs: Tensor) -> Tensor | None:
    """A graph reads none of the encoder's own attributes but `norm`, which is no child if it is None or a function."""
    return encoder.graphs.run(encoder, prepare, (variant, encoder.norm is None), *inputs)
