"""Labels stored as pixels: instance and class maps in TIFF, PNG and .mat files, and one-pixel masks."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage

from nucensus.datasets.raw_labels import CLASSLESS, MAX_CLASS_COUNT
from nucensus.errors import InputError, prefix_error_path, wrap_read_errors
from nucensus.formats import images, lizard
from nucensus.formats.label_stacks import validate_labels
from nucensus.label_maps import compute_majority_classes, relabel_sequential, stack_labels

MAX_GAP_UM = 12
"""Components of one id that are farther apart than this are different nuclei."""

MIN_COMPONENT_UM2 = 2
MAX_SHARED_FRACTION = 0.03
"""Published data sets, including Lizard, have a few ids with distant components."""


class MaskLabels(NamedTuple):
    """An (H, W, 2) label map with raw codes, and the (n, 2) x, y centers and raw codes of one-pixel labels."""

    labels: np.ndarray
    point_coordinates: np.ndarray
    point_codes: np.ndarray


def read_mask_labels(path: Path, class_path: Path | None, mpp: float, declared_class_count: int = 0) -> MaskLabels:
    """Read and validate the instance map in ``path``, with classes from the same file or from ``class_path``."""
    instances, class_map = _read_maps(path)
    if class_map is None and class_path:
        class_map = _read_maps(class_path)[0]
    if class_map is not None and class_map.shape != instances.shape:
        raise InputError(f"{path}: the instance map has shape {instances.shape} and the class map {class_map.shape}")
    classes = np.zeros(instances.shape, np.uint8) if class_map is None else class_map * (instances > 0)
    labels = validate_labels(np.stack([instances, classes], -1), str(path), MAX_CLASS_COUNT)

    if _has_only_single_pixels(labels[..., 0]):
        rows, columns = np.nonzero(labels[..., 0])
        values, codes = labels[rows, columns].T.astype(np.int64)
        distinct_count = len(np.unique(values))
        has_class_values = values.max() <= declared_class_count or 1 < distinct_count < len(values)
        if class_map is None and has_class_values and values.max() <= MAX_CLASS_COUNT:
            codes = values
        coordinates = np.column_stack([columns, rows]) + 0.5
        return MaskLabels(np.zeros(labels.shape, np.uint16), coordinates, np.where(codes > 0, codes, CLASSLESS))

    instances = relabel_sequential(labels[..., 0])
    with prefix_error_path(path):
        _require_distinct_ids(instances, labels[..., 0], mpp)
    labels = fill_missing_classes(stack_labels(instances, labels[..., 1]))
    return MaskLabels(labels, np.zeros((0, 2)), np.zeros(0, np.int64))


def fill_missing_classes(labels: np.ndarray) -> np.ndarray:
    """Give nucleus pixels of class 0 their nucleus's majority class, or ``CLASSLESS``. Copies only if needed."""
    is_nucleus = labels[..., 0] > 0
    is_missing = is_nucleus & (labels[..., 1] == 0)
    if not is_missing.any():
        return labels
    ids, classes = labels[is_nucleus].T.astype(np.int64)
    majority = compute_majority_classes(ids, classes, np.ones(len(ids)))
    filled = np.array(labels)
    filled[is_missing, 1] = np.where(majority > 0, majority, CLASSLESS)[labels[is_missing, 0]]
    return filled


def _read_maps(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the instance map, and the class map if the file has one."""
    with wrap_read_errors(path):
        if path.suffix.lower() == ".mat":
            return lizard.read_mat(path)
        array = _read_label_image(path)
        if array.ndim == 3 and 2 in (array.shape[0], array.shape[2]):
            instances, classes = array if len(array) == 2 else np.moveaxis(array, 2, 0)
            return instances, classes
        if array.ndim != 2:
            raise InputError(
                f"expected one channel of instance ids, or a second one of classes, got shape {array.shape}"
            )
        return array, None


def _read_label_image(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".png":
        with Image.open(path) as image:
            images.validate_image_size(image.height, image.width)
            return np.asarray(image)
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        images.validate_image_size(tiff.pages.first.imagelength, tiff.pages.first.imagewidth)
        return tiff.asarray()


def _has_only_single_pixels(instances: np.ndarray) -> bool:
    """Return whether the map has labels, and no two adjacent pixels share an id."""
    for first, second in (instances[1:], instances[:-1]), (instances[:, 1:], instances[:, :-1]):
        if ((first == second) & (first > 0)).any():
            return False
    return bool(instances.any())


def _require_distinct_ids(instances: np.ndarray, stored_ids: np.ndarray, mpp: float) -> None:
    """Reject a map in which distant components share an id: a class mask, a binary mask or overflowed ids."""
    max_gap = MAX_GAP_UM / mpp

    def has_distant_components(mask: np.ndarray) -> bool:
        count, components, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        is_large = statistics[:, cv2.CC_STAT_AREA] * mpp**2 >= MIN_COMPONENT_UM2
        if count < 3 or is_large[1:].sum() < 2:
            return False
        distances = cv2.distanceTransform(
            (~(mask & is_large.take(components.astype(int)))).view(np.uint8), cv2.DIST_L2, 3
        )
        cluster_count = cv2.connectedComponents((distances <= max_gap / 2).view(np.uint8))[0] - 1
        return cluster_count > 1 or int(is_large[1:].sum()) > 8

    candidates = (
        (window, instances[window] == instance_id)
        for instance_id, window in enumerate(ndimage.find_objects(instances), 1)
        if max(axis.stop - axis.start for axis in window) > max_gap
    )
    shared = (int(stored_ids[window][mask][0]) for window, mask in candidates if has_distant_components(mask))
    max_id = int(stored_ids.max())
    id_count = int(instances.max())
    tolerated_count = 0 if max_id == 255 else min(id_count // 10, 3) + int(MAX_SHARED_FRACTION * id_count)
    shared_ids = list(islice(shared, tolerated_count + 6))
    if len(shared_ids) <= tolerated_count:
        return
    if id_count == 1:
        cause = "all its nuclei have one id, as in a binary mask"
    elif max_id == 255:
        cause = "the ids end at 255, so they probably overflowed 8 bits: save the mask with 16 or 32 bits"
    elif max_id < 32:
        cause = f"the values 1 to {max_id} look like classes, not instance ids"
    else:
        cause = "ids may start again in each class or tile"
    listed_ids = ", ".join(map(str, shared_ids[:5])) + ", ..." * (len(shared_ids) > 5)
    raise InputError(f"distant components share the ids {listed_ids}; each nucleus needs its own id ({cause})")
