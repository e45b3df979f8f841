import pytest
import torch
from torch import nn

import fusedformer as ff
from support.judge import DEVICE, on_kernels, randn
from support.modules import (
    HEADS,
    HIDDEN,
    WIDTH,
    as_float,
    assert_like_stock,
    decoder,
    decoder_layer,
    encoder,
    fused_copy,
    future,
    pattern,
    shaken,
    transformer,
)

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:enable_nested_tensor")
ALL = ("attention", "add_norm", "feed_forward")


def target():
    return {"tgt_key_padding_mask": pattern("xxxxx", ".xx.x", "xx...")}


def source(value=None):
    padding = pattern("xxx....", "x.xxxxx", ".......")
    return {"memory_key_padding_mask": padding if value is None else as_float(padding, value)}


MASKS = {
    "none": dict,
    "causal": lambda: {"tgt_mask": as_float(future(5))},
    "target": target,
    "source": source,
    "source and hint": lambda: source() | {"tgt_mask": future(5), "tgt_is_causal": True},
    "usual": lambda: target() | source() | {"tgt_mask": as_float(future(5)), "tgt_is_causal": True},
    "-inf": lambda: target() | source(-torch.inf),
    "finite": lambda: target() | source(-1e4),
    "not causal": lambda: target() | source() | {"tgt_mask": future(5).T},
    "memory mask": lambda: target() | source() | {"memory_mask": randn(5, 7)},
    "memory hint": lambda: target() | {"memory_mask": future(5, 7), "memory_is_causal": True},
}


def hold_to_stock(stock, masks, drop, batch_first=True, **options):
    masks = MASKS[masks]()
    real = ~masks.get("tgt_key_padding_mask", pattern(*["xxxxx"] * 3))
    tgt, memory = randn(3, 5, WIDTH, grad=True), randn(3, 7, WIDTH, grad=True)
    if not batch_first:
        tgt, memory, real = (x.transpose(0, 1) for x in (tgt, memory, real))
    if isinstance(stock, nn.Transformer):
        inputs = {"src": memory, "src_key_padding_mask": masks.get("memory_key_padding_mask")}
    else:
        inputs = {"memory": memory}
    fused = fused_copy(stock, drop_padding=drop)
    out = assert_like_stock(stock, fused, real=real if drop else None, tgt=tgt, **inputs, **masks, **options)
    if drop:
        norm = getattr(getattr(stock, "decoder", stock), "norm", None)
        assert (out[~real] == (0 if norm is None else norm.bias)).all()


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("drop", [False, True])
def test_every_mask_in_every_module(masks, drop):
    hold_to_stock(decoder_layer(), masks, drop, kernels=None)
    hold_to_stock(decoder(norm_first=True, batch_first=False), masks, drop, batch_first=False, kernels=None)
    hold_to_stock(transformer(), masks, drop, kernels=None)
    hold_to_stock(transformer(batch_first=False), masks, drop, batch_first=False, kernels=None)


@pytest.mark.parametrize(("drop", "autocast"), [(False, torch.float16), (True, torch.bfloat16)])
def test_the_transformer_trains_on_the_kernels(drop, autocast):
    hold_to_stock(transformer(), "usual", drop, kernels=ALL, autocast=autocast)


@pytest.mark.parametrize("drop", [False, True])
def test_a_hooked_decoder_calls_its_children(drop):
    stock = decoder(norm=True)
    stock.layers[1].multihead_attn.register_forward_hook(lambda module, args, out: (out[0] * 2, None))
    hold_to_stock(stock, "usual", drop, kernels=None)


def test_memory_of_another_width_and_unbatched():
    stock = decoder(1)
    stock.layers[0].multihead_attn = shaken(nn.MultiheadAttention(WIDTH, HEADS, kdim=8, vdim=8, batch_first=True))
    assert_like_stock(stock, kernels=None, tgt=randn(5, WIDTH), memory=randn(7, 8))
    assert_like_stock(transformer(), kernels=None, src=randn(7, WIDTH), tgt=randn(5, WIDTH), tgt_mask=future(5))


@torch.no_grad()
def test_drop_ins_are_built_like_stock_and_load_its_checkpoints():
    models = []
    for home in nn, ff.nn:
        torch.manual_seed(0)
        models.append(home.Transformer(WIDTH, HEADS, 1, 1, HIDDEN, device=DEVICE).eval())
    stock, ours = models
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(shaken(stock).state_dict())
    assert_like_stock(stock, ours, kernels=ALL, src=randn(7, 2, WIDTH), tgt=randn(5, 2, WIDTH))
    assert all(note.fused and not note.reason for note in ff.explain(ours))


@torch.no_grad()
def test_a_custom_encoder_stays_as_given():
    custom = encoder(1)
    model = ff.nn.Transformer(WIDTH, HEADS, 1, 1, HIDDEN, custom_encoder=custom, batch_first=True, device=DEVICE)
    with on_kernels():
        assert model(randn(1, 7, WIDTH), randn(1, 5, WIDTH)).shape == (1, 5, WIDTH)
    assert model.encoder is custom and type(custom) is nn.TransformerEncoder


def test_compiles_into_one_graph_and_still_zeroes_padding():
    torch.compiler.reset()
    stock = transformer()
    fused = fused_copy(stock, drop_padding=True)
    fused.compile(fullgraph=True, backend="aot_eager")
    masks = MASKS["usual"]()
    inputs = {"src": randn(3, 7, WIDTH), "tgt": randn(3, 5, WIDTH)}
    inputs |= {"src_key_padding_mask": masks["memory_key_padding_mask"], **masks}
    real = ~masks["tgt_key_padding_mask"]
    out = assert_like_stock(stock, fused, real=real, kernels=(), autocast=torch.bfloat16, **inputs)
    assert (out[~real] == stock.decoder.norm.bias.to(out.dtype)).all()


def test_bad_input_is_named():
    model = fused_copy(decoder())
    with pytest.raises(ValueError, match="memory must have the batch size"):
        model(randn(3, 5, WIDTH), randn(2, 7, WIDTH))
    with pytest.raises(ValueError, match=r"memory_mask must have shape \[5, 7\]"):
        model(randn(3, 5, WIDTH), randn(3, 7, WIDTH), memory_mask=future(5))
