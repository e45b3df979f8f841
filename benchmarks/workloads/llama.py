"""What generation and fine-tuning share: a Hugging Face Llama with random weights, and batches of random tokens."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from fusedformer.benchmarks.workloads.work import Inputs, Work


@dataclass(frozen=True, kw_only=True)
class Llama(Work):
    """The defaults are the shape of Llama 3.2 1B."""

    batch: int
    length: int
    layers: int = 16
    width: int = 2048
    heads: int = 32
    kv_heads: int = 8
    hidden: int = 8192
    vocabulary: int = 128256

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout:
            raise ValueError("Llama has no dropout")
        if self.width % self.heads or self.heads % self.kv_heads:
            raise ValueError(f"heads must divide the width {self.width}, and kv_heads the heads")

    @abstractmethod
    def with_lengths(self, x: Inputs, typical: bool) -> Inputs:
        """Add the masks and whatever else follows from the lengths of `x.tokens`, which this draws."""

    @property
    def positions(self) -> int:
        return self.length

    @property
    def shape(self) -> str:
        return f"b{self.batch} L{self.length} {self.layers}x{self.width}/{self.hidden} h{self.heads}/{self.kv_heads}"

    def small(self) -> Self:
        sizes: dict[str, Any] = {"layers": 2, "width": 64, "heads": 2, "kv_heads": 1, "hidden": 128, "vocabulary": 512}
        return replace(self, batch=min(self.batch, 3), length=48, **sizes)

    def weights(self, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            max_position_embeddings=self.positions,
            initializer_range=self.width**-0.5,
            tie_word_embeddings=True,
            eos_token_id=None,
            use_cache=not self.train,
        )
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.torch_dtype)
        return model.train(self.train).requires_grad_(self.train)

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        tokens = torch.randint(self.vocabulary, (self.batch, self.length))
        return self.with_lengths(Inputs(model=weights, tokens=tokens.to(device)), typical=True)

    def redrawn(self, x: Inputs) -> Inputs:
        return self.with_lengths(x, typical=False)
