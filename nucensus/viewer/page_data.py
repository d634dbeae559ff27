"""The JSON documents behind the list of inputs and the viewer's side panel."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from nucensus import conic
from nucensus.errors import InputError, format_error
from nucensus.imaging.palette import get_hex_colors
from nucensus.results.corrections import CORRECTIONS_FILE_NAME, read_corrections, read_edits
from nucensus.results.records import RESULT_FILE_NAME, StoredResult, read_result_record
from nucensus.results.result_reader import ResultReader
from nucensus.viewer.catalog import Catalog, escape_surrogates
from nucensus.viewer.command_lines import build_command_lines
from nucensus.viewer.image_tiles import TILE_SIZE
from nucensus.viewer.input_image import get_file_revision
from nucensus.viewer.opened_result import OpenedResult


def describe_inputs(catalog: Catalog) -> dict[str, Any]:
    """Return a row for each result and failure. Counts include corrections, except those of a stack."""
    results = catalog.scan_results()
    rows = [_describe_input(catalog, result) for result in results]
    class_names = list(dict.fromkeys(name for row in rows for name, _ in row["counts"]))
    return {
        "directory": str(catalog.directory),
        "classes": _describe_classes(class_names),
        "inputs": rows,
        "failures": [
            {"name": name, "file": record.input, "error": record.error} for name, _, record in catalog.scan_failures()
        ],
        "commands": build_command_lines(catalog, results),
    }


def _describe_classes(class_names: list[str]) -> list[dict[str, Any]]:
    colors = get_hex_colors(len(class_names))
    return [{"name": name, "color": color} for name, color in zip(class_names, colors, strict=True)]


def _describe_input(catalog: Catalog, result: StoredResult) -> dict[str, Any]:
    name, directory, record = result
    counts, correction_count, warnings = record.counts, 0, list(record.warnings)
    try:
        if revision := get_file_revision(directory / CORRECTIONS_FILE_NAME):
            revision += get_file_revision(directory / RESULT_FILE_NAME)
            counts, correction_count = _count_corrected_nuclei(directory, revision)
        if not (input_path := catalog.get_input_path(result)).exists():
            warnings.append(f"input moved: {input_path} is not there. Open this input to give its new path.")
    except (InputError, OSError) as error:
        warnings.append(f"unreadable: {format_error(error)}")
    return {
        "name": escape_surrogates(name),
        "kind": record.kind,
        "patch_count": record.patches,
        "model": record.weights,
        "tissue_mm2": record.tissue_mm2,
        "counts": list(counts.items()),
        "correction_count": correction_count,
        "warnings": warnings,
    }


@lru_cache(maxsize=4096)
def _count_corrected_nuclei(directory: Path, revision: str) -> tuple[dict[str, int], int]:
    record, corrections = read_result_record(directory), read_corrections(directory)
    if record.kind == "stack" or not len(corrections):
        return record.counts, len(corrections)
    reader = ResultReader(directory, record, corrections)
    return dict(zip(reader.class_names, reader.count_classes(), strict=True)), len(corrections)


def _list_user_classes(catalog: Catalog) -> list[str]:
    """Return the classes that the user added to any input. The list of inputs reports an unreadable file."""
    names: list[str] = []
    for result in catalog.list_results():
        with suppress(InputError):
            names += _read_added_classes(result.directory, get_file_revision(result.directory / CORRECTIONS_FILE_NAME))
    return list(dict.fromkeys(names))


@lru_cache(maxsize=4096)
def _read_added_classes(directory: Path, revision: str) -> list[str]:
    return [edit.class_name for edit in read_edits(directory) if edit.action == "add_class" and edit.class_name]


def get_result_revision(result_directory: Path) -> str:
    """Return a string that changes when the input is predicted again."""
    return get_file_revision(result_directory / RESULT_FILE_NAME)


def describe_result(catalog: Catalog, result: OpenedResult) -> dict[str, Any]:
    """Return the properties of ``result`` that corrections do not change."""
    record = result.record
    names = [escape_surrogates(listed.name) for listed in catalog.list_results()]
    name = escape_surrogates(result.name)
    neighbors = [None, *names, None]
    index = neighbors.index(name) if name in names else 0
    return {
        "name": name,
        "previous_name": neighbors[index - 1],
        "next_name": neighbors[index + 1],
        "kind": record.kind,
        "patch_count": record.patches,
        "count_margin": conic.COUNT_MARGIN,
        "height": result.shape[0],
        "width": result.shape[1],
        "tile_size": TILE_SIZE,
        "mpp_xy": record.mpp_xy or (record.mpp, record.mpp),
        "mpp_source": record.mpp_source,
        "tissue_mm2": record.tissue_mm2,
        "model": record.weights,
        "warnings": record.warnings,
        "other_class_names": _list_user_classes(catalog),
        "input_path": str(result.image.path),
        "input_problem": result.image.problem,
        "result_revision": get_result_revision(result.directory),
    }


def describe_corrections(catalog: Catalog, result: OpenedResult) -> dict[str, Any]:
    """Return the classes, counts and undo history of ``result``, which each correction changes."""
    revision, edits, nuclei = result.get_snapshot()
    classes = _describe_classes(nuclei.class_names)
    for description, count in zip(classes, nuclei.count_classes(), strict=True):
        description["count"] = count
    stored_result = StoredResult(result.name, result.directory, result.record)
    return {
        "revision": revision,
        "classes": classes,
        "state_counts": nuclei.count_states(),
        "inactive_count": nuclei.corrections.inactive_count,
        "edit_ids": [
            edit.id
            for edit in edits
            if edit.patch == result.patch and edit.input_digest == result.record.made_from.input
        ],
        "commands": build_command_lines(catalog, [stored_result]),
    }
