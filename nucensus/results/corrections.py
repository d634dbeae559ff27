"""A user's corrections of one result: ``corrections.json``, and its application to a nuclei table.

The file is an ordered list of edits. An edit holds positions, never nucleus ids, so it also applies to a later
prediction of the same input. Each change replaces the file atomically under a lock.
"""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import filelock
import numpy as np
import pandas as pd
import xxhash
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from nucensus.config import validate_settings
from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats.atomic import write_atomically
from nucensus.results.records import ResultRecord, read_result_record

CORRECTIONS_FILE_NAME = "corrections.json"
FORMAT_VERSION = 1
MIN_MATCH_RADIUS_UM = 2.0
"""A correction matches a nucleus within this distance of its centroid, or within its equivalent radius if larger."""
_CANDIDATE_COUNT = 4
_POINT_TYPES = {"patch": "int64", "x": "float64", "y": "float64", "action": object, "class": object, "is_missed": bool}

Action = Literal["classify", "confirm", "add", "delete", "add_class"]
ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, pattern=r"^[^\x00-\x1f]*$")]


class TurnedFrame(BaseModel):
    """The frame of a version 1 result whose input has an EXIF ``orientation``, with its size after turning."""

    orientation: int = Field(ge=2, le=8)
    width: PositiveInt
    height: PositiveInt

    def convert_to_stored(self, points: np.ndarray) -> np.ndarray:
        """Return (n, 2) ``points`` (x, y) in the frame in which the file stores its pixels."""
        x, y = points.T
        if self.orientation in (2, 3, 6, 7):
            x = self.width - x
        if self.orientation in (3, 4, 7, 8):
            y = self.height - y
        return np.column_stack([y, x] if self.orientation >= 5 else [x, y])


class Edit(BaseModel):
    """One user action. ``points`` are (x, y) in the input's pixels, or in those of ``patch``.

    Edits that share an ``id`` are undone together. The digests identify the input and the prediction that the user saw.
    """

    model_config = ConfigDict(extra="forbid")

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    action: Action
    class_name: ClassName | None = None
    patch: NonNegativeInt = 0
    points: list[tuple[FiniteFloat, FiniteFloat]] = []
    input_digest: str
    prediction_digest: str | None = None
    turned_frame: TurnedFrame | None = None

    @model_validator(mode="after")
    def require_class_name(self) -> Self:
        if self.class_name is None and self.action != "delete":
            raise InputError(f"the action {self.action} requires a class_name")
        return self


class _CorrectionsFile(BaseModel):
    format_version: Literal[1]
    edits: list[Edit]


@dataclass(frozen=True)
class Corrections:
    """The net effect of a result's edits. ``len()`` is the number of corrected positions.

    Attributes
    ----------
    points : pandas.DataFrame
        One row per position, oldest first, in the frame of the result's nuclei. The columns are ``patch`` (0 unless
        the input is a stack), ``x``, ``y``, ``action`` (classify, confirm, add or delete), ``class`` (None for
        delete) and ``is_missed``, which is true if the user marked the position as absent from this very prediction.
    class_names : tuple of str
        Every class that was added or assigned, in order of first use. The model may have some of them.
    inactive_count : int
        Number of edits that are kept but not applied, because they were made on an input with other content.
    """

    points: pd.DataFrame
    class_names: tuple[str, ...] = ()
    inactive_count: int = 0

    def __len__(self) -> int:
        return len(self.points)

    def extend_class_names(self, model_classes: Sequence[str]) -> list[str]:
        """Return ``model_classes``, followed by the user's classes that it lacks."""
        return list(dict.fromkeys([*model_classes, *self.class_names]))


def read_edits(result_directory: Path) -> list[Edit]:
    """Return the edits in ``result_directory``, oldest first; an empty list if it has no corrections file."""
    path = result_directory / CORRECTIONS_FILE_NAME
    if not path.exists():
        return []
    with wrap_read_errors(path):
        content = json.loads(path.read_bytes())
        if content.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(
                f"format version {content['format_version']} is newer than {FORMAT_VERSION}; upgrade Nucensus"
            )
        return validate_settings(_CorrectionsFile, content).edits


@contextmanager
def update_edits(result_directory: Path) -> Iterator[list[Edit]]:
    """Yield the stored edits as a list to modify. It is on disk when the block ends; other writers wait."""
    with filelock.FileLock(result_directory / ".corrections.lock"):
        edits = read_edits(result_directory)
        yield edits
        lines = ",\n".join(edit.model_dump_json(exclude_none=True) for edit in edits)
        with write_atomically(result_directory / CORRECTIONS_FILE_NAME) as partial, partial.open("wb") as file:
            file.write(f'{{"format_version": {FORMAT_VERSION}, "edits": [\n{lines}\n]}}\n'.encode())
            file.flush()
            os.fsync(file.fileno())


def compute_prediction_digest(record: ResultRecord) -> str:
    """Return a digest of everything that determines the nuclei of ``record``."""
    fingerprint = json.dumps(record.made_from.model_dump(exclude_defaults=True), sort_keys=True)
    return xxhash.xxh3_64_hexdigest(fingerprint.encode())


def replay_edits(edits: Sequence[Edit], record: ResultRecord) -> Corrections:
    """Return the net effect of the ``edits`` that were made on the input of ``record``, in the frame of its nuclei.

    A later edit at the same position replaces an earlier one.
    """
    active_edits = [edit for edit in edits if edit.input_digest == record.made_from.input]
    prediction_digest = compute_prediction_digest(record)
    missed_positions = set()
    # A model that was fine-tuned on several inputs has one spelling of each class.
    model_names = {name.casefold(): name for name in record.class_names}
    class_names = {
        edit.class_name: model_names.get(edit.class_name.casefold(), edit.class_name)
        for edit in active_edits
        if edit.class_name
    }
    latest: dict[tuple[int, float, float], tuple[str, str | None]] = {}
    for edit in active_edits:
        points = np.array(edit.points, float).reshape(-1, 2)
        if edit.turned_frame and record.format_version > 1:
            points = edit.turned_frame.convert_to_stored(points)
        for x, y in points.round(2).tolist():
            position = edit.patch, x, y
            latest.pop(position, None)
            latest[position] = edit.action, class_names.get(edit.class_name or "")
            if edit.action == "add" and edit.prediction_digest == prediction_digest:
                missed_positions.add(position)
    rows = [(*position, *state, position in missed_positions) for position, state in latest.items()]
    return Corrections(
        pd.DataFrame(rows, columns=list(_POINT_TYPES), dtype=object).astype(_POINT_TYPES),
        tuple(dict.fromkeys(class_names.values())),
        len(edits) - len(active_edits),
    )


def read_corrections(result_directory: Path) -> Corrections:
    """Return the corrections of the result in ``result_directory``; empty if it has none."""
    if edits := read_edits(result_directory):
        return replay_edits(edits, read_result_record(result_directory))
    return Corrections(pd.DataFrame(columns=list(_POINT_TYPES)).astype(_POINT_TYPES))


def match_points(table: pd.DataFrame, points: pd.DataFrame, mpp: float) -> np.ndarray:
    """Pair ``points`` one to one with the nuclei of ``table``, nearest pairs first.

    Parameters
    ----------
    table : pandas.DataFrame
        Nuclei of one image or patch, with ``x``, ``y`` and ``area_um2``.
    points : pandas.DataFrame
        Positions in the same image or patch, with ``x`` and ``y``. Those with ``is_missed`` match no nucleus.
    mpp : float
        Pixel size of both, in µm.

    Returns
    -------
    numpy.ndarray
        For each point, the row position of its nucleus in ``table``, or -1.
    """
    rows = np.full(len(points), -1)
    if not len(points) or not len(table):
        return rows
    from scipy.spatial import KDTree

    radii = np.fmax(np.sqrt(table["area_um2"].to_numpy(float) / np.pi), MIN_MATCH_RADIUS_UM) / mpp
    tree = KDTree(table[["x", "y"]].to_numpy(float), balanced_tree=False, compact_nodes=False)
    distances, candidates = tree.query(points[["x", "y"]].to_numpy(float), k=_CANDIDATE_COUNT)
    is_match = distances <= np.append(radii, -1)[candidates]
    if "is_missed" in points:
        is_match[points["is_missed"].to_numpy()] = False
    point_indices, ranks = np.nonzero(is_match)
    order = np.argsort(distances[point_indices, ranks], kind="stable")
    matched_rows: set[int] = set()
    for point_index, row in zip(point_indices[order], candidates[point_indices, ranks][order], strict=True):
        if rows[point_index] < 0 and row not in matched_rows:
            rows[point_index] = row
            matched_rows.add(row)
    return rows


def apply_corrections(table: pd.DataFrame, corrections: Corrections, mpp: float, patch: int = 0) -> pd.DataFrame:
    """Return a corrected copy of a nuclei table.

    Parameters
    ----------
    table : pandas.DataFrame
        The model's nuclei, with the columns of ``nuclei.csv``.
    corrections : Corrections
        From ``read_corrections``.
    mpp : float
        Pixel size of the input in µm.
    patch : int
        Index of the patch that ``table`` describes, for a stack.

    Returns
    -------
    pandas.DataFrame
        The table without its deleted nuclei, with a new index. ``class`` is categorical, and its categories end with
        the user's classes. The new column ``correction`` is "", "confirmed", "reclassified" or "added". A labeled
        position that matches no nucleus is appended with a new ``id``, and NaN in the columns that the model measures.
    """
    points = corrections.points[corrections.points["patch"] == patch]
    rows = match_points(table, points, mpp)
    is_deletion = (points["action"] == "delete").to_numpy()
    model_classes = table["class"].astype("category")
    class_names = corrections.extend_class_names(list(model_classes.cat.categories))
    assigned_codes = pd.Index(class_names).get_indexer(points["class"])

    codes = model_classes.cat.codes.to_numpy().astype(np.int32)
    states = np.zeros(len(table), np.int8)
    is_label = (rows >= 0) & ~is_deletion
    states[rows[is_label]] = np.where(codes[rows[is_label]] == assigned_codes[is_label], 1, 2)
    codes[rows[is_label]] = assigned_codes[is_label]
    is_kept = np.ones(len(table), bool)
    is_kept[rows[(rows >= 0) & is_deletion]] = False

    corrected = table[is_kept].reset_index(drop=True)
    is_addition = (rows < 0) & ~is_deletion
    if addition_count := int(is_addition.sum()):
        first_id = int(table["id"].to_numpy().max(initial=0)) + 1
        additions = points.loc[is_addition, ["x", "y"]].assign(id=np.arange(addition_count) + first_id)
        corrected = pd.concat([corrected, additions], ignore_index=True)
    corrected["class"] = pd.Categorical.from_codes(np.append(codes[is_kept], assigned_codes[is_addition]), class_names)
    corrected["correction"] = pd.Categorical.from_codes(
        np.append(states[is_kept], np.full(addition_count, 3)), ["", "confirmed", "reclassified", "added"]
    )
    return corrected
