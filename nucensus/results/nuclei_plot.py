"""The Matplotlib drawing behind ``Nuclei.plot``."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from nucensus.errors import InputError
from nucensus.imaging.palette import get_class_colors
from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.sources import ImageSource

MAX_OUTLINE_COUNT = 20_000
_MAX_BACKGROUND_SIZE = 2048

type Bounds = tuple[float, float, float, float]


def clip_bounds(bounds: Bounds | None, shape: tuple[int, int]) -> Bounds:
    """Return the part of (x_min, y_min, x_max, y_max) that lies in an image of ``shape``; all of it for None."""
    height, width = shape
    x_min, y_min, x_max, y_max = (0, 0, width, height) if bounds is None else bounds
    x_min, y_min, x_max, y_max = max(x_min, 0), max(y_min, 0), min(x_max, width), min(y_max, height)
    if not (x_min < x_max and y_min < y_max):
        raise InputError(f"bounds={bounds} (x_min, y_min, x_max, y_max) do not overlap the {width} x {height} px image")
    return x_min, y_min, x_max, y_max


def read_window(source: ImageSource, bounds: Bounds) -> tuple[np.ndarray, Bounds]:
    """Return the pixels of ``source`` in ``bounds``, downsampled for display, and their exact bounds."""
    x_min, y_min, x_max, y_max = bounds
    reader = ResampledReader(source, 1, math.ceil(max(x_max - x_min, y_max - y_min) / _MAX_BACKGROUND_SIZE))
    scale = reader.scale
    top, left = min(int(y_min / scale), reader.shape[0] - 1), min(int(x_min / scale), reader.shape[1] - 1)
    bottom, right = min(math.ceil(y_max / scale), reader.shape[0]), min(math.ceil(x_max / scale), reader.shape[1])
    pixels = reader.read(top, left, bottom - top, right - left)
    return pixels, (left * scale, top * scale, right * scale, bottom * scale)


def draw_nuclei(
    ax: Axes | None,
    table: pd.DataFrame,
    outlines: list[np.ndarray] | None,
    background: tuple[np.ndarray, Bounds] | None,
    bounds: Bounds,
    mpp: float,
) -> Axes:
    """Draw the nuclei of ``table`` with a legend and a scale bar. Those without an outline are drawn as points."""
    if ax is None:
        _, ax = plt.subplots(figsize=(9, 7), layout="constrained")
    ax.set_facecolor("0.55")  # One class color is white.
    if background is not None:
        pixels, (left, top, right, bottom) = background
        ax.imshow(pixels, extent=(left, right, bottom, top))
    class_colors = np.array(get_class_colors(len(table["class"].cat.categories))) / 255
    colors = class_colors[table["class"].cat.codes.to_numpy()]
    if outlines is None:
        ax.scatter(table["x"], table["y"], s=min(4, 1e5 / len(table)), c=colors, linewidths=0, rasterized=True)
    else:
        ax.add_collection(PolyCollection(outlines, facecolors="none", edgecolors=colors, linewidths=0.8))
        is_point = np.array([len(outline) == 1 for outline in outlines], bool)
        ax.scatter(table["x"][is_point], table["y"][is_point], c=colors[is_point], marker="+")

    counts = table["class"].value_counts(sort=False)
    handles = [
        Patch(facecolor=color, edgecolor="0.3", label=f"{name} ({count:,})".replace("$", r"\$"))
        for (name, count), color in zip(counts.items(), class_colors, strict=True)
    ]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    x_min, y_min, x_max, y_max = bounds
    bar_um = 10 ** math.floor(math.log10((x_max - x_min) * mpp / 2.5))
    scale_bar = AnchoredSizeBar(
        ax.transData, bar_um / mpp, f"{bar_um:,} µm", "lower right", pad=0.5, size_vertical=(y_max - y_min) / 200
    )
    scale_bar.patch.set(edgecolor="none", alpha=0.8)
    ax.add_artist(scale_bar)
    ax.set(xlim=(x_min, x_max), ylim=(y_max, y_min), aspect="equal", xlabel="x (px)", ylabel="y (px)")
    return ax
