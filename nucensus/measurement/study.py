"""``measure_results``: from an output directory, regions and a sample sheet to a study's tables."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from nucensus.detections import FEATURE_DECIMALS, SHAPE_DECIMALS, get_probability_columns
from nucensus.errors import InputError, UsageError, prefix_error_path
from nucensus.formats.manifest import ManagedDirectory, open_managed_directory
from nucensus.formats.region_files import match_region_files
from nucensus.formats.sample_sheet import SampleRow, SampleSheet, format_names, get_sheet_mpp, read_sample_sheet
from nucensus.formats.tables import format_csv, normalize_column_name
from nucensus.measurement.aggregation import compute_region_statistics
from nucensus.measurement.measurement_files import (
    MEASUREMENTS_DIRECTORY_NAME,
    RECORD_FILE_NAME,
    MeasuredInput,
    MeasurementRecord,
    MeasurementTables,
    compute_result_digest,
    get_regions_file_name,
)
from nucensus.measurement.patient_assignment import PatientAssignment, complete_rows
from nucensus.measurement.regions import build_regions, encode_regions
from nucensus.measurement.spatial_table import MeasurementSchema, SpatialTable
from nucensus.measurement.study_inputs import StudyInputs, find_study_inputs
from nucensus.measurement.study_tables import Row, StudyTables
from nucensus.results.records import format_record
from nucensus.results.result_reader import open_result
from nucensus.version import __version__

log = logging.getLogger(__name__)

DEFAULT_REFERENCE_CLASS = "epithelial"
DEFAULT_NEIGHBOR_RADII_UM = (50,)
MARGIN_RANGE_UM = (1, 10_000)
NEIGHBOR_RADIUS_RANGE_UM = (1, 500)
MAX_NEIGHBOR_RADIUS_COUNT = 8
_MPP_TOLERANCE = 0.01


@dataclass(frozen=True)
class _MeasureOptions:
    regions: str | None
    sample_sheet: str | None
    margin_um: float | None
    fragments: bool
    neighbor_radii_um: list[float]
    reference_class: str | None
    corrections: bool
    allow_mixed_models: bool

    def __post_init__(self) -> None:
        if self.margin_um is not None:
            _validate_range("--margin-um", self.margin_um, MARGIN_RANGE_UM)
            if self.regions is None:
                raise UsageError("--margin-um requires --regions, along whose borders the margins run")
        for radius in self.neighbor_radii_um:
            _validate_range("--neighbor-radius-um", radius, NEIGHBOR_RADIUS_RANGE_UM)
        if (radius_count := len(self.neighbor_radii_um)) > MAX_NEIGHBOR_RADIUS_COUNT:
            raise UsageError(f"--neighbor-radius-um takes up to {MAX_NEIGHBOR_RADIUS_COUNT} values, got {radius_count}")


def measure_results(
    results_directory: str | os.PathLike,
    *,
    regions: str | os.PathLike | None = None,
    sample_sheet: str | os.PathLike | None = None,
    margin_um: float | None = None,
    fragments: bool = False,
    neighbor_radii_um: Sequence[float] = DEFAULT_NEIGHBOR_RADII_UM,
    reference_class: str | None = None,
    corrections: bool = True,
    allow_mixed_models: bool = False,
) -> MeasurementTables:
    """Measure stored results by region, class and patient, and write the tables to ``measurements`` beside them.

    Parameters
    ----------
    results_directory : path
        The output directory of ``nucensus predict``.
    regions : path, optional
        A GeoJSON file from QuPath, or a directory with ``NAME.geojson`` for each input.
    sample_sheet : path, optional
        A CSV table with ``name`` and any of ``region``, ``patient`` and ``group``. By default each input is a patient.
    margin_um : float, optional
        The width of the bands to add inside and outside the border of each of ``regions``.
    fragments : bool
        Whether each tissue fragment is a region too.
    neighbor_radii_um : sequence of float
        The radii of the neighborhood composition.
    reference_class : str, optional
        The class that takes the role of ``epithelial``.
    corrections : bool
        Whether to apply the corrections that were made in ``nucensus view``.
    allow_mixed_models : bool
        Whether to accept results of different models or TTA settings.

    Returns
    -------
    MeasurementTables
        ``inputs``, ``patients`` and ``patients_wide`` are DataFrames that are read on first use, and ``failures``
        maps the name of each input without rows to the cause.

    Examples
    --------
    >>> import shutil, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     results = shutil.copytree("test/fixtures/v1/results/slide", f"{directory}/slide")
    ...     table = measure_results(directory).inputs
    >>> table.set_index("class").loc["lymphocyte", ["name", "region", "nucleus_count"]].to_dict()
    {'name': 'slide', 'region': 'all', 'nucleus_count': 49}
    """
    options = _MeasureOptions(
        regions=None if regions is None else os.fspath(regions),
        sample_sheet=None if sample_sheet is None else os.fspath(sample_sheet),
        margin_um=None if margin_um is None else float(margin_um),
        fragments=fragments,
        neighbor_radii_um=sorted({round(float(radius), 3) for radius in neighbor_radii_um}),
        reference_class=reference_class,
        corrections=corrections,
        allow_mixed_models=allow_mixed_models,
    )
    study = _Study(Path(results_directory), options)
    with open_managed_directory(Path(results_directory) / MEASUREMENTS_DIRECTORY_NAME) as managed:
        record = study.write_files(managed)
        managed.remove_stale_files()
    for name, cause in record.failures.items():
        log.error("%s has no measurements: %s", name, cause)
    log.info("wrote inputs.csv, patients.csv and patients_wide.csv to %s", managed.directory)
    return MeasurementTables(managed.directory.absolute(), record)


class _Study:
    """One run of ``measure``. The constructor validates all that it can without reading the nuclei."""

    def __init__(self, results_directory: Path, options: _MeasureOptions) -> None:
        self._results_directory = results_directory
        self._options = options
        self._inputs = find_study_inputs(results_directory, corrections=options.corrections)
        if not options.allow_mixed_models:
            self._inputs.require_single_model()
        self._sheet = None if options.sample_sheet is None else read_sample_sheet(Path(options.sample_sheet))
        self._sheet_rows = _assign_sheet_rows(self._sheet, self._inputs)
        self._region_paths = _find_region_paths(options.regions, self._inputs)
        self._schema = _build_schema(self._inputs, options)
        self._tables = StudyTables(self._schema, self._sheet.extra_columns if self._sheet else [])
        self._measured: dict[str, MeasuredInput] = {}
        self._failures = dict(self._inputs.failures)

    def write_files(self, managed: ManagedDirectory) -> MeasurementRecord:
        """Measure one input at a time. The previous files are replaced only after all the new ones are complete."""
        with ExitStack() as pending_files:

            def create_file(name: str) -> Path:
                return pending_files.enter_context(managed.write_file(name))

            def iterate_input_rows() -> Iterator[Row]:
                yield self._tables.get_input_header()
                for name in self._inputs.directories:
                    rows, regions_geojson = self._measure_input(name)
                    if regions_geojson:
                        create_file(get_regions_file_name(name)).write_bytes(regions_geojson)
                    yield from rows

            record_path = create_file(RECORD_FILE_NAME)
            _write_table(create_file("inputs.csv"), iterate_input_rows())
            if not self._measured:
                raise InputError(next(iter(self._failures.values())))
            for name in self._failures:
                self._tables.add_failed_input(name, self._sheet_rows.get(name, []))
            self._tables.warn_about_split_patients()
            _write_table(create_file("patients.csv"), self._tables.iterate_patient_rows())
            _write_table(create_file("patients_wide.csv"), self._tables.iterate_wide_rows())
            record = MeasurementRecord(
                nucensus=__version__,
                options=asdict(self._options),
                sheet_columns=self._tables.extra_headings,
                inputs=self._measured,
                failures=self._failures,
            )
            record_path.write_text(format_record(record))
        return record

    def _measure_input(self, name: str) -> tuple[list[Row], bytes | None]:
        """Return the rows of one input, and its regions as GeoJSON. An unreadable result is recorded as a failure."""
        options, directory, sheet_rows = self._options, self._inputs.directories[name], self._sheet_rows[name]
        digest = compute_result_digest(directory, corrections=options.corrections)
        try:
            reader = open_result(directory, corrections=options.corrections)
            nuclei = SpatialTable(reader, self._schema)
        except InputError as error:
            self._failures[name] = str(error)
            return [], None
        regions = build_regions(nuclei, self._region_paths.get(name), options.margin_um, fragments=options.fragments)
        with prefix_error_path(self._sheet.path) if self._sheet else nullcontext():
            assignment = PatientAssignment(name, sheet_rows, regions)

        rows: list[Row] = []
        # A patient's region is usually one of the input's, whose statistics are then reused.
        statistics_by_geometry = {}
        for region in regions:
            statistics = statistics_by_geometry[id(region.geometry)] = compute_region_statistics(nuclei, region, name)
            rows += self._tables.iterate_input_rows(name, reader, assignment.get_row(region), region, statistics)
        self._tables.add_input(name, reader, sheet_rows)
        for part in assignment.iterate_patient_regions():
            known_statistics = statistics_by_geometry.get(id(part.region.geometry))
            statistics = known_statistics or compute_region_statistics(nuclei, part.region, name)
            self._tables.add_patient_region(part, statistics)

        relative_path = directory.relative_to(self._results_directory)
        self._measured[name] = MeasuredInput(
            directory=relative_path.as_posix() if relative_path.parts else None, digest=digest
        )
        corrections_note = f", with {len(reader.corrections)} correction(s)" if reader.corrections else ""
        log.info("%s: %s nuclei in %d region(s)%s", name, f"{len(nuclei.x):,}", len(regions), corrections_note)
        return rows, encode_regions(regions[1:]) if len(regions) > 1 else None


def _validate_range(option_name: str, value: float, limits: tuple[float, float]) -> None:
    if not limits[0] <= value <= limits[1]:
        raise UsageError(f"{option_name} must be from {limits[0]:g} to {limits[1]:g} µm, got {value:g}")


def _assign_sheet_rows(sheet: SampleSheet | None, inputs: StudyInputs) -> dict[str, list[SampleRow]]:
    if sheet is None:
        return {name: complete_rows(name, [], None) for name in inputs.directories}
    rows_by_input = sheet.assign_rows(inputs.source_paths, inputs.source_paths.keys() - inputs.directories.keys())
    for name, predicted_mpp in inputs.pixel_sizes.items():
        sheet_mpp = get_sheet_mpp(rows_by_input[name])
        if sheet_mpp and not math.isclose(sheet_mpp, predicted_mpp, rel_tol=_MPP_TOLERANCE):
            raise InputError(
                f"{sheet.path}: mpp is {sheet_mpp:g} for input {name!r}, which was predicted at {predicted_mpp:g}; "
                "correct the sheet, or run `nucensus predict --sample-sheet` again"
            )
    return {name: complete_rows(name, rows, sheet) for name, rows in rows_by_input.items()}


def _find_region_paths(regions: str | None, inputs: StudyInputs) -> Mapping[str, Path]:
    if regions is None:
        return {}
    path = Path(regions)
    if not path.exists():
        raise InputError(f"--regions {regions}: no such file or directory")
    if not path.is_dir():
        return dict.fromkeys(inputs.directories, path)
    region_paths = match_region_files(path, inputs.source_paths)
    if missing_names := [name for name in inputs.directories if not region_paths[name].exists()]:
        raise InputError(
            f"{regions}: no NAME.geojson for {len(missing_names)} input(s): {format_names(missing_names)}; "
            "for an input without regions, save an empty FeatureCollection"
        )
    return region_paths


def _build_schema(inputs: StudyInputs, options: _MeasureOptions) -> MeasurementSchema:
    key = normalize_column_name(options.reference_class or DEFAULT_REFERENCE_CLASS)
    reference_class = next((name for name in inputs.class_names if normalize_column_name(name) == key), "")
    if options.reference_class and not reference_class:
        raise UsageError(
            f"--reference-class {options.reference_class} is not one of the classes: {', '.join(inputs.class_names)}"
        )
    if not reference_class:
        log.info("no class is named epithelial, so its columns are empty; --reference-class names another class")
    feature_names = [name for name in (*FEATURE_DECIMALS, *SHAPE_DECIMALS) if name not in ("x", "y")]
    feature_names += get_probability_columns(inputs.model_class_names)
    return MeasurementSchema(inputs.class_names, feature_names, options.neighbor_radii_um, reference_class)


def _write_table(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(format_csv([row]) for row in rows)
