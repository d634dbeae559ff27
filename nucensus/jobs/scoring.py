"""``nucensus evaluate`` and ``nucensus compare``, from paths to results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nucensus.errors import InputError
from nucensus.evaluation.comparison import compare_samples
from nucensus.evaluation.error_analysis import tabulate_samples
from nucensus.evaluation.evaluations import Evaluation
from nucensus.formats.atomic import write_text
from nucensus.formats.tables import format_csv
from nucensus.jobs.patch_scoring import score_patch_files
from nucensus.jobs.scoring_inputs import ScoringOptions, holds_patch_labels
from nucensus.results import records

_SIGNATURE_BYTES = 4096


def evaluate_files(true_path: Path, predicted_path: Path, options: ScoringOptions | None = None) -> Evaluation:
    """Score a stack, a count table or the results of whole images. docs/evaluation.md lists the accepted inputs."""
    options = options or ScoringOptions()
    true_path.stat()
    if true_path.is_dir() and predicted_path.is_dir() and not holds_patch_labels(true_path):
        results = [result for result in records.find_results(predicted_path) if result.record.kind != "stack"]
        if results:
            from nucensus.jobs.image_scoring import score_image_results

            return score_image_results(true_path, predicted_path, results, options)
    if options.part or options.mpp:
        raise InputError("--part and --mpp apply to the results of whole images, not to stacks or count tables")
    return score_patch_files(true_path, predicted_path, options)


def compare_files(true_path: Path, path_a: Path, path_b: Path, options: ScoringOptions) -> dict[str, Any]:
    """Return the result of ``nucensus compare --json``."""
    evaluation_a, evaluation_b = (evaluate_files(true_path, path, options) for path in (path_a, path_b))
    samples_a, samples_b = evaluation_a.samples, evaluation_b.samples
    if samples_a.unit == samples_b.unit == "images" and samples_a.names != samples_b.names:
        name = min(set(samples_a.names) ^ set(samples_b.names))
        raise InputError(f"only one of {path_a} and {path_b} has a result for {name}")
    trained_on = {*(evaluation_a.trained_on or ()), *(evaluation_b.trained_on or ())}
    comparison = compare_samples(samples_a, samples_b, trained_on)
    notes = list(dict.fromkeys([*evaluation_a.notes, *evaluation_b.notes]))
    if "trained_on" in comparison:
        notes.append(
            f"{comparison['trained_on'][samples_a.unit]} of the {len(samples_a.names)} {samples_a.unit} are from "
            "images that A or B was trained on, so the overall scores are not held-out scores."
        )
    files = {"truth": evaluation_a.true_path, "a": evaluation_a.predicted_path, "b": evaluation_b.predicted_path}
    return comparison | {"files": {key: str(path) for key, path in files.items()}, "notes": notes}


def require_replaceable_file(path: Path, option: str, is_own_content: Callable[[bytes], bool]) -> None:
    """Raise unless ``path`` is absent, empty or an earlier output of ``option``, so that no input is overwritten."""
    if path.is_file():
        with path.open("rb") as file:
            content = file.read(_SIGNATURE_BYTES)
        if not content or is_own_content(content):
            return
    if path.exists():
        raise InputError(f"{option} would overwrite {path}, which it did not write; choose another path")


def is_sample_table(content: bytes) -> bool:
    """Return whether ``content`` starts with a header that ``write_sample_table`` writes."""
    headings = content.partition(b"\n")[0].split(b",")
    has_own_heading = b"mistakes" in headings or any(heading.startswith(b"predicted_") for heading in headings)
    return headings[:2] == [b"index", b"name"] and has_own_heading


def write_sample_table(path: Path, evaluation: Evaluation) -> None:
    """Write a CSV table with a row for each patch or image."""
    write_text(path, format_csv(tabulate_samples(evaluation.samples, evaluation.trained_on)))
