"""Repairs to Triton's interpreter that a kernel's values would show only on some versions of it."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def copy_if_positive(source, flag, out):
    lanes = tl.arange(0, 4)
    tl.store(out + lanes, tl.load(source + lanes, (tl.load(flag) > 0) & (lanes < 3), -1.0))


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("flag", "expected"), [(2, [0, 1, 2, -1]), (0, [-1, -1, -1, -1])])
def test_a_scalar_comparison_broadcasts_into_a_mask(dtype, flag, expected):
    out = torch.empty(4)
    copy_if_positive[(1,)](torch.arange(4.0), torch.tensor([flag], dtype=dtype), out)
    assert out.tolist() == expected
