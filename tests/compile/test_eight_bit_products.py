"""The tensor-core instructions that products in eight bits compile to."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")

IMPORTS = """
import sys
from compile.cases_eight_bit import CASES
from fusedformer.benchmarks.offline import compile_launch, launches_of, resources
"""
FP8_SCRIPT = """
arch = int(sys.argv[1])
for launch in launches_of(lambda: (CASES["fp8"](), CASES["fp8, odd widths"]()), arch):
    if launch.name in ("projections", "hidden_forward", "product"):
        kernel = compile_launch(launch, arch)
        products = [line for line in kernel.asm["ptx"].splitlines() if "mma.sync" in line or ".mma_async" in line
                    or "tcgen05.mma" in line]
        is_fp8 = bool(products) and all("e4m3.e4m3" in line or "kind::f8f6f4" in line for line in products)
        print(launch.name, is_fp8, resources(kernel).spill_bytes, resources(kernel).shared_bytes)
"""
INT8_SCRIPT = """
for launch in launches_of(CASES["int8, 1000 tokens"], 90):
    print(launch.name, *(line for line in compile_launch(launch, 90).asm["ptx"].splitlines() if "wait_group" in line))
"""


def compiled(script, *arguments):
    """What the script prints, in a process that does not use the interpreter."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", IMPORTS + script, *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("arch", "kib"), [(89, 99), (90, 227), (100, 227)])
def test_every_product_of_a_layer_is_in_fp8_and_spills_nothing(arch, kib):
    printed = compiled(FP8_SCRIPT, str(arch))
    found = re.findall(r"^\w+ True 0 (\d+)$", printed, re.MULTILINE)
    assert len(found) == 6 and max(map(int, found)) <= kib * 1024, printed


def test_no_wgmma_reads_an_int8_weight_while_the_next_step_converts_its_own():
    """A wait that leaves some pending would be a race on the weight's registers: see `int8.wait_for`."""
    pending = [set(re.findall(r"wgmma.wait_group\S* (\d+)", line)) for line in compiled(INT8_SCRIPT).splitlines()]
    assert pending == [{"0"}] * 4
