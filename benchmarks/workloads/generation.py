"""Greedy generation from a Llama with random weights. The defaults are the shape of Llama 3.2 1B."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Work, compiled, twin
from fusedformer.models import CausalLM

CHECKED = slice(-2, None)  # the sequences whose tokens are judged


def _block(
    x: Tensor, weights: list[Tensor], cache: Tensor, where: tuple[Tensor, ...], heads: int, eps: float
) -> Tensor:
    """One layer on [batch, length, width], with a static `cache` [2, batch, KV heads, capacity, dim]."""
    norm, qkv, out, second_norm, gate_up, down = weights
    slots, cos, sin, mask = where
    _, batch, groups, _, dim = cache.shape
    projected = F.linear(F.rms_norm(x, norm.shape, norm, eps), qkv).unflatten(2, (-1, dim)).transpose(1, 2)
    q, k, v = projected.split([heads, groups, groups], 1)
    q, k = (t * cos + torch.cat([-t[..., dim // 2 :], t[..., : dim // 2]], -1) * sin for t in (q, k))
    cache[:, :, :, slots] = torch.stack([k, v])
    if x.size(1) > 1:
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    else:  # a KV head's query heads as the rows of one query, so that the cache is read once
        attended = F.scaled_dot_product_attention(q.reshape(batch, groups, -1, dim), cache[0], cache[1], mask)
    x = x + F.linear(attended.reshape(batch, x.size(1), -1), out)
    gate, up = F.linear(F.rms_norm(x, norm.shape, second_norm, eps), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


class StaticLlama:
    """Llama written for speed in PyTorch: joined projections, a static cache, compiled layers and no host sync."""

    def __init__(self, model: Any) -> None:
        self.model, self.layers = model, []
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
            gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            first = [layer.input_layernorm.weight, qkv, attention.o_proj.weight]
            self.layers.append([*first, layer.post_attention_layernorm.weight, gate_up, mlp.down_proj.weight])

    def generate(self, tokens: Tensor, new: int) -> Tensor:
        config, body, (batch, length) = self.model.config, self.model.model, tokens.shape
        slots = torch.arange(-(-(length + new) // 16) * 16, device=tokens.device)  # SDPA copies an unaligned mask
        zero = body.norm.weight.new_zeros(())
        cos, sin = (table[0] for table in body.rotary_emb(zero, slots[None]))
        visible = torch.where(slots <= slots[:, None], zero, -torch.inf)
        shape = (2, batch, config.num_key_value_heads, len(slots), config.head_dim)
        caches, chosen, first = [zero.new_zeros(shape) for _ in self.layers], [], 0
        for last in range(length, length + new):
            where = slots[first:last].clone(), cos[first:last], sin[first:last], visible[None, None, last - 1 : last]
            x = body.embed_tokens(tokens)
            for weights, cache in zip(self.layers, caches, strict=True):
                x = compiled(_block)(x, weights, cache, where, config.num_attention_heads, config.rms_norm_eps)
            x = F.rms_norm(x[:, -1:], body.norm.weight.shape, body.norm.weight, config.rms_norm_eps)
            tokens, first = self.model.lm_head(x).argmax(-1), last
            chosen.append(tokens)
        return torch.cat(chosen, 1)


@dataclass(frozen=True, kw_only=True)
class Generate(Work):
    """`ff.models.CausalLM` on prompts of one length. One new token gives the time to the first."""

    batch: int = 1
    length: int = 512
    new: int = 128
    layers: int = 16
    width: int = 2048
    heads: int = 32
    kv_heads: int = 8
    hidden: int = 8192
    vocabulary: int = 128256

    ragged: ClassVar[bool] = False
    sets: ClassVar[int] = 1  # The weights alone overflow the L2 cache, so inputs need not rotate.
    size_class: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train or self.dropout:
            raise ValueError("generation neither trains nor drops out")
        if self.width % self.heads or self.heads % self.kv_heads:
            raise ValueError(f"heads must divide the width {self.width}, and kv_heads the heads")

    @property
    def shape(self) -> str:
        model = f"{self.layers}x{self.width}/{self.hidden} h{self.heads}/{self.kv_heads}"
        return f"new{self.new} b{self.batch} L{self.length} {model}"

    def small(self) -> Self:
        sizes: dict[str, Any] = {"layers": 2, "width": 64, "heads": 2, "kv_heads": 1, "hidden": 128, "vocabulary": 512}
        return replace(self, batch=min(self.batch, 2), length=24, new=min(self.new, 3), **sizes)

    def weights(self, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            max_position_embeddings=self.length + self.new,
            initializer_range=self.width**-0.5,
            tie_word_embeddings=True,
            eos_token_id=None,
        )
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=self.torch_dtype).eval().requires_grad_(False)

    def inputs(self, device: torch.device, weights: Any) -> Inputs:
        lengths = (
            masks.ragged_lengths(self.batch, self.length) if self.ragged else torch.full([self.batch], self.length)
        )
        keep = (torch.arange(self.length, 0, -1) <= lengths[:, None]).long()  # the padding is on the left
        tokens = torch.randint(self.vocabulary, keep.shape)
        return Inputs(model=weights, tokens=tokens.to(device), keep=keep.to(device), real=lengths.sum().item())

    def cost(self, x: Inputs) -> Cost:
        """New tokens count, or the prompts' when there is only one."""
        layers = sum(parameter.numel() for parameter in x.model.model.layers.parameters())
        head, new = self.vocabulary * self.width, self.batch * self.new
        flops = 2 * layers * (x.real + new - self.batch) + 2 * head * new
        return Cost(new if self.new > 1 else x.real, flops, (layers + head) * self.torch_dtype.itemsize * self.new)

    def stock(self, model: Any, x: Inputs) -> Tensor:
        options = {"max_new_tokens": self.new, "do_sample": False, "pad_token_id": 0}
        return model.generate(x.tokens, attention_mask=x.keep, **options)[:, self.length :]

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        ours = functools.cache(CausalLM.from_transformers)
        return lambda x: ours(x.model).generate(x.tokens, self.new)[:, self.length :]

    def peers(self) -> dict[str, Provider]:
        static = functools.cache(StaticLlama)
        return {
            "default": Provider(lambda x: self.stock(x.model, x)),
            "compile-graphs": Provider(
                lambda x: static(x.model).generate(x.tokens, self.new), compiled=True, graphed=True
            ),
        }

    def excerpt(self, x: Inputs, results: list[Tensor]) -> list[Tensor]:
        """Each chosen token's logit over the largest, in one uncached pass. Rounding may break a near tie."""
        chosen = results[0][CHECKED]
        tokens, keep = (
            torch.cat([x.tokens[CHECKED], chosen[:, :-1]], 1),
            F.pad(x.keep[CHECKED], (0, self.new - 1), value=1),
        )
        positions = (keep.cumsum(1) - 1).clamp(min=0)
        logits = x.model(tokens, keep, positions, use_cache=False, logits_to_keep=self.new).logits.float()
        return [logits.gather(2, chosen[..., None]).squeeze(2) / logits.amax(2)]

    def reference(self, x: Inputs) -> list[Tensor]:
        return [torch.ones(len(x.tokens[CHECKED]), self.new, device=x.tokens.device)]


@dataclass(frozen=True, kw_only=True)
class FusedGenerate(Generate):
    """The Hugging Face model itself, fused, on left-padded prompts."""

    ragged: ClassVar[bool] = True

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        fused = functools.cache(lambda model: ff.fuse(twin(model)))
        return lambda x: self.stock(fused(x.model), x)

    def peers(self) -> dict[str, Provider]:
        return {"default": super().peers()["default"]}
