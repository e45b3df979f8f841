import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedformer as ff
from support.judge import DEVICE, on_kernels, randn
from support.modules import (
    HEADS,
    HIDDEN,
    WIDTH,
    assert_like_stock,
    encoder,
    fused_copy,
    ordinary_path,
    pattern,
    shaken,
    transformer,
)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def test_fuse_and_unfuse_change_no_state():
    model = nn.Sequential(nn.Embedding(4, WIDTH), transformer())
    parameters, keys = list(model.parameters()), list(model.state_dict())
    before = [(type(module), set(vars(module))) for module in model.modules()]
    assert ff.fuse(model, drop_padding=True, cuda_graphs=True) is model
    assert list(model.state_dict()) == keys and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(twin[1].encoder) is ff.nn.TransformerEncoder and twin[1].decoder.drop_padding
    assert not ff.fuse(model)[1].encoder.drop_padding
    assert ff.unfuse(model) is model
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


def test_an_optimizer_made_before_fuse_trains_the_same_model():
    stock, src, padding = encoder(1), randn(2, 5, WIDTH), pattern("xxxxx", "xx...")
    models = stock, copy.deepcopy(stock)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    ff.fuse(models[1], drop_padding=True)
    with on_kernels():
        for model, optimizer in [*zip(models, optimizers, strict=True)] * 2:
            optimizer.zero_grad()
            model(src, None, padding)[~padding].sin().mean().backward()
            optimizer.step()
    torch.testing.assert_close(models[1].state_dict(), stock.state_dict())


class LowRank(nn.Module):
    """Shows its base's weight, as PEFT's layers do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features, device=DEVICE)

    weight, bias = property(lambda self: self.base.weight), property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.extra(x)


class Halved(torch.Tensor):
    """A weight that means something other than its bytes, as a quantised one does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].as_subclass(torch.Tensor) / 2, *args[2:])
        return super().__torch_function__(function, types, args, kwargs)

    def new_empty(self, *args, **kwargs):
        return super().new_empty(*args, **kwargs).as_subclass(Halved)


class OwnFeedForward(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x).cumsum(1)


class OwnForward(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        assert src_key_padding_mask.is_floating_point()
        return super().forward(src, src_mask, src_key_padding_mask, is_causal) * 2


class OwnAttention(nn.MultiheadAttention):
    def forward(self, *args, key_padding_mask, **kwargs):
        return super().forward(*args, key_padding_mask=key_padding_mask - 1, **kwargs)[0] * 2, None


class OwnBlockOnTheDropIn(ff.nn.TransformerEncoderLayer):
    def _sa_block(self, x, *args, **kwargs):
        return -super()._sa_block(x, *args, **kwargs)


def _become(kind, child=""):
    return lambda layer: setattr(layer.get_submodule(child), "__class__", kind)


def _double(module, args, out):
    assert args[0].shape[:2] == (2, 5)
    return out * 2


CHANGES = {
    "linear1 has hooks": lambda layer: layer.linear1.register_forward_hook(_double),
    "norm2 has hooks": lambda layer: layer.norm2.register_forward_pre_hook(lambda module, args: args[0].sin()),
    "dropout has hooks": lambda layer: layer.dropout.register_full_backward_hook(lambda m, d, _: (d[0] * 2,)),
    "0 has hooks": lambda layer: layer.register_forward_hook(_double),
    "linear2 has hooks": lambda layer: prune.l1_unstructured(layer.linear2, "weight", 0.5),
    "dropout1 has its own forward": lambda layer: setattr(layer.dropout1, "forward", torch.sin),
    "LowRank": lambda layer: setattr(layer, "linear2", LowRank(layer.linear2)),
    "ParametrizedLinear": lambda layer: parametrizations.weight_norm(layer.linear1),
    "ParametrizedMultiheadAttention": lambda layer: parametrizations.weight_norm(layer.self_attn, "in_proj_weight"),
    "has an out_proj that": lambda layer: parametrizations.weight_norm(layer.self_attn.out_proj),
    "holds a Halved": lambda layer: setattr(
        layer.linear1, "weight", nn.Parameter(randn(HIDDEN, WIDTH).as_subclass(Halved))
    ),
    "OwnAttention": _become(OwnAttention, "self_attn"),
    "OwnForward": _become(OwnForward),
    "_ff_block is overridden": _become(OwnFeedForward),
    "_sa_block is overridden": _become(OwnBlockOnTheDropIn),
}


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.parametrize("after_fusing", [False, True])
def test_a_changed_child_is_called_and_explained(reason, after_fusing):
    stock, src, padding = encoder().eval(), randn(2, 5, WIDTH, grad=True), pattern("xxxxx", "xx...")
    fused = copy.deepcopy(stock)
    if after_fusing:
        with ff.backend("torch"):
            ff.fuse(fused, drop_padding=True)(src, None, padding)
    for model in stock, fused:
        torch.manual_seed(1)
        CHANGES[reason](model.layers[0])
    ff.fuse(fused, drop_padding=True)
    assert reason in ff.explain(fused)[0].reason

    results = []
    for model, context in (fused, ff.backend("torch")), (stock, ordinary_path()):
        with context:
            with torch.no_grad():  # where PyTorch's shortcuts apply
                inferred = model(src, None, padding)
            gradient = torch.autograd.grad(model(src, None, padding)[~padding].sin().sum(), src)
        results.append((inferred[~padding], gradient))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_layer_that_calls_its_children_still_attends_on_the_kernels():
    stock = encoder(1, batch_first=False).eval()
    stock.layers[0].linear1.register_forward_hook(lambda module, args, out: out.cumsum(0))
    assert_like_stock(stock, src=randn(5, 2, WIDTH), src_key_padding_mask=pattern("xxxxx", "xx..."))


def test_global_hooks_see_the_children():
    model, seen = fused_copy(encoder()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)), ff.backend("torch"):
        model(randn(1, 5, WIDTH))
    assert model.layers[1].linear1 in seen


class OwnConstructor(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, HEADS, HIDDEN, 0.0, batch_first=True)


class OwnEncoder(nn.TransformerEncoder):
    pass


@torch.no_grad()
def test_a_stack_fuses_subclasses_that_only_construct():
    stock = shaken(nn.TransformerEncoder(OwnConstructor(), 1)).eval()
    assert_like_stock(stock, kernels=("attention", "add_norm"), src=randn(1, 5, WIDTH))
    assert ff.unfuse(fused_copy(stock)).layers[0].activation_relu_or_gelu == 1


@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, OwnFeedForward])
@torch.no_grad()
def test_layers_under_a_subclassed_encoder_are_not_bypassed(kind):
    stock = shaken(OwnEncoder(kind(WIDTH, HEADS, HIDDEN, batch_first=True), 1)).eval()
    padding = pattern("xxxxx", "xx...")
    assert_like_stock(stock, real=~padding, src=randn(2, 5, WIDTH), src_key_padding_mask=padding)
    assert str(ff.explain(fused_copy(stock))[0]).startswith(
        "(model) [OwnEncoder]: left alone, because it is a subclass"
    )
    assert ff.unfuse(fused_copy(stock)).use_nested_tensor


def test_explain_names_only_what_matters():
    model = fused_copy(nn.ModuleDict({"a": encoder(), "b": encoder()}))
    model["b"].layers[1].norm1.register_forward_hook(_double)
    assert str(ff.explain(model)).splitlines() == [
        "a [TransformerEncoder]: fused",
        "b [TransformerEncoder]: partly fused, because layers.1.norm1 has hooks",
        "b.layers.0 [TransformerEncoderLayer]: fused",
        "b.layers.1 [TransformerEncoderLayer]: partly fused, because norm1 has hooks",
        "b.layers.1.self_attn [MultiheadAttention]: fused",
    ]


def test_fuse_says_when_it_has_nothing_to_do():
    with pytest.warns(UserWarning, match="left this Linear as it was"):
        ff.fuse(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        ff.fuse({})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
def test_jit_trace_records_the_pytorch_path():
    stock = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, device=DEVICE).eval()
    x, other = torch.randn(2, 2, 5, 32, device=DEVICE)
    traced = torch.jit.trace(ff.fuse(copy.deepcopy(stock)), x)
    torch.testing.assert_close(traced(other), stock(other), atol=1e-5, rtol=1e-5)
