"""``compute_metrics``: the scores of ``nucensus evaluate``, from arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nucensus import conic
from nucensus.errors import InputError
from nucensus.evaluation.class_pairing import ClassPairing, pair_classes, remap_classes
from nucensus.evaluation.error_analysis import ScoredSamples, summarize_samples
from nucensus.evaluation.image_matching import TruthWindow, build_image_samples, mask_unannotated, match_window
from nucensus.evaluation.point_matching import MATCH_RADIUS_UM
from nucensus.evaluation.stack_matching import LabelStack, match_stacks
from nucensus.label_maps import UNANNOTATED

_CLASSLESS_NAMES = ("nucleus",)


def compute_metrics(
    y_true: Any,
    y_pred: Any,
    *,
    true_classes: Sequence[str] | None = None,
    predicted_classes: Sequence[str] | None = None,
    merge: Mapping[str, Sequence[str]] | None = None,
    mask: np.ndarray | Sequence[np.ndarray] | None = None,
    radius: float = MATCH_RADIUS_UM / conic.MPP,
) -> dict[str, Any]:
    """Score predicted nuclei against true outlines or points.

    Parameters
    ----------
    y_true, y_pred : array, Nuclei or sequence of them
        Label maps of shape (H, W, 2), instance id then class id, or (H, W) without classes; or a stack or list of
        such maps. If either has no classes, all nuclei are scored as one class. ``y_true`` may also be points: for
        each image, a DataFrame with the columns ``x``, ``y`` and optionally ``class``, which holds names.
    true_classes, predicted_classes : sequence of str, optional
        The names of the class ids from 1, by which the classes are paired. The default is the names of a ``Nuclei``,
        else the other argument's, else the six CoNIC classes.
    merge : mapping of str to sequence of str, optional
        Classes to score as one, such as ``{"immune": ["lymphocyte", "plasma"]}``.
    mask : array or sequence of arrays, optional
        The annotated area of each image. Nuclei that lie mostly outside it are not scored.
    radius : float
        The maximum distance in pixels from a true point to the centroid of its prediction.

    Returns
    -------
    dict
        The result of ``nucensus evaluate --json``: ``pq``, ``mpq``, ``mpq_plus``, ``r2``, ``dq``, ``sq``, ``aji`` and
        ``dice`` for outlines, ``detection_f1`` and ``class_f1`` for points, and ``classes``, ``errors`` and ``worst``.

    Raises
    ------
    InputError
        If the shapes differ, an id is invalid, or the classes cannot be paired.

    Examples
    --------
    >>> y_true = np.zeros((32, 32, 2), int)
    >>> y_true[4:12, 4:14] = 1, 3
    >>> scores = compute_metrics(y_true, np.roll(y_true, 2, axis=1))
    >>> round(scores["pq"], 3), round(scores["dice"], 3), scores["classes"]["lymphocyte"]["true"]
    (0.667, 0.8, 1)
    """
    true_items, predicted_items = _list_images(y_true, "y_true"), _list_images(y_pred, "y_pred")
    masks = None if mask is None else [np.asarray(item, bool) for item in _list_images(mask, "mask")]
    for name, items in ("y_pred", predicted_items), ("mask", masks or true_items):
        if len(items) != len(true_items):
            raise InputError(f"y_true has {len(true_items)} images and {name} has {len(items)}")
    true_names = true_classes or getattr(true_items[0], "class_names", None)
    predicted_names = predicted_classes or getattr(predicted_items[0], "class_names", None)
    true_names = true_names or predicted_names or conic.CLASSES
    predicted_names = predicted_names or true_names

    predicted_maps = [_convert_label_map(item, "y_pred") for item in predicted_items]
    for labels, image_mask in zip(predicted_maps, masks or (), strict=False):
        if image_mask.shape != labels.shape[:2]:
            raise InputError(f"mask has shape {image_mask.shape} and y_pred has {labels.shape[:2]}")
    if hasattr(true_items[0], "columns"):
        return summarize_samples(_score_points(true_items, predicted_maps, predicted_names, merge, masks, radius))

    true_maps = [_convert_label_map(item, "y_true") for item in true_items]
    if any(labels.ndim == 2 for labels in (*true_maps, *predicted_maps)):
        true_maps, predicted_maps = list(map(_drop_classes, true_maps)), list(map(_drop_classes, predicted_maps))
        true_names, predicted_names, merge = _CLASSLESS_NAMES, _CLASSLESS_NAMES, None
    pairing = pair_classes(true_names, predicted_names, merge)
    true_stack = LabelStack(true_maps, len(true_names), "y_true")
    predicted_stack = LabelStack(predicted_maps, len(predicted_names), "y_pred")
    for index, image_mask in enumerate(masks or ()):
        area = _build_area_labels(image_mask)
        if true_maps[index].shape == area.shape:
            true_maps[index] = mask_unannotated(area, true_stack.get_patch(index))[1]
            predicted_maps[index] = mask_unannotated(area, predicted_stack.get_patch(index))[1]
    statistics = match_stacks(true_stack, predicted_stack, pairing)
    return summarize_samples(ScoredSamples.from_statistics(statistics, pairing.class_names, (), pairing.unscored_names))


def _list_images(value: Any, name: str) -> list[Any]:
    """Return the images of one argument. An array whose last axis has length 2 holds instance and class maps."""
    if hasattr(value, "columns") or hasattr(value, "class_names"):
        return [value]
    if not isinstance(value, list | tuple):
        array = np.asarray(value)
        is_single = array.ndim < 3 or (array.ndim == 3 and array.shape[-1] == 2)
        value = [array] if is_single else list(array)
    if not value:
        raise InputError(f"{name} has no images")
    return list(value)


def _convert_label_map(item: Any, name: str) -> np.ndarray:
    if hasattr(item, "class_names"):
        if item.instances is None:
            raise InputError(f"{name} is a slide's result, which has no label maps; use `nucensus evaluate`")
        return np.stack([item.instances, item.classes], -1)
    labels = np.asarray(item)
    if labels.dtype.kind not in "buif" or not labels.size or labels.shape[2:] not in ((), (2,)) or labels.ndim < 2:
        raise InputError(
            f"each map of {name} must be numeric with shape (H, W) or (H, W, 2), got {labels.dtype} {labels.shape}"
        )
    return labels


def _drop_classes(labels: np.ndarray) -> np.ndarray:
    instances = labels if labels.ndim == 2 else labels[..., 0]
    return np.stack([instances, instances > 0], -1)


def _build_area_labels(mask: np.ndarray) -> np.ndarray:
    """Return a label map without nuclei that is annotated inside ``mask``."""
    return np.stack([np.zeros(mask.shape, np.uint8), np.where(mask, 0, UNANNOTATED).astype(np.uint8)], -1)


def _score_points(
    point_tables: Sequence[Any],
    predicted_maps: Sequence[np.ndarray],
    predicted_names: Sequence[str],
    merge: Mapping[str, Sequence[str]] | None,
    masks: Sequence[np.ndarray] | None,
    radius: float,
) -> ScoredSamples:
    if not radius > 0:
        raise InputError(f"radius must be positive, got {radius}")
    if any(labels.ndim == 2 for labels in predicted_maps):
        predicted_maps, predicted_names = list(map(_drop_classes, predicted_maps)), _CLASSLESS_NAMES
        point_tables = [table.drop(columns="class", errors="ignore") for table in point_tables]
    class_columns = [table["class"].dropna() for table in point_tables if "class" in table]
    true_names = sorted({str(name) for column in class_columns for name in column} - {""})
    pairing = pair_classes(true_names, predicted_names, merge)
    predicted_stack = LabelStack(predicted_maps, len(predicted_names), "y_pred")
    images = {}
    for index, table in enumerate(point_tables):
        y_pred = remap_classes(predicted_stack.get_patch(index), pairing.predicted_ids)
        mask = masks[index] if masks else np.ones(y_pred.shape[:2], bool)
        points = _convert_points(table, true_names, pairing, mask)
        truth = TruthWindow(_build_area_labels(np.zeros_like(mask)), points, mask)
        images[str(index)] = [match_window(truth, y_pred, pairing, radius)[0]]
    return build_image_samples(images, pairing)


def _convert_points(table: Any, true_names: Sequence[str], pairing: ClassPairing, mask: np.ndarray) -> np.ndarray:
    """Return x, y and common class id of the points inside ``mask``."""
    if not {"x", "y"} <= set(table.columns):
        raise InputError(f"the points of y_true need the columns x and y, got {', '.join(map(str, table.columns))}")
    coordinates = table[["x", "y"]].to_numpy(float)
    height, width = mask.shape
    if not ((coordinates >= 0) & (coordinates <= (width, height))).all():
        raise InputError(f"a point of y_true lies outside y_pred, which is {width} x {height} pixels")
    common_ids = dict(zip(true_names, pairing.true_ids[1:], strict=True))
    class_ids = [common_ids.get(str(name), 0) for name in table.get("class", [""] * len(table))]
    columns, rows = np.minimum(coordinates.astype(int), (width - 1, height - 1)).T
    return np.column_stack([coordinates, class_ids])[mask[rows, columns]]
