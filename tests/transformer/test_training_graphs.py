"""A stack's forward and backward as CUDA graphs."""

import contextlib
import copy

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedformer as ff
from fusedformer import packing
from fusedformer.graphs import store
from support import huggingface
from support.graphs import graphs
from support.judge import DEVICE, randn
from support.modules import WIDTH, encoder, future, right_padding

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")


@pytest.fixture
def captures():
    with graphs() as made:
        yield made


def pair(model, **options):
    """Without graphs and with."""
    return [ff.fuse(copy.deepcopy(model), cuda_graphs=x, **options).train() for x in (False, True)]


def loss_of(out):
    return (out.float() * torch.arange(out.numel(), device=DEVICE).view(out.shape).cos()).sum()


def gradients(model, *inputs):
    return [x.grad for x in (*model.parameters(), *inputs)]


def assert_close(result, expected, tolerance=1e-4):
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


def test_ragged_pairs_train_and_accumulate_on_one_pair_of_graphs_a_stack(captures):
    stock = nn.Transformer(WIDTH, 2, 2, 2, 48, dropout=0.0, batch_first=True, device=DEVICE)
    batches = [(randn(3, n, WIDTH), randn(3, 6, WIDTH), right_padding(n, n, 2, 4)) for n in (7, 9, 5, 8, 6, 9)]
    results = []
    for model in pair(stock, drop_padding=True):
        optimizer, seen, padding = torch.optim.SGD(model.parameters(), 1e-2), [], right_padding(6, 3, 6, 1)
        for index, (src, tgt, hidden) in enumerate(copy.deepcopy(batches)):
            out = model(src.requires_grad_(), tgt, None, future(6), None, hidden, padding, hidden)
            loss_of(out).backward()
            seen += [out, src.grad]
            if index % 2:
                seen += copy.deepcopy(gradients(model))
                optimizer.step()
                optimizer.zero_grad()
        results.append(seen)
    assert_close(*results)
    assert len(captures) == 4 and all(graph.replays == 6 for graph in captures if DEVICE == "cpu")


@pytest.mark.parametrize("kernels", [False, True])
def test_each_replay_draws_the_dropout_that_an_eager_call_would(kernels):
    src, results = randn(1, 8, WIDTH), []
    with graphs(kernels) as captures:
        for model in pair(encoder(1, dropout=0.3)):
            torch.manual_seed(0)
            outs = []
            for _ in range(3):
                loss_of(out := model(src)).backward()
                outs.append(out)
            results.append([*outs, *gradients(model)])
    assert_close(*results)
    assert len(captures) == 2 and not torch.allclose(outs[1], outs[2])


def test_several_forwards_before_a_backward_and_a_second_backward(captures):
    inputs, results = [randn(2, 5, WIDTH) for _ in range(4)], []
    for model in pair(encoder(2, dropout=0.3)):
        torch.manual_seed(0)
        loss = sum(loss_of(model(x)) for x in inputs)
        with torch.no_grad():
            model.eval()(inputs[0])
        loss.backward(retain_graph=True)
        loss.backward()
        results.append([loss, *gradients(model), torch.rand(3, device=DEVICE)])
    assert_close(*results)


def test_autocast_frozen_weights_a_trained_mask_and_hooks_on_weights(captures):
    src, results = randn(2, 5, WIDTH), []
    for model in pair(encoder(2, dropout=0.0)):
        bias, calls = torch.ones(5, 5, device=DEVICE, requires_grad=True), []
        model.layers[1].linear1.weight.register_hook(calls.append)
        for index in range(6):
            model.layers[0].linear2.requires_grad_(index >= 3)
            with torch.autocast(DEVICE, torch.bfloat16):
                out = model(src, bias)
            loss_of(out).backward()
        results.append([out, *gradients(model, bias), *calls])
    assert_close(*results)
    assert len(captures) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_runs_eagerly(captures, reentrant):
    src, results = randn(2, 5, WIDTH).requires_grad_(), []
    for model in pair(encoder(1, dropout=0.3)):
        torch.manual_seed(0)
        for _ in range(3):
            loss_of(checkpoint(model, src, use_reentrant=reentrant)).backward()
        results.append(gradients(model))
    assert_close(*results)
    assert not captures


def test_large_calls_and_shapes_that_come_once_run_eagerly(captures, monkeypatch):
    (_, model) = pair(encoder(1))
    for length in 3, 4, 5:
        model(randn(1, length, WIDTH))
    monkeypatch.setattr(store, "MAX_WORK", 1)
    model(randn(1, 5, WIDTH))
    assert not captures


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("error", [2**-8, 0.5])
def test_a_backward_may_round_differently_each_time_but_not_be_wrong(captures, autocast, error):
    """Atomics change some last bits of dQ on each run. Here the eager run's differ from the graph's."""
    dtype, runs = torch.float32 if autocast else torch.bfloat16, []
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, device=DEVICE, dtype=dtype) for _ in range(4))
    signs = randn(2, 9, WIDTH).sign()

    def function(x):
        runs.append(factor := 1 + error * signs[min(len(runs), 1)])
        q, k, v = (layer(x) for layer in layers[:3])
        out = (q @ k.T).softmax(-1) @ v  # The keys' bias has no effect, so its gradient is only rounding.
        out.register_hook(lambda gradient: (gradient * factor).to(gradient.dtype))
        return layers[3](out).to(dtype)

    holder, x = store.Graphs(), randn(9, WIDTH, dtype=dtype)
    mismatch = pytest.warns(UserWarning, match="did not match") if error > 0.1 else contextlib.nullcontext()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast), mismatch:
        results = [holder.run(layers, lambda: function, (), x) for _ in range(2)]
    assert (results[1] is None) == (error > 0.1)


def test_what_a_graph_cannot_differentiate_raises(captures):
    (_, model), src = pair(encoder(1)), randn(1, 5, WIDTH).requires_grad_()
    weight = model.layers[0].linear1.weight
    model(src)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(src).sum(), src, create_graph=True)
    out = model(src)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    out, weight.data = model(src), weight.data.clone()
    with pytest.raises(RuntimeError, match="weights were moved"):
        out.sum().backward()


@pytest.mark.parametrize("family", ["t5", "bert", "llama"])
def test_hugging_face_models_follow_the_eager_losses(captures, family):
    changes = {
        "t5": {"num_layers": 2, "dropout_rate": 0.0},
        "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    }
    stock = huggingface.build(family, "sdpa", **changes.get(family, {"num_hidden_layers": 2}))
    stock.config.use_cache = False  # as `Trainer` does
    batches, results = [huggingface.inputs_for(family, length=length) for length in (9, 8, 12, 10, 7)], []
    for model in pair(stock, drop_padding=True):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        for inputs in batches:
            prefix = "decoder_" if family == "t5" else ""
            labels = inputs[f"{prefix}input_ids"].masked_fill(inputs[f"{prefix}attention_mask"] == 0, -100)
            (loss := model(**inputs, labels=labels).loss).backward()
            optimizer.step()
            seen += [loss, *copy.deepcopy(gradients(model))]
            optimizer.zero_grad()
        results.append(seen)
    assert_close(*results)
    assert len(captures) == (4 if family == "t5" else 2)


def test_evaluating_and_switching_an_adapter_off_cost_no_new_graphs(captures):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(huggingface.build("llama", "sdpa", use_cache=False), config)
    inputs, results = huggingface.text(), []
    for model in pair(stock):
        seen = []
        for _ in range(4):
            loss = loss_of(model.train()(**inputs).logits)
            with torch.no_grad(), model.disable_adapter():  # as DPO asks its reference
                seen.append(model(**inputs).logits)
            loss.backward()
            with torch.no_grad():
                seen += [loss, model.eval()(**inputs).logits, *copy.deepcopy(gradients(model))]
        results.append(seen)
    assert_close(*results)
    assert len(captures) == 4


def test_a_checkpointed_hugging_face_model_runs_eagerly_and_says_why(captures):
    (_, model), inputs = pair(huggingface.build("bert", "sdpa")), huggingface.text()
    model.gradient_checkpointing_enable()
    for _ in range(4):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert not captures and "is checkpointed" in ff.explain(model).graphs["bert.encoder"]


def test_masks_on_the_host_are_not_fetched_back(monkeypatch):
    model = ff.fuse(nn.Transformer(WIDTH, 2, 1, 1, 48, 0.0, batch_first=True, device=DEVICE), drop_padding=True)
    x, padding, read, nearest = randn(2, 6, WIDTH), right_padding(6, 3, 6), [], packing.nearest
    with ff.backend("torch"):
        expected = model(x, x, None, future(6), None, padding, padding, padding)
        # Without a GPU, the CPU stands in for both sides.
        monkeypatch.setattr(packing, "is_on_the_host", lambda mask, device: mask.is_cpu and nearest(mask) is mask)
        monkeypatch.setattr(packing, "nearest", lambda x: read.append(nearest(x) is not x or not x.dim()) or nearest(x))
        result = model(x, x, None, future(6).cpu(), None, *[padding.cpu()] * 3)
    assert torch.equal(result, expected) and len(read) == 4 and all(read)
