"""`python -m fusedformer.benchmarks` is the `fusedformer` command, where no script has been installed."""

from fusedformer.benchmarks.cli import app

if __name__ == "__main__":
    app(prog_name="fusedformer")
