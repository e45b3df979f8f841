"""Interleaved pairs, tables by position, and caches in pages."""

import pytest
import torch

import fusedformer as ff
from support.attention import ints
from support.judge import DEVICE, DTYPES, check, randn

INV_FREQ = 100 ** -(torch.arange(6, device=DEVICE) / 6)


def textbook(q, k, positions, inv_freq, interleaved):
    angles = positions[:, None] * inv_freq.double()
    cos, sin = (x.repeat_interleave(2, -1).to(q.dtype) for x in (angles.cos(), angles.sin()))

    def rotate(x):
        turned = torch.stack([-x[..., 1:12:2], x[..., 0:12:2]], -1).flatten(-2)
        return torch.cat([x[..., :12] * cos + turned * sin, x[..., 12:]], -1)

    return rotate(q), rotate(k)


@pytest.mark.parametrize("dtype", DTYPES)
def test_interleaved_pairs(dtype):
    q, k = randn(2, 3, 4, 20, dtype=dtype, grad=True), randn(2, 1, 4, 20, dtype=dtype, grad=True)
    inputs = {"q": q, "k": k, "positions": ints(0, 5, 900, 3), "inv_freq": INV_FREQ, "interleaved": True}
    check(ff.rotary, textbook, ["rotary_kernel"], **inputs)
    with ff.backend("torch"):
        torch.testing.assert_close(ff.rotary(**inputs), textbook(**inputs), atol=8 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_tokens_outside_the_table_are_not_written(backend):
    x, caches, table = randn(1, 1, 7, 16), torch.zeros(2, 3, 1, 4, 16, device=DEVICE), ints(2, 0, -1, 3).view(2, 2)
    positions, sequences = ints(1, 6, -1, 8, 0, 4, 0), ints(0, 0, 0, 0, 1, 1, 2)
    angles = torch.arange(7, device=DEVICE)[:, None] * INV_FREQ
    options = {
        "sequences": sequences,
        "block_table": table,
        "tables": (angles.cos(), angles.sin()),
        "interleaved": True,
    }
    with ff.backend(backend):
        q, k = ff.rotary_into_cache(x, x, x, positions, *caches, inv_freq=None, **options)
    expected = torch.zeros_like(caches)
    expected[:, [2, 0], 0, [1, 2]] = torch.stack([textbook(x, x, positions, INV_FREQ, True)[1], x])[:, 0, 0, :2]
    torch.testing.assert_close(caches, expected)
    assert q.isnan().any(-1).flatten().tolist() == k.isnan().any(-1).flatten().tolist() == [0, 0, 1, 1, 0, 0, 0]
