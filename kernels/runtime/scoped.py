"""State that `with` blocks set, where the blocks of several threads may overlap and end in any order."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

Value = TypeVar("Value")

_changing = threading.RLock()


class _Blocks(Generic[Value]):
    def __init__(self) -> None:
        self.values: dict[object, Value] = {}
        self.newest: Value | None = None  # kept apart, so that readers need no lock and torch.compile one guard


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.blocks: _Blocks = _Blocks()


class Scoped(Generic[Value]):
    """The value of the newest block that is still open.

    A thread follows its own blocks. With none open it follows those of the whole process, so that a block also covers
    the work that it hands to autograd's threads, to `DataParallel` or to a thread pool.
    """

    def __init__(self) -> None:
        self._thread, self._process = _PerThread(), _Blocks[Value]()

    def get(self) -> Value | None:
        own = self._thread.blocks.newest
        return self._process.newest if own is None else own

    def get_for_this_thread(self) -> Value | None:
        return self._thread.blocks.newest

    def set(self, value: Value) -> AbstractContextManager[None]:
        return _opened(value, self._thread.blocks, self._process)

    def set_for_this_thread(self, value: Value) -> AbstractContextManager[None]:
        return _opened(value, self._thread.blocks)


@contextmanager
def _opened(value: Value, *scopes: _Blocks[Value]) -> Iterator[None]:
    block = object()
    with _changing:
        for scope in scopes:
            scope.values[block] = scope.newest = value
    try:
        yield
    finally:
        with _changing:
            for scope in scopes:
                del scope.values[block]
                scope.newest = next(reversed(scope.values.values()), None)
