"""A child process that may crash or hang without taking its parent along."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

Result = TypeVar("Result")


class Failure(Exception):
    """A task raised, crashed its process or ran out of time."""


def _serve(connection: Connection, after_error: Callable[[], object]) -> None:
    while True:
        try:
            function, args = connection.recv()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            connection.send((function(*args), "", True))
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # Triton wraps an error once for each nested jit function
                cause = cause.__cause__
            connection.send((None, f"{type(cause).__name__}: {str(cause).strip()[-600:]}", _succeeds(after_error)))


def _succeeds(probe: Callable[[], object]) -> bool:
    try:
        probe()
    except Exception:
        return False
    return True


class Worker:
    """Runs one task at a time. The process is replaced when it dies, hangs, or fails `after_error` after an error."""

    def __init__(self, start_method: str, after_error: Callable[[], object] = os.getpid) -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self._after_error = after_error
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = self._context.Pipe()
        self._process = self._context.Process(target=_serve, args=(theirs, self._after_error), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, function: Callable[..., Result], *args: Any, timeout: float) -> Result:
        try:
            self._connection.send((function, args))
            answered = self._connection.poll(timeout)
            result, error, healthy = self._connection.recv() if answered else (None, "ran out of time", False)
        except (EOFError, OSError):
            result, error, healthy = None, "crashed its process", False
        if not healthy and not self._closed:
            self._process.kill()
            self._start()
        if error:
            raise Failure(error)
        return cast(Result, result)

    def close(self) -> None:
        """Stop at once. A task in progress fails."""
        self._closed = True
        self._process.kill()
