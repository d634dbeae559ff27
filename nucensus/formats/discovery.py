"""The search for input files in directory trees."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nucensus.errors import InputError
from nucensus.formats import slides, stacks
from nucensus.formats.manifest import MANIFEST_FILE_NAME, read_manifest

RASTER_SUFFIXES = slides.SUFFIXES
SUFFIXES = (*RASTER_SUFFIXES, *stacks.SUFFIXES)

_SYSTEM_DIRECTORIES = {"__macosx", "$recycle.bin", "recycler", "system volume information", "@eadir", "#recycle"}
_RESULT_IMAGES = {"overlay.png", "tissue.png", "thumbnail.jpg", "instances.tif", "classes.tif"}
_RESULT_MARKERS = {"result.json", "nuclei.csv", "nuclei.geojson"}
_LABEL_STACKS = {"pred_seg.mha", "pred_seg.npy", "labels.npy"}
_BACKUP_INFIX = re.compile(r"\.backup-\d+(?=\.\w+$)")


class InputFile(NamedTuple):
    """An input with its absolute ``path``, and its ``relative_path`` below the argument in which it was found.

    ``error`` is set for a broken symbolic link or an unreadable directory.
    """

    path: Path
    relative_path: Path
    error: str = ""


def _raise_error(error: OSError) -> None:
    raise error


def list_visible_files(directory: Path, on_error: Callable[[OSError], None] = _raise_error) -> Iterator[Path]:
    """Yield the regular files, broken links and OME-Zarr images under ``directory``.

    Hidden entries, system directories and the data directories of .mrxs slides are skipped. Each directory is read
    once: links to directories are followed last, so that a file is found under its real path if it has one.
    """
    visited_directories: set[str] = set()
    pending_roots = deque([directory])

    def visit_directory(path: Path) -> Iterator[Path]:
        if (real_path := os.path.realpath(path)) in visited_directories:
            return
        visited_directories.add(real_path)
        try:
            with os.scandir(path) as iterator:
                entries = sorted((entry for entry in iterator if entry.name[0] != "."), key=lambda entry: entry.name)
        except OSError as error:
            on_error(error)
            return
        mrxs_stems = {entry.name[:-5] for entry in entries if entry.name.lower().endswith(".mrxs")}
        subdirectories: list[Path] = []
        for entry in entries:
            child = path / entry.name
            if not os.path.isdir(entry):
                if os.path.isfile(entry) or not os.path.exists(entry):
                    yield child
            elif slides.is_image_directory(child):
                yield child
            elif entry.name not in mrxs_stems and entry.name.lower() not in _SYSTEM_DIRECTORIES:
                (pending_roots if entry.is_symlink() else subdirectories).append(child)
        for subdirectory in subdirectories:
            yield from visit_directory(subdirectory)

    while pending_roots:
        yield from visit_directory(pending_roots.popleft())


def _list_result_images(directory: Path) -> Collection[str]:
    """Return the names of the images that a result in ``directory`` may own."""
    try:
        return _RESULT_IMAGES.intersection(json.loads((directory / "result.json").read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return _RESULT_IMAGES if any((directory / name).exists() for name in _RESULT_MARKERS) else ()


def _remove_outputs(paths: Sequence[Path], root: Path) -> list[Path]:
    """Return ``paths`` without the files that Nucensus wrote, and without their backups."""
    directories = {root / parent for path in paths for parent in path.relative_to(root).parents}
    managed_paths = {
        directory / name
        for directory in directories
        if os.path.exists(directory / MANIFEST_FILE_NAME)
        for name in read_manifest(directory)
    }

    def is_output(path: Path) -> bool:
        name = _BACKUP_INFIX.sub("", path.name)
        if name in _LABEL_STACKS or (managed_paths and path.with_name(name) in managed_paths):
            return True
        return name in _RESULT_IMAGES and name in _list_result_images(path.parent)

    return [path for path in paths if not is_output(path)]


def _find_directory_inputs(directory: Path) -> list[InputFile]:
    errors: dict[Path, str] = {}

    def record_error(error: OSError) -> None:
        errors[Path(error.filename)] = f"the directory cannot be read: {error.strerror}"

    paths = []
    for path in list_visible_files(directory, record_error):
        has_input_suffix = path.suffix.lower() in SUFFIXES
        if os.path.exists(path):
            if has_input_suffix or path.is_dir():
                paths.append(path)
        elif has_input_suffix or not path.suffix:
            errors[path] = "it is a broken symbolic link, or is not accessible"
    if directory in errors:
        raise InputError(f"{directory}: {errors[directory]}")
    paths = [*_remove_outputs(paths, directory), *errors]
    if not paths:
        raise InputError(f"{directory} holds no image, slide or stack")
    return [InputFile(path, path.relative_to(directory), errors.get(path, "")) for path in paths]


def find_inputs(paths: Sequence[Path]) -> list[InputFile]:
    """Return every stack, image and slide in the files and directories ``paths``, each once."""
    candidates: list[InputFile] = []
    for path in paths:
        absolute_path = Path(os.path.abspath(path))
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_file() or slides.is_image_directory(path):
            candidates.append(InputFile(absolute_path, Path(absolute_path.name)))
        elif path.is_dir():
            candidates += _find_directory_inputs(absolute_path)
        else:
            raise InputError(f"{path} is neither a regular file nor a directory")

    by_real_path: dict[str, InputFile] = {}
    for candidate in sorted(candidates, key=lambda candidate: os.path.islink(candidate.path)):
        by_real_path.setdefault(os.path.realpath(candidate.path), candidate)
    unique_candidates = set(by_real_path.values())
    inputs = [candidate for candidate in dict.fromkeys(candidates) if candidate in unique_candidates]
    primary_paths = set(slides.select_primary_files([item.path for item in inputs if not item.error]))
    return [item for item in inputs if item.error or item.path in primary_paths]
