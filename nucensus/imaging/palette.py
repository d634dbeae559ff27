"""The class palette of every output, and the overlay of nucleus boundaries on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

# Each color has its own basic name, and the first six contrast with both hematoxylin and eosin.
_BASE_COLORS = (
    (255, 140, 0),  # orange
    (0, 215, 60),  # green
    (255, 245, 0),  # yellow
    (255, 255, 255),  # white
    (255, 0, 30),  # red
    (0, 210, 255),  # cyan
    (0, 0, 0),  # black
    (255, 0, 255),  # magenta
    (30, 60, 255),  # blue
)
_GOLDEN_RATIO_CONJUGATE = 0.618034
_MAX_LEGEND_AREA_FRACTION = 0.15


def get_class_colors(class_count: int) -> list[tuple[int, int, int]]:
    """Return the RGB colors of class ids 1 to ``class_count``. A color depends on the class id only.

    One color is white, so draw swatches and bars with a dark border.
    """
    colors = list(_BASE_COLORS[:class_count])
    for index in range(len(colors), class_count):
        hue = index * _GOLDEN_RATIO_CONJUGATE % 1
        saturation, value = ((0.45, 255), (1, 160))[index % 2]
        red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
        colors.append((round(red), round(green), round(blue)))
    return colors


def get_hex_colors(class_count: int) -> list[str]:
    """Return ``get_class_colors`` as CSS colors.

    >>> get_hex_colors(2)
    ['#ff8c00', '#00d73c']
    """
    return ["#" + bytes(color).hex() for color in get_class_colors(class_count)]


def draw_overlay(
    rgb: np.ndarray, instances: np.ndarray, classes: np.ndarray, class_names: Sequence[str] = ()
) -> np.ndarray:
    """Return a copy of ``rgb``, of the same shape, with each nucleus's inner boundary in the color of its class.

    With ``class_names``, a legend of the classes that occur covers the corner with the fewest nucleus pixels.
    """
    differs_in_x = instances[:, 1:] != instances[:, :-1]
    differs_in_y = instances[1:] != instances[:-1]
    boundary = np.zeros(instances.shape, bool)
    boundary[:, 1:] |= differs_in_x
    boundary[:, :-1] |= differs_in_x
    boundary[1:] |= differs_in_y
    boundary[:-1] |= differs_in_y
    pixel_indices = np.flatnonzero(boundary & (instances > 0))
    class_ids = classes.ravel()[pixel_indices].astype(np.intp)
    colors = np.array([(128, 128, 128), *get_class_colors(int(class_ids.max(initial=0)))], np.uint8)
    overlay = np.array(rgb, order="C")
    overlay.reshape(-1, 3)[pixel_indices] = colors[class_ids]
    pixel_counts = np.bincount(class_ids, minlength=len(class_names) + 1)
    entries = tuple((class_id, name) for class_id, name in enumerate(class_names, 1) if pixel_counts[class_id])
    if entries:
        _paste_legend(overlay, instances, entries)
    return overlay


def _paste_legend(overlay: np.ndarray, instances: np.ndarray, entries: tuple[tuple[int, str], ...]) -> None:
    legend = _render_legend(entries, font_size=max(10, min(instances.shape) // 70))
    height, width = legend.shape[:2]
    fits = height <= instances.shape[0] and width <= instances.shape[1]
    if not fits or height * width > _MAX_LEGEND_AREA_FRACTION * instances.size:
        return
    corners = [(ys, xs) for ys in (np.s_[-height:], np.s_[:height]) for xs in (np.s_[:width], np.s_[-width:])]
    overlay[min(corners, key=lambda corner: np.count_nonzero(instances[corner]))] = legend


@lru_cache(maxsize=32)
def _render_legend(entries: tuple[tuple[int, str], ...], font_size: int) -> np.ndarray:
    """Return an RGB image with a swatch and a name for each (class id, name) of ``entries``."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(font_size)
    padding = font_size // 3
    row_height = font_size + padding
    text_left = font_size + padding
    width = text_left + max(round(font.getlength(name)) for _, name in entries) + padding
    legend = Image.new("RGB", (width, row_height * len(entries) + padding), (45, 45, 45))
    drawing = ImageDraw.Draw(legend)
    for row, (class_id, name) in enumerate(entries):
        top = padding + row * row_height
        swatch = (padding, top + padding // 2, font_size - 1, top + font_size - padding // 2 - 1)
        drawing.rectangle(swatch, fill=get_class_colors(class_id)[-1], outline=(128, 128, 128))
        drawing.text((text_left, top + font_size // 2), name, fill="white", font=font, anchor="lm")
    return np.asarray(legend)
