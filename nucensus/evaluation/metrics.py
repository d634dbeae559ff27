"""The statistics of pairs of label maps, and the CoNIC metrics that follow from them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from nucensus import conic
from nucensus.evaluation import score_terms
from nucensus.evaluation.matching import Overlaps, compute_overlaps, encode_runs

METRIC_TITLES = {"pq": "PQ", "mpq": "mPQ", "mpq_plus": "mPQ+", "r2": "R²"}
"""The metrics of ``compute_scores``."""

OVERALL_TITLES = METRIC_TITLES | {
    "dq": "DQ",
    "sq": "SQ",
    "aji": "AJI",
    "dice": "Dice",
    "detection_f1": "detection F1",
    "class_f1": "class F1",
}
CLASS_TITLES = {"pq_plus": "PQ+", "pq": "patch PQ", "r2": "R²", "f1": "F1"}


class MatchStatistics(NamedTuple):
    """What each of N patches with C classes contributes to the metrics.

    Attributes
    ----------
    binary, by_class : ndarray
        (N, 4) and (N, C, 4): true positives, false positives, false negatives and the sum of the matches' IoU.
    confusion : ndarray
        (N, 1 + C, 1 + C), with the true class as the row. Index 0 stands for no match.
    split_merged : ndarray
        (N, 2): true nuclei that contain several predictions, and predictions that contain several true nuclei.
    counts : ndarray
        (N, 2, C): the true and the predicted counts.
    areas : ndarray
        (N, 4): the numerator and the denominator of AJI, then those of Dice, in pixels.
    """

    binary: np.ndarray
    by_class: np.ndarray
    confusion: np.ndarray
    split_merged: np.ndarray
    counts: np.ndarray
    areas: np.ndarray

    def select(self, indices: np.ndarray) -> "MatchStatistics":
        return MatchStatistics(*(field[indices] for field in self))

    def compute_terms(self, class_count: int | None = None) -> score_terms.ScoreTerms:
        """Return the additive terms of every metric, over the first ``class_count`` classes."""
        outline_terms = score_terms.compute_outline_terms(self.binary, self.by_class[:, :class_count], self.areas)
        return outline_terms | score_terms.compute_count_terms(self.counts[..., :class_count])


def match_instances(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], class_count: int = len(conic.CLASSES)
) -> MatchStatistics:
    """Compare each (true, predicted) pair of (H, W, 2) instance and class maps. A match has IoU > 0.5."""
    patch_statistics = [_match_patch(y_true, y_pred, class_count) for y_true, y_pred in pairs]
    return MatchStatistics(*map(np.array, zip(*patch_statistics, strict=True)))


def _match_patch(y_true: np.ndarray, y_pred: np.ndarray, class_count: int) -> MatchStatistics:
    runs = encode_runs(y_true, y_pred)
    overlaps = compute_overlaps(runs, by_class=False)
    return MatchStatistics(
        binary=_count_outcomes(overlaps, class_count).sum(0),
        by_class=_count_outcomes(compute_overlaps(runs, by_class=True), class_count)[1:],
        confusion=_compute_confusion(overlaps, class_count),
        split_merged=_count_splits_and_merges(overlaps),
        counts=np.array([conic.count_central_nuclei(labels, class_count) for labels in (y_true, y_pred)]),
        areas=_compute_overlap_areas(overlaps),
    )


def _count_outcomes(overlaps: Overlaps, class_count: int) -> np.ndarray:
    """Return (1 + class_count, 4) true positives, false positives, false negatives and summed IoU."""
    is_match, row_count = overlaps.is_match, class_count + 1
    matched_classes = overlaps.true.class_ids[overlaps.true_indices[is_match]]
    tp = np.bincount(matched_classes, minlength=row_count)
    fp = np.bincount(overlaps.predicted.class_ids, minlength=row_count) - tp
    fn = np.bincount(overlaps.true.class_ids, minlength=row_count) - tp
    return np.column_stack([tp, fp, fn, np.bincount(matched_classes, overlaps.ious[is_match], row_count)])


def _compute_confusion(overlaps: Overlaps, class_count: int) -> np.ndarray:
    is_match, size = overlaps.is_match, class_count + 1
    rows = overlaps.true.class_ids[overlaps.true_indices[is_match]]
    columns = overlaps.predicted.class_ids[overlaps.predicted_indices[is_match]]
    confusion = np.bincount(rows * size + columns, minlength=size * size).reshape(size, size)
    confusion[:, 0] += np.bincount(overlaps.true.class_ids, minlength=size) - confusion.sum(1)
    confusion[0] += np.bincount(overlaps.predicted.class_ids, minlength=size) - confusion.sum(0)
    confusion[0, 0] = 0
    return confusion


def _count_splits_and_merges(overlaps: Overlaps) -> np.ndarray:
    """A nucleus contains another if it covers more than half of the other's area."""
    contains_predicted = overlaps.intersections > overlaps.predicted.areas[overlaps.predicted_indices] / 2
    contains_true = overlaps.intersections > overlaps.true.areas[overlaps.true_indices] / 2
    split_count = np.count_nonzero(np.bincount(overlaps.true_indices[contains_predicted]) > 1)
    merged_count = np.count_nonzero(np.bincount(overlaps.predicted_indices[contains_true]) > 1)
    return np.array([split_count, merged_count])


def _compute_overlap_areas(overlaps: Overlaps) -> np.ndarray:
    """AJI pairs each true nucleus with the prediction of highest IoU, and adds all unpaired nuclei to the union."""
    order = np.lexsort((-overlaps.ious, overlaps.true_indices))
    best_pairs = order[np.unique(overlaps.true_indices[order], return_index=True)[1]]
    unpaired_true_area = np.delete(overlaps.true.areas, overlaps.true_indices[best_pairs]).sum()
    unpaired_predicted_area = np.delete(overlaps.predicted.areas, overlaps.predicted_indices[best_pairs]).sum()
    aji_intersection = overlaps.intersections[best_pairs].sum()
    aji_union = overlaps.unions[best_pairs].sum() + unpaired_true_area + unpaired_predicted_area
    total_area = overlaps.true.areas.sum() + overlaps.predicted.areas.sum()
    return np.array([aji_intersection, aji_union, 2 * overlaps.intersections.sum(), total_area], float)


def compute_class_scores(statistics: MatchStatistics) -> dict[str, np.ndarray]:
    """Return ``pq_plus``, ``pq`` and ``r2`` of each class."""
    return score_terms.reduce_terms(score_terms.sum_terms(statistics.compute_terms())).by_class


def compute_scores(statistics: MatchStatistics) -> dict[str, float]:
    """Return ``pq``, ``mpq``, ``mpq_plus`` and ``r2``."""
    scores = score_terms.reduce_terms(score_terms.sum_terms(statistics.compute_terms())).overall
    return {key: float(scores[key]) for key in METRIC_TITLES}


def format_scores(scores: Mapping[str, float]) -> str:
    """Return the scores on one line.

    >>> format_scores({"pq": 0.6, "r2": 0.85})
    'PQ 0.6000  R² 0.8500'
    """
    return "  ".join(f"{OVERALL_TITLES.get(key, key)} {value:.4f}" for key, value in scores.items())
