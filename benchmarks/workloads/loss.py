"""A language model's head with its cross-entropy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Unsupported, Work, compiled, optional

IGNORED = -100
_LARGE_CHUNK = 2048  # rows


def _stock_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """As transformers computes it."""
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def _pytorch_loss(x: Tensor, weight: Tensor, labels: Tensor, **chunking: Any) -> Tensor:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise Unsupported("needs a newer PyTorch")
    return F.linear_cross_entropy(x, weight, labels, options=torch.nn.LinearCrossEntropyOptions(**chunking))


def _liger_loss(x: Tensor, weight: Tensor, labels: Tensor, **chunking: Any) -> Tensor:
    liger = optional("liger_kernel.transformers.functional", x.device)
    return liger.liger_fused_linear_cross_entropy(x, weight, labels, **chunking)


def compiled_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return compiled(_stock_loss)(x, weight, labels)


def _large_liger_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Liger's chunk has `chunk_mem_const * tokens * width / vocabulary` rows, rounded up to a power of two."""
    return _liger_loss(x, weight, labels, chunk_mem_const=max(_LARGE_CHUNK * len(weight) // x.numel(), 1))


def _on_labelled_rows(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What a user can write to spare any loss its ignored labels. Like ours, it waits for the GPU once."""

    def select(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        (rows,) = (labels != IGNORED).nonzero(as_tuple=True)
        return loss(x.index_select(0, rows), weight, labels[rows])

    return select


@dataclass(frozen=True, kw_only=True)
class Loss(Work):
    tokens: int = 16384
    width: int = 2048
    vocabulary: int = 128256
    ignored: float = 0.0  # the share of the labels
    train: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout or not 0 <= self.ignored < 1:
            raise ValueError(f"the loss has no dropout, and ignored must be in [0, 1), got {self.ignored}")

    @property
    def shape(self) -> str:
        return f"t{self.tokens} {self.width}/{self.vocabulary} ignored{self.ignored:g}"

    def small(self) -> Self:
        return replace(self, tokens=160, width=64, vocabulary=300)

    def weights(self, device: torch.device) -> Tensor:
        return self.randn(device, self.vocabulary, self.width, std=self.width**-0.5)

    def inputs(self, device: torch.device, weights: Tensor) -> Inputs:
        labels = torch.randint(self.vocabulary, [self.tokens])
        labels[torch.randperm(self.tokens)[: int(self.tokens * self.ignored)]] = IGNORED
        leaves = [self.randn(device, self.tokens, self.width), weights]
        return Inputs(leaves=leaves, labels=labels.to(device), upstream=torch.ones((), device=device))

    def cost(self, x: Inputs) -> Cost:
        labelled = self.tokens - int(self.tokens * self.ignored)
        return Cost(self.tokens, (6 if self.train else 2) * labelled * self.width * self.vocabulary)

    def calling(self, function: Callable[..., Tensor], **options: Any) -> Callable[[Inputs], Tensor]:
        return lambda x: function(*x.leaves, x.labels, **options).float()

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        return self.calling(ff.linear_cross_entropy)

    def peers(self) -> dict[str, Provider]:
        """Both chunked peers default to a few hundred rows, which saves memory. Each also runs with 2,048."""
        large = {"batch_chunk_size": _LARGE_CHUNK, "chunking_method": None}
        peers = {
            "default": Provider(self.calling(_stock_loss), bulky=True),
            "compile": Provider(self.calling(compiled_loss), compiled=True, bulky=True),
            "pytorch": Provider(self.calling(_pytorch_loss)),
            "pytorch-large": Provider(self.calling(_pytorch_loss, **large)),
            "liger": Provider(self.calling(_liger_loss)),
            "liger-large": Provider(self.calling(_large_liger_loss)),
        }
        labelled = {
            "labelled-compile": Provider(self.calling(_on_labelled_rows(compiled_loss)), compiled=True, bulky=True),
            "labelled-liger": Provider(self.calling(_on_labelled_rows(_large_liger_loss))),
        }
        return peers | labelled if self.ignored else peers

    def reference(self, x: Inputs) -> list[Tensor]:
        hidden, weight = leaves = [leaf.detach().to(self.exact_dtype).requires_grad_(self.train) for leaf in x.leaves]
        count, total = (x.labels != IGNORED).sum(), hidden.new_zeros(())
        for rows, labels in zip(hidden.split(2048), x.labels.split(2048), strict=True):
            part = F.cross_entropy(F.linear(rows, weight), labels, reduction="sum") / count
            total += part.detach()
            if self.train:
                part.backward()
        return [total, *(leaf.grad for leaf in leaves if leaf.grad is not None)]
