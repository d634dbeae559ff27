"""The results of ``evaluate`` and ``compare`` as text for a terminal."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nucensus.evaluation.comparison import get_winner
from nucensus.evaluation.metrics import CLASS_TITLES, METRIC_TITLES, OVERALL_TITLES, format_scores

_PRIMARY_METRICS = ("mpq_plus", "class_f1", "pq", "detection_f1", "r2")
_FILE_TITLES = {"truth": "truth", "prediction": "prediction", "a": "A", "b": "B"}


def get_sample_unit(summary: Mapping[str, Any]) -> str:
    return "patches" if "patches" in summary else "images"


def get_subset_rows(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Return the scores on trained-on and on unseen images by title; empty if the model was trained on none."""
    titles = {"unseen": "unseen", "trained_on": "trained on"}
    return {title: summary[key] for key, title in titles.items() if len(summary.get(key, ())) > 1}


def format_evaluation(summary: Mapping[str, Any]) -> str:
    """Return the result of ``summarize_samples`` as text."""
    unit = get_sample_unit(summary)
    main_scores = {key: summary[key] for key in METRIC_TITLES if key in summary}
    other_scores = {key: summary[key] for key in OVERALL_TITLES if key in summary and key not in METRIC_TITLES}
    lines = [format_scores(scores) for scores in (main_scores, other_scores) if scores]
    lines[0] += f"  ({summary[unit]} {unit})"
    if "intervals" in summary:
        intervals = [
            f"{OVERALL_TITLES[key]} {lower:.3f} to {upper:.3f}"
            for key, (lower, upper) in summary["intervals"].items()
            if key in METRIC_TITLES or key in _PRIMARY_METRICS
        ]
        lines.append("95% over source images: " + ", ".join(intervals))
    sections = ["\n".join(lines + _format_files_and_notes(summary))]
    for heading, rows, titles in (
        ("images", get_subset_rows(summary), OVERALL_TITLES),
        ("class", summary["classes"], CLASS_TITLES),
        ("cohort", summary.get("cohorts"), OVERALL_TITLES),
    ):
        if rows:
            header = [heading, *(titles.get(key, key) for key in next(iter(rows.values())))]
            sections.append(_format_table(header, ([name, *row.values()] for name, row in rows.items())))
    if "confusion" in summary:
        class_names = [*summary["classes"], *summary.get("unscored_classes", ())]
        confusion_rows = zip(["(spurious)", *summary["classes"]], summary["confusion"], strict=False)
        header = ["true \\ predicted", "(missed)", *class_names]
        sections.append(_format_table(header, ([name, *row] for name, row in confusion_rows)))
    if "errors" in summary:
        errors = ", ".join(f"{count} {outcome}" for outcome, count in summary["errors"].items())
        worst_names = ", ".join(row["name"] for row in summary["worst"]) or "none"
        sections.append(f"nuclei: {errors}\nworst {unit}: {worst_names}")
    return "\n\n".join(sections)


def format_comparison(comparison: Mapping[str, Any]) -> str:
    """Return the result of ``compare_samples`` as text."""
    header = ["A", "B", "B - A", "95% from", "to", "verdict"]
    class_rows = [
        [f"{name} {CLASS_TITLES[key]}", *row.values(), _describe_difference(row)]
        for name, rows in comparison["classes"].items()
        for key, row in rows.items()
    ]
    sections = [
        "\n".join([_format_conclusion(comparison), *_format_files_and_notes(comparison)]),
        _format_table(["metric", *header], _list_overall_rows(comparison)),
    ]
    if class_rows:
        sections.append(_format_table(["class", *header], class_rows))
    if "unseen" in comparison:
        sections.append("On images that neither model was trained on: " + _format_conclusion(comparison["unseen"]))
        sections.append(_format_table(["metric", *header], _list_overall_rows(comparison["unseen"])))
    sections.append("Each row is a separate test: up to 1 row in 20 may name a winner by chance.")
    return "\n\n".join(sections)


def _list_overall_rows(comparison: Mapping[str, Any]) -> list[list[object]]:
    return [
        [title, *comparison[key].values(), _describe_difference(comparison[key])]
        for key, title in OVERALL_TITLES.items()
        if key in comparison
    ]


def _describe_difference(row: dict[str, float]) -> str:
    winner = get_winner(row)
    return f"{winner} is better" if winner else "within noise"


def _format_conclusion(comparison: Mapping[str, Any]) -> str:
    key = next(key for key in _PRIMARY_METRICS if key in comparison)
    winner, bootstrap = get_winner(comparison[key]), comparison["bootstrap"]
    if winner:
        conclusion = f"{winner} has the better {OVERALL_TITLES[key]}, and the difference exceeds noise"
    else:
        conclusion = f"The difference in {OVERALL_TITLES[key]} is within noise"
    return f"{conclusion} (paired bootstrap over {bootstrap['count']} {bootstrap['unit']})."


def _format_files_and_notes(summary: Mapping[str, Any]) -> list[str]:
    file_lines = [f"{_FILE_TITLES[key]}: {path}" for key, path in summary.get("files", {}).items()]
    return file_lines + list(summary.get("notes", ()))


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich.console import Console
    from rich.table import Table

    table = Table(header[0], box=None, pad_edge=False)
    for heading in header[1:]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row))
    text = io.StringIO()
    Console(file=text, width=400, markup=False, highlight=False, emoji=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
