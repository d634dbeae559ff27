"""The data of charts, in Plotly's JSON format, which ``static/charts.js`` draws."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from nucensus.imaging import palette

if TYPE_CHECKING:
    import pandas as pd

type Chart = dict[str, Any]

_MAX_TICK_LENGTH = 18
_MAX_TICK_COUNT = 40
_DARK_BORDER = {"color": "#333", "width": 0.7}
_MEASUREMENT_TITLES = {
    "per_mm2": "nuclei per mm²",
    "per_100_epithelial": "nuclei per 100 epithelial nuclei",
    "hotspot_count": "nuclei in the hotspot",
    "near_epithelium_count": "nuclei near the epithelium",
    "intraepithelial_count": "nuclei in the epithelium",
    "nucleus_count": "nuclei",
    "area_um2_mean": "mean area (µm²)",
    "area_um2_std": "standard deviation of area (µm²)",
    "eccentricity_mean": "mean eccentricity",
}


def _escape_label(text: str) -> str:
    """Plotly interprets tags in labels."""
    return escape(text, quote=False)


def _shorten_label(text: str) -> str:
    half_length = _MAX_TICK_LENGTH // 2
    return text if len(text) <= _MAX_TICK_LENGTH else f"{text[: half_length - 1]}…{text[-half_length:]}"


def build_composition_chart(counts_by_input: Mapping[str, Mapping[str, int]], class_names: Sequence[str]) -> Chart:
    """Return stacked bars of each class's percentage. They are computed here, so hiding a class changes no other."""
    names = list(counts_by_input)
    counts = np.array([[row.get(name, 0) for name in class_names] for row in counts_by_input.values()], float)
    percentages = (100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)).round(2)
    bars = [
        {
            "type": "bar",
            "name": _escape_label(class_name),
            "meta": class_name,
            "y": column.tolist(),
            "customdata": [_escape_label(name) for name in names],
            "hovertemplate": "%{customdata}<br>%{fullData.name}: %{y:.1f}%<extra></extra>",
            "marker": {"color": color, "line": _DARK_BORDER if len(names) <= 2 * _MAX_TICK_COUNT else {"width": 0}},
        }
        for class_name, column, color in zip(
            class_names, percentages.T, palette.get_hex_colors(len(class_names)), strict=True
        )
    ]
    ticks = list(range(0, len(names), -(-len(names) // _MAX_TICK_COUNT)))
    tick_labels = [_escape_label(_shorten_label(names[index])) for index in ticks]
    layout = {
        "barmode": "stack",
        "xaxis": {"tickvals": ticks, "ticktext": tick_labels, "automargin": True},
        "yaxis": {"title": {"text": "% of all nuclei"}, "range": [0, 100], "fixedrange": True},
    }
    return {"title": "Classes of each input", "data": bars, "layout": layout, "has_legend": True}


def build_group_charts(patients: "pd.DataFrame", class_names: Sequence[str]) -> dict[str, Any]:
    """Return the rows of ``patients.csv`` from which the page draws the selected measurement and region."""
    keys = [key for key in _MEASUREMENT_TITLES if key in patients and patients[key].notna().any()]
    rows = patients[["patient", "group", "region", "class", *keys]].astype(object)
    rows["group"] = rows["group"].replace("", "no group")
    names = list(dict.fromkeys([*class_names, *rows["class"]]))
    colors = palette.get_hex_colors(len(names))
    measured_names = set(rows["class"])
    return {
        "measurements": [{"key": key, "title": _MEASUREMENT_TITLES[key]} for key in keys],
        "regions": list(dict.fromkeys(rows["region"])),
        "classes": [
            {"name": name, "color": color} for name, color in zip(names, colors, strict=True) if name in measured_names
        ],
        "rows": rows.where(rows.notna(), None).to_dict("records"),
    }


def build_count_chart(
    title: str, true_counts: np.ndarray, predicted_counts: np.ndarray, names: Sequence[str], color: str
) -> Chart:
    """Return a scatter plot of predicted against true counts."""
    max_count = float(max(true_counts.max(), predicted_counts.max(), 1))
    diagonal = {"x": [0, max_count], "y": [0, max_count], "mode": "lines", "line": _DARK_BORDER, "hoverinfo": "skip"}
    points = {
        "x": true_counts.tolist(),
        "y": predicted_counts.tolist(),
        "text": [_escape_label(name) for name in names],
        "mode": "markers",
        "marker": {"color": color, "size": 7, "line": _DARK_BORDER},
        "hovertemplate": "%{text}: %{x} true, %{y} predicted<extra></extra>",
    }
    layout = {"xaxis": {"title": {"text": "true count"}}, "yaxis": {"title": {"text": "predicted count"}}}
    return {"title": title, "data": [diagonal, points], "layout": layout, "has_legend": False}


def build_confusion_chart(
    title: str, confusion: np.ndarray, true_names: Sequence[str], predicted_names: Sequence[str]
) -> Chart:
    """Return a heat map whose cells show counts and are shaded by their share of the row."""
    confusion = confusion[: len(true_names) + 1]
    heatmap = {
        "type": "heatmap",
        "x": ["(missed)", *map(_escape_label, predicted_names)],
        "y": ["(spurious)", *map(_escape_label, true_names)],
        "z": (confusion / np.maximum(confusion.sum(1, keepdims=True), 1)).round(3).tolist(),
        "text": confusion.tolist(),
        "texttemplate": "%{text}",
        "hovertemplate": "true %{y}, predicted %{x}: %{text} (%{z:.0%} of the row)<extra></extra>",
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#fff"], [1, "#5b2a9d"]],
        "showscale": False,
    }
    axis = {"type": "category", "automargin": True, "fixedrange": True}
    layout = {
        "xaxis": axis | {"title": {"text": "predicted class"}},
        "yaxis": axis | {"title": {"text": "true class"}, "autorange": "reversed"},
    }
    return {"title": title, "data": [heatmap], "layout": layout, "has_legend": False}
