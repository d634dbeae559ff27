"""Data sets of patches in .npy arrays: the challenge's, and PanNuke."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from nucensus import conic
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.datasets.mask_labels import fill_missing_classes
from nucensus.datasets.raw_labels import MAX_CLASS_COUNT, LabelFrame, RawImage
from nucensus.errors import InputError
from nucensus.formats import pannuke, stacks, tables
from nucensus.formats.label_stacks import read_labels, validate_labels
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ArraySource
from nucensus.label_maps import relabel_sequential, stack_labels

type SourceSelector = Callable[[Sequence[str]], Collection[str]]
"""Takes the names of all source images of a data set, and returns those to read."""


def read_challenge_arrays(directory: Path, mpp: float | None, select_sources: SourceSelector) -> Iterator[RawImage]:
    """Yield the patches of ``images.npy`` and ``labels.npy``. Labels of type uint16 stay memory-mapped."""
    if mpp not in (None, conic.MPP):
        raise InputError(f"the challenge's arrays are at {conic.MPP} µm/px, so --mpp cannot apply to them")
    label_path, info_path = directory / "labels.npy", directory / "patch_info.csv"
    images, labels = stacks.read_patches(directory / "images.npy"), read_labels(label_path)
    names = tables.read_patch_names(info_path) if info_path.exists() else [f"patch{n}" for n in range(len(images))]
    expected_shape = (len(images), conic.PATCH_SIZE, conic.PATCH_SIZE, 2)
    if labels.shape != expected_shape or len(names) != len(images):
        raise InputError(
            f"{directory}: expected labels.npy of shape {expected_shape} and {len(images)} rows in patch_info.csv, "
            f"got {labels.shape} and {len(names)}"
        )
    sources = [tables.get_source_name(name) for name in names]
    selected_sources = select_sources(sources)
    for index, (name, source) in enumerate(zip(names, sources, strict=True)):
        if source in selected_sources:
            patch = validate_labels(labels[index], f"{label_path}, patch {index}", MAX_CLASS_COUNT)
            if patch.dtype != np.uint16:
                patch = stack_labels(relabel_sequential(patch[..., 0]), patch[..., 1])
            yield RawImage(LabeledImage(name, images[index], fill_missing_classes(patch), source), None, label_path)


def read_pannuke_folds(
    folds: Sequence[pannuke.Fold], mpp: float | None, select_sources: SourceSelector
) -> Iterator[RawImage]:
    """Yield PanNuke's patches at the model's pixel size. With several folds, each fold is one source."""
    all_masks = [pannuke.read_masks(fold.mask_path) for fold in folds]
    all_sources = [
        [fold.name if len(folds) > 1 else f"{fold.name}_{index:04d}" for index in range(len(masks))]
        for fold, masks in zip(folds, all_masks, strict=True)
    ]
    selected_sources = select_sources([source for sources in all_sources for source in sources])
    for fold, masks, sources in zip(folds, all_masks, all_sources, strict=True):
        images = stacks.read_patches(fold.image_path)
        if masks.shape[:3] != (len(images), conic.PATCH_SIZE, conic.PATCH_SIZE):
            raise InputError(f"{fold.mask_path}: its shape {masks.shape} does not fit {len(images)} images")
        for index, source in enumerate(sources):
            if source in selected_sources:
                reader = ResampledReader(ArraySource(images[index]), mpp or pannuke.MPP, conic.MPP)
                labels = pannuke.convert_masks(masks[index], fold.mask_path)
                labels = LabelFrame.from_reader(reader).resample_labels(labels)
                pixels = np.ascontiguousarray(reader.read(0, 0, *reader.shape))
                yield RawImage(LabeledImage(f"{fold.name}_{index:04d}", pixels, labels, source), None, fold.mask_path)
