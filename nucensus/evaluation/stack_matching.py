"""Validation and matching of a true and a predicted stack of label maps."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nucensus import conic
from nucensus.errors import InputError
from nucensus.evaluation.class_pairing import ClassPairing, remap_classes
from nucensus.evaluation.metrics import MatchStatistics, match_instances
from nucensus.formats.label_stacks import validate_labels
from nucensus.label_maps import count_instance_class_pixels

MAX_IRREGULAR_FRACTION = 0.02
"""The tolerated fraction of nuclei with no class or several. The challenge's baseline writes about 0.001."""

_SHIFT_CHECK_PATCH_COUNT = 200


class LabelStack(NamedTuple):
    """(H, W, 2) label maps with class ids up to ``class_count``, and their name in error messages."""

    patches: Sequence[np.ndarray] | np.ndarray
    class_count: int
    name: str

    def get_patch(self, index: int) -> np.ndarray:
        return validate_labels(self.patches[index], f"{self.name}, patch {index}", self.class_count)

    def iterate_patches(self) -> Iterator[np.ndarray]:
        """Yield the validated patches, and then raise if too many nuclei had no class or several."""
        nucleus_count = classless_count = multiclass_count = 0
        for index in range(len(self.patches)):
            patch = self.get_patch(index)
            class_counts = np.count_nonzero(count_instance_class_pixels(patch), axis=1)
            nucleus_count += len(class_counts)
            classless_count += int((class_counts == 0).sum())
            multiclass_count += int((class_counts > 1).sum())
            yield patch
        # Two such nuclei are tolerated in any stack of at least 20.
        limit = max(MAX_IRREGULAR_FRACTION * nucleus_count, min(2, nucleus_count / 10))
        if classless_count + multiclass_count > limit:
            raise InputError(
                f"{self.name}: of {nucleus_count:,} nuclei, {classless_count:,} have no class and {multiclass_count:,} "
                "have several; class ids must start at 1, and instance ids must be unique across the classes of a patch"
            )

    def count_central_nuclei(self) -> np.ndarray:
        """Return the (N, ``class_count``) counts by the challenge's rule."""
        return np.array([conic.count_central_nuclei(patch, self.class_count) for patch in self.iterate_patches()])


def match_stacks(true_stack: LabelStack, predicted_stack: LabelStack, pairing: ClassPairing) -> MatchStatistics:
    """Match two stacks of equal shape. The classes of the result are ``pairing.all_names``."""
    if len(true_stack.patches) != len(predicted_stack.patches):
        raise InputError(
            f"{true_stack.name} has {len(true_stack.patches)} patches and {predicted_stack.name} has "
            f"{len(predicted_stack.patches)}: they are not the same patches"
        )
    for true_patch, predicted_patch in zip(true_stack.patches, predicted_stack.patches, strict=True):
        if true_patch.shape != predicted_patch.shape:
            raise InputError(
                f"{true_stack.name} has a patch of shape {true_patch.shape} where {predicted_stack.name} has "
                f"{predicted_patch.shape}: they are not the same patches"
            )
    true_patches = (remap_classes(patch, pairing.true_ids) for patch in true_stack.iterate_patches())
    predicted_patches = (remap_classes(patch, pairing.predicted_ids) for patch in predicted_stack.iterate_patches())
    statistics = match_instances(zip(true_patches, predicted_patches, strict=True), len(pairing.all_names))
    if not any((patch[..., 1] == predicted_stack.class_count).any() for patch in predicted_stack.patches):
        _reject_zero_based_classes(true_stack, predicted_stack, pairing, statistics)
    return statistics


def _reject_zero_based_classes(
    true_stack: LabelStack, predicted_stack: LabelStack, pairing: ClassPairing, statistics: MatchStatistics
) -> None:
    """Raise if the predicted class ids are those of the truth minus 1.

    The fraction of nuclei with no class does not show this when the first class is rare, as neutrophils are.
    """
    indices = np.arange(len(statistics.binary))[:: -(-len(statistics.binary) // _SHIFT_CHECK_PATCH_COUNT)]
    shifted_ids = np.r_[pairing.predicted_ids[1:], 0]
    pairs = (
        (
            remap_classes(true_stack.get_patch(index), pairing.true_ids),
            remap_classes(predicted_stack.get_patch(index), shifted_ids),
        )
        for index in indices.tolist()
    )
    shifted_correct_counts = match_instances(pairs, len(pairing.all_names)).confusion.sum(0).diagonal()
    correct_count = statistics.confusion[indices].sum(0).trace()
    if shifted_correct_counts.sum() <= max(2 * correct_count, statistics.binary[indices, 0].sum() / 2):
        return
    classless_count = sum(
        np.count_nonzero(~count_instance_class_pixels(patch).any(1)) for patch in predicted_stack.iterate_patches()
    )
    if classless_count or np.count_nonzero(shifted_correct_counts) > 2:
        raise InputError(
            f"{predicted_stack.name}: {classless_count:,} nuclei have no class, and most others have the class id of "
            "the true nucleus minus 1; class ids must start at 1"
        )
