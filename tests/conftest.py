"""Runs the kernels on the GPU when there is one, and in Triton's interpreter otherwise."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the first import of Triton
    from support import interpreter

    interpreter.install()

torch.set_num_threads(1)  # pytest-xdist provides the parallelism
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--replay", action="store_true", help="answer every call from a replay, as in steady use on a GPU")


@pytest.fixture(autouse=True)
def replayed_on_request(request, monkeypatch):
    if request.config.getoption("--replay"):
        from support.replays import replay_every_call

        if "replays" in request.fixturenames or request.node.get_closest_marker("counts_calls"):
            pytest.skip("counts what a replay would change")
        replay_every_call(monkeypatch)


@pytest.fixture(autouse=True)
def tiny_models_on_the_kernels(monkeypatch):
    """On a GPU, layers as small as the tests' would be left to PyTorch's operators, which start sooner."""
    monkeypatch.setattr("fusedformer.kernels.runtime.backend._FEW_TOKENS", 0)
    monkeypatch.setattr("fusedformer.kernels.runtime.backend._LITTLE_WORK", 0)


@pytest.fixture
def small_calls(tiny_models_on_the_kernels, monkeypatch):
    """As users run: calls of few tokens are left to the model's own code, and no interpreter stands behind the CPU."""
    monkeypatch.setattr("fusedformer.kernels.runtime.backend._FEW_TOKENS", 256)
    if not HAS_GPU:
        monkeypatch.setattr("fusedformer.kernels.runtime.backend.target", lambda device: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and HAS_GPU:
        pytest.skip("needs the interpreter")


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Seed PyTorch, and fill fresh buffers with NaN so that an unwritten element shows."""
    from torch._dynamo import trace_rules as rules  # It imports Triton, so it cannot stand at the top.

    torch.manual_seed(0)
    # torch.compile lists PyTorch's functions on first use, and again after a process group starts. It has to find the
    # real ones, not those below.
    if torch.empty not in rules.get_torch_obj_rule_map() or torch.Tensor.new_empty not in rules.get_tensor_method():
        rules.clear_lru_cache()
        rules.get_torch_obj_rule_map(), rules.get_tensor_method()

    def poisoned(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            is_real = not torch.compiler.is_compiling() and type(tensor) is torch.Tensor  # not one of a trace
            if is_real and tensor.is_floating_point() and tensor.numel() < 2**28:
                with torch._C._DisableTorchDispatch():  # Neither a replay nor a checkpoint's policy is to see this.
                    tensor.data.fill_(torch.nan)
            return tensor

        return allocate_poisoned

    for owner, name in [
        (torch, "empty"),
        (torch, "empty_like"),
        (torch, "empty_strided"),
        (torch.Tensor, "new_empty"),
        (torch.Tensor, "new_empty_strided"),
    ]:
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))


def pytest_runtest_teardown():
    if HAS_GPU:
        torch.cuda.empty_cache()  # the workers of pytest-xdist share one GPU
