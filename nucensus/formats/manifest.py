"""Manifests of written files, so that a file which the user created or edited is never replaced."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated

import xxhash
from pydantic import AfterValidator, BaseModel, ValidationError

from nucensus.formats.atomic import get_partial_path, lock_directory, write_text

log = logging.getLogger(__name__)

MANIFEST_FILE_NAME = ".nucensus-manifest.json"


def _validate_relative_path(name: str) -> str:
    path = PureWindowsPath(name)  # It splits at both separators, and recognizes drive letters.
    if not path.parts or path.anchor or ".." in path.parts or "\0" in name:
        raise ValueError("should be a path inside the directory")
    return name


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]


def compute_digest(paths: Iterable[Path]) -> str:
    """Return the XXH3-128 digest of the concatenated contents of ``paths``."""
    hasher = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: hasher)  # type: ignore[arg-type, return-value]
    return hasher.hexdigest()


def has_digest(path: Path, *digests: str | None) -> bool:
    """Return whether ``path`` is a regular file whose digest is one of ``digests``."""
    return any(digests) and path.is_file() and compute_digest([path]) in digests


def move_to_backup(path: Path) -> Path:
    """Rename ``path`` to the first unused ``NAME.backup-N.EXT``, and return that path."""
    candidates = (path.with_name(f"{path.stem}.backup-{number}{path.suffix}") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    path.rename(backup_path)
    log.warning("%s is not in the manifest or was edited; it is kept as %s", path, backup_path.name)
    return backup_path


def replace_file(source_path: Path, path: Path, recorded_digest: str | None) -> str:
    """Move ``source_path`` to ``path``, and return its digest.

    An existing ``path`` becomes a backup, unless it has ``recorded_digest`` or the new content.
    """
    digest = compute_digest([source_path])
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(path) and not has_digest(path, recorded_digest, digest):
        move_to_backup(path)
    os.replace(source_path, path)
    return digest


def remove_file(path: Path, recorded_digest: str | None) -> None:
    """Delete ``path`` if it has ``recorded_digest``. Otherwise it becomes a backup."""
    if has_digest(path, recorded_digest):
        path.unlink()
    elif os.path.lexists(path):
        move_to_backup(path)


class _Manifest(BaseModel):
    format_version: int = 1
    files: dict[RelativePath, str]


def read_manifest(directory: Path) -> dict[str, str]:
    """Return the digest of each file that a ``ManagedDirectory`` wrote. A corrupt manifest lists no file."""
    try:
        return _Manifest.model_validate_json((directory / MANIFEST_FILE_NAME).read_bytes()).files
    except (FileNotFoundError, ValidationError):
        return {}


class ManagedDirectory:
    """A locked directory with a manifest. ``open_managed_directory`` creates it. Names are relative POSIX paths."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.digests = read_manifest(directory)
        self._written_names: set[str] = set()

    def is_unlisted(self, name: str) -> bool:
        """Return whether ``name`` exists and is not in the manifest."""
        return name not in self.digests and os.path.lexists(self.directory / name)

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes ``name``. An edited or unlisted file is kept as a backup."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = get_partial_path(path)
        try:
            yield partial_path
            self.digests[name] = replace_file(partial_path, path, self.digests.get(name))
            self.keep_file(name)
        finally:
            partial_path.unlink(missing_ok=True)

    def write_text(self, name: str, text: str) -> None:
        with self.write_file(name) as partial_path:
            partial_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")

    def keep_file(self, name: str) -> None:
        """Exclude ``name`` from ``remove_stale_files``."""
        self._written_names.add(name)

    def remove_stale_files(self, pattern: str = "*") -> None:
        """Remove the manifest's files that match ``pattern`` and were neither written nor kept since opening."""
        for name in sorted(self.digests.keys() - self._written_names):
            if PurePosixPath(name).match(pattern):
                remove_file(self.directory / name, self.digests.pop(name))


@contextmanager
def open_managed_directory(directory: Path) -> Iterator[ManagedDirectory]:
    """Create ``directory``, wait for its lock, and save its manifest when the block ends.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as name, open_managed_directory(Path(name)) as managed:
    ...     managed.write_text("table.csv", "a,b")
    ...     list(managed.digests)
    ['table.csv']
    """
    with lock_directory(directory, blocking=True, lock_name=".nucensus-manifest.lock"):
        managed = ManagedDirectory(directory)
        initial_digests = dict(managed.digests)
        try:
            yield managed
        finally:
            if managed.digests != initial_digests:
                manifest = _Manifest(files=managed.digests)
                write_text(directory / MANIFEST_FILE_NAME, manifest.model_dump_json(indent=1) + "\n")
