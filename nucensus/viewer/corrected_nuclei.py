"""An immutable snapshot of a result's nuclei with its corrections, and the viewer's queries on it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
import shapely

from nucensus.results.corrections import Corrections, match_points
from nucensus.viewer.nuclei_files import StoredNuclei

MAX_NUCLEUS_RADIUS_UM = 40

type Box = tuple[float, float, float, float]
"""(x_min, y_min, x_max, y_max) in the input's pixels."""


class State(IntEnum):
    """The effect of the corrections on a nucleus. ``STATES`` in ``nuclei-drawing.js`` has the same order."""

    PREDICTED = 0
    CONFIRMED = 1
    RECLASSIFIED = 2
    ADDED = 3
    DELETED = 4


class CorrectedNuclei:
    """The model's nuclei followed by the added ones. Deleted nuclei remain, so that the user can restore them.

    Attributes
    ----------
    class_names : list of str
        The model's classes, then the user's.
    x, y, classes, states : numpy.ndarray
        The centroid, the index into ``class_names`` and the ``State`` of each row.
    """

    def __init__(self, stored: StoredNuclei, corrections: Corrections, mpp: float, patch: int) -> None:
        self.stored, self.corrections, self.mpp = stored, corrections, mpp
        table = stored.table
        self.class_names = corrections.extend_class_names(list(table["class"].cat.categories))
        points = corrections.points[corrections.points["patch"] == patch]
        rows = _match_nearby_rows(table, points, mpp)
        is_deletion = (points["action"] == "delete").to_numpy()
        is_addition = (rows < 0) & ~is_deletion
        rows[is_addition] = len(table) + np.arange(is_addition.sum())

        self.x, self.y = (np.append(table[axis].to_numpy(), points[axis].to_numpy()[is_addition]) for axis in "xy")
        self.classes = np.zeros(len(self.x), np.int16)
        self.classes[: len(table)] = table["class"].cat.codes.to_numpy()
        self.states = np.zeros(len(self.x), np.int8)
        labeled_rows = rows[~is_deletion]
        assigned = pd.Index(self.class_names).get_indexer(pd.Index(points["class"][~is_deletion]))
        self.states[labeled_rows] = np.where(
            self.classes[labeled_rows] == assigned, State.CONFIRMED, State.RECLASSIFIED
        )
        self.classes[labeled_rows] = assigned
        self.states[rows[is_addition]] = State.ADDED
        self.states[rows[is_deletion & (rows >= 0)]] = State.DELETED
        self._stored_positions = dict(zip(rows.tolist(), zip(points["x"], points["y"], strict=True), strict=True))

    def get_edit_position(self, row: int) -> tuple[float, float]:
        """Return the position for a new edit of ``row``: that of its earlier correction, which the edit replaces."""
        return self._stored_positions.get(row) or (float(self.x[row]), float(self.y[row]))

    def count_classes(self) -> list[int]:
        return np.bincount(self.classes[self.states != State.DELETED], minlength=len(self.class_names)).tolist()

    def count_states(self) -> dict[str, int]:
        counts = np.bincount(self.states[self.states > 0], minlength=len(State))
        return {state.name.lower(): int(counts[state]) for state in State if state}

    def compute_visibility(self, hidden_classes: Sequence[int], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return whether each of ``rows`` is neither deleted nor of a class index in ``hidden_classes``."""
        is_shown = ~np.isin(np.arange(len(self.class_names)), hidden_classes)
        return is_shown[self.classes[rows]] & (self.states[rows] != State.DELETED)

    def find_in_box(self, box: Box) -> np.ndarray:
        """Return the rows whose centroids are in ``box``."""
        x_min, y_min, x_max, y_max = box
        rows = np.flatnonzero((self.y >= y_min) & (self.y <= y_max))
        x = self.x[rows]
        return rows[(x >= x_min) & (x <= x_max)]

    def find_at_position(self, x: float, y: float) -> int | None:
        """Return the row whose centroid is nearest to (x, y), if it is within a pixel."""
        rows = self.find_in_box((x - 1, y - 1, x + 1, y + 1))
        return int(rows[np.hypot(self.x[rows] - x, self.y[rows] - y).argmin()]) if len(rows) else None

    def find_in_polygon(self, vertices: Sequence[tuple[float, float]], hidden_classes: Sequence[int]) -> np.ndarray:
        """Return the visible rows whose centroids are inside the ring ``vertices``, which may cross itself."""
        area = shapely.make_valid(shapely.Polygon(vertices), method="structure")
        rows = self.find_in_box(area.bounds)
        rows = rows[self.compute_visibility(hidden_classes, rows)]
        shapely.prepare(area)
        return rows[shapely.contains_xy(area, self.x[rows], self.y[rows])]

    def find_least_confident(self, hidden_classes: Sequence[int], skipped_count: int) -> int | None:
        """Return the visible, uncorrected row that follows ``skipped_count`` others by ascending confidence."""
        confidence = self.stored.table["confidence"].to_numpy()
        is_candidate = self.compute_visibility(hidden_classes) & (self.states == State.PREDICTED)
        rows = np.flatnonzero(is_candidate[: len(confidence)] & ~np.isnan(confidence))
        if skipped_count >= len(rows):
            return None
        rows = rows[confidence[rows] <= np.partition(confidence[rows], skipped_count)[skipped_count]]
        return int(rows[np.argsort(confidence[rows], kind="stable")[skipped_count]])

    def describe_nucleus(self, row: int) -> dict[str, Any]:
        """Return what the page shows for a selected nucleus. An added one has no model output."""
        description = {
            "x": self.x[row].item(),
            "y": self.y[row].item(),
            "class_index": self.classes[row].item(),
            "state": State(self.states[row]).name.lower(),
        }
        if row >= len(self.stored.table):
            return description | {"features": {}}
        return description | {
            "id": int(self.stored.table["id"].iloc[row]),
            "predicted_class": self.stored.table["class"].iloc[row],
            "features": self.stored.read_features(row),
            "outline": self.stored.read_outlines(np.array([row]))[1].tolist(),
        }

    def encode_box(self, box: Box, *, outlines: bool) -> bytes:
        """Return every nucleus that may overlap ``box``, as the float32 values that ``decodeNuclei`` reads.

        They are n and p, the numbers of nuclei and of predicted ones, which come first; n values each of x, y, class
        and state; p values each of confidence and area; and, with ``outlines``, p vertex counts and all the (x, y)
        vertices. Positions are relative to the box's corner, which keeps them precise on a large slide.
        """
        margin = MAX_NUCLEUS_RADIUS_UM / self.mpp
        rows = self.find_in_box((box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin))
        predicted_rows = rows[rows < len(self.stored.table)]
        columns = [
            np.array([len(rows), len(predicted_rows)]),
            *(self.x[rows] - box[0], self.y[rows] - box[1], self.classes[rows], self.states[rows]),
            *(self.stored.table[name].to_numpy()[predicted_rows] for name in ("confidence", "area_um2")),
        ]
        if outlines:
            vertex_counts, vertices = self.stored.read_outlines(predicted_rows)
            columns += [vertex_counts, (vertices - box[:2]).ravel()]
        return np.concatenate(columns, dtype="<f4").tobytes()


def _match_nearby_rows(table: pd.DataFrame, points: pd.DataFrame, mpp: float) -> np.ndarray:
    """Return ``match_points(table, points, mpp)`` without a spatial index of the nuclei far from every point."""
    if not len(points):
        return np.zeros(0, int)
    # The grid wraps around, which only adds candidates.
    grid_size = 1024
    cell_size = MAX_NUCLEUS_RADIUS_UM / mpp

    def compute_cells(frame: pd.DataFrame) -> list[np.ndarray]:
        return [(frame[axis].to_numpy() / cell_size).astype(np.int32) & (grid_size - 1) for axis in "yx"]

    is_near = np.zeros((grid_size, grid_size), bool)
    cell_rows, cell_columns = compute_cells(points)
    for row_offset, column_offset in np.ndindex(3, 3):
        is_near[(cell_rows + row_offset - 1) % grid_size, (cell_columns + column_offset - 1) % grid_size] = True
    candidates = np.flatnonzero(is_near[*compute_cells(table)])
    return np.append(candidates, -1)[match_points(table.iloc[candidates], points, mpp)]
