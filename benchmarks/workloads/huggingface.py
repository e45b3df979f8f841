"""Hugging Face models with random weights, on ragged batches of embeddings, whose gradient can be checked."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import fusedformer as ff
from fusedformer.benchmarks.workloads.huggingface_packed import attending_with, compiled_twin, run_packed, run_packed_t5
from fusedformer.benchmarks.workloads.masks import Rule
from fusedformer.benchmarks.workloads.model import Model
from fusedformer.benchmarks.workloads.packing import Packing, compiled_and_graphed
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Unsupported, compiled, optional, twin, varying


@dataclass(frozen=True, kw_only=True)
class HuggingFace(Model):
    @abstractmethod
    def model(self) -> Any: ...

    def run(self, model: Any, sequences: list[Tensor], keeps: list[Tensor]) -> Tensor:
        return model(**{_argument(sequences[0]): sequences[0]}, attention_mask=keeps[0]).last_hidden_state

    def weights(self, device: torch.device) -> Any:
        with device:
            model = self.model().to(self.weight_dtype).train(self.train)
        model.get_input_embeddings().requires_grad_(False)  # Only embeddings are given in training.
        return model

    def on(self, convert: Callable[[Any], Any]) -> Callable[[Inputs], Tensor]:
        converted = functools.cache(convert)
        return self.autocast(lambda x: self.run(converted(x.model), x.sequences, x.keeps))

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        return self.on(lambda model: ff.fuse(twin(model), drop_padding=True, cuda_graphs=self.cuda_graphs))

    def peers(self) -> dict[str, Provider]:
        return {
            "default": Provider(self.on(lambda model: model)),
            "plain": Provider(self.on(functools.partial(attending_with, "eager")), bulky=True),
            "compile": Provider(self.on(compiled_twin), compiled=True),
        } | (self.packed_peers() if self.mask == "padding" else {})

    def packed_peers(self) -> dict[str, Provider]:
        def peers_on(operator: str) -> dict[str, Provider]:
            convert = functools.cache(lambda model: compiled_twin(model, operator))

            def run(x: Inputs, packings: list[Packing]) -> Tensor:
                return run_packed(convert(x.model), _argument(x.sequences[0]), x.sequences[0], packings[0])

            return compiled_and_graphed(operator, self.autocast(run))

        return peers_on("varlen") | peers_on("cudnn")

    def exact(self, model: Any, sequences: list[Tensor], x: Inputs) -> Tensor:
        return self.run(attending_with("eager", model), sequences, [keep[self.checked] for keep in x.keeps])


def _argument(sequence: Tensor) -> str:
    return "inputs_embeds" if sequence.is_floating_point() else "input_ids"


@dataclass(frozen=True, kw_only=True)
class Bert(HuggingFace):
    def model(self) -> Any:
        from transformers import BertConfig, BertModel

        config = BertConfig(
            hidden_size=self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            intermediate_size=self.hidden,
            max_position_embeddings=self.length,
            initializer_range=self.width**-0.5,
            hidden_dropout_prob=self.dropout,
            attention_probs_dropout_prob=self.dropout,
        )
        return BertModel(config, add_pooling_layer=False)

    def peers(self) -> dict[str, Provider]:
        """The graph gets a mask that is ready for SDPA, since transformers would read any other on the host."""
        convert = functools.cache(compiled_twin)
        forward = self.autocast(lambda x: self.run(convert(x.model), x.sequences, [~x.paddings[0][:, None, None]]))
        return super().peers() | {"compile-graphs": Provider(forward, compiled=True, graphed=True)}


@dataclass(frozen=True, kw_only=True)
class MiniLM(Bert):
    """The shape of all-MiniLM-L6-v2, given token ids as an embedding service would give them."""

    layers: int = 6
    width: int = 384
    hidden: int = 1536

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train:
            raise ValueError("token ids have no gradient to check, so this workload does not train")

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        ids = torch.randint(weights.config.vocab_size, (self.batch, self.length), device=device)
        return super().inputs(device, weights).changed(sequences=[ids])


@dataclass(frozen=True, kw_only=True)
class T5(HuggingFace):
    """Targets are a quarter as long as sources."""

    slack: ClassVar[float] = 7  # rounding flips ReLU's gradient: stock T5-base is off by 5% in bf16

    @property
    def longest(self) -> list[int]:
        return [self.length, max(1, self.length // 4)]

    def model(self) -> Any:
        from transformers import T5Config, T5Model

        sizes = {"d_model": self.width, "d_kv": self.width // self.heads, "d_ff": self.hidden}
        return T5Model(T5Config(**sizes, num_layers=self.layers, num_heads=self.heads, dropout_rate=self.dropout))

    def run(self, model: Any, sequences: list[Tensor], keeps: list[Tensor]) -> Tensor:
        decoder = {"decoder_inputs_embeds": sequences[1], "decoder_attention_mask": keeps[1]}
        return model(inputs_embeds=sequences[0], attention_mask=keeps[0], **decoder, use_cache=False).last_hidden_state

    def packed_peers(self) -> dict[str, Provider]:
        def run(x: Inputs, packings: list[Packing]) -> Tensor:
            return run_packed_t5(x.model, self.torch_dtype, x.sequences, x.keeps[0], packings)

        return compiled_and_graphed("packed", self.autocast(run))


def _block_mask(visible: Rule, sequence: Tensor) -> Any:
    return create_block_mask(visible, None, None, len(sequence), len(sequence), sequence.device)


@dataclass(frozen=True, kw_only=True)
class Embedder(HuggingFace):
    """A stack with rotary positions and gated feed-forward blocks, which transformers can run on packed tokens."""

    @abstractmethod
    def rules(self) -> dict[str, Rule]:
        """For each type of layer, which keys of its own sequence a query sees."""

    def settings(self) -> dict[str, Any]:
        """What the configurations share. The inputs are embeddings, so the vocabulary is tiny."""
        sizes = {"hidden_size": self.width, "intermediate_size": self.hidden, "num_attention_heads": self.heads}
        sizes |= {"num_hidden_layers": self.layers, "max_position_embeddings": self.length, "vocab_size": 8}
        tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
        return sizes | tokens | {"initializer_range": self.width**-0.5, "attention_dropout": self.dropout}

    def cost(self, x: Inputs) -> Cost:
        config, lengths, index = x.model.config, x.lengths[0].long(), torch.arange(self.length)
        scores = 0
        for kind, rule in self.rules().items():
            visible = rule(index, index, index[:, None], index).expand(self.length, self.length)
            scores += config.layer_types.count(kind) * sum(int(visible[:n, :n].sum()) for n in lengths)
        weights, tokens = x.leaves[1:], lengths.sum().item()
        products = tokens * sum(weight.numel() for weight in weights if weight.dim() == 2)
        scores *= self.heads * getattr(self, "head_dim", self.width // self.heads)
        flops = 6 * products + 14 * scores if self.train else 2 * products + 4 * scores
        return Cost(tokens, flops, sum(weight.nbytes for weight in weights))

    def peers(self) -> dict[str, Provider]:
        return super().peers() | {
            "packed-flash": Provider(self.packed("flash_attention_2", self.flash_boundaries)),
            "packed-flex": Provider(self.packed("flex_attention", self.flex_boundaries), compiled=True),
        }

    def packed(self, attention: str, boundaries: Callable[[Tensor], dict[str, Any]]) -> Callable[[Inputs], Tensor]:
        """The stock model on one row of real tokens. Like ours, each call packs them and unpacks the result."""

        @functools.cache
        def convert(model: Any) -> Any:
            if attention == "flash_attention_2" and optional("flash_attn", model.device) and self.dtype == "fp32":
                raise Unsupported("needs half precision")
            if attention == "flex_attention" and self.train and self.dropout:
                raise Unsupported("has no dropout")
            return attending_with(attention, model)

        def forward(x: Inputs) -> Tensor:
            model, (padded,) = convert(x.model), x.sequences
            sequence, position = real = x.keeps[0].nonzero(as_tuple=True)
            out = model(inputs_embeds=padded[real][None], position_ids=position[None], **boundaries(sequence))
            return out.last_hidden_state.new_zeros(padded.shape).index_put_(real, out.last_hidden_state[0])

        return self.autocast(forward)

    def flash_boundaries(self, sequence: Tensor) -> dict[str, Any]:
        """As `DataCollatorWithFlattening` gives them. `sequence` says which one each token belongs to."""
        starts = F.pad(sequence.bincount().cumsum(0), (1, 0)).int()
        longest = {"max_length_q": self.length, "max_length_k": self.length}
        return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} | longest

    def flex_boundaries(self, sequence: Tensor) -> dict[str, Any]:
        """ModernBERT does not find the boundaries from its positions, so both models are given their block masks."""

        def block_mask(rule: Rule) -> Any:
            def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return (sequence[i] == sequence[j]) & rule(b, h, i, j)

            return compiled(_block_mask)(visible, varying(sequence))

        return {"attention_mask": {kind: block_mask(rule) for kind, rule in self.rules().items()}}


@dataclass(frozen=True, kw_only=True)
class ModernBert(Embedder):
    """ModernBERT-base. Two layers in three see only `window` keys on either side."""

    layers: int = 22
    hidden: int = 1152
    window: int = 64

    @property
    def shape(self) -> str:
        return f"modernbert {super().shape} w{self.window}"

    def small(self) -> Self:
        return replace(super().small(), length=48, window=8)

    def model(self) -> Any:
        from transformers import ModernBertConfig, ModernBertModel

        tokens = {"cls_token_id": None, "sep_token_id": None}
        model = ModernBertModel(ModernBertConfig(**self.settings(), **tokens, local_attention=2 * self.window))
        for layer in model.layers:  # As it starts, attention adds so little that a wrong mask would pass the check.
            torch.nn.init.normal_(layer.attn.Wo.weight, std=self.width**-0.5)
        return model

    def rules(self) -> dict[str, Rule]:
        window = self.window
        return {
            "full_attention": lambda b, h, i, j: j >= 0,
            "sliding_attention": lambda b, h, i, j: (i - j).abs() <= window,
        }


@dataclass(frozen=True, kw_only=True)
class Qwen3(Embedder):
    """Qwen3-0.6B as an embedding model: no head and no KV cache."""

    layers: int = 28
    width: int = 1024
    heads: int = 16
    kv_heads: int = 8
    head_dim: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide the {self.heads} heads, got {self.kv_heads}")

    @property
    def shape(self) -> str:
        return f"qwen3 {super().shape}/{self.kv_heads} d{self.head_dim}"

    def small(self) -> Self:
        return Embedder.small(replace(self, kv_heads=1, head_dim=32))

    def model(self) -> Any:
        from transformers import Qwen3Config, Qwen3Model

        heads = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_dim}
        return Qwen3Model(Qwen3Config(**self.settings(), **heads, use_cache=False))

    def rules(self) -> dict[str, Rule]:
        return {"full_attention": lambda b, h, i, j: j <= i}
