"""The files of a training run, and resuming from them."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nucensus.config import migrate_header, validate_settings
from nucensus.datasets.loading import DatasetSplit
from nucensus.errors import InputError, prefix_error_path
from nucensus.formats.atomic import write_text
from nucensus.formats.tensor_files import read_tensors, write_tensors
from nucensus.training.optimization import TrainingState
from nucensus.training.recipe import RUN_MIGRATIONS, Recipe

FORMAT_VERSION = len(RUN_MIGRATIONS) + 1
MUTABLE_KEY_PREFIXES = ("schedule.steps", "schedule.epochs", "validation.", "postprocessing.", "checkpoint.")
"""The recipe keys that may change when a run is resumed."""


@dataclass
class TrainingProgress:
    """``history`` has a row for each validation: the step, the seconds trained and the scores."""

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


class RunDirectory:
    """``state.safetensors`` holds all that a resumed run needs, and ``model.safetensors`` is the checkpoint to use."""

    def __init__(self, directory: Path, recipe: Recipe, split: DatasetSplit) -> None:
        self.directory, self.recipe = directory, recipe
        self.state_path, self.model_path = directory / "state.safetensors", directory / "model.safetensors"
        self.data_fingerprint = split.compute_fingerprint()
        self.held_out = sorted({image.source for image in split.valid})

    def restore_state(self, state: TrainingState) -> TrainingProgress:
        """Load the saved tensors into ``state``, if there are any. They must be from the same recipe and data."""
        if not self.state_path.exists():
            if self.model_path.exists():
                raise InputError(f"{self.model_path} exists without state.safetensors: choose another directory")
            return TrainingProgress()
        tensors, header = read_tensors(self.state_path)
        with prefix_error_path(self.state_path):
            header = migrate_header(header, RUN_MIGRATIONS)
            saved = dict(_flatten_table(asdict(validate_settings(Recipe, header.get("recipe")))))
        requested = dict(_flatten_table(asdict(self.recipe)))
        for key in sorted(saved.keys() | requested.keys()):
            if saved.get(key) != requested.get(key) and not key.startswith(MUTABLE_KEY_PREFIXES):
                raise InputError(
                    f"{self.directory} holds a run with {key} = {saved.get(key)}, not {requested.get(key)}: "
                    "choose another directory, or give its run.json as the recipe"
                )
        if header["data"] != self.data_fingerprint:
            raise InputError(f"{self.directory} holds a run on other data: choose another directory")
        state.restore_tensors(tensors)
        if header["scaler"]:
            state.scaler.load_state_dict(header["scaler"])
        return TrainingProgress(**header["progress"])

    def save_state(self, state: TrainingState, progress: TrainingProgress) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "recipe": asdict(self.recipe),
            "data": self.data_fingerprint,
            "held_out": self.held_out,
            "progress": asdict(progress),
        }
        write_tensors(self.state_path, state.export_tensors(), record | {"scaler": state.scaler.state_dict()})
        write_text(self.directory / "run.json", json.dumps(record, indent=1))


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value
