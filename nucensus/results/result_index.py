"""The files that all results of an output directory share: ``counts.csv``, its cache, and the precision.

The cache has a summary of each record, keyed by the record file's ``stat``, so a run parses only the records that
changed. It can be deleted at any time.
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nucensus.errors import InputError
from nucensus.formats.atomic import write_text
from nucensus.formats.manifest import open_managed_directory, read_manifest
from nucensus.formats.tables import format_csv
from nucensus.results import records
from nucensus.results.records import FAILURE_FILE_NAME, RESULT_FILE_NAME, ResultRecord

COUNTS_FILE_NAME = "counts.csv"
RESERVED_NAMES = (COUNTS_FILE_NAME, RESULT_FILE_NAME, "report", "measurements", "images")
"""Names in the output directory that no result may take."""

_CACHE_FILE_NAME = ".nucensus-index.json"
_CACHE_VERSION = 1
_PRECISION_FILE_NAME = ".nucensus-precision"
_LEADING_COLUMNS = ("name", "file", "kind", "mpp", "tissue_mm2")
_TRAILING_COLUMNS = ("model", "model_digest", "tta", "version", "warnings", "corrected")


class IndexEntry(NamedTuple):
    """The summary of a record. ``counts`` is None for a failure, and ``real_input`` has its links resolved."""

    signature: str
    input: str
    real_input: str
    series: str | None
    input_digest: str | None = None
    precision: str | None = None
    counts: dict[str, int] | None = None
    leading_cells: tuple[Any, ...] = ()
    trailing_cells: tuple[Any, ...] = ()


class ResultIndex:
    """The records under ``output_directory``. ``entries`` is keyed by the relative path of the result directory."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        cached_entries = self._read_cache() or {}
        self.entries = self._scan_directory(cached_entries)
        self._changed_paths = {
            path
            for path in cached_entries.keys() | self.entries
            if cached_entries.get(path) is not self.entries.get(path)
        }

    def _read_cache(self) -> dict[str, IndexEntry] | None:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            cache = json.loads((self.output_directory / _CACHE_FILE_NAME).read_bytes())
            if cache["format_version"] == _CACHE_VERSION:
                return {path: IndexEntry(*fields) for path, fields in cache["entries"].items()}
        return None

    def _scan_directory(self, cached_entries: Mapping[str, IndexEntry]) -> dict[str, IndexEntry]:
        paths = records.walk_record_directories(self.output_directory)
        return {path: entry for path in paths if (entry := self._refresh_entry(path, cached_entries.get(path)))}

    def _refresh_entry(self, relative_path: str, cached_entry: IndexEntry | None) -> IndexEntry | None:
        for file_name in RESULT_FILE_NAME, FAILURE_FILE_NAME:
            with suppress(OSError):
                stat = os.stat(f"{self.output_directory}/{relative_path}/{file_name}")
                break
        else:
            return None
        signature = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if cached_entry and cached_entry.signature == signature:
            return cached_entry
        record = records.read_stored_record(self.output_directory / relative_path)
        if record is None or not record.input:
            return None
        entry = IndexEntry(signature, record.input, os.path.realpath(record.input), record.series)
        if not isinstance(record, ResultRecord):
            return entry
        name = records.get_result_name(relative_path, record.input)
        warnings = " | ".join(record.warnings)
        return entry._replace(
            input_digest=record.made_from.input,
            precision=record.made_from.precision,
            counts=record.counts,
            leading_cells=(name, Path(record.input).name, record.kind, record.mpp, record.tissue_mm2),
            trailing_cells=(record.weights, record.model_digest, record.made_from.tta, record.nucensus, warnings),
        )

    def require_own_counts_table(self) -> None:
        """Raise ``InputError`` if ``counts.csv`` exists and Nucensus did not write it."""
        path = self.output_directory / COUNTS_FILE_NAME
        if not path.exists() or COUNTS_FILE_NAME in read_manifest(self.output_directory):
            return
        with path.open("rb") as file:
            if b"tissue_mm2" not in file.readline(200):
                raise InputError(
                    f"{path} is not from `nucensus predict`: choose another output directory, or add --overwrite to "
                    "keep it as a backup"
                )

    def get_precision(self, replaced_paths: Collection[str] = ()) -> str | None:
        """Return the precision of the results other than ``replaced_paths``, or None if there is no such result."""
        precisions = (entry.precision for path, entry in self.entries.items() if path not in replaced_paths)
        return next(filter(None, precisions), None)

    def claim_precision(self, precision: str, *, force: bool) -> str:
        """Return the precision that the first run claimed, so that concurrent runs on different hardware agree.

        ``precision`` becomes the claim if there is none, or if ``force`` is true.
        """
        path = self.output_directory / _PRECISION_FILE_NAME
        with open_managed_directory(self.output_directory):
            claimed_precision = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
            if claimed_precision != precision and (force or not claimed_precision):
                write_text(path, precision)
                return precision
        return claimed_precision

    def write_counts_table(self, relative_paths: Iterable[str]) -> None:
        """Read the records at ``relative_paths`` again, and write ``counts.csv`` with every finished result.

        Each concurrent run merges its own results into the cache under the lock, so the last one writes all rows.
        """
        if not self.output_directory.is_dir():
            return
        with open_managed_directory(self.output_directory) as managed:
            entries = self._read_cache()
            if entries is None:
                entries = self._scan_directory(self.entries)
            for path in self._changed_paths.union(relative_paths):
                if entry := self._refresh_entry(path, entries.pop(path, None)):
                    entries[path] = entry
            cache = {"format_version": _CACHE_VERSION, "entries": entries}
            write_text(self.output_directory / _CACHE_FILE_NAME, json.dumps(cache))
            finished_paths = [path for path, entry in entries.items() if entry.counts]
            finished_paths.sort(key=lambda path: path.split("/"))
            if finished_paths or COUNTS_FILE_NAME in managed.digests:
                managed.write_text(COUNTS_FILE_NAME, _format_counts_table([entries[path] for path in finished_paths]))


def _format_counts_table(entries: Collection[IndexEntry]) -> str:
    """The counts are always the model's own, so the column ``corrected`` is false."""
    class_names = list(dict.fromkeys(name for entry in entries for name in entry.counts or ()))
    count_columns = ["total", *class_names]
    density_columns = [f"{name}_per_mm2" for name in count_columns]
    rows: list[list[Any]] = [[*_LEADING_COLUMNS, *count_columns, *density_columns, *_TRAILING_COLUMNS]]
    for entry in entries:
        class_counts = entry.counts or {}
        tissue_mm2 = entry.leading_cells[-1]
        counts = [sum(class_counts.values()), *map(class_counts.get, class_names)]
        densities = [round(count / tissue_mm2, 1) if tissue_mm2 and count is not None else None for count in counts]
        rows.append([*entry.leading_cells, *counts, *densities, *entry.trailing_cells, "false"])
    return format_csv(rows)
