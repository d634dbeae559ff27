"""The rows of ``inputs.csv``, ``patients.csv`` and ``patients_wide.csv``."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nucensus.formats.sample_sheet import SampleRow, format_names
from nucensus.formats.tables import normalize_column_name
from nucensus.measurement.aggregation import RegionStatistics, get_measurement_columns, iterate_class_rows
from nucensus.measurement.patient_assignment import PatientKey, PatientRegion
from nucensus.measurement.regions import Region
from nucensus.measurement.spatial_table import MeasurementSchema
from nucensus.results.result_reader import ResultReader

log = logging.getLogger(__name__)

type Row = Sequence[object]

_PROVENANCE_COLUMNS = ("model", "model_digest", "tta", "corrected", "reference_class")
_PATIENT_COLUMNS = ("input_count", "failed_input_count")
_NON_FEATURE_COLUMNS = ("tissue_mm2", "hotspot_x", "hotspot_y")


@dataclass
class _PooledRegion:
    region_type: str
    is_comparable: bool
    statistics: RegionStatistics


@dataclass
class _Patient:
    """``extra`` has the sheet's other cells, which are empty where the patient's rows differ."""

    extra: dict[str, str]
    input_names: set[str] = field(default_factory=set)
    models: dict[tuple[str, str, int], None] = field(default_factory=dict)
    is_corrected: bool = False
    regions: dict[str, _PooledRegion] = field(default_factory=dict)


class StudyTables:
    """Formats the rows of each input, and pools those of each patient. It keeps no per-nucleus data."""

    def __init__(self, schema: MeasurementSchema, extra_columns: Sequence[str]) -> None:
        self._schema = schema
        self._extra_columns = extra_columns
        self._measurement_columns = get_measurement_columns(schema)
        own_columns = {"class", "region_type", "hotspot_name", *_PROVENANCE_COLUMNS, *_PATIENT_COLUMNS}
        own_columns.update(map(normalize_column_name, self._measurement_columns))
        self.extra_headings = [
            f"sheet_{name}" if normalize_column_name(name) in own_columns else name for name in extra_columns
        ]
        self._patients: dict[PatientKey, _Patient] = {}
        self._failed_input_names: dict[PatientKey, set[str]] = defaultdict(set)

    def get_input_header(self) -> Row:
        identifiers = ["name", "region", "class", "patient", "group", *self.extra_headings, "region_type"]
        return [*identifiers, *_PROVENANCE_COLUMNS, *self._measurement_columns]

    def iterate_input_rows(
        self, name: str, reader: ResultReader, row: SampleRow | None, region: Region, statistics: RegionStatistics
    ) -> Iterator[Row]:
        """Yield the rows of one region of an input."""
        sheet_cells = [row.patient, row.group, *row.extra.values()] if row else [""] * (2 + len(self._extra_columns))
        provenance = self._format_provenance([_get_model(reader)], is_corrected=bool(reader.corrections))
        for class_index, cells in iterate_class_rows(statistics, self._schema):
            class_name = self._schema.class_names[class_index]
            yield [name, region.name, class_name, *sheet_cells, region.region_type, *provenance, *cells]

    def add_input(self, name: str, reader: ResultReader, rows: Sequence[SampleRow]) -> None:
        """Register a measured input with each patient of its ``rows``."""
        for row in rows:
            if not row.patient:
                continue
            patient = self._patients.setdefault((row.patient, row.group), _Patient(row.extra))
            patient.extra = {
                column: cell if cell == row.extra[column] else "" for column, cell in patient.extra.items()
            }
            patient.input_names.add(name)
            patient.models[_get_model(reader)] = None
            patient.is_corrected |= bool(reader.corrections)

    def add_failed_input(self, name: str, rows: Sequence[SampleRow]) -> None:
        for row in rows:
            self._failed_input_names[row.patient, row.group].add(name)

    def add_patient_region(self, part: PatientRegion, statistics: RegionStatistics) -> None:
        """Pool ``statistics`` with those of the patient's regions of the same name. Call ``add_input`` first."""
        regions = self._patients[part.key].regions
        if pooled := regions.get(part.region.name):
            pooled.statistics += statistics
        else:
            regions[part.region.name] = _PooledRegion(part.region.region_type, part.is_comparable, statistics)

    def warn_about_split_patients(self) -> None:
        group_counts = Counter(patient for patient, _ in self._patients)
        if names := [patient for patient, count in group_counts.items() if count > 1]:
            log.warning("patient(s) %s are in several groups, and have separate rows for each", format_names(names))

    def iterate_patient_rows(self) -> Iterator[Row]:
        """Yield the header and the rows of ``patients.csv``."""
        identifiers = ["patient", "region", "class", "group", *self.extra_headings, *_PATIENT_COLUMNS]
        yield [*identifiers, *_PROVENANCE_COLUMNS, "region_type", *self._measurement_columns, "hotspot_name"]
        for key, patient in self._patients.items():
            patient_cells = self._format_patient(key, patient)
            for region_name, pooled in patient.regions.items():
                for class_index, cells in iterate_class_rows(pooled.statistics, self._schema):
                    class_name = self._schema.class_names[class_index]
                    hotspot_name = str(pooled.statistics.hotspot_inputs[class_index])
                    yield [key[0], region_name, class_name, *patient_cells, pooled.region_type, *cells, hotspot_name]

    def iterate_wide_rows(self) -> Iterator[Row]:
        """Yield the header and the rows of ``patients_wide.csv``, without the regions that identify a specimen."""
        region_names = dict.fromkeys(
            name
            for patient in self._patients.values()
            for name, pooled in patient.regions.items()
            if pooled.is_comparable
        )
        features = [name for name in self._measurement_columns if name not in _NON_FEATURE_COLUMNS]
        headings = []
        for region_name in region_names:
            headings.append(f"{region_name}__tissue_mm2")
            headings += [
                f"{region_name}__{name}__{feature}" for name in self._schema.class_names for feature in features
            ]
        yield ["patient", "group", *self.extra_headings, *_PATIENT_COLUMNS, *_PROVENANCE_COLUMNS, *headings]
        for key, patient in self._patients.items():
            values: dict[str, object] = {}
            for region_name in region_names.keys() & patient.regions.keys():
                statistics = patient.regions[region_name].statistics
                for class_index, cells in iterate_class_rows(statistics, self._schema):
                    prefix = f"{region_name}__{self._schema.class_names[class_index]}__"
                    values.update(zip((prefix + name for name in self._measurement_columns), cells, strict=True))
                    if class_index == statistics.input_counts.argmax():
                        values[f"{region_name}__tissue_mm2"] = values[f"{prefix}tissue_mm2"]
            yield [key[0], *self._format_patient(key, patient), *map(values.get, headings)]

    def _format_patient(self, key: PatientKey, patient: _Patient) -> Row:
        input_counts = len(patient.input_names), len(self._failed_input_names.get(key, ()))
        provenance = self._format_provenance(list(patient.models), is_corrected=patient.is_corrected)
        return [key[1], *patient.extra.values(), *input_counts, *provenance]

    def _format_provenance(self, models: Sequence[tuple[str, str, int]], *, is_corrected: bool) -> Row:
        model_cells = ["; ".join(dict.fromkeys(map(str, values))) for values in zip(*models, strict=True)]
        return [*model_cells, "true" if is_corrected else "false", self._schema.reference_class]


def _get_model(reader: ResultReader) -> tuple[str, str, int]:
    return reader.record.weights, reader.record.model_digest, reader.record.made_from.tta
