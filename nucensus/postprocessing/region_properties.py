"""The features of all the nuclei of an instance map, computed without the GIL."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nucensus.compilation import compile_kernel
from nucensus.detections import (
    COORDINATE_DECIMALS,
    FEATURE_DECIMALS,
    PROBABILITY_DECIMALS,
    SHAPE_DECIMALS,
    TileDetections,
)
from nucensus.imaging.stains import HEMATOXYLIN_TABLE
from nucensus.postprocessing.contours import trace_contours
from nucensus.postprocessing.segmentation import InstanceSegmentation

type PointLookup = Callable[[np.ndarray, np.ndarray], np.ndarray]


class RegionProperties(NamedTuple):
    """Features in pixel units. Entry n - 1 of each array describes nucleus n.

    ``x`` and ``y`` are sums of pixel indices, so they are exact. ``perimeter`` is the Crofton estimate from four
    directions. The axes and ``orientation`` (radians from +x toward +y) are those of the ellipse with the same second
    moments. ``solidity`` is the area divided by the number of pixel centers in their convex hull.
    """

    area: np.ndarray
    x: np.ndarray
    y: np.ndarray
    eccentricity: np.ndarray
    haematoxylin: np.ndarray
    probability: np.ndarray
    first_pixel: np.ndarray
    perimeter: np.ndarray
    major_axis: np.ndarray
    minor_axis: np.ndarray
    solidity: np.ndarray
    orientation: np.ndarray


class TileFrame(NamedTuple):
    """The position of a tile's maps in the image at the model's scale.

    ``row`` is the row in the tile grid and (``y``, ``x``) the origin of the maps. The tile reports the nuclei whose
    centroids lie in the ``owned`` rows and columns of the image. ``scale`` is the (y, x) size of a map pixel in input
    pixels, and ``mpp`` its size in µm.
    """

    row: int
    y: int
    x: int
    owned: tuple[slice, slice]
    scale: tuple[float, float]
    mpp: float


def build_tile_detections(
    segmentation: InstanceSegmentation,
    planes: np.ndarray,
    probability: np.ndarray,
    frame: TileFrame,
    *,
    contains_points: PointLookup | None = None,
    get_fragment_ids: PointLookup | None = None,
    keep_instances: bool = False,
) -> TileDetections:
    """Measure and outline the nuclei that a tile owns.

    Parameters
    ----------
    segmentation : InstanceSegmentation
        The tile's nuclei, margin included.
    planes : (3, H, W) uint8 ndarray
        The tile's RGB channels.
    probability : (H, W) ndarray
        The nucleus probability map.
    frame : TileFrame
        The position and scale of the maps.
    contains_points : callable, optional
        Given centroids (x, y) in input pixels, returns which nuclei to keep. By default all are kept.
    get_fragment_ids : callable, optional
        Given the same, returns their tissue fragments. By default all are in fragment 1.
    keep_instances : bool
        Whether to return the instance map too.
    """
    properties = compute_region_properties(segmentation.instances, planes, probability)
    (rows, columns), (scale_y, scale_x) = frame.owned, frame.scale
    row = properties.y // properties.area + frame.y
    column = properties.x // properties.area + frame.x
    x = (properties.x / properties.area + frame.x + 0.5) * scale_x
    y = (properties.y / properties.area + frame.y + 0.5) * scale_y
    keep = (rows.start <= row) & (row < rows.stop) & (columns.start <= column) & (column < columns.stop)
    if contains_points is not None:
        keep &= contains_points(x, y)

    confidence = segmentation.scores.max(1) * properties.probability
    area_um2 = properties.area * frame.mpp**2
    features = [confidence, x, y, area_um2, properties.eccentricity, properties.haematoxylin]
    lengths_um = [length * frame.mpp for length in (properties.perimeter, properties.major_axis, properties.minor_axis)]
    shapes = [*lengths_um, properties.solidity, np.degrees(properties.orientation)]

    corners, offsets = trace_contours(segmentation.instances, properties.first_pixel[keep])
    instances = None
    if keep_instances:
        new_ids = np.concatenate([[0], keep.cumsum() * keep]).astype(np.int32)
        instances = new_ids.take(segmentation.instances)
    return TileDetections(
        row=frame.row,
        y=frame.y,
        x=frame.x,
        classes=segmentation.classes[keep],
        features=_round_columns(np.column_stack(features)[keep], FEATURE_DECIMALS),
        corners=_convert_to_input_pixels(corners, frame),
        offsets=offsets,
        instances=instances,
        shapes=_round_columns(np.column_stack(shapes)[keep], SHAPE_DECIMALS),
        probabilities=segmentation.scores[keep].astype(np.float64).round(PROBABILITY_DECIMALS),
        fragment_ids=get_fragment_ids(x[keep], y[keep]) if get_fragment_ids else np.ones(keep.sum(), np.int32),
    )


def _round_columns(values: np.ndarray, column_decimals: dict[str, int]) -> np.ndarray:
    factors = np.array([10.0**decimals for decimals in column_decimals.values()])
    return np.rint(values * factors) / factors


def _convert_to_input_pixels(corners: np.ndarray, frame: TileFrame) -> np.ndarray:
    """Return int32 vertices if both scales are integers, and rounded float64 vertices otherwise."""
    is_integer = all(scale == int(scale) for scale in frame.scale)
    converted = np.empty(corners.shape, np.int32 if is_integer else np.float64)
    converted[:, 0] = (corners[:, 0] + frame.x) * frame.scale[1]
    converted[:, 1] = (corners[:, 1] + frame.y) * frame.scale[0]
    return converted if is_integer else converted.round(COORDINATE_DECIMALS)


def compute_region_properties(instances: np.ndarray, planes: np.ndarray, probability: np.ndarray) -> RegionProperties:
    """Measure the int32 (H, W) ids 1..n on the uint8 RGB ``planes`` (3, H, W) and the nucleus ``probability``."""
    rgb = np.ascontiguousarray(planes.transpose(1, 2, 0))  # No copy, since the pipeline's planes are a view of this.
    sums = np.zeros((instances.max(), 11))
    runs = _accumulate_runs(instances, rgb, np.ascontiguousarray(probability), HEMATOXYLIN_TABLE, sums)
    area, x, y, xx, yy, xy, stain_sum, probability_sum, first_pixel, axial_entries, diagonal_entries = sums.T
    # The central second moments, multiplied by area² so that they are exact integers.
    moment_xx = xx * area - x * x
    moment_yy = yy * area - y * y
    moment_xy = xy * area - x * y
    trace = moment_xx + moment_yy
    eigenvalue_gap = np.hypot(moment_xx - moment_yy, 2 * moment_xy)
    return RegionProperties(
        area=area,
        x=x,
        y=y,
        eccentricity=np.sqrt(2 * eigenvalue_gap / np.maximum(trace + eigenvalue_gap, 1e-9)),
        haematoxylin=stain_sum / area,
        probability=probability_sum / area,
        first_pixel=first_pixel.astype(np.int64),
        perimeter=np.pi / 4 * (axial_entries + diagonal_entries / np.sqrt(2)),
        major_axis=np.sqrt(8 * (trace + eigenvalue_gap)) / area,
        minor_axis=np.sqrt(8 * np.maximum(trace - eigenvalue_gap, 0)) / area,
        solidity=area / _count_hull_pixels(runs, len(area)),
        orientation=np.arctan2(2 * moment_xy, moment_xx - moment_yy) / 2,
    )


@compile_kernel
def _accumulate_runs(
    instances: np.ndarray, rgb: np.ndarray, probability: np.ndarray, stain_table: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Fill each nucleus's row of ``sums``, and return the (nucleus index, y, first x, last x) of each horizontal run.

    An entry is a pixel whose predecessor, along one of the four Crofton directions, is outside its nucleus.
    """
    height, width = instances.shape
    runs = np.empty((instances.size, 4), np.int32)  # Only the pages in use are ever touched.
    run_count = 0
    boundaries = np.zeros(width + 1, np.int64)
    for y in range(height):
        # Branch-free, with unsigned indices, for which Numba emits no check for negative values.
        boundary_count = np.uint64(1)
        for x in range(width - 1):
            boundaries[boundary_count] = x + 1
            boundary_count += np.uint64(instances[y, x] != instances[y, np.uint64(x + 1)])
        boundaries[boundary_count] = width
        for boundary in range(int(boundary_count)):
            start, stop = boundaries[boundary], boundaries[boundary + 1]
            instance_id = instances[y, start]
            if instance_id == 0:
                continue
            index, length = instance_id - 1, stop - start
            stain_sum, probability_sum = sums[index, 6], sums[index, 7]
            x_sum, xx_sum, covered_count = 0, 0, 0
            above = np.uint64(max(y - 1, 0))
            for x in range(start, stop):
                pixel = np.uint64(x)
                x_sum += x
                xx_sum += x * x
                red, green, blue = rgb[y, pixel, 0], rgb[y, pixel, 1], rgb[y, pixel, 2]
                stain_sum += stain_table[0, red] + stain_table[1, green] + stain_table[2, blue]
                probability_sum += probability[y, pixel]
                covered_count += instances[above, pixel] == instance_id
            axial_entries, diagonal_entries = 1 + length, 2 * length
            if y > 0:
                # The diagonal predecessors are the pixels above, shifted by one: only those at the ends differ.
                axial_entries -= covered_count
                diagonal_entries -= 2 * covered_count
                diagonal_entries += instances[above, start] == instance_id
                diagonal_entries += instances[above, stop - 1] == instance_id
                diagonal_entries -= start > 0 and instances[above, start - 1] == instance_id
                diagonal_entries -= stop < width and instances[above, stop] == instance_id
            if sums[index, 0] == 0:
                sums[index, 8] = y * width + start
            for column, term in enumerate((length, x_sum, y * length, xx_sum, y * y * length, x_sum * y)):
                sums[index, column] += term
            sums[index, 6], sums[index, 7] = stain_sum, probability_sum
            sums[index, 9] += axial_entries
            sums[index, 10] += diagonal_entries
            for column, value in enumerate((index, y, start, stop - 1)):
                runs[run_count, column] = value
            run_count += 1
    return runs[:run_count]


@compile_kernel
def _count_hull_pixels(runs: np.ndarray, nucleus_count: int) -> np.ndarray:
    """Count the pixel centers in each nucleus's convex hull, from runs in row-major order.

    Andrew's monotone chain gives the left side of the hull, and the right side as the left side of the mirror image.
    """
    starts = np.zeros(nucleus_count + 1, np.int64)
    for run in range(len(runs)):
        starts[runs[run, 0] + 1] += 1
    for index in range(nucleus_count):
        starts[index + 1] += starts[index]
    pixel_counts = np.zeros(nucleus_count, np.int64)
    chain_x, chain_y = np.empty(len(runs), np.int64), np.empty(len(runs), np.int64)
    for side in range(2):
        ends = starts.copy()
        for run in range(len(runs)):
            index, y = runs[run, 0], runs[run, 1]
            x = runs[run, 2] if side == 0 else -runs[run, 3]
            start, end = starts[index], ends[index]
            if end > start and chain_y[end - 1] == y:  # Only the outermost run of a row is on the hull.
                if x >= chain_x[end - 1]:
                    continue
                end -= 1
            while end - start >= 2:
                base_x, base_y = chain_x[end - 2], chain_y[end - 2]
                if (chain_x[end - 1] - base_x) * (y - base_y) < (x - base_x) * (chain_y[end - 1] - base_y):
                    break
                end -= 1
            chain_x[end], chain_y[end] = x, y
            ends[index] = end + 1
        # Each row holds floor(right) - ceil(left) + 1 pixel centers: -ceil(x) from each side, plus 1.
        for index in range(nucleus_count):
            pixel_counts[index] += side - chain_x[starts[index]]
            for vertex in range(starts[index] + 1, ends[index]):
                dx, dy = chain_x[vertex] - chain_x[vertex - 1], chain_y[vertex] - chain_y[vertex - 1]
                for step in range(1, dy + 1):
                    pixel_counts[index] += side - chain_x[vertex - 1] + int(np.floor(-dx * step / dy))
    return pixel_counts
