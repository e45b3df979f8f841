"""The classes of whole models and of their stacks of layers, which drop padding and hand norms from layer to layer."""

import functools
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.graphs.store import Graphs, can_replay_on, releasing
from fusedformer.huggingface import call_graphs
from fusedformer.huggingface.capturable import why_not_captured
from fusedformer.huggingface.compat import recorded_outputs
from fusedformer.huggingface.families import OWN_CODE, PACKABLE, family_of, home_of
from fusedformer.huggingface.heads import POOLED, Task, find_reads, task_of, why_padding_is_read
from fusedformer.huggingface.layer_graphs import DeferredLayers
from fusedformer.huggingface.loss import FusedLoss
from fusedformer.huggingface.masks import PlannedMask
from fusedformer.huggingface.packed import (
    CACHES,
    PackedRun,
    StandIn,
    call_on_packed,
    is_empty_cache,
    map_first,
    view_of,
    zero_padding,
)
from fusedformer.huggingface.reads import RECORDED, Reads, current_reads, reading
from fusedformer.huggingface.rewritten import FusedCode
from fusedformer.huggingface.small_calls import has_padding, small_input
from fusedformer.huggingface.source import Loop, find_loop, named_arguments, parameter_names
from fusedformer.kernels.runtime.backend import can_sync, is_capturing
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_method, why_patched
from fusedformer.layer.plain import hooks_of
from fusedformer.layer.quantized import holds_quantized
from fusedformer.packing import is_on_the_host, upload
from fusedformer.traced.blocks import FusedNorm
from fusedformer.traced.children import is_recorder
from fusedformer.traced.classes import SmallCall, call_within, small_call, stock_class
from fusedformer.traced.handover import Handover, handing_over, handing_over_fp8


class Layout(NamedTuple):
    task: Task | None
    loop: Loop | None = None


def _task_of(module: Any) -> Task | None:
    config = vars(module).get("config")
    if not hasattr(type(module), "base_model") or family_of(config) not in PACKABLE or patched_method(type(module)):
        return None
    return task_of(type(module), config) if type(module).__module__ == home_of(config) else None


class FusedModel(FusedLoss):
    """A model that is known to read few padded positions. It tells its stacks which."""

    drop_padding = False
    SETTINGS = (*FusedLoss.SETTINGS, "drop_padding", "why_read", "call_graphs")
    why_read = ""  # Why `fuse` could not grant `drop_padding`.
    call_graphs: Graphs | None = None

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        task = _task_of(module)
        return Layout(task) if task and any(isinstance(x, FusedStack) for x in module.modules()) else None

    @property
    def _task(self) -> Task:
        return self.layout.task or "base"

    def drops_padding(self) -> bool:
        """A classifier returns nothing that depends on the padding, so it need not be asked."""
        return self.drop_padding or self.layout.task in POOLED

    def why_padded(self) -> str:
        return why_padding_is_read(self, self._task)

    def why_stock(self) -> str:
        reason = self.why_read or (self.drop_padding and self.why_padded())
        return "; ".join(filter(None, [f"{reason}, so padding is computed" if reason else "", super().why_stock()]))

    def keep_graphs(self) -> None:
        if self.layout.task in call_graphs.TASKS:
            self.call_graphs = Graphs(runs_root=True)

    def release_graphs(self) -> None:
        if self.call_graphs is not None:
            self.call_graphs.clear()

    def why_eager(self) -> str | None:
        """Why it does not use the CUDA graphs that it keeps, or "". None if it keeps none."""
        graphs = self.call_graphs
        return None if graphs is None else graphs.failure or why_not_captured(self, self.config)

    def _apply(self, fn: Any, *args: Any, **keywords: Any) -> Any:
        """`to`, `cpu` and `half` come through here, and should free the graphs' memory."""
        return super()._apply(releasing(fn, self.release_graphs), *args, **keywords)

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and self.layout.task is not None:
            if (graphs := self.call_graphs) is not None:
                result = call_graphs.replay_call(self, graphs, named_arguments(self.stock, args, keywords))
                if result is not None:
                    return result
            args, keywords = self._with_masks_uploaded(args, keywords)
        outer = current_reads()
        if not self.drops_padding() or (outer is not None and outer.stacks[-1] in _stacks(self)):
            return self._run_by_size(self, args, keywords)
        inputs = named_arguments(self.stock, args, keywords)
        if torch.compiler.is_compiling() or (reads := self._reads(inputs)) is None:
            result = self._run_by_size(self, args, keywords)
        else:
            with reading(reads):
                result = self._run_by_size(self._with_packed_heads(reads), args, keywords)
        real = inputs.get("decoder_attention_mask" if self._has_decoder() else "attention_mask")
        real = real.real if type(real) is PlannedMask else real
        if self._task != "base" or not isinstance(real, Tensor) or real.dim() != 2:
            return result
        return zero_padding(result, real, self._reads_first())

    def _run_by_size(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The module that takes the tokens makes the masks, so it decides for all the modules below it."""
        if torch.compiler.is_compiling() or self._task != "base" or self._has_decoder():
            return self._run(view, args, keywords)
        inputs, outer = named_arguments(self.stock, args, keywords), small_call()
        small = self._as_small_call(inputs) if "input_ids" in inputs or "inputs_embeds" in inputs else outer
        if small is not None:
            return call_within(small, self.stock.forward, view, *args, **keywords)
        # Inside a small call, a hook may call another model on more tokens.
        return self._run(view, args, keywords) if outer is None else call_within(None, self._run, view, args, keywords)

    def _as_small_call(self, inputs: dict[str, Any]) -> SmallCall | None:
        """Never in training: another library's checkpoint would repeat a layer on another path, with other dropout."""
        if self.training or holds_quantized(self) or (x := small_input(inputs)) is None:
            return None
        reads = current_reads()
        if x.is_cuda and all(inputs.get(name) is None for name in CACHES):
            if any(stack.layer_graphs is not None for stack in _stacks(self)):
                return None
        # Dropping padding saves a CPU's time. On a GPU it only gives the zeros that a head above this model promises.
        if reads is not None and (not x.is_cuda or (reads.is_asked and not self.drop_padding)):
            if any(stack in reads.stacks for stack in _stacks(self)) and has_padding(reads, inputs):
                return None
        # On a GPU, a fused norm is one launch in place of six or more.
        return SmallCall((FusedLoss, FusedNorm) if x.is_cuda else (FusedLoss,), {})

    def _run(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self._forward_with_loss(view, args, keywords)

    def _with_masks_uploaded(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The stock code would move a padding mask from the host itself, and the mask hook then fetch it back."""
        inputs = named_arguments(self.stock, args, keywords)
        tokens = next((x for name in ("input_ids", "inputs_embeds") if type(x := inputs.get(name)) is Tensor), None)
        if tokens is None:
            return args, keywords
        for name in "attention_mask", "decoder_attention_mask":
            if type(mask := inputs.get(name)) is Tensor and mask.dim() == 2 and is_on_the_host(mask, tokens.device):
                inputs[name] = upload(mask != 0, tokens.device)
                args, keywords = (), inputs
        return args, keywords

    def _has_decoder(self) -> bool:
        return "decoder_attention_mask" in parameter_names(self.stock)

    def _reads_first(self) -> bool:
        """Position 0 of a BERT-like base model is what a pooler reads, be it the model's or the user's."""
        children = children_of(self)
        is_bert_like = "embeddings" in children and self.layout.loop is None
        return is_bert_like or children.get("pooler") is not None or self.layout.task is None

    def _reads(self, inputs: dict[str, Any]) -> Reads | None:
        """None where this call has no padding, or must have it computed."""
        signs = [inputs.get(name) for name in ("attention_mask", "decoder_attention_mask")]
        signs += [inputs.get("labels")] if self._task == "seq2seq" else []
        if all(x is None for x in signs) or not all(can_sync(x) for x in signs if isinstance(x, Tensor)):
            return None
        if not all(is_empty_cache(inputs.get(name)) for name in CACHES) or not (stacks := _stacks(self)):
            return None
        configs = [vars(x)["config"] for x in (self, *stacks) if "config" in vars(x)]
        if any(inputs.get(name) or getattr(config, name, False) for name in RECORDED for config in configs or [None]):
            return None
        fields = {"first": self._reads_first()} if self._task == "base" else find_reads(self, self._task, inputs)
        why_all = functools.cache(self.why_padded)
        return None if fields is None else Reads(stacks, why_all, is_asked=self.drop_padding, **fields)

    def _with_packed_heads(self, reads: Reads) -> Any:
        """The product with the vocabulary can be half of a small model's work."""
        if self._task == "base" or self._task in POOLED:
            return self
        call = functools.partial(call_on_packed, reads)
        heads = {name: x for name, x in children_of(self).items() if x is not None and not _stacks(x)}
        return view_of(self, **{name: StandIn(x, call) for name, x in heads.items() if not isinstance(x, nn.Embedding)})


class FusedSeq2Seq(FusedModel):
    OVERRIDES = ("generate",)

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        layout = super().layout_of(module)
        return layout if layout and layout.task == "seq2seq" and hasattr(module, "generate") else None

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        """`Trainer` turns the cache off in the config, but T5's decoder reads a copy, and a cache rules out a graph."""
        if self.training and not torch.compiler.is_compiling() and vars(self.config).get("use_cache") is False:
            inputs = named_arguments(self.stock, args, keywords)
            is_unasked = all(inputs.get(name) is None for name in ("use_cache", *CACHES))
            if is_unasked and any(stack.layer_graphs is not None for stack in _stacks(self)):
                args, keywords = (), inputs | {"use_cache": False}
        return super()._fused(*args, **keywords)

    def generate(self, *args: Any, **keywords: Any) -> Any:
        """It calls the encoder directly, and then gives the decoder the same mask."""
        configs = [*args[1:2], keywords.get("generation_config"), self.generation_config, self.config]
        names = (*RECORDED, "prefill_chunk_size")  # With chunks, the stock decoder sees the encoder's padding.
        is_read = any(keywords.get(name) or getattr(config, name, None) for name in names for config in configs)
        stacks = _stacks(self)
        packs = self.drop_padding and len(stacks) == 2 and not is_read
        # No stack gives the result here: each step's own forward speaks for the decoder.
        with reading(Reads([stacks[0], None], functools.cache(self.why_padded))) if packs else nullcontext():
            return self.stock.generate(self, *args, **keywords)


class FusedStack(FusedModel):
    """The module whose forward loops over the layers. It may be the base model itself."""

    SETTINGS = (*FusedModel.SETTINGS, "layer_graphs")
    layer_graphs: Graphs | None = None

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        containers = [name for name, x in children_of(module).items() if type(x) is nn.ModuleList and len(x)]
        if not containers or not type(module).__module__.startswith(OWN_CODE) or patched_method(type(module)):
            return None
        loop = find_loop(type(module), containers)
        return loop and Layout(_task_of(module), loop)

    def keep_graphs(self) -> None:
        super().keep_graphs()
        if self._config() is not None and (self.layout.loop.is_bare or family_of(self._config()) in PACKABLE):
            self.layer_graphs = Graphs()

    def release_graphs(self) -> None:
        super().release_graphs()
        if self.layer_graphs is not None:
            self.layer_graphs.clear()

    def why_eager(self) -> str | None:
        if (graphs := self.layer_graphs) is None:
            return super().why_eager()
        layers = getattr(self, self.layout.loop.layers)
        return graphs.failure or self._why_layers_vary() or why_not_captured(layers, self._config(), runs_root=False)

    def _config(self) -> Any:
        return next((vars(x)["config"] for x in self.modules() if "config" in vars(x)), None)

    def _why_layers_vary(self) -> str:
        return "it skips layers at random" if self.training and vars(self).get("layerdrop") else ""

    def _run(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.stock.forward(view, *args, **keywords)
        if (deferred := self._deferred(keywords)) is not None:
            with deferred:
                return deferred.checked(self._loop(view, args, keywords, deferred))
        return self._loop(view, args, keywords, None)

    def _deferred(self, keywords: dict[str, Any]) -> DeferredLayers | None:
        graphs, layers = self.layer_graphs, getattr(self, self.layout.loop.layers)
        if graphs is None or graphs.failure or self._why_layers_vary() or why_patched(self):
            return None
        if any(keywords.get(name) is not None for name in CACHES):
            return None
        config = self._config()
        if any(keywords.get(name) or getattr(config, name, False) for name in RECORDED) or recorded_outputs():
            return None
        is_replayed = can_replay_on(next(layers.parameters()), torch.is_grad_enabled())
        return DeferredLayers(graphs, layers, config) if is_replayed else None

    def _loop(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any], deferred: DeferredLayers | None) -> Any:
        layers, reads = list(getattr(self, self.layout.loop.layers)), current_reads()
        packs = reads is not None and self in reads.stacks
        run = PackedRun(reads, reads.stacks[-1] is self, layers[-1], deferred) if reads and packs else None
        if (caller := run or deferred) is not None:
            view = view_of(view, **{self.layout.loop.layers: [StandIn(layer, caller.call_layer) for layer in layers]})
        ids = keywords.get("input_ids")
        is_eager_step = type(ids) is Tensor and ids.shape[1:] == (1,) and not (deferred or is_capturing())
        with handing_over(Handover({} if is_eager_step else self._next_norms(layers))), handing_over_fp8(self):
            result = self.stock.forward(view, *args, **keywords)
        return result if run is None else map_first(result, run.unpacked)  # The loop may have skipped its last layer.

    def _next_norms(self, layers: list[Any]) -> dict[Any, Any]:
        """For each layer, the norm that is the first to see its result, if no hook or checkpoint comes between."""
        loop = self.layout.loop
        if not loop.is_bare or why_patched(self):
            return {}
        unpatched: dict[type, Any] = {}
        are_bare = [_is_bare(layer, unpatched) for layer in layers]
        norms = [
            children_of(x).get(x.layout.first_norm) if ok else None for x, ok in zip(layers, are_bare, strict=True)
        ]
        final = children_of(self).get(loop.then)
        norms.append(final if isinstance(final, FusedNorm) else None)
        return {layer: norm for layer, ok, norm in zip(layers, are_bare, norms[1:], strict=True) if ok}


def _is_bare(layer: Any, unpatched: dict[type, Any]) -> bool:
    if not isinstance(layer, FusedCode) or (layer.training and getattr(layer, "gradient_checkpointing", False)):
        return False
    return all(map(is_recorder, hooks_of(layer))) and not why_patched(layer, unpatched)


def _stacks(module: Any, depth: int = 3) -> list[Any]:
    """The stacks in a model, an encoder's before a decoder's."""
    if isinstance(module, FusedStack):
        return [module]
    if not depth or module is None or not stock_class(module).__module__.startswith(OWN_CODE):
        return []
    found = [stack for child in children_of(module).values() for stack in _stacks(child, depth - 1)]
    return sorted(found, key=lambda stack: stack is children_of(module).get("decoder"))
