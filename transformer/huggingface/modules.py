"""The classes that `fuse` gives to a model's modules: the stock class, under its own name, behind a faster forward.

Each forward runs the stock one whenever reading the children's weights could differ from calling them.
"""

import functools
import importlib
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.huggingface import layouts
from fusedformer.huggingface.children import Reader, suits
from fusedformer.huggingface.compat import recorded_outputs
from fusedformer.huggingface.heads import Reads, why_tokens_may_mix
from fusedformer.huggingface.layers import has_cache, read_layer, run_layer
from fusedformer.huggingface.masks import PlannedMask, wants_weights
from fusedformer.huggingface.stock import is_leaving_pytorch
from fusedformer.kernels.norm.api import add_norm
from fusedformer.kernels.runtime.backend import is_launch_bound, is_strided
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.attention import Attention, Source
from fusedformer.layer.loop import Sublayer
from fusedformer.layer.patches import why_patched
from fusedformer.layer.plain import has_global_hooks
from fusedformer.layer.weights import weight_of
from fusedformer.packing import Packing


def few_tokens(x: Tensor) -> bool:
    """Whether [batch, length, ...] is a step of generation, or otherwise too small to repay a Triton launch."""
    if x.dim() < 3:
        return False
    return x.shape[1] == 1 or is_launch_bound(x, x.shape[0] * x.shape[1], x.shape[-1])


class Fused(nn.Module):
    layout: ClassVar[Any]
    stock: ClassVar[Any]

    def why_stock(self) -> str:
        """Why the stock forward runs at present, or ""."""
        return ""

    def forward(self, *args: Any, **keywords: Any) -> Any:
        if not isinstance(self, Fused):  # A wrapper, such as offloading's, has kept this method past `unfuse`.
            return type(self).forward(self, *args, **keywords)
        result = None if is_leaving_pytorch() else self._fused(*args, **keywords)
        return self.stock.forward(self, *args, **keywords) if result is None else result

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        """The result, or None to run the stock forward."""
        return None


class FusedMlp(Fused):
    def why_stock(self) -> str:
        return self._read()[2]

    def _read(self) -> tuple[Any, float, str]:
        reader = Reader(self)
        reader.check_root()
        return reader.mlp(self.layout), reader.rate(self.layout.after), reader.obstacle

    def _fused(self, *args: Any, **keywords: Any) -> Tensor | None:
        if len(args) != 1 or keywords or few_tokens(x := args[0]) or has_global_hooks():
            return None
        weights, dropout_p, obstacle = self._read()
        if obstacle or not suits(x, weights.up.weight):
            return None
        out = weights.transform(x, [])
        return F.dropout(out, dropout_p) if dropout_p else out


class FusedRmsNorm(Fused):
    def why_stock(self) -> str:
        reason = why_patched(self)
        return reason and f"it {reason}"

    def _fused(self, *args: Any, **keywords: Any) -> Tensor | None:
        if len(args) != 1 or keywords or why_patched(self):
            return None
        x, weight, eps = args[0], weight_of(self, "weight"), getattr(self, self.layout.eps)
        if not isinstance(weight, Tensor) or weight.shape != x.shape[-1:] or isinstance(eps, Tensor):
            return None
        if x.dtype != weight.dtype or not is_strided(weight) or not is_strided(x):  # families round differently then
            return None
        if self.layout.offset:
            weight = weight.float() + self.layout.offset
        elif few_tokens(x):
            return F.rms_norm(x, weight.shape, weight, eps).to(x.dtype)
        return add_norm(x, None, weight, eps=eps, norm="rms", out_dtype=x.dtype)


class FusedRelativeBias(Fused):
    def compute_bias(self, *args: Any, **keywords: Any) -> Tensor:
        """It comes with its heads innermost, which the kernels would undo in every layer."""
        stock = self.stock if isinstance(self, Fused) else type(self)
        return stock.compute_bias(self, *args, **keywords).contiguous()


class FusedLayer(Fused):
    def why_stock(self) -> str:
        memory = torch.empty(0) if vars(self).get("add_cross_attention", True) else None
        return self._read(None, [Source(None), Source(None, memory)], {})[1]

    def _layout(self) -> layouts.Layer:
        return self.layout

    def _read(self, x: Tensor | None, sources: list[Source], keywords: dict[str, Any]) -> tuple[list[Sublayer], str]:
        return read_layer(self, self._layout(), x, sources, keywords)

    def _sublayers(self, x: Tensor, sources: list[Source], keywords: dict[str, Any]) -> list[Sublayer] | None:
        if x.dim() != 3 or wants_weights(sources[0].mask, keywords) or has_global_hooks():
            return None
        sublayers, obstacle = self._read(x, sources, keywords)
        return None if obstacle or not suits(x, sublayers[-1].branch.up.weight) else sublayers

    def _fused(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **rest: Any) -> Any:
        memory = args[0] if args else rest.pop("encoder_hidden_states", None)
        sources = [Source(attention_mask), Source(rest.pop("encoder_attention_mask", None), memory)]
        usual = len(args) <= 1 and not few_tokens(hidden_states)
        if not usual or (sublayers := self._sublayers(hidden_states, sources, rest)) is None:
            return None
        return run_layer(self.layout, sublayers, hidden_states, sources)[0]


class FusedRelativeLayer(FusedLayer):
    def _layout(self) -> layouts.Layer:
        *_, last = children_of(self)["layer"]
        gated = hasattr(getattr(last, "DenseReluDense", None), "wi_0")
        return layouts.T5_BLOCKS[bool(self.is_decoder), gated]

    def _read(self, x: Tensor | None, sources: list[Source], keywords: dict[str, Any]) -> tuple[list[Sublayer], str]:
        if len(children_of(self)["layer"]) != 2 + bool(self.is_decoder):
            return [], "its sublayers are not the usual ones"
        return super()._read(x, sources, keywords)

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        # The stock forward clamps float16 after every sublayer. It launches more than ours even on few tokens.
        if len(args) != 6 or args[0].dtype == torch.float16 or args[0].shape[-2] == 1:
            return None
        x, mask, bias, memory, memory_mask, memory_bias = args
        sources = [Source(mask, None, bias), Source(memory_mask, memory, memory_bias)]
        if (sublayers := self._sublayers(x, sources, keywords)) is None:
            return None
        attention = children_of(self)["layer"][0].SelfAttention
        if bias is None and attention.has_relative_attention_bias and isinstance(sublayers[0].branch, Attention):
            sources[0] = sources[0]._replace(bias=attention.compute_bias(x.shape[1], x.shape[1], device=x.device))
        return *run_layer(self._layout(), sublayers, x, sources), memory_bias


class FusedEncoder(Fused):
    """With `drop_padding`, the layers see the real tokens, and the padded ones that are read, as one batch row."""

    drop_padding = False
    # `heads.py` sets these. A reason says why every position has to be computed.
    reads: Reads = "base"
    why_read = why_base_reads = why_head_reads = ""
    SETTINGS = ("drop_padding", "reads", "why_read", "why_base_reads", "why_head_reads")

    def why_stock(self) -> str:
        reason = self.drop_padding and (self._why_all_is_read() or self._why_padded())
        return f"{reason}, so padding is computed" if reason else ""

    def _why_all_is_read(self) -> str:
        return self.why_read or self.why_head_reads or self.why_base_reads

    def _why_padded(self) -> str:
        for layer in children_of(children_of(self)["layer"]).values():
            if not isinstance(layer, FusedLayer):
                return f"a layer is a {type(layer).__name__} of its own"
        if has_global_hooks():
            return "a global hook may read any position"
        return why_tokens_may_mix(self, self.stock.__module__)

    def _fused(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **keywords: Any) -> Any:
        mask = attention_mask
        real = mask.real if self.drop_padding and type(mask) is PlannedMask else None
        if real is None or real.shape != hidden_states.shape[:2] or self._why_all_is_read():
            return None
        alone = not args and not has_cache(keywords) and keywords.get("encoder_hidden_states") is None
        if alone and not torch.compiler.is_compiling() and not recorded_outputs():
            skipped = self._skipped(mask)
            if skipped is not None and not self._why_padded():
                return self._packed(hidden_states, mask, skipped, keywords)
        if self.reads != "base":
            return None
        result = self.stock.forward(self, hidden_states, mask, *args, **keywords)
        kept = real | (torch.arange(real.shape[1], device=real.device) == 0)
        result.last_hidden_state = torch.where(kept[..., None], result.last_hidden_state, 0)
        return result

    def _skipped(self, mask: PlannedMask) -> np.ndarray | None:
        """The padding that nothing reads, or None if packing cannot leave it out."""
        if mask.padding is None or (self.reads == "marked" and mask.read is None):
            return None
        if mask.read is not None:
            skipped = mask.padding & ~mask.read
        else:
            skipped = mask.padding.copy()
            skipped[:, 0] = False
        # A query that sees no key may take the mean of all the values, and so need every position of its sample.
        needs_all = mask.empty_rows is not None and (skipped != mask.padding).any()
        return None if needs_all or skipped.all() or not skipped.any() else skipped

    def _packed(self, x: Tensor, mask: PlannedMask, skipped: np.ndarray, keywords: dict[str, Any]) -> Any:
        queries = mask.padding & ~skipped  # type: ignore[operator]
        packing = Packing.of(skipped | queries, x.device, queries=queries if queries.any() else None)
        packed = PlannedMask(packing.plan(causal=mask.plan.intervals.right == 0), 1)
        result = self.stock.forward(self, packing.pack(x)[None], packed, **keywords)
        tokens = result.last_hidden_state[0]  # on another device, if the layers are spread over several
        result.last_hidden_state = packing.unpack(tokens.to(x.device))
        return result


_FORWARDS: dict[type, type[Fused]] = {
    layouts.Mlp: FusedMlp,
    layouts.RmsNorm: FusedRmsNorm,
    layouts.RelativeBias: FusedRelativeBias,
    layouts.Layer: FusedLayer,
    layouts.RelativeLayer: FusedRelativeLayer,
    layouts.Encoder: FusedEncoder,
}
_FAMILY_OF = {name: family for family, classes in layouts.FAMILIES.items() for name in classes}


@functools.cache
def _fused_class(name: str) -> Any:
    """The name stays, because device maps and FSDP's wrapping go by it."""
    family = _FAMILY_OF[name]
    stock = getattr(importlib.import_module(layouts.modeling_module(family)), name)
    layout = layouts.FAMILIES[family][name]
    return type(name, (_FORWARDS[type(layout)], stock), {"layout": layout, "stock": stock, "__module__": __name__})


def fused_class(kind: type) -> Any:
    """The class that stands in for exactly this one, or None."""
    family = _FAMILY_OF.get(kind.__name__)
    if family is None or kind.__module__ != layouts.modeling_module(family):
        return None
    fused = _fused_class(kind.__name__)
    return fused if fused.stock is kind else None


def __getattr__(name: str) -> Any:
    """Lets `pickle` find the classes."""
    if name not in _FAMILY_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _fused_class(name)
