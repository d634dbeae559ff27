"""The overlaps between true and predicted nuclei."""

from typing import NamedTuple

import numpy as np

from nucensus.label_maps import compute_majority_classes, find_run_starts

MATCH_IOU_THRESHOLD = 0.5


class LabelRuns(NamedTuple):
    """Two label maps, run-length encoded together. ``true`` and ``predicted`` are (runs, 2): instance id, class id."""

    true: np.ndarray
    predicted: np.ndarray
    lengths: np.ndarray


class InstanceTable(NamedTuple):
    """The area and the class id of each nucleus of a map, in ascending order of instance id."""

    areas: np.ndarray
    class_ids: np.ndarray


class Overlaps(NamedTuple):
    """Every pair of a true and a predicted nucleus that intersect. The indices are rows of the two tables."""

    true: InstanceTable
    predicted: InstanceTable
    true_indices: np.ndarray
    predicted_indices: np.ndarray
    intersections: np.ndarray
    unions: np.ndarray

    @property
    def ious(self) -> np.ndarray:
        return self.intersections / self.unions

    @property
    def is_match(self) -> np.ndarray:
        return self.ious > MATCH_IOU_THRESHOLD


def encode_runs(y_true: np.ndarray, y_pred: np.ndarray) -> LabelRuns:
    """Run-length encode two (H, W, 2) label maps, without the runs that are background in both."""
    starts, lengths = find_run_starts(y_true.reshape(-1), y_pred.reshape(-1))
    true_runs = y_true.reshape(-1, 2).take(starts, axis=0).astype(np.int64)
    predicted_runs = y_pred.reshape(-1, 2).take(starts, axis=0).astype(np.int64)
    foreground = (true_runs[:, 0] > 0) | (predicted_runs[:, 0] > 0)
    return LabelRuns(true_runs[foreground], predicted_runs[foreground], lengths[foreground])


def compute_overlaps(runs: LabelRuns, *, by_class: bool) -> Overlaps:
    """Return the overlaps. With ``by_class``, both maps are masked by class, so only pixels of one class intersect."""
    true_table, true_rows = _tabulate_instances(runs.true, runs.lengths, by_class)
    predicted_table, predicted_rows = _tabulate_instances(runs.predicted, runs.lengths, by_class)
    intersects = (true_rows >= 0) & (predicted_rows >= 0)
    if by_class:
        intersects &= runs.true[:, 1] == runs.predicted[:, 1]
    stride = max(1, len(predicted_table.areas))
    run_keys = true_rows[intersects] * stride + predicted_rows[intersects]
    pair_keys, pair_indices = np.unique(run_keys, return_inverse=True)
    true_indices, predicted_indices = np.divmod(pair_keys, stride)
    intersections = np.bincount(pair_indices, runs.lengths[intersects])
    unions = true_table.areas[true_indices] + predicted_table.areas[predicted_indices] - intersections
    return Overlaps(true_table, predicted_table, true_indices, predicted_indices, intersections, unions)


def _tabulate_instances(labels: np.ndarray, lengths: np.ndarray, by_class: bool) -> tuple[InstanceTable, np.ndarray]:
    """Return the nuclei of one map's runs, and each run's row in that table, or -1 for background."""
    instance_ids, class_ids = labels.T
    foreground = (instance_ids > 0) & (class_ids > 0) if by_class else instance_ids > 0
    keys = instance_ids * (class_ids.max(initial=0) + 1) + class_ids if by_class else instance_ids
    instance_indices = np.unique(keys[foreground], return_inverse=True)[1]
    run_rows = np.full(len(labels), -1)
    run_rows[foreground] = instance_indices
    areas = np.bincount(instance_indices, lengths[foreground])
    majority_classes = compute_majority_classes(instance_indices, class_ids[foreground], lengths[foreground])
    return InstanceTable(areas, majority_classes), run_rows
