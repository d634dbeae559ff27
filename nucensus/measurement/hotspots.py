"""The high-power field with the most nuclei."""

import math
from typing import NamedTuple

import numpy as np

from nucensus.compilation import compile_kernel
from nucensus.measurement.measurement_files import HOTSPOT_DIAMETER_UM
from nucensus.measurement.proximity import DISTANCE_TOLERANCE_UM

GRID_SPACING_UM = 25.0
_RADIUS_CELLS = (HOTSPOT_DIAMETER_UM / 2 + DISTANCE_TOLERANCE_UM) / GRID_SPACING_UM


class Hotspot(NamedTuple):
    """The center is NaN if ``nucleus_count`` is 0."""

    nucleus_count: int
    x: float
    y: float


def find_hotspot(x: np.ndarray, y: np.ndarray) -> Hotspot:
    """Return the circle with the most of the points (x, y), in µm, among those centered on multiples of 25 µm.

    Of several such centers, the one nearest to their mean is returned.

    >>> find_hotspot(np.array([500.0, 1000, 4000]), np.array([300.0, 300, 300]))
    Hotspot(nucleus_count=2, x=750.0, y=300.0)
    """
    if not len(x):
        return Hotspot(0, math.nan, math.nan)
    x, y = x / GRID_SPACING_UM, y / GRID_SPACING_UM
    padding = math.ceil(_RADIUS_CELLS) + 2
    left, top = math.floor(x.min()) - padding, math.floor(y.min()) - padding
    counts = np.zeros((math.ceil(y.max()) - top + padding, math.ceil(x.max()) - left + padding), np.int32)
    _add_discs(counts, x - left, y - top)
    max_count = int(counts.max())
    rows, columns = np.divmod(np.flatnonzero(counts == max_count), counts.shape[1])
    index = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
    return Hotspot(max_count, int(columns[index] + left) * GRID_SPACING_UM, int(rows[index] + top) * GRID_SPACING_UM)


@compile_kernel
def _add_discs(counts: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Add 1 to each grid node within the radius of each point, by a difference array along each row."""
    for point in range(len(x)):
        for row in range(math.ceil(y[point] - _RADIUS_CELLS), math.floor(y[point] + _RADIUS_CELLS) + 1):
            half_chord = math.sqrt(max(_RADIUS_CELLS**2 - (row - y[point]) ** 2, 0.0))
            counts[row, math.ceil(x[point] - half_chord)] += 1
            counts[row, math.floor(x[point] + half_chord) + 1] -= 1
    for row in range(counts.shape[0]):
        for column in range(1, counts.shape[1]):
            counts[row, column] += counts[row, column - 1]
