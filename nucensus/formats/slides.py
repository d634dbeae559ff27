"""Selection of the reader for an image or slide, and the files that make up one input.

Each reader is imported when it is first needed, because the codec libraries are slow to import.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from nucensus.errors import InputError, wrap_read_errors
from nucensus.formats import dicom, images, scenes
from nucensus.imaging.sources import ImageSource

TIFF_SLIDE_SUFFIXES = (".svs", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif", ".ptiff")
VENDOR_SUFFIXES = (".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi", ".avs", ".dcm", ".dicom")
UNSUPPORTED_FORMATS = {
    ".vsi": "Olympus VSI",
    ".oir": "Olympus OIR",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBIO",
    ".sdpc": "Sqray",
    ".mds": "Motic",
    ".mdsx": "Motic",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
    ".zvi": "Zeiss ZVI",
}
SUFFIXES = (*images.SUFFIXES, *TIFF_SLIDE_SUFFIXES, *VENDOR_SUFFIXES, *UNSUPPORTED_FORMATS)
"""The suffixes that discovery collects. An unsupported format is collected so that it is reported."""


def is_image_directory(path: Path) -> bool:
    """Return whether ``path`` is a Zarr store, which is one input."""
    if not path.is_dir():
        return False
    return path.suffix.lower() == ".zarr" or (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def list_series(path: Path) -> list[str | None]:
    """Return the ``series`` arguments for ``open_image_source``: [None], or a name for each of several scenes."""
    with wrap_read_errors(path):
        match _detect_reader(path):
            case "tiff":
                from nucensus.formats.tiff_source import count_tiff_scenes

                return scenes.get_scene_names(count_tiff_scenes(path))
            case "zarr":
                from nucensus.formats.ome_zarr import count_zarr_scenes

                return scenes.get_scene_names(count_zarr_scenes(path))
        return [None]


def open_image_source(path: Path, series: str | int | None = None) -> ImageSource:
    """Open one scene of an image or slide.

    Parameters
    ----------
    path : Path
        A file, or an OME-Zarr directory.
    series : str, int or None
        A name from ``list_series``, or an index into that list. None requires a file with one scene.
    """
    with wrap_read_errors(path):
        source_files = list_source_files(path)
        source = _open_source(path, series)
    source.source_files = source_files
    return source


def _open_source(path: Path, series: str | int | None) -> ImageSource:
    reader = _detect_reader(path)
    if reader == "tiff":
        from nucensus.formats.tiff_source import open_tiff_source

        return open_tiff_source(path, series)
    if reader == "zarr":
        from nucensus.formats.ome_zarr import open_zarr_source

        return open_zarr_source(path, series)
    scenes.find_scene_index(1, series)
    if reader == "image":
        return images.read_image(path)
    from nucensus.formats.openslide_source import OpenSlideSource

    return OpenSlideSource(path, _detect_vendor(path) or "")


def _detect_reader(path: Path) -> Literal["image", "tiff", "zarr", "openslide"]:
    suffix = path.suffix.lower()
    if is_image_directory(path):
        return "zarr"
    # A VSI file is a TIFF whose pages are only the label and overview.
    if suffix in UNSUPPORTED_FORMATS:
        raise InputError(f"{UNSUPPORTED_FORMATS[suffix]} files are not supported; {scenes.CONVERSION_REMEDY}")
    is_tiff = images.has_tiff_signature(path)
    if suffix in images.SUFFIXES and not is_tiff:
        return "image"
    vendor = _detect_vendor(path)
    if is_tiff and vendor in (None, "generic-tiff", "aperio") and suffix not in VENDOR_SUFFIXES:
        return "tiff"
    if header := dicom.read_dicom_header(path):
        if not header.is_slide:
            raise InputError("this DICOM file is not a whole-slide microscopy image")
    elif vendor is None:
        if suffix == ".mrxs":
            raise InputError("not a MIRAX slide, or its data directory is not beside it")
        raise InputError(f"not an image, slide or stack in a known format; if it is intact, {scenes.CONVERSION_REMEDY}")
    return "openslide"


def _detect_vendor(path: Path) -> str | None:
    import openslide

    return openslide.OpenSlide.detect_format(path)


def list_source_files(path: Path) -> list[Path]:
    """Return every file that holds part of the input. The list does not depend on which DICOM file is named."""
    suffix = path.suffix.lower()
    with wrap_read_errors(path):
        if is_image_directory(path):
            return sorted(file for file in path.rglob("*") if file.is_file())
        if suffix == ".mrxs":
            return [path, *sorted(path.with_suffix("").glob("*.[dDiI][aAnN][tTiI]"))]
        if suffix in (".vms", ".vmu"):
            names = re.findall(r"^\w*(?:File|Image)[\d(), ]*=(.+?)\s*$", path.read_text("latin-1"), re.MULTILINE)
            return [path, *(file for name in names if (file := path.with_name(Path(name).name)).is_file())]
        if series_files := dicom.read_series_headers(path):
            return list(series_files)
        if images.has_tiff_signature(path):
            from nucensus.formats.tiff_source import list_ome_files

            return [path, *list_ome_files(path)]
        return [path]


def select_primary_files(paths: Sequence[Path]) -> list[Path]:
    """Return ``paths`` with one file, the first, for each DICOM series, multi-file OME-TIFF and Hamamatsu slide."""
    secondary_files: set[Path] = set()
    for path in paths:
        suffixes = {suffix.lower() for suffix in path.suffixes}
        if suffixes & {".dcm", ".dicom", ".ome", ".vms", ".vmu"} and path.is_file() and path not in secondary_files:
            # An unreadable file stays in the list, and fails when it is opened.
            with suppress(InputError):
                secondary_files.update(file for file in list_source_files(path) if file != path)
    return [path for path in paths if path not in secondary_files]
