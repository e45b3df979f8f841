"""FP8 products on each GPU that has tensor cores for them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")

SCRIPT = """
import sys
from compile.cases_eight_bit import CASES
from fusedformer.benchmarks.offline import compile_launch, launches_of, resources

arch = int(sys.argv[1])
for launch in launches_of(lambda: (CASES["fp8"](), CASES["fp8, odd widths"]()), arch):
    if launch.name in ("projections", "hidden_forward", "product"):
        kernel = compile_launch(launch, arch)
        products = [line for line in kernel.asm["ptx"].splitlines() if "mma.sync" in line or ".mma_async" in line
                    or "tcgen05.mma" in line]
        is_fp8 = bool(products) and all("e4m3.e4m3" in line or "kind::f8f6f4" in line for line in products)
        print(launch.name, is_fp8, resources(kernel).spill_bytes, resources(kernel).shared_bytes)
"""


@pytest.mark.parametrize(("arch", "kib"), [(89, 99), (90, 227), (100, 227)])
def test_every_product_of_a_layer_is_in_fp8_and_spills_nothing(arch, kib):
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", SCRIPT, str(arch)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=settings, capture_output=True, text=True)
    found = re.findall(r"^\w+ True 0 (\d+)$", result.stdout, re.MULTILINE)
    assert len(found) == 6 and max(map(int, found)) <= kib * 1024, result.stdout + result.stderr
