"""Class targets for unlabeled detections, so that partial labels do not erase what the start model knew."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import LabeledImage, count_nuclei_by_code

MIN_CONFIDENT_SHARE = 0.9
MIN_POSTERIOR = 0.7
MIN_ORIGIN_FRACTION = 0.25
"""A new class originates from each model class that is predicted for this fraction of its labels."""

COUNTEREXAMPLE_RATIO = 0.5
"""The number of detections of such a class that keep it, per label that moves one to a new class."""


class CompletedImage(NamedTuple):
    """An image with a model's detections added, and the model's (n, classes) probabilities for them.

    ``retained_ids`` are the instance ids of the unlabeled detections. ``label_codes`` are the codes of the others.
    """

    image: LabeledImage
    retained_ids: np.ndarray
    retained_shares: np.ndarray
    label_codes: np.ndarray
    label_shares: np.ndarray


def find_labeled_classes(images: Sequence[LabeledImage], codes: LabelCodes) -> np.ndarray:
    """Return, by class id, whether an outline or disc in ``images`` is labeled with the class or a set that has it."""
    is_used = np.sum([count_nuclei_by_code(image.labels) for image in images], 0) > 0
    return codes.class_masks[is_used & codes.has_class & ~codes.from_model].any(0)


def assign_retained_classes(
    completed_images: Sequence[CompletedImage],
    other_images: Sequence[LabeledImage],
    model_classes: Sequence[str],
    classes: Sequence[str],
    codes: LabelCodes,
) -> None:
    """Narrow, in place, the class set of each unlabeled detection.

    A class is drawn from the detection's probabilities. The detection keeps that class if no label uses it, since it
    would otherwise vanish in training, or if the model is confident. Otherwise it may have any labeled class. A new
    class is also allowed wherever it originates from the kept one, except in a sample of counterexamples.

    If all classes are new, the labels show which of them each predicted class corresponds to. A detection gets a new
    class where that correspondence makes it probable.
    """
    if not any(len(completed.retained_ids) for completed in completed_images):
        return
    ids_by_name = {name.casefold(): class_id for class_id, name in enumerate(classes, 1)}
    class_ids = np.array([ids_by_name.get(name.casefold(), 0) for name in model_classes])
    new_ids = np.setdiff1d(list(ids_by_name.values()), class_ids)
    is_labeled = find_labeled_classes([*other_images, *(completed.image for completed in completed_images)], codes)
    labeled_ids = np.union1d(np.flatnonzero(is_labeled), new_ids)

    transitions = np.zeros((len(model_classes), len(new_ids)))
    predicted_counts = np.zeros(len(model_classes))
    for completed in completed_images:
        np.add.at(transitions, completed.label_shares.argmax(1), completed.label_codes[:, None] == new_ids)
        predicted_counts += completed.retained_shares.sum(0)
    is_origin = transitions >= np.maximum(MIN_ORIGIN_FRACTION * transitions.sum(0), 1)
    counterexample_rates = COUNTEREXAMPLE_RATIO * transitions.sum(1) / np.maximum(predicted_counts, 1)
    new_class_given_predicted = (transitions + 1 / max(1, len(new_ids))) / (transitions.sum(1, keepdims=True) + 1)
    rng = np.random.default_rng(0)

    def sample_code(shares: np.ndarray) -> int:
        if not class_ids.any():
            posterior = shares @ new_class_given_predicted
            allowed_ids = new_ids[posterior >= MIN_POSTERIOR]
            return codes.register_code(allowed_ids if len(allowed_ids) else new_ids, from_model=True)
        index = min(int(np.searchsorted(shares.cumsum(), rng.random())), len(shares) - 1)
        class_id = class_ids[index]
        if not class_id or (is_labeled[class_id] and shares[index] < MIN_CONFIDENT_SHARE):
            return codes.register_code(labeled_ids if class_id else ids_by_name.values(), from_model=True)
        is_counterexample = rng.random() < counterexample_rates[index]
        return codes.register_code([class_id, *new_ids[is_origin[index] & (not is_counterexample)]], from_model=True)

    for completed in completed_images:
        instances, code_map = np.moveaxis(completed.image.labels, -1, 0)
        new_codes = np.zeros(max(instances.max(), completed.retained_ids.max(initial=0)) + 1, code_map.dtype)
        new_codes[completed.retained_ids] = [sample_code(shares) for shares in completed.retained_shares]
        np.copyto(code_map, new_codes[instances], where=new_codes[instances] > 0)
