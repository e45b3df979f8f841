"""The blocks between attention calls: feed-forward, experts, and residual + dropout + norm."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.workloads.work import Cost, Inputs, Provider, Work, compiled, optional


@dataclass(frozen=True, kw_only=True)
class Block(Work):
    """Work on [tokens, width] whose providers are functions of the same keyword arguments."""

    tokens: int = 16384
    width: int = 768

    @abstractmethod
    def textbook(self) -> Callable[..., Tensor]: ...

    def activations(self, device: torch.device) -> dict[str, Tensor]:
        return {"x": self.randn(device, self.tokens, self.width)}

    def inputs(self, device: torch.device, weights: dict[str, Tensor]) -> Inputs:
        tensors = self.activations(device) | weights
        leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
        return Inputs(tensors=tensors, leaves=leaves, upstream=self.randn(device, self.tokens, self.width).detach())

    def calling(self, function: Callable[..., Tensor]) -> Callable[[Inputs], Tensor]:
        return lambda x: function(**x.tensors, p=self.dropout)

    def stock_peers(self, function: Callable[..., Tensor]) -> dict[str, Provider]:
        fused = Provider(lambda x: compiled(function)(**x.tensors, p=self.dropout), compiled=True)
        return {
            "default": Provider(self.calling(function)),
            "compile": fused,
            "compile-graphs": fused._replace(graphed=True),
        }

    def liger_peers(self, function: Callable[..., Tensor]) -> dict[str, Provider]:
        liger = Provider(self.calling(function))
        return {"liger": liger, "liger-graphs": liger._replace(graphed=True)}

    def reference(self, x: Inputs) -> list[Tensor]:
        exact = {name: t.to(self.exact_dtype) if t.is_floating_point() else t for name, t in x.tensors.items()}
        out = self.textbook()(**exact, p=0.0)
        leaves = [tensor for tensor in exact.values() if tensor.requires_grad]
        return [out.detach(), *(torch.autograd.grad(out, leaves, x.upstream.to(out.dtype)) if leaves else ())]


def _gelu(x: Tensor, w_in: Tensor, w_out: Tensor, b_in: Tensor, b_out: Tensor, p: float) -> Tensor:
    return F.linear(F.dropout(F.gelu(F.linear(x, w_in, b_in)), p), w_out, b_out)


def _swiglu(x: Tensor, w_in: Tensor, w_out: Tensor, w_gate: Tensor, p: float) -> Tensor:
    return F.linear(F.dropout(F.silu(F.linear(x, w_gate)) * F.linear(x, w_in), p), w_out)


def _liger(x: Tensor) -> Any:
    return optional("liger_kernel.transformers.functional", x.device)


def _liger_swiglu(x: Tensor, w_in: Tensor, w_out: Tensor, w_gate: Tensor, p: float) -> Tensor:
    return F.linear(F.dropout(_liger(x).liger_swiglu(F.linear(x, w_gate), F.linear(x, w_in)), p), w_out)


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    hidden: int = 3072
    gated: bool = False  # SwiGLU without biases; otherwise GELU with them

    @property
    def shape(self) -> str:
        return f"{'swiglu' if self.gated else 'gelu'} t{self.tokens} {self.width}/{self.hidden}"

    def small(self) -> Self:
        return replace(self, tokens=160, width=64, hidden=192)

    def weights(self, device: torch.device) -> dict[str, Tensor]:
        shapes: dict[str, tuple[int, ...]] = {"w_in": (self.hidden, self.width), "w_out": (self.width, self.hidden)}
        shapes |= {"w_gate": shapes["w_in"]} if self.gated else {"b_in": (self.hidden,), "b_out": (self.width,)}
        return {name: self.randn(device, *shape, std=shape[-1] ** -0.5) for name, shape in shapes.items()}

    def cost(self, x: Inputs) -> Cost:
        products = (3 if self.gated else 2) * (3 if self.train else 1)
        return Cost(self.tokens, 2 * products * self.tokens * self.width * self.hidden)

    def textbook(self) -> Callable[..., Tensor]:
        return _swiglu if self.gated else _gelu

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        activation = "silu" if self.gated else "gelu"
        return lambda x: ff.feed_forward(**x.tensors, activation=activation, dropout_p=self.dropout)

    def peers(self) -> dict[str, Provider]:
        return self.stock_peers(self.textbook()) | (self.liger_peers(_liger_swiglu) if self.gated else {})


def _expert_loop(x: Tensor, indices: Tensor, weights: Tensor, w_gate_in: Tensor, w_out: Tensor, p: float) -> Tensor:
    out = torch.zeros_like(x)
    for expert, (up, down) in enumerate(zip(w_gate_in, w_out, strict=True)):
        token, slot = torch.where(indices == expert)
        gate, value = F.linear(x[token], up).chunk(2, -1)
        out.index_add_(0, token, F.linear(F.silu(gate) * value, down) * weights[token, slot, None])
    return out


def _grouped_experts(x: Tensor, indices: Tensor, weights: Tensor, w_gate_in: Tensor, w_out: Tensor, p: float) -> Tensor:
    """Sort by expert and use `grouped_mm`, as transformers does by default."""
    experts, order = indices.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w_out), device=x.device), right=True, out_int32=True)
    gate, value = F.grouped_mm(x[order // indices.size(1)], w_gate_in.mT, offs=ends).chunk(2, -1)
    out = F.grouped_mm(F.silu(gate) * value, w_out.mT, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (out[places].unflatten(0, indices.shape) * weights[..., None]).sum(1)


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    hidden: int = 768
    experts: int = 64
    top: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout:
            raise ValueError("experts have no dropout")

    @property
    def shape(self) -> str:
        return f"top{self.top}/{self.experts} t{self.tokens} {self.width}/{self.hidden}"

    def small(self) -> Self:
        return replace(self, tokens=96, width=64, hidden=64, experts=4, top=2)

    def weights(self, device: torch.device) -> dict[str, Tensor]:
        return {  # the gate and the input projection share one tensor, as in Mixtral
            "w_gate_in": self.randn(device, self.experts, 2 * self.hidden, self.width, std=self.width**-0.5),
            "w_out": self.randn(device, self.experts, self.width, self.hidden, std=self.hidden**-0.5),
        }

    def activations(self, device: torch.device) -> dict[str, Tensor]:
        scores, indices = torch.randn(self.tokens, self.experts, device=device).topk(self.top)
        weights = scores.softmax(-1).to(self.torch_dtype).requires_grad_(self.train)
        return super().activations(device) | {"indices": indices, "weights": weights}

    def cost(self, x: Inputs) -> Cost:
        return Cost(self.tokens, (18 if self.train else 6) * self.tokens * self.top * self.width * self.hidden)

    def textbook(self) -> Callable[..., Tensor]:
        return _expert_loop

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        def experts(x: Tensor, indices: Tensor, weights: Tensor, w_gate_in: Tensor, w_out: Tensor, p: float) -> Tensor:
            return ff.experts(x, indices, weights, w_gate_in, w_out, packed_gate=True, activation="silu")

        return self.calling(experts)

    def peers(self) -> dict[str, Provider]:
        return self.stock_peers(_grouped_experts) | {"plain": Provider(self.calling(_expert_loop))}


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
    return F.layer_norm(residual + F.dropout(x, p), weight.shape, weight, bias)


def _liger_add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float) -> Tensor:
    return _liger(x).liger_layer_norm(residual + F.dropout(x, p), weight, bias, 1e-5)


@dataclass(frozen=True, kw_only=True)
class AddNorm(Block):
    @property
    def shape(self) -> str:
        return f"t{self.tokens} {self.width}"

    def small(self) -> Self:
        return replace(self, tokens=24)

    def weights(self, device: torch.device) -> dict[str, Tensor]:
        return {name: self.randn(device, self.width) for name in ("weight", "bias")}

    def activations(self, device: torch.device) -> dict[str, Tensor]:
        return {name: self.randn(device, self.tokens, self.width) for name in ("x", "residual")}

    def cost(self, x: Inputs) -> Cost:
        # Two tensors in and one out; the backward reads the sum and a gradient, and writes two.
        return Cost(self.tokens, bytes=(7 if self.train else 3) * x.upstream.nbytes)

    def textbook(self) -> Callable[..., Tensor]:
        return _add_norm

    def fusedformer(self) -> Callable[[Inputs], Tensor]:
        return lambda x: ff.add_norm(**x.tensors, dropout_p=self.dropout)

    def peers(self) -> dict[str, Provider]:
        return self.stock_peers(_add_norm) | self.liger_peers(_liger_add_norm)
