"""Slides in the vendor formats that OpenSlide assembles: DICOM, Hamamatsu, Leica, MIRAX, Philips, Ventana, Zeiss."""

import math
from pathlib import Path

import numpy as np
import openslide

from nucensus.errors import InputError, flatten_error_message, wrap_read_errors
from nucensus.formats import dicom, scenes
from nucensus.imaging.color_profiles import SLIDE_PROFILE_NOTE
from nucensus.imaging.pixels import convert_to_rgb
from nucensus.imaging.sources import ImageSource

_MIN_INEXACT_DOWNSAMPLE = 6
"""OpenSlide addresses a level in whole full-resolution pixels, so it interpolates unless its own downsample is an
integer. From this downsample on, the shift is under a tenth of a pixel."""


class OpenSlideSource(ImageSource):
    """A slide, cropped to its scanned bounds, whose corner is also QuPath's origin."""

    is_slide = True

    def __init__(self, path: Path, vendor: str) -> None:
        self._path = path
        stated_downsamples = dicom.read_level_downsamples(path) if vendor == "dicom" else {}
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise InputError(
                f"this {vendor} file is damaged, or of a variant that OpenSlide does not support "
                f"({flatten_error_message(error)}); {scenes.CONVERSION_REMEDY}"
            ) from error
        properties, (width, height) = dict(self._slide.properties), self._slide.dimensions
        self.origin = int(properties.get("openslide.bounds-y", 0)), int(properties.get("openslide.bounds-x", 0))
        self.shape = (
            int(properties.get("openslide.bounds-height", height)),
            int(properties.get("openslide.bounds-width", width)),
        )
        scenes.validate_slide_size(self.shape)
        self.stated_pixel_size = scenes.build_pixel_size(
            *(float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx")
        )
        levels = self._select_levels(stated_downsamples)
        self._level_indices, self.downsamples = list(levels), list(levels.values())
        if "openslide.icc-size" in properties:
            self.add_note("icc_profile", SLIDE_PROFILE_NOTE)

    def _select_levels(self, stated_downsamples: dict[tuple[int, int], float]) -> dict[int, float]:
        """Map the index of each level that OpenSlide can read without blur to its true downsample."""
        levels: dict[int, float] = {0: 1}
        for index in range(1, self._slide.level_count):
            width, height = self._slide.level_dimensions[index]
            size_ratio = self._slide.level_downsamples[index]
            downsample = stated_downsamples.get((height, width), size_ratio)
            # A spacing or ratio that deviates by less than two of the level's pixels is a rounded integer.
            if math.isclose(downsample, round(downsample), rel_tol=2 / max(width, height)):
                downsample = round(downsample)
            is_sharp = size_ratio.is_integer() or size_ratio >= _MIN_INEXACT_DOWNSAMPLE
            if is_sharp and downsample > max(levels.values()):
                levels[index] = downsample
        return levels

    def read(self, level: int, y: int, x: int, height: int, width: int) -> np.ndarray:
        level_index, downsample = self._level_indices[level], self.downsamples[level]
        size_ratio = self._slide.level_downsamples[level_index]
        top = round((round(self.origin[0] / downsample) + y) * size_ratio)
        left = round((round(self.origin[1] / downsample) + x) * size_ratio)
        with wrap_read_errors(self._path):
            window = self._slide.read_region((left, top), level_index, (width, height))
        is_opaque = window.getchannel("A").getextrema()[0] == 255
        return np.asarray(window.convert("RGB")) if is_opaque else convert_to_rgb(np.asarray(window))

    def close(self) -> None:
        self._slide.close()
