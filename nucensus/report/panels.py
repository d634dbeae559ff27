"""The data of image panels, which ``static/scene.js`` draws. Coordinates are the input's pixels."""

import base64
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely

from nucensus import conic
from nucensus.formats.image_writer import encode_image
from nucensus.imaging import palette
from nucensus.label_maps import count_instance_class_pixels, relabel_sequential

type Panel = dict[str, Any]
type Shape = dict[str, Any]
type Box = tuple[int, int, int, int]
"""Left, top, width and height."""


class PanelNuclei(NamedTuple):
    """Closed (n, 2) ``outlines``, each with a class id, a tooltip, and a style: "", "mistake" or "uncounted"."""

    outlines: Sequence[np.ndarray] = ()
    class_ids: Sequence[int] = ()
    descriptions: Sequence[str] = ()
    styles: Sequence[str] = ()


def encode_data_uri(rgb: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(rgb, ".jpg")).decode()


def build_panel(
    title: str,
    box: Box,
    mpp: float,
    class_names: Sequence[str],
    nuclei: PanelNuclei,
    *,
    count_labels: Sequence[str] | None = None,
    shapes: Sequence[Shape] = (),
    **fields: Any,
) -> Panel:
    """Return a panel. Its legend has ``count_labels``, or else the number of outlines of each class.

    ``fields`` may hold ``image`` ({"uri"} or {"path", "index"}), ``densities`` (a grid for all classes, then one for
    each), ``subject`` (the prefix of a saved figure's title) and ``link`` (panels with equal links move together).
    """
    if count_labels is None:
        counts = np.bincount(np.array(nuclei.class_ids, int), minlength=len(class_names) + 1)[1:]
        count_labels = [f"{count:,}" for count in counts]
    colors = palette.get_hex_colors(len(class_names))
    classes = [
        {"name": name, "label": f"{name} ({count_label})", "color": color}
        for name, count_label, color in zip(class_names, count_labels, colors, strict=True)
    ]
    panel = {"title": title, "box": box, "mpp": mpp, "classes": classes, "shapes": list(shapes)}
    return panel | {"nuclei": _encode_nuclei(nuclei)} | fields


def _encode_nuclei(nuclei: PanelNuclei) -> dict[str, Any]:
    """Each outline is its first corner and then the steps to the others, as integer multiples of ``unit``."""
    corners = np.concatenate([np.zeros((0, 2)), *nuclei.outlines])
    unit = 1 if np.array_equal(corners, corners.round()) else 0.1
    corners = (corners / unit).round().astype(np.int64)
    offsets = np.cumsum([0, *map(len, nuclei.outlines)])
    steps = np.diff(corners, axis=0, prepend=0)
    steps[offsets[:-1]] = corners[offsets[:-1]]
    values = steps.ravel().tolist()
    return {
        "unit": unit,
        "outlines": [values[2 * start : 2 * (end - 1)] for start, end in pairwise(offsets)],
        "class_ids": np.array(nuclei.class_ids, int).tolist(),
        "descriptions": list(nuclei.descriptions),
        "styles": list(nuclei.styles),
    }


def trace_label_map(labels: np.ndarray, mpp: float) -> tuple[PanelNuclei, np.ndarray]:
    """Return the outline of each connected part of a nucleus, and its nucleus's index in the order of instance ids."""
    from nucensus.postprocessing.contours import extract_outlines

    instances = relabel_sequential(labels[..., 0])
    outlines, instance_ids = extract_outlines(np.stack([instances, instances], -1))
    indices = instance_ids - 1
    class_ids = count_instance_class_pixels(labels).argmax(1)[indices]
    areas = np.bincount(instances.ravel())[instance_ids] * mpp**2
    return PanelNuclei(outlines, class_ids.tolist(), [f"{area:.0f} µm²" for area in areas]), indices


def build_box_shape(kind: str, box: Box, label: str = "", **fields: Any) -> Shape:
    left, top, width, height = box
    ring = [(left, top), (left + width, top), (left + width, top + height), (left, top + height)]
    center = (left + width / 2, top + height / 2)
    return {"kind": kind, "rings": [ring], "label": label, "anchor": ring[0], "center": center} | fields


def build_central_square() -> Shape:
    """Return the square in which the challenge counts nuclei."""
    size = conic.PATCH_SIZE - 2 * conic.COUNT_MARGIN
    return build_box_shape("center", (conic.COUNT_MARGIN, conic.COUNT_MARGIN, size, size))


def build_region_shape(geometry: shapely.Geometry, label: str, tolerance: float) -> Shape:
    """Return the boundary of ``geometry``, simplified by ``tolerance`` pixels."""
    rings = shapely.get_rings(shapely.get_parts(geometry.simplify(tolerance)))
    coordinates = [shapely.get_coordinates(ring).round(1).tolist() for ring in rings]
    anchor = min((point for ring in coordinates for point in ring), key=sum, default=(0, 0))
    return {"kind": "region", "rings": coordinates, "label": label, "anchor": anchor}
