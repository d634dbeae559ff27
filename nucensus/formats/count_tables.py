"""Counts with a row for each patch and a column for each class: CSV tables, and the challenge platform's JSON files."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from nucensus.errors import InputError
from nucensus.formats import tables

MAX_COUNT = 1e12
_KEY_KINDS = ("text", "number", "row number")
_SUMMARY_LABEL = re.compile(r"(grand |sub)?(totals?|sums?|mean|average)\W*", re.IGNORECASE)
_SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s'\u2019]\d{3})+")
_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|tiff?|webp|bmp|svs|npy|mat)$")
_JSON_COUNTS = TypeAdapter(list[Annotated[float, Field(ge=0, le=MAX_COUNT, strict=True)]])


@dataclass(frozen=True)
class CountTable:
    """(N, classes) ``counts``, and the cells of each other column, of which one may identify the rows."""

    path: Path
    counts: np.ndarray
    other_columns: list[list[str]] = field(default_factory=list)

    def select(self, rows: Sequence[int]) -> "CountTable":
        columns = [[column[row] for row in rows] for column in self.other_columns]
        return replace(self, counts=self.counts[list(rows)], other_columns=columns)

    def drop_sum_row(self) -> "CountTable":
        """Return the table without its last or first row if that is the sum of two or more other nonzero rows."""
        rows = range(len(self.counts))
        if np.count_nonzero(self.counts.any(1)) > 2:
            for index, other_rows in (-1, rows[:-1]), (0, rows[1:]):
                if np.allclose(2 * self.counts[index], self.counts.sum(0), rtol=1e-9, atol=0.5):
                    return self.select(other_rows)
        return self


def read_count_table(path: Path, class_names: Sequence[str]) -> CountTable:
    """Read the columns ``class_names`` of a CSV table, without rows that are labeled as totals or means."""
    table = tables.read_table(path, class_names)
    class_indices = [table.get_column_index(name) for name in class_names]
    rows = {line: cells for line, cells in table.rows.items() if not any(map(_SUMMARY_LABEL.fullmatch, cells))}
    if not rows:
        raise InputError(f"{path}: the table has no rows")
    decimal_marks = _find_decimal_marks([cells[index] for cells in rows.values() for index in class_indices])
    counts = np.empty((len(rows), len(class_names)))
    for row, (line_number, cells) in enumerate(rows.items()):
        for column, index in enumerate(class_indices):
            try:
                counts[row, column] = _parse_count(cells[index], decimal_marks)
            except ValueError as error:
                location = f"{path}: line {line_number}: {class_names[column]} is {cells[index][:40]!r}"
                raise InputError(f"{location}, {error}") from None
    other_indices = [index for index in range(len(table.header)) if index not in class_indices]
    return CountTable(path, counts, [[cells[index] for cells in rows.values()] for index in other_indices])


def _find_decimal_marks(cells: Sequence[str]) -> set[str]:
    """Return the characters that some cell proves to be decimal marks, as ``0.125`` does and ``1.125`` does not."""
    unambiguous_cells = [cell for cell in set(cells) if not tables.get_thousands_separator(cell)]
    marks = {mark for mark in ".," if any(mark in cell for cell in unambiguous_cells)}
    return marks if unambiguous_cells or not all("." in cell for cell in cells) else {"."}


def _parse_count(cell: str, decimal_marks: set[str]) -> float:
    if _SPACED_THOUSANDS.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    separator = tables.get_thousands_separator(cell)
    if separator and separator not in decimal_marks:
        raise ValueError("which may be thousands or a fraction; write plain digits")
    count = tables.parse_number(cell)
    if count is None or not 0 <= count <= MAX_COUNT:
        raise ValueError("not a count")
    return count


def read_json_counts(paths: Sequence[Path]) -> CountTable:
    """Read one JSON list of counts for each class."""
    columns = []
    for path in paths:
        try:
            columns.append(_JSON_COUNTS.validate_json(tables.read_text(path)))
        except ValidationError as error:
            raise InputError(f"{path}: expected a JSON list of counts: {error.errors()[0]['msg']}") from None
        if not columns[-1]:
            raise InputError(f"{path}: the list of counts is empty")
        if len(columns[-1]) != len(columns[0]):
            raise InputError(f"{path} has {len(columns[-1])} counts and {paths[0]} has {len(columns[0])}")
    return CountTable(paths[0].parent, np.column_stack(columns))


def drop_sum_rows(true_table: CountTable, predicted_table: CountTable) -> tuple[CountTable, CountTable]:
    """Return both tables without their rows of sums, which are recognized by their values.

    In tables of equal length, a row that is a sum in only one of them is a coincidence, and is kept.
    """
    true_rows, predicted_rows = true_table.drop_sum_row(), predicted_table.drop_sum_row()
    if len(true_table.counts) == len(predicted_table.counts) and len(true_rows.counts) != len(predicted_rows.counts):
        return true_table, predicted_table
    return true_rows, predicted_rows


def pair_rows(true_table: CountTable, predicted_table: CountTable) -> tuple[list[int], list[str] | None]:
    """Return the predicted row of each true row, and the true rows' names.

    Rows are paired by a column that has the same distinct values in both tables, whatever its headings. Without
    such a column they are paired by position, and the names are None.
    """
    true_columns, predicted_columns = _list_key_columns(true_table), _list_key_columns(predicted_table)
    row_count = len(true_table.counts)
    if row_count != len(predicted_table.counts):
        raise InputError(
            f"{true_table.path} has {row_count} rows and {predicted_table.path} has {len(predicted_table.counts)}: "
            "they are not the same patches"
        )
    # Names come before numbers, and numbers before plain row numbers, which may be new after sorting.
    for kind in _KEY_KINDS:
        candidates = [
            (true_column, predicted_column)
            for true_column, predicted_column in product(true_columns, predicted_columns)
            if kind == max(true_column.kind, predicted_column.kind, key=_KEY_KINDS.index)
        ]
        for true_column, predicted_column in candidates:
            if true_column.rows.keys() == predicted_column.rows.keys():
                return [predicted_column.rows[key] for key in true_column.rows], true_column.names
        for true_column, predicted_column in candidates:
            unpaired_rows = [row for key, row in true_column.rows.items() if key not in predicted_column.rows]
            is_mostly_paired = true_column.kind == predicted_column.kind and len(unpaired_rows) < row_count / 2
            if kind == "text" or (kind == "number" and is_mostly_paired):
                raise InputError(
                    f"{true_table.path} has a row named {true_column.names[unpaired_rows[0]]}, and "
                    f"{predicted_table.path} has none; give the rows the same names, or remove the column of names "
                    "to pair them by position"
                )
    _require_same_order(true_table, predicted_table)
    return list(range(row_count)), None


@dataclass(frozen=True)
class _KeyColumn:
    """A column of distinct values. ``rows`` maps each normalized value to its row."""

    names: list[str]
    rows: dict[str, int]
    kind: str


def _normalize_row_name(name: str) -> str:
    """Spreadsheets drop leading zeros, and tools differ in letter case and in whether they keep the file suffix."""
    key = _IMAGE_SUFFIX.sub("", unicodedata.normalize("NFKC", name).casefold())
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def _list_key_columns(table: CountTable) -> list[_KeyColumn]:
    """Return the columns that could identify rows: those with distinct values, other than the rows' totals."""
    row_totals = table.counts.sum(1).tolist()
    columns = []
    for names in table.other_columns:
        numbers = list(map(tables.parse_number, names))
        rows = {_normalize_row_name(name): row for row, name in enumerate(names)}
        if len(rows) < len(names):
            rows = {name: row for row, name in enumerate(names)}
        if len(rows) < len(names) or not all(names) or numbers == row_totals:
            continue
        is_row_number = numbers in (list(range(len(names))), list(range(1, len(names) + 1)))
        columns.append(
            _KeyColumn(names, rows, "text" if None in numbers else "row number" if is_row_number else "number")
        )
    return columns


def _require_same_order(true_table: CountTable, predicted_table: CountTable) -> None:
    """Raise if columns that cannot pair the rows show that one table was reordered or has other rows."""
    for true_names, predicted_names in product(true_table.other_columns, predicted_table.other_columns):
        has_shared_text = any(name and tables.parse_number(name) is None for name in {*true_names} & {*predicted_names})
        is_distinct = len(true_names) in (len(set(true_names)), len(set(predicted_names)))
        if has_shared_text and (is_distinct or sorted(true_names) == sorted(predicted_names)):
            for true_name, predicted_name in zip(true_names, predicted_names, strict=True):
                if true_name != predicted_name:
                    raise InputError(
                        f"{true_table.path} has {true_name!r} where {predicted_table.path} has {predicted_name!r}, "
                        "and repeated or empty names cannot pair the rows; give each row a distinct name"
                    )
    for table in true_table, predicted_table:
        row_numbers = [{str(start + row) for row in range(len(table.counts))} for start in (0, 1)]
        if any(column.kind == "number" and set(column.rows) in row_numbers for column in _list_key_columns(table)):
            raise InputError(
                f"{table.path} has row numbers out of order, and the other table has none that match them; "
                "sort its rows by that column, or give both tables a column of names"
            )
