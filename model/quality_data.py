"""The H&E images and photographs for the quality-control networks, and their split."""

import csv
import zlib
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

TEST_SITES = ("AC", "21", "49", "B0", "G2", "KB", "NH")
"""TCGA tissue source sites, that is laboratories, whose images are all in the test part."""
DEVELOPMENT_SITES = ("38", "CH", "DK")

PHOTOGRAPHS = {
    "train": ("chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "brick.png", "gravel.png", "page.png"),
    "development": ("color.png", "logo.png", "coffee.png"),
    "test": ("astronaut.png", "retina.jpg", "hubble_deep_field.jpg", "grass.png", "text.png", "cell.png"),
}
"""Sample images of scikit-image."""


class TissueImage(NamedTuple):
    name: str
    dataset: str
    rgb: np.ndarray
    mpp: float


def read_rgb(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def read_sample_image(name: str) -> np.ndarray:
    return read_rgb(Path(str(files("skimage") / "data" / name)))


def read_tissue_images(data_directory: Path, part: str) -> list[TissueImage]:
    """Read the images of ``part``: ``train``, ``development`` (for thresholds) or ``test``."""
    images = []
    with (data_directory / "lizard" / "split.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            name = row["name"]
            lizard_part = "test" if row["part"] == "valid" else "development" if _hash_name(name) == 0 else "train"
            if lizard_part == part:
                images.append(TissueImage(name, "Lizard", read_rgb(data_directory / f"lizard/images/{name}.webp"), 0.5))
    for path in sorted(data_directory.glob("other-organs/breast/*.jpg")):
        if _get_tcga_part(path.stem) == part:
            images.append(TissueImage(path.stem, "BRCA-M2C", read_rgb(path), 0.5))
    for path in sorted(data_directory.glob("other-organs/monuseg/TCGA-??-????.tif")):
        if _get_tcga_part(path.stem) == part:
            mpp = 0.5 if path.stem.startswith("TCGA-HE") else 0.25
            images.append(TissueImage(path.stem, "MoNuSeg", read_rgb(path), mpp))
    return images


def _get_tcga_part(name: str) -> str:
    """Split by site and patient, because both data sets have images of some patients."""
    patient, site = name[:12], name[5:7]
    if site in TEST_SITES or _hash_name(patient) == 1:
        return "test"
    return "development" if site in DEVELOPMENT_SITES or _hash_name(patient) == 0 else "train"


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode()) % 8
