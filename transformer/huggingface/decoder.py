"""Runs a causal model's own forward on one of our caches, and finds out beforehand whether and how that works."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fusedformer.generation.workspace import Part
from fusedformer.graphs.snapshot import Snapshot
from fusedformer.huggingface.caches import CacheMask, ForwardCache, MeasuringCache
from fusedformer.huggingface.capturable import changing_ropes, why_masks_are_stock, why_not_captured
from fusedformer.huggingface.families import OWN_CODE
from fusedformer.huggingface.packed import CACHES, StandIn, view_of
from fusedformer.huggingface.source import parameter_names
from fusedformer.kernels.runtime.arguments import autocast_dtype
from fusedformer.kernels.runtime.backend import backend
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.traced.classes import stock_class

_ROTARY = "rotary_emb"  # the child that turns positions into cosines and sines


def cache_name(model: Any) -> str:
    return next(name for name in CACHES if name in parameter_names(stock_class(model)))


def windows_of(cache: Any, layers: int) -> tuple[int | None, ...] | None:
    """Each layer's window. None unless the cache does nothing but keep keys and values."""
    if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) not in (0, layers):
        return None
    if any(
        type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) or vars(x).get("record_past") for x in cache.layers
    ):
        return None
    return tuple(vars(x).get("sliding_window") for x in cache.layers) or (None,) * layers


def rotary_of(model: Any) -> Any:
    return None if model.base_model is model else children_of(model.base_model).get(_ROTARY)


def why_not_replayed(model: Any) -> str:
    """As `why_not_captured`, for a forward that takes its rotary positions from the probe's tables."""
    return why_not_captured(model, model.config, tabled=rotary_of(model))


def run_decoder(model: Any, cache: ForwardCache, ids: Tensor, rotary: Callable[..., Any], last: Any = 1) -> Tensor:
    """The logits at the columns `last`. `rotary(module, x, positions, *options)` stands in for that module's call."""
    if (module := rotary_of(model)) is not None:
        base = view_of(model.base_model, **{_ROTARY: StandIn(module, functools.partial(_named, rotary))})
        model = view_of(model, **{model.base_model_prefix: base})
    inputs = {"input_ids": ids, "position_ids": cache.positions, "attention_mask": CacheMask(cache)}
    return model(**inputs, **{cache_name(model): cache}, use_cache=True, logits_to_keep=last, return_dict=True).logits


def _named(rotary: Callable[..., Any], module: Any, x: Tensor, position_ids: Tensor, layer_type: Any = None) -> Any:
    return rotary(module, x, position_ids, *([] if layer_type is None else [layer_type]))


class Table(NamedTuple):
    """How to make the cosines and sines of all positions at once, so that a step looks its own up in one launch."""

    module: nn.Module
    like: Tensor  # The module takes a dtype and a device from its input.
    width: int
    dtype: torch.dtype

    def fill(self, table: Tensor, last: int, options: Any) -> None:
        """`table` is [cosines and sines, positions, width]. Positions after the `last` could change the frequencies."""
        positions = torch.arange(table.shape[1], device=table.device).clamp_(max=last)[None]
        torch.cat(self.module(self.like, positions, *options), out=table)


class Probe(NamedTuple):
    """What one short forward has shown. It holds until the model or the settings change."""

    snapshot: Snapshot
    settings: Hashable
    obstacle: str  # Why the model cannot run on one of our caches, or "".
    heads: tuple[tuple[Part, Part], ...] = ()  # each layer's keys and values, as (heads, dim) and a dtype
    tables: dict[Any, Table] = {}  # noqa: RUF012  # by the options of the rotary module's call
    is_direct: bool = False  # See `MeasuringCache`.

    @staticmethod
    def of(model: Any, settings: Hashable, obstacle: str = "") -> "Probe":
        try:
            found = (reason,) if (reason := obstacle or _why_not_decoded(model)) else _measure(model)
        except (AttributeError, IndexError, KeyError, NotImplementedError, TypeError) as error:
            found = (f"its forward does not run on a cache of fixed size ({error})",)
        return Probe(Snapshot(model, runs_root=True), settings, *found)

    def holds(self, model: Any, settings: Hashable) -> bool:
        return settings == self.settings and self.snapshot.weights_in_place() and self.snapshot.modules_unchanged(model)


def _why_not_decoded(model: Any) -> str:
    if missing := {"position_ids", "logits_to_keep"} - set(parameter_names(stock_class(model))):
        return f"it takes no {missing.pop()}"
    if vars(model.config).get("attention_chunk_size"):
        return "its attention is chunked"
    # A module that was added later, as by `resize_token_embeddings`, is in training mode, but drops nothing out.
    if any(
        x.training and (isinstance(x, nn.Dropout) or type(x).__module__.startswith(OWN_CODE)) for x in model.modules()
    ):
        return "it is in training mode"
    return why_masks_are_stock(model.config)


def _measure(model: Any) -> tuple[Any, ...]:
    layers, tables = model.config.num_hidden_layers, {}
    if (windows := windows_of(DynamicCache(config=model.config), layers)) is None:
        return ("its cache holds more than keys and values",)

    def rotary(module: Any, x: Tensor, positions: Tensor, *options: Any) -> Any:
        # Frequencies that follow the length are state, which this short call must not reset.
        result = (copy.deepcopy(module) if changing_ropes(module) else module)(x, positions, *options)
        if type(result) is tuple and [part.shape[:-1] for part in result] == [positions.shape] * 2:
            tables[options] = Table(module, x.new_empty(0), result[0].shape[-1], result[0].dtype)
        return result

    cache = MeasuringCache(windows, 2, model.device)
    with backend("torch"), torch.no_grad():  # No kernel is compiled for this.
        run_decoder(model, cache, torch.zeros_like(cache.positions), rotary)
    if [layer for layer, *_ in cache.seen] != list(range(layers)):
        return ("its layers do not each keep their own keys and values",)
    heads = tuple(tuple((x.shape[1::2], autocast_dtype(x) or x.dtype) for x in pair) for _, *pair in cache.seen)
    return "", heads, tables, cache.is_direct
