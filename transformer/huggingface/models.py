"""The classes of whole models and of their stacks of layers, which drop padding and hand norms from layer to layer."""

import functools
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.huggingface.families import OWN_CODE, PACKABLE, family_of, home_of
from fusedformer.huggingface.heads import POOLED, Task, find_reads, task_of, why_padding_is_read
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
from fusedformer.huggingface.reads import Reads, current_reads, reading
from fusedformer.huggingface.rewritten import FusedCode
from fusedformer.huggingface.source import Loop, find_loop, named_arguments, parameter_names
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_method, why_patched
from fusedformer.layer.plain import hooks_of
from fusedformer.traced.blocks import FusedNorm
from fusedformer.traced.children import is_recorder
from fusedformer.traced.classes import Fused, stock_class
from fusedformer.traced.handover import Handover, handing_over

_RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")


class Layout(NamedTuple):
    task: Task | None
    loop: Loop | None = None


def _task_of(module: Any) -> Task | None:
    config = vars(module).get("config")
    if not hasattr(type(module), "base_model") or family_of(config) not in PACKABLE or patched_method(type(module)):
        return None
    return task_of(type(module), config) if type(module).__module__ == home_of(config) else None


class FusedModel(Fused):
    """A model that is known to read few padded positions. It tells its stacks which."""

    drop_padding = False
    SETTINGS = ("drop_padding", "why_read")
    why_read = ""  # Why `fuse` could not grant `drop_padding`.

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
        return f"{reason}, so padding is computed" if reason else ""

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        outer = current_reads()
        if not self.drops_padding() or (outer is not None and outer.stacks[-1] in _stacks(self)):
            return self._run(self, args, keywords)
        inputs = named_arguments(self.stock, args, keywords)
        if torch.compiler.is_compiling() or (reads := self._reads(inputs)) is None:
            result = self._run(self, args, keywords)
        else:
            with reading(reads):
                result = self._run(self._with_packed_heads(reads), args, keywords)
        real = inputs.get("decoder_attention_mask" if self._has_decoder() else "attention_mask")
        real = real.real if type(real) is PlannedMask else real
        if self._task != "base" or not isinstance(real, Tensor) or real.dim() != 2:
            return result
        return zero_padding(result, real, self._reads_first())

    def _run(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.stock.forward(view, *args, **keywords)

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
        if any(inputs.get(name) or getattr(config, name, False) for name in _RECORDED for config in configs or [None]):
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

    def generate(self, *args: Any, **keywords: Any) -> Any:
        """It calls the encoder directly, and then gives the decoder the same mask."""
        configs = [*args[1:2], keywords.get("generation_config"), self.generation_config, self.config]
        names = (*_RECORDED, "prefill_chunk_size")  # With chunks, the stock decoder sees the encoder's padding.
        is_read = any(keywords.get(name) or getattr(config, name, None) for name in names for config in configs)
        stacks = _stacks(self)
        packs = self.drop_padding and len(stacks) == 2 and not is_read
        # No stack gives the result here: each step's own forward speaks for the decoder.
        with reading(Reads([stacks[0], None], functools.cache(self.why_padded))) if packs else nullcontext():
            return self.stock.generate(self, *args, **keywords)


class FusedStack(FusedModel):
    """The module whose forward loops over the layers. It may be the base model itself."""

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        containers = [name for name, x in children_of(module).items() if type(x) is nn.ModuleList and len(x)]
        if not containers or not type(module).__module__.startswith(OWN_CODE) or patched_method(type(module)):
            return None
        loop = find_loop(type(module), containers)
        return loop and Layout(_task_of(module), loop)

    def _run(self, view: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.stock.forward(view, *args, **keywords)
        layers, reads = list(getattr(self, self.layout.loop.layers)), current_reads()
        run = PackedRun(reads, reads.stacks[-1] is self, layers[-1]) if reads and self in reads.stacks else None
        if run is not None:
            view = view_of(view, **{self.layout.loop.layers: [StandIn(layer, run.call_layer) for layer in layers]})
        with handing_over(Handover(self._next_norms(layers))):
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
