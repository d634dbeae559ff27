"""Conversion of samples of any dtype to the uint8 RGB that the networks read."""

from collections.abc import Iterable

import numpy as np

from nucensus.errors import InputError

NOT_HE = "the model is for colour H&E images"
BIT_DEPTHS = (8, 10, 12, 14, 16)
_OVERSHOOT = 1.25
"""Values up to this multiple of a bit depth's maximum are overshoot from a filter, and are clipped."""
_MIN_BRIGHTNESS = 1 / 16
"""No brightfield image peaks below this fraction of its white level, unless it is entirely black."""


def estimate_white_level(images: Iterable[np.ndarray], dtype: np.dtype) -> float:
    """Return the value of full brightness that ``images`` share. Raise ``InputError`` if it is ambiguous."""
    if dtype == np.uint8:
        return 255
    if dtype.kind not in "uif":
        raise InputError(f"pixels of dtype {dtype} are not supported; save them as uint8")
    ranges = np.array([(image.min(), image.max(), _compute_peak(image)) for image in images], float)
    minimum, maximum, peaks = ranges[:, 0].min(), ranges[:, 1].max(), ranges[:, 2]
    is_uint16 = dtype.kind == "u" and dtype.itemsize == 2
    candidates = [1, 255] if dtype.kind == "f" else [2**bits - 1 for bits in BIT_DEPTHS] if is_uint16 else [255]
    # Only a uint16 image can have hot pixels far above its white level.
    upper_bound = peaks.max() if is_uint16 else maximum
    white_level = next((level for level in candidates if upper_bound <= level * _OVERSHOOT), None)
    value_range = f"{dtype.name} values from {minimum:g} to {maximum:g}"
    if white_level is None or not minimum > -white_level / 500:
        raise InputError(f"{value_range} are not clearly 0-1 or 0-255; save them as uint8")
    if is_uint16 and maximum and not peaks.any():
        return 65535
    dark_peaks = peaks[(peaks > 0) & (peaks < white_level * _MIN_BRIGHTNESS)]
    if len(dark_peaks) and (dtype.kind == "f" or white_level > 255):
        raise InputError(
            f"{value_range} are not clearly 0-{white_level}, since an image peaks at {dark_peaks.min():g}; "
            "save them as uint8"
        )
    return white_level


def _compute_peak(image: np.ndarray) -> float:
    """Return the maximum. For 16-bit integers, ignore hot pixels and padding of 0 or 65535."""
    maximum = float(image.max())
    if image.dtype.kind != "u" or image.itemsize != 2 or maximum <= 255:
        return maximum
    sample = image.flat[:: (image.size // 50_000) * 6 + 1]  # The stride is coprime to 3 and 4 channels.
    sample = sample[(sample > 0) & (sample < 65535)]
    return float(np.percentile(sample, 99.9, method="lower")) if len(sample) else 0


def convert_to_rgb(pixels: np.ndarray, white_level: float | None = None, *, premultiplied: bool = False) -> np.ndarray:
    """Return uint8 RGB for (..., H, W, 3) samples, or for (..., H, W, 4) samples composited over white."""
    if pixels.ndim < 3 or pixels.shape[-1] not in (3, 4) or not pixels.size:
        layout = "greyscale" if pixels.ndim == 2 or pixels.shape[-1:] == (1,) else "not (height, width, 3) RGB"
        raise InputError(f"an image of shape {pixels.shape} is {layout}; {NOT_HE}")
    white_level = white_level or estimate_white_level([pixels[..., :3]], pixels.dtype)
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels.astype(np.float32) * (255 / white_level)).clip(0, 255)
    elif pixels.dtype != np.uint8:
        pixels = (pixels >> (int(white_level).bit_length() - 8)).clip(0, 255)
    pixels = pixels.astype(np.uint8, copy=False)
    if pixels.shape[-1] == 3:
        return pixels
    color, alpha = pixels[..., :3], pixels[..., 3:].astype(np.uint16)
    if premultiplied:
        return np.minimum(color + (255 - alpha), 255).astype(np.uint8)
    absorption = (255 - color) * alpha
    return (255 - (absorption + 127) // 255).astype(np.uint8)


def drop_padding_channel(pixels: np.ndarray) -> np.ndarray:
    """Drop a constant fourth channel from an array that has no metadata. Any other must be valid as alpha."""
    if pixels.ndim < 3 or pixels.shape[-1] != 4 or not pixels.size:
        return pixels
    minimum, maximum = pixels[..., 3].min(), pixels[..., 3].max()
    if minimum == maximum:
        return pixels[..., :3]
    if maximum < pixels[..., :3].max():
        raise InputError(
            f"the fourth channel has values from {minimum:g} to {maximum:g}, so it is not alpha; save 3 RGB channels"
        )
    return pixels
