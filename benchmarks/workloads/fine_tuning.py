"""A step of supervised fine-tuning: Llama's forward and backward passes, with its head and cross-entropy."""

import copy
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.huggingface_packed import attending_with, compiled_twin
from fusedformer.benchmarks.workloads.llama import Llama
from fusedformer.benchmarks.workloads.loss import IGNORED, compiled_loss
from fusedformer.benchmarks.workloads.packing import Packing
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, optional, twin, varying

_LIGER, _LLAMA = "liger_kernel.transformers", "transformers.models.llama.modeling_llama"


@dataclass(frozen=True, kw_only=True)
class FineTune(Llama):
    """Ragged examples, the first half of each being its prompt.

    Every provider checkpoints its layers, as the padded ones must to fit in 80 GB.
    """

    batch: int = 16
    length: int = 2048
    lora: int = 0  # the rank of an adapter on every Linear of the layers; 0 trains all weights
    train: bool = True

    slack: ClassVar[float] = 7  # With weights in bf16, the stock model's gradients are off by 7% after 16 layers.
    size_class: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train or self.length < 2:
            raise ValueError("fine-tuning trains, on examples of at least two tokens")

    @property
    def shape(self) -> str:
        return f"{f'lora{self.lora}' if self.lora else 'full'} {super().shape} v{self.vocabulary}"

    @property
    def varies(self) -> bool:
        return True

    def weights(self, device: torch.device) -> Any:
        model = super().weights(device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.lora:  # The adapters go in in place. With their usual zeros, half the gradients would vanish.
            import peft

            adapters = peft.LoraConfig(r=self.lora, target_modules="all-linear", init_lora_weights=False)
            peft.get_peft_model(model, adapters)
        return model

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        leaves = [parameter for parameter in weights.parameters() if parameter.requires_grad]
        return super().inputs(device, weights).changed(leaves=leaves, upstream=torch.ones((), device=device))

    def with_lengths(self, x: Inputs, typical: bool) -> Inputs:
        """`padded` and `packed` are the same examples, as the usual collator and the flattening one give them."""
        lengths = masks.ragged_lengths(self.batch, self.length, typical)
        ends, positions = lengths.to(x.tokens.device)[:, None], torch.arange(self.length, device=x.tokens.device)
        real = positions < ends
        labels, packing = x.tokens.masked_fill(~real | (positions < ends // 2), IGNORED), Packing.of(real)
        padded = {"input_ids": x.tokens, "attention_mask": real.long(), "labels": labels}
        rows = {"input_ids": x.tokens, "position_ids": positions.expand_as(real), "labels": labels}
        packed = {name: packing.pack(row)[None] for name, row in rows.items()}
        boundaries = {"cu_seq_lens_q": packing.starts, "max_length_q": self.length}
        targets = {"padded": _targets(labels), "packed": _targets(packed["labels"])}
        return x.changed(lengths=lengths, padded=padded, packed=packed | boundaries, targets=targets)

    def cost(self, x: Inputs) -> Cost:
        """A checkpoint's second forward is not work that must be done."""
        lengths, products = x.lengths.double(), 4 if self.lora else 6
        tokens, labelled = lengths.sum().item(), (lengths - lengths // 2).sum().item()
        weights = sum(weight.numel() for weight in x.model.model.layers.parameters() if weight.dim() == 2)
        scores = (lengths * (lengths + 1) / 2).sum().item() * self.layers * self.width
        return Cost(tokens, products * (tokens * weights + labelled * self.width * self.vocabulary) + 14 * scores)

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        fused = functools.cache(lambda model: ff.fuse(twin(model), drop_padding=True, fuse_loss=True))
        return lambda x: fused(x.model)(**x.padded).loss

    def peers(self) -> dict[str, Provider]:
        return {
            "default": Provider(lambda x: x.model(**x.padded).loss, bulky=True),
            "compile": Provider(_compiled_step("padded"), compiled=True),
            "liger": Provider(_liger_step("padded"), _liger_rotary),
            "packed-compile": Provider(_compiled_step("packed"), compiled=True),
            "packed-compile-graphs": Provider(_compiled_step("packed"), compiled=True, graphed=True),
            "packed-liger": Provider(_liger_step("packed"), _liger_rotary),
        }

    def checked(self, model: Any, values: list[Tensor]) -> list[Tensor]:
        """Of one value for each weight that trains, those of the first layer, of the last, and of no layer."""
        names = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
        inner = tuple(f"model.layers.{index}." for index in range(1, self.layers - 1))
        return [value for name, value in zip(names, values, strict=True) if not name.startswith(inner)]

    def excerpt(self, x: Inputs, results: list[Tensor]) -> list[Tensor]:
        return [results[0], *self.checked(x.model, results[1:])]

    def reference(self, x: Inputs) -> list[Tensor]:
        """One example at a time, without its padding."""
        model = attending_with("eager", copy.deepcopy(x.model).to(self.exact_dtype))
        leaves = self.checked(model, [parameter for parameter in model.parameters() if parameter.requires_grad])
        total, count = x.upstream.new_zeros((), dtype=self.exact_dtype), (x.padded["labels"] != IGNORED).sum()
        for tokens, labels, length in zip(x.tokens, x.padded["labels"], x.lengths, strict=True):
            logits = model(tokens[None, :length]).logits[0, :-1]
            loss = F.cross_entropy(logits, labels[1:length], reduction="sum") / count
            loss.backward(inputs=leaves)
            total += loss.detach()
        return [total, *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def _targets(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens of the flattened batch that are followed by a label, and those labels."""
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    (rows,) = (following != IGNORED).nonzero(as_tuple=True)
    return rows, varying(following[rows])


def _compiled_step(batch: str) -> Callable[[Inputs], Tensor]:
    """Each layer is compiled. So is the head with its loss, which is told the labelled tokens and takes only those."""
    convert = functools.cache(lambda model: compiled_twin(model, "varlen" if batch == "packed" else ""))

    def step(x: Inputs) -> Tensor:
        model, (rows, labels) = convert(x.model), x.targets[batch]
        inputs = {name: value for name, value in getattr(x, batch).items() if name != "labels"}
        hidden = model.model(**inputs).last_hidden_state.flatten(0, 1).index_select(0, rows)
        return compiled_loss(varying(hidden), model.lm_head.weight, labels)

    return step


def _liger_step(batch: str) -> Callable[[Inputs], Tensor]:
    @functools.cache
    def convert(model: Any) -> Any:
        liger = optional(_LIGER, model.device)
        model = attending_with("varlen", model) if batch == "packed" else twin(model)
        with mock.patch.dict(vars(importlib.import_module(_LLAMA))):  # The other providers need the stock module.
            liger.apply_liger_kernel_to_llama(model=model)
        return model

    return lambda x: convert(x.model)(**getattr(x, batch)).loss


def _liger_rotary() -> Any:
    """The one part of Liger's patch that is not on the model itself."""

    def rotate(q: Tensor, *others: Any, **keywords: Any) -> Any:
        return optional(_LIGER, q.device).liger_rotary_pos_emb(q, *others, **keywords)

    return mock.patch(f"{_LLAMA}.apply_rotary_pos_emb", rotate)
