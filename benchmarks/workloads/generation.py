"""Greedy generation from a Llama with random weights. The defaults are the shape of Llama 3.2 1B."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks import compat
from fusedformer.benchmarks.workloads import masks
from fusedformer.benchmarks.workloads.packing import Packing, compiled_and_graphed
from fusedformer.benchmarks.workloads.static_llama import Attend, StaticLlama, folded_step, varlen_step
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Work, twin
from fusedformer.models import CausalLM

CHECKED = slice(-2, None)  # the sequences whose tokens are judged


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
        tokens = torch.randint(self.vocabulary, (self.batch, self.length))
        return self.with_lengths(Inputs(model=weights, tokens=tokens.to(device)), typical=True)

    @property
    def varies(self) -> bool:
        return self.ragged

    def redrawn(self, x: Inputs) -> Inputs:
        return self.with_lengths(x, typical=False)

    def with_lengths(self, x: Inputs, typical: bool) -> Inputs:
        batch, length = x.tokens.shape
        lengths = masks.ragged_lengths(batch, length, typical) if self.ragged else torch.full([batch], length)
        real = (torch.arange(length, 0, -1) <= lengths[:, None]).to(x.tokens.device)  # the padding is on the left
        return x.changed(keep=real.long(), paddings=[~real], real=lengths.sum().item())

    def cost(self, x: Inputs) -> Cost:
        """New tokens count, or the prompts' when there is only one."""
        layers = sum(parameter.numel() for parameter in x.model.model.layers.parameters())
        head, new = self.vocabulary * self.width, self.batch * self.new
        flops = 2 * layers * (x.real + new - self.batch) + 2 * head * new
        return Cost(new if self.new > 1 else x.real, flops, (layers + head) * self.torch_dtype.itemsize * self.new)

    def stock(self, model: Any, x: Inputs, **options: Any) -> Tensor:
        options |= {"max_new_tokens": self.new, "do_sample": False, "pad_token_id": 0}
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
    """The Hugging Face model itself, fused with our CUDA graphs, on left-padded prompts."""

    ragged: ClassVar[bool] = True

    def fused(self, model: Any) -> Any:
        return ff.fuse(twin(model), cuda_graphs=True)

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        fused = functools.cache(self.fused)
        return lambda x: self.stock(fused(x.model), x)

    def peers(self) -> dict[str, Provider]:
        static = functools.cache(StaticLlama)

        def by_hand(step: Attend, x: Inputs, packings: list[Packing]) -> Tensor:
            return static(x.model).generate_packed(x.tokens, packings[0], self.new, step)

        peers = {"default": super().peers()["default"], "static-compile": self.static_compile(twin)}
        for name, step in ("varlen", varlen_step), ("folded", folded_step):
            graphed = f"{name}-compile-graphs"  # Without its graph, this code only waits for the host.
            peers[graphed] = compiled_and_graphed(name, functools.partial(by_hand, step))[graphed]
        return peers

    def static_compile(self, convert: Callable[[Any], Any]) -> Provider:
        """`generate` on `convert(model)` as transformers advises: a static cache, and each step a compiled graph."""

        @functools.cache
        def prepare(model: Any) -> tuple[Any, Any, dict[str, Any]]:
            from transformers import CompileConfig, StaticCache

            from fusedformer.huggingface.decoder import cache_name

            config = CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
            compat.compile_on_every_device(config)
            compat.allow_recompiles()
            cache = StaticCache(model.config, self.length + self.new)
            return convert(model), cache, {cache_name(model): cache, "compile_config": config}

        def forward(x: Inputs) -> Tensor:
            model, cache, options = prepare(x.model)
            cache.reset()  # A new cache would have other addresses, for which the graph would be recorded again.
            return self.stock(model, x, **options)

        return Provider(forward, compiled=True)
