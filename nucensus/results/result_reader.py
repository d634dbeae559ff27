"""``read_results``: the stored results of an output directory as Python objects, with the viewer's corrections."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.sample_sheet import format_names, format_suggestion
from nucensus.formats.tissue_files import read_tissue_mask
from nucensus.imaging.tissue_mask import TissueMask
from nucensus.results.corrections import CORRECTIONS_FILE_NAME, Corrections, apply_corrections, read_corrections
from nucensus.results.input_location import find_input_path
from nucensus.results.nuclei import Bounds, LabelMaps, Nuclei
from nucensus.results.nuclei_reader import read_nuclei_table
from nucensus.results.records import ResultRecord, find_failures, find_results, read_result_record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResultReader:
    """Reads the files of one image's or slide's result. ``corrections`` is None if there are none to apply."""

    directory: Path
    record: ResultRecord
    corrections: Corrections | None

    @property
    def class_names(self) -> list[str]:
        """The model's classes, then those that the corrections add."""
        model_classes = list(self.record.class_names)
        return self.corrections.extend_class_names(model_classes) if self.corrections else model_classes

    @property
    def shape(self) -> tuple[int, int]:
        assert self.record.height and self.record.width
        return self.record.height, self.record.width

    def read_tissue_mask(self) -> TissueMask:
        assert self.record.thumbnail_scale
        return read_tissue_mask(self.directory / "tissue.png", self.record.thumbnail_scale, self.shape, self.record.mpp)

    def read_table(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Return the corrected per-nucleus table. ``columns`` must include ``x``, ``y`` and ``area_um2``."""
        table = read_nuclei_table(self.directory, self.record.class_names, columns=columns)
        if len(table) != self.record.nucleus_count:
            raise InputError(
                f"{self.directory}: the table has {len(table)} nuclei and result.json {self.record.nucleus_count}; "
                "run `nucensus predict` again, and correct nuclei with `nucensus view`"
            )
        if not self.corrections:
            return table
        table = apply_corrections(table, self.corrections, self.record.mpp)
        if "fragment_id" in table and (is_added := table["fragment_id"].isna()).any():
            x, y = table.loc[is_added, ["x", "y"]].to_numpy().T
            table.loc[is_added, "fragment_id"] = self.read_tissue_mask().get_fragment_ids(x, y)
            table["fragment_id"] = table["fragment_id"].astype(np.int32)
        return table

    def count_classes(self) -> list[int]:
        if not self.corrections:
            return list(self.record.counts.values())
        return self.read_table(["x", "y", "area_um2"])["class"].value_counts(sort=False).tolist()

    def read_polygons(self, bounds: Bounds | None) -> pd.Series:
        table = read_nuclei_table(self.directory, self.record.class_names, columns=[], outlines=True, bounds=bounds)
        return table.set_index("id")["geometry"]

    def read_label_maps(self) -> LabelMaps:
        """Return the instance and class maps. A deleted nucleus is background, and an added one has no pixels."""
        if self.record.kind != "image":
            return None, None
        import tifffile

        table = self.read_table(["x", "y", "area_um2"])
        class_ids = np.zeros(max(self.record.nucleus_count, table["id"].to_numpy().max(initial=0)) + 1, np.uint8)
        class_ids[table["id"]] = table["class"].cat.codes.astype(int) + 1
        with wrap_read_errors(self.directory / "instances.tif"):
            instances = tifffile.imread(self.directory / "instances.tif")
            classes = class_ids[instances]
        return instances * (classes > 0), classes

    def read_background(self, bounds: Bounds) -> tuple[np.ndarray, Bounds] | None:
        from PIL import Image

        from nucensus.formats.slides import open_image_source
        from nucensus.imaging.sources import ArraySource
        from nucensus.results.nuclei_plot import read_window

        record = self.record
        with (
            suppress(InputError, OSError),
            open_image_source(find_input_path(self.directory, record), record.series or 0) as source,
        ):
            is_rotated = record.format_version == 1 and source.orientation != 1
            if source.shape == self.shape and not is_rotated:
                return read_window(source, bounds)
        path = self.directory / ("overlay.png" if record.kind == "image" else "thumbnail.jpg")
        if not path.exists():
            return None
        with wrap_read_errors(path), Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
        if record.kind == "image":
            return read_window(ArraySource(pixels), bounds)
        scale = record.thumbnail_scale or 1
        return pixels, (0, 0, pixels.shape[1] * scale, pixels.shape[0] * scale)


def open_result(result_directory: Path, *, corrections: bool = True) -> ResultReader:
    """Return a reader for the result of one image or slide."""
    record = read_result_record(result_directory)
    return ResultReader(result_directory, record, find_corrections(result_directory) if corrections else None)


def find_corrections(result_directory: Path) -> Corrections | None:
    """Return the corrections of a result, or None if it has none."""
    if not (result_directory / CORRECTIONS_FILE_NAME).exists():
        return None
    return read_corrections(result_directory) or None


class ResultCollection(Mapping[str, Nuclei]):
    """A lazy mapping from input name to ``Nuclei``. ``failures`` maps the name of each failed input to its cause."""

    def __init__(self, directories: dict[str, Path], failures: dict[str, str], *, corrections: bool) -> None:
        self._directories = directories
        self._corrections = corrections
        self.failures = failures

    def __getitem__(self, name: str) -> Nuclei:
        if name in self.failures:
            raise KeyError(f"input {name!r} failed: {self.failures[name]}")
        if name not in self._directories:
            raise KeyError(f"no image or slide is named {name!r}{format_suggestion(str(name), list(self))}")
        reader = open_result(self._directories[name], corrections=self._corrections)
        record = reader.record
        correction_count = len(reader.corrections or ())
        return Nuclei(
            tuple(reader.class_names), record.mpp, record.tissue_mm2 or 0, reader.shape, reader, correction_count
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._directories)

    def __len__(self) -> int:
        return len(self._directories)

    def __repr__(self) -> str:
        failures = f"; failed: {format_names(list(self.failures))}" if self.failures else ""
        return f"<{len(self)} result(s): {format_names(list(self))}{failures}>"


def read_results(results_directory: str | os.PathLike, *, corrections: bool = True) -> ResultCollection:
    """Open the results of ``nucensus predict``. A result's files are read only when they are needed.

    Parameters
    ----------
    results_directory : path
        The output directory of ``nucensus predict``, of this or an earlier release.
    corrections : bool
        Whether to apply the corrections that were made in ``nucensus view``.

    Returns
    -------
    Mapping of str to Nuclei
        The images and slides, by name; stacks have no per-nucleus table and are omitted. Its attribute ``failures``
        maps the name of each failed input to the cause, which is also logged as a warning.

    Examples
    --------
    >>> results = read_results("test/fixtures/v1/results")
    >>> list(results), results["slide"].counts["lymphocyte"]
    (['image', 'rotated', 'slide'], 49)
    """
    root = Path(results_directory).absolute()
    directories = {name: directory for name, directory, record in find_results(root) if record.kind != "stack"}
    failures = {name: record.error for name, _, record in find_failures(root)}
    if not directories and not failures:
        raise InputError(f"{results_directory}: no result of an image or slide; run `nucensus predict` first")
    for name, cause in failures.items():
        log.warning("%s failed and has no result: %s", name, cause)
    return ResultCollection(directories, failures, corrections=corrections)
