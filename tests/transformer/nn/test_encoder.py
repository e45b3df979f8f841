import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from support.judge import DEVICE, on_kernels, randn
from support.modules import (
    HEADS,
    WIDTH,
    as_float,
    assert_like_stock,
    dropped_by_an_encoder,
    encoder,
    encoder_layer,
    fused_copy,
    future,
    ordinary_path,
    pattern,
    right_padding,
)

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:The PyTorch API of nested tensors")
ALL = ("attention", "add_norm", "feed_forward")
RIGHT = ("xxxxxx", "xx....", "......")
ANYWHERE = ("..xxxx", "x..x.x", "......")

MASKS = {
    "none": dict,
    "right": lambda: {"src_key_padding_mask": pattern(*RIGHT)},
    "anywhere": lambda: {"src_key_padding_mask": pattern(*ANYWHERE)},
    "nothing padded": lambda: {"src_key_padding_mask": right_padding(6, 6, 6, 6)},
    "all padded": lambda: {"src_key_padding_mask": right_padding(6, 0, 0, 0)},
    "-inf": lambda: {"src_key_padding_mask": as_float(pattern(*ANYWHERE))},
    "-1e4": lambda: {"src_key_padding_mask": as_float(pattern(*ANYWHERE[:2], "x....."), -1e4)},
    "bias and padding": lambda: {"src_key_padding_mask": as_float(pattern(*RIGHT)) + randn(3, 6)},
    "causal": lambda: {"mask": as_float(future(6))},
    "hint": lambda: {"mask": future(6), "is_causal": True},
    "causal and padding": lambda: {"mask": future(6), "src_key_padding_mask": pattern(*ANYWHERE)},
    "float causal and padding": lambda: {"mask": as_float(future(6)), "src_key_padding_mask": pattern(*RIGHT)},
    "wrong hint": lambda: {"mask": future(6).T, "is_causal": True, "src_key_padding_mask": pattern(*RIGHT)},
    "trainable": lambda: {"mask": randn(3 * HEADS, 6, 6, grad=True), "src_key_padding_mask": pattern(*RIGHT)},
}


def hold_to_stock(masks, drop, *, kernels=ALL, autocast=None, dtype=torch.float32, layers=2, **options):
    """Real positions match always. Padded ones do too, unless they are dropped: then they are the norm of zeros."""
    stock, masks = encoder(layers, **options).to(dtype), MASKS[masks]()
    padding = masks.get("src_key_padding_mask", right_padding(6, 6, 6, 6))
    padding = dropped_by_an_encoder(padding < -1e3 if padding.is_floating_point() else padding)
    padding = padding if options.get("batch_first", True) else padding.T
    out = assert_like_stock(
        stock,
        fused_copy(stock, drop_padding=drop),
        real=~padding if drop else None,
        kernels=kernels,
        autocast=autocast,
        src=randn(*padding.shape, WIDTH, dtype=dtype, grad=True),
        **masks,
    )
    if drop:
        assert (out[padding] == (0 if stock.norm is None else stock.norm.bias)).all()


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("drop", [False, True])
def test_every_mask_in_every_arrangement(masks, drop):
    for norm_first, norm, batch_first in (False, False, True), (True, True, False), (True, False, True):
        hold_to_stock(masks, drop, kernels=None, norm_first=norm_first, norm=norm, batch_first=batch_first)


@pytest.mark.parametrize(
    ("masks", "drop", "options"),
    [
        ("anywhere", True, {"norm": True}),
        ("causal and padding", True, {"norm_first": True, "batch_first": False}),
        ("anywhere", False, {"batch_first": False, "bias": False, "layers": 1}),
        ("trainable", False, {"norm_first": True, "norm": True}),
        ("all padded", True, {"layers": 1, "kernels": ()}),
        ("right", True, {"autocast": torch.bfloat16}),
        ("right", True, {"autocast": torch.bfloat16, "norm_first": True}),
        ("hint", False, {"dtype": torch.float16, "layers": 1}),
    ],
)
def test_trains_on_the_kernels(masks, drop, options):
    hold_to_stock(masks, drop, **options)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtypes_of_stock(norm_first, dtype):
    stock, src, padding = encoder(norm_first=norm_first), randn(3, 6, WIDTH, dtype=dtype), pattern(*RIGHT)
    with torch.autocast(DEVICE, torch.bfloat16), ff.backend("torch"):
        outputs = [
            model(src, None, padding) for model in (stock, fused_copy(stock), fused_copy(stock, drop_padding=True))
        ]
    assert len({out.dtype for out in outputs}) == 1


@pytest.mark.parametrize(
    "activation",
    ["relu", F.silu, nn.GELU("tanh"), nn.ReLU(), functools.partial(F.gelu, approximate="tanh"), torch.tanh],
    ids=["relu", "silu", "GELU tanh", "ReLU", "partial", "callable"],
)
@torch.no_grad()
def test_activations(activation):
    kernels = ("attention",) if activation is torch.tanh else ALL
    assert_like_stock(encoder_layer(activation=activation).eval(), kernels=kernels, src=randn(1, 6, WIDTH))


def test_rms_norms_and_unbatched_input():
    stock = encoder(1, norm_first=True)
    stock.norm, stock.layers[0].norm1 = (nn.RMSNorm(WIDTH, 1e-3, device=DEVICE) for _ in range(2))
    stock.layers[0].dropout1 = nn.Identity()
    padding = pattern(*ANYWHERE)[1]
    fused = fused_copy(stock, drop_padding=True)
    out = assert_like_stock(stock, fused, real=~padding, kernels=ALL, src=randn(6, WIDTH), src_key_padding_mask=padding)
    assert not out[padding].any()


@pytest.mark.parametrize(
    "situation",
    ["nested", "left", "training", "gradients", "mask", "pre-norm", "fast path off", "disabled", "hooked", "-1e9"],
)
def test_padding_is_zeroed_exactly_where_stock_zeroes_it(situation, monkeypatch):
    stock = encoder(norm=True, norm_first=situation == "pre-norm").train(situation == "training")
    stock.use_nested_tensor &= situation != "disabled"
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", situation != "fast path off")
    if situation == "hooked":
        stock.layers[1].register_forward_hook(lambda *_: None)
    padding = pattern("xxxxxx", "..xxxx" if situation == "left" else "xx....", "x.....")
    arguments = (randn(3, 6, WIDTH), future(6) if situation == "mask" else None)
    arguments += (as_float(padding, -1e9) if situation == "-1e9" else padding,)
    with torch.set_grad_enabled(situation == "gradients"), ff.backend("torch"):
        ours, theirs = (model(*arguments)[padding] == stock.norm.bias for model in (fused_copy(stock), stock))
    assert ours.all() == ours.any() == theirs.all() == (situation in ("nested", "hooked", "-1e9"))


@torch.no_grad()
def test_inference_never_reads_padded_tokens():
    stock, padding, src = encoder().eval(), pattern(*RIGHT), randn(3, 6, WIDTH)
    expected = assert_like_stock(stock, real=~padding, kernels=ALL, src=src, src_key_padding_mask=padding)
    with on_kernels():
        assert torch.equal(fused_copy(stock)(src.masked_fill(padding[..., None], torch.nan), None, padding), expected)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@torch.no_grad()
def test_nested_input(layout):
    stock = encoder(1).eval()
    x = torch.nested.as_nested_tensor([randn(5, WIDTH), randn(2, WIDTH)], layout=layout)
    for model in stock, stock.layers[0]:
        with on_kernels():
            out = fused_copy(model)(x)
        for ours, sample in zip(out.unbind(), x.unbind(), strict=True):
            torch.testing.assert_close(ours, model(sample))


def test_a_lone_layer_drops_padding_when_asked():
    stock, padding = encoder_layer(), pattern(*ANYWHERE)
    inputs = {"src": randn(3, 6, WIDTH), "src_key_padding_mask": padding}
    dropped = dropped_by_an_encoder(padding)
    out = assert_like_stock(stock, fused_copy(stock, drop_padding=True), real=~dropped, kernels=None, **inputs)
    assert not out[dropped].any()


@pytest.mark.parametrize("shape", [(0, 6), (3, 0)])
def test_empty_input(shape):
    padding = torch.zeros(shape, dtype=torch.bool, device=DEVICE)
    for drop in False, True:
        out = fused_copy(encoder(), drop_padding=drop)(randn(*shape, WIDTH), None, padding)
        out.sum().backward()
        assert out.shape == (*shape, WIDTH)


@pytest.mark.parametrize("child", ["dropout", "dropout1", "dropout2", "self_attn"])
@torch.no_grad()
def test_each_dropout_has_its_own_rate_and_flag(child):
    stock = encoder_layer(dropout=0.5).eval()
    setattr(getattr(stock, child).train(), "dropout" if child == "self_attn" else "p", 1.0)
    assert_like_stock(stock, kernels=ALL, src=randn(1, 6, WIDTH))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    model = fused_copy(encoder(1, dropout=0.3), drop_padding=True)
    src, padding, gradients = randn(2, 6, WIDTH, grad=True), pattern(*RIGHT[:2]), []
    for run in model, functools.partial(checkpoint, model, use_reentrant=reentrant):
        torch.manual_seed(1)
        with on_kernels():
            run(src, None, padding)[..., 0].sum().backward()
        gradients.append(src.grad)
        src.grad = None
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_torch_func_runs_on_pytorch():
    stock, padding, src = encoder(1), pattern("xx....", "x.x.x."), randn(2, 2, 6, WIDTH)
    fused = fused_copy(stock, drop_padding=True)

    def per_sample_gradients(model):
        def loss(parameters, x):
            return (torch.func.functional_call(model, parameters, (x, None, padding))[..., 0] * ~padding).sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), src)

    with ordinary_path():
        torch.testing.assert_close(per_sample_gradients(fused), per_sample_gradients(stock))


def test_bad_input_is_named():
    model = fused_copy(encoder())
    with pytest.raises(ValueError, match=r"src must be \[batch, length, 32\]"):
        model(randn(2, 6, 8))
    with pytest.raises(ValueError, match=r"src_key_padding_mask must have shape \[2, 6\]"):
        model(randn(2, 6, WIDTH), None, pattern(*RIGHT))
    with pytest.raises(TypeError, match=r"src must be torch\.float32 like the module"):
        model(randn(2, 6, WIDTH).half())
    with pytest.raises(ValueError, match=f"src must be on {DEVICE}"):
        model(randn(2, 6, WIDTH).to("meta"))
    with pytest.raises(RuntimeError, match="is_causal is a hint about mask"):
        model(randn(2, 6, WIDTH), is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True])
def test_a_full_size_ragged_batch(training):
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True, device=DEVICE)
    stock = nn.TransformerEncoder(layer, 2).train(training).to(torch.float32 if training else torch.bfloat16)
    padding = right_padding(512, 512, 8, 129, 300, 77, 256, 1, 190)
    src = randn(8, 512, 768, dtype=stock.layers[0].linear1.weight.dtype, grad=training)
    with torch.set_grad_enabled(training):
        options = {"real": ~padding, "kernels": ALL, "autocast": torch.bfloat16 if training else None}
        assert_like_stock(
            stock, fused_copy(stock, drop_padding=training), src=src, src_key_padding_mask=padding, **options
        )
