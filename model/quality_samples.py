"""Random training samples for the quality-control networks."""

from collections.abc import Sequence

import cv2
import numpy as np
import quality_synthesis as synthesis
from numpy.random import Generator
from PIL import Image
from quality_data import TissueImage
from quality_synthesis import sample_log_uniform

from nucensus.networks.quality_networks import ArtifactSegmenter, InputClassifier

IGNORE_INDEX = -100
ARTIFACT_CROP_SIZE = 80
SHARP_SIGMAS_UM = (0.2, 0.65)
BLURRED_SIGMAS_UM = (1.0, 5.0)
"""Counts hold under a Gaussian blur of 0.75 µm, and start to fall at 1 µm."""
DATASET_WEIGHTS = {"Lizard": 0.5, "BRCA-M2C": 0.27, "MoNuSeg": 0.23}
_CHANNEL_ORDERS = [(2, 1, 0)] * 16 + [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1)]
_FILTERS = Image.Resampling.LANCZOS, Image.Resampling.LANCZOS, Image.Resampling.BOX, Image.Resampling.BICUBIC


class CropSampler:
    """Draws rotated and mirrored crops at any pixel size from ``images``."""

    def __init__(self, images: Sequence[TissueImage], rng: Generator) -> None:
        self.rng = rng
        self.pyramids = [
            {image.mpp * factor: np.asarray(Image.fromarray(image.rgb).reduce(factor)) for factor in (1, 2, 4)}
            for image in images
        ]
        datasets = [image.dataset for image in images]
        weights = np.array([DATASET_WEIGHTS.get(dataset, 1) / datasets.count(dataset) for dataset in datasets])
        self.probabilities = weights / weights.sum()

    def sample_crop(self, size: int, mpp: float) -> np.ndarray:
        rng = self.rng
        pyramid = self.pyramids[rng.choice(len(self.pyramids), p=self.probabilities)]
        level_mpp = max((key for key in pyramid if key <= mpp * 0.8), default=min(pyramid))
        level, step = pyramid[level_mpp], mpp / level_mpp
        angle = rng.uniform(0, 2 * np.pi)
        cosine, sine = np.cos(angle), np.sin(angle)
        matrix = step * np.array([[cosine, -sine], [sine, cosine]]) * (1, rng.choice((-1, 1)))
        offset = rng.uniform(0.05, 0.95, 2) * level.shape[1::-1] - matrix @ (size / 2, size / 2)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        transform = np.column_stack([matrix, offset])
        return cv2.warpAffine(level, transform, (size, size), flags=flags, borderMode=cv2.BORDER_REFLECT)


def sample_classifier_input(tissue: CropSampler, photographs: CropSampler) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 crop, and the indices of its stain class and its scale factor."""
    rng, size = tissue.rng, InputClassifier.CROP_SIZE
    stain_index = rng.choice(4, p=(0.7, 0.13, 0.12, 0.05))
    stain_class = InputClassifier.STAIN_CLASSES[stain_index]
    scale_index = rng.choice(5, p=(0.04, 0.26, 0.44, 0.22, 0.04))
    mpp = InputClassifier.MPP * InputClassifier.SCALE_FACTORS[scale_index] * 2 ** rng.triangular(-0.3, 0, 0.3)
    if stain_class == "not_he" and rng.random() < 0.3:
        return _sample_photograph(photographs), np.array([stain_index, IGNORE_INDEX])
    if stain_class == "he" and rng.random() < 0.06:
        scale_index = InputClassifier.SCALE_FACTORS.index(1)
        image = synthesis.draw_sparse_tissue(size, rng) * synthesis.sample_glass_color(rng) / 255
        if rng.random() < 0.35:
            image = (synthesis.add_pen(image, 1, rng) if rng.random() < 0.7 else synthesis.add_bubble(image, rng))[0]
        return _simulate_scanner(image, rng), np.array([stain_index, scale_index])

    crop = tissue.sample_crop(2 * size, mpp / 2)
    if rng.random() < 0.15:
        crop = _compress_jpeg(crop, rng)
    image = _halve_size(crop, rng)
    # Blur is most frequent at the right scale, so that the classifier does not take it for magnification.
    if rng.random() < (0.12, 0.12, 0.2, 0.04, 0.04)[scale_index]:
        image = cv2.GaussianBlur(image, (0, 0), sample_log_uniform(0.4, 2.5, rng))
    elif rng.random() < 0.15:
        image = cv2.addWeighted(image, 1.6, cv2.GaussianBlur(image, (0, 0), 1), -0.6, 0).clip(0, 255)
    if stain_class == "not_he":
        image, scale_index = synthesis.simulate_other_stain(image, rng), IGNORE_INDEX
    elif stain_class == "faint":
        strength = rng.uniform(0.04, 0.14)
        is_linear = rng.random() < 0.3
        image = 255 - (255 - image) * strength * 1.3 if is_linear else synthesis.vary_stain(image, rng, strength, 0.3)
        image *= synthesis.sample_glass_color(rng) / 255
        scale_index = IGNORE_INDEX
    else:
        image = _vary_appearance(image, rng)
    if stain_class != "faint" and rng.random() < 0.12:
        background = synthesis.sample_glass_color(rng) * (rng.random() < 0.85)  # Glass or black padding.
        area = synthesis.sample_area(size, rng)
        image = synthesis.blend_images(image, background, area if area.mean() < 0.7 else 1 - area)
    if stain_class == "he" and rng.random() < 0.04:
        color = synthesis.MARGIN_INKS[rng.integers(len(synthesis.MARGIN_INKS))]
        image = synthesis.add_pigment(image, color, rng)[0]
    if stain_class == "swapped_channels":
        image = image[..., _CHANNEL_ORDERS[rng.integers(len(_CHANNEL_ORDERS))]]
    return _simulate_scanner(image, rng), np.array([stain_index, scale_index])


def sample_segmenter_input(tissue: CropSampler) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 crop, and the index in ``ArtifactSegmenter.CLASSES`` of each cell."""
    rng, size = tissue.rng, 2 * ARTIFACT_CROP_SIZE
    pen_index, bubble_index, blur_index = map(ArtifactSegmenter.CLASSES.index, ("pen", "bubble", "blur"))
    cell_count = ARTIFACT_CROP_SIZE // ArtifactSegmenter.STRIDE
    labels = np.zeros((cell_count, cell_count), np.int64)

    def compute_cell_mean(plane: np.ndarray) -> np.ndarray:
        return cv2.resize(plane.astype(np.float32), labels.shape, interpolation=cv2.INTER_AREA)

    image: np.ndarray = tissue.sample_crop(size, 2 ** rng.uniform(-0.25, 0.15)).astype(np.float32)
    image = _vary_appearance(image, rng, spread=1.4)
    if rng.random() < 0.06:  # Melanin, hemosiderin and blood are tissue.
        image = synthesis.add_pigment(image, np.array([(150, 100, 60), (235, 70, 70)][rng.integers(2)]), rng)[0]
    if rng.random() < 0.25:
        area = np.ones((size, size), np.float32) if rng.random() < 0.4 else synthesis.sample_area(size, rng)
        area = cv2.blur(area, (int(rng.integers(1, 12)),) * 2)
        sigma = sample_log_uniform(*BLURRED_SIGMAS_UM, rng) if rng.random() < 0.5 else rng.uniform(1, 1.7)
        image = synthesis.blend_images(image, cv2.GaussianBlur(image, (0, 0), sigma), area)
        labels[compute_cell_mean(area) > 0.5] = blur_index
    elif rng.random() < 0.35:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(*SHARP_SIGMAS_UM))
    if rng.random() < 0.4:
        area = np.ones((size, size), np.float32) if rng.random() < 0.35 else synthesis.sample_area(size, rng)
        background = synthesis.draw_sparse_tissue(size, rng) if rng.random() < 0.5 else 255
        image = synthesis.blend_images(image, background * synthesis.sample_glass_color(rng) / 255, area)
        labels[compute_cell_mean(area) > 0.5] = 0

    variant = rng.random()
    if variant < 0.5:
        label = bubble_index if variant < 0.13 else pen_index
        if variant < 0.13:
            marked, mask = synthesis.add_bubble(image, rng)
        elif variant < 0.24:
            color = synthesis.MARGIN_INKS[rng.integers(len(synthesis.MARGIN_INKS))]
            marked, mask = synthesis.add_pigment(image, color, rng)
        else:
            marked, mask = synthesis.add_pen(image, 1, rng)
        coverage = compute_cell_mean(mask)
        is_visible = mask.any() and cv2.norm(marked, image, cv2.NORM_L1, mask.view(np.uint8)) > 45 * mask.sum()
        labels[coverage > 0] = IGNORE_INDEX
        labels[coverage > 0.15] = label if is_visible else IGNORE_INDEX
        image = marked
    return _simulate_scanner(_halve_size(image, rng), rng), labels


def _sample_photograph(photographs: CropSampler) -> np.ndarray:
    rng, size = photographs.rng, InputClassifier.CROP_SIZE
    if rng.random() < 0.3:
        return _simulate_scanner(synthesis.draw_shapes(size, rng), rng)
    image = photographs.sample_crop(size, sample_log_uniform(0.7, 5, rng)).astype(np.float32)
    if rng.random() < 0.7:
        image = image[..., rng.permutation(3)] * np.exp(rng.normal(0, 0.25, 3)).astype(np.float32)
    return _simulate_scanner(image, rng)


def _vary_appearance(image: np.ndarray, rng: Generator, spread: float = 1) -> np.ndarray:
    if rng.random() < 0.75:
        strength = sample_log_uniform(0.35, 1.7, rng) if rng.random() < 0.3 else 1
        image = synthesis.vary_stain(image, rng, strength, spread)
    if rng.random() < 0.2 * spread**2:  # Some scanners stretch the contrast, which makes nuclei almost black.
        density = synthesis.compute_density(image) - rng.uniform(0, 0.35)
        image = synthesis.compute_transmission(np.maximum(density * rng.uniform(1, 2), 0) + rng.uniform(0, 0.08))
    if rng.random() < 0.25:
        image = image * synthesis.sample_glass_color(rng) / 245
    return np.minimum(image, 255)


def _halve_size(image: np.ndarray, rng: Generator) -> np.ndarray:
    size = len(image) // 2
    resized = Image.fromarray(cv2.convertScaleAbs(image)).resize((size, size), _FILTERS[rng.integers(len(_FILTERS))])
    return np.asarray(resized, np.float32)


def _simulate_scanner(image: np.ndarray, rng: Generator) -> np.ndarray:
    if rng.random() < 0.25:
        image = image + rng.standard_normal(image.shape, np.float32) * rng.uniform(0, 2.5)
    pixels = np.ascontiguousarray(np.rint(image).clip(0, 255), np.uint8)
    return _compress_jpeg(pixels, rng) if rng.random() < 0.25 else pixels


def _compress_jpeg(pixels: np.ndarray, rng: Generator) -> np.ndarray:
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
