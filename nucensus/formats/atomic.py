"""Atomic file writes and inter-process locks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nucensus.errors import InputError


class DirectoryLockedError(InputError):
    """Another process holds the lock of a directory."""


def get_partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to ``path`` if the block raises no exception.

    Processes that may write the same ``path`` concurrently must hold ``lock_directory``.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = get_partial_path(path)
    try:
        yield partial_path
        os.replace(partial_path, path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write ``text`` atomically as UTF-8, without newline translation."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def lock_directory(
    directory: Path, *, blocking: bool = False, lock_name: str = ".lock", keep_lock_file: bool = True
) -> Iterator[None]:
    """Create ``directory`` and hold an exclusive lock on it. The system releases the lock if the process dies.

    If another process holds the lock, wait if ``blocking`` is true, and raise ``DirectoryLockedError`` otherwise.
    """
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / lock_name, blocking=blocking)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise DirectoryLockedError(f"another run is writing to {directory}") from None
    try:
        yield
    finally:
        if not keep_lock_file:
            with suppress(OSError):  # Windows cannot delete an open file.
                (directory / lock_name).unlink()
        lock.release()
