"""The CoNIC challenge's classes, patch grid and counting rule."""

import numpy as np

from nucensus.label_maps import count_nuclei

CLASSES = ("neutrophil", "epithelial", "lymphocyte", "plasma", "eosinophil", "connective")
MPP = 0.5
PATCH_SIZE = 256
COUNT_MARGIN = 16


def compute_patch_corners(height: int, width: int, size: int = PATCH_SIZE) -> list[tuple[int, int]]:
    """Return the (y, x) corners of an image's patches, in the challenge's order.

    The grid comes first, then a row flush with the bottom, a column flush with the right edge
    and the corner, each only where the grid leaves a remainder.

    >>> compute_patch_corners(256, 300)
    [(0, 0), (0, 44)]
    """
    if min(height, width) < size:
        return []
    rows, columns = range(0, height - size + 1, size), range(0, width - size + 1, size)
    bottom = [height - size] if height % size else []
    right = [width - size] if width % size else []
    blocks = (rows, columns), (bottom, columns), (rows, right), (bottom, right)
    return [(y, x) for ys, xs in blocks for y in ys for x in xs]


def count_central_nuclei(labels: np.ndarray, class_count: int = len(CLASSES)) -> np.ndarray:
    """Return the number of nuclei of each class with a pixel in the central 224 x 224 of a patch's label map.

    The rule applies to (256, 256, 2) maps. In a map of another size, every nucleus counts.
    """
    if labels.shape[:2] == (PATCH_SIZE, PATCH_SIZE):
        labels = labels[COUNT_MARGIN:-COUNT_MARGIN, COUNT_MARGIN:-COUNT_MARGIN]
    return count_nuclei(labels, class_count)
