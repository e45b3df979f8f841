"""Whole `torch.nn` models: `TransformerEncoder` and `Transformer`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile

import fusedformer as ff
from fusedformer.benchmarks.workloads import layers, masks
from fusedformer.benchmarks.workloads.model import Model
from fusedformer.benchmarks.workloads.packing import Packing, compiled_and_graphed, packings
from fusedformer.benchmarks.workloads.work import OURS, Inputs, Provider, Unsupported, twin

# On a GPU the fast path computes GELU's tanh approximation, which shows in float32.
FAST_PATH_SLACK = 10


@contextmanager
def fast_path_off() -> Iterator[None]:
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@dataclass(frozen=True, kw_only=True)
class Encoder(Model):
    mask: str = "none"  # "padding", or "window" for `window` keys on either side, given as a tensor
    window: int = 128

    known_masks: ClassVar[tuple[str, ...]] = ("none", "padding", "window")

    @property
    def shape(self) -> str:
        return super().shape + f" w{self.window}" * (self.mask == "window")

    def small(self) -> Self:
        return replace(super().small(), window=16)

    def layer_options(self, device: torch.device) -> dict[str, Any]:
        sizes = {"d_model": self.width, "nhead": self.heads, "dim_feedforward": self.hidden}
        return sizes | {"dropout": self.dropout, "batch_first": True, "device": device, "dtype": self.weight_dtype}

    def weights(self, device: torch.device) -> nn.Module:
        layer = nn.TransformerEncoderLayer(activation="gelu", **self.layer_options(device))
        return nn.TransformerEncoder(layer, self.layers).train(self.train)

    def inputs(self, device: torch.device, weights: nn.Module) -> Inputs:
        x = super().inputs(device, weights)
        x.near = x.blocked = None
        if self.mask == "window":
            x.band = masks.draw("band", 1, self.length, self.length, self.window, device)
            x.near = x.band.dense()
            x.blocked = ~x.near
        return x

    def stock(self, model: nn.Module, x: Inputs) -> Tensor:
        return model(x.sequences[0], x.blocked, x.paddings[0] if self.mask == "padding" else None)

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        fused = functools.cache(
            lambda model: ff.fuse(twin(model), drop_padding=self.train, cuda_graphs=self.cuda_graphs)
        )
        return self.autocast(lambda x: self.stock(fused(x.model), x))

    def providers(self, on_gpu: bool = True) -> dict[str, Provider]:
        providers = super().providers(on_gpu)
        if on_gpu and self.mask == "padding" and not (self.train or self.cuda_graphs or self.dtype == "fp32"):
            providers[f"{OURS}-graphs"] = providers[OURS]._replace(
                forward=replace(self, cuda_graphs=True).fusedformer()
            )
        return providers

    def keep(self, x: Inputs) -> Tensor | None:
        return ~x.paddings[0][:, None, None] if self.mask == "padding" else x.near

    def padded(self, attend: layers.Attend, compile: bool, mask: Callable[..., Any], tuned: bool = False) -> Provider:
        unit: layers.Compile = "tuned layer" if tuned else "layer" if compile else ""
        forward = self.autocast(lambda x: layers.run_padded(x.model, attend, unit, x.sequences, mask(x)))
        return Provider(forward, compiled=compile, searches=tuned)

    def packed(self, attend: layers.Attend, compile: bool) -> Provider:
        run = self.on_packed_tokens(attend, compile)
        return Provider(lambda x: run(x, packings(x)), compiled=compile)

    def on_packed_tokens(self, attend: layers.Attend, compile: bool) -> Callable[[Inputs, list[Packing]], Tensor]:
        by_layer = self.train or self.dtype == "fp32" or attend is layers.cudnn
        unit: layers.Compile = "" if not compile else "layer" if by_layer else "stack"
        return self.autocast(lambda x, found: layers.run_packed(x.model, attend, unit, x.sequences, found))

    def peers(self) -> dict[str, Provider]:
        stock = self.autocast(lambda x: self.stock(x.model, x))
        peers = {"default": Provider(stock), "plain": self.padded(layers.plain, False, self.keep)._replace(bulky=True)}
        if not self.train:
            peers["default"] = Provider(stock, slack=FAST_PATH_SLACK if self.dtype == "fp32" else 1)
            peers["bettertransformer"] = peers["default"]._replace(proof=self.prove_fast_path)
            peers["fastpath-off"] = Provider(stock, fast_path_off)
        peers["compile"] = self.padded(layers.sdpa, True, self.keep)
        peers["compile-graphs"] = peers["compile"]._replace(graphed=True)
        if self.mask == "padding":
            peers |= {"varlen": self.packed(layers.varlen, False), "jagged": self.packed(layers.jagged, False)}
            peers["jagged-compile"] = self.packed(layers.jagged, True)
            peers |= compiled_and_graphed("varlen", self.on_packed_tokens(layers.varlen, True))
            if self.dtype != "fp32":
                peers |= compiled_and_graphed("cudnn", self.on_packed_tokens(layers.cudnn, True))
        if self.mask == "window" and not self.dropout:
            for name, tuned in ("flex", False), ("flex-tuned", True):
                peers[name] = self.padded(layers.flex, True, functools.cache(lambda x: x.band.block_mask()), tuned)
                peers[f"{name}-graphs"] = peers[name]._replace(graphed=True)
        return peers

    def prove_fast_path(self, call: Callable[[], object]) -> None:
        with profile() as trace:
            call()
        wanted = {"aten::_transformer_encoder_layer_fwd"}
        if self.mask == "padding":
            wanted.add("aten::_nested_tensor_from_mask")
        if missing := wanted - {event.name() for event in trace.kineto_results.events()}:
            raise Unsupported(f"the fast path did not run: the profiler saw no {' or '.join(sorted(missing))}")

    def exact(self, model: Any, sequences: list[Tensor], x: Inputs) -> Tensor:
        keep = ~x.paddings[0][self.checked, None, None] if self.mask == "padding" else x.near
        attend = layers.plain if self.length <= 2048 else layers.sdpa  # past that, the scores take gigabytes
        return layers.run_padded(model, attend, "", sequences, keep)


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Encoder):
    mask: str = "padding"

    known_masks: ClassVar[tuple[str, ...]] = ("padding",)

    @property
    def longest(self) -> list[int]:
        return [self.length, self.length]

    def weights(self, device: torch.device) -> nn.Module:
        depth: dict[str, Any] = {"num_encoder_layers": self.layers, "num_decoder_layers": self.layers}
        return nn.Transformer(**depth, activation="gelu", **self.layer_options(device))

    def inputs(self, device: torch.device, weights: nn.Module) -> Inputs:
        x = super().inputs(device, weights)
        x.future = torch.ones(self.length, self.length, dtype=torch.bool, device=device).triu(1)
        return x

    def stock(self, model: nn.Module, x: Inputs) -> Tensor:
        source, target = x.paddings
        return model(
            *x.sequences,
            tgt_mask=x.future,
            tgt_is_causal=True,
            src_key_padding_mask=source,
            tgt_key_padding_mask=target,
            memory_key_padding_mask=source,
        )
