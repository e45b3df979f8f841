"""Makes tapes record at once, and on the CPU too."""

from fusedformer.kernels.tape import api, writer
from support.judge import DEVICE


def replaying(monkeypatch):
    """For a fixture: a list that grows by one for each replay without gradients, and by three for each with."""
    replayed, write = [], writer.Writer.function

    def counting(*args):
        replay = write(*args)
        return lambda *tensors: (replayed.append(1), replay(*tensors))[1]

    monkeypatch.setattr(api, "RECORD_AFTER", 0)
    monkeypatch.setattr(api, "ON_CPU", DEVICE == "cpu")
    monkeypatch.setattr(writer.Writer, "function", counting)
    api.forget()
    yield replayed
    api.forget()
