"""`ff.scaled_dot_product_attention` against PyTorch's math backend."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import fusedformer as ff
from support.judge import DEVICE, check, on_kernels, randn


def math_backend(**arguments):
    if (mask := arguments.get("attn_mask")) is not None and mask.is_floating_point():
        arguments["attn_mask"] = mask.to(arguments["query"].dtype)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(**arguments)


def tensors(query=(1, 2), key=(1, 2), value=None, queries=5, keys=9, dtype=torch.float32):
    return {
        "query": randn(*query, queries, 16, dtype=dtype, grad=True),
        "key": randn(*key, keys, 16, dtype=dtype, grad=True),
        "value": randn(*(key if value is None else value), keys, 8, dtype=dtype, grad=True),
    }


CALLS = {
    "rank 2": lambda: tensors((), ()),
    "rank 3, mask for each head": lambda: tensors((2,), (2,)) | {"attn_mask": randn(2, 5, 9) > 0},
    "rank 5, mask over one batch axis": lambda: tensors((2, 2, 1), (2, 1, 1)) | {"attn_mask": randn(2, 1, 1, 9) > 0},
    "mixed ranks": lambda: tensors((2, 2), (2,), ()),
    "one query head": lambda: tensors((1, 1), (2, 2)),
    "one KV head needs no flag": lambda: tensors((1, 3), (1, 1)),
    "K and V head counts differ": lambda: tensors((1, 6), (1, 2), (1, 3)) | {"enable_gqa": True},
    "causal is top left": lambda: tensors(queries=2, keys=5) | {"is_causal": True},
    "trainable mask": lambda: tensors() | {"attn_mask": randn(5, 9, grad=True), "scale": -0.3},
    "float32 mask on float16": lambda: tensors(dtype=torch.float16) | {"attn_mask": randn(2, 1, 9)},
}


@pytest.mark.parametrize("name", CALLS)
def test_contract(name):
    check(ff.scaled_dot_product_attention, math_backend, ["attention_fwd"], **CALLS[name]())


def test_causal_and_mask_intersect():
    inputs, mask = tensors(), randn(5, 9) > 0
    with on_kernels():
        out = ff.scaled_dot_product_attention(**inputs, attn_mask=mask, is_causal=True)
    torch.testing.assert_close(out, math_backend(**inputs, attn_mask=mask.tril()))


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias(make, diagonal):
    inputs, mask = tensors(), torch.ones(5, 9, dtype=torch.bool, device=DEVICE).tril(diagonal)
    with on_kernels():
        out = ff.scaled_dot_product_attention(**inputs, attn_mask=make(5, 9))
    torch.testing.assert_close(out, math_backend(**inputs, attn_mask=mask))


def test_autocast_casts_inputs_and_masks():
    inputs, mask = tensors(), torch.zeros(5, 9, device=DEVICE)
    inputs["value"], mask[0] = inputs["value"].bfloat16(), torch.finfo(torch.float32).min
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels():
        out = ff.scaled_dot_product_attention(**inputs, attn_mask=mask)
    expected = math_backend(**{name: x.bfloat16() for name, x in inputs.items()}, attn_mask=mask)
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=0)
    assert not out[:, :, 0].any()  # the minimum overflowed to -inf, as it does in PyTorch


@pytest.mark.filterwarnings("ignore")
def test_nested_meta_and_vmap_go_to_pytorch():
    rows = [randn(3, 2, 16), randn(5, 2, 16)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    first = rows[0].transpose(0, 1)
    expected = math_backend(query=first, key=first, value=first)
    torch.testing.assert_close(ff.scaled_dot_product_attention(nested, nested, nested).unbind()[0], expected)
    torch.testing.assert_close(torch.vmap(ff.scaled_dot_product_attention)(first, first, first), expected)
    assert ff.scaled_dot_product_attention(*[first.to("meta")] * 3).shape == first.shape


def test_it_can_be_patched_over_pytorch(monkeypatch):
    inputs = tensors()
    expected = math_backend(**inputs)
    monkeypatch.setattr(F, "scaled_dot_product_attention", ff.scaled_dot_product_attention)
    with ff.backend("torch"):
        torch.testing.assert_close(F.scaled_dot_product_attention(**inputs), expected)


ERRORS = {
    "attn_mask must be bool": lambda: tensors() | {"attn_mask": torch.ones(5, 9, dtype=torch.int64, device=DEVICE)},
    "must broadcast": lambda: tensors() | {"attn_mask": randn(3, 1, 5, 9)},
    "more axes": lambda: tensors((2,), (2,)) | {"attn_mask": randn(1, 2, 5, 9)},
    "without enable_gqa": lambda: tensors((1, 4), (1, 2)),
    "must be a multiple": lambda: tensors((1, 3), (1, 2)) | {"enable_gqa": True},
    "v must have shape": lambda: tensors() | {"value": randn(1, 2, 8, 8)},
    "is_causal must be False": lambda: tensors() | {"attn_mask": causal_upper_left(5, 9), "is_causal": True},
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ff.scaled_dot_product_attention(**ERRORS[message]())
