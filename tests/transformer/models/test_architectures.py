"""The three models against textbook PyTorch, forward and backward."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.models import CausalLM, Encoder, Seq2SeqLM, blocks
from support.judge import DEVICE, assert_accurate, randn
from support.models import VARIANTS, VOCAB, Textbook, config, ids, on_kernels_unsplit, small
from support.modules import pattern

PADDINGS = pattern("xxxxx..", "..xx.xx"), pattern("xxx..", ".xxxx")


def inputs_for(kind, padded):
    """Tokens and paddings. Padded places hold an id that no embedding has."""
    paddings = PADDINGS[: 2 if kind is Seq2SeqLM else 1]
    if not padded:
        return [ids(*padding.shape) for padding in paddings], [None] * len(paddings)
    return [ids(*padding.shape).masked_fill(padding, -100) for padding in paddings], list(paddings)


def with_gradients(out, weights):
    loss = (out.flatten() * torch.arange(out.numel(), device=DEVICE).cos()).sum()
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return {"output": out, **dict(zip(weights, gradients, strict=True))}


def textbook_results(model, inputs, paddings, dtype):
    weights = {name: x.detach().to(dtype).requires_grad_() for name, x in model.named_parameters()}
    inputs, rows = [x.to(dtype) if x.is_floating_point() else x for x in inputs], []
    for row in range(len(inputs[0])):
        real = [x[row] if mask is None else x[row][~mask[row]] for x, mask in zip(inputs, paddings, strict=True)]
        rows.append(Textbook(model.config, weights)(*real))
    return with_gradients(torch.cat(rows), weights)


def assert_like_textbook(model, inputs, paddings, path, call=None):
    with path:
        out = (model if call is None else call)(*inputs, *paddings)
        assert out.shape[:2] == inputs[-1].shape[:2]
        assert paddings[-1] is None or not out[paddings[-1]].any()
        real = out.flatten(0, 1) if paddings[-1] is None else out[~paddings[-1]]
        results = with_gradients(real, dict(model.named_parameters()))
    textbook, exact = (textbook_results(model, inputs, paddings, dtype) for dtype in (torch.float32, torch.float64))
    for name, result in results.items():
        assert_accurate(result, textbook[name], exact[name], factor=3, label=name)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", [Encoder, CausalLM, Seq2SeqLM])
def test_every_variant_on_pytorch(kind, variant, padded):
    assert_like_textbook(small(kind, variant), *inputs_for(kind, padded), ff.backend("torch"))


@pytest.mark.parametrize(
    ("kind", "variant", "padded"),
    [
        (Encoder, "alibi-window", True),
        (CausalLM, "llama", True),
        (CausalLM, "experts", False),
        (Seq2SeqLM, "2017", True),
    ],
)
def test_on_kernels(kind, variant, padded):
    assert_like_textbook(small(kind, variant, num_layers=1), *inputs_for(kind, padded), on_kernels_unsplit())


def test_encoder_takes_ready_embeddings():
    patches = randn(2, 7, 32).masked_fill(PADDINGS[0][..., None], torch.nan)
    assert_like_textbook(small(Encoder, "gpt2"), [patches], [PADDINGS[0]], ff.backend("torch"))


@pytest.mark.parametrize("side", [0, 1])
def test_one_side_padded(side):
    (source, target), _ = inputs_for(Seq2SeqLM, False)
    paddings = [padding if index == side else None for index, padding in enumerate(PADDINGS)]
    assert_like_textbook(small(Seq2SeqLM), [source, target], paddings, ff.backend("torch"))


def test_compiles_whole_with_padding():
    model = small(CausalLM, num_layers=1)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_like_textbook(model, *inputs_for(CausalLM, True), nullcontext(), compiled)


@ff.backend("torch")
def test_padding_costs_nothing():
    model, tokens = small(CausalLM), ids(4, 32)

    def work(tokens, padding=None):
        with FlopCounterMode(display=False) as counter:
            model(tokens, padding)
        return counter.get_total_flops()

    assert work(tokens, (torch.arange(32, device=DEVICE) >= 8).expand(4, 32)) == work(tokens[:, :8]) > 0


@ff.backend("torch")
def test_empty_inputs():
    model = small(CausalLM)
    assert model(ids(0, 5)).shape == (0, 5, VOCAB) and model(ids(2, 0)).shape == (2, 0, VOCAB)
    assert not model(ids(2, 3), pattern("...", "...")).any()


@pytest.mark.parametrize("variant", ["2017", "llama", "experts"])
@ff.backend("torch")
def test_a_hook_on_any_module_runs_and_changes_nothing(variant):
    model, (inputs, paddings) = small(Seq2SeqLM, variant, num_layers=1), inputs_for(Seq2SeqLM, True)
    expected, seen = model(*inputs, *paddings), []
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList):
            with module.register_forward_hook(lambda module, *_: seen.append(module)):
                torch.testing.assert_close(model(*inputs, *paddings), expected)
            assert seen.pop() is module, name


@ff.backend("torch")
def test_a_norm_that_the_kernel_cannot_read_is_called():
    model, tokens = small(CausalLM, norm_eps=torch.finfo(torch.float32).eps), ids(2, 5)
    expected = model(tokens)
    model.decoder.norm.eps = model.decoder.blocks[0].attention_norm.eps = None  # RMSNorm's own default
    torch.testing.assert_close(model(tokens), expected)


@ff.backend("torch")
def test_dropout_applies_in_training_only():
    tokens = ids(2, 9)
    for name in ("dropout", "embedding_dropout", "attention_dropout"):
        model = small(CausalLM, **{name: 0.5})
        expected = model(tokens), model.generate(tokens, 5)
        assert torch.equal(model(tokens), expected[0]) and not torch.allclose(model.train()(tokens), expected[0])
        assert torch.equal(model.generate(tokens, 5), expected[1])


@ff.backend("torch")
def test_half_precision_keeps_exact_frequencies():
    model, tokens = small(CausalLM), ids(1, 150)
    with torch.inference_mode():
        model(tokens)  # makes the frequencies, which a backward must still be able to save
    rounded = model.bfloat16().float()
    assert_like_textbook(rounded, [tokens], [None], nullcontext())


@ff.backend("torch")
def test_a_lone_expert_still_trains_the_router():
    model = small(CausalLM, "experts", experts_per_token=1)
    model(ids(2, 5)).square().sum().backward()
    assert model.decoder.blocks[0].feed_forward.router.weight.grad.abs().max() > 1e-3


def test_cross_attention_weights():
    model, source, target = small(Seq2SeqLM, "2017", num_layers=1), ids(1, 6), ids(1, 4)
    with torch.no_grad(), on_kernels_unsplit():
        weights = model.cross_attention(source, target)
    attention, projected = model.decoder.blocks[0].cross_attention, []
    for layer in (attention.q, attention.kv):
        layer.register_forward_hook(lambda _, __, out: projected.append(out[0, :, :32].view(-1, 2, 16)))
    with ff.backend("torch"):
        model(source, target)
    torch.testing.assert_close(weights, (torch.einsum("lhd,shd->hls", *projected) / 4).softmax(-1)[None, None])


def test_thirty_steps_follow_the_textbook_loss_curve():
    model = CausalLM(config(num_layers=1, num_heads=1)).to(DEVICE)
    plain = copy.deepcopy(model)
    textbook = Textbook(plain.config, dict(plain.named_parameters()))
    batches = [(ids(1) + torch.arange(25, device=DEVICE)) % VOCAB for _ in range(30)]

    def curve(parameters, logits_of):
        optimizer, losses = torch.optim.AdamW(parameters, lr=1e-2), []
        for tokens in batches:
            loss = F.cross_entropy(logits_of(tokens[:-1]), tokens[1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with on_kernels_unsplit():
        ours = curve(model.parameters(), lambda tokens: model(tokens[None])[0])
    assert ours == pytest.approx(curve(plain.parameters(), textbook), rel=1e-3)
    assert ours[-1] < ours[0] / 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 3}, "d_model must be a multiple of num_heads"),
        ({"num_heads": 4, "num_kv_heads": 3}, "multiple of num_kv_heads"),
        ({"num_layers": 0}, "num_layers must be an int from 1"),
        ({"d_ff": 64.0}, "d_ff must be an int"),
        ({"positions": "rope"}, "positions must be one of"),
        ({"head_dim": 7}, "even head_dim"),
        ({"num_experts": 1}, "experts_per_token must be at most 1"),
        ({"dropout": 2}, "dropout must be between"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(ValueError, match=message):
        config(**changes)


def test_bad_inputs():
    model, tokens = small(CausalLM, "gpt2"), ids(2, 7)
    for call, error, message in [
        (lambda: model(tokens.float()), TypeError, "tokens must be an int32 or int64"),
        (lambda: model(tokens[0]), ValueError, r"tokens must have shape \[batch, length\]"),
        (lambda: model(tokens, torch.ones_like(tokens)), TypeError, "True at padding"),
        (lambda: model(tokens, PADDINGS[1]), ValueError, r"padding must have shape \[2, 7\]"),
        (lambda: model(ids(1, 201)), ValueError, "max_length=200"),
        (lambda: small(Encoder)(randn(2, 7, 31)), ValueError, r"embeddings must be \[batch, length, 32\]"),
        (lambda: small(Seq2SeqLM)(tokens, ids(3, 2)), ValueError, "target must hold one sequence for each"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("kind", [nn.Linear, nn.LayerNorm, blocks.SelfAttention, blocks.FeedForward, blocks.Block])
@torch.no_grad()
def test_a_forward_patched_on_the_class_runs_as_a_hook_would(kind, monkeypatch):
    model, tokens, original = small(CausalLM, "gpt2"), ids(2, 5), kind.forward
    hooked = copy.deepcopy(model)
    for module in hooked.modules():
        if type(module) is kind:
            module.register_forward_hook(lambda module, args, out: out.sin())
    with ff.backend("torch"):
        before, expected = model(tokens), hooked(tokens)
        monkeypatch.setattr(kind, "forward", lambda *args: original(*args).sin())
        torch.testing.assert_close(model(tokens), expected)
    assert not torch.allclose(before, expected)


@pytest.mark.parametrize("norm", [lambda: nn.RMSNorm(32), lambda: nn.LayerNorm((5, 32)), lambda: nn.Linear(32, 32)])
@torch.no_grad()
def test_a_swapped_norm_gives_what_calling_it_gives(norm):
    model, tokens = small(CausalLM, num_layers=1), ids(2, 5)
    model.decoder.norm, model.decoder.blocks[0].attention_norm = norm().to(DEVICE), norm().to(DEVICE)
    with ff.backend("torch"):
        out = model(tokens)
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            torch.testing.assert_close(out, model(tokens))
