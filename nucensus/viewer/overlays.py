"""The layers above the image: the density map, excluded areas, regions and hotspots."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from nucensus.errors import InputError
from nucensus.formats.annotations import read_annotations
from nucensus.formats.tissue_files import read_tissue_mask
from nucensus.imaging.tissue_mask import CellCode
from nucensus.measurement.measurement_files import HOTSPOT_DIAMETER_UM, read_measurements
from nucensus.viewer.opened_result import OpenedResult

DENSITY_CELL_UM = 25
DENSITY_SIGMA_CELLS = 1.5
_MAX_DENSITY_CELLS_PER_SIDE = 768
_EXCLUSION_STYLES = {
    CellCode.PEN: ("pen", (0, 90, 200)),
    CellCode.BUBBLE: ("bubble", (0, 150, 140)),
    CellCode.BLUR: ("out of focus", (190, 110, 0)),
    CellCode.OUTSIDE_REGION: ("outside the region", (70, 70, 70)),
}


class DensityMap(NamedTuple):
    """An RGBA image that spans the input, and the nuclei per mm² of its brightest color."""

    image: Image.Image
    max_per_mm2: float


def render_density(result: OpenedResult, hidden_classes: Sequence[int]) -> DensityMap:
    """Return the smoothed density of the visible nuclei in viridis, transparent where there are none."""
    nuclei, (height, width), mpp = result.get_nuclei(), result.shape, result.record.mpp
    cell_size = max(DENSITY_CELL_UM / mpp, max(height, width) / _MAX_DENSITY_CELLS_PER_SIDE)
    row_count, column_count = math.ceil(height / cell_size), math.ceil(width / cell_size)
    rows = (nuclei.y * (row_count / height)).astype(np.int32).clip(0, row_count - 1)
    columns = (nuclei.x * (column_count / width)).astype(np.int32).clip(0, column_count - 1)
    cell_indices = (rows * column_count + columns)[nuclei.compute_visibility(hidden_classes)]
    counts = np.bincount(cell_indices, minlength=row_count * column_count).reshape(row_count, column_count)
    cell_mm2 = height * width * mpp**2 / 1e6 / counts.size
    density = cv2.GaussianBlur(counts.astype(np.float32), (0, 0), DENSITY_SIGMA_CELLS) / cell_mm2
    max_per_mm2 = float(density.max())
    fractions = density / (max_per_mm2 or 1)
    bgr = cv2.applyColorMap((fractions * 255).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    alpha = (np.minimum(fractions * 8, 1) * 255).astype(np.uint8)
    return DensityMap(Image.fromarray(np.dstack([bgr[..., ::-1], alpha])), max_per_mm2)


def _read_cell_codes(result: OpenedResult) -> np.ndarray:
    path, record = result.directory / "tissue.png", result.record
    if record.thumbnail_scale is None or not path.exists():
        return np.zeros((1, 1), np.uint8)
    return read_tissue_mask(path, record.thumbnail_scale, result.shape, record.mpp).codes


def render_exclusions(result: OpenedResult) -> Image.Image:
    """Return an RGBA image on the grid of ``tissue.png``, with a color for each cause of exclusion but glass."""
    colors = np.zeros((256, 4), np.uint8)
    for code, (_, color) in _EXCLUSION_STYLES.items():
        colors[code] = (*color, 255)
    return Image.fromarray(colors[_read_cell_codes(result)])


def describe_overlays(results_directory: Path, result: OpenedResult) -> dict[str, Any]:
    """Return the regions, hotspots and exclusion legend of ``result``. An unreadable file is named in ``errors``."""
    overlays: dict[str, Any] = {"regions": [], "hotspots": [], "exclusions": [], "errors": [], "measured": "never"}
    for add_overlay in _add_exclusions, _add_prediction_region, _add_measurements:
        try:
            add_overlay(overlays, results_directory, result)
        except InputError as error:
            overlays["errors"].append(str(error))
    return overlays


def _add_exclusions(overlays: dict[str, Any], results_directory: Path, result: OpenedResult) -> None:
    codes = _read_cell_codes(result)
    overlays["mask_size"] = [size * (result.record.thumbnail_scale or 1) for size in codes.shape[::-1]]
    for code, (cause, color) in _EXCLUSION_STYLES.items():
        if (codes == code).any():
            overlays["exclusions"].append({"cause": cause, "color": "#" + bytes(color).hex()})


def _add_prediction_region(overlays: dict[str, Any], results_directory: Path, result: OpenedResult) -> None:
    if result.record.made_from.region and (path := result.directory / "region.geojson").exists():
        overlays["regions"] += _describe_regions(path, "counted region")


def _add_measurements(overlays: dict[str, Any], results_directory: Path, result: OpenedResult) -> None:
    measurements = read_measurements(results_directory)
    if measurements is None or result.name not in measurements.record.inputs:
        return
    overlays["measured"] = "current" if measurements.is_current(result.name) else "outdated"
    if regions_path := measurements.get_regions_path(result.name):
        overlays["regions"] += _describe_regions(regions_path)
    table = measurements.inputs
    rows = table[(table["name"] == result.name) & (table["region"] == "all") & table["hotspot_x"].notna()]
    overlays["hotspot_diameter_um"] = HOTSPOT_DIAMETER_UM
    overlays["hotspots"] = rows[["class", "hotspot_count", "hotspot_x", "hotspot_y"]].to_dict("records")


def _describe_regions(path: Path, name: str | None = None) -> list[dict[str, Any]]:
    return [
        {
            "type": "Feature",
            "properties": {"name": name or annotation.object_name or annotation.class_name or "region"},
            "geometry": annotation.geometry.__geo_interface__,
        }
        for annotation in read_annotations(path)
        if annotation.is_area
    ]
