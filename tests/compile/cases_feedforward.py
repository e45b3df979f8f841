"""Calls that cover every feature of the feed-forward kernels."""

import torch

import fusedformer as ff

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def call(function, dtype, train, shapes, flipped=(), **others):
    tensors = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    tensors |= {name: tensors[name].mT.contiguous().mT for name in flipped}
    out = function(**{name: tensor.requires_grad_(name in train) for name, tensor in tensors.items()}, **others)
    if train:
        out.backward(torch.empty_like(out))


def feed_forward(tokens, width, hidden, dtype, train=(), gated=False, **options):
    shapes = {"x": (tokens, width), "w_in": (hidden, width), "w_out": (width, hidden)}
    shapes |= {"w_gate": (hidden, width)} if gated else {"b_in": hidden, "b_out": width}
    call(ff.feed_forward, dtype, shapes if train is True else train, shapes, **options)


def experts(tokens, dtype, train=False, packed_gate=False):
    shapes = {"x": (tokens, 2048), "weights": (tokens, 8), "w_out": (64, 2048, 768)}
    shapes |= {"w_in": (64, 1536, 2048)} if packed_gate else {"w_in": (64, 768, 2048), "w_gate": (64, 768, 2048)}
    indices = torch.empty(tokens, 8, dtype=torch.int64, device="meta")
    call(ff.experts, dtype, shapes if train else (), shapes, indices=indices, packed_gate=packed_gate)


BIASED = {"x": (16384, 2048), "w_in": (5632, 2048), "w_gate": (5632, 2048), "w_out": (2048, 5632)}
BIASED |= {"b_in": 5632, "b_gate": 5632}

CASES = {
    "gelu inference": lambda: feed_forward(11611, 768, 3072, BF16),
    "gelu with dropout": lambda: feed_forward(11611, 768, 3072, BF16, train=True, dropout_p=0.1),
    "relu with dropout": lambda: feed_forward(11611, 768, 3072, BF16, train=True, dropout_p=0.1, activation="relu"),
    "gelu": lambda: feed_forward(11611, 768, 3072, BF16, train=True),
    "silu": lambda: feed_forward(11611, 768, 3072, BF16, train=True, activation="silu"),
    "quick gelu": lambda: feed_forward(11611, 768, 3072, BF16, train=True, activation="quick_gelu"),
    "squared relu": lambda: feed_forward(11611, 768, 3072, BF16, train=True, activation="relu2"),
    "gelu with dropout, no gradients": lambda: feed_forward(11611, 768, 3072, BF16, dropout_p=0.1),
    "swiglu in float16": lambda: feed_forward(16384, 2048, 5632, FP16, train=True, gated=True, activation="silu"),
    "swiglu": lambda: feed_forward(16384, 2048, 5632, BF16, train=True, gated=True, activation="silu"),
    "swiglu with biases": lambda: call(ff.feed_forward, BF16, BIASED, BIASED, activation="silu"),
    "one token, weights as GPT-2 stores them": lambda: feed_forward(
        1, 768, 3072, FP16, flipped=["w_in", "w_out"], activation="gelu_tanh"
    ),
    "unaligned, size 1": lambda: feed_forward(77, 1, 333, FP16, train=["b_in"], activation="relu", dropout_p=0.1),
    "float32": lambda: feed_forward(11611, 768, 3072, FP32, train=["w_in"]),
    "experts": lambda: experts(8192, BF16, train=True, packed_gate=True),
    "experts, one token": lambda: experts(1, BF16, train=True),
    "experts in float16": lambda: experts(8192, FP16, train=True),
    "float32, long odd rows": lambda: call(ff.linear, FP32, (), {"x": (512, 50257), "weight": (768, 50257)}),
}
PORTABLE = ["gelu inference", "swiglu", "float32"]
