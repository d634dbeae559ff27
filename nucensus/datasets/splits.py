"""Assignment of images to training and validation, the challenge's folds, and the rule for choosing a fold."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nucensus.datasets import split_table
from nucensus.datasets.data_config import LabelRules
from nucensus.datasets.labeled_image import LabeledImage, count_nuclei_by_code
from nucensus.errors import InputError
from nucensus.formats.lizard import COHORTS, get_cohort

FOLD_COUNT = 5


def assign_parts(
    directory: Path, images: Sequence[LabeledImage], rules: LabelRules, method: str = "auto", fold: int = 0
) -> list[str]:
    """Return "train", "valid" or "test" for each of the ``images`` of one data set. ``method`` is ``data.split``."""
    sources = [image.source for image in images]
    find_source = split_table.build_source_finder(sources)
    if unknown_names := [name for name in rules.held_out if not find_source(name)]:
        raise InputError(f"{directory}: held_out names {unknown_names[0]!r}, which is not a labeled image")
    held_out_sources = set(map(find_source, rules.held_out))

    listed_parts = split_table.read_parts(directory, sources) if method in ("auto", "all") else None
    if listed_parts:
        if unknown_parts := sorted(set(listed_parts.values()) - {"train", "valid", "test"}):
            raise InputError(
                f"{directory / split_table.FILE_NAME}: unknown part {unknown_parts[0]!r}; use train, valid or test"
            )
        parts = [listed_parts[source] for source in sources]
    elif method == "all" or (method == "auto" and held_out_sources):
        parts = ["train"] * len(images)
    else:
        parts = np.where(_select_held_out(images, method, fold), "valid", "train").tolist()
    if method == "all":
        parts = ["test" if part == "test" else "train" for part in parts]
    return ["valid" if source in held_out_sources else part for source, part in zip(sources, parts, strict=True)]


def _select_held_out(images: Sequence[LabeledImage], method: str, fold: int) -> np.ndarray:
    sources = [image.source for image in images]
    names, source_indices = np.unique(sources, return_inverse=True)
    if method == "five-fold":
        if fold >= FOLD_COUNT:
            raise InputError(f"five-fold has the folds 0 to {FOLD_COUNT - 1}, got {fold}")
        return compute_five_folds(sources)[fold]
    if method == "official" or (len(names) >= 100 and set(map(get_cohort, names)) == set(COHORTS)):
        return compute_official_folds(sources)[fold]
    is_partial = all(image.points and not image.points.exhaustive_mask.any() for image in images)
    if len(names) < (FOLD_COUNT if is_partial else 2):
        return np.zeros(len(images), bool)

    counts = np.array([count_nuclei_by_code(image.labels) for image in images])
    for row, image in zip(counts, images, strict=True):
        if image.points:
            row += np.bincount(image.points.codes, minlength=len(row))

    def rank_candidate(held_out: np.ndarray) -> tuple[int, float]:
        """Prefer the most classes left in training, then the lowest fold distance."""
        return -int(np.count_nonzero(counts[~held_out].sum(0))), compute_fold_distance(counts, held_out)

    rng = np.random.default_rng(0)
    held_out_count = max(1, round(len(names) / FOLD_COUNT))
    candidates = [rng.permutation(len(names))[source_indices] < held_out_count for _ in range(20)]
    return min(candidates, key=rank_candidate)


def compute_official_folds(sources: Sequence[str]) -> list[np.ndarray]:
    """Return the mask of held-out patches for each of the ten official folds. ``sources`` has each patch's image."""
    names, source_indices = np.unique(sources, return_inverse=True)
    _, cohort_indices, cohort_sizes = np.unique(list(map(get_cohort, names)), return_inverse=True, return_counts=True)
    train_count = math.floor(0.8 * len(names))
    if cohort_sizes.min() < 2 or len(names) - train_count < len(cohort_sizes):
        raise InputError("the official folds need several images of each cohort, named like consep_1")
    # The folds are those of scikit-learn's StratifiedShuffleSplit(10, train_size=0.8, test_size=0.2, random_state=5),
    # so every draw that it makes is made here too, including those whose results are unused.
    rng = np.random.RandomState(5)
    folds = []
    for _ in range(10):
        train_sizes = _apportion_count(train_count, cohort_sizes, rng)
        _apportion_count(len(names) - train_count, cohort_sizes - train_sizes, rng)
        is_held_out = np.zeros(len(names), bool)
        for cohort_index, train_size in enumerate(train_sizes):
            is_held_out[rng.permutation(np.flatnonzero(cohort_indices == cohort_index))[train_size:]] = True
        rng.permutation(train_count)
        rng.permutation(len(names) - train_count)
        folds.append(is_held_out[source_indices])
    return folds


def _apportion_count(total: int, sizes: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Divide ``total`` in proportion to ``sizes`` by the largest remainder method, with random tie-breaking."""
    remainders, quotas = np.modf(sizes / sizes.sum() * total)
    shares = quotas.astype(int)
    while shares.sum() < total:
        tied_indices = rng.permutation(np.flatnonzero(remainders == remainders.max()))
        shares[tied_indices[: total - shares.sum()]] += 1
        remainders[tied_indices] = -1
    return shares


def compute_five_folds(sources: Sequence[str]) -> list[np.ndarray]:
    """Return five masks that hold out each source once, stratified by cohort."""
    names, source_indices = np.unique(sources, return_inverse=True)
    if len(names) < FOLD_COUNT:
        raise InputError(f"five folds need at least five images, got {len(names)}")
    tie_breakers = np.random.default_rng(5).random(len(names))
    cohorts = np.array([get_cohort(name) for name in names])
    fold_indices = np.lexsort((tie_breakers, cohorts)).argsort() % FOLD_COUNT
    return [fold_indices[source_indices] == fold for fold in range(FOLD_COUNT)]


def compute_class_similarity(counts: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Return each class's fraction in training over its held-out fraction. ``counts`` is (patches, classes)."""
    train, valid = (part.sum(0) / max(1, part.sum()) for part in (counts[~held_out], counts[held_out]))
    return np.where(train == valid, 1, train / np.maximum(valid, 1e-9))


def compute_fold_distance(counts: np.ndarray, held_out: np.ndarray) -> float:
    """Return the ConvNeXt paper's sum of (similarity - 1)², which the chosen fold minimizes."""
    return float(np.square(compute_class_similarity(counts, held_out) - 1).sum())
