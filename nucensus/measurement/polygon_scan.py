"""Scanline algorithms on polygons: the points inside one, and the area of a mask inside one."""

import numpy as np
import shapely

from nucensus.compilation import compile_kernel


def extract_polygons(geometry: shapely.Geometry) -> shapely.MultiPolygon:
    """Return the polygons of ``geometry``, without the lines and points that an intersection can produce."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))


def _extract_edges(geometry: shapely.Geometry) -> np.ndarray:
    """Return the (n, 4) edges (x0, y0, x1, y1). Exterior rings have a positive signed area, and holes a negative."""
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(extract_polygons(geometry))))
    vertices, ring_indices = shapely.get_coordinates(rings, return_index=True)
    return np.hstack([vertices[:-1], vertices[1:]])[ring_indices[:-1] == ring_indices[1:]]


def find_points_inside(geometry: shapely.Geometry, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the ascending int32 indices of the points inside ``geometry``. ``y`` must be sorted.

    A point on a left or top border is inside, and one on a right or bottom border is not, so adjacent regions never
    share a point.

    >>> find_points_inside(shapely.box(0, 0, 2, 2), np.array([0.0, 1, 2]), np.ones(3)).tolist()
    [0, 1]
    """
    edges = _extract_edges(geometry)
    # An edge is always evaluated from its top end, so two regions that share it round alike.
    edges = np.where(edges[:, 1:2] <= edges[:, 3:], edges, edges[:, [2, 3, 0, 1]])
    starts, stops = np.searchsorted(y, edges[:, 1]), np.searchsorted(y, edges[:, 3])
    return np.flatnonzero(_compute_crossing_parity(edges, starts, stops, x, y)).astype(np.int32)


@compile_kernel
def _compute_crossing_parity(
    edges: np.ndarray, starts: np.ndarray, stops: np.ndarray, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    is_inside = np.zeros(len(x), np.bool_)
    for edge in range(len(edges)):
        x0, y0 = edges[edge, 0], edges[edge, 1]
        dx, dy = edges[edge, 2] - x0, edges[edge, 3] - y0
        for index in range(np.uint64(starts[edge]), np.uint64(stops[edge])):
            is_inside[index] ^= (x[index] - x0) * dy >= (y[index] - y0) * dx
    return is_inside


class MaskIntegral:
    """Computes the exact area of a bool ``mask`` inside polygons, in time proportional to their perimeters.

    A cell is ``scale`` pixels wide. The last row and column extend without limit, so polygons must be clipped to
    the image.
    """

    def __init__(self, mask: np.ndarray, scale: float) -> None:
        self._scale = scale
        self._row_sums = np.zeros((mask.shape[0], mask.shape[1] + 1), np.int32)
        np.cumsum(mask, axis=1, dtype=np.int32, out=self._row_sums[:, 1:])

    def compute_area(self, geometry: shapely.Geometry) -> float:
        """Return the area in square pixels.

        >>> MaskIntegral(np.array([[True, False]]), 10).compute_area(shapely.box(5, 0, 20, 10))
        50.0
        """
        cell_count = _integrate_edges(_extract_edges(geometry) / self._scale, self._row_sums)
        return round(cell_count, 7) * self._scale**2 + 0.0  # A polygon on glass gives exactly 0, and not -0.0.


@compile_kernel
def _integrate_edges(edges: np.ndarray, row_sums: np.ndarray) -> float:
    """By Green's theorem the area is the line integral of F dy, where F is the mask's integral along x.

    F is linear within a cell, so each edge is split at the cell borders and evaluated at the midpoints.
    """
    area = 0.0
    for edge in range(len(edges)):
        x0, y0 = edges[edge, 0], edges[edge, 1]
        dx, dy = edges[edge, 2] - x0, edges[edge, 3] - y0
        if dy == 0:
            continue
        border_x = np.floor(x0) + 1 if dx > 0 else np.ceil(x0) - 1
        border_y = np.floor(y0) + 1 if dy > 0 else np.ceil(y0) - 1
        start = 0.0
        while start < 1:
            stop_x = (border_x - x0) / dx if dx else 1.0
            stop_y = (border_y - y0) / dy
            stop = min(stop_x, stop_y, 1.0)
            x, y = x0 + dx * (start + stop) / 2, y0 + dy * (start + stop) / 2
            row = min(max(int(y), 0), row_sums.shape[0] - 1)
            column = min(max(int(x), 0), row_sums.shape[1] - 2)
            cell_value = row_sums[row, column + 1] - row_sums[row, column]
            area += (row_sums[row, column] + cell_value * (x - column)) * dy * (stop - start)
            if stop == stop_x:
                border_x += 1 if dx > 0 else -1
            if stop == stop_y:
                border_y += 1 if dy > 0 else -1
            start = stop
    return area
