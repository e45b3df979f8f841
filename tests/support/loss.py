"""Sends even the tests' small losses through the loop over chunks."""

import fusedformer as ff
from fusedformer.kernels.loss import api, chunks


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(api, "_has_few_logits", lambda head, labels: False)
    monkeypatch.setattr(chunks, "_LEAST_GPU_LOGITS", 0)


def chunks_on_pytorch(monkeypatch):
    """For a fixture."""
    use_small_chunks(monkeypatch)
    with ff.backend("torch"):
        yield
