"""Every metric as a function of sums over samples, where a sample is a patch or an image.

The score of a cohort, of one sample or of a bootstrap resample is then a weighted sum of the same terms.
"""

from typing import NamedTuple

import numpy as np

from nucensus.evaluation.point_matching import compute_f1

type ScoreTerms = dict[str, np.ndarray]
"""Arrays whose first axis is the sample."""

_EPSILON = 1e-6  # As in the challenge's scoring script.


class Scores(NamedTuple):
    """Scores by metric. Those of ``by_class`` have the class as an extra last axis."""

    overall: dict[str, np.ndarray]
    by_class: dict[str, np.ndarray]


def compute_quality_factors(outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return DQ and SQ of (..., 4) true positives, false positives, false negatives and summed IoU."""
    tp, fp, fn, iou_sum = np.moveaxis(outcomes, -1, 0)
    return tp / (tp + fp / 2 + fn / 2 + _EPSILON), iou_sum / (tp + _EPSILON)


def compute_panoptic_quality(outcomes: np.ndarray) -> np.ndarray:
    """Return DQ x SQ.

    >>> compute_panoptic_quality(np.array([3, 1, 1, 2.4])).round(4)
    np.float64(0.6)
    """
    detection_quality, segmentation_quality = compute_quality_factors(outcomes)
    return detection_quality * segmentation_quality


def compute_outline_terms(binary: np.ndarray, by_class: np.ndarray, areas: np.ndarray) -> ScoreTerms:
    """Return the terms of the metrics of outlines, from those fields of ``MatchStatistics``."""
    detection_quality, segmentation_quality = compute_quality_factors(binary)
    class_pq = compute_panoptic_quality(by_class)
    is_class_present = by_class[..., 0] + by_class[..., 2] > 0
    return {
        "has_outlines": np.ones(len(binary)),
        "pq": detection_quality * segmentation_quality,
        "dq": detection_quality,
        "sq": segmentation_quality,
        "has_nuclei": areas[:, 3] > 0,
        "aji": _divide(areas[:, 0], areas[:, 1]),
        "dice": _divide(areas[:, 2], areas[:, 3]),
        "has_classes": is_class_present.any(1),
        "mpq": _divide(class_pq.sum(1), is_class_present.sum(1)),
        "is_class_present": is_class_present,
        "class_pq": class_pq,
        "class_outcomes": by_class,
    }


def compute_count_terms(counts: np.ndarray) -> ScoreTerms:
    """Return the terms of R², from (N, 2, C) true and predicted counts."""
    true_counts, predicted_counts = np.moveaxis(counts.astype(float), 1, 0)
    return {
        "has_counts": np.ones(len(counts)),
        "true_count": true_counts,
        "predicted_count": predicted_counts,
        "squared_true_count": true_counts**2,
        "squared_error": (true_counts - predicted_counts) ** 2,
    }


def sum_terms(terms: ScoreTerms, weights: np.ndarray | None = None) -> ScoreTerms:
    """Sum over the samples. With (..., N) ``weights``, the sums are weighted and have the leading axes (...)."""
    if weights is None:
        return {key: term.sum(0) for key, term in terms.items()}
    return {key: np.tensordot(weights.astype(float), term.astype(float), 1) for key, term in terms.items()}


def reduce_terms(sums: ScoreTerms) -> Scores:
    """Return every score whose terms are in ``sums``. Leading axes are preserved."""
    overall, by_class = {}, {}
    if "pq" in sums:
        overall["pq"] = _divide(sums["pq"], sums["has_outlines"])
    if "class_outcomes" in sums:
        by_class["pq_plus"] = compute_panoptic_quality(sums["class_outcomes"])
        by_class["pq"] = _divide(sums["class_pq"], sums["is_class_present"])
        overall["mpq"] = _divide(sums["mpq"], sums["has_classes"])
        overall["mpq_plus"] = by_class["pq_plus"].mean(-1)
    if "squared_error" in sums:
        by_class["r2"] = _compute_r2(sums)
        overall["r2"] = by_class["r2"].mean(-1)
    if "pq" in sums:
        overall |= {key: _divide(sums[key], sums["has_outlines"]) for key in ("dq", "sq")}
        overall |= {key: _divide(sums[key], sums["has_nuclei"]) for key in ("aji", "dice")}
    if "point_outcomes" in sums:
        overall["detection_f1"] = compute_f1(sums["point_outcomes"])
    if "class_point_outcomes" in sums:
        by_class["f1"] = compute_f1(sums["class_point_outcomes"])
        overall["class_f1"] = by_class["f1"].mean(-1)
    return Scores(overall, by_class)


def _compute_r2(sums: ScoreTerms) -> np.ndarray:
    """As in scikit-learn, a class whose true count is constant scores 1 without any error, otherwise 0."""
    sample_count = np.asarray(sums["has_counts"])[..., None]
    total_variation = sums["squared_true_count"] - _divide(sums["true_count"] ** 2, sample_count)
    is_constant = total_variation <= 1e-12 * sums["squared_true_count"]
    return np.where(is_constant, sums["squared_error"] == 0, 1 - _divide(sums["squared_error"], total_variation))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient. Where ``denominator`` is 0 so is ``numerator``, and the result is 0."""
    return numerator / np.where(denominator > 0, denominator, 1)
