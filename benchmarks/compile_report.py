"""`fusedformer compile`: what the scoreboard's calls compile to, found without a GPU."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedformer.benchmarks.runner import check_writable
from fusedformer.benchmarks.selection import matching
from fusedformer.benchmarks.tuning.worker import Failure
from fusedformer.benchmarks.workloads.rows import ROWS
from fusedformer.benchmarks.workloads.work import Work
from fusedformer.kernels.device import SHARED_KIB, Target

LARGE = 2**18  # elements: above any padding mask, whose values steer the packing
# Repeats launch nothing new. Two layers, since the first and the last may differ from the rest.
SHORTENED = {"layers": 2, "new": 3}


class SkipLargeOperators(TorchDispatchMode):
    """PyTorch's operators on large CPU tensors return uninitialised memory of the right layout, which costs nothing.

    Unlike on "meta", small tensors keep their values and autocast works.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.is_view or torch.Tag.inplace_view in func.tags or any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: _like(tensor, "meta"), (args, kwargs))
        try:
            shapes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except RuntimeError:  # the result depends on values
            return func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(shapes) if isinstance(leaf, Tensor)]
        if all(tensor.numel() <= LARGE for tensor in inputs + outputs) and "empty" not in func.__name__:
            return func(*args, **kwargs)
        stand_ins = [leaf for leaf in tree_leaves((meta_args, meta_kwargs)) if isinstance(leaf, Tensor)]
        written = dict(zip(map(id, stand_ins), inputs, strict=True))  # an in-place operator returns its argument
        return tree_map_only(Tensor, lambda meta: written[id(meta)] if id(meta) in written else _blank(meta), shapes)


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _blank(meta: Tensor) -> Tensor:
    tensor = _like(meta, "cpu")
    return tensor.zero_() if tensor.numel() <= LARGE else tensor  # a small one may be used as an index


class Case(NamedTuple):
    work: Work
    arch: int

    def launches(self) -> list[Any]:
        from fusedformer.benchmarks.offline import launches_of

        fewer: dict[str, Any] = {
            name: min(getattr(self.work, name), most) for name, most in SHORTENED.items() if hasattr(self.work, name)
        }
        with SkipLargeOperators():
            return launches_of(lambda: dataclasses.replace(self.work, **fewer).call("cpu")(), self.arch)


def faults(entry: dict[str, Any], arch: int) -> list[str]:
    found = {
        "spills": entry["spill_bytes"],
        "serialized wgmma": entry["serialized_wgmma"],
        "does not fit": entry["shared_bytes"] > Target.of(arch).shared_bytes,
    }
    return [name for name, present in found.items() if present]


def compile_workloads(names: list[str], arch: int) -> tuple[list[dict[str, Any]], list[str]]:
    """One entry for each distinct kernel of each workload, and a line for each case that failed."""
    from fusedformer.benchmarks.tuning.compiler import Compiler  # needs Triton, which the other commands do not

    cases = [(name, Case(work, arch)) for name in names for work in ROWS[name].cases]
    entries: dict[object, dict[str, Any]] = {}
    errors, console = [], Console(stderr=True)
    with Compiler() as compiler:
        with console.status("Collecting launches"):
            builds = compiler.build_all([case for _, case in cases])
        for name, case in track(cases, "Compiling", console=console):
            try:
                if not builds[case]:
                    raise Failure("no kernel was launched")
                for build in builds[case]:
                    entry = {"workload": name, "case": case.work.label, **build.result().resources._asdict()}
                    entries.setdefault((name, build), entry)
            except Failure as failure:
                errors.append(f"{name}, {case.work.label}: {failure}")
    return list(entries.values()), errors


def compile(
    workloads: Annotated[list[str] | None, typer.Argument(help="Scoreboard rows or globs; all by default.")] = None,
    arch: Annotated[str, typer.Option(help="The GPU architecture.")] = "sm_90",
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the list here.")] = None,
) -> None:
    """Compile the kernels that the workloads launch and list their resources. Needs no GPU.

    Exits with 1 if a case fails to compile or a kernel does not fit in the GPU's shared memory.
    """
    known = {f"sm_{number}": number for number in SHARED_KIB}
    if arch not in known:
        raise typer.BadParameter(f"expected one of {', '.join(known)}, got {arch}", param_hint="--arch")
    try:
        names = matching(workloads or ["*"], ROWS, "workload")
        check_writable(json_file)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    entries, errors = compile_workloads(names, known[arch])
    if json_file:
        json_file.write_text(json.dumps(entries, indent=1) + "\n")

    table = Table("workload", "kernel", "registers", "spill B", "shared B", "tensor-core", "", title=arch, box=None)
    problems = [faults(entry, known[arch]) for entry in entries]
    for entry, problem in zip(entries, problems, strict=True):
        columns = ("workload", "kernel", "registers", "spill_bytes", "shared_bytes", "tensor_core_instructions")
        table.add_row(*(str(entry[column]) for column in columns), ", ".join(problem), style="red" if problem else None)
    console = Console(markup=False, highlight=False)
    console.print(table, *errors, sep="\n")
    console.print(f"{len(entries)} kernels, {sum(map(bool, problems))} with faults; {len(errors)} cases failed.")
    if errors or any("does not fit" in problem for problem in problems):
        raise typer.Exit(1)
