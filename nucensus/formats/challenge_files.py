"""The challenge's output files."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from nucensus import conic
from nucensus.formats.atomic import write_atomically
from nucensus.formats.metaimage import CompressedSlice, open_mha_writer
from nucensus.formats.stacks import open_npy_writer
from nucensus.formats.tables import format_csv

SEGMENTATION_DIRECTORY = "images/nuclear-segmentation-and-classification"
SEGMENTATION_FILE_NAME = "pred_seg.mha"
NPY_FILE_NAME = "pred_seg.npy"
COUNT_TABLE_FILE_NAME = "pred_count.csv"
_JSON_STEMS = {"epithelial": "epithelial-cell", "plasma": "plasma-cell", "connective": "connective-tissue-cell"}


class EncodedPatchPrediction(NamedTuple):
    """A compressed (256, 256, 2) label map, and its central count for each class."""

    labels: CompressedSlice
    counts: np.ndarray


class ClassMapping(NamedTuple):
    """The classes of the output files, and the output id of each model id. Index 0 is the background."""

    class_names: Sequence[str]
    output_ids: np.ndarray | None

    def encode_patch(self, label_map: np.ndarray, counts: np.ndarray) -> EncodedPatchPrediction:
        """Convert the model's class ids in ``label_map``, in place, and the order of ``counts``."""
        if self.output_ids is not None:
            label_map[..., 1] = self.output_ids[label_map[..., 1]]
            counts = counts[np.argsort(self.output_ids[1:])]
        return EncodedPatchPrediction(CompressedSlice.from_array(label_map), counts)


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\W_]|tissue|cells?|s$", "", name.casefold().strip())


def map_to_challenge_classes(class_names: Sequence[str]) -> ClassMapping:
    """Map ``class_names`` to the challenge's names and ids, if they are its six classes in any order or spelling.

    >>> names = ["Connective tissue", "Eosinophil", "Epithelial", "Lymphocytes", "Neutrophil", "Plasma cell"]
    >>> map_to_challenge_classes(names).output_ids
    array([0, 6, 5, 2, 3, 1, 4])
    """
    names = [_normalize_class_name(name) for name in class_names]
    if tuple(names) == conic.CLASSES:
        return ClassMapping(conic.CLASSES, None)
    if sorted(names) != sorted(conic.CLASSES):
        return ClassMapping(class_names, None)
    return ClassMapping(conic.CLASSES, np.array([0, *(conic.CLASSES.index(name) + 1 for name in names)]))


def get_count_file_names(class_names: Sequence[str]) -> list[str]:
    """Return the JSON file name of each class, or ``class-N`` for all if one name is invalid or not unique."""
    stems = [_JSON_STEMS.get(name, name.lower().replace(" ", "-")) for name in class_names]
    if len(set(stems)) < len(stems) or not all(re.fullmatch(r"\w[\w-]{0,60}", stem) for stem in stems):
        stems = [f"class-{class_id}" for class_id in range(1, len(stems) + 1)]
    return [f"{stem}-count.json" for stem in stems]


def list_prediction_files(
    class_names: Sequence[str], segmentation_directory: str = SEGMENTATION_DIRECTORY, *, write_npy: bool = False
) -> list[str]:
    """Return the relative paths of the files that ``write_predictions`` writes."""
    segmentation_path = PurePosixPath(segmentation_directory, SEGMENTATION_FILE_NAME).as_posix()
    npy_names = [NPY_FILE_NAME] if write_npy else []
    return [segmentation_path, *npy_names, COUNT_TABLE_FILE_NAME, *get_count_file_names(class_names)]


def write_predictions(
    output_directory: Path,
    patches: Iterable[EncodedPatchPrediction],
    patch_count: int,
    class_names: Sequence[str],
    *,
    segmentation_directory: str = SEGMENTATION_DIRECTORY,
    write_npy: bool = False,
) -> np.ndarray:
    """Stream ``patches`` to ``output_directory``, and return their (patch_count, class_count) central counts.

    No file gets its final name until all are written. ``write_npy`` adds the file that the organizers' script reads.
    """
    shape = (patch_count, conic.PATCH_SIZE, conic.PATCH_SIZE, 2)
    counts = np.zeros((patch_count, len(class_names)), np.int64)
    with ExitStack() as pending_renames:

        def get_temporary_path(*parts: str) -> Path:
            return pending_renames.enter_context(write_atomically(output_directory.joinpath(*parts)))

        with ExitStack() as open_files:
            mha_path = get_temporary_path(segmentation_directory, SEGMENTATION_FILE_NAME)
            append_to_mha = open_files.enter_context(open_mha_writer(mha_path, shape))
            if write_npy:
                npy_path = get_temporary_path(NPY_FILE_NAME)
                append_to_npy = open_files.enter_context(open_npy_writer(npy_path, shape, "<u2"))
            for patch_counts, patch in zip(counts, patches, strict=True):
                patch_counts[:] = patch.counts
                append_to_mha(patch.labels)
                if write_npy:
                    append_to_npy(patch.labels.array)
        texts = dict(zip(get_count_file_names(class_names), map(json.dumps, counts.T.tolist()), strict=True))
        texts[COUNT_TABLE_FILE_NAME] = format_csv([class_names, *counts.tolist()])
        for name, text in texts.items():
            get_temporary_path(name).write_text(text, encoding="utf-8", newline="")
    return counts
