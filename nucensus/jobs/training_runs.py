"""Training one model, or one per fold."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nucensus.datasets.loading import read_split
from nucensus.errors import UsageError
from nucensus.formats.atomic import write_text
from nucensus.jobs.out_of_fold import write_out_of_fold_predictions
from nucensus.training.processes import join_process_group
from nucensus.training.recipe import Recipe
from nucensus.training.trainer import Trainer
from nucensus.training.validation import format_validation_scores, get_selection_key

log = logging.getLogger(__name__)

FOLD_COUNT = 5


def train_model(
    recipe: Recipe,
    dataset_directories: Sequence[Path],
    run_directory: Path,
    *,
    minutes: float | None = None,
    device: str = "auto",
    validate: bool = True,
    cross_validate: bool = False,
) -> None:
    """Train one model into ``run_directory`` or, with ``cross_validate``, one for each of five folds."""
    if cross_validate and not validate:
        raise UsageError("--cross-validate cannot be combined with --no-validate")
    with join_process_group(device) as device:

        def create_trainer(recipe: Recipe, directory: Path) -> Trainer:
            split = read_split(dataset_directories, recipe.data, start_model=recipe.network.start_from, device=device)
            return Trainer(recipe, split, directory, device=device, validate=validate)

        if not cross_validate:
            create_trainer(recipe, run_directory).train(minutes)
            return
        fold_scores, held_out_images = [], {}
        for fold in range(FOLD_COUNT):
            fold_recipe = replace(recipe, data=replace(recipe.data, split="five-fold", fold=fold))
            trainer = create_trainer(fold_recipe, run_directory / f"fold{fold}")
            history = trainer.train(minutes).history
            if trainer.rank == 0:
                key = get_selection_key(history[-1])
                is_last_kept = recipe.validation.keep == "last"
                fold_scores.append(history[-1] if is_last_kept else max(history, key=lambda row: row[key]))
                held_out_images[trainer.run.model_path] = [
                    image for image in trainer.split.valid if image.dataset_index == 0
                ]
        if fold_scores:
            _write_summary(fold_scores, run_directory / "cross-validation.json")
            classes = trainer.split.classes
            write_out_of_fold_predictions(held_out_images, classes, run_directory / "out-of-fold", device)


def _write_summary(fold_scores: Sequence[dict[str, float]], path: Path) -> None:
    keys = [key for key in fold_scores[0] if key not in ("step", "seconds") and all(key in row for row in fold_scores)]
    columns = {key: [row[key] for row in fold_scores] for key in keys}
    means = {key: float(np.mean(values)) for key, values in columns.items()}
    deviations = {key: float(np.std(values, ddof=1)) for key, values in columns.items()}
    write_text(path, json.dumps({"folds": fold_scores, "mean": means, "sd": deviations}, indent=1))
    log.info("mean: %s\nstandard deviation: %s", *map(format_validation_scores, (means, deviations)))
