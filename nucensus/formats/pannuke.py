"""The PanNuke data set as it is distributed: ``images.npy`` and a six-channel ``masks.npy`` for each fold."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nucensus.errors import InputError, wrap_read_errors
from nucensus.label_maps import relabel_sequential, stack_labels

CLASSES = ("neoplastic", "inflammatory", "connective", "dead", "epithelial")
MPP = 0.25
MASK_FILE_NAME = "masks.npy"


class Fold(NamedTuple):
    """The two arrays of one fold. ``name`` is that of the directory that contains the masks."""

    name: str
    image_path: Path
    mask_path: Path


def find_folds(paths: Iterable[Path]) -> list[Fold]:
    """Pair each ``masks.npy`` with the ``images.npy`` beside it, or at ``images/FOLD`` for ``masks/FOLD``."""
    folds = []
    for mask_path in (path for path in paths if path.name == MASK_FILE_NAME):
        directory = mask_path.absolute().parent
        candidates = [directory / "images.npy", directory.parent.parent / "images" / directory.name / "images.npy"]
        if not (image_path := next((path for path in candidates if path.exists()), None)):
            raise InputError(f"{mask_path}: found no images.npy beside it or at {candidates[1]}")
        folds.append(Fold(directory.name, image_path, mask_path))
    return folds


def has_mask_shape(array: np.ndarray) -> bool:
    """Return whether ``array`` is a stack with a channel for each class and one for background."""
    return array.ndim == 4 and array.shape[-1] == len(CLASSES) + 1


def read_masks(path: Path) -> np.ndarray:
    """Return the memory-mapped (N, H, W, 6) array in ``path``."""
    with wrap_read_errors(path):
        masks = np.lib.format.open_memmap(path, "r")
        if not has_mask_shape(masks):
            raise InputError(f"expected PanNuke masks of shape (N, height, width, 6), got {masks.shape}")
        return masks


def convert_masks(masks: np.ndarray, path: Path) -> np.ndarray:
    """Convert one patch's (H, W, 6) masks from ``path`` to an (H, W, 2) instance and class map.

    Ids may repeat between channels. Where two channels overlap, the later one is used.
    """
    channels = np.asarray(masks[..., : len(CLASSES)])
    if not (np.isfinite(channels) & (channels >= 0) & (channels == channels.round())).all():
        raise InputError(f"{path}: ids must be whole numbers from 0 up")
    instances = np.zeros(masks.shape[:2], np.int64)
    classes = np.zeros(masks.shape[:2], np.uint8)
    for class_id, ids in enumerate(np.moveaxis(channels, -1, 0), 1):
        is_nucleus = ids > 0
        instances[is_nucleus] = ids[is_nucleus] + instances.max()
        classes[is_nucleus] = class_id
    return stack_labels(relabel_sequential(instances), classes)
