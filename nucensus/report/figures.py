"""The figures of the two papers that the networks follow."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nucensus import conic
from nucensus.errors import InputError
from nucensus.formats.atomic import write_atomically
from nucensus.imaging import palette

if TYPE_CHECKING:
    from nucensus.datasets.labeled_image import LabeledImage

log = logging.getLogger(__name__)

PREDICTION_ROW_COUNT = 4


def _save_figure(figure: Figure, path: Path) -> None:
    file_format = path.suffix[1:].lower()
    if file_format not in ("png", "pdf", "svg", "jpg"):
        raise InputError(f"{path}: a figure must be a .png, .pdf, .svg or .jpg file")
    with write_atomically(path) as partial_path:
        figure.savefig(partial_path, format=file_format, dpi=150)


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def _draw_class_counts(axes: Axes, counts: np.ndarray, class_names: Sequence[str]) -> None:
    colors = palette.get_hex_colors(len(class_names))
    bars = axes.bar([_escape_mathtext(name) for name in class_names], counts, color=colors, edgecolor="#333")
    axes.bar_label(bars, fmt="{:,.0f}")
    axes.set(ylabel="nuclei", title="Nuclei per class")


def _create_image_grid(rows: Sequence[dict[str, np.ndarray]]) -> Figure:
    """Return a figure with a row of axes for each mapping from title to image."""
    figure = Figure((3 * len(rows[0]), 3.2 * len(rows)), layout="constrained")
    for row, row_axes in zip(rows, figure.subplots(len(rows), len(rows[0]), squeeze=False), strict=True):
        for (title, image), axes in zip(row.items(), row_axes, strict=True):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set(title=_escape_mathtext(title), xticks=[], yticks=[])
    return figure


def draw_folds(analysis: dict[str, Any], counts: np.ndarray, path: Path) -> None:
    """Draw figure 4 of the ConvNeXt paper: each fold's train to valid ratio of class shares, and the class totals."""
    figure = Figure((14, 5), layout="constrained")
    ratio_axes, count_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    for index, fold in enumerate(analysis["folds"]):
        style: dict = {"color": "black", "linewidth": 3, "zorder": 3} if index == analysis["best"] else {"alpha": 0.6}
        label = f"fold {index}: {fold['distance']:.4f}"
        ratio_axes.plot(conic.CLASSES, list(fold["similarity"].values()), "o-", label=label, **style)
    ratio_axes.axhline(1, color="gray", linestyle=":")
    ratio_axes.set(ylabel="share in train / share in valid", title="Similarity of the two splits")
    ratio_axes.legend(title="Σ (Sim - 1)²", loc="center left", bbox_to_anchor=(1, 0.5))
    _draw_class_counts(count_axes, counts, conic.CLASSES)
    count_axes.tick_params("x", labelrotation=30)
    _save_figure(figure, path)


def draw_paper_figures(dataset_directory: Path, output_directory: Path, weights: str, device: str) -> None:
    """Write ``stains.png``, ``classes.png`` and ``predictions.png``, from the held-out patches richest in classes."""
    from nucensus.datasets.data_config import DataConfig
    from nucensus.datasets.labeled_image import count_nuclei_by_code
    from nucensus.datasets.loading import read_labels
    from nucensus.inference.pipeline import segment_patches
    from nucensus.postprocessing.segmentation import InstanceSegmentation
    from nucensus.runtime.engine import load_engine
    from nucensus.training.validation import extract_validation_patches

    engine = load_engine(weights, device=device)
    split = read_labels([dataset_directory], DataConfig(), classes=engine.spec.classes)
    patches = extract_validation_patches(split.valid or split.train)
    if not patches:
        raise InputError(f"{dataset_directory} has no outlines to draw")
    patches.sort(key=lambda patch: -np.log1p(count_nuclei_by_code(patch.labels)).sum())
    patches_by_source: dict[str, LabeledImage] = {}
    for patch in patches:
        patches_by_source.setdefault(patch.source, patch)
    patches = list(patches_by_source.values())[:PREDICTION_ROW_COUNT]
    _save_figure(_create_stain_figure(patches[0]), output_directory / "stains.png")

    figure = Figure((8, 4.5), layout="constrained")
    counts = np.sum([count_nuclei_by_code(image.labels) for image in split.train + split.valid], 0)
    _draw_class_counts(figure.subplots(), counts[1 : 1 + len(split.classes)], split.classes)
    _save_figure(figure, output_directory / "classes.png")

    predictions = [
        next(segment_patches(engine, [patch.image], InstanceSegmentation.build_label_map)) for patch in patches
    ]
    _save_figure(_create_prediction_figure(patches, predictions, split.classes), output_directory / "predictions.png")
    log.info("figures in %s", output_directory)


def _create_stain_figure(patch: "LabeledImage") -> Figure:
    from nucensus.training.augmentation import augment_stain
    from nucensus.training.targets import compute_hematoxylin_smoothing

    image, foreground = np.ascontiguousarray(patch.image), patch.labels[..., 0] > 0
    row = {
        "H&E": image,
        "haematoxylin": augment_stain(image, np.array([1.0, 0, 0])),
        "eosin": augment_stain(image, np.array([0, 1.0, 0])),
        "one-hot label": foreground.astype(float),
        "smoothed label": foreground * compute_hematoxylin_smoothing(image),
    }
    return _create_image_grid([row])


def _create_prediction_figure(
    patches: Sequence["LabeledImage"], predictions: Sequence[np.ndarray], class_names: Sequence[str]
) -> Figure:
    rows = []
    for patch, y_pred in zip(patches, predictions, strict=True):
        row = {patch.name: patch.image}
        for title, labels in ("truth", patch.labels), ("prediction", y_pred):
            class_ids = labels[..., 1] * (labels[..., 1] <= len(class_names))  # Higher codes have no single class.
            row[title] = palette.draw_overlay(patch.image, labels[..., 0], class_ids)
        rows.append(row)
    figure = _create_image_grid(rows)
    swatches = [Patch(facecolor=color, edgecolor="#333") for color in palette.get_hex_colors(len(class_names))]
    figure.legend(swatches, [_escape_mathtext(name) for name in class_names], loc="outside lower center", ncols=6)
    return figure
