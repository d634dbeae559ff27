"""Conversion of labeled images to the challenge's training arrays."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from nucensus import conic
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.datasets.loading import read_dataset
from nucensus.errors import InputError
from nucensus.formats.atomic import write_atomically
from nucensus.formats.stacks import open_npy_writer
from nucensus.formats.tables import format_csv

log = logging.getLogger(__name__)

OUTPUT_FILE_NAMES = ("images.npy", "labels.npy", "counts.csv", "patch_info.csv", "classes.txt")
_MAX_LISTED_NAMES = 10


def prepare_patches(
    dataset_directory: Path, output_directory: Path, *, part: str | None = None, mpp: float | None = None
) -> None:
    """Write the complete patches of a data set, or of one ``part`` of it, and name the images that have none."""
    for name in OUTPUT_FILE_NAMES:
        if (output_directory / name).exists():
            raise InputError(f"{output_directory / name} exists: choose another output directory")
    images, classes = read_dataset(dataset_directory, mpp, part)
    patches = extract_complete_patches(images, len(classes))
    requirement = (
        f"no area of {conic.PATCH_SIZE} x {conic.PATCH_SIZE} pixels at {conic.MPP} µm/px in which every nucleus has "
        "an outline and a class; `nucensus train` reads such labels directly"
    )
    if not patches:
        raise InputError(f"{dataset_directory} has {requirement}")
    used_sources = {patch.source for patch in patches}
    if skipped := sorted({image.source for image in images} - used_sources):
        listed_names = ", ".join(skipped[:_MAX_LISTED_NAMES]) + ", ..." * (len(skipped) > _MAX_LISTED_NAMES)
        log.warning("skipped %d images (%s), which have %s", len(skipped), listed_names, requirement)
    write_patch_arrays(patches, classes, output_directory)
    log.info("%d patches from %d images in %s", len(patches), len(used_sources), output_directory)


def extract_complete_patches(images: Iterable[LabeledImage], class_count: int) -> list[LabeledImage]:
    """Return the challenge patches of ``images`` in which every pixel is background or a nucleus of one class."""
    patches = (patch for image in images for patch in image.extract_patches())
    return [patch for patch in patches if patch.labels[..., 1].max() <= class_count]


def write_patch_arrays(patches: Sequence[LabeledImage], classes: Sequence[str], output_directory: Path) -> None:
    """Write the two arrays, ``counts.csv``, ``patch_info.csv`` and, for classes other than CoNIC's, ``classes.txt``."""
    counts = [conic.count_central_nuclei(patch.labels, len(classes)).tolist() for patch in patches]
    texts = {
        "counts.csv": format_csv([classes, *counts]),
        "patch_info.csv": format_csv([["patch_info"], *([patch.name] for patch in patches)]),
    }
    if tuple(classes) != conic.CLASSES:
        texts["classes.txt"] = "\n".join(classes) + "\n"
    stacks = {
        "images.npy": ("|u1", [patch.image for patch in patches]),
        "labels.npy": ("<u2", [patch.labels for patch in patches]),
    }
    with ExitStack() as exit_stack:  # No file is renamed into place until all are written.
        for name, (dtype, arrays) in stacks.items():
            partial_path = exit_stack.enter_context(write_atomically(output_directory / name))
            with open_npy_writer(partial_path, (len(arrays), *arrays[0].shape), dtype) as append_array:
                for array in arrays:
                    append_array(array)
        for name, text in texts.items():
            partial_path = exit_stack.enter_context(write_atomically(output_directory / name))
            partial_path.write_text(text, encoding="utf-8", newline="")
