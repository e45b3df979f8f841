"""Whether anything is observing or steering the calls right now. Taped replays would slip past it."""

from collections.abc import Iterator
from contextlib import contextmanager

watchers: list[None] = []


@contextmanager
def watching() -> Iterator[None]:
    watchers.append(None)
    try:
        yield
    finally:
        watchers.pop()
