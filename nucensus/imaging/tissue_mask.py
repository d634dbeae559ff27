"""The mask of usable tissue: its cell codes, areas and fragments."""

import math
import threading
from enum import IntEnum
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from shapely import Geometry

FRAGMENT_GAP_UM = 50
"""Tissue that is separated by a narrower gap belongs to one fragment."""
EDGE_MARGIN_CELLS = 2
"""A nucleus on glass is counted if usable tissue is within this many cells."""
_COVERAGE_RASTER_SIZE = 4096


class CellCode(IntEnum):
    """The contents of a mask cell, and its gray level in ``tissue.png``. Only usable tissue is above 127."""

    GLASS = 0
    OUTSIDE_REGION = 30
    BUBBLE = 60
    PEN = 90
    BLUR = 120
    USABLE = 255


EXCLUSION_CAUSES = (CellCode.GLASS, CellCode.PEN, CellCode.BUBBLE, CellCode.BLUR)


class TissueMask:
    """A grid of cells over an image. Coordinates are full-resolution pixels, and all methods are thread-safe.

    Parameters
    ----------
    codes : numpy.ndarray
        uint8 (rows, columns) of ``CellCode`` values, which is the content of ``tissue.png``. The last row and
        column extend to the image's edge.
    scale : float
        The side of a cell in pixels.
    shape : tuple of int
        The image's (height, width).
    mpp : float
        The image's pixel size in µm.
    region : shapely.Geometry, optional
        The region of interest, clipped to the image. Areas and counts are restricted to it.

    Attributes
    ----------
    fragments : numpy.ndarray
        int32 (rows, columns): each tissue cell's fragment id, from 1 by descending area, and 0 elsewhere.
    """

    def __init__(
        self, codes: np.ndarray, scale: float, shape: tuple[int, int], mpp: float, region: "Geometry | None" = None
    ) -> None:
        self.scale, self.shape, self.mpp, self.region = scale, shape, mpp, region
        self.codes = codes
        self._region_lock = threading.Lock()  # A prepared geometry is not thread-safe.
        self.fragments = _label_fragments(codes, scale * mpp)
        coverage = None if region is None else self._compute_coverage(region)
        self._areas_mm2 = self._compute_areas_mm2(coverage)
        usable = codes == CellCode.USABLE
        self._countable = usable | ((codes == CellCode.GLASS) & dilate_mask(usable, EDGE_MARGIN_CELLS))
        if coverage is not None:
            import shapely

            shapely.prepare(region)
            self.codes = np.where(usable & (coverage < 0.5), np.uint8(CellCode.OUTSIDE_REGION), codes)

    @property
    def usable(self) -> np.ndarray:
        """bool (rows, columns): the cells of usable tissue, inside the region if there is one."""
        return self.codes == CellCode.USABLE

    @property
    def area_mm2(self) -> float:
        """The area of usable tissue."""
        return self._areas_mm2[CellCode.USABLE]

    @property
    def excluded_mm2(self) -> dict[str, float]:
        """The excluded area by cause: ``glass``, ``pen``, ``bubble`` and ``blur``."""
        return {code.name.lower(): self._areas_mm2[code] for code in EXCLUSION_CAUSES}

    @property
    def region_mm2(self) -> float | None:
        """The drawn area of the region, or None without one."""
        return None if self.region is None else self.region.area * self.mpp**2 / 1e6

    def intersects_box(self, top: float, left: float, bottom: float, right: float) -> bool:
        """Return whether a nucleus inside the box could be counted."""
        rows, columns = (
            slice(min(max(int(start / self.scale), 0), size - 1), max(int(stop / self.scale), 0) + 1)
            for start, stop, size in zip((top, left), (bottom, right), self.codes.shape, strict=True)
        )
        if not self._countable[rows, columns].any():
            return False
        if self.region is None:
            return True
        import shapely

        with self._region_lock:
            return bool(self.region.intersects(shapely.box(left, top, right, bottom)))

    def contains_points(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return whether each centroid is counted."""
        is_counted = self._countable[self._get_cell_indices(x, y)]
        if self.region is None:
            return is_counted
        import shapely

        with self._region_lock:
            return is_counted & shapely.intersects_xy(self.region, x, y)

    def get_fragment_ids(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the int32 id of the fragment under each point, or of one within ``EDGE_MARGIN_CELLS``, or else 0."""
        rows, columns = self._get_cell_indices(x, y)
        fragment_ids = self.fragments[rows, columns]
        for radius in range(1, EDGE_MARGIN_CELLS + 1):
            unassigned = np.flatnonzero(fragment_ids == 0)
            if not len(unassigned):
                break
            offsets = np.arange(-radius, radius + 1)
            neighbor_rows = np.clip(rows[unassigned, None, None] + offsets[:, None], 0, self.codes.shape[0] - 1)
            neighbor_columns = np.clip(columns[unassigned, None, None] + offsets, 0, self.codes.shape[1] - 1)
            fragment_ids[unassigned] = self.fragments[neighbor_rows, neighbor_columns].max((1, 2))
        return fragment_ids

    def compute_fragment_areas_mm2(self) -> dict[int, float]:
        """Return the usable area of each fragment that has any, by id."""
        cell_counts = np.bincount(self.fragments[self.usable])
        cell_area_mm2 = self.area_mm2 / max(int(cell_counts.sum()), 1)
        return {int(index): float(cell_counts[index] * cell_area_mm2) for index in np.flatnonzero(cell_counts)}

    def trace_fragments(self) -> dict[int, "Geometry"]:
        """Return the outline of each fragment's usable tissue, along the cell edges, by id."""
        import shapely

        labels = np.pad(self.fragments * self.usable, ((0, 0), (1, 1)))
        # Each horizontal run of cells is one box. Runs of different fragments are never adjacent.
        rows, boundaries = np.nonzero(labels[:, 1:] != labels[:, :-1])
        rows, starts, stops = rows[::2], boundaries[::2], boundaries[1::2]
        run_ids = labels[rows, starts + 1]
        edges_y, edges_x = (
            np.append(np.arange(cell_count) * self.scale, size).round(2)
            for cell_count, size in zip(self.codes.shape, self.shape, strict=True)
        )
        boxes = shapely.box(edges_x[starts], edges_y[rows], edges_x[stops], edges_y[rows + 1])
        return {
            int(fragment_id): shapely.union_all(boxes[run_ids == fragment_id]).simplify(0)
            for fragment_id in np.unique(run_ids)
        }

    def _get_cell_indices(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_count, column_count = self.codes.shape
        rows = np.clip(np.asarray(y) / self.scale, 0, row_count - 1).astype(int)
        columns = np.clip(np.asarray(x) / self.scale, 0, column_count - 1).astype(int)
        return rows, columns

    def _compute_areas_mm2(self, coverage: np.ndarray | None) -> dict[CellCode, float]:
        """Divide the exact area of the region, or of the image, among the codes by their share of its cells."""
        pixel_count = math.prod(self.shape) if self.region is None else self.region.area
        if coverage is None:
            weights = {code: float(np.count_nonzero(self.codes == code)) for code in CellCode}
        else:
            is_covered = coverage > 0
            histogram = np.bincount(self.codes[is_covered], coverage[is_covered], minlength=256)
            weights = {code: float(histogram[code]) for code in CellCode}
        total_weight = sum(weights.values()) or 1
        return {code: weight / total_weight * pixel_count * self.mpp**2 / 1e6 for code, weight in weights.items()}

    def _compute_coverage(self, geometry: "Geometry") -> np.ndarray:
        """Return the float32 fraction of each cell that ``geometry`` covers, from a supersampled raster."""
        import shapely

        coverage = np.zeros(self.codes.shape, np.float32)
        if not geometry.area:
            return coverage
        bounds = np.array(geometry.bounds)
        (top, bottom), (left, right) = self._get_cell_indices(bounds[::2], bounds[1::2])
        height, width = bottom - top + 1, right - left + 1
        factor = int(np.clip(_COVERAGE_RASTER_SIZE // max(height, width), 1, 16))
        raster = np.zeros((height * factor, width * factor), np.uint8)
        for polygon in shapely.get_parts(geometry):
            rings = [
                (shapely.get_coordinates(ring) / self.scale - (left, top)) * factor - 0.5
                for ring in shapely.get_rings(polygon)
            ]
            vertices = [np.minimum(ring, np.array(raster.shape[::-1]) - 1) for ring in rings]
            if vertices:
                cv2.fillPoly(raster, [np.rint(ring * 16).astype(np.int32) for ring in vertices], 255, shift=4)
        cells = cv2.resize(raster, (width, height), interpolation=cv2.INTER_AREA)
        coverage[top : bottom + 1, left : right + 1] = cells / np.float32(255)
        return coverage


def _label_fragments(codes: np.ndarray, cell_um: float) -> np.ndarray:
    """Blurred tissue and tissue outside the region connect the parts of a fragment, and have its id."""
    is_tissue = (codes == CellCode.USABLE) | (codes == CellCode.BLUR) | (codes == CellCode.OUTSIDE_REGION)
    label_count, labels = label_components(close_mask(is_tissue, FRAGMENT_GAP_UM / cell_um))
    tissue_labels = labels[is_tissue]
    cell_counts = np.bincount(tissue_labels, minlength=label_count)[1:]
    fragment_ids = np.zeros(label_count, np.int32)
    fragment_ids[1 + np.argsort(-cell_counts, kind="stable")] = np.arange(1, label_count)
    fragments = np.zeros(codes.shape, np.int32)
    fragments[is_tissue] = fragment_ids[tissue_labels]
    return fragments


def label_components(mask: np.ndarray, connectivity: int = 8) -> tuple[int, np.ndarray]:
    """Return the number of labels, including the background's 0, and the int32 label of each cell of a bool mask."""
    return cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate a bool ``mask`` by a square of side ``2 * radius + 1``."""
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def close_mask(mask: np.ndarray, diameter: float) -> np.ndarray:
    """Fill the gaps of a bool ``mask`` that are narrower than about ``diameter`` cells. Outside it is background."""
    size = 2 * round(diameter / 2) + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
    closed = cv2.morphologyEx(np.pad(mask.view(np.uint8), size), cv2.MORPH_CLOSE, kernel)
    return closed[size:-size, size:-size] > 0
