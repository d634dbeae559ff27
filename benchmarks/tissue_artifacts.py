"""The effect of the tissue mask: nuclei removed from clean inputs, density under artifacts, and time."""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import tifffile
from scipy.io import loadmat

import nucensus
from nucensus.formats.slides import open_image_source
from nucensus.imaging.sources import ArraySource
from nucensus.inference.inspection import inspect_source

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "model"))

from quality_data import TissueImage, read_tissue_images  # noqa: E402

CROP_SIZE, MARGIN = 384, 192
GLASS_COLORS = {"gray": (189, 184, 177), "pink": (243, 228, 238), "yellow": (243, 228, 206)}
PEN_COLORS = {
    "blue": (30, 60, 170),
    "green": (30, 130, 80),
    "black": (25, 25, 30),
    "red": (200, 30, 40),
    "purple": (110, 40, 140),
    "pink": (235, 80, 160),
}


def build_slide(crop: np.ndarray) -> np.ndarray:
    """Mirror ``crop`` 2 x 2 on glass, so that each half of the tissue has the same true density."""
    tissue = np.pad(crop, ((0, len(crop)), (0, len(crop)), (0, 0)), "symmetric")
    return np.pad(tissue, ((MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)), constant_values=242)


def draw_ring(slide: np.ndarray, color: tuple[int, ...], radius: int, width: int, opacity: float) -> np.ndarray:
    """Draw a ring, without using the simulation of the training samples."""
    stroke = np.zeros(slide.shape[:2], np.float32)
    cv2.circle(stroke, (len(slide) // 2,) * 2, radius, opacity, width)
    alpha = cv2.GaussianBlur(stroke, (0, 0), 2)[..., None]
    return (slide * (1 - alpha) + alpha * color).astype(np.uint8)


def generate_cases(slide: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for name, color in GLASS_COLORS.items():
        yield f"{name} glass", np.clip(slide * np.divide(color, 242), 0, 255).astype(np.uint8)
    for name, color in PEN_COLORS.items():
        yield f"{name} pen, around the tissue and over its corners", draw_ring(slide, color, 520, 80, 0.8)
    yield "bubble", draw_ring(slide, (70, 70, 75), 420, 12, 0.85)
    for sigma in 1, 1.5, 2, 3, 6:
        blurred = slide.copy()
        blurred[: len(slide) // 2] = cv2.GaussianBlur(slide, (0, 0), sigma)[: len(slide) // 2]
        yield f"half blurred by {sigma / 2:g} µm", blurred


def compute_density(model: nucensus.Model, rgb: np.ndarray) -> float:
    nuclei = model.predict(rgb, mpp=0.5)
    return sum(nuclei.counts.values()) / max(nuclei.tissue_mm2, 1e-9)


def report_densities(model: nucensus.Model, images: list[TissueImage]) -> None:
    changes: dict[str, list[float]] = {}
    for image in images:
        slide = build_slide(image.rgb[:CROP_SIZE, :CROP_SIZE])
        clean_density = compute_density(model, slide)
        for name, rgb in generate_cases(slide):
            changes.setdefault(name, []).append(compute_density(model, rgb) / clean_density - 1)
    print(f"| change in density with | {' | '.join(image.name for image in images)} |")
    print(f"|{' --- |' * (len(images) + 1)}")
    for name, values in changes.items():
        print(f"| {name} | {' | '.join(f'{value:+.1%}' for value in values)} |")


def report_removed_nuclei(data_directory: Path, images: list[TissueImage]) -> None:
    counts: dict[str, list[tuple[int, int]]] = {}
    for image in images:
        if image.dataset == "Lizard":
            x, y = loadmat(data_directory / "lizard" / "labels" / f"{image.name}.mat")["centroid"].T
        elif image.dataset == "BRCA-M2C":
            path = data_directory / "other-organs" / "breast" / f"{image.name}.csv"
            points = np.genfromtxt(path, delimiter=",", names=True, usecols=("x", "y"), ndmin=1)
            x, y = points["x"], points["y"]
        else:
            continue
        is_counted = inspect_source(ArraySource(image.rgb), image.mpp, run_qc=False).tissue.contains_points(x, y)
        counts.setdefault(image.dataset, []).append((np.count_nonzero(~is_counted), len(x)))
    for dataset, rows in counts.items():
        removed, totals = np.array(rows).T
        print(
            f"{dataset}: the mask removes {removed.sum()} of {totals.sum()} labelled nuclei "
            f"({removed.sum() / totals.sum():.2%}), and at most {(removed / totals).max():.2%} of one image's"
        )


def report_slide_detections(model: nucensus.Model, path: Path) -> None:
    """Compare the detections on a slide without labels to those of a run without the mask."""
    with mock.patch("nucensus.inference.tissue_detection.classify_cells", lambda cells, *_: np.full_like(cells, 255)):
        x, y = model.predict(path).to_dataframe()[["x", "y"]].to_numpy().T
    with open_image_source(path) as source:
        is_removed = ~inspect_source(source, source.mpp or 0.5).tissue.contains_points(x, y)
        red, green, _ = cv2.split(source.read(0, 0, 0, *source.shape))
    is_near_ink = cv2.dilate(cv2.subtract(green, red), np.ones((33, 33), np.uint8))[y.astype(int), x.astype(int)] > 50
    print(
        f"{path.name}: the mask removes {is_removed.sum()} of {len(x)} detections ({is_removed.mean():.2%}); "
        f"{(is_removed & is_near_ink).sum()} of those are within 8 µm of green ink"
    )


def report_time(model: nucensus.Model, path: Path) -> None:
    with open_image_source(path) as source:
        start_time = time.process_time()
        inspect_source(source, source.mpp or 0.5)
        inspection_time = time.process_time() - start_time
    start_time = time.process_time()
    model.predict(path)
    total_time = time.process_time() - start_time
    print(f"{path.name}: QC and mask take {inspection_time:.2f} of {total_time:.2f} CPU s", end=" ")
    print(f"({inspection_time / total_time:.1%})")


def write_pyramid(path: Path, rgb: np.ndarray, mpp: float) -> Path:
    with tifffile.TiffWriter(path) as tiff:
        for downsample in 1, 4, 16:
            level = cv2.resize(rgb, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
            description = f"Aperio Image Library\n|MPP = {mpp}"
            tiff.write(level, tile=(256, 256), compression="jpeg", description=description, metadata=None)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument("--part", choices=("test", "development"), default="test")
    parser.add_argument("--weights", default="fast")
    sections = ("removed", "density", "time")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    arguments = parser.parse_args()
    logging.getLogger("nucensus").setLevel(logging.ERROR)
    images = read_tissue_images(arguments.data, arguments.part)
    model = nucensus.load(arguments.weights, device="cpu")
    slide_path = arguments.data / "slides" / "CMU-1-Small-Region.svs"
    if "removed" in arguments.sections:
        report_removed_nuclei(arguments.data, images)
        report_slide_detections(model, slide_path)
    if "density" in arguments.sections:
        cohorts = "dpath", "glas", "TCGA"
        report_densities(model, [next(image for image in images if image.name.startswith(name)) for name in cohorts])
    if "time" in arguments.sections:
        model.predict(images[0].rgb)  # Loads the networks and the compiled kernels.
        report_time(model, slide_path)
        rgb = np.pad(images[0].rgb, ((0, 4096), (0, 4096), (0, 0)), "symmetric")[:4096, :4096]
        rgb = np.pad(rgb, ((1024, 1024), (1024, 1024), (0, 0)), constant_values=242)
        with tempfile.TemporaryDirectory() as directory:
            report_time(model, write_pyramid(Path(directory) / "20x.svs", rgb, 0.5))
            report_time(model, write_pyramid(Path(directory) / "40x.svs", cv2.resize(rgb, None, fx=2, fy=2), 0.25))


if __name__ == "__main__":
    main()
