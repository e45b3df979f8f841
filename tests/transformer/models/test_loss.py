"""The loss of `ff.models`, against a cross-entropy of each sequence's own logits."""

import pytest
import torch
import torch.nn.functional as F

import fusedformer as ff
from fusedformer.models import CausalLM, Seq2SeqLM
from support.judge import DEVICE, on_kernels
from support.models import ids, small

PADDING = torch.tensor([[0, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0], [0, 1, 0, 0, 1, 1], [1] * 6], device=DEVICE).bool()


def by_sequence(model, sources, tokens, labels, padding, label_smoothing=0.0):
    logits, targets = [], []
    for row, real in enumerate(~padding):
        if real.any():
            logits.append(model(*[source[row][None] for source in sources], tokens[row][real][None])[0, :-1])
            targets.append(labels[row][real][1:])
    return F.cross_entropy(torch.cat(logits), torch.cat(targets), label_smoothing=label_smoothing)


def with_gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize("kind", [CausalLM, Seq2SeqLM])
@pytest.mark.parametrize("form", ["rows", "packed", "bucketed", "no sync", "hooked head"])
def test_each_token_is_held_to_the_next_real_one(kind, form, monkeypatch):
    model, tokens, sources = small(kind, tie_embeddings=True), ids(4, 6), [ids(4, 5)] if kind is Seq2SeqLM else []
    labels = tokens.clone()
    labels[0, 3] = -100
    if form == "bucketed":
        monkeypatch.setattr("fusedformer.packing.BUCKETED_DEVICES", (DEVICE,))
    if form == "no sync":
        monkeypatch.setattr("fusedformer.models.layout.can_sync", lambda tensor: False)
    if form == "hooked head":
        model.head.register_forward_hook(lambda module, inputs, logits: logits.flip(-1))
    given = {} if form == "rows" else {"target_padding" if sources else "padding": PADDING}
    with ff.backend("torch"):
        found = with_gradients(model, model(*sources, tokens, **given, labels=labels, label_smoothing=0.1))
        expected = by_sequence(model, sources, tokens, labels, PADDING & bool(given), 0.1)
    torch.testing.assert_close(found, with_gradients(model, expected), rtol=1e-4, atol=1e-5)


def test_on_the_kernels_in_half_precision():
    model, tokens = small(CausalLM, num_layers=1).bfloat16(), ids(4, 6)
    with on_kernels("loss_logits", "loss_product"):
        loss = model(tokens, PADDING, labels=tokens)
    with ff.backend("torch"):
        torch.testing.assert_close(loss, by_sequence(model.float(), [], tokens, tokens, PADDING), rtol=1e-2, atol=0)


def test_labels_are_checked():
    with pytest.raises(ValueError, match=r"labels must have shape \[4, 6\]"):
        small(CausalLM)(ids(4, 6), labels=ids(4, 5))
