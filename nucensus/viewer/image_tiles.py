"""Deep-zoom tiles of an image source, at power-of-two downsamples."""

import io
import math

from PIL import Image

from nucensus.imaging.sources import ImageSource

TILE_SIZE = 512
_MAX_READ_FACTOR = 4.1
"""A tile is resized from a window of at most this many times its side, which bounds the memory of a request."""


class TileRenderer:
    """Renders the tiles of an input of (height, width) ``shape``.

    Parameters
    ----------
    source : ImageSource or None
        None if the input is unavailable; all tiles then come from ``thumbnail``.
    thumbnail : ImageSource or None
        A small copy whose pixels are ``thumbnail_scale`` full-resolution pixels wide. It stands in for the coarse
        levels that ``source`` lacks.
    """

    def __init__(
        self, shape: tuple[int, int], source: ImageSource | None, thumbnail: ImageSource | None, thumbnail_scale: float
    ) -> None:
        self.shape = shape
        levels = [(downsample, source, level) for level, downsample in enumerate(source.downsamples)] if source else []
        if thumbnail and (not levels or thumbnail_scale > levels[-1][0] * 1.5):
            levels.append((thumbnail_scale, thumbnail, 0))
        self._levels = levels

    def render_tile(self, exponent: int, column: int, row: int) -> Image.Image | None:
        """Return a tile at the downsample ``2**exponent``, cropped at the image's edge; None if it has no pixels."""
        downsample = 2**exponent
        left, top = column * TILE_SIZE, row * TILE_SIZE
        height, width = (max(1, size // downsample) for size in self.shape)
        size = min(TILE_SIZE, width - left), min(TILE_SIZE, height - top)
        if min(size) <= 0 or not self._levels:
            return None
        finer_levels = [entry for entry in self._levels if entry[0] <= downsample * 1.02]
        level_downsample, source, level = finer_levels[-1] if finer_levels else self._levels[0]
        step = downsample / level_downsample
        if step > _MAX_READ_FACTOR:
            return self._merge_child_tiles(exponent, column, row, size)

        # The box is fractional, so a downsample such as 4.0003 causes no drift across the slide.
        level_height, level_width = source.get_level_shape(level)
        x_min, y_min = min(left * step, level_width - 1e-3), min(top * step, level_height - 1e-3)
        x_max, y_max = min((left + size[0]) * step, level_width), min((top + size[1]) * step, level_height)
        x, y = int(x_min), int(y_min)
        window = source.read(level, y, x, math.ceil(y_max) - y, math.ceil(x_max) - x)
        box = x_min - x, y_min - y, x_max - x, y_max - y
        return Image.fromarray(window).resize(size, Image.Resampling.BILINEAR, box, reducing_gap=1)

    def _merge_child_tiles(self, exponent: int, column: int, row: int, size: tuple[int, int]) -> Image.Image:
        height, width = (max(1, length >> (exponent - 1)) for length in self.shape)
        merged = Image.new("RGB", (min(2 * size[0], width), min(2 * size[1], height)))
        for row_offset, column_offset in (0, 0), (0, 1), (1, 0), (1, 1):
            if child := self.render_tile(exponent - 1, 2 * column + column_offset, 2 * row + row_offset):
                merged.paste(child, (column_offset * TILE_SIZE, row_offset * TILE_SIZE))
        return merged.reduce(2)


def encode_image(image: Image.Image) -> tuple[bytes, str]:
    """Return the bytes and media type of ``image``: JPEG without chroma subsampling for RGB, and otherwise PNG."""
    buffer = io.BytesIO()
    if image.mode == "RGB":
        image.save(buffer, "JPEG", quality=90, subsampling=0)
        return buffer.getvalue(), "image/jpeg"
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), "image/png"
