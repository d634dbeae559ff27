"""Labels as they are read from one file, before the classes of a model are known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nucensus.datasets.labeled_image import LabeledImage, PointLabels
from nucensus.errors import InputError
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import scale_shape
from nucensus.label_maps import UNANNOTATED

MAX_CLASS_COUNT = UNANNOTATED - 3
DELETED = UNANNOTATED - 2
"""The raw code of a detection that is marked as a false positive."""

CLASSLESS = UNANNOTATED - 1
"""The raw code of a nucleus without a class."""


class LabelFrame(NamedTuple):
    """The pixel grid that labels are rasterized on, whose pixels are ``mpp`` µm wide.

    ``scales`` is the number of input pixels per grid pixel along (y, x).
    """

    input_shape: tuple[int, int]
    mpp: float
    scales: tuple[float, float] = (1, 1)

    @classmethod
    def from_reader(cls, reader: ResampledReader) -> "LabelFrame":
        return cls(reader.source.shape, reader.mpp, reader.scales)

    @property
    def shape(self) -> tuple[int, int]:
        return scale_shape(self.input_shape, self.scales)

    def resample_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return a label map of ``input_shape`` on the grid, by nearest neighbor."""
        if self.scales == (1, 1):
            return labels
        centers = ((np.arange(size) + 0.5) * scale for size, scale in zip(self.shape, self.scales, strict=True))
        rows, columns = (axis.astype(int) for axis in centers)
        return labels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")

    def convert_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Return (n, 2) x, y input ``coordinates`` in grid pixels."""
        return coordinates / self.scales[::-1]


class LabelCrop(NamedTuple):
    """The labels of the window of a frame that starts at (``top``, ``left``), with raw codes."""

    top: int
    left: int
    labels: np.ndarray
    points: PointLabels | None = None


class RawImage(NamedTuple):
    """A labeled image whose codes 1..n index ``class_names``; None means the numbered classes of its data set.

    A crop of an input starts at the (top, left) ``corner`` of ``frame``. Patches of an array have no frame.
    """

    image: LabeledImage
    class_names: tuple[str, ...] | None
    label_path: Path
    frame: LabelFrame | None = None
    corner: tuple[int, int] = (0, 0)


@dataclass
class RawDataset:
    """The labels of one directory.

    ``declared_classes`` is the class list that ``classes.txt`` or the format fixes, if any. ``has_corrections`` is
    set if a label corrects a model's result. ``excluded`` counts the unused labels by cause.
    """

    directory: Path
    images: list[RawImage] = field(default_factory=list)
    declared_classes: tuple[str, ...] = ()
    has_corrections: bool = False
    excluded: Counter[str] = field(default_factory=Counter)


def encode_class_names(names: Sequence[str | None]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the distinct ``names`` and the raw code of each entry.

    >>> encode_class_names(["b", None, "a", "b"])
    (('b', 'a'), array([  1, 254,   2,   1]))
    """
    distinct_names = tuple(dict.fromkeys(name for name in names if name))
    if len(distinct_names) > MAX_CLASS_COUNT:
        raise InputError(f"the labels use {len(distinct_names)} classes; the limit is {MAX_CLASS_COUNT}")
    codes: dict[str | None, int] = {name: code for code, name in enumerate(distinct_names, 1)}
    return distinct_names, np.array([codes.get(name, CLASSLESS) for name in names], np.int64)
