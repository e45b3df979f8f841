"""The drop-ins run whatever the stock modules would run, and read the attributes that those read."""

import copy
import functools
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedformer as ff
from fusedformer.layer.patches import patched_function, patched_method
from support.judge import DEVICE, randn
from support.modules import (
    HEADS,
    WIDTH,
    as_float,
    assert_like_stock,
    decoder,
    encoder,
    encoder_layer,
    fused_copy,
    future,
    pattern,
    shaken,
    transformer,
)

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:enable_nested", "ignore:The PyTorch")


def bent(original):
    @functools.wraps(original)
    def patch(*args, **keywords):
        out = original(*args, **keywords)
        return (out[0].sin(), out[1]) if isinstance(out, tuple) else out.sin()

    return patch


def assert_same(fused, stock, *args, **keywords):
    with ff.backend("torch"):
        out = fused(*args, **keywords)
    torch.testing.assert_close(out, stock(*args, **keywords), atol=2e-5, rtol=2e-5)
    return out


PATCHES = [
    *((kind, "forward") for kind in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.GELU, *ff.nn.transformer.DROP_INS)),
    *((nn.TransformerEncoderLayer, name) for name in ("_sa_block", "_ff_block", "__call__")),
    *((nn.TransformerDecoderLayer, name) for name in ("_sa_block", "_mha_block", "_ff_block")),
    (nn.Linear, "__call__"),
    *((F, name) for name in ("layer_norm", "gelu", "multi_head_attention_forward", "scaled_dot_product_attention")),
]


@pytest.mark.parametrize(("owner", "name"), PATCHES, ids=lambda x: getattr(x, "__name__", x))
def test_a_patch_runs_until_it_is_undone(owner, name):
    stock, padding = transformer(), pattern("xxxxx", "xx...")
    stock.encoder.layers[0].activation = nn.GELU()
    inputs = (randn(2, 5, WIDTH), randn(2, 4, WIDTH), None, future(4), None, padding, None, padding)
    fused = fused_copy(stock, drop_padding=True)
    before = assert_same(fused, stock, *inputs)
    with mock.patch.object(owner, name, bent(getattr(owner, name))):
        for model in fused, fused_copy(stock):
            assert not torch.allclose(assert_same(model, stock, *inputs), before, atol=1e-3)
            assert re.search("patched|activation is not a plain", str(ff.explain(model)))
    assert torch.equal(assert_same(fused, stock, *inputs), before) and "patched" not in str(ff.explain(fused))


@pytest.mark.parametrize(
    "patch",
    [mock.Mock(), lambda self, x: x, torch.no_grad()(nn.Linear.forward), nn.Identity.forward, functools.partial(abs)],
    ids=["mock", "lambda", "decorator", "neighbour", "partial"],
)
def test_every_form_of_patch_is_noticed(patch):
    assert not patched_method(nn.Linear) and not patched_function(F, "linear", "relu")
    with mock.patch.object(nn.Linear, "forward", patch), mock.patch.object(F, "relu", patch):
        assert patched_method(nn.Linear) == "Linear.forward" and patched_function(F, "linear", "relu") == "relu"


def test_a_patch_from_before_the_import_is_noticed():
    program = """
import functools, torch
original = torch.nn.Linear.forward
torch.nn.Linear.forward = functools.wraps(original)(lambda self, x: original(self, x) * 2)
from fusedformer.layer.patches import patched_method
print(patched_method(torch.nn.Linear))
"""
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert result.stdout == "Linear.forward\n", result.stderr


def test_a_patch_compiles_into_one_graph(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(nn.LayerNorm, "forward", bent(nn.LayerNorm.forward))
    stock = encoder(1)
    assert_same(torch.compile(fused_copy(stock), fullgraph=True, backend="eager"), stock, randn(2, 5, WIDTH))


def test_other_code_gets_the_arguments_that_pytorch_passes():
    padding, x, calls = pattern("xxxxx", "xx..."), randn(2, 5, WIDTH), []

    def note(module, args, keywords):
        calls.append({name: getattr(value, "dtype", value) for name, value in keywords.items()})

    cases = (encoder(1), (x, future(5), padding)), (decoder(1), (x, x, future(5), None, padding, padding))
    for stock, inputs in cases:
        for module in stock.layers[0], stock.layers[0].self_attn:
            module.register_forward_pre_hook(note, with_kwargs=True)
        assert_same(fused_copy(stock), stock, *inputs)
        assert calls[:2] == calls[2:]
        calls.clear()


class LayerDrop(nn.ModuleList):
    def __iter__(self):
        return (layer for layer in super().__iter__() if torch.rand(()) < 0.5)


def test_a_list_that_skips_layers_is_iterated_once():
    stock, x = encoder(4), randn(1, 5, WIDTH)
    stock.layers = LayerDrop(stock.layers)
    fused = fused_copy(stock)
    for seed in range(4):
        assert_same(*(lambda x, m=m, s=seed: (torch.manual_seed(s), m(x))[1] for m in (fused, stock)), x)


def _resize(layer):
    layer.linear1, layer.linear2 = (shaken(nn.Linear(*sizes)) for sizes in ((WIDTH, 24), (24, WIDTH, False)))


ATTRIBUTES = {
    "heads": lambda layer: setattr(layer.self_attn, "num_heads", np.int64(2 * HEADS)),
    "head_dim": lambda layer: setattr(layer.self_attn, "head_dim", 3),
    "resized": _resize,
    "norm_first": lambda layer: setattr(layer, "norm_first", True),
    "default eps": lambda layer: setattr(layer, "norm1", shaken(nn.RMSNorm(WIDTH))),
    "no affine": lambda layer: setattr(layer, "norm2", nn.LayerNorm(WIDTH, elementwise_affine=False)),
    "activation": lambda layer: setattr(layer, "activation", F.silu),
    "zero key": lambda layer: setattr(layer.self_attn, "add_zero_attn", True),
    "own block": lambda layer: setattr(layer, "_ff_block", torch.sin),
}


@pytest.mark.parametrize("name", ATTRIBUTES)
@pytest.mark.parametrize("hooked", [False, True])
def test_an_attribute_changed_after_construction(name, hooked):
    stock = encoder(2)
    stock.num_layers = 1
    ATTRIBUTES[name](stock.layers[1])
    if hooked:  # The attention module's own forward runs then.
        stock.layers[1].dropout.register_forward_hook(lambda *_: None)
    inputs = {"src": randn(2, 5, WIDTH), "src_key_padding_mask": as_float(pattern("xxxxx", "xx..."))}
    assert_like_stock(stock, kernels=None, **inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_default_eps_of_rms_norm(dtype):
    stock = encoder_layer(norm_first=True)
    stock.norm1 = nn.RMSNorm(WIDTH, device=DEVICE)
    stock, x = stock.to(dtype), randn(1, 5, WIDTH, dtype=dtype) * 1e-4
    fused, tolerance = fused_copy(stock), 30 * torch.finfo(dtype).eps
    assert not ff.explain(fused)[0].reason
    with ff.backend("torch"):
        torch.testing.assert_close(fused(x), stock(x), atol=tolerance, rtol=tolerance)


def test_unfuse_after_a_wrapper_has_kept_the_fused_forward():
    stock, padding = transformer(), pattern("xxxxx", "xx...")
    model = ff.fuse(copy.deepcopy(stock), drop_padding=True)
    for module in model.modules():
        module.forward = functools.partial(module.forward)
    inputs = (randn(2, 5, WIDTH), randn(2, 5, WIDTH), None, None, None, padding, padding, padding)
    with ff.record_paths() as paths:
        assert_same(ff.unfuse(model), stock, *inputs)
    assert not paths
