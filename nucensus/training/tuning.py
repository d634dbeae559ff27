"""Optimization of a model's post-processing settings on labeled images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nucensus.config import PostprocessingConfig
from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.datasets.model_outlines import predict_image_maps
from nucensus.evaluation.metrics import MatchStatistics
from nucensus.evaluation.point_matching import PointStatistics
from nucensus.postprocessing.segmentation import segment_maps
from nucensus.runtime.predictor import MapPredictor
from nucensus.runtime.threads import map_in_threads
from nucensus.training.validation import (
    LabelKind,
    compute_kind_scores,
    format_validation_scores,
    group_by_label_kind,
    match_labels,
)

log = logging.getLogger(__name__)

MAX_PIXEL_COUNT = 500 * 256**2
"""The limit on the pixels whose maps are kept in memory, for each kind of label."""

THRESHOLD_CANDIDATES: dict[str, Sequence] = {
    "min_certainty": (0.0, 0.6, 0.65, 0.7, 0.725, 0.75, 0.8),
    "marker_slope": (-0.04, -0.02, 0.0, 0.02),
    "marker_area": (3, 6, 10, 15),
    "min_area": (6, 10, 15, 20),
    "threshold": (0.45, 0.5, 0.55),
}

COUNT_PENALTY = 0.1
"""The weight of the total count's relative error. PQ alone favors dropping uncertain nuclei."""

MAX_CLASS_FACTOR = 3
"""Larger factors can correct one view's totals, but overshoot on the softer maps of TTA."""

MIN_CLASS_SAMPLE_COUNT = 20
FACTOR_ITERATION_COUNT = 10
MAX_CLASS_SCORE_LOSS = 0.005

_DETECTION_SCORE_KEYS = {
    LabelKind.CLASSIFIED_OUTLINES: "pq",
    LabelKind.EXHAUSTIVE_POINTS: "detection_f1",
    LabelKind.CLASSLESS_OUTLINES: "outline_pq",
}
_CLASS_SCORE_KEYS = {
    LabelKind.CLASSIFIED_OUTLINES: "mpq_plus",
    LabelKind.EXHAUSTIVE_POINTS: "class_f1",
    LabelKind.PARTIAL_POINTS: "partial_class_f1",
}


class _CachedScorer:
    """Scores post-processing settings on the maps of images with one kind of label."""

    def __init__(
        self, predictor: MapPredictor, kind: LabelKind, images: Sequence[LabeledImage], codes: LabelCodes
    ) -> None:
        pixel_count = sum(image.labels[..., 0].size for image in images)
        self.kind, self.codes, self.images = kind, codes, images[:: -(-pixel_count // MAX_PIXEL_COUNT)]
        self._maps = list(map_in_threads(partial(predict_image_maps, predictor), self.images, on_gpu=predictor.on_gpu))
        self._statistics: dict[PostprocessingConfig, MatchStatistics | PointStatistics] = {}

    def _match_labels(self, config: PostprocessingConfig) -> MatchStatistics | PointStatistics:
        if config not in self._statistics:
            pairs = zip(self._maps, self.images, strict=True)
            segmentations = (segment_maps(maps, config, image.image.shape) for maps, image in pairs)
            self._statistics[config] = match_labels(self.kind, self.images, segmentations, self.codes)
        return self._statistics[config]

    def compute_scores(self, config: PostprocessingConfig) -> dict[str, float]:
        return compute_kind_scores(self.kind, self._match_labels(config))

    def count_by_label(self, config: PostprocessingConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the predicted number of nuclei for each label code from 1."""
        statistics = self._match_labels(config)
        outcomes = statistics.by_class.sum(0) if isinstance(statistics, MatchStatistics) else statistics.by_class
        tp, fp, fn = outcomes.T[:3]
        return tp + fn, tp + fp

    def compute_objective(self, config: PostprocessingConfig) -> float:
        """Return the detection score, penalized by the relative error of the total count."""
        statistics = self._match_labels(config)
        tp, fp, fn = statistics.binary.sum(0)[:3] if isinstance(statistics, MatchStatistics) else statistics.detection
        count_error = abs(fp - fn) / max(1, tp + fn)
        return self.compute_scores(config)[_DETECTION_SCORE_KEYS[self.kind]] - COUNT_PENALTY * count_error


def optimize_thresholds(
    predictor: MapPredictor, images: Sequence[LabeledImage], codes: LabelCodes | None = None
) -> PostprocessingConfig:
    """Return the predictor's post-processing settings, optimized on ``images``.

    A coordinate search sets the detection thresholds, and class factors then correct the class totals. Each step
    uses the most informative kind of label among the images. Partial points set no detection threshold, and
    partial corrections, which are mostly errors, no class factor either.
    """
    codes = codes or LabelCodes(len(predictor.spec.classes))
    groups = group_by_label_kind(images, codes)
    partial_images = groups.pop(LabelKind.PARTIAL_POINTS, [])
    if sampled_images := [image for image in partial_images if not image.has_corrections]:
        groups[LabelKind.PARTIAL_POINTS] = sampled_images
    detection_kind = next((kind for kind in _DETECTION_SCORE_KEYS if kind in groups), None)
    class_kind = next((kind for kind in _CLASS_SCORE_KEYS if kind in groups), None)
    kinds = dict.fromkeys(kind for kind in (detection_kind, class_kind) if kind)
    scorers = {kind: _CachedScorer(predictor, kind, groups[kind], codes) for kind in kinds}

    config = predictor.spec.postprocessing
    if detection_kind is None:
        log.info("the validation labels are partial, so the detection thresholds are not tuned")
    elif config.method == "slope":
        search_config = replace(config, class_factors=())
        for key, values in [*THRESHOLD_CANDIDATES.items()] * 2:
            candidates = [search_config, *(replace(search_config, **{key: value}) for value in values)]
            search_config = max(candidates, key=scorers[detection_kind].compute_objective)
        config = replace(search_config, class_factors=config.class_factors)
    if class_kind:
        config = _fit_class_factors(scorers[class_kind], replace(config, class_factors=()))
    for scorer in scorers.values():
        scores = format_validation_scores(scorer.compute_scores(config))
        log.info("tuned on %d images or patches: %s", len(scorer.images), scores)
    return config


def _fit_class_factors(scorer: _CachedScorer, config: PostprocessingConfig) -> PostprocessingConfig:
    """Return ``config`` with factors that match the predicted class fractions to the true ones, if that does no harm.

    A rare class is overpredicted early in training, which oversamples it, and underpredicted once it is overfitted.
    """
    true_counts = scorer.count_by_label(config)[0]
    class_sets = scorer.codes.class_masks[1 : 1 + len(true_counts), 1:]
    is_fitted = class_sets & (true_counts >= MIN_CLASS_SAMPLE_COUNT)[:, None]
    if not is_fitted.any():
        return config
    label_indices = is_fitted.argmax(0)  # Single classes have the lowest codes, so they take precedence over sets.
    is_present = true_counts > 0
    fitted, factors = config, np.ones(scorer.codes.class_count)
    for _ in range(FACTOR_ITERATION_COUNT):
        true, predicted = ((counts + 1) / (counts[is_present] + 1).sum() for counts in scorer.count_by_label(fitted))
        factors = np.clip(factors * (true / predicted)[label_indices], 1 / MAX_CLASS_FACTOR, MAX_CLASS_FACTOR)
        factors[~is_fitted.any(0)] = 1
        fitted = replace(config, class_factors=tuple(factors.round(2).tolist()))
    key = _CLASS_SCORE_KEYS[scorer.kind]
    score_loss = scorer.compute_scores(config)[key] - scorer.compute_scores(fitted)[key]
    return fitted if score_loss < MAX_CLASS_SCORE_LOSS else config
