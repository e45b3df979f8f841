"""The classes of layers that run whole from a layout, and of the modules that give them a relative position bias."""

from typing import Any

import torch
from torch import Tensor

from fusedformer.huggingface import layouts
from fusedformer.huggingface.attention import is_table, stored
from fusedformer.huggingface.compat import attention_of
from fusedformer.huggingface.families import OWN_CODE
from fusedformer.huggingface.layers import read_layer, run_layer
from fusedformer.huggingface.masks import PlannedMask, wants_weights
from fusedformer.huggingface.models import FusedStack
from fusedformer.huggingface.names import NAMES
from fusedformer.huggingface.packed import CACHES
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.attention import Attention, Source
from fusedformer.layer.loop import Sublayer
from fusedformer.layer.patches import why_patched
from fusedformer.layer.plain import has_global_hooks, hooks_of
from fusedformer.layer.quantized import holds_quantized
from fusedformer.traced.blocks import FusedMlp, FusedNorm, few_tokens
from fusedformer.traced.children import suits
from fusedformer.traced.classes import Fused, generate, is_leaving_pytorch, small_call

_MPNET_REACH = 128  # From this distance on, all share one bucket.


class FusedLayer(Fused):
    LAYOUTS = layouts.LAYERS

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        return layouts.find_layout(module, cls.LAYOUTS) if type(module).__module__.startswith(OWN_CODE) else None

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
        is_read = not obstacle and all(sublayer.branch is not None for sublayer in sublayers)
        return None if not is_read or not suits(x, sublayers[-1].branch.up.weight) else sublayers

    def _fused(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **rest: Any) -> Any:
        memory = args[0] if args else rest.pop("encoder_hidden_states", None)
        sources = [Source(attention_mask), Source(rest.pop("encoder_attention_mask", None), memory)]
        is_large = not few_tokens(hidden_states) or (holds_quantized(self) and hidden_states.shape[-2] > 1)
        usual = len(args) <= 1 and is_large
        if not usual or (sublayers := self._sublayers(hidden_states, sources, rest)) is None:
            return None
        return run_layer(self.layout, sublayers, hidden_states, sources)[0]


class FusedT5Layer(FusedLayer):
    """Hands its attention biases from layer to layer."""

    LAYOUTS = layouts.T5_LAYERS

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
            bias = attention.bias_table(mask, x.device) if isinstance(attention, FusedT5Attention) else None
            bias = attention.compute_bias(x.shape[1], x.shape[1], device=x.device) if bias is None else bias
            sources[0] = sources[0]._replace(bias=bias)
        return *run_layer(self._layout(), sublayers, x, sources), memory_bias


class FusedT5Attention(Fused):
    """Its bias is a table of distances, which the kernels look up, in place of [1, heads, L, S]."""

    OVERRIDES = ("compute_bias",)

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        is_t5 = "has_relative_attention_bias" in vars(module) and layouts.is_copy(module, "t5.T5Attention")
        return () if is_t5 else None

    def compute_bias(self, *args: Any, **keywords: Any) -> Tensor:
        """It comes with its heads innermost, which the kernels would undo in every layer."""
        stock = self.stock if isinstance(self, Fused) else type(self)
        return stock.compute_bias(self, *args, **keywords).contiguous()

    def bias_table(self, mask: Any, device: torch.device) -> Tensor | None:
        """[heads, 2R + 1], or None where the bias has to be stored. From R on, all distances share a bucket."""
        reach: Any = self.relative_attention_max_distance
        is_square = type(mask) is PlannedMask and mask.shape[2] == mask.shape[3]
        if not is_square or 2 * reach <= self.relative_attention_num_buckets or why_patched(self):
            return None
        if hooks_of(self.relative_attention_bias) or mask.plan.intervals.offsets is not None:
            return None
        return self.compute_bias(1, 2 * reach + 1, device=device, past_seen_tokens=reach)[0, :, 0]

    def _fused(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        if args or keywords.get("position_bias") is not None or attention_of(self.config) not in NAMES:
            return None
        if not self.has_relative_attention_bias:  # Given None, it would make [1, heads, L, S] zeros to be read.
            bias = None if why_patched(self) else hidden_states.new_zeros(0)
        else:
            is_first = all(keywords.get(x) is None or not keywords[x].get_seq_length(self.layer_idx) for x in CACHES)
            is_whole = keywords.get("key_value_states") is None and hidden_states.shape[1] > 1 and is_first
            bias = self.bias_table(keywords.get("mask"), hidden_states.device) if is_whole else None
        return self.stock.forward(self, hidden_states, **keywords | {"position_bias": bias})


class FusedMPNetLayer(FusedLayer):
    """Its attention is not on the registry, so where the weights cannot be read, all of the stock layer runs."""

    LAYOUTS = layouts.MPNET_LAYERS

    def _fused(self, x: Tensor, attention_mask: Any = None, position_bias: Any = None, **keywords: Any) -> Any:  # type: ignore[override]
        sources = [Source(attention_mask, None, position_bias), Source(None)]
        is_usual = type(attention_mask) is PlannedMask and x.shape[-2] > 1
        if is_usual and (sublayers := self._sublayers(x, sources, keywords)) is not None:
            return run_layer(self.layout, sublayers, x, sources)[:1]
        if is_table(position_bias):
            return self.stock.forward(self, x, attention_mask, stored(position_bias, x.shape[1]), **keywords)
        return None


class FusedMPNetEncoder(FusedStack):
    OVERRIDES = ("compute_position_bias",)

    @classmethod
    def layout_of(cls, module: Any) -> Any:
        return super().layout_of(module) if type(module).__module__.endswith(".modeling_mpnet") else None

    def compute_position_bias(self, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
        """As a table of distances, if every layer will take that."""
        layers, embedding = (
            children_of(children_of(self)["layer"]).values(),
            children_of(self)["relative_attention_bias"],
        )
        is_ours = small_call() is None and not is_leaving_pytorch()
        is_taken = is_ours and all(isinstance(layer, FusedMPNetLayer) and not layer.why_stock() for layer in layers)
        if args or keywords or not is_taken or why_patched(self) or hooks_of(embedding):
            return self.stock.compute_position_bias(self, x, *args, **keywords)
        distances = torch.arange(-_MPNET_REACH, _MPNET_REACH + 1, device=x.device)
        return embedding(self.stock.relative_position_bucket(distances)).T.contiguous()


# Release 0.1.0 pickled its fused modules under these names in this file.
_RELEASED: dict[Any, str] = {
    FusedLayer: """bert.BertLayer roberta.RobertaLayer xlm_roberta.XLMRobertaLayer distilbert.TransformerBlock
        vit.ViTLayer bart.BartEncoderLayer bart.BartDecoderLayer whisper.WhisperEncoderLayer
        whisper.WhisperDecoderLayer""",
    FusedStack: "bert.BertEncoder roberta.RobertaEncoder xlm_roberta.XLMRobertaEncoder distilbert.Transformer",
    FusedMlp: """distilbert.FFN modernbert.ModernBertMLP gpt2.GPT2MLP llama.LlamaMLP mistral.MistralMLP qwen2.Qwen2MLP
        qwen3.Qwen3MLP gemma2.Gemma2MLP vit.ViTMLP t5.T5DenseActDense t5.T5DenseGatedActDense""",
    FusedNorm: """llama.LlamaRMSNorm mistral.MistralRMSNorm qwen2.Qwen2RMSNorm qwen3.Qwen3RMSNorm gemma2.Gemma2RMSNorm
        mixtral.MixtralRMSNorm gpt_oss.GptOssRMSNorm t5.T5LayerNorm""",
    FusedT5Attention: "t5.T5Attention",
    FusedT5Layer: "t5.T5Block",
}


def __getattr__(name: str) -> Any:
    """Lets `pickle` open those. Each module is recognised again as it gets its state."""
    for base, names in _RELEASED.items():
        for path in names.split():
            if path.partition(".")[2] == name:
                return generate(base, layouts.library_class(path), None)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
