"""The arguments of `fusedformer gpu-check`. The heavy modules load only when it runs."""

import math
import os
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusedformer.benchmarks.commands import Commit, Seconds, exit_on

STAGES = ("tests", "tune", "scoreboard", "profiles")


@exit_on(OSError, ImportError)
def gpu_check(
    stages: Annotated[list[str] | None, Argument(help=f"Any of {', '.join(STAGES)}. Default: all.")] = None,
    out: Annotated[Path, Option(file_okay=False, help="The folder of the results.")] = Path("build/gpu-check"),
    seconds: Seconds = math.inf,
    tests: Annotated[list[str] | None, Option(help="Run only these test files or folders (repeat).")] = None,
    key: Annotated[list[str] | None, Option(help="Tune only these families or keys (globs; repeat).")] = None,
    workload: Annotated[list[str] | None, Option(help="Time only these workloads (globs; repeat).")] = None,
    test_seconds: Annotated[float, Option(min=1, help="A test that takes longer counts as hung.")] = 180,
    workers: Annotated[int | None, Option(min=1, help="Processes that run tests. Default: as in bench.")] = None,
    kernels: Annotated[Path, Option(file_okay=False, help="The folder of compiled kernels.")] = Path("build/kernels"),
    compile_ahead: Annotated[
        bool, Option("--compile-ahead", help="Only fill --kernels for an H100 or H200. Needs no GPU.")
    ] = False,
    commit: Commit = "",
) -> None:
    """Test, tune, time and profile on this GPU, from the root of a checkout. Run it again to go on where it stopped.

    Exits with 1 if something failed, and with 3 if something is left.
    """
    end = time.monotonic() + seconds
    from fusedformer.benchmarks import runner, selection
    from fusedformer.benchmarks.check import stages as staging
    from fusedformer.benchmarks.check.run import Run
    from fusedformer.benchmarks.check.testing import Tests
    from fusedformer.benchmarks.harness.session import default_workers

    commit = commit or runner.current_commit() or "unknown"
    run = Run(Path.cwd(), out.resolve(), kernels.resolve(), commit, workers or default_workers())
    with exit_on(ValueError):
        if compile_ahead and stages:
            raise ValueError("--compile-ahead runs no stage")
        chosen = selection.matching(stages or ["*"], STAGES, "stage")
        if "tests" in chosen and not compile_ahead:
            if missing := [path for path in tests or ["tests"] if not os.path.exists(path.partition("::")[0])]:
                raise ValueError(f"{missing[0]} does not exist; run this from the root of a checkout")
        prepared = staging.prepare(run, chosen, Tests(run, tests or [], test_seconds), key or [], workload or [])
        record = {} if compile_ahead else run.open_record()
    if compile_ahead:
        staging.only_compile(run, workload or [], key or [], end)
    else:
        staging.check(prepared, run, record, end)
