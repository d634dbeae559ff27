"""Reading the label files of one image onto a pixel grid, whatever their format."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from nucensus.datasets.label_pairing import LabelFiles
from nucensus.datasets.labeled_image import PointLabels
from nucensus.datasets.mask_labels import read_mask_labels
from nucensus.datasets.point_assignment import attach_points
from nucensus.datasets.raw_labels import CLASSLESS, LabelCrop, LabelFrame
from nucensus.datasets.vector_labels import LabelRasterizer, VectorLabels
from nucensus.errors import InputError, prefix_error_path
from nucensus.formats import imagescope
from nucensus.formats.annotations import read_annotations
from nucensus.formats.tables import Table, get_thousands_separator, normalize_column_name, read_table
from nucensus.label_maps import UNANNOTATED

VECTOR_SUFFIXES = (".geojson", ".gz", ".zip", ".xml")
CLASS_COLUMNS = ("class", "classification", "label", "type")
MIN_COMPLETE_SPAN = 0.8
"""ImageScope outlines that span this fraction of both axes of an image label all of it."""


class ImageLabels(NamedTuple):
    """The labeled crops of one image. Raw codes index ``class_names``, or are class numbers if it is None."""

    crops: list[LabelCrop]
    class_names: tuple[str, ...] | None


def read_label_files(
    files: LabelFiles,
    frame: LabelFrame,
    declared_classes: Sequence[str] = (),
    *,
    exhaustive_points: bool = False,
    excluded: Counter[str] | None = None,
) -> ImageLabels:
    """Read the labels of one image.

    Parameters
    ----------
    files : LabelFiles
        From ``pair_label_files``. The image is not opened.
    frame : LabelFrame
        The grid to draw on. ``LabelFrame((height, width), mpp)`` is the input's own.
    declared_classes : sequence of str
        The lines of ``classes.txt``, which name numbered classes.
    exhaustive_points : bool
        Whether every nucleus has a label in an image that has points and no region.
    excluded : collections.Counter, optional
        Receives the number of unused labels by cause.
    """
    excluded = Counter() if excluded is None else excluded
    labels = VectorLabels()
    is_xml = files.label_path.suffix.lower() == ".xml"
    has_vector_file = files.label_path.suffix.lower() in VECTOR_SUFFIXES
    input_mpp = frame.mpp / float(np.sqrt(np.prod(frame.scales)))
    if has_vector_file:
        from nucensus.datasets.annotation_labels import sort_annotations

        reader = imagescope.read_imagescope_annotations if is_xml else read_annotations
        labels = sort_annotations(reader(files.label_path), input_mpp)
    if files.points:
        _add_table_points(labels, files.points, declared_classes)
    with prefix_error_path(files.points if files.points and not has_vector_file else files.label_path):
        if has_vector_file and not (labels.outlines or labels.points or labels.regions):
            raise InputError("it has no outlines, points or regions")
        rasterizer = LabelRasterizer(labels, frame, excluded)
        if has_vector_file or not files.outlines:
            is_exhaustive = exhaustive_points and (bool(labels.points) or not has_vector_file)
            if is_xml and labels.outlines:
                spans = rasterizer.bounds[:, 2:].max(0) - rasterizer.bounds[:, :2].min(0)
                is_exhaustive |= bool((spans >= MIN_COMPLETE_SPAN * np.array(frame.shape[::-1])).all())
            return ImageLabels(list(rasterizer.draw_crops(is_exhaustive=is_exhaustive)), rasterizer.class_names)

    mask = read_mask_labels(files.outlines, files.classes, input_mpp, len(declared_classes))
    if mask.labels.shape[:2] != frame.input_shape:
        image_name = files.image.name if files.image else "the image"
        raise InputError(
            f"{files.outlines}: labels of shape {mask.labels.shape[:2]} do not fit {image_name}, {frame.input_shape}"
        )
    crop = LabelCrop(0, 0, frame.resample_labels(mask.labels))
    coordinates, codes, class_names = frame.convert_coordinates(mask.point_coordinates), mask.point_codes, None
    if labels.points:
        has_numbered_classes = not np.isin(mask.labels[..., 1], (0, CLASSLESS)).all() or (codes != CLASSLESS).any()
        if has_numbered_classes and rasterizer.class_names and not declared_classes:
            raise InputError(f"{files.outlines} has numbered classes and {files.points} named ones: add a classes.txt")
        class_names, table_codes = _merge_class_names(declared_classes, rasterizer)
        class_names = None if has_numbered_classes and not declared_classes else class_names
        coordinates, codes = np.r_[coordinates, rasterizer.points], np.r_[codes, table_codes]
    if len(codes):
        is_exhaustive = exhaustive_points or bool(crop.labels[..., 0].any())
        if not is_exhaustive:
            crop.labels[..., 1] = UNANNOTATED
        exhaustive_mask = np.full(frame.shape, is_exhaustive)
        points = PointLabels(coordinates, codes, exhaustive_mask, ~exhaustive_mask)
        crop = attach_points(crop, points, frame.mpp, excluded)
    return ImageLabels([crop], class_names)


def _merge_class_names(
    declared_classes: Sequence[str], rasterizer: LabelRasterizer
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the declared classes followed by the rasterizer's, and its points' raw codes in that list."""
    codes = rasterizer.point_codes
    shifted_codes = np.where(codes == CLASSLESS, codes, codes + len(declared_classes))
    return (*declared_classes, *rasterizer.class_names), shifted_codes


def _add_table_points(labels: VectorLabels, path: Path, declared_classes: Sequence[str]) -> None:
    """Add the rows of a table with the columns ``x``, ``y`` and optionally ``class``, a name or a class number."""
    table = read_table(path, ["x", "y"])
    class_column = next(filter(table.has_column, CLASS_COLUMNS), None)
    cells = table.get_column(class_column) if class_column else [""] * len(table.rows)
    names = {str(number): name for number, name in enumerate(declared_classes, 1)}
    names |= {normalize_column_name(name): name for name in declared_classes}
    labels.points += np.column_stack([_parse_coordinates(table, axis) for axis in "xy"]).tolist()
    labels.point_names += [
        names.get(normalize_column_name(cell), " ".join(normalize("NFKC", cell).split())) or None for cell in cells
    ]


def _parse_coordinates(table: Table, column: str) -> np.ndarray:
    """Return a column of numbers, rejecting ``1.200`` where the other cells suggest a thousands separator."""
    cells = table.get_column(column)
    decimal_counts = {len(cell.replace(",", ".").partition(".")[2]) for cell in cells}
    for line_number, cell in zip(table.rows, cells, strict=True):
        if get_thousands_separator(cell) and (decimal_counts == {0, 3} or (cell[-1] == "0" and decimal_counts != {3})):
            raise InputError(
                f"{table.path}: line {line_number}: {column} is {cell!r}, which may be thousands or a fraction; "
                "write plain digits"
            )
    return table.parse_numbers(column)
