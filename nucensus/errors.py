"""Errors that the user can correct, and their one-line messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """An input file or a setting is invalid.

    Parameters
    ----------
    *args : str
        A one-line message that names the cause.

    Examples
    --------
    >>> isinstance(InputError("a.png: image file is truncated"), ValueError)
    True
    """


class UsageError(InputError):
    """An option has an invalid value. A command exits with status 2."""


@contextmanager
def raise_as_usage_error() -> Iterator[None]:
    """Convert an ``InputError`` from a block that validates options into a ``UsageError``."""
    try:
        yield
    except InputError as error:
        raise UsageError(str(error)) from error


@contextmanager
def prefix_error_path(path: Path) -> Iterator[None]:
    """Prefix the message of an ``InputError`` from the block with ``path``, and keep its type."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith(f"{path}:"):
            error.args = (f"{path}: {error}",)
        raise


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception from the block into an ``InputError`` that names ``path``.

    Decoders raise many exception types for a corrupt file.
    """
    try:
        with prefix_error_path(path):
            yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or flatten_error_message(error)
        raise InputError(f"{path}: cannot be read: {cause}") from error


def flatten_error_message(error: BaseException) -> str:
    """Return the message of ``error`` on one line, or its type name if the message is empty."""
    return " ".join(str(error).split()) or type(error).__name__


def format_error(error: BaseException) -> str:
    """Return the one-line message that is shown to the user for ``error``."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return "out of memory" if isinstance(error, MemoryError) else flatten_error_message(error)
