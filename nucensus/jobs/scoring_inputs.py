"""Locating the truth and the prediction of an evaluation, and the files beside them that describe them."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from nucensus import conic
from nucensus.errors import InputError
from nucensus.evaluation.class_pairing import ClassMerges
from nucensus.evaluation.point_matching import MATCH_RADIUS_UM
from nucensus.formats import pannuke, stacks, tables
from nucensus.formats.challenge_files import SEGMENTATION_DIRECTORY, get_count_file_names
from nucensus.results import records

_JSON_COUNTS_PATTERN = "*-count.json"
_TRUE_STACKS = ("labels.npy", pannuke.MASK_FILE_NAME)
_PREDICTED_STACKS = ("pred_seg.mha", "pred_seg.npy")
_TRUE_TABLES = ("counts.csv",)
_PREDICTED_TABLES = ("pred_count.csv", _JSON_COUNTS_PATTERN)


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """The options of ``nucensus evaluate``. All but ``weights`` and ``merges`` apply to whole images only."""

    weights: str | None = None
    merges: ClassMerges = field(default_factory=dict)
    part: str | None = None
    mpp: float | None = None
    radius_um: float = MATCH_RADIUS_UM
    partial_points: bool = False
    skip_missing: bool = False


class ModelInfo(NamedTuple):
    """The class names of a prediction and the images that its model was trained on. Empty or None means unknown."""

    class_names: tuple[str, ...] = ()
    trained_on: tuple[str, ...] | None = None


def is_stack_file(path: Path) -> bool:
    return path.suffix.lower() in stacks.SUFFIXES


def holds_patch_labels(directory: Path) -> bool:
    """Return whether ``directory`` has a label stack, or a count table and no images."""
    has_only_tables = all(path.suffix in (".csv", ".txt") for path in directory.glob("[!.]*"))
    return any((directory / name).exists() for name in _TRUE_STACKS + _TRUE_TABLES * has_only_tables)


def locate_prediction(path: Path, true_path: Path) -> Path:
    """Return ``path``, or the stack or table in that directory. A table is preferred if the truth is one."""
    if true_path.is_file() and not is_stack_file(true_path):
        return _locate_file(path, _PREDICTED_TABLES, _TRUE_TABLES, _PREDICTED_STACKS, _TRUE_STACKS)
    return _locate_file(path, _PREDICTED_STACKS, _PREDICTED_TABLES, _TRUE_STACKS, _TRUE_TABLES)


def locate_truth(path: Path, prediction_argument: Path, predicted_file: Path) -> Path:
    """Return ``path``, or the stack or table in that directory, which is never a file of the prediction."""
    if is_stack_file(predicted_file):
        names = (*_TRUE_STACKS, *_PREDICTED_STACKS, *_TRUE_TABLES, *_PREDICTED_TABLES)
    else:
        names = (*_TRUE_TABLES, *_TRUE_STACKS, *_PREDICTED_TABLES, *_PREDICTED_STACKS)
    true_file = _locate_file(path, names)
    is_same_argument = path.samefile(prediction_argument)
    is_same_result = true_file.name.startswith("pred_") and not (path.is_file() and prediction_argument.is_file())
    is_same_result &= _find_result_directory(true_file).samefile(_find_result_directory(predicted_file))
    if not is_same_argument and (true_file.samefile(predicted_file) or is_same_result):
        raise InputError(f"{true_file} would be both the truth and the prediction; give the path of each file")
    return true_file


def _locate_file(path: Path, *name_groups: Sequence[str]) -> Path:
    """Return a file of the first group that the directory ``path`` has: at its usual place, or else at any depth."""
    if not path.is_dir():
        path.stat()
        return path
    for names, is_recursive in product(name_groups, (False, True)):
        for name in names:
            if is_recursive:
                candidates = sorted(path.rglob(name))
            else:
                candidates = [*sorted(path.glob(name)), *(path / SEGMENTATION_DIRECTORY).glob(name)]
            if name == _JSON_COUNTS_PATTERN:
                candidates = list({candidate.parent: candidate for candidate in candidates}.values())
            if len(candidates) > 1:
                raise InputError(
                    f"{path} holds {len(candidates)} files named {name}, such as {candidates[0]} and {candidates[1]}; "
                    "give one of them"
                )
            if candidates:
                return candidates[0]
    raise InputError(f"{path} holds none of {', '.join(chain(*name_groups))}")


def _find_result_directory(path: Path) -> Path:
    """Return the directory with the counts and the record of a file. Only ``pred_seg.mha`` lies below it."""
    if path.name == "pred_seg.mha":
        for directory in path.absolute().parents[:3]:
            if any((directory / name).exists() for name in ("pred_count.csv", "classes.txt")):
                return directory
    return path.parent


def read_model_info(path: Path, weights: str | None = None) -> ModelInfo:
    """Return what is stored with the stack or table ``path``. The checkpoint ``weights`` supplies what is not."""
    directory = _find_result_directory(path)
    is_standard_output = path.name.startswith(("pred_seg.", "pred_count.")) or path.match(_JSON_COUNTS_PATTERN)
    stored = ModelInfo()
    if is_standard_output:
        record = records.read_stored_record(directory)
        if isinstance(record, records.ResultRecord):
            stored = get_model_info(record)
        else:
            stored = ModelInfo(_read_output_class_names(directory))
    given = load_model_info(weights)
    class_names = stored.class_names or given.class_names or tables.read_class_names(directory / "classes.txt")
    return ModelInfo(class_names, given.trained_on if stored.trained_on is None else stored.trained_on)


def get_model_info(record: records.ResultRecord) -> ModelInfo:
    trained_on = record.model.get("trained_on")
    return ModelInfo(record.class_names, None if trained_on is None else tuple(map(str, trained_on)))


def load_model_info(weights: str | None) -> ModelInfo:
    if not weights:
        return ModelInfo()
    from nucensus.formats.checkpoints import load_checkpoint

    spec = load_checkpoint(weights).spec
    return ModelInfo(tuple(spec.classes), spec.trained_on)


def _read_output_class_names(directory: Path) -> tuple[str, ...]:
    """``process.py`` writes no record, but the header of its table lists the classes in the order of their ids."""
    table_path = directory / "pred_count.csv"
    header = next(csv.reader(tables.read_text(table_path).splitlines()[:1]), []) if table_path.is_file() else []
    class_names = tuple(map(tables.unescape_formula, header))
    if class_names and all((directory / name).exists() for name in get_count_file_names(class_names)):
        return class_names
    return ()


def read_true_class_names(true_file: Path, predicted_names: Sequence[str], notes: list[str]) -> tuple[str, ...]:
    """Return the truth's class names. Without any, its ids are the challenge's unless the model has other classes."""
    if class_names := read_model_info(true_file).class_names:
        return class_names
    if true_file.name == pannuke.MASK_FILE_NAME:
        return pannuke.CLASSES
    if not predicted_names or set(conic.CLASSES) <= set(map(tables.normalize_column_name, predicted_names)):
        return conic.CLASSES
    if is_stack_file(true_file):
        notes.append(f"The truth has no classes.txt, so its class ids are read as {', '.join(predicted_names)}.")
    return tuple(predicted_names)


def infer_predicted_class_names(predicted_file: Path, true_names: Sequence[str], notes: list[str]) -> tuple[str, ...]:
    """Return the class names of a prediction that stores none: the truth's, unless it is the challenge's file."""
    class_names = tuple(true_names)
    if class_names == conic.CLASSES or not is_stack_file(predicted_file):
        return class_names
    is_permutation = sorted(map(tables.normalize_column_name, true_names)) == sorted(conic.CLASSES)
    if is_permutation and predicted_file.name in _PREDICTED_STACKS:
        class_names = conic.CLASSES
    notes.append(f"The prediction has no classes.txt, so its class ids are read as {', '.join(class_names)}.")
    return class_names


def read_patch_info(true_file: Path, patch_count: int) -> list[str]:
    """Return the names in the ``patch_info.csv`` beside a stack or a ``counts.csv``; empty if there is none."""
    path = true_file.with_name("patch_info.csv")
    if not path.exists() or not (is_stack_file(true_file) or true_file.name in _TRUE_TABLES):
        return []
    names = tables.read_patch_names(path)
    if len(names) != patch_count:
        raise InputError(f"{path} has {len(names)} rows, and {true_file} has {patch_count} patches")
    return names
