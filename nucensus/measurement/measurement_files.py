"""The ``measurements`` directory of an output directory: its record, and a lazy reader for its tables."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel

from nucensus.config import validate_settings
from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.manifest import RelativePath, compute_digest
from nucensus.formats.tables import escape_formula, unescape_formula
from nucensus.results.corrections import CORRECTIONS_FILE_NAME
from nucensus.results.records import RESULT_FILE_NAME

FORMAT_VERSION = 1
MEASUREMENTS_DIRECTORY_NAME = "measurements"
RECORD_FILE_NAME = "measurements.json"
HOTSPOT_DIAMETER_UM = 550.0

_TEXT_COLUMNS = ("name", "region", "class", "patient", "group", "region_type", "hotspot_name")
_PROVENANCE_TEXT_COLUMNS = ("model", "model_digest", "reference_class")


class MeasuredInput(BaseModel):
    """``directory`` is relative to the output directory, or None for that directory itself."""

    directory: RelativePath | None
    digest: str


class MeasurementRecord(BaseModel):
    """The contents of ``measurements.json``. ``sheet_columns`` are the headings that came from the sample sheet."""

    format_version: int = FORMAT_VERSION
    nucensus: str
    options: dict[str, Any]
    sheet_columns: list[str]
    inputs: dict[str, MeasuredInput]
    failures: dict[str, str]


def compute_result_digest(result_directory: Path, *, corrections: bool) -> str:
    """Return a digest that changes when the input is predicted again or, with ``corrections``, corrected."""
    names = [RESULT_FILE_NAME, CORRECTIONS_FILE_NAME] if corrections else [RESULT_FILE_NAME]
    return compute_digest(path for name in names if (path := result_directory / name).exists())


def get_regions_file_name(input_name: str) -> str:
    return f"regions/{input_name}.geojson"


@dataclass(frozen=True, repr=False)
class MeasurementTables:
    """The tables that ``measure_results`` wrote to ``directory``. Each is read on first use.

    Names and the sample sheet's columns are strings, so that an id such as ``007`` is unchanged, with ``""`` for an
    empty cell. An undefined measurement is NaN.
    """

    directory: Path
    record: MeasurementRecord

    @cached_property
    def inputs(self) -> pd.DataFrame:
        """A row per input, region and class."""
        return self._read_table("inputs.csv")

    @cached_property
    def patients(self) -> pd.DataFrame:
        """A row per patient, region and class."""
        return self._read_table("patients.csv")

    @cached_property
    def patients_wide(self) -> pd.DataFrame:
        """A row per patient, and a column ``REGION__CLASS__MEASUREMENT`` per feature."""
        return self._read_table("patients_wide.csv")

    @property
    def failures(self) -> dict[str, str]:
        """The cause for each input that has no rows."""
        return self.record.failures

    def get_regions_path(self, input_name: str) -> Path | None:
        """Return the GeoJSON file of the regions that were measured in an input, or None if there was only ``all``."""
        path = self.directory / get_regions_file_name(input_name)
        return path if input_name in self.record.inputs and path.exists() else None

    def is_current(self, input_name: str) -> bool:
        """Return whether an input was measured, and has been neither predicted nor corrected since."""
        measured = self.record.inputs.get(input_name)
        if measured is None:
            return False
        result_directory = self.directory.parent / (measured.directory or "")
        corrections = bool(self.record.options.get("corrections"))
        return measured.digest == compute_result_digest(result_directory, corrections=corrections)

    def _read_table(self, file_name: str) -> pd.DataFrame:
        path = self.directory / file_name
        text_columns = [*_TEXT_COLUMNS, *_PROVENANCE_TEXT_COLUMNS, *self.record.sheet_columns]
        column_types = {escape_formula(name): str for name in text_columns}
        with wrap_read_errors(path):
            table = pd.read_csv(path, dtype=column_types, keep_default_na=False, na_values=[""], low_memory=False)
        table = table.rename(columns=unescape_formula)
        for name in table.columns.intersection(text_columns):
            table[name] = table[name].fillna("").map(unescape_formula)
        return table

    def __repr__(self) -> str:
        return (
            f"<MeasurementTables of {len(self.record.inputs)} input(s), {len(self.failures)} failed: {self.directory}>"
        )


def read_measurements(results_directory: Path) -> MeasurementTables | None:
    """Return the tables that ``nucensus measure`` last wrote to ``results_directory``, or None if there are none."""
    path = results_directory / MEASUREMENTS_DIRECTORY_NAME / RECORD_FILE_NAME
    if not path.exists():
        return None
    with wrap_read_errors(path):
        fields = json.loads(path.read_bytes())
        if (version := fields.get("format_version", 0)) > FORMAT_VERSION:
            raise InputError(f"format version {version}, and this Nucensus reads up to {FORMAT_VERSION}: upgrade it")
        return MeasurementTables(path.parent, validate_settings(MeasurementRecord, fields))
