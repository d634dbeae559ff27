"""Pairing of images with their label files, by name at any depth."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from nucensus.errors import InputError
from nucensus.formats import imagescope, slides
from nucensus.formats.images import TIFF_SUFFIXES
from nucensus.formats.tables import read_table

log = logging.getLogger(__name__)

_MASK_ENDING = re.compile(r"(.+)[_.-](instances|classes|points|labels?|masks?)", re.IGNORECASE)
_TABLE_ENDING = re.compile(r"[_.-](points|labels?)$", re.IGNORECASE)
_IMAGE_ENDING = re.compile(r"[_.-](img|image)$", re.IGNORECASE)
_MASK_DIRECTORIES = ("labels", "masks", "instances", "classes", "points")
_DATASET_TABLES = ("split", "info", "counts", "patch_info")

type _Role = Literal["image", "outlines", "classes", "points"]


class LabelFiles(NamedTuple):
    """The files of one image. ``outlines`` is a mask, .mat, GeoJSON or XML file, and ``points`` a table."""

    name: str
    image: Path | None
    outlines: Path | None
    classes: Path | None
    points: Path | None

    @property
    def label_path(self) -> Path:
        """The file that error messages name."""
        return self.outlines or self.points or Path(self.name)


def strip_image_suffix(name: str) -> str:
    """Return ``name`` without the suffix of an image format.

    >>> strip_image_suffix("a.ome.tif"), strip_image_suffix("case.1")
    ('a', 'case.1')
    """
    return name.rpartition(".")[0].removesuffix(".ome") if name.lower().endswith(slides.SUFFIXES) else name


def pair_label_files(
    directory: Path, paths: Sequence[Path], fallback_images: Mapping[str, Path] | None = None
) -> list[LabelFiles]:
    """Group the ``paths`` under ``directory`` by image, and return the groups that have labels, sorted by name.

    ``fallback_images`` gives, by name, the images that are not among ``paths``.
    """
    files: dict[_Role, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        role, name = _get_role(path, directory)
        if role:
            files[role][name].append(path)
    images, outlines, classes, points = files["image"], files["outlines"], files["classes"], files["points"]
    label_names = outlines.keys() | classes.keys() | points.keys()
    for name in sorted(images.keys() - label_names):
        if (short_name := _IMAGE_ENDING.sub("", name)) in label_names:
            images[short_name] += images.pop(name)
    for name, path in (fallback_images or {}).items():
        if name in label_names:
            images.setdefault(name, [path])
    for name in classes.keys() - outlines.keys():  # A class map alone is valid if its labels are single pixels.
        outlines[name] = classes[name]
    for name, label_paths in outlines.items():  # Beside another label file, a PNG is a preview of it.
        outlines[name] = [path for path in label_paths if path.suffix.lower() != ".png"] or label_paths
    for name in list(points):
        if (name in outlines or name not in images) and not _has_point_columns(points[name][0]):
            del points[name]

    groups = []
    for name in sorted(outlines.keys() | points.keys()):
        group = LabelFiles(name, *(_select_file(role[name]) for role in (images, outlines, classes, points)))
        if not group.image:
            raise InputError(f"{group.label_path}: there is no image called {name}")
        groups.append(group)
    unlabeled = sorted(images.keys() - {group.name for group in groups})
    if groups and unlabeled:
        log.warning("%d images have no labels and are not used, such as %s", len(unlabeled), images[unlabeled[0]][0])
    return groups


def _get_role(path: Path, directory: Path) -> tuple[_Role | None, str]:
    """Return the role of a file, and the name of the image that it belongs to."""
    suffix, stem = path.suffix.lower(), path.stem.removesuffix(".ome")
    parents = [part.lower() for part in path.relative_to(directory).parts[:-1]]
    if path.name == "nuclei.geojson":
        return "outlines", path.absolute().parent.name
    if (path.parent / "nuclei.geojson").exists() or any(part.startswith("overlay") for part in parents):
        return None, ""  # The rest of a copied result directory, or a release's pictures of its labels.
    if path.name.lower().endswith((".geojson.gz", ".geojson.zip")):
        return "outlines", strip_image_suffix(Path(path.stem).stem)
    if suffix in (".mat", ".geojson") or (suffix == ".xml" and imagescope.is_annotation_file(path)):
        return "outlines", strip_image_suffix(path.stem)
    if suffix in (".csv", ".tsv") and stem.lower() not in _DATASET_TABLES:
        return "points", strip_image_suffix(_TABLE_ENDING.sub("", path.stem))
    if suffix in (*TIFF_SUFFIXES, ".png"):
        if stem in ("instances", "classes"):
            return "classes" if stem == "classes" else "outlines", path.absolute().parent.name
        if ending := _MASK_ENDING.fullmatch(stem):
            return "classes" if ending[2].lower() == "classes" else "outlines", ending[1]
        if parents and parents[-1] in _MASK_DIRECTORIES:
            return "classes" if parents[-1] == "classes" else "outlines", stem
    return "image" if suffix in slides.SUFFIXES else None, stem


def _has_point_columns(path: Path) -> bool:
    try:
        read_table(path, ["x", "y"])
    except InputError as error:
        if "no column named" in str(error):
            return False
    return True


def _select_file(paths: Sequence[Path]) -> Path | None:
    """Return the one file in ``paths``. MoNuSAC ships each image as .tif and as .svs, which states the pixel size."""
    if sorted(path.suffix.lower() for path in paths) == [".svs", ".tif"] and paths[0].parent == paths[1].parent:
        return min(paths, key=lambda path: path.suffix.lower())
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} have one name, so labels cannot be paired with images")
    return paths[0] if paths else None
