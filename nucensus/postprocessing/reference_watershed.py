"""The two published post-processing methods, for comparison with the papers.

Both take a float32 nucleus ``probability`` (H, W) and ``hv`` (2, H, W), and return int32 (H, W) ids 1..n.
"""

import cv2
import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from nucensus.config import PostprocessingConfig
from nucensus.label_maps import relabel_sequential


def _label_components(mask: np.ndarray, min_area: int) -> np.ndarray:
    labels, _ = ndimage.label(mask)
    is_large = np.bincount(labels.ravel()) >= min_area
    return labels * is_large[labels]


def _normalize_range(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1)


def run_convnext_watershed(probability: np.ndarray, hv: np.ndarray, config: PostprocessingConfig) -> np.ndarray:
    """Run the ConvNeXt paper's watershed of max(|h|, |v|).

    The paper does not define its markers. Here they are the basins (elevation below 0.5) of at least ``marker_area``
    pixels in which h increases along x and v along y.
    """
    mask = _label_components(probability > config.threshold, config.min_area) > 0
    elevation = np.abs(hv).max(0)
    h, v = np.pad(hv, ((0, 0), (1, 1), (1, 1)), "edge")
    is_increasing = (h[1:-1, 2:] > h[1:-1, :-2]) & (v[2:, 1:-1] > v[:-2, 1:-1])
    markers = _label_components(mask & is_increasing & (elevation < 0.5), config.marker_area)
    return relabel_sequential(watershed(elevation, markers, mask=mask))


def run_baseline_watershed(probability: np.ndarray, hv: np.ndarray, config: PostprocessingConfig) -> np.ndarray:
    """Run the challenge baseline's watershed of Sobel edges, on maps upsampled by 2 (where ``min_area`` applies).

    It normalizes by the extremes of the whole map, so a nucleus depends on the tile that contains it.
    """
    probability, h, v = (cv2.resize(plane, None, fx=2, fy=2) for plane in (probability, *hv))
    mask = _label_components(probability >= config.threshold, config.min_area) > 0
    gradient_x = cv2.Sobel(_normalize_range(h), cv2.CV_64F, 1, 0, ksize=21)
    gradient_y = cv2.Sobel(_normalize_range(v), cv2.CV_64F, 0, 1, ksize=21)
    edges = (1 - np.minimum(_normalize_range(gradient_x), _normalize_range(gradient_y))) * mask
    marker_mask = ndimage.binary_fill_holes(mask & (edges < 0.4)).astype(np.uint8)
    marker_mask = cv2.morphologyEx(marker_mask, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5)))
    elevation = -cv2.GaussianBlur((1 - edges) * mask, (3, 3), 0)
    instances = watershed(elevation, _label_components(marker_mask, config.min_area), mask=mask)
    return relabel_sequential(instances[::2, ::2])


REFERENCE_METHODS = {"convnext": run_convnext_watershed, "baseline": run_baseline_watershed}
