"""Tuning jobs for the feed-forward kernels. Keys that are not listed keep their defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.tuning.job import Call, Job
from fusedformer.kernels.common.quantized import FP8, Quantized, quantize
from fusedformer.kernels.gemm.api import linear_each
from fusedformer.kernels.gemm.operands import Adapted, Adapter
from fusedformer.kernels.gemm.tiles import Tile

Tiles = list[dict[str, Any]]


def _call(function: Callable[..., Tensor], inputs: dict[str, Tensor], train: bool) -> Call:
    leaves = [tensor.requires_grad_(train) for tensor in inputs.values()]
    upstream = torch.randn_like(inputs["x"])

    def call() -> list[Tensor]:
        out = function(**inputs)
        return [out, *(torch.autograd.grad(out, leaves, upstream) if train else ())]

    return call


def _random(shapes: dict[str, tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    inputs = {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    return {name: tensor if name == "x" else tensor * tensor.shape[-1] ** -0.5 for name, tensor in inputs.items()}


def _dense(
    device: torch.device,
    tokens: int,
    gated: bool = False,
    train: bool = False,
    dropout_p: float = 0.0,
    dtype: torch.dtype = torch.bfloat16,
) -> Call:
    width, hidden = (2048, 8192 if tokens <= 32 else 5632) if gated else (768, 3072)
    shapes: dict[str, tuple[int, ...]] = {"x": (tokens, width), "w_in": (hidden, width), "w_out": (width, hidden)}
    shapes |= {"w_gate": (hidden, width)} if gated else {"b_in": (hidden,), "b_out": (width,)}
    function = partial(ff.feed_forward, activation="silu" if gated else "gelu", dropout_p=dropout_p)
    return _call(function, _random(shapes, dtype, device), train)


def _experts(device: torch.device, tokens: int, train: bool = False) -> Call:
    count, choices, width, hidden = 64, 8, 2048, 768
    shapes: dict[str, tuple[int, ...]] = {"x": (tokens, width), "weights": (tokens, choices)}
    shapes |= {"w_in": (count, 2 * hidden, width), "w_out": (count, width, hidden)}
    indices = torch.rand(tokens, count, device=device).topk(choices).indices
    function = partial(ff.experts, indices=indices, packed_gate=True)
    return _call(function, _random(shapes, torch.bfloat16, device), train)


def _stored(weight: Tensor, kind: torch.dtype) -> Any:
    if kind != torch.int8:
        return quantize(weight) if kind == FP8 else weight
    scale = weight.abs().amax(-1, True).float() / 127
    return Quantized((weight / scale).round().to(kind), scale, weight.dtype)


def _inference(device: torch.device, tokens: int, kind: torch.dtype, gated: bool = False) -> Call:
    """A layer's Q, K and V and its feed-forward block, with weights of this dtype."""
    width, hidden, keys = (2048, 8192, 512) if gated else (768, 3072, 768)
    shapes: dict[str, tuple[int, ...]] = {"x": (tokens, width), "q": (width, width), "kv": (2 * keys, width)}
    shapes |= {"w_in": (hidden, width), "w_out": (width, hidden)} | ({"w_gate": (hidden, width)} if gated else {})
    weights = _random(shapes, torch.bfloat16, device)
    x, qkv = weights.pop("x"), [_stored(w, kind) for w in (weights.pop("q"), *weights.pop("kv").chunk(2))]
    block = {name: _stored(weight, kind) for name, weight in weights.items()}
    activation = "silu" if gated else "gelu"
    return lambda: [*linear_each(x, qkv, [None] * 3), ff.feed_forward(x, **block, activation=activation)]


def _lora(device: torch.device) -> Call:
    """SwiGLU with frozen weights and adapters of rank 16."""
    sizes = {"w_in": (8192, 2048), "w_gate": (8192, 2048), "w_out": (2048, 8192)}
    frozen, shapes = _random({**sizes}, torch.bfloat16, device), {"x": (16384, 2048)}
    for name, (rows, columns) in sizes.items():
        shapes |= {f"{name}_down": (16, columns), f"{name}_up": (rows, 16)}

    def block(x: Tensor, **factors: Tensor) -> Tensor:
        adapters = {name: Adapter(factors[f"{name}_down"], factors[f"{name}_up"], 1.0) for name in sizes}
        weights: Any = {name: Adapted(frozen[name], adapters[name]) for name in sizes}
        return ff.feed_forward(x, **weights, activation="silu")

    return _call(block, _random({**shapes}, torch.bfloat16, device), train=True)


def _tiles(base: Tile, *changes: dict[str, Any]) -> Tiles:
    """Whole tiles, so that a table does not depend on the defaults."""
    return [base._replace(**change)._asdict() for change in changes]


# WIDE is a persistent kernel with one program on each SM. PAIRED fits two, so that each hides the other's epilogue.
WIDE = Tile(128, 256, 64, warps=8, persistent=1, flatten=True, parts=2, tma_load=True, tma_store=True)
PAIRED = Tile(128, 128, 64, parts=2, tma_load=True, tma_store=True)
EIGHT_WARPS = {"warps": 8, "registers": 128}
LOOPING = {"persistent": 2, "flatten": True}

PLAIN = [
    *_tiles(WIDE, {}, {"stages": 4}, {"stages": 4, "parts": 4}, {"stages": 4, "persistent": 0, "flatten": False}),
    *_tiles(PAIRED, {}, LOOPING, LOOPING | EIGHT_WARPS),
]
MORE_PLAIN = [
    *_tiles(WIDE, {"stages": 4, "group_m": 1}, {"stages": 4, "group_m": 16}, {"stages": 4, "m": 256, "n": 128}),
    *_tiles(PAIRED, LOOPING | EIGHT_WARPS | {"group_m": 1}, LOOPING | EIGHT_WARPS | {"parts": 4}),
]
GATED = _tiles(
    PAIRED._replace(warps=8, stages=4), {}, {"group_m": 16}, {"group_m": 32}, {"persistent": 1, "group_m": 16}
)
PREFETCHING = LOOPING | {"parts": 4, "prefetch": True}
BACKWARD = [
    *_tiles(WIDE._replace(stages=4, parts=4), {}, {"prefetch": True}, {"prefetch": True, "parts": 8}),
    *_tiles(WIDE._replace(prefetch=True), {"parts": 4}),
    *_tiles(PAIRED, PREFETCHING, {"parts": 4, "prefetch": True}, {"m": 64, "ahead": 2}),
]
PLAIN_BACKWARD = [  # these spill with a gate
    *_tiles(PAIRED._replace(parts=4, ahead=4), {}, EIGHT_WARPS),
    *_tiles(PAIRED, PREFETCHING | EIGHT_WARPS, PREFETCHING | {"m": 64, "parts": 2, "stages": 4}),
]
BIASED_BACKWARD = [
    *_tiles(PAIRED._replace(parts=4, ahead=4, sum_by_dot=True), EIGHT_WARPS, EIGHT_WARPS | {"ahead": 2}),
    *_tiles(WIDE._replace(stages=4, parts=4, sum_by_dot=True), {}, {"prefetch": True}),
]
GATHERING = _tiles(PAIRED._replace(warps=8, stages=4, gather=True), {}, {"group_m": 1}, {"persistent": 1})
EXPERT_BACKWARD = [
    *BACKWARD[:4],
    *_tiles(WIDE._replace(stages=4, parts=8), {}, {"persistent": 0, "flatten": False, "prefetch": True}),
    *_tiles(PAIRED._replace(parts=4), EIGHT_WARPS | {"prefetch": True}, {"prefetch": True}),
]
MEDIUM = _tiles(PAIRED, {}, {"warps": 8, "stages": 4}, {"m": 64, "stages": 4}, {"tma_load": False, "tma_store": False})
SMALL = _tiles(Tile(64, 64, 64, stages=4), {"k": 128}, {"n": 32, "k": 128}, {"m": 32, "k": 128}, {"stages": 8})
TINY = _tiles(Tile(16, 32, 128, stages=4), {"k": 256}, {"stages": 6}, {"n": 16, "k": 256, "warps": 2}, {"n": 64})
GRADIENT = _tiles(PAIRED, {}, EIGHT_WARPS, {"n": 256, "warps": 8, "stages": 4, "persistent": 1})
SPLIT = _tiles(
    Tile(128, 128, 64, warps=8, parts=4, tma_load=True),
    {"tma_store": True},
    {"m": 64, "k": 32, "warps": 4, "stages": 4, "tma_store": True},
)

ADAPTED = [*_tiles(PAIRED, {}, EIGHT_WARPS), *_tiles(WIDE._replace(stages=4, flatten=False), {}, {"persistent": 0})]
# A hidden layer in FP8 needs subtiles of 128 columns.
FP8_PAIRED, FP8_WIDE = PAIRED._replace(k=128, parts=1), WIDE._replace(k=128, stages=4)
FP8_TILES = [
    *_tiles(FP8_PAIRED, {}, EIGHT_WARPS, LOOPING | EIGHT_WARPS),
    *_tiles(FP8_WIDE, {}, {"stages": 3}, {"persistent": 0, "flatten": False}),
]
INT8_TINY = _tiles(Tile(16, 32, 256, stages=4), {}, {"k": 512}, {"stages": 6}, {"warps": 2}, {"n": 64})

JOBS = [
    Job("gelu, 11.6k tokens", partial(_dense, tokens=11611), {"feedforward.forward.half.large": PLAIN + MORE_PLAIN}),
    Job("gelu, 16k tokens", partial(_dense, tokens=16384), {"feedforward.forward.half.large": PLAIN}),
    Job(
        "gelu, training",
        partial(_dense, tokens=16384, train=True),
        {
            "feedforward.memory.half": [{"slope": True}],
            "feedforward.saving.half.large": PLAIN,
            "feedforward.backward.half.large": BACKWARD + PLAIN_BACKWARD + BIASED_BACKWARD,
        },
        wave=lambda key: -1 if "memory" in key else 0,  # This choice changes the kernels of the other two keys.
    ),
    Job(
        "gelu, training with dropout",
        partial(_dense, tokens=11611, train=True, dropout_p=0.1),
        {
            "feedforward.saving.half.dropout.large": PLAIN,
            "feedforward.backward.half.large": BACKWARD + PLAIN_BACKWARD + BIASED_BACKWARD,
        },
    ),
    Job("swiglu", partial(_dense, tokens=16384, gated=True), {"feedforward.forward.half.gated.large": GATED}),
    Job(
        "swiglu, training",
        partial(_dense, tokens=16384, gated=True, train=True),
        {"feedforward.saving.half.gated.large": GATED, "feedforward.backward.half.gated.large": BACKWARD},
    ),
    Job("gelu, 512 tokens", partial(_dense, tokens=512), {"feedforward.forward.half.medium": MEDIUM}),
    Job("gelu, 128 tokens", partial(_dense, tokens=128), {"feedforward.forward.half.small": SMALL}),
    Job("swiglu, 1 token", partial(_dense, tokens=1, gated=True), {"feedforward.forward.half.gated.tiny": TINY}),
    Job("swiglu, 32 tokens", partial(_dense, tokens=32, gated=True), {"feedforward.forward.half.gated.tiny": TINY}),
    Job(
        "gelu in float32",
        partial(_dense, tokens=11611, dtype=torch.float32),
        {"feedforward.forward.split.large": SPLIT, "feedforward.product.split.large": SPLIT},
    ),
    Job(
        "swiglu with adapters",
        _lora,
        {
            "feedforward.saving.half.gated.adapted.large": GATED,
            "feedforward.product.half.adapted.large": ADAPTED,
            "feedforward.backward.half.gated.adapted.large": BACKWARD[4:] + ADAPTED[2:],
        },
    ),
    Job(
        "projections, 8 tokens",
        partial(_inference, tokens=8, kind=torch.bfloat16, gated=True),
        {"feedforward.projections.half.tiny": TINY},
    ),
    Job(
        "fp8",
        partial(_inference, tokens=11611, kind=FP8),
        {f"feedforward.{step}.large": FP8_TILES for step in ("projections.fp8", "forward.fp8", "product.fp8-blocks")},
    ),
    Job(
        "int8 weights, 8 tokens",
        partial(_inference, tokens=8, kind=torch.int8, gated=True),
        {f"feedforward.{step}.tiny": INT8_TINY for step in ("projections.int8", "forward.int8.gated", "product.int8")},
    ),
    Job("experts", partial(_experts, tokens=8192), {"experts.forward.half.gated.large": GATED + GATHERING}),
    Job(
        "experts, training",
        partial(_experts, tokens=8192, train=True),
        {
            "experts.saving.half.gated.large": GATED + GATHERING,
            "experts.product.half.large": PLAIN,
            "experts.backward.half.gated.large": EXPERT_BACKWARD,
            "experts.gradient.half.large": GRADIENT,
        },
    ),
    Job(
        "experts, 1 token",
        partial(_experts, tokens=1),
        {
            "experts.forward.half.gated.tiny": [tile | {"gather": True} for tile in TINY],
            "experts.product.half.tiny": TINY,
        },
    ),
]
