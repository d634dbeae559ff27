"""``split.csv``: the part of a data set that each image belongs to."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath

from nucensus.datasets.label_pairing import strip_image_suffix
from nucensus.errors import InputError
from nucensus.formats.tables import get_source_name, normalize_column_name, read_columns

log = logging.getLogger(__name__)

FILE_NAME = "split.csv"
PART_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "validate", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def normalize_part(part: str) -> str:
    """Return the standard name of a part, or else its lower-case form.

    >>> normalize_part("Validation"), normalize_part("Fold1")
    ('valid', 'fold1')
    """
    key = normalize_column_name(part)
    return PART_ALIASES.get(key, key)


def build_source_finder(sources: Collection[str]) -> Callable[[str], str | None]:
    """Return a function that finds a source by its name, file name or patch name, in any letter case."""
    exact_names = set(sources)
    by_key = {normalize_column_name(source): source for source in sources}

    def find_source(name: str) -> str | None:
        stem = strip_image_suffix(PureWindowsPath(name).name)
        if name in exact_names or stem in exact_names:
            return name if name in exact_names else stem
        is_patch_name = len(stem.rpartition("-")[2]) == 4 and stem[-4:].isdigit()
        keys = (name, stem, get_source_name(stem) if is_patch_name else stem)
        return next(filter(None, (by_key.get(normalize_column_name(key)) for key in keys)), None)

    return find_source


def read_parts(directory: Path, sources: Collection[str]) -> dict[str, str] | None:
    """Return the part of each of ``sources``; None if ``directory`` has no ``split.csv``."""
    path = directory / FILE_NAME
    if not path.exists():
        return None
    find_source = build_source_finder(sources)
    parts: dict[str, str] = {}
    unknown_names = []
    for line_number, (name, cell) in read_columns(path, ["name", "part"]).items():
        part = normalize_part(cell)
        if not (source := find_source(name)):
            unknown_names.append(name)
        elif not part:
            raise InputError(f"{path}: line {line_number} gives {name} no part")
        elif parts.setdefault(source, part) != part:
            raise InputError(f"{path}: line {line_number} lists {source} as {part}, and an earlier as {parts[source]}")
    if unlisted := sorted(set(sources) - parts.keys()):
        hint = f"; it lists {unknown_names[0]!r}, which matches no labeled image" if unknown_names else ""
        raise InputError(f"{path} does not list {unlisted[0]}{hint}")
    if unknown_names:
        log.warning("%s: %d names match no labeled image, such as %r", path, len(unknown_names), unknown_names[0])
    return parts
