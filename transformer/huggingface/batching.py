"""Continuous batching: transformers' own manager and scheduler, with our attention on their paged cache."""

import copy
import functools
import operator
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.generation.continuous_batching.initialization import resolve_using_hints, resolve_without_hints
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING
from transformers.modeling_outputs import CausalLMOutputWithPast

from fusedformer.graphs.store import Graphs, can_replay_on
from fusedformer.huggingface import compat
from fusedformer.huggingface.capturable import why_masks_are_stock, why_not_captured
from fusedformer.huggingface.decoder import Probe, run_decoder
from fusedformer.huggingface.names import NAMES
from fusedformer.huggingface.packed import view_of
from fusedformer.huggingface.paged import PagedChunks, PagedStep
from fusedformer.kernels.runtime.arguments import ceil_div, next_power_of_2


def start_manager(model: Any, uses_graphs: bool, generation_config: Any, options: Any, hints: Any) -> Any:
    """A `ContinuousBatchingManager` for a fused model."""
    probe = Probe.of(model.eval(), None)
    if probe.obstacle:
        raise ValueError(f"continuous batching needs this {type(model).__name__} unfused, because {probe.obstacle}")
    given = getattr(generation_config or model.generation_config, "continuous_batching_config", None)
    options = copy.deepcopy(options or given or ContinuousBatchingConfig())
    with_defaults = copy.deepcopy(options)
    resolve_using_hints(with_defaults, hints)
    resolve_without_hints(with_defaults)
    if uses_graphs and model.device.type == "cuda" and options.use_async_batching is None:
        options.use_async_batching = True  # The host prepares a batch while the GPU runs the one before.
    if probe.is_direct and with_defaults.max_blocks_per_request and options.scheduler_type in SCHEDULER_MAPPING:
        options.scheduler_type = _with_block_tables(options.scheduler_type, with_defaults.max_blocks_per_request)
    # The manager accepts only attentions that it knows. So it is built on a copy of the model that claims
    # "paged|eager", and our model is set afterwards.
    options.max_blocks_per_request, shown = 0, view_of(model, config=copy.deepcopy(model.config))
    setattr(shown.config, compat.ATTENTION, "paged|eager")
    manager = model.stock.init_continuous_batching(shown, generation_config, options, hints)
    if not isinstance(manager.model, Served):  # Otherwise it was kept from an earlier call.
        has_own_graphs = any(manager.continuous_batching_config.cuda_graph_booleans)
        manager.model = Served(model, probe.is_direct, uses_graphs and not has_own_graphs)
    return manager


def _with_block_tables(kind: str, pages: int) -> str:
    """Registers a name for the same scheduler, on a cache that describes steps by block tables.

    The manager makes its scheduler after the cache, and before the tensors that hold a batch's tables.
    """

    def scheduler(cache: Any, **options: Any) -> Any:
        if compat.attention_of(cache.config) in NAMES:  # The name may reach another model in a copied config.
            compat.allow_block_tables(cache, pages)
        return SCHEDULER_MAPPING[kind](cache=cache, **options)

    SCHEDULER_MAPPING[name := f"{kind}, with tables of {pages} pages"] = scheduler
    return name


class Served:
    """The model as the manager sees it. It has the model's attributes, and calling it runs one batch."""

    def __init__(self, model: Any, is_direct: bool, uses_graphs: bool) -> None:
        graphs = Graphs(runs_root=True, dependent=True) if uses_graphs else None
        vars(self).update(fused_model=model, _is_direct=is_direct, _graphs=graphs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fused_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.fused_model, name, value)

    def __call__(self, **batch: Any) -> Any:
        if not isinstance(batch.get("cache"), PagedAttentionCache):  # The manager measures the model's keys.
            return self.fused_model(**batch)
        if reason := why_masks_are_stock(self.fused_model.config):
            raise RuntimeError(f"this manager was made for a fused model, but now {reason}; make a new one")
        if batch.get("block_table") is not None:
            return CausalLMOutputWithPast(logits=self._step(batch))
        cache = PagedChunks(self.config.num_hidden_layers, batch, self._is_direct)
        return CausalLMOutputWithPast(
            logits=run_decoder(self.fused_model, cache, batch["input_ids"], operator.call, batch["logits_to_keep"])
        )

    def _step(self, batch: dict[str, Any]) -> Tensor:
        model, graphs, pool, tables = self.fused_model, self._graphs, batch["cache"], batch["block_table"]
        tokens = batch["cu_seq_lens_q"].diff()  # It is 0 in the rows that the manager has added as padding.
        state = torch.stack([batch["input_ids"][0], batch["position_ids"][0], tokens, batch["logits_to_keep"]])
        step, count = functools.partial(_step, model, pool), len(tokens)
        if graphs is not None and can_replay_on(model.get_input_embeddings().weight):
            size = min(next_power_of_2(count), ceil_div(count, 32) * 32)  # so that few shapes occur
            padded = F.pad(state, (0, size - count)), F.pad(tables, (0, 0, 0, size - count), value=-1)
            memory = weakref.ref(pool), compat.pages_of(pool, 0)[0].data_ptr()  # A pool can be replaced, or moved.
            graphs.check_weights()
            logits = graphs.run(model, lambda: None if why_not_captured(model, model.config) else step, memory, *padded)
            if logits is not None:
                return logits[None, :count]
        return step(state, tables)[None]


def _step(model: Any, pool: Any, state: Tensor, tables: Tensor) -> Tensor:
    ids, positions, tokens, wanted = state.unbind()
    cache = PagedStep(pool, model.config.num_hidden_layers, positions[:, None], positions + tokens, tables)
    return run_decoder(model, cache, ids[:, None], operator.call)[:, 0].index_select(0, wanted)
