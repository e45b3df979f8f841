"""`drop_padding=True` computes every padded position that something reads."""

import pickle

import pytest
import torch
from torch import nn

import fusedformer as ff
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
RIGHT = ("xxxxx", "xx...", "x....")
ANYWHERE = ("..xxx", "xx...", ".x.x.", ".....")


@pytest.fixture
def tokens(monkeypatch):
    """How many tokens each run of a stack has computed, without those that a GPU adds to round the count."""
    counts, run = [], ff.nn.stack.Stack.run

    def counting(stack, x, mask, *rest):
        boundaries = mask.intervals.cu_queries
        counts.append(x.shape[:-1].numel() if boundaries is None else int(boundaries[-1]))
        return run(stack, x, mask, *rest)

    monkeypatch.setattr(ff.nn.stack.Stack, "run", counting)
    return counts


def hold_to_stock(stock, kernels=None, **inputs):
    """The whole output counts, with its gradients."""
    fused = fused_copy(stock, drop_padding=True)
    assert_like_stock(stock, fused, kernels=kernels, **inputs)
    return fused


CROSS = {
    "none": lambda source: (source, None),
    "fewer": lambda source: (source, pattern("xxxxx", "xxxx.", "x....")),
    "others": lambda source: (source, source.flip(1)),
    "weak": lambda source: (source, as_float(source, -3.0)),
    "weak on both sides": lambda source: (as_float(source, -3.0),) * 2,
    "an empty source": lambda source: (as_float(pattern(*RIGHT[:2], "....."), -1e9),) * 2,
}


@pytest.mark.parametrize("case", CROSS)
def test_a_decoder_that_sees_the_sources_padding(case, tokens):
    source, cross = CROSS[case](pattern(*RIGHT))
    masks = {"src_key_padding_mask": source, "memory_key_padding_mask": cross}
    hold_to_stock(transformer(), src=randn(3, 5, WIDTH, grad=True), tgt=randn(3, 4, WIDTH), **masks)
    assert tokens[0] == 15


@pytest.mark.parametrize("cross", [RIGHT, ("xxx..", "x....", "x....")])
def test_a_source_whose_padding_is_hidden_is_packed(cross, tokens):
    masks = {"src_key_padding_mask": pattern(*RIGHT), "memory_key_padding_mask": as_float(pattern(*cross), -1e9)}
    hold_to_stock(transformer(), src=randn(3, 5, WIDTH, grad=True), tgt=randn(3, 4, WIDTH), **masks)
    assert tokens[0] == 8


@torch.no_grad()
def test_the_zeros_of_the_nested_path_are_what_a_decoder_sees():
    stock, inputs = transformer().eval(), (randn(3, 5, WIDTH), randn(3, 4, WIDTH))
    with ff.backend("torch"):
        outputs = [
            m(*inputs, src_key_padding_mask=pattern(*RIGHT)) for m in (fused_copy(stock, drop_padding=True), stock)
        ]
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=2e-5)


def test_large_scores_show_through_a_mask_of_minus_1e4():
    stock, padding = encoder(1), pattern(*RIGHT)
    src, mask = randn(3, 5, WIDTH) * 300, as_float(padding, -1e4)
    with ff.backend("torch"):
        out = fused_copy(stock, drop_padding=True)(src, None, mask)
    assert not torch.allclose(stock(src, None, mask)[~padding], stock(src, None, padding)[~padding], atol=0.1)
    torch.testing.assert_close(out[~padding], stock(src, None, mask)[~padding], atol=2e-5, rtol=2e-5)
    assert not out[padding].any()


@pytest.mark.parametrize("build", ["whole", "pickled without reads", "apart", "attention"])
def test_a_memory_that_the_caller_hands_over_keeps_its_padding(build):
    stock = nn.ModuleDict({"encoder": encoder(1), "decoder": decoder(1)})
    if build == "attention":
        stock["decoder"] = nn.MultiheadAttention(WIDTH, HEADS)
    elif build != "apart":
        stock = transformer()
    fused = fused_copy(stock, drop_padding=True)
    if build == "pickled without reads":
        del fused.encoder.reads
        fused = pickle.loads(pickle.dumps(fused))
    inputs = {"src": randn(3, 5, WIDTH), "src_key_padding_mask": pattern(*RIGHT)}
    assert_like_stock(stock.encoder, fused.encoder, kernels=None, **inputs)
    assert ("cross-attention may read" in str(ff.explain(fused))) == (build in ("apart", "attention"))


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder = encoder(2, norm=True, **options)
        self.head = shaken(nn.Sequential(nn.Dropout(0.0), nn.Linear(WIDTH, 3)))


class First(Model):
    def forward(self, x, padding):
        return self.head(self.encoder(x, src_key_padding_mask=padding)[:, 0])


class Ends(Model):
    def encode(self, x, padding):
        return self.encoder(x.transpose(0, 1), src_key_padding_mask=padding).transpose(0, 1)

    def forward(self, x, padding):
        scores = self.head(self.encode(x, padding))
        return scores[:, -1, :] - scores[:, 0]


class MaskedMean(Model):
    def forward(self, x, padding):
        keep = (padding == 0).unsqueeze(-1).to(x.dtype)
        hidden = self.encoder(x, src_key_padding_mask=padding)
        return self.head((hidden * keep).sum(1) / keep.sum(1).clamp(min=1))


class Mean(Model):
    def forward(self, x, padding):
        hidden = self.encoder(x, src_key_padding_mask=padding)
        if self.training:
            hidden = hidden.mean(1)
        return self.head(hidden)


class Reconstructs(Model):
    def forward(self, x, padding):
        return self.head(self.encoder(x, src_key_padding_mask=padding))[padding]


class Convolves(Model):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv1d(5, 2, 3, device=DEVICE)

    def forward(self, x, padding):
        return self.head(self.encoder(x, src_key_padding_mask=padding))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([encoder_layer(), encoder_layer()])

    def forward(self, x, padding):
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x[:, -1]


class MasksOnlyOnce(Layers):
    def forward(self, x, padding):
        return self.layers[1](self.layers[0](x, src_key_padding_mask=padding))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Ends(batch_first=False)

    def forward(self, x, padding):
        return self.inner.encode(x, padding).amax(1)


# Each model, and how many of the 20 positions of ANYWHERE its first stack computes. Seven are real.
MODELS = {
    "first": (First, 10),
    "ends": (lambda: Ends(batch_first=False), 13),
    "masked mean": (MaskedMean, 9),
    "layers": (Layers, 12),
    "mean": (Mean, 20),
    "reconstructs": (Reconstructs, 20),
    "convolves": (Convolves, 20),
    "masks only once": (MasksOnlyOnce, 20),
    "outer": (Outer, 20),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_head_reads_what_it_reads_in_the_stock_model(name, tokens):
    build, count = MODELS[name]
    fused = hold_to_stock(build(), x=randn(4, 5, WIDTH, grad=True), padding=pattern(*ANYWHERE))
    assert tokens[0] == count
    assert ("so padding is computed" in str(ff.explain(fused))) == (count == 20)


def test_padded_queries_train_on_the_kernels():
    stock = Ends(batch_first=False)
    del stock.encoder.layers[1]
    hold_to_stock(stock, ("attention",), x=randn(4, 5, WIDTH, grad=True), padding=pattern(*ANYWHERE))


@pytest.mark.parametrize("build", [First, Layers])
@pytest.mark.parametrize("value", [-3.0, -1e4, -1e9, -torch.inf])
@torch.no_grad()
def test_heads_under_float_masks(build, value):
    stock, inputs = build(), (randn(4, 5, WIDTH), as_float(pattern(*ANYWHERE), value))
    with ff.backend("torch"):
        torch.testing.assert_close(fused_copy(stock, drop_padding=True)(*inputs), stock(*inputs), atol=1e-3, rtol=0)


@pytest.mark.parametrize("build", [First, MaskedMean])
def test_right_padding_is_all_dropped_below_a_head(build, tokens):
    hold_to_stock(build(), x=randn(3, 5, WIDTH), padding=pattern(*RIGHT))
    assert tokens == [8]


def test_a_container_of_encoders_drops_padding_as_they_do_alone(tokens):
    fused = fused_copy(nn.ModuleDict({"text": encoder(1)}), drop_padding=True)
    with ff.backend("torch"):
        fused["text"](randn(3, 5, WIDTH), None, pattern(*RIGHT))
    assert tokens == [8]


def test_the_first_position_under_a_causal_mask_and_of_a_single_token():
    stock = encoder(1)
    fused, real = fused_copy(stock, drop_padding=True), pattern(".x...")
    masks = {"mask": future(5), "src_key_padding_mask": pattern("..xxx")}
    assert_like_stock(stock, fused, real=real, kernels=None, src=randn(1, 5, WIDTH), **masks)
    hold_to_stock(Ends(batch_first=False), x=randn(2, 1, WIDTH), padding=pattern(".", "x"))


def test_a_final_norm_that_mixes_positions():
    stock = encoder(1)
    stock.norm = nn.LayerNorm((5, WIDTH), device=DEVICE)
    fused = hold_to_stock(stock, src=randn(3, 5, WIDTH), src_key_padding_mask=pattern(*RIGHT))
    assert ff.explain(fused)[0].reason.startswith("norm spans several axes")


def test_a_model_without_source_code_keeps_its_padding():
    scope = {"Model": Model}
    exec("class Typed(Model):\n def forward(self, x, padding): return self.encoder(x, None, padding)", scope)
    hold_to_stock(scope["Typed"](), x=randn(3, 5, WIDTH), padding=pattern(*RIGHT))


def test_a_forward_whose_file_has_changed_keeps_its_padding(tmp_path):
    path, namespace = tmp_path / "edited.py", {"nn": nn}
    path.write_text("class Model:\n    def forward(self, (\n")
    exec(compile("class Model(nn.Module):\n    def forward(self, x): return self.stack(x)", path, "exec"), namespace)
    model = namespace["Model"]()
    model.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1)
    assert ff.explain(ff.fuse(model, drop_padding=True)).padding["stack"]
