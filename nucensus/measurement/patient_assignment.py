"""Which patient each part of an input belongs to, according to the sample sheet."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nucensus.errors import InputError
from nucensus.formats.sample_sheet import SampleRow, SampleSheet, format_names, format_suggestion
from nucensus.formats.tables import normalize_column_name
from nucensus.measurement.regions import Region, intersect_regions, merge_regions, subtract_regions

log = logging.getLogger(__name__)

type PatientKey = tuple[str, str]
"""A patient and a group. Tissue of different groups, such as a patient's tumor and normal mucosa, is not pooled."""


class PatientRegion(NamedTuple):
    """A region, or its part that belongs to one patient. ``is_comparable`` if other patients can have it too."""

    key: PatientKey
    region: Region
    is_comparable: bool


def complete_rows(input_name: str, rows: Sequence[SampleRow], sheet: SampleSheet | None) -> list[SampleRow]:
    """Return the rows of one input, with the empty cells of region rows taken from the row without a region.

    Without a ``patient`` column, each input or listed region is a patient. The row without a region may have no
    patient if there are region rows.
    """
    if sheet is None:
        return [SampleRow(input_name, "", input_name, "", None, {}, 0)]
    default_row = next((row for row in rows if not row.region), None)
    completed_rows = []
    for row in rows:
        if default_row is not None:
            extra = {column: cell or default_row.extra[column] for column, cell in row.extra.items()}
            patient, group = row.patient or default_row.patient, row.group or default_row.group
            row = row._replace(patient=patient, group=group, extra=extra)
        if not row.patient and (row.region or len(rows) == 1):
            if sheet.has_patient_column:
                raise InputError(f"{sheet.path}: line {row.line_number}: patient is empty")
            row = row._replace(patient=f"{input_name}/{row.region}" if row.region else input_name)
        completed_rows.append(row)
    return completed_rows


class PatientAssignment:
    """Divides the ``regions`` of one input, of which the first is ``all``, among the patients of its ``rows``."""

    def __init__(self, input_name: str, rows: Sequence[SampleRow], regions: Sequence[Region]) -> None:
        self._regions = regions
        self._default_row = next((row for row in rows if not row.region), None)
        self._keys = list(dict.fromkeys((row.patient, row.group) for row in rows if row.patient))
        self._rows_by_region: dict[str, SampleRow] = {}
        region_names = [region.name for region in regions if region.region_type not in ("all", "margin")]
        names_by_key = {normalize_column_name(name): name for name in region_names}
        for row in rows:
            if not row.region:
                continue
            name = row.region if row.region in region_names else names_by_key.get(normalize_column_name(row.region))
            if name is None:
                hint = format_suggestion(row.region, region_names) if region_names else "; give --regions"
                raise InputError(f"line {row.line_number}: input {input_name!r} has no region {row.region!r}{hint}")
            self._rows_by_region[name] = row
        if not (self._default_row and self._default_row.patient):
            core_names = [region.name for region in regions if region.region_type == "core"]
            if unlisted_names := [name for name in core_names if name not in self._rows_by_region]:
                log.warning("%s: no patient for the core(s) %s", input_name, format_names(unlisted_names))

    def get_row(self, region: Region) -> SampleRow | None:
        """Return the sheet's row for ``region``. Its patient and group are empty where they may vary inside it."""
        if row := self._rows_by_region.get(region.parent):
            return row
        row = self._default_row
        if row is None:
            return None
        listed_rows = self._rows_by_region.values()
        patient = row.patient if all(other.patient == row.patient for other in listed_rows) else ""
        group = row.group if all(other.group == row.group for other in listed_rows) else ""
        return row._replace(patient=patient, group=group)

    def iterate_patient_regions(self) -> Iterator[PatientRegion]:
        """Yield, for each patient, all of its tissue as ``all``, its listed regions, and its part of each other region.

        The row without a region gets whatever is not listed for another patient.
        """
        listed_regions: dict[PatientKey, list[Region]] = defaultdict(list)
        for region in self._regions:
            if row := self._rows_by_region.get(region.name):
                listed_regions[row.patient, row.group].append(region)
        default_key = self._default_row and (self._default_row.patient, self._default_row.group)
        annotation_names = {region.name for region in self._regions if region.region_type == "annotation"}
        patient_count = len({patient for patient, _ in self._keys})
        whole_input = self._regions[0]
        for key in self._keys:
            if key != default_key:
                territory = merge_regions(listed_regions[key])._replace(name="all", region_type="all")
            elif others := [region for other, regions in listed_regions.items() if other != key for region in regions]:
                territory = subtract_regions(whole_input, merge_regions(others))
            else:
                territory = whole_input
            yield PatientRegion(key, territory, True)
            for region in self._regions[1:]:
                is_annotation = region.parent in annotation_names
                if row := self._rows_by_region.get(region.parent):
                    if (row.patient, row.group) == key:
                        yield PatientRegion(key, region, is_annotation and patient_count == 1)
                elif region.region_type == "fragment":
                    continue  # Fragments of different inputs share only a number.
                elif territory is whole_input:
                    yield PatientRegion(key, region, is_annotation)
                elif is_annotation or key == default_key:
                    part = intersect_regions(region, territory)
                    if not part.geometry.is_empty:
                        yield PatientRegion(key, part, is_annotation)
