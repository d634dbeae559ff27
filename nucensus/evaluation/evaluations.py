"""An evaluation of files: its scored samples, and what a report needs in order to show them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nucensus.evaluation.error_analysis import ScoredSamples, summarize_samples


class SampleLabels(NamedTuple):
    """The pixels and the (H, W, 2) label maps of one sample, with the common class ids of ``ClassPairing``.

    ``true_points`` is (n, 3): x, y and class id of the nuclei that have a point in place of an outline. They match
    within ``match_radius`` pixels.
    """

    rgb: np.ndarray | None
    y_true: np.ndarray
    y_pred: np.ndarray
    true_points: np.ndarray = np.zeros((0, 3))
    match_radius: float = 0


class Evaluation(NamedTuple):
    """``load_labels`` reads the samples at the given indices again. It is None for count tables."""

    samples: ScoredSamples
    true_path: Path
    predicted_path: Path
    trained_on: tuple[str, ...] | None
    notes: list[str]
    load_labels: Callable[[Sequence[int]], list[SampleLabels]] | None = None

    def summarize(self) -> dict[str, Any]:
        """Return the result of ``nucensus evaluate --json``."""
        summary = summarize_samples(self.samples, self.trained_on)
        notes = list(self.notes)
        if "trained_on" in summary:
            unit = self.samples.unit
            notes.append(
                f"{summary['trained_on'][unit]} of the {summary[unit]} {unit} are from images that the model was "
                "trained on, so the overall scores are not held-out scores."
            )
        files = {"truth": str(self.true_path), "prediction": str(self.predicted_path)}
        return summary | {"files": files, "notes": notes}
