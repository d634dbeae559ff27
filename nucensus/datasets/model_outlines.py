"""Completing point labels and incomplete outlines with the detections of a trained model."""

from collections import Counter
from dataclasses import replace

import cv2
import numpy as np

from nucensus import conic
from nucensus.config import PostprocessingConfig
from nucensus.datasets.class_retention import CompletedImage
from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import MATCH_DISTANCE, LabeledImage, PointLabels, get_values_at
from nucensus.datasets.point_assignment import UNOUTLINED_RADIUS_UM, compute_centroids, draw_discs, find_instance_ids
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ArraySource
from nucensus.inference.stitching import stitch_network_maps
from nucensus.label_maps import UNANNOTATED, stack_labels
from nucensus.postprocessing.segmentation import TileMaps, segment_maps
from nucensus.runtime.predictor import MapPredictor

DISC_RADIUS = 3
"""The radius in pixels of the label that stands in for a point without an outline."""

MAX_BACKGROUND_PROBABILITY = 0.1
"""In a partially labeled area, only pixels below this nucleus probability, or at a nucleus's border, are background."""

MAX_UNTILED_SIZE = 2048


def predict_image_maps(predictor: MapPredictor, image: LabeledImage) -> TileMaps:
    """Return the maps of ``image``, computed by tiles if it is large."""
    if max(image.image.shape) <= MAX_UNTILED_SIZE:
        return predictor.predict_maps([image.image])[0]
    reader = ResampledReader(ArraySource(image.image), conic.MPP, conic.MPP)
    return stitch_network_maps(predictor, reader, predictor.default_tile_size)


def add_model_outlines(
    image: LabeledImage,
    maps: TileMaps,
    config: PostprocessingConfig,
    codes: LabelCodes,
    *,
    ignore_unlabeled: bool,
    counts: Counter[str],
) -> CompletedImage:
    """Return ``image`` with labels for its points, from the ``maps`` that a model predicts for it.

    A point labels the detection that it marks, or else a disc. Any other detection is:

    - background where the labels are exhaustive, unless ``ignore_unlabeled`` is set or it is close to a point;
    - a ``from_model`` nucleus where the labels are partial, if the model is certain of it;
    - ignored otherwise.

    ``counts`` receives the number of points and detections that were treated in each way.
    """
    segmentation = segment_maps(maps, replace(config, min_certainty=0.0), image.image.shape)
    detections = segmentation.instances
    shape = detections.shape
    probability = maps.probability[: shape[0], : shape[1]]
    no_pixels = np.zeros(shape, bool)
    points = image.points or PointLabels(np.zeros((0, 2)), np.zeros(0, int), no_pixels, no_pixels)
    instances = image.labels[..., 0].astype(np.int32)
    code_map = image.labels[..., 1].astype(np.uint8)
    areas = np.maximum(np.bincount(detections.ravel(), minlength=len(segmentation.scores) + 1), 1)

    def compute_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(detections.ravel(), values.ravel(), len(areas)) / areas

    is_outlined = instances > 0
    is_new = compute_means(is_outlined) < 0.3
    is_new[0] = False
    point_ids = find_instance_ids(detections * is_new[detections], points.coordinates, MATCH_DISTANCE)
    point_counts = np.bincount(point_ids, minlength=len(areas))
    is_matched = (point_ids > 0) & (point_counts[point_ids] == 1)
    detection_codes = np.zeros(len(areas), np.uint8)
    detection_codes[point_ids[is_matched]] = points.codes[is_matched]

    is_unlabeled = is_new & (detection_codes == 0)
    is_near_free_point = draw_discs(shape, points.coordinates[~is_matched], UNOUTLINED_RADIUS_UM / conic.MPP) > 0
    is_isolated = (compute_means(is_near_free_point) < 0.5) & (point_counts == 0)
    is_partial = points.partial_mask & (code_map == UNANNOTATED)
    is_certain = compute_means(probability) >= config.min_certainty
    is_retained = is_unlabeled & is_isolated & is_certain & (compute_means(is_partial) > 0.5)
    if is_retained.any():
        detection_codes[is_retained] = codes.register_code(range(1, 1 + codes.class_count), from_model=True)
    is_ignored = is_unlabeled & ~is_retained
    if not ignore_unlabeled:
        is_near_point = draw_discs(shape, points.coordinates, 2 * MATCH_DISTANCE) > 0
        is_false_positive = (compute_means(points.exhaustive_mask) > 0.5) & (compute_means(is_near_point) == 0)
        is_ignored &= ~is_false_positive & (compute_means(code_map == 0) < 0.5)

    is_painted = (detection_codes[detections] > 0) & ~is_outlined
    is_border = _dilate_mask(is_painted | is_outlined, 2)
    is_empty = ~_dilate_mask(probability > MAX_BACKGROUND_PROBABILITY, 1)
    code_map[~is_outlined & (points.exhaustive_mask | (is_partial & (is_border | is_empty)))] = 0
    code_map[~is_outlined & (is_near_free_point | _dilate_mask(is_ignored[detections], 2))] = UNANNOTATED
    first_id = int(instances.max())
    instances[is_painted] = first_id + detections[is_painted]
    code_map[is_painted] = detection_codes[detections[is_painted]]

    discs = draw_discs(shape, points.coordinates[~is_matched], DISC_RADIUS)
    disc_codes = [codes.register_code(codes.get_class_ids(c), has_outline=False) for c in points.codes[~is_matched]]
    is_disc = (discs > 0) & ((instances == 0) | codes.from_model[code_map])
    instances[is_disc] = first_id + len(areas) + discs[is_disc]
    code_map[is_disc] = np.array(disc_codes, np.uint8)[discs[is_disc] - 1]

    counts["points took the outline of a detection"] += int(is_matched.sum())
    counts["points without a detection of their own became discs"] += int((~is_matched).sum())
    counts["unlabeled detections are kept as nuclei"] += int(is_retained.sum())
    counts["unlabeled detections are ignored"] += int(is_ignored.sum())
    detection_ids, centroids = compute_centroids(detections)
    center_codes = get_values_at(code_map, centroids)
    has_label = codes.has_class[center_codes] & ~codes.from_model[center_codes]
    return CompletedImage(
        replace(image, labels=stack_labels(instances, code_map)),
        first_id + np.flatnonzero(is_retained),
        segmentation.scores[is_retained[1:]],
        center_codes[has_label],
        segmentation.scores[detection_ids[has_label] - 1],
    )


def _dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    return cv2.dilate(mask.view(np.uint8), kernel).view(bool)
