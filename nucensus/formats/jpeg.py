"""JPEG and JPEG 2000 decoding at reduced size, with detection of corrupt data."""

import imagecodecs
import numpy as np
import simplejpeg

from nucensus.errors import InputError

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


def decode_jpeg_tile(
    data: bytes, tables: bytes | None, tile_shape: tuple[int, int], reduction: int, *, is_rgb: bool
) -> np.ndarray:
    """Decode an 8-bit, 3-component tile to RGB at 1 / ``reduction`` of its size.

    ``tables`` are the TIFF page's shared tables. ``is_rgb`` declares the components as RGB, unless the stream has
    its own JFIF or Adobe marker.
    """
    marker = _ADOBE_RGB_MARKER if is_rgb else b""
    stream = b"".join([_START_OF_IMAGE, marker, tables[2:-2] if tables else b"", data[2:]])
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(stream)
        if height * width > 4 * tile_shape[0] * tile_shape[1]:
            raise ValueError(f"it has {width} x {height} pixels")
        return simplejpeg.decode_jpeg(stream, min_height=-(-height // reduction), min_width=-(-width // reduction))
    except ValueError as error:
        raise InputError(f"a JPEG tile is corrupt or truncated ({error})") from error


def validate_jpeg(data: bytes) -> None:
    """Raise ``InputError`` for the damage that libjpeg only warns about, and that Pillow fills with grey."""
    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1)
    except ValueError as error:
        if str(error).startswith(("Corrupt JPEG", "Premature end")):
            raise InputError(f"the JPEG data is corrupt or truncated ({error})") from error


def validate_end_marker(data: bytes) -> None:
    """Raise ``InputError`` unless a JPEG or JPEG 2000 tile ends in its end marker, apart from padding."""
    if _END_OF_IMAGE not in data.rstrip(b"\0")[-16:]:
        raise InputError("a JPEG or JPEG 2000 tile is corrupt or truncated (it has no end marker)")


def decode_jpeg2000_tile(data: bytes, reduction: int) -> np.ndarray:
    """Decode a tile at 1 / ``reduction`` of its size, without converting YCbCr."""
    validate_end_marker(data)
    return imagecodecs.jpeg2k_decode(data, skipres=reduction.bit_length() - 1, keepcolorspace=True)


def build_jpeg_kernel(reduction: int) -> np.ndarray:
    """Return the filter that cancels the blur of a reduced JPEG decode, which is a box average."""
    box_variance = (1 - reduction**-2) / 12
    return np.array([-box_variance / 2, 1 + box_variance, -box_variance / 2], np.float32)


def build_jpeg2000_kernel(reduction: int) -> np.ndarray:
    """Return the Lanczos filter that moves wavelet samples from the first pixel of each block to its center."""
    distances = np.arange(-3, 4) - (reduction - 1) / (2 * reduction)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3)
    return (weights / weights.sum()).astype(np.float32)
