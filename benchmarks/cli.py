"""The `fusedformer` command."""

import typer

app = typer.Typer(help="Benchmark, profile and tune fusedformer's kernels.", no_args_is_help=True, add_completion=False)
