"""Sorting the objects of a GeoJSON or ImageScope file into nuclei, points, regions and ignored areas."""

from collections.abc import Sequence

import numpy as np
import shapely

from nucensus.datasets.vector_labels import VectorLabels
from nucensus.formats.annotations import Annotation

MIN_REGION_UM2 = 600
"""An annotation up to this area is always a nucleus."""

MAX_NUCLEUS_UM2 = 8000
"""An annotation above this area, 100 µm across, is always a region."""

REGION_CLASS = "region*"


def sort_annotations(annotations: Sequence[Annotation], mpp: float) -> VectorLabels:
    """Return the labels among ``annotations``, whose coordinates are in pixels of ``mpp`` µm."""
    labels = VectorLabels()
    ambiguous: list[Annotation] = []
    for annotation in annotations:
        geometry, class_name = annotation.geometry, annotation.class_name
        area_um2 = geometry.area * mpp**2
        if annotation.object_type in ("tile", "tma_core"):
            continue
        if not annotation.is_area:
            if annotation.is_points and not annotation.has_ignored_class:
                coordinates = shapely.get_coordinates(geometry).tolist()
                labels.points += coordinates
                labels.point_names += [class_name] * len(coordinates)
        elif (class_name or "").casefold() == REGION_CLASS:
            labels.regions.append(geometry)
        elif annotation.has_ignored_class:
            labels.ignored.append(geometry)
        elif annotation.is_detection or area_um2 <= MIN_REGION_UM2:
            labels.outlines.append(geometry)
            labels.outline_names.append(class_name)
        elif area_um2 > MAX_NUCLEUS_UM2 or geometry.area > 0.99 * geometry.envelope.area:
            labels.regions.append(geometry)
        else:
            ambiguous.append(annotation)
    for annotation, is_nucleus in zip(ambiguous, _find_large_nuclei(ambiguous, labels), strict=True):
        if is_nucleus:
            labels.outlines.append(annotation.geometry)
            labels.outline_names.append(annotation.class_name)
        else:
            labels.regions.append(annotation.geometry)
    return labels


def _find_large_nuclei(ambiguous: Sequence[Annotation], labels: VectorLabels) -> np.ndarray:
    """Return which annotations of an area between the two limits are nuclei rather than regions.

    Beside other regions, a nucleus is inside one and encloses fewer than three outlines. Without any, they are all
    nuclei if, as regions, they would exclude most outlines.
    """
    if not ambiguous or not labels.outlines:
        return np.zeros(len(ambiguous), bool)
    geometries = [annotation.geometry for annotation in ambiguous]
    enclosing_indices, outline_indices = shapely.STRtree(labels.outlines).query(geometries, "contains")
    if not labels.regions:
        return np.full(len(ambiguous), len(set(outline_indices)) < len(labels.outlines) / 2)
    is_in_region = shapely.intersects(shapely.union_all(labels.regions), shapely.centroid(geometries))
    return is_in_region & (np.bincount(enclosing_indices, minlength=len(ambiguous)) < 3)
