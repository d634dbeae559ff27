"""The pairing of true and predicted classes by name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nucensus.errors import InputError
from nucensus.formats.tables import normalize_column_name

type ClassMerges = Mapping[str, Sequence[str]]
"""The classes that each merged class replaces, in the truth and the prediction alike."""


class ClassPairing(NamedTuple):
    """Lookup tables from the class ids of the truth and of the prediction to common ids.

    Common ids 1 to ``len(class_names)`` are the truth's classes, which are scored. Ids after them belong to
    ``unscored_names``, the classes that only the prediction has.
    """

    class_names: tuple[str, ...]
    unscored_names: tuple[str, ...]
    true_ids: np.ndarray
    predicted_ids: np.ndarray

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.class_names + self.unscored_names

    def describe_unpaired_classes(self) -> list[str]:
        """Return a note on the classes that only the truth has, and on those that only the prediction has."""
        missing_names = [name for index, name in enumerate(self.class_names, 1) if index not in self.predicted_ids]
        notes = []
        if missing_names:
            notes.append(f"The prediction lacks these classes, which count as missed: {', '.join(missing_names)}.")
        if self.unscored_names:
            notes.append(
                f"The truth lacks these classes, which are in no class mean: {', '.join(self.unscored_names)}."
            )
        return notes


def parse_merges(arguments: Iterable[str]) -> dict[str, list[str]]:
    """Parse the values of ``--merge``.

    >>> parse_merges(["immune=lymphocyte, plasma"])
    {'immune': ['lymphocyte', 'plasma']}
    """
    merges: dict[str, list[str]] = {}
    for argument in arguments:
        name, separator, members = argument.partition("=")
        if not separator or not name.strip():
            raise InputError(f"--merge must have the form NAME=CLASS,CLASS, got {argument!r}")
        merges.setdefault(name.strip(), []).extend(filter(None, map(str.strip, members.split(","))))
    return merges


def pair_classes(
    true_names: Sequence[str], predicted_names: Sequence[str], merges: ClassMerges | None = None
) -> ClassPairing:
    """Pair classes by name, in any letter case, after applying ``merges`` to both lists.

    >>> pair_classes(["Plasma", "epithelial"], ["neutrophil", "epithelial", "plasma"]).predicted_ids
    array([0, 3, 2, 1])
    """
    merges = merges or {}
    merged_names = _index_merges(merges, [*true_names, *predicted_names])
    common_names: dict[str, str] = {}

    def build_lookup_table(names: Sequence[str]) -> np.ndarray:
        common_ids = [0]
        for name in names:
            merged_name = merged_names.get(normalize_column_name(name), name)
            key = normalize_column_name(merged_name)
            common_names.setdefault(key, merged_name)
            common_ids.append(list(common_names).index(key) + 1)
        return np.array(common_ids)

    true_ids = build_lookup_table(true_names)
    class_names = tuple(common_names.values())
    predicted_ids = build_lookup_table(predicted_names)
    unscored_names = tuple(common_names.values())[len(class_names) :]
    unpaired_names = [name for index, name in enumerate(class_names, 1) if index not in predicted_ids]
    unpaired_names = [name for name in unpaired_names if name not in merges]
    if unpaired_names and unscored_names:
        raise InputError(
            f"only the truth has {', '.join(unpaired_names)}, and only the prediction has {', '.join(unscored_names)}; "
            f"pair them with --merge {unpaired_names[0]}=CLASS,CLASS, or pass --merge {unpaired_names[0]}= "
            "if no predicted class corresponds to it"
        )
    return ClassPairing(class_names, unscored_names, true_ids, predicted_ids)


def _index_merges(merges: ClassMerges, class_names: Sequence[str]) -> dict[str, str]:
    """Return the merged name for the key of each class that ``merges`` names."""
    known_keys = set(map(normalize_column_name, class_names))
    merged_names: dict[str, str] = {}
    for merged_name, members in merges.items():
        if isinstance(members, str):
            raise InputError(f"merge[{merged_name!r}] must be a list of class names, got the string {members!r}")
        for member in members:
            if normalize_column_name(member) not in known_keys:
                raise InputError(f"cannot merge {member}: the classes are {', '.join(dict.fromkeys(class_names))}")
        for member in (merged_name, *members):
            if (previous_name := merged_names.setdefault(normalize_column_name(member), merged_name)) != merged_name:
                raise InputError(f"the class {member} is merged into both {previous_name} and {merged_name}")
    return merged_names


def remap_classes(labels: np.ndarray, common_ids: np.ndarray) -> np.ndarray:
    """Return an (H, W, 2) label map with its class ids looked up in ``common_ids``."""
    if np.array_equal(common_ids, np.arange(len(common_ids))):
        return labels
    return np.stack([labels[..., 0].astype(np.int64), common_ids[labels[..., 1]]], -1)


def merge_counts(counts: np.ndarray, common_ids: np.ndarray, class_count: int) -> np.ndarray:
    """Return (N, ``class_count``) counts of the common classes from the counts of the original ones."""
    return counts @ (common_ids[1:, None] == np.arange(1, class_count + 1))
