"""Compiles every family's cases with no GPU, in worker processes that do not use the interpreter.

By default: every case for sm_90.
Marked as slow: the largest tiles for sm_80 and sm_86, and a sample for sm_100 and sm_120.
With FUSEDFORMER_SWEEP=1 (`make sweep`): every case for all five.
"""

import os

import pytest
import torch

from compile.catalog import FAMILIES, Case, family
from fusedformer.benchmarks.tuning.compiler import Compiler
from fusedformer.kernels.runtime.device import Target

ARCHS = (90, 80, 86, 100, 120)
SWEEP = os.environ.get("FUSEDFORMER_SWEEP") == "1"
SAMPLE_EVERY = 4

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available() and not SWEEP, reason="needs no GPU; `make sweep` runs it here"),
    pytest.mark.xdist_group("compile"),  # one pool, which uses all cores by itself
]


def cases():
    for name in FAMILIES:
        module = family(name)
        assert set(module.PORTABLE) <= set(module.CASES), f"PORTABLE names an unknown {name} case"
        for index, case in enumerate(module.CASES):
            archs = [90, 80, 86] if case in module.PORTABLE else [90]
            if index % SAMPLE_EVERY == 0:
                archs.append((100, 120)[index // SAMPLE_EVERY % 2])
            for arch in ARCHS if SWEEP else archs:
                if arch >= 89 or not case.startswith("fp8"):  # Older GPUs have no FP8 tensor cores.
                    marks = () if arch == 90 else pytest.mark.slow
                    yield pytest.param(Case(name, case, arch), marks=marks, id=f"{name}-{case}-sm_{arch}")


@pytest.fixture(scope="module")
def builds(request):
    """All the selected cases start compiling at once."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    with Compiler() as compiler:
        yield compiler.build_all(selected)


@pytest.mark.parametrize("case", list(cases()))
def test_compiles(case, builds):
    assert builds[case], "no kernel was launched"
    for future in builds[case]:
        found, has_dots = future.result()
        assert found.shared_bytes <= Target.of(case.arch).shared_bytes, found
        assert found.tensor_core_instructions or not has_dots, found
        if case.arch == 90:
            assert found.spill_bytes == 0 and not found.serialized_wgmma, found
