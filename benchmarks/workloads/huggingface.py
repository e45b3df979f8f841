"""Hugging Face models with random weights, on ragged batches of embeddings, whose gradient can be checked."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads.model import Model
from fusedformer.benchmarks.workloads.work import Inputs, Provider, compiled, twin


def with_eager_attention(model: Any) -> Any:
    for module in model.modules():  # T5's stacks have configurations of their own
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    return model


@dataclass(frozen=True, kw_only=True)
class HuggingFace(Model):
    @abstractmethod
    def model(self) -> Any: ...

    @abstractmethod
    def run(self, model: Any, sequences: list[Tensor], keeps: list[Tensor]) -> Tensor: ...

    def weights(self, device: torch.device) -> Any:
        with device:
            model = self.model().to(self.weight_dtype).train(self.train)
        model.get_input_embeddings().requires_grad_(False)  # The inputs are already embeddings.
        return model

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        x = super().inputs(device, weights)
        x.keeps = [(~padding).long() for padding in x.paddings]  # as a tokenizer gives them
        return x

    def on(self, convert: Callable[[Any], Any]) -> Callable[[Inputs], Tensor]:
        converted = functools.cache(convert)
        return self.autocast(lambda x: self.run(converted(x.model), x.sequences, x.keeps))

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        """Padding is dropped for an encoder, and kept for an encoder-decoder."""
        return self.on(lambda model: ff.fuse(twin(model), drop_padding=len(self.longest) == 1))

    def peers(self) -> dict[str, Provider]:
        return {
            "default": Provider(self.on(lambda model: model)),
            "plain": Provider(self.on(lambda model: with_eager_attention(twin(model))), bulky=True),
            "compile": Provider(self.on(lambda model: _compile_layers(twin(model))), compiled=True),
        }

    def exact(self, model: Any, sequences: list[Tensor], x: Inputs) -> Tensor:
        return self.run(with_eager_attention(model), sequences, [keep[self.checked] for keep in x.keeps])


def _compile_layers(model: Any) -> Any:
    for module in model.modules():
        if type(module).__name__ in ("BertLayer", "T5Block"):
            module.forward = functools.partial(compiled(type(module).forward), module)
    return model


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

    def run(self, model: Any, sequences: list[Tensor], keeps: list[Tensor]) -> Tensor:
        return model(inputs_embeds=sequences[0], attention_mask=keeps[0]).last_hidden_state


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
