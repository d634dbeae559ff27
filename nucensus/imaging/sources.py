"""The interface that every image and slide reader implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Self

import numpy as np

from nucensus.errors import InputError
from nucensus.imaging.pixels import convert_to_rgb, drop_padding_channel

PLAUSIBLE_MPP = (0.05, 4.0)

type PixelSize = tuple[float, float]
"""The (height, width) of a pixel in µm."""


class ImageSource(ABC):
    """One series of one file. Coordinates are in the stored frame, and ``read`` is thread-safe.

    Attributes
    ----------
    shape : tuple of int
        (height, width) at full resolution.
    downsamples : sequence of float
        The exact number of full-resolution pixels along one pixel of each level, ascending from 1.
    stated_pixel_size : tuple of float or None
        The (y, x) pixel size in µm that the file states, plausible or not.
    origin : tuple of int
        The (y, x) position of pixel (0, 0) on the scanner's canvas.
    orientation : int
        The EXIF orientation, from 1 to 8. It is not applied to the pixels.
    source_files : sequence of Path
        Every file that holds part of the series.
    is_slide : bool
        False for an image, which gets label maps and may have its pixel size assumed.
    series_name : str or None
        The name of the series, if the file has several.
    notes : mapping of str to str
        The decisions that the reader made, such as the focal plane, for ``result.json``.
    """

    shape: tuple[int, int]
    downsamples: Sequence[float] = (1,)
    stated_pixel_size: PixelSize | None = None
    origin: tuple[int, int] = (0, 0)
    orientation: int = 1
    source_files: Sequence[Path] = ()
    is_slide: bool = False
    series_name: str | None = None
    notes: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def read(self, level: int, y: int, x: int, height: int, width: int) -> np.ndarray:
        """Return uint8 RGB for a window inside ``level``, in that level's pixels. Do not modify the array."""

    def close(self) -> None:  # noqa: B027
        """Release the open files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def mpp(self) -> float | None:
        """The side in µm of a square with the stated pixel's area, or None if no plausible size is stated."""
        if self.stated_pixel_size is None or not _is_plausible(self.stated_pixel_size):
            return None
        return compute_mean_mpp(self.stated_pixel_size)

    def get_pixel_size(self) -> PixelSize | None:
        """Return the stated (y, x) pixel size, or None. Raise ``InputError`` if it is outside ``PLAUSIBLE_MPP``."""
        if self.stated_pixel_size and not _is_plausible(self.stated_pixel_size):
            mpp_y, mpp_x = self.stated_pixel_size
            raise InputError(
                f"the file states a pixel size of {mpp_x:.4g} x {mpp_y:.4g} µm, outside the supported range of "
                f"{PLAUSIBLE_MPP[0]:g} to {PLAUSIBLE_MPP[1]:g}; if it is wrong, give the true size with --mpp"
            )
        return self.stated_pixel_size

    def get_level_shape(self, level: int) -> tuple[int, int]:
        """Return the (height, width) of ``level``, without partial pixels and padding."""
        return scale_shape(self.shape, (self.downsamples[level],) * 2)

    def add_note(self, key: str, text: str) -> None:
        self.notes = {**self.notes, key: text}


class ArraySource(ImageSource):
    """A uint8 (H, W, 3) array. ``mpp`` is its pixel size in µm: one number, or (y, x)."""

    def __init__(self, rgb: np.ndarray, mpp: float | PixelSize | None = None) -> None:
        self.rgb = rgb
        self.shape = rgb.shape[0], rgb.shape[1]
        self.stated_pixel_size = None if mpp is None else broadcast_pixel_size(mpp)

    def read(self, level: int, y: int, x: int, height: int, width: int) -> np.ndarray:
        return self.rgb[y : y + height, x : x + width]


def create_array_source(pixels: np.ndarray) -> ArraySource:
    """Wrap an (H, W, 3) or (H, W, 4) array of any numeric dtype."""
    if pixels.ndim > 3:
        raise InputError(f"expected one image, got an array of shape {pixels.shape}; use predict_stack for patches")
    return ArraySource(convert_to_rgb(drop_padding_channel(pixels)))


def broadcast_pixel_size(mpp: float | Sequence[float]) -> PixelSize:
    """Return (y, x) for one pixel size or a pair."""
    return (mpp[0], mpp[1]) if isinstance(mpp, Sequence) else (mpp, mpp)


def compute_mean_mpp(pixel_size: PixelSize) -> float:
    """Return the geometric mean of (y, x), which preserves areas."""
    mpp_y, mpp_x = pixel_size
    return mpp_x if mpp_x == mpp_y else math.sqrt(mpp_y * mpp_x)


def scale_shape(shape: Sequence[int], scales: Sequence[float]) -> tuple[int, int]:
    """Return the number of whole pixels of size ``scales`` along each axis of ``shape``, at least 1."""
    height, width = (max(1, int(size / scale + 1e-6)) for size, scale in zip(shape, scales, strict=True))
    return height, width


def _is_plausible(pixel_size: PixelSize) -> bool:
    return all(PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1] for mpp in pixel_size)
