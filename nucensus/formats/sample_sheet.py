"""The sample sheet: a CSV table that maps inputs, or their regions, to patients, groups and pixel sizes."""

import difflib
import math
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nucensus.errors import InputError
from nucensus.formats.tables import normalize_column_name, read_table
from nucensus.imaging.sources import PLAUSIBLE_MPP

_KNOWN_COLUMNS = ("name", "region", "patient", "group", "mpp")
_MAX_LISTED_NAMES = 5


class SampleRow(NamedTuple):
    """A row of the sheet. ``region`` is empty if it applies to the whole input; ``extra`` has the other columns."""

    name: str
    region: str
    patient: str
    group: str
    mpp: float | None
    extra: dict[str, str]
    line_number: int


@dataclass(frozen=True)
class SampleSheet:
    """The rows of a sheet. ``extra_columns`` are the headings, as written, of the columns that pass through."""

    path: Path
    rows: list[SampleRow]
    extra_columns: list[str]
    has_patient_column: bool

    def assign_rows(
        self, inputs: Mapping[str, Path], optional_names: Collection[str] = (), allow_unknown: bool = False
    ) -> dict[str, list[SampleRow]]:
        """Return the rows of each input, given a mapping from input names to their source files.

        A row names an input by its result name or, if no result has that name, by the end of its file's path, with or
        without the extension. ``InputError`` is raised for an input that is repeated, omitted (unless it is in
        ``optional_names``) or unknown (unless ``allow_unknown``).
        """
        exact_names = {normalize_name(name): name for name in inputs}
        names_by_alias = defaultdict(list)
        for name, path in inputs.items():
            for alias in _list_aliases(name, path):
                names_by_alias[alias].append(name)

        rows_by_input: dict[str, dict[str, SampleRow]] = {name: {} for name in inputs}
        for row in self.rows:
            location = f"{self.path}: line {row.line_number}"
            key = normalize_name(row.name)
            names = [exact_names[key]] if key in exact_names else names_by_alias.get(key.casefold(), [])
            if not names and not allow_unknown:
                raise InputError(f"{location}: unknown input {row.name!r}{format_suggestion(row.name, list(inputs))}")
            if len({inputs[name] for name in names}) > 1:  # The scenes of one file may share a row.
                raise InputError(f"{location}: {row.name!r} matches several inputs: {format_names(names)}")
            for name in names:
                first_row = rows_by_input[name].setdefault(normalize_column_name(row.region), row)
                if first_row is not row:
                    subject = f"region {row.region!r} of input" if row.region else "input"
                    raise InputError(f"{location}: {subject} {name!r} is repeated from line {first_row.line_number}")
        if omitted_names := [name for name, rows in rows_by_input.items() if not (rows or name in optional_names)]:
            raise InputError(f"{self.path}: no row for {len(omitted_names)} input(s): {format_names(omitted_names)}")
        for name, rows in rows_by_input.items():
            if len(sizes := {row.mpp for row in rows.values() if row.mpp}) > 1:
                raise InputError(f"{self.path}: input {name!r} has several values of mpp: {sorted(sizes)}")
        return {name: list(rows.values()) for name, rows in rows_by_input.items()}


def read_sample_sheet(path: Path) -> SampleSheet:
    """Read a table with a ``name`` column and any of ``region``, ``patient``, ``group`` and ``mpp``."""
    table = read_table(path, ["name"])
    if not table.rows:
        raise InputError(f"{path}: the sample sheet has no rows")
    extra_columns = [name for name in table.header if name and normalize_column_name(name) not in _KNOWN_COLUMNS]
    empty_column = [""] * len(table.rows)
    columns = {
        name: [unicodedata.normalize("NFC", cell) for cell in table.get_column(name)]
        for name in (*_KNOWN_COLUMNS, *extra_columns)
        if table.has_column(name)
    }
    sizes = table.parse_numbers("mpp", allow_empty=True) if "mpp" in columns else [math.nan] * len(table.rows)
    rows = []
    for index, line_number in enumerate(table.rows):
        name, region, patient, group = (columns.get(column, empty_column)[index] for column in _KNOWN_COLUMNS[:4])
        mpp = None if math.isnan(sizes[index]) else float(sizes[index])
        if not name:
            raise InputError(f"{path}: line {line_number}: name is empty")
        if mpp is not None and not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
            raise InputError(
                f"{path}: line {line_number}: expected mpp from {PLAUSIBLE_MPP[0]:g} to {PLAUSIBLE_MPP[1]:g} µm/px "
                f"(40x is 0.25), got {mpp:g}"
            )
        extra = {column: columns[column][index] for column in extra_columns}
        rows.append(
            SampleRow(name, "" if region.casefold() == "all" else region, patient, group, mpp, extra, line_number)
        )
    for column in "patient", "group":
        _require_consistent_spelling(path, rows, column)
    return SampleSheet(path, rows, extra_columns, "patient" in columns)


def _require_consistent_spelling(path: Path, rows: Sequence[SampleRow], column: str) -> None:
    """Reject values such as ``Tumor`` and ``tumor``, which would divide one patient or group in two."""
    first_rows: dict[str, SampleRow] = {}
    for row in rows:
        value = getattr(row, column)
        first_row = first_rows.setdefault(normalize_column_name(value).removesuffix("."), row)
        if value != getattr(first_row, column):
            raise InputError(
                f"{path}: line {row.line_number}: {column} {value!r} is spelled {getattr(first_row, column)!r} on line "
                f"{first_row.line_number}; use one spelling, or clearly different names"
            )


def get_sheet_mpp(rows: Sequence[SampleRow]) -> float | None:
    """Return the pixel size that the rows of one input give, if any."""
    return next((row.mpp for row in rows if row.mpp), None)


def normalize_name(name: str) -> str:
    """Return an input's name in composed Unicode form, with forward slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def _list_aliases(name: str, path: Path) -> set[str]:
    """Return ``name`` and each suffix of ``path``, with and without the extension, in lower case."""
    parts = PurePosixPath(normalize_name(str(path))).parts
    aliases = {normalize_name(name)}
    for start in range(len(parts)):
        alias = PurePosixPath(*parts[start:])
        aliases |= {str(alias), str(alias).removesuffix(alias.suffix)}
    return {alias.casefold() for alias in aliases}


def format_names(names: Sequence[str]) -> str:
    """Join the first few of ``names`` for an error message.

    >>> format_names(list("abcdefg"))
    'a, b, c, d, e and 2 more'
    """
    listed_names = ", ".join(names[:_MAX_LISTED_NAMES])
    remaining_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {remaining_count} more" if remaining_count > 0 else listed_names


def format_suggestion(name: str, known_names: Sequence[str]) -> str:
    """Return the end of an error message about the unknown ``name``.

    >>> format_suggestion("7", ["007", "008"])
    "; did you mean '007'?"
    """
    matches = difflib.get_close_matches(name, known_names, n=1, cutoff=0.5)
    return f"; did you mean {matches[0]!r}?" if matches else f"; expected one of {format_names(known_names)}"
