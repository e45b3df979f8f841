"""The launch path of a GPU, up to the driver: compiled kernels, Triton's launcher, tensor maps and replays."""

import os
import re

import pytest
import torch

from driver import scenarios, stand_in
from driver.catalog import CASES

ARCHS = (90, 80, 86, 100, 120) if os.environ.get("FUSEDFORMER_SWEEP") == "1" else (90,)

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="every test goes through the real driver here"),
    pytest.mark.xdist_group("driver"),  # The tests share a process, which keeps its compiled kernels.
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module", params=ARCHS, ids="sm_{}".format)
def run(library, request):
    with stand_in.start(library, request.param) as process:
        process.submit(stand_in.start_triton).result()
        yield lambda *task: process.submit(*task).result()


@pytest.mark.parametrize("case", CASES)
def test_the_driver_gets_what_tritons_own_launch_gives_it(case, run):
    ours, tritons = run(scenarios.ours_and_tritons, case)
    assert ours and ours == tritons


@pytest.mark.parametrize("case", CASES)
def test_the_driver_gets_the_same_from_a_replay(case, run):
    direct, replayed, not_replayed = run(scenarios.direct_and_replayed, case)
    assert replayed == direct and not_replayed < len(direct)


@pytest.mark.parametrize(
    "case", ["rotary from tables", "attention, decoding", "encoder layer", "linear attention, a step"]
)
def test_a_dependent_launch_waits_before_it_touches_memory(case, run, request):
    if int(request.node.callspec.params["run"]) < 90:
        pytest.skip("programmatic dependent launch needs sm_90")
    plain, dependent, kernels = run(scenarios.plain_and_dependent, case)
    counts = [[int(x) for x in re.findall(r"attributes=(\d+)", " ".join(log))] for log in (plain, dependent)]
    assert kernels and counts[1] == [count + 1 for count in counts[0]]
    for ptx in kernels:
        accesses = re.findall(r"griddepcontrol\.\w+|(?:ld|st|atom|red)\.global|cp\.async", ptx)
        assert accesses[:2] == ["griddepcontrol.wait", "griddepcontrol.launch_dependents"] and accesses[2:]


def test_launch_hooks_hear_every_launch(run):
    entered, left, launched = run(scenarios.heard_by_launch_hooks, 3)
    assert len(launched) == 3 and entered == left == launched


def test_jit_hooks_hear_a_compilation(run):
    assert run(scenarios.heard_by_jit_hooks) == ["norm_forward"] * 2


def test_triton_starts(run):
    assert run(scenarios.why_triton_cannot_start) == ("", [])


def test_first_calls_from_many_threads(library):
    with stand_in.start(library, 90, STAND_IN_LOAD_MS="100") as process:
        process.submit(stand_in.start_triton).result()
        together = process.submit(scenarios.first_calls_together, 8).result()
        alone = process.submit(scenarios.first_calls_together, 1).result()
    assert alone and sorted(together) == sorted(alone * 8)
