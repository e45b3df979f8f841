"""A language model's head with its cross-entropy, alone and at the end of a fine-tuning step."""

import copy
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.operators import varlen_attention
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Unsupported, Work, compiled, optional, twin

IGNORED = -100
_LARGE_CHUNK = 2048  # rows
_LLAMA = "transformers.models.llama.modeling_llama"


def _liger(x: Tensor) -> Any:
    optional("liger_kernel.transformers.functional", x.device)
    return optional("liger_kernel.transformers", x.device)


def _stock_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """As transformers computes it."""
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def _pytorch_loss(x: Tensor, weight: Tensor, labels: Tensor, **chunking: Any) -> Tensor:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise Unsupported("needs a newer PyTorch")
    return F.linear_cross_entropy(x, weight, labels, options=torch.nn.LinearCrossEntropyOptions(**chunking))


def _liger_loss(x: Tensor, weight: Tensor, labels: Tensor, **chunking: Any) -> Tensor:
    return _liger(x).functional.liger_fused_linear_cross_entropy(x, weight, labels, **chunking)


def _compiled_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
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
            "compile": Provider(self.calling(_compiled_loss), compiled=True, bulky=True),
            "pytorch": Provider(self.calling(_pytorch_loss)),
            "pytorch-large": Provider(self.calling(_pytorch_loss, **large)),
            "liger": Provider(self.calling(_liger_loss)),
            "liger-large": Provider(self.calling(_large_liger_loss)),
        }
        labelled = {
            "labelled-compile": Provider(self.calling(_on_labelled_rows(_compiled_loss)), compiled=True, bulky=True),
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


@dataclass(frozen=True, kw_only=True)
class FineTune(Work):
    """A step of Llama 1.2B on ragged examples, the first half of each being its prompt.

    Every provider checkpoints its layers, as the padded ones must to fit in 80 GB.
    """

    batch: int = 16
    length: int = 2048
    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    lora: int = 0  # the rank of an adapter on every Linear of the layers; 0 trains all weights
    train: bool = True

    slack: ClassVar[float] = 3
    size_class: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout or not self.train:
            raise ValueError("fine-tuning trains, with no dropout")

    @property
    def shape(self) -> str:
        trained = f"lora{self.lora}" if self.lora else "full"
        sizes = f"{self.layers}x{self.width}/{self.hidden} h{self.heads}/{self.kv_heads} v{self.vocabulary}"
        return f"{trained} b{self.batch} L{self.length} {sizes}"

    def small(self) -> Self:
        return replace(self, batch=3, length=48, layers=2, width=64, hidden=128, heads=2, kv_heads=1, vocabulary=300)

    def weights(self, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        sizes = {"hidden_size": self.width, "intermediate_size": self.hidden, "num_hidden_layers": self.layers}
        sizes |= {"num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        sizes |= {"vocab_size": self.vocabulary, "max_position_embeddings": self.length}
        with device:
            config = LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)
            model = AutoModelForCausalLM.from_config(config, dtype=self.torch_dtype).train()
            model.gradient_checkpointing_enable({"use_reentrant": False})
            if self.lora:  # The adapters go in in place. With their usual zeros, half the gradients would vanish.
                import peft

                adapters = peft.LoraConfig(r=self.lora, target_modules="all-linear", init_lora_weights=False)
                peft.get_peft_model(model, adapters)
        return model

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        """`padded` and `packed` are the same examples, as the usual collator and the flattening one give them."""
        lengths = masks.ragged_lengths(self.batch, self.length)
        tokens, positions = torch.randint(self.vocabulary, (self.batch, self.length)), torch.arange(self.length)
        real = positions < lengths[:, None]
        labels = tokens.masked_fill(~real | (positions < lengths[:, None] // 2), IGNORED)
        padded = {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}
        packed = {"input_ids": tokens, "position_ids": positions.expand_as(tokens), "labels": labels}
        packed = {name: x[real][None] for name, x in packed.items()}
        packed["cu_seq_lens_q"] = F.pad(lengths.cumsum(0), (1, 0)).int()
        x = Inputs(model=weights, lengths=lengths, upstream=torch.ones((), device=device))
        x.padded, x.packed = ({name: t.to(device) for name, t in batch.items()} for batch in (padded, packed))
        x.packed["max_length_q"] = self.length
        x.leaves = [parameter for parameter in weights.parameters() if parameter.requires_grad]
        return x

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
            "compile": Provider(_compiled_step("padded"), compiled=True, bulky=True),
            "liger": Provider(_liger_step("padded"), _liger_rotary),
            "packed-compile": Provider(_compiled_step("packed"), compiled=True),
            "packed-liger": Provider(_liger_step("packed"), _liger_rotary),
        }

    def excerpt(self, x: Inputs, results: list[Tensor]) -> list[Tensor]:
        """The loss, and the gradients of the first two and the last two weights that train."""
        return [*results[:3], *results[-2:]]

    def reference(self, x: Inputs) -> list[Tensor]:
        model = copy.deepcopy(x.model).to(self.exact_dtype).eval()
        model.set_attn_implementation("eager")
        leaves = self.excerpt(x, [x.upstream, *(p for p in model.parameters() if p.requires_grad)])[1:]
        total, count = x.upstream.new_zeros((), dtype=self.exact_dtype), (x.padded["labels"] != IGNORED).sum()
        sums = [total, *map(torch.zeros_like, leaves)]
        for tokens, labels, length in zip(x.padded["input_ids"], x.padded["labels"], x.lengths, strict=True):
            loss = (
                F.cross_entropy(model(tokens[None, :length]).logits[0, :-1], labels[1:length], reduction="sum") / count
            )
            for whole, part in zip(sums, [loss.detach(), *torch.autograd.grad(loss, leaves)], strict=True):
                whole += part
        return sums


def _packed_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **keywords: Any) -> tuple[Tensor, None]:
    """FlashAttention-2 as PyTorch ships it, which is what "flash_attention_2" runs on a padding-free batch."""
    starts, longest = keywords["cu_seq_lens_q"], keywords["max_length_q"]
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return varlen_attention(q, k, v, starts, starts, (longest, longest), causal=True)[None], None


def _twin_for(model: Any, batch: str) -> Any:
    from transformers import AttentionInterface

    model = twin(model)
    if batch == "packed":
        AttentionInterface.register("benchmark_varlen", _packed_attention)
        model.set_attn_implementation("benchmark_varlen")
    return model


def _compiled_step(batch: str) -> Callable[[Inputs], Tensor]:
    """Each layer is compiled, and so is the head with its loss."""

    @functools.cache
    def convert(model: Any) -> Any:
        model = _twin_for(model, batch)
        for layer in model.model.layers:
            layer.forward = functools.partial(compiled(type(layer).forward), layer)
        return model

    def step(x: Inputs) -> Tensor:
        model, inputs = convert(x.model), dict(getattr(x, batch))
        labels = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED).flatten()
        hidden = model.model(**inputs).last_hidden_state.flatten(0, 1)
        return _compiled_loss(hidden, model.lm_head.weight, labels)

    return step


def _liger_step(batch: str) -> Callable[[Inputs], Tensor]:
    @functools.cache
    def convert(model: Any) -> Any:
        liger, model = _liger(model.lm_head.weight), _twin_for(model, batch)
        with mock.patch.dict(vars(importlib.import_module(_LLAMA))):  # The other providers need the stock module.
            liger.apply_liger_kernel_to_llama(model=model)
        return model

    return lambda x: convert(x.model)(**getattr(x, batch)).loss


def _liger_rotary() -> Any:
    """The one part of Liger's patch that is not on the model itself."""

    def rotate(q: Tensor, *others: Any, **keywords: Any) -> Any:
        return _liger(q).liger_rotary_pos_emb(q, *others, **keywords)

    return mock.patch(f"{_LLAMA}.apply_rotary_pos_emb", rotate)
