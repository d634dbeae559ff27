"""The results under one directory, and the cache of those that are open."""

import logging
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nucensus.errors import InputError, format_error
from nucensus.results.input_location import find_input_path, save_input_path
from nucensus.results.records import (
    RESULT_FILE_NAME,
    StoredFailure,
    StoredResult,
    find_failures,
    find_results,
    read_result_record,
)
from nucensus.viewer.input_image import get_file_revision, verify_input
from nucensus.viewer.opened_result import OpenedResult

log = logging.getLogger(__name__)

_MAX_OPEN_COUNT = 6
_MAX_OPEN_BYTES = 250 << 20


class UnknownResultError(InputError):
    """No finished result has the requested name."""


@dataclass
class OpeningTask:
    """A result that is open or being opened. ``index_progress`` is a fraction once an index is being built."""

    record_revision: str
    future: Future[OpenedResult] = field(default_factory=Future)
    index_progress: float | None = None

    def wait_for_result(self, timeout: float) -> OpenedResult | None:
        """Return the result, or None if it is not open within ``timeout`` seconds."""
        return self.future.result() if wait([self.future], timeout).done else None

    @property
    def has_failed(self) -> bool:
        return self.future.done() and self.future.exception() is not None

    @property
    def byte_count(self) -> int:
        return self.future.result().byte_count if self.future.done() and not self.has_failed else 0


def escape_surrogates(text: str) -> str:
    """Return ``text`` with escapes for the bytes of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class Catalog:
    """Maps names to results. A request names a result, and never a path, so nothing else can be served."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._lock = threading.Lock()
        self._tasks: dict[tuple[str, int], OpeningTask] = {}
        self._input_paths: dict[str, Path] = {}
        """The verified paths of moved inputs by digest, which also serve a read-only results directory."""
        if not self.scan_results() and not self.scan_failures():
            raise InputError(f"{directory} holds no results; give the output directory of `nucensus predict`")

    def scan_results(self) -> list[StoredResult]:
        results = list(find_results(self.directory))
        self._results = {escape_surrogates(result.name): result for result in results}
        return results

    def scan_failures(self) -> list[StoredFailure]:
        return list(find_failures(self.directory))

    def list_results(self) -> list[StoredResult]:
        """Return the finished results as of the last scan."""
        return list(self._results.values())

    def get_input_path(self, result: StoredResult) -> Path:
        path = self._input_paths.get(result.record.made_from.input)
        return path if path and path.exists() else find_input_path(result.directory, result.record)

    def open_result(self, name: str, patch: int) -> OpeningTask:
        """Return the task that opens ``name``. It starts anew if the result has been predicted again."""
        with self._lock:
            if name not in self._results:
                self.scan_results()
            if name not in self._results:
                raise UnknownResultError(f"there is no finished result named {name!r}")
            result = self._results[name]
            revision = get_file_revision(result.directory / RESULT_FILE_NAME)
            task = self._tasks.pop((name, patch), None)
            if task is None or task.record_revision != revision or task.has_failed:
                task = OpeningTask(revision)
                threading.Thread(target=self._run_task, args=(task, result, patch), daemon=True).start()
            self._evict_tasks()
            self._tasks[name, patch] = task
            return task

    def _evict_tasks(self) -> None:
        """Drop the least recently used tasks. The latest always stays, so that two tabs do not evict each other."""
        tasks = self._tasks
        while len(tasks) > 1:
            if len(tasks) < _MAX_OPEN_COUNT and sum(task.byte_count for task in tasks.values()) <= _MAX_OPEN_BYTES:
                break
            del tasks[next(iter(tasks))]

    def _run_task(self, task: OpeningTask, result: StoredResult, patch: int) -> None:
        def report_progress(fraction: float) -> None:
            task.index_progress = fraction

        try:
            result = result._replace(record=read_result_record(result.directory))
            if not self.get_input_path(result).exists():
                self._search_known_directories(result)
            task.future.set_result(OpenedResult(result, patch, self.get_input_path(result), report_progress))
        except Exception as error:
            task.future.set_exception(error)

    def _search_known_directories(self, result: StoredResult) -> None:
        """Look for a missing input beside the inputs whose new paths the user has given."""
        for directory in {path.parent for path in list(self._input_paths.values())}:
            with suppress(InputError):
                self._store_input_path(result, directory / Path(result.record.input).name)
                return

    def _store_input_path(self, result: StoredResult, path: Path) -> None:
        verify_input(path, result.record)
        self._input_paths[result.record.made_from.input] = path
        try:
            save_input_path(result.directory, result.record, path)
        except OSError as error:
            log.warning(
                "the path of %s is used until the viewer stops, but not saved: %s", result.name, format_error(error)
            )

    def relocate_input(self, opened: OpenedResult, path: Path) -> None:
        """Use the input at ``path``, or in the directory ``path``."""
        child_path = path / Path(opened.record.input).name
        path = (child_path if child_path.exists() else path).absolute()
        self._store_input_path(StoredResult(opened.name, opened.directory, opened.record), path)
        with self._lock:
            self._tasks = {}
