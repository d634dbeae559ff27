"""An image with its labels, as every label format is read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nucensus import conic
from nucensus.label_maps import UNANNOTATED, relabel_sequential

MATCH_DISTANCE = 6
"""The maximum distance from a point to the centroid of its nucleus, in pixels at 0.5 µm/px."""


class PointLabels(NamedTuple):
    """The nuclei of an image that are marked with a point.

    ``coordinates`` is float (n, 2), x then y, and ``codes`` (n,) holds label codes. The masks are bool (H, W):
    every nucleus inside ``exhaustive_mask`` has a label, and nuclei inside ``partial_mask`` may lack one.
    Pixels in neither mask are ignored.
    """

    coordinates: np.ndarray
    codes: np.ndarray
    exhaustive_mask: np.ndarray
    partial_mask: np.ndarray


@dataclass(frozen=True)
class LabeledImage:
    """``image`` is uint8 (H, W, 3); ``labels`` is (H, W, 2), instance id then label code (see ``LabelCodes``).

    ``source`` names the image that this one was cropped from; a split never divides a source. ``dataset_index``
    is the index of its directory among those that were read together. ``has_corrections`` is set if the labels
    correct a model's result, and so are a biased sample of its nuclei.
    """

    name: str
    image: np.ndarray
    labels: np.ndarray
    source: str
    dataset_index: int = 0
    points: PointLabels | None = None
    has_corrections: bool = False

    def extract_patches(self) -> Iterator["LabeledImage"]:
        """Yield the challenge's patches of the image, with instance ids 1..n and without point labels."""
        for index, (y, x) in enumerate(conic.compute_patch_corners(*self.image.shape[:2])):
            window = np.s_[y : y + conic.PATCH_SIZE, x : x + conic.PATCH_SIZE]
            labels = self.labels[window].copy()
            labels[..., 0] = relabel_sequential(labels[..., 0])
            yield replace(self, name=f"{self.name}-{index:04d}", image=self.image[window], labels=labels, points=None)


def count_nuclei_by_code(labels: np.ndarray) -> np.ndarray:
    """Return the number of instances with each of the 256 label codes in an (H, W, 2) label map."""
    pixels = labels[labels[..., 0] > 0]
    first_indices = np.unique(pixels[:, 0], return_index=True)[1]
    return np.bincount(pixels[first_indices, 1], minlength=UNANNOTATED + 1)


def get_values_at(array: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return the pixels of ``array`` under (n, 2) x, y ``coordinates``, clipped to its bounds."""
    columns, rows = np.clip(coordinates.astype(int), 0, np.array(array.shape[1::-1]) - 1).T
    return array[rows, columns]
