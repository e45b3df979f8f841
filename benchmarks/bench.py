"""`fusedformer bench` and `fusedformer report`. The heavy modules load only when a command runs."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

Quick = Annotated[bool, Option("--quick", help="Fewer cases, no compiled peers, shorter timing.")]
Seconds = Annotated[float, Option(min=1, show_default=False, help="Stop cleanly after about this long.")]
Workers = Annotated[int | None, Option(min=1, help="Processes that compile. Default: one a core on a GPU, else one.")]
Commit = Annotated[str, Option(help="The commit to record, where git cannot tell.")]
Providers = Annotated[list[str] | None, Option("--provider", "-p", help="Run only these providers (globs; repeat).")]
_OWN = "Your own shapes (each replaces that setting in the chosen rows)"
Size = Annotated[int | None, Option(min=1, rich_help_panel=_OWN)]
Dtype = Annotated[str | None, Option(help="bf16, fp16 or fp32.", rich_help_panel=_OWN)]
Mask = Annotated[
    str | None, Option(help="none, causal, padding, window, documents, prefix or blocks.", rich_help_panel=_OWN)
]
Dropout = Annotated[float | None, Option(min=0, max=0.9, rich_help_panel=_OWN)]
Train = Annotated[bool | None, Option("--train/--forward", show_default=False, rich_help_panel=_OWN)]


def bench(
    workloads: Annotated[list[str] | None, Argument(help="Rows to run, as names or globs. Default: all.")] = None,
    quick: Quick = False,
    json: Annotated[Path | None, Option(dir_okay=False, help="Write the results here as they come.")] = None,
    list_cases: Annotated[bool, Option("--list", help="List the chosen cases and providers, and stop.")] = False,
    half: Annotated[bool, Option("--half", help="In large rows, run half of the cases.")] = False,
    case: Annotated[list[str] | None, Option(help="Run only cases whose name has all these words (repeat).")] = None,
    provider: Providers = None,
    skip: Annotated[list[str] | None, Option(help="Leave out PROVIDER or ROW/PROVIDER (globs; repeat).")] = None,
    seconds: Seconds = math.inf,
    resume: Annotated[bool, Option("--resume", help="Keep the file's results and run what it lacks.")] = False,
    update: Annotated[bool, Option("--update", help="Keep the file's results and replace those run now.")] = False,
    box: Annotated[float, Option(min=0.001, help="Seconds of timing for one provider on one case.")] = 0.1,
    workers: Workers = None,
    commit: Commit = "",
    batch: Size = None,
    length: Size = None,
    heads: Size = None,
    kv_heads: Size = None,
    head_dim: Size = None,
    window: Size = None,
    layers: Size = None,
    tokens: Size = None,
    width: Size = None,
    hidden: Size = None,
    dtype: Dtype = None,
    mask: Mask = None,
    dropout: Dropout = None,
    train: Train = None,
) -> None:
    """Check and time the kernels against PyTorch's best, on the scoreboard's workloads or your own shapes."""
    from fusedformer.benchmarks import runner, selection
    from fusedformer.benchmarks.results_file import Results

    settings = {"batch": batch, "length": length, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    settings |= {"window": window, "layers": layers, "tokens": tokens, "width": width, "hidden": hidden}
    own = settings | {"dtype": dtype, "mask": mask, "dropout": dropout, "train": train}
    with runner.usage_errors():
        if (resume or update) and not json:
            raise ValueError("--resume and --update need --json FILE")
        works = selection.choose_works(workloads or ["*"], own, case or [], "quick" if quick else "half" * half)
        cases = selection.choose_providers(works, provider or [], skip or [], quick)
        results = Results.read(json) if (resume or update) and json and json.exists() else Results()
        if list_cases:
            for chosen in cases:
                typer.echo(f"{chosen.workload}: {chosen.work.label}: {' '.join(cell.name for cell in chosen.cells)}")
            return
        cases = selection.unfinished(cases, results) if resume else cases
        runner.check_destination(results, json)
    runner.run(cases, results, json, workers, seconds, box / 4 if quick else box, commit, details=True)
    runner.conclude(results)


def report(file: Annotated[Path, Argument(help="A results file written by bench.")]) -> None:
    """Print the tables of a results file."""
    from fusedformer.benchmarks import runner
    from fusedformer.benchmarks.results_file import Results

    with runner.usage_errors():
        results = Results.read(file)
    for key in results.cases():
        runner.show_case(results, *key)
    runner.conclude(results)
