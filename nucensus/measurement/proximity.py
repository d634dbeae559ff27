"""Per-nucleus measurements of the neighborhood. Coordinates are in µm, and neighbors share a fragment."""

from typing import NamedTuple

import numpy as np

from nucensus.compilation import compile_kernel

NEAR_EPITHELIUM_RADIUS_UM = 50.0
MAX_EPITHELIUM_GAP_UM = 30.0
"""The longest side of an enclosing triangle, and the longest link between two nuclei of the stroma."""
MAX_LAYER_GAP_UM = 15.0
"""The largest distance between two epithelial nuclei of one layer that have another nucleus between them."""
DISTANCE_TOLERANCE_UM = 1e-6
"""Added to each radius, so that rounding never excludes a point at exactly that distance."""
_MAX_BETWEEN_COSINE = -(0.5**0.5)  # 135 degrees


class _BandIndex(NamedTuple):
    """Points sorted by horizontal band, then by x. Band b is ``starts[b]:starts[b + 1]``; the outer two are empty."""

    x: np.ndarray
    y: np.ndarray
    fragment_ids: np.ndarray
    bands: np.ndarray
    starts: np.ndarray
    radius: float


def _build_band_index(
    x: np.ndarray, y: np.ndarray, fragment_ids: np.ndarray, radius: float
) -> tuple[_BandIndex, np.ndarray]:
    """Return the index for searches within ``radius``, and the permutation that sorts the points into it."""
    radius += DISTANCE_TOLERANCE_UM
    bands = ((y - y.min(initial=0)) / radius).astype(np.int64) + 1
    order = np.argsort(bands * (x.max(initial=0) - x.min(initial=0) + 1) + x)
    bands = bands[order]
    starts = np.searchsorted(bands, np.arange(bands.max(initial=0) + 3))
    return _BandIndex(x[order], y[order], fragment_ids[order].astype(np.int32), bands, starts, radius), order


@compile_kernel
def _find_neighbors(index: _BandIndex, point: int, neighbors: np.ndarray) -> int:
    """Write the indices of the neighbors of ``point`` to ``neighbors``, and return their number."""
    x, y, fragment_ids, bands, starts, radius = index
    center_x, center_y, fragment_id = x[point], y[point], fragment_ids[point]
    neighbor_count = 0
    for band in range(bands[point] - 1, bands[point] + 2):
        low, high = starts[band], starts[band + 1]
        while low < high:
            middle = (low + high) >> 1
            if x[middle] < center_x - radius:
                low = middle + 1
            else:
                high = middle
        for other in range(low, starts[band + 1]):
            dx, dy = x[other] - center_x, y[other] - center_y
            if dx > radius:
                break
            neighbors[neighbor_count] = other
            is_near = dx * dx + dy * dy <= radius * radius
            neighbor_count += is_near & (fragment_ids[other] == fragment_id) & (other != point)
    return neighbor_count


def count_neighbors(
    x: np.ndarray, y: np.ndarray, fragment_ids: np.ndarray, class_indices: np.ndarray, class_count: int, radius: float
) -> np.ndarray:
    """Return the int32 (n, class_count) numbers of other nuclei within ``radius`` of each nucleus, by class."""
    index, order = _build_band_index(x, y, fragment_ids, radius)
    return _count_neighbors(index, order, class_indices[order].astype(np.int32), class_count)


@compile_kernel
def _count_neighbors(index: _BandIndex, order: np.ndarray, class_indices: np.ndarray, class_count: int) -> np.ndarray:
    counts = np.zeros((len(order), class_count), np.int32)
    neighbors = np.empty(len(order), np.int64)
    for point, row in enumerate(order):
        for rank in range(_find_neighbors(index, point, neighbors)):
            counts[row, class_indices[neighbors[rank]]] += 1
    return counts


def compute_intraepithelial_mask(
    x: np.ndarray, y: np.ndarray, fragment_ids: np.ndarray, is_epithelial: np.ndarray
) -> np.ndarray:
    """Return whether each nucleus is inside the epithelium, as the epithelial centroids delineate it.

    An epithelial nucleus is inside. Another nucleus is inside in either of two cases:

    - It lies between two epithelial nuclei at most ``MAX_LAYER_GAP_UM`` apart, at an angle of 135° or more.
    - It lies in a triangle of epithelial nuclei with sides up to ``MAX_EPITHELIUM_GAP_UM``, and so does every nucleus
      to which a chain of links connects it. A link joins two non-epithelial nuclei up to that distance apart whose
      diametral circle contains no epithelial nucleus. The links exclude the thin stroma between adjacent glands.
    """
    index, order = _build_band_index(x, y, fragment_ids, MAX_EPITHELIUM_GAP_UM)
    is_inside = np.empty(len(x), bool)
    is_inside[order] = _classify_intraepithelial(index, is_epithelial[order])
    return is_inside


@compile_kernel
def _classify_intraepithelial(index: _BandIndex, is_epithelial: np.ndarray) -> np.ndarray:
    x, y, stroma_node = index.x, index.y, len(is_epithelial)
    parents = np.arange(len(x) + 1)  # A disjoint-set forest of the nuclei and of one node for the stroma.
    neighbors = np.empty(len(x), np.int64)
    offsets = np.empty((len(x), 2))  # From the current nucleus to each epithelial neighbor.
    is_inside = is_epithelial.copy()
    for point in range(len(x)):
        if is_epithelial[point]:
            continue
        neighbor_count, offset_count = _find_neighbors(index, point, neighbors), 0
        for other in neighbors[:neighbor_count]:
            if is_epithelial[other]:
                offsets[offset_count, 0], offsets[offset_count, 1] = x[other] - x[point], y[other] - y[point]
                offset_count += 1
        is_inside[point] = _is_between_pair(offsets[:offset_count])
        if not _is_in_triangle(offsets[:offset_count], index.radius):
            parents[_find_root(parents, point)] = _find_root(parents, stroma_node)
            continue
        for other in neighbors[:neighbor_count]:
            if is_epithelial[other]:
                continue
            link_x, link_y = x[other] - x[point], y[other] - y[point]
            for rank in range(offset_count):
                offset_x, offset_y = offsets[rank, 0], offsets[rank, 1]
                if offset_x * (offset_x - link_x) + offset_y * (offset_y - link_y) <= 0:
                    break
            else:
                parents[_find_root(parents, point)] = _find_root(parents, other)
    for point in range(len(x)):
        is_inside[point] |= _find_root(parents, point) != _find_root(parents, stroma_node)
    return is_inside


@compile_kernel
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compile_kernel
def _is_between_pair(offsets: np.ndarray) -> bool:
    max_squared_gap = (MAX_LAYER_GAP_UM + DISTANCE_TOLERANCE_UM) ** 2
    for first in range(len(offsets)):
        ax, ay = offsets[first, 0], offsets[first, 1]
        if ax * ax + ay * ay > max_squared_gap:
            continue
        for second in range(first):
            bx, by = offsets[second, 0], offsets[second, 1]
            if (ax - bx) ** 2 + (ay - by) ** 2 <= max_squared_gap:
                length_product = np.sqrt((ax * ax + ay * ay) * (bx * bx + by * by))
                if ax * bx + ay * by <= _MAX_BETWEEN_COSINE * length_product:
                    return True
    return False


@compile_kernel
def _is_in_triangle(offsets: np.ndarray, max_side: float) -> bool:
    """Return whether the origin lies in a triangle of ``offsets`` with a non-zero area and sides up to ``max_side``."""
    max_squared_side = max_side * max_side
    for first in range(len(offsets)):
        ax, ay = offsets[first, 0], offsets[first, 1]
        for second in range(first):
            bx, by = offsets[second, 0], offsets[second, 1]
            cross_ab = ax * by - ay * bx
            if cross_ab < 0 or (ax - bx) ** 2 + (ay - by) ** 2 > max_squared_side:
                continue
            for third in range(first):
                cx, cy = offsets[third, 0], offsets[third, 1]
                cross_bc, cross_ca = bx * cy - by * cx, cx * ay - cy * ax
                if cross_bc >= 0 and cross_ca >= 0 and cross_ab + cross_bc + cross_ca > 0:
                    longest_side = max((bx - cx) ** 2 + (by - cy) ** 2, (cx - ax) ** 2 + (cy - ay) ** 2)
                    if longest_side <= max_squared_side:
                        return True
    return False
