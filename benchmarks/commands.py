"""The commands and their arguments. The heavy modules load only when a command runs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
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
_OWN = "Your own shapes (each replaces that setting in the chosen workloads)"
Size = Annotated[int | None, Option(min=1, rich_help_panel=_OWN)]
Dtype = Annotated[str | None, Option(help="bf16, fp16 or fp32.", rich_help_panel=_OWN)]
Mask = Annotated[
    str | None, Option(help="none, causal, padding, window, documents, prefix or blocks.", rich_help_panel=_OWN)
]
Dropout = Annotated[float | None, Option(min=0, max=0.9, rich_help_panel=_OWN)]
Train = Annotated[bool | None, Option("--train/--forward", show_default=False, rich_help_panel=_OWN)]


@contextmanager
def exit_on(*kinds: type[Exception]) -> Iterator[None]:
    """Show these errors as a message, with no traceback, and exit with 2."""
    try:
        yield
    except kinds as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


_MODEL_OPTIONS = "--batch, --length, --dtype, --train and --scheme"


def _refuse_all_but(context: typer.Context, *allowed: str) -> None:
    """Refuse whatever else was typed beside --model, even if it has its default value."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in allowed and source and source.name == "COMMANDLINE":
            name = parameter.opts[0] if parameter.param_type_name == "option" else "a workload"
            raise ValueError(f"{name} does not apply to --model, which takes {_MODEL_OPTIONS}")


@exit_on(OSError)
def bench(
    context: typer.Context,
    workloads: Annotated[list[str] | None, Argument(help="Workloads to run, as names or globs. Default: all.")] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_FOLDER",
            help=f"Time this Hugging Face model, stock beside fused. Takes {_MODEL_OPTIONS}.",
        ),
    ] = None,
    scheme: Annotated[str | None, Option(help="With --model: quantise the fused side, as fp8 or int8-weights.")] = None,
    quick: Quick = False,
    json: Annotated[Path | None, Option(dir_okay=False, help="Write the results here as they come.")] = None,
    list_cases: Annotated[bool, Option("--list", help="Describe the chosen workloads, and stop.")] = False,
    half: Annotated[bool, Option("--half", help="In large workloads, run half of the cases.")] = False,
    first: Annotated[bool, Option("--first", help="Run only the first case of each workload.")] = False,
    case: Annotated[list[str] | None, Option(help="Run only cases whose name has all these words (repeat).")] = None,
    provider: Providers = None,
    skip: Annotated[list[str] | None, Option(help="Leave out PROVIDER or WORKLOAD/PROVIDER (globs).")] = None,
    seconds: Seconds = math.inf,
    resume: Resume = False,
    update: Annotated[bool, Option("--update", help="Keep the file's results and replace those run now.")] = False,
    box: Annotated[
        float | None, Option(min=0.001, help="Seconds of timing for one provider on one case. Default: 0.25 on a GPU.")
    ] = None,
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
    """Check and time the kernels against PyTorch's best, on our workloads, your own shapes or your own model."""
    if model is not None:
        from fusedformer.benchmarks import pretrained

        with exit_on(ValueError):
            _refuse_all_but(context, "model", "batch", "length", "dtype", "train", "scheme")
        with exit_on(pretrained.Unusable):
            typer.echo(pretrained.run(model, batch, length, dtype, bool(train), scheme))
        return
    if scheme is not None:
        raise typer.BadParameter("--scheme needs --model; the workloads encoder-fp8 and generate-int8 have their own")

    from fusedformer.benchmarks import runner, selection
    from fusedformer.benchmarks.harness.clock import ON_GPU, device_name
    from fusedformer.benchmarks.output import Output

    box = box or (0.25 if ON_GPU else 0.1)
    settings = {"batch": batch, "length": length, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    settings |= {"window": window, "layers": layers, "tokens": tokens, "width": width, "hidden": hidden}
    own = settings | {"dtype": dtype, "mask": mask, "dropout": dropout, "train": train}
    with exit_on(ValueError):
        if (resume or update) and not json:
            raise ValueError("--resume and --update need --json FILE")
        size = "first" if first else "quick" if quick else "half" * half
        works = selection.choose_works(workloads or ["*"], own, case or [], size)
        cases = selection.choose_providers(works, provider or [], skip or [], quick)
        if list_cases:
            typer.echo(selection.describe(cases))
            return
        output = Output(json, resume, update)
        output.check(device_name())
    runner.run(cases, output, workers, seconds, box / 4 if quick else box, commit, details=True)
    runner.conclude(output.results)


@exit_on(OSError)
def scale(
    series: Annotated[list[str] | None, Argument(help="causal, window, encoder or linear. Default: all.")] = None,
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
    from fusedformer.benchmarks import runner, scaling
    from fusedformer.benchmarks.harness.clock import device_name
    from fusedformer.benchmarks.output import Output

    own = {"batch": batch, "heads": heads, "head_dim": head_dim, "layers": layers, "dtype": dtype, "train": train}
    path = out / "scale.json"
    with exit_on(ValueError):
        cases = scaling.choose_cases(series or ["*"], own, longest, provider or [], quick)
        output = Output(path, resume, sweep=scaling.stored_curves)
        scaling.check_same_shapes(cases, output.results)
        output.check(device_name())
    runner.run(cases, output, workers, seconds, 0.03, commit, details=False)
    results = output.results
    curves = scaling.curves(results)
    runner.console.print(scaling.table(curves), "")
    if curves and not output.set_aside:  # The plots always show what scale.json holds.
        from fusedformer.benchmarks import plots  # Matplotlib is slow to start, so it waits until the timing is done.

        runner.say(f"Wrote {', '.join(map(str, [path, *plots.scaling_plots(results, curves, out)]))}.")
    runner.sign_off(results)


@exit_on(OSError)
def profile(
    workloads: Annotated[list[str] | None, Argument(help="Names or globs. Default: encoder-padded.")] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer calls.")] = False,
    out: Annotated[Path, Option(file_okay=False, help="The folder for the JSON, plot and traces.")] = Path("profile"),
    case: Annotated[str, Option(help="Words from the case's name. Default: the workload's first case.")] = "",
    against: Annotated[str, Option(help="The peer to show beside us.")] = "default",
    batch: Size = None,
    length: Size = None,
    layers: Size = None,
    dtype: Dtype = None,
    mask: Mask = None,
    train: Train = None,
) -> None:
    """Show where a call's time goes, by kernel, fused beside stock, and write traces for Perfetto."""
    from fusedformer.benchmarks import profiling, selection

    own = {"batch": batch, "length": length, "layers": layers, "dtype": dtype, "mask": mask, "train": train}
    with exit_on(ValueError):
        works = dict(selection.choose_works(workloads or ["encoder-padded"], own, [case], "first"))
        peers = {name: selection.matching([against], work.peers(), "peer")[0] for name, work in works.items()}
        folders = {name: out / name if len(works) > 1 else out for name in works}
        reports = profiling.run(works, peers, 2 if quick else 10, folders)

    from fusedformer.benchmarks import plots  # Matplotlib is slow to start, so it waits until the timing is done.

    for profiled in reports:
        plots.profile_plot(profiled, folders[profiled["workload"]] / "profile.png")


@exit_on(ImportError)
def host(rounds: Annotated[int, Option(min=1, help="Passes over the shapes. The best time counts.")] = 3) -> None:
    """Time the Python of a 12-layer encoder with its launches stubbed, on repeated and on new shapes. Needs no GPU."""
    import rich

    from fusedformer.benchmarks import host

    rich.print(host.table(host.run(rounds)))


@exit_on(OSError)
def publish(
    root: Annotated[Path, Argument(help="The checkout.", exists=True, file_okay=False)] = Path(),
) -> None:
    """Regenerate the tables and plots in README.md and docs/benchmarks.md from benchmarks/results/."""
    from fusedformer.benchmarks import publishing

    with exit_on(ValueError):
        typer.echo(f"Wrote {', '.join(map(str, publishing.publish(root)))}.")


@exit_on(OSError)
def report(file: Annotated[Path, Argument(help="A results file written by bench.")]) -> None:
    """Print the tables of a results file."""
    from fusedformer.benchmarks import runner
    from fusedformer.benchmarks.results_file import Results

    with exit_on(ValueError):
        results = Results.read(file)
    for key in results.cases():
        runner.show_case(results, *key)
    runner.conclude(results)


@exit_on(OSError)
def compile(
    workloads: Annotated[list[str] | None, Argument(help="Names or globs. Default: all.")] = None,
    arch: Annotated[str, Option(help="The GPU architecture.")] = "sm_90",
    json: Annotated[Path | None, Option(dir_okay=False, help="Also write the list here.")] = None,
) -> None:
    """Compile the kernels that the workloads launch and list their resources. Needs no GPU.

    Exits with 1 if a case fails to compile or a kernel does not fit in the GPU's shared memory.
    """
    from fusedformer.benchmarks import compile_report, files, selection
    from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
    from fusedformer.kernels.runtime.device import SHARED_KIB

    known = {f"sm_{number}": number for number in SHARED_KIB}
    with exit_on(ValueError):
        if arch not in known:
            raise ValueError(f"unknown architecture {arch!r}; choose from {', '.join(known)}")
        names = selection.matching(workloads or ["*"], WORKLOADS, "workload")
        if json:
            files.check_output(json, "a list of compiled kernels", compile_report.is_report)
    if not compile_report.run(names, known[arch], json):
        raise typer.Exit(1)


@exit_on(OSError)
def tune(
    patterns: Annotated[
        list[str] | None, Argument(help="Families (attention, feedforward, norm) or globs over keys, first to last.")
    ] = None,
    max_spill: Annotated[int, Option(min=0, help="Drop candidates that spill more bytes than this.")] = 0,
    log: Annotated[Path | None, Option(dir_okay=False, help="Append every measurement, as JSON lines.")] = None,
    out: Annotated[Path | None, Option(dir_okay=False, help="The table to write, if not the package's.")] = None,
    seconds: Annotated[float | None, Option(min=0, help="Stop after this long, keeping finished keys.")] = None,
) -> None:
    """Measure candidate tiles on this GPU and write the winners to its tile table."""
    from fusedformer.benchmarks.tuning import session

    with exit_on(ValueError):
        plan = session.plan(patterns or [], log, out)
    session.run(plan, max_spill, log, seconds)
