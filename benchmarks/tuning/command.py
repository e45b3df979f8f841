"""`fusedformer tune`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from fusedformer.benchmarks.runner import check_writable
from fusedformer.benchmarks.tuning.table import TableFile
from fusedformer.kernels.device import target
from fusedformer.kernels.tuned import table_path

FAMILIES = ("attention", "feedforward", "norm")
DEFAULT_ARCH = 90  # compiled for when there is no GPU


def tune(
    patterns: Annotated[
        list[str] | None, typer.Argument(help=f"Families ({', '.join(FAMILIES)}) or globs over keys, first to last.")
    ] = None,
    max_spill: Annotated[int, typer.Option(min=0, help="Drop candidates that spill more bytes than this.")] = 0,
    log: Annotated[Path | None, typer.Option(dir_okay=False, help="Append every measurement, as JSON lines.")] = None,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="The table to write, if not the package's.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long, keeping finished keys.")] = None,
) -> None:
    """Measure candidate tiles on this GPU and write the winners to its tile table."""
    from fusedformer.benchmarks.tuning import session, tuner  # these need Triton; the other commands do not

    gpu = target(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    arch = DEFAULT_ARCH if gpu is None else gpu.arch
    table = TableFile(table_path(arch), out or table_path(arch))
    named = {pattern.split(".")[0] for pattern in patterns or ["*"]}
    families = sorted(named) if named <= set(FAMILIES) else FAMILIES
    try:
        contests = tuner.contests({name: f"{__package__}.{name}" for name in families}, patterns or [], table)
        check_writable(log, out if gpu is None else table.path)
    except (LookupError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    session.run(contests, table, arch, gpu is not None, max_spill, log, seconds)
