"""Scoring files of patches: label stacks, count tables and the challenge platform's JSON counts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nucensus import conic
from nucensus.evaluation.class_pairing import ClassPairing, merge_counts, pair_classes, remap_classes
from nucensus.evaluation.error_analysis import ScoredSamples
from nucensus.evaluation.evaluations import Evaluation, SampleLabels
from nucensus.evaluation.score_terms import compute_count_terms
from nucensus.evaluation.stack_matching import LabelStack, match_stacks
from nucensus.formats import count_tables, pannuke, stacks
from nucensus.formats.challenge_files import get_count_file_names
from nucensus.formats.count_tables import CountTable
from nucensus.formats.label_stacks import read_labels
from nucensus.jobs import scoring_inputs


def score_patch_files(true_path: Path, predicted_path: Path, options: scoring_inputs.ScoringOptions) -> Evaluation:
    """Score two label stacks or, if either file holds counts only, their counts."""
    predicted_file = scoring_inputs.locate_prediction(predicted_path, true_path)
    true_file = scoring_inputs.locate_truth(true_path, predicted_path, predicted_file)
    model = scoring_inputs.read_model_info(predicted_file, options.weights)
    notes: list[str] = []
    true_names = scoring_inputs.read_true_class_names(true_file, model.class_names, notes)
    predicted_names = model.class_names or scoring_inputs.infer_predicted_class_names(predicted_file, true_names, notes)
    pairing = pair_classes(true_names, predicted_names, options.merges)
    notes += pairing.describe_unpaired_classes()

    load_labels = None
    if scoring_inputs.is_stack_file(true_file) and scoring_inputs.is_stack_file(predicted_file):
        true_stack = _read_stack(true_file, true_names)
        predicted_stack = _read_stack(predicted_file, predicted_names)
        samples = _score_stacks(true_stack, predicted_stack, pairing, true_file)
        load_labels = partial(_load_patch_labels, true_stack, predicted_stack, pairing, true_file.parent)
    else:
        true_table = _read_counts(true_file, true_names)
        samples = _score_counts(true_table, _read_counts(predicted_file, predicted_names), pairing, notes)
    if model.trained_on and not samples.source_names:
        notes.append("Without a patch_info.csv, patches of images that the model was trained on cannot be told apart.")
    return Evaluation(samples, true_file, predicted_file, model.trained_on, notes, load_labels)


class _PannukeLabels(Sequence[np.ndarray]):
    """PanNuke's masks, converted to instance and class maps on access."""

    def __init__(self, path: Path) -> None:
        self.path, self.masks = path, pannuke.read_masks(path)

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, index: Any) -> Any:
        return pannuke.convert_masks(self.masks[index], self.path)


def _read_stack(path: Path, class_names: Sequence[str]) -> LabelStack:
    patches = _PannukeLabels(path) if path.name == pannuke.MASK_FILE_NAME else read_labels(path)
    return LabelStack(patches, len(class_names), str(path))


def _score_stacks(
    true_stack: LabelStack, predicted_stack: LabelStack, pairing: ClassPairing, true_file: Path
) -> ScoredSamples:
    patch_names = scoring_inputs.read_patch_info(true_file, len(true_stack.patches))
    statistics = match_stacks(true_stack, predicted_stack, pairing)
    return ScoredSamples.from_statistics(statistics, pairing.class_names, patch_names, pairing.unscored_names)


def _load_patch_labels(
    true_stack: LabelStack, predicted_stack: LabelStack, pairing: ClassPairing, directory: Path, indices: Sequence[int]
) -> list[SampleLabels]:
    image_paths = [path for path in (directory / "images.npy", directory / "images.mha") if path.exists()]
    image_stacks = map(stacks.read_patches, image_paths if true_stack.patches[0].shape[0] == conic.PATCH_SIZE else ())
    images = next((stack for stack in image_stacks if len(stack) == len(true_stack.patches)), None)
    return [
        SampleLabels(
            rgb=None if images is None else images[index],
            y_true=remap_classes(true_stack.get_patch(index), pairing.true_ids),
            y_pred=remap_classes(predicted_stack.get_patch(index), pairing.predicted_ids),
        )
        for index in indices
    ]


def _read_counts(path: Path, class_names: Sequence[str]) -> CountTable:
    if scoring_inputs.is_stack_file(path):
        return CountTable(path, _read_stack(path, class_names).count_central_nuclei())
    if path.suffix.lower() == ".json":
        return count_tables.read_json_counts([path.with_name(name) for name in get_count_file_names(class_names)])
    return count_tables.read_count_table(path, class_names)


def _score_counts(
    true_table: CountTable, predicted_table: CountTable, pairing: ClassPairing, notes: list[str]
) -> ScoredSamples:
    original_tables = true_table, predicted_table
    true_table, predicted_table = count_tables.drop_sum_rows(*original_tables)
    for original, table in zip(original_tables, (true_table, predicted_table), strict=True):
        if len(table.counts) < len(original.counts):
            notes.append(f"A row of {table.path} is the sum of the others, and is skipped.")

    patch_names = scoring_inputs.read_patch_info(true_table.path, len(true_table.counts))
    own_names = [names for names in true_table.other_columns if sorted(names) == sorted(patch_names)]
    if own_names:
        patch_names = own_names[0]
    elif any(sorted(names) == sorted(patch_names) for names in predicted_table.other_columns):
        true_table = replace(true_table, other_columns=[*true_table.other_columns, patch_names])
    predicted_rows, row_names = count_tables.pair_rows(true_table, predicted_table)
    if row_names is None and (true_table.other_columns or predicted_table.other_columns):
        notes.append("The tables share no column of names, so their rows are paired by position.")

    class_count = len(pairing.class_names)
    true_counts = merge_counts(true_table.counts, pairing.true_ids, class_count)
    predicted_counts = merge_counts(predicted_table.counts[predicted_rows], pairing.predicted_ids, class_count)
    terms = compute_count_terms(np.stack([true_counts, predicted_counts], 1))
    samples = ScoredSamples.from_terms(terms, pairing.class_names, patch_names)
    return replace(samples, names=patch_names or row_names or samples.names)
