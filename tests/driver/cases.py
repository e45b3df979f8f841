"""Each case makes new inputs and returns a call. No kernel runs, so no call may depend on a kernel's results."""

import functools

import torch

import fusedformer as ff
from fusedformer.kernels.rotary.api import rotary_from_tables


def zeros(*shape, dtype=torch.bfloat16, grad=False):
    return torch.zeros(shape, dtype=dtype, requires_grad=grad)


def call(function, *args, **kwargs):
    def run():
        out = function(*args, **kwargs)
        out = out[0] if isinstance(out, tuple) else out
        if out.requires_grad:
            out.backward(torch.zeros_like(out))

    return run


def norm():
    x, residual, weight = zeros(33, 256, grad=True), zeros(33, 256, grad=True), zeros(256, grad=True)
    return call(ff.add_norm, x, residual, weight, dropout_p=0.1)


def rotary():
    q, k, _ = zeros(2, 9, 8, 64).transpose(1, 2).split([4, 2, 2], 1)
    return call(ff.rotary, q, k, zeros(2, 9, dtype=torch.int64), inv_freq=zeros(32, dtype=torch.float32))


def rotary_tables():
    q, k = zeros(2, 4, 9, 64), zeros(2, 2, 9, 64)
    return call(rotary_from_tables, q, k, zeros(1, 9, 32), zeros(1, 9, 32))


def relative_attention():
    return call(ff.self_attention, zeros(1, 200, 3, 2, 64, grad=True), relative_bias=zeros(2, 257, grad=True))


def packed_attention():
    return call(ff.self_attention, zeros(2, 200, 3, 2, 128, grad=True), ff.Mask(causal=True))


def decoding():
    mask = ff.Mask(key_lengths=torch.full((2,), 700, dtype=torch.int32))
    return call(ff.attention, zeros(2, 4, 1, 64), zeros(2, 1, 900, 64), zeros(2, 1, 900, 64), mask)


def masked_attention():
    q, k, v = (zeros(1, 2, 200, 64) for _ in range(3))
    mask = ff.Mask(keep=zeros(200, 200, dtype=torch.bool))
    return call(ff.attention, q, k, v, mask, bias=zeros(2, 200, 200, grad=True))


def feed_forward(dtype, grad):
    x, w_in, w_out, b_in = (
        zeros(*shape, dtype=dtype, grad=grad) for shape in [(2100, 64), (256, 64), (64, 256), [256]]
    )
    return call(ff.feed_forward, x, w_in, w_out, b_in=b_in)


def experts():
    x, weights, indices = zeros(600, 64), zeros(600, 2), zeros(600, 2, dtype=torch.int64)
    matrices = {"w_in": zeros(4, 128, 64), "w_gate": zeros(4, 128, 64), "w_out": zeros(4, 64, 128)}
    return call(ff.experts, x=x, weights=weights, indices=indices, **matrices)


def layer():
    model = ff.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True, dtype=torch.bfloat16).eval()
    return call(model.requires_grad_(False), zeros(2, 100, 128))


CASES = {
    "norm, training": norm,
    "rotary": rotary,
    "rotary from tables": rotary_tables,
    "attention, trainable relative bias": relative_attention,
    "attention, packed, training": packed_attention,
    "attention, decoding": decoding,
    "attention, mask tensor and trainable bias": masked_attention,
    "feed-forward, training": functools.partial(feed_forward, torch.bfloat16, True),
    "feed-forward, float32": functools.partial(feed_forward, torch.float32, False),
    "experts": experts,
    "encoder layer": layer,
}
