"""Random changes of geometry, stain and image quality."""

import cv2
import numpy as np

from nucensus.imaging.stains import OPTICAL_DENSITY, RGB_FROM_STAINS, STAINS_FROM_RGB
from nucensus.training.recipe import AugmentationConfig


def sample_affine_matrix(config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    """Return a 2 x 2 matrix from (x, y) offsets in a crop to offsets in its source image."""
    matrix = np.eye(2)
    if config.flips:
        matrix = matrix[rng.permutation(2)] * rng.choice([-1, 1], 2)
    if rng.random() < config.warp:
        angle = rng.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        scales = np.exp(rng.uniform(-1, 1) * config.scale + rng.uniform(-1, 1, 2) * config.scale / 4)
        matrix = rotation @ matrix * scales
    return matrix


def augment_stain(
    image: np.ndarray, strength: np.ndarray, tint: np.ndarray | float = 0, glass: np.ndarray | float = 0
) -> np.ndarray:
    """Scale the haematoxylin, eosin and residual densities of a uint8 RGB image by ``strength``.

    ``tint`` (3, 3) is added to the stains' colours and ``glass`` (3,) to every pixel's optical density.
    """
    mixing = STAINS_FROM_RGB @ ((RGB_FROM_STAINS + tint) * strength[:, None])
    affine = np.column_stack([-mixing.T, np.log(256) - np.broadcast_to(glass, 3)])
    intensity = cv2.exp(cv2.transform(cv2.LUT(image, OPTICAL_DENSITY), affine))
    return cv2.convertScaleAbs(cv2.max(intensity, 1.0), beta=-1)


def apply_jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    """Return an RGB image after JPEG encoding and decoding."""
    _, data = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))


def augment_appearance(image: np.ndarray, config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    """Apply random stain jitter, blur or sharpening, noise and JPEG compression to a uint8 RGB image."""
    if rng.random() < config.colour:
        amount = config.stain
        strength = np.exp(rng.uniform(-amount, amount, 3) * (1, 1, 0.5) + rng.uniform(-amount, amount) / 3)
        glass = amount * (rng.normal(0, 0.05, 3) + rng.normal(0, 0.1))
        image = augment_stain(image, strength, rng.normal(0, 0.1 * amount, (3, 3)), glass)
    if rng.random() < config.blur:
        blurred = cv2.GaussianBlur(image, (7, 7), rng.uniform(0.3, 1.1))
        image = blurred if rng.random() < 0.75 else cv2.addWeighted(image, 1.8, blurred, -0.8, 0)
    if rng.random() < config.noise:
        noise = rng.standard_normal(image.shape, np.float32) * rng.uniform(1, 6)
        image = cv2.add(image, noise, dtype=cv2.CV_8U)
    if rng.random() < config.jpeg:
        image = apply_jpeg_compression(image, int(rng.integers(50, 96)))
    return image


def sample_padding_mask(size: int, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Return a random half-plane of a crop as a mask, and a gray level that scanners and exports pad with."""
    offsets = np.arange(size) / size - 0.5
    angle = rng.choice([rng.uniform(0, 2 * np.pi), rng.integers(4) * np.pi / 2])
    mask = np.add.outer(offsets * np.sin(angle), offsets * np.cos(angle)) > rng.uniform(-0.6, 0.4)
    return mask, int(rng.choice([0, 0, 255, int(rng.integers(256))]))
