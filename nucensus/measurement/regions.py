"""The regions of one input: the whole tissue, annotations, TMA cores, their margins and tissue fragments."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import shapely
from shapely import affinity

from nucensus.errors import InputError, prefix_error_path
from nucensus.formats.annotations import clip_region, merge_named_regions, read_annotations
from nucensus.measurement.polygon_scan import extract_polygons
from nucensus.measurement.spatial_table import SpatialTable

type RegionType = Literal["all", "annotation", "core", "margin", "fragment"]

_BUFFER_QUADRANT_SEGMENTS = 32


class Region(NamedTuple):
    """``geometry`` is in the input's pixels, and ``members`` has the ascending row indices of the region's nuclei.

    ``parent`` is the name of the region along whose border a margin runs, and otherwise the region's own name.
    """

    name: str
    region_type: RegionType
    geometry: shapely.Geometry
    members: np.ndarray
    parent: str


def build_regions(
    nuclei: SpatialTable, regions_path: Path | None, margin_um: float | None, *, fragments: bool
) -> list[Region]:
    """Return ``all``, the regions of ``regions_path`` with their margins, and then the fragments if requested."""
    regions = [Region("all", "all", nuclei.image_box, np.arange(len(nuclei.x), dtype=np.int32), "all")]
    if regions_path is not None:
        with prefix_error_path(regions_path):
            regions += _read_drawn_regions(nuclei, regions_path, margin_um)
    if fragments:
        order = np.argsort(nuclei.fragment_ids, kind="stable").astype(np.int32)
        sorted_ids = nuclei.fragment_ids[order]
        for fragment_id, outline in nuclei.tissue.trace_fragments().items():
            start, stop = np.searchsorted(sorted_ids, np.array([fragment_id, fragment_id + 1], sorted_ids.dtype))
            name = f"fragment_{fragment_id}"
            regions.append(Region(name, "fragment", outline, order[start:stop], name))
    names = set()
    for region in regions:
        if region.name in names:
            raise InputError(f"{regions_path}: the region name {region.name!r} is reserved; rename that annotation")
        names.add(region.name)
    return regions


def _read_drawn_regions(nuclei: SpatialTable, path: Path, margin_um: float | None) -> list[Region]:
    annotations = read_annotations(path)
    if not annotations:
        return []
    geometries = merge_named_regions(annotations)
    origin_x, origin_y = nuclei.record.origin_xy
    clip_region(shapely.union_all(list(geometries.values())), nuclei.tissue.shape, (origin_y, origin_x))
    core_names = {item.region_name for item in annotations if item.object_type == "tma_core"}

    def build_region(name: str, region_type: RegionType, geometry: shapely.Geometry, parent: str) -> Region:
        clipped = extract_polygons(geometry.intersection(nuclei.image_box))
        return Region(name, region_type, clipped, nuclei.find_members(clipped), parent)

    regions = []
    for name, geometry in geometries.items():
        regions.append(build_region(name, "core" if name in core_names else "annotation", geometry, name))
        if margin_um:
            inner_margin = geometry.difference(_buffer_um(geometry, -margin_um, nuclei.mpp_xy))
            outer_margin = _buffer_um(geometry, margin_um, nuclei.mpp_xy).difference(geometry)
            regions.append(build_region(f"{name}_inner_margin", "margin", inner_margin, name))
            regions.append(build_region(f"{name}_outer_margin", "margin", outer_margin, name))
    return regions


def _buffer_um(geometry: shapely.Geometry, distance_um: float, mpp_xy: tuple[float, float]) -> shapely.Geometry:
    aspect_ratio = mpp_xy[1] / mpp_xy[0]
    isotropic = affinity.scale(geometry, 1, aspect_ratio, origin=(0, 0))
    buffered = isotropic.buffer(distance_um / mpp_xy[0], quad_segs=_BUFFER_QUADRANT_SEGMENTS)
    return affinity.scale(buffered, 1, 1 / aspect_ratio, origin=(0, 0))


def merge_regions(regions: Sequence[Region]) -> Region:
    """Return the union of one or more regions, with the name of the first."""
    if len(regions) == 1:
        return regions[0]
    geometry = shapely.union_all([region.geometry for region in regions])
    return regions[0]._replace(geometry=geometry, members=np.unique(np.concatenate([r.members for r in regions])))


def intersect_regions(region: Region, other: Region) -> Region:
    """Return the part of ``region`` inside ``other``."""
    members = region.members[np.isin(region.members, other.members, kind="table")]
    return region._replace(geometry=extract_polygons(region.geometry.intersection(other.geometry)), members=members)


def subtract_regions(region: Region, other: Region) -> Region:
    """Return the part of ``region`` outside ``other``."""
    members = region.members[np.isin(region.members, other.members, kind="table", invert=True)]
    return region._replace(geometry=extract_polygons(region.geometry.difference(other.geometry)), members=members)


def encode_regions(regions: Sequence[Region]) -> bytes:
    """Return the non-empty ``regions`` as QuPath annotations."""
    features = []
    for region in regions:
        if not region.geometry.is_empty:
            properties = json.dumps(
                {"objectType": "annotation", "name": region.name, "region_type": region.region_type}
            )
            geometry = shapely.to_geojson(region.geometry)
            features.append(f'{{"type":"Feature","geometry":{geometry},"properties":{properties}}}')
    return ('{"type":"FeatureCollection","features":[\n' + ",\n".join(features) + "\n]}\n").encode()
