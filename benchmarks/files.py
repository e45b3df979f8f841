"""Writes files so that an interruption or a full disk never destroys what they held."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def naming(action: str, path: Path) -> Iterator[None]:
    """Make an `OSError` name the user's path instead of a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot {action} {path}: {error.strerror or error}") from None


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, holds nothing and must not be replaced."""
    return path.is_char_device() or path.is_fifo()


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """A temporary path with the same name, and the real file behind any symbolic links, on one file system."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        target.open("r+b").close()  # A rename would go through even where the file is read-only.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as folder:
        yield Path(folder, path.name), target


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write. When the block ends without an error, it takes the place of `path` in one step."""
    with naming("write", path):
        if _is_stream(path):
            yield path
            return
        with _draft(path) as (draft, target):
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                held = target.stat()
                if (held.st_uid, held.st_gid) != (draft.stat().st_uid, draft.stat().st_gid):
                    with suppress(PermissionError):  # Only root may give a file away.
                        os.chown(draft, held.st_uid, held.st_gid)
                shutil.copymode(target, draft)
            draft.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def check_writable(path: Path) -> None:
    """Make the file's folder and try it, to fail before a long run instead of after it."""
    with naming("write", path):
        if not _is_stream(path):
            with _draft(path):
                pass


def check_output(path: Path, kind: str, is_that_kind: Callable[[bytes], bool]) -> None:
    """As `check_writable`, and refuse a file that holds anything other than an earlier output of this kind."""
    check_writable(path)
    if has_content(path):
        with suppress(ValueError, TypeError, LookupError, AttributeError):  # Parsing anything else raises one of these.
            if is_that_kind(path.read_bytes()):
                return
        raise ValueError(f"{path} holds something other than {kind}; choose another path, or delete the file")
