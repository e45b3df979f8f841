"""`fusedformer compile`: what the scoreboard's calls compile to, found without a GPU."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from fusedformer.benchmarks import files
from fusedformer.benchmarks.workers import Failure
from fusedformer.benchmarks.workloads.scoreboard import WORKLOADS
from fusedformer.benchmarks.workloads.work import Work
from fusedformer.kernels.runtime.compat import TorchDispatchMode, tree_leaves, tree_map_only
from fusedformer.kernels.runtime.device import Target

# Tensors with more elements are not computed. Padding masks stay below this, because their values steer the packing.
LARGE = 2**18
# More layers or new tokens would repeat the same launches. Two layers stay, as the first and the last may differ.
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


class OfflineCase(NamedTuple):
    """A case whose launches are listed for that architecture, and not run."""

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

    cases = [(name, OfflineCase(work, arch)) for name in names for work in WORKLOADS[name].cases]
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


def is_report(held: bytes) -> bool:
    entries = json.loads(held)
    return isinstance(entries, list) and all("spill_bytes" in entry for entry in entries)


def run(names: list[str], arch: int, json_file: Path | None) -> bool:
    """Print the report, and return whether every case compiled and fits."""
    entries, errors = compile_workloads(names, arch)
    if json_file:
        files.write_text(json_file, json.dumps(entries, indent=1) + "\n")

    table = Table(
        "workload", "kernel", "registers", "spill B", "shared B", "tensor-core", "", title=f"sm_{arch}", box=None
    )
    problems = [faults(entry, arch) for entry in entries]
    for entry, problem in zip(entries, problems, strict=True):
        columns = ("workload", "kernel", "registers", "spill_bytes", "shared_bytes", "tensor_core_instructions")
        table.add_row(*(str(entry[column]) for column in columns), ", ".join(problem), style="red" if problem else None)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table, *errors, sep="\n")
    console.print(f"{len(entries)} kernels, {sum(map(bool, problems))} with faults; {len(errors)} cases failed.")
    return not errors and not any("does not fit" in problem for problem in problems)
