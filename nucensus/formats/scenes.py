"""Interpretation of a container's metadata: which images are scans, and what their axes, channels and units mean."""

import math
import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from nucensus.errors import InputError
from nucensus.imaging.pixels import NOT_HE
from nucensus.imaging.sources import PLAUSIBLE_MPP, PixelSize

MAX_SIDE = 500_000
MAX_IMAGE_SIDE = 4096
"""A tiled file with one level and no scanner metadata is an image, not a slide, up to this many pixels a side."""
MAX_SCENE_COUNT = 1000
CONVERSION_REMEDY = "convert it to OME-TIFF with QuPath, bioformats2raw or the scanner's software"
_MIN_PRINT_MPP = 20
"""Larger pixels (1,200 dpi and under) are a print resolution, which says nothing about the specimen."""
_MICROMETERS_PER_UNIT = {
    **dict.fromkeys(["micrometer", "micron", "microns", "um", "µm", "μm", "\\u00b5m"], 1),
    **dict.fromkeys(["nanometer", "nm"], 1e-3),
    **dict.fromkeys(["millimeter", "mm"], 1e3),
    **dict.fromkeys(["centimeter", "cm"], 1e4),
    **dict.fromkeys(["meter", "m"], 1e6),
    "inch": 25400,
}
# Matches "label 387x463", "Label_Image" and "a.czi - macro image", but not "macro-adenoma".
_ASSOCIATED_IMAGE_NAME = re.compile(
    r"(?:^|\s-\s|\[|[ _](?=(?:label|macro)[ _]image))"
    r"(?:slide[ _]?)?(label|macro|overview|thumbnail|preview|probability)"
    r"(?:[ _-]?(?:image|picture))?[ \r\d_x#\]]*$",
    re.IGNORECASE | re.MULTILINE,
)


class StoredImage(Protocol):
    """The metadata that distinguishes a scan from an associated image."""

    name: str
    shape: tuple[int, int]
    pixel_size: PixelSize | None
    is_tiled: bool


def get_associated_kind(name: str) -> str | None:
    """Return "label", "macro", "thumbnail" or similar if ``name`` denotes an associated image, else None."""
    match = _ASSOCIATED_IMAGE_NAME.search(name)
    return match[1].lower() if match else None


def select_scenes[Image: StoredImage](images: Sequence[Image]) -> list[Image]:
    """Return the scans among ``images``. A label or macro image may identify a patient, so it is never returned.

    An unnamed associated image is recognized by lacking the tiles or the pixel size that the scans have.
    """
    scenes = [image for image in images if not get_associated_kind(image.name)]
    if not scenes:
        scenes = [image for image in images if get_associated_kind(image.name) not in ("label", "macro")]
    calibrated = [image for image in scenes if image.pixel_size and max(image.pixel_size) <= PLAUSIBLE_MPP[1]]
    scenes = _keep_shapes_of(calibrated, scenes)
    scenes = _keep_shapes_of([image for image in scenes if image.is_tiled], scenes)
    if not scenes:
        raise InputError("the file has no scan, only label or macro images" if images else "the file has no image")
    validate_scene_count(len(scenes))
    return scenes


def _keep_shapes_of[Image: StoredImage](references: Sequence[Image], images: list[Image]) -> list[Image]:
    shapes = {reference.shape for reference in references}
    return [image for image in images if image.shape in shapes] if references else images


def validate_scene_count(scene_count: int) -> None:
    if scene_count > MAX_SCENE_COUNT:
        raise InputError(f"{scene_count:,} scenes exceed the limit of {MAX_SCENE_COUNT:,} per file")


def validate_slide_size(shape: Sequence[int]) -> None:
    if max(shape) > MAX_SIDE:
        raise InputError(f"{shape[1]} x {shape[0]} pixels exceed the limit of {MAX_SIDE:,} a side")


def get_scene_names(scene_count: int) -> list[str | None]:
    """Return generated names, because a stored name may identify a patient."""
    return [None] if scene_count == 1 else [f"scene_{index + 1}" for index in range(scene_count)]


def find_scene_index(scene_count: int, series: str | int | None) -> int:
    """Return the index that ``series`` selects, by name or by index."""
    names = get_scene_names(scene_count)
    if isinstance(series, int) and 0 <= series < scene_count:
        return series
    if not isinstance(series, int) and series in names:
        return names.index(series)
    if series is None:
        raise InputError(f"the file has {scene_count} scenes; use predict_files, which counts each of them")
    raise InputError(f"the file has no series {series!r}; its scene count is {scene_count}")


def describe_skipped_images(image_count: int, scene_count: int) -> dict[str, str]:
    """Return the note for the images that ``select_scenes`` left out."""
    skipped_count = image_count - scene_count
    return {"associated_images": f"{skipped_count} skipped (label, macro or thumbnail)"} if skipped_count else {}


def convert_to_micrometers(length: float | None, unit: str | None) -> float:
    """Return ``length`` in µm, or 0 if it or its ``unit`` is unknown."""
    return (length or 0) * _MICROMETERS_PER_UNIT.get((unit or "").lower(), 0)


def build_pixel_size(mpp_y: float, mpp_x: float) -> PixelSize | None:
    """Return (y, x) in µm, or None if no specimen size is stated. An axis of 0 takes the other's size."""
    # Rounding removes the noise of rational tags and of unit conversion.
    pixel_size = round(mpp_y or mpp_x, 7), round(mpp_x or mpp_y, 7)
    return pixel_size if all(0 < mpp < _MIN_PRINT_MPP for mpp in pixel_size) else None


def arrange_planes(axes: str, shape: Sequence[int]) -> np.ndarray:
    """Return the flat indices of an array of planes, arranged as (scene, focal plane, channel).

    ``axes`` has one letter per dimension of ``shape``. Any axis but C and Z, such as time, enumerates scenes.
    """
    order = sorted(range(len(axes)), key=lambda axis: {"Z": 1, "C": 2}.get(axes[axis], 0))
    plane_count, channel_count = (shape[axes.index(axis)] if axis in axes else 1 for axis in "ZC")
    return np.arange(math.prod(shape)).reshape(shape).transpose(order).reshape(-1, plane_count, channel_count)


def find_rgb_channels(channel_count: int, labels: Sequence[Any] = ()) -> list[int]:
    """Return the indices of red, green and blue, given the channels' names or wavelengths if there are any."""
    if channel_count == 1:
        raise InputError(f"the image is greyscale; {NOT_HE}")
    if len(labels) == channel_count:
        matches = [re.search(r"\b(?:red|green|blue)\b|^[rgb]$", str(label).lower()) for label in labels]
        initials = [match[0][0] if match else "" for match in matches]
        if sorted(filter(None, initials)) == ["b", "g", "r"] and channel_count <= 4:
            return [initials.index(initial) for initial in "rgb"]
        if channel_count == 3 and all(isinstance(label, float) for label in labels):
            return np.argsort(labels)[::-1].tolist()
    if channel_count != 3:
        raise InputError(f"the image has {channel_count} channels, as in fluorescence or multiplex imaging; {NOT_HE}")
    return [0, 1, 2]
