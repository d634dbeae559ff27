"""Operations on instance and class maps."""

import numpy as np

UNANNOTATED = 255
"""The class id of pixels outside the annotated area, which training and scoring ignore."""


def relabel_sequential(instances: np.ndarray) -> np.ndarray:
    """Map the ids above 0 to 1..n, preserving their order.

    >>> relabel_sequential(np.array([7, 0, 90, 7]))
    array([1, 0, 2, 1], dtype=int32)
    """
    foreground = instances > 0
    relabeled = np.zeros(instances.shape, np.int32)
    relabeled[foreground] = np.unique(instances[foreground], return_inverse=True)[1] + 1
    return relabeled


def stack_labels(instances: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Stack an instance map and a class map into (H, W, 2): uint16 if the ids fit, otherwise int32."""
    dtype = np.uint16 if instances.max(initial=0) <= np.iinfo(np.uint16).max else np.int32
    return np.stack([instances.astype(dtype), classes.astype(dtype)], axis=-1)


def find_run_starts(*flat_maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first pixel index and the length of each run over which all ``flat_maps`` are constant.

    Each map is a flattened (H, W, 2) array, so instance ids and class ids alternate.
    """
    changed = np.ones(flat_maps[0].size, bool)
    np.not_equal(flat_maps[0][2:], flat_maps[0][:-2], out=changed[2:])
    for labels in flat_maps[1:]:
        changed[2:] |= labels[2:] != labels[:-2]
    starts = np.flatnonzero(changed.view(np.uint16) > 0)
    return starts, np.diff(starts, append=len(changed) // 2)


def count_class_pixels(instance_indices: np.ndarray, class_ids: np.ndarray, run_lengths: np.ndarray) -> np.ndarray:
    """Return the (instances, class ids) pixel counts of runs. The column of class id 0 is zero."""
    column_count = class_ids.max(initial=0) + 1
    instance_count = instance_indices.max(initial=-1) + 1
    cell_indices = instance_indices * column_count + class_ids
    pixel_counts = np.bincount(cell_indices, run_lengths * (class_ids > 0), instance_count * column_count)
    return pixel_counts.reshape(-1, column_count)


def compute_majority_classes(
    instance_indices: np.ndarray, class_ids: np.ndarray, run_lengths: np.ndarray
) -> np.ndarray:
    """Return the most frequent nonzero class id of each instance, since other tools give some instances several."""
    return count_class_pixels(instance_indices, class_ids, run_lengths).argmax(1)


def count_instance_class_pixels(labels: np.ndarray) -> np.ndarray:
    """Return ``count_class_pixels`` of an (H, W, 2) label map, with a row for each instance id in ascending order."""
    flat_labels = labels.reshape(-1)
    starts, run_lengths = find_run_starts(flat_labels)
    instance_ids, class_ids = flat_labels.reshape(-1, 2).take(starts, axis=0).astype(np.int64).T
    foreground = instance_ids > 0
    instance_indices = np.unique(instance_ids[foreground], return_inverse=True)[1]
    return count_class_pixels(instance_indices, class_ids[foreground], run_lengths[foreground])


def count_nuclei(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of nuclei of each class in an (H, W, 2) label map."""
    return np.bincount(count_instance_class_pixels(labels).argmax(1), minlength=class_count + 1)[1:]
