"""Greedy generation from a Llama."""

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
from fusedformer.benchmarks.workloads.llama import Llama
from fusedformer.benchmarks.workloads.packing import Packing, compiled_and_graphed
from fusedformer.benchmarks.workloads.static_llama import Attend, StaticLlama, folded_step, varlen_step
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, twin
from fusedformer.models import CausalLM

CHECKED = slice(-2, None)  # the sequences whose tokens are judged


@dataclass(frozen=True, kw_only=True)
class Generate(Llama):
    """`ff.models.CausalLM` on prompts of one length. One new token gives the time to the first."""

    batch: int = 1
    length: int = 512
    new: int = 128

    ragged: ClassVar[bool] = False
    sets: ClassVar[int] = 1  # The weights alone overflow the L2 cache, so inputs need not rotate.
    size_class: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train:
            raise ValueError("generation does not train")

    @property
    def positions(self) -> int:
        return self.length + self.new

    @property
    def shape(self) -> str:
        return f"new{self.new} {super().shape}"

    def small(self) -> Self:
        return replace(super().small(), batch=min(self.batch, 2), length=24, new=min(self.new, 3))

    @property
    def varies(self) -> bool:
        return self.ragged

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

        peers = {"default": super().peers()["default"]}
        for name, step in ("varlen", varlen_step), ("folded", folded_step):
            graphed = f"{name}-compile-graphs"  # Without its graph, this code only waits for the host.
            peers[graphed] = compiled_and_graphed(name, functools.partial(by_hand, step))[graphed]
        return peers | {"static-compile": self.static_compile(twin)}

    def static_compile(self, convert: Callable[[Any], Any]) -> Provider:
        """`generate` on `convert(model)` as transformers advises: a static cache, and each step a compiled graph."""

        @functools.cache
        def prepare(model: Any) -> tuple[Any, Any, dict[str, Any]]:
            from transformers import CompileConfig, StaticCache

            from fusedformer.huggingface.decoder import cache_name

            config = CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
            compat.compile_on_every_device(config)
            compat.allow_recompiles()
            cache = StaticCache(model.config, self.positions)
            return convert(model), cache, {cache_name(model): cache, "compile_config": config}

        def forward(x: Inputs) -> Tensor:
            model, cache, options = prepare(x.model)
            cache.reset()  # A new cache would have other addresses, for which the graph would be recorded again.
            return self.stock(model, x, **options)

        return Provider(forward, compiled=True)
