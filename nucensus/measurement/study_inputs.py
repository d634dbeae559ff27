"""The inventory of an output directory: which inputs can be measured, with which classes and models."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from nucensus.errors import InputError
from nucensus.formats.sample_sheet import format_names
from nucensus.results.records import PROGRESS_FILE_NAME, find_failures, find_results
from nucensus.results.result_reader import find_corrections

log = logging.getLogger(__name__)


@dataclass
class StudyInputs:
    """Each mapping is by input name. ``source_paths`` also covers the failed inputs and the stacks.

    ``class_names`` is the union of the models' classes, ``model_class_names``, and of those that corrections add.
    """

    directories: dict[str, Path] = field(default_factory=dict)
    pixel_sizes: dict[str, float] = field(default_factory=dict)
    source_paths: dict[str, Path] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    model_class_names: list[str] = field(default_factory=list)
    names_by_model: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def require_single_model(self) -> None:
        """Raise ``InputError`` if the results differ in weights, post-processing or TTA."""
        if len(self.names_by_model) > 1:
            models = "; ".join(f"{model} for {format_names(names)}" for model, names in self.names_by_model.items())
            raise InputError(
                f"the results are from different models: {models}; predict them alike, or add --allow-mixed-models"
            )


def find_study_inputs(results_directory: Path, *, corrections: bool) -> StudyInputs:
    """Read the records under ``results_directory``. Raise ``InputError`` if there is nothing to measure."""
    inputs = StudyInputs()
    model_labels: dict[tuple[str, int], str] = {}
    user_class_names: list[str] = []
    for name, directory, record in find_results(results_directory):
        if record.kind == "stack":
            inputs.source_paths.setdefault(name, Path(record.input))
            log.info("%s: skipped, because a stack has no per-nucleus table", name)
            continue
        inputs.source_paths[name] = Path(record.input)
        try:
            if corrections and (stored_corrections := find_corrections(directory)):
                user_class_names = stored_corrections.extend_class_names(user_class_names)
        except InputError as error:
            inputs.failures[name] = str(error)
            continue
        inputs.directories[name] = directory
        inputs.pixel_sizes[name] = record.mpp
        inputs.model_class_names = list(dict.fromkeys([*inputs.model_class_names, *record.class_names]))
        digest, tta_count = record.model_digest, record.made_from.tta
        label = model_labels.setdefault((digest, tta_count), f"{record.weights} ({digest}, --tta {tta_count})")
        inputs.names_by_model[label].append(name)
    inputs.class_names = list(dict.fromkeys([*inputs.model_class_names, *user_class_names]))

    for name, _, failure in find_failures(results_directory):
        inputs.failures[name] = failure.error
        inputs.source_paths[name] = Path(failure.input or name)
    for progress_path in sorted(results_directory.glob(f"*/**/{PROGRESS_FILE_NAME}")):
        name = progress_path.parent.relative_to(results_directory).as_posix()
        if name not in inputs.source_paths and b'"made_from"' in progress_path.read_bytes():
            inputs.failures[name] = "its prediction is unfinished; run `nucensus predict` again"
            inputs.source_paths[name] = Path(name)
    if not inputs.directories:
        hint = next((f"{name} failed: {cause}" for name, cause in inputs.failures.items()), "run `nucensus predict`")
        raise InputError(f"{results_directory}: no finished result of an image or slide; {hint}")
    return inputs
