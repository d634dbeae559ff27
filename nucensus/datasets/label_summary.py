"""The summary of the labels that a run uses, printed before its first step."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import LabeledImage, count_nuclei_by_code, get_values_at


def count_label_kinds(images: Iterable[LabeledImage], codes: LabelCodes) -> Counter[str]:
    """Return the number of labels of each kind in ``images``, to which no model has added outlines yet."""
    set_sizes = codes.class_masks[:, 1:].sum(1)
    descriptions = np.select(
        [set_sizes == 1, set_sizes == codes.class_count], ["with a class", "without a class"], "with a coarse class"
    )
    counts: Counter[str] = Counter()
    for image in images:
        outline_counts = count_nuclei_by_code(image.labels)
        for code in np.flatnonzero(outline_counts):
            counts[f"outlines {descriptions[code]}"] += int(outline_counts[code])
        if points := image.points:
            is_exhaustive = get_values_at(points.exhaustive_mask, points.coordinates)
            for code, exhaustive in zip(points.codes.tolist(), is_exhaustive.tolist(), strict=True):
                kind = f"{'exhaustive' if exhaustive else 'partial'} points {descriptions[code]}"
                counts[kind if set_sizes[code] else "deleted detections"] += 1
    return counts


def format_counts(counts: Mapping[str, int]) -> str:
    """Join the non-zero ``counts``.

    >>> format_counts({"points": 1200, "outlines": 0}), format_counts({})
    ('1,200 points', 'none')
    """
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"
