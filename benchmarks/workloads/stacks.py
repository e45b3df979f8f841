"""Whole `torch.nn` models: `TransformerEncoder` and `Transformer`."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import fusedformer as ff
from fusedformer.benchmarks.workloads import layers, masks
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Unsupported, Work, twin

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
class Model(Work):
    """What whole models share. They train as most do: float32 weights under autocast."""

    batch: int
    length: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    hidden: int = 3072

    slack: ClassVar[float] = 3
    slow_to_compile: ClassVar[bool] = True
    checked: ClassVar[slice] = slice(-4, None)  # the sequences that are held to the reference

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise ValueError(f"heads must divide the width {self.width}, got {self.heads}")

    @property
    def shape(self) -> str:
        return f"b{self.batch} L{self.length} {self.layers}x{self.width}/{self.hidden} h{self.heads}"

    def small(self) -> Self:
        length = 48 if self.length <= 512 else 192
        return replace(self, batch=min(self.batch, 3), length=length, layers=2, width=64, heads=2, hidden=128)

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.train else self.torch_dtype

    def autocast(self, forward: Callable[[Inputs], Tensor]) -> Callable[[Inputs], Tensor]:
        def cast(x: Inputs) -> Tensor:
            kind = x.upstream.device.type
            with torch.autocast(kind if kind != "meta" else "cpu", self.torch_dtype):
                return forward(x)

        return cast if self.weight_dtype != self.torch_dtype else forward

    def hidden_tiles(self, x: Inputs) -> float:
        return 1 - (x.lengths[0] / masks.TILE).ceil().square().mean().item() / math.ceil(self.length / masks.TILE) ** 2

    def stack_flops(self, queries: Tensor, scores: float, memory: Tensor | None = None) -> float:
        """A stack's matrix work, given its sequences' lengths and the visible scores of its self-attention."""
        products = queries.sum().item() * self.width * (4 * self.width + 2 * self.hidden)
        if memory is not None:
            products += 2 * (queries + memory).sum().item() * self.width**2
            scores += (queries * memory).sum().item()
        return self.layers * (
            6 * products + 14 * scores * self.width if self.train else 2 * products + 4 * scores * self.width
        )


@dataclass(frozen=True, kw_only=True)
class Encoder(Model):
    mask: str = "none"  # "padding", or "window" for `window` keys on either side, given as a tensor
    window: int = 128
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask not in ("none", "padding", "window"):
            raise ValueError(f"a model's mask must be none, padding or window, got {self.mask!r}")

    @property
    def shape(self) -> str:
        return self.mask + f" w{self.window}" * (self.mask == "window") + f" {super().shape}"

    def small(self) -> Self:
        return replace(super().small(), window=16)

    def layer_options(self, device: torch.device) -> dict[str, Any]:
        sizes = {"d_model": self.width, "nhead": self.heads, "dim_feedforward": self.hidden}
        return sizes | {"dropout": self.dropout, "batch_first": True, "device": device, "dtype": self.weight_dtype}

    def weights(self, device: torch.device) -> nn.Module:
        layer = nn.TransformerEncoderLayer(activation="gelu", **self.layer_options(device))
        return nn.TransformerEncoder(layer, self.layers).train(self.train)

    def inputs(self, device: torch.device, weights: nn.Module) -> Inputs:
        sequences, lengths, paddings = [], [], []
        for _ in range(2 if isinstance(weights, nn.Transformer) else 1):
            values = torch.randn(self.batch, self.length, self.width, device=device, dtype=self.weight_dtype)
            sequences.append(values.requires_grad_(self.train))
            ragged = self.mask == "padding"
            lengths.append(
                masks.ragged_lengths(self.batch, self.length) if ragged else torch.full([self.batch], self.length)
            )
            paddings.append((torch.arange(self.length) >= lengths[-1][:, None]).to(device))
        band = masks.draw("band", 1, self.length, self.length, self.window, device) if self.mask == "window" else None
        near = band and band.dense()
        return Inputs(
            model=weights,
            sequences=sequences,
            lengths=[length.double() for length in lengths],
            paddings=paddings,
            band=band,
            near=near,
            blocked=None if near is None else ~near,
            leaves=[*sequences, *weights.parameters()],
            upstream=torch.randn_like(sequences[-1]).masked_fill_(paddings[-1][..., None], 0),
        )

    def cost(self, x: Inputs) -> Cost:
        (lengths,) = x.lengths
        scores = lengths.square().sum().item() * (x.band.visible_share() if x.band else 1)
        weights = sum(parameter.nbytes for parameter in x.model.parameters())
        return Cost(lengths.sum().item(), self.stack_flops(lengths, scores), weights)

    def hidden_tiles(self, x: Inputs) -> float:
        return x.band.hidden_tiles() if x.band else super().hidden_tiles(x)

    def stock(self, model: nn.Module, x: Inputs) -> Tensor:
        return model(x.sequences[0], x.blocked, x.paddings[0] if self.mask == "padding" else None)

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        fused = functools.cache(
            lambda model: ff.fuse(twin(model), drop_padding=self.train, cuda_graphs=self.cuda_graphs)
        )
        return self.autocast(lambda x: self.stock(fused(x.model), x))

    def keep(self, x: Inputs) -> Tensor | None:
        return ~x.paddings[0][:, None, None] if self.mask == "padding" else x.near

    def padded(self, attend: layers.Attend, compile: bool, mask: Callable[[Inputs], Any]) -> Provider:
        forward = self.autocast(lambda x: layers.run_padded(x.model, attend, compile, x.sequences, mask(x)))
        return Provider(forward, compiled=compile)

    def packed(self, attend: layers.Attend, compile: bool) -> Provider:
        forward = self.autocast(lambda x: layers.run_packed(x.model, attend, compile, x.sequences, x.paddings))
        return Provider(forward, compiled=compile)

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
            for name, attend in [("varlen", layers.varlen), ("jagged", layers.jagged)]:
                peers |= {name: self.packed(attend, False), f"{name}-compile": self.packed(attend, True)}
        if self.mask == "window" and not self.dropout:
            peers["flex"] = self.padded(layers.flex, True, functools.cache(lambda x: x.band.block_mask()))
            peers["flex-graphs"] = peers["flex"]._replace(graphed=True)
        return peers

    def prove_fast_path(self, call: Callable[[], object]) -> None:
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            call()
        wanted = {"aten::_transformer_encoder_layer_fwd"}
        if self.mask == "padding":
            wanted.add("aten::_nested_tensor_from_mask")
        if missing := wanted - {event.name() for event in trace.profiler.kineto_results.events()}:
            raise Unsupported(f"the fast path did not run: the profiler saw no {' or '.join(sorted(missing))}")

    def excerpt(self, x: Inputs, results: list[Tensor]) -> list[Tensor]:
        """The output and the inputs' gradients, at the real positions of a few sequences."""
        return [t[self.checked][~pad[self.checked]] for t, pad in zip(results, [x.paddings[-1], *x.paddings])]  # noqa: B905

    def reference(self, x: Inputs) -> list[Tensor]:
        model = copy.deepcopy(x.model).to(self.exact_dtype).eval().requires_grad_(False)
        sequences = [t[self.checked].detach().to(self.exact_dtype).requires_grad_(self.train) for t in x.sequences]
        keep = self.keep(x)
        keep = keep[self.checked] if keep is not None and self.mask == "padding" else keep
        attend = layers.plain if self.length <= 2048 else layers.sdpa  # past that, the scores take gigabytes
        out = layers.run_padded(model, attend, False, sequences, keep)
        grads = torch.autograd.grad(out, sequences, x.upstream[self.checked].to(out.dtype)) if self.train else ()
        return self.excerpt(x, [out.detach(), *grads])


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Encoder):
    """`layers` encoder layers and as many decoder layers. Source and target tokens both count."""

    mask: str = "padding"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask != "padding" or not self.train:
            raise ValueError("the encoder-decoder takes only the padding mask, and only trains")

    def weights(self, device: torch.device) -> nn.Module:
        depth = {"num_encoder_layers": self.layers, "num_decoder_layers": self.layers}
        return nn.Transformer(**depth, activation="gelu", **self.layer_options(device))

    def inputs(self, device: torch.device, weights: nn.Module) -> Inputs:
        x = super().inputs(device, weights)
        x.future = torch.ones(self.length, self.length, dtype=torch.bool, device=device).triu(1)
        return x

    def cost(self, x: Inputs) -> Cost:
        source, target = x.lengths
        encoder = self.stack_flops(source, source.square().sum().item())
        decoder = self.stack_flops(target, (target * (target + 1) / 2).sum().item(), source)
        return Cost((source + target).sum().item(), encoder + decoder)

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
