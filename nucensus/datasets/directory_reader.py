"""Reading one labeled directory, in whichever format it has."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from nucensus import conic
from nucensus.datasets import split_table
from nucensus.datasets.array_datasets import SourceSelector, read_challenge_arrays, read_pannuke_folds
from nucensus.datasets.data_config import LabelRules
from nucensus.datasets.image_datasets import read_labeled_images
from nucensus.datasets.label_pairing import pair_label_files
from nucensus.datasets.raw_labels import MAX_CLASS_COUNT, RawDataset
from nucensus.errors import InputError
from nucensus.formats import lizard, pannuke, tables
from nucensus.formats.discovery import list_visible_files


def read_directory(
    directory: Path, rules: LabelRules, part: str | None = None, fallback_images: Mapping[str, Path] | None = None
) -> RawDataset:
    """Read and validate the labels under ``directory``.

    ``part`` selects one part of its ``split.csv``. ``fallback_images`` gives, by name, the image of a label file
    that has none in ``directory``.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")

    def select_sources(sources: Sequence[str]) -> Collection[str]:
        if part is None:
            return set(sources)
        if (parts := split_table.read_parts(directory, sources)) is None:
            raise InputError(f"{directory} has no split.csv to take the part {part!r} from")
        if not (selected := {source for source in parts if parts[source] == split_table.normalize_part(part)}):
            raise InputError(f"split.csv has the parts {', '.join(sorted(set(parts.values())))}, and no {part!r}")
        return selected

    dataset = RawDataset(directory, declared_classes=tables.read_class_names(directory / "classes.txt"))
    paths = list(list_visible_files(directory))
    if (directory / "labels.npy").exists():
        dataset.images = list(read_challenge_arrays(directory, rules.mpp, select_sources))
        _name_numbered_classes(dataset, is_conic=True)
    elif folds := pannuke.find_folds(paths):
        dataset.images = list(read_pannuke_folds(folds, rules.mpp, select_sources))
        dataset.declared_classes = dataset.declared_classes or pannuke.CLASSES
        _name_numbered_classes(dataset, is_conic=False)
    else:
        _read_images_and_results(dataset, paths, rules, select_sources, fallback_images)
    if not dataset.images:
        raise InputError(f"{directory}: its label files are empty")
    return dataset


def _read_images_and_results(
    dataset: RawDataset,
    paths: Sequence[Path],
    rules: LabelRules,
    select_sources: SourceSelector,
    fallback_images: Mapping[str, Path] | None,
) -> None:
    """Add the images that have label files, and the inputs of the results that a user corrected."""
    directory = dataset.directory
    all_results = []
    if any(path.name == "result.json" for path in paths):
        from nucensus.datasets.result_labels import ResultLabels
        from nucensus.formats.manifest import MANIFEST_FILE_NAME
        from nucensus.results.records import find_results

        all_results = [ResultLabels(result) for result in find_results(directory)]
        generated_directories = {labels.result.directory for labels in all_results}
        generated_directories |= {path.parent for path in directory.rglob(MANIFEST_FILE_NAME)} - {directory}
        paths = [path for path in paths if generated_directories.isdisjoint(path.parents)]
        if directory in generated_directories:  # The classes.txt of a stack's result is not the user's.
            dataset.declared_classes = ()
    corrected_results = list(filter(None, all_results))
    groups = pair_label_files(directory, paths, fallback_images)
    if all_results and not groups and not corrected_results:
        raise InputError(
            f"{directory}: no result has corrections or an edited nuclei.geojson, and a model's own output is not a "
            "label; correct some nuclei with `nucensus view`"
        )
    if not groups and not corrected_results:
        raise InputError(
            f"{directory} has no labels: expected labels.npy, masks.npy, corrected results, or images with "
            ".geojson, .xml, .mat, .csv or mask files"
        )
    names = [group.name for group in groups] + [labels.result.name for labels in corrected_results]
    selected_names = select_sources(names)
    read_labeled_images(dataset, [group for group in groups if group.name in selected_names], rules)
    _name_numbered_classes(dataset, is_conic=all(lizard.get_cohort(name) in lizard.COHORTS for name in names))
    for labels in corrected_results:
        if labels.result.name in selected_names:
            dataset.images += labels.read_images(dataset)
            dataset.has_corrections = True
    dataset.excluded["results without corrections"] += len(all_results) - len(corrected_results)
    inactive_count = sum(labels.corrections.inactive_count for labels in all_results)
    dataset.excluded["corrections of an input that has since changed"] += inactive_count


def get_max_class_id(labels: np.ndarray, point_codes: np.ndarray | None = None) -> int:
    """Return the highest class number among the raw codes of an (H, W, 2) label map and of its points."""
    codes = labels[..., 1]
    max_id = int(codes.max(initial=0, where=codes <= MAX_CLASS_COUNT))
    return max_id if point_codes is None else int(point_codes.max(initial=max_id, where=point_codes <= MAX_CLASS_COUNT))


def get_default_class_names(max_class_id: int, is_conic: bool) -> tuple[str, ...]:
    """Return the names of numbered classes that no ``classes.txt`` names. A single class counts as none."""
    if is_conic and max_class_id == len(conic.CLASSES):
        return conic.CLASSES
    return tuple(f"class {class_id}" for class_id in range(1, max_class_id + 1)) if max_class_id > 1 else ()


def _name_numbered_classes(dataset: RawDataset, *, is_conic: bool) -> None:
    """Set ``class_names`` of each image with numbered classes, and check all names against ``classes.txt``."""
    declared_keys = {name.casefold() for name in dataset.declared_classes}
    max_class_id = 0
    for raw in dataset.images:
        if raw.class_names is None:
            class_id = get_max_class_id(raw.image.labels, raw.image.points.codes if raw.image.points else None)
            max_class_id = max(max_class_id, class_id)
            if class_id > len(declared_keys) > 0:
                raise InputError(f"{raw.label_path} has class id {class_id}; classes.txt names {len(declared_keys)}")
        elif declared_keys and (unknown := [name for name in raw.class_names if name.casefold() not in declared_keys]):
            raise InputError(f"{raw.label_path}: the class {unknown[0]!r} is not in classes.txt")

    if not dataset.declared_classes:
        dataset.declared_classes = get_default_class_names(max_class_id, is_conic)
        known_keys = {name.casefold() for name in dataset.declared_classes}
        label_keys = {name.casefold() for raw in dataset.images for name in raw.class_names or ()}
        if known_keys and not label_keys <= known_keys:
            raise InputError(f"{dataset.directory} mixes named with numbered classes: list them in classes.txt")
    for index, raw in enumerate(dataset.images):
        if raw.class_names is None:
            dataset.images[index] = raw._replace(class_names=dataset.declared_classes)
