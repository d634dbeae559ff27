"""The typed contents of ``result.json`` and ``failure.json``, and the search for them in an output directory."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from nucensus.config import validate_settings
from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.manifest import RelativePath

FORMAT_VERSION = 2
RESULT_FILE_NAME = "result.json"
FAILURE_FILE_NAME = "failure.json"
PROGRESS_FILE_NAME = "progress.json"
MAX_RECORD_BYTES = 64 << 20


def _validate_input_path(path: str) -> str:
    if b"\0" in os.fsencode(path):
        raise ValueError("should be a file path")
    return path


Count = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, Field(ge=1, lt=2**31)]
Scale = Annotated[float, Field(ge=1e-6, le=1e6)]
InputPath = Annotated[str, AfterValidator(_validate_input_path)]
Area = Annotated[float, Field(ge=0)]


class NewerFormatError(InputError):
    """A later release wrote the record."""


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True)


class Fingerprint(_Record):
    """Everything that determines a result's files. ``input``, ``weights`` and ``region`` are XXH3-128 digests."""

    input: str
    weights: str
    tta: Size = 1
    mpp: Scale | None = None
    tile_size: Size | None = None
    region: str | None = None
    default_mpp: Scale | None = None
    run_qc: bool = True
    precision: str | None = None
    postprocessing: dict[str, Any] = {}
    version: str | None = None


class ModelMember(_Record):
    """One checkpoint of the model: a shipped name or an absolute path, and the digest of its file."""

    name: str
    digest: str


class Provenance(_Record):
    """The circumstances of a run. These are the only fields that differ between two runs of one job."""

    date: str
    options: dict[str, Any]
    device: str
    precision: str
    libraries: dict[str, str]
    record_digest: str = ""


class ResultRecord(_Record):
    """The contents of ``result.json``. docs/formats.md describes each field.

    ``format_version`` is that of the file on disk. A version 1 record has no ``manifest`` and no ``provenance``, and
    its coordinates are in the EXIF-rotated frame.
    """

    format_version: int = FORMAT_VERSION
    status: Literal["finished"] = "finished"
    nucensus: str
    input: InputPath
    series: str | None = None
    weights: str
    members: list[ModelMember]
    kind: Literal["image", "slide", "stack"]
    patches: Size | None = None
    height: Size | None = None
    width: Size | None = None
    origin_xy: tuple[int, int] = (0, 0)
    orientation: Annotated[int, Field(ge=1, le=8)] = 1
    mpp: Scale
    mpp_xy: tuple[Scale, Scale] | None = None
    mpp_source: Literal["given", "file", "assumed"] | None = None
    notes: dict[str, str] = {}
    thumbnail_scale: Scale | None = None
    tissue_mm2: Area | None = None
    region_mm2: Area | None = None
    excluded_mm2: dict[str, Area] = {}
    counts: Annotated[dict[str, Count], Field(min_length=1)]
    mean_confidence: float | None = None
    qc: str | None = None
    warnings: list[str] = []
    files: list[RelativePath] = []
    manifest: dict[RelativePath, str] = {}
    model: dict[str, Any]
    made_from: Fingerprint
    provenance: Provenance | None = None

    @model_validator(mode="after")
    def _require_fields_of_kind(self) -> Self:
        keys = ("patches",) if self.kind == "stack" else ("height", "width", "thumbnail_scale", "tissue_mm2")
        if missing_keys := [key for key in keys if getattr(self, key) is None]:
            raise InputError(f"a record of kind {self.kind} needs the key {missing_keys[0]}")
        return self

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class id, from 1."""
        return tuple(self.counts)

    @property
    def nucleus_count(self) -> int:
        return sum(self.counts.values())

    @property
    def model_digest(self) -> str:
        """Eight hexadecimal digits that identify the weights and any post-processing overrides."""
        overrides = self.made_from.postprocessing
        if not overrides:
            return self.made_from.weights[:8]
        return xxhash.xxh3_128_hexdigest(json.dumps([self.made_from.weights, overrides], sort_keys=True).encode())[:8]


class FailureRecord(_Record):
    """The contents of ``failure.json``: why ``input`` has no result."""

    format_version: int = FORMAT_VERSION
    status: Literal["failed"] = "failed"
    input: InputPath
    series: str | None = None
    error: str


class StoredResult(NamedTuple):
    name: str
    directory: Path
    record: ResultRecord


class StoredFailure(NamedTuple):
    name: str
    directory: Path
    record: FailureRecord


def _migrate_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    member = {"name": fields["weights"], "digest": fields["made_from"]["weights"]}
    return fields | {"members": [member]}


_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _migrate_version_1}
"""For each earlier version, the function that converts its fields to those of the next version."""


def _read_versioned_json(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > MAX_RECORD_BYTES:
        raise InputError(f"expected a regular file of at most {MAX_RECORD_BYTES >> 20} MiB")
    fields = json.loads(path.read_bytes())
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise InputError("not a Nucensus record: it has no valid format_version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"format version {version}, and this Nucensus reads up to {FORMAT_VERSION}: upgrade it")
    return fields


def read_result_record(result_directory: Path) -> ResultRecord:
    """Read and migrate the ``result.json`` of ``result_directory``. Raise ``InputError`` if it is invalid."""
    path = result_directory / RESULT_FILE_NAME
    with wrap_read_errors(path):
        fields = _read_versioned_json(path)
        for version in range(fields["format_version"], FORMAT_VERSION):
            fields = _MIGRATIONS[version](fields)
        return validate_settings(ResultRecord, fields)


def read_failure_record(result_directory: Path) -> FailureRecord:
    path = result_directory / FAILURE_FILE_NAME
    with wrap_read_errors(path):
        return validate_settings(FailureRecord, _read_versioned_json(path))


def format_record(record: BaseModel) -> str:
    # Unlike pydantic's encoder, json accepts the surrogates of a file name that is not UTF-8.
    return json.dumps(record.model_dump(), indent=1) + "\n"


def walk_record_directories(output_directory: Path) -> Iterator[str]:
    """Yield the relative path of each directory that has a record, in sorted order.

    ``output_directory`` itself has the relative path "". A symbolic link is followed only to a directory outside
    ``output_directory``, and only once.
    """
    visited_roots = [output_directory.resolve()]
    pending = [("", os.fspath(output_directory))]
    while pending:
        relative_path, directory = pending.pop()
        try:
            with os.scandir(directory) as iterator:
                entries = {entry.name: entry for entry in iterator}
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        if RESULT_FILE_NAME in entries or FAILURE_FILE_NAME in entries:
            yield relative_path
        child_names = [name for name, entry in entries.items() if entry.is_dir() and not name.startswith(".")]
        for name in sorted(child_names, reverse=True):
            if entries[name].is_symlink():
                target = Path(entries[name].path).resolve()
                if any(target.is_relative_to(root) or root.is_relative_to(target) for root in visited_roots):
                    continue
                visited_roots.append(target)
            pending.append((f"{relative_path}/{name}" if relative_path else name, entries[name].path))


def read_stored_record(result_directory: Path) -> ResultRecord | FailureRecord | None:
    """Return the record of ``result_directory``, or None if it is not a result directory.

    An invalid ``result.json`` beside output files is returned as a failure with an empty ``input``.
    """
    try:
        return read_result_record(result_directory)
    except InputError as error:
        record_error = error
    try:
        return read_failure_record(result_directory)
    except InputError:
        has_outputs = any((result_directory / name).exists() for name in ("nuclei.csv", "pred_count.csv"))
    if has_outputs and (result_directory / RESULT_FILE_NAME).exists():
        return FailureRecord(input="", error=f"{record_error}; run `nucensus predict` again")
    return None


def get_result_name(relative_path: str, input_path: str) -> str:
    """Return the name of a result: its relative path or, directly in the output directory, the stem of its input."""
    return relative_path or Path(input_path).stem


def _find_records(output_directory: Path) -> Iterator[tuple[str, Path, ResultRecord | FailureRecord]]:
    for relative_path in walk_record_directories(output_directory):
        result_directory = output_directory / relative_path
        if record := read_stored_record(result_directory):
            name = get_result_name(relative_path, record.input) or output_directory.absolute().name
            yield name, result_directory, record


def find_results(output_directory: Path) -> Iterator[StoredResult]:
    """Yield each finished result under ``output_directory``. ``find_failures`` yields the other inputs."""
    for name, result_directory, record in _find_records(output_directory):
        if isinstance(record, ResultRecord):
            yield StoredResult(name, result_directory, record)


def find_failures(output_directory: Path) -> Iterator[StoredFailure]:
    """Yield each input under ``output_directory`` that failed, or whose ``result.json`` is invalid."""
    for name, result_directory, record in _find_records(output_directory):
        if isinstance(record, FailureRecord):
            yield StoredFailure(name, result_directory, record)
