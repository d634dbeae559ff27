"""The default post-processing: a watershed of the slope of the hv maps, compiled and free of the GIL.

Every decision depends on adjacent pixels only, so a nucleus is the same in any tile that contains it.
"""

import numpy as np

from nucensus.compilation import compile_kernel
from nucensus.config import PostprocessingConfig

LEVEL_COUNT = 64
"""Flooding levels: 0 is a marker, and ``LEVEL_COUNT - 1`` the steepest decrease of h or v."""

_BACKGROUND = 255


def run_slope_watershed(probability: np.ndarray, levels: np.ndarray, config: PostprocessingConfig) -> np.ndarray:
    """Split the nucleus mask where h or v decreases.

    Inside a nucleus, h increases along x and v along y; between two nuclei, one of them drops from 1 to -1. Markers
    are components of at least ``marker_area`` pixels at level 0. They flood the mask in ascending order of level.
    A component of the mask without a marker is one nucleus.

    Parameters
    ----------
    probability : (H, W) float32 ndarray
    levels : (H, W) uint8 ndarray
        The output of ``compute_flood_levels``.
    config : PostprocessingConfig

    Returns
    -------
    (H, W) int32 ndarray
        Ids 1..n in the row-major order of each nucleus's first pixel. Nuclei smaller than ``min_area``, or with a
        mean probability below ``min_certainty``, are removed.

    Examples
    --------
    >>> h = np.tile(np.linspace(-1, 1, 6, dtype=np.float32), (6, 2))
    >>> levels = compute_flood_levels(np.stack([h, h[:, :6].T.repeat(2, axis=1)]), 0.0)
    >>> run_slope_watershed(np.ones_like(h), levels, PostprocessingConfig())[0]
    array([1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2], dtype=int32)
    """
    return _run_watershed(
        np.ascontiguousarray(probability, np.float32),
        np.ascontiguousarray(levels),
        np.float32(config.threshold),
        config.min_area,
        config.marker_area,
        float(config.min_certainty),
    )


def compute_flood_levels(hv: np.ndarray, marker_slope: float) -> np.ndarray:
    """Return the uint8 (H, W) flooding level of ``hv`` (2, H, W): 0 where both slopes exceed ``marker_slope``."""
    return _compute_levels(np.ascontiguousarray(hv, np.float32), np.float32(marker_slope))


@compile_kernel
def _compute_levels(hv: np.ndarray, marker_slope: np.float32) -> np.ndarray:
    _, height, width = hv.shape
    levels = np.empty((height, width), np.uint8)
    h = np.empty(width + 2, np.float32)
    for y in range(height):
        for x in range(width):
            h[x + 1] = hv[0, y, x]
        h[0], h[-1] = h[1], h[-2]
        v_above, v_below, row = hv[1, max(y - 1, 0)], hv[1, min(y + 1, height - 1)], levels[y]
        for x in range(width):
            slope = min(h[x + 2] - h[x], v_below[x] - v_above[x]) * np.float32(0.5)
            drop = (marker_slope - slope) * np.float32(LEVEL_COUNT)
            row[x] = np.int32(min(drop, np.float32(LEVEL_COUNT - 2))) + 1 if drop >= 0 else 0
    return levels


@compile_kernel
def _run_watershed(
    probability: np.ndarray,
    levels: np.ndarray,
    threshold: np.float32,
    min_area: int,
    marker_area: int,
    min_certainty: float,
) -> np.ndarray:
    height, width = probability.shape
    pitch = width + 2  # A border of background pixels makes bounds checks unnecessary.
    padded_levels = _mask_and_pad_levels(probability, levels, threshold).ravel()
    starts, ends = _find_runs(padded_levels)
    labels = np.zeros(padded_levels.size, np.int32)
    _label_markers(labels, padded_levels, starts, ends, pitch, marker_area)
    _flood_mask(labels, padded_levels, starts, ends, pitch)

    # Unsigned indices avoid Numba's check for negative ones.
    areas = np.zeros(len(starts) + 1, np.int32)
    probability_sums = np.zeros(len(starts) + 1)
    flat_probability = probability.ravel()
    padding_offsets = 2 * (starts // pitch) + pitch - 1
    for run in range(len(starts)):
        for pixel in range(np.uint32(starts[run]), np.uint32(ends[run])):
            areas[np.uint32(labels[pixel])] += 1
            probability_sums[np.uint32(labels[pixel])] += flat_probability[np.uint32(pixel - padding_offsets[run])]

    instances = np.zeros(height * width, np.int32)
    instance_ids = np.zeros(len(starts) + 1, np.int32)
    instance_count = 0
    for run in range(len(starts)):
        for pixel in range(np.uint32(starts[run]), np.uint32(ends[run])):
            label = np.uint32(labels[pixel])
            if areas[label]:  # This is the first pixel of the label.
                if areas[label] >= min_area and probability_sums[label] >= min_certainty * areas[label]:
                    instance_count += 1
                    instance_ids[label] = instance_count
                areas[label] = 0
            instances[np.uint32(pixel - padding_offsets[run])] = instance_ids[label]
    return instances.reshape(height, width)


@compile_kernel
def _mask_and_pad_levels(probability: np.ndarray, levels: np.ndarray, threshold: np.float32) -> np.ndarray:
    height, width = probability.shape
    padded_levels = np.full((height + 2, width + 2), _BACKGROUND, np.uint8)
    for y in range(height):
        probability_row, level_row, padded_row = probability[y], levels[y], padded_levels[y + 1]
        for x in range(width):
            level = level_row[x]
            padded_row[x + 1] = level if probability_row[x] > threshold else _BACKGROUND
    return padded_levels


@compile_kernel
def _find_runs(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end indices of each run of marker pixels or of other nucleus pixels."""
    edges = np.empty(levels.size + 1, np.int32)
    edge_count, previous_type = 0, 2
    for pixel in range(levels.size):
        pixel_type = (levels[pixel] > 0) + (levels[pixel] == _BACKGROUND)
        edges[np.uint32(edge_count)] = pixel
        edge_count += pixel_type != previous_type
        previous_type = pixel_type
    foreground_runs = np.flatnonzero(levels[edges[:edge_count]] != _BACKGROUND)
    return edges[foreground_runs], edges[foreground_runs + 1]


@compile_kernel
def _label_markers(
    labels: np.ndarray, levels: np.ndarray, starts: np.ndarray, ends: np.ndarray, pitch: int, marker_area: int
) -> None:
    """Label each 4-connected marker by its first run, with union-find. Those under ``marker_area`` get level 1."""
    marker_runs = np.flatnonzero(levels[starts] == 0)
    parents = np.arange(len(starts))
    first_above = 0
    for run in marker_runs:
        while ends[marker_runs[first_above]] <= starts[run] - pitch:
            first_above += 1
        above = first_above
        while starts[marker_runs[above]] < ends[run] - pitch:
            root, other_root = run, marker_runs[above]
            while parents[root] != root:
                root = parents[root]
            while parents[other_root] != other_root:
                other_root = parents[other_root]
            parents[root] = parents[other_root] = parents[run] = min(root, other_root)
            above += 1

    areas = np.zeros(len(starts), np.int32)
    for run in marker_runs:
        parents[run] = parents[parents[run]]
        areas[parents[run]] += ends[run] - starts[run]
    for run in marker_runs:
        if areas[parents[run]] >= marker_area:
            labels[starts[run] : ends[run]] = parents[run] + 1
        else:
            levels[starts[run] : ends[run]] = 1


@compile_kernel
def _flood_mask(labels: np.ndarray, levels: np.ndarray, starts: np.ndarray, ends: np.ndarray, pitch: int) -> None:
    """Grow the markers over the mask, lowest level first. Then label each remaining component by its first run."""
    # Each level has a FIFO queue, stored as a linked list that ends in 0.
    heads, tails = np.zeros(LEVEL_COUNT, np.int32), np.zeros(LEVEL_COUNT, np.int32)
    next_pixels = np.empty(labels.size, np.int32)

    def enqueue_pixel(pixel: int, label: int, level: int) -> None:
        labels[pixel] = label
        next_pixels[pixel] = 0
        next_pixels[tails[level]] = pixel
        heads[level] = heads[level] or pixel
        tails[level] = pixel

    def drain_queues() -> None:
        for level in range(1, LEVEL_COUNT):
            pixel = heads[level]
            while pixel:
                for neighbor in (pixel - pitch, pixel - 1, pixel + 1, pixel + pitch):
                    if labels[neighbor] == 0 and levels[neighbor] != _BACKGROUND:
                        enqueue_pixel(neighbor, labels[pixel], max(level, levels[neighbor]))
                pixel = next_pixels[pixel]
            heads[level] = tails[level] = 0

    unlabeled_runs = np.flatnonzero(levels[starts] > 0)
    for run in unlabeled_runs:
        for pixel in range(starts[run], ends[run]):
            for neighbor in (pixel - pitch, pixel - 1, pixel + 1, pixel + pitch):
                if levels[neighbor] == 0:
                    enqueue_pixel(pixel, labels[neighbor], levels[pixel])
                    break
    drain_queues()
    for run in unlabeled_runs:
        if labels[starts[run]] == 0:
            enqueue_pixel(starts[run], int(run) + 1, 1)
            drain_queues()
