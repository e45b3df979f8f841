"""Inference in eight bits. The default and the usual peers stay in bfloat16, and torchao's quantisation joins them."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.benchmarks import compat
from fusedformer.benchmarks.workloads import huggingface_packed, layers
from fusedformer.benchmarks.workloads.generation import FusedGenerate
from fusedformer.benchmarks.workloads.huggingface import Embedder, ModernBert, Qwen3
from fusedformer.benchmarks.workloads.packing import Packing, compiled_and_graphed
from fusedformer.benchmarks.workloads.stacks import Encoder
from fusedformer.benchmarks.workloads.work import OURS, Inputs, Provider, Unsupported, Work, optional, twin


def by_torchao(model: Any, scheme: str) -> Any:
    """Quantise a twin in place, with a scale for each row."""
    device = next(model.parameters()).device
    ao = optional("torchao.quantization", device)
    if scheme == "int8-weights":
        ao.quantize_(model, ao.Int8WeightOnlyConfig(granularity=ao.PerRow(), set_inductor_config=False))
        return model
    if torch.cuda.get_device_capability(device) < (8, 9) or next(model.parameters()).dtype != torch.bfloat16:
        raise Unsupported("needs bfloat16 and FP8 tensor cores")
    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    ao.quantize_(model, config, lambda module, name: isinstance(module, nn.Linear))
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):  # torchao looks for Linears, which this weight is not in.
            holder = nn.Linear(module.embed_dim, 3 * module.embed_dim, bias=False, device="meta")
            holder.weight = module.in_proj_weight
            ao.quantize_(holder, config)
            module.in_proj_weight = holder.weight
    return model


@dataclass(frozen=True, kw_only=True)
class _InEightBits(Work):
    """Stands before the bfloat16 work among a class's bases."""

    needs: ClassVar[str] = "torchao"
    quantized_slack: ClassVar[float] = 4  # An FP8 product is off by about 4%, and a whole encoder by up to 9%.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train or self.dropout:
            raise ValueError("a quantised model neither trains nor drops out")

    @abstractmethod
    def unquantized(self) -> Callable[[Inputs], Tensor]:
        """Our call in bfloat16, which runs as one more provider and is no peer."""

    def providers(self, on_gpu: bool = True) -> dict[str, Provider]:
        providers = super().providers(on_gpu)
        unquantized = providers[OURS]._replace(forward=self.unquantized())
        for name, provider in providers.items():
            if name.startswith(OURS):
                providers[name] = provider._replace(slack=self.quantized_slack)
            elif name.startswith("torchao"):
                providers[name] = provider._replace(slack=self.quantized_slack, context=compat.as_torchao_advises)
        return providers | {f"{OURS}-{self.dtype}": unquantized}


@dataclass(frozen=True, kw_only=True)
class EncoderFp8(_InEightBits, Encoder):
    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        ours = functools.cache(lambda model: ff.quantize(twin(model), "fp8", cuda_graphs=self.cuda_graphs))
        return lambda x: self.stock(ours(x.model), x)

    def unquantized(self) -> Callable[[Inputs], Tensor]:
        return Encoder.fusedformer(self)

    def peers(self) -> dict[str, Provider]:
        convert = functools.cache(lambda model: by_torchao(twin(model), "fp8"))

        def run(x: Inputs, packings: list[Packing]) -> Tensor:
            return layers.run_packed(convert(x.model), layers.varlen, "layer", x.sequences, packings)

        return super().peers() | compiled_and_graphed("torchao", run)


@dataclass(frozen=True, kw_only=True)
class _EmbedderFp8(_InEightBits, Embedder):
    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        return self.on(lambda model: ff.quantize(twin(model), "fp8", drop_padding=True, cuda_graphs=self.cuda_graphs))

    def unquantized(self) -> Callable[[Inputs], Tensor]:
        return Embedder.fusedformer(self)

    def peers(self) -> dict[str, Provider]:
        convert = functools.cache(lambda model: by_torchao(huggingface_packed.compiled_twin(model, "varlen"), "fp8"))

        def run(x: Inputs, packings: list[Packing]) -> Tensor:
            return huggingface_packed.run_packed(convert(x.model), "inputs_embeds", x.sequences[0], packings[0])

        return super().peers() | compiled_and_graphed("torchao", run)


@dataclass(frozen=True, kw_only=True)
class ModernBertFp8(ModernBert, _EmbedderFp8):
    pass


@dataclass(frozen=True, kw_only=True)
class Qwen3Fp8(Qwen3, _EmbedderFp8):
    quantized_slack: ClassVar[float] = 7  # Its 28 layers of random weights amplify the rounding to 30%.


@dataclass(frozen=True, kw_only=True)
class GenerateInt8(_InEightBits, FusedGenerate):
    """torchao quantises the tied head too, into a second copy. We leave it as it is."""

    quantized_slack: ClassVar[float] = 1

    def fused(self, model: Any) -> Any:
        return ff.quantize(twin(model), "int8-weights", cuda_graphs=True)

    def unquantized(self) -> Callable[[Inputs], Tensor]:
        plain = functools.cache(lambda model: FusedGenerate.fused(self, model))
        return lambda x: self.stock(plain(x.model), x)

    def peers(self) -> dict[str, Provider]:
        return super().peers() | {"torchao-compile": self.static_compile(lambda x: by_torchao(twin(x), "int8-weights"))}
