"""One result in memory for measuring: its nuclei sorted by y, their neighborhoods, and its usable tissue."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow
import shapely

from nucensus.formats.annotations import read_region
from nucensus.formats.tables import normalize_column_name
from nucensus.imaging.tissue_mask import CellCode
from nucensus.measurement.polygon_scan import MaskIntegral, find_points_inside
from nucensus.measurement.proximity import NEAR_EPITHELIUM_RADIUS_UM, compute_intraepithelial_mask, count_neighbors
from nucensus.results.result_reader import ResultReader

ORIENTATION_FEATURE = "orientation_deg"


@dataclass(frozen=True)
class MeasurementSchema:
    """What a study's tables hold. ``class_names`` and ``feature_names`` are the unions over its inputs."""

    class_names: Sequence[str]
    feature_names: Sequence[str]
    neighbor_radii_um: Sequence[float]
    reference_class: str


class SpatialTable:
    """The arrays of one result, with a row per nucleus.

    Attributes
    ----------
    x, y : ndarray
        Centroids in pixels, sorted by ``y``.
    class_indices : ndarray
        Indices into ``schema.class_names``. ``has_class`` marks the classes that this input can have.
    reference_index : int or None
        The index of the reference class, or None if this input cannot have it.
    features : (n, features + 1) ndarray
        ``schema.feature_names``, NaN where unknown. The orientation is an axis, so it is stored as the cosine of
        twice the angle, with the sine in the last column.
    counters : (n, 2 + radii * classes) int32 ndarray
        Whether the nucleus is near the epithelium, whether it is inside it, and its neighbors by radius and class.
    """

    def __init__(self, reader: ResultReader, schema: MeasurementSchema) -> None:
        self.record = reader.record
        self.schema = schema
        self.mpp_xy = self.record.mpp_xy or (self.record.mpp, self.record.mpp)
        self._load_tissue(reader)
        self._load_nuclei(reader)
        pyarrow.default_memory_pool().release_unused()  # Arrow would keep the table's memory, which NumPy cannot reuse.
        self.counters = self._compute_counters()

    def _load_tissue(self, reader: ResultReader) -> None:
        self.tissue = reader.read_tissue_mask()
        height, width = reader.shape
        self.image_box = self._predicted_area = shapely.box(0, 0, width, height)
        is_usable = self.tissue.usable
        if "region.geojson" in self.record.files:
            # Only this region was predicted. Its polygon is exact, where the mask has whole cells.
            self._predicted_area = read_region(reader.directory / "region.geojson").intersection(self.image_box)
            is_usable = is_usable | (self.tissue.codes == CellCode.OUTSIDE_REGION)
        self._mask_integral = MaskIntegral(is_usable, self.tissue.scale)
        self._usable_pixel_count = self._mask_integral.compute_area(self._predicted_area)

    def _load_nuclei(self, reader: ResultReader) -> None:
        schema = self.schema
        table = reader.read_table()
        pyarrow.default_memory_pool().release_unused()
        order = np.argsort(table["y"].to_numpy(), kind="stable")
        self.x, self.y = table["x"].to_numpy()[order], table["y"].to_numpy()[order]
        if "fragment_id" in table:
            self.fragment_ids = table["fragment_id"].to_numpy(np.int32)[order]
        else:
            self.fragment_ids = self.tissue.get_fragment_ids(self.x, self.y)

        schema_indices = np.array([schema.class_names.index(name) for name in reader.class_names], np.int32)
        self.class_indices = schema_indices[table["class"].cat.codes.to_numpy()[order]]
        self.has_class = np.isin(np.arange(len(schema.class_names)), schema_indices)
        keys = [normalize_column_name(name) for name in reader.class_names]
        reference_key = normalize_column_name(schema.reference_class)
        self.reference_index = int(schema_indices[keys.index(reference_key)]) if reference_key in keys else None

        self.features = np.full((len(table), len(schema.feature_names) + 1), np.nan)
        for column, name in enumerate(schema.feature_names):
            if name not in table:
                continue
            values = table[name].to_numpy()[order]
            if name == ORIENTATION_FEATURE:
                self.features[:, -1] = np.sin(np.radians(2 * values))
                values = np.cos(np.radians(2 * values))
            self.features[:, column] = values

    def _compute_counters(self) -> np.ndarray:
        class_count, radii = len(self.schema.class_names), self.schema.neighbor_radii_um
        points = self.x * self.mpp_xy[0], self.y * self.mpp_xy[1], self.fragment_ids
        neighbor_counts = {
            radius: count_neighbors(*points, self.class_indices, class_count, radius)
            for radius in {*radii, NEAR_EPITHELIUM_RADIUS_UM}
        }
        flags = np.zeros((len(self.x), 2), np.int32)
        if self.reference_index is not None:
            is_reference = self.class_indices == self.reference_index
            flags[:, 0] = is_reference | (neighbor_counts[NEAR_EPITHELIUM_RADIUS_UM][:, self.reference_index] > 0)
            flags[:, 1] = compute_intraepithelial_mask(*points, is_reference)
        return np.hstack([flags, *(neighbor_counts[radius] for radius in radii)])

    def find_members(self, geometry: shapely.Geometry) -> np.ndarray:
        """Return the ascending row indices of the nuclei whose centroids lie in ``geometry``."""
        return find_points_inside(geometry, self.x, self.y)

    def compute_tissue_mm2(self, geometry: shapely.Geometry) -> float:
        """Return the usable, predicted tissue in ``geometry``, as a share of ``tissue_mm2`` in ``result.json``."""
        if not self._usable_pixel_count:
            return 0.0
        pixel_count = self._mask_integral.compute_area(geometry.intersection(self._predicted_area))
        return pixel_count / self._usable_pixel_count * (self.record.tissue_mm2 or 0)
