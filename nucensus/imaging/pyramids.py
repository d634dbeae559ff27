"""The logic that pyramid formats share: exact downsamples, the white level and the focal plane."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from nucensus.imaging.pixels import convert_to_rgb, estimate_white_level
from nucensus.imaging.sources import ImageSource
from nucensus.imaging.tile_grid import TileGrid, get_glass_value

_MAX_LEVEL_FACTOR = 64
_PROBE_SIZE = 128
_FOCUS_PROBE_COUNT = 24


class PyramidLevel(NamedTuple):
    """``channel_grids`` are concatenated along the channel axis.

    ``kernel`` is an optional separable filter of odd length, which corrects a codec's reduced-size output.
    """

    downsample: float
    channel_grids: Sequence[TileGrid]
    kernel: np.ndarray | None = None

    def read_samples(self, y: int, x: int, height: int, width: int) -> np.ndarray:
        margin = 0 if self.kernel is None else len(self.kernel) // 2
        window = y - margin, x - margin, height + 2 * margin, width + 2 * margin
        channels = [grid.read(*window) for grid in self.channel_grids]
        samples = channels[0] if len(channels) == 1 else np.concatenate(channels, -1)
        if self.kernel is None:
            return samples
        return cv2.sepFilter2D(samples, -1, self.kernel, self.kernel)[margin:-margin, margin:-margin]


class PyramidSource(ImageSource):
    """A pyramid of tile grids. Of several ``focal_planes``, each a list of levels, the sharpest is read."""

    def __init__(self, focal_planes: Sequence[Sequence[PyramidLevel]], *, premultiplied: bool = False) -> None:
        self._premultiplied = premultiplied
        self._levels = focal_planes[len(focal_planes) // 2]
        self.shape = self._levels[0].channel_grids[0].shape
        self.downsamples = [level.downsample for level in self._levels]
        self._white_level = self._estimate_white_level()
        if len(focal_planes) > 1:
            self._select_focal_plane(focal_planes)

    def read(self, level: int, y: int, x: int, height: int, width: int) -> np.ndarray:
        samples = self._levels[level].read_samples(y, x, height, width)
        return convert_to_rgb(samples, self._white_level, premultiplied=self._premultiplied)

    def close(self) -> None:
        self._clear_caches()

    def _clear_caches(self) -> None:
        for level in self._levels:
            for grid in level.channel_grids:
                grid.clear_cache()

    def _estimate_white_level(self) -> float:
        dtype = self._levels[0].channel_grids[0].dtype
        if dtype == np.uint8:
            return 255
        windows = iterate_probe_windows(self.get_level_shape(-1), _PROBE_SIZE, 6)
        samples = np.concatenate([self._levels[-1].read_samples(*window)[..., :3].ravel() for window in windows])
        stored_samples = samples[samples != get_glass_value(dtype)]
        if not stored_samples.any():
            return 1 if dtype.kind == "f" else min(get_glass_value(dtype), 65535)
        return estimate_white_level([stored_samples], dtype)

    def _select_focal_plane(self, focal_planes: Sequence[Sequence[PyramidLevel]]) -> None:
        windows = self._find_stained_windows()
        sharpness = []
        for levels in focal_planes:
            self._clear_caches()
            self._levels = levels
            sharpness.append(sum(_compute_sharpness(self.read(0, *window)) for window in windows))
        self._clear_caches()
        plane_index = int(np.argmax(sharpness))
        self._levels = focal_planes[plane_index]
        self.add_note("focal_plane", f"{plane_index + 1} of {len(focal_planes)}, the sharpest")

    def _find_stained_windows(self) -> list[tuple[int, int, int, int]]:
        """Return full-resolution windows around the most strongly stained points of the coarsest level."""
        points = []
        for y, x, height, width in iterate_probe_windows(self.get_level_shape(-1), _PROBE_SIZE, 16):
            rgb = self.read(-1, y, x, height, width)
            stain = cv2.blur(rgb.max(-1) - rgb[..., 1], (5, 5))
            row, column = np.unravel_index(stain.argmax(), stain.shape)
            points.append((stain.max(), y + row, x + column))
        size = np.minimum(self.shape, _PROBE_SIZE)
        centers = np.array(sorted(points, reverse=True)[:_FOCUS_PROBE_COUNT])[:, 1:] * self.downsamples[-1]
        corners = np.clip(centers - size // 2, 0, self.shape - size).astype(int)
        return [(y, x, int(size[0]), int(size[1])) for y, x in corners.tolist()]


def _compute_sharpness(rgb: np.ndarray) -> float:
    """Return the energy of the Laplacian, after smoothing that suppresses sensor noise."""
    smoothed = cv2.GaussianBlur(rgb[..., 1].astype(np.float32), (0, 0), 1)
    return float(np.square(cv2.Laplacian(smoothed, -1)).mean())


def iterate_probe_windows(shape: Sequence[int], size: int, max_count: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (y, x, height, width) for evenly spaced windows, at most ``max_count`` along each axis."""
    height, width = min(size, shape[0]), min(size, shape[1])
    ys = np.linspace(0, shape[0] - height, min(max_count, -(-shape[0] // size)), dtype=int)
    xs = np.linspace(0, shape[1] - width, min(max_count, -(-shape[1] // size)), dtype=int)
    for y, x in product(ys.tolist(), xs.tolist()):
        yield y, x, height, width


def list_possible_downsamples(
    full_shape: Sequence[int], level_shape: Sequence[int], tile_shape: Sequence[int], finer_downsample: float = 1
) -> list[float]:
    """Return the downsamples that explain ``level_shape``, given that of the next finer level.

    Writers round a level's size or pad it to whole tiles, so the ratio of sizes is only a last resort.
    """
    full_size, level_size, tile_size = np.array([full_shape, level_shape, tile_shape], float)
    max_padding = tile_size - 1 if not (level_size % tile_size).any() else np.zeros(2)
    downsamples = finer_downsample * np.arange(2, _MAX_LEVEL_FACTOR + 1)[:, None]
    excess = level_size - full_size / downsamples
    # The full-resolution level may be padded too.
    is_possible = ((excess >= -1 - max_padding / downsamples) & (excess <= 1 + max_padding)).all(1)
    if is_possible.any():
        return downsamples[is_possible, 0].tolist()
    ratio = float(full_size.max() / level_size.max())
    has_same_aspect = (np.abs(full_size / ratio - level_size) <= 1).all()
    return [ratio] if has_same_aspect and ratio > finer_downsample else []


def infer_downsamples(shapes: Sequence[Sequence[int]], tile_shapes: Sequence[Sequence[int]]) -> dict[int, float]:
    """Map level indices to downsamples. A level whose downsample is ambiguous is omitted, so it is never read."""
    downsamples: dict[int, float] = {0: 1}
    for index in range(1, len(shapes)):
        candidates = list_possible_downsamples(shapes[0], shapes[index], tile_shapes[index], max(downsamples.values()))
        if len(candidates) == 1:
            downsamples[index] = candidates[0]
    return downsamples
