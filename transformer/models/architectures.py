"""The three models. `padding` is always a bool [batch, length], True at padding, wherever in a row that stands.

Padding is dropped on entry: positions count real tokens only, and the results hold zeros in its place.
"""

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.graphs.store import releasing
from fusedformer.kernels.loss.api import head_loss, operand_dtype
from fusedformer.kernels.loss.problem import Head, Options, sum_dtype
from fusedformer.kernels.runtime.arguments import autocast_dtype, check_device, check_integers, check_shape
from fusedformer.layer.plain import has_global_hooks, is_plain, is_quantized
from fusedformer.layer.weights import LINEARS, project, weight_and_bias

from .blocks import Stack
from .cache import SpareWorkspace
from .config import Config, as_count
from .generate import Generation
from .layout import Batch, Layout, check_padding, check_tokens
from .prompts import Prompts, Tokens

_IGNORED = -100  # the label that takes no part in a loss


class Model(nn.Module):
    """The token embedding, and the checks on what goes into it."""

    def __init__(self, config: Config, scaled: bool = False) -> None:
        super().__init__()
        self.config = config
        self.scaled = scaled or config.positions == "sinusoidal"  # waves of height 1 would drown small embeddings
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embedding.weight, std=config.d_model**-0.5 if self.scaled else 0.02)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) * self.config.d_model**0.5 if self.scaled else self.embedding(tokens)

    def _batch(
        self, x: Tensor, padding: Tensor | None, name: str = "tokens", padding_name: str = "padding", labels: Any = None
    ) -> Batch:
        """With `labels`, each of the batch's tokens is a pair of an id and its label."""
        if name != "embeddings":
            check_tokens(name, x)
        check_padding(padding_name, padding, x)
        self._check_length(name, x.shape[1])
        if not self.embedding.weight.is_meta:  # offloaded weights are
            check_device(name, x, self.embedding.weight.device)
        if labels is not None:
            check_integers("labels", labels)
            check_shape("labels", labels, x.shape)
            check_device("labels", labels, x.device)
            x = torch.stack([x.long(), labels.long()], -1)
        return Batch(x, padding)

    def _check_length(self, name: str, length: int) -> None:
        if self.config.positions == "learned" and length > self.config.max_length:
            raise ValueError(f"{name} may be at most max_length={self.config.max_length} long, got {length}")


class Encoder(Model):
    """Every token sees its whole sequence."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.encoder = Stack(config, config.num_layers, causal=False)

    def forward(self, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
        """Ids [batch, length], or ready embeddings [batch, length, d_model], to hidden states of the latter shape."""
        ready = isinstance(tokens, Tensor) and tokens.is_floating_point()
        if ready and (tokens.dim() != 3 or tokens.shape[2] != self.config.d_model):
            raise ValueError(f"embeddings must be [batch, length, {self.config.d_model}], got {list(tokens.shape)}")
        batch = self._batch(tokens, padding, "embeddings" if ready else "tokens")
        return batch.restore(self.encoder(batch.x if ready else self.embed(batch.x), batch.layout))


class LanguageModel(Model):
    """A causal decoder with a head, and the workspace of its last generation on a GPU."""

    def __init__(self, config: Config, cross: bool) -> None:
        super().__init__(config, scaled=cross)
        self.decoder = Stack(config, config.num_layers, causal=True, cross=cross)
        self.head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight
        self.workspace = SpareWorkspace()

    def release_cache(self) -> None:
        """Free the KV cache and CUDA graphs that `generate` keeps for its next call."""
        self.workspace.release()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return super()._apply(releasing(fn, self.release_cache), recurse)  # `to`, `cpu` and `half` come through here

    def _decode(self, batch: Batch, label_smoothing: float, *context: Any) -> Tensor:
        """The logits or, for a batch with labels, the loss. `context` goes to the decoder."""
        has_labels = batch.x.dim() == 3
        hidden = self.decoder(self.embed(batch.x[..., 0] if has_labels else batch.x), batch.layout, *context)
        if not has_labels:
            return batch.restore(project(self.head, hidden))
        x, targets = hidden.flatten(0, 1), _next_labels(batch.x[..., 1], batch.layout).flatten()
        if is_plain(self.head, LINEARS) and not (is_quantized(self.head) or has_global_hooks()):
            options = Options(operand_dtype(x, autocast_dtype(x)), _IGNORED, label_smoothing)
            return head_loss(x, Head(*weight_and_bias(self.head)), targets, options, "mean")
        logits = self.head(hidden).flatten(0, 1)
        return F.cross_entropy(logits.to(sum_dtype(logits.dtype)), targets, label_smoothing=label_smoothing)


def _next_labels(labels: Tensor, layout: Layout) -> Tensor:
    """For each token, the label of the next one in its own sequence."""
    if layout.cu_seqlens is not None:  # A bucket's spare tokens follow the last sequence.
        is_spare = torch.arange(labels.shape[1], device=labels.device) >= layout.cu_seqlens[-1]
        labels = labels.masked_fill(is_spare | (layout.positions == 0), _IGNORED)
    return F.pad(labels, (0, 1), value=_IGNORED)[:, 1:]


class CausalLM(LanguageModel):
    """A decoder-only language model, such as GPT-2 or Llama."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, cross=False)

    def forward(
        self,
        tokens: Tensor,
        padding: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Ids [batch, length] to the logits of each next token, [batch, length, vocab_size].

        With `labels`, which as a rule are the tokens themselves, it returns the mean cross-entropy in float32 instead.
        Each token is held to the label of the next real one, unless that is -100.
        """
        return self._decode(self._batch(tokens, padding, labels=labels), label_smoothing)

    def generate(self, tokens: Tokens, max_new_tokens: int = 20, *, padding: Tensor | None = None, **how: Any) -> Any:
        """The prompts followed by their continuations. Never applies dropout.

        A [batch, length] tensor gives one in which the continuations start at column `length`, and a sequence that
        stops early repeats its stop token. A list of sequences gives lists of ints that end at their stop token.

        Keywords:
            temperature: 0, the default, is greedy.
            top_k, top_p: sample among the k likeliest tokens, then among the fewest of those whose share reaches p.
            generator: the source of randomness, on any device. By default PyTorch's.
            stop_tokens: an id or several. By default the config's; `()` never stops early.
            cuda_graphs: False runs eagerly on a GPU too, and keeps nothing for the next call.
        """
        return self._generation(tokens, padding, max_new_tokens, how).result()

    def stream(
        self, tokens: Tokens, max_new_tokens: int = 20, *, padding: Tensor | None = None, **how: Any
    ) -> Iterator[list[int]]:
        """As `generate`, but yields each step's tokens, one for each sequence, as soon as they are chosen."""
        return self._generation(tokens, padding, max_new_tokens, how).steps()

    def _generation(self, tokens: Tokens, padding: Tensor | None, count: int, how: dict[str, Any]) -> Generation:
        return Generation(self, Prompts("tokens", tokens, padding, self.config.vocab_size), None, count, **how)

    @staticmethod
    def from_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> "CausalLM":
        """Load a GPT-2 or Llama checkpoint, in eval mode. `options`, such as `dtype`, go to `transformers`."""
        from .checkpoints import load  # It imports `transformers`, which is optional.

        return load(CausalLM, name_or_folder, **options)

    @staticmethod
    def from_transformers(model: nn.Module) -> "CausalLM":
        """Copy a `GPT2LMHeadModel` or `LlamaForCausalLM`, keeping its device, dtype and mode."""
        from .checkpoints import convert

        return convert(CausalLM, model, copy=True)


class Seq2SeqLM(LanguageModel):
    """An encoder, and a decoder that attends to it. They share one embedding, scaled by sqrt(d_model)."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, cross=True)
        self.encoder = Stack(config, config.num_encoder_layers or config.num_layers, causal=False)

    def forward(
        self,
        source: Tensor,
        target: Tensor,
        source_padding: Tensor | None = None,
        target_padding: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """The logits of the token after each of `target`'s, [batch, target length, vocab_size].

        With `labels`, shaped like `target`, it returns the loss as `CausalLM` does.
        """
        targets, *context = self._encode(source, target, source_padding, target_padding, labels)
        return self._decode(targets, label_smoothing, *context)

    def cross_attention(self, source: Tensor, target: Tensor) -> Tensor:
        """The weights for a batch without padding, [layers, batch, heads, target length, source length]."""
        weights: list[Tensor] = []
        targets, *context = self._encode(source, target, None, None, None)
        self._decode(targets, 0.0, *context, None, weights)
        return torch.stack(weights)

    def _encode(
        self, source: Tensor, target: Tensor, source_padding: Any, target_padding: Any, labels: Tensor | None
    ) -> tuple[Batch, Tensor, Layout]:
        """The target's batch, and the encoder's result with its layout."""
        check_tokens("source", source)
        check_tokens("target", target)
        _check_pairs(len(source), "target", len(target))
        if source_padding is None and target_padding is not None:  # cross-attention pairs packed with packed
            source_padding = torch.zeros_like(source, dtype=torch.bool)
        if target_padding is None and source_padding is not None:
            target_padding = torch.zeros_like(target, dtype=torch.bool)
        sources = self._batch(source, source_padding, "source", "source_padding")
        targets = self._batch(target, target_padding, "target", "target_padding", labels)
        return targets, self.encoder(self.embed(sources.x), sources.layout), sources.layout

    def generate(
        self,
        source: Tokens,
        max_new_tokens: int = 20,
        *,
        start: int | Tokens = 0,
        padding: Tensor | None = None,
        **how: Any,
    ) -> Any:
        """`start` followed by the continuations, with the keywords and results of `CausalLM.generate`.

        `start` is the decoder's first token, or a prompt for each source. `padding` is the source's.
        """
        return self._generation(source, padding, start, max_new_tokens, how).result()

    def stream(
        self,
        source: Tokens,
        max_new_tokens: int = 20,
        *,
        start: int | Tokens = 0,
        padding: Tensor | None = None,
        **how: Any,
    ) -> Iterator[list[int]]:
        """As `generate`, but yields each step's tokens, one for each sequence, as soon as they are chosen."""
        return self._generation(source, padding, start, max_new_tokens, how).steps()

    def _generation(self, source: Tokens, padding: Any, start: Any, count: int, how: dict[str, Any]) -> Generation:
        sources = Prompts("source", source, padding, self.config.vocab_size)
        self._check_length("source", sources.longest)
        if isinstance(start, int) or getattr(start, "ndim", None) == 0:
            token, batch = as_count("start", start, least=0), sources.batch
            start = source.new_full((batch, 1), token) if isinstance(source, Tensor) else [[token]] * batch
        prompts = Prompts("start", start, None, self.config.vocab_size)
        _check_pairs(sources.batch, "start", prompts.batch)
        return Generation(self, prompts, sources, count, **how)


def _check_pairs(sources: int, name: str, count: int) -> None:
    if count != sources:
        raise ValueError(f"{name} must hold one sequence for each of the {sources} in source, got {count}")
