"""Child processes that may crash, hang or break their CUDA context without taking the parent along."""

import multiprocessing
import os
import queue
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

Result = TypeVar("Result")


class Failure(Exception):
    """A task raised, crashed its process or ran out of time.

    `status` is one of the results file's. With `fatal`, the process was replaced and has lost its state.
    """

    def __init__(self, reason: str, status: str = "error", fatal: bool = False) -> None:
        super().__init__(reason, status, fatal)
        self.reason, self.status, self.fatal = reason, status, fatal

    def __str__(self) -> str:
        return self.reason


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:  # Triton wraps an error once for each nested jit function.
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()[-600:]}"


def _attempt(function: Callable[..., Any], args: tuple[Any, ...], recover: Callable[[], object]) -> Any:
    """The task's result, or a `Failure` to send in its place."""
    try:
        return function(*args)
    except Failure as failure:
        reason, status = failure.reason, failure.status
    except Exception as error:
        reason, status = _root_cause(error), "error"
    try:
        recover()
    except Exception:
        return Failure(reason, status, fatal=True)
    return Failure(reason, status)


def _serve(connection: Connection, recover: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends its workers.
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            function, args = connection.recv()
            connection.send(_attempt(function, args, recover))


class Worker:
    """One process, which runs one task at a time. It is replaced when it dies or hangs.

    `recover` runs in the process after a task has raised. If that raises too, the process is replaced as well.
    """

    def __init__(self, start_method: str, recover: Callable[[], object] = os.getpid) -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self._recover = recover
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = self._context.Pipe()
        self.process = self._context.Process(target=_serve, args=(theirs, self._recover), daemon=True)
        self.process.start()
        self.tasks_run = 0  # A process that has run none may still be starting.
        theirs.close()

    def run(self, function: Callable[..., Result], *args: Any, timeout: float) -> Result:
        """Return `function(*args)` from the process, or raise `Failure`."""
        try:
            self._connection.send((function, args))
            if self._connection.poll(timeout):
                reply = self._connection.recv()
            else:
                reply = Failure(f"no answer in {timeout:.0f} s", "out of time", fatal=True)
        except (EOFError, OSError):
            reply = Failure("its process died", fatal=True)
        self.tasks_run += 1
        if not isinstance(reply, Failure):
            return cast(Result, reply)
        if reply.fatal and not self._closed:
            self.process.kill()
            self.process.join()
            self._start()
        raise reply

    def close(self) -> None:
        """Stop at once. A task in progress fails."""
        self._closed = True
        self.process.kill()


class WorkerPool:
    """`size` workers, and as many threads to wait on them.

    `submit` gives a task to any idle worker. A caller whose tasks leave state in a process uses `workers` instead.
    """

    def __init__(self, size: int, start_method: str, recover: Callable[[], object] = os.getpid) -> None:
        self.workers = [Worker(start_method, recover) for _ in range(size)]
        self.threads = ThreadPoolExecutor(size)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Result], *args: Any, timeout: float) -> Future[Result]:
        """Tasks start in the order in which they were submitted."""

        def run() -> Result:
            worker = self._idle.get()
            try:
                return worker.run(function, *args, timeout=timeout)
            finally:
                self._idle.put(worker)

        return self.threads.submit(run)

    def close(self) -> None:
        """Stop at once. Tasks in progress fail, and waiting ones are cancelled."""
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.close()
        self.threads.shutdown()
