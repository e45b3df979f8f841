import inspect

import pytest
import torch
from torch import nn

import fusedformer as ff
from support.judge import DEVICE, on_kernels, randn
from support.modules import HEADS, WIDTH, as_float, assert_like_stock, fused_copy, future, pattern, shaken

PADDING = ("xxxxxxx", "x.xx...")


def stock(**options):
    return shaken(nn.MultiheadAttention(WIDTH, HEADS, **{"batch_first": True} | options))


def scattered(*shape):
    """A random mask that never blocks the first key."""
    return (torch.rand(shape, device=DEVICE) < 0.4).index_fill(-1, torch.tensor([0], device=DEVICE), False)


MASKS = {
    "none": dict,
    "bool": lambda: {"attn_mask": scattered(5, 7)},
    "per head": lambda: {"attn_mask": scattered(2 * HEADS, 5, 7)},
    "trainable": lambda: {"attn_mask": randn(2 * HEADS, 5, 7, grad=True)},
    "float padding": lambda: {"key_padding_mask": as_float(pattern(*PADDING), -2.0)},
    "both bool": lambda: {"attn_mask": scattered(5, 7), "key_padding_mask": pattern(*PADDING)},
    "both float": lambda: {"attn_mask": randn(5, 7), "key_padding_mask": as_float(pattern(*PADDING))},
    "float and bool": lambda: {"attn_mask": randn(5, 7), "key_padding_mask": pattern(*PADDING)},
    "bool and float": lambda: {"attn_mask": scattered(5, 7), "key_padding_mask": randn(2, 7)},
    "hint": lambda: {"attn_mask": future(5, 7), "is_causal": True},
    "wrong hint": lambda: {"attn_mask": scattered(5, 7), "is_causal": True},
    "hint and padding": lambda: {
        "attn_mask": scattered(5, 7),
        "is_causal": True,
        "key_padding_mask": pattern(*PADDING),
    },
}
OPTIONS = {
    "plain": {},
    "sequence first": {"batch_first": False, "bias": False},
    "widths": {"kdim": 24, "vdim": 40},
    "extra keys": {"add_bias_kv": True, "add_zero_attn": True},
}
pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")


def cross_inputs(module):
    tensors = randn(2, 5, WIDTH, grad=True), randn(2, 7, module.kdim, grad=True), randn(2, 7, module.vdim, grad=True)
    tensors = tensors if module.batch_first else [x.transpose(0, 1) for x in tensors]
    return dict(zip(("query", "key", "value"), tensors, strict=True))


@pytest.mark.parametrize("masks", MASKS)
def test_every_mask_with_every_option(masks):
    for options in OPTIONS.values():
        module = stock(**options)
        for weights in {"need_weights": False}, {}, {"average_attn_weights": False}:
            assert_like_stock(module, kernels=None, **cross_inputs(module), **MASKS[masks](), **weights)


@pytest.mark.parametrize(
    ("options", "masks"),
    [("plain", "trainable"), ("sequence first", "both bool"), ("widths", "hint"), ("extra keys", "float and bool")],
)
def test_trains_on_the_kernels(options, masks):
    module = stock(**OPTIONS[options])
    assert_like_stock(module, **cross_inputs(module), **MASKS[masks](), need_weights=False)


@pytest.mark.parametrize("average", [True, False])
@torch.no_grad()
def test_unbatched_self_attention_with_weights(average):
    x, masks = randn(7, WIDTH), {"attn_mask": scattered(HEADS, 7, 7), "key_padding_mask": pattern(*PADDING)[1]}
    assert_like_stock(stock().eval(), query=x, key=x, value=x, average_attn_weights=average, **masks)


@torch.no_grad()
def test_autocast_gives_the_dtypes_of_stock():
    x = randn(2, 7, WIDTH)
    assert_like_stock(stock(add_bias_kv=True), autocast=torch.bfloat16, query=x, key=x, value=x)


@torch.no_grad()
def test_a_sample_without_keys_has_zero_weights():
    module, x = fused_copy(stock()), randn(2, 3, WIDTH)
    with on_kernels():
        out, weights = module(x, x, x, pattern("xx.", "..."))
    assert not weights[1].any() and torch.equal(out[1], module.out_proj.bias.expand(3, -1))


@torch.no_grad()
def test_dropout_follows_the_training_flag():
    module, x = fused_copy(stock(dropout=0.5)), randn(1, 16, WIDTH)
    with on_kernels():
        assert 0.4 < (module(x, x, x, average_attn_weights=False)[1] == 0).float().mean() < 0.6
        assert module.eval()(x, x, x)[1].all()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_nested_input():
    module = stock().eval()
    x = torch.nested.as_nested_tensor([randn(5, WIDTH), randn(2, WIDTH)])
    with on_kernels():
        out, _ = fused_copy(module)(x, x, x, need_weights=False)
    for ours, sample in zip(out.unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(ours, module(sample, sample, sample)[0])


def test_two_large_masks_stay_apart(monkeypatch):
    from fusedformer.nn import masks

    monkeypatch.setattr(masks, "_MERGE_LIMIT", 0)
    module = stock()
    for name in "both bool", "float and bool", "bool and float":
        given = MASKS[name]()
        plan = masks.Masks(("", "", ""), given["attn_mask"], given["key_padding_mask"], False).plan(2, HEADS, 5, 7)
        assert {plan.keep.shape, plan.bias.shape} == {(1, 1, 5, 7), (2, 1, 1, 7)}
        assert_like_stock(module, kernels=None, **cross_inputs(module), **given)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: {"query": randn(2, 5, 8)}, ValueError, r"query must be \[batch, length, 32\]"),
        (lambda: {"key": randn(3, 7, WIDTH)}, ValueError, "key must have the batch size"),
        (lambda: {"value": randn(2, 6, WIDTH)}, ValueError, "value must be as long as key"),
        (lambda: {"attn_mask": future(7, 5)}, ValueError, r"attn_mask must have shape \[5, 7\]"),
        (lambda: {"attn_mask": scattered(2, 5, 7)}, ValueError, r"attn_mask must have shape \[4, 5, 7\]"),
        (lambda: {"key_padding_mask": pattern(*PADDING).long()}, TypeError, "key_padding_mask must be a bool"),
        (lambda: {"key_padding_mask": pattern(*PADDING).T}, ValueError, r"key_padding_mask must have shape \[2, 7\]"),
        (lambda: {"is_causal": True}, RuntimeError, "is_causal is a hint about attn_mask"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    module = fused_copy(stock())
    with pytest.raises(error, match=message):
        module(**cross_inputs(module) | arguments())


@pytest.mark.parametrize("name", ff.nn.__all__)
def test_drop_ins_take_the_arguments_of_stock(name):
    for method in "__init__", "forward":
        ours, theirs = (inspect.signature(getattr(getattr(home, name), method)).parameters for home in (ff.nn, nn))
        assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in theirs.values()]
