"""The content of the page of one image, slide or stack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import shapely
from PIL import Image

from nucensus import conic
from nucensus.errors import wrap_read_errors
from nucensus.formats import stacks
from nucensus.formats.annotations import read_region
from nucensus.formats.challenge_files import SEGMENTATION_DIRECTORY
from nucensus.formats.label_stacks import read_labels, validate_labels
from nucensus.formats.tissue_files import read_tissue_mask
from nucensus.imaging.resampling import ResampledReader
from nucensus.label_maps import count_nuclei
from nucensus.measurement.measurement_files import HOTSPOT_DIAMETER_UM
from nucensus.report import panels
from nucensus.report.data_files import InputPixels, compute_key, write_data_file
from nucensus.report.panels import Box, Panel, PanelNuclei, Shape
from nucensus.results.nuclei_reader import read_nuclei_table
from nucensus.results.records import ResultRecord, StoredResult

MAX_OUTLINE_COUNT = 30_000
"""An image with more nuclei is shown as a slide is: as density maps with close-ups."""

MAX_IMAGE_SIZE = 4096
MAX_OVERVIEW_SIZE = 2048
MAX_REREAD_SLIDE_SIZE = 12_000
MAX_DENSITY_BIN_COUNT = 96
MIN_DENSITY_BIN_UM = 50
CLOSE_UP_UM = 200
PATCHES_PER_FILE = 32

# The transposition that turns stored pixels by each EXIF orientation. Version 1 results are in the turned frame.
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type Hotspots = Mapping[str, tuple[int, float, float]]
"""The count, x and y of each class's hotspot."""


@dataclass
class PageContent:
    """``main`` is the main panel or, for a stack, the settings of the patch browser."""

    main: dict[str, Any]
    close_ups: list[Panel] = field(default_factory=list)
    hotspots: Hotspots = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def build_stack_content(pixels: InputPixels) -> PageContent:
    """Write a panel for every patch to the report's data files."""
    name, directory, record = pixels.result
    label_path = directory / SEGMENTATION_DIRECTORY / "pred_seg.mha"
    labels = read_labels(label_path)
    read_input = cache(lambda: stacks.read_patches(pixels.path or label_path))
    paths = []
    for start in range(0, len(labels), PATCHES_PER_FILE):
        indices = range(start, min(start + PATCHES_PER_FILE, len(labels)))
        pixel_path = pixels.store([start, len(indices)], lambda indices=indices: (read_input()[i] for i in indices))  # type: ignore[misc]
        chunk = []
        for index in indices:
            patch = validate_labels(labels[index], f"{label_path}, patch {index}", len(record.class_names))
            image = {"path": pixel_path, "index": index - start}
            chunk.append(_build_patch_panel(patch, index, record) | {"image": image, "subject": name})
        paths.append(f"data/patches-{compute_key(name, start)}.js")
        write_data_file(pixels.report, paths[-1], chunk)
    note = (
        "The dashed square is the central 224 × 224 pixels. "  # noqa: RUF001
        "Nuclei with no pixel inside it are not counted, and have dashed outlines."
    )
    return PageContent({"paths": paths, "chunk_size": PATCHES_PER_FILE, "patch_count": len(labels)}, notes=[note])


def _build_patch_panel(labels: np.ndarray, index: int, record: ResultRecord) -> Panel:
    nuclei, nucleus_indices = panels.trace_label_map(labels, record.mpp)
    instance_ids = np.unique(labels[..., 0][labels[..., 0] > 0])
    center = np.s_[conic.COUNT_MARGIN : -conic.COUNT_MARGIN]
    is_counted = np.isin(instance_ids[nucleus_indices], labels[center, center, 0])
    class_count = len(record.class_names)
    counts = zip(conic.count_central_nuclei(labels, class_count), count_nuclei(labels, class_count), strict=True)
    return panels.build_panel(
        f"Patch {index}",
        (0, 0, conic.PATCH_SIZE, conic.PATCH_SIZE),
        record.mpp,
        record.class_names,
        nuclei._replace(styles=np.where(is_counted, "", "uncounted").tolist()),
        count_labels=[f"{central_count} central of {total_count}" for central_count, total_count in counts],
        shapes=[panels.build_central_square()],
    )


def build_image_content(pixels: InputPixels, hotspots: Hotspots, regions: Mapping[str, Any]) -> PageContent:
    """Return an image with its outlines, or a slide's density maps. ``regions`` are geometries by name."""
    name, _, record = pixels.result
    box = (0, 0, record.width or 1, record.height or 1)
    has_outlines = record.kind == "image" and record.nucleus_count <= MAX_OUTLINE_COUNT
    table = _read_nuclei(pixels.result, outlines=has_outlines)
    max_size = MAX_IMAGE_SIZE if has_outlines else MAX_OVERVIEW_SIZE
    content = PageContent({}, hotspots=hotspots)
    shapes = _build_region_shapes(pixels.result, regions) + _build_hotspot_shapes(record, hotspots)
    if max(box) > max_size and record.kind == "image":
        content.notes.append(
            f"The image has {box[2]:,} × {box[3]:,} pixels, and is reduced to {max_size:,} on its longer side."  # noqa: RUF001
        )
    if max(box) > max_size or not has_outlines:
        content.close_ups = _build_close_ups(pixels, table)
    for number, close_up in enumerate(content.close_ups, 1):
        shapes.append(panels.build_box_shape("close-up", close_up["box"], str(number), target=f"close-up-{number}"))

    fields: dict[str, Any] = {"shapes": shapes, "subject": name, "image": _store_overview(pixels, max_size)}
    if has_outlines:
        title, nuclei = "Nuclei", _convert_nuclei(table)
    else:
        title, nuclei = "Overview", PanelNuclei()
        fields["densities"] = _compute_densities(table, box, record)
    content.main = panels.build_panel(title, box, record.mpp, record.class_names, nuclei, **fields)
    return content


def _read_nuclei(result: StoredResult, **options: Any) -> pd.DataFrame:
    columns = ("x", "y", "confidence", "area_um2")
    return read_nuclei_table(result.directory, result.record.class_names, columns=columns, **options)


def _convert_nuclei(table: pd.DataFrame) -> PanelNuclei:
    outlines = [shapely.get_coordinates(ring) for ring in shapely.get_exterior_ring(table["geometry"].to_numpy())]
    descriptions = [
        f"confidence {confidence:.2f}, {area:.0f} µm², id {nucleus_id}"
        for confidence, area, nucleus_id in zip(table["confidence"], table["area_um2"], table["id"], strict=True)
    ]
    return PanelNuclei(outlines, (table["class"].cat.codes.astype(int) + 1).tolist(), descriptions)


def _store_overview(pixels: InputPixels, max_size: int) -> dict[str, str]:
    """Return the ``image`` of the main panel. Without the input, it is the result's thumbnail or overlay."""
    record = pixels.result.record
    # The thumbnail of a large slide is fine enough, and the slide may have no pyramid to read it from.
    is_small = record.kind == "image" or max(record.width or 1, record.height or 1) <= MAX_REREAD_SLIDE_SIZE
    if is_small and (path := pixels.store(max_size, lambda: [_read_reduced(pixels, max_size)])):
        return {"path": path}
    stored_path = pixels.result.directory / ("thumbnail.jpg" if record.kind == "slide" else "overlay.png")
    if not stored_path.exists():
        return {}
    with wrap_read_errors(stored_path), Image.open(stored_path) as image:
        image.thumbnail((max_size, max_size))
        return {"uri": panels.encode_data_uri(np.asarray(image.convert("RGB")))}


def _is_turned(pixels: InputPixels) -> bool:
    return pixels.result.record.format_version == 1 and pixels.source.orientation > 1


def _turn_image(rgb: np.ndarray, orientation: int) -> np.ndarray:
    return np.asarray(Image.fromarray(rgb).transpose(_EXIF_TRANSPOSITIONS[orientation]))


def _read_reduced(pixels: InputPixels, max_size: int) -> np.ndarray:
    reader = ResampledReader(pixels.source, 1, max(1, max(pixels.source.shape) / max_size))
    rgb = reader.read(0, 0, *reader.shape)
    return _turn_image(rgb, pixels.source.orientation) if _is_turned(pixels) else rgb


def _read_box(pixels: InputPixels, box: Box) -> np.ndarray:
    left, top, width, height = box
    if not _is_turned(pixels):
        return pixels.source.read(0, top, left, height, width)
    rgb = _turn_image(pixels.source.read(0, 0, 0, *pixels.source.shape), pixels.source.orientation)
    return rgb[top : top + height, left : left + width]


def _build_close_ups(pixels: InputPixels, table: pd.DataFrame) -> list[Panel]:
    """Return, for each class, the square of a fixed grid that holds most of it and is not yet shown."""
    name, _, record = pixels.result
    size = max(1, round(CLOSE_UP_UM / record.mpp))
    squares = (table[["x", "y"]].clip(lower=0) // size * size).astype(int)
    image_width, image_height = record.width or 1, record.height or 1
    width, height = min(size, image_width), min(size, image_height)
    boxes: dict[Box, str] = {}
    for class_name in record.class_names:
        counts = squares[table["class"] == class_name].value_counts().sort_index()
        for left, top in counts.sort_values(ascending=False, kind="stable").index[: len(boxes) + 1]:
            box = (min(int(left), image_width - width), min(int(top), image_height - height), width, height)
            if box not in boxes:
                boxes[box] = class_name
                break

    # A version 1 result has no spatial index, so its outlines are parsed once for all close-ups.
    all_nuclei = _read_nuclei(pixels.result, outlines=True) if boxes and record.format_version == 1 else None
    close_ups: list[Panel] = []
    for box, class_name in boxes.items():
        if not (path := pixels.store(box, lambda box=box: [_read_box(pixels, box)])):  # type: ignore[misc]
            continue
        bounds = (box[0], box[1], box[0] + box[2], box[1] + box[3])
        nuclei = _read_nuclei(pixels.result, outlines=True, bounds=bounds) if all_nuclei is None else all_nuclei
        nuclei = nuclei[shapely.intersects(nuclei["geometry"].to_numpy(), shapely.box(*bounds))]
        title = f"{len(close_ups) + 1}. Rich in {class_name}, at x {box[0]}, y {box[1]}"
        panel = panels.build_panel(title, box, record.mpp, record.class_names, _convert_nuclei(nuclei))
        close_ups.append(panel | {"image": {"path": path}, "subject": name})
    return close_ups


def _compute_densities(table: pd.DataFrame, box: Box, record: ResultRecord) -> list[Any]:
    """Return the nuclei per mm² on a grid: of all classes, then of each."""
    width, height = box[2:]
    bin_size = max(max(width, height) / MAX_DENSITY_BIN_COUNT, MIN_DENSITY_BIN_UM / record.mpp)
    row_count, column_count = max(1, round(height / bin_size)), max(1, round(width / bin_size))
    class_count = len(record.class_names)
    counts, _ = np.histogramdd(
        [table["class"].cat.codes, table["y"], table["x"]],
        bins=(class_count, row_count, column_count),
        range=((0, class_count), (0, height), (0, width)),
    )
    bin_mm2 = height / row_count * width / column_count * (record.mpp / 1000) ** 2
    return np.ceil(np.concatenate([counts.sum(0, keepdims=True), counts]) / bin_mm2).astype(int).tolist()


def _build_region_shapes(result: StoredResult, measured_regions: Mapping[str, Any]) -> list[Shape]:
    _, directory, record = result
    shape = (record.height or 1, record.width or 1)
    regions: list[tuple[str, Any]] = list(measured_regions.items())
    if record.made_from.region and (directory / "region.geojson").exists():
        regions.append(("selected region", read_region(directory / "region.geojson")))
    elif record.made_from.region:  # Version 1 stored the region only as its mask.
        mask = read_tissue_mask(directory / "tissue.png", record.thumbnail_scale or 1, shape, record.mpp)
        regions.append(("selected region", shapely.union_all(list(mask.trace_fragments().values()))))
    return [panels.build_region_shape(geometry, label, max(shape) / MAX_IMAGE_SIZE) for label, geometry in regions]


def _build_hotspot_shapes(record: ResultRecord, hotspots: Hotspots) -> list[Shape]:
    """An image that is smaller than a hotspot gets no circles, since they would lie outside it."""
    radius = HOTSPOT_DIAMETER_UM / 2 / record.mpp
    if record.kind == "image" and max(record.width or 0, record.height or 0) < 2 * radius:
        return []
    shapes = []
    for class_id, name in enumerate(record.class_names, 1):
        if name in hotspots:
            count, x, y = hotspots[name]
            label = {"label": f"{count:,} {name}", "anchor": (x + 0.7 * radius, y - 0.7 * radius)}
            shapes.append({"kind": "hotspot", "circle": (x, y, radius), "class_id": class_id} | label)
    return shapes
