"""A user's corrections and GeoJSON edits of stored results, as partial labels. The model's own output is no label."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from scipy.spatial import KDTree

from nucensus import conic
from nucensus.datasets.annotation_labels import sort_annotations
from nucensus.datasets.image_datasets import read_crop_pixels
from nucensus.datasets.label_files import ImageLabels
from nucensus.datasets.raw_labels import LabelFrame, RawDataset, RawImage
from nucensus.datasets.vector_labels import LabelRasterizer, VectorLabels
from nucensus.errors import InputError, prefix_error_path
from nucensus.formats import slides, stacks
from nucensus.formats.annotations import read_annotations
from nucensus.formats.manifest import compute_digest, has_digest
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ArraySource, ImageSource
from nucensus.results import corrections
from nucensus.results.input_location import find_input_path
from nucensus.results.nuclei_reader import read_nuclei_table
from nucensus.results.records import StoredResult

GEOJSON_FILE_NAME = "nuclei.geojson"
MAX_SHIFT_UM = 1.0
MAX_AREA_CHANGE = 0.2
"""An outline whose centroid and area differ less than these limits from a predicted nucleus's is unedited."""


class ResultLabels:
    """The labels that a user added to one ``result``. It is false if there are none."""

    def __init__(self, result: StoredResult) -> None:
        self.result = result
        self.corrections = corrections.read_corrections(result.directory)
        self.geojson_labels = _read_geojson_edits(result)

    def __bool__(self) -> bool:
        labels = self.geojson_labels
        return bool(self.corrections or labels.outlines or labels.points or labels.deleted_points or labels.regions)

    def read_images(self, dataset: RawDataset) -> Iterator[RawImage]:
        """Yield the crops of the result's input around its labels, and count unused labels in ``dataset``."""
        name, _, record = self.result
        input_path = self._find_input(dataset.directory)
        points = self.corrections.points
        if record.kind == "stack":
            patches = stacks.read_patches(input_path)
            for index, patch_points in points.groupby("patch"):
                if not isinstance(index, int) or index >= len(patches):
                    raise InputError(f"{self.result.directory}: a correction is on patch {index} of {len(patches)}")
                labels = _add_corrections(VectorLabels(is_partial=True), patch_points)
                for raw in self._read_crops(name, ArraySource(patches[index]), labels, dataset):
                    yield raw._replace(image=replace(raw.image, name=f"{name}-{index:04d}"))
            return
        is_version_1 = record.format_version == 1
        with slides.open_image_source(input_path, 0 if is_version_1 else record.series) as source:
            labels = _add_corrections(self.geojson_labels, points)
            if is_version_1 and source.orientation != 1:
                frame = corrections.TurnedFrame.model_validate(
                    {"orientation": source.orientation, "width": record.width, "height": record.height}
                )
                labels = labels.transform(frame.convert_to_stored)
            yield from self._read_crops(name, source, labels, dataset)

    def _find_input(self, dataset_directory: Path) -> Path:
        """Return the recorded input, or a file of its name in ``dataset_directory``, if its content is unchanged."""
        record = self.result.record
        recorded_path = find_input_path(self.result.directory, record)
        for path in recorded_path, dataset_directory / recorded_path.name:
            if path.exists() and compute_digest(slides.list_source_files(path)) == record.made_from.input:
                return path
        raise InputError(
            f"{self.result.directory}: its input {recorded_path} has moved or changed; "
            f"give its new path in `nucensus view`, or link it into {dataset_directory}"
        )

    def _read_crops(
        self, name: str, source: ImageSource, labels: VectorLabels, dataset: RawDataset
    ) -> Iterator[RawImage]:
        record = self.result.record
        reader = ResampledReader(source, record.mpp_xy[::-1] if record.mpp_xy else record.mpp, conic.MPP)
        with prefix_error_path(self.result.directory):
            rasterizer = LabelRasterizer(labels, LabelFrame.from_reader(reader), dataset.excluded)
            image_labels = ImageLabels(list(rasterizer.draw_crops()), rasterizer.class_names)
        for raw in read_crop_pixels(name, reader, image_labels, self.result.directory):
            yield raw._replace(image=replace(raw.image, has_corrections=True))


def _add_corrections(labels: VectorLabels, points: pd.DataFrame) -> VectorLabels:
    is_deletion = points["action"] == "delete"
    return replace(
        labels,
        points=labels.points + points.loc[~is_deletion, ["x", "y"]].to_numpy().tolist(),
        point_names=labels.point_names + points.loc[~is_deletion, "class"].tolist(),
        deleted_points=labels.deleted_points + points.loc[is_deletion, ["x", "y"]].to_numpy().tolist(),
    )


def _read_geojson_edits(result: StoredResult) -> VectorLabels:
    """Return the differences between ``nuclei.geojson`` and the predicted nuclei, and all outlines in its regions."""
    path, record = result.directory / GEOJSON_FILE_NAME, result.record
    if not path.exists() or has_digest(path, record.manifest.get(GEOJSON_FILE_NAME)):
        return VectorLabels(is_partial=True)
    labels = replace(sort_annotations(read_annotations(path), record.mpp), is_partial=True)
    table = read_nuclei_table(result.directory, record.class_names, columns=["x", "y", "area_um2"])
    if table.empty or not labels.outlines:
        return labels
    predicted_points = table[["x", "y"]].to_numpy(float)
    outlines, names = np.array(labels.outlines, object), np.array(labels.outline_names, object)
    distances, rows = KDTree(predicted_points).query(shapely.get_coordinates(shapely.centroid(outlines)))
    area_ratios = shapely.area(outlines) * record.mpp**2 / table["area_um2"].to_numpy()[rows]
    is_same_shape = (distances * record.mpp <= MAX_SHIFT_UM) & (abs(area_ratios - 1) <= MAX_AREA_CHANGE)
    is_edited = ~is_same_shape | (names != table["class"].to_numpy(object)[rows])
    reviewed_area = shapely.union_all(labels.regions)
    is_label = is_edited | shapely.intersects(reviewed_area, outlines)

    missing_points = np.delete(predicted_points, rows[is_same_shape], 0)
    replacements = shapely.union_all([reviewed_area, *shapely.convex_hull(outlines[~is_same_shape])])
    deleted_points = missing_points[~shapely.intersects_xy(replacements, *missing_points.T)]
    is_partial_export = len(deleted_points) > len(table) / 2
    return replace(
        labels,
        outlines=outlines[is_label].tolist(),
        outline_names=names[is_label].tolist(),
        deleted_points=[] if is_partial_export else deleted_points.tolist(),
    )
