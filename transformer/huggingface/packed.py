"""Runs a stack's layers on the tokens that are read, packed into one batch row.

The stack's own forward makes the embeddings, positions and masks for the padded batch. Its layers are then wrapped:
the first packs the hidden states, each packs its other arguments to match, and the last unpacks. A layer with an
argument that has no packed form runs on the padded batch.
"""

import copy
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from fusedformer.graphs.store import is_small
from fusedformer.huggingface.layer_graphs import DeferredLayers
from fusedformer.huggingface.masks import PlannedMask
from fusedformer.huggingface.reads import Reads
from fusedformer.huggingface.source import parameter_names
from fusedformer.kernels.attention.mask import Mask
from fusedformer.packing import Packing, to_host
from fusedformer.traced.blocks import few_tokens
from fusedformer.traced.classes import stock_class

CACHES = ("cache", "past_key_values", "layer_past")
# Packing costs a few launches and copies. Unless the user asked for it, it must save this share of the positions.
_LEAST_SAVING = 1 / 8
_NO_FORM: Any = object()  # Stands for an argument that has no packed form.


def is_empty_cache(cache: Any) -> bool:
    """Whether this is no cache, or one that grows and has nothing in it yet."""
    if type(cache) is EncoderDecoderCache:
        return is_empty_cache(cache.self_attention_cache) and is_empty_cache(cache.cross_attention_cache)
    return cache is None or (type(cache) is DynamicCache and cache.get_seq_length() == 0)


def map_first(result: Any, function: Any) -> Any:
    """Apply the function to the hidden states in what a layer or a model returns."""
    if isinstance(result, Tensor):
        return function(result)
    if isinstance(result, dict):
        result["last_hidden_state"] = function(result["last_hidden_state"])
        return result
    return (function(result[0]), *result[1:])


class StandIn:
    """A proxy for a module: it has the module's attributes, and calling it runs `call(module, ...)`."""

    def __init__(self, module: Any, call: Any) -> None:
        self.__module, self.__call = module, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__module, name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.__call(self.__module, *args, **keywords)


def view_of(module: Any, **stand_ins: Any) -> Any:
    """A shallow copy with other children. The module itself is not touched, so threads can share it."""
    view = object.__new__(type(module))
    view.__dict__.update(module.__dict__, **stand_ins)
    return view


class PackedRun:
    """Packs and unpacks the layers' arguments during one forward pass of a stack."""

    def __init__(self, reads: Reads, gives_result: bool, last_layer: Any, deferred: DeferredLayers | None) -> None:
        self._reads, self._gives_result, self._last_layer, self._deferred = reads, gives_result, last_layer, deferred
        self._call: Any = operator.call if deferred is None else deferred.call_layer
        self._has_begun = self._is_packed = self._has_gaps = False
        self._packing: Any = None
        self._memory: Packing | None = None  # of an encoder's result
        self._padding: Any = None  # of the mask that the packing is for
        self._forms: dict[int, tuple[Any, Any]] = {}  # For an argument's id: the argument, and its packed form.

    def call_layer(self, layer: Any, *args: Any, **keywords: Any) -> Any:
        if self._has_begun and self._packing is None:
            return self._call(layer, *args, **keywords)
        # A wrapper, such as FSDP's, hides the parameters' names. `why_all` keeps a model with one from being packed.
        names = parameter_names(stock_class(layer))
        if len(args) > len(names) or not (args or (names and names[0] in keywords)):
            self._has_begun = True
            return self._call(layer, *args, **keywords)
        given = dict(zip(names, args, strict=False)) | keywords
        x = given.pop(names[0])
        if not self._has_begun:
            self._has_begun = True
            self._begin(x, given)
            if self._packing is None:
                return self._call(layer, *args, **keywords)
        forms = {name: self._form(name, argument) for name, argument in given.items()}
        if any(form is _NO_FORM for form in forms.values()) or (self._has_gaps and "position_bias" in names):
            given[names[0]] = self.unpacked(x)
        else:
            given = forms | {names[0]: x if self._is_packed else self._packing.pack(x)[None]}
            self._is_packed = True
        result = self._call(layer, *[given.pop(name) for name in names[: len(args)]], **given)
        if self._is_packed and type(result) is tuple:  # T5 hands on the biases that its first layer has made.
            self._forms |= {id(x): (x, x) for x in result[1:]}
        return map_first(result, self.unpacked) if layer is self._last_layer else result

    def unpacked(self, x: Tensor) -> Tensor:
        was_packed, self._is_packed = self._is_packed, False
        return self._packing.to(x.device).unpack(x[0]) if was_packed else x

    def _begin(self, x: Tensor, given: dict[str, Any]) -> None:
        mask: Any = given.get("attention_mask")
        memory_mask: Any = given.get("encoder_attention_mask")
        reads = self._reads
        if x.dim() != 3 or not _is_described(mask, x.shape[0], x.shape[1], x.shape[1]):
            return
        if not all(is_empty_cache(given.get(name)) for name in CACHES):
            return
        padding = np.zeros(x.shape[:2], bool) if mask.padding is None else mask.padding
        if (kept := self._kept(padding)) is None:
            return
        memory, memory_padding = given.get("encoder_hidden_states"), None
        if memory is not None:
            if memory.shape[0] != len(x) or not _is_described(memory_mask, len(x), x.shape[1], memory.shape[1]):
                return
            memory_padding = memory_mask.padding
        if not kept.any() or (kept.all() and memory_padding is None):
            return
        if not reads.is_asked and (kept.mean() > 1 - _LEAST_SAVING or (x.is_cuda and few_tokens(x))):
            return
        if reads.why_all():
            return
        queries = padding & kept
        for_graph = self._deferred is not None and is_small(int(kept.sum()), x.shape[2])
        for_graph = for_graph and all(given.get(name) is None for name in CACHES)
        self._packing = Packing.of(padding | ~kept, x.device, True, for_graph, queries if queries.any() else None)
        self._padding = mask.padding
        self._has_gaps = bool((np.count_nonzero(np.diff(kept, axis=1, prepend=False, append=False), axis=1) > 2).any())
        if memory is not None:
            memory_padding = np.zeros(memory.shape[:2], bool) if memory_padding is None else memory_padding
            self._memory = Packing.of(memory_padding, x.device, True, for_graph)
        if self._gives_result:
            reads.packing = self._packing

    def _kept(self, padding: np.ndarray) -> np.ndarray | None:
        """The positions to compute, or None for all."""
        reads, kept = self._reads, ~padding
        # A query that sees no key may take the mean of all the values, and so need every position of its sample.
        averages = any(mask.empty_rows is not None for mask in reads.masks)
        if not self._gives_result:
            return None if averages else kept
        if reads.marks is not None and (reads.ends_at_marks or padding.any()):
            marks = to_host(reads.marks)[0] if reads.marks_on_host is None else reads.marks_on_host
            if marks.shape != padding.shape:
                return None
            kept = np.logical_or.accumulate(marks[:, ::-1], axis=1)[:, ::-1] if reads.ends_at_marks else kept | marks
        if reads.first:
            kept[:, 0] = True
        if reads.predicting and not averages:
            kept[:, :-1] |= ~padding[:, 1:]
        return None if averages and (kept & padding).any() else kept

    def _form(self, name: str, argument: Any) -> Any:
        if argument is None or isinstance(argument, bool | int | float | str):
            return argument
        if id(argument) not in self._forms:
            self._forms[id(argument)] = argument, self._pack_argument(name, argument)
        return self._forms[id(argument)][1]

    def _pack_argument(self, name: str, argument: Any) -> Any:
        packing, memory = self._packing, self._memory
        if name in CACHES:
            return self._cache_of_padded(argument, packing) if is_empty_cache(argument) else _NO_FORM
        if name == "attention_mask":
            return self._pack_mask(argument)
        if memory is not None and name == "encoder_hidden_states":
            return memory.pack(argument)[None]
        if memory is not None and name == "encoder_attention_mask" and argument.empty_rows is None:
            documents = Mask(cu_seqlens=packing.cu_seqlens, cu_seqlens_k=memory.cu_seqlens)
            return PlannedMask(documents.plan_unwatched(len(packing.index), len(memory.index)), 1)
        if name in ("position_embeddings", "position_ids"):
            parts = argument if isinstance(argument, tuple) else (argument,)
            batch, length = packing.shape
            if not all(isinstance(x, Tensor) and x.shape[:2] in ((1, length), (batch, length)) for x in parts):
                return _NO_FORM
            packed = tuple(packing.to(x.device).pack(x.expand(batch, *x.shape[1:]))[None] for x in parts)
            return packed if isinstance(argument, tuple) else packed[0]
        # A count of labels, or a bias as a table of distances, is the same for packed tokens.
        most_axes = 2 if name.endswith("position_bias") else 0
        return argument if isinstance(argument, Tensor) and argument.dim() <= most_axes else _NO_FORM

    def _pack_mask(self, mask: Any) -> Any:
        packing = self._packing
        batch, length = packing.shape
        if not _is_described(mask, batch, length, length) or not np.array_equal(mask.padding, self._padding):
            return _NO_FORM
        left, right = mask.plan.intervals.left, mask.plan.intervals.right
        if self._has_gaps and left is not None and left < length - 1:  # Closing the gaps would change distances.
            return _NO_FORM
        return PlannedMask(packing.plan(causal=right == 0, window=None if left is None else (left, right)), 1)

    def _cache_of_padded(self, cache: Any, packing: Any) -> Any:
        """A cache that is given packed keys and values, and stores them in the usual shape with zeros between."""
        stand_in = copy.copy(cache)
        if type(cache) is EncoderDecoderCache:
            stand_in.self_attention_cache = self._cache_of_padded(cache.self_attention_cache, packing)
            stand_in.cross_attention_cache = self._cache_of_padded(cache.cross_attention_cache, self._memory)
            return stand_in

        def update(keys: Tensor, values: Tensor, *args: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
            padded = [packing.to(x.device).unpack(x[0].transpose(0, 1)).transpose(1, 2) for x in (keys, values)]
            cache.update(*padded, *args, **keywords)
            return keys, values

        stand_in.update = update
        return stand_in


def _is_described(mask: Any, batch: int, queries: int, keys: int) -> bool:
    """Whether the mask is nothing but causality, a window, and padding that the host knows."""
    if type(mask) is not PlannedMask or mask.shape != (batch, 1, queries, keys) or mask.touched is not None:
        return False
    intervals = mask.plan.intervals
    is_known = mask.padding is not None or (mask.real is None and mask.plan.keep is None)
    return is_known and intervals.cu_queries is None and intervals.offsets is None and not intervals.offset


def call_on_packed(reads: Reads, module: Any, *args: Any, **keywords: Any) -> Any:
    """For a head that maps each token alone. Its result is zero where padding was dropped."""
    packing = reads.packing
    if packing is None or len(args) != 1 or keywords or args[0].dim() != 3 or args[0].shape[:2] != packing.shape:
        return module(*args, **keywords)
    result = module(packing.to(args[0].device).pack(args[0])[None])
    return packing.to(result.device).unpack(result[0])


def zero_padding(result: Any, real: Tensor, keeps_first: bool) -> Any:
    """Whether or not they were computed, a base model returns zeros at the padded positions."""

    def zeroed(x: Tensor) -> Tensor:
        if x.dim() != 3 or x.shape[:2] != real.shape:
            return x
        kept = real.to(x.device, torch.bool)
        kept = kept | (torch.arange(x.shape[1], device=x.device) == 0) if keeps_first else kept
        return torch.where(kept[..., None], x, 0)

    return map_first(result, zeroed)
