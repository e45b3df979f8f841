"""Calls a `CaseRunner` in a worker process, and turns what it raises into a status for the results file."""

import functools
import gc
import os
import re
import sys
import traceback
import warnings
from typing import Any

import torch

from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.case_runner import CaseRunner
from fusedformer.benchmarks.workers import Failure, WorkerPool
from fusedformer.benchmarks.workloads.work import Redundant, Unsupported

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
_NO_GRAPHS = ".* without CUDA graphs"  # After this warning, our call is right but is not the one that was to be timed.


def explain(error: Exception, notes: list[warnings.WarningMessage]) -> tuple[str, str]:
    """The status and reason to record for a provider that raised `error` after the warnings in `notes`."""
    message = str(error).strip().split("\n")[0][:200]
    if isinstance(error, Redundant):
        return "redundant", ""
    if isinstance(error, Unsupported | NotImplementedError):
        return "unsupported", message
    if isinstance(error, ModuleNotFoundError):
        return "unsupported", "not installed"
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY):
        return "out of memory", "out of memory"
    if "No available kernel" in message or "No viable backend" in message:  # SDPA gives its reasons as warnings.
        reasons = [str(note.message).split(" (Triggered")[0] for note in notes]
        reasons = [reason for reason in reasons if "not used because" not in reason and "disabled" not in reason]
        return "unsupported", reasons[-1][:200] if reasons else "no kernel for these inputs"
    return "error", f"{type(error).__name__}: {message}"


@functools.cache
def _case_runner() -> CaseRunner:
    """The one runner of this process."""
    if clock.ON_GPU:
        torch.set_num_threads(1)
    return CaseRunner()


@functools.cache
def _warn_once(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)


def _free_memory() -> None:
    if clock.ON_GPU:
        gc.collect()  # A model that is fused, or has a manager of batches, is part of a cycle.
        torch.cuda.empty_cache()


def call(method: str, *args: Any) -> Any:
    """The task that a worker runs: call a method of its `CaseRunner`."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always" if method == "check" else "ignore")
        warnings.filterwarnings("always", _NO_GRAPHS)
        try:
            result = getattr(_case_runner(), method)(*args)
            clock.synchronize()  # Otherwise a kernel's fault would surface in the next provider's request.
        except Exception as error:
            status, reason = explain(error, notes)
            if status == "error":
                print(f"{method}{args}:\n{traceback.format_exc(-5)[-2000:]}", file=sys.stderr, flush=True)
            traceback.clear_frames(error.__traceback__)  # The frames hold the tensors that filled the memory.
            if status == "out of memory":
                _free_memory()
            raise Failure(reason, status) from None
    for note in notes:
        if re.match(_NO_GRAPHS, str(note.message)):
            _warn_once(str(note.message).partition("\n")[0])
    if method == "check":
        _free_memory()
    if method == "release":
        gc.freeze()  # The objects that compilation leaves behind would make every later collection slow.
    return result


def require_working_cuda() -> None:
    """Raise after an illegal access, or after a failed graph capture that left its stream or the generator in use."""
    if clock.ON_GPU:
        torch.rand(1, device=clock.DEVICE).item()
        if torch.cuda.current_stream() != torch.cuda.default_stream():
            raise RuntimeError("the capture's stream is still current")


def start_pool(size: int) -> WorkerPool:
    """Workers inherit these environment variables, as do their replacements later in the run."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The pool already uses every core.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # It warns when it tidies up a killed worker.
    if not clock.ON_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    return WorkerPool(size, "spawn", require_working_cuda)
