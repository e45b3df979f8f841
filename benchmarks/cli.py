"""The `fusedformer` command."""

import typer

from fusedformer.benchmarks.commands import bench, profile, publish, report, scale
from fusedformer.benchmarks.compile_report import compile
from fusedformer.benchmarks.tuning.command import tune

app = typer.Typer(help="Benchmark, profile and tune fusedformer's kernels.", no_args_is_help=True, add_completion=False)
app.command()(bench)
app.command()(scale)
app.command()(profile)
app.command()(report)
app.command()(publish)
app.command()(compile)
app.command()(tune)
