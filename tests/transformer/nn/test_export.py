"""PyTorch's tracers and exporters take a fused model wherever they take the stock one."""

import pickle

import pytest
import torch
from torch import nn

import fusedformer as ff
from support.judge import DEVICE, randn
from support.modules import HEADS, WIDTH, decoder_layer, fused_copy, future, right_padding, shaken, transformer

pytestmark = pytest.mark.filterwarnings("ignore")


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer, self.head = transformer(), shaken(nn.Linear(WIDTH, 3))
        self.attention = shaken(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))

    def forward(self, src, tgt, mask, source, target):
        tgt = self.attention(tgt, src, src, key_padding_mask=source)[0]
        paddings = {"src_key_padding_mask": source, "tgt_key_padding_mask": target, "memory_key_padding_mask": source}
        return self.head(self.transformer(src, tgt, tgt_mask=mask, src_is_causal=False, tgt_is_causal=True, **paddings))


def inputs(sources, targets):
    source, target = right_padding(max(sources), *sources), right_padding(max(targets), *targets)
    return randn(*source.shape, WIDTH), randn(*target.shape, WIDTH), future(max(targets)), source, target


def example():
    return inputs((6, 3, 4), (2, 5, 5))


def assert_like_stock_on_other_shapes(run, stock):
    longer = inputs((9, 70), (20, 4))
    real = ~longer[-1]
    torch.testing.assert_close(run(*longer)[real], stock(*longer)[real], atol=2e-5, rtol=2e-5)


def dynamic_shapes():
    batch, source, target = (torch.export.Dim(name, min=2, max=512) for name in ("batch", "source", "target"))
    return (
        {0: batch, 1: source},
        {0: batch, 1: target},
        {0: target, 1: target},
        *({0: batch, 1: n} for n in (source, target)),
    )


def test_fx_records_the_same_graph():
    stock = Translator().eval()
    fused = fused_copy(stock, drop_padding=True)
    for model in fused, pickle.loads(pickle.dumps(fused)):
        traced = torch.fx.symbolic_trace(model)
        assert traced.code == torch.fx.symbolic_trace(stock).code and type(traced.transformer) is ff.nn.Transformer
    with ff.backend("torch"):
        assert_like_stock_on_other_shapes(traced, stock)
    built = nn.Sequential(ff.nn.TransformerEncoderLayer(WIDTH, HEADS))
    assert [node.op for node in torch.fx.symbolic_trace(built).graph.nodes][1:-1] == ["call_module"]


def test_fx_traces_into_a_decoder_layer_and_leaves_hooks_to_run_once():
    stock, x = decoder_layer(), randn(2, 5, WIDTH)
    stock.self_attn.register_forward_hook(lambda module, args, out: (out[0] * 2, None))
    with ff.backend("torch"):
        torch.testing.assert_close(torch.fx.symbolic_trace(fused_copy(stock))(x, x), stock(x, x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes(strict):
    stock = Translator().eval()
    fused = fused_copy(stock, drop_padding=True)
    program = torch.export.export(fused, example(), dynamic_shapes=dynamic_shapes(), strict=strict)
    assert "fusedformer.add_norm" in str(program.graph)
    assert_like_stock_on_other_shapes(program.module(), stock)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo, tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    stock, names = Translator().eval(), ["src", "tgt", "mask", "source", "target"]
    axes = {
        name: {axis: dim.__name__ for axis, dim in each.items()}
        for name, each in zip(names, dynamic_shapes(), strict=True)
    }
    options = {"dynamic_shapes": dynamic_shapes()} if dynamo else {"dynamic_axes": axes}
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(
        fused_copy(stock, drop_padding=True), example(), path, input_names=names, dynamo=dynamo, **options
    )
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors):
        feeds = {name: tensor.cpu().numpy() for name, tensor in zip(names, tensors, strict=True)}
        return torch.from_numpy(session.run(None, feeds)[0]).to(DEVICE)

    assert_like_stock_on_other_shapes(run, stock)
