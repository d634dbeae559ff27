"""Aperio ImageScope annotation XML, in which MoNuSeg and MoNuSAC are distributed."""

from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from nucensus.errors import wrap_read_errors
from nucensus.formats.annotations import Annotation
from nucensus.imaging.sources import PLAUSIBLE_MPP

if TYPE_CHECKING:
    from shapely import Geometry

_ELLIPSE_TYPE = "2"
_LINE_TYPES = ("3", "4")
_COUNTER_TYPE = "5"
_IGNORED_CLASS = "Ignore*"


def _read_root(path: Path) -> ElementTree.Element:
    """Return the root element with its attributes, without parsing the rest of the file."""
    with wrap_read_errors(path), path.open("rb") as file:
        return next(ElementTree.iterparse(file, ["start"]))[1]


def is_annotation_file(path: Path) -> bool:
    """Return whether the XML file ``path`` holds ImageScope annotations."""
    return _read_root(path).tag == "Annotations"


def read_mpp(path: Path) -> float | None:
    """Return the pixel size that the file states, if it is plausible."""
    with wrap_read_errors(path):
        mpp = float(_read_root(path).get("MicronsPerPixel") or 0)
    return mpp if PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1] else None


def read_imagescope_annotations(path: Path) -> list[Annotation]:
    """Return the areas and counter points of every layer. MoNuSAC's ``Ambiguous`` areas get the class ``Ignore*``."""
    annotations = []
    with wrap_read_errors(path):
        for layer in ElementTree.parse(path).iter("Annotation"):
            names = [attribute.get("Name", "") for attribute in layer.iterfind("Attributes/Attribute")]
            class_name = next((n.strip() for n in [*names, layer.get("Name", "")] if n not in ("", "Description")), "")
            for region in layer.iter("Region"):
                is_ignored = class_name.casefold() == "ambiguous" or region.get("NegativeROA") == "1"
                if (geometry := _build_geometry(region)) is not None:
                    region_class = _IGNORED_CLASS if is_ignored else class_name or None
                    annotations.append(Annotation(geometry, region_class, None, "annotation"))
    return annotations


def _build_geometry(region: ElementTree.Element) -> "Geometry | None":
    """Return a region's points or area; None for a ruler, an arrow or a stroke that encloses nothing."""
    import shapely

    vertices = [(float(vertex.attrib["X"]), float(vertex.attrib["Y"])) for vertex in region.iter("Vertex")]
    region_type = region.get("Type")
    if region_type == _COUNTER_TYPE and vertices:
        return shapely.MultiPoint(vertices)
    if region_type == _ELLIPSE_TYPE and len(vertices) == 2:
        (x0, y0), (x1, y1) = vertices
        circle = shapely.Point((x0 + x1) / 2, (y0 + y1) / 2).buffer(1)
        return shapely.affinity.scale(circle, abs(x1 - x0) / 2, abs(y1 - y0) / 2)
    if region_type in _LINE_TYPES or len(vertices) < 3:
        return None
    polygon = shapely.make_valid(shapely.Polygon(vertices), method="structure", keep_collapsed=False)
    return polygon if polygon.area else None
