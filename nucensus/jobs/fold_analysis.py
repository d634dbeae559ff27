"""Comparison of the official folds by their class distributions."""

from pathlib import Path
from typing import Any

import numpy as np

from nucensus import conic
from nucensus.datasets.splits import compute_class_similarity, compute_fold_distance, compute_official_folds
from nucensus.errors import InputError
from nucensus.formats import tables
from nucensus.formats.count_tables import read_count_table


def compare_folds(dataset_directory: Path) -> tuple[dict[str, Any], np.ndarray]:
    """Return each official fold's size, class similarity and distance, with the ``best`` index; and class totals."""
    counts = read_count_table(dataset_directory / "counts.csv", conic.CLASSES).drop_sum_row().counts
    names = tables.read_patch_names(dataset_directory / "patch_info.csv")
    if len(names) != len(counts):
        raise InputError(f"{dataset_directory}: counts.csv has {len(counts)} rows and patch_info.csv {len(names)}")
    rows: list[dict[str, Any]] = [
        {
            "train": int((~held_out).sum()),
            "valid": int(held_out.sum()),
            "distance": compute_fold_distance(counts, held_out),
            "similarity": dict(zip(conic.CLASSES, compute_class_similarity(counts, held_out).tolist(), strict=True)),
        }
        for held_out in compute_official_folds([tables.get_source_name(name) for name in names])
    ]
    result = {"best": int(np.argmin([row["distance"] for row in rows])), "folds": rows}
    return result, counts.sum(0)


def format_folds(result: dict[str, Any]) -> str:
    """Return the result of ``compare_folds`` as a text table."""
    lines = [
        f"{index:4}  {fold['train']:5}  {fold['valid']:5}  {fold['distance']:8.4f}"
        + "  best" * (index == result["best"])
        for index, fold in enumerate(result["folds"])
    ]
    return "\n".join(["fold  train  valid  distance", *lines])
