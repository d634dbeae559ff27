"""The directory of one result: verification, staging, commit, and the record of a failure.

Outputs are written to a hidden staging directory, so an earlier result stays valid until the commit. ``result.json``
is removed first and written last, so a directory that has one is complete.
"""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from nucensus.errors import InputError
from nucensus.formats.atomic import get_partial_path, write_text
from nucensus.formats.manifest import has_digest, move_to_backup, remove_file, replace_file
from nucensus.results.records import (
    FAILURE_FILE_NAME,
    FORMAT_VERSION,
    PROGRESS_FILE_NAME,
    RESULT_FILE_NAME,
    FailureRecord,
    Fingerprint,
    NewerFormatError,
    ResultRecord,
    format_record,
    read_failure_record,
    read_result_record,
)

STAGING_DIRECTORY_NAME = ".staging"
_VERSION_1_PARTIAL_NAMES = ("nuclei.csv", "nuclei.geojson")


class ResultConflictError(InputError):
    """The result directory holds work for another input or other settings. This is not a failure of the input."""


class ResultDirectory:
    """The files of one result. The methods that write require ``lock_directory(path)``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging_path = path / STAGING_DIRECTORY_NAME
        self._record_path = path / RESULT_FILE_NAME
        self._progress_path = path / PROGRESS_FILE_NAME
        self._failure_path = path / FAILURE_FILE_NAME

    def read_record(self) -> ResultRecord | None:
        """Return the record, or None if it is absent or invalid. A later format version raises ``InputError``."""
        try:
            return read_result_record(self.path)
        except NewerFormatError as error:
            raise ResultConflictError(str(error)) from error
        except InputError:
            return None

    def verify_files(self, record: ResultRecord) -> bool:
        """Return whether ``result.json`` and every file in its manifest are exactly as they were written."""
        return self._is_record_unchanged(record) and all(
            has_digest(self.path / name, digest) for name, digest in record.manifest.items()
        )

    def _is_record_unchanged(self, record: ResultRecord) -> bool:
        if record.provenance is None:
            return False
        digest = record.provenance.record_digest
        try:
            data = self._record_path.read_bytes()
        except FileNotFoundError:
            return False
        return xxhash.xxh3_128_hexdigest(data.replace(digest.encode(), b"")) == digest

    def write_record(self, record: ResultRecord) -> ResultRecord:
        """Write ``result.json`` with a digest of its own text, and return the record as written."""

        def set_digest(digest: str) -> ResultRecord:
            assert record.provenance is not None
            provenance = record.provenance.model_copy(update={"record_digest": digest})
            return record.model_copy(update={"provenance": provenance})

        signed_record = set_digest(xxhash.xxh3_128_hexdigest(format_record(set_digest("")).encode()))
        write_text(self._record_path, format_record(signed_record))
        return signed_record

    def update_timestamps(self, record: ResultRecord, dependency_paths: Iterable[Path]) -> None:
        """Touch the result's files if one of ``dependency_paths`` is newer, so that make finds them up to date."""
        if max(path.stat().st_mtime_ns for path in dependency_paths) > self._record_path.stat().st_mtime_ns:
            for name in *record.files, RESULT_FILE_NAME:
                with suppress(OSError):  # A read-only result is still valid.
                    os.utime(self.path / name)

    def read_progress(self) -> dict[str, Any] | None:
        """Return the contents of ``progress.json``, or None if it is absent or was not written by Nucensus."""
        with suppress(OSError, ValueError, RecursionError):
            progress = json.loads(self._progress_path.read_bytes())
            if isinstance(progress, dict) and isinstance(progress.get("made_from"), dict):
                return progress
        return None

    def begin_staging(self, fingerprint: Fingerprint) -> dict[str, Any]:
        """Return the resume state of an interrupted run with ``fingerprint``. Any other staged files are deleted."""
        progress = self.read_progress()
        if progress and progress["made_from"] == fingerprint.model_dump(mode="json") and self.staging_path.is_dir():
            return progress
        self.discard_staging()
        self.staging_path.mkdir()
        return {}

    def save_progress(self, fingerprint: Fingerprint, resume_state: dict[str, Any]) -> None:
        header = {"format_version": FORMAT_VERSION, "made_from": fingerprint.model_dump(mode="json")}
        write_text(self._progress_path, json.dumps(header | resume_state, indent=1) + "\n")

    def discard_staging(self) -> None:
        if self.read_progress():
            self._progress_path.unlink()
            for name in _VERSION_1_PARTIAL_NAMES:
                get_partial_path(self.path / name).unlink(missing_ok=True)
        elif self._progress_path.exists():
            move_to_backup(self._progress_path)
        if self.staging_path.exists():
            shutil.rmtree(self.staging_path)

    def commit(self, record: ResultRecord) -> ResultRecord:
        """Move ``record.files`` out of the staging directory, and write ``record`` with their manifest."""
        previous_digests = self._remove_record()
        manifest = {}
        for name in record.files:
            manifest[name] = replace_file(self.staging_path / name, self.path / name, previous_digests.pop(name, None))
        for name, digest in previous_digests.items():
            remove_file(self.path / name, digest)
        self.remove_failure()
        self.discard_staging()
        return self.write_record(record.model_copy(update={"manifest": manifest}))

    def remove_result(self) -> None:
        """Remove the record and its files. Those that were edited, or have no recorded digest, become backups."""
        for name, digest in self._remove_record().items():
            remove_file(self.path / name, digest)

    def _remove_record(self) -> dict[str, str | None]:
        """Remove ``result.json``, and return the digest of each file that it listed."""
        record = self.read_record()
        if record and self._is_record_unchanged(record):
            self._record_path.unlink()
        elif os.path.lexists(self._record_path):
            move_to_backup(self._record_path)
        return {name: record.manifest.get(name) for name in record.files} if record else {}

    def write_failure(self, failure: FailureRecord) -> None:
        self.remove_failure()
        write_text(self._failure_path, format_record(failure))

    def remove_failure(self) -> None:
        if not os.path.lexists(self._failure_path):
            return
        try:
            read_failure_record(self.path)
        except InputError:
            move_to_backup(self._failure_path)
        else:
            self._failure_path.unlink()
