"""The benchmark commands and their arguments. The heavy modules load only when a command runs."""

import itertools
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
Out = Annotated[Path, Option(file_okay=False, help="The folder for the JSON and the plots.")]
Resume = Annotated[bool, Option("--resume", help="Keep the results already written and run what they lack.")]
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
    resume: Resume = False,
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


def scale(
    series: Annotated[list[str] | None, Argument(help="causal, window or encoder. Default: all.")] = None,
    quick: Quick = False,
    out: Out = Path("scale"),
    longest: Annotated[int | None, Option(min=256, help="The last length. Default: 131072 on a GPU.")] = None,
    provider: Providers = None,
    seconds: Seconds = math.inf,
    resume: Resume = False,
    workers: Workers = None,
    commit: Commit = "",
    batch: Size = None,
    heads: Size = None,
    head_dim: Size = None,
    layers: Size = None,
    dtype: Dtype = None,
    train: Train = None,
) -> None:
    """Plot speed and memory against sequence length, for attention and for a whole model."""
    from fusedformer.benchmarks import runner, scaling, selection
    from fusedformer.benchmarks.results_file import Results

    own = {"batch": batch, "heads": heads, "head_dim": head_dim, "layers": layers, "dtype": dtype, "train": train}
    path = out / "scale.json"
    with runner.usage_errors():
        cases = scaling.choose_cases(series or ["*"], own, longest, provider or [], quick)
        results = Results.read(path) if resume and path.exists() else Results()
        scaling.check_same_shapes(cases, results)
        runner.check_destination(results, path)
    runner.run(selection.unfinished(cases, results), results, path, workers, seconds, 0.03, commit, details=False)
    curves = scaling.curves(results)
    results.write(path, curves=[curve.summary() for curve in curves])

    from fusedformer.benchmarks import plots  # last: Matplotlib is slow to start

    written = [path, *plots.scaling_plots(results, curves, out)]
    runner.console.print(scaling.table(curves), f"\nWrote {', '.join(map(str, written))}.")
    runner.sign_off(results)


def profile(
    workloads: Annotated[list[str] | None, Argument(help="Rows of the scoreboard. Default: encoder-padded.")] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer calls.")] = False,
    out: Annotated[Path, Option(file_okay=False, help="The folder for the JSON, plot and traces.")] = Path("profile"),
    case: Annotated[str, Option(help="Words from the case's name. Default: the row's first case.")] = "",
    against: Annotated[str, Option(help="The peer to show beside us.")] = "default",
    batch: Size = None,
    length: Size = None,
    layers: Size = None,
    dtype: Dtype = None,
    mask: Mask = None,
    train: Train = None,
) -> None:
    """Show where a call's time goes, by kernel, fused beside stock, and write traces for Perfetto."""
    from fusedformer.benchmarks import profiling, runner, selection

    own = {"batch": batch, "length": length, "layers": layers, "dtype": dtype, "mask": mask, "train": train}
    with runner.usage_errors():
        chosen = selection.choose_works(workloads or ["encoder-padded"], own, [case], "")
        works = {row: next(cases)[1] for row, cases in itertools.groupby(chosen, lambda pair: pair[0])}
        peers = {row: selection.matching([against], work.peers(), "peer")[0] for row, work in works.items()}
        folders = {row: out / row if len(works) > 1 else out for row in works}
        reports = profiling.run(works, peers, 2 if quick else 10, folders)

    from fusedformer.benchmarks import plots  # last: Matplotlib is slow to start

    for profiled in reports:
        plots.profile_plot(profiled, folders[profiled["workload"]] / "profile.png")


def publish(
    root: Annotated[Path, Argument(help="The checkout.", exists=True, file_okay=False)] = Path(),
) -> None:
    """Regenerate the tables and plots in README.md and docs/benchmarks.md from benchmarks/results/."""
    from fusedformer.benchmarks import publishing, runner

    with runner.usage_errors():
        typer.echo(f"Wrote {', '.join(map(str, publishing.publish(root)))}.")


def report(file: Annotated[Path, Argument(help="A results file written by bench.")]) -> None:
    """Print the tables of a results file."""
    from fusedformer.benchmarks import runner
    from fusedformer.benchmarks.results_file import Results

    with runner.usage_errors():
        results = Results.read(file)
    for key in results.cases():
        runner.show_case(results, *key)
    runner.conclude(results)
