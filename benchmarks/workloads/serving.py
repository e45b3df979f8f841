"""Continuous batching through `generate_batch`, on transformers' own scheduler."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fusedformer.benchmarks.workloads.generation import FusedGenerate
from fusedformer.benchmarks.workloads.huggingface_packed import attending_with
from fusedformer.benchmarks.workloads.work import OURS, Inputs, Provider, Unsupported, optional, twin

EAGER_BATCH_TOKENS = 256  # Eager attention stores a score for each of a batch's queries and each of its keys.


@dataclass(frozen=True, kw_only=True)
class Serve(FusedGenerate):
    """Every provider keeps its manager between calls, as a server does, and has room for all the requests at once."""

    batch: int = 256
    length: int = 1024
    new: int = 256
    page: int = 256
    batch_tokens: int = 8192

    size_class: ClassVar[int] = 3

    @property
    def varies(self) -> bool:
        return False  # The scheduler's batches already do, within one call.

    def small(self) -> Self:
        return replace(super().small(), page=16, batch_tokens=32)

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        x = super().inputs(device, weights)
        x.prompts = [row[real].tolist() for row, real in zip(x.tokens.cpu(), x.keep.cpu().bool(), strict=True)]
        return x

    def serving(self, convert: Callable[[Any], Any], batch_tokens: int | None = None) -> Callable[[Inputs], Tensor]:
        converted = functools.cache(convert)

        def forward(x: Inputs) -> Tensor:
            from transformers import ContinuousBatchingConfig, GenerationConfig

            if x.tokens.is_cpu and not find_spec("psutil"):  # Without it, the manager finds no free memory.
                raise Unsupported("psutil is not installed")
            fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
            pages = sum((len(prompt) + self.new) // self.page + 1 for prompt in x.prompts)
            options = ContinuousBatchingConfig(
                **{"page_size" if "page_size" in fields else "block_size": self.page},
                num_blocks=pages + pages // 4 + 4,  # The scheduler admits no request into the last fifth.
                max_batch_tokens=batch_tokens or self.batch_tokens,
                allow_block_sharing=False,  # Otherwise a call would find the prompts of the last one in the cache.
            )
            config = GenerationConfig(max_new_tokens=self.new, do_sample=False, eos_token_id=-1, pad_token_id=0)
            served = converted(x.model).generate_batch(
                x.prompts, config, options, persistent_manager=True, progress_bar=False
            )
            if errors := [result.error for result in served.values() if result.error] or len(served) < self.batch:
                raise RuntimeError(f"requests failed: {errors}")
            return torch.tensor([result.generated_tokens for result in served.values()], device=x.tokens.device)

        return forward

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        return self.serving(self.fused)

    def peers(self) -> dict[str, Provider]:
        """The stock paged attentions, and all the prompts as one batch with a static cache."""

        def flash(model: Any) -> Any:
            optional("flash_attn", model.device)
            return attending_with("flash_attention_2", model)

        eager = functools.partial(attending_with, "paged|eager")
        peers = super().peers() | {
            "default": Provider(self.serving(twin)),
            "plain": Provider(self.serving(eager, min(self.batch_tokens, EAGER_BATCH_TOKENS))),
            "paged-flash": Provider(self.serving(flash)),
        }
        return {name: peer._replace(bulky=True) for name, peer in peers.items()}

    @contextmanager
    def running(self, provider: Provider) -> Iterator[None]:
        def is_error(record: logging.LogRecord) -> bool:  # A kept manager logs a warning on every call.
            return record.levelno >= logging.ERROR

        logger = logging.getLogger("ContinuousBatchingLogger")
        logger.addFilter(is_error)
        try:
            with super().running(provider):
                yield
        finally:
            logger.removeFilter(is_error)

    def call(self, device: torch.device | str, provider: str = OURS) -> Callable[[], list[Tensor]]:
        """Offline compilation cannot follow the manager into its thread, so `generate` on these sizes stands in."""
        sizes = {field.name: getattr(self, field.name) for field in dataclasses.fields(FusedGenerate)}
        return FusedGenerate(**sizes).call(device, provider)
