"""The classes that `fuse` gives to a model's modules: the stock class, under its own name, behind a faster forward.

Each forward runs the stock one whenever reading the children's weights could differ from calling them.
"""

import functools
import importlib
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.huggingface import layouts
from fusedformer.huggingface.attention import launches_dominate
from fusedformer.huggingface.children import Reader, is_recorder, suits
from fusedformer.huggingface.layers import Heads, Source, has_cache, read_layer, run_layer
from fusedformer.huggingface.masks import PlannedMask, recorded_outputs, wants_weights
from fusedformer.kernels.attention.mask import Mask
from fusedformer.kernels.backend import is_plain
from fusedformer.kernels.norm.api import add_norm
from fusedformer.packing import Packing, rounding_for
from fusedformer.plain import has_global_hooks, hooks_of
from fusedformer.sublayers import Sublayer, transform, weight_of


def few_tokens(x: Tensor) -> bool:
    """Whether [batch, length, ...] is a step of generation, or otherwise too small to repay a Triton launch."""
    if x.dim() < 3:
        return False
    return x.shape[1] == 1 or launches_dominate(x, x.shape[0] * x.shape[1], x.shape[-1])


class Fused(nn.Module):
    layout: ClassVar[Any]
    stock: ClassVar[Any]

    def why_stock(self) -> str:
        """Why the stock forward runs at present, or ""."""
        return ""


class FusedMlp(Fused):
    def why_stock(self) -> str:
        return self._read()[2]

    def _read(self) -> tuple[Any, float, str]:
        reader = Reader(self)
        return reader.mlp(self.layout), reader.rate(self.layout.after), reader.obstacle

    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        if len(args) == 1 and not keywords and not few_tokens(x := args[0]) and not has_global_hooks():
            weights, dropout_p, obstacle = self._read()
            if not obstacle and suits(x, weights.up.weight):
                out = transform(x, weights)
                return F.dropout(out, dropout_p) if dropout_p else out
        return super().forward(*args, **keywords)


class FusedRmsNorm(Fused):
    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight, (eps_name, offset) = hidden_states, weight_of(self, "weight"), self.layout
        if x.dtype != weight.dtype or not is_plain(weight) or not is_plain(x):  # families round differently then
            return super().forward(x)
        eps = getattr(self, eps_name)
        if offset:
            weight = weight.float() + offset
        elif few_tokens(x):
            return F.rms_norm(x, weight.shape, weight, eps).to(x.dtype)
        return add_norm(x, None, weight, eps=eps, norm="rms", out_dtype=x.dtype)


class FusedRelativeBias(Fused):
    def compute_bias(self, *args: Any, **keywords: Any) -> Tensor:
        """It comes with its heads innermost, which the kernels would undo in every layer."""
        return super().compute_bias(*args, **keywords).contiguous()  # type: ignore[misc]


class FusedLayer(Fused):
    def why_stock(self) -> str:
        return read_layer(self, self._layout(), vars(self).get("add_cross_attention", True), {})[1]

    def _layout(self) -> layouts.Layer:
        return self.layout

    def _read(self, x: Tensor, own: Source, cross: Source, keywords: dict[str, Any]) -> list[Sublayer] | None:
        if x.dim() != 3 or wants_weights(own.mask, keywords) or has_global_hooks():
            return None
        sublayers, obstacle = read_layer(self, self._layout(), cross.memory is not None, keywords)
        last: Any = sublayers[-1].branch
        return sublayers if not obstacle and suits(x, last.up.weight) else None

    def forward(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **keywords: Any) -> Tensor:
        rest = dict(keywords)
        memory = args[0] if args else rest.pop("encoder_hidden_states", None)
        own, cross = Source(None, attention_mask), Source(memory, rest.pop("encoder_attention_mask", None))
        usual = len(args) <= 1 and not few_tokens(hidden_states)
        if not usual or (sublayers := self._read(hidden_states, own, cross, rest)) is None:
            return super().forward(hidden_states, attention_mask, *args, **keywords)
        return run_layer(sublayers, self.layout, hidden_states, own, cross, rest)[0]


class FusedRelativeLayer(FusedLayer):
    def _layout(self) -> layouts.Layer:
        *_, last = self._modules["layer"]._modules.values()  # type: ignore[union-attr]
        gated = "wi_0" in getattr(getattr(last, "DenseReluDense", None), "_modules", ())
        return layouts.T5_BLOCKS[bool(self.is_decoder), gated]

    def forward(self, *args: Any, **keywords: Any) -> Any:
        # The stock forward clamps float16 after every sublayer. It launches more than ours even on few tokens.
        if len(args) == 6 and args[0].dtype != torch.float16 and args[0].shape[-2] > 1:
            x, mask, bias, memory, memory_mask, memory_bias = args
            own, cross = Source(None, mask, bias), Source(memory, memory_mask, memory_bias)
            if (sublayers := self._read(x, own, cross, keywords)) is not None:
                attention = self._modules["layer"][0].SelfAttention  # type: ignore[index]
                if bias is None and attention.has_relative_attention_bias and isinstance(sublayers[0].branch, Heads):
                    own = own._replace(bias=attention.compute_bias(x.shape[1], x.shape[1], device=x.device))
                return *run_layer(sublayers, self._layout(), x, own, cross, keywords), memory_bias
        return super().forward(*args, **keywords)


class FusedEncoder(Fused):
    """With `drop_padding`, the layers see the real tokens as one batch row."""

    drop_padding = False

    def why_stock(self) -> str:
        reason = self._why_padded() if self.drop_padding else ""
        return reason and f"{reason}, so padding is computed and then zeroed"

    def _why_padded(self) -> str:
        for layer in self._modules["layer"]._modules.values():  # type: ignore[union-attr]
            if not isinstance(layer, FusedLayer):
                return f"a layer is a {type(layer).__name__} of its own"
        if _watches_shapes(self._modules["layer"]) or has_global_hooks():
            return "a hook or a chunked feed-forward expects [batch, length, width]"
        return ""

    def forward(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **keywords: Any) -> Any:
        real = attention_mask.real if self.drop_padding and type(attention_mask) is PlannedMask else None
        if real is None or real.shape != hidden_states.shape[:2]:
            return super().forward(hidden_states, attention_mask, *args, **keywords)
        alone = not args and not has_cache(keywords) and keywords.get("encoder_hidden_states") is None
        padding = attention_mask.padding if alone and not torch.compiler.is_compiling() else None
        if padding is None or padding.all() or recorded_outputs() or self._why_padded():
            result = super().forward(hidden_states, attention_mask, *args, **keywords)
            result.last_hidden_state = torch.where(real[..., None], result.last_hidden_state, 0)
            return result
        packing = Packing.of(padding, hidden_states.device, round_up=rounding_for(hidden_states))
        count = packing.index.shape[0]
        mask = Mask(causal=attention_mask.plan.intervals.right == 0, cu_seqlens=packing.cu_seqlens)
        planned = PlannedMask(mask.plan(count, count), 1)
        result = super().forward(packing.pack(hidden_states)[None], planned, **keywords)
        tokens = result.last_hidden_state[0]  # on another device, if the layers are spread over several
        result.last_hidden_state = packing.unpack(tokens.to(hidden_states.device))
        return result


def _watches_shapes(module: Any) -> bool:
    if not all(is_recorder(hook) or _is_sharding(hook) for hook in hooks_of(module)):
        return True
    if module.__dict__.get("chunk_size_feed_forward"):
        return True
    return any(child is not None and _watches_shapes(child) for child in module._modules.values())


def _is_sharding(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")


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
