"""Stacks of instance and class maps, in .mha or .npy files."""

from pathlib import Path

import numpy as np

from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.stacks import read_stack_array
from nucensus.label_maps import UNANNOTATED


def read_labels(path: Path) -> np.ndarray:
    """Read an (N, H, W, 2) stack of instance and class maps. ``validate_labels`` checks its values."""
    with wrap_read_errors(path):
        array = np.asarray(read_stack_array(path))
        labels = array[None] if array.ndim == 3 else array
        if labels.ndim != 4 or labels.shape[-1] != 2 or not labels.size:
            raise InputError(f"labels must have shape (N, height, width, 2), not {array.shape}")
        return labels


def validate_labels(labels: np.ndarray, location: str, class_count: int = UNANNOTATED - 1) -> np.ndarray:
    """Return one (H, W, 2) label map as integers, or raise an error that starts with ``location``."""
    if labels.dtype.kind not in "buif":
        raise InputError(f"{location}: labels must be numbers, got dtype {labels.dtype}")
    integers = labels
    if labels.dtype.kind not in "ui":
        with np.errstate(invalid="ignore"):
            integers = labels.astype(np.int64)
    if integers.min() < 0 or (integers is not labels and (integers != labels).any()):
        raise InputError(f"{location}: ids must be whole numbers from 0 up")
    if (max_class_id := integers[..., 1].max()) > class_count:
        raise InputError(
            f"{location}: class id {max_class_id} exceeds the number of classes, {class_count}; "
            "the channels are instance, then class"
        )
    return integers
