"""Detection of tissue in a thumbnail: the color of the glass, the stained cells, and the gaps between them."""

from itertools import product

import cv2
import numpy as np

from nucensus.imaging.resampling import ResampledReader
from nucensus.imaging.tissue_mask import FRAGMENT_GAP_UM, CellCode, close_mask, dilate_mask, label_components
from nucensus.inference.artifact_detection import Artifacts
from nucensus.runtime.threads import map_in_threads

CELL_UM = 8.0
MAX_CELLS_PER_SIDE = 6000
MAX_GAP_UM = 130
"""Clear gaps up to this width inside a fragment, such as fat cells and gland lumens, are tissue."""
MIN_SEPARATE_FRAGMENT_UM2 = 10_000
"""The gap between two fragments of at least this area is not filled."""
MAX_SPECK_CELLS = 8
"""An isolated pale component of up to this many cells is noise."""
MIN_CHROMA = 3
"""In a stained cell, red or blue exceeds green by more than this many gray levels, relative to the glass."""
MAX_DARK_TRANSMISSION = 200
"""A cell is not glass if any of its channels is under this level, with the glass at 255."""

_DEFAULT_GLASS_COLOR = (240, 240, 240)


def read_thumbnail(reader: ResampledReader) -> np.ndarray:
    """Read all of ``reader`` in blocks, so that a slide without a pyramid needs no more memory than one with."""
    height, width = reader.shape
    block_size = max(1, int(2048 * reader.downsample / reader.scale))
    thumbnail = np.empty((height, width, 3), np.uint8)

    def read_block(corner: tuple[int, int]) -> None:
        y, x = corner
        block = thumbnail[y : y + block_size, x : x + block_size]
        block[...] = reader.read(y, x, *block.shape[:2])

    list(map_in_threads(read_block, product(range(0, height, block_size), range(0, width, block_size))))
    return thumbnail


def estimate_glass_color(thumbnail: np.ndarray) -> np.ndarray:
    """Return the RGB color of the brighter flat areas of ``thumbnail``. Pure white is padding, and is ignored."""
    step = 1 + max(thumbnail.shape) // 1000
    sample = np.ascontiguousarray(thumbnail[::step, ::step])
    red, green, blue = cv2.split(sample)
    local_range = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    darkest, brightest = cv2.min(cv2.min(red, blue), green), cv2.max(cv2.max(red, blue), green)
    is_flat = (local_range <= 4) & (darkest >= 150) & (darkest < 255)
    colors = sample[is_flat & (brightest - darkest <= 50) & (brightest - green <= 24)]
    if len(colors) < 0.01 * green.size:
        return np.array(_DEFAULT_GLASS_COLOR, float)
    low, high = np.percentile(colors[:, 1], (50, 80), method="nearest")
    return np.median(colors[(colors[:, 1] >= low) & (colors[:, 1] <= high)], 0)


def estimate_white_point(thumbnail: np.ndarray, is_stained: np.ndarray) -> np.ndarray:
    """Return the RGB color of the illumination: that of the glass, unless the tissue is brighter."""
    step = 1 + max(thumbnail.shape) // 1000
    colors = thumbnail[::step, ::step][is_stained[::step, ::step]]
    return np.maximum(estimate_glass_color(thumbnail), np.percentile(colors, 99, 0) if len(colors) else 0)


def compute_absorbance(thumbnail: np.ndarray) -> np.ndarray:
    """Return the uint8 fraction of light that each cell absorbs in its darkest channel, and 0 for glass.

    Both stains absorb green most, so pale tissue is found by its hue, and uneven illumination is not tissue.
    """
    gains = 255 / estimate_glass_color(thumbnail)
    channels = cv2.split(thumbnail)
    red, green, blue = (
        cv2.LUT(channel, np.rint(np.arange(256) * gain).astype(np.int16))
        for channel, gain in zip(channels, gains, strict=True)
    )
    transmission = cv2.min(cv2.min(red, blue), green)
    has_stain_hue = cv2.max(red, blue) - green > MIN_CHROMA
    # White padding has a hue relative to tinted glass.
    is_white = (transmission >= 245) & (cv2.subtract(cv2.max(channels[0], channels[2]), channels[1]) <= MIN_CHROMA)
    is_stained = (has_stain_hue & ~is_white) | (transmission < MAX_DARK_TRANSMISSION)
    return np.clip(255 - transmission, 1, 255).astype(np.uint8) * is_stained


def classify_cells(absorbance: np.ndarray, cell_um: float, artifacts: Artifacts | None = None) -> np.ndarray:
    """Return the uint8 ``CellCode`` of each cell, from the result of ``compute_absorbance``."""
    is_stained = absorbance > 0
    if artifacts:
        is_marked = artifacts.pen | artifacts.bubble
        # The soft edge of a mark is not tissue, unless tissue continues beyond it.
        is_beyond_edge = is_stained & ~dilate_mask(is_marked, 2)
        is_stained &= ~is_marked & dilate_mask(is_beyond_edge, 2)
    is_blurred = is_stained & artifacts.blur if artifacts else np.zeros_like(is_stained)
    is_sharp = is_stained & ~is_blurred
    is_tissue = _fill_gaps(is_sharp, cell_um)
    is_tissue &= ~_find_partial_cells(is_tissue, absorbance) & ~_find_specks(is_tissue, absorbance)
    codes = is_tissue * np.uint8(CellCode.USABLE)
    if is_blurred.any():
        codes[_fill_gaps(is_blurred, cell_um) & ~is_sharp] = CellCode.BLUR
    if artifacts:
        codes[artifacts.bubble] = CellCode.BUBBLE
        codes[artifacts.pen] = CellCode.PEN
    return codes


def _fill_gaps(is_stained: np.ndarray, cell_um: float) -> np.ndarray:
    """Close the gaps of up to ``MAX_GAP_UM``, except those between two large fragments."""
    connected = close_mask(is_stained, FRAGMENT_GAP_UM / cell_um)
    closed = close_mask(connected, MAX_GAP_UM / cell_um)
    label_count, labels = label_components(connected)
    is_large = np.bincount(labels[connected], minlength=label_count) * cell_um**2 >= MIN_SEPARATE_FRAGMENT_UM2
    if is_large.sum() < 2:
        return closed
    large_labels = np.where(is_large, np.arange(len(is_large)), 0).astype(np.float32)
    kernel = np.ones((2 * round(MAX_GAP_UM / cell_um) + 1,) * 2, np.uint8)
    highest_label = cv2.dilate(large_labels[labels], kernel)
    lowest_label = cv2.erode(np.where(is_large, large_labels, np.float32(len(is_large)))[labels], kernel)
    is_between = closed & ~connected & (lowest_label < highest_label)
    # A gap is kept open only if it touches two fragments, so a lumen near the edge of a fragment is still filled.
    gap_count, gap_labels = label_components(closed & ~connected, connectivity=4)
    adjacent_labels = cv2.dilate(large_labels[labels], np.ones((3, 3), np.uint8))
    is_contact = (gap_labels > 0) & (adjacent_labels > 0)
    contacts = np.unique(gap_labels[is_contact].astype(np.int64) << 32 | adjacent_labels[is_contact].astype(np.int64))
    is_bridge = np.bincount(contacts >> 32, minlength=gap_count) > 1
    return closed & ~(is_between & is_bridge[gap_labels])


def _find_partial_cells(is_tissue: np.ndarray, absorbance: np.ndarray) -> np.ndarray:
    """Return the cells on the edge of the tissue that are mostly glass, and would bias its area."""
    is_interior = ~dilate_mask(~is_tissue, 1)
    interior_sum = cv2.boxFilter(absorbance * is_interior, cv2.CV_16U, (3, 3), normalize=False)
    interior_count = cv2.boxFilter(is_interior.view(np.uint8), cv2.CV_16U, (3, 3), normalize=False)
    return is_tissue & ~is_interior & (2 * interior_count * absorbance < interior_sum)


def _find_specks(is_tissue: np.ndarray, absorbance: np.ndarray) -> np.ndarray:
    label_count, labels = label_components(is_tissue)
    is_speck = np.bincount(labels[is_tissue], minlength=label_count) <= MAX_SPECK_CELLS
    is_speck[labels[absorbance > 255 - MAX_DARK_TRANSMISSION]] = False
    return is_speck[labels]
