"""Attention's tuning jobs: a few shapes for each table key, and the tiles worth trying."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.benchmarks.tuning.job import Call, Job, product
from fusedformer.benchmarks.workloads.attention import Attention, Decode
from fusedformer.benchmarks.workloads.masks import ragged_lengths
from fusedformer.kernels.attention.problem import PLAN_TILE

Tiles = list[dict[str, Any]]
T5_REACH = 128  # Keys that are further from the query share one bias.

# Every switch is spelled out, since a key that refines another inherits its fields.
PLAIN = {"tma": True, "one_loop": True, "hoist": True} | dict.fromkeys(
    ("separate", "turn_bias", "lag", "one_pass"), False
)
# (m, n, stages, register cap). A cap of 168, 128 or 96 fits three, four or five programs of 4 warps on an SM.
HALF = {
    ("forward", 64): [
        (64, 64, 3, 0),
        (64, 64, 3, 128),
        (64, 64, 2, 128),
        (64, 32, 3, 96),
        (64, 128, 2, 168),
        (128, 64, 3, 128),
    ],
    ("forward", 128): [(64, 64, 2, 0), (64, 64, 3, 0), (64, 32, 3, 168), (128, 64, 3, 0), (128, 128, 3, 0)],
    ("dq", 64): [(64, 64, 3, 0), (64, 64, 2, 128), (64, 32, 3, 128), (128, 64, 3, 128)],
    ("dq", 128): [(64, 64, 2, 0), (64, 32, 3, 0), (64, 32, 2, 168), (128, 64, 3, 0)],
    ("dkv", 64): [(64, 64, 3, 0), (64, 32, 3, 168), (64, 32, 4, 0)],
    ("dkv", 128): [(64, 64, 2, 0), (64, 32, 3, 0), (64, 32, 4, 0), (64, 16, 4, 0), (128, 64, 3, 0)],
}
FLOAT = {64: [(64, 32, 2, 0), (64, 64, 2, 0), (128, 64, 2, 0)], 128: [(64, 32, 2, 0), (128, 32, 2, 0), (128, 64, 2, 0)]}
# `lag` overlaps the product with V and the next softmax; `one_pass` accumulates dQ with atomics. Both cost more for
# each program and less for each tile, so they are tried only on long sequences.
LAG = {
    64: [(64, 64, 3, 168), (64, 64, 2, 128), (128, 64, 3, 128), (128, 128, 3, 0)],
    128: [(64, 64, 2, 0), (128, 64, 3, 0), (128, 128, 3, 0)],
}
ONE_PASS = {64: [(64, 64, 2, 0), (64, 64, 3, 0)], 128: [(64, 32, 2, 0), (128, 32, 3, 0), (128, 64, 2, 0)]}


def combine(sizes: list[tuple[int, int, int, int]], switches: Tiles) -> Tiles:
    return [
        {"m": m, "n": n, "warps": m // 16, "stages": stages, "registers": registers, **PLAIN, **switch}
        for (m, n, stages, registers), switch in itertools.product(sizes, switches)
    ]


def tiles(kernel: str, dim: int, precision: str, shape: str) -> Tiles:
    packs, short = shape.startswith("packed"), shape.endswith("short")
    switches: Tiles = [{"one_loop": False}, {"tma": not packs}]
    if precision == "float":
        separate = kernel == "dkv" and dim == 128
        return combine(FLOAT[dim], [switch | {"separate": separate} for switch in switches])
    if short or shape == "sparse":
        switches.append({"tma": False})
    if kernel == "dkv" and "bias" in shape:
        switches += [switch | {"turn_bias": True} for switch in switches]
    if "relative" in shape:  # With `hoist`, its indices fill the registers.
        switches = [switch | {"hoist": False} for switch in switches]
    elif dim == 128 and kernel != "forward":  # These kernels are short of registers, which `hoist` uses.
        switches += [switch | {"hoist": False} for switch in switches if switch.get("one_loop", True)]
    found = combine(HALF[kernel, dim], switches)
    if kernel == "forward" and not packs and not short:
        found += combine(LAG[dim], product(lag=[True], hoist=[True, False]))
    if kernel == "dkv" and not packs and not short:
        found += combine(ONE_PASS[dim], product(one_pass=[True], hoist=[False], one_loop=[True, False]))
    if shape.startswith("sparse"):
        any_rows = shape.endswith("padding") and kernel != "dkv"
        found = [tile for tile in found if tile["n"] <= PLAN_TILE and (any_rows or tile["m"] <= PLAN_TILE)]
    return found


def candidates(dim: int, precision: str, shape: str) -> dict[str, Tiles]:
    key = f"attention/{{}}/{precision}/d{dim}/{{}}".format
    chosen = {key(kernel, shape): tiles(kernel, dim, precision, shape) for kernel in ("forward", "dq", "dkv")}
    if "bias" in shape:  # every step loads all four tensors, so larger tiles spare the L2 cache
        sizes = itertools.product((64, 128) if shape.endswith("padding") else (64,), (32, 64), (2, 3))
        chosen[key("dbias", shape)] = combine([(*size, 0) for size in sizes], [{}])
    return chosen


def wave(key: str) -> int:
    """A padding key inherits from another key, and a dK/dV tile with `one_pass` competes with the tuned dQ kernel."""
    return key.endswith("/padding") + ("/dkv/" in key)


def packed(dim: int, dtype: torch.dtype, dropout_p: float, relative: bool = False) -> Job:
    """The encoder's attention: 64 ragged sequences of up to 512 tokens. A `relative` bias is T5's, and trains."""

    def prepare(device: torch.device) -> Call:
        boundaries = F.pad(ragged_lengths(64, 512).cumsum(0), (1, 0)).int()
        qkv = torch.randn(1, int(boundaries[-1]), 3, 768 // dim, dim, dtype=dtype, device=device)
        return _training(qkv, ff.Mask(cu_seqlens=boundaries.to(device)), dropout_p, relative)

    shape = "packed" + "+relative" * relative + "+dropout" * bool(dropout_p)
    precision = "float" if dtype == torch.float32 else "half"
    return Job(f"{shape} {precision} d{dim}", prepare, candidates(dim, precision, shape), wave)


def unpacked_relative(causal: bool, dropout_p: float) -> Job:
    """T5's self-attention where its padding is not dropped."""

    def prepare(device: torch.device) -> Call:
        qkv = torch.randn(32, 512, 3, 12, 64, dtype=torch.bfloat16, device=device)
        return _training(qkv, ff.Mask(causal=causal), dropout_p, relative=True)

    shape = f"{'causal' if causal else 'dense'}+relative{'+dropout' * bool(dropout_p)}/short"
    return Job(f"{shape} half d64", prepare, candidates(64, "half", shape), wave)


def _training(qkv: torch.Tensor, mask: ff.Mask, dropout_p: float, relative: bool) -> Call:
    table = torch.randn(qkv.size(3), 2 * T5_REACH + 1, device=qkv.device) if relative else None
    leaves, upstream = [x.requires_grad_() for x in (qkv, table) if x is not None], torch.randn_like(qkv[:, :, 0])

    def call() -> list[torch.Tensor]:
        out = ff.self_attention(qkv, mask, dropout_p=dropout_p, relative_bias=table)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    return call


def jobs() -> Iterator[Job]:
    yield packed(64, torch.float32, 0.0)
    for dropout_p in 0.0, 0.1:
        yield packed(64, torch.bfloat16, dropout_p, relative=True)
        yield from (unpacked_relative(causal, dropout_p) for causal in (False, True))
    for dim in (64, 128):
        yield from (packed(dim, torch.bfloat16, dropout_p) for dropout_p in (0.0, 0.1))
        base = Attention(head_dim=dim, train=True, fresh=True)
        sparse = [replace(base, mask=mask, length=4096) for mask in ("window", "documents", "blocks")]
        sparse.append(replace(base, mask="prefix"))
        padded = [replace(base, mask="padding", length=length) for length in (1024, 4096)]
        works = {
            "sparse": sparse,
            "sparse/padding": padded,
            "sparse+dropout": [replace(work, dropout=0.1) for work in sparse[1::2]],
            "sparse+dropout/padding": [replace(work, dropout=0.1) for work in padded],
            "sparse+bias16": [replace(base, mask="prefix", length=1024, bias=True)],
            "sparse+bias16/padding": [replace(padded[0], bias=True)],
            "dense": [
                replace(base, length=4096, batch=4),
                *(replace(base, dtype="fp32", batch=4, mask=mask) for mask in ("none", "causal")),
            ],
            "causal": [replace(base, mask="causal", length=4096)],
            "causal+dropout": [replace(base, mask="causal", length=4096, dropout=0.1)],
            "dense+dropout/short": [replace(base, length=512, dropout=0.1)],
            "causal+dropout/short": [replace(base, mask="causal", length=1024, dropout=0.1)],
            "dense/short": [replace(base, length=512)],
            "causal/short": [replace(base, mask="causal", length=512)],
        }
        for shape, group in works.items():
            for work in group:
                precision = "float" if work.dtype == "fp32" else "half"
                yield Job(work.label, work.call, candidates(dim, precision, shape), wave)
        decoding = product(n=[32, 64], stages=[3, 4], occupancy=[3, 4, 6], one_loop=[False, True])
        for batch, length in (32, 4096), (1, 65536):
            step = Decode(batch=batch, length=length, heads=32, kv_heads=8, head_dim=dim)
            yield Job(step.label, step.call, {f"attention/decode/half/d{dim}/dense": decoding})


JOBS = list(jobs())
