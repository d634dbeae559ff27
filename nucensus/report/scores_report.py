"""The report of an evaluation, as one HTML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nucensus import conic
from nucensus.evaluation.evaluations import Evaluation, SampleLabels
from nucensus.evaluation.image_matching import compute_centroids
from nucensus.evaluation.matching import compute_overlaps, encode_runs
from nucensus.evaluation.metrics import CLASS_TITLES, OVERALL_TITLES
from nucensus.evaluation.point_matching import match_points
from nucensus.evaluation.score_formatting import get_subset_rows
from nucensus.formats.atomic import write_text
from nucensus.imaging import palette
from nucensus.report import charts, pages, panels
from nucensus.report.panels import Panel, PanelNuclei

_DEFINITIONS = {
    "pq": "Panoptic quality: DQ times SQ, ignoring classes. The mean over {samples}.",
    "mpq": "Panoptic quality of each class in a {sample}, averaged over those classes and then over {samples}.",
    "mpq_plus": "The mean of the classes' PQ+. It scores detection, outline and class, with equal class weights.",
    "r2": "The mean of the classes' R². It is negative if the counts are worse than a constant guess.",
    "dq": "Detection quality: the F1 score of matched outlines, ignoring classes. The mean over {samples}.",
    "sq": "Segmentation quality: the mean IoU of matched outlines. The mean over {samples}.",
    "aji": "Aggregated Jaccard index: the pooled IoU of all nuclei, paired or not. The mean over {samples}.",
    "dice": "The overlap of all true with all predicted nucleus pixels. The mean over {samples}.",
    "detection_f1": "The F1 score of centroids and points that are matched by distance, ignoring classes.",
    "class_f1": "The mean of the classes' F1.",
}
_CLASS_DEFINITIONS = {
    "pq_plus": "The panoptic quality of the class, from its matches pooled over all {samples}.",
    "pq": "The panoptic quality of the class in each {sample} whose truth has it, averaged.",
    "r2": "The share of the variance of the true counts over {samples} that the predicted counts explain.",
    "f1": "The F1 score of the class, where a nucleus is correct if it is matched by distance and has the true class.",
}
_OUTCOME_DEFINITIONS = {
    "matched": "True nuclei with a matching prediction, of any class.",
    "missed": "True nuclei without one.",
    "spurious": "Predictions without a matching true nucleus.",
    "split": "True nuclei that contain several predictions.",
    "merged": "Predictions that contain several true nuclei.",
}
_MARKER_ANGLES = np.linspace(0, 2 * np.pi, 9)
_POINT_MARKER = 4 * np.column_stack([np.cos(_MARKER_ANGLES), np.sin(_MARKER_ANGLES)])


def is_scores_report(content: bytes) -> bool:
    """Return whether ``content`` is the start of a page that ``write_report`` wrote, in any release."""
    return "<title>Evaluation · Nucensus</title>".encode() in content


def write_report(path: Path, evaluation: Evaluation, summary: Mapping[str, Any]) -> None:
    """Write the page for ``summary``, which is the result of ``evaluation.summarize()``."""
    samples = evaluation.samples
    is_patches = samples.unit == "patches"
    words = {"samples": samples.unit, "sample": "patch" if is_patches else "image"}
    worst_rows = summary.get("worst", [])
    worst_indices = [row[words["sample"]] for row in worst_rows]
    # The first patch shows whether the challenge's counting rule applies, also if no patch has a mistake.
    all_labels = evaluation.load_labels(worst_indices or [0]) if evaluation.load_labels else []
    is_central = is_patches and any(labels.y_true.shape[:2] == (conic.PATCH_SIZE,) * 2 for labels in all_labels)
    error_scope = "whole patches" if is_patches else "the annotated areas"
    count_scope = "the central 224 × 224 pixels" if is_central else error_scope if all_labels else "the tables"  # noqa: RUF001

    all_names = (*samples.class_names, *samples.unscored_names)
    colors = palette.get_hex_colors(len(all_names))
    scatters = [
        charts.build_count_chart(
            f"{name}, {'central ' * is_central}counts",
            samples.terms["true_count"][:, index],
            samples.terms["predicted_count"][:, index],
            samples.names,
            colors[index],
        )
        for index, name in enumerate(samples.class_names)
    ]
    confusion = None
    if "confusion" in summary:
        title = f"Nuclei by true and predicted class, in {error_scope}"
        confusion = charts.build_confusion_chart(title, np.array(summary["confusion"]), samples.class_names, all_names)
    page = pages.render_page(
        "scores.html",
        (*pages.CHART_ASSETS, *pages.PANEL_ASSETS),
        inline=True,
        summary=summary,
        unit=samples.unit,
        subsets=get_subset_rows(summary),
        overall_titles=OVERALL_TITLES,
        class_titles=CLASS_TITLES | {key: f"{key} {'central ' * is_central}count" for key in ("true", "predicted")},
        definitions={key: text.format_map(words) for key, text in _DEFINITIONS.items()},
        class_definitions={key: text.format_map(words) for key, text in _CLASS_DEFINITIONS.items()},
        outcome_definitions=_OUTCOME_DEFINITIONS,
        error_scope=error_scope,
        count_scope=count_scope,
        has_central_square=is_central,
        confusion=confusion,
        scatters=scatters,
        worst=[
            (row, _build_panel_pair(labels, all_names, row["name"], rank, is_central))
            for rank, (row, labels) in enumerate(zip(worst_rows, all_labels, strict=False), 1)
        ],
    )
    write_text(path, page)


def _match_nuclei(labels: SampleLabels, nuclei: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the matched true and predicted indices: by distance if the truth has points, otherwise by IoU."""
    if len(labels.true_points):
        return match_points(nuclei[0][:, :2], nuclei[1][:, :2], labels.match_radius)
    overlaps = compute_overlaps(encode_runs(labels.y_true, labels.y_pred), by_class=False)
    return overlaps.true_indices[overlaps.is_match], overlaps.predicted_indices[overlaps.is_match]


def _build_panel_pair(
    labels: SampleLabels, class_names: Sequence[str], name: str, rank: int, is_central: bool
) -> list[Panel]:
    """Return the panels of the truth and of the prediction, with each nucleus's outcome."""
    true_nuclei = np.concatenate([compute_centroids(labels.y_true), labels.true_points])
    predicted_nuclei = compute_centroids(labels.y_pred)
    true_classes, predicted_classes = true_nuclei[:, 2].astype(int), predicted_nuclei[:, 2].astype(int)
    true_outcomes, predicted_outcomes = ["missed"] * len(true_nuclei), ["spurious"] * len(predicted_nuclei)
    names = ["no class", *class_names]
    for true_index, predicted_index in zip(*_match_nuclei(labels, (true_nuclei, predicted_nuclei)), strict=True):
        true_class, predicted_class = true_classes[true_index], predicted_classes[predicted_index]
        is_correct = true_class in (0, predicted_class)
        true_outcomes[true_index] = "correct" if is_correct else f"predicted as {names[predicted_class]}"
        predicted_outcomes[predicted_index] = "correct" if is_correct else f"truly {names[true_class]}"

    height, width = labels.y_true.shape[:2]
    fields: dict[str, Any] = {
        "shapes": [panels.build_central_square()] * is_central,
        "image": None if labels.rgb is None else {"uri": panels.encode_data_uri(labels.rgb)},
        "subject": name,
        "link": rank,
    }
    pair = []
    for title, label_map, points, class_ids, outcomes in (
        ("Truth", labels.y_true, labels.true_points, true_classes, true_outcomes),
        ("Prediction", labels.y_pred, labels.true_points[:0], predicted_classes, predicted_outcomes),
    ):
        nuclei = _mark_outcomes(label_map, points, class_ids, outcomes)
        counts = [f"{count:,}" for count in np.bincount(class_ids, minlength=len(names))[1:]]
        box = (0, 0, width, height)
        pair.append(panels.build_panel(title, box, conic.MPP, class_names, nuclei, count_labels=counts, **fields))
    return pair


def _mark_outcomes(
    label_map: np.ndarray, points: np.ndarray, class_ids: np.ndarray, outcomes: Sequence[str]
) -> PanelNuclei:
    """``class_ids`` and ``outcomes`` list the nuclei of ``label_map`` by instance id, then ``points``."""
    traced, outline_indices = panels.trace_label_map(label_map, conic.MPP)
    indices = [*outline_indices, *range(len(outcomes) - len(points), len(outcomes))]
    descriptions = [*traced.descriptions, *["point"] * len(points)]
    return PanelNuclei(
        [*traced.outlines, *(point[:2] + _POINT_MARKER for point in points)],
        class_ids[indices].tolist(),
        [f"{description}, {outcomes[index]}" for index, description in zip(indices, descriptions, strict=True)],
        ["" if outcomes[index] == "correct" else "mistake" for index in indices],
    )
