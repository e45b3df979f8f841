"""What the kernels make of the GPU and the Triton at hand."""

import pytest
import torch

from fusedformer.kernels.runtime import backend, device


@pytest.mark.parametrize(
    ("arch", "triton", "has_tma"),
    [(89, (3, 9), False), (90, (3, 6), True), (100, (3, 6), False), (120, (3, 6), False), (100, (3, 7), True)],
)
def test_blackwell_has_no_tma_under_triton_3_6(arch, triton, has_tma, monkeypatch):
    monkeypatch.setattr(device, "_triton_version", lambda: triton)
    assert device.Target.of(arch).has_tma == has_tma


def test_without_a_c_compiler_pytorch_runs_and_the_reason_is_given_once(monkeypatch, tmp_path, request):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(backend, "INTERPRETED", False)
    device.why_triton_cannot_start.cache_clear()
    request.addfinalizer(device.why_triton_cannot_start.cache_clear)
    with device.pretend(device.Target.of(90)), pytest.warns(UserWarning, match="C compiler") as caught:
        reasons = [backend.device_obstacle(torch.device("cuda", 0)) for _ in range(2)]
    assert len(caught) == 1 and all("Failed to find C compiler" in reason for reason in reasons)
