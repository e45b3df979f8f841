"""Attention under mask functions: the usual ones, and some that together have every kind of step."""

import torch

import fusedformer as ff
from compile.cases_attention import call, lengths, meta

IDS, PREFIX, BLOCKS = meta(2, 2001, dtype=torch.int64), lengths(), meta(4, 16, 16, dtype=torch.bool)


def window(b, h, q, kv):
    return (q >= kv) & (q - kv < 256)


def documents(b, h, q, kv):
    return (q >= kv) & (IDS[b, q] == IDS[b, kv])


def every_step(b, h, q, kv):
    times = meta(2001, dtype=torch.float16)
    near = ((times[q] * 0.5 - times[kv]).abs().sqrt() / 3).floor().clamp(max=9) < times[0].double() * times[kv]
    return (
        torch.where(near, (q - kv) % 5 == (kv >> 1) * h, ~BLOCKS[h, q // 128, kv // 128]) ^ (q << 1 <= kv).int().bool()
    )


def logarithms(b, h, q, kv):
    return ((q - kv).log2().ceil() < kv % 8) | ((kv - q).exp() > (q + kv).log())


def sliding_tiles(b, h, q, kv):
    """A video's three axes, with more numbers than a program has slots."""
    keep = (q < 1944) & (kv < 1944)
    for size in 27 * 36, 9 * 36, 36:
        centre, tile = (q // size % 3).clamp(1, 1), kv // size % 3
        keep = keep & (tile >= centre - 1) & (tile <= centre + 1)
    return keep | (kv >= 1944)


CASES = {
    "sliding tiles": lambda: call(mask=ff.Mask(function=sliding_tiles)),
    "window": lambda: call(mask=ff.Mask(function=window)),
    "prefix": lambda: call(mask=ff.Mask(function=lambda b, h, q, kv: (kv <= q) | (kv < PREFIX[b]))),
    "documents in blocks": lambda: call(
        mask=ff.Mask(function=lambda b, h, q, kv: documents(b, h, q, kv) & BLOCKS[h, q // 128, kv // 128])
    ),
    "documents, dim 128": lambda: call(128, mask=ff.Mask(function=documents)),
    "documents, dropout, trainable bias": lambda: call(
        mask=ff.Mask(function=documents), dropout_p=0.1, bias=meta(1, 4, 2001, 2001, grad=True)
    ),
    "prefix, decoding": lambda: call(
        128, 1, kv_heads=1, mask=ff.Mask(function=lambda b, h, q, kv: kv < PREFIX[b]), train=False
    ),
    "every step, packed": lambda: call(batch=1, mask=ff.Mask(function=every_step, cu_seqlens=lengths(9)), train=False),
    "logarithms": lambda: call(mask=ff.Mask(function=logarithms), train=False),
}
PORTABLE = ["window"]
