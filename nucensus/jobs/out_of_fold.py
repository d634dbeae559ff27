"""The predictions of each fold's model for the images that it held out."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from nucensus import conic
from nucensus.datasets.labeled_image import LabeledImage
from nucensus.formats.atomic import write_atomically, write_text
from nucensus.formats.stacks import open_npy_writer
from nucensus.jobs.preparation import extract_complete_patches, write_patch_arrays
from nucensus.runtime.engine import load_engine
from nucensus.training.validation import predict_segmentations

log = logging.getLogger(__name__)


def write_out_of_fold_predictions(
    images_by_checkpoint: Mapping[Path, Sequence[LabeledImage]], classes: Sequence[str], directory: Path, device: str
) -> None:
    """Write the held-out patches to ``directory/truth``, and their predictions to ``directory/predicted``.

    The patches are in the order of the folds, which depends on the data alone, so runs can be compared.
    """
    patches_by_checkpoint = {
        checkpoint: extract_complete_patches(images, len(classes))
        for checkpoint, images in images_by_checkpoint.items()
    }
    all_patches = [patch for patches in patches_by_checkpoint.values() for patch in patches]
    if not all_patches:
        log.warning("no out-of-fold predictions: no image has a fully outlined and classified 256 x 256 patch")
        return
    write_patch_arrays(all_patches, classes, directory / "truth")
    shape = (len(all_patches), conic.PATCH_SIZE, conic.PATCH_SIZE, 2)
    with (
        write_atomically(directory / "predicted" / "pred_seg.npy") as partial_path,
        open_npy_writer(partial_path, shape, "<u2") as append_array,
    ):
        for checkpoint, patches in patches_by_checkpoint.items():
            for segmentation in predict_segmentations(load_engine(checkpoint, device=device), patches):
                append_array(segmentation.build_label_map())
    write_text(directory / "predicted" / "classes.txt", "\n".join(classes) + "\n")
    log.info("out-of-fold predictions of %d patches in %s", len(all_patches), directory)
