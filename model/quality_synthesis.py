"""Synthetic stains, backgrounds and artifacts. Images are float32 RGB from 0 to 255."""

import colorsys

import cv2
import numpy as np
from numpy.random import Generator

from nucensus.imaging.stains import RGB_FROM_STAINS, STAINS_FROM_RGB

HEMATOXYLIN, EOSIN, DAB = RGB_FROM_STAINS.astype(np.float32)
MARGIN_INKS = np.array([(0, 140, 120), (20, 110, 50), (20, 60, 170), (0, 130, 200), (15, 15, 15), (220, 200, 30)])


def sample_log_uniform(low: float, high: float, rng: Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_noise(size: int, wavelength: float, rng: Generator) -> np.ndarray:
    """Return a smooth (size, size) field with a standard deviation of about 1."""
    grid = rng.standard_normal((int(size / wavelength) + 2,) * 2, np.float32)
    return cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)


def compute_density(image: np.ndarray) -> np.ndarray:
    return -cv2.log((np.maximum(image, 0) + 1) / 256)


def compute_transmission(density: np.ndarray) -> np.ndarray:
    return np.clip(cv2.exp(-density.astype(np.float32)) * 256 - 1, 0, 255)


def sample_glass_color(rng: Generator) -> np.ndarray:
    if rng.random() < 0.5:
        return np.minimum(rng.uniform(232, 258) + rng.normal(0, 2, 3), 255).astype(np.float32)
    return np.minimum(rng.uniform(185, 252) + rng.normal(0, 7, 3) + (3, 0, -3), 255).astype(np.float32)


def vary_stain(image: np.ndarray, rng: Generator, strength: float = 1, spread: float = 1) -> np.ndarray:
    """Return the H&E ``image`` with other stain vectors and concentrations, scaled by ``strength``."""
    concentrations = strength * np.exp(spread * (rng.normal(0, 0.18, 3) + rng.normal(0, 0.15)))
    stains = RGB_FROM_STAINS + spread * rng.normal(0, 0.03, (3, 3))
    mix = STAINS_FROM_RGB @ (stains * concentrations[:, None])
    return compute_transmission(cv2.transform(compute_density(image), mix.T))


def simulate_other_stain(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the H&E ``image`` as DAB immunohistochemistry, a special stain, fluorescence or grayscale."""
    density = compute_density(image)
    total = density.mean(2)
    red = density[..., 0] - np.percentile(density[::4, ::4, 0], 5)
    nuclear = np.clip(red / max(np.percentile(red[::4, ::4], 98), 0.2), 0, 1.3) ** rng.uniform(1, 2.5)
    cytoplasmic = np.clip(total / max(total.mean(), 0.2) * 0.7 - 0.6 * nuclear, 0, 2)
    is_positive = np.clip(sample_noise(len(image), rng.uniform(6, 40), rng) * 2 + rng.uniform(-0.5, 6), 0, 1)
    variant = rng.random()
    if variant < 0.62:
        target = nuclear if rng.random() < 0.35 else cytoplasmic + rng.uniform(0, 0.8) * nuclear
        counterstain = HEMATOXYLIN + np.array([0, rng.uniform(-0.15, 0.02), 0]) + rng.normal(0, 0.03, 3)
        chromogen = DAB + np.array([rng.uniform(0, 0.1), 0, 0]) + rng.normal(0, 0.025, 3)
        density = np.multiply.outer(nuclear * rng.uniform(0.4, 1.5) + cytoplasmic * rng.uniform(0, 0.45), counterstain)
        density += np.multiply.outer(target * is_positive * rng.uniform(0.5, 2.2), chromogen)
        return compute_transmission(density + rng.uniform(0, 0.12))
    if variant < 0.76:  # Blue or green collagen, as in trichrome stains, or a yellow one, as in van Gieson's.
        dye = np.array([(0.85, 0.45, 0.15), (0.8, 0.3, 0.45), (0.05, 0.25, 0.9)][rng.integers(3)])
        colors = np.multiply.outer(is_positive, dye) + np.multiply.outer(1 - is_positive, (0.2, 0.8, 0.55))
        density = colors * cytoplasmic[..., None] * rng.uniform(0.7, 1.6)
        return compute_transmission(density + np.multiply.outer(nuclear, rng.uniform(0.4, 1, 3)))
    if variant < 0.84:
        emission = np.multiply.outer(nuclear, (0, rng.uniform(0, 0.4), 1))
        emission += np.multiply.outer(cytoplasmic * is_positive, rng.random(3) ** 2)
        return np.clip(emission * rng.uniform(100, 255), 0, 255).astype(np.float32)
    if variant < 0.88:
        return 255 - image
    return np.repeat(image.mean(2, keepdims=True), 3, 2)


def draw_shapes(size: int, rng: Generator) -> np.ndarray:
    """Return overlapping shaded disks and boxes, whose statistics resemble a photograph's."""
    image = np.empty((size, size, 3), np.float32)
    image[:] = base_color = rng.uniform(0, 255, 3)
    for _ in range(rng.integers(4, 40)):
        color = (base_color + rng.normal(0, 45) + rng.normal(0, 35, 3)).tolist()
        (x, y), radius = rng.integers(size, size=2).tolist(), int(sample_log_uniform(2, size / 2, rng))
        if rng.random() < 0.6:
            cv2.circle(image, (x, y), radius, color, -1)
        else:
            cv2.rectangle(image, (x, y), (x + radius, y + int(rng.integers(size))), color, -1)
    shading = sample_noise(size, sample_log_uniform(1, 40, rng), rng)[..., None] * rng.uniform(0, 25)
    return np.clip(image + shading, 0, 255)


def draw_sparse_tissue(size: int, rng: Generator) -> np.ndarray:
    """Return glass, fat or mucus without nuclei, at 1 µm/px."""
    density: np.ndarray = np.zeros((size, size), np.float32)
    variant = rng.random()
    if variant < 0.4:
        seeds = np.ones((size, size), np.uint8)
        seeds[tuple(rng.integers(size, size=(2, 2 + size**2 // int(rng.uniform(40, 110) ** 2))))] = 0
        labels = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5)[1].astype(np.uint8)
        walls = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((int(rng.integers(2, 5)),) * 2, np.uint8)) > 0
        density = cv2.GaussianBlur(walls.astype(np.float32), (0, 0), 0.5) * sample_log_uniform(0.05, 0.7, rng)
        density *= 1 + 0.3 * sample_noise(size, 8, rng)
    elif variant < 0.75:
        texture = sum(sample_noise(size, wavelength, rng) * rng.uniform(0, 0.15) for wavelength in (2, 8, 40))
        density = (density + 1 + texture) * sample_log_uniform(0.03, 0.35, rng)
    hematoxylin_fraction = rng.uniform(0.05, 0.8)
    color = hematoxylin_fraction * HEMATOXYLIN + (1 - hematoxylin_fraction) * (
        EOSIN + np.array((0, 0, 0.2), np.float32)
    )
    return compute_transmission(np.multiply.outer(density, color))


def compute_arc_distance(size: int, radius: float, rng: Generator, offset: float = 0) -> np.ndarray:
    """Return each pixel's signed distance from a circle that passes within ``offset`` of the image."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else rng.integers(4) * np.pi / 2
    direction = np.array([np.sin(angle), np.cos(angle)])
    center_y, center_x = rng.uniform(0, size, 2) + direction * (radius + rng.uniform(-offset, offset))
    coordinates = np.arange(size, dtype=np.float32)
    return np.sqrt(np.add.outer((coordinates - float(center_y)) ** 2, (coordinates - float(center_x)) ** 2)) - radius


def sample_area(size: int, rng: Generator) -> np.ndarray:
    """Return a float32 mask of a random part of the image, with a straight or an irregular edge."""
    if rng.random() < 0.5:
        return (compute_arc_distance(size, sample_log_uniform(80, 5000, rng), rng) < 0).astype(np.float32)
    return (sample_noise(size, rng.uniform(60, 200), rng) > rng.uniform(-0.5, 0.5)).astype(np.float32)


def blend_images(background: np.ndarray, foreground: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    foreground = np.ascontiguousarray(np.broadcast_to(foreground, background.shape), np.float32)
    alpha = alpha.astype(np.float32)
    return cv2.blendLinear(background.astype(np.float32), foreground, 1 - alpha, alpha)


def add_pen(image: np.ndarray, pixel_size: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return ``image`` with a pen stroke of a random color, and the stroke's mask."""
    size = len(image)
    is_black = rng.random() < 0.2
    saturation, value = (rng.uniform(0, 0.3), rng.uniform(0, 80)) if is_black else rng.uniform((0.5, 70), (1, 255))
    color = np.array(colorsys.hsv_to_rgb(rng.random(), saturation, value), np.float32)
    opacity = 1 if rng.random() < 0.35 else rng.uniform(0.4, 1)
    is_absorbing = rng.random() < 0.45
    # Inside a wide, transparent stroke of pink or purple, tissue looks like a dark stain.
    resembles_stain = not is_black and color[1] < min(color[0], color[2]) + 10 and (is_absorbing or opacity < 0.7)
    width = sample_log_uniform(8, 120 if resembles_stain else 600, rng) / pixel_size
    distance = compute_arc_distance(size, width + sample_log_uniform(60, 4000, rng), rng)
    if rng.random() < 0.4:
        distance += sample_noise(size, rng.uniform(10, 60), rng) * rng.uniform(0, 0.05) * min(width, 100)
    stroke = np.clip((width / 2 - np.abs(distance)) / sample_log_uniform(0.5, 2 + width / 10, rng) + 0.5, 0, 1)
    alpha = stroke * opacity
    if rng.random() < 0.5:
        alpha *= np.clip(1 + sample_noise(size, sample_log_uniform(2, 40, rng), rng) * rng.uniform(0, 0.15), 0, 1)
    return blend_images(image, image * color / 255 if is_absorbing else color, alpha), stroke > 0.3


def add_pigment(image: np.ndarray, color: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return ``image`` with clusters of granules that transmit ``color``, and their mask."""
    size = len(image)
    granules = sample_noise(size, rng.uniform(8, 60), rng) + 0.5 * sample_noise(size, rng.uniform(2, 6), rng)
    alpha = np.clip((granules - rng.uniform(0.7, 2)) * 3, 0, 1) * rng.uniform(0.7, 1)
    base = image if rng.random() < 0.5 else image.mean(2, keepdims=True) * 0.6 + 100
    return blend_images(image, base * np.clip(color + rng.normal(0, 12, 3), 0, 255) / 255, alpha), alpha > 0.4


def add_bubble(image: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return ``image``, at 1 µm/px, with an air bubble, and the mask of its rim."""
    distance = compute_arc_distance(len(image), sample_log_uniform(25, 1500, rng), rng)
    width = sample_log_uniform(2.5, 24, rng)
    rim = np.clip((width / 2 - np.abs(distance)) / sample_log_uniform(0.5, width, rng) + 0.5, 0, 1)
    image = np.minimum(image * np.where(distance < 0, np.float32(rng.uniform(0.9, 1.06)), 1)[..., None], 255)
    transmission = (rng.uniform(0.1, 0.62) + rng.normal(0, 0.02, 3)).astype(np.float32)
    return blend_images(image, transmission * (image if rng.random() < 0.6 else 230), rim), rim > 0.3
