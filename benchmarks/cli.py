"""The `fusedformer` command."""

import io
import sys
from typing import Annotated

import typer

import fusedformer as ff
from fusedformer.benchmarks.check.command import gpu_check
from fusedformer.benchmarks.commands import bench, compile, host, profile, publish, report, scale, tune

app = typer.Typer(help="Benchmark, profile and tune fusedformer's kernels.", no_args_is_help=True, add_completion=False)
for command in bench, scale, profile, host, report, publish, compile, tune, gpu_check:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fusedformer {ff.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and stop.")
    ] = False,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name from a file may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
