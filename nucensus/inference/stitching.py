"""Assembly of an image's label maps, or of its network maps, from its tiles."""

import math

import numpy as np

from nucensus.detections import FEATURE_DECIMALS, TileDetections
from nucensus.errors import InputError
from nucensus.imaging.resampling import ResampledReader
from nucensus.inference.tiling import TileGrid
from nucensus.postprocessing.segmentation import TileMaps
from nucensus.runtime.predictor import MapPredictor

MAX_MAP_PIXELS = 64_000_000
_CENTROID_COLUMNS = [list(FEATURE_DECIMALS).index(name) for name in ("y", "x")]


class InstanceMapStitcher:
    """Accumulates the tiles of ``image`` in one instance map, with consecutive ids."""

    def __init__(self, image: ResampledReader) -> None:
        self._image = image
        self._instances = np.zeros(image.shape, np.int32)
        self._classes = [np.zeros(1, np.int64)]
        self._centroids = [np.zeros((0, 2))]
        self._nucleus_count = 0

    def add_tile(self, detections: TileDetections) -> None:
        if detections.instances is None:
            return
        height, width = detections.instances.shape
        target = self._instances[detections.y : detections.y + height, detections.x : detections.x + width]
        np.add(detections.instances, self._nucleus_count, out=target, where=detections.instances > 0)
        self._classes.append(detections.classes)
        self._centroids.append(detections.features[:, _CENTROID_COLUMNS])
        self._nucleus_count += len(detections.classes)

    def build_maps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the int32 instance ids and the uint8 class ids, at the input's size."""
        instances = self._instances
        if self._image.scales != (1, 1):
            instances = instances.take(self._image.from_input(0), 0).take(self._image.from_input(1), 1)
        if min(self._image.scales) < 1:  # Downsampling can miss a small nucleus, so its centroid is always labeled.
            last_pixel = np.array(instances.shape) - 1
            y, x = np.minimum(np.concatenate(self._centroids).astype(int), last_pixel).T
            instances[y, x] = np.arange(1, self._nucleus_count + 1)
        return instances, np.concatenate(self._classes).astype(np.uint8)[instances]


def stitch_network_maps(predictor: MapPredictor, image: ResampledReader, tile_size: int) -> TileMaps:
    """Return the three maps of the whole ``image``, each at stride 1."""
    if math.prod(image.shape) > MAX_MAP_PIXELS:
        raise InputError(
            f"maps are limited to {MAX_MAP_PIXELS // 10**6} megapixels, and the image has "
            f"{image.shape[1]} x {image.shape[0]} at the model's pixel size; pass a crop"
        )
    grid = TileGrid(predictor, image, tile_size, lambda box: True, keep_hv=True)
    channel_shapes = (), (2,), (1 + len(predictor.spec.classes),)
    maps = TileMaps(*(np.empty((*channels, *image.shape), np.float32) for channels in channel_shapes))
    for window in grid.iterate_windows(range(grid.row_count)):
        block = window.blocks[-1]
        height, width = block.box.shape
        for target, plane, stride in zip(maps, block.maps, block.strides, strict=True):
            upsampled = plane.repeat(stride, -2).repeat(stride, -1) if stride > 1 else plane
            target[..., *block.box.get_slices(grid.bounds)] = upsampled[..., :height, :width]
    return maps
