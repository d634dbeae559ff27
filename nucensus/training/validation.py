"""Scoring a model on held-out images, by what each kind of label can tell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import MATCH_DISTANCE, LabeledImage, count_nuclei_by_code, get_values_at
from nucensus.datasets.model_outlines import predict_image_maps
from nucensus.datasets.point_assignment import compute_centroids
from nucensus.evaluation import metrics
from nucensus.evaluation.point_matching import PointStatistics, compute_f1, count_matches, match_points
from nucensus.label_maps import UNANNOTATED
from nucensus.postprocessing.segmentation import InstanceSegmentation, segment_maps
from nucensus.runtime.predictor import MapPredictor
from nucensus.runtime.threads import map_in_threads

SCORE_TITLES = {
    **metrics.METRIC_TITLES,
    "outline_pq": "PQ of classless outlines",
    "detection_f1": "detection F1",
    "class_f1": "mean class F1",
    "recall": "recall of partial points",
    "partial_class_f1": "their mean class F1",
}
_SELECTION_KEYS = ("mpq_plus", "class_f1", "outline_pq", "detection_f1", "partial_class_f1", "recall")


class LabelKind(Enum):
    """What the labels of a validation image can measure."""

    CLASSIFIED_OUTLINES = auto()
    CLASSLESS_OUTLINES = auto()
    EXHAUSTIVE_POINTS = auto()
    PARTIAL_POINTS = auto()


def compute_validation_scores(
    predictor: MapPredictor, images: Sequence[LabeledImage], codes: LabelCodes | None = None
) -> dict[str, float]:
    """Return the scores that the labels of ``images`` support, under the keys of ``SCORE_TITLES``.

    ``pq``, ``mpq``, ``mpq_plus`` and ``r2`` come from the images in which every outline has one class, and
    ``outline_pq`` from the other outlined ones. Exhaustive points give ``detection_f1`` and ``class_f1``; partial
    ones ``recall`` and, among the detected, ``partial_class_f1``.
    """
    codes = codes or LabelCodes(len(predictor.spec.classes))
    scores: dict[str, float] = {}
    for kind, members in group_by_label_kind(images, codes).items():
        segmentations = predict_segmentations(predictor, members)
        scores |= compute_kind_scores(kind, match_labels(kind, members, segmentations, codes))
    return {key: scores[key] for key in SCORE_TITLES if key in scores}


def get_selection_key(scores: Mapping[str, float]) -> str:
    """Return the key of the most informative score in ``scores``, by which checkpoints are selected."""
    return next(key for key in _SELECTION_KEYS if key in scores)


def format_validation_scores(scores: Mapping[str, float]) -> str:
    """Return one line of scores.

    >>> format_validation_scores({"pq": 0.6, "class_f1": 0.7})
    'PQ 0.6000  mean class F1 0.7000'
    """
    return "  ".join(f"{SCORE_TITLES[key]} {value:.4f}" for key, value in scores.items() if key in SCORE_TITLES)


def group_by_label_kind(images: Iterable[LabeledImage], codes: LabelCodes) -> dict[LabelKind, list[LabeledImage]]:
    """Return the patches or images to score for each kind of label. One image may have several kinds."""
    groups: dict[LabelKind, list[LabeledImage]] = defaultdict(list)
    empty_patches = []
    for image in images:
        counts, points = count_nuclei_by_code(image.labels), image.points
        if points and (counts.sum() < len(points.codes) or not (image.labels[..., 1] == 0).any()):
            kind = LabelKind.EXHAUSTIVE_POINTS if points.exhaustive_mask.any() else LabelKind.PARTIAL_POINTS
            groups[kind].append(image)
        elif not counts.any():
            empty_patches += extract_validation_patches([image])
        elif not counts[codes.class_count + 1 :].any():
            groups[LabelKind.CLASSIFIED_OUTLINES] += extract_validation_patches([image])
        else:
            groups[LabelKind.CLASSLESS_OUTLINES] += extract_validation_patches([image])
            if counts[codes.has_class].any():
                groups[LabelKind.EXHAUSTIVE_POINTS].append(replace(image, points=None))
    if empty_patches:
        first_kind = next((kind for kind in LabelKind if kind in groups), LabelKind.PARTIAL_POINTS)
        groups[LabelKind.EXHAUSTIVE_POINTS if first_kind is LabelKind.PARTIAL_POINTS else first_kind] += empty_patches
    return dict(groups)


def extract_validation_patches(images: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Return the challenge patches of ``images`` that have annotated pixels. A smaller image stays whole."""
    patches = [patch for image in images for patch in list(image.extract_patches()) or [image]]
    return [patch for patch in patches if (patch.labels[..., 1] != UNANNOTATED).any()]


def predict_segmentations(predictor: MapPredictor, images: Sequence[LabeledImage]) -> Iterator[InstanceSegmentation]:
    """Yield the nuclei that ``predictor`` finds in each image."""

    def segment_image(image: LabeledImage) -> InstanceSegmentation:
        maps = predict_image_maps(predictor, image)
        return segment_maps(maps, predictor.spec.postprocessing, image.image.shape)

    return map_in_threads(segment_image, images, on_gpu=predictor.on_gpu)


def mask_unannotated_predictions(
    patch: LabeledImage, segmentation: InstanceSegmentation
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and predicted label maps, without the predictions that lie mostly in unannotated pixels."""
    y_true, y_pred = patch.labels, segmentation.build_label_map()
    is_unannotated = y_true[..., 1] == UNANNOTATED
    if is_unannotated.any():
        instances = segmentation.instances
        areas = np.bincount(instances.ravel())
        is_outside = np.bincount(instances[is_unannotated], minlength=len(areas)) > areas / 2
        y_true, y_pred = y_true * ~is_unannotated[..., None], y_pred * ~is_outside[instances][..., None]
    return y_true, y_pred


def match_patches(predictor: MapPredictor, patches: Sequence[LabeledImage]) -> metrics.MatchStatistics:
    """Return the match statistics of ``predictor`` on patches in which every outline has one class."""
    pairs = map(mask_unannotated_predictions, patches, predict_segmentations(predictor, patches))
    return metrics.match_instances(pairs, len(predictor.spec.classes))


def match_labels(
    kind: LabelKind, images: Sequence[LabeledImage], segmentations: Iterable[InstanceSegmentation], codes: LabelCodes
) -> metrics.MatchStatistics | PointStatistics:
    """Match each image's labels of ``kind`` with its segmentation. Point statistics have a row per code from 1."""
    if kind in (LabelKind.EXHAUSTIVE_POINTS, LabelKind.PARTIAL_POINTS):
        is_exhaustive = kind is LabelKind.EXHAUSTIVE_POINTS
        statistics = [
            _match_point_labels(image, segmentation, codes, is_exhaustive)
            for image, segmentation in zip(images, segmentations, strict=True)
        ]
        return PointStatistics(*(np.sum(part, 0) for part in zip(*statistics, strict=True)))
    pairs: Iterable[tuple[np.ndarray, np.ndarray]] = map(mask_unannotated_predictions, images, segmentations)
    if kind is LabelKind.CLASSIFIED_OUTLINES:
        return metrics.match_instances(pairs, codes.class_count)
    return metrics.match_instances(((_drop_classes(y_true), _drop_classes(y_pred)) for y_true, y_pred in pairs), 1)


def compute_kind_scores(kind: LabelKind, statistics: metrics.MatchStatistics | PointStatistics) -> dict[str, float]:
    """Return the scores that follow from the result of ``match_labels``."""
    if isinstance(statistics, metrics.MatchStatistics):
        scores = metrics.compute_scores(statistics)
        return scores if kind is LabelKind.CLASSIFIED_OUTLINES else {"outline_pq": scores["pq"]}
    tp, _, fn = statistics.detection
    if kind is LabelKind.EXHAUSTIVE_POINTS:
        scores, class_key = {"detection_f1": float(compute_f1(statistics.detection))}, "class_f1"
    else:
        scores, class_key = {"recall": float(tp / max(1, tp + fn))}, "partial_class_f1"
    is_present = statistics.by_class[:, 0] + statistics.by_class[:, 2] > 0
    if is_present.any():
        scores[class_key] = float(compute_f1(statistics.by_class[is_present]).mean())
    return scores


def _drop_classes(labels: np.ndarray) -> np.ndarray:
    return np.stack([labels[..., 0], labels[..., 0] > 0], -1)


def _match_point_labels(
    image: LabeledImage, segmentation: InstanceSegmentation, codes: LabelCodes, is_exhaustive: bool
) -> PointStatistics:
    """Match the points and outline centroids of ``image`` with the predicted centroids."""
    instances, code_map = image.labels[..., 0], image.labels[..., 1]
    ids, true_points = compute_centroids(instances)
    codes_by_id = np.zeros(int(instances.max()) + 1, np.int64)
    codes_by_id[instances] = code_map
    true_codes, scored_mask = codes_by_id[ids], code_map != UNANNOTATED
    if image.points:
        true_points = np.r_[true_points, image.points.coordinates]
        true_codes = np.r_[true_codes, image.points.codes]
        scored_mask = image.points.exhaustive_mask
    is_nucleus = codes.is_nucleus[true_codes]
    true_points, true_codes = true_points[is_nucleus], true_codes[is_nucleus]
    true_labels = true_codes * codes.has_class[true_codes]

    predicted_ids, predicted_points = compute_centroids(segmentation.instances)
    predicted_classes = segmentation.classes[predicted_ids - 1]
    true_indices, predicted_indices = match_points(true_points, predicted_points, MATCH_DISTANCE)
    # Matched pairs come first, so both sides have the same indices.
    class_sets, matches = codes.class_masks[1:, 1:], (np.arange(len(true_indices)),) * 2
    matched_labels, matched_classes = true_labels[true_indices], predicted_classes[predicted_indices]
    missed_labels = np.delete(true_labels, true_indices)
    if not is_exhaustive:
        by_class = count_matches(matches, matched_labels, matched_classes, class_sets).by_class
        return PointStatistics(np.array([len(true_indices), 0, len(missed_labels)]), by_class)
    is_false_positive = get_values_at(scored_mask, predicted_points)
    is_false_positive[predicted_indices] = False
    all_classes = np.r_[matched_classes, predicted_classes[is_false_positive]]
    return count_matches(matches, np.r_[matched_labels, missed_labels], all_classes, class_sets)
