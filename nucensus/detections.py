"""The nuclei of one tile, and the columns of the per-nucleus table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FEATURE_DECIMALS = {"confidence": 3, "x": 2, "y": 2, "area_um2": 2, "eccentricity": 3, "haematoxylin": 3}
"""The columns of ``TileDetections.features``, with the number of decimals to which each is rounded."""

SHAPE_DECIMALS = {"perimeter_um": 2, "major_axis_um": 2, "minor_axis_um": 2, "solidity": 3, "orientation_deg": 1}
"""The columns of ``TileDetections.shapes``. Results of format version 1 lack them."""

PROBABILITY_DECIMALS = 3
COORDINATE_DECIMALS = 2


def get_probability_columns(class_names: Sequence[str]) -> list[str]:
    """Return the name of each class's probability column."""
    return [f"probability_{class_name}" for class_name in class_names]


def get_column_decimals(class_names: Sequence[str]) -> dict[str, int]:
    """Return the columns that follow ``id`` and ``class``, in order, with their decimals. An integer column has 0.

    >>> list(get_column_decimals(["tumor"]).items())[-2:]
    [('fragment_id', 0), ('probability_tumor', 3)]
    """
    probability_decimals = dict.fromkeys(get_probability_columns(class_names), PROBABILITY_DECIMALS)
    return FEATURE_DECIMALS | SHAPE_DECIMALS | {"fragment_id": 0} | probability_decimals


class Outlines(NamedTuple):
    """The outline of nucleus ``ids[i]`` is the closed ring ``corners[offsets[i]:offsets[i + 1]]`` of (x, y)."""

    ids: np.ndarray
    corners: np.ndarray
    offsets: np.ndarray


class TileDetections(NamedTuple):
    """The n nuclei whose centroids lie in one tile, in the input's pixels.

    Attributes
    ----------
    row : int
        The tile's row in the tile grid.
    y, x : int
        The origin of ``instances``, at the model's scale.
    classes : (n,) ndarray
        Class ids, from 1.
    features, shapes : (n, columns) ndarray
        The columns of ``FEATURE_DECIMALS`` and of ``SHAPE_DECIMALS``.
    corners, offsets : ndarray
        Outline i is the closed ring of (x, y) vertices ``corners[offsets[i]:offsets[i + 1]]``.
    instances : ndarray or None
        A label map with ids 1..n at the model's scale; None for a slide.
    probabilities : (n, class_count) ndarray
        The class probabilities of each nucleus, which sum to 1.
    fragment_ids : (n,) ndarray
        The tissue fragment of each nucleus.
    """

    row: int
    y: int = 0
    x: int = 0
    classes: np.ndarray = np.zeros(0, np.int64)
    features: np.ndarray = np.zeros((0, len(FEATURE_DECIMALS)))
    corners: np.ndarray = np.zeros((0, 2), np.int32)
    offsets: np.ndarray = np.zeros(1, np.int64)
    instances: np.ndarray | None = None
    shapes: np.ndarray = np.zeros((0, len(SHAPE_DECIMALS)))
    probabilities: np.ndarray = np.zeros((0, 0))
    fragment_ids: np.ndarray = np.zeros(0, np.int32)

    def stack_columns(self) -> np.ndarray:
        """Return the float64 (n, columns) values of ``get_column_decimals``."""
        return np.column_stack([self.features, self.shapes, self.fragment_ids, self.probabilities])
