"""GeoJSON annotations as QuPath exports them, in pixels from the top-left corner of the full image."""

import gzip
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nucensus.errors import InputError, flatten_error_message, prefix_error_path, wrap_read_errors

if TYPE_CHECKING:
    from shapely import Geometry

SUFFIXES = (".geojson", ".json", ".geojson.gz", ".json.gz", ".geojson.zip", ".zip")
MAX_FILE_BYTES = 2**30
"""The limit on a file's size after decompression."""
MAX_COORDINATE = 1e9
MIN_INSIDE_FRACTION = 0.5
"""A region with less of its area inside the image was drawn in another coordinate frame."""

type ObjectType = Literal["annotation", "detection", "tile", "tma_core"]

_OBJECT_TYPES: dict[str, ObjectType] = {
    # The values of ``objectType`` or ``object_type``, and of ``id`` before QuPath 0.3.
    **dict.fromkeys(("detection", "cell", "pathdetectionobject", "pathcellobject"), "detection"),
    **dict.fromkeys(("tile", "pathtileobject"), "tile"),
    **dict.fromkeys(("tmacore", "tma_core", "tmacoreobject"), "tma_core"),
}


class Annotation(NamedTuple):
    """One QuPath object.

    Attributes
    ----------
    geometry : shapely.Geometry
        A valid area, points or an open line. A cell has its nucleus's geometry.
    class_name : str or None
        The classification, with the parts of a derived class joined by ``": "``.
    object_name : str or None
        The object's own name, such as ``A-1`` for a TMA core.
    object_type : {"annotation", "detection", "tile", "tma_core"}
        Cells are detections.
    """

    geometry: "Geometry"
    class_name: str | None
    object_name: str | None
    object_type: ObjectType

    @property
    def region_name(self) -> str:
        """The name of the region that the object is part of."""
        if self.object_type == "tma_core" and self.object_name:
            return self.object_name
        return self.class_name or self.object_name or "unclassified"

    @property
    def is_detection(self) -> bool:
        return self.object_type == "detection"

    @property
    def is_area(self) -> bool:
        return self.geometry.area > 0

    @property
    def is_points(self) -> bool:
        return self.geometry.geom_type in ("Point", "MultiPoint")

    @property
    def is_excluded(self) -> bool:
        """Whether the class is ``Ignore*``, whose area is subtracted from the other objects."""
        return (self.class_name or "").casefold() == "ignore*"

    @property
    def has_ignored_class(self) -> bool:
        """Whether the class ends in ``*``, which QuPath omits from measurements."""
        return (self.class_name or "").endswith("*")


def read_annotations(path: Path) -> list[Annotation]:
    """Read every object of a GeoJSON file, which may be compressed with GZIP or ZIP.

    The file holds a feature collection, a list of features, one feature or one geometry. Self-intersecting
    outlines are repaired, and closed polylines become areas. Missing TMA cores and empty geometries are omitted.
    """
    with wrap_read_errors(path):
        annotations = list(_parse_objects(json.loads(_read_decompressed_bytes(path))))
    core_indices = [index for index, annotation in enumerate(annotations) if annotation.object_type == "tma_core"]
    for number, index in enumerate(core_indices, 1):
        annotations[index] = annotations[index]._replace(object_name=annotations[index].object_name or f"core_{number}")
    return annotations


def merge_named_regions(annotations: Sequence[Annotation]) -> dict[str, "Geometry"]:
    """Return the area of each region, by name, without the areas of the class ``Ignore*``.

    A TMA core has its own name. An annotation has its class, or else its own name, or else ``unclassified``.
    Objects with the same name are merged. Detections, tiles, points and classes that end in ``*`` are omitted.
    """
    import shapely

    annotations = [item for item in annotations if item.object_type in ("annotation", "tma_core")]
    excluded_area = shapely.union_all([item.geometry for item in annotations if item.is_excluded and item.is_area])
    geometries_by_name = defaultdict(list)
    for index, annotation in enumerate(annotations, 1):
        if annotation.has_ignored_class or annotation.is_points:
            continue
        if not annotation.is_area:
            raise InputError(
                f"annotation {index} ({annotation.region_name!r}) is an open line, which encloses no area; "
                "close it or delete it"
            )
        geometries_by_name[annotation.region_name].append(annotation.geometry)
    if not geometries_by_name:
        raise InputError(
            "it has no annotation with an area; detections, tiles, points and classes that end in * are not regions"
        )
    return {name: shapely.union_all(parts).difference(excluded_area) for name, parts in geometries_by_name.items()}


def read_named_regions(path: Path) -> dict[str, "Geometry"]:
    """Return the regions of a file, as ``merge_named_regions`` defines them."""
    with prefix_error_path(path):
        return merge_named_regions(read_annotations(path))


def read_region(path: Path) -> "Geometry":
    """Return the union of the regions of a file."""
    import shapely

    return shapely.union_all(list(read_named_regions(path).values()))


def clip_region(region: "Geometry", shape: Sequence[int], origin: Sequence[int] = (0, 0)) -> "Geometry":
    """Return the part of ``region`` inside an image of (height, width) ``shape``.

    Raise ``InputError`` if the region appears to be in another coordinate frame, such as that of the scanner's
    canvas, on which the image starts at the (y, x) ``origin``.
    """
    import shapely

    if not region.area:
        raise InputError("the region has no area")
    (height, width), (origin_y, origin_x) = shape, origin
    image_box = shapely.box(0, 0, width, height)
    clipped = region.intersection(image_box)
    inside_fraction = clipped.area / region.area
    canvas_box = shapely.box(origin_x, origin_y, origin_x + width, origin_y + height)
    canvas_fraction = region.intersection(canvas_box).area / region.area
    is_mostly_outside = inside_fraction < MIN_INSIDE_FRACTION and not region.covers(image_box)
    if is_mostly_outside or (inside_fraction < 0.9 and canvas_fraction > 0.999):
        remedy = (
            f"the image starts at the origin x={origin_x}, y={origin_y} of the scanner's canvas, "
            "so subtract that from canvas coordinates"
            if origin_x or origin_y
            else "coordinates must be full-resolution pixels from the origin x=0, y=0 at the top left"
        )
        raise InputError(
            f"{1 - inside_fraction:.0%} of the region lies outside the image of {width} x {height} px; {remedy}"
        )
    return clipped


def _read_decompressed_bytes(path: Path) -> bytes:
    suffix = path.suffix.lower()
    if suffix != ".zip":
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            return _read_limited_bytes(file)
    with zipfile.ZipFile(path) as archive:
        # macOS adds a "._NAME" resource fork for each member.
        names = [name for name in archive.namelist() if name.lower().endswith("json") and "/._" not in f"/{name}"]
        if len(names) != 1:
            raise InputError(f"expected one GeoJSON file in the ZIP archive, found {len(names)}")
        with archive.open(names[0]) as member:
            return _read_limited_bytes(member)


def _read_limited_bytes(file: IO[bytes] | gzip.GzipFile) -> bytes:
    content = bytearray()
    while chunk := file.read(2**24):
        content += chunk
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"the GeoJSON exceeds the limit of {MAX_FILE_BYTES // 2**20} MiB")
    if content.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise InputError("the file is compressed, but its name does not end in .gz or .zip; rename or extract it")
    return bytes(content)


def _parse_objects(item: Any) -> Iterator[Annotation]:
    if isinstance(item, list):
        for member in item:
            yield from _parse_objects(member)
    elif not isinstance(item, dict) or not {"features", "geometry", "coordinates", "geometries"} & item.keys():
        raise InputError("not GeoJSON: it has no features or geometry")
    elif "features" in item:
        yield from _parse_objects(item["features"])
    else:
        properties = item.get("properties") or {}
        if not isinstance(properties, dict):
            raise InputError(f"not GeoJSON: a feature's properties must be an object, got {type(properties).__name__}")
        if properties.get("isMissing") is True:
            return
        type_name = properties.get("objectType") or properties.get("object_type") or item.get("id")
        object_type = _OBJECT_TYPES.get(str(type_name).lower(), "annotation")
        object_name = str(properties.get("name") or "").strip() or None
        if mapping := item.get("nucleusGeometry") or item.get("geometry", item):
            geometry = _parse_geometry(mapping)
            if not geometry.is_empty:
                yield Annotation(geometry, _get_class_name(properties), object_name, object_type)
        yield from _parse_objects(properties.get("childObjects") or [])


def _parse_geometry(mapping: Any) -> "Geometry":
    import shapely

    try:
        with np.errstate(invalid="ignore"):
            geometry = shapely.force_2d(shapely.geometry.shape(mapping))
    except Exception as error:  # Shapely raises many exception types for malformed coordinates.
        raise InputError(f"a geometry is not valid GeoJSON: {flatten_error_message(error)}") from error
    if not (np.abs(shapely.get_coordinates(geometry)) <= MAX_COORDINATE).all():
        raise InputError(f"a coordinate is not a number within ±{MAX_COORDINATE:g} px")
    if geometry.geom_type in ("LineString", "MultiLineString"):
        lines = shapely.get_parts(geometry)
        if all(line.is_closed and len(line.coords) > 3 for line in lines):
            geometry = shapely.MultiPolygon([shapely.Polygon(line.coords) for line in lines])
    return shapely.make_valid(geometry, method="structure", keep_collapsed=False)


def _get_class_name(properties: dict[str, Any]) -> str | None:
    classification = properties.get("classification") or ""
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names") or ""
    parts = classification if isinstance(classification, list) else [classification]
    return ": ".join(map(str, parts)).strip() or None
