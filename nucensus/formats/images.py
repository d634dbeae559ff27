"""Images that are decoded whole: PNG, JPEG, BMP, WebP and small TIFF files."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from nucensus.errors import InputError, wrap_read_errors
from nucensus.imaging.color_profiles import convert_to_srgb
from nucensus.imaging.pixels import NOT_HE, convert_to_rgb
from nucensus.imaging.sources import ArraySource, ImageSource

TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", *TIFF_SUFFIXES)
MAX_PIXELS = 150_000_000
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_SIZE_REMEDY = f"the limit of {MAX_PIXELS // 10**6} megapixels for an image; save it as a tiled TIFF"

# Pillow warns from 89 megapixels, and rejects the large ICC profiles of scanners.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20)


def validate_image_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"{width} x {height} pixels exceed {_SIZE_REMEDY}")


def has_tiff_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES


def normalize_orientation(value: object) -> int:
    """Return an EXIF orientation from 1 to 8. A missing or invalid value is 1."""
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def read_image(path: Path) -> ArraySource:
    """Decode a single-scene image file to sRGB in its stored frame, with transparent pixels as glass."""
    with wrap_read_errors(path):
        if has_tiff_signature(path):
            from nucensus.formats.tiff_source import open_tiff_source

            with open_tiff_source(path, None) as source:
                image = source if isinstance(source, ArraySource) else load_source(source)
        else:
            image = _read_with_pillow(path)
    image.source_files = [path]
    return image


def load_source(source: ImageSource, profile: bytes | None = None) -> ArraySource:
    """Decode all of ``source``, keep its metadata, and convert it from the ICC ``profile`` to sRGB."""
    validate_image_size(*source.shape)
    image = ArraySource(source.read(0, 0, 0, *source.shape), source.stated_pixel_size)
    image.orientation, image.series_name, image.notes = source.orientation, source.series_name, source.notes
    if profile:
        _apply_profile(image, image.rgb, profile)
    return image


def _apply_profile(image: ArraySource, samples: np.ndarray, profile: bytes) -> None:
    rgb, note = convert_to_srgb(samples, profile)
    if rgb is not None:
        image.rgb = rgb
    image.add_note("icc_profile", note)


def _read_with_pillow(path: Path) -> ArraySource:
    try:
        file = Image.open(path)
    except Image.DecompressionBombError:
        raise InputError(f"its size exceeds {_SIZE_REMEDY}") from None
    with file:
        validate_image_size(file.height, file.width)
        # The later frames of a camera's MPO file are previews.
        if getattr(file, "is_animated", False) and file.format != "MPO":
            raise InputError("it is an animation with several frames; save each frame as its own file")
        if Image.getmodebase(file.mode) == "L" and np.ptp(np.asarray(file, float)):
            raise InputError(f"the image is greyscale; {NOT_HE}")
        image = ArraySource(convert_to_rgb(_decode_samples(file, path)))
        image.orientation = normalize_orientation(file.getexif().get(ExifTags.Base.Orientation))
        if profile := file.info.get("icc_profile"):
            _apply_profile(image, np.asarray(file) if file.mode == "CMYK" else image.rgb, profile)
        return image


def _decode_samples(file: Image.Image, path: Path) -> np.ndarray:
    if file.format in ("JPEG", "MPO"):
        from nucensus.formats.jpeg import validate_jpeg

        validate_jpeg(path.read_bytes())
    elif file.format == "PNG" and file.mode in ("RGB", "RGBA"):
        data = path.read_bytes()
        # Pillow keeps only the high byte of 16-bit samples, which is nearly empty for a 12-bit camera.
        if data[_PNG_BIT_DEPTH_OFFSET] == 16:
            import imagecodecs

            return imagecodecs.png_decode(data)
    return np.asarray(file.convert("RGBA" if file.has_transparency_data else "RGB"))
