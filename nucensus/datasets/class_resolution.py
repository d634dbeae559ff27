"""The classes of the trained model, and the translation of raw labels into their codes."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from nucensus import conic
from nucensus.datasets.data_config import LabelRules
from nucensus.datasets.label_codes import LabelCodes
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.datasets.raw_labels import CLASSLESS, DELETED, MAX_CLASS_COUNT, RawDataset, RawImage
from nucensus.errors import InputError
from nucensus.label_maps import UNANNOTATED

log = logging.getLogger(__name__)

COARSE_CLASSES = {"any immune cell": ("neutrophil", "lymphocyte", "plasma", "eosinophil")}
DEFAULT_CLASS = "nucleus"


def expand_class_name(name: str, rules: LabelRules) -> list[str]:
    """Return the model classes that the label class ``name`` stands for.

    >>> expand_class_name("TIL", LabelRules(class_map={"til": ("lymphocyte", "plasma")}))
    ['lymphocyte', 'plasma']
    """
    class_map = {key.casefold(): value for key, value in rules.class_map.items()}
    mapped = class_map.get(name.casefold(), name)
    targets = (mapped,) if isinstance(mapped, str) else mapped
    if not targets or not all(targets):
        raise InputError(f"data.class_map.{name} must name at least one class")
    return [member for target in targets for member in COARSE_CLASSES.get(target.casefold(), (target,))]


def _deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the first spelling of each name, ignoring letter case."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.casefold(), name)
    return tuple(spellings.values())


def select_classes(
    datasets: Sequence[RawDataset], all_rules: Sequence[LabelRules], start_classes: Sequence[str] = ()
) -> tuple[str, ...]:
    """Return the classes of a model trained on ``datasets``, starting from a model with ``start_classes``.

    Declared classes come first. Without any, the start model's classes are kept if a label uses one of them.
    Corrections always keep them.
    """
    declared: list[str] = []
    undeclared: list[str] = []
    for dataset, rules in zip(datasets, all_rules, strict=True):
        names = [*dataset.declared_classes, *(name for raw in dataset.images for name in raw.class_names or ())]
        expanded = [member for name in dict.fromkeys(names) for member in expand_class_name(name, rules)]
        (declared if dataset.declared_classes else undeclared).extend(expanded)
        known_keys = {name.casefold() for name in names}
        if unused_keys := [key for key in rules.class_map if key.casefold() not in known_keys]:
            log.warning("%s: no label has the class_map key %s", dataset.directory, ", ".join(unused_keys))

    used_keys = {name.casefold() for name in undeclared}
    shares_class = any(name.casefold() in used_keys for name in start_classes)
    if any(dataset.has_corrections for dataset in datasets) or (shares_class and not declared):
        leading: Sequence[str] = start_classes
    elif not declared and len(used_keys) > 2 and used_keys <= set(conic.CLASSES):
        leading = conic.CLASSES
    else:
        leading = ()
    classes = _deduplicate_names([*leading, *declared, *sorted(undeclared, key=str.casefold)]) or (DEFAULT_CLASS,)
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(f"the labels use {len(classes)} classes; the limit is {MAX_CLASS_COUNT}")
    return classes


def encode_labels(raw: RawImage, rules: LabelRules, classes: Sequence[str], codes: LabelCodes) -> LabeledImage:
    """Return the image of ``raw`` with its raw codes replaced by entries of ``codes``."""
    class_ids = {name.casefold(): class_id for class_id, name in enumerate(classes, 1)}
    image = raw.image
    is_used = np.bincount(image.labels[..., 1].ravel(), minlength=UNANNOTATED + 1) > 0
    has_pixels = is_used.copy()
    if image.points:
        is_used[image.points.codes] = True

    lookup = np.arange(UNANNOTATED + 1)
    for raw_code in np.flatnonzero(is_used[1:UNANNOTATED]) + 1:
        if raw_code == DELETED:
            lookup[raw_code] = codes.register_code([0], has_outline=False)
        elif raw_code == CLASSLESS or not raw.class_names:
            lookup[raw_code] = codes.register_code(class_ids.values())
        else:
            members = expand_class_name(raw.class_names[raw_code - 1], rules)
            if unknown := [name for name in members if name.casefold() not in class_ids]:
                raise InputError(
                    f"{raw.label_path}: the class {unknown[0]!r} is not one of the model's ({', '.join(classes)})"
                )
            lookup[raw_code] = codes.register_code(class_ids[name.casefold()] for name in members)

    if image.points:
        image = replace(image, points=image.points._replace(codes=lookup[image.points.codes]))
    if (lookup != np.arange(len(lookup)))[has_pixels].any():  # Otherwise memory-mapped labels stay on disk.
        labels = np.array(image.labels)
        labels[..., 1] = lookup[labels[..., 1]]
        image = replace(image, labels=labels)
    return image
