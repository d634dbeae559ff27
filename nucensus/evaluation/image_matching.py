"""Matching predictions with the labels of whole images: outlines, points, or both, inside the annotated area."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nucensus.evaluation.class_pairing import ClassPairing
from nucensus.evaluation.error_analysis import ScoredSamples
from nucensus.evaluation.evaluations import SampleLabels
from nucensus.evaluation.metrics import MatchStatistics, match_instances
from nucensus.evaluation.point_matching import PointStatistics, count_matches, match_points
from nucensus.evaluation.score_terms import compute_count_terms, compute_outline_terms
from nucensus.label_maps import UNANNOTATED, count_instance_class_pixels, relabel_sequential


class TruthWindow(NamedTuple):
    """The labels of one window of an image. Class id 0 marks a nucleus without a class.

    Attributes
    ----------
    labels : ndarray
        (H, W, 2) outlines. Pixels of class ``UNANNOTATED`` are outside the outlined area.
    points : ndarray
        (n, 3): x, y and class id of the nuclei that have no outline.
    exhaustive_mask : ndarray or None
        Where every nucleus has a point or an outline, in addition to the outlined area.
    rejected_points : ndarray
        (m, 2): the positions of detections that are labeled as false positives.
    """

    labels: np.ndarray
    points: np.ndarray = np.zeros((0, 3))
    exhaustive_mask: np.ndarray | None = None
    rejected_points: np.ndarray = np.zeros((0, 2))


class WindowStatistics(NamedTuple):
    """``counts`` (2, C) holds the true and the predicted nuclei of each class in the annotated area."""

    outlines: MatchStatistics
    points: PointStatistics
    counts: np.ndarray


def mask_unannotated(y_true: np.ndarray, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both (H, W, 2) label maps without the ``UNANNOTATED`` truth and the predictions mostly inside it."""
    is_unannotated = y_true[..., 1] == UNANNOTATED
    if not is_unannotated.any():
        return y_true, y_pred
    instances = relabel_sequential(y_pred[..., 0])
    is_outside = _is_mostly_inside(instances, is_unannotated)
    return y_true * ~is_unannotated[..., None], y_pred * ~is_outside[instances][..., None]


def _is_mostly_inside(instances: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return, for each id from 0, whether ``mask`` covers more than half of its pixels."""
    areas = np.bincount(instances.ravel())
    return np.bincount(instances[mask], minlength=len(areas)) > areas / 2


def compute_centroids(labels: np.ndarray) -> np.ndarray:
    """Return x, y and class id of each nucleus of an (H, W, 2) label map, in ascending order of instance id."""
    rows, columns = np.nonzero(labels[..., 0])
    indices = np.unique(labels[rows, columns, 0], return_inverse=True)[1]
    areas = np.bincount(indices)
    x, y = (np.bincount(indices, coordinates + 0.5) / areas for coordinates in (columns, rows))
    return np.column_stack([x, y, count_instance_class_pixels(labels).argmax(1)])


def match_window(
    truth: TruthWindow, y_pred: np.ndarray, pairing: ClassPairing, radius: float
) -> tuple[WindowStatistics, SampleLabels]:
    """Return the statistics of one window, and the labels that they are based on. ``radius`` is in pixels."""
    is_outlined = truth.labels[..., 1] != UNANNOTATED
    y_true = truth.labels * is_outlined[..., None]
    instances = relabel_sequential(y_pred[..., 0])
    true_nuclei = np.concatenate([compute_centroids(y_true), truth.points])
    predicted_nuclei = compute_centroids(y_pred)
    true_classes, predicted_classes = true_nuclei[:, 2].astype(int), predicted_nuclei[:, 2].astype(int)
    true_indices, predicted_indices = match_points(true_nuclei[:, :2], predicted_nuclei[:, :2], radius)

    is_outline_scored = ~_is_mostly_inside(instances, ~is_outlined)[1:]
    is_scored = is_outline_scored.copy()
    if truth.exhaustive_mask is not None:
        is_scored |= _is_mostly_inside(instances, truth.exhaustive_mask)[1:]
    is_scored[predicted_indices] = True
    is_scored[match_points(truth.rejected_points, predicted_nuclei[:, :2], radius)[1]] = True
    is_outline_scored[predicted_indices[true_indices >= len(true_nuclei) - len(truth.points)]] = False

    # The class of a prediction cannot be judged where the truth has none.
    scored_classes = predicted_classes.copy()
    scored_classes[predicted_indices[true_classes[true_indices] == 0]] = 0
    scored_classes[_is_mostly_inside(instances, (y_true[..., 0] > 0) & (y_true[..., 1] == 0))[1:]] = 0
    if len(true_classes) and not true_classes.any():
        scored_classes[:] = 0

    def paint_predictions(is_selected: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        rows = np.column_stack([np.arange(1, len(class_ids) + 1), class_ids]) * is_selected[:, None]
        return np.concatenate([[[0, 0]], rows]).astype(np.int32)[instances]

    scored_count, class_count = len(pairing.class_names), len(pairing.all_names)
    outline_statistics = match_instances([(y_true, paint_predictions(is_outline_scored, scored_classes))], class_count)
    matches = true_indices, np.cumsum(is_scored)[predicted_indices] - 1
    class_sets = np.eye(scored_count, class_count, dtype=bool)
    point_statistics = count_matches(matches, true_classes, scored_classes[is_scored], class_sets)
    counts = [np.bincount(ids, minlength=class_count + 1) for ids in (true_classes, scored_classes[is_scored])]
    statistics = WindowStatistics(outline_statistics, point_statistics, np.array(counts)[:, 1 : scored_count + 1])
    return statistics, SampleLabels(None, y_true, paint_predictions(is_scored, predicted_classes), truth.points, radius)


def build_image_samples(images: Mapping[str, Sequence[WindowStatistics]], pairing: ClassPairing) -> ScoredSamples:
    """Pool the windows of each named image. Metrics that the labels do not define get no terms."""
    pooled = [_pool_windows(windows) for windows in images.values()]
    statistics = MatchStatistics(*map(np.concatenate, zip(*(image.outlines for image in pooled), strict=True)))
    class_count = len(pairing.class_names)
    terms = {"point_outcomes": np.array([image.points.detection for image in pooled])}
    has_outlines = bool(statistics.binary[:, [0, 2]].any())
    if has_outlines:
        terms |= compute_outline_terms(statistics.binary, statistics.by_class[:, :class_count], statistics.areas)
        terms["has_outlines"] = terms["has_nuclei"]
        if not terms["has_classes"].any():
            del terms["class_outcomes"]
    if class_count:
        terms["class_point_outcomes"] = np.array([image.points.by_class for image in pooled])
        terms |= compute_count_terms(np.array([image.counts for image in pooled]))
        if len(pooled) < 3:
            del terms["squared_error"]
    names = list(images)
    unscored_names = pairing.unscored_names
    return ScoredSamples(
        "images", pairing.class_names, terms, names, names, statistics if has_outlines else None, unscored_names
    )


def _pool_windows(windows: Sequence[WindowStatistics]) -> WindowStatistics:
    outlines, points, counts = zip(*windows, strict=True)
    return WindowStatistics(
        MatchStatistics(*(np.sum(field, 0) for field in zip(*outlines, strict=True))),
        PointStatistics(*(np.sum(field, 0) for field in zip(*points, strict=True))),
        np.sum(counts, 0),
    )
