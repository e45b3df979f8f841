"""A process that holds a `Station`. A provider that hangs or breaks the CUDA context costs only that process."""

import gc
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch

from fusedformer.benchmarks.harness import clock
from fusedformer.benchmarks.harness.station import Station
from fusedformer.benchmarks.workloads.work import Redundant, Unsupported


class Failure(Exception):
    """Why a request failed. With `fatal`, the worker was replaced and has lost its state."""

    def __init__(self, status: str, reason: str, fatal: bool = False) -> None:
        super().__init__(status, reason, fatal)
        self.status, self.reason, self.fatal = status, reason, fatal


def explain(error: Exception, notes: list[warnings.WarningMessage]) -> tuple[str, str]:
    """The status and reason of a cell that raised `error` after warning of `notes`."""
    message = str(error).strip().split("\n")[0][:200]
    if isinstance(error, Redundant):
        return "redundant", ""
    if isinstance(error, Unsupported | NotImplementedError):
        return "unsupported", message
    if isinstance(error, ModuleNotFoundError):
        return "unsupported", "not installed"
    if any(sign in str(error) for sign in ("out of memory", "can't allocate memory", "ALLOC_FAILED")):
        return "out of memory", "out of memory"
    if "No available kernel" in message or "No viable backend" in message:  # SDPA gives its reasons as warnings
        reasons = [str(note.message).split(" (Triggered")[0] for note in notes]
        reasons = [reason for reason in reasons if "not used because" not in reason and "disabled" not in reason]
        return "unsupported", reasons[-1][:200] if reasons else "no kernel for these inputs"
    return "error", f"{type(error).__name__}: {message}"


def _cuda_works() -> bool:
    """False after an illegal access, or a failed capture that left its stream or the generator behind."""
    try:
        torch.rand(1, device=clock.DEVICE).item()
        return torch.cuda.current_stream() == torch.cuda.default_stream()
    except Exception:
        return False


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    if clock.ON_GPU:
        torch.set_num_threads(1)
    station = Station()
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always" if method == "check" else "ignore")
            try:
                reply = getattr(station, method)(*args)
            except Exception as error:
                status, reason = explain(error, notes)
                if status == "error":
                    print(f"{method}{args}:\n{traceback.format_exc(-5)[-2000:]}", file=sys.stderr, flush=True)
                traceback.clear_frames(error.__traceback__)  # they hold the tensors that filled the memory
                if status == "out of memory":
                    torch.cuda.empty_cache()
                reply = Failure(status, reason, fatal=clock.ON_GPU and not _cuda_works())
        if method == "release":
            gc.freeze()  # what compilation left behind would make every later collection slow
        pipe.send(reply)


class Worker:
    def __init__(self) -> None:
        # Workers read these as they start. The pool is the parallelism, so Inductor starts none of its own.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it tidies up after killed workers
        if not clock.ON_GPU:
            os.environ["TRITON_INTERPRET"] = "1"
        self.closed = False
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        self.answers = 0
        theirs.close()

    def ask(self, method: str, *args: Any, timeout: float) -> Any:
        """Call a method of the station, or raise `Failure`."""
        try:
            self.pipe.send((method, args))
            in_time = self.pipe.poll(timeout)
            reply = self.pipe.recv() if in_time else Failure("out of time", f"no answer in {timeout:.0f} s", True)
        except (EOFError, OSError):
            reply = Failure("error", "its process died", True)
        self.answers += 1
        if not isinstance(reply, Failure):
            return reply
        if reply.fatal and not self.closed:
            self.process.kill()
            self.process.join()
            self._start()
        raise reply

    def close(self) -> None:
        self.closed = True
        self.process.kill()
